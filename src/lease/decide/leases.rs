//! Policy answers that may be reused for a bounded time. Losing one only costs a fresh decision.

use std::time::Duration;

use moka::{policy::EvictionPolicy, sync::Cache};
use tokio::time::Instant;

use crate::{
    clock::{self, UnixMs},
    lease::{Basis, PolicyRevision, Question},
    secret::Digest,
};

const MAX_LEASES: u64 = 200_000;

pub(super) struct Leases {
    cache: Cache<Digest, Lease>,
    pub(super) duration: Duration,
}

#[derive(Clone)]
pub(crate) struct Lease {
    pub(crate) issued_at: UnixMs,
    pub(crate) length: Duration,
    pub(crate) revision: PolicyRevision,
    pub(crate) basis: Basis,
    /// Monotonic, so that no step of the wall clock stretches a lease.
    pub(super) began: Instant,
    /// The revocation log's number.
    pub(super) stamp: u64,
}

impl Leases {
    pub(super) fn new(duration: Duration) -> Self {
        let cache = Cache::builder()
            .max_capacity(MAX_LEASES)
            .eviction_policy(EvictionPolicy::lru())
            .time_to_live(duration)
            .build();
        Self { cache, duration }
    }

    /// The lease that an allow would earn. It is drafted before policy is asked, so that a
    /// decision which began before an invalidation never outlives it.
    pub(super) fn draft(&self, question: &Question, stamp: u64, revision: PolicyRevision) -> Lease {
        let credential = question.caller.identity.expires_at.map(clock::until);
        let length = credential.map_or(self.duration, |left| left.min(self.duration));
        let (issued_at, began, basis) = (clock::now(), Instant::now(), Basis::default());
        Lease { issued_at, length, revision, basis, began, stamp }
    }

    pub(super) fn grant(&self, question: &Question, lease: Lease) {
        self.cache.insert(question.digest, lease);
    }

    pub(super) fn end(&self, question: &Question) {
        self.cache.invalidate(&question.digest);
    }

    /// The lease for `question`, unless its time, a reload or the log's entry `changed` ended it.
    pub(super) fn valid(
        &self,
        question: &Question,
        changed: u64,
        revision: PolicyRevision,
    ) -> Option<Lease> {
        self.cache.get(&question.digest).filter(|lease| {
            lease.revision == revision && changed <= lease.stamp && !lease.left().is_zero()
        })
    }
}

impl Lease {
    /// Ends it no later than a lease of `duration` that began at `asked`.
    pub(super) fn rest_on(&mut self, asked: Instant, duration: Duration) {
        self.length = self.length.min((asked + duration).saturating_duration_since(self.began));
    }

    pub(crate) fn left(&self) -> Duration {
        self.length.saturating_sub(self.began.elapsed())
    }
}
