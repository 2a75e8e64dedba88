//! Finding what Cedar accepts but no call can match, so that a rule which loads also holds.

use std::path::Path;

use serde_json::Value;
use uuid::Uuid;

use super::{
    syntax::{self, Comparison},
    vocabulary::{Form, IdKind, Vocabulary},
};
use crate::{
    config::{Identifier, Issuer},
    lease::{Effect, Identity, Resource},
    target::{ANY, Pattern, Resolver, tidy},
};

const OF_PRINCIPAL: &[&str] =
    &["issuer", "name", "tenant", "agent", "purpose", "session", "groups", "scopes"];
const OF_RESOURCE: &[&str] = &["name", "class", "id"];
const OF_CONTEXT: &[&str] = &["upstream", "tool", "effect", "facts", "recently_read"];

pub(super) struct Finding {
    /// Otherwise it names something that is merely absent now, which must not hold up an edit.
    pub(super) is_error: bool,
    /// What to look for in the file.
    pub(super) word: String,
    pub(super) problem: String,
}

/// `restricts` is set for a `forbid` or an approval.
pub(super) fn check_policy(
    vocabulary: &Vocabulary,
    policy: &Value,
    restricts: bool,
) -> Vec<Finding> {
    let classes = syntax::classes(policy);
    let check = |node: &Value| match syntax::entity(node) {
        Some((kind, id)) => check_entity(vocabulary, kind, id, restricts),
        None => (node.get("has").and_then(|test| check_has(vocabulary, test)))
            .or_else(|| check_equality(vocabulary, node, restricts)),
    };
    let tests = syntax::nodes(policy).filter_map(syntax::comparison);
    let texts = tests.flat_map(|test| {
        Vec::from_iter(
            test.texts.iter().filter_map(|text| check_text(vocabulary, &test, text, &classes)),
        )
    });
    syntax::nodes(policy).filter_map(check).chain(texts).collect()
}

pub(super) fn check_entity(
    vocabulary: &Vocabulary,
    kind: &str,
    id: &str,
    restricts: bool,
) -> Option<Finding> {
    let (is_error, problem) = match kind {
        "User" => match id.split_once('#') {
            None | Some(("", _) | (_, "")) => {
                (true, r#"write a user as "ISSUER#NAME"; a key's issuer is `leasegate`"#.into())
            }
            Some((issuer, _)) if has_issuer(vocabulary, issuer) => return None,
            Some((issuer, _)) if has_issuer(vocabulary, &other_spelling(issuer)) => {
                (true, format!("write its issuer as {:?}", other_spelling(issuer)))
            }
            Some(_) => (false, "the config has no such issuer".into()),
        },
        "Tool" | "Prompt" if id.contains('*') => {
            (true, r#"`*` is no wildcard here; test `resource.name like "…"`"#.into())
        }
        "Tool" if !has_tool(vocabulary, id) => (false, "no tool table matches it".into()),
        "Upstream" if !vocabulary.tables.contains_key(id) => {
            (false, "the config has no such upstream".into())
        }
        "Class" if !Identifier::is_valid(id) => {
            (true, r#"write a class's name alone, or `Resource::"CLASS:ID"`"#.into())
        }
        "Class" if !has_class(vocabulary, id) => (false, "no tool table has that class".into()),
        "Resource" => check_resource(vocabulary, id, restricts)?,
        _ => return None,
    };
    // A warning goes to the log at every load, and the log names no person or resource.
    let problem = match kind {
        "User" | "Resource" if !is_error => format!("this {kind} matches nothing: {problem}"),
        _ => format!("{kind}::{id:?} matches nothing: {problem}"),
    };
    Some(Finding { is_error, word: format!("{id}\""), problem })
}

fn check_resource(vocabulary: &Vocabulary, name: &str, restricts: bool) -> Option<(bool, String)> {
    let parts =
        name.split_once(':').filter(|(class, id)| Identifier::is_valid(class) && !id.is_empty());
    let Some((class, id)) = parts else {
        return Some((true, r#"write a resource as "CLASS:ID""#.into()));
    };
    let forms = vocabulary.classes.get(class).into_iter().flatten();
    if id.ends_with('*') || (id.contains('*') && forms.clone().any(|own| own.is_path(id))) {
        let remedy = r#"`*` is no wildcard here; write `resource in` a folder, or test `resource.id like "…"`"#;
        return Some((true, remedy.into()));
    }
    if !has_class(vocabulary, class) {
        return Some(if id.starts_with("//") {
            (true, format!("write an MCP resource as \"resource:{name}\""))
        } else {
            (false, format!("no tool table has the class `{class}`"))
        });
    }
    if class == Resource::URI {
        return None;
    }
    // One form that it fits is enough.
    let faults: Option<Vec<_>> = forms.map(|form| misfit(*form, id, restricts)).collect();
    faults?.into_iter().min()
}

/// Cedar takes `has` of an attribute that cannot exist for a plain `false`.
fn check_has(vocabulary: &Vocabulary, test: &Value) -> Option<Finding> {
    let mut path = syntax::path(test.get("left")?)?;
    path.extend(
        syntax::nodes(test.get("attr")?).filter_map(Value::as_str).collect::<Vec<_>>().iter().rev(),
    );
    let (name, known) = match *path.as_slice() {
        ["context", "facts", name, ..] if !vocabulary.facts.contains_key(name) => {
            let problem = format!(
                "no tool table declares the fact `{name}`; correct the name, or add it under `facts`"
            );
            return Some(Finding { is_error: true, word: name.into(), problem });
        }
        ["context", name, ..] => (name, OF_CONTEXT),
        ["principal", name, ..] => (name, OF_PRINCIPAL),
        ["resource", name, ..] => (name, OF_RESOURCE),
        _ => return None,
    };
    (!known.contains(&name)).then(|| Finding {
        is_error: true,
        word: name.into(),
        problem: format!("there is no attribute `{name}` here; write one of {}", known.join(", ")),
    })
}

/// One of the texts in `test`. `classes` are those that its rule tests for.
fn check_text(
    vocabulary: &Vocabulary,
    test: &Comparison<'_>,
    text: &str,
    classes: &[String],
) -> Option<Finding> {
    let absent = |is_there: bool, problem: &str| (!is_there).then(|| (false, problem.to_owned()));
    let (is_error, problem) = match *test.attribute {
        ["resource", "id"] if !test.is_pattern && (text.ends_with('*') || text.contains("/*")) => {
            (true, "`*` is a wildcard only after `like`".into())
        }
        ["resource", "id"] => check_id(vocabulary, text, classes)?,
        ["context", "effect"]
            if Effect::Publish.up_to().all(|own| !Pattern::new(text).matches(own.as_str())) =>
        {
            (true, r#"write "read", "write" or "publish""#.into())
        }
        _ if test.is_pattern => return None,
        ["context", "facts", _]
            if Uuid::try_parse(text)
                .is_ok_and(|own| text.contains('-') && own.to_string() != text) =>
        {
            let problem =
                "a caller may send this UUID in lower case; write it in lower case".into();
            return Some(Finding { is_error: false, word: text.into(), problem });
        }
        ["context", "tool" | "upstream"] | ["resource", "name" | "class"] if text.contains('*') => {
            (true, "`*` is a wildcard only after `like`".into())
        }
        ["context", "tool"] => absent(has_tool(vocabulary, text), "no tool table matches it")?,
        ["context", "upstream"] => {
            absent(vocabulary.tables.contains_key(text), "the config has no such upstream")?
        }
        ["resource", "class"] | ["context", "recently_read"] if !Identifier::is_valid(text) => {
            (true, "write a class's name alone".into())
        }
        ["context", "recently_read"] if text == Resource::PROMPT => return None,
        ["resource", "class"] | ["context", "recently_read"] => {
            absent(has_class(vocabulary, text), "no tool table has that class")?
        }
        ["principal", "issuer"]
            if !has_issuer(vocabulary, text) && has_issuer(vocabulary, &other_spelling(text)) =>
        {
            (true, format!("write {:?}", other_spelling(text)))
        }
        ["principal", "issuer"] => {
            absent(has_issuer(vocabulary, text), "the config has no such issuer")?
        }
        ["principal", "name"]
            if text.split_once('#').is_some_and(|(own, _)| has_issuer(vocabulary, own)) =>
        {
            (true, "leave the issuer out, and test `principal.issuer`".into())
        }
        _ => return None,
    };
    let (attribute, word) = (test.attribute.join("."), text.replace(ANY, "*"));
    // A warning goes to the log, which names no resource.
    let problem = if attribute == "resource.id" && !is_error {
        format!("this test of `{attribute}` matches nothing: {problem}")
    } else {
        format!("{word:?} matches no `{attribute}`: {problem}")
    };
    Some(Finding { is_error, word: format!("\"{word}"), problem })
}

fn check_id(vocabulary: &Vocabulary, text: &str, classes: &[String]) -> Option<(bool, String)> {
    let head = text.split(ANY).next()?;
    // `resource.id` is the id alone, though an entity's name begins with its class.
    if let Some((class, id)) = head.split_once(':')
        && let Some(forms) = vocabulary.classes.get(class)
        && !id.starts_with("//")
        && !(id.is_empty() && forms.iter().any(|own| own.kind != IdKind::Plain))
    {
        return Some((true, format!("leave `{class}:` out, and test `resource.class`")));
    }
    // It may be an MCP resource's URI, or the beginning of one.
    let is_scheme = |own: &str| own.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
    let scheme = head.split_once(':').map(|(own, _)| own).or((head != text).then_some(head));
    if scheme.is_some_and(is_scheme)
        || !classes.iter().all(|own| vocabulary.classes.contains_key(own))
    {
        return None;
    }
    let all = vocabulary
        .classes
        .iter()
        .filter(|(class, _)| classes.is_empty() || classes.contains(class));
    let sample = text.replace(ANY, "x");
    // A bare word may be the id of a class that has gone.
    let is_error = text.contains(['/', '.']) || !classes.is_empty();
    // A pattern has no one right spelling, and a warning's would go to the log.
    let may_spell = is_error && text == head;
    let fault = |form: &Form| match misfit(*form, &sample, true) {
        None if form.is_path(text) && text.len() > 1 && text.ends_with('/') => {
            Some("leave the final slash out".into())
        }
        Some((_, problem)) if !may_spell && problem.starts_with("write its id") => {
            Some("write it without `.`, `..` or `//`, and in the case that its table has".into())
        }
        found => found.map(|(_, problem)| problem),
    };
    let faults: Option<Vec<String>> = all.flat_map(|(_, forms)| forms).map(fault).collect();
    Some((is_error, faults?.into_iter().min()?))
}

/// Only `in` finds what is in a folder, or a folder that is written with its final slash.
fn check_equality(vocabulary: &Vocabulary, node: &Value, restricts: bool) -> Option<Finding> {
    let in_scope = || if node.get("op")? == "==" { node.get("entity") } else { None };
    let (kind, name) = syntax::entity(node.pointer("/==/right/Value/__entity").or_else(in_scope)?)?;
    if kind != "Resource" {
        return None;
    }
    let (class, id) = name.split_once(':')?;
    let forms = vocabulary.classes.get(class).filter(|forms| !forms.is_empty())?;
    let is_error = id.len() > 1 && id.ends_with('/') && forms.iter().all(|form| form.is_path(id));
    let is_folder =
        || forms.iter().any(|form| form.local && form.is_path(id)) && Path::new(id).is_dir();
    let problem = if is_error {
        format!("no resource is equal to {name:?}; write `resource in` for a folder")
    } else if restricts && is_folder() {
        "`==` covers this folder and nothing in it; write `resource in`".into()
    } else {
        return None;
    };
    Some(Finding { is_error, word: format!("{name}\""), problem })
}

fn has_issuer(vocabulary: &Vocabulary, name: &str) -> bool {
    name == Identity::KEY_ISSUER || Issuer::named(&vocabulary.issuers, name).is_some()
}

fn has_tool(vocabulary: &Vocabulary, name: &str) -> bool {
    let has = |[tools, methods]: &[crate::config::Tools; 2]| {
        tools.rule(name).is_some() || methods.table(name).is_some()
    };
    vocabulary.tables.values().any(has)
}

fn has_class(vocabulary: &Vocabulary, name: &str) -> bool {
    name == Resource::URI || vocabulary.classes.contains_key(name)
}

/// Why no id of this form is `id`, and whether that is an error.
fn misfit(form: Form, id: &str, restricts: bool) -> Option<(bool, String)> {
    let cased = |id: String| if form.lower { id.to_lowercase() } else { id };
    let path = Path::new(id);
    let right = match form.kind {
        IdKind::Plain => id.to_owned(),
        IdKind::Url if !(form.local && path.is_absolute()) => {
            match (Resolver { is_url: true, ..Resolver::default() }).resolve(id) {
                Some(resolved) => resolved.form,
                None => return Some((true, "write the whole URL, with its scheme".into())),
            }
        }
        IdKind::RelativePath if path.is_absolute() => {
            return Some((
                true,
                "write a relative path, because the tool table's `base` is relative".into(),
            ));
        }
        IdKind::Path if path.is_relative() => {
            return Some((true, "write the absolute path, without links".into()));
        }
        _ if id == "." => id.to_owned(),
        _ => spelled_like(&tidy(path), id),
    };
    let right = cased(right);
    if right != id {
        return Some((true, format!("write its id as {right:?}")));
    }
    // What restricts a link restricts its target too.
    if restricts || !form.local || path.is_relative() {
        return None;
    }
    let resolver = Resolver { local: true, ..Resolver::default() };
    let real = cased(spelled_like(Path::new(&resolver.resolve(id)?.form), id));
    (real != id)
        .then(|| (false, "calls are permitted by their real path; write it without links".into()))
}

/// A folder may be written with its final slash.
fn spelled_like(path: &Path, written: &str) -> String {
    let slash = if written.ends_with('/') && path != Path::new("/") { "/" } else { "" };
    format!("{}{slash}", path.display())
}

fn other_spelling(issuer: &str) -> String {
    issuer.strip_suffix('/').map_or_else(|| format!("{issuer}/"), String::from)
}
