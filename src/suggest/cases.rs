//! The draft's test cases: an observed call for each rule and tool, and calls beside it that were
//! not observed. Each is tried first, and kept only if policy decides it as the case says.

use std::{
    collections::{BTreeSet, HashSet},
    time::Instant,
};

use super::{
    NOT_OBSERVED, Section,
    case::Case,
    grant::{Grant, Subject, Who},
    place::{Place, Span},
    roster::Member,
    screen::Use,
    text::toml,
};
use crate::{
    lease::{Answer, Identity, Resource, Target},
    policy::Compiled,
    target::inside,
    upstream::{Upstream, Upstreams},
};

pub(super) const MAX_CASES: usize = 2000;
const MAX_FORBIDDEN: usize = 20;
/// How many calls are tried for one case.
const MAX_TRIES: usize = 4;
const HEADER: &str = "\
# Cases for `leasegate policy test`. Calls that were observed are allowed, and calls beside them
# are denied. A path is looked up on the disk when the test runs, as in a real call.
";

pub(super) struct Cases<'a> {
    policy: &'a Compiled,
    upstreams: &'a Upstreams,
    deadline: Instant,
    pub(super) text: String,
    known: HashSet<String>,
    /// The tools of rules for which no observed call could be written as a case.
    pub(super) lacking: BTreeSet<String>,
    pub(super) is_cut: bool,
}

impl<'a> Cases<'a> {
    pub(super) fn new(policy: &'a Compiled, upstreams: &'a Upstreams, deadline: Instant) -> Self {
        let (text, known, lacking) = (HEADER.into(), HashSet::new(), BTreeSet::new());
        Self { policy, upstreams, deadline, text, known, lacking, is_cut: false }
    }

    /// `ids` gives the id of each of the section's rules in turn.
    pub(super) async fn add_section(
        &mut self,
        section: &Section<'_>,
        ids: &mut impl Iterator<Item = &str>,
    ) {
        let Some(upstream) = self.upstreams.get(section.upstream) else { return };
        let mut with_other_tool = BTreeSet::<&Who<'_>>::new();
        for grant in &section.grants {
            let (id, mut example) = (ids.next().unwrap_or_default(), None);
            for subject in &grant.subjects {
                let uses = grant.evidence.values().filter(|own| {
                    *subject == Subject::Connect || own.subject().of_places() == *subject
                });
                let mut uses = Vec::from_iter(uses.copied());
                uses.sort_by_key(|own| !own.seen.discloses);
                let calls = Vec::from_iter(
                    uses.iter().take(MAX_TRIES).map(|own| (own.member, observed(own, subject))),
                );
                let name = format!("{id}: observed");
                let kept =
                    self.add(&name, true, calls.iter().map(|own| own.1.clone()).collect()).await;
                if kept.is_none() && !calls.is_empty() && !self.is_cut {
                    self.lacking.extend(subject.name().cloned());
                }
                example = example.or(kept.and_then(|at| calls.into_iter().nth(at)));
            }
            let Some((member, example)) = example else { continue };
            let mut neighbours = vec![
                ("another person".to_owned(), other_people(section, grant, &example)),
                ("another resource".into(), other_resources(section, grant, &example)),
            ];
            for (fact, value) in grant.conditions.bounds.outside() {
                let mut case = example.clone();
                case.access.facts.insert(fact.clone(), value);
                neighbours.push((format!("another {fact}"), vec![case]));
            }
            if matches!(example.access.target, Target::Tool(_))
                && with_other_tool.insert(&grant.who)
            {
                neighbours.push((
                    "another tool".into(),
                    other_tools(section, upstream, member, &example),
                ));
            }
            if example.access.target == Target::Upstream {
                let caller =
                    Identity { tenant: Some(NOT_OBSERVED.into()), ..example.caller.clone() };
                neighbours
                    .push(("another tenant".into(), vec![Case { caller, ..example.clone() }]));
            }
            for (what, calls) in neighbours {
                self.add(&format!("{id}: {what}"), false, calls).await;
            }
        }
    }

    pub(super) async fn add_forbidden(&mut self, uses: &[Use<'_>]) {
        for own in uses.iter().take(MAX_FORBIDDEN) {
            let case = Case::new(&own.member.identity, &own.seen.example, own.seen.discloses);
            self.add("observed, and still forbidden", false, vec![case]).await;
        }
    }

    /// Keeps the first of `calls` that passes, or that does not. Returns which one that is.
    async fn add(&mut self, name: &str, passes: bool, calls: Vec<Case>) -> Option<usize> {
        for (at, case) in calls.iter().enumerate() {
            self.is_cut |= self.known.len() >= MAX_CASES || Instant::now() >= self.deadline;
            let upstream = self.upstreams.get(&*case.access.upstream).filter(|_| !self.is_cut)?;
            let expect = match case.answer(upstream, self.policy).await {
                Some(Answer::Allow) if passes => "allow",
                Some(Answer::Approval) if passes => "approval",
                Some(Answer::Deny) if !passes => "deny",
                _ => continue,
            };
            let table = case.text(upstream);
            if self.known.insert(table.clone()) {
                let name = toml(&name.into());
                self.text += &format!("\n[[cases]]\nname = {name}\n{table}expect = \"{expect}\"\n");
            }
            return Some(at);
        }
        None
    }
}

fn observed(own: &Use<'_>, subject: &Subject) -> Case {
    let mut case = Case::new(&own.member.identity, &own.seen.example, own.seen.discloses);
    if *subject == Subject::Connect {
        (case.access.target, case.discloses) = (Target::Upstream, false);
        case.access.recently_read.clear();
    }
    case
}

/// The same call by known people whom the rule does not include, or else by a stranger.
fn other_people(section: &Section<'_>, grant: &Grant<'_>, example: &Case) -> Vec<Case> {
    let others = section.roster.people.values().filter(|own| !grant.who.includes(own));
    let stranger =
        Identity { principal: NOT_OBSERVED.into(), groups: Vec::new(), ..example.caller.clone() };
    let callers = others.take(MAX_TRIES).map(|own| &own.identity).chain([&stranger]);
    callers.map(|caller| Case::new(caller, &example.access, example.discloses)).collect()
}

/// The same call on what the rule leaves out, on what other rules allow, or on a name beside its own.
fn other_resources(section: &Section<'_>, grant: &Grant<'_>, example: &Case) -> Vec<Case> {
    let Some(own) = Place::all_of(&example.access).into_iter().next() else { return Vec::new() };
    let left_out = grant.terms.iter().flat_map(|term| &term.except);
    let of_others = section.grants.iter().flat_map(|other| &other.terms).map(|term| &term.place);
    let is_other =
        |place: &&Place| place.class == own.class && !place.is_whole() && !grant.covers(place);
    let known =
        left_out.chain(of_others).filter(is_other).take(MAX_TRIES).map(|place| place.id.clone());
    let folders = own.folders();
    let outside = folders
        .iter()
        .rev()
        .find(|folder| folder.id != own.id && !grant.covers(&folder.with(Span::Below)));
    let beside = outside.map(|folder| inside(&folder.id, NOT_OBSERVED));
    let on = |id: String| {
        let mut case = example.clone();
        match &mut case.access.target {
            Target::Resource(uri) => *uri = id,
            _ => case.access.resources = vec![Resource::new(&own.class, Some(id))],
        }
        case
    };
    known.chain(beside).map(on).collect()
}

/// The same arguments for the tools that others used, or that the config lists, and no rule gives
/// to `member`.
fn other_tools(
    section: &Section<'_>,
    upstream: &Upstream,
    member: &Member,
    example: &Case,
) -> Vec<Case> {
    let used =
        section.grants.iter().flat_map(|grant| &grant.subjects).filter_map(|own| match own {
            Subject::Tool(name) => Some(name.as_str()),
            _ => None,
        });
    let listed = upstream.settings.tools.rules().map(|(name, _)| name.as_str());
    let tools = BTreeSet::from_iter(used.chain(listed.filter(|name| !name.contains(['*', '?']))));
    let is_lacking = |name: &&str| {
        let subject = Subject::Tool(name.to_string());
        !section.grants.iter().any(|grant| grant.applies(member, &subject))
    };
    let of = |name: &str| {
        let mut case = example.clone();
        case.access.target = Target::Tool(name.into());
        case
    };
    tools.into_iter().filter(is_lacking).take(MAX_TRIES).chain([NOT_OBSERVED]).map(of).collect()
}
