//! The resources and facts that the config names, read from a call's arguments.

use std::collections::BTreeMap;

use super::{
    pointer::{Unreadable, find, spread, text},
    readings::{Readings, is_decodable, other_values},
};
use crate::{
    config::{FactRule, FactType, Piece, Pointer, ResourceRule, Source, ToolRule},
    lease::{Fact, MAX_PARENTS, OtherFacts, Resource},
    mcp::{Ambiguous, Value},
    upstream::{Schema, Types},
};

/// Policy is asked once for each way to read a call's facts.
pub(super) const MAX_FACT_READINGS: usize = 64;

/// An argument that `schema` lacks is read as absent and as sent, since a server may do either.
pub(crate) fn resources(
    rule: &ToolRule,
    arguments: Option<Value<'_>>,
    schema: Option<&Schema>,
) -> Result<Vec<Resource>, Unreadable> {
    let mut resources = Vec::new();
    for own in &rule.resources {
        let Readings { ids, absent } = readings(own, arguments, schema)?;
        resources.extend(ids.into_iter().map(|id| resource(own, id)));
        resources.extend(absent.then(|| Resource::new(&own.class, None)));
    }
    resources.sort_unstable();
    resources.dedup();
    if resources.len() > MAX_PARENTS { Err(Unreadable::Bad) } else { Ok(resources) }
}

/// The resources in those arguments that a user has filled in. A path or a URL is not resolved
/// here, so it stands for its whole class.
pub(super) fn resources_so_far(
    rule: &ToolRule,
    arguments: Option<Value<'_>>,
) -> Result<Vec<Resource>, Ambiguous> {
    let mut resources = Vec::new();
    for own in &rule.resources {
        match readings(own, arguments, None) {
            Err(Unreadable::Ambiguous) => return Err(Ambiguous),
            Err(_) => {}
            Ok(Readings { ids, .. }) if own.resolve.is_none() && ids.len() == 1 => {
                resources.extend(ids.into_iter().map(|id| resource(own, id)));
            }
            Ok(Readings { ids, .. }) => {
                resources.extend(ids.first().map(|_| Resource::new(&own.class, None)))
            }
        }
    }
    Ok(resources)
}

pub(super) fn readings(
    rule: &ResourceRule,
    arguments: Option<Value<'_>>,
    schema: Option<&Schema>,
) -> Result<Readings, Unreadable> {
    let readings = match &rule.source {
        Source::At(pointer) => {
            let (types, is_lacking) = declared(pointer, schema);
            let mut readings = Readings { absent: is_lacking, ids: Vec::new() };
            for value in find(pointer, arguments)? {
                match value {
                    None => readings.absent = true,
                    // The paths inside such a text have not been resolved.
                    Some(value) if rule.resolve.is_some() && is_decodable(value, types) => {
                        return Err(Unreadable::Bad);
                    }
                    Some(value) => readings.add(value, types)?,
                }
            }
            readings
        }
        Source::Template(pieces) => {
            let id = composed(pieces, arguments, schema)?;
            let lacks =
                |piece: &Piece| matches!(piece, Piece::Argument(at) if declared(at, schema).1);
            Readings {
                absent: id.is_none() || pieces.iter().any(lacks),
                ids: id.into_iter().collect(),
            }
        }
        Source::WholeClass => return Ok(Readings { absent: true, ids: Vec::new() }),
    };
    if readings.absent && !rule.optional { Err(Unreadable::Bad) } else { Ok(readings) }
}

pub(crate) fn resource(rule: &ResourceRule, id: String) -> Resource {
    let id = if rule.lower { id.to_lowercase() } else { id };
    let path = rule.resolve.as_ref().is_some_and(|resolve| !resolve.is_url || id.starts_with('/'));
    Resource { path, ..Resource::new(&rule.class, Some(id)) }
}

pub(crate) fn facts(
    rule: &ToolRule,
    arguments: Option<Value<'_>>,
    schema: Option<&Schema>,
) -> Result<(BTreeMap<String, Fact>, OtherFacts), Unreadable> {
    let (mut facts, mut others, mut readings) = (BTreeMap::new(), OtherFacts::new(), 1);
    for (name, rule) in &rule.facts {
        let Some((fact, own)) = self::fact(rule, arguments, schema)? else { continue };
        readings *= 1 + own.len();
        if readings > MAX_FACT_READINGS {
            return Err(Unreadable::Bad);
        }
        others.extend((!own.is_empty()).then(|| (name.0.clone(), own)));
        facts.insert(name.0.clone(), fact);
    }
    Ok((facts, others))
}

/// A fact as it was sent, with what else a server may take it for.
type FactReadings = (Fact, Vec<Option<Fact>>);

/// Returns `None` for an optional fact that is left out.
pub(super) fn fact(
    rule: &FactRule,
    arguments: Option<Value<'_>>,
    schema: Option<&Schema>,
) -> Result<Option<FactReadings>, Unreadable> {
    let (found, (mut types, is_lacking)) = (find(&rule.at, arguments)?, declared(&rule.at, schema));
    // What is decoded from a text may have another type than the fact.
    types.structure |= rule.kind == FactType::Strings;
    if found.iter().flatten().any(|value| is_decodable(*value, types)) {
        return Err(Unreadable::Bad);
    }
    let fact = match (rule.kind, found.as_slice()) {
        (_, [None]) if rule.optional => return Ok(None),
        (FactType::Long, [Some(value)]) => value.as_whole().map(Fact::Long),
        (FactType::Decimal, [Some(value)]) => decimal(value.raw()).map(Fact::Decimal),
        (FactType::String, [Some(value)]) => text(*value).map(Fact::String),
        (FactType::Bool, [Some(value)]) => value.as_bool().map(Fact::Bool),
        (FactType::Strings, found) if found.iter().all(Option::is_some) => {
            let items =
                found.iter().flatten().flat_map(|value| spread(*value)).take(MAX_PARENTS + 1);
            items
                .map(text)
                .collect::<Option<Vec<_>>>()
                .filter(|all| all.len() <= MAX_PARENTS)
                .map(Fact::Strings)
        }
        _ => None,
    };
    if is_lacking && !rule.optional {
        return Err(Unreadable::Bad);
    }
    let fact = fact.ok_or(Unreadable::Bad)?;
    let mut own = Vec::from_iter(other_values(&fact, types).into_iter().map(Some));
    let is_blank = matches!(&fact, Fact::String(text) if text.trim().is_empty());
    own.extend((rule.optional && (is_lacking || is_blank)).then_some(None));
    Ok(Some((fact, own)))
}

/// A handle in an argument that the tool lacks says nothing of what the server will use.
pub(super) fn decoy<'a>(rule: &'a ToolRule, schema: Option<&Schema>) -> Option<&'a Pointer> {
    let required = rule.takes.iter().filter(|takes| !takes.optional);
    required.map(|takes| &takes.at).find(|at| declared(at, schema).1)
}

/// The types of the argument at `pointer`, and whether the tool's schema lacks it.
fn declared(pointer: &Pointer, schema: Option<&Schema>) -> (Types, bool) {
    let types = schema.map_or(Some(Types::ANY), |schema| schema.at(&pointer.0));
    (types.unwrap_or(Types::ANY), types.is_none())
}

/// One part of an id, which must have one reading.
pub(super) fn part(
    pointer: &Pointer,
    arguments: Option<Value<'_>>,
    schema: Option<&Schema>,
) -> Result<Option<String>, Unreadable> {
    let (types, _) = declared(pointer, schema);
    let Some(value) = find(pointer, arguments)?.pop().flatten() else { return Ok(None) };
    let mut readings = Readings::default();
    readings.add(value, types)?;
    if value.is_array() || readings.ids.len() + usize::from(readings.absent) > 1 {
        return Err(Unreadable::Bad);
    }
    Ok(readings.ids.pop())
}

fn composed(
    pieces: &[Piece],
    arguments: Option<Value<'_>>,
    schema: Option<&Schema>,
) -> Result<Option<String>, Unreadable> {
    let (mut whole, mut complete) = (String::new(), true);
    for (at, piece) in pieces.iter().enumerate() {
        match piece {
            Piece::Text(text) => whole += text,
            Piece::Argument(pointer) => {
                match part(pointer, arguments, schema)? {
                    None => complete = false,
                    Some(part) => {
                        // Otherwise `a/b` and `c` would name the same resource as `a` and `b/c`.
                        if let Some([Piece::Text(separator), Piece::Argument(_)]) =
                            pieces.get(at + 1..at + 3)
                            && format!("{part}{separator}").find(separator.as_str())
                                != Some(part.len())
                        {
                            return Err(Unreadable::Bad);
                        }
                        whole += &part;
                    }
                }
            }
        }
    }
    Ok(complete.then_some(whole))
}

/// Cedar's decimals have one to four places. Rounding more away could slip under a limit.
fn decimal(raw: &str) -> Option<String> {
    let (whole, places) = raw.split_once('.').unwrap_or((raw, ""));
    let places = places.trim_end_matches('0');
    let exact = places.len() <= 4 && places.bytes().all(|byte| byte.is_ascii_digit());
    let fits = whole.parse::<i64>().is_ok_and(|whole| whole.unsigned_abs() < 900_000_000_000_000);
    (exact && fits).then(|| format!("{whole}.{places:0<1}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mcp::Json;

    type Reader<T> = fn(&ToolRule, Option<Value<'_>>, Option<&Schema>) -> T;

    fn read<T>(rule: &str, arguments: &str, read: Reader<T>) -> T {
        let arguments = Json::parse(arguments.into(), 8).unwrap();
        read(&toml::from_str(rule).unwrap(), Some(arguments.root()), None)
    }

    #[test]
    fn resources_have_one_reading_or_none() {
        let (at, each) = (r#"at = "/doc""#, r#"at = "/all/*/doc", optional = true"#);
        let repo = r#"id = "{/owner}/{/repo}", case = "lower""#;
        for (source, arguments, expected) in [
            (at, r#"{"doc":"a"}"#, Ok("a")),
            (at, r#"{"doc":["b",7,"b"]}"#, Ok("7 b")),
            (at, r#"{"doc":"a","Doc":"b"}"#, Err(Unreadable::Ambiguous)),
            (at, r#"{}"#, Err(Unreadable::Bad)),
            (at, r#"{"doc":[]}"#, Err(Unreadable::Bad)),
            (at, r#"{"doc":7.0}"#, Err(Unreadable::Bad)),
            (at, r#"{"doc":[["a"]]}"#, Err(Unreadable::Bad)),
            (each, r#"{"all":[{"doc":"a"},{"doc":null}]}"#, Ok("* a")),
            (at, r#"{"doc":" [\"\\u0061\"]"}"#, Ok(r#" ["\u0061"] ["\u0061"] a"#)),
            (at, r#"{"doc":"[draft] a"}"#, Ok("[draft] a")),
            (at, r#"{"doc":"[\"a\",NaN]"}"#, Err(Unreadable::Bad)),
            (at, r#"{"doc":"{\"a\":1,\"a\":2}"}"#, Err(Unreadable::Bad)),
            (at, r#"{"doc":"null"}"#, Err(Unreadable::Bad)),
            (at, r#"{"doc":""}"#, Err(Unreadable::Bad)),
            (at, r#"{"doc":["+07.00","0x1F","1_0","2e1"]}"#, Ok("+07.00 0x1F 10 1_0 20 2e1 31 7")),
            (at, r#"{"doc":9007199254740993}"#, Ok("9007199254740992 9007199254740993")),
            (each, r#"{"all":[{"doc":" "}]}"#, Ok("*")),
            (each, r#"{"all":[{"doc":"[]"}]}"#, Ok("* []")),
            (repo, r#"{"owner":"acme","repo":"[\"a\"]"}"#, Err(Unreadable::Bad)),
            (repo, r#"{"owner":"acme","repo":""}"#, Err(Unreadable::Bad)),
            (each, r#"{"all":[]}"#, Ok("*")),
            (each, r#"{"all":"[{\"doc\":\"a\"}]"}"#, Err(Unreadable::Bad)),
            (repo, r#"{"owner":"Acme","repo":"Web/App"}"#, Ok("acme/web/app")),
            (repo, r#"{"owner":"acme/web","repo":"app"}"#, Err(Unreadable::Bad)),
            (repo, r#"{"owner":"acme"}"#, Err(Unreadable::Bad)),
            ("optional = false", r#"{"doc":"a"}"#, Ok("*")),
        ] {
            let found = read(
                &format!(r#"resources = [{{ class = "c", {source} }}]"#),
                arguments,
                resources,
            );
            let ids = |all: Vec<Resource>| {
                all.into_iter().map(|r| r.id.unwrap_or("*".into())).collect::<Vec<_>>()
            };
            assert_eq!(
                found.map(|all| ids(all).join(" ")),
                expected.map(String::from),
                "{arguments}"
            );
        }
    }

    #[test]
    fn a_path_that_is_a_list_in_a_text_is_refused() {
        let rule = r#"resources = [{ class = "file", at = "/path", type = "path" }]"#;
        assert!(read(rule, r#"{"path":"/srv/[hr]"}"#, resources).is_ok());
        assert_eq!(
            read(rule, r#"{"path":"[\"/srv/hr\"]"}"#, resources).err(),
            Some(Unreadable::Bad)
        );
    }

    #[test]
    fn facts_with_too_many_readings_are_refused() {
        // Each padded text doubles them.
        for (count, is_read) in [(6, true), (7, false)] {
            let rule =
                (0..count).map(|n| format!("facts.f{n} = {{ at = '/f', type = 'string' }}\n"));
            assert_eq!(read(&String::from_iter(rule), r#"{"f":" a"}"#, facts).is_ok(), is_read);
        }
    }

    #[test]
    fn a_fact_is_exact_or_refused() {
        let decimal = |text: &str| Some(Fact::Decimal(text.into()));
        for (kind, value, expected) in [
            ("long", "5", Some(Fact::Long(5))),
            ("long", "30.0", Some(Fact::Long(30))),
            ("long", "3e1", Some(Fact::Long(30))),
            ("long", "30.000000000000000001", None),
            ("long", "9007199254740993.0", None),
            ("long", "1e-400", None),
            ("long", "5.5", None),
            ("long", r#""5""#, None),
            ("long", "9223372036854775808", None),
            ("long", "null", None),
            ("decimal", "5", decimal("5.0")),
            ("decimal", "-0.250000", decimal("-0.25")),
            ("decimal", "100.00001", None),
            ("decimal", "1.5e10", None),
            ("bool", "true", Some(Fact::Bool(true))),
            ("strings", r#"["a"]"#, Some(Fact::Strings(vec!["a".into()]))),
            ("strings", r#"["a",1]"#, None),
            ("strings", r#""[\"a\"]""#, None),
            ("string", r#""null""#, None),
        ] {
            let rule = format!(r#"facts = {{ f = {{ at = "/f", type = "{kind}" }} }}"#);
            let found = read(&rule, &format!(r#"{{"f":{value}}}"#), facts);
            assert_eq!(
                found.ok().and_then(|(mut facts, _)| facts.remove("f")),
                expected,
                "{kind} {value}"
            );
        }
    }
}
