//! Which settings differ between two configs, told without the value of any secret.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::Settings;
use crate::secret::{Digest, Secret};

/// The keys whose texts may be shown. Any other text may hold a secret, also that of a new key.
const PLAIN_KEYS: &str = "agent allow allow_paths allowed_hosts allowed_origins at audience \
    audience_claim base bind body_time ca calls_as case cert class client_auth client_id cwd deadline \
    dir drain_time drop duration effect egress egress_always egress_private entities expires_after \
    format grace group groups header_time hold id idle_time isolation issuer keep kind listen max_size \
    key_agents key_groups key_principals key_purposes key_scopes upstreams \
    max_unattended memory message_size mode name nested pass_headers principal provider purpose \
    question_retention rate readable redact remember remember_reads request_size retention \
    retry_budget role roots scopes secrets session session_time state_dir sync task_ttl tenant tenants \
    timeout type when_full work writable write_time";
/// The user names the keys of these tables, and any of them may hold a secret.
const FREE_TABLES: [&str; 3] = ["env", "headers", "patterns"];

/// Each value of a config, by its name. The names of the fields are a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct SettingValues(BTreeMap<String, SettingValue>);

#[derive(Serialize, Deserialize)]
struct SettingValue {
    digest: Digest,
    shown: Option<Value>,
}

#[derive(Serialize)]
pub(crate) struct ChangedSetting<'a> {
    name: &'a str,
    change: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<&'a Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<&'a Value>,
}

impl SettingValues {
    /// References such as `${VARIABLE}` count as what they were filled with.
    pub(crate) fn of(settings: &Settings, secret: &Secret) -> Self {
        let mut values = Self(BTreeMap::new());
        for (key, value) in settings.written.as_object().into_iter().flatten() {
            values.add(&quoted(key), &[key], value, secret);
        }
        values
    }

    /// Without an `earlier` config, every setting counts as added.
    pub(crate) fn changes_from<'a>(&'a self, earlier: Option<&'a Self>) -> Vec<ChangedSetting<'a>> {
        let names = earlier.into_iter().chain([self]).flat_map(|own| own.0.keys());
        let changed = |name: &'a String| {
            let (was, is) = (earlier.and_then(|own| own.0.get(name)), self.0.get(name));
            let change = match (was, is) {
                (Some(was), Some(is)) if was.digest == is.digest => return None,
                (None, _) => "added",
                (_, None) => "removed",
                _ => "changed",
            };
            let [from, to] = [was, is].map(|own| own?.shown.as_ref());
            Some(ChangedSetting { name, change, from, to })
        };
        BTreeSet::from_iter(names).into_iter().filter_map(changed).collect()
    }

    /// `keys` lead to `value`, and `name` spells them with the places in lists.
    fn add(&mut self, name: &str, keys: &[&str], value: &Value, secret: &Secret) {
        match value {
            Value::Object(members) if !members.is_empty() => {
                for (key, inner) in members {
                    let name = format!("{name}.{}", quoted(key));
                    self.add(&name, &[keys, &[key]].concat(), inner, secret);
                }
            }
            Value::Array(tables) if tables.iter().any(Value::is_object) => {
                let labels = Vec::from_iter(tables.iter().map(|table| label(keys, table)));
                for (at, (table, own)) in tables.iter().zip(&labels).enumerate() {
                    let is_unique = labels.iter().filter(|other| *other == own).count() == 1;
                    let place = own.filter(|_| is_unique).map_or(json!(at + 1), Value::clone);
                    self.add(&format!("{name}[{place}]"), keys, table, secret);
                }
            }
            _ => {
                let text = value.to_string();
                let digest = secret.digest("setting", &[name.as_bytes(), text.as_bytes()]);
                self.0.insert(name.into(), SettingValue { digest, shown: shown(keys, value) });
            }
        }
    }
}

/// A table that is known by a name does not seem to change when one before it is removed.
fn label<'a>(keys: &[&str], table: &'a Value) -> Option<&'a Value> {
    match keys {
        ["operators"] => ["name", "principal", "group"].iter().find_map(|key| table.get(key)),
        ["issuers"] => {
            table.get("url").filter(|url| url.as_str().is_some_and(|own| !own.contains('@')))
        }
        _ => None,
    }
}

fn shown(keys: &[&str], value: &Value) -> Option<Value> {
    let (key, tables) = keys.split_last()?;
    match value {
        _ if tables.iter().any(|table| FREE_TABLES.contains(table)) => None,
        Value::Bool(_) | Value::Number(_) | Value::Object(_) => Some(value.clone()),
        // A password, a path or a query may each be what lets the gateway in.
        Value::String(text) if *key == "url" || key.ends_with("_url") => {
            let url = Url::parse(text).ok()?;
            let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
            Some(format!("{}://{}{port}/…", url.scheme(), url.host_str()?).into())
        }
        _ => PLAIN_KEYS.split(' ').any(|plain| plain == *key).then(|| value.clone()),
    }
}

fn quoted(key: &str) -> String {
    let is_bare = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if !key.is_empty() && key.chars().all(is_bare) { key.into() } else { json!(key).to_string() }
}
