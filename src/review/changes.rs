//! Who gains and who loses what, if one policy takes another's place.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use schemars::JsonSchema;
use serde::Serialize;

use super::{
    Credential, Person, TooLong, Verdict,
    grounds::Grounds,
    in_time,
    judge::{Asker, Judge, Plan},
    operations::{Action, Catalogs, Kind, Operation, Wanted, named_in},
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
        for operation in Operation::all(upstream, (catalogs, false), &named, wanted) {
            let plans = comparer.plans(&operation);
            let name = (plans.each_ref().map(Rc::as_ptr), operation.may_be_task());
            alike.entry(name).or_insert((operation.clone(), Vec::new())).1.extend(operation.name);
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
        let asked = [operation.clone()].into_iter().chain(disclosure);
        let asked = Vec::from_iter(asked.map(|own| (self.plans(&own), own)));
        let (mut masks, mut is_same) = ([Mask::default(), Mask::default()], true);
        for ([old, new], _) in &asked {
            let bearings = [self.judges[0].bearings(old)?, self.judges[1].bearings(new)?];
            let [before, after] =
                bearings.each_ref().map(|all| all.iter().map(|own| own.signature));
            is_same &= before.eq(after) && old.has_guarded_moves == new.has_guarded_moves;
            for (mask, all) in masks.iter_mut().zip(bearings) {
                all.into_iter().for_each(|own| mask.join(&own.mask));
            }
        }

        let mut alike = HashMap::<_, (_, Vec<_>)>::new();
        for (at, Profile { askers, is_refiled, is_unseen, .. }) in profiles.iter().enumerate() {
            let has = |scope| askers[0].caller.scopes.contains(scope);
            if (!is_same || *is_refiled) && (*is_unseen || operation.table.scopes.iter().all(has)) {
                let seen = masks
                    .iter()
                    .zip(askers)
                    .map(|(mask, own)| Vec::from_iter(mask.shows(&own.traits)));
                alike.entry(Vec::from_iter(seen)).or_insert((askers, Vec::new())).1.push(at);
            }
        }
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for (askers, concerned) in alike.into_values() {
            in_time(self.deadline)?;
            // Whoever gains or loses a call gains or loses its result too, which needs no second row.
            let mut changed = BTreeSet::new();
            for (plans, operation) in &asked {
                let steps = self.steps(plans, askers)?;
                for change in self.changes(operation, &steps, &mut changed) {
                    found.entry(change).or_default().extend(&concerned);
                }
            }
        }
        found.values_mut().for_each(|concerned| concerned.sort_unstable());
        Ok(found)
    }

    fn steps<'p>(
        &self,
        plans: &'p [Rc<Plan>; 2],
        askers: &[Asker<'_>; 2],
    ) -> Result<Vec<Step<'p>>, TooLong> {
        let before = by_resource(&self.judges[0], &plans[0], &askers[0])?;
        let after = by_resource(&self.judges[1], &plans[1], &askers[1])?;
        Ok(before
            .into_iter()
            .zip(after)
            .map(|((label, old), (_, new))| (label, [old, new]))
            .collect())
    }

    /// Leaves out the resources that have `changed`, and adds those that change now.
    fn changes<'p>(
        &mut self,
        operation: &Operation<'_>,
        steps: &[Step<'p>],
        changed: &mut BTreeSet<&'p str>,
    ) -> Vec<Change> {
        let mut kinds = BTreeMap::<_, (BTreeSet<&str>, [BTreeSet<Arc<str>>; 2])>::new();
        for (label, ranges @ [old, new]) in
            steps.iter().filter(|(label, _)| !changed.contains(label))
        {
            if let Some(direction) = direction(old, new) {
                let (labels, rules) =
                    kinds.entry((direction, Verdict::of(old), Verdict::of(new))).or_default();
                labels.insert(*label);
                for ((rules, grounds), range) in rules.iter_mut().zip(&mut self.grounds).zip(ranges)
                {
                    rules.extend(grounds.of_policy(range));
                }
            }
        }
        changed.extend(kinds.values().flat_map(|(labels, _)| labels));
        let all = BTreeSet::from_iter(steps.iter().map(|(label, _)| *label));
        let changes =
            kinds.into_iter().map(|((change, before, after), (labels, [former_rules, rules]))| {
                let (resources, except) = in_short(&labels, &all);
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

/// What a call gets with each choice of each argument, if the others are the best that it can name.
fn by_resource<'p>(
    judge: &Judge<'_>,
    plan: &'p Plan,
    asker: &Asker<'_>,
) -> Result<Vec<(&'p str, Range)>, TooLong> {
    let (target, arguments) = (judge.of_target(plan, asker)?, plan.ways.concat());
    let mut found = Vec::from_iter(arguments.is_empty().then(|| ("", target.clone())));
    for (at, argument) in plan.ways.iter().flatten().enumerate() {
        let mut rest = target.clone();
        for (_, other) in arguments.iter().enumerate().filter(|(own, _)| *own != at) {
            rest.narrow(&Range::only(judge.of_argument(other, asker)?.best));
        }
        let mut ranges = judge.of_choices(argument, asker);
        for choice in &*argument.choices {
            let mut range = rest.clone();
            if rest.best > Level::Deny
                && let Some(own) = ranges.next()
            {
                range.narrow(&own?);
            }
            found.push((&*choice.label, range));
        }
    }
    Ok(found)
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

/// Returns `labels`, which are some of `all`, as resources and exceptions.
fn in_short(labels: &BTreeSet<&str>, all: &BTreeSet<&str>) -> (Vec<String>, Vec<String>) {
    if labels == all {
        return Default::default();
    }
    let class = |label: &str| label.split(':').next().map(|class| format!("{class}:*"));
    let is_covered =
        |label: &str| class(label).is_some_and(|any| any != label && labels.contains(&*any));
    let listed = |labels: BTreeSet<&str>| {
        let is_in_listed_folder =
            |label: &str| label.strip_suffix("/*").is_some_and(|own| labels.contains(own));
        labels
            .iter()
            .filter(|label| !is_in_listed_folder(label))
            .map(|own| (*own).to_owned())
            .collect()
    };
    let named = labels.iter().copied().filter(|label| !is_covered(label));
    let others = all.difference(labels).copied().filter(|label| is_covered(label));
    (listed(named.collect()), listed(others.collect()))
}
