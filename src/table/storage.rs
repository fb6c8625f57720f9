//! How the Arrow type of a column is spread over tensors.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use hry_core::values::{ValueType, value_form};
use serde::{Deserialize, Serialize};

use super::TensorFile;
use crate::Result;
use crate::error::{ensure, invalid};
use crate::mapping::tensor_type::list_child;
use crate::mapping::values::value_type;

/// One level of a column. Tensors are named, and hold Arrow's own buffers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ColumnStorage {
    /// A `bool` tensor, if there are nulls.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub validity: Option<String>,
    /// A `uint8` tensor of the bytes that the null slots had, if they were kept. No query reads it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub under_nulls: Option<String>,
    #[serde(flatten)]
    pub form: Form,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "form", rename_all = "snake_case")]
pub(super) enum Form {
    Null,
    /// `shape` is the tensor's, less its first dimension.
    Values {
        tensor: String,
        shape: Vec<u64>,
    },
    Bytes {
        offsets: String,
        bytes: String,
    },
    Dictionary {
        codes: String,
        offsets: String,
        bytes: String,
        /// The mean length of a value, in the stretch of slots where that is greatest.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        value_bytes: Option<u64>,
    },
    /// A list of any kind whose rows have one length.
    FixedList {
        length: u64,
        item: Box<ColumnStorage>,
    },
    List {
        offsets: String,
        item: Box<ColumnStorage>,
    },
    Struct {
        fields: Vec<ColumnStorage>,
    },
}

pub(super) fn is_bytes(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(data_type, Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView)
}

/// The type that a column is cast to before it is stored, and back from when it is read.
pub(super) fn stand_in(data_type: &DataType) -> Option<DataType> {
    match data_type {
        DataType::Dictionary(_, values) if !is_bytes(values) => Some(DataType::clone(values)),
        DataType::RunEndEncoded(_, values) => Some(values.data_type().clone()),
        DataType::ListView(item) | DataType::LargeListView(item) => {
            Some(DataType::LargeList(Arc::clone(item)))
        }
        _ => None,
    }
}

/// The child of a list or map.
pub(super) fn item_field(data_type: &DataType) -> Result<&FieldRef> {
    match data_type {
        DataType::Map(entries, _) => Ok(entries),
        _ => list_child(data_type).ok_or_else(|| mismatch(data_type)),
    }
}

pub(super) fn mismatch(data_type: &DataType) -> crate::Error {
    invalid!("its tensors do not hold the type {data_type}")
}

/// The values that store one slot of a fixed-width type, and how many of them.
pub(super) fn leaf_form(data_type: &DataType) -> Option<(ValueType, usize)> {
    use arrow::datatypes::IntervalUnit::DayTime;
    Some(match (value_type(data_type), data_type, data_type.primitive_width()) {
        (Some(value_type), ..) => (value_type, 1),
        (_, DataType::FixedSizeBinary(width), _) => (ValueType::U8, usize::try_from(*width).ok()?),
        (_, DataType::Interval(DayTime), _) => (ValueType::I32, 2),
        (.., Some(4)) => (ValueType::I32, 1),
        (.., Some(8)) => (ValueType::I64, 1),
        (.., width) => (ValueType::U8, width?),
    })
}

impl ColumnStorage {
    pub fn new(form: Form) -> Self {
        Self { validity: None, under_nulls: None, form }
    }

    /// Every tensor of this level and those below.
    pub fn tensors(&self) -> Vec<&str> {
        let (own, children): (Vec<&String>, &[Self]) = match &self.form {
            Form::Null => (vec![], &[]),
            Form::Values { tensor, .. } => (vec![tensor], &[]),
            Form::Bytes { offsets, bytes } => (vec![offsets, bytes], &[]),
            Form::Dictionary { codes, offsets, bytes, .. } => (vec![codes, offsets, bytes], &[]),
            Form::FixedList { item, .. } => (vec![], std::slice::from_ref(item)),
            Form::List { offsets, item } => (vec![offsets], std::slice::from_ref(item)),
            Form::Struct { fields } => (vec![], fields),
        };
        own.into_iter()
            .chain(&self.validity)
            .chain(&self.under_nulls)
            .map(String::as_str)
            .chain(children.iter().flat_map(Self::tensors))
            .collect()
    }

    /// The one tensor that holds the column's values as `[rows, …]`, and the length of a row.
    /// Only the column's own level may have nulls.
    pub fn dense(&self) -> Option<(&str, u64)> {
        match &self.form {
            Form::Values { tensor, .. } => Some((tensor, 1)),
            Form::FixedList { length, item } if item.validity.is_none() => {
                item.dense().and_then(|(tensor, inner)| Some((tensor, inner.checked_mul(*length)?)))
            }
            _ => None,
        }
    }

    /// About how many bytes the dictionary codes of this level and those below stand for.
    pub fn spelled_bytes(&self, file: &TensorFile) -> u64 {
        let elements = |name: &str| {
            let placed = file.position(name).ok().and_then(|tensor| file.known(tensor));
            placed.and_then(|placed| placed.descriptor.shape().elements().ok()).unwrap_or(0)
        };
        match &self.form {
            Form::Dictionary { codes, offsets, bytes, value_bytes } => {
                let mean_entry = elements(bytes) / elements(offsets).saturating_sub(1).max(1);
                let length = value_bytes.unwrap_or(mean_entry).min(elements(bytes));
                length.saturating_mul(elements(codes))
            }
            Form::FixedList { item, .. } | Form::List { item, .. } => item.spelled_bytes(file),
            Form::Struct { fields } => {
                fields.iter().map(|field| field.spelled_bytes(file)).fold(0, u64::saturating_add)
            }
            Form::Null | Form::Values { .. } | Form::Bytes { .. } => 0,
        }
    }

    pub fn has_nulls(&self) -> bool {
        self.validity.is_some()
            || match &self.form {
                Form::FixedList { item, .. } | Form::List { item, .. } => item.has_nulls(),
                Form::Struct { fields } => fields.iter().any(Self::has_nulls),
                _ => false,
            }
    }

    /// Checks that the file's descriptors hold `data_type`, and gives the number of slots if they
    /// show it.
    pub fn check(&self, data_type: &DataType, file: &TensorFile) -> Result<Option<u64>> {
        let data_type = &stand_in(data_type).unwrap_or_else(|| data_type.clone());
        let form = |name: &str| -> Result<_> {
            let placed = file.known(file.position(name)?).ok_or_else(|| mismatch(data_type))?;
            Ok(value_form(&placed.descriptor)?)
        };
        let count = |name: &str, types: &[ValueType]| -> Result<u64> {
            let (value_type, shape) = form(name)?;
            ensure!(
                types.contains(&value_type),
                "tensor `{name}` no longer has the type {}",
                types[0].element_type()
            );
            Ok(shape.iter().product())
        };
        let bounds = |offsets: &str| {
            Ok::<_, crate::Error>(count(offsets, &[ValueType::I64])?.checked_sub(1))
        };
        let slots = match &self.form {
            Form::Null => None,
            Form::Values { tensor, shape } => {
                let (value_type, lanes) =
                    leaf_form(data_type).ok_or_else(|| mismatch(data_type))?;
                ensure!(
                    form(tensor)?.1.get(1..) == Some(shape),
                    "tensor `{tensor}` no longer has rows of shape {shape:?}"
                );
                count(tensor, &[value_type])?.checked_div(lanes as u64)
            }
            Form::Bytes { offsets, bytes } => {
                count(bytes, &[ValueType::U8]).and(bounds(offsets))?
            }
            Form::Dictionary { codes, offsets, bytes, .. } => {
                count(bytes, &[ValueType::U8]).and(bounds(offsets))?;
                Some(count(codes, &[ValueType::U8, ValueType::U16, ValueType::U32])?)
            }
            Form::FixedList { length, item } => item
                .check(item_field(data_type)?.data_type(), file)?
                .and_then(|items| items.checked_div(*length)),
            Form::List { offsets, item } => {
                item.check(item_field(data_type)?.data_type(), file).and(bounds(offsets))?
            }
            Form::Struct { fields } => {
                let DataType::Struct(types) = data_type else { return Err(mismatch(data_type)) };
                agreed(
                    fields.iter().zip(types).map(|(field, of)| field.check(of.data_type(), file)),
                )?
            }
        };
        agreed([
            Ok(slots),
            self.validity.as_ref().map(|name| count(name, &[ValueType::Bool])).transpose(),
        ])
    }
}

/// The one count among `counts`.
pub(super) fn agreed(counts: impl IntoIterator<Item = Result<Option<u64>>>) -> Result<Option<u64>> {
    let counts: Vec<u64> =
        counts.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
    ensure!(
        counts.windows(2).all(|pair| pair[0] == pair[1]),
        "its tensors differ in their number of rows"
    );
    Ok(counts.first().copied())
}
