//! Which names credentials have carried, so that a revocation can warn of a typing error.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{sync::mpsc, time::Instant};

use crate::{
    clock,
    fair::Holder,
    lease::{Authority, FairCache, Field, Identity, StoreError, Table},
    secret::Digest,
};

const KEPT_FOR: Duration = Duration::from_secs(90 * 24 * 3600);
/// A name in use is stored again this often, which keeps it from expiring.
const RENEW_AFTER: Duration = Duration::from_secs(24 * 3600);
const MAX_RECENT_BYTES: usize = 2 << 20;
/// Past this many waiting names, one is left out. That costs a needless warning at worst.
const QUEUE_LENGTH: usize = 4096;

pub(crate) struct Seen {
    authority: Arc<Authority>,
    /// Each login has a new name, so these are not kept as long as the others.
    logins_kept_for: Duration,
    /// When each name was last queued.
    recent: FairCache<Digest, Instant>,
    unstored: mpsc::Sender<Name>,
}

struct Name {
    digest: Digest,
    holder: Holder,
    kept_for: Duration,
}

impl Seen {
    pub(super) fn new(authority: Arc<Authority>, session_time: Duration) -> Self {
        let (unstored, mut queue) = mpsc::channel(QUEUE_LENGTH);
        let weak = Arc::downgrade(&authority);
        tokio::spawn(async move {
            let mut names = Vec::new();
            while queue.recv_many(&mut names, QUEUE_LENGTH).await > 0
                && let Some(authority) = weak.upgrade()
            {
                join_all(names.drain(..).map(|name| put(&authority, name))).await;
            }
        });
        let recent = FairCache::new(MAX_RECENT_BYTES, RENEW_AFTER);
        Self {
            authority,
            logins_kept_for: session_time.saturating_add(RENEW_AFTER),
            recent,
            unstored,
        }
    }

    pub(super) fn note(&self, identity: &Identity, holder: Holder) {
        for (field, name) in identity.names() {
            let digest = field.digest(name, &self.authority.secret);
            let kept_for = if field == Field::Session { self.logins_kept_for } else { KEPT_FOR };
            if self.recent.get(&digest).is_none_or(|queued| queued.elapsed() > RENEW_AFTER)
                && self.unstored.try_send(Name { digest, holder, kept_for }).is_ok()
            {
                self.recent.insert(digest, holder, Instant::now(), 0);
            }
        }
    }

    /// Like [`Self::note`], for a process that is about to end.
    pub(super) async fn keep(&self, identity: &Identity) {
        let (authority, holder) = (&self.authority, self.authority.room.holder(identity));
        let digests = identity.names().map(|(field, name)| field.digest(name, &authority.secret));
        join_all(digests.map(|digest| put(authority, Name { digest, holder, kept_for: KEPT_FOR })))
            .await;
    }

    pub(crate) async fn has(&self, field: Field, name: &str) -> bool {
        let name = field.digest(name, &self.authority.secret);
        self.recent.get(&name).is_some()
            || matches!(self.authority.store.get(Table::Seen, &name.to_string()).await, Ok(Some(_)))
    }
}

async fn put(Authority { store, room, .. }: &Authority, name: Name) -> Result<(), StoreError> {
    let (key, until) = (name.digest.to_string(), clock::after(name.kept_for));
    if store.get(Table::Seen, &key).await?.is_none() {
        if !room.admits(name.holder).await? {
            return Ok(());
        }
        room.add(name.holder, 0, until);
    }
    store.put(Table::Seen, &key, String::new(), Some(until)).await
}
