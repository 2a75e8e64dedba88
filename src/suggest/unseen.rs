//! What policy could not see of the calls, because the config does not declare it.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

use super::{
    grant::{Kind, Subject},
    observed::Manner,
    screen::Use,
    text::toml_key,
};
use crate::config::{Settings, Source};

pub(super) const MAX_ROWS: usize = 1000;
const RESOURCES: &str = r#"resources = [{ class = "CLASS", at = "/ARGUMENT" }]"#;
const FACTS: &str = r#"facts = { NAME = { at = "/ARGUMENT", type = "string" } }"#;

/// A tool or prompt whose table tells policy less than it could.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Unseen {
    /// The upstream that was called.
    pub(super) upstream: String,
    kind: Kind,
    /// The name of the tool or the prompt.
    pub(super) tool: String,
    /// How often it was called.
    calls: u64,
    pub(super) lacks: Vec<Lack>,
    /// The config's table in which it has, or needs, a line.
    table: String,
    /// What follows from that and what to add, in words that are the same for similar tools.
    advice: String,
}

/// What the config does not say: anything at all, the effect, or any resource or fact.
#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(super) enum Lack {
    Table,
    Effect,
    Arguments,
}

/// `unlisted` has the calls that were refused for want of a table, by upstream and tool.
pub(super) fn find(
    uses: &[Use<'_>],
    unlisted: &BTreeMap<String, BTreeMap<String, u64>>,
    settings: &Settings,
) -> Vec<Unseen> {
    let mut calls = BTreeMap::<_, u64>::new();
    for own in uses.iter().filter(|own| own.seen.manner != Manner::Completion && own.seen.calls > 0)
    {
        let key = (&*own.seen.example.upstream, own.subject(), own.seen.manner == Manner::Plain);
        *calls.entry(key).or_default() += own.seen.calls;
    }
    for (name, tools) in unlisted {
        let Some(upstream) = settings.upstreams.get(name) else { continue };
        for (tool, count) in tools.iter().filter(|(tool, _)| upstream.tools.rule(tool).is_none()) {
            calls.insert((name.as_str(), Subject::Tool(tool.clone()), false), *count);
        }
    }
    let unseen = |((name, subject, is_plain), calls): ((&str, Subject, bool), u64)| {
        let (upstream, tool, kind) =
            (settings.upstreams.get(name)?, subject.name()?, subject.kind());
        let (tables, key) = match kind {
            Kind::Prompt => (&upstream.prompts, "prompts"),
            _ if is_plain => (&upstream.methods, "methods"),
            _ => (&upstream.tools, "tools"),
        };
        let rule = tables.table(tool).map(|(_, rule)| rule);
        let has_effect = kind == Kind::Prompt
            || upstream.trust_annotations
            || rule.is_some_and(|rule| rule.effect.is_some());
        let has_arguments = rule.is_some_and(|rule| {
            let is_named = |source: &Source| !matches!(source, Source::WholeClass);
            !rule.facts.is_empty() || rule.resources.iter().any(|own| is_named(&own.source))
        });
        let has = [
            (Lack::Table, rule.is_some()),
            (Lack::Effect, has_effect),
            (Lack::Arguments, has_arguments),
        ];
        let mut lacks =
            Vec::from_iter(has.into_iter().filter(|(_, has)| !has).map(|(lack, _)| lack));
        let advice = if rule.is_none() && !tables.is_empty() {
            lacks = vec![Lack::Table];
            "No table matches, so the calls were refused and have no rule. To allow them, add \
             `NAME = { effect = \"read\" }` or \"write\", and observe again."
                .into()
        } else {
            Vec::from_iter(lacks.iter().map(|lack| lack.advice())).join(" ")
        };
        let table = format!("upstreams.{}.{key}", toml_key(name));
        let (upstream, tool) = (name.into(), tool.clone());
        (!lacks.is_empty()).then_some(Unseen { upstream, kind, tool, calls, lacks, table, advice })
    };
    calls.into_iter().filter_map(unseen).collect()
}

impl Lack {
    fn advice(self) -> String {
        match self {
            Self::Table => {
                "There is no table. Once one has a table, those without are refused.".into()
            }
            Self::Effect => "With no `effect` it counts as a write. Add `effect = \"read\"` if it \
                             changes nothing, or else \"write\" or \"publish\"."
                .into(),
            Self::Arguments => format!(
                "No resource or fact is declared, so the rule allows any arguments. Add \
                 `{RESOURCES}`, with `type = \"path\"` for a path, or `{FACTS}`, and observe again."
            ),
        }
    }
}
