//! `/v1/approvals`.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::StatusCode,
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use uuid::Uuid;

use super::{APPROVE, Answer, May, Operator, Problem, Reason, VIEW, paging::Paging};
use crate::{
    clock::rfc3339,
    gateway::Core,
    lease::{Event, Happening, MAX_GRANT_TIME, MAX_USES, Request, RequestStatus, Ruling, Target},
};

const GRANT_TIME: Duration = Duration::from_secs(15 * 60);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Filter {
    status: Option<RequestStatus>,
    limit: Option<usize>,
    after: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Grant {
    reason: String,
    uses: Option<i64>,
    expires_in: Option<String>,
}

pub(super) async fn list(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
    filter: Result<Query<Filter>, QueryRejection>,
) -> Answer {
    let Filter { status, limit, after } = filter?.0;
    core.authority.revocations.catch_up().await?;
    let mut all = core.authority.approvals.list(None).await?;
    all.retain(|request| status.is_none_or(|status| request.status == status));
    all.retain(|request| operator.sees(request.caller.tenant.as_ref()));
    Paging { limit, after }
        .page("approvals", all.iter().map(|request| describe(request, &operator)))
}

pub(super) async fn show(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
    id: Result<Path<Uuid>, PathRejection>,
) -> Answer {
    Ok(Json(describe(&find(&core, &operator, id?.0).await?, &operator)))
}

pub(super) async fn approve(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    id: Result<Path<Uuid>, PathRejection>,
    body: Bytes,
) -> Answer {
    let Grant { reason, uses, expires_in } = serde_json::from_slice(&body)?;
    let uses = u8::try_from(uses.unwrap_or(1)).ok().filter(|uses| (1..=MAX_USES).contains(uses));
    let time = expires_in.map_or(Some(GRANT_TIME), |text| humantime::parse_duration(&text).ok());
    let time = time.filter(|time| !time.is_zero() && *time <= MAX_GRANT_TIME);
    let ruling = Ruling::Approve {
        uses: uses.ok_or_else(|| Problem::bad("give `uses` as 1, 2 or 3"))?,
        time: time
            .ok_or_else(|| Problem::bad(r#"give `expires_in` as a time of at most "60m""#))?,
    };
    rule(core, operator, id?.0, ruling, Reason { reason }).await
}

pub(super) async fn deny(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    id: Result<Path<Uuid>, PathRejection>,
    body: Bytes,
) -> Answer {
    rule(core, operator, id?.0, Ruling::Deny, serde_json::from_slice(&body)?).await
}

async fn rule(
    core: Arc<Core>,
    operator: May<APPROVE>,
    id: Uuid,
    ruling: Ruling,
    reason: Reason,
) -> Answer {
    let reason = reason.checked()?;
    // Of two rulings at one gateway, the second then finds that it is too late.
    static RULING: Mutex<()> = Mutex::const_new(());
    let _turn = RULING.lock().await;
    core.authority.revocations.catch_up().await?;
    let request = find(&core, &operator, id).await?;
    super::need_receipts(&core)?;
    if matches!(ruling, Ruling::Approve { .. }) {
        operator.need_other_than(&request.caller)?;
        // First, so that no crash leaves a grant of which nobody knows who gave it.
        if request.status == RequestStatus::Pending {
            let approved = request.event(Happening::Approved);
            core.authority.record(Event { reason: Some(reason.clone()), ..approved }).await?;
        }
    }
    match core.authority.approvals.rule_on(id, &ruling, &reason).await?.ok_or_else(unknown)? {
        (request, true) => Ok(Json(describe(&request, &operator))),
        (request, false) => {
            let problem = format!(
                "this request is no longer pending: its status is {}",
                json!(request.status)
            );
            Err(Problem(StatusCode::CONFLICT, problem))
        }
    }
}

async fn find(core: &Core, operator: &Operator, id: Uuid) -> Result<Request, Problem> {
    let mut all = core.authority.approvals.list(Some(id)).await?.into_iter();
    all.find(|own| own.id == id && operator.sees(own.caller.tenant.as_ref())).ok_or_else(unknown)
}

fn unknown() -> Problem {
    Problem::not_found("no request has this id")
}

fn describe(request: &Request, operator: &Operator) -> Value {
    let caller = &request.caller;
    let view = if operator.may(APPROVE) { request.view.as_ref() } else { None };
    let (kind, name) = match &request.target {
        Target::Tool(name) => ("tool", name.as_str()),
        Target::Prompt(name) => ("prompt", name.as_str()),
        Target::Resource(uri) => ("resource", uri.as_str()),
        Target::Upstream => ("upstream", &*request.upstream),
    };
    json!({
        "id": request.id,
        "status": request.status,
        "upstream": request.upstream,
        "kind": kind,
        "name": name,
        "effect": request.effect,
        "issuer": caller.issuer,
        "principal": caller.principal,
        "tenant": caller.tenant,
        "agent": caller.agent,
        "purpose": caller.purpose,
        "session": caller.session,
        // As text, since a parser could round a number that is being approved.
        "view": view,
        "request_hash": request.hash,
        "created_at": rfc3339(request.created_at),
        "expires_at": rfc3339(request.expires_at),
        "uses_left": request.uses_left,
        "reason": request.reason,
    })
}
