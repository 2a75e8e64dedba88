//! `/v1/tasks`.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    Answer, Id, MANAGE, May, Operator, Params, Problem, Route, VIEW, Words,
    lease_record::LeaseRecord,
    paging::{self, MAX_LENGTH},
};
use crate::{
    gateway::Core,
    lease::{Among, Cause, Field, Status, Subject, Task},
};

const PAGE_LENGTH: usize = 500;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/tasks",
            list,
            Words {
                id: "listTasks",
                summary: "List tasks",
                description: "Lists tasks, oldest first. Each task has the status that the gateway \
                    last saw, because the list does not ask the servers.",
            },
        )
        .fails(
            StatusCode::FORBIDDEN,
            "Your credential is limited to one tenant, and you named another tenant.",
        ),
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

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Filter {
    /// Only the tasks of this user or service.
    principal: Option<String>,
    /// Only the tasks of this tenant.
    tenant: Option<String>,
    /// Only the tasks of this agent.
    agent: Option<String>,
    /// Only tasks with this status.
    status: Option<Status>,
    /// The most tasks in one page.
    #[schemars(range(min = 1, max = MAX_LENGTH), extend("default" = PAGE_LENGTH))]
    limit: Option<usize>,
    /// The `next` of the previous page.
    after: Option<Id>,
}

/// A page of tasks.
#[derive(Serialize, JsonSchema)]
struct TaskPage {
    tasks: Vec<LeaseRecord>,
    /// The `after` for the next page, or null on the last page.
    next: Option<Id>,
}

async fn list(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
    Params(filter): Params<Filter>,
) -> Answer<TaskPage> {
    let Filter { principal, mut tenant, agent, status, limit, after } = filter;
    operator.confine(&mut tenant)?;
    let subject = Subject { principal, tenant, agent, ..Subject::default() };
    // A wider index would show other tenants' ids in `next`.
    let among = subject
        .names()
        .find(|(field, _)| operator.tenant.is_none() || *field == Field::Tenant)
        .map_or(Among::All, |(field, name): (Field, &str)| Among::Named(field, name));
    let (after, limit) = (after.map(|Id(id)| id), paging::length(limit, PAGE_LENGTH)?);
    let (tasks, next) = core.authority.tasks.page(among, after, limit).await?;
    let wanted = tasks.iter().filter(|task| subject.matches(&task.record.caller));
    let mut listed = Vec::new();
    for task in wanted.filter(|task| status.is_none_or(|status| status == task.state.status)) {
        listed.push(LeaseRecord::of(&core, task).await?);
    }
    Ok(Json(TaskPage { tasks: listed, next: next.map(Id) }))
}

async fn show(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
    Id(id): Id,
) -> Answer<LeaseRecord> {
    let mut task = find(&core, &operator, id).await?;
    if !task.state.status.is_final() {
        core.enforcer.probe(&mut task).await?;
    }
    LeaseRecord::of(&core, &task).await.map(Json)
}

async fn cancel(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    Id(id): Id,
) -> Answer<LeaseRecord> {
    let mut task = find(&core, &operator, id).await?;
    let known = core.enforcer.cancel(&mut task, Cause::Operator).await?;
    core.enforcer.task_fenced(&task).await?;
    match (known, task.is_cancelled()) {
        (true, true) => LeaseRecord::of(&core, &task).await.map(Json),
        (true, false) => Err(Problem(
            StatusCode::CONFLICT,
            "the task has already finished, so it cannot be cancelled".into(),
        )),
        (false, _) => Err(Problem::not_found("the server no longer has this task")),
    }
}

async fn find(core: &Core, operator: &Operator, id: Uuid) -> Result<Task, Problem> {
    core.authority
        .tasks
        .get(id)
        .await?
        .filter(|task| operator.sees(task.record.caller.tenant.as_ref()))
        .ok_or_else(|| Problem::not_found("no task has this id; the task may have expired"))
}
