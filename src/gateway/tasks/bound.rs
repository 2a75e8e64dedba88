//! A task that belongs to the caller, found by its handle or by its server's id.

use std::{pin::pin, time::Duration};

use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use crate::{
    clock::UnixMs,
    gateway::{
        context::RequestContext,
        fault::Fault,
        handles::encrypted::{Handle, PublicTask},
    },
    lease::{Authority, Execution, Observed, Route, StoreError, Task},
};

/// A message about an unknown task waits this long for a creation that is under way.
const CREATION_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct BoundTask {
    pub(crate) handle: String,
    pub(crate) server_id: String,
    pub(crate) route: Route,
    /// A public upstream keeps none.
    pub(crate) record: Option<Box<Task>>,
}

/// A task that a server's message names.
pub(crate) struct Named<'a> {
    pub(crate) server_id: &'a str,
    /// The message came by this route.
    pub(crate) route: &'a Route,
    /// If the message describes the task, that must fit the record.
    pub(crate) seen: Option<&'a Observed>,
}

impl BoundTask {
    /// Returns `None` unless `handle` names a task of this caller, upstream and server's revision.
    pub(crate) async fn find(
        context: &RequestContext,
        handle: &str,
        stateless: bool,
    ) -> Result<Option<Self>, Fault> {
        let task = if context.is_public() {
            PublicTask::open(context, b"", handle).map(|PublicTask { id, route }| Self {
                handle: handle.into(),
                server_id: id,
                route,
                record: None,
            })
        } else {
            let id = handle.parse::<Uuid>().ok().filter(|id| id.to_string() == handle);
            let Some(id) = id else { return Ok(None) };
            let Authority { tasks, retry_budget, .. } = &**context.authority();
            let task = StoreError::retried(*retry_budget, || tasks.get(id)).await?;
            task.filter(|task| context.owns(task)).map(Self::from)
        };
        Ok(task.filter(|task| task.route.stateless == stateless))
    }

    /// `call` got the message. With `wait`, another call's creation of a task may finish first.
    pub(crate) async fn find_named(
        context: &RequestContext,
        call: &Execution,
        Named { server_id, route, seen }: Named<'_>,
        wait: bool,
    ) -> Result<Option<Self>, Fault> {
        if call.public {
            return Self::public(context, server_id, route).map(Some);
        }
        let (authority, upstream) = (context.authority(), &context.upstream.name);
        let deadline = Instant::now() + CREATION_WAIT;
        let creates = |other: &Execution| {
            other.may_become_task
                && other.id != call.id
                && other.request.question.access.upstream == *upstream
        };
        loop {
            // In this order, a creation that ends at any point in between is not missed.
            let settled = pin!(authority.executions.settled.notified());
            let pending =
                wait && !authority.executions.of_owner(context.caller.owner, creates).is_empty();
            let task = authority.tasks.by_server_id(upstream, route, server_id).await?;
            let task = task.filter(|task| {
                context.owns(task)
                    && task.record.route.is_to_part_of(route)
                    && seen.is_none_or(|seen| task.is(seen))
            });
            if task.is_some() || !pending {
                return Ok(task.map(Self::from));
            }
            tokio::select! {
                _ = call.stopped() => return Ok(None),
                late = timeout_at(deadline, settled) => if late.is_err() { return Ok(None) },
            }
        }
    }

    /// A public upstream's task always gets the same handle, so that has no expiry of its own.
    pub(crate) fn public(
        context: &RequestContext,
        server_id: &str,
        route: &Route,
    ) -> Result<Self, Fault> {
        let task = PublicTask { id: server_id.to_owned(), route: route.clone() };
        let handle = task.issue_until(context, UnixMs::MAX, b"")?;
        Ok(Self { handle, server_id: task.id, route: task.route, record: None })
    }
}

impl From<Task> for BoundTask {
    fn from(task: Task) -> Self {
        let (server_id, route) = (task.record.server_id.clone(), task.record.route.clone());
        Self { handle: task.id.to_string(), server_id, route, record: Some(Box::new(task)) }
    }
}
