//! Which policies an answer rests on, down to their lines.

use std::collections::BTreeSet;

use cedar_policy::{AuthorizationError, Decision, Effect, EntityUid, PolicyId, Response};
use schemars::JsonSchema;
use serde::Serialize;

use super::{Compiled, Sources, cedar, principal::Principal};
use crate::lease::{Access, Identity};

pub(crate) struct Grounds {
    pub(crate) rules: Vec<Rule>,
    /// This explains a refusal, or the part of one, that no `forbid` caused.
    pub(crate) remark: Option<String>,
}

/// A Cedar policy that a verdict rests on.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Rule {
    /// The policy's file.
    pub(crate) file: String,
    /// The line on which the policy starts.
    pub(crate) line: Option<usize>,
    /// `permit`, `forbid` or `approval`.
    pub(crate) effect: &'static str,
    /// The policy's text. Empty for an operator who is limited to one tenant.
    pub(crate) text: String,
}

/// What Cedar said to each request of one question.
#[derive(Default)]
pub(super) struct Trail {
    /// The policies behind the requests that passed, and behind those that did not.
    permitting: BTreeSet<PolicyId>,
    refusing: BTreeSet<PolicyId>,
    /// A refusal that no `forbid` caused has one of these.
    remarks: BTreeSet<String>,
}

impl Trail {
    pub(super) fn note(
        &mut self,
        passed: bool,
        response: Option<&Response>,
        action: &str,
        resource: &EntityUid,
    ) {
        let Some(response) = response else { return };
        let diagnostics = response.diagnostics();
        if passed {
            return self.permitting.extend(diagnostics.reason().cloned());
        }
        let erred = diagnostics
            .errors()
            .map(|AuthorizationError::PolicyEvaluationError(own)| own.policy_id().clone());
        let erred = Vec::from_iter(erred);
        let is_denial = response.decision() == Decision::Deny;
        let forbids = Vec::from_iter(diagnostics.reason().filter(|_| is_denial).cloned());
        if !erred.is_empty() {
            let remark = "A policy failed while it was evaluated, which counts as a denial.";
            self.remarks.insert(remark.into());
        } else if forbids.is_empty() {
            let what = match resource.type_name().basename() {
                "Resource" | "Class" => "one of its resources".to_owned(),
                other => format!("the {}", other.to_lowercase()),
            };
            self.remarks.insert(format!("No policy permits `{action}` on {what}."));
        }
        self.refusing.extend(erred.into_iter().chain(forbids));
    }

    /// After any refusal, what permitted the rest does not count.
    pub(super) fn determining(&self) -> &BTreeSet<PolicyId> {
        if self.refusing.is_empty() && self.remarks.is_empty() {
            &self.permitting
        } else {
            &self.refusing
        }
    }
}

impl Grounds {
    /// `sources` are those that `compiled` was made from.
    pub(crate) fn of(
        compiled: &Compiled,
        sources: &Sources,
        caller: &Identity,
        access: &Access,
        disclose: bool,
    ) -> Self {
        let mut trail = Trail::default();
        if let Some(mut principal) = Principal::new(compiled, caller)
            && let Ok(parts) = cedar::parts(&mut principal, access, disclose)
        {
            cedar::ask(compiled, parts, access, Some(&mut trail));
        }
        let rule = |id| Rule::of(compiled, sources, id);
        let mut rules: Vec<_> = trail.determining().iter().filter_map(rule).collect();
        rules.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
        let remarks = Vec::from_iter(trail.remarks);
        Self { rules, remark: (!remarks.is_empty()).then(|| remarks.join(" ")) }
    }
}

impl Rule {
    pub(super) fn of(compiled: &Compiled, sources: &Sources, id: &PolicyId) -> Option<Self> {
        let mark = compiled.marks.policy(id);
        let policy = mark.or_else(|| compiled.policies.all.policies.policy(id))?;
        let name: &str = id.as_ref();
        let (file, text) = (name.rsplit_once('#')?.0, policy.to_string());
        let effect = match policy.effect() {
            _ if mark.is_some() => "approval",
            Effect::Permit => "permit",
            Effect::Forbid => "forbid",
        };
        let line = line_of(sources.policies.get(file)?, &text);
        Some(Self { file: file.into(), line, effect, text })
    }
}

pub(super) fn line_of(source: &str, policy: &str) -> Option<usize> {
    Some(1 + source.get(..offset_of(source, policy)?)?.matches('\n').count())
}

/// Cedar keeps a policy's text as it was written, but does not give out where it stood.
pub(super) fn offset_of(source: &str, policy: &str) -> Option<usize> {
    let mut before = source.match_indices(policy).filter_map(|(at, _)| source.get(..at));
    before.find(|text| !text.rsplit('\n').next().unwrap_or_default().contains("//")).map(str::len)
}
