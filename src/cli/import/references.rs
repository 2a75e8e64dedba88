//! A client's variables, such as `${input:token}`, written as the config's.

use std::{collections::BTreeMap, ops::Range, path::Path, sync::LazyLock};

use regex::{Captures, Regex};

use crate::config::names_credential;

/// It matches `${…}`, opencode's `{env:NAME}`, and Gemini's `$NAME` as a value's last word.
static REFERENCE: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"\$\{([^}]*)\}|\{(env:\w+)\}|(^|\s)\$([A-Z_][A-Z0-9_]*)$").ok());

#[derive(Clone, Copy)]
pub(super) struct References<'a> {
    pub(super) workspace: &'a Path,
    /// The folder of the settings file.
    pub(super) folder: &'a Path,
}

impl References<'_> {
    /// Translates the value of a variable or a header.
    pub(super) fn in_value(self, text: &str) -> String {
        self.translate(text, None)
    }

    /// A program such as mcp-remote fills in the variables of its own `env` itself.
    pub(super) fn in_argument(self, text: &str, env: &BTreeMap<String, String>) -> String {
        self.translate(text, Some(env))
    }

    fn translate(self, text: &str, own_env: Option<&BTreeMap<String, String>>) -> String {
        let Some(reference) = &*REFERENCE else { return text.into() };
        let translate = |found: &Captures<'_>| match (found.get(1).or(found.get(2)), found.get(4)) {
            (Some(inner), _) => self.one(inner.as_str(), own_env),
            (None, Some(name)) if own_env.is_none() => {
                format!("{}${{{}}}", &found[3], name.as_str())
            }
            _ => found[0].to_owned(),
        };
        reference.replace_all(text, translate).into_owned()
    }

    fn one(self, inner: &str, own_env: Option<&BTreeMap<String, String>>) -> String {
        let path = |path: &Path| path.to_string_lossy().replace("${", "$${");
        let is_own = |value: &String| self.in_value(value) != format!("${{{inner}}}");
        let (name, default) = inner.split_once(":-").map_or((inner, None), |(a, b)| (a, Some(b)));
        let name = match name {
            "workspaceFolder" | "workspaceRoot" | "workspacePath" | "CLAUDE_PROJECT_DIR" => {
                return path(self.workspace);
            }
            "workspaceFolderBasename" => {
                return path(self.workspace.file_name().unwrap_or_default().as_ref());
            }
            "CLAUDE_PLUGIN_ROOT" | "extensionPath" => return path(self.folder),
            "pathSeparator" | "/" => return "/".into(),
            "userHome" => "HOME",
            _ if own_env.and_then(|env| env.get(inner)).is_some_and(is_own) => {
                return format!("$${{{inner}}}");
            }
            // What a client would prompt for comes from a variable of that name.
            _ => ["env:", "localEnv:", "input:"]
                .iter()
                .find_map(|kind| name.strip_prefix(kind))
                .unwrap_or(name),
        };
        format!(
            "${{{}{}}}",
            exportable(name),
            default.map(|own| format!(":-{own}")).unwrap_or_default()
        )
    }
}

/// The variables that `text` needs, and that are not set now.
pub(super) fn unset(text: &str) -> Vec<String> {
    let text = text.replace("$${", "");
    let names = text.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    names
        .filter(|name| !name.contains(':') && std::env::var_os(name).is_none())
        .map(Into::into)
        .collect()
}

/// Fills in the variables that are set now.
pub(super) fn filled(text: &str) -> String {
    let Some(reference) = &*REFERENCE else { return text.into() };
    let fill = |found: &Captures<'_>| {
        let inner = found.get(1).map_or("", |own| own.as_str());
        let (name, default) = inner.split_once(":-").unwrap_or((inner, &found[0]));
        std::env::var(name).ok().filter(|own| !own.is_empty()).unwrap_or(default.into())
    };
    reference.replace_all(text, fill).into_owned()
}

/// Removes the defaults from `text` if they make it a credential.
pub(super) fn without_secret_defaults(text: &str, is_credential: impl Fn(&str) -> bool) -> String {
    let Some(reference) = &*REFERENCE else { return text.into() };
    let replace = |by: &dyn Fn(&str, &str) -> Option<String>| {
        reference.replace_all(text, |found: &Captures<'_>| {
            let parts = found.get(1).and_then(|inner| inner.as_str().split_once(":-"));
            parts
                .filter(|(_, default)| !default.is_empty())
                .and_then(|(name, default)| by(name, default))
                .unwrap_or_else(|| found[0].to_owned())
        })
    };
    let is_secret = is_credential(&replace(&|_, default| Some(default.into())));
    replace(&|name, _| (is_secret || names_credential(name)).then(|| format!("${{{name}}}"))).into()
}

/// `text` with a letter for each byte of a reference, and where those are.
pub(super) fn masked(text: &str) -> (String, Vec<Range<usize>>) {
    let Some(reference) = &*REFERENCE else { return (text.into(), Vec::new()) };
    let masked = reference.replace_all(text, |found: &Captures<'_>| "x".repeat(found[0].len()));
    (masked.into(), reference.find_iter(text).map(|found| found.range()).collect())
}

/// `ci-basic-auth` becomes `CI_BASIC_AUTH`, since no shell can export the former.
fn exportable(name: &str) -> String {
    let is_fit = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let prefix =
        if name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') { "" } else { "_" };
    if prefix.is_empty() && name.chars().all(is_fit) {
        return name.into();
    }
    format!("{prefix}{}", name.replace(|c| !is_fit(c), "_").to_uppercase())
}
