//! `/v1/running`.

use std::{collections::HashSet, sync::Arc};

use axum::{
    Json,
    extract::State,
    http::{Method, StatusCode},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use super::{
    Answer, Body, Caller, Fleet, Id, MANAGE, May, Params, Problem, Replicas, Route, Time, VIEW,
    Words,
    filter::{Filter, Names},
    paging::Listed,
    values::OptionalReason,
};
use crate::{
    clock,
    enforce::OpenSession,
    gateway::Core,
    lease::{self, Cause, Event, Execution, Happening, Identity, Stop},
    upstream::{RunningProcess, Upstream},
};

const PAGE_LENGTH: usize = 500;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/running",
            list,
            Words {
                id: "listRunning",
                summary: "List running calls, sessions and processes",
                description: "Lists the calls and streams that run now at every replica, the open \
                    MCP sessions, and the processes of stdio servers. A page has 500 by default. \
                    Tasks have a list of their own.",
            },
        )
        .fails(StatusCode::FORBIDDEN, super::OTHER_TENANT),
        Route::post(
            "/v1/running/{id}/end",
            end,
            Words {
                id: "endRunning",
                summary: "End a call, a session or a process",
                description: "Cancels a call, closes a stream, ends a session with its calls, or \
                    kills a process with all that runs in it. Its caller is not revoked, and can \
                    start again.",
            },
        ),
    ]
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct OfKind {
    /// Only the items of this kind.
    kind: Option<Kind>,
}

/// A `stream` stays open for a server's messages. A `process` is that of a stdio server.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "RunningKind")]
enum Kind {
    Call,
    Stream,
    Session,
    Process,
}

/// A call, a stream, an MCP session or a process.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "RunningItem")]
struct Item {
    /// The id of a call is the `execution` of its receipts.
    id: Id,
    kind: Kind,
    /// The replica that runs it, or that opened the session.
    replica: String,
    /// The upstream that serves it.
    upstream: Arc<str>,
    #[serde(flatten)]
    caller: Caller,
    /// When it began.
    started_at: Time,
    /// The method of a call or a stream.
    method: Option<String>,
    /// The tool that a call is for.
    tool: Option<String>,
    /// The task that a call asks about.
    task: Option<Id>,
    /// The MCP session in which a call or a stream runs.
    mcp_session: Option<Id>,
    /// How many calls and tasks a process has not finished.
    calls: Option<usize>,
    /// A process's id on its replica's host.
    pid: Option<u32>,
}

/// A page of what runs now.
#[derive(Serialize, Deserialize, JsonSchema)]
struct RunningPage {
    running: Vec<Item>,
    /// How many items all the pages have.
    total: usize,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
    /// When the newest replica started. A replica does not know the sessions that it opened before
    /// its start, but lists their calls and streams.
    sessions_since: Time,
    /// One sentence for each thing, besides a missing replica, that the list may lack.
    gaps: Vec<String>,
    replicas: Replicas,
}

/// Something that this replica runs.
enum Work {
    Call(Arc<Execution>),
    Session(Arc<OpenSession>, Arc<Upstream>),
    Process(RunningProcess, Arc<lease::Caller>, Arc<str>),
}

async fn list(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Params(mut filter): Params<Filter<OfKind>>,
) -> Answer<RunningPage> {
    filter.limit.get_or_insert(PAGE_LENGTH);
    let filter = filter.checked(&core, &operator).await?;
    let (path, sessions) = (filter.path("/v1/running"), &core.enforcer.sessions);
    let (others, replicas) = fleet.others::<RunningPage>(Method::GET, &path, &json!({})).await;
    let mut gaps =
        Vec::from_iter(sessions.is_crowded().then(|| {
            format!("Replica {} has more sessions than it keeps track of.", fleet.name())
        }));
    let mut own = Work::all(&core);
    own.retain(|work| filter.own.kind.is_none_or(|kind| kind == work.kind()));
    own.retain(|work| filter.admits(work.names(), &[]));
    let mut items = Vec::from_iter(own.iter().map(|work| work.describe(fleet.name())));
    let (mut total, mut since, mut has_more) = (items.len(), sessions.since, false);
    for (_, page) in others {
        total += page.total;
        since = since.max(page.sessions_since.0);
        has_more |= page.next.is_some();
        items.extend(page.running);
        gaps.extend(page.gaps);
    }
    let (running, next) = filter.paging().page(items.into_iter())?;
    let next = next.or_else(|| running.last().filter(|_| has_more).map(Listed::cursor));
    Ok(Json(RunningPage { running, total, next, sessions_since: Time(since), gaps, replicas }))
}

async fn end(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Id(id): Id,
    Body(reason): Body<OptionalReason>,
) -> Answer<Item> {
    let reason = reason.checked()?;
    let is_it = |Names { id: own, caller, .. }| own == id && operator.sees(caller.tenant.as_ref());
    let found = Work::all(&core);
    if let Some(work) = found.iter().find(|work| is_it(work.names())) {
        let item = work.describe(fleet.name());
        return work.end(&core, reason).await.map(|()| Json(item));
    }
    let (path, body) = (format!("/v1/running/{id}/end"), json!({ "reason": reason }));
    let (mut ended, Replicas { missing, .. }) = fleet.others(Method::POST, &path, &body).await;
    match ended.pop() {
        Some((_, item)) => Ok(Json(item)),
        None if missing.is_empty() => {
            Err(Problem::not_found("nothing with this id is running; it may have ended already"))
        }
        None => Err(Problem::retry(format!(
            "it may still run at a replica that did not confirm its end ({}); try again",
            missing.join(", ")
        ))),
    }
}

impl Work {
    fn all(core: &Core) -> Vec<Self> {
        let mut calls = core.authority.executions.of_anyone(|call| call.stop_reason().is_none());
        // A call is registered twice for a moment when it is approved or resumed.
        let mut ids = HashSet::new();
        calls.retain(|call| ids.insert(call.id));
        let mut all = Vec::from_iter(calls.into_iter().map(Self::Call));
        // These include the upstreams that a reload removed, whose work may go on.
        let upstreams = core.enforcer.servers.upstreams.load();
        all.extend(core.enforcer.sessions.all().into_iter().filter_map(|session| {
            let upstream = upstreams.get(&session.upstream)?.clone();
            upstream.may_have_session(&session.route).then(|| Self::Session(session, upstream))
        }));
        for upstream in upstreams.values() {
            all.extend(upstream.processes().into_iter().map(|process| {
                let caller = process.caller();
                Self::Process(process, caller, upstream.name.clone())
            }));
        }
        all
    }

    fn kind(&self) -> Kind {
        match self {
            Self::Call(call) if call.standing => Kind::Stream,
            Self::Call(_) => Kind::Call,
            Self::Session(..) => Kind::Session,
            Self::Process(..) => Kind::Process,
        }
    }

    fn parts(&self) -> (Uuid, &Identity, &Arc<str>) {
        match self {
            Self::Call(call) => {
                (call.id, &call.caller().identity, &call.request.question.access.upstream)
            }
            Self::Session(session, _) => (session.id, &session.caller, &session.upstream),
            Self::Process(process, caller, upstream) => (process.id(), &caller.identity, upstream),
        }
    }

    fn call(&self) -> Option<&Execution> {
        if let Self::Call(call) = self { Some(call) } else { None }
    }

    fn names(&self) -> Names<'_> {
        let (id, caller, upstream) = self.parts();
        let tool = self.call().and_then(|call| call.request.question.access.tool());
        Names { id, caller, upstream, tool }
    }

    fn describe(&self, replica: &str) -> Item {
        let ((id, caller, upstream), call) = (self.parts(), self.call());
        let process = if let Self::Process(process, ..) = self { Some(process) } else { None };
        Item {
            id: Id(id),
            kind: self.kind(),
            replica: replica.into(),
            upstream: upstream.clone(),
            caller: caller.into(),
            started_at: Time(clock::time_of(id)),
            method: call.map(|call| call.request.method.into()),
            tool: self.names().tool.map(Into::into),
            task: call.and_then(|call| call.task).map(Id),
            mcp_session: call.and_then(|call| call.origin.session).map(Id),
            calls: process.map(RunningProcess::unfinished),
            pid: process.and_then(RunningProcess::pid),
        }
    }

    /// Like a cancel, this succeeds though its receipt cannot be written.
    async fn end(&self, core: &Core, reason: Option<String>) -> Result<(), Problem> {
        let (id, caller, upstream) = self.parts();
        let event = Event::new(Happening::EndedByOperator, id, Some(upstream), caller.names());
        let what = if self.call().is_some() { Kind::Call } else { self.kind() };
        let event = Event { reason, ..event }.with_details(json!({ "what": what }));
        match self {
            Self::Call(call) => {
                core.authority.note(event);
                // A task goes on, so whoever waits for it is not told that it was cancelled.
                let stop = match call.stop_with_session() {
                    Stop::Cancelled(_) => Stop::Cancelled(Cause::Operator),
                    other => other,
                };
                let owner = call.caller().owner;
                for same in core.authority.executions.of_owner(owner, |other| other.id == id) {
                    same.stop(stop);
                }
                Ok(core.enforcer.fenced(Some(owner), call.request.terms.permit).await?)
            }
            Self::Session(session, upstream) => {
                Ok(core.enforcer.sessions.end_for_operator(session, upstream, event).await?)
            }
            Self::Process(process, ..) => {
                core.authority.note(event);
                Ok(process.kill().await?)
            }
        }
    }
}

impl Listed for Item {
    fn position(&self) -> (Option<Time>, Id) {
        (Some(self.started_at), self.id)
    }
}
