//! A rule of the draft before it is text, and how many of them become few.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{bounds::Bounds, place::Place, roster::Member, screen::Use};
use crate::lease::{Effect, Target};

/// Cedar nests each `||`, so a rule has at most this many places.
const MAX_TERMS: usize = 32;

/// It lets each of `who` do each action with each subject on each place.
#[derive(Clone)]
pub(super) struct Grant<'a> {
    pub(super) who: Who<'a>,
    /// Only tools share a rule.
    pub(super) subjects: BTreeSet<Subject>,
    pub(super) terms: BTreeSet<Term>,
    pub(super) conditions: Conditions,
    /// The uses behind it, by their numbers.
    pub(super) evidence: BTreeMap<usize, &'a Use<'a>>,
    /// Why it has places that no call named with these subjects.
    pub(super) remarks: BTreeSet<&'static str>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Who<'a> {
    Group(&'a str),
    People(BTreeSet<&'a str>),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Connect,
    /// MCP resources that are read outside a tool's result.
    Resources,
    Prompt(String),
    Tool(String),
}

/// What a call is about.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "CallKind")]
pub(crate) enum Kind {
    /// Connecting to the upstream, or asking it for a list.
    Connect,
    /// An MCP resource.
    Resource,
    Prompt,
    Tool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Term {
    pub(super) place: Place,
    pub(super) except: Vec<Place>,
}

/// What grants must have in common to become one.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Conditions {
    pub(super) effects: BTreeSet<Effect>,
    pub(super) discloses: bool,
    pub(super) needs_approval: bool,
    pub(super) bounds: Bounds,
}

/// The one respect in which two grants may differ and still become one that allows no more.
#[derive(Clone, Copy, PartialEq)]
enum Along {
    People,
    Tools,
    Terms,
}

impl Subject {
    pub(super) fn of(target: &Target) -> Self {
        match target {
            Target::Upstream => Self::Connect,
            Target::Resource(_) => Self::Resources,
            Target::Prompt(name) => Self::Prompt(name.clone()),
            Target::Tool(name) => Self::Tool(name.clone()),
        }
    }

    /// The subject under which the places of such a call are asked about.
    pub(super) fn of_places(self) -> Self {
        if self == Self::Connect { Self::Resources } else { self }
    }

    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Connect => Kind::Connect,
            Self::Resources => Kind::Resource,
            Self::Prompt(_) => Kind::Prompt,
            Self::Tool(_) => Kind::Tool,
        }
    }

    pub(super) fn name(&self) -> Option<&String> {
        if let Self::Prompt(name) | Self::Tool(name) = self { Some(name) } else { None }
    }
}

impl<'a> Who<'a> {
    pub(super) fn person(member: &'a Member) -> Self {
        Self::People([member.name()].into())
    }

    /// `member` must be of the grant's realm.
    pub(super) fn includes(&self, member: &Member) -> bool {
        match self {
            Self::Group(group) => member.groups.contains(*group),
            Self::People(people) => people.contains(member.name()),
        }
    }
}

impl Term {
    pub(super) fn covers(&self, place: &Place) -> bool {
        self.place.contains(place)
            && !self.except.iter().any(|own| own.contains(place) || place.contains(own))
    }
}

impl From<Place> for Term {
    fn from(place: Place) -> Self {
        Self { place, except: Vec::new() }
    }
}

impl Grant<'_> {
    pub(super) fn applies(&self, member: &Member, subject: &Subject) -> bool {
        self.who.includes(member) && self.subjects.contains(subject)
    }

    pub(super) fn covers(&self, place: &Place) -> bool {
        self.terms.iter().any(|term| term.covers(place))
    }

    /// Drops the exceptions that another term makes up for, and the terms that another covers.
    fn simplified(mut self) -> Self {
        let is_whole = |place: &Place| self.terms.contains(&place.clone().into());
        let lighter = |term: &Term| Term {
            place: term.place.clone(),
            except: term.except.iter().filter(|own| !is_whole(own)).cloned().collect(),
        };
        let terms = BTreeSet::from_iter(self.terms.iter().map(lighter));
        let is_needless =
            |term: &&Term| terms.iter().any(|own| own != *term && own.covers(&term.place));
        self.terms = terms.iter().filter(|term| !is_needless(term)).cloned().collect();
        self
    }
}

/// Returns few grants that allow exactly what `grants` do. No one order of joining is best for all
/// habits, so this tries several.
pub(super) fn joined(grants: Vec<Grant<'_>>) -> Vec<Grant<'_>> {
    use Along::*;
    let orders = [
        [Terms, Tools, People],
        [Tools, Terms, People],
        [People, Tools, Terms],
        [People, Terms, Tools],
    ];
    let (groups, people): (Vec<_>, Vec<_>) =
        grants.into_iter().partition(|own| matches!(own.who, Who::Group(_)));
    let mut all = Vec::new();
    for part in [groups, people] {
        let tries = orders.iter().map(|order| order.iter().fold(part.clone(), joined_along));
        all.extend(tries.min_by_key(Vec::len).unwrap_or_default());
    }
    all.sort_by_cached_key(|own| {
        let is_other = !own.subjects.contains(&Subject::Connect);
        (is_other, own.who.clone(), own.conditions.effects.clone(), own.subjects.clone())
    });
    all
}

fn joined_along<'a>(grants: Vec<Grant<'a>>, along: &Along) -> Vec<Grant<'a>> {
    let mut alike = BTreeMap::<_, Vec<Grant<'a>>>::new();
    for grant in grants {
        let is_people = *along == Along::People && matches!(grant.who, Who::People(_));
        let is_tools =
            *along == Along::Tools && grant.subjects.iter().all(|own| own.kind() == Kind::Tool);
        let key = (
            (!is_people).then(|| grant.who.clone()),
            (!is_tools).then(|| grant.subjects.clone()),
            (*along != Along::Terms).then(|| grant.terms.clone()),
            grant.conditions.clone(),
        );
        let known = alike.entry(key).or_default();
        let has_room = |last: &&mut Grant<'a>| {
            *along != Along::Terms || last.terms.len() + grant.terms.len() <= MAX_TERMS
        };
        let Some(last) = known.last_mut().filter(has_room) else {
            known.push(grant);
            continue;
        };
        if let (Who::People(people), Who::People(more)) = (&mut last.who, grant.who) {
            people.extend(more);
        }
        last.subjects.extend(grant.subjects);
        last.terms.extend(grant.terms);
        last.evidence.extend(grant.evidence);

        last.remarks.extend(grant.remarks);
    }
    alike.into_values().flatten().map(Grant::simplified).collect()
}
