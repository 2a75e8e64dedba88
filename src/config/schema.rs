//! The config as JSON Schema, derived from the types that read it. A key's doc comment is its
//! description, so those comments are written for users.

use std::time::Duration;

use schemars::{Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Settings;
use crate::optional::remove_null;

/// It is in draft 7 and has no references, which is what editors for TOML understand best.
pub(crate) fn json_schema() -> Schema {
    SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(RecursiveTransform(tidy))
        .into_generator()
        .into_root_schema_for::<Settings>()
}

fn tidy(schema: &mut Schema) {
    remove_null(schema);
    write_default_as_in_a_file(schema);
    accept_any_case(schema);
    // These name Rust's own number types.
    schema.remove("format");
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
}

/// The derived default is the Rust value, in which an empty one means that the key is absent.
fn write_default_as_in_a_file(schema: &mut Schema) {
    let Some(default) = schema.remove("default") else { return };
    let written = match Duration::deserialize(&default) {
        Ok(time) if time.as_secs() % 86_400 == 0 => json!(format!("{}d", time.as_secs() / 86_400)),
        Ok(time) => json!(humantime::format_duration(time).to_string()),
        Err(_) if [json!(null), json!([]), json!({})].contains(&default) => return,
        Err(_) => default,
    };
    schema.insert("default".into(), written);
}

/// A word is read in any letter case, and after a `${…}` in it is filled in.
fn accept_any_case(schema: &mut Schema) {
    let mut choices = match (schema.remove("oneOf"), schema.remove("enum")) {
        (Some(Value::Array(choices)), _) => choices,
        (_, Some(Value::Array(words))) => words.iter().map(|w| json!({ "const": w })).collect(),
        _ => return,
    };
    let words = choices.iter().filter_map(|choice| choice["const"].as_str());
    let any_case = |word: &str| -> String {
        word.chars().map(|letter| format!("[{letter}{}]", letter.to_ascii_uppercase())).collect()
    };
    let words: Vec<_> = words.map(any_case).collect();
    choices.push(json!({ "type": "string", "pattern": format!(r"^({})$|\$\{{", words.join("|")) }));
    schema.insert("anyOf".into(), choices.into());
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Calls `visit` with the path and the schema of each value, in each form that it can take.
    fn walk<'a>(schema: &'a Value, path: &[&'a str], visit: &mut impl FnMut(&[&str], &Value)) {
        visit(path, schema);
        for choice in schema["anyOf"].as_array().into_iter().flatten() {
            walk(choice, path, visit);
        }
        let keys = schema["properties"].as_object().into_iter().flatten();
        let others = [("[]", &schema["items"]), ("name", &schema["additionalProperties"])];
        for (step, inner) in keys.map(|(key, inner)| (key.as_str(), inner)).chain(others) {
            if inner.is_object() {
                walk(inner, &[path, &[step]].concat(), visit);
            }
        }
    }

    /// Whether a file that has only this value is refused because of the value. Its table may
    /// well be refused, for lacking other keys.
    fn is_refused(path: &[&str], value: &Value) -> bool {
        let key = path.iter().rposition(|step| *step != "[]").unwrap();
        let (mut text, mut table) = ("\n".to_owned(), Vec::new());
        for (at, step) in path[..key].iter().enumerate().filter(|(_, step)| **step != "[]") {
            table.push(*step);
            let (open, close) = if path[at + 1] == "[]" { ("[[", "]]") } else { ("[", "]") };
            text += &format!("{open}{}{close}\n", table.join("."));
        }
        let value = path[key + 1..].iter().fold(value.clone(), |value, _| json!([value]));
        let file = format!("{text}{} = {value}", path[key]);
        toml::from_str::<Settings>(&file).is_err_and(|e| e.span().unwrap().start >= text.len())
    }

    #[test]
    fn each_key_is_described_and_in_the_manual() {
        let mut manual = String::new();
        for page in walkdir::WalkDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/docs")) {
            manual += &std::fs::read_to_string(page.unwrap().path()).unwrap_or_default();
        }
        // Many keys are ordinary words, so only the text between backticks counts.
        let code = manual.split('`').skip(1).step_by(2);
        let words = code.flat_map(|text| text.split(|c: char| !c.is_alphanumeric() && c != '_'));
        let (words, mut count) = (std::collections::HashSet::<_>::from_iter(words), 0);
        walk(json_schema().as_value(), &[], &mut |path, schema| {
            for (key, inner) in schema["properties"].as_object().into_iter().flatten() {
                let is_kind_of_subject = path.ends_with(&["signals", "claims"]);
                assert!(inner["description"].is_string() || is_kind_of_subject, "{path:?} {key}");
                assert!(words.contains(key.as_str()), "the manual lacks {path:?} {key}");
                count += 1;
            }
        });
        assert!(count > 300, "{count}");
    }

    #[test]
    fn the_parser_takes_each_value_that_the_schema_offers_and_none_past_its_bounds() {
        let (mut wrong, mut count) = (Vec::new(), 0);
        walk(json_schema().as_value(), &[], &mut |path, schema| {
            let mut good: Vec<_> = schema["examples"].as_array().cloned().unwrap_or_default();
            match schema["type"].as_str() {
                Some("boolean") => good.push(json!(true)),
                Some("string") if good.is_empty() && schema.get("pattern").is_none() => {
                    let is_word = schema.get("const").is_some() || schema.get("anyOf").is_some();
                    good.extend((!is_word).then(|| json!("text")));
                }
                _ => {}
            }
            good.extend(
                ["const", "default", "minimum", "maximum"]
                    .iter()
                    .flat_map(|k| schema.get(k))
                    .cloned(),
            );
            let past = |bound: &str, step: i64| schema[bound].as_i64().map(|at| json!(at + step));
            let bad = [past("minimum", -1), past("maximum", 1)].into_iter().flatten();
            for (value, is_bad) in
                good.into_iter().map(|v| (v, false)).chain(bad.map(|v| (v, true)))
            {
                let value = match path {
                    // Some parts of a caller are required, and a reference stands for a secret.
                    [_, "bind", _] => continue,
                    _ if value == "${file:secret}" => json!("s".repeat(32)),
                    _ => value,
                };
                count += 1;
                if is_refused(path, &value) != is_bad {
                    wrong.push(format!("{} = {value}", path.join(".")));
                }
            }
            // A reader that takes text would otherwise get the schema of the type that it makes.
            let is_derived_from_rust = schema["properties"].get("secs").is_some();
            assert!(!is_derived_from_rust, "give {path:?} a form");
        });
        assert!(wrong.is_empty(), "{wrong:#?}");
        assert!(count > 400, "{count}");
    }
}
