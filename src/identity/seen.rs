//! Which names credentials have carried, and in which tenant. A revocation can then warn of a typing
//! error, and be shown to the tenants whose callers it stops.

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
        for (field, digest) in self.digests(identity) {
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
        let digests = self.digests(identity).map(|(_, digest)| digest);
        join_all(digests.map(|digest| put(authority, Name { digest, holder, kept_for: KEPT_FOR })))
            .await;
    }

    /// Whether a caller of `tenant`, or with `None` any caller, has had this name.
    pub(crate) async fn has(
        &self,
        tenant: Option<&str>,
        field: Field,
        name: &str,
    ) -> Result<bool, StoreError> {
        if let (Some(tenant), Field::Tenant) = (tenant, field) {
            return Ok(tenant == name);
        }
        let name = self.digest(tenant, field, name);
        Ok(self.recent.get(&name).is_some()
            || self.authority.store.get(Table::Seen, &name.to_string()).await?.is_some())
    }

    fn digests(&self, identity: &Identity) -> impl Iterator<Item = (Field, Digest)> {
        identity.names().flat_map(move |(field, name)| {
            let tenant = identity.tenant.as_deref().filter(|_| field != Field::Tenant);
            let tenants = [None].into_iter().chain(tenant.map(Some));
            tenants.map(move |tenant| (field, self.digest(tenant, field, name)))
        })
    }

    fn digest(&self, tenant: Option<&str>, field: Field, name: &str) -> Digest {
        let secret = &self.authority.secret;
        match tenant {
            None => field.digest(name, secret),
            Some(own) => {
                secret.digest("name in tenant 1", &[own, field.as_str(), name].map(str::as_bytes))
            }
        }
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
