//! The metadata of tensor columns.
//!
//! We read and write it ourselves because arrow-rs's JSON and pyarrow's are not compatible.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::{ensure, invalid};

/// The name of Arrow's extension type for tensors of one shape.
pub const FIXED_SHAPE_TENSOR: &str = "arrow.fixed_shape_tensor";
pub(crate) const VARIABLE_SHAPE_TENSOR: &str = "arrow.variable_shape_tensor";
pub(crate) const EXTENSION_NAME: &str = "ARROW:extension:name";
pub(crate) const EXTENSION_METADATA: &str = "ARROW:extension:metadata";

/// The parameters of an `arrow.fixed_shape_tensor` column.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorType {
    /// The dimensions of each row, in stored order.
    #[serde(default)]
    pub shape: Vec<usize>,
    /// A name for each of those dimensions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dim_names: Option<Vec<String>>,
    /// Logical axis `i` is stored axis `permutation[i]`, as in `numpy.transpose`.
    #[serde(default, alias = "permutations", skip_serializing_if = "Option::is_none")]
    pub permutation: Option<Vec<usize>>,
}

impl TensorType {
    /// A row-major type without names.
    pub fn new(shape: Vec<usize>) -> Self {
        Self { shape, ..Self::default() }
    }

    /// The type of `field`, if it is a valid `arrow.fixed_shape_tensor`.
    pub fn of(field: &Field) -> Result<Option<Self>> {
        let (Some(FIXED_SHAPE_TENSOR), Some(json), &DataType::FixedSizeList(_, size)) =
            (field.extension_type_name(), field.extension_type_metadata(), field.data_type())
        else {
            return Ok(None);
        };
        let this: Self = serde_json::from_str(json)
            .map_err(|error| invalid!("invalid tensor metadata: {error}"))?;
        let shape = &this.shape;
        ensure!(
            list_size(shape)? == size,
            "tensor shape {shape:?} does not fit rows of {size} values"
        );
        this.check_rank(shape.len())?;
        Ok(Some(this))
    }

    pub(crate) fn check_rank(&self, rank: usize) -> Result<()> {
        let named = self.dim_names.as_ref().is_none_or(|names| names.len() == rank);
        ensure!(named, "the tensor metadata does not name each of {rank} dimensions");
        self.permutation.iter().try_for_each(|axes| check_permutation(axes, rank))
    }

    /// The permutation, unless it changes nothing.
    pub(crate) fn effective_permutation(&self) -> Option<&[usize]> {
        self.permutation.as_deref().filter(|axes| !axes.is_sorted())
    }

    /// The type of the same values in logical order.
    pub fn logical(&self) -> Self {
        let Some(axes) = self.effective_permutation() else { return self.clone() };
        let dim_names = self.dim_names.as_ref().map(|names| permute(names, axes));
        Self { shape: permute(&self.shape, axes), dim_names, permutation: None }
    }

    /// A field of this type whose elements are `element`.
    pub fn field(&self, name: &str, element: DataType, nullable: bool) -> Result<Field> {
        let list = DataType::FixedSizeList(item(element), list_size(&self.shape)?);
        self.label(Field::new(name, list, nullable))
    }

    /// Marks `field` as being of this type.
    pub(crate) fn label(&self, field: Field) -> Result<Field> {
        Ok(with_extension(field, FIXED_SHAPE_TENSOR, serde_json::to_string(self)?))
    }
}

pub(crate) fn with_extension(mut field: Field, name: &str, metadata: String) -> Field {
    field.metadata_mut().insert(EXTENSION_NAME.into(), name.into());
    field.metadata_mut().insert(EXTENSION_METADATA.into(), metadata);
    field
}

/// The child of a list. pyarrow requires that of a tensor to be nullable.
pub(crate) fn item(element: DataType) -> FieldRef {
    Arc::new(Field::new_list_field(element, true))
}

/// The child of any kind of list.
pub(crate) fn list_child(data_type: &DataType) -> Option<&FieldRef> {
    use DataType::*;
    match data_type {
        List(child)
        | LargeList(child)
        | FixedSizeList(child, _)
        | ListView(child)
        | LargeListView(child) => Some(child),
        _ => None,
    }
}

/// The type at the bottom of nested lists.
pub(crate) fn leaf_type(data_type: &DataType) -> &DataType {
    list_child(data_type).map_or(data_type, |child| leaf_type(child.data_type()))
}

/// The type of the values of a dictionary or of runs, and otherwise the type itself.
pub(crate) fn value_type_of(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => values,
        DataType::RunEndEncoded(_, values) => values.data_type(),
        plain => plain,
    }
}

/// Whether `test` holds for the type or for one that it nests.
pub(crate) fn contains_type(data_type: &DataType, test: &impl Fn(&DataType) -> bool) -> bool {
    let data_type = value_type_of(data_type);
    let in_child = |child: &FieldRef| contains_type(child.data_type(), test);
    test(data_type)
        || match data_type {
            DataType::Struct(fields) => fields.iter().any(in_child),
            DataType::Map(entries, _) => in_child(entries),
            other => list_child(other).is_some_and(in_child),
        }
}

/// `data_type` with each of its direct children replaced.
pub(crate) fn map_children(
    data_type: &DataType,
    mut change: impl FnMut(&FieldRef) -> FieldRef,
) -> DataType {
    use DataType::*;
    match data_type {
        List(child) => List(change(child)),
        LargeList(child) => LargeList(change(child)),
        ListView(child) => ListView(change(child)),
        LargeListView(child) => LargeListView(change(child)),
        FixedSizeList(child, size) => FixedSizeList(change(child), *size),
        Map(child, sorted) => Map(change(child), *sorted),
        Struct(fields) => Struct(fields.iter().map(change).collect()),
        other => other.clone(),
    }
}

/// Whether there is a fixed-size list of size 0 at any depth.
pub(crate) fn has_empty_list(data_type: &DataType) -> bool {
    match data_type {
        DataType::FixedSizeList(_, 0) => true,
        DataType::Struct(fields) => fields.iter().any(|field| has_empty_list(field.data_type())),
        other => list_child(other).is_some_and(|child| has_empty_list(child.data_type())),
    }
}

pub(crate) fn retyped(field: &Field, data_type: DataType) -> FieldRef {
    Arc::new(field.clone().with_data_type(data_type))
}

pub(crate) fn list_size(shape: &[usize]) -> Result<i32> {
    let product = shape
        .iter()
        .try_fold(1i32, |product, &size| product.checked_mul(size.max(1).try_into().ok()?));
    let product = product
        .ok_or_else(|| invalid!("a row of shape {shape:?} has more values than Arrow can hold"))?;
    Ok(if shape.contains(&0) { 0 } else { product })
}

pub(crate) fn permute<T: Clone>(items: &[T], axes: &[usize]) -> Vec<T> {
    axes.iter().map(|&axis| items[axis].clone()).collect()
}

pub(crate) fn check_permutation(axes: &[usize], rank: usize) -> Result<()> {
    let complete = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
    ensure!(complete, "{axes:?} is not a permutation of {rank} axes");
    Ok(())
}

/// The shape that metadata gives every row: Arrow's own, Hugging Face's or Ray's.
pub(crate) fn declared_shape(field: &Field) -> Result<Option<Vec<usize>>> {
    let json = field.extension_type_metadata().unwrap_or_default();
    Ok(match field.extension_type_name() {
        Some(name) if name.starts_with("datasets.features.features.Array") => {
            serde_json::from_str::<(Vec<usize>, String)>(json).ok().map(|(shape, _)| shape)
        }
        Some("ray.data.arrow_tensor" | "ray.data.arrow_tensor_v2") => {
            serde_json::from_str(json).ok()
        }
        _ => TensorType::of(field)?.map(|tensor| tensor.shape),
    })
}

/// Whether `field` claims to be a tensor but has lost its shape, as a union of two shapes does.
pub(crate) fn has_lost_shape(field: &Field) -> bool {
    field.extension_type_name() == Some(FIXED_SHAPE_TENSOR)
        && !matches!(TensorType::of(field), Ok(Some(_)))
}

/// `lists` with another type of number at the bottom.
pub(crate) fn with_leaf(lists: &DataType, leaf: &DataType) -> DataType {
    match list_child(lists) {
        Some(_) => map_children(lists, |child| retyped(child, with_leaf(child.data_type(), leaf))),
        None => leaf.clone(),
    }
}
