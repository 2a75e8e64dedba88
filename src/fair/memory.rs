//! `limits.memory`, the budget for all messages in flight, and its parts.
//!
//! Requests and answers have a part each, or requests would starve their own answers. A message
//! that is not [long](super::turns::is_long) is not counted, so a cancel never waits.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::time::timeout;

use super::{Claim, Holder, pool::Pool};

/// This is the budget where nothing limits the process.
pub(crate) const USUAL_BYTES: usize = 512 << 20;
/// A call waits this long at most, except for its server's answer, which has the upstream's `timeout`.
pub(crate) const WAIT: Duration = Duration::from_secs(30);

static BUDGET: OnceLock<Budget> = OnceLock::new();

pub(crate) struct Budget {
    pub(crate) bytes: usize,
    pub(crate) requests: Way,
    pub(crate) answers: Way,
    /// For the copies that are made while a message is changed. Nobody who holds some of it waits
    /// for other memory, or for a client.
    copies: Arc<Pool>,
}

/// The memory for messages that travel one way.
pub(crate) struct Way {
    /// It is for messages that are whole, or that have room for all they can become.
    pub(crate) whole: Arc<Pool>,
    /// A message grows here while that takes no wait. If messages waited for one piece after
    /// another, each could hold what the others need to finish.
    pub(super) growing: Arc<Pool>,
}

/// The first call counts, since a change of `limits.memory` takes a restart.
pub(crate) fn set_budget(bytes: usize) {
    BUDGET.get_or_init(|| Budget::new(bytes));
}

pub(crate) fn budget() -> &'static Budget {
    BUDGET.get_or_init(|| Budget::new(USUAL_BYTES))
}

impl Budget {
    pub(crate) fn new(bytes: usize) -> Self {
        let (requests, answers) = (Way::new(bytes / 16 * 3), Way::new(bytes / 16 * 9));
        Self { bytes, requests, answers, copies: Pool::of_bytes(bytes / 4) }
    }

    /// Room to change a message of so many `bytes`. Returns `None` if the wait for it runs out.
    pub(crate) async fn for_copies(&self, holder: Holder, bytes: usize) -> Option<Claim> {
        // The rest lets smaller messages go by.
        let most = self.copies.capacity() / 8 * 7;
        timeout(WAIT, self.copies.take(holder, (3 * bytes).min(most))).await.ok()
    }

    pub(crate) fn held(&self) -> usize {
        let of = |way: &Way| way.whole.held() + way.growing.held();
        of(&self.requests) + of(&self.answers) + self.copies.held()
    }
}

impl Way {
    fn new(bytes: usize) -> Self {
        Self { whole: Pool::of_bytes(bytes / 8 * 7), growing: Pool::of_bytes(bytes / 8) }
    }

    /// The largest message that fits with its index.
    pub(crate) fn largest(&self) -> usize {
        self.whole.capacity() / 9 * 8
    }
}
