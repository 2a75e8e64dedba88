//! What content may pass: `[content]`, and the tables `arguments` and `result` of a tool.

use std::{collections::BTreeMap, time::Duration};

use http::HeaderMap;
use regex::Regex;
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

use super::{ClientTls, Pointer, Settings, Template, policy, value};

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Content {
    /// The operator's own patterns, by name. What they match counts as a secret.
    pub(crate) patterns: BTreeMap<super::tool::Identifier, Pattern>,
    /// They have a secret's form, and are none.
    #[serde(deserialize_with = "value::strings")]
    pub(crate) allow_values: Vec<String>,
    /// Files and folders, whose secrets are samples.
    pub(crate) allow_paths: Vec<AllowedPath>,
    pub(crate) classifier: Option<Classifier>,
    /// For how long policy sees what an owner has read.
    #[serde(deserialize_with = "value::duration")]
    pub(crate) remember_reads: Duration,
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Pattern(pub(crate) Regex);

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct AllowedPath(pub(crate) Template);

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Classifier {
    #[serde(deserialize_with = "value::endpoint")]
    pub(crate) url: http::Uri,
    #[serde(default, deserialize_with = "policy::headers")]
    pub(crate) headers: HeaderMap,
    #[serde(default)]
    pub(crate) tls: ClientTls,
    #[serde(default, deserialize_with = "value::optional_duration")]
    pub(crate) timeout: Option<Duration>,
}

/// What is done about a secret, from the most lenient to the strictest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Secrets {
    Off,
    /// It is taken out in both directions, also of a write.
    Redact,
    /// It is taken out of what the server sends and of a read, and a write with one is refused.
    #[default]
    Protect,
    Block,
}

/// What else is taken out of a server's messages.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Redact {
    pub(crate) personal: bool,
    pub(crate) paths: bool,
}

/// The rules for one message: its tool's, or else its upstream's.
#[derive(Clone, Copy)]
pub(crate) struct Screening {
    pub(crate) secrets: Secrets,
    pub(crate) redact: Redact,
    pub(crate) classify: bool,
}

/// What a call may carry in.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Bounds {
    /// Only these arguments pass, and all others are dropped.
    pub(crate) allow: Option<Vec<Pointer>>,
    #[serde(default, deserialize_with = "value::optional_size")]
    pub(crate) max_size: Option<usize>,
    /// The most items that any list may have.
    #[serde(default, deserialize_with = "super::shares::count")]
    pub(crate) max_items: Option<usize>,
    /// The most characters that any string may have.
    #[serde(default, deserialize_with = "super::shares::count")]
    pub(crate) max_text: Option<usize>,
}

/// What a caller gets to see of a result.
#[derive(Clone, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub(crate) struct Projection {
    pub(crate) keep: Option<Vec<Pointer>>,
    #[serde(default)]
    pub(crate) drop: Vec<Pointer>,
    /// The list that `only`, `expires` and `max_items` are about.
    pub(crate) items: Option<Pointer>,
    pub(crate) only: Option<Only>,
    pub(crate) expires: Option<Pointer>,
    #[serde(default, deserialize_with = "super::shares::count")]
    pub(crate) max_items: Option<usize>,
    #[serde(default, deserialize_with = "super::shares::count")]
    pub(crate) max_tokens: Option<usize>,
}

/// The classes of items that pass.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Only {
    pub(crate) at: Pointer,
    #[serde(rename = "in", deserialize_with = "value::strings")]
    pub(crate) classes: Vec<String>,
}

/// A read that an agent can do without.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Optional {
    #[serde(default, deserialize_with = "value::optional_duration")]
    pub(crate) deadline: Option<Duration>,
    #[serde(default, deserialize_with = "value::optional_duration")]
    pub(crate) cache: Option<Duration>,
    /// The structured content of an empty answer.
    #[serde(default)]
    pub(crate) empty: serde_json::Map<String, Value>,
}

impl Default for Content {
    fn default() -> Self {
        Self {
            patterns: BTreeMap::new(),
            allow_values: Vec::new(),
            allow_paths: Vec::new(),
            classifier: None,
            remember_reads: Duration::from_secs(3600),
        }
    }
}

impl Screening {
    pub(super) fn strictest(self, other: Self) -> Self {
        let (own, theirs) = (self.redact, other.redact);
        Self {
            secrets: self.secrets.max(other.secrets),
            redact: Redact {
                personal: own.personal || theirs.personal,
                paths: own.paths || theirs.paths,
            },
            classify: self.classify || other.classify,
        }
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match Regex::new(&text) {
            Ok(regex) if regex.is_match("") => {
                Err("this matches an empty text; make it longer".into())
            }
            Ok(regex) => Ok(Self(regex)),
            Err(error) => {
                let error = error.to_string();
                let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
                Err(format!("write a regular expression, in single quotes: {cause}"))
            }
        }
    }
}

impl TryFrom<String> for AllowedPath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.is_empty() || text.contains('*') || text.starts_with('~') {
            return Err(r#"name a file or a folder, such as "app/tests", without `*` or `~`"#);
        }
        text.try_into().map(Self)
    }
}

impl<'de> Deserialize<'de> for Redact {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(PartialEq, Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum Kind {
            Personal,
            Paths,
        }
        let kinds = Vec::<value::Word<Kind>>::deserialize(from)?;
        let has = |wanted| kinds.iter().any(|kind| kind.0 == wanted);
        Ok(Self { personal: has(Kind::Personal), paths: has(Kind::Paths) })
    }
}

impl<'de> Deserialize<'de> for Projection {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let own = Self::deserialize(from)?;
        let single =
            own.items.iter().chain(&own.expires).chain(own.only.iter().map(|only| &only.at));
        Err(D::Error::custom(
            if own.items.is_none()
                && (own.only.is_some() || own.expires.is_some() || own.max_items.is_some())
            {
                r#"`only`, `expires` and `max_items` need `items = "/list"`"#
            } else if single.flat_map(|pointer| &pointer.0).any(|step| step == "*") {
                "`*` works in `keep` and `drop` alone"
            } else {
                return Ok(own);
            },
        ))
    }
}

/// What is wrong with `[content]`, taken together with the tools.
pub(super) fn problem(settings: &Settings) -> Option<&'static str> {
    let rules = settings.upstreams.values().flat_map(super::Upstream::rules);
    let has_paths = rules.flat_map(|(_, rule)| &rule.resources).any(|own| own.resolve.is_some());
    (!settings.content.allow_paths.is_empty() && !has_paths).then_some(
        "`allow_paths` needs tools whose `resources` have `type = \"path\"`, as the filesystem \
         preset's do; add those, or use `allow_values`",
    )
}

/// Each string that could hold a credential, as the upstream whose table has it, its key, and
/// its text. An option's value in a command comes as `--option=value`, too.
pub(crate) fn credential_candidates(settings: &Settings) -> Vec<(Option<&str>, String, String)> {
    let mut all = Vec::new();
    for (key, value) in settings.written.as_object().into_iter().flatten() {
        if key != "upstreams" && key != "content" {
            strings(key, value, &mut |key, text| all.push((None, key.into(), text.into())));
        }
    }
    if let Some(classifier) = settings.written.pointer("/content/classifier") {
        strings("", classifier, &mut |key, text| all.push((None, key.into(), text.into())));
    }
    for (name, upstream) in &settings.upstreams {
        let mut add = |key: &str, text: &str| all.push((Some(&**name), key.into(), text.into()));
        match settings.written.get("upstreams").and_then(|all| all.get(name)) {
            Some(table) => strings("", table, &mut add),
            // It was given on the command line.
            None => {
                for destination in upstream.destinations.values() {
                    let command = destination.program().into_iter().flat_map(|own| &own.command);
                    let words = command.chain(destination.web().map(|web| &web.url));
                    let words = words.filter_map(|word| word.fill(&Default::default()));
                    strings("command", &words.collect(), &mut add);
                }
            }
        }
    }
    all
}

fn strings(key: &str, value: &Value, add: &mut impl FnMut(&str, &str)) {
    const WITHOUT_CREDENTIALS: [&str; 4] = ["tools", "methods", "tls", "claims"];
    match value {
        Value::Object(tenants) if key == "tenants" => {
            tenants.values().for_each(|table| strings("", table, add));
        }
        Value::Object(members) if !WITHOUT_CREDENTIALS.contains(&key) => {
            members.iter().for_each(|(key, member)| strings(key, member, add));
        }
        Value::Array(items) => {
            items.iter().for_each(|item| strings(key, item, add));
            if key != "command" {
                return;
            }
            for pair in items.windows(2) {
                if let [Value::String(option), Value::String(text)] = pair
                    && option.starts_with("--")
                    && !option.contains('=')
                    && !text.starts_with('-')
                {
                    add(key, &format!("{option}={text}"));
                }
            }
        }
        Value::String(text) => add(key, text),
        _ => {}
    }
}

/// Whether a setting, a variable or a header of this name holds one.
pub(crate) fn names_credential(name: &str) -> bool {
    const NAMES: [&str; 7] = ["secret", "token", "pass", "auth", "cookie", "key", "credential"];
    const ENDS: [&str; 3] = ["pwd", "_pw", "_pat"];
    const BUT_NOT: &str = "mode type method realm endpoint enabled file path dir url uri id \
        authzen client_auth author name email host domain region issuer audience \
        scope scopes keyspace tokenizer max_tokens max_token \
        limit budget size length _count ttl timeout expiry lifetime interval seconds _ms \
        project_key space_key issue_key partition_key sort_key routing_key cache_key";
    let name = name.to_lowercase().replace('-', "_");
    (NAMES.iter().any(|word| name.contains(word)) || ENDS.iter().any(|end| name.ends_with(end)))
        && !BUT_NOT.split(' ').any(|end| name.ends_with(end))
}
