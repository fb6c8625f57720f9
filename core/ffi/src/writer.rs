//! Writing tensors, composites and KV entries.

use std::collections::HashSet;
use std::ffi::{c_char, c_void};
use std::io::Write;

use hry_core::file::{FileWriter, Header, KvSection, check_kv_entry};
use hry_core::stream;

use crate::descriptor::HurrayDescriptor;
use crate::kv::HurrayKvValue;
use crate::node::{HURRAY_ITEM_TENSOR, HurrayCompositeNode, each_node, tree};
use crate::pointers::{self, HurrayIoSlice, array, exclusive, free, hand_over, shared, text};
use crate::sink::*;
use crate::status::*;

enum Output {
    File { file: Box<FileWriter<Gathered>>, kv: KvSection, keys: HashSet<String> },
    Stream(Gathered),
}

/// A file or stream that is being written.
pub struct HurrayWriter {
    /// Gone once it is finished, or torn by a failed write.
    output: Option<Output>,
    finished: bool,
}

impl HurrayWriter {
    fn new(flags: u32, sink: impl FnOnce() -> Result<Sink>) -> Result<Self> {
        if flags & !(HURRAY_WRITE_STREAM | HURRAY_WRITE_OVERWRITE | HURRAY_WRITE_SYNC) != 0 {
            return Err(Failure::invalid(format!("unknown flags {flags:#x}")));
        }
        let out = Gathered { sink: sink()?, waiting: Vec::new() };
        let output = if flags & HURRAY_WRITE_STREAM == 0 {
            // The header goes out first, so it announces a KV section, which may stay empty.
            let file = FileWriter::new(out, Header { has_kv: true, ..Header::default() })?;
            Output::File { file: file.into(), kv: Vec::new(), keys: HashSet::new() }
        } else {
            Output::Stream(out)
        };
        Ok(Self { output: Some(output), finished: false })
    }

    fn take(&mut self) -> Result<Output> {
        self.output.take().ok_or_else(|| match self.finished {
            true => Failure::invalid("the writer is finished"),
            false => Failure(
                HURRAY_ERR_IO,
                "an earlier write failed, so the output cannot be completed".into(),
            ),
        })
    }

    /// Any failure ends the output, which would otherwise be finished with a piece missing.
    fn with_output(&mut self, work: impl FnOnce(&mut Output) -> Result<()>) -> Result<()> {
        let mut output = self.take()?;
        work(&mut output).map(|()| self.output = Some(output))
    }

    unsafe fn write(&mut self, nodes: *const HurrayCompositeNode, count: usize) -> Result<()> {
        self.with_output(|output| {
            let nodes = unsafe { array(nodes, count, "nodes") }?;
            let tensor = unsafe { tree(nodes) }?;
            match output {
                Output::File { file, .. } => Ok(file.write(
                    &each_node(nodes, |node| unsafe { text(node.name, node.name_len, "name") })?,
                    &tensor,
                )?),
                // A reader at the other end gets each tensor as soon as it is written.
                Output::Stream(out) => {
                    Ok(stream::write_tensor(out, &tensor).and_then(|()| Ok(out.flush()?))?)
                }
            }
        })
    }
}

/// Starts writing to `path`, with `HURRAY_WRITE_*` flags. Nothing appears there until it is finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_writer_open(
    path: *const c_char,
    flags: u32,
    out: *mut *mut HurrayWriter,
) -> HurrayStatus {
    let create = || {
        let path = unsafe { pointers::path(path) }?;
        Sink::create(path, flags).map_err(|error| Failure::from(error).within(path.display()))
    };
    guarded(|| unsafe { hand_over(out, || HurrayWriter::new(flags, create)) })
}

/// Starts writing, strictly in order, through `write`, which is called with `context`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_writer_new(
    write: HurrayWriteCallback,
    context: *mut c_void,
    flags: u32,
    out: *mut *mut HurrayWriter,
) -> HurrayStatus {
    let sink = || {
        write
            .map(|write| Sink::Callback(write, context))
            .ok_or(Failure(HURRAY_ERR_NULL_POINTER, "`write` is null".into()))
    };
    guarded(|| unsafe { hand_over(out, || HurrayWriter::new(flags, sink)) })
}

/// Writes one tensor, with a payload for each of its buffers. A stream ignores the name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_writer_write_tensor(
    writer: *mut HurrayWriter,
    name: *const u8,
    name_len: usize,
    descriptor: *const HurrayDescriptor,
    payloads: *const HurrayIoSlice,
    payload_count: usize,
) -> HurrayStatus {
    let node = HurrayCompositeNode {
        kind: HURRAY_ITEM_TENSOR,
        name,
        name_len,
        descriptor,
        payloads,
        payload_count,
        member_count: 0,
    };
    guarded(|| unsafe { exclusive(writer, "writer")?.write(&node, 1) })
}

/// Writes one tree of nodes in pre-order. All of it is validated before a byte is written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_writer_write_composite(
    writer: *mut HurrayWriter,
    nodes: *const HurrayCompositeNode,
    node_count: usize,
) -> HurrayStatus {
    guarded(|| unsafe { exclusive(writer, "writer")?.write(nodes, node_count) })
}

/// Adds an entry to a file's KV section, at any time before it is finished. The value is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_writer_write_kv(
    writer: *mut HurrayWriter,
    key: *const u8,
    key_len: usize,
    value: *const HurrayKvValue,
) -> HurrayStatus {
    let add = |output: &mut Output| {
        let Output::File { kv, keys, .. } = output else {
            return Err(Failure::invalid("a stream has no KV section"));
        };
        let (key, value) =
            unsafe { (text(key, key_len, "key")?, shared(value, "value")?.to_value()?) };
        check_kv_entry(key, &value)?;
        if !keys.insert(key.to_owned()) {
            return Err(Failure::invalid(format!("the KV key `{key}` occurs twice")));
        }
        kv.push((key.to_owned(), value));
        Ok(())
    };
    guarded(|| unsafe { exclusive(writer, "writer") }?.with_output(add))
}

/// Completes the output. It fails if an earlier write did, so a torn file never gets an index.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_writer_finish(writer: *mut HurrayWriter) -> HurrayStatus {
    guarded(|| {
        let writer = unsafe { exclusive(writer, "writer") }?;
        let out = match writer.take()? {
            Output::File { file, kv, .. } => file.finish(&kv)?,
            Output::Stream(out) => out,
        };
        out.sink.publish()?;
        writer.finished = true;
        Ok(())
    })
}

/// Frees a writer. One that was not finished leaves nothing at its path. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_writer_free(writer: *mut HurrayWriter) {
    unsafe { free(writer) }
}
