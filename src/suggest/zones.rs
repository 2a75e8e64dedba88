//! The folders and resources that belong to one person or group. A rule on the folder around them
//! leaves them out, so that everybody's use of `/data` does not open `/data/hr`.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{
    place::{Place, Span},
    roster::Roster,
    screen::Use,
};

/// No set can hold those that are not folders of paths, so each one lengthens a rule.
const MAX_OTHERS: usize = 32;

pub(super) struct Zones(BTreeSet<Place>);

impl Zones {
    pub(super) fn of(uses: &[&Use<'_>], roster: &Roster<'_>) -> Self {
        // Each place has its folder, and who used it or anything in it.
        let mut users = BTreeMap::<Place, (Option<Place>, BTreeSet<&str>)>::new();
        for own in uses {
            for place in own.seen.places.iter().filter(|place| place.span != Span::Class) {
                let mut steps = place.folders();
                if place.span == Span::Exact && steps.last().is_none_or(|last| last.id != place.id)
                {
                    steps.push(place.clone());
                }
                let mut above = None;
                for step in steps {
                    let entry = users.entry(step.clone()).or_insert((above, BTreeSet::new()));
                    entry.1.insert(own.member.name());
                    above = Some(step);
                }
            }
        }
        let people = roster.people.keys().flat_map(|name| [Some(*name), name.split('@').next()]);
        let people = HashSet::<_>::from_iter(people.flatten().map(str::to_lowercase));
        let groups = HashSet::<_>::from_iter(roster.groups().map(str::to_lowercase));
        // Not every file of a busy folder was kept apart, so nobody knows who else used one.
        let all = uses.iter().flat_map(|own| &own.seen.places);
        let busy = all.filter(|own| own.span == Span::Children).map(|own| own.with(Span::Below));
        let (busy, folders) =
            (BTreeSet::from_iter(busy), BTreeSet::from_iter(users.values().flat_map(|own| &own.0)));
        let (mut zones, mut homes) = (BTreeSet::new(), BTreeMap::<_, usize>::new());
        for (place, (above, own)) in &users {
            let Some((above, (_, around))) =
                above.as_ref().and_then(|own| users.get_key_value(own))
            else {
                continue;
            };
            if own.len() == around.len() || (busy.contains(above) && !folders.contains(place)) {
                continue;
            }
            let name = place.name().to_lowercase();
            let is_folder = place.span == Span::Below;
            if is_folder && people.contains(&name) {
                *homes.entry(above).or_default() += 1;
            } else if !(is_folder && groups.contains(&name) || is_a_groups(own, around, roster)) {
                continue;
            }
            zones.insert(place.clone());
        }
        // The homes of those who were not seen lie there too.
        let homes = homes.into_iter().filter(|(folder, count)| *count > 1 && !folder.is_whole());
        zones.extend(homes.map(|(folder, _)| folder.clone()));
        let is_listed = |own: &Place| own.is_path && !own.id.contains('*');
        let (mut zones, others): (BTreeSet<_>, BTreeSet<_>) =
            zones.into_iter().partition(is_listed);
        if others.len() <= MAX_OTHERS {
            zones.extend(others);
        }
        Self(zones)
    }

    /// The innermost one that contains `place`.
    pub(super) fn around(&self, place: &Place) -> Option<&Place> {
        let folder = || place.folders().iter().rev().find_map(|own| self.0.get(own));
        self.0.get(place).or_else(folder)
    }

    /// The outermost ones inside `folder`.
    pub(super) fn inside(&self, folder: &Place) -> Vec<Place> {
        let after = self.0.range(folder..);
        let near =
            after.take_while(|own| own.class == folder.class && own.id.starts_with(&folder.id));
        let is_inside = |own: &Place| own != folder && folder.contains(own);
        let is_outermost = |own: &&Place| {
            !own.folders()
                .iter()
                .any(|above| above != *own && is_inside(above) && self.0.contains(above))
        };
        near.filter(|own| is_inside(own)).filter(is_outermost).cloned().collect()
    }
}

/// Whether half of some group used a place, few others did, and the folder around it has other users.
fn is_a_groups(users: &BTreeSet<&str>, around: &BTreeSet<&str>, roster: &Roster<'_>) -> bool {
    let members = users.iter().filter_map(|name| roster.people.get(*name));
    let groups = BTreeSet::from_iter(members.flat_map(|member| &member.groups));
    let is_most = |part: usize, all: usize| 4 * part >= 3 * all;
    users.len() >= 2
        && groups.into_iter().any(|group| {
            let members = roster.members(group);
            let among =
                |all: &BTreeSet<&str>| all.iter().filter(|own| members.contains(*own)).count();
            let inside = among(users);
            inside >= 2
                && 2 * inside >= members.len()
                && is_most(inside, users.len())
                && !is_most(among(around), around.len())
        })
}
