//! Reading a file or stream back, from a path or from memory.

use std::collections::HashMap;
use std::ffi::c_char;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use hry_core::descriptor::{MAGIC, PREFIX_LENGTH, TensorDescriptor};
use hry_core::file::{Footer, HEADER_LENGTH, KvSection, Step};
use hry_core::resolve_members;

use crate::descriptor::HurrayDescriptor;
use crate::kv::HurrayKvValue;
use crate::node::{HURRAY_ITEM_COMPOSITE, HURRAY_ITEM_TENSOR, HurrayCompositeNode};
use crate::pointers::{self, HurrayIoSlice, array, free, hand_over, shared, store, text};
use crate::status::{Failure, HURRAY_ERR_NOT_FOUND, HurrayStatus, Result, guarded};

enum Input {
    File(File),
    /// The caller's memory, which outlives the reader.
    Memory(&'static [u8]),
}

struct Source {
    input: Input,
    size: u64,
}

impl Source {
    fn check(&self, start: u64, length: u64) -> Result<()> {
        if start.saturating_add(length) <= self.size {
            Ok(())
        } else {
            Err(Failure::invalid("it is truncated"))
        }
    }

    fn fill(&self, start: u64, out: &mut [u8]) -> Result<()> {
        self.check(start, out.len() as u64)?;
        match &self.input {
            Input::File(file) => file.read_exact_at(out, start)?,
            Input::Memory(bytes) => out.copy_from_slice(&bytes[start as usize..][..out.len()]),
        }
        Ok(())
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        self.check(range.start, range.end - range.start)?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.fill(range.start, &mut bytes).map(|()| bytes)
    }

    fn file(&self, head: &[u8]) -> Result<(Vec<Node>, KvSection)> {
        let mut tail = Vec::new();
        let footer = loop {
            match Footer::parse(self.size, head, &tail)? {
                Step::Need(range) => tail = self.read(range.start..self.size)?,
                Step::Done(footer) => break footer,
            }
        };
        let mut nodes = Vec::new();
        for entry in footer.entries {
            let descriptor = entry.decode_descriptor(&self.read(entry.descriptor.clone())?)?;
            let buffers = entry.buffer_ranges(&descriptor, footer.header.alignment)?;
            nodes.push(Node {
                name: entry.name,
                descriptor: HurrayDescriptor::new(descriptor)?,
                buffers,
            });
        }
        Ok((nodes, footer.kv))
    }

    fn stream(&self) -> Result<Vec<Node>> {
        let (mut nodes, mut position) = (Vec::new(), 0);
        while position < self.size {
            let length = TensorDescriptor::encoded_length(
                &self.read(position..position + PREFIX_LENGTH as u64)?,
            )? as u64;
            let descriptor = TensorDescriptor::decode(&self.read(position..position + length)?)?;
            position += length;
            self.check(position, descriptor.byte_size())?;
            let buffers = descriptor.buffers_end_to_end(position);
            position += descriptor.byte_size();
            nodes.push(Node {
                name: nodes.len().to_string(),
                descriptor: HurrayDescriptor::new(descriptor)?,
                buffers,
            });
        }
        Ok(nodes)
    }
}

struct Node {
    name: String,
    descriptor: HurrayDescriptor,
    buffers: Vec<Range<u64>>,
}

/// An open file or stream. Several threads may read from one at once.
pub struct HurrayReader {
    source: Source,
    nodes: Vec<Node>,
    positions: HashMap<String, usize>,
    kv: KvSection,
    kv_views: Vec<HurrayKvValue>,
    _array_views: Vec<Vec<HurrayKvValue>>,
}

impl HurrayReader {
    fn new(source: Source) -> Result<Self> {
        let head = source.read(0..source.size.min(HEADER_LENGTH as u64))?;
        let is_stream = head.is_empty()
            || (head.starts_with(&MAGIC) && !head.starts_with(&hry_core::file::FILE_MAGIC));
        let (nodes, kv) =
            if is_stream { (source.stream()?, Vec::new()) } else { source.file(&head)? };
        resolve_members(
            &nodes.iter().map(|node| (&*node.name, &*node.descriptor.inner)).collect::<Vec<_>>(),
        )?;
        let mut arrays = Vec::new();
        Ok(Self {
            source,
            positions: nodes.iter().map(|node| node.name.clone()).zip(0..).collect(),
            nodes,
            kv_views: kv
                .iter()
                .map(|(_, value)| HurrayKvValue::borrowing(value, &mut arrays))
                .collect(),
            kv,
            _array_views: arrays,
        })
    }
}

fn nth<'a, T>(items: &'a [T], index: usize, what: &str) -> Result<&'a T> {
    items.get(index).ok_or_else(|| {
        Failure(HURRAY_ERR_NOT_FOUND, format!("there is no {what} {index}, only {}", items.len()))
    })
}

/// Opens the file or stream at `path`, and validates its descriptors and composites.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_reader_open(
    path: *const c_char,
    out: *mut *mut HurrayReader,
) -> HurrayStatus {
    let open = |path| {
        let metadata = std::fs::metadata(path)?;
        if !metadata.is_file() {
            return Err(Failure::invalid("it is not a regular file"));
        }
        HurrayReader::new(Source { input: Input::File(File::open(path)?), size: metadata.len() })
    };
    guarded(|| unsafe {
        hand_over(out, || {
            let path = pointers::path(path)?;
            open(path).map_err(|failure| failure.within(path.display()))
        })
    })
}

/// The same for bytes in memory, which must outlive the reader.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_reader_new(
    bytes: *const u8,
    len: usize,
    out: *mut *mut HurrayReader,
) -> HurrayStatus {
    guarded(|| unsafe {
        hand_over(out, || {
            HurrayReader::new(Source {
                input: Input::Memory(array(bytes, len, "bytes")?),
                size: len as u64,
            })
        })
    })
}

/// Gives the number of nodes: tensors and heads, at every depth.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_reader_node_count(
    reader: *const HurrayReader,
    out: *mut usize,
) -> HurrayStatus {
    guarded(|| unsafe { store(out, || Ok(shared(reader, "reader")?.nodes.len())) })
}

/// Gives a node in write order, without payloads. Its pointers live as long as the reader. The
/// nodes of a stream are named by position.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_reader_node(
    reader: *const HurrayReader,
    index: usize,
    out: *mut HurrayCompositeNode,
) -> HurrayStatus {
    let view = |Node { name, descriptor, .. }: &Node| {
        let layout = descriptor.inner.layout();
        HurrayCompositeNode {
            kind: layout.composition().map_or(HURRAY_ITEM_TENSOR, |_| HURRAY_ITEM_COMPOSITE),
            name: name.as_ptr(),
            name_len: name.len(),
            descriptor,
            member_count: layout.member_count() as u32,
            ..HurrayCompositeNode::default()
        }
    };
    guarded(|| unsafe {
        store(out, || nth(&shared(reader, "reader")?.nodes, index, "node").map(view))
    })
}

/// Gives the index of the node with a name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_reader_find(
    reader: *const HurrayReader,
    name: *const u8,
    name_len: usize,
    out: *mut usize,
) -> HurrayStatus {
    guarded(|| unsafe {
        let (reader, name) = (shared(reader, "reader")?, text(name, name_len, "name")?);
        let missing = || Failure(HURRAY_ERR_NOT_FOUND, format!("there is no tensor `{name}`"));
        store(out, || reader.positions.get(name).copied().ok_or_else(missing))
    })
}

/// Copies `len` bytes, from `offset` on, of one buffer of the node at `index`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_reader_read(
    reader: *const HurrayReader,
    index: usize,
    buffer: usize,
    offset: u64,
    out: *mut u8,
    len: usize,
) -> HurrayStatus {
    guarded(|| {
        let reader = unsafe { shared(reader, "reader") }?;
        let range = nth(&nth(&reader.nodes, index, "node")?.buffers, buffer, "buffer")?;
        let size = range.end - range.start;
        if offset.saturating_add(len as u64) > size {
            return Err(Failure::invalid(format!(
                "{len} bytes at {offset} lie past the buffer's {size}"
            )));
        }
        if unsafe { array(out, len, "out") }?.is_empty() {
            return Ok(());
        }
        reader
            .source
            .fill(range.start + offset, unsafe { std::slice::from_raw_parts_mut(out, len) })
    })
}

/// Gives the number of KV entries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_reader_kv_count(
    reader: *const HurrayReader,
    out: *mut usize,
) -> HurrayStatus {
    guarded(|| unsafe { store(out, || Ok(shared(reader, "reader")?.kv.len())) })
}

/// Gives a KV entry, whose pointers live as long as the reader.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_reader_kv(
    reader: *const HurrayReader,
    index: usize,
    key: *mut HurrayIoSlice,
    value: *mut HurrayKvValue,
) -> HurrayStatus {
    guarded(|| unsafe {
        let reader = shared(reader, "reader")?;
        store(key, || Ok(nth(&reader.kv, index, "KV entry")?.0.as_bytes().into()))?;
        store(value, || Ok(reader.kv_views[index]))
    })
}

/// Frees a reader. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_reader_free(reader: *mut HurrayReader) {
    unsafe { free(reader) }
}
