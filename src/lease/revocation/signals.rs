//! The signals of the revocation log, in memory. What they say of a caller depends on their own
//! times, and not on the order in which they came.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use dashmap::DashMap;
use uuid::Uuid;

use super::mirror::{Standing, UNSAVED};
use crate::{
    clock::UnixMs,
    lease::{Access, Identity, Impact, Key, Signal},
};

/// So many earlier minimum revisions stay, for when a later one is lifted as a mistake.
const SPARED_MINIMUMS: usize = 4;

#[derive(Default)]
pub(super) struct Signals {
    /// These two spare the lookups until the first signal of their kind.
    any_caller: AtomicBool,
    any_resource: AtomicBool,
    index: DashMap<Key, Vec<Arc<Known>>>,
    by_id: DashMap<Uuid, Arc<Known>>,
    /// How many each issuer has on record, and under `None` the operator.
    counts: DashMap<Option<String>, usize>,
    /// The highest number among the rechecks that were purged. No older lease holds, so that a
    /// jump of the clock revives none.
    purged: AtomicU64,
}

struct Known {
    signal: Signal,
    number: AtomicU64,
    lifted: AtomicBool,
}

impl Signals {
    /// Applying a signal again changes nothing but an unsaved number.
    pub(super) fn apply(&self, number: u64, signal: Signal) {
        let any = if signal.resource.is_some() { &self.any_resource } else { &self.any_caller };
        any.store(true, SeqCst);
        let first = self.by_id.entry(signal.id).or_insert_with(|| {
            *self.counts.entry(sender(&signal)).or_default() += 1;
            let known = Arc::new(Known { signal, number: number.into(), lifted: false.into() });
            for key in known.signal.keys() {
                let mut others = self.index.entry(key).or_default();
                let minimums = others.iter().rev().filter(|o| o.signal.min_revision.is_some());
                let spared: Vec<_> = minimums.take(SPARED_MINIMUMS).map(|o| o.signal.id).collect();
                others.retain(|o| {
                    spared.contains(&o.signal.id) || !known.signal.supersedes(&o.signal)
                });
                others.push(known.clone());
            }
            known
        });
        first.number.fetch_min(number, SeqCst);
    }

    pub(super) fn lift(&self, id: Uuid) {
        if let Some(known) = self.by_id.get(&id) {
            known.lifted.store(true, SeqCst);
        }
    }

    /// `None` for a signal that is not known.
    pub(super) fn is_saved(&self, id: Uuid) -> Option<bool> {
        self.by_id.get(&id).map(|known| known.number() != UNSAVED)
    }

    /// How many the sender of `signal` has on record.
    pub(super) fn count_like(&self, signal: &Signal) -> usize {
        self.counts.get(&sender(signal)).map_or(0, |count| *count)
    }

    /// Adds what the signals say of this caller and, with `access`, of its resources.
    pub(super) fn judge(&self, identity: &Identity, access: Option<&Access>, of: &mut Standing) {
        of.rechecked = self.purged.load(SeqCst);
        let caller = self.any_caller.load(SeqCst).then(|| Key::of_caller(identity));
        let resources =
            if self.any_resource.load(SeqCst) { access.map(Key::of_access) } else { None };
        let mut accounts = Vec::new();
        for key in caller.into_iter().flatten().chain(resources.into_iter().flatten()) {
            let Some(found) = self.index.get(&key) else { continue };
            for known in found.iter().filter(|known| known.signal.about.matches(identity)) {
                let (signal, number) = (&known.signal, known.number());
                match signal.impact {
                    Impact::Recheck => {
                        let minimum = if known.is_lifted() { None } else { signal.min_revision };
                        of.recheck(number, signal.id, minimum);
                    }
                    Impact::EndSession if signal.about.names_session_of(identity) => {
                        of.end(number, signal.id);
                    }
                    Impact::End | Impact::EndSession if signal.came_after(identity) => {
                        of.end(number, signal.id);
                    }
                    Impact::End | Impact::EndSession => {}
                    Impact::Disable | Impact::Enable | Impact::Purge => {
                        accounts.push(known.clone());
                    }
                }
            }
        }
        for block in accounts.iter().filter(|known| known.signal.impact != Impact::Enable) {
            let enabled = accounts.iter().filter(|other| other.enables(block));
            let enabled = enabled.map(|enable| enable.signal.at).min();
            // A token's time is in whole seconds, and one from the enabling second is new. One
            // without a time has to count as new, or its user could never come back.
            let before = |at: UnixMs| identity.issued_at.is_some_and(|issued| issued < at);
            let blocks = !block.is_lifted() && enabled.is_none_or(|at| before(at / 1000 * 1000));
            if blocks || before(block.signal.at + 1) {
                of.block(block.number(), block.signal.id, true);
            }
        }
    }

    /// The blocks and minimum revisions that an operator can lift, oldest first.
    pub(super) fn in_force(&self) -> Vec<Signal> {
        let lasting = |known: &Known| match known.signal.impact {
            Impact::Disable | Impact::Purge => true,
            _ => known.signal.min_revision.is_some(),
        };
        let all = self.by_id.iter().filter(|known| lasting(known) && !known.is_lifted());
        let mut all: Vec<_> = all.map(|known| known.clone()).collect();
        all.retain(|known| {
            let others = known.signal.keys().first().and_then(|key| self.index.get(key));
            let enables = |o: &Arc<Known>| o.signal.about == known.signal.about && o.enables(known);
            others.is_some_and(|others| {
                others.iter().any(|other| Arc::ptr_eq(other, known)) && !others.iter().any(enables)
            })
        });
        all.sort_by_key(|known| known.number());
        all.iter().map(|known| known.signal.clone()).collect()
    }

    pub(super) fn purge(&self, now: UnixMs) {
        self.by_id.retain(|_, known| {
            if known.signal.until.is_none_or(|until| until > now) || known.number() == UNSAVED {
                return true;
            }
            self.counts.alter(&sender(&known.signal), |_, count| count - 1);
            if known.signal.impact == Impact::Recheck {
                self.purged.fetch_max(known.number(), SeqCst);
            }
            for key in known.signal.keys() {
                self.index.remove_if_mut(&key, |_, others| {
                    others.retain(|other| !Arc::ptr_eq(other, known));
                    others.is_empty()
                });
            }
            false
        });
    }
}

impl Known {
    fn number(&self) -> u64 {
        self.number.load(SeqCst)
    }

    fn is_lifted(&self) -> bool {
        self.lifted.load(SeqCst)
    }

    /// Only between two events of the same moment does their order of arrival count.
    fn enables(&self, block: &Self) -> bool {
        (self.signal.impact, block.signal.impact) == (Impact::Enable, Impact::Disable)
            && self.signal.about.is_same_account(&block.signal.about)
            && (self.signal.at, self.number()) > (block.signal.at, block.number())
    }
}

fn sender(signal: &Signal) -> Option<String> {
    if signal.about.members.is_empty() { None } else { signal.about.subject.issuer.clone() }
}

#[cfg(test)]
mod tests;
