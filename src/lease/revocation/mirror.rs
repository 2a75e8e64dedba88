//! The revocation log as this gateway holds it in memory, indexed by subject.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use dashmap::{DashMap, DashSet};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{changed_keys::ChangedKeys, ended::Ended, signals::Signals};
use crate::{
    clock::UnixMs,
    fair::Holder,
    lease::{Access, Cause, Field, Identity, KeyChange, Signal, Subject},
    secret::Digest,
};

/// The number of an entry that is in force here, and not yet in the store.
pub(super) const UNSAVED: u64 = u64::MAX;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Entry {
    Block(Revocation),
    Signal(Signal),
    /// It is stored within a signal.
    #[serde(skip)]
    KeyChange(Arc<KeyChange>),
    Lift {
        id: Uuid,
    },
    /// A session or an execution whose stateless handles must stop working before they expire.
    Ended {
        id: Uuid,
        until: UnixMs,
        owner: Digest,
        /// The tenant and the principal whose share it counts in. Release 0.1.0 names none.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        holder: Option<(Digest, Digest)>,
    },
    /// A cancel, as a shared store logs it: replicas hear of it, and can restore it if it is lost.
    Cancelled {
        id: Uuid,
        owner: Digest,
        cause: Cause,
        until: UnixMs,
    },
    /// For the replica that has a call of `owner`, which is only of use at once.
    Notice {
        id: Uuid,
        owner: Digest,
        what: Notice,
        until: UnixMs,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Notice {
    /// The client cancelled the call with this id, as JSON text.
    CancelCall { session: Uuid, request_id: String },
    /// The client resumed this execution's stream at another replica.
    Resumed(Uuid),
}

/// Refuses every credential of its subject until it is lifted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Revocation {
    pub(crate) id: Uuid,
    pub(crate) subject: Subject,
    pub(crate) created_at: UnixMs,
    /// It revokes a key, and cannot be lifted.
    pub(crate) permanent: bool,
    /// Release 0.1.0 names no operator and no reason. It never rewrites an entry, so it loses neither.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) operator: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reason: Option<String>,
}

/// What the log says about one caller, or one question.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Standing {
    pub(crate) revoked: bool,
    /// The number of the latest revocation that matches, lifted or not.
    pub(in crate::lease) last: u64,
    /// The number of the latest matching revocation that is not limited to earlier tokens.
    pub(super) blocked: u64,
    /// The number of the latest recheck.
    pub(in crate::lease) rechecked: u64,
    /// The id of the later of `last` and `rechecked`.
    pub(crate) last_id: Option<Uuid>,
    pub(crate) min_revision: Option<u64>,
}

#[derive(Default)]
pub(super) struct Mirror {
    /// Every entry up to this one has been applied.
    number: AtomicU64,
    /// Spares the lookups while nobody was ever revoked.
    any_block: AtomicBool,
    /// One map for each [`Field`]. A block is under its narrowest name.
    blocks: [DashMap<String, Vec<Block>>; Field::ALL.len()],
    in_force: Mutex<BTreeMap<Uuid, Revocation>>,
    pub(super) ended: Ended,
    cancelled: DashMap<Uuid, (Cause, UnixMs)>,
    /// A restored log can bring a lift before its block.
    lifted: DashSet<Uuid>,
    pub(super) signals: Signals,
    pub(super) keys: ChangedKeys,
}

struct Block {
    id: Uuid,
    subject: Subject,
    number: u64,
    lifted: bool,
}

impl Standing {
    /// No lease with an earlier stamp holds.
    pub(in crate::lease) fn changed(&self) -> u64 {
        self.last.max(self.rechecked)
    }

    pub(in crate::lease) fn narrowed(self, rechecked: u64, min_revision: Option<u64>) -> Self {
        Self { rechecked, min_revision, ..self }
    }

    pub(super) fn block(&mut self, number: u64, id: Uuid, in_force: bool) {
        self.name(number, id);
        (self.last, self.blocked) = (self.last.max(number), self.blocked.max(number));
        self.revoked |= in_force;
    }

    pub(super) fn end(&mut self, number: u64, id: Uuid) {
        self.name(number, id);
        (self.last, self.revoked) = (self.last.max(number), true);
    }

    pub(super) fn recheck(&mut self, number: u64, id: Uuid, min_revision: Option<u64>) {
        self.name(number, id);
        self.rechecked = self.rechecked.max(number);
        self.min_revision = self.min_revision.max(min_revision);
    }

    fn name(&mut self, number: u64, id: Uuid) {
        if number > self.changed() || self.last_id.is_none() {
            self.last_id = Some(id);
        }
    }
}

impl Mirror {
    pub(super) fn number(&self) -> u64 {
        self.number.load(SeqCst)
    }

    pub(super) fn advance(&self, number: u64) {
        self.number.fetch_max(number, SeqCst);
    }

    /// Applying an entry again changes nothing but an unsaved number. Returns whether it is new.
    pub(super) fn apply(&self, number: u64, entry: &Entry) -> bool {
        self.apply_among(number, number, entry)
    }

    /// The same for one of several entries, after which the log has the number `highest`.
    pub(super) fn apply_among(&self, number: u64, highest: u64, entry: &Entry) -> bool {
        match entry {
            Entry::KeyChange(change) => self.keys.apply(number, highest, change),
            Entry::Block(revocation @ Revocation { id, subject, .. }) => {
                self.any_block.store(true, SeqCst);
                let (id, lifted, mut new) = (*id, self.lifted.contains(id), false);
                self.edit(subject, |blocks| match blocks.iter_mut().find(|block| block.id == id) {
                    Some(known) => known.number = known.number.min(number),
                    None => {
                        blocks.push(Block { id, subject: subject.clone(), number, lifted });
                        self.in_force.lock().extend((!lifted).then(|| (id, revocation.clone())));
                        new = true;
                    }
                });
                new
            }
            Entry::Signal(signal) => {
                let new = self.signals.is_saved(signal.id).is_none();
                self.signals.apply(number, signal.clone());
                if let Some(_lift) = self.lifted.get(&signal.id) {
                    self.signals.lift(signal.id);
                }
                new
            }
            &Entry::Lift { id } => {
                let new = self.lifted.insert(id);
                self.signals.lift(id);
                let revocation = self.in_force.lock().remove(&id);
                if let Some(Revocation { subject, .. }) = revocation {
                    self.edit(&subject, |blocks| {
                        blocks.iter_mut().filter(|b| b.id == id).for_each(|b| b.lifted = true);
                    });
                }
                new
            }
            &Entry::Ended { id, until, holder, .. } => {
                let holder = holder.map(|(tenant, principal)| Holder { tenant, principal });
                self.ended.insert(id, until, holder)
            }
            &Entry::Notice { id, until, .. } => self.ended.insert(id, until, None),
            &Entry::Cancelled { id, cause, until, .. } => {
                self.cancelled.insert(id, (cause, until)).is_none()
            }
        }
    }

    pub(super) fn cancelled(&self, task: Uuid) -> Option<Cause> {
        self.cancelled.get(&task).map(|cancel| cancel.0)
    }

    pub(super) fn standing(&self, identity: &Identity, access: Option<&Access>) -> Standing {
        let mut standing = Standing::default();
        self.signals.judge(identity, access, &mut standing);
        self.keys.judge(identity, &mut standing);
        if !self.any_block.load(SeqCst) {
            return standing;
        }
        for (field, name) in identity.names() {
            let Some(blocks) = self.index(field).and_then(|index| index.get(name)) else {
                continue;
            };
            for block in blocks.iter().filter(|block| block.subject.matches(identity)) {
                standing.block(block.number, block.id, !block.lifted);
            }
        }
        standing
    }

    pub(super) fn in_force(&self) -> Vec<Revocation> {
        self.in_force.lock().values().cloned().collect()
    }

    pub(super) fn find(&self, id: Uuid) -> Option<Revocation> {
        self.in_force.lock().get(&id).cloned()
    }

    /// The revocations in force that name exactly this subject.
    pub(super) fn of_subject(&self, subject: &Subject) -> Vec<Revocation> {
        let blocks = subject.names().next().and_then(|(field, name)| self.index(field)?.get(name));
        let same = blocks.iter().flat_map(|own| own.iter()).filter(|own| own.subject == *subject);
        same.filter_map(|block| self.find(block.id)).collect()
    }

    pub(super) fn purge(&self, now: UnixMs) {
        self.ended.purge(now);
        self.cancelled.retain(|_, (_, until)| *until > now);
        self.signals.purge(now);
    }

    fn edit(&self, subject: &Subject, change: impl FnOnce(&mut Vec<Block>)) {
        if let Some((field, name)) = subject.names().next()
            && let Some(index) = self.index(field)
        {
            change(&mut index.entry(name.to_owned()).or_default());
        }
    }

    fn index(&self, field: Field) -> Option<&DashMap<String, Vec<Block>>> {
        self.blocks.get(field as usize)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{option, prelude::*};

    use super::*;

    fn subjects() -> impl Strategy<Value = Subject> {
        prop::array::uniform5(option::weighted(0.4, "[ab]"))
            .prop_map(|[issuer, principal, tenant, agent, session]| Subject {
                issuer,
                principal,
                tenant,
                agent,
                session,
            })
            .prop_filter("needs a name", |subject| subject.names().count() > 0)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_index_agrees_with_a_scan_of_the_log(
            log in prop::collection::vec((subjects(), any::<bool>()), 0..8),
            [issuer, principal] in prop::array::uniform2("[ab]"),
            [tenant, agent, session] in prop::array::uniform3(option::of("[ab]")),
        ) {
            let identity =
                Identity { issuer, principal, tenant, agent, session, ..Identity::default() };
            let mirror = Mirror::default();
            let (mut revoked, mut last) = (false, 0);
            for (number, (subject, lifted)) in (1..).zip(log) {
                if subject.matches(&identity) {
                    (revoked, last) = (revoked || !lifted, number);
                }
                let id = Uuid::from_u128(number.into());
                let block = Entry::Block(Revocation { id, subject, created_at: 0, permanent: false, operator: None, reason: None });
                mirror.apply(UNSAVED, &block);
                mirror.apply(number, &block);
                if lifted {
                    mirror.apply(number, &Entry::Lift { id });
                    mirror.apply(number, &block);
                }
            }
            let standing = mirror.standing(&identity, None);
            prop_assert_eq!((standing.revoked, standing.last), (revoked, last));
        }
    }
}
