//! `[store]`: the Redis that replicas share.

use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use super::{ClientTls, value};

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Store {
    /// The URL of Redis; use rediss:// for TLS. With `sentinels`, its host is the master's name.
    pub(crate) redis: RedisUrl,
    /// Redis's password.
    pub(crate) password: Option<String>,
    /// The URLs of Redis Sentinels.
    #[serde(default)]
    pub(crate) sentinels: Vec<RedisUrl>,
    /// The sentinels' password.
    pub(crate) sentinel_password: Option<String>,
    /// The certificates for the connection.
    #[serde(default)]
    pub(crate) tls: ClientTls,
    /// What every key begins with, so that several gateways can share one Redis.
    #[serde(default = "default_prefix", deserialize_with = "prefix")]
    pub(crate) prefix: String,
    /// How many of Redis's replicas must confirm a revocation or a cancel. The default is all that
    /// are online.
    #[serde(default, deserialize_with = "replicas")]
    #[schemars(with = "Option<u8>")]
    pub(crate) wait_for: Option<usize>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", example = &"redis://127.0.0.1:6379")]
pub(crate) struct RedisUrl(pub(crate) ConnectionInfo);

impl RedisUrl {
    pub(crate) fn is_tls(&self) -> bool {
        matches!(self.0.addr(), ConnectionAddr::TcpTls { .. })
    }
}

impl TryFrom<String> for RedisUrl {
    type Error = &'static str;

    /// The crate's own error may repeat the password.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.into_connection_info().ok().map(Self).ok_or(
            r#"write a URL such as "redis://127.0.0.1:6379", or "rediss://…" for TLS; a password goes in `password`"#,
        )
    }
}

pub(super) fn optional<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Store>, D::Error> {
    let store = Store::deserialize(from)?;
    let has_files = store.tls.ca.is_some() || store.tls.cert.is_some();
    let problem = if store.tls.cert.is_some() != store.tls.key.is_some() {
        "give `tls` both `cert` and `key`, or neither"
    } else if has_files && !store.redis.is_tls() {
        "`tls` goes with a URL that begins with rediss://"
    } else if store.sentinel_password.is_some() && store.sentinels.is_empty() {
        "`sentinel_password` goes with `sentinels`"
    } else {
        return Ok(Some(store));
    };
    Err(D::Error::custom(problem))
}

fn default_prefix() -> String {
    "leasegate".into()
}

fn prefix<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let text = Some(String::deserialize(from)?).filter(|text| value::is_plain_name(text));
    text.ok_or_else(|| D::Error::custom("write a prefix of letters, digits, `-` and `_`"))
}

fn replicas<'de, D: Deserializer<'de>>(from: D) -> Result<Option<usize>, D::Error> {
    let count =
        u8::deserialize(from).or(Err(D::Error::custom("write a whole number, such as 1")))?;
    Ok(Some(count.into()))
}
