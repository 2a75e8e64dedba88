//! `[approvals]` and `[quarantine]`: what waits for an operator.

use std::time::Duration;

use serde::Deserialize;

use super::{ClientTls, value};

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Approvals {
    #[serde(deserialize_with = "value::duration")]
    pub(crate) expires_after: Duration,
    /// How long a call stays open for the decision.
    #[serde(deserialize_with = "value::optional_duration")]
    pub(crate) hold: Option<Duration>,
    /// How many requests one principal may have open at once.
    #[serde(deserialize_with = "value::count::<_, 200>")]
    pub(crate) max_pending: usize,
    pub(crate) webhook: Option<Webhook>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Webhook {
    #[serde(deserialize_with = "value::endpoint")]
    pub(crate) url: http::Uri,
    #[serde(deserialize_with = "value::secret::<_, 24>")]
    pub(crate) secret: Option<String>,
    #[serde(default)]
    pub(crate) tls: ClientTls,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Quarantine {
    keep: bool,
    #[serde(deserialize_with = "value::duration")]
    retention: Duration,
}

impl Quarantine {
    /// `None` if a withheld result is discarded.
    pub(crate) fn retention(&self) -> Option<Duration> {
        self.keep.then_some(self.retention)
    }
}

impl Default for Approvals {
    fn default() -> Self {
        Self {
            expires_after: Duration::from_secs(3600),
            hold: None,
            max_pending: 50,
            webhook: None,
        }
    }
}

impl Default for Quarantine {
    fn default() -> Self {
        Self { keep: true, retention: Duration::from_secs(24 * 3600) }
    }
}
