//! Answering a recorded question for which today's config would gather more than was recorded.

use cedar_policy::{Authorizer, Effect, Entities, Policy, PolicySet, Request};

use super::{Compiled, cedar, principal::Principal};
use crate::{
    config::ToolRule,
    lease::{Access, Answer, Fact, Identity, Resource},
};

/// What a tool's table names now, and a recorded question says nothing about.
pub(crate) struct Unrecorded {
    facts: Vec<String>,
    classes: Vec<String>,
}

/// Whether a permit applies, and whether a forbid does. `None` is that it depends on an unknown.
type Applying = [Option<bool>; 2];

impl Unrecorded {
    pub(crate) fn of(access: &Access, rule: &ToolRule) -> Self {
        let facts = rule.facts.iter().filter(|(name, own)| match access.facts.get(&name.0) {
            Some(fact) => !own.kind.admits(fact),
            None => !access.absent_facts.contains(&name.0),
        });
        let (recorded, mut classes) = (access.classes(), Vec::new());
        for class in rule.resources.iter().map(|own| &own.class) {
            if !recorded.contains(class.as_str()) && !classes.contains(class) {
                classes.push(class.clone());
            }
        }
        Self { facts: facts.map(|(name, _)| name.0.clone()).collect(), classes }
    }

    /// Returns `access` as a list would ask it, in which no fact has a value.
    pub(crate) fn with_unknown_facts(&self, access: &Access) -> Access {
        let mut access = self.without_facts(access);
        access.facts.extend(self.facts.iter().map(|name| (name.clone(), Fact::Unknown)));
        access
    }

    /// The answer, if it is the same whatever was not recorded. If not, the error names that.
    pub(crate) fn answer(
        &self,
        policy: &Compiled,
        caller: &Identity,
        access: &Access,
        disclose: bool,
    ) -> Result<Answer, Vec<String>> {
        let ask = |access: &Access| policy.answer(caller, access, disclose);
        let (known, unknown) = (self.without_facts(access), self.with_unknown_facts(access));
        let answer = ask(&known);
        // Further resources can only deny more.
        if answer == Answer::Deny && (self.facts.is_empty() || ask(&unknown) == Answer::Deny) {
            return Ok(answer);
        }
        // A question about a whole class is held against every rule on any of its members.
        let widened = |mut access: Access| {
            access.resources.extend(self.classes.iter().map(|class| Resource::new(class, None)));
            access
        };
        let (known, unknown) = (widened(known), widened(unknown));
        let mut needed = Vec::new();
        if !self.facts.is_empty() {
            let rules = |access| applying_rules(policy, caller, access, disclose);
            if rules(&known).is_none_or(|absent| Some(absent) != rules(&unknown)) {
                needed.extend(self.facts.iter().map(|name| format!("the fact {name}")));
            }
        }
        if !self.classes.is_empty() && ask(&known) != answer {
            needed.extend(self.classes.iter().map(|class| format!("its {class} resources")));
        }
        if needed.is_empty() { Ok(answer) } else { Err(needed) }
    }

    /// A fact that was recorded with another type must not reach a rule.
    fn without_facts(&self, access: &Access) -> Access {
        let mut access = access.clone();
        access.facts.retain(|name, _| !self.facts.contains(name));
        access.other_facts.retain(|name, _| !self.facts.contains(name));
        access
    }
}

/// Returns what applies to each request of the question, among the policies and among the marks.
fn applying_rules(
    policy: &Compiled,
    caller: &Identity,
    access: &Access,
    disclose: bool,
) -> Option<Vec<Applying>> {
    let (mut principal, mut all) = (Principal::new(policy, caller)?, Vec::new());
    let (_, marks) = policy.rules(caller.groups_unknown)?;
    for part in cedar::parts(&mut principal, access, disclose).ok()? {
        let part = part.ok()?;
        for (_, request) in &part.requests {
            let sets = [&part.slice.policies, marks];
            all.extend(sets.map(|set| applying(request, set, &part.entities)));
        }
    }
    Some(all)
}

fn applying(request: &Request, policies: &PolicySet, entities: &Entities) -> Applying {
    let response = Authorizer::new().is_authorized_partial(request, policies, entities);
    [Effect::Permit, Effect::Forbid].map(|effect| {
        let has_effect = |policy: Policy| policy.effect() == effect;
        // An error denies, as a forbid does.
        let has_erred = effect == Effect::Forbid && response.definitely_errored().next().is_some();
        if has_erred || response.definitely_satisfied().any(has_effect) {
            Some(true)
        } else if response.nontrivial_residuals().any(has_effect) {
            None
        } else {
            Some(false)
        }
    })
}
