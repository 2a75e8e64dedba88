//! The keys that have been rotated or updated, as the revocation log describes them now.
//!
//! A caller is a snapshot, and tasks, permits and calls in flight keep theirs. So whatever depends on
//! a key's groups, scopes or end asks here first.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use dashmap::{DashMap, DashSet};
use uuid::Uuid;

use super::{
    key_change::{KeyChange, KeyEdit, KeyTerms, TextHash},
    mirror::Standing,
};
use crate::{
    clock::{self, UnixMs},
    lease::{Caller, Identity},
};

#[derive(Default)]
pub(crate) struct ChangedKeys {
    /// Spares the lookups while no key was ever changed.
    any: AtomicBool,
    applied: DashSet<Uuid>,
    /// By the key's id, as its caller's `session` has it.
    by_id: DashMap<String, Known>,
    /// The name of the key's record, for each text that a rotation gave out.
    records: DashMap<TextHash, String>,
}

/// What a key's changes have come to, beside its terms.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct KeyHistory {
    pub(crate) count: usize,
    pub(crate) rotation_count: usize,
    pub(crate) updated_at: Option<UnixMs>,
    pub(crate) rotated_at: Option<UnixMs>,
    /// Each operator who has rotated it, once.
    pub(crate) rotated_by: Vec<Arc<str>>,
    /// The end of the text that the last rotation replaced. No earlier text outlasts that one.
    pub(crate) previous_end: Option<TextEnd>,
}

/// When a text that a rotation replaced stops working.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct TextEnd {
    pub(crate) at: UnixMs,
    /// It had no overlap, so it has ended also at a replica whose clock is behind.
    is_immediate: bool,
}

/// A key just before and just after one of its changes.
pub(crate) struct KeyStep {
    pub(crate) before: (KeyTerms, KeyHistory),
    pub(crate) after: (KeyTerms, KeyHistory),
}

#[derive(Default)]
struct Known {
    /// In the order of their numbers in the log.
    changes: Vec<(u64, Arc<KeyChange>)>,
    state: State,
    /// No lease from before the log had this number holds, because of the change with this id.
    latest: (u64, Uuid),
}

#[derive(Default)]
struct State {
    terms: KeyTerms,
    history: KeyHistory,
    /// Each rotation's new text, and the end of the text that it replaced.
    rotations: Vec<(TextHash, TextEnd)>,
}

impl ChangedKeys {
    /// Returns whether the change is new. A restored log can bring one late, with a low `number`, so
    /// leases are held against the `highest` number of the reading that brought it.
    pub(super) fn apply(&self, number: u64, highest: u64, change: &Arc<KeyChange>) -> bool {
        self.any.store(true, SeqCst);
        let mut entry = self.by_id.entry(change.key.to_string()).or_default();
        let Known { changes, state, latest } = &mut *entry;
        if !self.applied.insert(change.id) {
            return false;
        }
        let place = changes.partition_point(|(at, own)| (*at, own.id) < (number, change.id));
        changes.insert(place, (number, change.clone()));
        if place + 1 == changes.len() {
            state.apply(change);
        } else {
            *state = State::after(changes);
        }
        *latest = (latest.0.max(highest), change.id);
        if let KeyEdit::Rotate { text, .. } = change.edit {
            self.records.insert(text, change.record.clone());
        }
        true
    }

    pub(super) fn judge(&self, identity: &Identity, standing: &mut Standing) {
        if let Some((number, id)) = self.look(identity, |known| known.latest) {
            standing.recheck(number, id, None);
        }
    }

    /// Whether `identity` is a key's, from before an update.
    pub(crate) fn is_outdated(&self, identity: &Identity) -> bool {
        self.look(identity, |known| !known.state.terms.are_those_of(identity)) == Some(true)
    }

    /// Returns `identity` with its key's present groups, scopes and end, if those differ.
    pub(crate) fn updated(&self, identity: &Identity) -> Option<Identity> {
        self.look(identity, |Known { state: State { terms, .. }, .. }| {
            (!terms.are_those_of(identity)).then(|| terms.clone().given_to(identity))
        })?
    }

    /// When the credential of `identity` expires, whether it is a key or not.
    pub(crate) fn expiry(&self, identity: &Identity) -> Option<UnixMs> {
        self.look(identity, |known| known.state.terms.expires_at).unwrap_or(identity.expires_at)
    }

    /// Whether `identity` is that of a key which has expired.
    pub(crate) fn has_expired(&self, identity: &Identity) -> bool {
        identity.is_key() && self.expiry(identity).is_some_and(|at| at <= clock::now())
    }

    /// The end of the text that `caller` showed, if a rotation has replaced that.
    pub(crate) fn text_end(&self, caller: &Caller) -> Option<TextEnd> {
        self.look(&caller.identity, |known| known.state.end_of(caller.key_text.as_ref()?))?
    }

    /// The name of the key's record, if a rotation gave out `text`.
    pub(crate) fn record_of(&self, text: &TextHash) -> Option<String> {
        self.records.get(text).map(|name| name.clone())
    }

    pub(crate) fn history(&self, identity: &Identity) -> KeyHistory {
        self.look(identity, |known| known.state.history.clone()).unwrap_or_default()
    }

    /// What `change` did, given all that the log has before it. `None` if the log lacks it.
    pub(crate) fn step(&self, change: &KeyChange) -> Option<KeyStep> {
        let known = self.by_id.get(&change.key.to_string())?;
        let place = known.changes.iter().rposition(|(_, own)| own.id == change.id)?;
        let mut state = State::after(known.changes.get(..place)?);
        let terms = if place == 0 { &change.before } else { &state.terms };
        let before = (terms.clone(), state.history.clone());
        state.apply(change);
        Some(KeyStep { before, after: (state.terms, state.history) })
    }

    #[inline]
    fn look<T>(&self, identity: &Identity, at: impl FnOnce(&Known) -> T) -> Option<T> {
        if !self.any.load(SeqCst) || !identity.is_key() {
            return None;
        }
        self.by_id.get(identity.session.as_deref()?).map(|known| at(known.value()))
    }
}

impl TextEnd {
    pub(crate) fn has_passed(self) -> bool {
        self.deadline() <= clock::now()
    }

    /// The time by this replica's clock from which the text is refused.
    pub(crate) fn deadline(self) -> UnixMs {
        if self.is_immediate { 0 } else { self.at }
    }
}

impl State {
    fn after(changes: &[(u64, Arc<KeyChange>)]) -> Self {
        let mut state = Self::default();
        changes.iter().for_each(|(_, change)| state.apply(change));
        state
    }

    fn apply(&mut self, change: &KeyChange) {
        if self.history.count == 0 {
            self.terms = change.before.clone();
        }
        self.history.count += 1;
        match &change.edit {
            KeyEdit::Update(update) => {
                self.terms = update.applied_to(&self.terms);
                self.history.updated_at = Some(change.at);
            }
            &KeyEdit::Rotate { text, overlap_ms } => self.rotate(change, text, overlap_ms),
        }
    }

    fn rotate(&mut self, change: &KeyChange, text: TextHash, overlap_ms: u64) {
        let end =
            TextEnd { at: change.at.saturating_add(overlap_ms), is_immediate: overlap_ms == 0 };
        for (_, earlier) in self.rotations.iter_mut().rev() {
            let sooner = TextEnd {
                at: earlier.at.min(end.at),
                is_immediate: earlier.is_immediate || end.is_immediate,
            };
            // The texts before this one end no later than it does.
            if std::mem::replace(earlier, sooner) == sooner {
                break;
            }
        }
        self.rotations.push((text, end));
        let history = &mut self.history;
        history.rotation_count += 1;
        (history.rotated_at, history.previous_end) = (Some(change.at), Some(end));
        if let Some(operator) = &change.operator
            && !history.rotated_by.contains(operator)
        {
            history.rotated_by.push(operator.clone());
        }
    }

    /// A text that no rotation gave out is the key's first.
    fn end_of(&self, text: &TextHash) -> Option<TextEnd> {
        let given = self.rotations.iter().rposition(|(own, _)| own == text);
        self.rotations.get(given.map_or(0, |place| place + 1)).map(|(_, end)| *end)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::lease::{Entry, KeyUpdate, ListEdit, revocation::mirror::Mirror};

    const KEY: Uuid = Uuid::from_u128(7);

    fn identity() -> Identity {
        let (issuer, session) = (Identity::KEY_ISSUER.into(), Some(KEY.to_string()));
        Identity { issuer, session, issued_at: Some(clock::now()), ..Identity::default() }
    }

    fn change(edit: KeyEdit) -> KeyChange {
        KeyChange::new(KEY, "record".into(), KeyTerms::default(), edit)
    }

    /// Each step adds a group, removes one, or rotates with an overlap. Each also has its place in
    /// the order of arrival.
    fn steps() -> impl Strategy<Value = Vec<(u8, String, u64, u8)>> {
        prop::collection::vec((0..3u8, "[abc]", 0..40u64, any::<u8>()), 1..12)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_key_follows_the_order_of_the_log_and_not_that_of_arrival(steps in steps()) {
            let (mut groups, mut ends, mut log) = (BTreeSet::new(), vec![(0, None)], Vec::new());
            for (number, (kind, group, overlap_ms, arrival)) in (1u8..).zip(steps) {
                let (at, mut edit) = (10 * u64::from(number), ListEdit::default());
                let edit = if kind == 2 {
                    for (_, end) in &mut ends {
                        *end = Some(end.unwrap_or(u64::MAX).min(at + overlap_ms));
                    }
                    ends.push((number, None));
                    KeyEdit::Rotate { text: [number; 32], overlap_ms }
                } else {
                    if kind == 0 {
                        groups.insert(group.clone());
                        edit.add.push(group);
                    } else {
                        groups.remove(&group);
                        edit.remove.push(group);
                    }
                    KeyEdit::Update(KeyUpdate { groups: edit, ..KeyUpdate::default() })
                };
                let mut change = change(edit);
                change.at = at;
                log.push((arrival, u64::from(number), Arc::new(change)));
            }
            log.sort_by_key(|(arrival, ..)| *arrival);
            let keys = ChangedKeys::default();
            for is_new in [true, false] {
                for (_, number, change) in &log {
                    prop_assert_eq!(keys.apply(*number, 99, change), is_new);
                }
            }
            let now = keys.updated(&identity()).unwrap_or_default();
            prop_assert_eq!(BTreeSet::from_iter(now.groups), groups);
            for (text, end) in ends {
                let found = keys.look(&identity(), |known| known.state.end_of(&[text; 32]));
                prop_assert_eq!(found.flatten().map(|own| own.at), end);
            }
            let mut standing = Standing::default();
            keys.judge(&identity(), &mut standing);
            prop_assert_eq!((standing.revoked, standing.rechecked), (false, 99));
        }
    }

    #[test]
    fn one_who_knows_only_signals_reads_a_change_as_the_end_of_that_key() {
        let stored = serde_json::to_string(&change(KeyEdit::Update(KeyUpdate::default())).stored());
        let (mirror, entry) = (Mirror::default(), serde_json::from_str(&stored.unwrap()).unwrap());
        assert!(matches!(entry, Entry::Signal(_)));
        mirror.apply(1, &entry);
        let other = Identity { session: Some(Uuid::nil().to_string()), ..identity() };
        assert_eq!(
            [identity(), other].map(|own| mirror.standing(&own, None).revoked),
            [true, false]
        );
    }
}
