//! What a policy set would answer to calls that nobody has made, for an access review.

mod leaning;
mod traits;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use cedar_policy::{
    AuthorizationError, Authorizer, Entities, EntityUid, Policy, PolicyId, PolicySet,
};
use serde_json::{Value, json};

use self::traits::Tests;
use super::{
    Compiled, Rule, Sources,
    cedar::{self, Part},
    compile::APPROVAL,
    entities::Failure,
    grounds::Trail,
    principal::Principal,
    vocabulary::Vocabulary,
};
use crate::{
    config::{FileError, PolicyFiles, Settings, ToolRule},
    lease::{Access, Answer, Effect, Fact, Identity, Resource, Target},
    secret::Digest,
};
pub(crate) use leaning::{OPEN, Unknown};
pub(crate) use traits::{Mask, Trait};

pub(crate) struct Analysis {
    pub(crate) sources: Sources,
    pub(crate) exact: Compiled,
    /// This is `None` if no rule tests an unknown.
    leaning: Option<Leaning>,
    /// Each rule as a `permit` that applies wherever it may for someone.
    anyone: Compiled,
    rules: Vec<Analyzed>,
    numbers: HashMap<PolicyId, usize>,
    tests: Tests,
}

struct Leaning {
    best: Compiled,
    worst: Compiled,
    /// Each rule that tests an unknown, as a `permit` that applies wherever it may.
    open: PolicySet,
    /// The permits alone, each as it applies whatever the unknowns.
    certain: Compiled,
}

struct Analyzed {
    id: PolicyId,
    /// This is the same however the rule is laid out, and wherever it stands.
    meaning: Digest,
    tests: Vec<usize>,
    unknowns: Vec<Unknown>,
    entities: Vec<EntityUid>,
}

/// A question in which an id or a name may have [`OPEN`], and whose facts have no values.
pub(crate) struct Probe {
    pub(crate) access: Access,
    pub(crate) disclose: bool,
    /// It asks about the resources, and leaves out the tool.
    pub(crate) only_resources: bool,
}

/// An answer of policy, from the least to the most that it allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Level {
    Deny,
    Approval,
    Allow,
}

/// The answers that the calls which a probe stands for can get.
#[derive(Clone)]
pub(crate) struct Range {
    pub(crate) worst: Level,
    pub(crate) best: Level,
    /// The numbers of the rules behind them.
    pub(crate) rules: BTreeSet<usize>,
    pub(crate) unknowns: BTreeSet<Unknown>,
    /// A hash of each rule that the unknowns decide. Two equal ranges may differ in these.
    pub(crate) conditions: BTreeSet<Digest>,
}

/// What a probe's answer can rest on, whoever asks.
pub(crate) struct Bearing {
    pub(crate) mask: Mask,
    /// Two policy sets in which this is the same give one caller the same answer, unless their
    /// entities differ in that caller.
    pub(crate) signature: Digest,
}

impl Analysis {
    /// `files` only serves to name a file in an error. This blocks.
    pub(crate) fn new(
        sources: Sources,
        files: Option<&PolicyFiles>,
        settings: &Settings,
    ) -> Result<Self, FileError> {
        let exact = Compiled::checked(&sources, files, Some(&Vocabulary::of(settings)))?;
        Self::of(sources, exact).map_err(|error| FileError::new("policy".as_ref(), error))
    }

    fn of(sources: Sources, exact: Compiled) -> Result<Self, Failure> {
        let (mut tests, mut rules, mut anyone) = (Tests::default(), Vec::new(), PolicySet::new());
        let [mut best, mut worst]: [[PolicySet; 2]; 2] = Default::default();
        let mut open = PolicySet::new();
        let (policies, marks) = (&exact.policies.all.policies, &exact.marks);
        let only_marks = marks.policies().filter(|own| policies.policy(own.id()).is_none());
        for policy in policies.policies().chain(only_marks) {
            let (id, json) = (policy.id(), policy.to_json()?);
            let unknowns = leaning::unknowns_of(&json);
            let made = |json| Policy::from_json(Some(id.clone()), json).map_err(Failure::from);
            let leaned = |applies| match *unknowns {
                [] => Ok(policy.clone()),
                _ => made(leaning::leaned(&json, applies)),
            };
            let permits = policy.effect() == cedar_policy::Effect::Permit;
            for ([own_policies, own_marks], is_best) in [(&mut best, true), (&mut worst, false)] {
                if policies.policy(id).is_some() {
                    own_policies.add(leaned(is_best == permits)?)?;
                }
                if marks.policy(id).is_some() {
                    own_marks.add(leaned(!is_best)?)?;
                }
            }
            if !unknowns.is_empty() {
                open.add(made(leaning::wherever_possible(&json))?)?;
            }
            anyone.add(made(leaning::for_anyone(&json))?)?;
            let is_mark = json!(policy.annotation(APPROVAL).is_some());
            let json = leaning::with(json, "annotations", is_mark);
            let (meaning, entities) = (Digest::unkeyed(&json), policy.entity_literals());
            rules.push(Analyzed {
                id: id.clone(),
                meaning,
                tests: tests.add(&json),
                unknowns,
                entities,
            });
        }
        let with = |[policies, marks]: [PolicySet; 2]| exact.with_rules(policies, marks);
        let permits =
            worst[0].policies().filter(|own| own.effect() == cedar_policy::Effect::Permit);
        let certain = [PolicySet::from_policies(permits.cloned())?, PolicySet::new()];
        let leaning = (!open.is_empty()).then(|| Leaning {
            best: with(best),
            worst: with(worst),
            open,
            certain: with(certain),
        });
        let numbers = rules.iter().enumerate().map(|(at, own)| (own.id.clone(), at)).collect();
        let anyone = with([anyone, PolicySet::new()]);
        Ok(Self { sources, exact, leaning, anyone, rules, numbers, tests })
    }

    pub(crate) fn range(&self, caller: &Identity, probe: &Probe) -> Range {
        let ask = |compiled| {
            let mut trail = Trail::default();
            let ask = |parts: cedar::Parts<'_>| {
                cedar::ask(compiled, parts, &probe.access, Some(&mut trail))
            };
            let level = match probe.with_parts(compiled, caller, ask) {
                Some(Answer::Allow) => Level::Allow,
                Some(Answer::Approval) => Level::Approval,
                _ => Level::Deny,
            };
            let rules = trail.determining().iter().filter_map(|id| self.numbers.get(id).copied());
            Range { rules: rules.collect(), ..Range::only(level) }
        };
        let Some(Leaning { best, worst, open, certain }) = &self.leaning else {
            return ask(&self.exact);
        };
        let mut range = ask(best);
        if range.best > Level::Deny {
            range.widen(&ask(worst));
        }
        if range.is_open() {
            probe.with_parts(best, caller, |parts| {
                parts
                    .flatten()
                    .for_each(|part| self.note_conditions(&part, open, probe, &mut range));
            });
            // A rule that tests no unknown can still change what the others leave open.
            let permitted = probe.settled(certain, caller, None);
            let held = probe.settled(best, caller, Some(&best.marks));
            range.conditions.insert(Digest::unkeyed(&json!([permitted, held])));
        }
        range
    }

    fn note_conditions(&self, part: &Part, open: &PolicySet, probe: &Probe, range: &mut Range) {
        let user = part.requests.first().and_then(|(_, request)| request.principal());
        for (number, rule) in self.applying(part, open) {
            range.rules.insert(number);
            range.unknowns.extend(rule.unknowns.iter().filter(|own| probe.has(**own)));
            let seen = |uid| filed(&part.entities, uid, |own| rule.entities.contains(own));
            let seen = json!([rule.meaning, user.map(seen), seen(&part.id)]);
            range.conditions.insert(Digest::unkeyed(&seen));
        }
    }

    pub(crate) fn bearing(&self, probe: &Probe) -> Bearing {
        let (mut mask, mut seen) = (Mask::default(), Vec::new());
        probe.with_parts(&self.anyone, &Identity::default(), |parts| {
            for part in parts.flatten() {
                let rules = self.applying(&part, &part.slice.policies);
                rules.values().flat_map(|rule| &rule.tests).for_each(|test| mask.add(*test));
                let meanings = BTreeSet::from_iter(rules.values().map(|rule| rule.meaning));
                let entity = filed(&part.entities, &part.id, |_| true);
                seen.push(json!([part.id.id().unescaped(), entity, meanings]));
            }
        });
        Bearing { mask, signature: Digest::unkeyed(&seen.into()) }
    }

    /// Those of `permits` that apply to `part`, or fail on it.
    fn applying(&self, part: &Part, permits: &PolicySet) -> BTreeMap<usize, &Analyzed> {
        let mut found = BTreeMap::new();
        for (_, request) in &part.requests {
            let response = Authorizer::new().is_authorized(request, permits, &part.entities);
            let diagnostics = response.diagnostics();
            let erred = diagnostics
                .errors()
                .map(|AuthorizationError::PolicyEvaluationError(own)| own.policy_id());
            let numbers = diagnostics.reason().chain(erred).filter_map(|id| self.numbers.get(id));
            found.extend(numbers.filter_map(|at| Some((*at, self.rules.get(*at)?))));
        }
        found
    }

    pub(crate) fn traits_of(&self, caller: &Identity) -> Vec<Trait> {
        self.tests.of_caller(caller, &self.exact.entities.user(caller))
    }

    /// The traits of the probe's tool or prompt, as far as the probe shows them.
    pub(crate) fn traits_of_target(&self, probe: &Probe) -> Vec<Trait> {
        let (Access { upstream, target, .. }, maker) = (&probe.access, &self.exact.entities);
        let (kind, name) = match target {
            Target::Tool(name) => (&maker.kinds.tool, name),
            Target::Prompt(name) => (&maker.kinds.prompt, name),
            Target::Upstream | Target::Resource(_) => return Vec::new(),
        };
        let [tool, own] =
            ["context.tool", "resource.name"].map(|at| (at, std::slice::from_ref(name)));
        if probe.only_resources {
            self.tests.of(&[tool], None)
        } else {
            self.tests.of(&[tool, own], Some(&maker.named(upstream, kind, name)))
        }
    }

    /// A hash of the memberships and tags that `caller` has.
    pub(crate) fn entry_of(&self, caller: &Identity) -> Digest {
        let user = self.exact.entities.user(caller);
        let ancestors = BTreeSet::from_iter(user.ancestors.iter().map(ToString::to_string));
        Digest::unkeyed(&json!([ancestors, BTreeMap::from_iter(user.tags)]))
    }

    pub(crate) fn rule(&self, number: usize) -> Option<Rule> {
        Rule::of(&self.exact, &self.sources, &self.rules.get(number)?.id)
    }

    /// The ids of `class` that only the entities file names. No rule tells apart two with one number.
    pub(crate) fn groups(&self, class: &str) -> Option<&BTreeMap<String, usize>> {
        self.exact.names.as_ref()?.groups(class)
    }

    pub(crate) fn is_path(&self, class: &str, id: &str) -> bool {
        self.exact.names.iter().any(|names| names.is_path(class, id))
    }

    /// The ids of `class` that rules can tell from the rest, with one of each of its [`Self::groups`].
    pub(crate) fn members(&self, class: &str) -> impl Iterator<Item = &String> {
        // The class of MCP's own resources is in no table, so it has no form to sort ids by.
        let is_uri = move |id: &&String| class == Resource::URI && id.contains(':');
        self.exact
            .names
            .iter()
            .flat_map(move |all| all.members(class).chain(all.ids.iter().filter(is_uri)))
    }

    /// The ids of this `kind` of entity in the rules and in the entities file.
    pub(crate) fn named(&self, kind: &str) -> BTreeSet<String> {
        let in_rules = self.rules.iter().flat_map(|rule| rule.entities.iter().cloned());
        let all = in_rules.chain(self.exact.entities.filed());
        let own = all.filter(|uid| uid.type_name().basename() == kind);
        own.map(|uid| uid.id().unescaped().to_owned()).collect()
    }

    /// The texts that rules compare the name of a tool or a prompt with.
    pub(crate) fn compared_names(&self) -> impl Iterator<Item = &String> {
        self.tests.texts(&["context.tool", "resource.name"])
    }

    /// The tenants that the entities file puts `caller` in.
    pub(crate) fn tenants_of(&self, caller: &Identity) -> Vec<String> {
        let ancestors = self.exact.entities.user(caller).ancestors.into_iter();
        let tenants = ancestors.filter(|uid| uid.type_name().basename() == "Tenant");
        tenants.map(|uid| uid.id().unescaped().to_owned()).collect()
    }

    /// Whether `caller` is in `group` by its credential or by the entities file.
    pub(crate) fn is_in_group(&self, caller: &Identity, group: &str) -> bool {
        let is_it = |uid: &EntityUid| {
            uid.type_name().basename() == "Group" && uid.id().unescaped() == group
        };
        self.exact.entities.user(caller).ancestors.iter().any(is_it)
    }

    /// Whether a move can be refused for what another tool could do at its destination.
    pub(crate) fn guards_moves(&self) -> bool {
        self.exact.names.iter().any(|names| !names.tools.is_empty())
    }
}

/// The tags of `uid`, and those of its ancestors that count.
fn filed(entities: &Entities, uid: &EntityUid, counts: impl Fn(&EntityUid) -> bool) -> Value {
    let ancestors = entities.ancestors(uid).into_iter().flatten().filter(|own| counts(own));
    let tags = entities.get(uid).into_iter().flat_map(|own| own.tags());
    let tags = tags.map(|(key, value)| (key, value.ok().map(|own| own.to_string())));
    json!([BTreeSet::from_iter(ancestors.map(ToString::to_string)), BTreeMap::from_iter(tags)])
}

impl Probe {
    /// The facts of a call with this `table`. No rule reads their values.
    pub(crate) fn facts_of(table: &ToolRule) -> BTreeMap<String, Fact> {
        let names = table.facts.iter().flat_map(|(name, rule)| {
            [name.0.clone()].into_iter().chain(rule.optional.then(|| leaning::optional(&name.0)))
        });
        names.map(|name| (name, Fact::Bool(true))).collect()
    }

    fn with_parts<T>(
        &self,
        compiled: &Compiled,
        caller: &Identity,
        take: impl FnOnce(cedar::Parts<'_>) -> T,
    ) -> Option<T> {
        let mut principal = Principal::new(compiled, caller)?;
        let parts = cedar::parts(&mut principal, &self.access, self.disclose).ok()?;
        Some(take(Box::new(parts.skip(self.only_resources.into()))))
    }

    /// For each kind of entity and action, whether any of `rules`, or else of the policies, apply.
    fn settled(
        &self,
        compiled: &Compiled,
        caller: &Identity,
        rules: Option<&PolicySet>,
    ) -> BTreeSet<(String, &'static str, bool)> {
        let mut found = BTreeSet::new();
        self.with_parts(compiled, caller, |parts| {
            for Part { id, entities, slice, requests, .. } in parts.flatten() {
                for (action, request) in requests {
                    let rules = rules.unwrap_or(&slice.policies);
                    let response = Authorizer::new().is_authorized(&request, rules, &entities);
                    let applies = response.diagnostics().reason().next().is_some();
                    found.insert((id.type_name().basename().into(), action, applies));
                }
            }
        });
        found
    }

    fn has(&self, unknown: Unknown) -> bool {
        let access = &self.access;
        match unknown {
            Unknown::Resource => {
                access.parents().any(|(_, id)| id.is_some_and(|id| id.contains(OPEN)))
            }
            Unknown::Name => access.tool_or_prompt().is_some_and(|name| name.contains(OPEN)),
            Unknown::RecentReads => access.effect == Effect::Publish,
            _ => !access.facts.is_empty(),
        }
    }
}

impl Range {
    pub(crate) fn only(level: Level) -> Self {
        let (rules, unknowns, conditions) = Default::default();
        Self { worst: level, best: level, rules, unknowns, conditions }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.worst != self.best
    }

    /// A call needs `other` too. After a denial, what permitted the rest does not count.
    pub(crate) fn narrow(&mut self, other: &Self) {
        if self.best == Level::Deny {
            return;
        }
        if other.best == Level::Deny {
            return other.clone_into(self);
        }
        (self.worst, self.best) = (self.worst.min(other.worst), self.best.min(other.best));
        self.take_grounds(other);
    }

    /// A call may get `other` instead.
    pub(crate) fn widen(&mut self, other: &Self) {
        (self.worst, self.best) = (self.worst.min(other.worst), self.best.max(other.best));
        self.take_grounds(other);
    }

    /// Some calls need `other` too, and `unknown` says which.
    pub(crate) fn lower(&mut self, other: &Self, unknown: Unknown) {
        if other.worst < self.worst {
            self.worst = other.worst;
            self.unknowns.insert(unknown);
            self.take_grounds(other);
        }
    }

    /// An open range can hide that one of its parts has changed, so its conditions tell.
    pub(crate) fn note_part(&mut self, name: &str, part: &Self) {
        if self.is_open() && part.worst != Level::Allow {
            self.conditions.insert(Digest::unkeyed(&json!([
                name,
                part.worst as u8,
                part.best as u8
            ])));
            self.conditions.extend(&part.conditions);
        }
    }

    fn take_grounds(&mut self, other: &Self) {
        self.rules.extend(&other.rules);
        self.unknowns.extend(&other.unknowns);
        self.conditions.extend(&other.conditions);
    }
}
