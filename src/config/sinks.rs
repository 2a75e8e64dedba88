//! `[[sinks]]`: where receipts are sent.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use http::{HeaderMap, Uri};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use url::Url;

use super::{ClientTls, Settings, form, is_loopback, origin_of, policy, spellings, value};
use crate::{secret::sha256, state::StateDir};

/// Each has a thread and a few descriptors.
const MAX_SINKS: usize = 16;
const MAX_NAME: usize = 64;
/// Every record fits in this much once it is cut.
const LEAST_RECORD_BYTES: usize = 2000;
const FORMS: &str = "write https://HOST/PATH, http://HOST/PATH, syslog+tls://HOST:PORT, \
    syslog+tcp://HOST:PORT, file:PATH or stdout";

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Sink {
    /// Where to send: an http or https URL, syslog+tcp://HOST:PORT, syslog+tls://HOST:PORT,
    /// file:PATH or stdout.
    pub(crate) url: SinkUrl,
    /// The form of each record. The default is "jsonl".
    #[serde(default, deserialize_with = "value::word")]
    pub(crate) format: SinkFormat,
    /// Whether records have the names of callers and resources, and the values of facts.
    #[serde(default)]
    pub(crate) reveal: bool,
    /// Names the sink in logs and metrics, and its stored position. The default is made from `url`
    /// and `format`.
    #[serde(default, deserialize_with = "name")]
    name: Option<String>,
    /// Where a sink with no stored position begins. The default is "oldest".
    #[serde(default, deserialize_with = "value::word")]
    pub(crate) start: SinkStart,
    /// Headers to send with each HTTP request.
    #[serde(default, deserialize_with = "policy::headers")]
    #[schemars(with = "std::collections::BTreeMap<String, String>")]
    pub(crate) headers: HeaderMap,
    /// The certificates for the connection.
    #[serde(default)]
    pub(crate) tls: ClientTls,
    /// A longer record is cut to this size. The default is 8000 bytes for syslog, and no limit for
    /// the others.
    #[serde(default, deserialize_with = "record_size")]
    #[schemars(with = "Option<form::RecordSize>")]
    pub(crate) record_size: Option<usize>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", example = &"https://siem.example.com/in")]
pub(crate) enum SinkUrl {
    Http(Uri),
    Syslog { host: String, port: u16, has_tls: bool },
    File(PathBuf),
    Stdout,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SinkFormat {
    #[default]
    Jsonl,
    Ocsf,
    Otlp,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SinkStart {
    #[default]
    Oldest,
    Now,
}

impl Sink {
    pub(crate) fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    pub(super) fn file(&self) -> Option<&PathBuf> {
        if let SinkUrl::File(path) = &self.url { Some(path) } else { None }
    }

    /// Whether names cross the network without TLS.
    pub(crate) fn reveals_in_clear(&self) -> bool {
        let url = Url::parse(&self.url.to_string().replace("syslog+tcp:", "http:"));
        self.reveal && url.is_ok_and(|url| url.scheme() == "http" && !is_loopback(&url))
    }

    /// Gives it its name, which must not depend on where the config is, and then makes its paths
    /// relative to the file's `folder`.
    pub(super) fn settle(&mut self, folder: &Path) {
        self.name = self.name.take().or_else(|| Some(self.default_name()));
        let file = if let SinkUrl::File(path) = &mut self.url { Some(path) } else { None };
        file.into_iter().chain(self.tls.paths()).for_each(|path| *path = folder.join(&path));
    }

    /// It leaves out the query and the headers, so that a new token keeps the position.
    fn default_name(&self) -> String {
        let (label, path) = match &self.url {
            SinkUrl::Http(url) => (url.host().unwrap_or_default(), url.path()),
            SinkUrl::Syslog { host, .. } => (&**host, ""),
            SinkUrl::File(_) => ("file", ""),
            SinkUrl::Stdout => ("stdout", ""),
        };
        let format = serde_json::json!(self.format);
        let [a, b, c, ..] = sha256(format!("{}{path} {format}", self.url).as_bytes());
        let label = label.chars().filter(|c| is_in_name(*c)).take(MAX_NAME - 7);
        format!("{}-{}", String::from_iter(label), hex::encode([a, b, c]))
    }

    fn problem(&self, earlier: &[Self], settings: &Settings) -> Option<String> {
        let ClientTls { ca, cert, key } = &self.tls;
        let has_tls = match &self.url {
            SinkUrl::Http(url) => url.scheme_str() == Some("https"),
            SinkUrl::Syslog { has_tls, .. } => *has_tls,
            SinkUrl::File(_) | SinkUrl::Stdout => false,
        };
        let files = || self.file().into_iter().flat_map(|file| spellings(file));
        let shares_file = |other: &Self| {
            let mut theirs = other.file().into_iter().flat_map(|file| spellings(file));
            theirs.any(|theirs| files().any(|own| own == theirs))
        };
        let problem = if earlier.len() >= MAX_SINKS {
            return Some(format!("list at most {MAX_SINKS} sinks"));
        } else if earlier.iter().any(shares_file) {
            "an earlier sink writes to this file; give each sink a file of its own"
        } else if earlier.iter().any(|other| other.name().eq_ignore_ascii_case(self.name())) {
            "an earlier sink has the same `name`, or the same `url` and `format`; give this one a \
             `name` of its own"
        } else if !self.headers.is_empty() && !matches!(self.url, SinkUrl::Http(_)) {
            "`headers` go with an http or https `url`; remove them"
        } else if !has_tls && [ca, cert, key].iter().any(|file| file.is_some()) {
            "`tls` goes with an https or syslog+tls `url`; change the `url`, or remove `tls`"
        } else if cert.is_some() != key.is_some() {
            "give `tls` both `cert` and `key`, or neither"
        } else if files().any(|file| is_taken(&file, settings)) {
            "the gateway uses this file or its folder for something else; name another, such as \
             file:audit/receipts.jsonl"
        } else {
            return None;
        };
        Some(problem.into())
    }
}

/// The number of the first sink that has a problem, and the problem.
pub(super) fn problem(settings: &Settings) -> Option<(usize, String)> {
    let sinks = &settings.sinks;
    let of = |(at, sink): (usize, &Sink)| Some((at, sink.problem(sinks.get(..at)?, settings)?));
    sinks.iter().enumerate().find_map(of)
}

/// Appending to `file` would damage the config, the policy or the state.
fn is_taken(file: &Path, settings: &Settings) -> bool {
    let receipts = StateDir(settings).receipts();
    let policy = settings.policy.files.iter().map(|files| &files.dir);
    let own = settings.files.iter().chain([&receipts]).chain(policy);
    let is_in_state = spellings(&settings.state_dir).any(|state| file.parent() == Some(&state));
    own.flat_map(|own| spellings(own)).any(|own| file.starts_with(own))
        || (is_in_state && file.extension().is_none_or(|end| end == "redb"))
}

impl TryFrom<String> for SinkUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        value::no_template(&text)?;
        let (scheme, rest) = text.split_once(':').unwrap_or((&text, ""));
        match &*scheme.to_lowercase() {
            "http" | "https" => (value::web_url(&text)?.as_str().parse().map(Self::Http))
                .or(Err("percent-encode the odd characters in `url`")),
            "syslog" | "syslog+tcp" => syslog(rest, false),
            "syslog+tls" => syslog(rest, true),
            "stdout" if matches!(rest, "" | "//") => Ok(Self::Stdout),
            "file" => file(rest),
            _ => Err(FORMS),
        }
    }
}

fn syslog(rest: &str, has_tls: bool) -> Result<SinkUrl, &'static str> {
    let remedy = "write a syslog `url` with only a host and a port, as in syslog+tls://HOST:6514";
    // A scheme that the parser knows has its host checked, and this one has no port that matters.
    let url = Url::parse(&format!("ftp:{rest}")).or(Err(remedy))?;
    let host = url.host_str().filter(|_| url.as_str() == origin_of(&url) + "/").ok_or(remedy)?;
    let port = url.port().unwrap_or(if has_tls { 6514 } else { 514 });
    Ok(SinkUrl::Syslog { host: host.into(), port, has_tls })
}

fn file(rest: &str) -> Result<SinkUrl, &'static str> {
    let remedy = "write file:///ABSOLUTE/PATH, or file:PATH for one relative to this file";
    let path = match rest.strip_prefix("//") {
        Some(path) if path.starts_with('/') => percent_decode_str(path).decode_utf8().ok(),
        Some(_) => None,
        None => Some(rest.into()),
    };
    let path = path.filter(|own| !own.is_empty() && !own.ends_with('/') && !own.contains('\0'));
    Ok(SinkUrl::File(path.ok_or(remedy)?.into_owned().into()))
}

/// The path and the query of a URL may hold a token, so they are never shown.
impl fmt::Display for SinkUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Http(url) => {
                let authority = url.authority().map_or("", |own| own.as_str());
                write!(f, "{}://{authority}", url.scheme_str().unwrap_or_default())
            }
            Self::Syslog { host, port, has_tls } => {
                write!(f, "syslog+{}://{host}:{port}", if *has_tls { "tls" } else { "tcp" })
            }
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::Stdout => f.write_str("stdout"),
        }
    }
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

fn name<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let name = String::deserialize(from)?;
    if (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_in_name) {
        Ok(Some(name))
    } else {
        Err(D::Error::custom(format!("write 1 to {MAX_NAME} letters, digits, `-`, `_` or `.`")))
    }
}

fn record_size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    let size = value::message_size(from).ok().filter(|size| *size >= LEAST_RECORD_BYTES);
    size.map(Some).ok_or_else(|| D::Error::custom(r#"write a size from "2 KB" to "1 GiB""#))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_url_is_refused_or_shown_without_its_secrets(
            scheme in "https?|syslog(\\+tcp|\\+tls)?",
            user in "(u:SECRET@)?",
            host in "[a-z\\[\\]:.%é0-9]{0,9}",
            rest in "([/?#]SECRET)?",
        ) {
            match SinkUrl::try_from(format!("{scheme}://{user}h{host}{rest}")) {
                Ok(url) => prop_assert!(!url.to_string().to_uppercase().contains("SECRET")),
                Err(remedy) => prop_assert!(!remedy.contains("SECRET")),
            }
        }
    }
}
