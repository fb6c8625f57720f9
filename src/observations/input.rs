//! A tensor in memory: its rules, and its fingerprint.

use std::collections::HashSet;

use hry_core::descriptor::TensorDescriptor;
use hry_core::layout::LayoutDescriptor;
use hry_core::values::{Decoder, ValueType};
use hry_core::{BufferHandle, Shape, Tensor};
use sha2::{Digest, Sha256};

use crate::Result;
use crate::error::{ensure, invalid};

/// Names a row of a tensor. It is not blank.
pub type ObservationId = String;
/// Names what an observation was made of. It is not blank.
pub type SampleId = String;
/// Names how observations are represented. It is not blank.
pub type RepresentationId = String;

/// The type of a tensor's elements. The numbers are those in the fingerprint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NdTensorDType {
    /// `float64`
    F64 = 1,
    /// `float32`
    F32 = 2,
    /// `uint8`
    U8 = 3,
    /// `int32`
    I32 = 4,
    /// One byte for each, 0 or 1.
    Bool = 5,
}

impl NdTensorDType {
    pub(super) const ALL: [Self; 5] = [Self::F64, Self::F32, Self::U8, Self::I32, Self::Bool];

    pub(super) fn value_type(self) -> ValueType {
        match self {
            Self::F64 => ValueType::F64,
            Self::F32 => ValueType::F32,
            Self::U8 => ValueType::U8,
            Self::I32 => ValueType::I32,
            Self::Bool => ValueType::Bool,
        }
    }

    /// The bytes of one element.
    pub fn element_size(self) -> usize {
        self.value_type().width()
    }
}

/// A contiguous, row-major tensor whose axis 0 runs over observations.
#[derive(Clone, Debug, PartialEq)]
pub struct NdTensorInput {
    /// Names the tensor in its store.
    pub tensor_id: String,
    /// How the observations are represented.
    pub representation_id: RepresentationId,
    /// What the producer holds it in, such as `ndarray`.
    pub container: String,
    /// The type of the elements.
    pub dtype: NdTensorDType,
    /// All dimensions. The first is the number of observations.
    pub shape: Vec<usize>,
    /// A distinct id for each row.
    pub observation_ids: Vec<ObservationId>,
    /// The sample of each row. Rows may share one, and the fingerprint leaves them out.
    pub sample_ids: Option<Vec<SampleId>>,
    /// The elements, little-endian.
    pub data: Vec<u8>,
    /// Whether each row is present. An absent one still has its bytes in `data`.
    pub row_presence: Option<Vec<bool>>,
}

/// The bytes of a tensor of `shape`.
fn byte_size(dtype: NdTensorDType, shape: &[usize]) -> Result<usize> {
    let elements = Shape::new(shape.iter().map(|&size| size as u64).collect())
        .and_then(|shape| shape.elements());
    Ok(elements.map_err(|cause| invalid!("shape: {cause}"))? as usize * dtype.element_size())
}

impl NdTensorInput {
    /// Checks every rule. An error starts with the field that breaks one.
    pub fn validate(&self) -> Result<()> {
        let (Self { shape, observation_ids, data, .. }, is_blank) =
            (self, |id: &String| id.trim().is_empty());
        for (field, id) in [
            ("tensor_id", &self.tensor_id),
            ("representation_id", &self.representation_id),
            ("container", &self.container),
        ] {
            ensure!(!is_blank(id), "{field}: it is blank");
        }
        let rows =
            *shape.first().ok_or_else(|| invalid!("shape: it lacks the observation axis"))?;
        let size = byte_size(self.dtype, shape)?;
        ensure!(
            data.len() == size,
            "data: it has {} bytes, but shape {shape:?} takes {size}",
            data.len()
        );
        let lengths = [
            ("observation_ids", Some(observation_ids.len())),
            ("sample_ids", self.sample_ids.as_ref().map(Vec::len)),
            ("row_presence", self.row_presence.as_ref().map(Vec::len)),
        ];
        for (field, length) in
            lengths.into_iter().filter_map(|(field, length)| Some((field, length?)))
        {
            ensure!(length == rows, "{field}: it has {length} entries for {rows} rows");
        }
        for (field, ids) in [
            ("observation_ids", &observation_ids[..]),
            ("sample_ids", self.sample_ids.as_deref().unwrap_or_default()),
        ] {
            ids.iter()
                .position(is_blank)
                .map_or(Ok(()), |row| Err(invalid!("{field}: that of row {row} is blank")))?;
        }
        let mut seen =
            HashSet::with_capacity_and_hasher(rows, foldhash::fast::RandomState::default());
        for id in observation_ids {
            ensure!(seen.insert(id), "observation_ids: `{id}` occurs twice");
        }
        if self.dtype == NdTensorDType::Bool
            && let Some(at) = data.iter().position(|&byte| byte > 1)
        {
            return Err(invalid!("data: the boolean at byte {at} is {}, not 0 or 1", data[at]));
        }
        Ok(())
    }

    /// The content fingerprint in lower-case hex, which equals that of the `dag-ml-data` project.
    pub fn fingerprint(&self) -> String {
        fn number(hash: &mut Sha256, number: usize) {
            hash.update((number as u64).to_le_bytes());
        }
        fn sized(hash: &mut Sha256, bytes: &[u8]) {
            number(hash, bytes.len());
            hash.update(bytes);
        }
        let hash = &mut Sha256::new_with_prefix(b"dag-ml-data.nd-tensor.v2\0");
        [&self.tensor_id, &self.representation_id, &self.container]
            .iter()
            .for_each(|id| sized(hash, id.as_bytes()));
        [self.dtype as usize, self.shape.len()]
            .iter()
            .chain(&self.shape)
            .for_each(|&size| number(hash, size));
        number(hash, self.observation_ids.len());
        self.observation_ids.iter().for_each(|id| sized(hash, id.as_bytes()));
        sized(hash, &self.data);
        number(hash, self.row_presence.is_some().into());
        self.row_presence.iter().for_each(|presence| sized(hash, bytemuck::cast_slice(presence)));
        hex::encode(hash.finalize_reset())
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.shape[1..].iter().product::<usize>() * self.dtype.element_size()
    }
}

/// Borrowed elements in any order, such as those of a NumPy view.
#[derive(Clone, Copy, Debug)]
pub struct StridedView<'a> {
    /// The type of the elements.
    pub dtype: NdTensorDType,
    /// All dimensions.
    pub shape: &'a [usize],
    /// The bytes from one element to the next along each axis. They may be zero or negative.
    pub strides: &'a [isize],
    /// Where in `data` the element at index zero starts.
    pub offset: usize,
    /// The memory that holds all elements.
    pub data: &'a [u8],
}

impl StridedView<'_> {
    /// Copies the elements in row-major order, as [`NdTensorInput::data`] takes them.
    pub fn to_row_major(&self) -> Result<Vec<u8>> {
        let Self { dtype, shape, strides, offset, data } = *self;
        let size = byte_size(dtype, shape)?;
        ensure!(
            strides.len() == shape.len(),
            "strides: there are {} for {} axes",
            strides.len(),
            shape.len()
        );
        // Strides of whole elements are the usual case; any others make each element an axis of bytes.
        let width = dtype.element_size();
        let is_whole = dtype != NdTensorDType::Bool
            && !shape.is_empty()
            && strides.iter().all(|stride| stride % width as isize == 0);
        let (unit, inner) =
            if is_whole { (dtype.value_type(), None) } else { (ValueType::U8, Some(width as u64)) };
        let shape = Shape::new(shape.iter().map(|&size| size as u64).chain(inner).collect())?;
        let strides = strides
            .iter()
            .map(|&stride| (stride / unit.width() as isize) as i64)
            .chain(inner.map(|_| 1));
        let (layout, buffers) = (
            LayoutDescriptor::Strided { strides: strides.collect() },
            vec![BufferHandle::host(data.len() as u64)],
        );
        let decoder = TensorDescriptor::new(
            1,
            0,
            unit.element_type(),
            shape,
            offset as u64,
            layout,
            buffers,
            None,
            None,
            None,
            None,
        )
        .and_then(|descriptor| Decoder::new(Tensor::new(descriptor, vec![data])?))
        .map_err(|cause| invalid!("strides: {cause}"))?;
        let mut out = Vec::with_capacity(size);
        decoder.for_each_piece(0..decoder.len(), 1, |values| out.extend_from_slice(values.bytes()));
        Ok(out)
    }
}
