//! Blocking writes that stop when their query is dropped.

use arrow::array::RecordBatch;
use datafusion::execution::SendableRecordBatchStream;
use futures::StreamExt;
use futures::channel::oneshot;
use futures::future::{Either, select};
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
        mut data: SendableRecordBatchStream,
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
