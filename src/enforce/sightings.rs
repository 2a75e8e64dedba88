//! What servers last said of unfinished tasks, for operators. The store has only final states.

use std::time::Duration;

use moka::{Entry, policy::EvictionPolicy, sync::Cache};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    lease::Status,
};

/// These take about 5 MiB. A task that is forgotten is asked about again.
const MAX_TASKS: u64 = 20_000;
const KEPT_FOR: Duration = Duration::from_secs(3600);

/// A task's status, and when that was last known to be true.
#[derive(Clone, Copy)]
pub(crate) struct Sighting {
    /// This is `None` if the server no longer knows the task.
    pub(crate) status: Option<Status>,
    pub(crate) at: UnixMs,
}

/// Holds when each task's server was last asked, and its last answer.
pub(super) struct Sightings(Cache<Uuid, (UnixMs, Option<Sighting>)>);

impl Sightings {
    pub(super) fn new() -> Self {
        let cache = Cache::builder().max_capacity(MAX_TASKS).time_to_idle(KEPT_FOR);
        Self(cache.eviction_policy(EvictionPolicy::lru()).build())
    }

    /// Notes a question that may get no answer.
    pub(super) fn asked(&self, task: Uuid) {
        let last = |last: Option<Entry<_, (_, _)>>| last.and_then(|last| last.into_value().1);
        self.0.entry(task).and_upsert_with(|known| (clock::now(), last(known)));
    }

    pub(super) fn saw(&self, task: Uuid, status: Option<Status>) {
        let at = clock::now();
        self.0.insert(task, (at, Some(Sighting { status, at })));
    }

    pub(super) fn asked_at(&self, task: Uuid) -> UnixMs {
        self.0.get(&task).map_or(0, |(at, _)| at)
    }

    pub(super) fn last(&self, task: Uuid) -> Option<Sighting> {
        self.0.get(&task)?.1
    }
}
