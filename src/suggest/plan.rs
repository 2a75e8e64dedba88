//! Who is given what, at one upstream and in one realm.
//!
//! Each resource, or each folder that was used much, goes to the groups that fit those who used it,
//! and to the rest of them by name. Reads and writes are judged apart. A tool is then allowed only
//! on those of an audience's places where one of them used it.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    bounds::Bounds,
    grant::{Conditions, Grant, Kind, Subject, Term, Who},
    place::{Place, Span, are_many, common_folder, fold},
    roster::Roster,
    screen::Use,
    zones::Zones,
};
use crate::{
    lease::{Effect, Resource},
    policy::Standing,
};

/// The percentage of a group that must have done something, unless the operator names one.
const SHARE_OF_READERS: u8 = 50;
const SHARE_OF_WRITERS: u8 = 75;

/// One subject on one place, or on none, in one observed call.
#[derive(Clone)]
struct Touch<'a> {
    of: &'a Use<'a>,
    subject: Subject,
    place: Option<&'a Place>,
    family: Family,
}

/// The touches of a place that are judged together.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Family {
    reads: bool,
    needs_approval: bool,
    /// It is `None` for tools on a named resource. Whoever may read a file with one tool learns
    /// little from the next.
    subject: Option<Subject>,
}

pub(super) struct Planner<'a> {
    roster: &'a Roster<'a>,
    min_share: Option<u8>,
    zones: Zones,
    actions: BTreeMap<Subject, Conditions>,
    /// The touches whose place is named as it is.
    singles: BTreeMap<(Family, Option<&'a Place>), Vec<Touch<'a>>>,
    grants: Vec<Grant<'a>>,
}

impl<'a> Planner<'a> {
    pub(super) fn plan(
        uses: &[&'a Use<'a>],
        roster: &'a Roster<'a>,
        min_share: Option<u8>,
    ) -> Vec<Grant<'a>> {
        let (zones, actions) = (Zones::of(uses, roster), actions(uses));
        let mut planner = Self {
            roster,
            min_share,
            zones,
            actions,
            singles: BTreeMap::new(),
            grants: Vec::new(),
        };
        let mut parts = BTreeMap::<_, Vec<Touch<'a>>>::new();
        for touch in uses.iter().copied().flat_map(Touch::all_of) {
            match touch.place.filter(|place| !planner.stands_alone(place)) {
                Some(place) => {
                    let zone = planner.zones.around(place).cloned();
                    parts
                        .entry((touch.family.clone(), &place.class, zone))
                        .or_default()
                        .push(touch);
                }
                None => planner.add_single(touch),
            }
        }
        for ((family, _, zone), mut touches) in parts {
            let places = places_of(&touches);
            let areas = folders_for(&places, zone.is_some() && are_many(&places));
            for area in areas.iter().filter(|own| own.span == Span::Below) {
                let is_inside =
                    |own: &mut Touch<'a>| own.place.is_some_and(|own| area.contains(own));
                let inside = touches.extract_if(.., is_inside).collect();
                planner.share_out(&family, inside, zone.is_some());
            }
            touches.into_iter().for_each(|touch| planner.add_single(touch));
        }
        for ((family, _), touches) in std::mem::take(&mut planner.singles) {
            for (who, touches) in planner.audiences(&family, touches) {
                planner.give(&who, &family, touches, &[]);
            }
        }
        planner.grants
    }

    /// A deep call reaches into the zones below it, which others in its area must not.
    fn stands_alone(&self, place: &Place) -> bool {
        match place.span {
            Span::Class => true,
            Span::Below => !place.is_path || !self.zones.inside(place).is_empty(),
            Span::Children | Span::Exact => false,
        }
    }

    fn add_single(&mut self, touch: Touch<'a>) {
        self.singles.entry((touch.family.clone(), touch.place)).or_default().push(touch);
    }

    /// Gives each audience the folders of one area, if it used much of that.
    fn share_out(&mut self, family: &Family, touches: Vec<Touch<'a>>, is_zone: bool) {
        for (who, touches) in self.audiences(family, touches) {
            let places = places_of(&touches);
            if are_many(&places) {
                let folders = folders_for(&places, is_zone && matches!(who, Who::Group(_)));
                self.give(&who, family, touches, &folders);
            } else {
                touches.into_iter().for_each(|touch| self.add_single(touch));
            }
        }
    }

    fn share(&self, family: &Family) -> u8 {
        match self.min_share {
            // An approval rule would also hold the calls of members who need none.
            _ if family.needs_approval => 100,
            Some(share) => share,
            None if family.reads => SHARE_OF_READERS,
            None => SHARE_OF_WRITERS,
        }
    }

    /// Sorts touches by whose rule is to allow them. The members of a group that reaches only half
    /// of the share have one rule too, which names them.
    fn audiences(
        &self,
        family: &Family,
        mut touches: Vec<Touch<'a>>,
    ) -> BTreeMap<Who<'a>, Vec<Touch<'a>>> {
        let (mut audiences, share) = (BTreeMap::<_, Vec<_>>::new(), self.share(family));
        for (share, by_name) in
            [(share, false)].into_iter().chain((share < 100).then_some((share / 2, true)))
        {
            let users =
                BTreeMap::from_iter(touches.iter().map(|own| (own.of.seen.caller, own.of.member)));
            let groups = self.roster.fitting(&Vec::from_iter(users.into_values()), share);
            for group in groups.iter().copied() {
                let own = touches.iter().filter(|own| own.of.member.groups.contains(group));
                let own = Vec::from_iter(own.cloned());
                let who = if by_name { Who::People(users_of(&own)) } else { Who::Group(group) };
                audiences.entry(who).or_default().extend(own);
            }
            touches.retain(|own| !groups.iter().any(|group| own.of.member.groups.contains(*group)));
        }
        for touch in touches {
            audiences.entry(Who::person(touch.of.member)).or_default().push(touch);
        }
        audiences
    }

    /// Allows each tool on those of `folders` in which it was used. A tool that changes something
    /// goes to the whole audience only if that is a group of which enough members used it.
    fn give(&mut self, who: &Who<'a>, family: &Family, touches: Vec<Touch<'a>>, folders: &[Place]) {
        let (mut by_subject, share) =
            (BTreeMap::<_, Vec<_>>::new(), usize::from(self.share(family)));
        touches
            .into_iter()
            .for_each(|own| by_subject.entry(own.subject.clone()).or_default().push(own));
        for (subject, touches) in by_subject {
            let around = |place: &Place| folders.iter().find(|folder| folder.contains(place));
            let places = places_of(&touches);
            let (used, others): (Vec<_>, Vec<_>) =
                places.into_iter().partition(|own| around(own).is_some());
            let used = BTreeSet::from_iter(used.into_iter().filter_map(around));
            let term =
                |folder: &Place| Term { place: folder.clone(), except: self.zones.inside(folder) };
            let terms =
                used.into_iter().map(term).chain(others.into_iter().map(|own| own.clone().into()));
            let (terms, users) = (BTreeSet::from_iter(terms), users_of(&touches).len());
            let is_shared = match who {
                _ if family.reads && share < 100 => true,
                Who::Group(group) => {
                    users >= 2 && 100 * users >= share * self.roster.members(group).len()
                }
                Who::People(_) => false,
            };
            let mut audiences = BTreeMap::<_, Vec<_>>::new();
            for Touch { of, .. } in touches {
                let who = if is_shared { who.clone() } else { Who::person(of.member) };
                audiences.entry(who).or_default().push(of);
            }
            for (who, uses) in audiences {
                let mut bounds = Bounds::default();
                if subject.name().is_some() {
                    uses.iter().for_each(|own| bounds.add(&own.seen.bounds));
                }
                let actions = self.actions.get(&subject).cloned().unwrap_or_default();
                self.grants.push(Grant {
                    who,
                    subjects: [subject.clone()].into(),
                    terms: terms.clone(),
                    conditions: Conditions {
                        needs_approval: family.needs_approval,
                        bounds,
                        ..actions
                    },
                    evidence: uses.into_iter().map(|own| (own.number, own)).collect(),
                    remarks: BTreeSet::new(),
                });
            }
        }
    }
}

impl<'a> Touch<'a> {
    fn all_of(of: &'a Use<'a>) -> Vec<Self> {
        let touch = |subject: Subject, place: Option<&'a Place>| {
            let is_its_own = subject == of.subject() || place.is_some();
            let needs_approval =
                is_its_own && [Standing::Held, Standing::OthersNeedApproval].contains(&of.standing);
            let reads = !is_its_own || of.seen.example.effect == Effect::Read;
            let is_with_others = subject.kind() == Kind::Tool
                && !needs_approval
                && place.is_some_and(|place| place.span != Span::Class);
            let family = Family {
                reads,
                needs_approval,
                subject: (!is_with_others).then(|| subject.clone()),
            };
            Self { of, subject, place, family }
        };
        // A client that never connects is soon replaced by one that does.
        let mut touches = vec![touch(Subject::Connect, None)];
        touches.extend(
            of.seen.places.iter().map(|place| touch(of.subject().of_places(), Some(place))),
        );
        if of.seen.places.is_empty() && of.subject() != Subject::Connect {
            touches.push(touch(of.subject(), None));
        }
        touches
    }
}

/// A group's own folder is taken as one, which reads better than a list of its subfolders.
fn folders_for(places: &BTreeSet<&Place>, as_one: bool) -> Vec<Place> {
    if as_one { Vec::from_iter(common_folder(places)) } else { fold(places) }
}

fn places_of<'a>(touches: &[Touch<'a>]) -> BTreeSet<&'a Place> {
    touches.iter().filter_map(|own| own.place).collect()
}

fn users_of<'a>(touches: &[Touch<'a>]) -> BTreeSet<&'a str> {
    touches.iter().map(|own| own.of.member.name()).collect()
}

/// A tool has the same actions for everyone. Whoever may start its task may then be shown the
/// result, though only others have been so far.
fn actions(uses: &[&Use<'_>]) -> BTreeMap<Subject, Conditions> {
    let reads = Conditions { effects: [Effect::Read].into(), ..Conditions::default() };
    let mut actions = BTreeMap::from([(Subject::Connect, reads)]);
    for own in uses {
        let access = &own.seen.example;
        let reads = access.resources.iter().any(|own| own.moved)
            || own.seen.places.iter().any(|own| own.class == Resource::URI);
        for subject in [own.subject(), own.subject().of_places()] {
            let known = actions.entry(subject).or_default();
            known.effects.extend([access.effect].into_iter().chain(reads.then_some(Effect::Read)));
            known.discloses |= own.seen.discloses;
        }
    }
    actions
}
