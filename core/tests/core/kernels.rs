//! Summaries and reductions, against plain loops.

use hry_core::Result;
use hry_core::kernels::Reduction::{self, *};
use hry_core::kernels::{Detail, Summary};
use hry_core::values::{ValueType, Values};
use rand::prelude::*;

use crate::model::{Number, numbers};

fn plain(reduction: Reduction, values: &[f64]) -> f64 {
    let (all, count) = (values.iter().copied(), values.len() as f64);
    let mean = all.clone().sum::<f64>() / count;
    let first_nan = all.clone().position(f64::is_nan);
    let max = all.clone().fold(f64::NEG_INFINITY, f64::max);
    match reduction {
        Min | Max | AbsMax | ArgMax if values.is_empty() => 0.0,
        Min | Max | AbsMax if first_nan.is_some() => f64::NAN,
        Min => all.fold(f64::INFINITY, f64::min),
        Max => max,
        AbsMax => all.map(f64::abs).fold(0.0, f64::max),
        ArgMax => first_nan.or(values.iter().position(|&x| x == max)).unwrap() as f64,
        Sum => all.sum(),
        Mean => mean,
        Std => (all.map(|x| (x - mean).powi(2)).sum::<f64>() / count).sqrt(),
        Norm => all.map(|x| x * x).sum::<f64>().sqrt(),
        Nnz => all.filter(|&x| x != 0.0).count() as f64,
        HasNan => first_nan.is_some().into(),
        HasInf => values.iter().any(|x| x.is_infinite()).into(),
    }
}

fn check(values: Values) {
    let (segments, reals) = ([0..0, 5..6, 1..34, 40..100, 7..2100, 0..4200], values.to_f64());
    for reduction in [Sum, Mean, Std, Min, Max, AbsMax, ArgMax, Norm, Nnz, HasNan, HasInf] {
        let results = reduction.apply(values, &segments).unwrap().values().to_f64();
        assert_eq!(results.len(), segments.len());
        for (found, segment) in results.into_iter().zip(&segments) {
            let expected = plain(reduction, &reals[segment.clone()]);
            let close = (found - expected).abs() / (1.0 + expected.abs()) < 1e-10;
            let same = Number::Real(found) == Number::Real(expected);
            assert!(close || same, "{reduction:?} of {segment:?}: {found}, not {expected}");
        }
    }
}

#[test]
fn reductions_match_plain_loops() {
    let rng = &mut SmallRng::seed_from_u64(8);
    let integers: Vec<i16> = (0..4200).map(|_| rng.random_range(-40..30)).collect();
    check(Values::new(ValueType::I16, bytemuck::cast_slice(&integers)).unwrap());
    let infinity = f32::INFINITY;
    for specials in [[0.0, -0.0], [f32::NAN, infinity], [infinity, -infinity], [1.0, f32::NAN]] {
        let mut reals: Vec<f32> = integers.iter().map(|&x| f32::from(x) / 7.0).collect();
        // One falls in the tail of a short segment, and one in the body of a later block.
        [reals[33], reals[3000]] = specials;
        check(reals[..].into());
    }
}

fn of_integers(reduction: Reduction, integers: &[i64]) -> Result<Number> {
    let values = Values::new(ValueType::I64, bytemuck::cast_slice(integers)).unwrap();
    Ok(numbers(reduction.apply(values, std::slice::from_ref(&(0..values.len())))?.values())[0])
}

#[test]
fn integers_past_2_to_the_53_stay_exact() {
    let (big, wide) = (1i64 << 60, 1i128 << 60);
    for (reduction, expected) in
        [(Sum, wide - 2), (Min, -wide - 3), (Max, wide + 1), (AbsMax, wide + 3), (ArgMax, 1)]
    {
        let found = of_integers(reduction, &[big, big + 1, -big - 3]).unwrap();
        assert_eq!(found, Number::Int(expected), "{reduction:?}");
    }
    let integers = [-big - 1, big + 1];
    let values = Values::new(ValueType::I64, bytemuck::cast_slice(&integers)).unwrap();
    let section = Summary::of(values, Detail::Full).statistics(ValueType::I64);
    assert!((section.value_min as i128) < -wide && (section.value_max as i128) > wide);
}

#[test]
fn long_sums_do_not_drift() {
    let of = |values: &[f64]| Summary::of(values.into(), Detail::Full);
    let tenths = of(&vec![0.1; 1 << 18]);
    assert!((tenths.mean() - 0.1).abs() < 1e-14 && tenths.std() < 1e-14, "{tenths:?}");
    let mut total = of(&[1e16]);
    (0..1000).for_each(|_| total.merge(&of(&[1.0])));
    assert_eq!((total.sum(), total.count()), (1e16 + 1000.0, 1001));
}

#[test]
fn norms_survive_squares_that_overflow_or_underflow() {
    for scale in [1e300f64, 1e-300] {
        let summary = Summary::of([3.0 * scale, -4.0 * scale][..].into(), Detail::Full);
        assert!((summary.norm() / scale - 5.0).abs() < 1e-12);
        assert!((summary.std() / scale - 3.5).abs() < 1e-12);
    }
}

rejections! {
    overflowing_sum: of_integers(Sum, &[i64::MAX, 1]) => "overflows";
}
