//! Reading the file: `${…}` references, and errors that name their line.

use std::{
    collections::BTreeMap,
    fmt, fs, io,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};

use super::{Proxy, Settings, content, cut::Outline, overreach, tenancy};
use crate::state::registry;

const APART: &str = "give it another folder, such as a subfolder, or move the config with its state, \
    policies and secrets out of this one, and name the config with --config";

/// A fault in a file that a user wrote.
#[derive(Debug, thiserror::Error)]
pub(crate) struct FileError {
    pub(crate) file: PathBuf,
    pub(crate) line: Option<usize>,
    pub(crate) problem: String,
}

/// Parses and checks a config, as if it lacked the top-level `keys`.
pub(super) fn parse_without(keys: &[&str], text: &str, file: &Path) -> Result<Settings, FileError> {
    let absolute = std::path::absolute(file).map_err(|error| FileError::new(file, error))?;
    let folder = absolute.parent().unwrap_or(&absolute);
    let at = |offset, problem: &str| FileError::at(file, text, offset, problem);
    let toml = |error: toml::de::Error| {
        at(error.span().map(|span| span.start), with_remedy(error.message()))
    };
    let mut table = parse_toml(text, file)?;
    keys.iter().for_each(|key| _ = table.get_mut().remove(*key));
    let mut files = vec![absolute.clone()];
    for (_, value) in table.get_mut().iter_mut() {
        fill_all(value, folder, &mut files)
            .map_err(|(offset, problem)| at(Some(offset), &problem))?;
    }
    let operators = table.get_ref().get("operators").cloned();
    let [store_at, content_at, no_proxy_at] = ["store", "content", "no_proxy"]
        .map(|key| table.get_ref().get(key).map(|own| own.span().start));
    let upstreams = table.get_ref().get("upstreams").and_then(|all| all.get_ref().as_table());
    let upstreams_at: BTreeMap<_, _> = (upstreams.into_iter().flatten())
        .map(|(name, own)| (name.get_ref().to_string(), own.span().start))
        .collect();
    let sinks = table.get_ref().get("sinks").and_then(|all| all.get_ref().as_array());
    let sinks_at = Vec::from_iter(sinks.into_iter().flatten().map(|own| own.span().start));
    let mut settings = Settings::deserialize(Deserializer::from(table.clone())).map_err(toml)?;
    settings.outline = Outline::of(table.get_ref(), text);
    settings.written = Deserialize::deserialize(Deserializer::from(table)).map_err(toml)?;
    if settings.store.is_some() && settings.secret.is_none() {
        let remedy = "replicas share one `secret`; set it at the top of the file";
        return Err(at(store_at, remedy));
    }
    if let Some((number, key, problem)) = super::operators::problem(&settings) {
        let own = operators.as_ref().and_then(|all| all.get_ref().get(number));
        let place = own.map(|own| key.and_then(|key| own.get_ref().get(key)).unwrap_or(own));
        return Err(at(place.map(|own| own.span().start), &problem));
    }
    if let Some(problem) = content::problem(&settings) {
        return Err(at(content_at, problem));
    }
    let proxy = settings.proxy();
    if no_proxy_at.is_some() && !matches!(proxy, Proxy::At(..)) {
        return Err(at(
            no_proxy_at,
            "`no_proxy` goes with a URL as `proxy`; with \"env\", set NO_PROXY",
        ));
    }
    settings.issuers.iter_mut().for_each(|issuer| issuer.proxy = proxy.clone());
    settings.files = files;
    settings.rebase(folder);
    if let Some((number, problem)) = super::sinks::problem(&settings) {
        return Err(at(sinks_at.get(number).copied(), &problem));
    }
    if !settings.upstreams.is_empty() {
        settings.others = registry::others(&settings.state_dir);
    }
    if let Some((name, problem)) =
        tenancy::namesakes(&settings).or_else(|| overreach(&settings, APART))
    {
        return Err(at(upstreams_at.get(name).copied(), &problem));
    }
    Ok(settings)
}

/// Text that was copied from a web page or a chat often holds characters that only look right.
pub(crate) fn parse_toml<'a>(
    text: &'a str,
    file: &Path,
) -> Result<Spanned<DeTable<'a>>, FileError> {
    DeTable::parse(text).map_err(|error| {
        let offset = error.span().map(|span| span.start);
        let fault = FileError::at(file, text, offset, error.message());
        let line = fault.line.and_then(|number| text.lines().nth(number - 1)).unwrap_or_default();
        let problem = line.chars().find_map(|c| match c {
            '\u{a0}' | '\u{202f}' => Some((c, "a no-break space; type a plain space in its place")),
            '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' => {
                Some((c, "an invisible character; delete it"))
            }
            '\u{2018}'..='\u{201f}' => Some((c, "a curly quote; type a straight one in its place")),
            _ => (c.is_whitespace() && !c.is_ascii())
                .then_some((c, "an unusual space; type a plain one")),
        });
        match problem {
            Some((c, what)) => {
                let problem =
                    format!("{}; this line has U+{:04X}, {what}", fault.problem, u32::from(c));
                FileError { problem, ..fault }
            }
            None => fault,
        }
    })
}

impl FileError {
    pub(crate) fn new(file: &Path, problem: impl fmt::Display) -> Self {
        Self { file: file.to_owned(), line: None, problem: problem.to_string() }
    }

    /// A fault at a byte offset of the file's `text`.
    pub(crate) fn at(file: &Path, text: &str, offset: Option<usize>, problem: &str) -> Self {
        let line = offset.map(|at| 1 + text.bytes().take(at).filter(|byte| *byte == b'\n').count());
        Self { line, ..Self::new(file, problem) }
    }
}

impl fmt::Display for FileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(f, "{}{line}: {}", self.file.display(), self.problem)
    }
}

/// A UTF-8 file, without the byte-order mark that some editors put first.
pub(crate) fn read_text(file: &Path) -> io::Result<String> {
    let text = String::from_utf8(fs::read(file)?);
    let text = text.map_err(|_| io::Error::other("it is not UTF-8; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub(crate) fn read_config(file: &Path) -> Result<String, FileError> {
    read_text(file).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => FileError::new(
            file,
            "no such file; go to the gateway's folder, or name its config with --config; for a new \
             gateway, `leasegate init` writes one",
        ),
        _ => FileError::new(file, error),
    })
}

/// Rewords serde's own errors. It quotes a value of the wrong type, which may be a secret.
fn with_remedy(message: &str) -> &str {
    let mistyped = message.strip_prefix("invalid type: ");
    match mistyped.and_then(|rest| rest.rsplit_once(", expected ")) {
        Some((_, "a sequence")) => r#"write a list, such as ["a", "b"], or [[name]] for tables"#,
        Some((_, "a boolean")) => "write true or false, without quotes",
        Some((_, "a string" | "path string")) => "write a string, in quotes",
        Some(_) => r#"write a table, such as { name = "value" }"#,
        None => message,
    }
}

fn fill_all(
    value: &mut Spanned<DeValue<'_>>,
    folder: &Path,
    files: &mut Vec<PathBuf>,
) -> Result<(), (usize, String)> {
    let offset = value.span().start;
    match value.get_mut() {
        DeValue::String(text) => *text = fill(text, folder, files).map_err(|e| (offset, e))?.into(),
        DeValue::Array(items) => {
            items.iter_mut().try_for_each(|item| fill_all(item, folder, files))?
        }
        DeValue::Table(table) => {
            table.iter_mut().try_for_each(|(_, item)| fill_all(item, folder, files))?
        }
        _ => {}
    }
    Ok(())
}

/// Fills in `${VARIABLE}`, `${VARIABLE:-DEFAULT}` and `${file:PATH}`.
/// What they hold is never read for references again.
fn fill(mut text: &str, folder: &Path, files: &mut Vec<PathBuf>) -> Result<String, String> {
    let mut filled = String::new();
    while let Some((before, after)) = text.split_once("${") {
        filled.push_str(before);
        if before.ends_with('$') {
            filled.push('{');
            text = after;
            continue;
        }
        let unclosed = "`${` has no closing `}`; write `$${` for the characters themselves";
        let (name, rest) = after.split_once('}').ok_or(unclosed)?;
        files.extend(name.strip_prefix("file:").map(|path| folder.join(path)));
        filled += &match name.strip_prefix("file:") {
            Some(path) => read_text(&folder.join(path))
                .map(|text| text.trim_end_matches(['\r', '\n']).to_owned())
                .map_err(|error| format!("cannot read `{path}`: {error}"))?,
            // As in a shell, the default also stands in for a variable that is empty.
            None if let Some((name, default)) = name.split_once(":-") => {
                std::env::var(name).ok().filter(|own| !own.is_empty()).unwrap_or(default.into())
            }
            None => std::env::var(name).map_err(|_| {
                format!("the variable `{name}` is not set; set it, or write the value")
            })?,
        };
        text = rest;
    }
    Ok(filled + text)
}
