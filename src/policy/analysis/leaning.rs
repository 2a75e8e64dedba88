//! Rules for a call whose arguments are not known yet. Each test of an unknown is settled one way,
//! so that the ordinary decision gives the best or the worst that the call can get.
//!
//! Cedar's partial evaluation stops at the first unknown of a condition, and so cannot tell that
//! `context.facts.amount < 100 && principal in Group::"x"` allows nothing outside the group.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use crate::policy::syntax;

/// It stands in an id or a name for any text that no rule spells out.
pub(crate) const OPEN: char = '\u{3}';

/// What a verdict depends on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unknown {
    /// Which resource the call names.
    Resource,
    /// The other arguments that policy sees.
    Facts,
    /// Which of the tools that match a pattern is called.
    Name,
    /// What the caller has read lately.
    RecentReads,
    /// Whether the server says that the tool only reads.
    Annotations,
    /// What the outside engine says.
    Engine,
    /// What the person's token says, which the gateway has not seen.
    Token,
}

/// A call has a fact of this name if it may leave out `fact`. No fact's own name has a `?`.
pub(super) fn optional(fact: &str) -> String {
    format!("{fact}?")
}

/// Returns `rule` as it is if the arguments make it apply wherever they can, or with `applies`
/// false, nowhere that they need not.
pub(super) fn leaned(rule: &Value, applies: bool) -> Value {
    let mut rule = rule.clone();
    syntax::settle_tests(&mut rule, applies, |test, outcome| {
        let guards = unknowns(test).into_iter().map(|(_, guard)| guard);
        let guard =
            guards.reduce(|left, right| json!({ "||": { "left": left, "right": right } }))?;
        Some(json!({ "if-then-else": { "if": guard, "then": { "Value": outcome }, "else": test } }))
    });
    rule
}

/// Returns a `permit` that applies wherever `rule` may.
pub(super) fn wherever_possible(rule: &Value) -> Value {
    with(leaned(rule, true), "effect", json!("permit"))
}

/// Returns a `permit` that applies wherever `rule` may for any caller.
pub(super) fn for_anyone(rule: &Value) -> Value {
    let mut rule = wherever_possible(rule);
    syntax::widen_to_anyone(&mut rule);
    rule
}

/// The kinds of unknowns that `rule` tests.
pub(super) fn unknowns_of(rule: &Value) -> Vec<Unknown> {
    let mut found = Vec::new();
    syntax::settle_tests(&mut rule.clone(), true, |test, _| {
        found.extend(unknowns(test).into_iter().map(|(kind, _)| kind));
        None
    });
    found
}

pub(super) fn with(mut rule: Value, key: &str, value: Value) -> Value {
    rule.as_object_mut().map(|members| members.insert(key.into(), value));
    rule
}

/// Each unknown that `test` reads, with the condition under which a call has that unknown.
fn unknowns(test: &Value) -> Vec<(Unknown, Value)> {
    let attribute = |of: &Value, name: &str| json!({ ".": { "left": of, "attr": name } });
    let has = |of: &Value, name: &str| json!({ "has": { "left": of, "attr": name } });
    let is_open = |variable: &str, name: &str| {
        let (of, pattern) =
            (json!({ "Var": variable }), json!(["Wildcard", { "Literal": OPEN }, "Wildcard"]));
        let like = json!({ "like": { "left": attribute(&of, name), "pattern": pattern } });
        json!({ "&&": { "left": has(&of, name), "right": like } })
    };
    let context = json!({ "Var": "context" });
    let facts = attribute(&context, "facts");
    // An open id or name equals no text of a rule, since each of those is asked about by itself.
    let mut operands = test.as_object().into_iter().flat_map(|own| own.values());
    let is_equality =
        operands.any(|own| syntax::comparison(own).is_some_and(|own| !own.is_pattern));

    let of_node = |node: &Value| {
        if let Some(["context", "facts", name]) = syntax::tested_path(node).as_deref() {
            return Some((Unknown::Facts, has(&facts, &optional(name))));
        }
        Some(match syntax::path(node).as_deref() {
            Some(["context", "facts", name]) => (Unknown::Facts, has(&facts, name)),
            Some(["context", "recently_read"]) => {
                let (left, right) = (attribute(&context, "effect"), json!({ "Value": "publish" }));
                (Unknown::RecentReads, json!({ "==": { "left": left, "right": right } }))
            }
            Some(["resource", "id"]) if !is_equality => {
                (Unknown::Resource, is_open("resource", "id"))
            }
            Some([of @ "resource", name @ "name"] | [of @ "context", name @ "tool"])
                if !is_equality =>
            {
                (Unknown::Name, is_open(of, name))
            }
            _ => return None,
        })
    };
    if syntax::is_indirect(test) {
        return vec![(Unknown::Facts, json!({ "Value": true }))];
    }
    syntax::nodes(test).filter_map(of_node).collect()
}
