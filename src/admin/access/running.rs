//! The running work that another policy would stop.

use std::{collections::HashMap, sync::Arc, time::Instant};

use axum::{Json, Router, extract::State, http::Method, routing::get};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    admin::{AUDIT, AllTenants, Caller, Fleet, Id, May, Problem, Replicas, Shared},
    gateway::Core,
    lease::{self, Access, Among, Answer, Identity, Question, Task},
    policy::Compiled,
    review::{TooLong, in_time},
    secret::Digest,
    upstream::Upstreams,
};

const PEER_PATH: &str = "/peer/1/questions";

/// Running work, with the question that it stands or falls by.
#[derive(Serialize, Deserialize)]
pub(super) struct Work {
    id: Id,
    kind: WorkKind,
    caller: Identity,
    access: Access,
    is_sealed: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum WorkKind {
    Task,
    Call,
    Stream,
}

/// Running work that goes on now, and that the new policy refuses.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "StoppedWork")]
pub(super) struct Stopped {
    /// Its id in `/v1/tasks` or `/v1/running`.
    id: Id,
    /// What it is.
    kind: WorkKind,
    /// The upstream that serves it.
    upstream: Arc<str>,
    /// The tool that it is a call of.
    tool: Option<String>,
    #[serde(flatten)]
    caller: Caller,
    pub(super) would_be: Fate,
}

/// What is `withheld` may finish, and its result is not shown. `refused_if_enforced` is work at an
/// upstream in observe mode, which goes on until that mode ends.
#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Fate {
    Cancelled,
    Withheld,
    RefusedIfEnforced,
}

pub(super) fn peer_route() -> Router<Shared> {
    let serve =
        async |_: May<AUDIT>, _: AllTenants, State(core): State<Arc<Core>>| Json(calls(&core));
    Router::new().route(PEER_PATH, get(serve))
}

/// Every unfinished task, and the calls and streams of each replica that answers.
pub(super) async fn all(core: &Core, fleet: &Fleet) -> Result<(Vec<Work>, Replicas), Problem> {
    let authority = &core.authority;
    let (tasks, (others, replicas)) = tokio::join!(
        authority.tasks.all(Among::All, |task| !task.state.status.is_final()),
        fleet.others::<Vec<Work>>(Method::GET, PEER_PATH, &Value::Null)
    );
    let task = |Task { id, record, .. }: Task| {
        let access = record.shown();
        let origin = authority.work.origin(record.owner, record.caller, access);
        let (question, _) = authority.work.current_question(&origin);
        Work::new(id, WorkKind::Task, &question, record.work)
    };
    let tasks = tasks?.into_iter().map(task);
    let others = others.into_iter().flat_map(|(_, calls)| calls);
    let all = HashMap::<_, _>::from_iter(
        calls(core).into_iter().chain(others).chain(tasks).map(|own| (own.id.0, own)),
    );
    let mut all = Vec::from_iter(all.into_values());
    all.sort_by_key(|own| own.id.0);
    Ok((all, replicas))
}

fn calls(Core { authority, .. }: &Core) -> Vec<Work> {
    let calls =
        authority.executions.of_anyone(|call| call.stop_reason().is_none() && call.task.is_none());
    let call = |call: Arc<lease::Execution>| {
        let (question, _) = authority.work.current_question(&call.request.question);
        let kind = if call.standing { WorkKind::Stream } else { WorkKind::Call };
        Work::new(call.id, kind, &question, call.request.terms.work)
    };
    calls.into_iter().map(call).collect()
}

/// Takes the present policy and the new one. This blocks.
pub(super) fn stopped(
    work: &[Work],
    upstreams: &Upstreams,
    policies: [&Compiled; 2],
    deadline: Instant,
) -> Result<Vec<Stopped>, TooLong> {
    let (mut found, mut known) = (Vec::new(), HashMap::new());
    for Work { id, kind, caller, access, is_sealed } in work {
        let settings = upstreams.get(&access.upstream).map(|own| &own.settings);
        let Some(settings) = settings.filter(|own| !own.public) else { continue };
        in_time(deadline)?;
        let mut loses = |disclose| {
            let name = Digest::unkeyed(&json!([caller, access, disclose]));
            *known.entry(name).or_insert_with(|| {
                let [before, after] = policies.map(|own| own.answer(caller, access, disclose));
                let before = if settings.is_observed() { Answer::Allow } else { before };
                matches!(
                    (before, after),
                    (Answer::Allow, Answer::Approval | Answer::Deny)
                        | (Answer::Approval, Answer::Deny)
                )
            })
        };
        let would_be = match loses(false) {
            true if !is_sealed => Fate::Cancelled,
            true => Fate::Withheld,
            false if *kind == WorkKind::Task && loses(true) => Fate::Withheld,
            false => continue,
        };
        let would_be = if settings.is_observed() { Fate::RefusedIfEnforced } else { would_be };
        let (upstream, tool) = (access.upstream.clone(), access.tool().map(Into::into));
        found.push(Stopped {
            id: *id,
            kind: *kind,
            upstream,
            tool,
            caller: caller.into(),
            would_be,
        });
    }
    Ok(found)
}

impl Work {
    fn new(id: uuid::Uuid, kind: WorkKind, question: &Question, work: lease::Work) -> Self {
        let (caller, access) = (question.caller.identity.clone(), question.access.clone());
        Self { id: Id(id), kind, caller, access, is_sealed: work == lease::Work::Sealed }
    }

    pub(super) fn is_within(&self, upstream: Option<&str>, tenant: Option<&String>) -> bool {
        upstream.is_none_or(|name| *name == *self.access.upstream)
            && tenant.is_none_or(|name| self.caller.tenant.as_ref() == Some(name))
    }
}
