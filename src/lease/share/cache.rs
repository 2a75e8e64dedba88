//! A cache that is bounded by bytes, and in which whoever has the most gives way first.
//!
//! With one order of use for all, as in `moka`, a caller with many entries pushes out everyone's.

use std::{
    cmp::Reverse,
    collections::HashMap,
    hash::Hash,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use dashmap::{DashMap, Entry};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{fair::Holder, secret::Digest};

/// How often idle entries are looked for, while new ones come.
const TIDY_EVERY: Duration = Duration::from_secs(30);

pub(crate) struct FairCache<K, V> {
    items: DashMap<K, Item<V>>,
    bytes: AtomicUsize,
    max_bytes: usize,
    idle_time: Duration,
    /// An entry for which this holds is never dropped.
    is_in_use: fn(&V) -> bool,
    began: Instant,
    trimmed: Mutex<Instant>,
}

struct Item<V> {
    value: V,
    holder: Holder,
    bytes: usize,
    /// In microseconds after the cache `began`.
    used: AtomicU64,
}

struct Candidate<K> {
    key: K,
    holder: Holder,
    bytes: usize,
    used: u64,
    /// The bytes that its holder would have to be allowed, for it to stay.
    level: usize,
}

impl<K: Copy + Eq + Hash, V: Clone> FairCache<K, V> {
    /// The map keeps up to half of its places free.
    const ITEM_BYTES: usize = 2 * size_of::<(K, Item<V>)>();

    pub(crate) fn new(max_bytes: usize, idle_time: Duration) -> Self {
        Self {
            items: DashMap::new(),
            bytes: 0.into(),
            max_bytes,
            idle_time,
            is_in_use: |_| false,
            began: Instant::now(),
            trimmed: Instant::now().into(),
        }
    }

    pub(crate) fn sparing(self, is_in_use: fn(&V) -> bool) -> Self {
        Self { is_in_use, ..self }
    }

    pub(crate) fn get(&self, key: &K) -> Option<V> {
        let item = self.items.get(key)?;
        item.used.store(self.now(), Relaxed);
        Some(item.value.clone())
    }

    /// Returns every value, without counting that as a use.
    pub(crate) fn values(&self) -> Vec<V> {
        self.items.iter().map(|item| item.value.clone()).collect()
    }

    /// Whether it is as full as it would be after it had made room.
    pub(crate) fn is_nearly_full(&self) -> bool {
        self.bytes.load(Relaxed) > self.max_bytes / 4 * 3
    }

    /// `bytes` is what `value` holds on the heap.
    pub(crate) fn insert(&self, key: K, holder: Holder, value: V, bytes: usize) {
        self.update(key, holder, |_| (value, bytes));
    }

    /// Replaces the value in one step. `change` returns the new one, and its bytes.
    pub(crate) fn update(
        &self,
        key: K,
        holder: Holder,
        change: impl FnOnce(Option<&V>) -> (V, usize),
    ) -> V {
        let entry = self.items.entry(key);
        let old = if let Entry::Occupied(old) = &entry { Some(old.get()) } else { None };
        let (value, bytes) = change(old.map(|old| &old.value));
        let (bytes, used) = (bytes + Self::ITEM_BYTES, self.now().into());
        self.bytes.fetch_add(bytes, Relaxed);
        self.bytes.fetch_sub(old.map_or(0, |old| old.bytes), Relaxed);
        drop(entry.insert(Item { value: value.clone(), holder, bytes, used }));
        if let Some(mut trimmed) = self.trimmed.try_lock()
            && (self.bytes.load(Relaxed) > self.max_bytes || trimmed.elapsed() > TIDY_EVERY)
        {
            self.trim();
            *trimmed = Instant::now();
        }
        value
    }

    pub(crate) fn remove(&self, key: &K) {
        self.remove_if(key, |_| true);
    }

    fn remove_if(&self, key: &K, is_wanted: impl FnOnce(&V) -> bool) {
        if let Some((_, item)) = self.items.remove_if(key, |_, item| is_wanted(&item.value)) {
            self.bytes.fetch_sub(item.bytes, Relaxed);
        }
    }

    /// Frees an eighth of the room, so that the sorting is paid for by many new entries.
    fn trim(&self) {
        let mut all = Vec::from_iter(self.items.iter().map(|item| {
            let (holder, bytes, used) = (item.holder, item.bytes, item.used.load(Relaxed));
            Candidate { key: *item.key(), holder, bytes, used, level: 0 }
        }));
        let oldest = self.now().saturating_sub(self.idle_time.as_micros() as u64);
        let evict = |own: Candidate<K>| self.remove_if(&own.key, |value| !(self.is_in_use)(value));
        all.extract_if(.., |own| own.used < oldest).for_each(evict);
        if self.bytes.load(Relaxed) <= self.max_bytes {
            return;
        }
        // Each principal's latest come first, then each tenant's principals in turn, then the tenants.
        all.sort_unstable_by_key(|own| Reverse(own.used));
        let parties: [fn(Holder) -> Digest; 2] = [|own| own.principal, |own| own.tenant];
        for party in parties {
            let mut sums = HashMap::<_, usize>::new();
            for own in &mut all {
                let sum = sums.entry(party(own.holder)).or_default();
                *sum += own.bytes;
                own.level = *sum;
            }
            all.sort_unstable_by_key(|own| (own.level, Reverse(own.used)));
        }
        let is_full = || self.bytes.load(Relaxed) > self.max_bytes - self.max_bytes / 8;
        all.into_iter().rev().take_while(|_| is_full()).for_each(evict);
    }

    fn now(&self) -> u64 {
        self.began.elapsed().as_micros() as u64
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MAX_BYTES: usize = 100_000;
    const HOUR: Duration = Duration::from_secs(3600);

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_stays_within_its_bytes_and_a_flood_pushes_out_only_its_own(
            flood in prop::collection::vec((0..300u32, 10..14u8, 0..9000usize), 0..200),
        ) {
            let cache = FairCache::new(MAX_BYTES, HOUR);
            cache.insert(1000, Holder::numbered(2, 9), (), 20_000);
            cache.insert(1001, Holder::numbered(1, 9), (), 4000);
            for (key, principal, bytes) in flood {
                cache.insert(key, Holder::numbered(1, principal), (), bytes);
                let held: usize = cache.items.iter().map(|item| item.bytes).sum();
                prop_assert!(held <= MAX_BYTES && held == cache.bytes.load(Relaxed));
            }
            prop_assert!(cache.get(&1000).and(cache.get(&1001)).is_some());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_entry_is_dropped_unless_it_is_in_use() {
        let cache = FairCache::new(MAX_BYTES, HOUR).sparing(|is_in_use| *is_in_use);
        let insert = |key, is_in_use| cache.insert(key, Holder::numbered(1, 9), is_in_use, 0);
        (0..3).for_each(|key| insert(key, key == 0));
        tokio::time::sleep(2 * HOUR).await;
        cache.get(&1);
        insert(3, false);
        assert_eq!([0, 1, 2, 3].map(|key| cache.get(&key).is_some()), [true, true, false, true]);
    }
}
