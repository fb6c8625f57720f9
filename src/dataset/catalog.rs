//! The catalog view: one row for each tensor, from footers alone unless `tensor` is used.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListArray, StringArray, StructArray,
};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field, Fields, Int64Type, Schema, SchemaRef};
use hry_core::descriptor::{Statistic, Statistics, TensorDescriptor};
use hry_core::values::value_form;

use super::files::OpenFiles;
use super::fragment::{Dataset, Fragment, OpenFragment, Rows, View, Visit};
use crate::Result;
use crate::error::Context;
use crate::expr::functions::Slice;
use crate::mapping::stored::{self, Named};
use crate::mapping::tensor_type::item;
use crate::store::{Object, ReadOptions};
use crate::table::{BATCH_BYTES, Selection, TensorFile, TensorReader};

const TENSOR: usize = 14;
/// The most rows whose descriptors are fetched together.
const MAX_PART_ROWS: u64 = 8192;

fn list() -> DataType {
    DataType::List(item(DataType::Int64))
}

fn shard_fields() -> Fields {
    ["parent_shape", "offset"].map(|name| Arc::new(Field::new(name, list(), true))).into()
}

fn statistics_fields() -> Fields {
    let field = |(name, value, _)| match value {
        Statistic::Count(_) => Field::new(name, DataType::Int64, true),
        Statistic::Real(_) => Field::new(name, DataType::Float64, true),
        Statistic::Flag(_) => Field::new(name, DataType::Boolean, true),
    };
    Statistics::default().fields().into_iter().map(field).collect()
}

pub(crate) static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
    use DataType::*;
    let columns = [
        ("file", Utf8),
        ("name", Utf8),
        ("dtype", Utf8),
        ("shape", list()),
        ("elements", Int64),
        ("bytes", Int64),
        ("layout", Utf8),
        ("quantization", Utf8),
        ("quantization_params", Utf8),
        ("stats", Struct(statistics_fields())),
        ("shard", Struct(shard_fields())),
        ("composition", Utf8),
        ("member_of", Utf8),
        ("member_names", List(item(Utf8))),
    ];
    let fields = columns.into_iter().map(|(name, data_type)| Field::new(name, data_type, true));
    Arc::new(Schema::new(fields.chain([stored::field("tensor")]).collect::<Fields>()))
});

fn needs_descriptor(column: usize) -> bool {
    !matches!(SCHEMA.field(column).name().as_str(), "file" | "name" | "member_of" | "member_names")
}

/// With `roots_only`, the members of a composite appear only within its `tensor`.
pub(crate) fn dataset(name: &str, files: Vec<Arc<TensorFile>>, roots_only: bool) -> Dataset {
    let fragment = |file: Arc<TensorFile>| {
        let tensors = if roots_only { file.roots().collect() } else { (0..file.len()).collect() };
        Box::new(CatalogFragment { file, tensors }) as _
    };
    Dataset {
        name: name.to_owned(),
        view: View::Catalog,
        revision: 0,
        unread_footers: None,
        indexes: None,
        schema: Arc::clone(&SCHEMA),
        fragments: files.into_iter().map(fragment).collect(),
    }
}

pub(crate) fn tensor_files(files: &OpenFiles) -> Result<Vec<Arc<TensorFile>>> {
    files.files.iter().map(|(_, file)| file.tensors().cloned()).collect()
}

#[derive(Debug)]
struct CatalogFragment {
    file: Arc<TensorFile>,
    /// The tensor of each row.
    tensors: Arc<[usize]>,
}

impl Fragment for CatalogFragment {
    fn object(&self) -> &Arc<Object> {
        &self.file.object
    }

    fn zones(&self) -> Vec<Range<u64>> {
        std::iter::once(0..self.tensors.len() as u64).collect()
    }

    fn is_seekable(&self) -> bool {
        true
    }

    fn row_bytes(&self, column: usize) -> usize {
        match column {
            TENSOR => self.file.object.size as usize / self.file.len().max(1),
            // A descriptor that must be fetched counts as wide, so that filters on names go first.
            _ if needs_descriptor(column) && !self.file.has_own_manifest() => 512,
            _ => 32,
        }
    }

    /// Tensors differ in size by far too much for a count of rows to balance the parts.
    fn split(&self, rows: Range<u64>, _: u64, columns: &[usize]) -> Vec<Range<u64>> {
        let (mut parts, mut bytes): (Vec<Range<u64>>, _) = (Vec::new(), 0);
        for row in rows {
            let size = if columns.contains(&TENSOR) {
                self.file.footprint(self.tensors[row as usize])
            } else {
                0
            };
            bytes += size;
            match parts
                .last_mut()
                .filter(|last| bytes <= BATCH_BYTES as u64 && row - last.start < MAX_PART_ROWS)
            {
                Some(last) => last.end += 1,
                None => {
                    parts.push(row..row + 1);
                    bytes = size;
                }
            }
        }
        parts
    }

    fn open(&self, options: &ReadOptions) -> Result<Box<dyn OpenFragment>> {
        Ok(Box::new(OpenCatalog {
            reader: TensorReader::open(&self.file, options)?,
            tensors: Arc::clone(&self.tensors),
        }))
    }
}

struct OpenCatalog {
    reader: TensorReader,
    tensors: Arc<[usize]>,
}

impl OpenFragment for OpenCatalog {
    fn visit(&self, rows: Range<u64>, _: &[usize], visit: Visit) -> Result<()> {
        visit(self, rows)?;
        self.reader.source.check_unchanged()
    }
}

fn texts<T: AsRef<str>>(values: impl Iterator<Item = Option<T>>) -> ArrayRef {
    Arc::new(values.collect::<StringArray>())
}

/// A dynamic dimension is null.
fn shapes<'a>(shapes: impl Iterator<Item = Option<&'a [u64]>>) -> ArrayRef {
    Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(
        shapes.map(|shape| Some(shape?.iter().map(|&size| size.try_into().ok()))),
    ))
}

fn statistics(descriptors: &[&TensorDescriptor]) -> ArrayRef {
    let sections: Vec<_> = descriptors
        .iter()
        .map(|descriptor| descriptor.statistics().map(Statistics::fields))
        .collect();
    let column = |(index, field): (usize, &Arc<Field>)| -> ArrayRef {
        let values = sections.iter().map(|fields| {
            fields.map(|fields| fields[index]).filter(|field| field.2).map(|field| field.1)
        });
        match field.data_type() {
            DataType::Int64 => Arc::new(
                values
                    .map(|value| {
                        if let Statistic::Count(count) = value? {
                            count.try_into().ok()
                        } else {
                            None
                        }
                    })
                    .collect::<Int64Array>(),
            ),
            DataType::Float64 => Arc::new(
                values
                    .map(|value| if let Statistic::Real(real) = value? { Some(real) } else { None })
                    .collect::<Float64Array>(),
            ),
            _ => Arc::new(
                values.map(|value| Some(value? == Statistic::Flag(true))).collect::<BooleanArray>(),
            ),
        }
    };
    let (fields, declared) =
        (statistics_fields(), NullBuffer::from_iter(sections.iter().map(Option::is_some)));
    Arc::new(StructArray::new(
        fields.clone(),
        fields.iter().enumerate().map(column).collect(),
        Some(declared),
    ))
}

impl Rows for OpenCatalog {
    fn read_slice(
        &self,
        column: usize,
        rows: &Selection,
        slice: &Slice,
    ) -> Result<Option<ArrayRef>> {
        if column != TENSOR || self.reader.source.is_mapped() {
            return Ok(None);
        }
        let sliced = |row: u64| {
            let tensor = self.tensors[row as usize];
            let name = self.reader.file.name(tensor);
            let shape = value_form(self.reader.descriptor(tensor)?).in_tensor(name)?.1;
            let shape: Vec<_> = shape.into_iter().map(|size| size as usize).collect();
            let read = |span| Ok((self.reader.values(tensor, &[span])?.into_array(None)?, None));
            let row = slice.of_span(&shape, 1, read).in_tensor(name)?;
            self.reader.release(tensor);
            Named::of_row(name, &row)
        };
        stored::to_array(&rows.rows().map(sliced).collect::<Result<Vec<_>>>()?).map(Some)
    }

    fn read(&self, column: usize, rows: &Selection) -> Result<ArrayRef> {
        let (file, name) = (&self.reader.file, SCHEMA.field(column).name().as_str());
        let tensors: Vec<_> = rows.rows().map(|row| self.tensors[row as usize]).collect();
        let placed = file
            .describe(&self.reader.source, if needs_descriptor(column) { &tensors } else { &[] })?;
        let descriptors: Vec<_> = placed.iter().map(|placed| &placed.descriptor).collect();
        let (each, described) = (tensors.iter().copied(), descriptors.iter());
        let count = |of: fn(&TensorDescriptor) -> Option<u64>| {
            Arc::new(described.clone().map(|d| of(d)?.try_into().ok()).collect::<Int64Array>())
        };
        Ok(match name {
            "file" => texts(each.map(|_| Some(file.object.location.as_str()))),
            "name" => texts(each.map(|tensor| Some(file.name(tensor)))),
            "dtype" => texts(described.map(|descriptor| Some(descriptor.element_type().name()))),
            "shape" => shapes(described.map(|descriptor| Some(&**descriptor.shape()))),
            "elements" => count(|descriptor| descriptor.shape().elements().ok()),
            "bytes" => count(|descriptor| Some(descriptor.byte_size())),
            "layout" => texts(described.map(|descriptor| Some(descriptor.layout().name()))),
            "quantization" => {
                texts(described.map(|descriptor| Some(descriptor.quantization()?.name())))
            }
            "quantization_params" => texts(
                described.map(|descriptor| serde_json::to_string(descriptor.quantization()?).ok()),
            ),
            "stats" => statistics(&descriptors),
            "shard" => {
                let shards = described.map(|descriptor| descriptor.shard());
                let parts = vec![
                    shapes(shards.clone().map(|shard| Some(&*shard?.parent_shape))),
                    shapes(shards.clone().map(|shard| Some(&*shard?.offset))),
                ];
                Arc::new(StructArray::new(
                    shard_fields(),
                    parts,
                    Some(shards.map(|shard| shard.is_some()).collect()),
                ))
            }
            "composition" => {
                texts(described.map(|descriptor| Some(descriptor.layout().composition()?.name())))
            }
            "member_of" => texts(each.map(|tensor| Some(file.name(file.head(tensor)?)))),
            "member_names" => {
                let members = each.map(|tensor| tensor + 1..file.family(tensor).end);
                let offsets = arrow::buffer::OffsetBuffer::from_lengths(
                    members.clone().map(|members| members.len()),
                );
                Arc::new(ListArray::new(
                    item(DataType::Utf8),
                    offsets,
                    texts(members.flatten().map(|member| Some(file.name(member)))),
                    None,
                ))
            }
            _ => {
                let load = |tensor| {
                    Ok(Some(Named {
                        name: file.name(tensor).to_owned(),
                        tensor: self.reader.tensor(tensor)?,
                    }))
                };
                stored::to_array(&each.map(load).collect::<Result<Vec<_>>>()?)?
            }
        })
    }
}
