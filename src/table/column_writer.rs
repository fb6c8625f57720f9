//! Spreading Arrow arrays over tensors.
//!
//! A slot that holds nothing, because it or its parent is null, is a filler: it is stored as zeros
//! and left out of the statistics, so what lay under the null never reaches the file.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use hry_core::descriptor::{Statistics, StatisticsMask};
use hry_core::encode::{Encoding, Parameters};
use hry_core::kernels::{Detail, Summary};
use hry_core::values::ValueType;
use hry_core::{ElementType, Shape};

use super::encode::{Saving, encode_tensor};
use super::leaf::{Bits, Collector, Offsets, Shared, Sink};
use super::storage::{ColumnStorage, Form, is_bytes, item_field, leaf_form, stand_in};
use super::text_writer::TextWriter;
use crate::Result;
use crate::error::{ensure, invalid};
use crate::mapping::tensor_type::{declared_shape, leaf_type};
use crate::mapping::values::{Numbers, value_bytes, value_type};

/// Most levels of lists, maps and structs in a column.
const MAX_NESTING: usize = 32;
/// Null rows of a dense list may take this many values, or 16 times as many as the other rows.
const FREE_FILLERS: u64 = 1 << 24;

pub(super) struct ColumnWriter {
    stand_in: Option<DataType>,
    slots: u64,
    /// Started at the first null.
    validity: Option<Bits>,
    body: Body,
}

enum Body {
    Null,
    Flags(Bits, Summary),
    Values(ValuesWriter),
    Text(TextWriter),
    FixedList {
        shape: Vec<u64>,
        item: Box<ColumnWriter>,
    },
    /// `shape` is what the column's metadata says that a flat list holds.
    List {
        lengths: Lengths,
        shape: Option<Vec<u64>>,
        item: Box<ColumnWriter>,
    },
    Struct(Vec<(String, ColumnWriter)>),
}

enum Lengths {
    /// No list has shown its length yet.
    Unknown,
    Uniform {
        length: u64,
        fillers: u64,
    },
    Ragged(Offsets),
}

struct ValuesWriter {
    value_type: ValueType,
    /// Values per slot, if that is an axis of the tensor.
    lanes: Option<u64>,
    /// Only plain numbers have statistics.
    summary: Option<Summary>,
    encoding: Option<(Encoding, bool)>,
    sink: Sink,
}

/// Where a level is in its column, and what comes of finishing it.
pub(super) struct Finish<'a> {
    pub column: &'a str,
    pub shared: &'a Shared,
    pub out: &'a mut Collector,
    pub kept_scales: Option<Vec<Option<Parameters>>>,
    /// The saving, and the type that the encoded values read as.
    pub encoded: Option<(Saving, ValueType)>,
}

impl ColumnWriter {
    pub fn new(
        field: &Field,
        encoding: Option<(Encoding, bool)>,
        shared: &Shared,
        depth: usize,
    ) -> Result<Self> {
        ensure!(depth <= MAX_NESTING, "its type nests deeper than the limit of {MAX_NESTING}");
        let stand_in = stand_in(field.data_type());
        let data_type = stand_in.as_ref().unwrap_or(field.data_type());
        let child = |field: &Field| Self::new(field, encoding, shared, depth + 1);
        let declared = declared_shape(field)?
            .map(|shape| shape.into_iter().map(|size| size as u64).collect::<Vec<_>>());
        let body = match data_type {
            DataType::Null => Body::Null,
            DataType::Boolean => Body::Flags(Bits::new(shared), Summary::default()),
            DataType::Dictionary(_, values) if is_bytes(values) => {
                Body::Text(TextWriter::new(data_type, shared)?)
            }
            _ if is_bytes(data_type) => Body::Text(TextWriter::new(data_type, shared)?),
            DataType::FixedSizeList(item, size) => Body::FixedList {
                shape: row_shape(declared, *size as u64),
                item: child(item)?.into(),
            },
            DataType::List(_) | DataType::LargeList(_) | DataType::Map(..) => {
                let numeric = value_type(leaf_type(data_type)).is_some();
                let lengths =
                    if numeric { Lengths::Unknown } else { Lengths::Ragged(Offsets::new(shared)?) };
                let item = item_field(data_type)?;
                let shape = declared.filter(|_| !item.data_type().is_nested());
                Body::List { lengths, shape, item: child(item)?.into() }
            }
            DataType::Struct(fields) => Body::Struct(
                fields
                    .iter()
                    .map(|field| Ok((field.name().clone(), child(field)?)))
                    .collect::<Result<_>>()?,
            ),
            _ => {
                let (stored, lanes) = leaf_form(data_type)
                    .ok_or_else(|| invalid!("the type {data_type} cannot be stored"))?;
                let lanes = Some(lanes as u64).filter(|&lanes| lanes != 1);
                let summary = value_type(data_type).map(|_| Summary::default());
                Body::Values(ValuesWriter {
                    value_type: stored,
                    lanes,
                    summary,
                    encoding,
                    sink: Sink::new(shared),
                })
            }
        };
        Ok(Self { stand_in, slots: 0, validity: None, body })
    }

    pub fn append(&mut self, array: &ArrayRef, shared: &Shared) -> Result<()> {
        let array = &match &self.stand_in {
            Some(stand_in) => cast(array, stand_in)?,
            None => Arc::clone(array),
        };
        let nulls = array
            .logical_nulls()
            .filter(|nulls| nulls.null_count() > 0 && !matches!(self.body, Body::Null));
        if self.validity.is_none() && nulls.is_some() {
            self.validity.insert(Bits::new(shared)).append_repeated(self.slots, true)?;
        }
        match (&mut self.validity, &nulls) {
            (Some(validity), Some(nulls)) => validity.append(nulls.inner())?,
            (Some(validity), None) => validity.append_repeated(array.len() as u64, true)?,
            (None, _) => {}
        }
        let Some(nulls) = nulls.filter(|_| !matches!(self.body, Body::Text(_))) else {
            return self.append_valid(array, shared);
        };
        if let Body::Values(values) = &mut self.body {
            self.slots += array.len() as u64;
            return values.append_with_nulls(array, &nulls, shared);
        }
        let mut done = 0;
        for (start, end) in nulls.valid_slices().chain([(array.len(), array.len())]) {
            self.fill((start - done) as u64, shared)?;
            self.append_valid(&array.slice(start, end - start), shared)?;
            done = end;
        }
        Ok(())
    }

    fn append_valid(&mut self, array: &ArrayRef, shared: &Shared) -> Result<()> {
        let before = self.slots;
        self.slots += array.len() as u64;
        match &mut self.body {
            _ if array.is_empty() => Ok(()),
            Body::Null => Ok(()),
            Body::Flags(bits, summary) => {
                summary.merge(&Summary::of(Numbers::of(array)?.values(), Detail::Full));
                bits.append(array.as_boolean().values())
            }
            Body::Values(values) => values.append(array, shared),
            Body::Text(text) => text.append(array, shared),
            Body::FixedList { item, .. } => {
                item.append(array.as_fixed_size_list().values(), shared)
            }
            Body::List { lengths, item, .. } => {
                let (offsets, items): (Vec<u64>, ArrayRef) =
                    match (array.as_list_opt::<i64>(), array.as_list_opt::<i32>()) {
                        (Some(list), _) => (
                            list.offsets().iter().map(|&at| at as u64).collect(),
                            Arc::clone(list.values()),
                        ),
                        (_, Some(list)) => (
                            list.offsets().iter().map(|&at| at as u64).collect(),
                            Arc::clone(list.values()),
                        ),
                        _ => (
                            array.as_map().offsets().iter().map(|&at| at as u64).collect(),
                            Arc::new(array.as_map().entries().clone()),
                        ),
                    };
                let sizes = offsets.windows(2).map(|pair| pair[1] - pair[0]);
                let first = offsets[1] - offsets[0];
                if matches!(lengths, Lengths::Unknown)
                    && before.saturating_mul(first) <= FREE_FILLERS
                {
                    item.append_filler(before * first, shared)?;
                    *lengths = Lengths::Uniform { length: first, fillers: before };
                }
                if !matches!(lengths, Lengths::Uniform { length, .. } if sizes.clone().all(|size| size == *length))
                {
                    lengths.ragged(before, shared)?.append(sizes)?;
                }
                item.append(
                    &items.slice(offsets[0] as usize, (offsets[array.len()] - offsets[0]) as usize),
                    shared,
                )
            }
            Body::Struct(fields) => fields
                .iter_mut()
                .zip(array.as_struct().columns())
                .try_for_each(|((_, field), array)| field.append(array, shared)),
        }
    }

    /// Appends slots whose parent is null.
    fn append_filler(&mut self, count: u64, shared: &Shared) -> Result<()> {
        self.validity.iter_mut().try_for_each(|validity| validity.append_repeated(count, true))?;
        self.fill(count, shared)
    }

    fn fill(&mut self, count: u64, shared: &Shared) -> Result<()> {
        let before = self.slots;
        self.slots += count;
        match &mut self.body {
            _ if count == 0 => Ok(()),
            Body::Null | Body::List { lengths: Lengths::Unknown, .. } => Ok(()),
            Body::Flags(bits, _) => bits.append_repeated(count, false),
            Body::Values(values) => values.sink.append_zeros(count * values.slot_bytes() as u64),
            Body::Text(text) => text.append_filler(count),
            Body::FixedList { shape, item } => {
                item.append_filler(count * shape.iter().product::<u64>(), shared)
            }
            Body::List { lengths: Lengths::Uniform { length, fillers }, item, .. }
                if (*fillers + count) * *length
                    <= FREE_FILLERS.max(16 * (before - *fillers) * *length) =>
            {
                *fillers += count;
                item.append_filler(count * *length, shared)
            }
            Body::List { lengths, .. } => {
                lengths.ragged(before, shared)?.append((0..count).map(|_| 0))
            }
            Body::Struct(fields) => {
                fields.iter_mut().try_for_each(|(_, field)| field.append_filler(count, shared))
            }
        }
    }

    /// `role` names this level within its column, and `shape` is that of its slots.
    pub fn finish(
        self,
        role: &str,
        shape: &[u64],
        ragged: bool,
        finish: &mut Finish,
    ) -> Result<ColumnStorage> {
        let at = (finish.column, role);
        let extended = |more: &[u64]| [shape, more].concat();
        // The values of nested lists keep the column's name, as long as they have its rows.
        let form = match self.body {
            Body::Null => Form::Null,
            Body::Flags(bits, summary) => {
                let statistics = Some(summary.statistics(ValueType::Bool));
                let tensor = finish.out.add_dense(
                    at,
                    ElementType::Bool,
                    shape,
                    statistics,
                    bits.finish()?,
                )?;
                Form::Values { tensor, shape: shape[1..].to_vec() }
            }
            Body::Values(values) => values.finish(role, shape, ragged, finish)?,
            Body::Text(text) => text.finish(at, shape, finish.shared, finish.out)?,
            Body::FixedList { shape: row, item } => Form::FixedList {
                length: row.iter().product(),
                item: item.finish(role, &extended(&row), ragged, finish)?.into(),
            },
            Body::List { lengths: Lengths::Uniform { length, .. }, shape: declared, item } => {
                Form::FixedList {
                    length,
                    item: item
                        .finish(role, &extended(&row_shape(declared, length)), ragged, finish)?
                        .into(),
                }
            }
            Body::List { mut lengths, item, .. } => {
                let offsets = lengths.ragged(self.slots, finish.shared)?;
                let per_row = shape[1..].iter().product::<u64>().max(1);
                let item = item
                    .finish(&format!("{role}:items"), &[offsets.end], true, finish)
                    .map_err(|error| match error {
                        crate::Error::Row { row, cause } => {
                            cause.at_row(offsets.slot_of(row) / per_row)
                        }
                        other => other,
                    })?;
                let Lengths::Ragged(offsets) = lengths else {
                    return Err(invalid!("its offsets are missing"));
                };
                Form::List { item: item.into(), offsets: offsets.finish(at, finish.out)? }
            }
            Body::Struct(fields) => {
                let field = |(name, field): (String, Self)| {
                    field.finish(&format!("{role}:{name}"), shape, ragged, finish)
                };
                Form::Struct { fields: fields.into_iter().map(field).collect::<Result<_>>()? }
            }
        };
        let role = format!("{role}:validity");
        let validity = self.validity.map(|bits| {
            finish.out.add_dense((at.0, &role), ElementType::Bool, shape, None, bits.finish()?)
        });
        Ok(ColumnStorage { validity: validity.transpose()?, ..ColumnStorage::new(form) })
    }
}

/// The declared shape, if rows of `length` values fit it.
fn row_shape(declared: Option<Vec<u64>>, length: u64) -> Vec<u64> {
    let fits = |shape: &Vec<u64>| {
        shape.iter().try_fold(1u64, |product, &size| product.checked_mul(size)) == Some(length)
    };
    declared.filter(fits).unwrap_or(vec![length])
}

impl Lengths {
    /// The offsets, begun now with those of the `slots` lists so far if they had one length.
    fn ragged(&mut self, slots: u64, shared: &Shared) -> Result<&mut Offsets> {
        let length = match *self {
            Self::Ragged(ref mut offsets) => return Ok(offsets),
            Self::Uniform { length, .. } => length,
            Self::Unknown => 0,
        };
        let mut offsets = Offsets::new(shared)?;
        offsets.append((0..slots).map(|_| length))?;
        *self = Self::Ragged(offsets);
        self.ragged(slots, shared)
    }
}

impl ValuesWriter {
    fn slot_bytes(&self) -> usize {
        self.value_type.width() * self.lanes.unwrap_or(1) as usize
    }

    fn summarize(&mut self, array: &dyn Array) -> Result<()> {
        if let Some(summary) = self.summary.as_mut() {
            summary.merge(&Summary::of(Numbers::of(array)?.values(), Detail::Full));
        }
        Ok(())
    }

    /// Values that are still to be encoded cannot go to their final place.
    fn store(&mut self, bytes: &[u8], shared: &Shared) -> Result<()> {
        self.sink.append(bytes, self.encoding.is_none().then_some(shared))
    }

    fn append(&mut self, array: &ArrayRef, shared: &Shared) -> Result<()> {
        // Pieces are summarized, checksummed and written while they are still cached.
        let step = ((512 << 10) / self.slot_bytes().max(1)).max(1);
        for start in (0..array.len()).step_by(step) {
            let piece = array.slice(start, step.min(array.len() - start));
            self.summarize(&piece)?;
            self.store(&value_bytes(&piece, self.slot_bytes()), shared)?;
        }
        Ok(())
    }

    fn append_with_nulls(
        &mut self,
        array: &ArrayRef,
        nulls: &arrow::buffer::NullBuffer,
        shared: &Shared,
    ) -> Result<()> {
        self.summarize(&arrow::compute::filter(array, &nulls.inner().clone().into())?)?;
        let width = self.slot_bytes();
        let mut bytes = value_bytes(array, width).to_vec();
        (!nulls.inner())
            .set_slices()
            .for_each(|(start, end)| bytes[start * width..end * width].fill(0));
        self.store(&bytes, shared)
    }

    fn finish(self, role: &str, shape: &[u64], ragged: bool, finish: &mut Finish) -> Result<Form> {
        let shape: Vec<u64> = shape.iter().copied().chain(self.lanes).collect();
        let form = |tensor| Form::Values { tensor, shape: shape[1..].to_vec() };
        if let (Some((encoding, required)), Sink::Spooled(spool), Some(summary)) =
            (self.encoding, &self.sink, self.summary)
        {
            let needs_rows = ragged
                && shape.len() == 1
                && matches!(encoding, Encoding::Quantize(_))
                && shape[0] > 0;
            ensure!(
                !needs_rows || !required,
                "its rows differ in length, so it cannot be quantized"
            );
            let width = self.value_type.width() as u64;
            let read = |range: std::ops::Range<u64>| {
                Ok(Numbers::new(
                    self.value_type,
                    spool.read(range.start * width..range.end * width)?,
                ))
            };
            let per_row = shape[1..].iter().product::<u64>().max(1);
            // Where there is nothing to quantize, only the type that it would read as matters.
            let nothing = shape.contains(&0) && matches!(encoding, Encoding::Quantize(_));
            let encoding =
                if needs_rows || nothing { Encoding::Cast(ElementType::Float32) } else { encoding };
            let encoded = encode_tensor(
                (encoding, required),
                &Shape::new(shape.clone())?,
                finish.kept_scales.take(),
                read,
                &finish.shared.space,
            );
            if let Some(mut encoded) =
                encoded.map_err(|error| error.at_element(|element| element / per_row))?
            {
                if summary.count() < shape.iter().product() {
                    // The encoder saw the fillers, which stay zero and so leave only these true.
                    let mask = StatisticsMask(StatisticsMask::NNZ.0 | StatisticsMask::NAN_INF.0);
                    let statistics =
                        encoded.descriptor.statistics().map(|all| Statistics { mask, ..*all });
                    encoded.descriptor = encoded.descriptor.with_statistics(statistics)?;
                }
                let (bytes_before, bytes_after) = (spool.len(), encoded.descriptor.byte_size());
                let saving = Saving {
                    name: finish.column.to_owned(),
                    bytes_before,
                    bytes_after,
                    loss: encoded.loss,
                };
                finish.encoded =
                    Some((saving, hry_core::values::value_form(&encoded.descriptor)?.0));
                let buffers = encoded.buffers.into_iter().map(Sink::Spooled).collect();
                return Ok(form(finish.out.add(finish.column, role, encoded.descriptor, buffers)));
            }
        }
        let statistics = self.summary.map(|summary| summary.statistics(self.value_type));
        Ok(form(finish.out.add_dense(
            (finish.column, role),
            self.value_type.element_type(),
            &shape,
            statistics,
            self.sink,
        )?))
    }
}
