//! Opening who and what is behind receipts, for an auditor.

use std::{collections::BTreeMap, path::PathBuf};

use serde_json::{Map, Value, json};

use super::{
    Found,
    format::{Asked, StoredItems},
    questions::Questions,
};
use crate::{
    lease::{Fact, Field, Target},
    secret::Secret,
};

/// A list shows at most this much of one receipt's resources or items. Many short lines can refer to
/// one question of 1 MiB.
const LISTED_BYTES: usize = 16 << 10;

/// Holds one segment open, since receipts come in their order.
pub(crate) struct Revealer<'a> {
    secret: &'a Secret,
    open: Option<(PathBuf, Option<Questions>)>,
}

impl<'a> Revealer<'a> {
    pub(crate) fn new(secret: &'a Secret) -> Self {
        Self { secret, open: None }
    }

    /// The names behind `found`, or `None` if they are erased. With `is_cut`, long ones are cut short.
    pub(crate) fn shown(&mut self, found: &Found, is_cut: bool) -> Option<Map<String, Value>> {
        let mut names = self.names(found)?;
        names.retain(|_, value| !value.is_null());
        if is_cut {
            names.values_mut().filter_map(Value::as_array_mut).for_each(cut);
            let facts = names.get_mut("facts").and_then(Value::as_object_mut);
            facts.into_iter().flat_map(Map::values_mut).for_each(cut_fact);
        }
        Some(names.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }

    pub(super) fn asked(&mut self, found: &Found) -> Option<Asked> {
        self.questions(found)?.asked(found.member("seq")?, &found.member("question")?)
    }

    /// The names of a list's items: those that were allowed, and those that were denied.
    fn items(&mut self, found: &Found) -> Option<[(&'static str, Value); 2]> {
        let stored: StoredItems = found.member("items")?;
        let items = self.questions(found)?.items(found.member("seq")?, &stored)?;
        let (mut allowed, mut denied) = (Vec::new(), Vec::new());
        for (item, answers) in items.into_iter().zip(stored.answers()) {
            if let Target::Tool(name) | Target::Prompt(name) | Target::Resource(name) = item.target
            {
                if answers.deny() { &mut denied } else { &mut allowed }.push(name);
            }
        }
        Some([("allowed_items", allowed.into()), ("denied_items", denied.into())])
    }

    pub(super) fn names(&mut self, found: &Found) -> Option<BTreeMap<&'static str, Value>> {
        let named = |(field, name): (Field, &str)| (field.as_str(), json!(name));
        if let Some(Asked { caller, access }) = self.asked(found) {
            let spelled = |(class, id): (&str, Option<&str>)| {
                id.map_or_else(|| class.to_owned(), |id| format!("{class}:{id}"))
            };
            let more = [
                ("purpose", json!(caller.purpose)),
                ("resources", access.parents().map(spelled).collect()),
                ("destination", json!(access.destination)),
                ("facts", facts_of(&access.facts)),
            ];
            let items = self.items(found).into_iter().flatten();
            return Some(caller.names().map(named).chain(more).chain(items).collect());
        }
        let questions = self.questions(found)?;
        let names: Vec<(Field, String)> = questions.open(&found.member::<String>("names")?)?;
        let open = |member| {
            found.member::<String>(member).and_then(|own| questions.open(&own)).unwrap_or_default()
        };
        let more = [
            ("operator", open("operator_name")),
            ("reason", open("reason")),
            ("details", open("details")),
        ];
        Some(names.iter().map(|(field, name)| named((*field, name))).chain(more).collect())
    }

    fn questions(&mut self, Found { segment, .. }: &Found) -> Option<&mut Questions> {
        self.open.take_if(|(path, _)| *path != segment.path);
        let open = || (segment.path.clone(), Questions::of(segment, self.secret));
        self.open.get_or_insert_with(open).1.as_mut()
    }
}

/// A decimal stays text, so that it keeps every digit.
fn facts_of(facts: &BTreeMap<String, Fact>) -> Value {
    let plain = |(name, fact): (&String, &Fact)| {
        let value = match fact {
            Fact::Long(number) => json!(number),
            Fact::Decimal(text) | Fact::String(text) => json!(text),
            Fact::Bool(flag) => json!(flag),
            Fact::Strings(texts) => json!(texts),
            Fact::Unknown => return None,
        };
        Some((name.clone(), value))
    };
    let known = Map::from_iter(facts.iter().filter_map(plain));
    if known.is_empty() { Value::Null } else { known.into() }
}

fn cut_fact(fact: &mut Value) {
    match fact {
        Value::Array(texts) => cut(texts),
        Value::String(text) if text.len() > LISTED_BYTES => {
            *text = format!(
                "{}[cut; explain this receipt]",
                text.split_at(text.floor_char_boundary(LISTED_BYTES)).0
            );
        }
        _ => {}
    }
}

fn cut(resources: &mut Vec<Value>) {
    let mut bytes = 0;
    let fits = resources.iter().take_while(|own| {
        bytes += own.as_str().map_or(0, str::len) + size_of::<Value>();
        bytes <= LISTED_BYTES
    });
    let kept = fits.count();
    let more = resources.split_off(kept).len();
    resources
        .extend((more > 0).then(|| json!(format!("[cut: {more} more; explain this receipt]"))));
    resources.shrink_to_fit();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_resources_are_cut_and_counted() {
        let mut resources = vec![json!("a"), json!("b".repeat(LISTED_BYTES)), json!("c")];
        cut(&mut resources);
        assert_eq!(resources, ["a", "[cut: 2 more; explain this receipt]"]);
    }
}
