//! Who is known to be in which group, and which groups fit the people who did something.

use std::collections::{BTreeMap, BTreeSet};

use crate::{lease::Identity, policy::Present};

/// A group's name means one thing only within one issuer and tenant.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Realm {
    pub(super) tenant: Option<String>,
    pub(super) issuer: String,
}

/// A person with one credential. Their other credentials may have other groups.
pub(super) struct Member {
    pub(super) identity: Identity,
    pub(super) groups: BTreeSet<String>,
}

/// The known people of one realm.
#[derive(Default)]
pub(super) struct Roster<'a> {
    pub(super) people: BTreeMap<&'a str, &'a Member>,
    groups: BTreeMap<&'a str, BTreeSet<&'a str>>,
}

impl Member {
    pub(super) fn new(identity: Identity, present: &Present) -> Self {
        Self { groups: present.groups_of(&identity), identity }
    }

    pub(super) fn name(&self) -> &str {
        &self.identity.principal
    }

    pub(super) fn realm(&self) -> Realm {
        Realm { tenant: self.identity.tenant.clone(), issuer: self.identity.issuer.clone() }
    }
}

impl<'a> Roster<'a> {
    pub(super) fn of_each_realm(members: &'a [Member]) -> BTreeMap<Realm, Self> {
        let mut rosters = BTreeMap::<_, Self>::new();
        for member in members {
            let roster = rosters.entry(member.realm()).or_default();
            roster.people.entry(member.name()).or_insert(member);
            for group in &member.groups {
                roster.groups.entry(group).or_default().insert(member.name());
            }
        }
        rosters
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = &'a str> {
        self.groups.keys().copied()
    }

    pub(super) fn members(&self, group: &str) -> &BTreeSet<&'a str> {
        static NOBODY: BTreeSet<&str> = BTreeSet::new();
        self.groups.get(group).unwrap_or(&NOBODY)
    }

    /// The groups that get a rule for what `users` did. At least two of a group's members, and
    /// `min_share` percent of them, must have done it. The groups in which the fewest others gain
    /// come first, and a further group must spare more personal rules than it has people who gain.
    pub(super) fn fitting(&self, users: &[&'a Member], min_share: u8) -> Vec<&'a str> {
        let mut did = BTreeMap::<&str, BTreeSet<&str>>::new();
        for user in users {
            user.groups.iter().for_each(|own| _ = did.entry(own).or_default().insert(user.name()));
        }
        let fits = |(group, did): &(&str, BTreeSet<&str>)| {
            did.len() >= 2 && 100 * did.len() >= usize::from(min_share) * self.members(group).len()
        };
        let mut candidates = Vec::from_iter(did.into_iter().filter(fits));
        let gaining =
            |group, did: &BTreeSet<_>| self.members(group).len().saturating_sub(did.len());
        candidates.sort_by_key(|(group, did)| (gaining(*group, did), std::cmp::Reverse(did.len())));

        let everyone = BTreeSet::from_iter(users.iter().map(|own| own.name()));
        let (mut chosen, mut covered) = (Vec::new(), BTreeSet::new());
        for (group, did) in candidates {
            let spared = did.difference(&covered).count();
            let others = self.members(group).difference(&everyone);
            let gain = others.filter(|name| !covered.contains(*name)).count();
            let joins = gain == 0 && chosen.len() > 1 && did.is_superset(&(&covered & &everyone));
            if chosen.is_empty() || spared > gain || joins {
                covered.extend(self.members(group));
                chosen.push((group, did));
            }
        }
        // A later and larger group may have made an earlier one needless.
        let mut needed = Vec::new();
        while !chosen.is_empty() {
            let (group, did) = chosen.remove(0);
            let others = || chosen.iter().chain(&needed);
            if !did
                .iter()
                .all(|name| others().any(|(_, own): &(_, BTreeSet<_>)| own.contains(name)))
            {
                needed.push((group, did));
            }
        }
        needed.into_iter().map(|(group, _)| group).collect()
    }
}
