//! `POST /v1/keys`.

use std::sync::Arc;

use axum::{Json, extract::State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Key, describe};
use crate::{
    admin::{
        AllTenants, Answer, Body, MANAGE, MAX_NAME, May, Problem, Route, Words, check_name, names,
        need_receipts,
    },
    clock,
    gateway::Core,
    lease::Identity,
};

pub(super) fn route() -> Route {
    Route::post(
        "/v1/keys",
        create,
        Words {
            id: "createKey",
            summary: "Create a key",
            description: "Creates a key that an MCP client sends as its bearer token. Only \
                    this answer shows the key, because the gateway stores just its hash.",
        },
    )
}

/// The caller that a new key identifies. Each name can have at most 1024 bytes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewKey {
    /// The user or service.
    #[schemars(length(min = 1, max = MAX_NAME), example = &"alice")]
    principal: String,
    /// The principal's tenant.
    #[schemars(length(min = 1, max = MAX_NAME))]
    tenant: Option<String>,
    /// The agent that acts for the principal.
    #[schemars(length(min = 1, max = MAX_NAME))]
    agent: Option<String>,
    /// What the key is for.
    #[schemars(length(min = 1, max = MAX_NAME))]
    purpose: Option<String>,
    /// The groups that policy sees.
    #[serde(default)]
    #[schemars(inner(length(min = 1, max = MAX_NAME)))]
    groups: Vec<String>,
    /// The scopes that policy sees.
    #[serde(default)]
    #[schemars(inner(length(min = 1, max = MAX_NAME)))]
    scopes: Vec<String>,
    /// How long the key works, such as `12h` or `90d`. By default it works until it is revoked.
    #[schemars(example = &"90d")]
    expires_in: Option<String>,
}

/// A new key, with its secret text.
#[derive(Serialize, JsonSchema)]
pub(super) struct CreatedKey {
    #[serde(flatten)]
    pub(super) described: Key,
    /// The bearer token for the client. It is never shown again.
    pub(super) key: String,
    /// One warning for each name that has white space at an end or an invisible character.
    pub(super) warnings: Vec<String>,
}

/// Policy's groups and users belong to no tenant, so a key's names could reach any.
async fn create(
    _: May<MANAGE>,
    _: AllTenants,
    State(core): State<Arc<Core>>,
    Body(new): Body<NewKey>,
) -> Answer<CreatedKey> {
    need_receipts(&core)?;
    let NewKey { principal, tenant, agent, purpose, groups, scopes, expires_in } = new;
    let identity =
        Identity { principal, tenant, agent, purpose, groups, scopes, ..Identity::default() };
    let mut warnings = Vec::new();
    for (field, given) in [
        ("principal", std::slice::from_ref(&identity.principal)),
        ("tenant", identity.tenant.as_slice()),
        ("agent", identity.agent.as_slice()),
        ("purpose", identity.purpose.as_slice()),
        ("group", &identity.groups),
        ("scope", &identity.scopes),
    ] {
        given.iter().try_for_each(|name| check_name(field, name))?;
        let odd = given.iter().filter(|name| names::has_hidden(name));
        warnings.extend(odd.map(|name| names::remark(field, name)));
    }
    let lifetime =
        expires_in.map(|text| humantime::parse_duration(&text).ok().filter(|time| !time.is_zero()));
    let lifetime = lifetime.map(|time| {
        time.ok_or_else(|| {
            Problem::bad("the key's lifetime must be a duration above zero, such as 12h or 90d")
        })
    });
    let (key, text) =
        core.identities.create_key(identity, lifetime.transpose()?.map(clock::after)).await?;
    Ok(Json(CreatedKey { described: describe(&core, key), key: text, warnings }))
}
