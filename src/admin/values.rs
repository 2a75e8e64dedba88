//! The values that several requests and answers of the admin API share.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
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

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, JsonSchema)]
#[schemars(inline, extend("format" = "date-time"))]
pub(super) struct Time(#[schemars(with = "String")] pub(super) UnixMs);

#[derive(Serialize, Deserialize, JsonSchema)]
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

/// The reason for taking access away or giving it back, which an operator in a hurry may leave out.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct OptionalReason {
    /// Why you do this, in at most 1024 bytes. The receipt keeps the reason, encrypted.
    #[schemars(length(max = MAX_NAME), example = &"ticket 4411")]
    pub(super) reason: Option<String>,
}

pub(super) fn check_name(field: &str, name: &str) -> Result<(), Problem> {
    match name.len() {
        0 => Err(Problem::bad(format!("the {field} is empty; please fill it in"))),
        1..=MAX_NAME => Ok(()),
        _ => Err(Problem::bad(format!(
            "the {field} is too long; please shorten it by {} characters",
            name.char_indices().filter(|(at, own)| at + own.len_utf8() > MAX_NAME).count()
        ))),
    }
}

impl Reason {
    pub(super) fn checked(self) -> Result<String, Problem> {
        check_name("reason", self.reason.trim()).map(|()| self.reason.trim().into())
    }
}

impl OptionalReason {
    pub(super) fn checked(self) -> Result<Option<String>, Problem> {
        let given = self.reason.filter(|reason| !reason.trim().is_empty());
        given.map(|reason| Reason { reason }.checked()).transpose()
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

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let time = clock::parse(&String::deserialize(from)?);
        time.map(Self).ok_or_else(|| de::Error::custom("this is not an RFC 3339 time"))
    }
}
