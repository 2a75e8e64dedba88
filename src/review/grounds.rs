//! The rules that a review names: policy's, by their place, and those of the config.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use super::operations::Operation;
use crate::policy::{Analysis, Level, Range, Rule};

pub(super) struct Grounds<'a> {
    policy: &'a Analysis,
    keys: HashMap<usize, Option<Arc<str>>>,
    rules: BTreeMap<Arc<str>, Rule>,
}

impl<'a> Grounds<'a> {
    pub(super) fn new(policy: &'a Analysis) -> Self {
        Self { policy, keys: HashMap::new(), rules: BTreeMap::new() }
    }

    /// `is_waived` says that observe mode lets through what `range` refuses.
    pub(super) fn of(
        &mut self,
        operation: &Operation<'_>,
        range: &Range,
        is_waived: bool,
    ) -> BTreeSet<Arc<str>> {
        let needs_approval = operation.table.approval && range.best > Level::Deny;
        let of_config = [
            (needs_approval, "approval", "approval", "The tool's table has `approval = true`."),
            (is_waived, "observe", "permit", "The upstream has `mode = \"observe\"`."),
            (
                operation.upstream.settings.public,
                "public",
                "permit",
                "The upstream has `public = true`.",
            ),
        ];
        let mut keys = self.of_policy(range);
        for (_, name, effect, text) in of_config.into_iter().filter(|(applies, ..)| *applies) {
            let key = Arc::<str>::from(format!("config: {name}"));
            let rule = || Rule { file: "config".into(), line: None, effect, text: text.into() };
            self.rules.entry(key.clone()).or_insert_with(rule);
            keys.insert(key);
        }
        keys
    }

    /// Returns each rule as `FILE:LINE`.
    pub(super) fn of_policy(&mut self, range: &Range) -> BTreeSet<Arc<str>> {
        let Self { policy, keys, rules } = self;
        let mut find = |number| {
            let rule = policy.rule(number)?;
            let place = format!("{}:{}", rule.file, rule.line.unwrap_or_default());
            // Two rules can begin on one line.
            let mut free =
                (1..).map(|n| if n == 1 { place.clone() } else { format!("{place} ({n})") });
            let key = Arc::<str>::from(free.find(|key| !rules.contains_key(key.as_str()))?);
            rules.insert(key.clone(), rule);
            Some(key)
        };
        let key = |number: &usize| keys.entry(*number).or_insert_with(|| find(*number)).clone();
        range.rules.iter().filter_map(key).collect()
    }

    pub(super) fn into_rules(self) -> BTreeMap<Arc<str>, Rule> {
        self.rules
    }
}
