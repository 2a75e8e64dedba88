//! A rotation or an update of one of the gateway's keys.
//!
//! A key's record never changes. Its changes are entries of the revocation log, so whatever keeps a
//! revocation through a loss of data or a restore keeps them too.

use std::{collections::HashSet, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    lease::{About, Identity, Impact, OPERATOR, Signal, Subject},
};

/// The SHA-256 of a key's secret text.
pub(crate) type TextHash = [u8; 32];

/// The names of its fields are a stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct KeyChange {
    v: u32,
    pub(crate) id: Uuid,
    pub(crate) key: Uuid,
    /// The name of the key's record.
    pub(super) record: String,
    pub(super) at: UnixMs,
    pub(super) operator: Option<Arc<str>>,
    /// What its operator saw. The key's earliest change starts from this.
    pub(super) before: KeyTerms,
    pub(crate) edit: KeyEdit,
}

/// The part of a key's caller that can change.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyTerms {
    pub(crate) groups: Vec<String>,
    pub(crate) scopes: Vec<String>,
    pub(crate) expires_at: Option<UnixMs>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum KeyEdit {
    /// Gives the key a new text, and ends every earlier one within the overlap.
    Rotate {
        #[serde(with = "hex")]
        text: TextHash,
        overlap_ms: u64,
    },
    Update(KeyUpdate),
}

/// It says what to change and not what results, so that two at once do not undo each other.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct KeyUpdate {
    pub(crate) groups: ListEdit,
    pub(crate) scopes: ListEdit,
    pub(crate) end: Option<NewEnd>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ListEdit {
    pub(crate) set: Option<Vec<String>>,
    pub(crate) add: Vec<String>,
    pub(crate) remove: Vec<String>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct NewEnd {
    /// Without it, the key does not expire.
    pub(crate) at: Option<UnixMs>,
    /// An end that is earlier still stays.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) only_shortens: bool,
}

/// A change is stored as a signal that ends its key. A replica that does not know the change, such
/// as one of release 0.1.0, then refuses the key instead of allowing its old groups or text.
#[derive(Serialize)]
pub(super) struct Stored<'a> {
    kind: &'static str,
    #[serde(flatten)]
    signal: Signal,
    key_change: &'a KeyChange,
}

/// The part of a [`Stored`] that a signal lacks.
#[derive(Deserialize)]
pub(super) struct Carried {
    key_change: KeyChange,
}

impl KeyChange {
    const VERSION: u32 = 1;

    pub(crate) fn new(key: Uuid, record: String, before: KeyTerms, edit: KeyEdit) -> Self {
        let (id, at, operator) = (clock::new_id(), clock::now(), OPERATOR.try_get().ok());
        Self { v: Self::VERSION, id, key, record, at, operator, before, edit }
    }

    pub(crate) fn subject(&self) -> Subject {
        Subject::of_key(self.key)
    }

    pub(super) fn stored(&self) -> Stored<'_> {
        let signal = Signal {
            id: self.id,
            impact: Impact::End,
            about: About { subject: self.subject(), members: Vec::new() },
            at: UnixMs::MAX,
            until: None,
            resource: None,
            min_revision: None,
        };
        Stored { kind: "signal", signal, key_change: self }
    }
}

impl Carried {
    pub(super) fn may_be_in(signal: &Signal) -> bool {
        signal.about.subject.issuer.as_deref() == Some(Identity::KEY_ISSUER)
    }

    /// Returns `None` for a change of a later version, whose signal then counts.
    pub(super) fn known(self) -> Option<KeyChange> {
        (self.key_change.v == KeyChange::VERSION).then_some(self.key_change)
    }
}

impl KeyTerms {
    pub(crate) fn of(identity: &Identity) -> Self {
        let Identity { groups, scopes, expires_at, .. } = identity;
        Self { groups: groups.clone(), scopes: scopes.clone(), expires_at: *expires_at }
    }

    pub(super) fn are_those_of(&self, identity: &Identity) -> bool {
        (&self.groups, &self.scopes, self.expires_at)
            == (&identity.groups, &identity.scopes, identity.expires_at)
    }

    pub(crate) fn given_to(self, identity: &Identity) -> Identity {
        let Self { groups, scopes, expires_at } = self;
        Identity { groups, scopes, expires_at, ..identity.clone() }
    }
}

impl KeyUpdate {
    pub(crate) fn applied_to(&self, terms: &KeyTerms) -> KeyTerms {
        KeyTerms {
            groups: self.groups.applied_to(&terms.groups),
            scopes: self.scopes.applied_to(&terms.scopes),
            expires_at: match self.end {
                None => terms.expires_at,
                Some(NewEnd { at, only_shortens: false }) => at,
                Some(NewEnd { at, only_shortens: true }) => {
                    at.into_iter().chain(terms.expires_at).min()
                }
            },
        }
    }

    /// Returns the least update that does to `terms` what this one does. Whatever else changes
    /// meanwhile, it gives nothing back that `terms` had.
    pub(crate) fn least_for(&self, terms: &KeyTerms) -> Self {
        let after = self.applied_to(terms);
        let [was, is] = [terms, &after].map(|own| own.expires_at.unwrap_or(UnixMs::MAX));
        Self {
            groups: ListEdit::between(&terms.groups, &after.groups),
            scopes: ListEdit::between(&terms.scopes, &after.scopes),
            end: (was != is).then_some(NewEnd { at: after.expires_at, only_shortens: is < was }),
        }
    }
}

impl ListEdit {
    pub(crate) fn is_empty(&self) -> bool {
        self.set.is_none() && self.add.is_empty() && self.remove.is_empty()
    }

    fn between(before: &[String], after: &[String]) -> Self {
        let beyond = |names: &[String], others: &[String]| {
            let others: HashSet<_> = others.iter().collect();
            names.iter().filter(|name| !others.contains(name)).cloned().collect()
        };
        Self { set: None, add: beyond(after, before), remove: beyond(before, after) }
    }

    fn applied_to(&self, names: &[String]) -> Vec<String> {
        let mut passed: HashSet<_> = self.remove.iter().collect();
        let all = self.set.as_deref().unwrap_or(names).iter().chain(&self.add);
        all.filter(|name| passed.insert(*name)).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_update_undoes_no_demotion_that_overtakes_it() {
        let names = |text: &str| Vec::from_iter(text.split_whitespace().map(String::from));
        let terms = |groups, end| KeyTerms {
            groups: names(groups),
            scopes: Vec::new(),
            expires_at: Some(end),
        };
        let (seen, demoted) = (terms("finance staff temp", 90), terms("staff temp", 10));
        for groups in [
            ListEdit { set: Some(names("finance staff")), ..ListEdit::default() },
            ListEdit { set: None, add: names("finance"), remove: names("temp unknown") },
        ] {
            let end = Some(NewEnd { at: Some(50), only_shortens: false });
            let asked = KeyUpdate { groups, end, ..KeyUpdate::default() };
            let least = asked.least_for(&seen);
            assert_eq!(least.groups.remove, ["temp"]);
            assert_eq!(least.applied_to(&seen), terms("finance staff", 50));
            assert_eq!(least.applied_to(&demoted), terms("staff", 10));
            assert!(asked.applied_to(&demoted).groups.contains(&"finance".into()));
        }
    }
}
