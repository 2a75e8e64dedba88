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
        syntax::settle_tests(&mut json, applies, assume);
        worst.add(Policy::from_json(Some(policy.id().clone()), json)?)?;
    }
    Ok(worst)
}

/// Gives a test of groups this `outcome`.
fn assume(test: &Value, outcome: bool) -> Option<Value> {
    // A membership that the entities file gives is known, whatever the token lacks.
    let is_known = test.get("in").is_some() && !outcome;
    (reads_groups(test) || (names_group(test) && !is_known)).then(|| json!({ "Value": outcome }))
}

fn names_group(node: &Value) -> bool {
    syntax::nodes(node).filter_map(syntax::entity).any(|(kind, _)| kind == "Group")
}

fn reads_groups(node: &Value) -> bool {
    syntax::nodes(node).any(|own| own.pointer("/./attr").is_some_and(|name| name == "groups"))
}
