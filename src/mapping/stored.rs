//! The extension type that holds a tensor as it is stored.

use std::sync::{Arc, LazyLock};

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryBuilder, BinaryViewArray, ListArray, ListBuilder,
    StringBuilder, StructArray, make_view,
};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field, Fields};
use hry_core::Tensor;
use hry_core::descriptor::TensorDescriptor;

use super::tensor_type::{item, with_extension};
use crate::Result;
use crate::error::{Context, ensure, invalid};

/// The name of the extension type that holds any tensor exactly as it is stored.
///
/// It is a struct of `name`, the encoded `descriptor`, the descriptors of all `members` in write
/// order, and `buffers`: the bytes of every buffer in that order, cut into one or more pieces.
pub const STORED_TENSOR: &str = "hurray.tensor";

/// An Arrow binary value must stay below 2 GiB.
const MAX_PIECE: usize = i32::MAX as usize / 4096 * 4096;

static FIELDS: LazyLock<Fields> = LazyLock::new(|| {
    Fields::from(vec![
        Field::new("name", DataType::Utf8, false),
        Field::new("descriptor", DataType::Binary, false),
        Field::new("members", DataType::List(item(DataType::Binary)), false),
        Field::new("buffers", DataType::List(item(DataType::BinaryView)), false),
    ])
});

pub(crate) fn data_type() -> DataType {
    DataType::Struct(FIELDS.clone())
}

pub(crate) fn field(name: &str) -> Field {
    with_extension(Field::new(name, data_type(), true), STORED_TENSOR, String::new())
}

/// Judges by the struct's own fields, which SQL keeps even where it drops metadata.
pub(crate) fn is_stored(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Struct(fields) if fields.iter().map(|f| f.name()).eq(FIELDS.iter().map(|f| f.name())))
}

#[derive(Clone, Debug)]
pub(crate) struct Named {
    pub name: String,
    pub tensor: Tensor<Buffer>,
}

/// An array that shares the tensors' buffers. `piece` bounds the length of each binary value.
pub(crate) fn to_array_in_pieces(tensors: &[Option<Named>], piece: usize) -> Result<ArrayRef> {
    let (mut names, mut descriptors) = (StringBuilder::new(), BinaryBuilder::new());
    let mut members = ListBuilder::new(BinaryBuilder::new());
    let (mut views, mut blocks, mut counts) = (Vec::new(), Vec::new(), Vec::new());
    for row in tensors {
        let nodes = row.as_ref().map(|row| row.tensor.nodes()).unwrap_or_default();
        let mut encoded = nodes.iter().map(|node| node.descriptor().encode());
        names.append_value(row.as_ref().map_or("", |row| &row.name));
        descriptors.append_value(encoded.next().transpose()?.unwrap_or_default());
        members.append_value(encoded.map(|bytes| bytes.map(Some)).collect::<Result<Vec<_>, _>>()?);
        let before = views.len();
        for buffer in nodes.iter().flat_map(|node| node.buffers()) {
            for (index, bytes) in buffer.chunks(piece).enumerate() {
                views.push(make_view(bytes, blocks.len() as u32, 0));
                blocks.push(buffer.slice_with_length(index * piece, bytes.len()));
            }
        }
        counts.push(views.len() - before);
    }
    let pieces = Arc::new(BinaryViewArray::try_new(views.into(), blocks, None)?);
    let buffers = ListArray::try_new(
        item(DataType::BinaryView),
        OffsetBuffer::from_lengths(counts),
        pieces,
        None,
    )?;
    let columns: Vec<ArrayRef> = vec![
        Arc::new(names.finish()),
        Arc::new(descriptors.finish()),
        Arc::new(members.finish()),
        Arc::new(buffers),
    ];
    let nulls = NullBuffer::from_iter(tensors.iter().map(Option::is_some));
    Ok(Arc::new(StructArray::try_new(FIELDS.clone(), columns, Some(nulls))?))
}

pub(crate) fn to_array(tensors: &[Option<Named>]) -> Result<ArrayRef> {
    to_array_in_pieces(tensors, MAX_PIECE)
}

pub(crate) fn from_array(array: &dyn Array) -> Result<Vec<Option<Named>>> {
    ensure!(is_stored(array.data_type()), "expected {STORED_TENSOR}, found {}", array.data_type());
    let array = arrow::compute::cast(array, &data_type())?;
    let columns = array.as_struct().columns();
    let row = |row: usize| {
        let name = columns[0].as_string::<i32>().value(row).to_owned();
        let (members, pieces) =
            (columns[2].as_list::<i32>().value(row), columns[3].as_list::<i32>().value(row));
        let descriptors = [columns[1].as_binary::<i32>().value(row)].into_iter();
        let tensor = assemble(
            descriptors.chain(members.as_binary::<i32>().iter().flatten()),
            pieces.as_binary_view(),
        );
        Ok(Named { tensor: tensor.in_tensor(&name)?, name })
    };
    (0..array.len()).map(|index| array.is_valid(index).then(|| row(index)).transpose()).collect()
}

fn assemble<'a>(
    descriptors: impl Iterator<Item = &'a [u8]>,
    pieces: &BinaryViewArray,
) -> Result<Tensor<Buffer>> {
    let mismatch = || hry_core::Error::Invalid("its buffers do not match its descriptor".into());
    let mut remaining = 0..pieces.len();
    let mut next_buffer = |size: u64| {
        let (first, mut length) = (remaining.start, 0);
        while length < size {
            length += pieces.value(remaining.next().ok_or_else(mismatch)?).len() as u64;
        }
        let view = (remaining.start == first + 1)
            .then(|| arrow::array::ByteView::from(pieces.views()[first]));
        Ok(match view.filter(|view| view.length > arrow::array::MAX_INLINE_VIEW_LEN) {
            Some(view) => pieces.data_buffers()[view.buffer_index as usize]
                .slice_with_length(view.offset as usize, view.length as usize),
            None => {
                let mut joined = arrow::buffer::MutableBuffer::new(length as usize);
                (first..remaining.start)
                    .for_each(|piece| joined.extend_from_slice(pieces.value(piece)));
                joined.into()
            }
        })
    };
    let mut nodes = descriptors.map(|bytes| {
        let descriptor = TensorDescriptor::decode(bytes)?;
        let buffers = descriptor.buffers().iter().map(|handle| next_buffer(handle.byte_size()));
        let buffers = buffers.collect::<hry_core::Result<_>>()?;
        Ok((descriptor, buffers))
    });
    let tensor = Tensor::from_nodes(&mut nodes)?.filter(|_| nodes.next().is_none());
    tensor
        .filter(|_| remaining.is_empty())
        .ok_or_else(|| invalid!("it has more members or buffers than it declares"))
}
