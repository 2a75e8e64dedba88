//! Which names credentials have carried, so that a revocation can warn of a typing error.

use std::{sync::Arc, time::Duration};

use moka::sync::Cache;
use tokio::sync::mpsc;

use crate::{
    clock,
    lease::{Authority, Field, Identity, Store, Table},
    secret::Digest,
};

const KEPT_FOR: Duration = Duration::from_secs(90 * 24 * 3600);
/// A name in use is stored again this often, which keeps it from expiring.
const RENEW_AFTER: Duration = Duration::from_secs(24 * 3600);
const MAX_RECENT: u64 = 100_000;
/// Past this many waiting names, one is left out. That costs a needless warning at worst.
const QUEUE_LENGTH: usize = 4096;

pub(crate) struct Seen {
    authority: Arc<Authority>,
    /// Each login has a new name, so these are not kept as long as the others.
    logins_kept_for: Duration,
    recent: Cache<Digest, ()>,
    unstored: mpsc::Sender<(Digest, Duration)>,
}

impl Seen {
    pub(super) fn new(authority: Arc<Authority>, session_time: Duration) -> Self {
        let (unstored, mut queue) = mpsc::channel(QUEUE_LENGTH);
        let store = Arc::downgrade(&authority.store);
        tokio::spawn(async move {
            let mut names = Vec::new();
            while queue.recv_many(&mut names, QUEUE_LENGTH).await > 0
                && let Some(store) = store.upgrade()
            {
                put_all(&*store, names.drain(..)).await;
            }
        });
        let recent = Cache::builder().max_capacity(MAX_RECENT).time_to_live(RENEW_AFTER).build();
        Self {
            authority,
            logins_kept_for: session_time.saturating_add(RENEW_AFTER),
            recent,
            unstored,
        }
    }

    pub(super) fn note(&self, identity: &Identity) {
        for (field, name) in identity.names() {
            let name = field.digest(name, &self.authority.secret);
            let time = if field == Field::Session { self.logins_kept_for } else { KEPT_FOR };
            if !self.recent.contains_key(&name) && self.unstored.try_send((name, time)).is_ok() {
                self.recent.insert(name, ());
            }
        }
    }

    /// Like [`Self::note`], for a process that is about to end.
    pub(super) async fn keep(&self, identity: &Identity) {
        let Authority { secret, store, .. } = &*self.authority;
        let names = identity.names().map(|(field, name)| (field.digest(name, secret), KEPT_FOR));
        put_all(&**store, names).await;
    }

    pub(crate) async fn has(&self, field: Field, name: &str) -> bool {
        let name = field.digest(name, &self.authority.secret);
        self.recent.contains_key(&name)
            || matches!(self.authority.store.get(Table::Seen, &name.to_string()).await, Ok(Some(_)))
    }
}

async fn put_all(store: &dyn Store, names: impl Iterator<Item = (Digest, Duration)>) {
    let put = |(name, time): (Digest, Duration)| async move {
        store.put(Table::Seen, &name.to_string(), String::new(), Some(clock::after(time))).await
    };
    futures_util::future::join_all(names.map(put)).await;
}
