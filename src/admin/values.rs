//! The values that several requests and answers of the admin API share.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use uuid::Uuid;

use super::Problem;
use crate::{
    clock::{self, UnixMs},
    lease::Identity,
};

pub(super) const MAX_NAME: usize = Identity::MAX_NAME_BYTES;

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[schemars(inline, extend("format" = "uuid"))]
pub(super) struct Id(#[schemars(with = "String")] pub(super) Uuid);

#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline, extend("format" = "date-time"))]
pub(super) struct Time(#[schemars(with = "String")] pub(super) UnixMs);

#[derive(Serialize, JsonSchema)]
pub(super) struct Caller {
    /// The URL of the issuer of the caller's token, or `leasegate` for a key.
    issuer: String,
    /// The user or service.
    principal: String,
    /// The principal's tenant.
    tenant: Option<String>,
    /// The agent that acts for the principal.
    agent: Option<String>,
    /// The purpose that the caller's credential names.
    purpose: Option<String>,
    /// The login session, or the id of the key.
    session: Option<String>,
}

/// The reason for an operator's decision.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Reason {
    /// Why you decide this way, in at most 1024 bytes. The receipt keeps the reason, encrypted.
    #[schemars(length(min = 1, max = MAX_NAME), example = &"ticket 4411")]
    pub(super) reason: String,
}

pub(super) fn check_name(field: &str, name: &str) -> Result<(), Problem> {
    if (1..=MAX_NAME).contains(&name.len()) {
        Ok(())
    } else {
        Err(Problem::bad(format!("`{field}` must be 1 to {MAX_NAME} bytes long")))
    }
}

impl Reason {
    pub(super) fn checked(self) -> Result<String, Problem> {
        check_name("reason", self.reason.trim()).map(|()| self.reason.trim().into())
    }
}

impl From<&Identity> for Caller {
    fn from(identity: &Identity) -> Self {
        let Identity { issuer, principal, tenant, agent, purpose, session, .. } =
            identity.names_only();
        Self { issuer, principal, tenant, agent, purpose, session }
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&clock::rfc3339(self.0))
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}
