//! Reading the bytes and values of a file's tensors, fetching only what is asked for.

use std::collections::HashMap;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::BooleanBufferBuilder;
use arrow::buffer::{BooleanBuffer, Buffer};
use hry_core::descriptor::TensorDescriptor;
use hry_core::kernels::{Detail, Summary};
use hry_core::layout::LayoutDescriptor;
use hry_core::values::{
    Decoder, RowWindow, ValueBuffer, ValueType, has_bytewise_size, row_window, value_form,
};
use hry_core::{ElementType, Tensor};
use parking_lot::Mutex;

use super::checksums::{Blocks, VerifiedBlocks};
use super::file::{Placed, TensorFile};
use super::{BATCH_BYTES, MAX_BATCH_BYTES};
use crate::error::{Context, ensure, invalid};
use crate::mapping::values::Numbers;
use crate::store::{ReadOptions, Source, Verification};
use crate::{Error, Result};

/// Bytes of one buffer of a tensor.
type Request = (usize, Range<u64>);

/// It is locked while its decoder is built, so that this happens once.
type DecoderSlot = Mutex<Option<Arc<Decoder<'static>>>>;

/// A file opened for one piece of work. Tensors are named by their position in it.
pub(crate) struct TensorReader {
    pub file: Arc<TensorFile>,
    pub source: Source,
    /// The blocks that need no further check, if checksums are being checked.
    verified: Option<Arc<VerifiedBlocks>>,
    decoders: Mutex<HashMap<usize, Arc<DecoderSlot>>>,
}

impl TensorReader {
    pub fn open(file: &Arc<TensorFile>, options: &ReadOptions) -> Result<Self> {
        let verified = match options.checksums {
            _ if !file.has_own_manifest() => None,
            Verification::Once => Some(Arc::clone(&file.verified)),
            Verification::Again => Some(VerifiedBlocks::new(&file.manifest.checksums).into()),
            Verification::Never => None,
        };
        Ok(Self {
            source: Source::open(&file.object, options)?,
            verified,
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

    /// Where a request lies in the file, and its blocks if any of them is still to be checked.
    fn locate(&self, tensor: usize, request: &Request) -> Result<(Range<u64>, Option<Blocks>)> {
        let (index, range) = request;
        let buffers = &self.placed(tensor)?.buffers;
        let buffer = &buffers[*index];
        let size = buffer.end - buffer.start;
        ensure!(range.end <= size, "its buffer of {size} bytes is too short for its shape");
        let range = buffer.start + range.start..buffer.start + range.end;
        let Some(verified) = &self.verified else { return Ok((range, None)) };

        let checksums = &self.file.manifest.checksums;
        let before: usize =
            buffers[..*index].iter().map(|other| checksums.block_count(other)).sum();
        let blocks = checksums.blocks(buffer, self.file.first_checksums[tensor] + before, &range);
        Ok((range, Some(blocks).filter(|blocks| !verified.contains_all(blocks))))
    }

    fn verify(&self, blocks: &Blocks, data: &[u8]) -> Result<()> {
        match &self.verified {
            Some(verified) => self.file.manifest.checksums.verify(blocks, data, verified),
            None => Ok(()),
        }
    }

    /// Blocks that are read for the first time are read whole, and checked.
    pub fn bytes(&self, tensor: usize, requests: &[Request]) -> Result<Vec<Buffer>> {
        let located: Vec<_> =
            requests.iter().map(|request| self.locate(tensor, request)).collect::<Result<_>>()?;
        let ranges: Vec<_> = located
            .iter()
            .map(|(range, blocks)| blocks.as_ref().map_or(range, |blocks| &blocks.bytes).clone())
            .collect();
        let mut pieces = self.source.read(&ranges)?;
        for (piece, (range, blocks)) in pieces.iter_mut().zip(located) {
            let Some(blocks) = blocks else { continue };
            self.verify(&blocks, piece)?;
            let skipped = (range.start - blocks.bytes.start) as usize;
            *piece = piece.slice_with_length(skipped, (range.end - range.start) as usize);
        }
        Ok(pieces)
    }

    /// Checks bytes that will be taken straight from the mapping.
    fn verify_mapped(&self, tensor: usize, request: &Request) -> Result<()> {
        let (_, Some(blocks)) = self.locate(tensor, request)? else { return Ok(()) };
        let data = self.source.mapped(blocks.bytes.clone()).ok_or(Error::Changed)?;
        self.verify(&blocks, &data)
    }

    /// Checks what decoding `runs` of a mapped tensor takes. `window` spans all of them.
    fn verify_runs(&self, tensor: usize, runs: &[Range<u64>], window: RowWindow) -> Result<()> {
        let descriptor = self.descriptor(tensor)?;
        let mut requests = window.ranges.into_iter().enumerate();
        if *descriptor.layout() == LayoutDescriptor::RowMajor {
            // The values between the runs are not used, and may be most of the window.
            requests.next();
            let stored = descriptor.element_type();
            let bits = u64::from(stored.bits()) / if stored.is_complex() { 2 } else { 1 };
            let origin = descriptor.byte_offset();
            // A filter leaves thousands of runs, and after the first query all of them are checked.
            let buffer = &self.placed(tensor)?.buffers[0];
            let checksums = &self.file.manifest.checksums;
            let first = self.file.first_checksums[tensor];
            for run in runs {
                let bytes = origin + run.start * bits / 8..origin + (run.end * bits).div_ceil(8);
                let is_checked = |verified: &Arc<VerifiedBlocks>| {
                    bytes.end <= buffer.end - buffer.start
                        && checksums.numbers(first, &bytes).all(|block| verified.contains(block))
                };
                if !self.verified.as_ref().is_some_and(is_checked) {
                    self.verify_mapped(tensor, &(0, bytes))?;
                }
            }
        }
        requests.try_for_each(|request| self.verify_mapped(tensor, &request))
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

    /// A decoder of the whole tensor, which is kept until [`Self::release`]. In a mapped file, the
    /// caller checks the checksums of a tensor that can be read by rows.
    pub(super) fn decoder(&self, tensor: usize) -> Result<Arc<Decoder<'static>>> {
        let slot = Arc::clone(self.decoders.lock().entry(tensor).or_default());
        let mut slot = slot.lock();
        if let Some(decoder) = &*slot {
            return Ok(Arc::clone(decoder));
        }
        let has_windows = row_window(self.descriptor(tensor)?, 0..1).is_some();
        let read = |node: usize, requests: &[Request]| {
            // Mapped bytes count as read only when they are decoded.
            let mapped =
                self.placed(node)?.buffers.iter().map(|range| self.source.mapped(range.clone()));
            let Some(buffers) = mapped.collect() else { return self.bytes(node, requests) };
            if !has_windows {
                requests.iter().try_for_each(|request| self.verify_mapped(node, request))?;
            }
            Ok(buffers)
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
        let whole = self.source.is_mapped();
        if whole && self.verified.is_some() {
            let start = runs.iter().map(|run| run.start).min().unwrap_or(0);
            let end = runs.iter().map(|run| run.end).max().unwrap_or(0);
            if let Some(window) = window(&(start..end)) {
                self.named(tensor, || self.verify_runs(tensor, runs, window))?;
            }
        }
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
        let whole = self.source.mapped(placed.buffers[0].clone());
        let pieces = whole.as_ref().and_then(|whole| {
            requests
                .iter()
                .map(|(_, range)| whole.get(range.start as usize..range.end as usize))
                .collect::<Option<Vec<_>>>()
        });
        if let Some(pieces) = pieces {
            for request in &requests {
                self.named(tensor, || self.verify_mapped(tensor, request))?;
            }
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
