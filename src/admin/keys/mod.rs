//! `/v1/keys`.

mod change;
mod create;
mod dates;
mod delegation;
mod import;
mod in_force;
mod list;
mod questions;
mod sheet;

use std::sync::Arc;

use axum::extract::State;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use self::create::CreatedKey;
use super::{
    Answer, Fleet, Id, MANAGE, May, Operator, Params, Problem, Route, Time, Words,
    paging::Listed,
    revocations::{self, Enforced},
    values::OptionalReason,
};
use crate::{
    gateway::Core,
    identity::{self, LastUse},
};

pub(super) fn routes() -> Vec<Route> {
    let own = [
        create::route(),
        import::route(),
        Route::delete(
            "/v1/keys/{id}",
            revoke,
            Words {
                id: "revokeKey",
                summary: "Revoke a key",
                description: "Revokes the key and stops its work. This revocation cannot be lifted.",
            },
        ),
    ];
    list::routes().into_iter().chain(own).chain(change::routes()).collect()
}

/// One of the gateway's own keys, without its secret text.
#[derive(Serialize, JsonSchema)]
struct Key {
    /// The key's id, which is also its caller's `session`.
    id: Id,
    status: KeyStatus,
    /// Whether it will never work again, because it has expired or is revoked permanently.
    ended: bool,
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
    /// The operator who created it. A key from release 0.1.0 names none.
    created_by: Option<Arc<str>>,
    /// When the key stops working, or null if it does not expire.
    expires_at: Option<Time>,
    /// When its groups, scopes or end last changed.
    updated_at: Option<Time>,
    /// When it was last given a new text.
    rotated_at: Option<Time>,
    /// Every operator who has rotated it.
    rotated_by: Vec<Arc<str>>,
    /// When it was last accepted, with any of its texts. This can lag by a minute.
    last_used_at: Option<Time>,
    /// When the text from before the last rotation stops working, or null unless it still works.
    previous_expires_at: Option<Time>,
    /// When an earlier text was last accepted, or null if none was since the last rotation.
    previous_last_used_at: Option<Time>,
}

/// Whether a key works. A key is also `revoked` while a revocation of its names is in force.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum KeyStatus {
    Active,
    Expired,
    Revoked,
}

async fn revoke(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Id(id): Id,
    Params(reason): Params<OptionalReason>,
) -> Answer<Enforced> {
    let reason = reason.checked()?;
    let key = find(&core, &operator, id).await?;
    revocations::enforce(&core, &operator, &fleet, key.subject(), Some(&key.identity), reason).await
}

/// Another tenant's key looks like one that was never made.
async fn find(core: &Core, operator: &Operator, id: Uuid) -> Result<identity::Key, Problem> {
    let key = core.identities.keys.find(id).await?;
    key.filter(|key| operator.sees(key.identity.tenant.as_ref()))
        .ok_or_else(|| Problem::not_found("no key has this id"))
}

fn has_ended(core: &Core, key: &identity::Key) -> bool {
    key.identity.has_expired()
        || core.authority.revocations.of_subject(&key.subject()).iter().any(|own| own.permanent)
}

async fn describe_with_use(core: &Core, key: identity::Key) -> Result<Key, Problem> {
    let last = core.identities.uses.of(key.id).await?;
    Ok(describe(core, key).used(last))
}

/// Describes a key as one that was never used.
fn describe(core: &Core, key: identity::Key) -> Key {
    let ended = has_ended(core, &key);
    let identity::Key { id, identity, created_by, changes, .. } = key;
    let status = if core.authority.revocations.standing(&identity).revoked {
        KeyStatus::Revoked
    } else if identity.has_expired() {
        KeyStatus::Expired
    } else {
        KeyStatus::Active
    };
    let previous_end = changes.previous_end.filter(|end| !ended && !end.has_passed());
    let key_end = identity.expires_at.unwrap_or(u64::MAX);
    Key {
        id: Id(id),
        status,
        ended,
        principal: identity.principal,
        tenant: identity.tenant,
        agent: identity.agent,
        purpose: identity.purpose,
        groups: identity.groups,
        scopes: identity.scopes,
        created_at: identity.issued_at.map(Time),
        created_by,
        expires_at: identity.expires_at.map(Time),
        updated_at: changes.updated_at.map(Time),
        rotated_at: changes.rotated_at.map(Time),
        rotated_by: changes.rotated_by,
        last_used_at: None,
        previous_expires_at: previous_end.map(|end| Time(end.at.min(key_end))),
        previous_last_used_at: None,
    }
}

impl Key {
    fn used(self, last: LastUse) -> Self {
        let previous = last.previous_at.map(Time).filter(|at| Some(*at) >= self.rotated_at);
        Self { last_used_at: last.at.map(Time), previous_last_used_at: previous, ..self }
    }
}

impl Listed for Key {
    fn position(&self) -> (Option<Time>, Id) {
        (self.created_at, self.id)
    }
}
