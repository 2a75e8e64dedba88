//! Looking into a policy, through Cedar's JSON form of it.

use serde_json::{Value, json};

use crate::target::ANY;

/// `root` and every value inside it.
pub(super) fn nodes(root: &Value) -> impl Iterator<Item = &Value> {
    let mut waiting = vec![root];
    std::iter::from_fn(move || {
        let node = waiting.pop()?;
        waiting.extend(node.as_array().into_iter().flatten());
        waiting.extend(node.as_object().into_iter().flat_map(|members| members.values()));
        Some(node)
    })
}

/// The type and id of an entity that is written out.
pub(super) fn entity(node: &Value) -> Option<(&str, &str)> {
    node.get("type")?.as_str().zip(node.get("id")?.as_str())
}

/// The variable and attributes of an expression such as `context.facts`.
pub(super) fn path(mut node: &Value) -> Option<Vec<&str>> {
    let mut names = Vec::new();
    while let Some(access) = node.get(".") {
        names.push(access.get("attr")?.as_str()?);
        node = access.get("left")?;
    }
    names.push(node.get("Var")?.as_str()?);
    names.reverse();
    Some(names)
}

/// The same for the attribute whose presence `node` tests.
pub(super) fn tested_path(node: &Value) -> Option<Vec<&str>> {
    let test = node.get("has")?;
    let (mut names, attribute) = (path(test.get("left")?)?, test.get("attr")?);
    let steps = attribute.as_array().map_or(std::slice::from_ref(attribute), Vec::as_slice);
    names.extend(steps.iter().filter_map(Value::as_str));
    Some(names)
}

/// Whether `root` reads an attribute of anything but a variable, or the context or its facts as a
/// whole, so that its text does not show what it reads.
pub(super) fn is_indirect(root: &Value) -> bool {
    let is_record =
        |node: &Value| matches!(path(node).as_deref(), Some(["context"] | ["context", "facts"]));
    let accessed = nodes(root).filter_map(|node| node.get(".").or(node.get("has"))?.get("left"));
    let accessed = Vec::from_iter(accessed);
    accessed.iter().any(|own| path(own).is_none())
        || accessed.iter().filter(|own| is_record(own)).count()
            < nodes(root).filter(|own| is_record(own)).count()
}

/// Offers `replace` each test in the conditions of `policy`, with the outcome that makes the policy
/// lean towards applying or, with `applies` false, away from that.
pub(super) fn settle_tests(
    policy: &mut Value,
    applies: bool,
    mut replace: impl FnMut(&Value, bool) -> Option<Value>,
) {
    let clauses = policy.get_mut("conditions").and_then(Value::as_array_mut).into_iter().flatten();
    let mut waiting = Vec::from_iter(clauses.filter_map(|clause| {
        let is_when = clause.get("kind").is_some_and(|kind| kind == "when");
        Some((clause.get_mut("body")?, applies == is_when))
    }));
    while let Some((node, outcome)) = waiting.pop() {
        if let Some(operator) = ["&&", "||", "!"].into_iter().find(|own| node.get(own).is_some()) {
            let operands = node.get_mut(operator).and_then(Value::as_object_mut);
            let operands = operands.into_iter().flat_map(|own| own.values_mut());
            waiting.extend(operands.map(|own| (own, outcome != (operator == "!"))));
        } else if let Some(settled) = replace(node, outcome) {
            *node = settled;
        }
    }
}

/// Makes `policy` apply to every principal wherever it could apply to any.
pub(super) fn widen_to_anyone(policy: &mut Value) {
    policy.get_mut("principal").into_iter().for_each(|scope| *scope = json!({ "op": "All" }));
    let is_principal = |node: &Value| node.get("Var").is_some_and(|name| name == "principal");
    settle_tests(policy, true, |test, outcome| {
        nodes(test).any(is_principal).then(|| json!({ "Value": outcome }))
    });
}

/// A test of an attribute against texts that are written out.
pub(super) struct Comparison<'a> {
    pub(super) attribute: Vec<&'a str>,
    /// A pattern has [`ANY`] for each `*`.
    pub(super) texts: Vec<String>,
    pub(super) is_pattern: bool,
}

/// `node` holds the operands of `==`, `like`, `contains` or the like.
pub(super) fn comparison(node: &Value) -> Option<Comparison<'_>> {
    let left = node.get("left")?;
    if let Some(pattern) = pattern(node) {
        return Some(Comparison { attribute: path(left)?, texts: vec![pattern], is_pattern: true });
    }
    let right = node.get("right")?;
    let (attribute, other) = path(left).zip(Some(right)).or_else(|| path(right).zip(Some(left)))?;
    let items = other
        .get("Set")
        .and_then(Value::as_array)
        .map_or(std::slice::from_ref(other), Vec::as_slice);
    let texts = items.iter().map(|item| item.get("Value")?.as_str().map(String::from));
    Some(Comparison { attribute, texts: texts.collect::<Option<_>>()?, is_pattern: false })
}

pub(super) fn pattern(node: &Value) -> Option<String> {
    let text = |piece: &Value| {
        piece.get("Literal").and_then(Value::as_str).map_or(ANY.into(), String::from)
    };
    Some(node.get("pattern")?.as_array()?.iter().map(text).collect())
}

/// The classes to which a policy is surely kept, as an entity or by `resource.class`.
pub(super) fn classes(policy: &Value) -> Vec<String> {
    let may_exclude = |node: &Value| {
        ["!", "!=", "||", "if-then-else"].iter().any(|key| node.get(key).is_some())
            || node.get("kind").is_some_and(|kind| kind == "unless")
    };
    if nodes(policy).filter(|node| may_exclude(node)).any(|node| !named_classes(node).is_empty()) {
        return Vec::new();
    }
    named_classes(policy)
}

fn named_classes(policy: &Value) -> Vec<String> {
    let tested =
        nodes(policy).filter_map(comparison).filter(|own| own.attribute == ["resource", "class"]);
    let named = nodes(policy).filter_map(entity).filter(|(kind, _)| *kind == "Class");
    tested.flat_map(|own| own.texts).chain(named.map(|(_, class)| class.into())).collect()
}
