//! `/v1/quarantine`.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    APPROVE, Answer, Body, Id, May, Operator, Params, Problem, Reason, Route, Time, VIEW, Words,
    paging::{Listed, Paging},
};
use crate::{
    content::Search,
    gateway::Core,
    lease::{Event, Happening},
    results::{Held, Kept},
};

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/quarantine",
            list,
            Words {
                id: "listQuarantine",
                summary: "List withheld results",
                description: "Lists the results in quarantine, oldest first, without their content.",
            },
        ),
        Route::get(
            "/v1/quarantine/{id}",
            show,
            Words {
                id: "getWithheldResult",
                summary: "Read a withheld result",
                description: "Returns the result with its content, in which secrets are redacted. \
                    The gateway first writes a receipt that records who read the result.",
            },
        )
        .fails(StatusCode::BAD_REQUEST, "The stored result cannot be parsed."),
        Route::delete(
            "/v1/quarantine/{id}",
            discard,
            Words {
                id: "discardWithheldResult",
                summary: "Discard a withheld result",
                description: "Deletes the gateway's copy of the result.",
            },
        ),
        Route::post(
            "/v1/quarantine/{id}/declassify",
            declassify,
            Words {
                id: "declassifyWithheldResult",
                summary: "Release a withheld result",
                description: "Lets the result's owner fetch the result, whatever policy says.",
            },
        )
        .fails(StatusCode::FORBIDDEN, "You made the call yourself."),
    ]
}

/// A result in quarantine, without its content.
#[derive(Serialize, JsonSchema)]
struct WithheldResult {
    id: Id,
    /// The id of the call or task that produced the result.
    execution: Id,
    /// The task's id, or null for the result of a plain call.
    task: Option<Id>,
    /// The upstream that produced the result.
    upstream: Arc<str>,
    /// The tool that was called, if the call was to a tool.
    tool: Option<String>,
    /// The URL of the issuer of the owner's token, or `leasegate` for a key.
    issuer: String,
    /// The user or service that owns the result.
    principal: String,
    /// The principal's tenant.
    tenant: Option<String>,
    /// The agent that acted for the principal.
    agent: Option<String>,
    /// The id of the receipt of the decision that withheld the result.
    receipt: Option<Id>,
    /// The size of the result.
    bytes: usize,
    /// When the result was withheld.
    created_at: Time,
    /// When the gateway deletes the result.
    expires_at: Time,
    /// The operator's reason for releasing the result, or null if it was not released.
    declassified: Option<String>,
}

/// A result in quarantine, with its content.
#[derive(Serialize, JsonSchema)]
struct WithheldContent {
    #[serde(flatten)]
    result: WithheldResult,
    /// Whether the result holds a secret, which is not shown.
    redacted: bool,
    /// The server's result or error, as JSON text. Null if a secret is in the name of a member,
    /// where it cannot be redacted.
    content: Option<String>,
}

/// A page of withheld results.
#[derive(Serialize, JsonSchema)]
struct QuarantinePage {
    quarantine: Vec<WithheldResult>,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
}

async fn list(
    operator: May<VIEW>,
    Params(paging): Params<Paging>,
    State(core): State<Arc<Core>>,
) -> Answer<QuarantinePage> {
    let mut all = core.authority.lists.all::<Held>().await?;
    all.retain(|held| operator.sees(held.caller.tenant.as_ref()));
    let (quarantine, next) = paging.page(all.into_iter().map(describe))?;
    Ok(Json(QuarantinePage { quarantine, next }))
}

async fn show(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    id: Id,
) -> Answer<WithheldContent> {
    let held = find(&core, &operator, id).await?;
    let kept = core.enforcer.results.get(held.execution).await?.ok_or_else(unknown)?;
    let answer = Kept::answer(kept.outcome(), held.execution, core.settings.limits.nesting)
        .map_err(Problem::bad)?;
    let content = answer.result().or(answer.root().get("error")).ok_or_else(unknown)?;
    let found = core.screens.scanner.scan(
        content,
        Search { author: Some(&held.upstream), ..Search::SECRETS },
        |_, _| false,
    );
    core.authority.record(held.event(Happening::QuarantineRead)).await?;
    let content = (!found.in_name).then(|| found.edits.render(content));
    Ok(Json(WithheldContent { result: describe(held), redacted: found.has_secret, content }))
}

async fn discard(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    id: Id,
) -> Answer<WithheldResult> {
    let held = find(&core, &operator, id).await?;
    core.authority.record(held.event(Happening::QuarantineDiscarded)).await?;
    core.enforcer.quarantine.discard(&held).await?;
    Ok(Json(describe(held)))
}

async fn declassify(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    id: Id,
    Body(reason): Body<Reason>,
) -> Answer<WithheldResult> {
    let reason = reason.checked()?;
    let held = find(&core, &operator, id).await?;
    operator.need_other_than(&held.caller)?;
    core.authority
        .record(Event { reason: Some(reason.clone()), ..held.event(Happening::Declassified) })
        .await?;
    Ok(Json(describe(
        core.enforcer.quarantine.declassify(held.id, &reason).await?.ok_or_else(unknown)?,
    )))
}

async fn find(core: &Core, operator: &Operator, id: Id) -> Result<Held, Problem> {
    core.enforcer
        .quarantine
        .get(id.0)
        .await?
        .filter(|held| operator.sees(held.caller.tenant.as_ref()))
        .ok_or_else(unknown)
}

fn unknown() -> Problem {
    Problem::not_found("no result in quarantine has this id; the result may have expired")
}

fn describe(held: Held) -> WithheldResult {
    WithheldResult {
        id: Id(held.id),
        execution: Id(held.execution),
        task: held.is_task.then_some(Id(held.execution)),
        upstream: held.upstream,
        tool: held.tool,
        issuer: held.caller.issuer,
        principal: held.caller.principal,
        tenant: held.caller.tenant,
        agent: held.caller.agent,
        receipt: held.receipt.map(Id),
        bytes: held.bytes,
        created_at: Time(held.created_at),
        expires_at: Time(held.expires_at),
        declassified: held.declassified.map(|(reason, _)| reason),
    }
}

impl Listed for WithheldResult {
    fn position(&self) -> (Option<Time>, Id) {
        (Some(self.created_at), self.id)
    }
}
