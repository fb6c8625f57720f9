use std::ops::Range;

use super::quantize::{Extent, Parameters, extend};
use super::{QuantizeSpec, Scheme, cast};
use crate::descriptor::TensorDescriptor;
use crate::error::ensure;
use crate::kernels::{Detail, Summary, vectorized};
use crate::values::dequantize::{ParameterMap, levels};
use crate::values::{ValueBuffer, ValueType, Values, value_form};
use crate::{ElementType, Result, Shape};

/// Elements that are encoded together, few enough to stay in the second-level cache.
const SLAB: u64 = 1 << 15;
/// Past this many elements, a slab is split and its scales come from a pass of their own.
const MAX_SLAB: u64 = 1 << 20;

/// How values are to be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// As another element type.
    Cast(ElementType),
    /// As codes and scales.
    Quantize(QuantizeSpec),
}

/// How far stored values are from the values given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Loss(Summary);

impl Loss {
    /// Adds the loss of more values.
    pub fn merge(&mut self, other: &Self) {
        self.0.merge(&other.0);
    }

    /// The largest absolute error.
    pub fn max(&self) -> f64 {
        self.0.abs_max().unwrap_or(0.0)
    }

    /// The root of the mean squared error.
    pub fn rms(&self) -> f64 {
        self.0.norm() / (self.0.count().max(1) as f64).sqrt()
    }
}

/// The encoded form of one slab.
#[derive(Debug)]
pub struct Slab {
    /// Codes for buffer 0, to go through a [`Packer`](super::Packer).
    pub codes: Vec<u8>,
    /// Bytes to append to buffers 1 and 2.
    pub parameters: [Vec<u8>; 2],
    /// The values as they will read.
    pub stored: ValueBuffer,
    /// The error introduced.
    pub loss: Loss,
}

/// Encodes a tensor in slabs, which may be done in parallel and are then joined in order.
///
/// If [`needs_survey`](Self::needs_survey), every slab goes through [`survey`](Self::survey) first.
pub struct Encoder {
    encoding: Encoding,
    descriptor: TensorDescriptor,
    map: ParameterMap,
    /// Slabs of whole units share no scale. Without such a unit, `extents` spans the tensor.
    unit: Option<u64>,
    extents: Vec<Extent>,
    /// Parameters that are given, and not chosen.
    kept: Vec<Option<Parameters>>,
}

impl Encoder {
    /// Fails if `encoding` does not fit `shape`.
    pub fn new(encoding: Encoding, shape: Shape) -> Result<Self> {
        let descriptor = match encoding {
            Encoding::Cast(target) => {
                cast::check_target(target).and_then(|_| TensorDescriptor::dense(target, shape))?
            }
            Encoding::Quantize(spec) => spec.descriptor(&shape, (1.0, 0))?,
        };
        let parameters = descriptor.quantization().and_then(|scheme| scheme.parameter_buffers());
        let map = ParameterMap::new(descriptor.shape(), parameters, None);
        let unit = match (encoding, parameters) {
            (Encoding::Cast(_), _) => Some(1),
            (_, None) => None,
            _ => map.regular_run().or(map.block.map(|_| map.size * map.inner)),
        };
        let unit = unit.filter(|&unit| (1..=MAX_SLAB).contains(&unit));
        let extents = vec![(0.0, 0.0); if unit.is_none() { map.count() as usize } else { 0 }];
        Ok(Self { encoding, descriptor, map, unit, extents, kept: Vec::new() })
    }

    /// Uses these parameters, in the order of the tensor's own, wherever one is given. Values that
    /// were decoded with a parameter then get the codes that they had.
    pub fn keep(&mut self, parameters: Vec<Option<Parameters>>) -> Result<()> {
        let count = self.map.count();
        ensure!(
            parameters.len() as u64 == count,
            "it has {count} scales, not {}",
            parameters.len()
        );
        self.kept = parameters;
        Ok(())
    }

    fn choose(&self, spec: QuantizeSpec, index: u64, extent: Extent) -> Parameters {
        self.kept.get(index as usize).copied().flatten().unwrap_or_else(|| spec.parameters(extent))
    }

    /// The type that the stored values read as.
    pub fn value_type(&self) -> Result<ValueType> {
        Ok(value_form(&self.descriptor)?.0)
    }

    /// The element ranges to encode. An empty tensor has one, which is empty.
    pub fn slabs(&self) -> Vec<Range<u64>> {
        let step = self.unit.map_or(SLAB, |unit| (SLAB / unit).max(1) * unit);
        let elements = self.elements();
        (0..elements.max(1))
            .step_by(step as usize)
            .map(|start| start..elements.min(start + step))
            .collect()
    }

    fn elements(&self) -> u64 {
        self.map.outer * self.map.size * self.map.inner
    }

    /// Whether scales depend on more than one slab.
    pub fn needs_survey(&self) -> bool {
        self.unit.is_none()
    }

    /// Takes note of the values of the slab that starts at element `start`.
    pub fn survey(&mut self, start: u64, values: Values) -> Result<()> {
        let values = self.quantizable(start, values)?;
        if self.needs_survey() {
            measure(&self.map, start, &values, 0, &mut self.extents);
        }
        Ok(())
    }

    fn quantizable(&self, start: u64, values: Values) -> Result<Vec<f64>> {
        let reals = values.to_f64();
        cast::check(&reals, start, self.descriptor.element_type(), |at| {
            (reals[at] as f32).is_finite()
        })?;
        Ok(reals)
    }

    /// Encodes the slab that starts at element `start`.
    pub fn encode(&self, start: u64, values: Values) -> Result<Slab> {
        let (codes, parameters, stored) = match self.encoding {
            Encoding::Cast(target) => {
                let codes = cast::to_codes(values, target, start)?;
                let stored = cast::read_back(&codes, target, self.value_type()?);
                (codes, Default::default(), stored)
            }
            Encoding::Quantize(spec) => {
                self.quantize(spec, start, self.quantizable(start, values)?)
            }
        };
        let (mut errors, given) = (stored.values().to_f64(), values.to_f64());
        vectorized!(for (error, &given) in errors.iter_mut().zip(&given) {
            *error = if given.is_finite() { *error - given } else { 0.0 };
        });
        Ok(Slab {
            codes,
            parameters,
            stored,
            loss: Loss(Summary::of(errors[..].into(), Detail::Full)),
        })
    }

    fn quantize(
        &self,
        spec: QuantizeSpec,
        start: u64,
        mut values: Vec<f64>,
    ) -> (Vec<u8>, [Vec<u8>; 2], ValueBuffer) {
        let range = start..start + values.len() as u64;
        let choose = |first: u64, extents: &[Extent]| {
            let numbered = (first..).zip(extents);
            numbered.map(|(index, &extent)| self.choose(spec, index, extent)).collect::<Vec<_>>()
        };
        // A slab of whole units has parameters of its own. Otherwise the last slab carries them all.
        let (first, own) = match self.unit {
            Some(unit) if !values.is_empty() => {
                let per_unit = self.map.count() / (self.elements() / unit);
                let mut extents =
                    vec![(0.0, 0.0); (values.len() as u64 / unit * per_unit) as usize];
                let first = start / unit * per_unit;
                measure(&self.map, start, &values, first, &mut extents);
                (first, choose(first, &extents))
            }
            _ if range.end == self.elements() => (0, choose(0, &self.extents)),
            _ => (0, Vec::new()),
        };
        let parameters = |index: u64| match own.get((index - first) as usize) {
            Some(&parameters) => parameters,
            None => self.choose(spec, index, self.extents[index as usize]),
        };
        vectorized!(self.map.for_each_run(
            range.clone(),
            #[inline(always)]
            |run, index| {
                let (scale, zero_point) = parameters(index);
                let inverse = if scale == 0.0 { 0.0 } else { 1.0 / f64::from(scale) };
                // Adding a zero would drop the sign of another, which float codes keep.
                let shift = -i64::from(zero_point) as f64;
                values[run].iter_mut().for_each(|value| *value = *value * inverse - shift);
            }
        ));
        let codes = spec.codes(&values);
        let mut stored = ValueBuffer::zeroed(ValueType::F32, values.len());
        let restored = stored.typed_mut::<f32>();
        self.descriptor
            .quantization()
            .iter()
            .for_each(|scheme| levels(scheme, spec.storage, &codes, restored));
        vectorized!(self.map.for_each_run(
            range,
            #[inline(always)]
            |run, index| {
                let (scale, zero_point) = parameters(index);
                restored[run]
                    .iter_mut()
                    .for_each(|level| *level = scale * (*level - zero_point as f32));
            }
        ));
        (self.pad(start, codes), parameter_bytes(spec, &own), stored)
    }

    /// Follows each line along the axis with the zero codes that complete its last block.
    fn pad(&self, start: u64, codes: Vec<u8>) -> Vec<u8> {
        let ParameterMap { size, inner, block, .. } = self.map;
        let padding = ((size.next_multiple_of(block.unwrap_or(1)) - size) * inner) as usize;
        if padding == 0 {
            return codes;
        }
        let (line, mut rest) = ((size * inner) as usize, &codes[..]);
        let mut left_in_line = line - start as usize % line;
        let mut padded = Vec::with_capacity(2 * codes.len());
        while let Some(completed) = rest.split_off(..left_in_line) {
            padded.extend_from_slice(completed);
            padded.resize(padded.len() + padding, 0);
            left_in_line = line;
        }
        padded.extend_from_slice(rest);
        padded
    }

    /// The descriptor of the result, once any survey is complete.
    pub fn descriptor(&self) -> Result<TensorDescriptor> {
        match (self.encoding, self.extents.first()) {
            (Encoding::Quantize(spec), Some(&extent)) if spec.scheme == Scheme::PerTensor => {
                spec.descriptor(self.descriptor.shape(), self.choose(spec, 0, extent))
            }
            _ => Ok(self.descriptor.clone()),
        }
    }
}

/// Widens `extents`, which start at parameter `first`, to the values from element `start` on.
fn measure(map: &ParameterMap, start: u64, values: &[f64], first: u64, extents: &mut [Extent]) {
    vectorized!(map.for_each_run(
        start..start + values.len() as u64,
        #[inline(always)]
        |run, index| {
            let extent = &mut extents[(index - first) as usize];
            *extent = extend(*extent, &values[run]);
        }
    ));
}

fn parameter_bytes(spec: QuantizeSpec, parameters: &[Parameters]) -> [Vec<u8>; 2] {
    let scales = parameters.iter().map(|parameters| parameters.0);
    let zero_points = parameters.iter().filter(|_| spec.has_zero_points());
    let zero_points = zero_points.flat_map(|parameters| parameters.1.to_le_bytes()).collect();
    match spec.scheme {
        Scheme::PerTensor => Default::default(),
        Scheme::Mxfp => [scales.map(|scale| (scale.to_bits() >> 23) as u8).collect(), zero_points],
        _ => [scales.flat_map(f32::to_le_bytes).collect(), zero_points],
    }
}
