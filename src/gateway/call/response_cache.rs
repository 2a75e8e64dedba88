//! The cache of optional context. It holds servers' answers as they came, so the gate does all its
//! work on each use.

use std::{sync::Arc, time::Duration};

use moka::sync::Cache;
use tokio::time::Instant;

use crate::secret::Digest;

const MAX_BYTES: u64 = 16 << 20;
const MAX_DESTINATIONS: u64 = 100_000;

pub(crate) struct ResponseCache {
    answers: Cache<Digest, Entry>,
    /// Each destination has a number that changes with each write to it.
    versions: Cache<(Arc<str>, Option<Digest>), u64>,
}

#[derive(Clone)]
struct Entry {
    answer: Arc<str>,
    until: Instant,
}

struct AtItsEnd;

impl ResponseCache {
    pub(crate) fn new() -> Self {
        let weight =
            |_: &Digest, entry: &Entry| u32::try_from(entry.answer.len() + 256).unwrap_or(u32::MAX);
        let answers =
            Cache::builder().weigher(weight).max_capacity(MAX_BYTES).expire_after(AtItsEnd).build();
        Self { answers, versions: Cache::new(MAX_DESTINATIONS) }
    }

    /// It belongs in the key of each answer from that destination.
    pub(crate) fn version(&self, upstream: &Arc<str>, destination: Option<Digest>) -> u64 {
        self.versions.get_with((upstream.clone(), destination), rand::random)
    }

    pub(crate) fn invalidate(&self, upstream: &Arc<str>, destination: Option<Digest>) {
        self.versions.invalidate(&(upstream.clone(), destination));
    }

    pub(crate) fn get(&self, key: Digest) -> Option<Arc<str>> {
        self.answers
            .get(&key)
            .filter(|entry| entry.until > Instant::now())
            .map(|entry| entry.answer)
    }

    pub(crate) fn insert(&self, key: Digest, answer: &str, until: Instant) {
        self.answers.insert(key, Entry { answer: answer.into(), until });
    }
}

impl moka::Expiry<Digest, Entry> for AtItsEnd {
    fn expire_after_create(
        &self,
        _: &Digest,
        entry: &Entry,
        _: std::time::Instant,
    ) -> Option<Duration> {
        Some(entry.until.saturating_duration_since(Instant::now()))
    }
}
