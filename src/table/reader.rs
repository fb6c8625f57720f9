//! Reading the bytes and values of a file's tensors, fetching only what is asked for.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::{BooleanBuffer, Buffer};
use hry_core::descriptor::TensorDescriptor;
use hry_core::kernels::{Detail, Summary};
use hry_core::layout::LayoutDescriptor;
use hry_core::values::{
    Decoder, ValueBuffer, ValueType, has_bytewise_size, row_window, value_form,
};
use hry_core::{ElementType, Tensor, crc32c};
use parking_lot::Mutex;

use super::file::{Placed, TensorFile, block_count};
use super::manifest::BLOCK_BYTES;
use super::{BATCH_BYTES, MAX_BATCH_BYTES};
use crate::Result;
use crate::error::{Context, ensure, invalid};
use crate::mapping::values::Numbers;
use crate::store::{ReadOptions, Source};

/// Bytes of one buffer of a tensor.
type Request = (usize, Range<u64>);

/// It is locked while its decoder is built, so that this happens once.
type DecoderSlot = Mutex<Option<Arc<Decoder<'static>>>>;

/// A file opened for one piece of work. Tensors are named by their position in it.
pub(crate) struct TensorReader {
    pub file: Arc<TensorFile>,
    pub source: Source,
    /// The checksums that were found right, if they are being checked.
    verified: Option<Mutex<HashSet<usize>>>,
    decoders: Mutex<HashMap<usize, Arc<DecoderSlot>>>,
}

impl TensorReader {
    pub fn open(file: &Arc<TensorFile>, options: &ReadOptions) -> Result<Self> {
        Ok(Self {
            source: Source::open(&file.object, options)?,
            verified: (options.verify_checksums && file.has_own_manifest()).then(Mutex::default),
            decoders: Mutex::default(),
            file: Arc::clone(file),
        })
    }

    fn placed(&self, tensor: usize) -> Result<&Placed> {
        match self.file.known(tensor) {
            Some(placed) => Ok(placed),
            None => Ok(self.file.describe(&self.source, &[tensor])?[0]),
        }
    }

    pub fn descriptor(&self, tensor: usize) -> Result<&TensorDescriptor> {
        Ok(&self.placed(tensor)?.descriptor)
    }

    fn named<T>(&self, tensor: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().in_tensor(self.file.name(tensor))
    }

    fn bytes(&self, tensor: usize, requests: &[Request]) -> Result<Vec<Buffer>> {
        let buffers = &self.placed(tensor)?.buffers;
        let locate = |(buffer, range): &Request| {
            let Range { start, end } = buffers[*buffer];
            ensure!(
                range.end <= end - start,
                "its buffer of {} bytes is too short for its shape",
                end - start
            );
            Ok(start + range.start..start + range.end)
        };
        let mut ranges = requests.iter().map(locate).collect::<Result<Vec<_>>>()?;
        let Some(verified) = &self.verified else { return self.source.read(&ranges) };

        // Blocks that are read for the first time are read whole, in the same requests.
        let (mut blocks, known) = (Vec::new(), verified.lock());
        for (buffer, range) in requests.iter().filter(|(_, range)| !range.is_empty()) {
            let first = self.file.first_checksums[tensor]
                + buffers[..*buffer].iter().map(block_count).sum::<usize>();
            for block in range.start / BLOCK_BYTES..range.end.div_ceil(BLOCK_BYTES) {
                let (checksum, start) =
                    (first + block as usize, buffers[*buffer].start + block * BLOCK_BYTES);
                if !known.contains(&checksum) && blocks.last() != Some(&checksum) {
                    blocks.push(checksum);
                    ranges.push(start..buffers[*buffer].end.min(start + BLOCK_BYTES));
                }
            }
        }
        drop(known);
        let mut read = self.source.read(&ranges)?;
        for ((&block, bytes), range) in
            blocks.iter().zip(read.drain(requests.len()..)).zip(&ranges[requests.len()..])
        {
            let intact = crc32c(&bytes) == self.file.manifest.checksums[block];
            ensure!(
                intact,
                "its data is damaged: the checksum of bytes {range:?} of the file does not match"
            );
        }
        verified.lock().extend(blocks);
        Ok(read)
    }

    /// A tensor as it is stored, with its members.
    pub fn tensor(&self, tensor: usize) -> Result<Tensor<Buffer>> {
        self.named(tensor, || self.assemble(tensor, |node, requests| self.bytes(node, requests)))
    }

    fn assemble(
        &self,
        tensor: usize,
        read: impl Fn(usize, &[Request]) -> Result<Vec<Buffer>>,
    ) -> Result<Tensor<Buffer>> {
        let mut nodes = Vec::new();
        for node in self.file.family(tensor) {
            let descriptor = self.descriptor(node)?;
            let whole: Vec<_> = descriptor
                .buffers()
                .iter()
                .map(|handle| 0..handle.byte_size())
                .enumerate()
                .collect();
            nodes.push(Ok((descriptor.clone(), read(node, &whole)?)));
        }
        Tensor::from_nodes(&mut nodes.into_iter())?.ok_or_else(|| invalid!("it is missing"))
    }

    /// Copies one buffer in bounded pieces.
    pub fn copy_buffer(&self, tensor: usize, buffer: usize, out: &mut dyn Write) -> Result<()> {
        let size = self.descriptor(tensor)?.buffers()[buffer].byte_size();
        for start in (0..size).step_by(BATCH_BYTES) {
            let request = (buffer, start..size.min(start + BATCH_BYTES as u64));
            let piece = self
                .named(tensor, || self.bytes(tensor, &[request]))
                .in_file(&self.file.object.location)?;
            out.write_all(&piece[0])?;
        }
        Ok(())
    }

    /// A decoder of the whole tensor, which is kept until [`Self::release`].
    pub fn decoder(&self, tensor: usize) -> Result<Arc<Decoder<'static>>> {
        let slot = Arc::clone(self.decoders.lock().entry(tensor).or_default());
        let mut slot = slot.lock();
        if let Some(decoder) = &*slot {
            return Ok(Arc::clone(decoder));
        }
        let read = |node: usize, requests: &[Request]| {
            // Mapped bytes count as read only when they are decoded.
            let mapped =
                self.placed(node)?.buffers.iter().map(|range| self.source.mapped(range.clone()));
            match mapped.collect::<Option<Vec<_>>>().filter(|_| self.verified.is_none()) {
                Some(buffers) => Ok(buffers),
                None => self.bytes(node, requests),
            }
        };
        let decoder = self.named(tensor, || Ok(Decoder::new(self.assemble(tensor, read)?)?))?;
        Ok(Arc::clone(slot.insert(Arc::new(decoder))))
    }

    pub fn release(&self, tensor: usize) {
        self.decoders.lock().remove(&tensor);
    }

    /// For each of `runs` of values, calls `visit` with a decoder and the run's place in it.
    pub fn with_decoders(
        &self,
        tensor: usize,
        runs: &[Range<u64>],
        mut visit: impl FnMut(&Decoder, Range<u64>),
    ) -> Result<()> {
        let descriptor = self.descriptor(tensor)?;
        let shape = self.value_form(tensor, runs)?.1;
        let row: u64 = shape.iter().skip(1).product::<u64>().max(1);
        let window =
            |run: &Range<u64>| row_window(descriptor, run.start / row..run.end.div_ceil(row));
        let whole = self.source.is_mapped() && self.verified.is_none();
        if !whole
            && runs.len() == 1
            && let Some((first, window)) =
                self.column_major_window(tensor, runs[0].start / row..runs[0].end.div_ceil(row))?
        {
            visit(&window, runs[0].start - first * row..runs[0].end - first * row);
            return Ok(());
        }
        let Some(windows) = runs
            .iter()
            .map(|run| if whole { None } else { window(run) })
            .collect::<Option<Vec<_>>>()
        else {
            let decoder = self.decoder(tensor)?;
            if whole {
                let share = total(runs) as f64 / decoder.len().max(1) as f64;
                self.source.count_mapped((share * self.file.footprint(tensor) as f64) as u64);
            }
            runs.iter().for_each(|run| visit(&decoder, run.clone()));
            return Ok(());
        };
        self.named(tensor, || {
            let requests: Vec<_> = windows
                .iter()
                .flat_map(|window| window.ranges.iter().cloned().enumerate())
                .collect();
            let mut buffers = self.bytes(tensor, &requests)?.into_iter();
            for (window, run) in windows.into_iter().zip(runs) {
                let buffers = buffers.by_ref().take(window.ranges.len()).collect();
                let skipped = window.first_row * row;
                visit(
                    &Decoder::new(Tensor::new(window.descriptor, buffers)?)?,
                    run.start - skipped..run.end - skipped,
                );
            }
            Ok(())
        })
    }

    /// The first of `rows` and a decoder of them, if the tensor is column-major and too large to
    /// read whole. They are a short run of every column.
    fn column_major_window(
        &self,
        tensor: usize,
        rows: Range<u64>,
    ) -> Result<Option<(u64, Decoder<'static>)>> {
        let descriptor = self.descriptor(tensor)?;
        let (stored, mut shape) = (descriptor.element_type(), descriptor.shape().to_vec());
        let suits = *descriptor.layout() == LayoutDescriptor::ColumnMajor
            && descriptor.quantization().is_none()
            && stored.bits() >= 8;
        let is_large = descriptor.byte_size() > MAX_BATCH_BYTES
            && stored.buffer_size(descriptor.shape().elements()?) <= descriptor.byte_size();
        if !suits || !is_large || rows.is_empty() {
            return Ok(None);
        }
        let (height, columns) = (shape[0], shape[1..].iter().product::<u64>());
        let byte = |column: u64, row: u64| {
            descriptor.byte_offset() + stored.buffer_size(column * height + row)
        };
        let requests: Vec<_> = (0..columns)
            .map(|column| (0, byte(column, rows.start)..byte(column, rows.end)))
            .collect();
        shape[0] = rows.end - rows.start;
        self.named(tensor, || {
            let bytes = self
                .bytes(tensor, &requests)?
                .iter()
                .map(Buffer::as_slice)
                .collect::<Vec<_>>()
                .concat();
            let window = TensorDescriptor::host(
                stored,
                hry_core::Shape::new(shape)?,
                LayoutDescriptor::ColumnMajor,
                &[bytes.len() as u64],
                None,
            )?;
            Ok(Some((rows.start, Decoder::new(Tensor::new(window, vec![bytes])?)?)))
        })
    }

    /// The type and shape of the values, which must include `runs`.
    fn value_form(&self, tensor: usize, runs: &[Range<u64>]) -> Result<(ValueType, Vec<u64>)> {
        self.named(tensor, || {
            let (value_type, shape) = value_form(self.descriptor(tensor)?)?;
            let len = shape.iter().product();
            ensure!(
                runs.iter().all(|run| run.start <= run.end && run.end <= len),
                "the table refers to values past its end"
            );
            Ok((value_type, shape))
        })
    }

    /// The values in `runs`, end to end. One run of plain values is not copied.
    pub fn values(&self, tensor: usize, runs: &[Range<u64>]) -> Result<Numbers> {
        let (descriptor, value_type) = (self.descriptor(tensor)?, self.value_form(tensor, runs)?.0);
        let width = value_type.width();
        if is_plain(descriptor) && value_type != ValueType::Bool {
            let bytes = match runs {
                [_] => self
                    .named(tensor, || self.bytes(tensor, &byte_requests(descriptor, width, runs)))?
                    .remove(0),
                _ => self.join_plain(tensor, width, runs)?.into(),
            };
            return Ok(Numbers::new(value_type, bytes));
        }
        // Nothing is allocated until the buffers are known to hold what the shape claims.
        let (mut values, mut filled) = (None, 0);
        self.with_decoders(tensor, runs, |decoder, run| {
            let out = values
                .get_or_insert_with(|| ValueBuffer::zeroed(value_type, total(runs) as usize))
                .bytes_mut();
            let length = (run.end - run.start) as usize * width;
            decoder.read(run.start, &mut out[filled..filled + length]);
            filled += length;
        })?;
        Ok(values.unwrap_or_else(|| ValueBuffer::zeroed(value_type, 0)).into())
    }

    /// The bytes of [`Self::values`], in memory of their own.
    pub fn copy_values(&self, tensor: usize, runs: &[Range<u64>]) -> Result<Vec<u8>> {
        let value_type = self.value_form(tensor, runs)?.0;
        match is_plain(self.descriptor(tensor)?) && value_type != ValueType::Bool {
            true => self.join_plain(tensor, value_type.width(), runs),
            false => Ok(self.values(tensor, runs)?.bytes.to_vec()),
        }
    }

    fn join_plain(&self, tensor: usize, width: usize, runs: &[Range<u64>]) -> Result<Vec<u8>> {
        let placed = self.placed(tensor)?;
        let requests = byte_requests(&placed.descriptor, width, runs);
        let whole =
            self.source.mapped(placed.buffers[0].clone()).filter(|_| self.verified.is_none());
        let pieces = whole.as_ref().and_then(|whole| {
            requests
                .iter()
                .map(|(_, range)| whole.get(range.start as usize..range.end as usize))
                .collect::<Option<Vec<_>>>()
        });
        if let Some(pieces) = pieces {
            self.source.count_mapped(total(runs) * width as u64);
            return Ok(pieces.concat());
        }
        Ok(self
            .named(tensor, || self.bytes(tensor, &requests))?
            .iter()
            .map(Buffer::as_slice)
            .collect::<Vec<_>>()
            .concat())
    }

    /// The booleans in `runs`, end to end.
    pub fn flags(&self, tensor: usize, runs: &[Range<u64>]) -> Result<BooleanBuffer> {
        let (descriptor, value_type) = (self.descriptor(tensor)?, self.value_form(tensor, runs)?.0);
        self.named(tensor, || {
            ensure!(value_type == ValueType::Bool, "it does not hold booleans");
            if !is_plain(descriptor) {
                let values = self.values(tensor, runs)?.bytes;
                return Ok(BooleanBuffer::collect_bool(values.len(), |index| values[index] != 0));
            }
            let origin = descriptor.byte_offset();
            let requests: Vec<_> = runs
                .iter()
                .map(|run| (0, origin + run.start / 8..origin + run.end.div_ceil(8)))
                .collect();
            let bits = |run: &Range<u64>| {
                (run.start % 8) as usize..(run.start % 8 + run.end - run.start) as usize
            };
            let pieces = self.bytes(tensor, &requests)?;
            if let ([piece], [run]) = (&pieces[..], runs) {
                return Ok(BooleanBuffer::new(piece.clone(), bits(run).start, bits(run).len()));
            }
            let mut joined = BooleanBufferBuilder::new(total(runs) as usize);
            pieces
                .iter()
                .zip(runs)
                .for_each(|(piece, run)| joined.append_packed_range(bits(run), piece));
            Ok(joined.finish())
        })
    }

    /// Passes all values to `visit` in bounded pieces.
    pub fn for_each_piece(
        &self,
        tensor: usize,
        mut visit: impl FnMut(Numbers) -> Result<()>,
    ) -> Result<()> {
        const STEP: u64 = 1 << 20;
        let len = self.value_form(tensor, &[])?.1.iter().product();
        let outcome = (0..len).step_by(STEP as usize).try_for_each(|start| {
            visit(
                self.values(tensor, std::slice::from_ref(&(start..len.min(start + STEP))))
                    .in_file(&self.file.object.location)?,
            )
        });
        self.release(tensor);
        outcome
    }

    pub fn summarize(&self, tensor: usize) -> Result<Summary> {
        let mut summary = Summary::default();
        self.for_each_piece(tensor, |piece| {
            summary.merge(&Summary::of(piece.values(), Detail::Full));
            Ok(())
        })?;
        Ok(summary)
    }
}

/// The bytes of `runs` of a plain tensor's values.
fn byte_requests(descriptor: &TensorDescriptor, width: usize, runs: &[Range<u64>]) -> Vec<Request> {
    let byte = |value: u64| descriptor.byte_offset() + value * width as u64;
    runs.iter().map(|run| (0, byte(run.start)..byte(run.end))).collect()
}

pub(super) fn total(runs: &[Range<u64>]) -> u64 {
    runs.iter().map(|run| run.end - run.start).sum()
}

/// Whether the bytes are the values in row-major order, as Arrow lays them out.
pub(super) fn is_plain(descriptor: &TensorDescriptor) -> bool {
    let stored: ElementType = descriptor.element_type();
    *descriptor.layout() == LayoutDescriptor::RowMajor
        && descriptor.quantization().is_none()
        && (stored.is_complex() || stored.value_type().map(ValueType::element_type) == Some(stored))
        && !has_bytewise_size(descriptor)
}
