//! How many calls each revocation has stopped at this replica, until the replica that made the
//! revocation asks.

use std::{sync::Arc, time::Duration};

use moka::{policy::EvictionPolicy, sync::Cache};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::lease::Execution;

const KEPT_FOR: Duration = Duration::from_secs(120);
const MAX_REVOCATIONS: u64 = 4096;
const MAX_CALLS: u64 = 50_000;

/// The calls and streams that a revocation stops.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Calls {
    /// The number of standing streams.
    pub(crate) streams_closed: usize,
    /// The number of running calls.
    pub(crate) calls_cancelled: usize,
}

pub(super) struct Tallies {
    by_revocation: Cache<Uuid, Calls>,
    /// A stopped call stays registered for a while, and counts only once.
    counted: Cache<Uuid, ()>,
}

impl Calls {
    pub(super) fn of(calls: &[Arc<Execution>]) -> Self {
        let streams_closed = calls.iter().filter(|call| call.standing).count();
        Self { streams_closed, calls_cancelled: calls.len() - streams_closed }
    }

    pub(crate) fn add(&mut self, more: Self) {
        self.streams_closed += more.streams_closed;
        self.calls_cancelled += more.calls_cancelled;
    }
}

impl Tallies {
    pub(super) fn new() -> Self {
        Self { by_revocation: cache(MAX_REVOCATIONS), counted: cache(MAX_CALLS) }
    }

    pub(super) fn add(&self, revocation: Uuid, mut stopped: Vec<Arc<Execution>>) {
        stopped.retain(|call| self.counted.entry(call.id).or_insert(()).is_fresh());
        if !stopped.is_empty() {
            let mut calls = self.take(revocation);
            calls.add(Calls::of(&stopped));
            self.by_revocation.insert(revocation, calls);
        }
    }

    /// Returns what has been added since the last time.
    pub(super) fn take(&self, revocation: Uuid) -> Calls {
        self.by_revocation.remove(&revocation).unwrap_or_default()
    }
}

fn cache<V: Clone + Send + Sync + 'static>(most: u64) -> Cache<Uuid, V> {
    let cache = Cache::builder().max_capacity(most).time_to_live(KEPT_FOR);
    cache.eviction_policy(EvictionPolicy::lru()).build()
}
