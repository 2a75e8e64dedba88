//! A table for what can be worked out or written again, bounded by its bytes.

use std::{borrow::Borrow, collections::HashMap, hash::Hash};

/// It forgets everything when it is full.
pub(super) struct Known<K, V> {
    entries: HashMap<K, V>,
    bytes: usize,
    max_bytes: usize,
}

impl<K: Hash + Eq, V> Known<K, V> {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { entries: HashMap::new(), bytes: 0, max_bytes }
    }

    pub(super) fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.entries.get(key)
    }

    /// `heap_bytes` is what the key and the value point to. The newest entry is always kept.
    pub(super) fn insert(&mut self, key: K, value: V, heap_bytes: usize) {
        // A hash table may be half empty.
        let bytes = 2 * size_of::<(K, V)>() + heap_bytes;
        if self.bytes + bytes > self.max_bytes {
            self.clear();
        }
        self.bytes += bytes;
        self.entries.insert(key, value);
    }

    pub(super) fn clear(&mut self) {
        (self.entries, self.bytes) = (HashMap::new(), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_entries_fill_it_sooner_than_small_ones() {
        for (heap_bytes, kept) in [(0, 100), (4000, 2)] {
            let mut known = Known::new(10_000);
            (0..100u64).for_each(|key| known.insert(key, (), heap_bytes));
            assert_eq!((0..100).filter(|key| known.get(key).is_some()).count(), kept);
        }
    }
}
