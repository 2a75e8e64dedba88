//! What the draft says of the questions that were observed.

use std::{collections::BTreeMap, time::Instant};

use schemars::JsonSchema;
use serde::Serialize;

use super::{
    grant::{Kind, Subject},
    screen::{Use, table_of},
};
use crate::{
    config::Settings,
    lease::{Access, Answer, Fact},
    policy::Checked,
};

pub(super) const MAX_ROWS: usize = 1000;

/// The distinct questions that were observed, by what the draft says to them.
#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "DraftCheck")]
pub(crate) struct Check {
    /// All of them.
    pub(super) questions: u64,
    /// Those that it allows.
    pub(super) allowed: u64,
    /// Those that it allows once a person has approved.
    pub(super) held: u64,
    /// Those that a `forbid` of the present policy, or the outside engine, denies.
    pub(super) forbidden: u64,
    /// Those that it denies though it was meant to allow them.
    pub(super) failed: u64,
    /// Those that there was no time to ask.
    pub(super) unchecked: u64,
}

/// One person's calls of one tool that would not simply go ahead under the draft.
#[derive(Serialize, JsonSchema)]
pub(crate) struct NotAllowed {
    outcome: Outcome,
    /// The user or service.
    principal: String,
    /// The principal's tenant.
    tenant: Option<String>,
    /// The upstream that was called.
    upstream: String,
    kind: Kind,
    /// The name of the tool or the prompt.
    tool: Option<String>,
    /// How many calls there were. A further check, such as that of a result, counts as none.
    calls: u64,
    /// The reason for one of them.
    why: String,
}

/// What would happen to an observed call.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(super) enum Outcome {
    Failed,
    Forbidden,
    Held,
}

#[derive(Default)]
pub(super) struct Outcomes {
    pub(super) check: Check,
    rows: BTreeMap<(Outcome, Option<String>, String, String, Subject), NotAllowed>,
    pub(super) is_cut: bool,
}

impl Outcomes {
    pub(super) fn add(&mut self, outcome: Outcome, own: &Use<'_>, why: impl FnOnce() -> String) {
        self.check.questions += 1;
        *match outcome {
            Outcome::Failed => &mut self.check.failed,
            Outcome::Forbidden => &mut self.check.forbidden,
            Outcome::Held => &mut self.check.held,
        } += 1;
        let (tenant, principal) =
            (own.member.identity.tenant.clone(), own.member.name().to_owned());
        let (upstream, subject) = (own.seen.example.upstream.to_string(), own.subject());
        let key = (outcome, tenant.clone(), principal.clone(), upstream.clone(), subject.clone());
        // Failures come late and matter most, so they have room of their own.
        let room = if outcome == Outcome::Failed { 2 * MAX_ROWS } else { MAX_ROWS };
        if self.rows.len() >= room && !self.rows.contains_key(&key) {
            self.is_cut = true;
            return;
        }
        let (kind, tool) = (subject.kind(), subject.name().cloned());
        let new = || NotAllowed {
            outcome,
            principal,
            tenant,
            upstream,
            kind,
            tool,
            calls: 0,
            why: why(),
        };
        self.rows.entry(key).or_insert_with(new).calls += own.seen.calls;
    }

    /// Puts each of `uses` to `draft` as the gateway would.
    pub(super) fn ask(
        &mut self,
        draft: &Checked,
        uses: &[Use<'_>],
        settings: &Settings,
        deadline: Instant,
    ) {
        for own in uses {
            if Instant::now() >= deadline {
                self.check.questions += 1;
                self.check.unchecked += 1;
                continue;
            }
            let ask =
                |access, discloses| draft.compiled.answer(&own.member.identity, access, discloses);
            match ask(&own.seen.example, own.seen.discloses) {
                Answer::Deny | Answer::None => {
                    self.add(Outcome::Failed, own, || own.why_not(draft, "forbid"));
                }
                _ if as_listed(own, settings).is_some_and(|listed| {
                    draft.compiled.answer(&own.member.identity, &listed, false) == Answer::Deny
                }) =>
                {
                    self.add(Outcome::Failed, own, || {
                        "The call passes, but lists hide its tool.".into()
                    });
                }
                Answer::Approval => self.add(Outcome::Held, own, || own.why_not(draft, "approval")),
                Answer::Allow => {
                    self.check.questions += 1;
                    self.check.allowed += 1;
                }
            }
        }
    }

    pub(super) fn finish(self) -> (Check, Vec<NotAllowed>) {
        (self.check, self.rows.into_values().collect())
    }
}

/// The question that a list asks about the same tool, if its facts make that another one.
fn as_listed(own: &Use<'_>, settings: &Settings) -> Option<Access> {
    let access = &own.seen.example;
    let rule = table_of(settings, access, own.seen.manner).filter(|rule| !rule.facts.is_empty())?;
    let facts = rule.facts.keys().map(|name| (name.0.clone(), Fact::Unknown)).collect();
    Some(Access {
        effect: access.effect,
        facts,
        ..Access::read(&access.upstream, access.target.clone())
    })
}
