//! Transfers to and from object stores.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use arrow::buffer::{Buffer, MutableBuffer};
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use tokio::runtime::{Builder, Runtime};

use crate::error::changed;
use crate::{Error, Progress, Result};

/// The most that one request reads, and the least that one part of an upload holds.
const REQUEST_BYTES: usize = 8 << 20;
const REQUESTS_IN_FLIGHT: usize = 32;
const UPLOAD_BYTES_IN_FLIGHT: u64 = 64 << 20;
const MAX_PARTS: u64 = 10_000;

/// Runs `work` on the I/O runtime and waits for it.
pub(super) fn block_on<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> =
        LazyLock::new(|| Builder::new_multi_thread().thread_name("hry-io").enable_all().build());
    let runtime = RUNTIME.as_ref().map_err(|error| Error::External(error.into()))?;
    // A plain channel can be waited on from any thread, even one of another runtime.
    let (sender, receiver) = std::sync::mpsc::sync_channel(1);
    runtime.spawn(async move { sender.send(work.await).ok() });
    receiver.recv().map_err(|error| Error::External(error.into()))?
}

#[derive(Clone, Debug)]
pub(super) struct Remote {
    pub store: Arc<dyn ObjectStore>,
    pub path: Path,
}

impl Remote {
    pub fn request_count(ranges: &[Range<u64>]) -> usize {
        ranges
            .iter()
            .map(|range| ((range.end - range.start) as usize).div_ceil(REQUEST_BYTES))
            .sum()
    }

    /// Reads `ranges` of the version of the object that has `e_tag`.
    pub fn read(self, ranges: Vec<Range<u64>>, e_tag: Option<String>) -> Result<Vec<Buffer>> {
        block_on(async move {
            let zeroed = |range: &Range<u64>| {
                MutableBuffer::from_len_zeroed((range.end - range.start) as usize)
            };
            let mut buffers: Vec<_> = ranges.iter().map(zeroed).collect();
            let mut requests = Vec::new();
            for (range, buffer) in ranges.iter().zip(&mut buffers) {
                for (out, start) in
                    buffer.chunks_mut(REQUEST_BYTES).zip((range.start..).step_by(REQUEST_BYTES))
                {
                    requests.push(self.fill(start, out, e_tag.clone()).boxed());
                }
            }
            futures::stream::iter(requests)
                .buffer_unordered(REQUESTS_IN_FLIGHT)
                .try_collect::<()>()
                .await?;
            Ok(buffers.into_iter().map(Buffer::from).collect())
        })
    }

    async fn fill(&self, start: u64, mut out: &mut [u8], e_tag: Option<String>) -> Result<()> {
        let range = Some((start..start + out.len() as u64).into());
        // A weak tag never satisfies If-Match, and some servers ignore the header.
        let if_match = e_tag.clone().filter(|tag| !tag.starts_with("W/"));
        let reply = self
            .store
            .get_opts(&self.path, GetOptions { range, if_match, ..GetOptions::default() })
            .await?;
        if e_tag
            .zip(reply.meta.e_tag.as_ref())
            .is_some_and(|(a, b)| a.trim_matches('"') != b.trim_matches('"'))
        {
            return Err(changed());
        }
        let mut body = reply.into_stream();
        while let Some(bytes) = body.try_next().await? {
            out.split_off_mut(..bytes.len()).ok_or_else(changed)?.copy_from_slice(&bytes);
        }
        if out.is_empty() { Ok(()) } else { Err(changed()) }
    }

    /// Uploads `file`, which appears whole or not at all.
    pub fn upload(self, file: File, overwrite: bool, progress: Progress) -> Result<()> {
        let size = file.metadata()?.len();
        let part_size = size.div_ceil(MAX_PARTS).max(REQUEST_BYTES as u64);
        let read_part = move |start: u64| -> Result<PutPayload> {
            let mut bytes = vec![0; part_size.min(size - start) as usize];
            file.read_exact_at(&mut bytes, start)?;
            Ok(bytes.into())
        };
        block_on(async move {
            let Self { store, path } = self;
            if size <= part_size {
                let mode = if overwrite { PutMode::Overwrite } else { PutMode::Create };
                return Ok(store.put_opts(&path, read_part(0)?, mode.into()).await.map(drop)?);
            }
            let mut upload = store.put_multipart(&path).await?;
            let sent = async {
                let mut in_flight = futures::stream::FuturesUnordered::new();
                for start in (0..size).step_by(part_size as usize) {
                    progress.check()?;
                    if in_flight.len() as u64 * part_size >= UPLOAD_BYTES_IN_FLIGHT {
                        in_flight.try_next().await?;
                    }
                    in_flight.push(upload.put_part(read_part(start)?));
                }
                in_flight.try_collect::<()>().await?;
                // Completing an upload takes no condition, so this is the latest possible check.
                if !overwrite && store.head(&path).await.is_ok() {
                    return Err(Error::AlreadyExists);
                }
                progress.check()?;
                Ok(upload.complete().await.map(drop)?)
            };
            let outcome = sent.await;
            if outcome.is_err() {
                upload.abort().await.ok();
            }
            outcome
        })
    }
}
