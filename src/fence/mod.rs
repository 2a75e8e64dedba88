//! Stopping work: cancels, revocations, signals, the watchdog, and the sweeper that finishes what
//! they could not.

mod callers;
mod consents;
mod replicas;
mod revoke;
mod signal;
mod steady;
mod sweeper;
mod watchdog;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use dashmap::DashSet;
use parking_lot::Mutex;
use uuid::Uuid;
pub(crate) use watchdog::Watchdog;

pub(crate) use self::callers::Callers;
use crate::{
    clock,
    lease::{
        Authority, Caller, Cause, Change, Delivery, Event, Execution, Happening, Status, Stop,
        StoreError, Task,
    },
    upstream::{Failure, To, Upstream, Upstreams, Vault},
};

/// The longest pause between two tries to tell a server of a cancel.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// How long after a task's TTL a cancel is still tried.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3600);

pub(crate) struct Fence {
    pub(crate) authority: Arc<Authority>,
    /// With those that a reload removed, whose tasks can still be cancelled.
    pub(crate) upstreams: ArcSwap<Upstreams>,
    /// As they were before a reload took a tenant out of them, for the same reason.
    pub(crate) former: Mutex<Vec<Arc<Upstream>>>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) callers: Callers,
    /// The watched tasks that are being cancelled, so that a server is told once.
    pub(crate) cancelling: DashSet<Uuid>,
}

/// What a server says when asked about a task.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Probe {
    Found(Status),
    /// It does not know the id.
    Gone,
    /// It has given the id to another task, so the binding is retired.
    Reissued,
    Failed(Failure),
}

impl Fence {
    /// Asks the server about `task`, checks that it is still the same one, and records a final state.
    pub(crate) async fn probe(&self, task: &mut Task) -> Result<Probe, StoreError> {
        let Some(upstream) = self.upstream_of(task) else {
            return Ok(Probe::Gone);
        };
        if self.is_out_of_reach(task) {
            return Ok(Probe::Failed(Failure::Unreachable));
        }
        let caller = self.creator(task).await;
        let to = To { caller: &caller, route: &task.record.route };
        Ok(match upstream.status(to, &task.record.server_id).await {
            Ok(Some(seen)) if self.authority.tasks.observe(task, &seen).await? => {
                Probe::Found(seen.status)
            }
            Ok(Some(_)) => Probe::Reissued,
            Ok(None) => Probe::Gone,
            Err(failure) => Probe::Failed(failure),
        })
    }

    /// Cancels `task` unless it turns out to have finished. Returns `false` if it is unknown now.
    /// After a store failure the cancel still holds here, and the server has still been told.
    pub(crate) async fn cancel(&self, task: &mut Task, cause: Cause) -> Result<bool, StoreError> {
        if task.state.status.is_final() {
            self.note(task, Happening::NothingToCancel);
            // An earlier try may have failed halfway.
            return self.authority.tasks.log_cancel(task).await.map(|()| true);
        }
        let probe = self.probe(task).await?;
        if probe == Probe::Reissued {
            return Ok(false);
        }
        let saved = self.raise_epoch(task, cause).await;
        let delivered = self.deliver(task, probe).await;
        saved.and(delivered).map(|()| true)
    }

    /// Cancels a task whose id has not gone out yet, whatever its state on the server.
    pub(crate) async fn abort(&self, task: &mut Task, cause: Cause) {
        // The sweeper makes up for whatever fails here.
        _ = self.raise_epoch(task, cause).await;
        _ = self.deliver(task, Probe::Found(Status::Working)).await;
    }

    async fn raise_epoch(&self, task: &mut Task, cause: Cause) -> Result<(), StoreError> {
        let saved = self.authority.tasks.cancel(task, cause).await;
        if !task.is_cancelled() {
            self.note(task, Happening::NothingToCancel);
            return saved;
        }
        let waits = |call: &Execution| call.waits_for(task.id);
        for execution in self.authority.executions.of_owner(task.record.owner, waits) {
            execution.stop(Stop::Cancelled(cause));
        }
        self.note(task, Happening::Cancelled { cause });
        saved
    }

    /// Tells the server of a cancel that is owed. `probe` is its latest word on the task.
    async fn deliver(&self, task: &mut Task, probe: Probe) -> Result<(), StoreError> {
        let upstream = self.upstream_of(task);
        if !task.state.owes_cancel() {
            return Ok(());
        }
        let caller = self.creator(task).await;
        let to = To { caller: &caller, route: &task.record.route };
        let agreed = match (probe, &upstream) {
            (Probe::Found(Status::Cancelled), _) => Some(true),
            (Probe::Found(status), Some(upstream)) if !status.is_final() => {
                upstream.cancel_task(to, &task.record.server_id).await.ok()
            }
            (Probe::Failed(_), _) => None,
            _ => Some(false),
        };
        let hopeless =
            clock::now() > task.state.expires_at.saturating_add(clock::millis(GIVE_UP_AFTER));
        let delivery = match agreed {
            Some(true) => Delivery::Confirmed,
            None if !hopeless => {
                // Waiting as long again as it has been doubles the pause each time.
                let since =
                    Duration::from_millis(clock::now().saturating_sub(task.state.updated_at));
                Delivery::Owed {
                    retry_at: clock::after(since.clamp(Duration::from_secs(1), LONGEST_PAUSE)),
                }
            }
            _ => Delivery::Unconfirmed,
        };
        if let Some(upstream) = upstream.filter(|_| agreed.is_some()) {
            upstream.release(&task.record.route, &task.record.server_id);
        }
        self.authority.tasks.change(task, Change::Deliver(delivery)).await
    }

    /// Whether `task` was unfinished in a program that this gateway no longer runs.
    async fn died_with_process(&self, task: &Task) -> bool {
        let upstream = self.upstream_of(task);
        !task.state.status.is_final()
            && upstream.is_some_and(|upstream| upstream.is_stdio())
            && self.probe(&mut task.clone()).await.is_ok_and(|probe| probe == Probe::Gone)
    }

    fn upstream_of(&self, task: &Task) -> Option<Arc<Upstream>> {
        let (name, caller) = (&task.record.access.upstream, &task.record.caller);
        let serves =
            |upstream: &&Arc<Upstream>| upstream.name == *name && upstream.place(caller).is_some();
        let current = self.upstreams.load().get(name).cloned();
        let former = || self.former.lock().iter().rev().find(serves).cloned();
        current.iter().find(serves).cloned().or_else(former).or(current)
    }

    /// Who started `task`, with the owner's latest token where the server's is exchanged for one.
    async fn creator(&self, task: &Task) -> Arc<Caller> {
        let (record, authority) = (&task.record, &self.authority);
        let mut caller = Caller::new(record.caller.clone(), authority.bind, &authority.secret);
        let place = self.upstream_of(task).and_then(|u| u.place(&record.caller));
        if place.is_some_and(|place| place.credential().is_some()) {
            caller.token = self.callers.token_of(record.owner, &record.access.upstream).await;
        }
        Arc::new(caller)
    }

    fn note(&self, task: &Task, what: Happening) {
        let (upstream, names) = (&task.record.access.upstream, task.record.caller.names());
        self.authority.note(Event::new(what, task.id, Some(upstream), names));
    }
}
