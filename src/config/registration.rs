//! The gateway as a client of an authorization server, by config or by its own registration.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The gateway's identity at an authorization server. Part of a stored consent.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Registration {
    pub(crate) id: String,
    pub(crate) secret: Option<String>,
    pub(crate) auth: ClientAuth,
}

/// Where the secret travels.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ClientAuth {
    #[default]
    Basic,
    Post,
}
