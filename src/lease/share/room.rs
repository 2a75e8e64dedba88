//! Shares of the room in the store. What a caller makes the store hold is charged to it there, so
//! the count lasts across restarts and covers every replica.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::usage::Usage;
use crate::{
    clock::{self, UnixMs},
    fair::{Holder, Ledger},
    health::Health,
    lease::{Charge, Identity, Store, StoreError, Table, Together},
    secret::{Digest, Secret},
};

/// What a record takes besides its value: its name, its expiry and its charge.
const RECORD_BYTES: u64 = 512;
/// The room of the writes that nobody waits for.
const LATER_WRITES: u64 = 768;
/// Charges that wait are stored before anyone is judged, once they are this part of the room.
const LAG_PART: u64 = 256;

pub(crate) struct Room {
    store: Arc<dyn Store>,
    secret: Arc<Secret>,
    /// Charges are stored in batches, so that no call waits for one. `None` ends a charge.
    pending: Mutex<HashMap<Digest, Option<Charge>>>,
    pending_bytes: AtomicU64,
    /// Everyone has room until this much more is charged, so nobody's usage need be read.
    slack: AtomicU64,
    /// The store's room, as it last said.
    size: AtomicU64,
    flushing: Together<Result<(), StoreError>>,
    writing: Mutex<(HashSet<String>, Ledger)>,
    has_refused: AtomicBool,
    health: Health,
}

impl Room {
    pub(in crate::lease) fn new(store: Arc<dyn Store>, secret: Arc<Secret>) -> Arc<Self> {
        Arc::new(Self {
            store,
            secret,
            pending: Mutex::default(),
            pending_bytes: 0.into(),
            slack: u64::MAX.into(),
            size: u64::MAX.into(),
            flushing: Together::default(),
            writing: Mutex::default(),
            has_refused: false.into(),
            health: Health::new("finding room in the store".into()),
        })
    }

    pub(crate) fn holder(&self, identity: &Identity) -> Holder {
        Holder::new(&identity.issuer, identity.tenant.as_deref(), &identity.principal, &self.secret)
    }

    /// Whether `holder` may make the store hold more.
    pub(crate) async fn admits(&self, holder: Holder) -> Result<bool, StoreError> {
        let pending = self.pending_bytes.load(Relaxed);
        if pending < self.slack.load(Relaxed) {
            return Ok(true);
        }
        Box::pin(self.judge(holder, pending)).await
    }

    /// Charges for the record with this unique `name`, in place of any earlier charge for it.
    pub(crate) fn charge(&self, holder: Holder, name: &[u8], bytes: usize, until: UnixMs) {
        let bytes = bytes as u64 + RECORD_BYTES;
        self.queue(self.name(name), Some(Charge { holder, bytes, until, adds: false }));
    }

    /// The record is gone before its time.
    pub(crate) fn release(&self, name: &[u8]) {
        self.queue(self.name(name), None);
    }

    /// Charges for a small, new record that only expires. A holder's records that expire at about
    /// the same time share one charge.
    pub(crate) fn add(&self, holder: Holder, bytes: usize, until: UnixMs) {
        let step = (until.saturating_sub(clock::now()) / 16).max(1024).next_power_of_two();
        let until = until.checked_next_multiple_of(step).unwrap_or(UnixMs::MAX);
        let name = self.secret.digest("charges", &[&holder.principal.0, &until.to_be_bytes()]);
        let bytes = bytes as u64 + RECORD_BYTES / 2;
        self.queue(name, Some(Charge { holder, bytes, until, adds: true }));
    }

    /// Stores a value in the background, if `holder` has room. The same `key` must always have the
    /// same value. Returns `false` if the holder has its share of such writes under way.
    pub(crate) fn put_later(
        self: &Arc<Self>,
        holder: Holder,
        (table, key): (Table, String),
        value: String,
        until: UnixMs,
    ) -> bool {
        let (keys, ledger) = &mut *self.writing.lock();
        if keys.contains(&key) {
            return true;
        }
        if !Usage::of(ledger, holder).admits(LATER_WRITES) {
            return false;
        }
        keys.insert(key.clone());
        ledger.add(holder, 1);
        let this = self.clone();
        tokio::spawn(async move {
            if matches!(this.store.get(table, &key).await, Ok(None))
                && matches!(this.admits(holder).await, Ok(true))
            {
                this.add(holder, value.len(), until);
                _ = this.store.put(table, &key, value, Some(until)).await;
            }
            let (keys, ledger) = &mut *this.writing.lock();
            keys.remove(&key);
            ledger.remove(holder, 1);
        });
        true
    }

    /// Stores the charges that wait, and learns how full the store is.
    pub(crate) async fn flush(&self) -> Result<(), StoreError> {
        self.flushing.run(self.flush_now()).await
    }

    async fn flush_now(&self) -> Result<(), StoreError> {
        let bytes = self.pending_bytes.load(Relaxed);
        let changes = Vec::from_iter(std::mem::take(&mut *self.pending.lock()));
        if !changes.is_empty()
            && let Err(error) = self.store.charge(changes.clone()).await
        {
            let mut pending = self.pending.lock();
            for (name, change) in std::mem::replace(&mut *pending, changes.into_iter().collect()) {
                merge(&mut pending, name, change);
            }
            return Err(error);
        }
        let (size, usage) = self.store.usage(None).await?;
        self.size.store(size, Relaxed);
        self.slack.store((size / 3).saturating_sub(usage.total), Relaxed);
        self.pending_bytes.fetch_sub(bytes, Relaxed);
        if usage.total < size / 4 && self.has_refused.swap(false, Relaxed) {
            self.health.note(Ok::<_, &str>(()));
        }
        Ok(())
    }

    async fn judge(&self, holder: Holder, pending: u64) -> Result<bool, StoreError> {
        if pending > self.size.load(Relaxed) / LAG_PART {
            self.flush().await?;
        }
        let (size, usage) = self.store.usage(Some(holder)).await?;
        let admits = usage.admits(size);
        if !admits {
            self.has_refused.store(true, Relaxed);
            self.health.note(Err::<(), _>(
                "a caller has used up its share of the store, and can add nothing until some of \
                 its records expire",
            ));
        }
        Ok(admits)
    }

    fn queue(&self, name: Digest, change: Option<Charge>) {
        merge(&mut self.pending.lock(), name, change);
        self.pending_bytes.fetch_add(change.map_or(0, |charge| charge.bytes), Relaxed);
    }

    fn name(&self, name: &[u8]) -> Digest {
        self.secret.digest("charge", &[name])
    }
}

fn merge(pending: &mut HashMap<Digest, Option<Charge>>, name: Digest, change: Option<Charge>) {
    match (pending.entry(name), change) {
        (Entry::Occupied(mut known), Some(new)) if new.adds => {
            let bytes = known.get().map_or(0, |known| known.bytes) + new.bytes;
            known.insert(Some(Charge { bytes, ..new }));
        }
        (entry, _) => _ = entry.insert_entry(change),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Embedded;

    #[tokio::test]
    async fn writes_that_nobody_waits_for_are_limited_for_each_holder_and_charged() {
        let folder = tempfile::tempdir().unwrap();
        let store = Arc::new(Embedded::open(&folder.path().join("store"), "key").unwrap());
        let room = Room::new(store.clone(), Arc::new(Secret::new("secret").unwrap()));
        let [loud, quiet] = [1, 2].map(|tenant| Holder::numbered(tenant, 9));
        let put = |holder, n: u64| {
            room.put_later(holder, (Table::Links, n.to_string()), String::new(), UnixMs::MAX / 2)
        };
        assert_eq!((0..1000).filter(|n| put(loud, *n)).count(), 256);
        assert!(put(loud, 0) && put(quiet, 1000));
        while !room.writing.lock().0.is_empty() {
            tokio::task::yield_now().await;
        }
        room.flush().await.unwrap();
        assert_eq!(store.all(Table::Links).await.unwrap().len(), 257);
        assert_eq!(store.usage(Some(loud)).await.unwrap().1.principal, 256 * RECORD_BYTES / 2);
        assert!(put(loud, 999));
    }
}
