//! Scaling codes to `f32`, exactly as the specification's formulas do.

use std::ops::Range;

use bytemuck::pod_read_unaligned;
use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};

use super::addressing::Slots;
use super::codes::{Packed, widen_to_f32};
use crate::error::ensure;
use crate::kernels::{Nibbles, level, look_up, vectorized};
use crate::quantization::{NF4_LEVELS, ParameterBuffers, Quantization};
use crate::{ElementType, Result};

/// Which scale and zero point each element uses.
pub(crate) struct ParameterMap {
    /// The products of the dimensions before and after the axis, and its own size.
    pub outer: u64,
    pub size: u64,
    pub inner: u64,
    pub block: Option<u64>,
    slots: Option<Slots>,
}

impl ParameterMap {
    pub fn new(shape: &[u64], parameters: Option<ParameterBuffers>, slots: Option<Slots>) -> Self {
        let Some(ParameterBuffers { axis, block_size: block, .. }) = parameters else {
            return Self {
                outer: 1,
                size: 1,
                inner: shape.iter().product(),
                block: None,
                slots: None,
            };
        };
        let (outer, inner) = (shape[..axis].iter().product(), shape[axis + 1..].iter().product());
        Self { outer, size: shape[axis], inner, block, slots: slots.filter(|_| block.is_some()) }
    }

    pub fn count(&self) -> u64 {
        match (&self.slots, self.block) {
            (Some(slots), _) => slots.count,
            (None, Some(block)) => self.outer * self.inner * self.size.div_ceil(block),
            (None, None) => self.size,
        }
    }

    /// `n`, if element `i` uses parameter `i / n`.
    pub fn regular_run(&self) -> Option<u64> {
        match self.block {
            _ if self.slots.is_some() => None,
            None => (self.outer == 1).then_some(self.inner),
            Some(block) => (self.inner == 1 && self.size.is_multiple_of(block)).then_some(block),
        }
    }

    /// `n`, if element `i` uses parameter `i % n`, and `n` is worth a step of its own.
    fn long_period(&self) -> Option<u64> {
        (self.block.is_none() && self.inner == 1 && self.size >= 16).then_some(self.size)
    }

    /// Calls `visit` with each run of elements in `range` that share a parameter, and its index.
    /// Runs are counted from the start of `range`.
    #[inline(always)]
    pub fn for_each_run(&self, range: Range<u64>, mut visit: impl FnMut(Range<usize>, u64)) {
        let Self { size, inner, .. } = *self;
        let mut at = range.start;
        while at < range.end {
            let (line, within) = (at / inner, at % inner);
            let (outer, index) = (line / size, line % size);
            let (start, left) = ((at - range.start) as usize, range.end - at);
            // Each case is `runs` runs of `length` elements, whose parameters are `step` apart.
            let (first, step, runs, length) = match (&self.slots, self.block) {
                (Some(slots), _) => (slots.of(index), 0, 1, inner - within),
                (None, None) if inner == 1 => (index, 1, size - index, 1),
                (None, None) => (index, 0, 1, inner - within),
                (None, Some(block)) => {
                    let blocks = size.div_ceil(block);
                    let first = (outer * inner + within) * blocks + index / block;
                    match inner {
                        1 => (first, 0, 1, (block - index % block).min(size - index)),
                        _ => (first, blocks, inner - within, 1),
                    }
                }
            };
            let (runs, length) = (runs.min(left), length.min(left));
            for run in 0..runs {
                let start = start + run as usize;
                visit(start..start + length as usize, first + run * step);
            }
            at += runs * length;
        }
    }
}

#[derive(Default)]
pub(crate) struct Scratch {
    indices: Vec<i64>,
    codes: Vec<u8>,
    scales: Vec<f32>,
    zero_points: Vec<i32>,
}

pub(crate) struct Dequantizer {
    scheme: Quantization,
    storage: ElementType,
    map: ParameterMap,
    /// The level of each code, if codes have 4 bits.
    nibble_levels: [f32; 16],
}

impl Dequantizer {
    pub fn new(
        scheme: &Quantization,
        storage: ElementType,
        map: ParameterMap,
        buffers: &[&[u8]],
    ) -> Result<Self> {
        let mut nibble_levels = [0.0; 16];
        levels(
            scheme,
            storage,
            &std::array::from_fn::<_, 16, _>(|code| code as u8),
            &mut nibble_levels,
        );
        let dequantizer = Self { scheme: scheme.clone(), storage, map, nibble_levels };
        if let Some(parameters) = scheme.parameter_buffers() {
            let count = dequantizer.map.count();
            let (scales, zero_points) = dequantizer.arrays(parameters, |index| buffers[index]);
            let complete = |array: Packed| array.spans(0, i128::from(count) - 1);
            ensure!(
                complete(scales) && zero_points.is_none_or(complete),
                "a quantization buffer is too short for {count} parameters"
            );
        }
        Ok(dequantizer)
    }

    fn arrays<'a>(
        &self,
        parameters: ParameterBuffers,
        buffer: impl Fn(usize) -> &'a [u8],
    ) -> (Packed<'a>, Option<Packed<'a>>) {
        let ParameterBuffers { scales, scale_type, zero_points, .. } = parameters;
        let zero_points = zero_points.map(|index| {
            let origin = if index == scales { scale_type.buffer_size(self.map.count()) } else { 0 };
            Packed { bytes: buffer(index), origin, bits: 32 }
        });
        (Packed::new(buffer(scales), scale_type.bits()), zero_points)
    }

    /// Every scale, with its zero point.
    pub fn parameters(&self, buffers: &[&[u8]]) -> Vec<(f32, i32)> {
        let mut scratch = Scratch::default();
        self.load(|index| buffers[index], Some((0, self.map.count() as usize)), &mut scratch);
        let zero_points = scratch.zero_points.into_iter().chain(std::iter::repeat(0));
        scratch.scales.into_iter().zip(zero_points).collect()
    }

    /// Dequantizes the codes of the elements from `start` on.
    pub fn apply<'a>(
        &self,
        buffer: impl Fn(usize) -> &'a [u8],
        start: u64,
        codes: &[u8],
        out: &mut [f32],
        scratch: &mut Scratch,
    ) {
        let range = start..start + out.len() as u64;
        if let Some(period) = self.map.long_period() {
            let (width, mut done) = (codes.len() / out.len(), 0);
            while done < out.len() {
                let first = (start + done as u64) % period;
                let line = done..out.len().min(done + (period - first) as usize);
                self.load(&buffer, Some((first, line.len())), scratch);
                self.scale(
                    &codes[line.start * width..line.end * width],
                    &mut out[line.clone()],
                    1,
                    1,
                    scratch,
                );
                done = line.end;
            }
            return;
        }
        let run = match self.map.regular_run() {
            Some(run) => {
                let first = start / run;
                let count = (range.end.div_ceil(run) - first) as usize;
                self.load(buffer, Some((first, count)), scratch);
                run
            }
            None => {
                scratch.indices.resize(out.len(), 0);
                self.map.for_each_run(range, |run, index| scratch.indices[run].fill(index as i64));
                self.load(buffer, None, scratch);
                1
            }
        };
        let first_run = (run - start % run).min(out.len() as u64) as usize;
        self.scale(codes, out, first_run, run as usize, scratch);
    }

    /// The elements in `range`, if their codes have 4 bits and each group of them shares a scale, with
    /// no zero point.
    pub fn nibbles<'a: 'b, 'b>(
        &'b self,
        buffer: impl Fn(usize) -> &'a [u8],
        data: Packed<'a>,
        Range { start, end }: Range<u64>,
        scratch: &'b mut Scratch,
    ) -> Option<Nibbles<'b>> {
        let grouped = |&run: &u64| {
            data.bits == 4
                && [run, start, end].iter().all(|count| count.is_multiple_of(Nibbles::GROUP as u64))
        };
        let run = self.map.regular_run().filter(grouped)?;
        self.load(buffer, Some((start / run, (end.div_ceil(run) - start / run) as usize)), scratch);
        let byte = |element: u64| (data.origin + element / 2) as usize;
        scratch.zero_points.is_empty().then(|| Nibbles {
            table: &self.nibble_levels,
            groups: data.bytes[byte(start)..byte(end)].as_chunks().0,
            scales: &scratch.scales,
            left: (run - start % run) as usize / Nibbles::GROUP,
            run: run as usize / Nibbles::GROUP,
        })
    }

    /// The buffer of `float32` scales, if each `run` elements have one and there are no zero points.
    pub fn scale_per_run(&self, run: u64) -> Option<usize> {
        let parameters =
            self.scheme.parameter_buffers().filter(|_| self.map.regular_run() == Some(run))?;
        (parameters.scale_type == ElementType::Float32 && parameters.zero_points.is_none())
            .then_some(parameters.scales)
    }

    /// Dequantizes the codes of the elements at `positions`.
    pub fn apply_at<'a>(
        &self,
        buffer: impl Fn(usize) -> &'a [u8],
        positions: impl Iterator<Item = u64>,
        codes: &[u8],
        out: &mut [f32],
        scratch: &mut Scratch,
    ) {
        scratch.indices.clear();
        for at in positions {
            self.map.for_each_run(at..at + 1, |_, index| scratch.indices.push(index as i64));
        }
        self.load(buffer, None, scratch);
        self.scale(codes, out, 1, 1, scratch);
    }

    /// Loads a span of parameters, or else those at `scratch.indices`.
    fn load<'a>(
        &self,
        buffer: impl Fn(usize) -> &'a [u8],
        span: Option<(u64, usize)>,
        scratch: &mut Scratch,
    ) {
        let Scratch { indices, codes, scales, zero_points } = scratch;
        let count = span.map_or(indices.len(), |(_, count)| count);
        scales.resize(count, 0.0);
        zero_points.clear();
        if let Quantization::PerTensorAffine { scale, zero_point } = self.scheme {
            scales.fill(scale);
            zero_points.resize(if zero_point == 0 { 0 } else { count }, zero_point);
        }
        let Some(parameters) = self.scheme.parameter_buffers() else { return };
        let mut fetch = |array: Packed, consume: &mut dyn FnMut(&[u8])| match span {
            Some((first, count)) => consume(array.run(first, count, codes)),
            None => {
                array.gather(indices, codes);
                consume(codes);
            }
        };
        let (scale_array, zero_point_array) = self.arrays(parameters, buffer);
        fetch(scale_array, &mut |codes| widen_to_f32(parameters.scale_type, codes, scales));
        if let Some(array) = zero_point_array {
            fetch(array, &mut |codes| {
                zero_points.extend(codes.as_chunks().0.iter().copied().map(i32::from_le_bytes));
            });
        }
    }

    fn scale(
        &self,
        codes: &[u8],
        out: &mut [f32],
        first_run: usize,
        run: usize,
        scratch: &Scratch,
    ) {
        let Scratch { scales, zero_points, .. } = scratch;
        levels(&self.scheme, self.storage, codes, out);
        // The difference of two 32-bit integers is exact in f64, so it is rounded only once.
        if !zero_points.is_empty() && self.storage.bits() == 32 {
            for (index, (level, code)) in out.iter_mut().zip(codes.chunks_exact(4)).enumerate() {
                let code = match self.storage {
                    ElementType::Int32 => f64::from(pod_read_unaligned::<i32>(code)),
                    _ => f64::from(pod_read_unaligned::<u32>(code)),
                };
                *level = (code - f64::from(zero_points[(index + run - first_run) / run])) as f32;
            }
        } else if !zero_points.is_empty() {
            vectorized!(for_each_run(
                out,
                (first_run, run),
                zero_points,
                #[inline(always)]
                |levels, zero_point| {
                    levels.iter_mut().for_each(|level| {
                        *level = (f64::from(*level) - f64::from(zero_point)) as f32
                    });
                }
            ));
        }
        dispatch!(level(), simd => scale_runs(simd, out, (first_run, run), scales));
    }

    /// Checks the rules for scales and zero points, which reading leaves unchecked.
    pub fn check_parameters<'a>(&self, buffer: impl Fn(usize) -> &'a [u8] + Copy) -> Result<()> {
        let (count, mut scratch) = (self.map.count(), Scratch::default());
        for first in (0..count).step_by(super::PIECE) {
            self.load(
                buffer,
                Some((first, super::PIECE.min((count - first) as usize))),
                &mut scratch,
            );
            let allowed = |scale: f32| match self.scheme {
                Quantization::Nf4 { .. } => scale >= 0.0,
                Quantization::Mxfp { .. } => scale.is_normal(),
                _ => scale != 0.0,
            };
            // Page slots that no row uses are undefined, and usually zero.
            for &scale in
                scratch.scales.iter().filter(|&&scale| self.map.slots.is_none() || scale != 0.0)
            {
                ensure!(scale.is_finite() && allowed(scale), "it has the invalid scale {scale:?}");
            }
            if let (Quantization::PerChannelAffine { .. }, Some((min, max))) =
                (&self.scheme, self.storage.integer_range())
            {
                let inside = scratch.zero_points.iter().all(|&z| (min..=max).contains(&z.into()));
                ensure!(inside, "a zero point is outside the range of {}", self.storage);
            }
        }
        Ok(())
    }
}

/// What each code stands for before its zero point and scale.
pub(crate) fn levels(scheme: &Quantization, storage: ElementType, codes: &[u8], out: &mut [f32]) {
    match scheme {
        Quantization::Nf4 { .. } => look_up(&NF4_LEVELS, codes, out),
        _ => widen_to_f32(storage, codes, out),
    }
}

/// Calls `update` on the first `first_run` of `values` with one parameter, and on each `run` after
/// with the next.
#[inline(always)]
fn for_each_run<P: Copy>(
    mut values: &mut [f32],
    (mut length, run): (usize, usize),
    parameters: &[P],
    update: impl Fn(&mut [f32], P),
) {
    for &parameter in parameters {
        let (current, rest) = values.split_at_mut(length.min(values.len()));
        update(current, parameter);
        (values, length) = (rest, run);
    }
}

#[inline(always)]
fn scale_runs<S: Simd>(simd: S, values: &mut [f32], runs: (usize, usize), scales: &[f32]) {
    if runs.1 == 1 {
        return values.iter_mut().zip(scales).for_each(|(value, scale)| *value *= scale);
    }
    for_each_run(
        values,
        runs,
        scales,
        #[inline(always)]
        |values, scale| {
            // Explicit vectors spare short runs the set-up of a general loop.
            let (groups, tail) = values.as_chunks_mut::<16>();
            for group in groups {
                (f32x16::from_slice(simd, group) * scale).store_slice(group);
            }
            tail.iter_mut().for_each(|value| *value *= scale);
        },
    );
}
