//! Keeping the stored callers of live tasks in the store, so that a restart goes on from them.

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::{
    clock::{self, UnixMs},
    config::Settings,
    identity::Identities,
    lease::{Authority, Identity, Key, Shelf, StoreError, StoredCaller, Task},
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
    saved: DashMap<Digest, Option<StoredCaller>>,
    lag: Duration,
    longest: Duration,
}

/// The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
struct Saved {
    identity: Identity,
    token: Option<Arc<str>>,
    seen_at: UnixMs,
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
            _ = self.write(stored, self.longest).await;
        }
    }

    pub(super) async fn save_all(&self, exactly: bool) {
        let lag = if exactly { Duration::ZERO } else { self.lag };
        let mut writes = Vec::new();
        self.saved.retain(|owner, saved| {
            let watched = self.authority.watches.has(Key::owner(*owner));
            writes.extend(saved.take_if(|_| !watched).map(|last| (last, AFTERWARDS)));
            watched
        });
        let owners: Vec<_> = self.saved.iter().map(|entry| *entry.key()).collect();
        let unsaved = owners.into_iter().filter_map(|owner| self.unsaved(owner, lag));
        writes.extend(unsaved.map(|stored| (stored, self.longest)));
        let write = async |(stored, time)| _ = self.write(stored, time).await;
        stream::iter(writes).for_each_concurrent(AT_ONCE, write).await;
    }

    /// The stored caller of `task`'s owner: from memory, the store, or else the task's record.
    pub(super) async fn restore(
        &self,
        task: &Task,
        identities: &Identities,
    ) -> Result<StoredCaller, StoreError> {
        let (owner, executions) = (task.record.owner, &self.authority.executions);
        if let Some(stored) = executions.stored_caller(owner) {
            return Ok(stored);
        }
        let saved = self.read(owner).await?;
        let stored = match &saved {
            Some(Saved { identity, token, seen_at }) => {
                let caller = identities.restore(identity.clone(), token.as_deref());
                StoredCaller { caller, seen_at: *seen_at }
            }
            None => {
                let caller = self.authority.caller(task.record.caller.clone());
                StoredCaller { caller, seen_at: clock::now() }
            }
        };
        self.saved.insert(stored.caller.owner, saved.map(|_| stored.clone()));
        Ok(executions.restore(&stored))
    }

    pub(super) async fn token_of(&self, owner: Digest) -> Option<Arc<str>> {
        match self.authority.executions.stored_caller(owner) {
            Some(stored) => stored.caller.token.clone(),
            None => self.read(owner).await.ok()??.token,
        }
    }

    fn unsaved(&self, owner: Digest, lag: Duration) -> Option<StoredCaller> {
        let stored = self.authority.executions.stored_caller(owner)?;
        let is_current = |saved: &StoredCaller| {
            Arc::ptr_eq(&saved.caller, &stored.caller)
                && stored.seen_at.abs_diff(saved.seen_at) <= clock::millis(lag)
        };
        let current = self.saved.get(&owner).is_some_and(|saved| saved.iter().any(is_current));
        (!current).then_some(stored)
    }

    async fn write(&self, stored: StoredCaller, time: Duration) -> Result<(), StoreError> {
        let (StoredCaller { caller, seen_at }, authority) = (&stored, &self.authority);
        let (identity, token, owner) =
            (caller.identity.clone(), caller.token.clone(), caller.owner);
        let (name, saved) = (owner.to_string(), Saved { identity, token, seen_at: *seen_at });
        let sealed = authority.secret.sealer.seal(name.as_bytes(), &saved)?;
        authority.store.put(Shelf::Callers, &name, sealed, Some(clock::after(time))).await?;
        self.saved.alter(&owner, |_, _| (time == self.longest).then_some(stored));
        Ok(())
    }

    async fn read(&self, owner: Digest) -> Result<Option<Saved>, StoreError> {
        let (name, authority) = (owner.to_string(), &self.authority);
        let sealed = authority.store.get(Shelf::Callers, &name).await?;
        let open = |sealed: String| authority.secret.sealer.open(name.as_bytes(), &sealed);
        sealed
            .map(|sealed| open(sealed).ok_or_else(|| StoreError::unreadable("caller")))
            .transpose()
    }
}
