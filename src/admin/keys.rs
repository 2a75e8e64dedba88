//! `/v1/keys`.

use std::sync::Arc;

use axum::{Json, extract::State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    AllTenants, Answer, Body, Fleet, Id, MANAGE, MAX_NAME, May, Params, Problem, Route, Time, VIEW,
    Words, check_name, names, need_receipts,
    paging::{Listed, Paging},
    revocations::{self, Enforced},
    values::OptionalReason,
};
use crate::{clock, gateway::Core, identity, lease::Identity};

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/keys",
            list,
            Words {
                id: "listKeys",
                summary: "List keys",
                description: "Lists the gateway's own keys, oldest first. Revoked and expired keys \
                    are included. The list never shows a key's secret text.",
            },
        ),
        Route::post(
            "/v1/keys",
            create,
            Words {
                id: "createKey",
                summary: "Create a key",
                description: "Creates a key that an MCP client sends as its bearer token. Only \
                    this answer shows the key, because the gateway stores just its hash.",
            },
        ),
        Route::delete(
            "/v1/keys/{id}",
            revoke,
            Words {
                id: "revokeKey",
                summary: "Revoke a key",
                description: "Revokes the key and stops its work. This revocation cannot be lifted.",
            },
        ),
    ]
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

/// One of the gateway's own keys, without its secret text.
#[derive(Serialize, JsonSchema)]
struct Key {
    /// The key's id, which is also its caller's `session`.
    id: Id,
    status: KeyStatus,
    /// The user or service.
    principal: String,
    /// The principal's tenant.
    tenant: Option<String>,
    /// The agent that acts for the principal.
    agent: Option<String>,
    /// What the key is for.
    purpose: Option<String>,
    /// The groups that policy sees.
    groups: Vec<String>,
    /// The scopes that policy sees.
    scopes: Vec<String>,
    /// When the key was created.
    created_at: Option<Time>,
    /// When the key stops working, or null if it does not expire.
    expires_at: Option<Time>,
}

/// Whether a key works. A key is also `revoked` while a revocation of its names is in force.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum KeyStatus {
    Active,
    Expired,
    Revoked,
}

/// A new key, with its secret text.
#[derive(Serialize, JsonSchema)]
struct CreatedKey {
    #[serde(flatten)]
    described: Key,
    /// The bearer token for the client. It is never shown again.
    key: String,
    /// One warning for each name that has white space at an end or an invisible character.
    warnings: Vec<String>,
}

/// A page of keys.
#[derive(Serialize, JsonSchema)]
struct KeyPage {
    keys: Vec<Key>,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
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

async fn list(
    operator: May<VIEW>,
    Params(paging): Params<Paging>,
    State(core): State<Arc<Core>>,
) -> Answer<KeyPage> {
    let keys = core.identities.keys.list().await?;
    let seen = keys.into_iter().filter(|key| operator.sees(key.identity.tenant.as_ref()));
    let (keys, next) = paging.page(seen.map(|key| describe(&core, key)))?;
    Ok(Json(KeyPage { keys, next }))
}

async fn revoke(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Id(id): Id,
    Params(reason): Params<OptionalReason>,
) -> Answer<Enforced> {
    let reason = reason.checked()?;
    let key = core.identities.keys.find(id).await?;
    let key = key
        .filter(|key| operator.sees(key.identity.tenant.as_ref()))
        .ok_or_else(|| Problem::not_found("no key has this id"))?;
    revocations::enforce(&core, &operator, &fleet, key.subject(), Some(&key.identity), reason).await
}

fn describe(core: &Core, identity::Key { id, identity }: identity::Key) -> Key {
    let status = match identity.expires_at {
        _ if core.authority.revocations.standing(&identity).revoked => KeyStatus::Revoked,
        Some(at) if at <= clock::now() => KeyStatus::Expired,
        _ => KeyStatus::Active,
    };
    Key {
        id: Id(id),
        status,
        principal: identity.principal,
        tenant: identity.tenant,
        agent: identity.agent,
        purpose: identity.purpose,
        groups: identity.groups,
        scopes: identity.scopes,
        created_at: identity.issued_at.map(Time),
        expires_at: identity.expires_at.map(Time),
    }
}

impl Listed for Key {
    fn position(&self) -> (Option<Time>, Id) {
        (self.created_at, self.id)
    }
}
