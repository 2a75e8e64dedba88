//! The paths that one argument or variable of a program may name.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use serde_json::Value;
use url::Url;

/// A flag, a variable or a key that ends in one of these names no folder.
const OTHER_THINGS: [&str; 10] = [
    "address",
    "delimiter",
    "endpoint",
    "host",
    "namespace",
    "route",
    "separator",
    "server",
    "toolsets",
    "vhost",
];

/// An absolute path, which may be a mere word.
pub(super) struct Named {
    pub(super) path: PathBuf,
    /// The text that names the path, as it was written.
    pub(super) text: String,
    pub(super) by: By,
}

#[derive(Clone, PartialEq)]
pub(super) enum By {
    Argument,
    /// The flag that it follows.
    Flag(String),
    Variable(String),
    Roots,
}

impl Named {
    /// What `not_folders` would call it.
    pub(super) fn name(&self) -> Option<&str> {
        match &self.by {
            By::Argument => Some(&self.text),
            By::Flag(name) | By::Variable(name) => Some(name),
            By::Roots => None,
        }
    }

    /// A path may stand alone, after `--flag=`, in a list, in a mount or in JSON.
    pub(super) fn all_in(word: &str, by: &By, start: &Path) -> Vec<Self> {
        let is_other = match by {
            // A longer one may be a switch, such as `--stdio-server`, with a folder after it.
            By::Flag(flag) => {
                flag != "--server" && OTHER_THINGS.contains(&flag.trim_start_matches('-'))
            }
            By::Variable(name) => names_other_thing(name),
            By::Argument | By::Roots => false,
        };
        let named =
            |text: String| Some(Self { path: path_of(&text, start)?, text, by: by.clone() });
        if is_other { Vec::new() } else { texts(word).into_iter().filter_map(named).collect() }
    }

    /// Returns the outer side of each mount, which alone among a container's arguments is a path on
    /// this machine.
    pub(super) fn mounted(arguments: &[&str], start: &Path) -> Vec<Self> {
        let before = [""].into_iter().chain(arguments.iter().copied());
        let sources = arguments.iter().zip(before).flat_map(|(&word, before)| {
            let attached = word.strip_prefix("-v").filter(|rest| !rest.is_empty());
            let (flag, value) = match (attached, word.split_once('=')) {
                (Some(rest), _) => ("-v", rest.trim_start_matches('=')),
                (_, Some(pair)) if word.starts_with('-') => pair,
                _ => (before, word),
            };
            let is_short = flag.starts_with('-') && !flag.starts_with("--");
            let texts: Vec<_> = if flag == "--mount" {
                let pairs =
                    value.split(',').filter_map(|item| item.trim_matches('"').split_once('='));
                let outer =
                    pairs.filter(|(key, _)| matches!(*key, "src" | "source" | "volume-opt"));
                outer.map(|(_, own)| own.trim_start_matches("device=")).collect()
            } else if flag == "--volume" || (is_short && flag.ends_with('v')) {
                // Any other is the name of a volume.
                let is_path = |own: &&str| own.starts_with(['/', '.', '~', '$', '`']);
                value.split_once(':').map(|(outer, _)| outer).into_iter().filter(is_path).collect()
            } else {
                Vec::new()
            };
            texts.into_iter().map(move |text| (flag, text))
        });
        let named = |(flag, text): (&str, &str)| Self {
            path: expand(text, start),
            text: text.into(),
            by: By::Flag(flag.into()),
        };
        sources.map(named).collect()
    }
}

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.by {
            By::Argument => write!(f, "its argument `{}`", self.text),
            By::Flag(flag) => write!(f, "its argument after `{flag}`"),
            By::Variable(name) => write!(f, "its variable `{name}`"),
            By::Roots => f.write_str("`roots`"),
        }
    }
}

/// With the names that a shell or a server has for the home and the working folder.
pub(super) fn expand(path: &str, start: &Path) -> PathBuf {
    let (first, rest) = path.split_once('/').unwrap_or((path, ""));
    let base = match first {
        "~" | "$HOME" | "${HOME}" => std::env::home_dir(),
        "$PWD" | "${PWD}" | "$(pwd)" | "`pwd`" => Some(start.to_owned()),
        _ => None,
    };
    base.map_or_else(|| start.join(path), |base| base.join(rest))
}

fn path_of(text: &str, start: &Path) -> Option<PathBuf> {
    if text.contains("://") {
        Url::parse(text).ok().filter(|url| url.scheme() == "file")?.to_file_path().ok()
    } else {
        Some(expand(text, start))
    }
}

fn texts(word: &str) -> Vec<String> {
    if let Ok(json @ (Value::Array(_) | Value::Object(_))) = serde_json::from_str(word) {
        return texts_in(&json);
    }
    // A script or a pattern is no list, and may well have `/` or `.` between its commas.
    let is_list = !word.contains(['"', '\'', '(', '[', '\n']);
    let is_other =
        |pair: &&str| pair.split_once('=').is_some_and(|(key, _)| names_other_thing(key));
    let items = word.split([',', ';']).filter(|pair| is_list && !is_other(pair));
    let parts =
        items.flat_map(|pair| pair.split('=')).chain([word.trim().trim_matches(['"', '\''])]);
    let paths = parts.map(str::trim).flat_map(|part| {
        part.split(':').filter(move |_| is_list && !part.contains("://")).chain([part])
    });
    paths.filter(|path| !path.is_empty()).map(Into::into).collect()
}

fn texts_in(json: &Value) -> Vec<String> {
    match json {
        Value::String(text) => texts(text),
        Value::Array(items) => items.iter().flat_map(texts_in).collect(),
        Value::Object(members) => members.values().flat_map(texts_in).collect(),
        _ => Vec::new(),
    }
}

fn names_other_thing(name: &str) -> bool {
    let last = name.trim().rsplit(['_', '-']).next().unwrap_or_default();
    OTHER_THINGS.iter().any(|own| own.eq_ignore_ascii_case(last))
}
