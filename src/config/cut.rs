//! Telling a config that has lost its end, since what is left of one often loads.

use toml::de::{DeTable, DeValue};

use super::{Egress, Isolation, Processes, Settings};

/// A last line by which a file says that it is whole.
const END: &str = "# end";
/// Keys of the top level or of an upstream, without which no more is allowed. The last of the
/// `egress` keys is a fence, which [`Settings::drops_fence`] looks after.
const PERMISSIVE: [&str; 15] = [
    "allowed_hosts",
    "allowed_origins",
    "egress",
    "egress_always",
    "egress_private",
    "idle_time",
    "keeps_tenants_apart",
    "mode",
    "not_folders",
    "pass_headers",
    "public",
    "show_stderr",
    "timeout",
    "trust_annotations",
    "warm_processes",
];

/// The path of each line's key, in the file's order.
#[derive(Default)]
pub(super) struct Outline {
    keys: Vec<Vec<String>>,
    is_marked_whole: bool,
}

impl Outline {
    pub(super) fn of(table: &DeTable<'_>, text: &str) -> Self {
        let mut keys = Vec::new();
        add_table(table, &[], text, &mut keys);
        keys.sort();
        let last = text.trim_end().lines().next_back().unwrap_or_default();
        Self {
            keys: keys.into_iter().map(|(_, path)| path).collect(),
            is_marked_whole: last.trim().eq_ignore_ascii_case(END),
        }
    }
}

/// The problem, if `next` stops before the last keys of `settings` and may allow more for it.
pub(crate) fn is_cut_to(settings: &Settings, next: &Settings) -> Option<String> {
    let ends_anew = next.outline.keys.last().is_some_and(|last| !has(settings, last));
    if next.outline.is_marked_whole || ends_anew {
        return None;
    }
    let lost = settings.outline.keys.iter().rev().take_while(|key| !has(next, key));
    let key = lost.filter(|key| !allows_less_without(next, key)).last()?.join(".");
    Some(format!(
        "the file ends before `{key}`, so it may be half saved; if you meant to remove that key, \
         end the file with the line `{END}`"
    ))
}

impl Settings {
    /// The problem, if this file lacks the key of a fence that the program of the upstream `name` has
    /// had. Such a key may have stood behind whatever the file now ends with.
    pub(crate) fn drops_fence(&self, name: &str, old: &Processes) -> Option<String> {
        let new = self.upstreams.get(name)?.processes.as_ref()?;
        // A sandbox with permits has an empty list that nobody wrote.
        let had_list =
            old.egress.as_ref().is_some_and(|own| !old.sandbox || *own != Egress::default());
        let fences = [
            ("sandbox", old.sandbox && !new.sandbox),
            ("isolation", old.isolation == Isolation::Call && new.isolation != Isolation::Call),
            ("permits", old.permits && !new.permits),
            // A sandbox without a list has no network at all.
            ("egress", had_list && new.egress.is_none() && !new.sandbox),
        ];
        let is_written = |key: &str| has(self, &["upstreams", name, key].map(String::from));
        let (key, _) = fences.into_iter().find(|(key, is_gone)| *is_gone && !is_written(key))?;
        (!self.outline.is_marked_whole).then(|| {
            format!(
                "`upstreams.{name}.{key}` is gone, so the file may be half saved; if you meant to \
             remove that fence, end the file with the line `{END}`"
            )
        })
    }
}

fn allows_less_without(settings: &Settings, key: &[String]) -> bool {
    let is_gone = |depth| key.get(..depth).is_some_and(|table| !has(settings, table));
    match key.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        ["upstreams" | "issuers" | "operators", ..] if is_gone(2) => true,
        ["upstreams", _, "tenants", ..] => !is_gone(3) && is_gone(4),
        ["upstreams", name, kind @ ("tools" | "prompts" | "methods"), tool, ..] => {
            let Some(upstream) = settings.upstreams.get(*name) else { return true };
            let tables = match *kind {
                "tools" => &upstream.tools,
                "prompts" => &upstream.prompts,
                _ => &upstream.methods,
            };
            let is_glob = |text: &str| text.contains(['*', '?']);
            // Its tools may fall to a looser table.
            let has_heir = tables.table(tool).is_some()
                || (is_glob(tool) && tables.rules().any(|(other, _)| is_glob(other)));
            is_gone(4) && !has_heir && !(*kind == "prompts" && tables.is_empty())
        }
        ["upstreams", _, key] | [key] => PERMISSIVE.contains(key),
        _ => false,
    }
}

fn has(settings: &Settings, key: &[String]) -> bool {
    let found = key.iter().try_fold(&settings.written, |within, step| match within.as_array() {
        Some(items) => items.get(step.parse::<usize>().ok()?),
        None => within.get(step),
    });
    found.is_some()
}

type Found = Vec<(usize, Vec<String>)>;

fn add_table(table: &DeTable<'_>, path: &[String], text: &str, found: &mut Found) {
    for (key, value) in table.iter() {
        add(value, &[path, &[key.get_ref().to_string()]].concat(), text, found);
    }
}

/// A file cannot stop within an inline table or a list, so each counts as one.
fn add(value: &toml::Spanned<DeValue<'_>>, path: &[String], text: &str, found: &mut Found) {
    let is_open = |value: &toml::Spanned<DeValue<'_>>| {
        value.get_ref().is_table() && text.as_bytes().get(value.span().start) != Some(&b'{')
    };
    match value.get_ref() {
        DeValue::Table(table) if is_open(value) && !table.is_empty() => {
            add_table(table, path, text, found);
        }
        DeValue::Array(items) if items.iter().any(is_open) => {
            for (at, item) in items.iter().enumerate() {
                add(item, &[path, &[at.to_string()]].concat(), text, found);
            }
        }
        _ => found.push((value.span().start, path.to_vec())),
    }
}
