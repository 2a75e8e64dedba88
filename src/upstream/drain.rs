//! What a request must know of its upstream's drain. It outlasts a reload.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use moka::{policy::EvictionPolicy, sync::Cache};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    lease::Caller,
    secret::Digest,
};

/// Past this many, a drain does not wait for the oldest round.
const MAX_ROUNDS: u64 = 10_000;

pub(crate) struct Drain {
    is_on: AtomicBool,
    /// It is on, or the store has yet to say whether it is.
    may_be_on: AtomicBool,
    /// The calls that have asked their clients for input, by the execution that asked. Nothing
    /// runs between two rounds, so only this tells a drain to wait.
    rounds: Cache<Uuid, Round>,
}

#[derive(Clone)]
pub(crate) struct Round {
    pub(crate) owner: Digest,
    pub(crate) tenant: Option<String>,
    /// The next round has come to this replica. Another replica may have asked for it.
    pub(crate) is_answered: bool,
    until: UnixMs,
}

impl Default for Drain {
    fn default() -> Self {
        let rounds = Cache::builder().max_capacity(MAX_ROUNDS);
        let rounds = rounds.eviction_policy(EvictionPolicy::lru()).build();
        Self { is_on: false.into(), may_be_on: false.into(), rounds }
    }
}

impl Drain {
    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(SeqCst)
    }

    /// An ordinary request asks only this.
    pub(crate) fn may_be_on(&self) -> bool {
        self.may_be_on.load(SeqCst)
    }

    pub(super) fn set(&self, is_on: bool, is_certain: bool) {
        self.is_on.store(is_on, SeqCst);
        self.may_be_on.store(is_on || !is_certain, SeqCst);
    }

    /// Notes that `execution` has asked for input, or has been answered. That counts `until` then.
    pub(crate) fn note_round(
        &self,
        execution: Uuid,
        caller: &Caller,
        is_answered: bool,
        until: UnixMs,
    ) {
        let (owner, tenant) = (caller.owner, caller.identity.tenant.clone());
        self.rounds.insert(execution, Round { owner, tenant, is_answered, until });
    }

    /// Whether `execution` waits for its next round. Returns `None` if this replica does not know.
    pub(crate) fn awaits_round(&self, execution: Uuid) -> Option<bool> {
        self.rounds.get(&execution).map(|own| !own.is_answered && own.until > clock::now())
    }

    pub(crate) fn rounds(&self) -> Vec<(Uuid, Round)> {
        let now = clock::now();
        let current = self.rounds.iter().filter(|(_, round)| round.until > now);
        current.map(|(execution, round)| (*execution, round)).collect()
    }
}
