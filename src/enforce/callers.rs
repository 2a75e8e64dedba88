//! Keeping stored callers in the store, for a restart and for the replica that watches their tasks.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::{
    clock::{self, UnixMs},
    config::Settings,
    fair::Holder,
    identity::Identities,
    lease::{Authority, Identity, Key, LastSeen, StoreError, StoredCaller, Table},
    secret::Digest,
};

/// After a crash, or on another replica, an owner may count as unattended this much too early.
const MAX_LAG: Duration = Duration::from_secs(60);
/// How long a caller is kept after it is of use, for the cancels that are still owed.
const AFTERWARDS: Duration = Duration::from_secs(3600);
const AT_ONCE: usize = 256;

pub(crate) struct Callers {
    pub(crate) identities: ArcSwap<Identities>,
    authority: Arc<Authority>,
    /// The owners that may have a live task, each with what this replica last stored of it.
    saved: DashMap<Digest, Option<LastSeen>>,
    lag: Duration,
    max_unattended: Duration,
    task_ttl: Duration,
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
    seen_at: UnixMs,
}

impl Callers {
    pub(crate) fn new(
        settings: &Settings,
        authority: Arc<Authority>,
        identities: Arc<Identities>,
    ) -> Self {
        let (max_unattended, task_ttl) = (settings.lease.max_unattended, settings.limits.task_ttl);
        let (lag, identities) = (MAX_LAG.min(max_unattended / 100), identities.into());
        Self { identities, authority, saved: DashMap::new(), lag, max_unattended, task_ttl }
    }

    /// Call it once the owner's task is watched.
    pub(crate) fn follow(&self, owner: Digest) {
        self.saved.entry(owner).or_default();
    }

    /// Stores the owner's callers, unless the store has them as of a moment ago.
    pub(crate) async fn save(&self, owner: Digest) {
        self.save_if_older(owner, self.lag).await;
    }

    pub(super) async fn save_all(&self, exactly: bool) {
        let (authority, lag) = (&self.authority, if exactly { Duration::ZERO } else { self.lag });
        // Any owner may have a task that another replica watches.
        let shared = authority.store.shared().is_some();
        if shared {
            authority.executions.all_owners().into_iter().for_each(|owner| self.follow(owner));
        }
        let mut over = Vec::new();
        self.saved.retain(|&owner, saved| {
            if shared {
                authority.executions.last_seen(owner).is_some()
            } else if authority.watches.has(Key::owner(owner)) {
                true
            } else {
                over.extend(saved.take().map(|last| (owner, last)));
                false
            }
        });
        let shorten = async |(owner, last)| _ = self.write(owner, &last, AFTERWARDS).await;
        stream::iter(over).for_each_concurrent(AT_ONCE, shorten).await;
        let owners: Vec<_> = self.saved.iter().map(|entry| *entry.key()).collect();
        let save = async |owner| {
            if self.unsaved(owner, lag).is_some() && !self.lacks_room(owner).await {
                self.save_if_older(owner, lag).await;
            }
        };
        stream::iter(owners).for_each_concurrent(AT_ONCE, save).await;
    }

    /// An owner whose work is watched, here or by its record in the store, is stored regardless.
    async fn lacks_room(&self, owner: Digest) -> bool {
        let Authority { executions, room, watches, .. } = &*self.authority;
        let Some(holder) = executions.last_seen(owner).as_ref().and_then(holder_of) else {
            return false;
        };
        matches!(room.admits(holder).await, Ok(false))
            && !watches.has(Key::owner(owner))
            && matches!(self.read(owner).await, Ok(None))
    }

    /// Takes in what the store has of `owner`.
    pub(super) async fn restore(&self, owner: Digest) -> Result<(), StoreError> {
        let (saved, executions) = (self.read(owner).await?, &self.authority.executions);
        let known = executions.last_seen(owner);
        let restore = |SavedCaller { upstream, identity, token, seen_at }| {
            // The same credential keeps what its issuer has said of it.
            let own = known.as_ref().and_then(|known| known.at(&upstream));
            let own = own.filter(|own| own.identity == identity && own.token == token).cloned();
            let caller =
                own.unwrap_or_else(|| self.identities.load().restore(identity, token.as_deref()));
            StoredCaller { upstream, caller, seen_at }
        };
        let saved = saved.map(|Saved { callers, seen_at }| LastSeen {
            callers: callers.into_iter().map(restore).collect(),
            seen_at,
        });
        executions.merge(owner, saved.clone());
        self.saved.insert(owner, saved);
        Ok(())
    }

    /// Takes in what the store has of `owner`, if the owner's requests may have gone to another
    /// replica.
    pub(super) async fn refresh(&self, owner: Digest) -> Result<(), StoreError> {
        if self.authority.store.shared().is_some() { self.restore(owner).await } else { Ok(()) }
    }

    /// Takes in the owner's callers before a decision on work that may have begun at another
    /// replica, or before a restart.
    pub(crate) async fn recall(&self, owner: Digest) -> Result<(), StoreError> {
        match self.authority.executions.last_seen(owner) {
            Some(_) => self.refresh(owner).await,
            None => self.restore(owner).await,
        }
    }

    pub(super) async fn token_of(&self, owner: Digest, upstream: &str) -> Option<Arc<str>> {
        _ = self.refresh(owner).await;
        let last_seen = self.authority.executions.last_seen(owner);
        if let Some(caller) = last_seen.as_ref().and_then(|owner| owner.at(upstream)) {
            return caller.token.clone();
        }
        let mut saved = self.read(owner).await.ok()??.callers.into_iter();
        saved.find(|caller| *caller.upstream == *upstream)?.token
    }

    /// The next round tries again if this fails.
    async fn save_if_older(&self, owner: Digest, lag: Duration) {
        if self.unsaved(owner, lag).is_some()
            && self.refresh(owner).await.is_ok()
            && let Some(now) = self.unsaved(owner, lag)
        {
            let watched = self.authority.watches.has(Key::owner(owner));
            let time = if watched { self.task_ttl } else { self.max_unattended + AFTERWARDS };
            if self.write(owner, &now, time).await.is_ok() {
                self.saved.alter(&owner, |_, _| Some(now));
            }
        }
    }

    fn unsaved(&self, owner: Digest, lag: Duration) -> Option<LastSeen> {
        let now = self.authority.executions.last_seen(owner)?;
        let is_current = |saved: &LastSeen| {
            let has = |own: &StoredCaller| {
                saved.at(&own.upstream).is_some_and(|caller| {
                    caller.identity == own.caller.identity && caller.token == own.caller.token
                })
            };
            now.callers.iter().all(has) && now.seen_at.abs_diff(saved.seen_at) <= clock::millis(lag)
        };
        let current = self.saved.get(&owner).is_some_and(|saved| saved.iter().any(is_current));
        let anonymous = now.callers.iter().any(|stored| stored.caller.is_anonymous());
        (!current && !anonymous).then_some(now)
    }

    async fn write(&self, owner: Digest, now: &LastSeen, time: Duration) -> Result<(), StoreError> {
        let callers =
            now.callers.iter().map(|StoredCaller { upstream, caller, seen_at }| SavedCaller {
                upstream: upstream.clone(),
                identity: caller.identity.clone(),
                token: caller.token.clone(),
                seen_at: *seen_at,
            });
        let (name, saved) =
            (owner.to_string(), Saved { callers: callers.collect(), seen_at: now.seen_at });
        let encrypted = self.authority.secret.cipher.encrypt(name.as_bytes(), &saved)?;
        let (bytes, until) = (encrypted.len(), clock::after(time));
        self.authority.store.put(Table::Callers, &name, encrypted, Some(until)).await?;
        if let Some(holder) = holder_of(now) {
            self.authority.room.charge(holder, &owner.0, bytes, until);
        }
        Ok(())
    }

    async fn read(&self, owner: Digest) -> Result<Option<Saved>, StoreError> {
        let (name, authority) = (owner.to_string(), &self.authority);
        let encrypted = authority.store.get(Table::Callers, &name).await?;
        Ok(encrypted
            .and_then(|encrypted| authority.secret.cipher.decrypt(name.as_bytes(), &encrypted)))
    }
}

fn holder_of(owner: &LastSeen) -> Option<Holder> {
    owner.callers.first().map(|stored| stored.caller.holder)
}
