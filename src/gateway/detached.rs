//! Running a request to its end, though its client hang up.
//!
//! hyper drops the future of a request whose client has gone. So a request runs in its connection's
//! task only while the client waits for the response, and in a task of its own after that.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    task::Poll,
};

use futures_util::FutureExt;
use tokio::{runtime::Handle, sync::oneshot};
use tokio_util::task::TaskTracker;

use super::fault::Fault;
use crate::upstream::Forwarded;

pub(crate) trait Request:
    Future<Output = Result<(), Fault>> + Unpin + Send + 'static
{
}

impl<R: Future<Output = Result<(), Fault>> + Unpin + Send + 'static> Request for R {}

/// Dropping it hands what is left of the request to a task of its own.
struct Detaching<'a, R: Request> {
    request: Option<R>,
    work: &'a TaskTracker,
}

/// `request` runs to its end, whatever becomes of this future. It either sends the `response`
/// itself or fails before that.
pub(crate) async fn until_response<T>(
    work: &TaskTracker,
    request: impl Request,
    mut response: oneshot::Receiver<T>,
) -> Result<T, Fault> {
    let mut detaching = Detaching { request: Some(request), work };
    poll_fn(|context| {
        let mut fault = None;
        detaching.request.take_if(|request| {
            // A panic ends the request alone, so its client still hears that it may have been sent.
            match catch_unwind(AssertUnwindSafe(|| request.poll_unpin(context))) {
                Ok(Poll::Pending) => return false,
                Ok(Poll::Ready(outcome)) => fault = outcome.err(),
                Err(_) => {}
            }
            true
        });
        match response.try_recv() {
            Ok(response) => Poll::Ready(Ok(response)),
            Err(_) if detaching.request.is_some() => Poll::Pending,
            Err(_) => Poll::Ready(Err(fault.unwrap_or(Fault::retry(Forwarded::Unknown)))),
        }
    })
    .await
}

/// The same, for a request that returns its response and has no use for hearing of a hang-up.
pub(crate) async fn to_the_end<T: Send + 'static>(
    work: &TaskTracker,
    request: impl Future<Output = Result<T, Fault>> + Send + 'static,
) -> Result<T, Fault> {
    let (sender, response) = oneshot::channel();
    let request = Box::pin(async move {
        _ = sender.send(request.await?);
        Ok(())
    });
    until_response(work, request, response).await
}

impl<R: Request> Drop for Detaching<'_, R> {
    fn drop(&mut self) {
        if let Some(request) = self.request.take()
            && let Ok(runtime) = Handle::try_current()
        {
            self.work.spawn_on(request, &runtime);
        }
    }
}
