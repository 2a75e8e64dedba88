//! Who gains and who loses what, if one policy takes another's place.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use schemars::JsonSchema;
use serde::Serialize;
use wildmatch::WildMatch;

use super::{
    Credential, Person, TooLong, Verdict,
    choices::in_short,
    grounds::Grounds,
    in_time,
    judge::{Asker, Judge, Plan},
    operations::{Action, Catalogs, Kind, Operation, Wanted, named_in},
    overlap::Overlap,
    sites::{is_personal, site_name},
};
use crate::{
    policy::{Analysis, Level, Mask, Range},
    upstream::{Upstream, Upstreams},
};

/// `differs` means that the answer depends on arguments both before and after, and that a rule which
/// reads them has changed. Some calls may then gain, and some may lose.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Direction {
    Gain,
    Differs,
    Loss,
}

/// How the answer to some calls changes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub(crate) struct Change {
    pub(crate) change: Direction,
    /// The upstream's name.
    upstream: Arc<str>,
    kind: Kind,
    action: Action,
    /// The tools, prompts or methods. A pattern stands for the matching ones that policy does not name.
    tools: Vec<Arc<str>>,
    /// The resources, each as `CLASS:ID`. A folder stands for what is in it, `*` for any text, and
    /// `CLASS:` for a call on the whole class. If the list is empty, every call changes.
    resources: Vec<String>,
    /// The resources that do not change in this way, though `resources` covers them.
    except: Vec<String>,
    before: Verdict,
    after: Verdict,
    /// The new policy's rules behind `after`, each as `FILE:LINE`.
    rules: BTreeSet<Arc<str>>,
    /// The present policy's rules behind `before`.
    former_rules: BTreeSet<Arc<str>>,
    /// With `observe`, the change takes effect only when the upstream is set to `enforce`.
    mode: &'static str,
}

/// The credentials that both policies see alike.
struct Profile<'a> {
    askers: [Asker<'a>; 2],
    /// The two entities files differ in it.
    is_refiled: bool,
    /// Without a token, its scopes are not known.
    is_unseen: bool,
    members: Vec<usize>,
}

struct Comparer<'a> {
    judges: [Judge<'a>; 2],
    grounds: [Grounds<'a>; 2],
    deadline: Instant,
}

type Numbered<'a, 'p> = (usize, &'a Profile<'p>);

/// The answers before and after, for one resource or for an operation that names none.
type Step<'a> = (&'a str, [Range; 2]);

/// Returns each change with the indexes of the `people` whom it concerns. This blocks.
pub(crate) fn changes(
    policies: &[&Analysis; 2],
    (upstreams, catalogs): (&Upstreams, &Catalogs),
    wanted: &Wanted,
    people: &[Person],
    deadline: Instant,
) -> Result<Vec<(Change, Vec<usize>)>, TooLong> {
    let judges = policies.map(|policy| Judge::new(policy, policies, usize::MAX, deadline));
    let mut comparer = Comparer { judges, grounds: policies.map(Grounds::new), deadline };
    let (named, profiles, mut all) = (named_in(policies), comparer.profiles(people), Vec::new());
    for upstream in wanted.upstreams(upstreams).filter(|own| !own.settings.public) {
        let (is_served, mut found) = (served(upstream, people), BTreeMap::<_, Vec<_>>::new());
        let mut alike = HashMap::new();
        for operation in Operation::all(upstream, catalogs, &named, wanted) {
            let plans = comparer.plans(&operation);
            let name = (plans.each_ref().map(Rc::as_ptr), operation.may_be_task());
            alike
                .entry(name)
                .or_insert((operation.clone(), Vec::new()))
                .1
                .extend(operation.name.map(|name| (name, operation.is_guess)));
        }
        for (operation, tools) in alike.into_values() {
            for (change, concerned) in comparer.compare(&operation, &profiles)? {
                found.entry((change, concerned)).or_default().extend(tools.iter().cloned());
            }
        }
        for ((change, concerned), mut tools) in found {
            let members =
                concerned.iter().filter_map(|at| profiles.get(*at)).flat_map(|own| &own.members);
            let mut members =
                Vec::from_iter(members.copied().filter(|at| is_served.get(*at) == Some(&true)));
            members.sort_unstable();
            tools.sort();
            // A name that only policy has adds nothing to a pattern that matches it.
            let patterns = Vec::from_iter(
                tools
                    .iter()
                    .filter(|own| own.0.contains(['*', '?']))
                    .map(|own| WildMatch::new(&own.0)),
            );
            tools.retain(|(name, is_guess)| {
                !is_guess || !patterns.iter().any(|own| own.matches(name))
            });
            let tools = tools.into_iter().map(|(name, _)| name).collect();
            all.extend((!members.is_empty()).then_some((Change { tools, ..change }, members)));
        }
    }
    all.sort();
    Ok(all)
}

fn served(upstream: &Upstream, people: &[Person]) -> Vec<bool> {
    let (is_personal, mut sites) = (is_personal(upstream), HashMap::new());
    let callers = people.iter().map(|person| &person.identity);
    let is_served = |caller| {
        *sites
            .entry(site_name(caller, is_personal))
            .or_insert_with(|| upstream.destination(caller).is_some())
    };
    callers.map(is_served).collect()
}

impl Comparer<'_> {
    fn profiles<'p>(&self, people: &'p [Person]) -> Vec<Profile<'p>> {
        let mut profiles = HashMap::new();
        for (at, Person { identity, credential }) in people.iter().enumerate() {
            let askers = self.judges.each_ref().map(|judge| judge.asker(identity));
            let [old, new] = self.judges.each_ref().map(|judge| judge.policy.entry_of(identity));
            let (is_refiled, is_unseen) = (old != new, *credential == Credential::Unseen);
            let name = (
                askers.each_ref().map(|own| own.traits.clone()),
                &identity.scopes,
                is_refiled,
                is_unseen,
            );
            let profile = Profile { askers, is_refiled, is_unseen, members: Vec::new() };
            profiles.entry(name).or_insert(profile).members.push(at);
        }
        profiles.into_values().collect()
    }

    fn plans(&mut self, operation: &Operation<'_>) -> [Rc<Plan>; 2] {
        self.judges.each_mut().map(|judge| judge.plan(operation, None))
    }

    /// Returns each change of `operation` with the indexes of its `profiles`.
    fn compare(
        &mut self,
        operation: &Operation<'_>,
        profiles: &[Profile<'_>],
    ) -> Result<BTreeMap<Change, Vec<usize>>, TooLong> {
        let disclosure =
            operation.may_be_task().then(|| Operation { disclose: true, ..operation.clone() });
        let links = (operation.kind == Kind::Tool)
            .then(|| Operation { kind: Kind::Link, ..operation.clone() });
        let asked = [operation.clone()].into_iter().chain(disclosure).chain(links);
        let asked = Vec::from_iter(asked.map(|own| (self.plans(&own), own)));
        let overlap = Overlap::of(&self.judges, asked.iter().map(|(plans, _)| plans))?;
        let is_concerned = |Profile { askers, is_refiled, is_unseen, .. }: &Profile<'_>| {
            let has = |scope| askers[0].caller.scopes.contains(scope);
            (!overlap.is_same || *is_refiled)
                && (*is_unseen || operation.table.scopes.iter().all(has))
        };
        let concerned = profiles.iter().enumerate().filter(|(_, own)| is_concerned(own));

        // Most people may not use most tools, so the tool is asked about before its resources.
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for (first, alike) in partition(concerned, overlap.of_tool.each_ref()) {
            let (mut is_live, mut is_whole) = ([false; 2], first.is_refiled);
            for ([old, new], _) in asked.iter().filter(|(_, own)| own.kind != Kind::Link) {
                let old = self.judges[0].of_target(old, &first.askers[0])?;
                let new = self.judges[1].of_target(new, &first.askers[1])?;
                is_live =
                    [is_live[0] || old.best > Level::Deny, is_live[1] || new.best > Level::Deny];
                is_whole |= direction(&old, &new).is_some();
            }
            let ([old, new], none) =
                (if is_whole { &overlap.of_all } else { &overlap.of_changed }, Mask::default());
            let masks =
                [if is_live[0] { old } else { &none }, if is_live[1] { new } else { &none }];
            for (Profile { askers, .. }, alike) in
                partition(alike.into_iter().filter(|_| is_live != [false; 2]), masks)
            {
                in_time(self.deadline)?;
                // Whoever gains or loses a call gains or loses its result too, which needs no second row.
                let mut changed = BTreeSet::new();
                let asked = asked.iter().zip(&overlap.changed);
                for ((plans, operation), differs) in
                    asked.filter(|((_, own), _)| own.kind != Kind::Link || is_live == [true; 2])
                {
                    let wanted = || differs.iter().map(|differs| is_whole || *differs);
                    let before = self.judges[0].by_choice(&plans[0], &askers[0], wanted())?;
                    let after = self.judges[1].by_choice(&plans[1], &askers[1], wanted())?;
                    let steps = before
                        .into_iter()
                        .zip(after)
                        .map(|((label, old), (_, new))| (label, [old, new]));
                    for change in
                        self.changes(operation, &plans[0], &Vec::from_iter(steps), &mut changed)
                    {
                        found.entry(change).or_default().extend(alike.iter().map(|(at, _)| at));
                    }
                }
            }
        }
        found.values_mut().for_each(|concerned| concerned.sort_unstable());
        Ok(found)
    }

    /// Leaves out the resources that have `changed` in the same direction, and adds those that change now.
    fn changes<'p>(
        &mut self,
        operation: &Operation<'_>,
        plan: &Plan,
        steps: &[Step<'p>],
        changed: &mut BTreeSet<(&'p str, Direction)>,
    ) -> Vec<Change> {
        let mut kinds = BTreeMap::<_, (BTreeSet<&str>, [BTreeSet<Arc<str>>; 2])>::new();
        for (label, ranges @ [old, new]) in steps {
            if let Some(direction) =
                direction(old, new).filter(|own| !changed.contains(&(label, *own)))
            {
                let (labels, rules) =
                    kinds.entry((direction, Verdict::of(old), Verdict::of(new))).or_default();
                labels.insert(*label);
                for ((rules, grounds), range) in rules.iter_mut().zip(&mut self.grounds).zip(ranges)
                {
                    rules.extend(grounds.of_policy(range));
                }
            }
        }
        changed.extend(
            kinds.iter().flat_map(|(kind, (labels, _))| labels.iter().map(|own| (*own, kind.0))),
        );
        let changes =
            kinds.into_iter().map(|((change, before, after), (labels, [former_rules, rules]))| {
                let (resources, except) = in_short(&labels, plan.choices());
                let Operation { upstream, kind, .. } = *operation;
                let (action, mode) = (operation.action(), upstream.settings.mode_name());
                let (upstream, tools) = (upstream.name.clone(), Vec::new());
                Change {
                    change,
                    upstream,
                    kind,
                    action,
                    tools,
                    resources,
                    except,
                    before,
                    after,
                    rules,
                    former_rules,
                    mode,
                }
            });
        changes.collect()
    }
}

/// Groups the profiles that each policy's mask shows alike. Each group comes with its first.
fn partition<'a, 'p: 'a>(
    profiles: impl Iterator<Item = Numbered<'a, 'p>>,
    [old, new]: [&Mask; 2],
) -> impl Iterator<Item = (&'a Profile<'p>, Vec<Numbered<'a, 'p>>)> {
    let mut groups = HashMap::new();
    for numbered @ (_, profile) in profiles {
        let [before, after] = &profile.askers;
        let seen = [old.shows(&before.traits), new.shows(&after.traits)].map(Vec::from_iter);
        groups.entry((seen, profile.is_refiled)).or_insert((profile, Vec::new())).1.push(numbered);
    }
    groups.into_values()
}

fn direction(old: &Range, new: &Range) -> Option<Direction> {
    let gains = new.worst > old.worst || new.best > old.best;
    let loses = new.worst < old.worst || new.best < old.best;
    let is_reworded = old.is_open() && new.is_open() && old.conditions != new.conditions;
    match (gains, loses) {
        _ if is_reworded => Some(Direction::Differs),
        (true, true) => Some(Direction::Differs),
        (true, false) => Some(Direction::Gain),
        (false, true) => Some(Direction::Loss),
        (false, false) => None,
    }
}
