//! Blocking writes that stop when their query is dropped.

use std::pin::pin;

use arrow::array::RecordBatch;
use datafusion::execution::SendableRecordBatchStream;
use futures::channel::{mpsc, oneshot};
use futures::future::{Either, pending, ready, select};
use futures::{Stream, StreamExt, stream};
use tokio::runtime::Handle;

use crate::sql::blocking;
use crate::{Error, Progress, Result};

/// A running query, as the thread that writes its rows sees it.
pub(crate) struct Query {
    pub progress: Progress,
    dropped: oneshot::Receiver<()>,
    runtime: Handle,
}

impl Query {
    /// A dropped query looks like a failure, never like the end of the data.
    pub fn pull(
        &mut self,
        mut data: impl Stream<Item = datafusion::common::Result<RecordBatch>> + Unpin,
    ) -> impl Iterator<Item = Result<RecordBatch>> {
        std::iter::from_fn(move || {
            match self.runtime.block_on(select(&mut self.dropped, data.next())) {
                Either::Left(_) => Some(Err(Error::Cancelled)),
                Either::Right((batch, _)) => batch.map(|batch| Ok(batch?)),
            }
        })
    }
}

struct CancelOnDrop(
    Progress,
    #[expect(dead_code, reason = "dropping it wakes the writer")] oneshot::Sender<()>,
);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

pub(crate) async fn cancellable<T: Send + 'static>(
    work: impl FnOnce(&mut Query) -> Result<T> + Send + 'static,
) -> datafusion::common::Result<T> {
    let ((alive, dropped), progress) = (oneshot::channel(), Progress::default());
    let _guard = CancelOnDrop(progress.clone(), alive);
    let mut query = Query { progress, dropped, runtime: Handle::current() };
    blocking(move || work(&mut query)).await
}

/// Runs `work` on the batches of `data`, which the calling task polls: behind DataFusion's C
/// interface, they need a runtime that only the caller's thread has.
pub(crate) async fn consume<T: Send + 'static>(
    data: SendableRecordBatchStream,
    work: impl FnOnce(&mut dyn Iterator<Item = Result<RecordBatch>>, &Progress) -> Result<T>
    + Send
    + 'static,
) -> datafusion::common::Result<T> {
    // `None` marks the end, so that a channel that merely closes is never taken for it.
    let (sender, receiver) = mpsc::channel(0);
    let feed = async {
        data.map(Some).chain(stream::iter([None])).map(Ok).forward(sender).await.ok();
        pending().await
    };
    let batches = receiver.chain(stream::pending()).scan((), |(), batch| ready(batch)).fuse();
    let written = cancellable(move |query| {
        let progress = query.progress.clone();
        work(&mut query.pull(batches), &progress)
    });
    select(pin!(written), pin!(feed)).await.factor_first().0
}
