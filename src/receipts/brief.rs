//! What a search reads of a line, without building it whole.

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use uuid::Uuid;

use crate::lease::{Checkpoint, Ended, Facts, Step, Verdict};

/// These decisions are on something that belongs to an earlier call.
const LATER_METHODS: [&str; 6] =
    ["(watchdog)", "(keep)", "(commit)", "(egress)", "(nested)", "(input)"];

#[derive(Deserialize)]
pub(super) struct Brief<'a> {
    pub(super) v: u32,
    /// Times of one form sort as text.
    pub(super) time: &'a str,
    #[serde(rename = "type")]
    pub(super) kind: &'a str,
    /// Only a receipt has one.
    pub(super) id: Option<Uuid>,
    pub(super) verdict: Option<Verdict>,
    pub(super) upstream: Option<&'a str>,
    pub(super) method: Option<&'a str>,
    pub(super) tool: Option<Cow<'a, str>>,
    pub(super) facts: Option<Facts>,
    #[serde(default)]
    pub(super) step: Step,
    pub(super) instead_of: Option<Uuid>,
    pub(super) execution: Option<Uuid>,
    continues: Option<Uuid>,
    pub(super) task: Option<Uuid>,
    grant: Option<Uuid>,
    denial: Option<Uuid>,
    #[serde(default)]
    pub(super) subjects: Subjects<'a>,
    #[serde(default)]
    pub(super) resources: Vec<&'a str>,
    pub(super) policy: Option<&'a str>,
    #[serde(borrow)]
    pub(super) question: Option<&'a RawValue>,
    pub(super) list: Option<IgnoredAny>,
    pub(super) event: Option<&'a str>,
    pub(super) about: Option<Uuid>,
    pub(super) operator: Option<&'a str>,
    pub(super) of: Option<Uuid>,
    pub(super) count: Option<u64>,
    #[serde(default)]
    pub(super) calls: Vec<Ended>,
}

#[derive(Default, Deserialize)]
pub(super) struct Subjects<'a> {
    pub(super) session: Option<&'a str>,
    pub(super) principal: Option<&'a str>,
    pub(super) agent: Option<&'a str>,
    pub(super) tenant: Option<&'a str>,
}

impl<'a> Brief<'a> {
    /// A line that does not parse is for `receipts verify` to report.
    pub(super) fn parse(line: &'a [u8]) -> Option<Self> {
        serde_json::from_str(str::from_utf8(line).ok()?).ok()
    }

    /// The id of the call that a decision belongs to.
    pub(super) fn call(&self) -> Option<Uuid> {
        let asker = self.continues.filter(|_| self.method == Some("(input)"));
        self.task.or(asker).or(self.execution)
    }

    /// Whether it is the decision that lets a call go ahead or refuses it.
    pub(super) fn opens_call(&self) -> bool {
        let (Some(method), Some(facts)) = (self.method, self.facts) else { return false };
        // Version 1 has no `step`, and gave each item of a list a receipt of its own.
        let is_later = || {
            let is_item =
                method.ends_with("/list") && (self.tool.is_some() || !self.resources.is_empty());
            is_item || facts.result || facts.checkpoint == Checkpoint::Disclosure
        };
        self.step != Step::Recheck
            && self.task.is_none()
            && !is_later_method(method)
            && !(self.v == 1 && is_later())
    }

    /// Whether a client asked about its task.
    pub(super) fn is_poll(&self) -> bool {
        self.method.is_some_and(|method| method.starts_with("tasks/"))
            && self.step != Step::Recheck
            && self.facts.is_some_and(|facts| !facts.checkpoint.discloses())
    }

    /// Every call, task, approval or other thing that it names by id.
    pub(super) fn ids(&self) -> impl Iterator<Item = Uuid> {
        [self.execution, self.call(), self.about, self.grant, self.denial].into_iter().flatten()
    }
}

pub(super) fn is_later_method(method: &str) -> bool {
    LATER_METHODS.contains(&method)
}
