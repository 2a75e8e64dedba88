//! Writing how a server is reached or started, as TOML. A credential goes to a file of its own.

use std::{
    collections::BTreeMap,
    ops::Range,
    path::{Path, PathBuf},
};

use unicode_normalization::UnicodeNormalization;

use super::{
    client_settings::{self, Servers},
    entry::Server,
    presets::Known,
    references::{References, filled, masked, without_secret_defaults},
};
use crate::{
    cli::init::Preset,
    config::{OwnFiles, Reach, names_credential},
    content::{Scanner, Search},
};

pub(super) struct Values<'a> {
    pub(super) config: &'a Path,
    /// Where programs run unless they say, if that is not the config's folder.
    start: Option<&'a Path>,
    references: References<'a>,
    scanner: Scanner,
    /// The files to write, each with its credential.
    pub(super) secrets: Vec<(PathBuf, String)>,
}

impl<'a> Values<'a> {
    pub(super) fn new(
        config: &'a Path,
        start: Option<&'a Path>,
        references: References<'a>,
    ) -> Self {
        let scanner = Scanner::new(&Default::default(), Vec::new());
        Self { config, start, references, scanner, secrets: Vec::new() }
    }

    /// How many of the servers would serve the gateway's files, were these written here.
    pub(super) fn exposures(self, servers: &Servers) -> usize {
        let config = std::path::absolute(self.config).unwrap_or_default();
        let own = OwnFiles::at(&config);
        let exposes = |server: &&Server| {
            let Ok(env) = self.env(server) else { return false };
            let command =
                Vec::from_iter(self.command(server, &env).iter().map(|word| filled(word)));
            let Some((program, arguments)) = command.split_first() else { return false };
            let env = env
                .iter()
                .map(|(name, own)| (name.clone(), filled(&self.references.in_value(own))));
            let start = self.start_of(server).unwrap_or_else(|| config.with_file_name(""));
            Reach::of(program, arguments, &env.collect(), &start).exposure(&own).is_some()
        };
        servers.values().flatten().filter(exposes).count()
    }

    pub(super) fn table(&mut self, name: &str, server: &Server) -> Result<String, String> {
        let mut text = format!("[upstreams.{name}]\n");
        let (key, members) = match (server.command.is_empty(), &server.url) {
            _ if server.is_sse => {
                return Err(
                    "it speaks the old HTTP+SSE transport; use its Streamable HTTP URL".into()
                );
            }
            (false, None) => {
                let env = self.env(server)?;
                text += &self.program(name, server, &self.command(server, &env));
                ("env", env)
            }
            (true, Some(url)) => {
                let url = self.references.in_value(url);
                text += &format!("url = {}\n", self.value(&format!("{name}-url"), "", url));
                ("headers", server.headers.clone())
            }
            _ => return Err("it needs either `command` or `url`".into()),
        };
        for (member, value) in &members {
            // The gateway sets these itself, as the client would have.
            if key == "headers" && ["accept", "content-type"].contains(&&*member.to_lowercase()) {
                continue;
            }
            let file = format!("{name}-{}", plain(member));
            let value = self.value(&file, member, self.references.in_value(value));
            text += &format!("{key}.{} = {value}\n", quoted(member));
        }
        Ok(text)
    }

    fn program(&mut self, name: &str, server: &Server, command: &[String]) -> String {
        let before = [None].into_iter().chain(command.iter().map(Some));
        let words = command.iter().zip(before).enumerate().map(|(at, (word, before))| {
            let flag = before.filter(|own| own.starts_with('-') && !own.contains('='));
            self.value(&format!("{name}-argument-{at}"), flag.map_or("", |own| own), word.clone())
        });
        let mut text = format!("command = [{}]\n", Vec::from_iter(words).join(", "));
        let start = self.start_of(server);
        text.extend(
            start.iter().map(|start| format!("cwd = {}\n", quoted(&start.to_string_lossy()))),
        );
        let Some(known) = Known::of(command) else { return text };
        // The gateway resolves a relative path from the first root, as the server would.
        if matches!(known.preset, Preset::Filesystem) && !known.arguments.is_empty() {
            let root = |folder: &String| match (folder.strip_prefix('~'), &start) {
                (Some(rest), _) => format!("${{HOME}}{rest}"),
                (None, Some(start)) if !filled(folder).starts_with('/') => {
                    start.join(folder).display().to_string()
                }
                (None, _) => folder.clone(),
            };
            let roots = Vec::from_iter(known.arguments.iter().map(|folder| quoted(&root(folder))));
            text += &format!("roots = [{}]\n", roots.join(", "));
        }
        text + &known.settings()
    }

    fn command(&self, server: &Server, env: &BTreeMap<String, String>) -> Vec<String> {
        server.command.iter().map(|word| self.references.in_argument(word, env)).collect()
    }

    fn start_of(&self, server: &Server) -> Option<PathBuf> {
        server.cwd.as_deref().map(|cwd| self.path(cwd)).or(self.start.map(Into::into))
    }

    /// Returns the server's `env`, laid over what its `envFile` holds.
    fn env(&self, server: &Server) -> Result<BTreeMap<String, String>, String> {
        let file =
            server.env_file.as_deref().map(|file| client_settings::variables(&self.path(file)));
        let mut env = file.transpose()?.unwrap_or_default();
        env.extend(server.env.clone());
        Ok(env)
    }

    fn path(&self, text: &str) -> PathBuf {
        let text = filled(&self.references.in_value(text));
        let in_home = Path::new(&text).strip_prefix("~").ok().zip(std::env::home_dir());
        in_home
            .map_or_else(|| self.references.workspace.join(&text), |(rest, home)| home.join(rest))
    }

    fn value(&mut self, file: &str, name: &str, text: String) -> String {
        let is_credential = |text: &str| {
            let has_secret = !self.scanner.find(text, Search::SECRETS).is_empty();
            names_credential(name) || has_secret || carries_credential(text)
        };
        if text.contains("${") {
            let text = without_secret_defaults(&text, is_credential);
            return quoted(&self.without_literal_secrets(file, &text));
        }
        if text.is_empty() || !is_credential(&text) {
            return quoted(&text);
        }
        quoted(&self.put_away(file, text))
    }

    /// A file cannot hold a reference, so only the credentials beside one go to files.
    fn without_literal_secrets(&mut self, file: &str, text: &str) -> String {
        let (masked, references) = masked(text);
        let mut spans = credential_spans(&masked);
        spans.extend(self.scanner.find(&masked, Search::SECRETS).into_iter().map(|hit| hit.span));
        let within = |all: &[Range<usize>], at: &usize| all.iter().any(|span| span.contains(at));
        let is_secret = |at| within(&spans, &at) && !within(&references, &at);
        let letters = Vec::from_iter(text.char_indices().map(|(at, own)| (is_secret(at), own)));
        let mut written = String::new();
        for part in letters.chunk_by(|a, b| a.0 == b.0) {
            let own = String::from_iter(part.iter().map(|letter| letter.1));
            written +=
                &if matches!(part, [(true, _), ..]) { self.put_away(file, own) } else { own };
        }
        written
    }

    /// Returns the reference to the file.
    fn put_away(&mut self, file: &str, credential: String) -> String {
        let path = format!("secrets/{}-{file}", self.secrets.len() + 1);
        self.secrets.push((self.config.with_file_name(&path), credential));
        format!("${{file:{path}}}")
    }
}

/// Where `text` has a URL's password, or the value of a pair whose name is a credential's.
fn credential_spans(text: &str) -> Vec<Range<usize>> {
    let pairs = text.split(['?', '&', ';', ' ']).filter_map(|part| part.split_once('='));
    let values = pairs.filter(|(name, _)| names_credential(name)).map(|(_, value)| value);
    let passwords = text.split("://").skip(1).filter_map(|rest| {
        let authority = rest.split(['/', '?', ' ']).next()?;
        Some(authority.rsplit_once('@')?.0.split_once(':')?.1)
    });
    let start = |part: &str| part.as_ptr().addr() - text.as_ptr().addr();
    values.chain(passwords).map(|part| start(part)..start(part) + part.len()).collect()
}

/// Whether `text` holds a credential, as `--password=…`, `X-API-Key: …`, `https://host/?api_key=…`
/// and `postgres://user:password@host` do.
fn carries_credential(text: &str) -> bool {
    let pairs = text.split(['?', '&', ';', ' ']).filter_map(|part| part.split_once('='));
    let header = text.split_once(':').filter(|(name, _)| plain(name) == *name);
    pairs.chain(header).any(|(name, value)| names_credential(name) && !value.is_empty())
        || text
            .split('=')
            .any(|part| url::Url::parse(part).is_ok_and(|url| url.password().is_some()))
}

/// A JSON string is a TOML string, but for one control character.
pub(super) fn quoted(text: &str) -> String {
    crate::mcp::quote(text).replace('\u{7f}', "\\u007F")
}

/// A name that fits in a URL and a bare key: "Bücher Café" becomes `Bucher-Cafe`.
pub(super) fn plain(name: &str) -> String {
    let letters: String =
        name.nfkd().filter(|c| !unicode_normalization::char::is_combining_mark(*c)).collect();
    let words = letters
        .split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c))
        .filter(|word| !word.is_empty());
    let joined: String = Vec::from_iter(words).join("-").chars().take(56).collect();
    if joined.is_empty() { "server".into() } else { joined }
}
