//! Long work leaves the threads that serve calls, and takes turns among tenants.
//!
//! Such work borrows from its request and cannot move alone, so after [`step_aside`] the whole
//! request moves, for one poll.

use std::{
    cell::Cell,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::Pin,
    task::{Context, Poll, ready},
    thread,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use tokio::{runtime::Handle, sync::oneshot};

use super::{Holder, workers};

/// After this long, a request that steps aside again lets other tenants have their turn.
const SLICE: Duration = Duration::from_millis(5);
/// A smaller message takes well under a millisecond at any step.
const LARGE_BYTES: usize = 32 << 10;

thread_local! {
    static PLACE: Cell<Place> = const { Cell::new(Place::Outside) };
}

/// Where the current poll runs.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// In no [`Movable`].
    Outside,
    Serving,
    TurnSince(Instant),
    /// The rest of it has to wait for a turn.
    Leaving,
}

/// A future in which [`step_aside`] has its effect.
pub(crate) struct Movable<T> {
    holder: Holder,
    state: State<T>,
}

enum State<T> {
    Here(BoxFuture<'static, T>),
    Away(oneshot::Receiver<thread::Result<Polled<T>>>),
    Done,
}

enum Polled<T> {
    Ready(T),
    Waits(BoxFuture<'static, T>),
    WantsTurn(BoxFuture<'static, T>),
}

/// What follows runs in the caller's turn, until it next waits. This is cheap within a turn.
pub(crate) async fn step_aside() {
    if PLACE.get() == Place::Outside {
        return tokio::task::coop::consume_budget().await;
    }
    poll_fn(|context| match PLACE.get() {
        Place::TurnSince(start) if start.elapsed() < SLICE => Poll::Ready(()),
        Place::Outside => Poll::Ready(()),
        _ => {
            PLACE.set(Place::Leaving);
            // A combinator polls only the futures that were woken.
            context.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await;
}

pub(crate) async fn step_aside_if(is_long: bool) {
    if is_long {
        step_aside().await;
    }
}

/// Whether work on a message of so many bytes is long.
pub(crate) fn is_long(bytes: usize) -> bool {
    bytes >= LARGE_BYTES
}

/// Runs `work` in the holder's turn, unless the receiver is dropped before that.
fn submit<T: Send + 'static>(
    holder: Holder,
    continues: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> oneshot::Receiver<thread::Result<T>> {
    let ((sender, outcome), runtime) = (oneshot::channel(), Handle::try_current());
    let job = move || {
        let _entered = runtime.as_ref().map(Handle::enter);
        if sender.is_closed() {
            drop(work);
        } else {
            _ = sender.send(catch_unwind(AssertUnwindSafe(work)));
        }
    };
    workers::submit(holder, Box::new(job), continues);
    outcome
}

fn poll_at<T>(
    place: Place,
    mut future: BoxFuture<'static, T>,
    context: &mut Context<'_>,
) -> Polled<T> {
    struct Restore(Place);
    impl Drop for Restore {
        fn drop(&mut self) {
            PLACE.set(self.0);
        }
    }
    let _outer = Restore(PLACE.replace(place));
    match future.as_mut().poll(context) {
        Poll::Ready(output) => Polled::Ready(output),
        Poll::Pending if PLACE.get() == Place::Leaving => Polled::WantsTurn(future),
        Poll::Pending => Polled::Waits(future),
    }
}

impl<T> Movable<T> {
    pub(crate) fn new(holder: Holder, future: BoxFuture<'static, T>) -> Self {
        Self { holder, state: State::Here(future) }
    }
}

impl<T: Send + 'static> Future for Movable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        loop {
            let mut returned = None;
            if let State::Away(outcome) = &mut self.state {
                let outcome = ready!(Pin::new(outcome).poll(context));
                returned = Some(outcome.unwrap_or_else(|lost| Err(Box::new(lost))));
            }
            let was_in_turn = matches!(returned, Some(Ok(Polled::WantsTurn(_))));
            let polled = match (std::mem::replace(&mut self.state, State::Done), returned) {
                // It may have been woken while it was away.
                (_, Some(Ok(Polled::Waits(future)))) | (State::Here(future), None) => {
                    poll_at(Place::Serving, future, context)
                }
                (_, Some(Ok(polled))) => polled,
                (_, Some(Err(panic))) => resume_unwind(panic),
                (_, None) => return Poll::Pending,
            };
            match polled {
                Polled::Ready(output) => return Poll::Ready(output),
                Polled::Waits(future) => {
                    self.state = State::Here(future);
                    return Poll::Pending;
                }
                Polled::WantsTurn(future) => {
                    let waker = context.waker().clone();
                    self.state = State::Away(submit(self.holder, was_in_turn, move || {
                        let place = Place::TurnSince(Instant::now());
                        poll_at(place, future, &mut Context::from_waker(&waker))
                    }));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    };

    use futures_util::{FutureExt, future::join_all};

    use super::*;

    async fn run<T: Send + 'static>(holder: Holder, work: fn() -> T) -> Option<T> {
        submit(holder, false, work).await.unwrap().ok()
    }

    fn is_in_turn() -> bool {
        thread::current().name() == Some(workers::NAME)
    }

    #[tokio::test]
    async fn a_request_is_in_its_turn_from_stepping_aside_until_it_waits() {
        let request = async {
            let before = is_in_turn();
            step_aside().await;
            let during = is_in_turn();
            tokio::time::sleep(Duration::from_millis(1)).await;
            let each = (0..100).map(|_| step_aside().map(|()| is_in_turn()));
            (before, during, is_in_turn(), join_all(each).await)
        };
        let places = Movable::new(Holder::numbered(1, 1), Box::pin(request)).await;
        assert_eq!(places, (false, true, false, vec![true; 100]));
    }

    #[tokio::test]
    async fn a_panic_in_a_turn_ends_only_its_own_work() {
        let holder = Holder::numbered(2, 1);
        assert_eq!(run(holder, || panic!("planted")).await, None::<()>);
        let request = Box::pin(step_aside().map(|()| panic!("planted")));
        assert!(
            AssertUnwindSafe(Movable::<()>::new(holder, request)).catch_unwind().await.is_err()
        );
        assert_eq!(run(holder, || 7).await, Some(7));
    }

    #[tokio::test]
    async fn one_tenants_flood_leaves_a_thread_for_another_and_what_it_gives_up_is_not_done() {
        let (loud, quiet) = (Holder::numbered(3, 1), Holder::numbered(4, 1));
        let (gates, flood): (Vec<_>, Vec<_>) = (0..workers::cores() + 1)
            .map(|_| mpsc::channel::<()>())
            .map(|(gate, closed)| (gate, submit(loud, false, move || closed.recv())))
            .unzip();
        let was_done = Arc::new(AtomicBool::new(false));
        let done = was_done.clone();
        drop(submit(loud, false, move || done.store(true, SeqCst)));
        assert_eq!(run(quiet, || 7).await, Some(7));
        drop(gates);
        join_all(flood).await;
        run(loud, || ()).await;
        assert!(!was_done.load(SeqCst));
    }
}
