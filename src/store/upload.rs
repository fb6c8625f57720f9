//! Uploads that appear whole or not at all, and whose outcome is known.
//!
//! A request can take effect although its reply is lost, and its repetition then fails on the
//! object that it made. So each upload marks its object with a random token, and looks for that
//! before it reports a failure.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::stream::FuturesUnordered;
use futures::{TryFutureExt, TryStreamExt};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::{
    Attribute, Attributes, ClientOptions, GetOptions, HeaderValue, MultipartUpload, PutMode,
    PutMultipartOptions, PutOptions, PutPayload, PutResult,
};

use super::remote::{REQUEST_BYTES, Remote, block_on, until_whole};
use crate::runtime::retry::pause;
use crate::{Error, Progress, Result};

const UPLOAD_BYTES_IN_FLIGHT: u64 = 64 << 20;
/// Each part that takes less than this lets one more be under way, so a slow link is not swamped.
const QUICK_PART: Duration = Duration::from_secs(5);
const MAX_PARTS: u64 = 10_000;
/// S3 turns down a conditional write while another is under way, which may itself then fail.
const CONTESTED_ATTEMPTS: u32 = 8;
const TOKEN: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("hryupload"));

tokio::task_local! {
    /// Set while an upload that must not replace anything is being completed.
    static CREATE_ONLY: bool;
}

/// Adds S3's condition to the completion of an upload, for which `object_store` has no option.
#[derive(Debug)]
pub(super) struct ConditionalConnector;

#[derive(Debug)]
struct ConditionalClient(HttpClient);

impl HttpConnector for ConditionalConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(ConditionalClient(ReqwestConnector::default().connect(options)?)))
    }
}

#[async_trait]
impl HttpService for ConditionalClient {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let completes = request.method() == "POST"
            && request.uri().query().is_some_and(|query| query.contains("uploadId="));
        if completes && CREATE_ONLY.try_get().unwrap_or(false) {
            request.headers_mut().insert("if-none-match", HeaderValue::from_static("*"));
        }
        self.0.execute(request).await
    }
}

fn part_size(file_size: u64) -> u64 {
    file_size.div_ceil(MAX_PARTS).max(REQUEST_BYTES as u64)
}

fn read_part(file: &File, size: u64, start: u64) -> Result<PutPayload> {
    let mut bytes = vec![0; part_size(size).min(size - start) as usize];
    file.read_exact_at(&mut bytes, start)?;
    Ok(bytes.into())
}

/// What is at an upload's path.
enum Found {
    Nothing,
    Ours,
    Another,
}

struct Upload {
    remote: Remote,
    token: String,
    overwrite: bool,
}

impl Remote {
    /// Uploads `file`, and gives the object's ETag if the store's reply had it.
    pub fn upload(self, file: File, overwrite: bool, progress: Progress) -> Result<Option<String>> {
        let size = file.metadata()?.len();
        let upload = Upload { remote: self, token: uuid::Uuid::new_v4().to_string(), overwrite };
        block_on(async move {
            if size <= part_size(size) {
                upload.put(read_part(&file, size, 0)?).await
            } else {
                upload.put_in_parts(&file, size, &progress).await
            }
        })
    }
}

impl Upload {
    /// Makes a request with the token, or without it if the store keeps no metadata.
    async fn marked<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        request: impl Fn(Attributes) -> F,
    ) -> object_store::Result<T> {
        match request(Attributes::from_iter([(TOKEN, self.token.clone())])).await {
            Err(object_store::Error::NotImplemented { .. }) => request(Attributes::new()).await,
            outcome => outcome,
        }
    }

    async fn look(&self) -> Result<Found> {
        let head = GetOptions::new().with_head(true);
        match self.remote.store.get_opts(&self.remote.path, head).await.map_err(Error::from) {
            Ok(found) if found.attributes.get(&TOKEN).is_some_and(|it| **it == *self.token) => {
                Ok(Found::Ours)
            }
            Ok(_) => Ok(Found::Another),
            Err(Error::NotFound) => Ok(Found::Nothing),
            Err(error) => Err(error),
        }
    }

    /// What has come of the request that makes the object appear.
    async fn settle(&self, outcome: object_store::Result<PutResult>) -> Result<Option<String>> {
        use object_store::Error::{AlreadyExists, PermissionDenied, Unauthenticated};
        let error = match outcome {
            Ok(result) => return Ok(result.e_tag),
            Err(error) => error,
        };
        match self.look().await {
            Ok(Found::Ours) => Ok(None),
            Ok(Found::Another) if !self.overwrite => Err(Error::AlreadyExists),
            Ok(_) if matches!(error, AlreadyExists { .. }) => {
                Err(Error::Conflict("it was being written at the same time"))
            }
            Ok(_) => Err(error.into()),
            Err(_) if matches!(error, PermissionDenied { .. } | Unauthenticated { .. }) => {
                Err(error.into())
            }
            Err(_) => Err(Error::UnknownOutcome(Box::new(error.into()))),
        }
    }

    async fn put(&self, payload: PutPayload) -> Result<Option<String>> {
        let Remote { store, path } = &self.remote;
        let mode = if self.overwrite { PutMode::Overwrite } else { PutMode::Create };
        let request = |attributes| {
            let options = PutOptions { mode: mode.clone(), attributes, ..PutOptions::default() };
            store.put_opts(path, payload.clone(), options)
        };
        for attempt in 1..CONTESTED_ATTEMPTS {
            match self.settle(self.marked(request).await).await {
                Err(Error::Conflict(_)) => tokio::time::sleep(pause(attempt)).await,
                outcome => return outcome,
            }
        }
        self.settle(self.marked(request).await).await
    }

    async fn put_in_parts(
        &self,
        file: &File,
        size: u64,
        progress: &Progress,
    ) -> Result<Option<String>> {
        let Remote { store, path } = &self.remote;
        let begin = |attributes| {
            store.put_multipart_opts(path, PutMultipartOptions { attributes, ..Default::default() })
        };
        let mut upload = until_whole(|| self.marked(begin)).await?;
        let send = async {
            tokio::select! {
                biased;
                cancelled = progress.cancelled() => return Err(cancelled),
                sent = send_parts(&mut *upload, file, size) => sent?,
            }
            // Only our own S3 clients make the completion conditional, and a server may ignore that.
            if !self.overwrite && !matches!(self.look().await?, Found::Nothing) {
                return Err(Error::AlreadyExists);
            }
            progress.check()?;
            Ok(CREATE_ONLY.scope(!self.overwrite, upload.complete()).await)
        };
        let outcome = send.await;
        // Aborting first keeps a completion that is still on its way from landing later.
        if !matches!(outcome, Ok(Ok(_))) {
            upload.abort().await.ok();
        }
        self.settle(outcome?).await
    }
}

async fn send_parts(upload: &mut dyn MultipartUpload, file: &File, size: u64) -> Result<()> {
    let (mut in_flight, mut window) = (FuturesUnordered::new(), 2);
    let widest = (UPLOAD_BYTES_IN_FLIGHT / part_size(size)).max(2) as usize;
    for start in (0..size).step_by(part_size(size) as usize) {
        if in_flight.len() >= window
            && in_flight.try_next().await?.is_some_and(|took| took < QUICK_PART)
        {
            window = widest.min(window + 1);
        }
        let began = Instant::now();
        in_flight
            .push(upload.put_part(read_part(file, size, start)?).map_ok(move |()| began.elapsed()));
    }
    Ok(in_flight.map_ok(drop).try_collect().await?)
}

#[cfg(test)]
mod tests {
    use super::{MAX_PARTS, part_size};

    #[test]
    fn the_largest_object_fits_the_limits_of_s3() {
        for size in [1 << 30, 100 << 30, 5 << 40] {
            assert!(u64::div_ceil(size, part_size(size)) <= MAX_PARTS);
            assert!((5 << 20..=5 << 30).contains(&part_size(size)));
        }
    }
}
