//! `/v1/quarantine`.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    APPROVE, Answer, Body, Id, May, Operator, Params, Problem, Reason, Route, Time, VIEW, Words,
    bars::{self, Bar, Bars},
    filter::{Filter, Names},
    paging::Listed,
    values::OptionalReason,
};
use crate::{
    content::Search,
    gateway::Core,
    lease::{Attributions, Event, Happening},
    results::{Held, Kept, Obstacle, Standing},
};

/// How many results' tasks are looked up at once.
const AT_ONCE: usize = 32;
const BARRED: &str = "You may not read or release this result. Its `obstacle` says why.";

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/quarantine",
            list,
            Words {
                id: "listQuarantine",
                summary: "List withheld results",
                description: "Lists the results in quarantine, without their content.",
            },
        )
        .fails(StatusCode::FORBIDDEN, super::OTHER_TENANT),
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
        .fails(StatusCode::BAD_REQUEST, "The stored result cannot be parsed.")
        .fails(StatusCode::FORBIDDEN, BARRED),
        Route::delete(
            "/v1/quarantine/{id}",
            discard,
            Words {
                id: "discardWithheldResult",
                summary: "Discard a withheld result",
                description: "Deletes the gateway's copy of the result. It does not come back when \
                    its owner asks for it again.",
            },
        )
        .fails(StatusCode::FORBIDDEN, "You are not an approver for the result's upstream."),
        Route::post(
            "/v1/quarantine/{id}/declassify",
            declassify,
            Words {
                id: "declassifyWithheldResult",
                summary: "Release a withheld result",
                description: "Lets the result's owner fetch the result, whatever policy says.",
            },
        )
        .fails(StatusCode::FORBIDDEN, BARRED)
        .fails(StatusCode::CONFLICT, "The owner could not fetch the result. The error says why."),
    ]
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct WithStatus {
    /// Only results with this status.
    status: Option<Status>,
}

/// A result is `expired` once its task is gone. Its owner can then never fetch it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "WithheldStatus")]
enum Status {
    Withheld,
    Declassified,
    Expired,
}

/// A result in quarantine, without its content.
#[derive(Serialize, JsonSchema)]
struct WithheldResult {
    id: Id,
    status: Status,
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
    /// Until when the owner can fetch the result. A task's TTL counts, and its server may renew that.
    expires_at: Time,
    /// When the gateway deletes the result.
    kept_until: Time,
    /// The operator's reason for releasing the result, or null unless it is released now.
    declassified: Option<String>,
    /// The latest declassification, whether or not it still holds.
    declassification: Option<Declassification>,
    /// Why you may not declassify the result, or why that would release nothing now. Null if it
    /// would work.
    obstacle: Option<&'static str>,
    /// Whether you made the call, and so can neither read nor release its result.
    own: bool,
    /// What keeps you from reading or releasing it, besides your role.
    barred: Option<Bar>,
}

/// An operator's release of a withheld result.
#[derive(Serialize, JsonSchema)]
struct Declassification {
    /// The operator's name, or null for a declassification that release 0.1.0 took.
    by: Option<Arc<str>>,
    at: Option<Time>,
    reason: String,
    /// Whether the owner can fetch the result by it. A later revocation of the owner ends it for good.
    holds: bool,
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
    /// How many results all the pages have.
    total: usize,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
}

async fn list(
    operator: May<VIEW>,
    Params(filter): Params<Filter<WithStatus>>,
    State(core): State<Arc<Core>>,
) -> Answer<QuarantinePage> {
    let filter = filter.checked(&core, &operator).await?;
    core.authority.revocations.catch_up().await?;
    let mut all = core.authority.lists.all::<Held>().await?;
    all.retain(|Held { id, caller, upstream, tool, execution, .. }| {
        let names = Names { id: *id, caller, upstream, tool: tool.as_deref() };
        filter.admits(names, &[&execution.to_string()])
    });
    let releases = Attributions::load(&core.authority.lists, None).await?;
    let bars = Bars::load(&core, &operator, all.iter().map(|own| &own.caller).collect()).await?;
    let described =
        Vec::from_iter(all.iter().map(|held| describe(&core, &operator, held, &releases, &bars)));
    let described: Vec<_> = stream::iter(described).buffered(AT_ONCE).try_collect().await?;
    let mut wanted = Vec::from_iter(described.into_iter().flatten());
    wanted.retain(|result| filter.own.status.is_none_or(|status| result.status == status));
    let total = wanted.len();
    let (quarantine, next) = filter.paging().page(wanted.into_iter())?;
    Ok(Json(QuarantinePage { quarantine, total, next }))
}

async fn show(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    id: Id,
) -> Answer<WithheldContent> {
    let (held, result) = find(&core, &operator, id).await?;
    bars::need_none(result.barred)?;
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
    Ok(Json(WithheldContent { result, redacted: found.has_secret, content }))
}

async fn discard(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    id: Id,
    Params(reason): Params<OptionalReason>,
) -> Answer<WithheldResult> {
    let reason = reason.checked()?;
    let (held, result) = find(&core, &operator, id).await?;
    bars::need_upstream(&operator, &held.upstream)?;
    core.authority.record(Event { reason, ..held.event(Happening::QuarantineDiscarded) }).await?;
    core.enforcer.quarantine.discard(&held).await?;
    Ok(Json(result))
}

async fn declassify(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    id: Id,
    Body(reason): Body<Reason>,
) -> Answer<WithheldResult> {
    let reason = reason.checked()?;
    let (held, result) = find(&core, &operator, id).await?;
    bars::need_none(result.barred)?;
    let is_stored = core.enforcer.results.encrypted(held.execution).await?.is_some();
    let lost = (!is_stored).then_some("the gateway has no copy of this result to release");
    if let Some(obstacle) = result.obstacle.or(lost) {
        return Err(Problem(StatusCode::CONFLICT, obstacle.into()));
    }
    core.authority
        .record(Event { reason: Some(reason.clone()), ..held.event(Happening::Declassified) })
        .await?;
    core.enforcer.quarantine.declassify(&held, &reason).await?.ok_or_else(unknown)?;
    Ok(Json(find(&core, &operator, id).await?.1))
}

async fn find(
    core: &Core,
    operator: &Operator,
    Id(id): Id,
) -> Result<(Held, WithheldResult), Problem> {
    core.authority.revocations.catch_up().await?;
    let held = core.enforcer.quarantine.get(id).await?;
    let held =
        held.filter(|held| operator.sees(held.caller.tenant.as_ref())).ok_or_else(unknown)?;
    let releases = Attributions::load(&core.authority.lists, Some(id)).await?;
    let bars = Bars::load(core, operator, vec![&held.caller]).await?;
    let result = describe(core, operator, &held, &releases, &bars).await?.ok_or_else(unknown)?;
    Ok((held, result))
}

fn unknown() -> Problem {
    Problem::not_found("no result in quarantine has this id; it may have expired or been discarded")
}

/// Returns `None` for a result that has been discarded.
async fn describe(
    core: &Core,
    operator: &Operator,
    held: &Held,
    releases: &Attributions,
    bars: &Bars<'_>,
) -> Result<Option<WithheldResult>, Problem> {
    let standing = core.enforcer.quarantine.standing(held).await?;
    let Some(Standing { expires_at, is_declassified, obstacle }) = standing else {
        return Ok(None);
    };
    let is_served = core.settings.upstreams.contains_key(&*held.upstream);
    let (holds, release) =
        (is_declassified && is_served, releases.of(held.id, held.declassification()));
    let reason = held.declassified.clone().map(|(reason, _)| reason);
    let barred = bars.on(&held.caller, &held.upstream);
    Ok(Some(WithheldResult {
        id: Id(held.id),
        status: match obstacle {
            Some(Obstacle::TaskGone) => Status::Expired,
            _ if holds => Status::Declassified,
            _ => Status::Withheld,
        },
        execution: Id(held.execution),
        task: held.is_task.then_some(Id(held.execution)),
        upstream: held.upstream.clone(),
        tool: held.tool.clone(),
        issuer: held.caller.issuer.clone(),
        principal: held.caller.principal.clone(),
        tenant: held.caller.tenant.clone(),
        agent: held.caller.agent.clone(),
        receipt: held.receipt.map(Id),
        bytes: held.bytes,
        created_at: Time(held.created_at),
        expires_at: Time(expires_at),
        kept_until: Time(held.expires_at),
        declassified: reason.clone().filter(|_| holds),
        declassification: reason.map(|reason| Declassification {
            by: release.map(|release| release.by.clone()),
            at: release.map(|release| Time(release.at)),
            reason,
            holds,
        }),
        obstacle: barred.map(Bar::words).or(obstacle.map(in_words)).or((!is_served).then_some(
            "this result's upstream is no longer in the config, so its owner cannot fetch it",
        )),
        own: operator.is(&held.caller),
        barred,
    }))
}

fn in_words(obstacle: Obstacle) -> &'static str {
    match obstacle {
        Obstacle::TaskGone => "this result's task has expired, so its owner can no longer fetch it",
        Obstacle::KeyExpired => "the key that owns this result has expired, so nobody can fetch it",
        Obstacle::OwnerRevoked => {
            "this result's owner is revoked, and cannot fetch it while that revocation is in force"
        }
    }
}

impl Listed for WithheldResult {
    fn position(&self) -> (Option<Time>, Id) {
        (Some(self.created_at), self.id)
    }
}
