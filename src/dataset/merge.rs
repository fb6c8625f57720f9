//! One schema for files whose columns differ.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use indexmap::IndexMap;

use crate::Result;
use crate::error::invalid;
use crate::mapping::tensor_type::{declared_shape, list_child, map_children, retyped};

/// The field that holds the values of both, if they differ only in how Arrow lays them out.
pub(crate) fn unify(first: &Field, second: &Field) -> Option<Field> {
    use DataType::*;
    let nullable = first.is_nullable() || second.is_nullable();
    if *first.data_type() == Null {
        return Some(second.clone().with_name(first.name()).with_nullable(true));
    }
    let shapes = declared_shape(first).ok()?.zip(declared_shape(second).ok()?);
    let data_type = match (first.data_type(), second.data_type()) {
        _ if shapes.is_some_and(|(first, second)| first != second) => return None,
        (own, Null) => return Some(first.clone().with_data_type(own.clone()).with_nullable(true)),
        (own, other) if own == other => own.clone(),
        (Dictionary(keys, values), Dictionary(other_keys, others)) if values == others => {
            Dictionary(
                std::cmp::max_by_key(keys, other_keys, |keys| keys.primitive_width()).clone(),
                values.clone(),
            )
        }
        (Dictionary(_, values), plain) | (plain, Dictionary(_, values)) if **values == *plain => {
            plain.clone()
        }
        (own, other) if own.is_string() && other.is_string() => LargeUtf8,
        (Binary | LargeBinary | BinaryView, Binary | LargeBinary | BinaryView) => LargeBinary,
        (List(own), LargeList(other)) | (LargeList(own), List(other)) => {
            LargeList(unify(own, other)?.into())
        }
        (FixedSizeList(_, own), FixedSizeList(_, other)) if own != other => return None,
        (Struct(own), Struct(other))
            if own.iter().map(|f| f.name()).eq(other.iter().map(|f| f.name())) =>
        {
            Struct(
                own.iter()
                    .zip(other)
                    .map(|(own, other)| unify(own, other))
                    .collect::<Option<Vec<_>>>()?
                    .into(),
            )
        }
        (own, other) if std::mem::discriminant(own) == std::mem::discriminant(other) => {
            let child = Arc::new(unify(list_child(own)?, list_child(other)?)?);
            map_children(own, |_| Arc::clone(&child))
        }
        _ => return None,
    };
    Some(first.clone().with_data_type(data_type).with_nullable(nullable))
}

fn conflict(
    (first, first_file): (&Field, &str),
    (second, second_file): (&Field, &str),
) -> crate::Error {
    let describe = |field: &Field| match declared_shape(field) {
        Ok(Some(shape)) => format!(
            "a {} tensor of shape {shape:?}",
            crate::mapping::tensor_type::leaf_type(field.data_type())
        ),
        _ => field.data_type().to_string(),
    };
    invalid!(
        "column `{}` is {} in {first_file}, but {} in {second_file}",
        first.name(),
        describe(first),
        describe(second)
    )
}

/// Files may have more categories together than the narrow keys of each can count.
fn with_wide_keys(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Dictionary(keys, values) if keys.primitive_width() < Some(4) => {
            DataType::Dictionary(DataType::Int32.into(), values.clone())
        }
        other => map_children(other, |child| retyped(child, with_wide_keys(child.data_type()))),
    }
}

/// Matches columns by name. One that some file lacks becomes nullable.
pub(super) fn merge<'a>(
    files: impl Iterator<Item = (&'a str, &'a SchemaRef)>,
) -> Result<SchemaRef> {
    let mut files: Vec<_> = files.collect();
    let is_alone = files.len() == 1;
    files.dedup_by(|next, last| next.1.fields() == last.1.fields());
    let [(_, first), ..] = files[..] else { return Ok(Arc::new(Schema::empty())) };
    let is_wide = |field: &FieldRef| with_wide_keys(field.data_type()) == *field.data_type();
    if is_alone || (files.len() == 1 && first.fields().iter().all(is_wide)) {
        return Ok(Arc::clone(first));
    }
    let mut columns = IndexMap::<&str, (Field, &str, usize)>::new();
    for (file, schema) in &files {
        for field in schema.fields() {
            let (merged, origin, seen) =
                columns.entry(field.name()).or_insert_with(|| (Field::clone(field), file, 0));
            *merged =
                unify(merged, field).ok_or_else(|| conflict((merged, origin), (field, file)))?;
            *seen += 1;
        }
    }
    let field = |(field, _, seen): (Field, _, usize)| {
        let data_type = with_wide_keys(field.data_type());
        let field = field.with_data_type(data_type);
        if seen < files.len() { field.with_nullable(true) } else { field }
    };
    Ok(Arc::new(Schema::new_with_metadata(
        columns.into_values().map(field).collect::<Vec<_>>(),
        first.metadata().clone(),
    )))
}

pub(super) fn check_declared<'a>(
    declared: &Schema,
    files: impl Iterator<Item = (&'a str, &'a SchemaRef)>,
) -> Result<()> {
    for (file, schema) in files {
        for (own, field) in declared
            .fields()
            .iter()
            .filter_map(|own| Some((own, schema.field_with_name(own.name()).ok()?)))
        {
            unify(own, field).ok_or_else(|| conflict((own, "the table"), (field, file)))?;
        }
    }
    Ok(())
}
