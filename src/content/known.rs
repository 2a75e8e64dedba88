//! The credentials that the gateway knows: those in its config, its environment and its state.

use std::{ops::Range, path::Path, sync::LazyLock};

use base64::prelude::*;
use memchr::memmem;
use percent_encoding::percent_decode_str;
use regex::Regex;
use serde_json::Value;

use super::{
    rules::built_in,
    samples::{is_ordinary, is_placeholder, is_token, is_wording},
    urls::begins_with_port,
};
use crate::config::{Settings, credential_candidates, names_credential, read_text};

/// A shorter value would turn up by chance.
const SHORTEST: usize = 8;
/// The minimum length of a part of a value that stands beside `{tenant}`.
const SHORTEST_PART: usize = 16;
/// A shorter number may be an amount or a time in anyone's text.
const SHORTEST_NUMBER: usize = 20;
/// What a value may hold within itself, and so on.
const MAX_DEPTH: usize = 4;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Credential {
    pub(super) text: String,
    /// How many bytes at its start and its end only tell it apart, and stay.
    context: (usize, usize),
    /// It is an ordinary word, and so a secret only in this upstream's messages.
    pub(super) upstream: Option<String>,
}

impl Credential {
    pub(super) fn new(text: String) -> Self {
        Self { text, context: (0, 0), upstream: None }
    }

    /// An ordinary word does not count as part of a longer one.
    pub(super) fn find<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
        let in_word = |c: char| c.is_alphanumeric() || c == '_';
        let stands_alone = move |span: &Range<usize>| {
            !text.get(..span.start).is_some_and(|before| before.ends_with(in_word))
                && !text.get(span.end..).is_some_and(|after| after.starts_with(in_word))
        };
        memmem::find_iter(text.as_bytes(), &self.text)
            .map(|at| at + self.context.0..at + self.text.len() - self.context.1)
            .filter(move |span| self.upstream.is_none() || stands_alone(span))
    }
}

pub(super) fn credentials(settings: &Settings) -> Vec<Credential> {
    let mut all = Vec::new();
    for (upstream, name, text) in credential_candidates(settings) {
        Found { all: &mut all, upstream }.setting(&name, &text, 0);
    }
    for (name, text) in std::env::vars_os() {
        let text = text.to_string_lossy();
        Found { all: &mut all, upstream: None }.urls(&text);
        // Programs inherit these, so even a placeholder in one is theirs to show.
        if name.to_string_lossy().to_uppercase().ends_with("_PROXY") {
            for upstream in settings.upstreams.keys() {
                Found { all: &mut all, upstream: Some(upstream) }.urls(&text);
            }
        }
    }
    for name in ["secret", "admin-token"] {
        if let Ok(text) = read_text(&settings.state_dir.join(name)) {
            Found { all: &mut all, upstream: None }.value(text.trim(), true);
        }
    }
    all
}

/// Collects from the strings of one upstream's table, or of none.
struct Found<'a> {
    all: &'a mut Vec<Credential>,
    upstream: Option<&'a str>,
}

impl Found<'_> {
    /// `text` stands under `name`, which may say nothing.
    fn setting(&mut self, name: &str, text: &str, depth: usize) {
        if depth > MAX_DEPTH {
            return;
        }
        if names_credential(name) {
            self.named(&name.to_lowercase(), text.trim());
        }
        // As in `--headers={"X-Api-Key": …}`, too.
        let json = text.find(['{', '[']).and_then(|at| serde_json::from_str(text.get(at..)?).ok());
        if let Some(json) = &json {
            self.json(name, json, depth + 1);
        }
        self.urls(text);
        self.pairs(text, depth + 1);
    }

    fn json(&mut self, name: &str, value: &Value, depth: usize) {
        match value {
            Value::String(text) => self.setting(name, text, depth),
            Value::Array(items) => items.iter().for_each(|item| self.json(name, item, depth)),
            Value::Object(all) => all.iter().for_each(|(name, own)| self.json(name, own, depth)),
            _ => {}
        }
    }

    /// A credential, and the parts of it that a server may repeat by themselves.
    fn named(&mut self, name: &str, text: &str) {
        const SCHEMES: [&str; 4] = ["bearer", "basic", "token", "apikey"];
        let text = match text.split_once(' ') {
            Some((scheme, rest)) if SCHEMES.contains(&&*scheme.to_lowercase()) => rest.trim(),
            _ => text,
        };
        if is_location(text) {
            return;
        }
        self.value(text, is_surely_secret(name));
        let decoded = BASE64_STANDARD.decode(text).ok().and_then(|own| String::from_utf8(own).ok());
        let decoded = decoded.filter(|own| !own.contains(char::is_control));
        if let Some((user, password)) = decoded.as_deref().and_then(|own| own.split_once(':')) {
            self.login(user, ":", password, "");
        }
        // A list of keys, a login, or cookies.
        for part in text.split([',', ';', ':']).map(str::trim) {
            let cookie = if name.contains("cookie") { part.split_once('=') } else { None };
            let part = cookie.map_or(part, |(_, value)| value.trim_matches('"'));
            if (cookie.is_some() || is_token(part))
                && !is_wording(part)
                && !text.starts_with(['{', '['])
            {
                self.value(part, false);
                self.value(&percent_decode_str(part).decode_utf8_lossy(), false);
            }
        }
    }

    /// Unless it `is_sure` to be a secret, it may be a setting such as `AUTH_FLOW=device-code`.
    fn value(&mut self, text: &str, is_sure: bool) {
        let is_number =
            text.len() < SHORTEST_NUMBER && text.bytes().all(|own| own.is_ascii_digit());
        if is_number && !is_sure {
            return;
        }
        let parts = text.split("{tenant}").flat_map(|part| part.split("{principal}"));
        for part in parts {
            let shortest = if part.len() == text.len() { SHORTEST } else { SHORTEST_PART };
            if part.len() >= shortest {
                let is_common = is_number || is_ordinary(part) || (!is_sure && is_wording(part));
                self.add(Credential::new(part.into()), is_common);
            }
        }
    }

    /// Looks for credentials in pairs such as `--token=…`, `?api_key=…`, `;Pwd=…` and
    /// `Authorization: …`.
    fn pairs(&mut self, text: &str, depth: usize) {
        static PAIR: LazyLock<Regex> = LazyLock::new(|| {
            built_in(concat!(
                r"(?i-u:([a-z0-9_-]*(?:token|key|secret|pass(?:word|wd|phrase)?|pwd|auth(?:orization)?|cookie)))",
                r#"(?: *= *(?:"([^"]+)"|'([^']+)'|\{([^}"]+)\}(?:;|$)|([^\s&;"']+))|: *([^/].*))"#,
            ))
        });
        for pair in PAIR.captures_iter(text) {
            let (whole, [name, value]) = pair.extract();
            // In a URL's `token:…@host`, the word is a user's name.
            let is_login = whole.starts_with(&format!("{name}:"))
                && value.contains('@')
                && text.contains("://");
            if !is_login && !["tenant", "principal"].contains(&value) {
                self.setting(name, value, depth);
            }
        }
    }

    /// Looks for logins in URLs, and in Go's `user:password@tcp(host)` and Oracle's
    /// `user/password@host`.
    fn urls(&mut self, text: &str) {
        static LOGINS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
            [
                r"://([^\s:/@]*(?:@[\w.-]+)?)(:)([^\s@]+(?:@[^\s@/,;?]+)*)@",
                r"(?:^|[\s=])([\w.@-]+)(:)([^\s/]\S*)@(?:(?:tcp[46]?|unix)?\(|/|[\w.-]+:[0-9]{2,5}(?:/|$))",
                r"(?:^|[\s=])(\w+)(/)([^\s/:]+)@(?://|[\w.-]+:[0-9]{2,5}[/:])",
                r"jdbc:oracle:\w+:(\w+)(/)(\S+)@",
            ]
            .map(built_in)
        });
        static USER: LazyLock<Regex> = LazyLock::new(|| built_in(r"://([^\s:/@?#]+):?@"));
        for login in LOGINS.iter().flat_map(|form| form.captures_iter(text)) {
            let (_, [user, between, password]) = login.extract();
            // As in `ssh://git@host:team/repository@main`, or a scheme within a scheme.
            let is_no_user = user.starts_with("git@") || user == "jdbc" || password.contains("://");
            if !begins_with_port(password) && !is_no_user {
                self.login(user, between, password, "@");
            }
        }
        for (_, [user]) in USER.captures_iter(text).map(|login| login.extract()) {
            self.login(user, ":", "", "@");
        }
    }

    /// However short a password is, it is known between its user and what comes `after`.
    fn login(&mut self, user: &str, between: &str, password: &str, after: &str) {
        // Some services take a token for the user, and no password or a fixed one.
        if is_token(user)
            && (password.len() <= 1 || password == "x-oauth-basic" || is_ordinary(password))
        {
            return self.value(user, true);
        } else if password.is_empty() {
            return;
        }
        // A slot in the user's name is filled in differently for each caller.
        let shown = user.rsplit('}').next().unwrap_or(user);
        let text = format!("{shown}{between}{password}{after}");
        let is_stock = password == user || is_placeholder(password);
        let context = (shown.len() + between.len(), after.len());
        self.add(Credential { text, context, upstream: None }, is_stock || after.is_empty());
        for form in [password, &percent_decode_str(password).decode_utf8_lossy()] {
            if !is_stock && !is_ordinary(form) && !is_location(form) {
                self.value(form, true);
            }
        }
    }

    fn add(&mut self, credential: Credential, is_ordinary: bool) {
        if !is_ordinary {
            self.all.push(credential);
        } else if let Some(upstream) = self.upstream {
            self.all.push(Credential { upstream: Some(upstream.into()), ..credential });
        }
    }
}

/// Whether the lowercase `name` says what its value is, and not only what that is about.
fn is_surely_secret(name: &str) -> bool {
    const ENDS: &str = "secret token key keys pass phrase pwd pw pat pin authorization cookie credential credentials";
    name.contains("passw") || ENDS.split(' ').any(|end| name.ends_with(end))
}

/// A path or a web address, which says where a credential is. Base64 may begin with a slash too.
fn is_location(text: &str) -> bool {
    static FILE: LazyLock<Regex> = LazyLock::new(|| {
        built_in(
            r"^[\w.:/\\ {}~-]+\.(?:json|pem|key|crt|p8|p12|pfx|jks|keytab|ya?ml|toml|ini|txt|env)$",
        )
    });
    static PLACE: LazyLock<Regex> =
        LazyLock::new(|| built_in(r"^(?:\.\.?/|~/|[A-Za-z]:\\|/[a-z]+/|https?://)[\w.:/\\ {}-]*$"));
    (text.starts_with('/') && Path::new(text).exists())
        || FILE.is_match(text)
        || (PLACE.is_match(text) && !is_token(text))
}
