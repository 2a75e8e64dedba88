//! What content may pass: `[content]`, and the tables `arguments` and `result` of a tool.

use std::{collections::BTreeMap, time::Duration};

use http::HeaderMap;
use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

use super::{ClientTls, Pointer, Settings, Template, form, policy, value};

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Content {
    /// Your own regular expressions, by name. What they match counts as a secret.
    pub(crate) patterns: BTreeMap<super::tool::Identifier, Pattern>,
    /// Values that look like secrets but may pass.
    #[serde(deserialize_with = "value::strings")]
    #[schemars(with = "form::Strings")]
    pub(crate) allow_values: Vec<String>,
    /// Files and folders whose secrets are only samples, and may pass.
    pub(crate) allow_paths: Vec<AllowedPath>,
    /// An outside service that may block a call or a result.
    pub(crate) classifier: Option<Classifier>,
    /// How long policy sees what a caller has read.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) remember_reads: Duration,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub(crate) struct Pattern(pub(crate) Regex);

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub(crate) struct AllowedPath(pub(crate) Template);

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Classifier {
    /// Where content is posted.
    #[serde(deserialize_with = "value::endpoint")]
    #[schemars(with = "form::Url")]
    pub(crate) url: http::Uri,
    /// Headers to send with each request.
    #[serde(default, deserialize_with = "policy::headers")]
    #[schemars(with = "BTreeMap<String, String>")]
    pub(crate) headers: HeaderMap,
    /// The certificates for the connection.
    #[serde(default)]
    pub(crate) tls: ClientTls,
    /// How long the classifier may take. The default is "2s".
    #[serde(default, deserialize_with = "value::optional_duration")]
    #[schemars(with = "Option<form::Time>")]
    pub(crate) timeout: Option<Duration>,
}

/// What is done about a secret, from the most lenient to the strictest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Secrets {
    /// Secrets pass.
    Off,
    /// Secrets are redacted in both directions, even from a write.
    Redact,
    /// Secrets are redacted from reads and from what the server sends. A write with one is refused.
    #[default]
    Protect,
    /// Any message with a secret is refused.
    Block,
}

/// What else is taken out of a server's messages.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Redact {
    pub(crate) personal: bool,
    pub(crate) paths: bool,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum RedactKind {
    /// Email addresses, phone numbers, card numbers, IBANs and US social security numbers.
    Personal,
    /// Local file paths.
    Paths,
}

/// The rules for one message: its tool's, or else its upstream's.
#[derive(Clone, Copy)]
pub(crate) struct Screening {
    pub(crate) secrets: Secrets,
    pub(crate) redact: Redact,
    pub(crate) classify: bool,
}

/// What a call may carry in.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Bounds {
    /// JSON pointers to the arguments that pass. All others are dropped.
    pub(crate) allow: Option<Vec<Pointer>>,
    /// The largest size of all arguments together.
    #[serde(default, deserialize_with = "value::optional_size")]
    #[schemars(with = "Option<form::Size>")]
    pub(crate) max_size: Option<usize>,
    /// The most items that any list may have.
    #[serde(default, deserialize_with = "super::shares::count")]
    #[schemars(with = "Option<form::Count<1_000_000>>")]
    pub(crate) max_items: Option<usize>,
    /// The most characters that any string may have.
    #[serde(default, deserialize_with = "super::shares::count")]
    #[schemars(with = "Option<form::Count<1_000_000>>")]
    pub(crate) max_text: Option<usize>,
}

/// What a caller gets to see of a result.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(remote = "Self", deny_unknown_fields)]
pub(crate) struct Projection {
    /// JSON pointers to the fields that pass. All others are removed.
    pub(crate) keep: Option<Vec<Pointer>>,
    /// JSON pointers to fields that are removed.
    #[serde(default)]
    pub(crate) drop: Vec<Pointer>,
    /// A JSON pointer to the list that `only`, `expires` and `max_items` apply to.
    pub(crate) items: Option<Pointer>,
    /// Pass only the items in which a field has one of these values.
    pub(crate) only: Option<Only>,
    /// A JSON pointer to a time in each item, after which the item is removed.
    pub(crate) expires: Option<Pointer>,
    /// The most items that pass.
    #[serde(default, deserialize_with = "super::shares::count")]
    #[schemars(with = "Option<form::Count<1_000_000>>")]
    pub(crate) max_items: Option<usize>,
    /// The most tokens that pass, counted as 4 bytes each.
    #[serde(default, deserialize_with = "super::shares::count")]
    #[schemars(with = "Option<form::Count<1_000_000>>")]
    pub(crate) max_tokens: Option<usize>,
}

/// The classes of items that pass.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Only {
    /// A JSON pointer to a string in each item.
    pub(crate) at: Pointer,
    /// The values with which the item passes.
    #[serde(rename = "in", deserialize_with = "value::strings")]
    #[schemars(with = "form::Strings")]
    pub(crate) classes: Vec<String>,
}

/// A read that an agent can do without.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Optional {
    /// How long to wait for the server before returning the empty result.
    #[serde(default, deserialize_with = "value::optional_duration")]
    #[schemars(with = "Option<form::Time>")]
    pub(crate) deadline: Option<Duration>,
    /// How long a result is reused for the same caller and request.
    #[serde(default, deserialize_with = "value::optional_duration")]
    #[schemars(with = "Option<form::Time>")]
    pub(crate) cache: Option<Duration>,
    /// The structured content of the empty result.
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
        let kinds = Vec::<value::Word<RedactKind>>::deserialize(from)?;
        let has = |wanted| kinds.iter().any(|kind| kind.0 == wanted);
        Ok(Self { personal: has(RedactKind::Personal), paths: has(RedactKind::Paths) })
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
