//! What differs between two policy sets, down to their rules.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use cedar_policy::{Effect, PolicySet};
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};

use super::{compile::APPROVAL, grounds::line_of, loader::Set};
use crate::secret::Digest;

/// A difference lists this many rules of each kind, and counts the rest.
const MAX_LISTED: usize = 200;
const MAX_RULE_BYTES: usize = 4096;
/// The entities file goes by this name, wherever it is.
const ENTITIES: &str = "(entities)";

/// What became of an edit of the policy files.
pub(crate) enum Edit {
    Taken(Loaded),
    Refused(String),
}

/// A set that has come into force.
pub(crate) struct Loaded(pub(super) Arc<Set>);

/// The texts of a set. The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct PolicyTexts {
    hash: Digest,
    files: BTreeMap<String, String>,
}

#[derive(Serialize)]
pub(crate) struct Difference {
    from: Option<Digest>,
    to: Digest,
    files: Vec<ChangedFile>,
    added_count: usize,
    removed_count: usize,
    added: Vec<Entry>,
    removed: Vec<Entry>,
}

#[derive(Serialize)]
struct ChangedFile {
    name: String,
    change: &'static str,
}

/// A rule, or an entity of the entities file.
#[derive(Serialize)]
struct Entry {
    file: String,
    line: Option<usize>,
    effect: &'static str,
    text: String,
    /// This is the same however the entry is laid out.
    #[serde(skip)]
    meaning: String,
}

impl Loaded {
    pub(crate) fn texts(&self) -> PolicyTexts {
        let named = |(name, text): (&String, &String)| {
            (if name.is_empty() { ENTITIES.into() } else { name.clone() }, text.clone())
        };
        let files = self.0.filled.iter().chain(&self.0.without_rules).map(named).collect();
        PolicyTexts { hash: self.0.archived.hash, files }
    }
}

impl PolicyTexts {
    /// Returns `None` if it is the same set. Without an `earlier` one, all of it counts as added.
    pub(crate) fn difference_from(&self, earlier: Option<&Self>) -> Option<Difference> {
        let (from, no_files) = (earlier.map(|own| own.hash), BTreeMap::new());
        if from == Some(self.hash) {
            return None;
        }
        let old_files = earlier.map_or(&no_files, |own| &own.files);
        let (mut files, mut old, mut new) = (Vec::new(), Vec::new(), Vec::new());
        for name in BTreeSet::from_iter(old_files.keys().chain(self.files.keys())) {
            let (was, is) = (old_files.get(name), self.files.get(name));
            let change = match (was, is) {
                _ if was == is => continue,
                (None, _) => "added",
                (_, None) => "removed",
                _ => "changed",
            };
            files.push(ChangedFile { name: name.clone(), change });
            old.extend(was.into_iter().flat_map(|text| entries(name, text)));
            new.extend(is.into_iter().flat_map(|text| entries(name, text)));
        }
        let (were, are) = (meanings(&old), meanings(&new));
        let (added, removed) = (beyond(new, were), beyond(old, are));
        Some(Difference {
            from,
            to: self.hash,
            files,
            added_count: added.len(),
            removed_count: removed.len(),
            added: listed(added, &self.files),
            removed: listed(removed, old_files),
        })
    }
}

/// The text has loaded before, so it parses.
fn entries(file: &str, text: &str) -> Vec<Entry> {
    let entry = |effect, text: String, meaning: Option<Value>| {
        let meaning = meaning.map_or_else(|| text.clone(), |json| json.to_string());
        Entry { file: file.into(), line: None, effect, text, meaning }
    };
    if file == ENTITIES {
        let all: Vec<&RawValue> = serde_json::from_str(text).unwrap_or_default();
        let one = |own: &RawValue| entry("entity", own.get().into(), own.get().parse().ok());
        return all.into_iter().map(one).collect();
    }
    let set: PolicySet = text.parse().unwrap_or_default();
    let rules = set.policies().map(|policy| {
        let effect = match policy.effect() {
            _ if policy.annotation(APPROVAL).is_some() => "approval",
            Effect::Permit => "permit",
            Effect::Forbid => "forbid",
        };
        entry(effect, policy.to_string(), policy.to_json().ok())
    });
    rules.collect()
}

fn meanings(entries: &[Entry]) -> HashMap<String, usize> {
    let mut counts = HashMap::new();
    entries.iter().for_each(|own| *counts.entry(own.meaning.clone()).or_default() += 1);
    counts
}

/// Leaves out one of `entries` for each that the `others` have too, so a rule that moved is no change.
fn beyond(mut entries: Vec<Entry>, mut others: HashMap<String, usize>) -> Vec<Entry> {
    entries.retain(|own| match others.get_mut(&own.meaning) {
        Some(count @ 1..) => {
            *count -= 1;
            false
        }
        _ => true,
    });
    entries
}

/// Finding a line reads its file, so only those that are listed get one.
fn listed(mut entries: Vec<Entry>, files: &BTreeMap<String, String>) -> Vec<Entry> {
    entries.truncate(MAX_LISTED);
    for entry in &mut entries {
        entry.line = files.get(&entry.file).and_then(|source| line_of(source, &entry.text));
        if entry.text.len() > MAX_RULE_BYTES {
            entry.text.truncate(entry.text.floor_char_boundary(MAX_RULE_BYTES));
            entry.text.push('…');
        }
    }
    entries.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
    entries
}
