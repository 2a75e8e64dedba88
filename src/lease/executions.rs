//! The executions that run now, and each owner's stored caller, by owner and by name.

use std::{collections::HashSet, ops::Deref, sync::Arc};

use dashmap::{DashMap, mapref::one::RefMut};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    Caller, Execution,
    index::{Index, Key},
};
use crate::{
    clock::{self, UnixMs},
    secret::Digest,
};

#[derive(Default)]
pub(crate) struct Executions {
    /// An entry outlasts its executions, so that only a new credential touches `owners`.
    by_owner: DashMap<Digest, Owned>,
    owners: Mutex<Index<Digest>>,
    /// Signals that an execution which might have become a task is over.
    pub(crate) settled: Notify,
}

/// The caller of an owner's latest request, from which its running work is decided again.
#[derive(Clone)]
pub(crate) struct StoredCaller {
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
    stored: StoredCaller,
    /// Under which `owners` has it.
    keys: HashSet<Key>,
    /// Some of them may be an earlier credential's.
    untidy: bool,
}

impl Executions {
    /// Comes before the first decision, so a revocation either finds the execution or is found
    /// by that decision.
    pub(crate) fn register(self: &Arc<Self>, execution: Execution) -> Running {
        let shared = Arc::new(execution);
        let caller = shared.caller();
        let stored = StoredCaller { caller: caller.clone(), seen_at: clock::now() };
        let mut owned = self.entry(&stored);
        if !Arc::ptr_eq(&owned.stored.caller, caller) {
            owned.untidy = true;
            self.index(caller, &mut owned.keys);
        }
        owned.stored = stored;
        owned.running.push(shared.clone());
        Running { shared, register: self.clone() }
    }

    /// Takes in a caller from the store, unless its owner has been here since.
    pub(crate) fn restore(&self, stored: &StoredCaller) -> StoredCaller {
        self.entry(stored).stored.clone()
    }

    pub(crate) fn stored_caller(&self, owner: Digest) -> Option<StoredCaller> {
        self.by_owner.get(&owner).map(|owned| owned.stored.clone())
    }

    pub(crate) fn stored_callers(&self) -> Vec<StoredCaller> {
        self.by_owner.iter().map(|owned| owned.stored.clone()).collect()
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

    /// Forgets the owners that were last seen `before` then, run nothing, and are not `watched`.
    pub(crate) fn tidy(&self, before: UnixMs, watched: impl Fn(Digest) -> bool) {
        self.by_owner.retain(|&owner, owned| {
            if owned.running.is_empty() && owned.stored.seen_at < before && !watched(owner) {
                self.owners.lock().remove(owned.keys.drain(), owner);
                return false;
            }
            if owned.untidy {
                let others = owned.running.iter().map(|execution| execution.caller());
                let others = others.filter(|caller| !Arc::ptr_eq(caller, &owned.stored.caller));
                owned.untidy = others.clone().next().is_some();
                let callers = others.chain([&owned.stored.caller]);
                let keys: HashSet<_> = callers.flat_map(|c| Key::of_caller(&c.identity)).collect();
                self.owners.lock().remove(owned.keys.difference(&keys).copied(), owner);
                owned.keys = keys;
            }
            true
        });
    }

    fn entry(&self, first: &StoredCaller) -> RefMut<'_, Digest, Owned> {
        self.by_owner.entry(first.caller.owner).or_insert_with(|| {
            let mut keys = HashSet::new();
            self.index(&first.caller, &mut keys);
            Owned { running: Vec::new(), stored: first.clone(), keys, untidy: false }
        })
    }

    fn index(&self, caller: &Caller, known: &mut HashSet<Key>) {
        let new: Vec<_> =
            Key::of_caller(&caller.identity).filter(|key| known.insert(*key)).collect();
        if !new.is_empty() {
            self.owners.lock().insert(new, caller.owner);
        }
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
