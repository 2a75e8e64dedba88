//! `/v1/keys`.

mod create;

use std::sync::Arc;

use axum::{Json, extract::State};
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    Answer, Fleet, Id, MANAGE, May, Params, Problem, Route, Time, VIEW, Words,
    paging::{Listed, Paging},
    revocations::{self, Enforced},
    values::OptionalReason,
};
use crate::{clock, gateway::Core, identity};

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
        create::route(),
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

/// A page of keys.
#[derive(Serialize, JsonSchema)]
struct KeyPage {
    keys: Vec<Key>,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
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
