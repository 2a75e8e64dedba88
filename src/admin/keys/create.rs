//! `POST /v1/keys`.

use std::{collections::HashSet, sync::Arc};

use axum::{Json, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Key, delegation, describe,
    questions::{self, Question},
};
use crate::{
    admin::{
        Answer, Body, MANAGE, MAX_NAME, May, Problem, Route, Words, check_name, need_receipts,
    },
    gateway::Core,
    identity::End,
    lease::Identity,
};

pub(super) const BEYOND_LIMITS: &str =
    "You are an admin of one tenant, and a key would have more than you may give.";

pub(super) fn route() -> Route {
    Route::post(
        "/v1/keys",
        create,
        Words {
            id: "createKey",
            summary: "Create a key",
            description: "Creates a key that an MCP client sends as its bearer token. Only \
                this answer shows the key, because the gateway stores just its hash. Send \
                `dry_run` first to learn of names that are probably mistyped.",
        },
    )
    .fails(StatusCode::FORBIDDEN, BEYOND_LIMITS)
    .fails(StatusCode::CONFLICT, delegation::NO_ROOM)
}

/// The caller that a new key identifies. Each name can have at most 1024 bytes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewKey {
    /// The user or service.
    #[schemars(length(min = 1, max = MAX_NAME), example = &"alice")]
    principal: String,
    /// The principal's tenant. For an admin of one tenant, the default is that tenant.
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
    /// In place of `expires_in`: an RFC 3339 time, or a date for the end of that day in UTC.
    expires_at: Option<String>,
    /// Check the request, and make no key.
    #[serde(default)]
    dry_run: bool,
}

/// A new key, with its secret text.
#[derive(Serialize, JsonSchema)]
pub(super) struct CreatedKey {
    #[serde(flatten)]
    pub(super) described: Key,
    /// The bearer token for the client. It is never shown again.
    pub(super) key: String,
    /// What you should look at, such as a tenant or a group that nothing knows.
    pub(super) warnings: Vec<String>,
}

/// The answer to a dry run.
#[derive(Serialize, JsonSchema)]
struct CheckedKey {
    /// Always true.
    dry_run: bool,
    questions: Vec<Question>,
    /// The message of each question.
    warnings: Vec<String>,
}

/// The new key or, for a dry run, the questions about it.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum KeyOrCheck {
    Created(Box<CreatedKey>),
    Checked(CheckedKey),
}

async fn create(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    Body(new): Body<NewKey>,
) -> Answer<KeyOrCheck> {
    need_receipts(&core)?;
    let NewKey { principal, mut tenant, agent, purpose, mut groups, mut scopes, .. } = new;
    for names in [&mut groups, &mut scopes] {
        let mut seen = HashSet::new();
        names.retain(|name| seen.insert(name.clone()));
    }
    operator.confine(&mut tenant)?;
    let identity =
        Identity { principal, tenant, agent, purpose, groups, scopes, ..Identity::default() };
    for (field, given) in questions::named(&identity) {
        given.iter().try_for_each(|name| check_name(field, name))?;
    }
    let end =
        End::of(new.expires_in.as_deref(), new.expires_at.as_deref()).map_err(Problem::bad)?;
    delegation::may_hold(&core, &operator, &identity).await?;
    let questions = questions::about(&core, &operator, &[(None, &identity)]).await?;
    let warnings = questions.iter().map(|own| own.message.clone()).collect();
    if new.dry_run {
        return Ok(Json(KeyOrCheck::Checked(CheckedKey { dry_run: true, questions, warnings })));
    }
    delegation::need_room(&core, &operator, 1).await?;
    let (key, text) = core.identities.create_key(identity, end).await?;
    let created = CreatedKey { described: describe(&core, key), key: text, warnings };
    Ok(Json(KeyOrCheck::Created(created.into())))
}
