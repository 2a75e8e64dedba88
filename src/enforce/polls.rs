//! When each task's server was last asked about it, and what it said. A server may refuse polls
//! that come faster than the interval it names, and the gateway's own must not use up a client's.

use std::{sync::Arc, time::Duration};

use moka::{Entry, ops::compute::Op, policy::EvictionPolicy, sync::Cache};
use tokio::time::Instant;
use uuid::Uuid;

use super::Sighting;
use crate::{
    clock,
    lease::{Observed, Status, Task},
    mcp::Message,
    results::Kept,
};

/// A longer interval would leave a finished task's fences open for too long.
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
const MAX_BYTES: u64 = 3 << 20;
const MAX_ANSWER_BYTES: usize = 64 << 10;

/// It holds only tasks whose servers name an interval.
pub(super) struct Polls(Cache<Uuid, Poll>);

#[derive(Clone)]
struct Poll {
    at: Instant,
    interval: Duration,
    status: Status,
    /// The answer to the gateway's own last poll, and when that came.
    own: Option<(Instant, Arc<str>)>,
    /// When the task last got input.
    input_at: Option<Instant>,
}

impl Polls {
    pub(super) fn new() -> Self {
        let weight =
            |_: &Uuid, poll: &Poll| 256 + poll.own.as_ref().map_or(0, |own| own.1.len() as u32);
        let cache = Cache::builder()
            .weigher(weight)
            .max_capacity(MAX_BYTES)
            .time_to_live(2 * LONGEST_INTERVAL);
        Self(cache.eviction_policy(EvictionPolicy::lru()).build())
    }

    /// Notes what a server has said. If the gateway asked of its own accord, `own` has when it asked
    /// and the answer.
    pub(super) fn note(&self, task: &Task, seen: &Observed, own: Option<(Instant, &Message)>) {
        let Some(interval) = interval(seen.poll_ms.or(task.record.poll_ms)) else { return };
        let (at, status) = (Instant::now(), seen.status);
        self.0.entry(task.id).and_upsert_with(|last| {
            let last = last.map(Entry::into_value);
            let input_at = last.as_ref().and_then(|last| last.input_at);
            let own = match own {
                Some((asked, _)) if input_at.is_some_and(|input_at| asked <= input_at) => None,
                Some((_, answer)) if answer.root().raw().len() > MAX_ANSWER_BYTES => None,
                Some((_, answer)) => Some((at, Kept::of_task(answer, None).status.into())),
                None => last.filter(|last| last.status == status).and_then(|last| last.own),
            };
            Poll { at, interval, status, own, input_at }
        });
    }

    /// Input changes what the server would say, so an answer that is on its way is not kept either.
    pub(super) fn forget_answer(&self, task: Uuid) {
        self.0.entry(task).and_compute_with(|last| match last.map(Entry::into_value) {
            Some(last) => Op::Put(Poll { own: None, input_at: Some(Instant::now()), ..last }),
            None => Op::Nop,
        });
    }

    /// The answer to the gateway's own poll, while another would come too soon after it.
    pub(super) fn answer(&self, task: &Task) -> Option<Kept> {
        let Poll { interval, own, status, .. } = self.0.get(&task.id)?;
        let (at, answer) = own?;
        let is_current = status.is_final() || !task.state.status.is_final();
        (is_current && at.elapsed() < interval)
            .then(|| Kept { status: answer.to_string(), ..Kept::default() })
    }

    /// The status, if the server has given it within its last two intervals.
    pub(super) fn status(&self, task: &Task) -> Option<Status> {
        self.0
            .get(&task.id)
            .filter(|poll| poll.at.elapsed() < 2 * poll.interval)
            .map(|poll| poll.status)
    }

    /// What the server last said, to the gateway or to a client.
    pub(super) fn sighting(&self, task: &Task) -> Option<Sighting> {
        let Poll { at, status, .. } = self.0.get(&task.id)?;
        let at = clock::now().saturating_sub(clock::millis(at.elapsed()));
        Some(Sighting { status: Some(status), at })
    }

    /// How long until the server takes another poll.
    pub(super) fn pause(&self, task: &Task) -> Duration {
        self.0
            .get(&task.id)
            .map_or(Duration::ZERO, |poll| poll.interval.saturating_sub(poll.at.elapsed()))
    }

    /// The same with a margin, so that the gateway never asks while a client polls on time.
    pub(super) fn own_pause(&self, task: &Task) -> Duration {
        let left =
            |poll: Poll| (poll.interval + poll.interval / 4).saturating_sub(poll.at.elapsed());
        self.0.get(&task.id).map_or(Duration::ZERO, left)
    }
}

fn interval(milliseconds: Option<u64>) -> Option<Duration> {
    milliseconds.map(|ms| Duration::from_millis(ms).min(LONGEST_INTERVAL))
}
