//! `/v1/tasks`, and the lease record.

use std::sync::Arc;

use axum::{
    Json,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::StatusCode,
};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Answer, MANAGE, May, Operator, Problem, VIEW, paging};
use crate::{
    clock::{self, rfc3339},
    gateway::Core,
    lease::{Access, Among, Cause, Delivery, Field, Lease, Status, Subject, Task, Work},
};

const PAGE_LENGTH: usize = 500;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Filter {
    principal: Option<String>,
    tenant: Option<String>,
    agent: Option<String>,
    status: Option<Status>,
    limit: Option<usize>,
    after: Option<Uuid>,
}

/// Shows each task's status as the gateway last saw it.
pub(super) async fn list(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
    filter: Result<Query<Filter>, QueryRejection>,
) -> Answer {
    let Filter { principal, mut tenant, agent, status, limit, after } = filter?.0;
    operator.confine(&mut tenant)?;
    let subject = Subject { principal, tenant, agent, ..Subject::default() };
    // A wider index would show other tenants' ids in `next`.
    let among = subject
        .names()
        .find(|(field, _)| operator.tenant.is_none() || *field == Field::Tenant)
        .map_or(Among::All, |(field, name): (Field, &str)| Among::Named(field, name));
    let (tasks, next) =
        core.authority.tasks.page(among, after, paging::length(limit, PAGE_LENGTH)?).await?;
    let wanted = tasks.iter().filter(|task| subject.matches(&task.record.caller));
    let mut listed = Vec::new();
    for task in wanted.filter(|task| status.is_none_or(|status| status == task.state.status)) {
        listed.push(lease_record(&core, task).await?);
    }
    Ok(Json(json!({ "tasks": listed, "next": next })))
}

pub(super) async fn show(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
    id: Result<Path<Uuid>, PathRejection>,
) -> Answer {
    let mut task = find(&core, &operator, id?.0).await?;
    if !task.state.status.is_final() {
        core.enforcer.probe(&mut task).await?;
    }
    lease_record(&core, &task).await.map(Json)
}

pub(super) async fn cancel(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    id: Result<Path<Uuid>, PathRejection>,
) -> Answer {
    let mut task = find(&core, &operator, id?.0).await?;
    let known = core.enforcer.cancel(&mut task, Cause::Operator).await?;
    core.enforcer.task_fenced(&task).await?;
    match (known, task.is_cancelled()) {
        (true, true) => lease_record(&core, &task).await.map(Json),
        (true, false) => Err(Problem(StatusCode::CONFLICT, "the task has finished already".into())),
        (false, _) => Err(Problem::not_found("the server no longer has this task")),
    }
}

async fn find(core: &Core, operator: &Operator, id: Uuid) -> Result<Task, Problem> {
    core.authority
        .tasks
        .get(id)
        .await?
        .filter(|task| operator.sees(task.record.caller.tenant.as_ref()))
        .ok_or_else(|| Problem::not_found("no task has this id, or it has expired"))
}

async fn lease_record(core: &Core, task: &Task) -> Result<Value, Problem> {
    let (authority, Task { record, state, .. }) = (&core.authority, task);
    let (caller, access) = (&record.caller, &record.access);
    let links = authority.tasks.links(task)?;
    let linked = links.iter().map(|uri| (crate::lease::Resource::URI, Some(uri.as_str())));
    let mut parents: Vec<_> = access.parents().chain(linked).collect();
    let classes: std::collections::BTreeSet<_> = parents.iter().map(|(class, _)| *class).collect();
    let read = if record.permit { authority.permits.parents(task.id).await? } else { Vec::new() };
    parents.extend(read.iter().flat_map(Access::parents));
    let actions = access.effect.up_to().filter(|own| record.permit || *own == access.effect);
    let upstream =
        if record.work == Work::Live { core.upstreams.get(&access.upstream) } else { None };
    let egress =
        upstream.iter().flat_map(|own| &own.settings.processes).flat_map(|own| &own.egress);
    let egress: Vec<_> = egress.flat_map(|own| &own.for_work).map(ToString::to_string).collect();
    let stored = authority.executions.last_seen(record.owner);
    let question = match authority.watches.of_task(task.id) {
        Some(watched) => authority.work.question_of(&watched).0,
        None => authority.question(&authority.caller(caller.clone()), access.clone()),
    };
    let standing = authority.revocations.standing_of(&question);
    // The lease that the task began under, unless a later one is running.
    let (issued_at, valid_until, policy, basis) = match authority.lease(&question) {
        Some(Lease { issued_at, length, revision, basis, .. }) => {
            (issued_at, issued_at + clock::millis(length), Some(revision.hash), basis)
        }
        None => {
            (record.lease_issued_at, record.lease_valid_until, record.policy, record.basis.clone())
        }
    };
    let cancel = state.cancel.map(|cancel| {
        let server = match cancel.delivery {
            Delivery::Owed { .. } => "not told yet",
            Delivery::Confirmed => "agreed",
            Delivery::Unconfirmed => "did not confirm",
            Delivery::Killed => "its process has ended",
        };
        json!({ "cause": cancel.cause, "at": rfc3339(cancel.at), "server": server })
    });
    Ok(json!({
        "task": task.id,
        "status": state.status,
        "upstream": access.upstream,
        "tool": access.tool(),
        "work": record.work,
        "mode": if authority.observes(&access.upstream) { "observe" } else { "enforce" },
        "issuer": caller.issuer,
        "principal": caller.principal,
        "tenant": caller.tenant,
        "agent": caller.agent,
        "purpose": caller.purpose,
        "session": caller.session,
        "authorization_model_id": basis.model_id.map_or(json!(record.policy), |id| json!(id)),
        "policy_hash": policy,
        "data_revision": basis.data_revision,
        "minimum_data_revision": standing.min_revision,
        "request_hash": record.request,
        "parents": parents.iter().map(|(class, id)| json!({ "class": class, "id": id })).collect::<Vec<_>>(),
        "protected_outputs": ["result", "error", "input_requests", "final_status_message"],
        "allowed_resource_classes": classes,
        "allowed_actions": actions.collect::<Vec<_>>(),
        "allowed_egress_destinations": egress,
        "issued_at": rfc3339(issued_at),
        "valid_until": rfc3339(valid_until),
        "credential_issued_at": question.caller.identity.issued_at.map(rfc3339),
        "credential_expires_at": question.caller.identity.expires_at.map(rfc3339),
        "owner_seen_at": stored.map(|stored| rfc3339(stored.seen_at)),
        "created_at": rfc3339(record.created_at),
        "expires_at": rfc3339(state.expires_at),
        "last_invalidation_event": standing.last_id.or(authority.revocations.standing(caller).last_id),
        "cancellation_epoch": state.epoch,
        "cancel": cancel,
        "commit_policy": match record.work {
            Work::Live => "cancel_when_revoked",
            Work::Sealed => "may_finish",
        },
        "disclosure_policy": if record.sealed_copy { "sealed_copy" } else { "recheck_caller_and_parents" },
        "recheck_at": ["protected_read", "side_effect", "disclosure"],
    }))
}
