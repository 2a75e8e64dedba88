//! The few arguments by which an approver tells one request from another in a list.

use schemars::JsonSchema;
use serde::Serialize;

use crate::{
    config::ToolRule,
    mcp::{Json, Value},
};

const MAX_VALUES: usize = 4;
const MAX_CHARACTERS: usize = 60;
/// An object below this depth is shown as one value.
const MAX_DEPTH: usize = 4;

/// One of a call's arguments, in short.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ArgumentSummary")]
pub(super) struct Argument {
    /// The argument's name, with a dot between the names of nested objects.
    name: String,
    /// Its value as JSON text. A name or a value of over 60 characters is cut, and ends with `…`.
    pub(super) value: String,
}

/// Returns the arguments that policy sees, then numbers, then the rest, and how many are left out.
pub(super) fn of(
    arguments: &str,
    rule: Option<&ToolRule>,
    nesting: usize,
) -> (Vec<Argument>, usize) {
    let Ok(json) = Json::parse(arguments.into(), nesting) else { return (Vec::new(), 0) };
    let mut values = Vec::new();
    collect(json.root(), &mut Vec::new(), &mut values);
    let facts = || rule.into_iter().flat_map(|rule| rule.facts.values());
    values.sort_by_key(|(path, value)| (!facts().any(|own| own.at.0 == *path), !value.is_number()));
    let omitted = values.len().saturating_sub(MAX_VALUES);
    let short = |(path, value): (Vec<String>, Value<'_>)| Argument {
        name: cut(&path.join(".")),
        value: cut(value.raw()),
    };
    (values.into_iter().take(MAX_VALUES).map(short).collect(), omitted)
}

fn collect<'a>(value: Value<'a>, path: &mut Vec<String>, all: &mut Vec<(Vec<String>, Value<'a>)>) {
    if !value.is_object() || path.len() == MAX_DEPTH {
        return all.push((path.clone(), value));
    }
    for (name, member) in value.members() {
        // Each value below copies this name, so a long one is cut first.
        path.push(cut(&name));
        collect(member, path, all);
        path.pop();
    }
}

fn cut(text: &str) -> String {
    let mut rest = text.chars();
    let kept = String::from_iter(rest.by_ref().take(MAX_CHARACTERS));
    if rest.next().is_some() { kept + "…" } else { kept }
}
