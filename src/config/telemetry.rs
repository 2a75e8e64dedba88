//! `[telemetry]`: where traces go.

use http::HeaderMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use super::{ClientTls, form, policy, value};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Telemetry {
    /// The OTLP/HTTP endpoint of a trace collector.
    #[serde(deserialize_with = "value::endpoint")]
    #[schemars(with = "form::Url")]
    pub(crate) otlp: http::Uri,
    /// Headers to send with each request.
    #[serde(default, deserialize_with = "policy::headers")]
    #[schemars(with = "std::collections::BTreeMap<String, String>")]
    pub(crate) headers: HeaderMap,
    /// The certificates for the connection.
    #[serde(default)]
    pub(crate) tls: ClientTls,
    /// The share of calls, from 0 to 1, that start a trace if they bring none. The default is 1.
    #[serde(default, deserialize_with = "share")]
    #[schemars(range(min = 0, max = 1))]
    pub(crate) sample: Option<f64>,
}

fn share<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    let share = f64::deserialize(from).ok().filter(|share| (0.0..=1.0).contains(share));
    share.map(Some).ok_or_else(|| D::Error::custom("write a number from 0 to 1, such as 0.1"))
}
