//! Policy answers that may be reused for a bounded time. Losing one only costs a fresh decision.

use std::{sync::Arc, time::Duration};

use moka::{policy::EvictionPolicy, sync::Cache};
use tokio::time::Instant;

use crate::{
    clock::{self, UnixMs},
    lease::{Answers, Basis, PolicyRevision, Question},
    secret::Digest,
};

/// About 30,000 leases.
const MAX_BYTES: u64 = 10 << 20;
const MAX_LIST_BYTES: u64 = 2 << 20;
/// What the cache takes for each entry, beside its value.
const ENTRY_BYTES: usize = 256;

pub(super) struct Leases {
    cache: Cache<Digest, Lease>,
    /// A list's lease covers its denials too. They only hide an item, and refuse no call.
    lists: Cache<Digest, (Lease, Arc<[Answers]>)>,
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
        let cache = cache(duration, MAX_BYTES, Lease::bytes);
        let of_list =
            |(lease, answers): &(Lease, Arc<[_]>)| lease.bytes() + size_of_val(&**answers);
        Self { cache, lists: self::cache(duration, MAX_LIST_BYTES, of_list), duration }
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
        self.cache.get(&question.digest).filter(|lease| lease.holds(changed, revision))
    }

    pub(super) fn grant_for_list(&self, key: Digest, lease: Lease, answers: Arc<[Answers]>) {
        self.lists.insert(key, (lease, answers));
    }

    pub(super) fn valid_for_list(
        &self,
        key: Digest,
        changed: u64,
        revision: PolicyRevision,
    ) -> Option<(Lease, Arc<[Answers]>)> {
        self.lists.get(&key).filter(|(lease, _)| lease.holds(changed, revision))
    }
}

impl Lease {
    fn holds(&self, changed: u64, revision: PolicyRevision) -> bool {
        self.revision == revision && changed <= self.stamp && !self.left().is_zero()
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + self.basis.model_id.as_deref().map_or(0, str::len)
    }

    /// Ends it no later than a lease of `duration` that began at `asked`.
    pub(super) fn rest_on(&mut self, asked: Instant, duration: Duration) {
        self.length = self.length.min((asked + duration).saturating_duration_since(self.began));
    }

    pub(crate) fn left(&self) -> Duration {
        self.length.saturating_sub(self.began.elapsed())
    }
}

fn cache<V: Clone + Send + Sync + 'static>(
    duration: Duration,
    max_bytes: u64,
    bytes: fn(&V) -> usize,
) -> Cache<Digest, V> {
    Cache::builder()
        .max_capacity(max_bytes)
        .weigher(move |_, value| (ENTRY_BYTES + bytes(value)).try_into().unwrap_or(u32::MAX))
        .eviction_policy(EvictionPolicy::lru())
        .time_to_live(duration)
        .build()
}
