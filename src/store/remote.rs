//! Reading, listing and deleting on object stores.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::buffer::Buffer;
use bytes::BufMut;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::client::HttpError;
use object_store::path::Path;
use object_store::{GetOptions, GetRange, ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;

use super::{Ends, Object};
use crate::error::{StoreFailure, causes};
use crate::runtime::process::PerProcess;
use crate::{Error, Result};

/// The most that one request reads, and the least that one part of an upload holds.
pub(super) const REQUEST_BYTES: usize = 8 << 20;
const REQUESTS_IN_FLIGHT: usize = 32;
/// For requests of up to a megabyte, whose time is mostly waiting.
pub(super) const SMALL_REQUESTS_IN_FLIGHT: usize = 256;
/// A read that fails after this much more has arrived is slow, not broken, and goes on.
const PROGRESS_BYTES: usize = 256 << 10;
const BROKEN_REPLIES: usize = 3;

/// Runs `work` on the I/O runtime and waits for it.
pub(super) fn block_on<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    static RUNTIME: PerProcess<Runtime> = PerProcess::new();
    let runtime =
        RUNTIME.get(|| Builder::new_multi_thread().thread_name("hry-io").enable_all().build())?;
    // A plain channel can be waited on from any thread, even one of another runtime.
    let (sender, receiver) = std::sync::mpsc::sync_channel(1);
    runtime.spawn(async move { sender.send(work.await).ok() });
    // `object_store` panics on a setting that cannot go into a request.
    receiver.recv().map_err(|_| {
        Error::Store(
            "no request could be made; check the endpoint and credentials for stray characters"
                .into(),
        )
    })?
}

#[derive(Clone, Debug)]
pub(super) struct Remote {
    pub store: Arc<dyn ObjectStore>,
    pub path: Path,
}

/// Repeats a request whose reply broke off, which `object_store` does only for reads.
pub(super) async fn until_whole<T, F: Future<Output = object_store::Result<T>>>(
    request: impl Fn() -> F,
) -> Result<T> {
    for _ in 0..BROKEN_REPLIES {
        match request().await {
            Err(error) if causes(&error).any(|cause| cause.is::<HttpError>()) => {}
            outcome => return Ok(outcome?),
        }
    }
    Ok(request().await?)
}

/// Whether a request may have failed only for its range. Some servers have an internal error for a
/// suffix that is longer than the object, and those that are not S3 give no code.
fn refuses_range(error: &object_store::Error) -> bool {
    let was_answered = !causes(error).any(|cause| cause.is::<std::io::Error>());
    matches!(error, object_store::Error::Generic { .. })
        && was_answered
        && matches!(StoreFailure::of(error).code(), None | Some("InvalidRange" | "InternalError"))
}

fn differ(first: Option<&String>, second: Option<&String>) -> bool {
    first
        .zip(second)
        .is_some_and(|(first, second)| first.trim_matches('"') != second.trim_matches('"'))
}

impl Remote {
    pub fn request_count(ranges: &[Range<u64>]) -> usize {
        ranges
            .iter()
            .map(|range| ((range.end - range.start) as usize).div_ceil(REQUEST_BYTES))
            .sum()
    }

    /// Learns the size and version of an object from the two requests that read its ends. Gives
    /// `None` if the store cannot answer those, as for an empty object or on Azure.
    pub fn probe(self) -> Result<Option<(ObjectMeta, Ends)>> {
        block_on(async move {
            let end = async |range| {
                let reply = self
                    .store
                    .get_opts(&self.path, GetOptions::new().with_range(Some(range)))
                    .await?;
                Ok((reply.meta.clone(), Buffer::from(reply.bytes().await?)))
            };
            let ends = (
                end(GetRange::Bounded(0..Ends::HEAD_BYTES)),
                end(GetRange::Suffix(Ends::REMOTE_TAIL_BYTES)),
            );
            match futures::future::try_join(ends.0, ends.1).await {
                Ok(((first, _), (last, _)))
                    if differ(first.e_tag.as_ref(), last.e_tag.as_ref()) =>
                {
                    Err(Error::Changed)
                }
                Ok(((meta, head), (_, tail))) => Ok(Some((meta, Ends { head, tail }))),
                Err(object_store::Error::NotSupported { .. }) => Ok(None),
                Err(error) if refuses_range(&error) => Ok(None),
                Err(error) => Err(error.into()),
            }
        })
    }

    pub fn list(self) -> Result<Vec<ObjectMeta>> {
        block_on(
            async move { until_whole(|| self.store.list(Some(&self.path)).try_collect()).await },
        )
    }

    pub fn delete(self) -> Result<()> {
        block_on(async move { until_whole(|| self.store.delete(&self.path)).await })
    }

    /// Deletes `paths` of the same store, in as few requests as it allows.
    pub fn delete_all(self, mut paths: Vec<Path>) -> Result<()> {
        // MinIO answers a repeated key with an entry that has none, which fails to parse.
        let mut seen = HashSet::new();
        paths.retain(|path| seen.insert(path.clone()));
        block_on(async move {
            until_whole(|| async {
                let mut outcomes =
                    self.store.delete_stream(stream::iter(paths.clone()).map(Ok).boxed());
                while let Some(outcome) = outcomes.next().await {
                    match outcome {
                        Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                        Err(error) => return Err(error),
                    }
                }
                Ok(())
            })
            .await
        })
    }

    /// Reads `ranges` of one version of the object.
    pub fn read(self, ranges: Vec<Range<u64>>, object: Arc<Object>) -> Result<Vec<Buffer>> {
        block_on(async move {
            let permits = Semaphore::new(SMALL_REQUESTS_IN_FLIGHT);
            try_join_all(ranges.into_iter().map(|range| self.read_range(range, &object, &permits)))
                .await
        })
    }

    async fn read_range(
        &self,
        range: Range<u64>,
        object: &Object,
        permits: &Semaphore,
    ) -> Result<Buffer> {
        let length = (range.end - range.start) as usize;
        if length <= REQUEST_BYTES {
            // Appending spares a pass over memory that would zero it.
            let mut bytes = Vec::with_capacity(length);
            self.fill(range.end, (&mut bytes).limit(length), object, permits).await?;
            return Ok(bytes.into());
        }
        let mut bytes = vec![0; length];
        let pieces = bytes.chunks_mut(REQUEST_BYTES).zip((range.start..).step_by(REQUEST_BYTES));
        try_join_all(
            pieces.map(|(out, start)| self.fill(start + out.len() as u64, out, object, permits)),
        )
        .await?;
        Ok(bytes.into())
    }

    /// Reads the bytes before `end` into `out`.
    async fn fill(
        &self,
        end: u64,
        mut out: impl BufMut,
        object: &Object,
        permits: &Semaphore,
    ) -> Result<()> {
        let weight = out
            .remaining_mut()
            .div_ceil(1 << 20)
            .clamp(1, SMALL_REQUESTS_IN_FLIGHT / REQUESTS_IN_FLIGHT);
        let _permit = permits.acquire_many(weight as u32).await;
        loop {
            let missing = out.remaining_mut();
            let outcome = self.request(end, &mut out, object).await;
            let is_slow =
                missing - out.remaining_mut() >= PROGRESS_BYTES && object.e_tag.get().is_some();
            if !is_slow || !out.has_remaining_mut() {
                return outcome;
            }
        }
    }

    /// Leaves room in `out` for what has not arrived.
    async fn request(&self, end: u64, out: &mut impl BufMut, object: &Object) -> Result<()> {
        let range = Some((end - out.remaining_mut() as u64..end).into());
        // A weak tag never satisfies If-Match, and some servers ignore the header.
        let if_match = object.e_tag.get().cloned().filter(|tag| !tag.starts_with("W/"));
        let reply = self
            .store
            .get_opts(&self.path, GetOptions { range, if_match, ..GetOptions::default() })
            .await
            .map_err(|error| super::source::gone(error.into()))?;
        let expected =
            reply.meta.e_tag.as_ref().map(|tag| object.e_tag.get_or_init(|| tag.clone()));
        if reply.meta.size != object.size || differ(expected, reply.meta.e_tag.as_ref()) {
            return Err(Error::Changed);
        }
        let mut body = reply.into_stream();
        while let Some(bytes) = body.try_next().await? {
            if bytes.len() > out.remaining_mut() {
                return Err(Error::Changed);
            }
            out.put_slice(&bytes);
        }
        if out.has_remaining_mut() { Err(Error::Changed) } else { Ok(()) }
    }
}
