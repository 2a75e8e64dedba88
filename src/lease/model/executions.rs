//! The executions that run now, and each owner's stored caller, by owner and by name.

use std::{
    collections::HashSet,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use uuid::Uuid;

use super::index::Index;
use crate::{
    clock::{self, UnixMs},
    lease::{Caller, Cause, Execution, Key, Stop},
    secret::Digest,
};

/// Once new owners have taken this much memory, those that run nothing are forgotten at once.
const MAX_NEW_BYTES: usize = 2 << 20;
/// What an owner takes besides its caller.
const OWNER_BYTES: usize = 1024;

#[derive(Default)]
pub(crate) struct Executions {
    /// An entry outlasts its executions, so that only a new credential touches `owners`.
    by_owner: DashMap<Digest, Owned>,
    owners: Mutex<Index<Digest>>,
    /// Signals that an execution which might have become a task is over.
    pub(crate) settled: Notify,
    /// What the owners take that have come since the last [`Self::tidy`].
    new_bytes: AtomicUsize,
    pub(crate) crowded: Notify,
}

/// What an owner's running work is decided again from.
#[derive(Clone)]
pub(crate) struct LastSeen {
    /// The caller of its latest request to each upstream, since it may hold a token for each.
    pub(crate) callers: Vec<StoredCaller>,
    pub(crate) seen_at: UnixMs,
}

#[derive(Clone)]
pub(crate) struct StoredCaller {
    pub(crate) upstream: Arc<str>,
    pub(crate) caller: Arc<Caller>,
    pub(crate) seen_at: UnixMs,
}

/// Keeps an execution in the register.
pub(crate) struct Running {
    pub(crate) shared: Arc<Execution>,
    register: Arc<Executions>,
}

struct Owned {
    running: Vec<Arc<Execution>>,
    last_seen: LastSeen,
    /// The keys under which the index `owners` has this owner.
    keys: HashSet<Key>,
    /// Some of them may be an earlier credential's.
    untidy: bool,
}

impl Executions {
    /// Comes before the first decision, so a revocation either finds the execution or is found
    /// by that decision.
    pub(crate) fn register(self: &Arc<Self>, execution: Execution) -> Running {
        let shared = Arc::new(execution);
        let (caller, upstream) = (shared.caller(), &shared.request.question.access.upstream);
        let mut owned = self.by_owner.entry(caller.owner).or_insert_with(|| Owned::new(0));
        owned.running.push(shared.clone());
        // A worker shows no credential, so it must not keep its own task attended.
        if shared.is_nested() {
            owned.untidy = true;
            self.index(&mut owned, caller);
            drop(owned);
            return Running { shared, register: self.clone() };
        }
        let seen_at = clock::now();
        let is_it = |stored: &&mut StoredCaller| {
            stored.upstream == *upstream && Arc::ptr_eq(&stored.caller, caller)
        };
        match owned.last_seen.callers.iter_mut().find(is_it) {
            Some(stored) => stored.seen_at = seen_at,
            None => self.store(
                &mut owned,
                StoredCaller { upstream: upstream.clone(), caller: caller.clone(), seen_at },
            ),
        }
        owned.last_seen.seen_at = seen_at;
        Running { shared, register: self.clone() }
    }

    /// Takes in what the store has, as far as it is later. An owner of whom nothing is known
    /// counts as seen now.
    pub(crate) fn merge(&self, owner: Digest, saved: Option<LastSeen>) {
        let seen_at = saved.as_ref().map(|saved| saved.seen_at);
        let first = || Owned::new(seen_at.unwrap_or_else(clock::now));
        let mut owned = self.by_owner.entry(owner).or_insert_with(first);
        owned.last_seen.seen_at = owned.last_seen.seen_at.max(seen_at.unwrap_or_default());
        for saved in saved.into_iter().flat_map(|saved| saved.callers) {
            let outlasts =
                |own: &StoredCaller| own.upstream == saved.upstream && own.seen_at >= saved.seen_at;
            if !owned.last_seen.callers.iter().any(outlasts) {
                self.store(&mut owned, saved);
            }
        }
    }

    pub(crate) fn all_owners(&self) -> Vec<Digest> {
        self.by_owner.iter().map(|owned| *owned.key()).collect()
    }

    pub(crate) fn last_seen(&self, owner: Digest) -> Option<LastSeen> {
        self.by_owner.get(&owner).map(|owned| owned.last_seen.clone())
    }

    pub(crate) fn stored_callers(&self) -> Vec<Arc<Caller>> {
        let mut all = Vec::new();
        self.by_owner.iter().for_each(|owned| all.extend(owned.last_seen.all().cloned()));
        all
    }

    /// The owners whose stored caller, or the caller of an execution, may have one of `keys`.
    pub(crate) fn owners(&self, keys: &[Key]) -> HashSet<Digest> {
        self.owners.lock().find(keys)
    }

    pub(crate) fn of_owner(
        &self,
        owner: Digest,
        wanted: impl Fn(&Execution) -> bool,
    ) -> Vec<Arc<Execution>> {
        let owned = self.by_owner.get(&owner);
        owned.iter().flat_map(|owned| &owned.running).filter(|e| wanted(e)).cloned().collect()
    }

    pub(crate) fn of_anyone(&self, wanted: impl Fn(&Execution) -> bool) -> Vec<Arc<Execution>> {
        let mut found = Vec::new();
        for owned in &self.by_owner {
            found.extend(owned.running.iter().filter(|execution| wanted(execution)).cloned());
        }
        found
    }

    pub(crate) fn is_crowded(&self) -> bool {
        self.new_bytes.load(Relaxed) > MAX_NEW_BYTES
    }

    /// Forgets the owners that were last seen `before` then, run nothing, and are not `watched`.
    pub(crate) fn tidy(&self, before: UnixMs, watched: impl Fn(Digest) -> bool) {
        self.new_bytes.store(0, Relaxed);
        self.by_owner.retain(|&owner, owned| {
            if owned.running.is_empty() && owned.last_seen.seen_at < before && !watched(owner) {
                self.owners.lock().remove(owned.keys.drain(), owner);
                return false;
            }
            if owned.untidy {
                let stored = owned.last_seen.all();
                let others = owned.running.iter().map(|execution| execution.caller());
                let others = others.filter(|other| !stored.clone().any(|c| Arc::ptr_eq(c, other)));
                owned.untidy = others.clone().next().is_some();
                let callers = others.chain(stored.clone());
                let keys: HashSet<_> = callers.flat_map(|c| Key::of_caller(&c.identity)).collect();
                self.owners.lock().remove(owned.keys.difference(&keys).copied(), owner);
                owned.keys = keys;
            }
            true
        });
    }

    fn store(&self, owned: &mut Owned, stored: StoredCaller) {
        let (callers, caller) = (&mut owned.last_seen.callers, stored.caller.clone());
        if callers.extract_if(.., |old| old.upstream == stored.upstream).count() > 0 {
            owned.untidy = true;
        } else {
            self.new_bytes.fetch_add(OWNER_BYTES + caller.bytes(), Relaxed);
            if self.is_crowded() {
                self.crowded.notify_one();
            }
        }
        callers.push(stored);
        self.index(owned, &caller);
    }

    fn index(&self, owned: &mut Owned, caller: &Caller) {
        let new: Vec<_> =
            Key::of_caller(&caller.identity).filter(|key| owned.keys.insert(*key)).collect();
        if !new.is_empty() {
            self.owners.lock().insert(new, caller.owner);
        }
    }

    /// Stops the calls at this replica that the worker of `execution` has made.
    pub(crate) fn stop_nested(&self, owner: Digest, execution: Uuid, cause: Cause) {
        for nested in self.of_owner(owner, |other| other.within.contains(&execution)) {
            nested.stop(Stop::Cancelled(cause));
        }
    }
}

impl LastSeen {
    /// The owner's stored caller there.
    pub(crate) fn at(&self, upstream: &str) -> Option<&Arc<Caller>> {
        self.callers
            .iter()
            .find(|stored| *stored.upstream == *upstream)
            .map(|stored| &stored.caller)
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Caller>> + Clone {
        self.callers.iter().map(|stored| &stored.caller)
    }
}

impl Owned {
    fn new(seen_at: UnixMs) -> Self {
        let last_seen = LastSeen { callers: Vec::new(), seen_at };
        Self { running: Vec::new(), last_seen, keys: HashSet::new(), untidy: false }
    }
}

impl Deref for Running {
    type Target = Execution;

    fn deref(&self) -> &Execution {
        &self.shared
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut owned) = self.register.by_owner.get_mut(&self.caller().owner) {
            owned.running.retain(|other| !Arc::ptr_eq(other, &self.shared));
        }
        if self.may_become_task {
            self.register.settled.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::{
        lease::{Bind, Identity},
        secret::Secret,
    };

    #[test]
    fn owners_are_crowded_by_their_bytes_and_not_by_their_number() {
        let (secret, bind) =
            (Secret::new("secret").unwrap(), Bind { session: false, connection: false });
        for groups in [0, 500] {
            let executions = Executions::default();
            for principal in 0..100 {
                let (principal, groups) = (principal.to_string(), vec!["g".repeat(36); groups]);
                let identity = Identity { principal, groups, ..Identity::default() };
                let caller = Arc::new(Caller::new(identity, bind, &secret));
                let stored = StoredCaller { upstream: "docs".into(), caller, seen_at: 1 };
                let owner = stored.caller.owner;
                executions.merge(owner, Some(LastSeen { callers: vec![stored], seen_at: 1 }));
            }
            let is_told = executions.crowded.notified().now_or_never().is_some();
            assert_eq!([executions.is_crowded(), is_told], [groups > 0; 2]);
            executions.tidy(2, |_| false);
            assert!(!executions.is_crowded() && executions.all_owners().is_empty());
        }
    }
}
