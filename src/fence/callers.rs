//! Keeping the stored callers of live tasks in the store, so that a restart goes on from them.

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::{
    clock::{self, UnixMs},
    config::Settings,
    identity::Identities,
    lease::{Attendance, Authority, Identity, Key, Shelf, StoreError},
    secret::Digest,
};

/// After a crash, an owner may count as unattended this much too early.
const MAX_LAG: Duration = Duration::from_secs(60);
/// How long a caller is kept after its last task, for the cancels that are still owed.
const AFTERWARDS: Duration = Duration::from_secs(3600);
const AT_ONCE: usize = 256;

pub(crate) struct Callers {
    authority: Arc<Authority>,
    /// The owners that have a live task, each with what the store has of it.
    saved: DashMap<Digest, Option<Attendance>>,
    lag: Duration,
    longest: Duration,
}

/// The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
struct Saved {
    callers: Vec<SavedCaller>,
    seen_at: UnixMs,
}

#[derive(Serialize, Deserialize)]
struct SavedCaller {
    upstream: Arc<str>,
    identity: Identity,
    token: Option<Arc<str>>,
}

impl Callers {
    pub(crate) fn new(settings: &Settings, authority: Arc<Authority>) -> Self {
        let lag = MAX_LAG.min(settings.lease.max_unattended / 100);
        Self { authority, saved: DashMap::new(), lag, longest: settings.limits.task_ttl }
    }

    /// Call it once the owner's task is watched.
    pub(crate) fn follow(&self, owner: Digest) {
        self.saved.entry(owner).or_default();
    }

    /// Stores the owner's caller, unless the store has it as of `lag` ago.
    pub(crate) async fn save(&self, owner: Digest) {
        if let Some(stored) = self.unsaved(owner, self.lag) {
            // The next round tries again.
            _ = self.write(owner, stored, self.longest).await;
        }
    }

    pub(super) async fn save_all(&self, exactly: bool) {
        let lag = if exactly { Duration::ZERO } else { self.lag };
        let mut writes = Vec::new();
        self.saved.retain(|owner, saved| {
            let watched = self.authority.watches.has(Key::owner(*owner));
            writes.extend(saved.take_if(|_| !watched).map(|last| (*owner, last, AFTERWARDS)));
            watched
        });
        let owners: Vec<_> = self.saved.iter().map(|entry| *entry.key()).collect();
        let unsaved = |owner| Some((owner, self.unsaved(owner, lag)?, self.longest));
        writes.extend(owners.into_iter().filter_map(unsaved));
        let write = async |(owner, stored, time)| _ = self.write(owner, stored, time).await;
        stream::iter(writes).for_each_concurrent(AT_ONCE, write).await;
    }

    /// An owner of whom the store has nothing counts as seen now.
    pub(super) async fn restore(
        &self,
        owner: Digest,
        identities: &Identities,
    ) -> Result<(), StoreError> {
        let saved = self.read(owner).await?.map(|Saved { callers, seen_at }| {
            let restore = |SavedCaller { upstream, identity, token }| {
                (upstream, identities.restore(identity, token.as_deref()))
            };
            Attendance { callers: callers.into_iter().map(restore).collect(), seen_at }
        });
        let unknown = Attendance { callers: Vec::new(), seen_at: clock::now() };
        self.authority.executions.restore(owner, saved.as_ref().unwrap_or(&unknown));
        self.saved.insert(owner, saved);
        Ok(())
    }

    pub(super) async fn token_of(&self, owner: Digest, upstream: &str) -> Option<Arc<str>> {
        let attendance = self.authority.executions.attendance(owner);
        if let Some(caller) = attendance.as_ref().and_then(|owner| owner.at(upstream)) {
            return caller.token.clone();
        }
        let mut saved = self.read(owner).await.ok()??.callers.into_iter();
        saved.find(|caller| *caller.upstream == *upstream)?.token
    }

    fn unsaved(&self, owner: Digest, lag: Duration) -> Option<Attendance> {
        let now = self.authority.executions.attendance(owner)?;
        let is_current = |saved: &Attendance| {
            let has = |(name, caller): &(Arc<str>, _)| {
                saved.at(name).is_some_and(|c| Arc::ptr_eq(c, caller))
            };
            now.callers.iter().all(has) && now.seen_at.abs_diff(saved.seen_at) <= clock::millis(lag)
        };
        let current = self.saved.get(&owner).is_some_and(|saved| saved.iter().any(is_current));
        (!current).then_some(now)
    }

    async fn write(
        &self,
        owner: Digest,
        now: Attendance,
        time: Duration,
    ) -> Result<(), StoreError> {
        let callers = now.callers.iter().map(|(upstream, caller)| SavedCaller {
            upstream: upstream.clone(),
            identity: caller.identity.clone(),
            token: caller.token.clone(),
        });
        let (name, saved) =
            (owner.to_string(), Saved { callers: callers.collect(), seen_at: now.seen_at });
        let sealed = self.authority.secret.sealer.seal(name.as_bytes(), &saved)?;
        self.authority.store.put(Shelf::Callers, &name, sealed, Some(clock::after(time))).await?;
        self.saved.alter(&owner, |_, _| (time == self.longest).then_some(now));
        Ok(())
    }

    async fn read(&self, owner: Digest) -> Result<Option<Saved>, StoreError> {
        let (name, authority) = (owner.to_string(), &self.authority);
        let sealed = authority.store.get(Shelf::Callers, &name).await?;
        Ok(sealed.and_then(|sealed| authority.secret.sealer.open(name.as_bytes(), &sealed)))
    }
}
