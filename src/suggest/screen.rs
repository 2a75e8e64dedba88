//! Holding what was observed against today's config and policy, before any rule is made of it.

use std::time::Instant;

use super::{
    grant::Subject,
    observed::{Manner, Observation},
    outcomes::{Outcome, Outcomes},
    refusals,
    roster::Member,
};
use crate::{
    config::{Issuer, Settings, ToolRule},
    lease::{Access, Approval, Identity, Resource, Target},
    policy::{Checked, Present, Standing},
};

/// An observation, with who made it.
pub(super) struct Use<'a> {
    pub(super) number: usize,
    pub(super) member: &'a Member,
    pub(super) seen: Observation,
    pub(super) standing: Standing,
}

#[derive(Default)]
pub(super) struct Screened<'a> {
    /// What the draft is to allow.
    pub(super) uses: Vec<Use<'a>>,
    pub(super) forbidden: Vec<Use<'a>>,
    /// What the config would now read in another way, or refuse.
    pub(super) outdated: Vec<Observation>,
    /// The questions that there was no time for.
    pub(super) late: u64,
}

impl<'a> Screened<'a> {
    pub(super) fn of(
        observations: Vec<Observation>,
        members: &'a [Member],
        (settings, present): (&Settings, &Present),
        deadline: Instant,
        outcomes: &mut Outcomes,
    ) -> Self {
        let mut screened = Self::default();
        for (number, mut seen) in observations.into_iter().enumerate() {
            let Some(member) = members.get(seen.caller) else { continue };
            if Instant::now() >= deadline {
                screened.late += 1;
                continue;
            } else if !has_issuer(settings, &member.identity) || !update(&mut seen, settings) {
                screened.outdated.push(seen);
                continue;
            }
            let standing = present.standing(&member.identity, &seen.example, seen.discloses);
            let own = Use { number, member, seen, standing };
            if standing == Standing::Forbidden {
                outcomes.add(Outcome::Forbidden, &own, || own.why_not(present.policy(), "forbid"));
                screened.forbidden.push(own);
            } else if own.seen.is_denied_by_engine {
                outcomes.add(Outcome::Forbidden, &own, || "The outside engine denies it.".into());
            } else {
                screened.uses.push(own);
            }
        }
        screened
    }
}

impl Use<'_> {
    pub(super) fn subject(&self) -> Subject {
        Subject::of(&self.seen.example.target)
    }

    /// The rules of this `effect` that apply, or else what no rule permits.
    pub(super) fn why_not(&self, policy: &Checked, effect: &str) -> String {
        let Observation { example, discloses, .. } = &self.seen;
        let mut grounds = policy.grounds(&self.member.identity, example, *discloses);
        grounds.rules.retain(|rule| rule.effect == effect);
        if effect != "forbid" || !grounds.rules.is_empty() {
            grounds.remark = None;
        }
        let mut reasons = refusals::reasons(grounds);
        if effect != "forbid" && example.approval.is_some() {
            reasons.push(refusals::TABLE_HOLDS.into());
        }
        reasons.join(" ")
    }
}

fn has_issuer(settings: &Settings, caller: &Identity) -> bool {
    caller.issuer == Identity::KEY_ISSUER
        || Issuer::named(&settings.issuers, &caller.issuer).is_some()
}

/// The table of the tool or prompt that `access` is about.
pub(super) fn table_of<'a>(
    settings: &'a Settings,
    access: &Access,
    manner: Manner,
) -> Option<&'a ToolRule> {
    let upstream = settings.upstreams.get(&*access.upstream)?;
    match &access.target {
        Target::Tool(name) if manner == Manner::Plain => {
            upstream.methods.table(name).map(|own| own.1)
        }
        // The further checks on a plain method do not say that it is one.
        Target::Tool(name) => {
            upstream.tools.rule(name).or_else(|| Some(upstream.methods.table(name)?.1))
        }
        Target::Prompt(name) => upstream.prompts.rule(name),
        Target::Upstream | Target::Resource(_) => None,
    }
}

/// Makes `seen` what the same call would ask today. Returns `false` if its receipt does not tell.
fn update(seen: &mut Observation, settings: &Settings) -> bool {
    let rule = table_of(settings, &seen.example, seen.manner);
    let Observation { example: access, places, bounds, manner, .. } = seen;
    // A grant that was given then is spent.
    access.approval = None;
    if access.tool_or_prompt().is_none() {
        return true;
    }
    let Some(rule) = rule else { return false };
    let has_class = |class: &str| rule.resources.iter().any(|own| own.class == class);
    let has_fact = |name: &str| rule.facts.keys().any(|own| own.0 == name);
    access.resources.retain(|own| has_class(&own.class));
    places.retain(|own| has_class(&own.class) || own.class == Resource::URI);
    access.facts.retain(|name, _| has_fact(name));
    access.other_facts.retain(|name, _| has_fact(name));
    bounds.retain(has_fact);
    access.effect = rule.effect.unwrap_or(access.effect);
    access.approval = (rule.approval && *manner != Manner::Completion).then_some(Approval::Needed);

    let has_facts = rule.facts.iter().all(|(name, own)| match access.facts.get(&name.0) {
        Some(fact) => own.kind.admits(fact),
        None => access.absent_facts.contains(&name.0),
    });
    let has_resources = rule.resources.iter().all(|own| {
        let is_path = own.resolve.as_ref().is_some_and(|resolve| !resolve.is_url);
        let fits = |seen: &Resource| {
            seen.class == own.class && (!is_path || seen.path || seen.id.is_none())
        };
        access.resources.iter().any(fits)
    });
    has_facts && (has_resources || *manner == Manner::Completion)
}
