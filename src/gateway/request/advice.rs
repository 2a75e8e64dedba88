//! Saying which argument could not be read: to a model, with how to write it, and in a receipt.

use super::{
    arguments::{self, MAX_FACT_READINGS},
    pointer::{MAX_VALUE_BYTES, find},
};
use crate::{
    config::{FactType, Piece, Pointer, Source, ToolRule},
    lease::MAX_PARENTS,
    mcp::Value,
    upstream::Schema,
};

const AN_ID: &str = "a plain string or a whole number without a decimal point, or a list of them, \
                     and not JSON inside a string";

/// An argument that could not be read.
struct AtFault<'a> {
    pointer: &'a Pointer,
    /// How it must be written.
    form: &'static str,
    /// The limits that a value of that form can still be past.
    limits: &'static str,
}

enum Problem {
    NotTaken,
    Missing,
    TooLong,
    Misshapen,
}

/// Returns `None` if no single argument is at fault.
pub(crate) fn on_arguments(
    rule: &ToolRule,
    given: Option<Value<'_>>,
    schema: Option<&Schema>,
) -> Option<String> {
    let AtFault { pointer, form, .. } = at_fault(rule, given, schema)?;
    let name = pointer.0.join("/");
    Some(match problem(pointer, given, schema) {
        Problem::NotTaken => format!(
            "Not done: the gateway checks the argument `{name}`, which this tool does not take. Tell \
             the user that the gateway's config needs correcting"
        ),
        Problem::Missing => format!(
            "Not done: the argument `{name}` is missing or empty. Give {form}, and call again"
        ),
        Problem::TooLong => format!(
            "Not done: the argument `{name}` has more than 64 KiB. Shorten it, and call again"
        ),
        Problem::Misshapen => {
            format!("Not done: the argument `{name}` must be {form}. Correct it, and call again")
        }
    })
}

/// Says why the arguments cannot be read. It names them as the config does, and shows no value.
pub(super) fn for_receipt(
    rule: &ToolRule,
    given: Option<Value<'_>>,
    schema: Option<&Schema>,
) -> String {
    let decoy = || Some(AtFault { pointer: arguments::decoy(rule, schema)?, form: "", limits: "" });
    let Some(AtFault { pointer, form, limits }) = decoy().or_else(|| at_fault(rule, given, schema))
    else {
        return of_several(rule, given, schema);
    };
    let name = pointer.0.join("/");
    match problem(pointer, given, schema) {
        Problem::NotTaken => {
            format!("The config checks the argument `{name}`, which the tool does not take.")
        }
        Problem::Missing => format!("The argument `{name}` was missing or empty."),
        Problem::TooLong => format!("The argument `{name}` had more than the limit of 64 KiB."),
        Problem::Misshapen => format!("The argument `{name}` must be {form}.{limits}"),
    }
}

/// Each argument can be read by itself, so together they are past a limit or make an ambiguous id.
fn of_several(rule: &ToolRule, given: Option<Value<'_>>, schema: Option<&Schema>) -> String {
    let unread = rule.resources.iter().find(|own| arguments::readings(own, given, schema).is_err());
    if let Some(own) = unread {
        let names = listed(pointers(&own.source));
        format!(
            "One of the arguments {names} held the text that separates them in a resource's id."
        )
    } else if arguments::resources(rule, given, schema).is_err() {
        let names = listed(rule.resources.iter().flat_map(|own| pointers(&own.source)).collect());
        format!("The ids in {names} were more than the limit of {MAX_PARENTS} resources.")
    } else {
        let names = listed(rule.facts.values().map(|own| &own.at).collect());
        format!(
            "A server could read the facts in {names} in more than the limit of \
             {MAX_FACT_READINGS} ways, as when they have white space around them."
        )
    }
}

fn at_fault<'a>(
    rule: &'a ToolRule,
    given: Option<Value<'_>>,
    schema: Option<&Schema>,
) -> Option<AtFault<'a>> {
    if let Some(fact) = rule.facts.values().find(|own| arguments::fact(own, given, schema).is_err())
    {
        return Some(AtFault {
            pointer: &fact.at,
            form: form_of(fact.kind),
            limits: limits_of(fact.kind),
        });
    }
    let own = rule.resources.iter().find(|own| arguments::readings(own, given, schema).is_err())?;
    let mut pointers = pointers(&own.source).into_iter();
    if let Source::At(pointer) = &own.source {
        return Some(AtFault { pointer, form: AN_ID, limits: "" });
    }
    let is_unread = |at: &&Pointer| {
        !matches!(arguments::part(at, given, schema), Ok(Some(_)))
            || schema.is_some_and(|schema| schema.at(&at.0).is_none())
    };
    Some(AtFault { pointer: pointers.find(is_unread)?, form: "one plain string", limits: "" })
}

fn problem(pointer: &Pointer, given: Option<Value<'_>>, schema: Option<&Schema>) -> Problem {
    if schema.is_some_and(|schema| schema.at(&pointer.0).is_none()) {
        Problem::NotTaken
    } else if is_missing(pointer, given) {
        Problem::Missing
    } else if is_too_long(pointer, given) {
        Problem::TooLong
    } else {
        Problem::Misshapen
    }
}

fn pointers(source: &Source) -> Vec<&Pointer> {
    match source {
        Source::At(pointer) => vec![pointer],
        Source::Template(pieces) => Vec::from_iter(pieces.iter().filter_map(|piece| match piece {
            Piece::Argument(at) => Some(at),
            Piece::Text(_) => None,
        })),
        Source::WholeClass => Vec::new(),
    }
}

fn listed(pointers: Vec<&Pointer>) -> String {
    Vec::from_iter(pointers.iter().map(|own| format!("`{}`", own.0.join("/")))).join(", ")
}

fn limits_of(kind: FactType) -> &'static str {
    match kind {
        FactType::Long => " It must fit in 64 bits.",
        FactType::Decimal => " It must be less than 900,000,000,000,000 from zero.",
        FactType::Strings => " The limit is 10000 strings.",
        FactType::String | FactType::Bool => "",
    }
}

fn form_of(kind: FactType) -> &'static str {
    match kind {
        FactType::Long => "a whole number without quotes, such as 30",
        FactType::Decimal => {
            "a number without quotes or an exponent, with at most four decimal places, such as 12.5"
        }
        FactType::String => "a plain string, and not JSON inside a string",
        FactType::Bool => "true or false, without quotes",
        FactType::Strings => "a list of strings, and not a string that holds the list",
    }
}

fn is_missing(pointer: &Pointer, given: Option<Value<'_>>) -> bool {
    let is_empty = |value: Value<'_>| {
        value.raw() == r#""""# || (value.is_array() && value.items().next().is_none())
    };
    find(pointer, given)
        .is_ok_and(|found| found.into_iter().any(|value| value.is_none_or(is_empty)))
}

fn is_too_long(pointer: &Pointer, given: Option<Value<'_>>) -> bool {
    let found = find(pointer, given).into_iter().flatten().flatten();
    let mut texts = found.flat_map(|value| value.items().chain([value])).filter_map(Value::as_str);
    texts.any(|text| text.len() > MAX_VALUE_BYTES)
}
