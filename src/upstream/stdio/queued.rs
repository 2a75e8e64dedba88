//! A message that waits for its process, and can be recalled until it is written.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::upstream::{Failure, Head, Incoming, Turn, exchange::LastLook};

/// A side effect that has waited longer is decided again, as is one that a change has overtaken.
const FRESH: Duration = Duration::from_millis(50);
/// How long that decision may hold up the messages behind it.
const TURN_TIME: Duration = Duration::from_secs(10);

pub(super) type Sender = mpsc::UnboundedSender<Result<Incoming, Failure>>;

pub(super) struct Queued {
    pub(super) ticket: Arc<Ticket>,
    to: Sender,
    /// For a message without an answer, whose execution ends when it is acknowledged.
    head: Option<Head>,
    /// When the message was decided, if it has a side effect or starts a task.
    decided: Option<Instant>,
}

/// Shared by a queued message and its exchange.
pub(super) struct Ticket {
    body: Mutex<Option<Bytes>>,
    pub(super) unread_bytes: AtomicUsize,
    written: AtomicBool,
    pub(super) last_look: OnceLock<LastLook>,
    pub(super) answered: CancellationToken,
    /// Its call no longer waits for the answer.
    pub(super) abandoned: CancellationToken,
}

impl Queued {
    pub(super) fn new(ticket: Arc<Ticket>, to: Sender, head: Option<Head>) -> Self {
        Self { ticket, to, head, decided: None }
    }

    pub(super) fn acting(self, acts: bool) -> Self {
        Self { decided: acts.then(Instant::now), ..self }
    }

    /// The bytes to write now, unless they were recalled or are no longer permitted.
    pub(super) async fn take(self) -> Option<Bytes> {
        let has_lapsed = || self.ticket.last_look.get().is_some_and(|holds| !holds());
        if self.decided.is_some_and(|at| at.elapsed() > FRESH || has_lapsed()) {
            let (wanted, permitted) = oneshot::channel();
            _ = self.to.send(Ok(Incoming::Turn(Turn(wanted))));
            if !timeout(TURN_TIME, permitted).await.is_ok_and(|permitted| permitted.is_ok()) {
                _ = self.to.send(Err(Failure::Busy(
                    "the call could not be checked again after waiting in the queue",
                )));
                return None;
            }
        }
        // Set first, so that whoever finds the body gone knows that it may be on its way.
        self.ticket.written.store(true, SeqCst);
        let body = self.ticket.take()?;
        self.acknowledge();
        Some(body)
    }

    pub(super) fn acknowledge(self) {
        _ = self.head.map(|head| self.to.send(Ok(Incoming::Head(head))));
    }
}

impl Ticket {
    pub(super) fn new(body: Bytes) -> Arc<Self> {
        Arc::new(Self {
            body: Mutex::new(Some(body)),
            unread_bytes: 0.into(),
            written: false.into(),
            last_look: OnceLock::new(),
            answered: CancellationToken::new(),
            abandoned: CancellationToken::new(),
        })
    }

    pub(super) fn was_written(&self) -> bool {
        self.written.load(SeqCst)
    }

    /// The writer takes the body to send it, and the exchange to recall it. The first wins.
    pub(super) fn take(&self) -> Option<Bytes> {
        self.body.lock().take()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_side_effect_that_a_change_has_overtaken_is_not_written() {
        for holds in [true, false] {
            let (ticket, (to, mut from)) = (Ticket::new("call".into()), mpsc::unbounded_channel());
            _ = ticket.last_look.set(Box::new(move || holds));
            // Its time never runs out, so that only the look can ask for a turn.
            let decided = Some(Instant::now() + TURN_TIME);
            let queued = Queued { decided, ..Queued::new(ticket, to, None) };
            let refuse = async { matches!(from.recv().await, Some(Ok(Incoming::Turn(_)))) };
            let (written, has_asked) = tokio::join!(queued.take(), refuse);
            assert_eq!((written.is_some(), has_asked), (holds, !holds));
        }
    }
}
