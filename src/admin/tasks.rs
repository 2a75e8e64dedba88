//! `/v1/tasks`.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    Json,
    extract::State,
    http::{Method, StatusCode},
};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;
use uuid::Uuid;

use super::{
    Answer, Fleet, Id, MANAGE, May, Operator, Params, Problem, Replicas, Route, VIEW, Words,
    filter::{Filter, Names},
    lease_record::{Latest, LeaseRecord, TaskStatus},
    paging::{self, MAX_LENGTH, Order},
};
use crate::{
    gateway::Core,
    lease::{Among, Cause, Field, Task},
};

const PAGE_LENGTH: usize = 500;
/// After looking at this many tasks, a page ends though it is short.
const MAX_SCANNED: usize = 10_000;
/// How long a page waits for servers to give statuses, and how many it asks at once.
const ASKING_TIME: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 16;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/tasks",
            list,
            Words {
                id: "listTasks",
                summary: "List tasks",
                description: "Lists tasks, 500 to a page by default. `status_at` says how old each \
                    status is. The gateway asks no server for this list unless you set `refresh`.",
            },
        )
        .fails(StatusCode::FORBIDDEN, super::OTHER_TENANT),
        Route::get(
            "/v1/tasks/{id}",
            show,
            Words {
                id: "getTask",
                summary: "Get a task's lease record",
                description: "Returns who owns the task, what the task may do, and until when. If \
                    the task is unfinished, the gateway first asks the server for its status.",
            },
        ),
        Route::post(
            "/v1/tasks/{id}/cancel",
            cancel,
            Words {
                id: "cancelTask",
                summary: "Cancel a task",
                description: "Cancels the task and tells its server. The task's result is withheld, \
                    whatever the server does.",
            },
        )
        .fails(StatusCode::NOT_FOUND, "The server no longer knows the task.")
        .fails(StatusCode::CONFLICT, "The task has already finished."),
    ]
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct WithStatus {
    /// Only tasks with this status.
    status: Option<TaskStatus>,
    /// Whether to spend up to a second asking servers about the unfinished tasks whose status is
    /// over 5 seconds old.
    #[schemars(with = "Option<bool>")]
    refresh: Option<Switch>,
}

/// A flattened query has only text, which serde does not read as a `bool`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Switch {
    True,
    False,
}

/// A page of tasks.
#[derive(Serialize, JsonSchema)]
struct TaskPage {
    tasks: Vec<LeaseRecord>,
    /// The `after` for the next page, or null on the last page.
    next: Option<Id>,
    replicas: Replicas,
}

/// A task's lease record, with the replicas whose knowledge it has.
#[derive(Serialize, JsonSchema)]
struct FleetLeaseRecord {
    #[serde(flatten)]
    record: LeaseRecord,
    replicas: Replicas,
}

#[derive(Deserialize)]
struct PageAtPeer {
    tasks: Vec<Latest>,
}

async fn list(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Params(filter): Params<Filter<WithStatus>>,
) -> Answer<TaskPage> {
    let filter = filter.checked(&core, &operator).await?;
    let (mut tasks, next) = candidates(&core, &operator, &filter).await?;
    let (path, mut elsewhere) = (filter.path("/v1/tasks"), HashMap::<_, Latest>::new());
    let (pages, replicas) = fleet.others::<PageAtPeer>(Method::GET, &path, &json!({})).await;
    for latest in pages.into_iter().flat_map(|(_, page)| page.tasks) {
        elsewhere.entry(latest.task.0).and_modify(|known| known.add(&latest)).or_insert(latest);
    }
    if filter.own.refresh == Some(Switch::True) {
        refresh(&core, &fleet, &mut tasks, &elsewhere).await;
    }
    let mut listed = Vec::new();
    for task in &tasks {
        let mut record = LeaseRecord::of(&core, task).await?;
        elsewhere.get(&task.id).into_iter().for_each(|other| record.latest.add(other));
        // Only the replica that has heard from all knows the status to filter by.
        if fleet.is_peer() || filter.own.status.is_none_or(|own| own == record.latest.status) {
            listed.push(record);
        }
    }
    Ok(Json(TaskPage { tasks: listed, next: next.map(Id), replicas }))
}

/// Returns a page of the tasks that pass the filter, in which an unfinished task passes for any status.
async fn candidates(
    core: &Core,
    operator: &Operator,
    filter: &Filter<WithStatus>,
) -> Result<(Vec<Task>, Option<Uuid>), Problem> {
    let (subject, limit) = (filter.subject(), paging::length(filter.limit, PAGE_LENGTH)?);
    // A wider index would show other tenants' ids in `next`.
    let among = subject
        .names()
        .find(|(field, _)| operator.tenant.is_none() || *field == Field::Tenant)
        .map_or(Among::All, |(field, name): (Field, &str)| Among::Named(field, name));
    let is_wanted = |Task { id, record, state, .. }: &Task| {
        let (upstream, tool) = (&*record.access.upstream, record.access.tool());
        let has_status =
            |own| !state.status.is_final() || own == TaskStatus::from(Some(state.status));
        filter.own.status.is_none_or(has_status)
            && filter.admits(Names { id: *id, caller: &record.caller, upstream, tool }, &[])
    };
    let after = filter.after.as_deref().map(Uuid::parse_str).transpose();
    let mut after =
        after.map_err(|_| Problem::bad("`after` must be the `next` of a page of tasks"))?;
    let (mut found, mut scanned, mut length) = (Vec::new(), 0, limit);
    loop {
        let (tasks, next) = match filter.order {
            Some(Order::Newest) => {
                core.authority.tasks.page_backwards(among, after, length).await?
            }
            _ => core.authority.tasks.page(among, after, length).await?,
        };
        found.extend(tasks.into_iter().filter(is_wanted));
        (after, scanned, length) = (next, scanned + length, MAX_LENGTH);
        if found.len() > limit {
            found.truncate(limit);
            after = found.last().map(|task| task.id);
        }
        if found.len() == limit || after.is_none() || scanned >= MAX_SCANNED {
            return Ok((found, after));
        }
    }
}

/// For another replica, this one asks only its own programs, so that no server is asked twice.
async fn refresh(
    core: &Core,
    fleet: &Fleet,
    tasks: &mut [Task],
    elsewhere: &HashMap<Uuid, Latest>,
) {
    let servers = &core.enforcer.servers;
    let own = tasks.iter_mut().filter(|task| !fleet.is_peer() || servers.runs_here(task));
    let asked = Vec::from_iter(own.map(|task| {
        let heard_at = elsewhere.get(&task.id).map_or(0, |latest| latest.status_at.0);
        servers.refresh(task, heard_at)
    }));
    _ = timeout(ASKING_TIME, stream::iter(asked).buffer_unordered(AT_ONCE).count()).await;
}

async fn show(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Id(id): Id,
) -> Answer<FleetLeaseRecord> {
    let mut task = find(&core, &operator, id).await?;
    if fleet.is_peer() {
        refresh(&core, &fleet, std::slice::from_mut(&mut task), &HashMap::new()).await;
    } else if !task.state.status.is_final() {
        core.enforcer.probe(&mut task).await?;
    }
    whole_record(&core, &fleet, &task).await
}

async fn cancel(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Id(id): Id,
) -> Answer<FleetLeaseRecord> {
    let mut task = find(&core, &operator, id).await?;
    let known = core.enforcer.cancel(&mut task, Cause::Operator).await?;
    core.enforcer.task_fenced(&task).await?;
    match (known, task.is_cancelled()) {
        (true, true) => whole_record(&core, &fleet, &task).await,
        (true, false) => Err(Problem(
            StatusCode::CONFLICT,
            "the task has already finished, so it cannot be cancelled".into(),
        )),
        (false, _) => Err(Problem::not_found("the server no longer has this task")),
    }
}

async fn whole_record(core: &Core, fleet: &Fleet, task: &Task) -> Answer<FleetLeaseRecord> {
    let path = format!("/v1/tasks/{}", task.id);
    let (others, replicas) = fleet.others::<Latest>(Method::GET, &path, &json!({})).await;
    let mut record = LeaseRecord::of(core, task).await?;
    others.iter().for_each(|(_, other)| record.latest.add(other));
    Ok(Json(FleetLeaseRecord { record, replicas }))
}

async fn find(core: &Core, operator: &Operator, id: Uuid) -> Result<Task, Problem> {
    core.authority
        .tasks
        .get(id)
        .await?
        .filter(|task| operator.sees(task.record.caller.tenant.as_ref()))
        .ok_or_else(|| Problem::not_found("no task has this id; the task may have expired"))
}
