//! `[telemetry]`: where traces go.

use http::HeaderMap;
use serde::{Deserialize, Deserializer, de::Error};

use super::{ClientTls, policy, value};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Telemetry {
    #[serde(deserialize_with = "value::endpoint")]
    pub(crate) otlp: http::Uri,
    #[serde(default, deserialize_with = "policy::headers")]
    pub(crate) headers: HeaderMap,
    #[serde(default)]
    pub(crate) tls: ClientTls,
    /// The share of the calls without a trace of their own that begin one. By default all do.
    #[serde(default, deserialize_with = "share")]
    pub(crate) sample: Option<f64>,
}

fn share<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
    let share = f64::deserialize(from).ok().filter(|share| (0.0..=1.0).contains(share));
    share.map(Some).ok_or_else(|| D::Error::custom("write a number from 0 to 1, such as 0.1"))
}
