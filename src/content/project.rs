//! A tool's result, reduced to what its table lets through.

use serde_json::Value as Tree;

use super::Shape;
use crate::{
    clock::{self, UnixMs},
    config::{Pointer, Projection},
    mcp::{Json, Value, quote},
};

/// Common tokenizers make a token of about this many bytes of English or JSON.
const BYTES_PER_TOKEN: usize = 4;
/// A later time is taken for milliseconds.
const LATEST_SECONDS: f64 = 1e11;

const FAILED: &str = "The tool failed. Its message is not shown, since its result is restricted.";
const CUT: &str = "leasegate: this result was cut short. Ask more narrowly for the rest.";

/// The new result, in which text and structured content say the same. `None` if it does not have
/// the expected shape.
pub(crate) fn project(result: Value<'_>, rules: &Projection, nesting: usize) -> Option<String> {
    let block = |text: &str| format!(r#"{{"type":"text","text":{}}}"#, quote(text));
    // Whatever else the server put there is content that no rule has seen.
    let mut rest: String =
        result.get("resultType").map(|_| r#","resultType":"complete""#).unwrap_or_default().into();
    if let Some(meta) = result.get("_meta") {
        let own = meta.members().filter(|(name, _)| name.starts_with("io.modelcontextprotocol/"));
        let own: Vec<_> =
            own.map(|(name, value)| format!("{}:{}", quote(&name), value.raw())).collect();
        rest += &format!(r#","_meta":{{{}}}"#, own.join(","));
    }
    if result.get("isError").and_then(Value::as_bool) == Some(true) {
        return Some(format!(r#"{{"content":[{}],"isError":true{rest}}}"#, block(FAILED)));
    }
    let structured = result.get("structuredContent").filter(|own| !own.is_null());
    let is_plain = rules.keep.is_none() && rules.drop.is_empty() && rules.items.is_none();
    let (text, is_cut) = match structured {
        Some(document) => reduce(document, rules)?,
        None => {
            let blocks = result.get("content").filter(|own| own.is_array())?.items();
            let texts: Vec<_> = blocks.map(|own| own.text("text")).collect::<Option<_>>()?;
            let text = texts.join("\n");
            if is_plain {
                let end = text.floor_char_boundary(budget(rules));
                (text.get(..end)?.to_owned(), end < text.len())
            } else {
                reduce(Json::parse(text.into(), nesting).ok()?.root(), rules)?
            }
        }
    };
    if structured.is_some() {
        rest += &format!(r#","structuredContent":{text}"#);
    }
    let note = if is_cut { format!(",{}", block(CUT)) } else { String::new() };
    Some(format!(r#"{{"content":[{}{note}]{rest}}}"#, block(&text)))
}

/// Takes from an `outputSchema` the demands that a projection or an empty answer may not meet.
pub(crate) fn loosen(schema: &mut Tree) {
    const DEMANDS: [&str; 6] =
        ["required", "minItems", "minProperties", "maxLength", "pattern", "format"];
    match schema {
        Tree::Object(members) => {
            // Under `properties`, the same names hold schemas.
            members.retain(|name, value| value.is_object() || !DEMANDS.contains(&&**name));
            // With less demanded, several may fit.
            if let Some(choices) = members.remove("oneOf") {
                members.insert("anyOf".into(), choices);
            }
            members.values_mut().for_each(loosen);
        }
        Tree::Array(items) => items.iter_mut().for_each(loosen),
        _ => {}
    }
}

/// With whether anything that the caller may see was left out.
fn reduce(document: Value<'_>, rules: &Projection) -> Option<(String, bool)> {
    let (mut shape, budget, mut is_cut) =
        (Shape::new(rules.keep.as_ref(), &rules.drop), budget(rules), false);
    if let Some(pointer) = &rules.items {
        let list = at(document, pointer).filter(|list| list.is_array())?;
        let mut items = Vec::new();
        for item in list.items() {
            items.extend(passes(item, rules)?.then_some(item));
        }
        // As many whole items are kept as fit, and at least one.
        let counts = Vec::from_iter(1..=items.len().min(rules.max_items.unwrap_or(usize::MAX)));
        let mut fits = |count: &usize| {
            shape.list = Some((list, items.iter().copied().take(*count).collect()));
            shape.write(document).is_some_and(|text| text.len() <= budget)
        };
        let count = if counts.last().is_some_and(&mut fits) {
            counts.len()
        } else {
            counts.partition_point(fits).max(1)
        };
        is_cut = count < items.len();
        items.truncate(count);
        shape.list = Some((list, items));
    }
    let text = shape.write_within(document, budget)?;
    Some((text, is_cut || shape.has_cut.get()))
}

/// `None` if the item does not say what it must. One without an expiry has none.
fn passes(item: Value<'_>, rules: &Projection) -> Option<bool> {
    let mut passes = true;
    if let Some(only) = &rules.only {
        let class = at(item, &only.at)?.as_str()?;
        passes &= only.classes.iter().any(|own| *own == class);
    }
    if let Some(expiry) =
        rules.expires.as_ref().and_then(|own| at(item, own)).filter(|own| !own.is_null())
    {
        passes &= time(expiry)? > clock::now();
    }
    Some(passes)
}

fn time(value: Value<'_>) -> Option<UnixMs> {
    match value.as_f64() {
        Some(number) => {
            Some((if number < LATEST_SECONDS { number * 1000.0 } else { number }) as u64)
        }
        None => Some(
            value
                .as_str()?
                .parse::<jiff::Timestamp>()
                .ok()?
                .as_millisecond()
                .try_into()
                .unwrap_or(0),
        ),
    }
}

/// The pointer `/` stands for the whole.
fn at<'a>(value: Value<'a>, pointer: &Pointer) -> Option<Value<'a>> {
    let step = |value: Value<'a>, step: &String| {
        value.get(step).or_else(|| value.items().nth(step.parse().ok()?))
    };
    pointer.0.iter().filter(|step| !step.is_empty()).try_fold(value, step)
}

fn budget(rules: &Projection) -> usize {
    rules.max_tokens.map_or(usize::MAX, |tokens| tokens * BYTES_PER_TOKEN)
}
