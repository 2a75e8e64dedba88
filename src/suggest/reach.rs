//! What an observed call needs beyond the resources that it names, because of the draft's own rules.
//! `policy/reach.rs` says what a call reaches.

use std::path::Path;

use super::{
    grant::{Grant, Kind, Term, Who},
    place::{Place, Span, uris_of},
    screen::Use,
};
use crate::{lease::Effect, policy::Checked};

/// Each round follows a chain of moves one step back.
const MAX_ROUNDS: usize = 16;
/// As many as policy looks at.
const MAX_DESTINATIONS: usize = 4;

const MOVED: &str = "A move must not give a tool more access to a file, so this has the places that \
                     files were moved from.";
const WHOLE: &str = "A call that names no resource must be allowed every member of the class.";
const SPELLED: &str = "A URI must be allowed in each spelling that the policy names.";

/// Adds what the moves and the calls on whole classes among `uses` need.
pub(super) fn add_reached<'a>(grants: &mut Vec<Grant<'a>>, uses: &[&'a Use<'a>]) {
    for _ in 0..MAX_ROUNDS {
        let before = grants.len();
        for own in uses.iter().copied() {
            add_for_move(grants, own);
            add_for_class(grants, own);
        }
        if grants.len() == before {
            return;
        }
    }
}

/// Adds the other spellings of the URIs among `uses` that `draft` names. Returns whether it added any.
pub(super) fn add_spellings<'a>(
    grants: &mut Vec<Grant<'a>>,
    uses: &[&'a Use<'a>],
    draft: &Checked,
) -> bool {
    let before = grants.len();
    for own in uses.iter().copied() {
        for uri in uris_of(&own.seen.example) {
            for other in draft.other_spellings(uri) {
                for grant in permitting(grants, own, &Place::uri(uri)) {
                    extend(grants, &grant, own, Place::uri(&other).into(), SPELLED);
                }
            }
        }
    }
    grants.len() > before
}

fn add_for_move<'a>(grants: &mut Vec<Grant<'a>>, own: &'a Use<'a>) {
    let access = &own.seen.example;
    for moved in access.resources.iter().filter(|own| own.moved && own.alias.is_none()) {
        let source = Place::of(moved);
        let paths =
            access.resources.iter().filter(|own| own.path && !own.is_reach()).map(Place::of);
        let outside = paths.filter(|own| !Path::new(&own.id).starts_with(&source.id));
        let destinations = Vec::from_iter(outside.take(MAX_DESTINATIONS));
        let is_open = |grant: &&Grant<'a>| {
            let effects = &grant.conditions.effects;
            grant.who.includes(own.member)
                && grant.subjects.iter().all(|own| own.kind() == Kind::Tool)
                && (effects.contains(&access.effect) || effects.contains(&Effect::Read))
                && destinations
                    .iter()
                    .any(|own| grant.covers(own) || grant.covers(&own.with(Span::Below)))
        };
        let lacking =
            grants.iter().filter(is_open).filter(|grant| !has(grants, grant, own, &source));
        let lacking = Vec::from_iter(lacking.map(without_evidence));
        if lacking.is_empty() {
            continue;
        }
        // The folder from which they may move stands for each file that they did move.
        let terms = permitting(grants, own, &source).into_iter().flat_map(|grant| grant.terms);
        let term = terms
            .into_iter()
            .find(|term| term.covers(&source))
            .unwrap_or_else(|| source.clone().into());
        for grant in lacking {
            extend(grants, &grant, own, term.clone(), MOVED);
        }
    }
}

/// A rule on all of a class but some members would refuse a call on the class as a whole.
fn add_for_class<'a>(grants: &mut Vec<Grant<'a>>, own: &'a Use<'a>) {
    for class in own.seen.places.iter().filter(|place| place.span == Span::Class) {
        let whole = Place::whole(&class.class);
        let mut applying = grants.iter().filter(|grant| grant.applies(own.member, &own.subject()));
        if applying.any(|grant| grant.terms.iter().any(|term| term.place == whole)) {
            for grant in permitting(grants, own, class) {
                extend(grants, &grant, own, whole.clone().into(), WHOLE);
            }
        }
    }
}

/// The grants that allow `place` in this very call.
fn permitting<'a>(grants: &[Grant<'a>], own: &Use<'_>, place: &Place) -> Vec<Grant<'a>> {
    let subject = own.subject().of_places();
    let found =
        grants.iter().filter(|grant| grant.applies(own.member, &subject) && grant.covers(place));
    found.map(without_evidence).collect()
}

fn without_evidence<'a>(grant: &Grant<'a>) -> Grant<'a> {
    Grant {
        who: grant.who.clone(),
        subjects: grant.subjects.clone(),
        terms: grant.terms.clone(),
        conditions: grant.conditions.clone(),
        evidence: Default::default(),

        remarks: Default::default(),
    }
}

/// Whether the caller may do on `place` all that `like` allows elsewhere.
fn has(grants: &[Grant<'_>], like: &Grant<'_>, own: &Use<'_>, place: &Place) -> bool {
    like.subjects.iter().all(|subject| {
        grants.iter().any(|grant| {
            let bounds = &grant.conditions.bounds;
            grant.applies(own.member, subject)
                && (bounds.is_empty() || *bounds == like.conditions.bounds)
                && grant.covers(place)
        })
    })
}

/// Lets the caller alone do on `term` what `like` allows elsewhere.
fn extend<'a>(
    grants: &mut Vec<Grant<'a>>,
    like: &Grant<'a>,
    own: &'a Use<'a>,
    term: Term,
    remark: &'static str,
) {
    if !has(grants, like, own, &term.place) {
        grants.push(Grant {
            who: Who::person(own.member),
            terms: [term].into(),
            evidence: [(own.number, own)].into(),
            remarks: [remark].into(),
            ..without_evidence(like)
        });
    }
}
