//! `/v1/approvals`.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Mutex;
use uuid::Uuid;

use super::{
    APPROVE, Answer, Body, Caller, Id, MAX_NAME, May, Operator, Params, Problem, Reason, Route,
    Time, VIEW, Words,
    bars::{self, Bar, Bars},
    filter::{Filter, Names},
    paging::Listed,
    summary::{self, Argument},
};
use crate::{
    clock,
    gateway::Core,
    lease::{
        Attributions, Effect, Event, Happening, MAX_GRANT_TIME, MAX_USES, Request, RequestStatus,
        Ruling, Target, View,
    },
    secret::Digest,
};

const GRANT_TIME: Duration = Duration::from_secs(15 * 60);

pub(super) fn routes() -> Vec<Route> {
    let too_late = "The request is no longer pending.";
    vec![
        Route::get(
            "/v1/approvals",
            list,
            Words {
                id: "listApprovals",
                summary: "List approval requests",
                description: "Lists the calls that need a person's approval. A request stays \
                    listed for a day after it expires. `search` also looks at its `summary`.",
            },
        )
        .fails(StatusCode::FORBIDDEN, super::OTHER_TENANT),
        Route::get(
            "/v1/approvals/{id}",
            show,
            Words {
                id: "getApproval",
                summary: "Get an approval request",
                description: "Returns one request. Only an approver or an admin sees the call's \
                    arguments.",
            },
        ),
        Route::post(
            "/v1/approvals/{id}/approve",
            approve,
            Words {
                id: "approveRequest",
                summary: "Approve a request",
                description: "Lets the requester repeat exactly this call. Policy decides again \
                    when the call is repeated.",
            },
        )
        .fails(StatusCode::FORBIDDEN, "You may not approve this request. Its `obstacle` says why.")
        .fails(StatusCode::CONFLICT, too_late),
        Route::post(
            "/v1/approvals/{id}/deny",
            deny,
            Words {
                id: "denyRequest",
                summary: "Deny a request",
                description: "Refuses repeats of this call until the request expires. The \
                    requester is not told your reason.",
            },
        )
        .fails(StatusCode::FORBIDDEN, "You are not an approver for the request's upstream.")
        .fails(StatusCode::CONFLICT, too_late),
    ]
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct WithStatus {
    /// Only requests with this status. Use `pending` for the requests that wait for a decision.
    status: Option<RequestStatus>,
}

/// The terms of an approval.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Grant {
    /// Why you approve, in at most 1024 bytes. The receipt keeps the reason, encrypted.
    #[schemars(length(min = 1, max = MAX_NAME), example = &"ticket 4411")]
    reason: String,
    /// How many times the call may be made. The default is 1.
    #[schemars(range(min = 1, max = MAX_USES))]
    uses: Option<i64>,
    /// How long the approval lasts. The default is `15m`, and the maximum is `60m`.
    #[schemars(example = &"30m")]
    expires_in: Option<String>,
}

/// A request for a person's approval of one call.
#[derive(Serialize, JsonSchema)]
struct Approval {
    id: Id,
    status: RequestStatus,
    /// The upstream that would get the call.
    upstream: Arc<str>,
    kind: TargetKind,
    /// The name of the tool, prompt or upstream, or the URI of the resource.
    name: String,
    effect: Effect,
    #[serde(flatten)]
    caller: Caller,
    /// The call's arguments. Null unless you are an admin or an approver for its upstream, and null
    /// once the request is over.
    view: Option<View>,
    /// A keyed hash of the call and its owner. An approval applies only to calls with this hash.
    request_hash: Digest,
    /// When the call first arrived.
    created_at: Time,
    /// When the request expires or, once it is approved, when the approval does.
    expires_at: Time,
    /// How many more times the approved call may be made.
    uses_left: u8,
    /// The reason that the operator gave for approving or denying.
    reason: Option<String>,
    /// What the operator decided, whatever has become of the request since.
    decision: Option<Decision>,
    /// The operator's name. Null without a decision, and for one that release 0.1.0 took.
    decided_by: Option<Arc<str>>,
    /// When the operator decided.
    decided_at: Option<Time>,
    /// Up to four of the arguments: those that policy sees, then numbers, then the rest. Empty
    /// while `view` is null.
    summary: Vec<Argument>,
    /// How many values of the arguments the summary leaves out.
    summary_omits: usize,
    /// Whether you made the call, and so cannot approve it.
    own: bool,
    /// What keeps you from approving it, besides your role.
    barred: Option<Bar>,
    /// The same, as a sentence.
    obstacle: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "ApprovalDecision")]
enum Decision {
    Approved,
    Denied,
}

/// What a call is addressed to.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum TargetKind {
    Tool,
    Prompt,
    Resource,
    Upstream,
}

/// A page of approval requests.
#[derive(Serialize, JsonSchema)]
struct ApprovalPage {
    approvals: Vec<Approval>,
    /// How many requests all the pages have.
    total: usize,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
}

async fn list(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
    Params(filter): Params<Filter<WithStatus>>,
) -> Answer<ApprovalPage> {
    let filter = filter.checked(&core, &operator).await?;
    core.authority.revocations.catch_up().await?;
    let mut all = core.authority.approvals.list(None).await?;
    all.retain(|request| filter.own.status.is_none_or(|status| request.status == status));
    all.retain(|request| operator.sees(request.caller.tenant.as_ref()));
    let rulings = Attributions::load(&core.authority.lists, None).await?;
    let bars = Bars::load(&core, &operator, all.iter().map(|own| &own.caller).collect()).await?;
    let wanted = Vec::from_iter(all.into_iter().filter_map(|request| {
        let (id, caller) = (request.id, &request.caller.clone());
        let own = describe(&core, &operator, request, &rulings, &bars);
        let names = Names { id, caller, upstream: &own.upstream, tool: Some(&own.name) };
        let values = Vec::from_iter(own.summary.iter().map(|argument| &*argument.value));
        filter.admits(names, &values).then_some(own)
    }));
    let total = wanted.len();
    let (approvals, next) = filter.paging().page(wanted.into_iter())?;
    Ok(Json(ApprovalPage { approvals, total, next }))
}

async fn show(operator: May<VIEW>, State(core): State<Arc<Core>>, Id(id): Id) -> Answer<Approval> {
    answer(&core, &operator, find(&core, &operator, id).await?).await
}

async fn approve(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    Id(id): Id,
    Body(Grant { reason, uses, expires_in }): Body<Grant>,
) -> Answer<Approval> {
    let uses = u8::try_from(uses.unwrap_or(1)).ok().filter(|uses| (1..=MAX_USES).contains(uses));
    let time = expires_in.map_or(Some(GRANT_TIME), |text| humantime::parse_duration(&text).ok());
    let time = time.filter(|time| !time.is_zero() && *time <= MAX_GRANT_TIME);
    let ruling = Ruling::Approve {
        uses: uses.ok_or_else(|| Problem::bad("an approval can allow 1, 2 or 3 uses"))?,
        time: time.ok_or_else(|| {
            Problem::bad(
                "an approval can last at most 60 minutes; write its lifetime like 90s or 15m",
            )
        })?,
    };
    rule(core, operator, id, ruling, Reason { reason }).await
}

async fn deny(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    Id(id): Id,
    Body(reason): Body<Reason>,
) -> Answer<Approval> {
    rule(core, operator, id, Ruling::Deny, reason).await
}

async fn rule(
    core: Arc<Core>,
    operator: May<APPROVE>,
    id: Uuid,
    ruling: Ruling,
    reason: Reason,
) -> Answer<Approval> {
    let reason = reason.checked()?;
    // Of two rulings at one gateway, the second then finds that it is too late.
    static RULING: Mutex<()> = Mutex::const_new(());
    let _turn = RULING.lock().await;
    core.authority.revocations.catch_up().await?;
    let request = find(&core, &operator, id).await?;
    bars::need_upstream(&operator, &request.upstream)?;
    super::need_receipts(&core)?;
    if let Ruling::Approve { uses, time } = ruling {
        let bars = Bars::load(&core, &operator, vec![&request.caller]).await?;
        bars::need_none(bars.on(&request.caller, &request.upstream))?;
        // First, so that no crash leaves a grant of which nobody knows who gave it.
        if request.status == RequestStatus::Pending {
            let terms = json!({ "uses": uses, "expires_at": Time(clock::after(time)) });
            let approved = request.event_with(Happening::Approved, terms);
            core.authority.record(Event { reason: Some(reason.clone()), ..approved }).await?;
        }
    }
    match core.authority.approvals.rule_on(&request, &ruling, &reason).await?.ok_or_else(unknown)? {
        (request, true) => answer(&core, &operator, request).await,
        (request, false) => {
            let Json(now) = answer(&core, &operator, request).await?;
            let by = now.decided_by.as_deref().unwrap_or("an operator");
            let why = match now.decision {
                Some(Decision::Approved) => format!("{by} has approved it"),
                Some(Decision::Denied) => format!("{by} has denied it"),
                None if now.status == RequestStatus::Revoked => "its caller was revoked".into(),
                None => "it has expired".into(),
            };
            Err(Problem(StatusCode::CONFLICT, format!("this request is no longer pending: {why}")))
        }
    }
}

async fn find(core: &Core, operator: &Operator, id: Uuid) -> Result<Request, Problem> {
    let mut all = core.authority.approvals.list(Some(id)).await?.into_iter();
    all.find(|own| own.id == id && operator.sees(own.caller.tenant.as_ref())).ok_or_else(unknown)
}

fn unknown() -> Problem {
    Problem::not_found("no approval request has this id")
}

async fn answer(core: &Core, operator: &Operator, request: Request) -> Answer<Approval> {
    let rulings = Attributions::load(&core.authority.lists, Some(request.id)).await?;
    let bars = Bars::load(core, operator, vec![&request.caller]).await?;
    Ok(Json(describe(core, operator, request, &rulings, &bars)))
}

fn describe(
    core: &Core,
    operator: &Operator,
    mut request: Request,
    rulings: &Attributions,
    bars: &Bars<'_>,
) -> Approval {
    let ruling = rulings.of(request.id, request.ruling());
    let decision =
        request.was_approved().map(|was| if was { Decision::Approved } else { Decision::Denied });
    let may_read = operator.may(APPROVE) && operator.covers(&request.upstream);
    let view = request.view.take().filter(|_| may_read);
    let barred = bars.on(&request.caller, &request.upstream);
    let rule = core.settings.upstreams.get(&*request.upstream).and_then(|upstream| match &request
        .target
    {
        Target::Tool(name) => upstream.tools.rule(name),
        Target::Prompt(name) => upstream.prompts.rule(name),
        Target::Resource(_) | Target::Upstream => None,
    });
    let summarize = |view: &View| summary::of(&view.arguments, rule, core.settings.limits.nesting);
    let (summary, summary_omits) = view.as_ref().map(summarize).unwrap_or_default();
    let (kind, name) = match request.target {
        Target::Tool(name) => (TargetKind::Tool, name),
        Target::Prompt(name) => (TargetKind::Prompt, name),
        Target::Resource(uri) => (TargetKind::Resource, uri),
        Target::Upstream => (TargetKind::Upstream, request.upstream.to_string()),
    };
    Approval {
        id: Id(request.id),
        status: request.status,
        upstream: request.upstream,
        kind,
        name,
        effect: request.effect,
        caller: Caller::from(&request.caller),
        view,
        request_hash: request.hash,
        created_at: Time(request.created_at),
        expires_at: Time(request.expires_at),
        uses_left: request.uses_left,
        reason: request.reason,
        decision,
        decided_by: ruling.map(|ruling| ruling.by.clone()),
        decided_at: ruling.map(|ruling| Time(ruling.at)),
        summary,
        summary_omits,
        own: operator.is(&request.caller),
        barred,
        obstacle: barred.map(Bar::words),
    }
}

impl Listed for Approval {
    fn position(&self) -> (Option<Time>, Id) {
        (Some(self.created_at), self.id)
    }
}
