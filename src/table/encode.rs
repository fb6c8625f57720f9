//! Casting and quantizing tensors as they are written.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use hry_core::Shape;
use hry_core::descriptor::TensorDescriptor;
use hry_core::encode::{Encoder, Encoding, Loss, Packer, Parameters};
use hry_core::kernels::{Detail, Summary};

use super::scales::KeptScales;
use crate::Result;
use crate::error::{ensure, invalid};
use crate::mapping::tensor_type::{leaf_type, list_child};
use crate::mapping::values::{Numbers, value_type};
use crate::runtime::workers::compute;
use crate::store::{Spool, SpoolSpace};

/// Slabs that are read together and then encoded on all cores.
const SLABS_AT_ONCE: usize = 64;

/// Which columns or tensors are cast or quantized. A name may be a glob such as `*`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Encodings {
    pub(crate) rules: Vec<(String, Encoding)>,
    /// The columns whose values are to keep the scales that they were read with.
    pub(crate) kept_scales: Vec<(String, KeptScales)>,
}

impl Encodings {
    /// Adds a rule. An exact name beats a glob, and a later glob an earlier one.
    pub fn push(&mut self, name: impl Into<String>, encoding: Encoding) {
        self.rules.push((name.into(), encoding));
    }

    /// Whether there are no rules.
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Encoding> + '_ {
        self.rules.iter().map(|rule| rule.1)
    }

    pub(crate) fn matches(pattern: &str, name: &str) -> bool {
        pattern == name || glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(name))
    }

    /// Fails if a rule applies to none of `names`.
    pub(crate) fn check<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Result<()> {
        for (position, (pattern, _)) in self.rules.iter().enumerate() {
            ensure!(
                self.rules[..position].iter().all(|rule| rule.0 != *pattern),
                "`{pattern}` is to be stored in two ways"
            );
            let known = names.clone().any(|name| Self::matches(pattern, name));
            known.then_some(()).ok_or_else(|| {
                invalid!("there is no column or tensor `{pattern}` to cast or quantize")
            })?;
        }
        Ok(())
    }

    /// [`Self::find`] for a column of a table.
    pub(crate) fn of_column(&self, field: &Field) -> Result<Option<(Encoding, bool)>> {
        let leaf = leaf_type(field.data_type());
        let rank = 1 + usize::from(list_child(field.data_type()).is_some());
        let encoding = self.find(field.name(), leaf.is_floating(), rank);
        let is_number = value_type(leaf).is_some() && *leaf != DataType::Boolean;
        ensure!(
            is_number || encoding.is_none(),
            "only numbers can be cast or quantized, not {leaf}"
        );
        Ok(encoding)
    }

    /// The encoding of `name`, and whether it was named exactly. A glob picks only floats, and
    /// quantizes only from rank 2 up, where it saves most and costs least.
    pub(crate) fn find(&self, name: &str, is_float: bool, rank: usize) -> Option<(Encoding, bool)> {
        let suits =
            |encoding: &Encoding| is_float && (rank >= 2 || matches!(encoding, Encoding::Cast(_)));
        let escaped = glob::Pattern::escape(name);
        let exact = self
            .rules
            .iter()
            .find(|rule| rule.0 == name || rule.0 == escaped)
            .map(|rule| (rule.1, true));
        exact.or_else(|| {
            self.rules
                .iter()
                .rfind(|rule| Self::matches(&rule.0, name) && suits(&rule.1))
                .map(|rule| (rule.1, false))
        })
    }
}

/// What casting or quantizing one column or tensor saved, and what it cost.
#[derive(Clone, Debug)]
pub struct Saving {
    /// The column or tensor.
    pub name: String,
    /// Its size as it came.
    pub bytes_before: u64,
    /// Its size as it is stored.
    pub bytes_after: u64,
    /// The error introduced.
    pub loss: Loss,
}

pub(crate) struct Encoded {
    /// It has statistics of the values as they read back.
    pub descriptor: TensorDescriptor,
    pub buffers: Vec<Spool>,
    pub loss: Loss,
}

/// Encodes the values that `read` gives. If the encoding does not fit the shape, that is an error
/// if it is `required`, and otherwise gives `None`.
pub(crate) fn encode_tensor(
    (encoding, required): (Encoding, bool),
    shape: &Shape,
    kept: Option<Vec<Option<Parameters>>>,
    read: impl Fn(Range<u64>) -> Result<Numbers>,
    space: &Arc<SpoolSpace>,
) -> Result<Option<Encoded>> {
    let mut encoder = match Encoder::new(encoding, shape.clone()) {
        Err(_) if !required => return Ok(None),
        other => other?,
    };
    if let Some(kept) = kept.filter(|_| matches!(encoding, Encoding::Quantize(_))) {
        encoder.keep(kept)?;
    }
    let slabs = encoder.slabs();
    let groups = || {
        slabs.chunks(SLABS_AT_ONCE).map(|group| (group, group[0].start..group[group.len() - 1].end))
    };
    for (_, range) in groups().filter(|_| encoder.needs_survey()).collect::<Vec<_>>() {
        encoder.survey(range.start, read(range.clone())?.values())?;
    }
    let descriptor = encoder.descriptor()?;
    let mut buffers: Vec<_> = descriptor.buffers().iter().map(|_| Spool::new(space)).collect();
    let (mut packer, mut summary, mut loss) =
        (Packer::new(descriptor.element_type()), Summary::default(), Loss::default());
    for (group, range) in groups() {
        let values = read(range.clone())?;
        let encode = |index: usize| {
            let slab = &group[index];
            let within = (slab.start - range.start) as usize..(slab.end - range.start) as usize;
            let slab = encoder.encode(slab.start, values.values().slice(within))?;
            Ok::<_, hry_core::Error>((
                Summary::of(slab.stored.values(), Detail::Full),
                slab.loss,
                slab.codes,
                slab.parameters,
            ))
        };
        for slab in compute(group.len(), encode)? {
            let (slab_summary, slab_loss, codes, parameters) = slab?;
            summary.merge(&slab_summary);
            loss.merge(&slab_loss);
            buffers[0].append(&packer.push(codes))?;
            buffers[1..]
                .iter_mut()
                .zip(parameters)
                .try_for_each(|(buffer, bytes)| buffer.append(&bytes))?;
        }
    }
    buffers[0].append(&packer.finish())?;
    let descriptor = descriptor.with_statistics(Some(summary.statistics(encoder.value_type()?)))?;
    Ok(Some(Encoded { descriptor, buffers, loss }))
}
