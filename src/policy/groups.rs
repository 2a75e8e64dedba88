//! Policies for a caller whose groups are unknown: each test of a group goes against the caller.

use cedar_policy::{Policy, PolicySet};
use serde_json::{Value, json};

use super::{entities::Failure, syntax};

/// Each policy that `restricts` applies if it could under any groups, and each other one only if
/// it would under all.
pub(super) fn at_worst(
    set: &PolicySet,
    restricts: impl Fn(&Policy) -> bool,
) -> Result<PolicySet, Failure> {
    let mut worst = PolicySet::new();
    for policy in set.policies() {
        let (mut json, applies) = (policy.to_json()?, restricts(policy));
        if let Some(scope) = json.get_mut("principal").filter(|own| applies && names_group(own)) {
            *scope = json!({ "op": "All" });
        }
        for clause in json.get_mut("conditions").and_then(Value::as_array_mut).into_iter().flatten()
        {
            let is_when = clause.get("kind").is_some_and(|kind| kind == "when");
            clause.get_mut("body").into_iter().for_each(|body| assume(body, applies == is_when));
        }
        worst.add(Policy::from_json(Some(policy.id().clone()), json)?)?;
    }
    Ok(worst)
}

/// Settles each test of groups so that `condition` leans to `outcome`.
fn assume(condition: &mut Value, outcome: bool) {
    let mut waiting = vec![(condition, outcome)];
    while let Some((node, outcome)) = waiting.pop() {
        let operator = node.as_object().and_then(|own| own.keys().next()).cloned();
        match operator.as_deref() {
            Some(operator @ ("&&" | "||" | "!")) => {
                let operands = node.get_mut(operator).and_then(Value::as_object_mut);
                let operands = operands.into_iter().flat_map(|own| own.values_mut());
                waiting.extend(operands.map(|own| (own, outcome != (operator == "!"))));
            }
            // A membership that the entities file gives is known, whatever the token lacks.
            Some("in") if !outcome && !reads_groups(node) => {}
            _ if names_group(node) || reads_groups(node) => *node = json!({ "Value": outcome }),
            _ => {}
        }
    }
}

fn names_group(node: &Value) -> bool {
    syntax::nodes(node).filter_map(syntax::entity).any(|(kind, _)| kind == "Group")
}

fn reads_groups(node: &Value) -> bool {
    syntax::nodes(node).any(|own| own.pointer("/./attr").is_some_and(|name| name == "groups"))
}
