//! Stopping work: cancels, revocations, signals, the watchdog, and the sweeper that finishes what
//! they could not.

mod acknowledge;
mod callers;
mod consents;
mod follow;
mod replicas;
mod revoke;
mod signal;
mod steady;
mod sweeper;
mod upgrade;
mod watchdog;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use arc_swap::ArcSwap;
use dashmap::{DashMap, DashSet};
use moka::{policy::EvictionPolicy, sync::Cache};
use parking_lot::Mutex;
use tokio::time::timeout;
use uuid::Uuid;

pub(crate) use self::{callers::Callers, upgrade::upgraded_at};
use crate::{
    clock,
    lease::{
        Authority, Caller, Cause, Change, Delivery, Event, Execution, Happening, Late, Observed,
        Stage, Status, Stop, StoreError, Task,
    },
    secret::Digest,
    upstream::{Failure, Home, To, Upstream, Upstreams, Vault},
};
pub(crate) use watchdog::Watchdog;

/// The longest pause between two tries to tell a server of a cancel.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// How long after a task's TTL a cancel is still tried.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3600);
/// How long a process of one task's own has to say that it has finished, before it is killed.
const LAST_LOOK: Duration = Duration::from_millis(50);
const MAX_NOTED: u64 = 10_000;

pub(crate) struct Enforcer {
    this: Weak<Self>,
    pub(crate) authority: Arc<Authority>,
    /// With those that a reload removed, whose tasks can still be cancelled.
    pub(crate) upstreams: ArcSwap<Upstreams>,
    /// As they were before a reload took a tenant out of them, for the same reason.
    pub(crate) former: Mutex<Vec<Arc<Upstream>>>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) callers: Callers,
    /// The watched tasks that are being cancelled, so that a server is told once.
    cancelling: DashSet<Uuid>,
    /// The latest cancels that are on record.
    noted: Cache<Uuid, ()>,
    followed: DashMap<Uuid, Arc<follow::Followed>>,
    /// Of quarantine. Absent if it keeps nothing.
    pub(crate) retention: Option<Duration>,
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

impl Enforcer {
    pub(crate) fn new(
        authority: Arc<Authority>,
        upstreams: Upstreams,
        vault: Arc<Vault>,
        callers: Callers,
        retention: Option<Duration>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            authority,
            upstreams: ArcSwap::from_pointee(upstreams),
            former: Mutex::default(),
            vault,
            callers,
            cancelling: DashSet::new(),
            noted: Cache::builder()
                .max_capacity(MAX_NOTED)
                .eviction_policy(EvictionPolicy::lru())
                .build(),
            followed: DashMap::new(),
            retention,
        })
    }

    /// Asks the server about `task`, checks that it is still the same one, and records a final state.
    pub(crate) async fn probe(&self, task: &mut Task) -> Result<Probe, StoreError> {
        if task.state.kept {
            return Ok(Probe::Found(task.state.status));
        }
        let Some(upstream) = self.upstream_of(task) else {
            return Ok(Probe::Gone);
        };
        if self.is_out_of_reach(task) {
            return Ok(Probe::Failed(Failure::Unreachable));
        }
        let caller = self.creator(task).await;
        let to = To { caller: &caller, route: &task.record.route };
        Ok(match upstream.status(to, &task.record.server_id).await {
            Ok(Some(seen)) if self.observe(task, &seen).await? => Probe::Found(seen.status),
            Ok(Some(_)) => Probe::Reissued,
            // Its process ends once its result is kept, which may have been a moment ago.
            Ok(None) if upstream.home() == Home::Replica => {
                match self.authority.tasks.get_any(task.id).await? {
                    Some(now) if now.state.kept => {
                        *task = now;
                        Probe::Found(task.state.status)
                    }
                    _ => Probe::Gone,
                }
            }
            Ok(None) => Probe::Gone,
            Err(failure) => Probe::Failed(failure),
        })
    }

    /// Takes in what the server says of `task`. Returns `false` if that is about another task.
    pub(crate) async fn observe(
        &self,
        task: &mut Task,
        seen: &Observed,
    ) -> Result<bool, StoreError> {
        let is_same = self.authority.tasks.observe(task, seen).await?;
        if is_same && task.is_cancelled() && seen.status == Status::Completed {
            self.authority.went_on(task.id, Late::Result, |what| event(task, what));
        }
        Ok(is_same)
    }

    /// Before a cancel, which a process that could be killed must not be able to put off.
    async fn last_probe(&self, task: &mut Task) -> Result<Probe, StoreError> {
        if !self.upstream_of(task).is_some_and(|upstream| upstream.isolates_calls()) {
            return self.probe(task).await;
        }
        timeout(LAST_LOOK, self.probe(task)).await.unwrap_or(Ok(Probe::Failed(Failure::Timeout)))
    }

    /// Cancels `task` unless it turns out to have finished. Returns `false` if it is unknown now.
    /// After a store failure the cancel still holds here, and the server has still been told.
    pub(crate) async fn cancel(&self, task: &mut Task, cause: Cause) -> Result<bool, StoreError> {
        if task.state.status.is_final() {
            self.note(task, Happening::NothingToCancel);
            // An earlier try may have failed halfway.
            task.state.cancel.inspect(|own| self.stop_work(task.id, task.record.owner, own.cause));
            return self.authority.tasks.log_cancel(task).await.map(|()| true);
        }
        let probe = self.last_probe(task).await?;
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
        self.stop_work(task.id, task.record.owner, cause);
        // A revocation and the watchdog may both get here.
        self.noted.get_with(task.id, || self.note(task, Happening::Cancelled { cause }));
        saved
    }

    /// Ends all that this replica runs for a cancelled task.
    fn stop_work(&self, task: Uuid, owner: Digest, cause: Cause) {
        let waits = |call: &Execution| call.waits_for(task);
        for execution in self.authority.executions.of_owner(owner, waits) {
            execution.stop(Stop::Cancelled(cause));
        }
        self.authority.jobs.advance(task, Stage::Cancelled(cause));
    }

    /// Tells the server of a cancel that is owed. `probe` is its latest word on the task.
    async fn deliver(&self, task: &mut Task, probe: Probe) -> Result<(), StoreError> {
        let upstream = self.upstream_of(task);
        if !task.state.owes_cancel() {
            return Ok(());
        }
        if let Some(job) = self.authority.jobs.get(task.id) {
            _ = job.fenced().await;
        }
        if self.has_lost_process(task) {
            return self.authority.tasks.change(task, Change::Deliver(Delivery::Killed)).await;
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
        // In the stateless revision, agreeing says only that the server has heard.
        let may_go_on = agreed == Some(false) || (agreed.is_some() && task.record.route.stateless);
        if may_go_on && matches!(probe, Probe::Found(status) if !status.is_final()) {
            self.follow(task);
        }
        self.authority.tasks.change(task, Change::Deliver(delivery)).await
    }

    fn has_lost_process(&self, task: &Task) -> bool {
        !self.is_out_of_reach(task)
            && self.upstream_of(task).is_some_and(|upstream| upstream.has_lost(&task.record.route))
    }

    /// Whether `task` was unfinished in a program that this gateway no longer runs.
    async fn died_with_process(&self, task: &Task) -> bool {
        let home = self.home_of(task);
        !task.state.status.is_final()
            && home == Some(Home::Replica)
            && self.probe(&mut task.clone()).await.is_ok_and(|probe| probe == Probe::Gone)
    }

    /// Returns `None` if the task's upstream is not in the config.
    fn home_of(&self, task: &Task) -> Option<Home> {
        self.upstream_of(task).map(|upstream| upstream.home())
    }

    pub(crate) fn upstream_of(&self, task: &Task) -> Option<Arc<Upstream>> {
        let (name, caller) = (&task.record.access.upstream, &task.record.caller);
        let serves = |upstream: &&Arc<Upstream>| {
            upstream.name == *name && upstream.destination(caller).is_some()
        };
        let current = self.upstreams.load().get(name).cloned();
        let former = || self.former.lock().iter().rev().find(serves).cloned();
        current.iter().find(serves).cloned().or_else(former).or(current)
    }

    /// Who started `task`, with the owner's latest token where the server's is exchanged for one.
    pub(crate) async fn creator(&self, task: &Task) -> Arc<Caller> {
        let (record, authority) = (&task.record, &self.authority);
        let mut caller = Caller::new(record.caller.clone(), authority.bind, &authority.secret);
        let destination = self.upstream_of(task).and_then(|u| u.destination(&record.caller));
        if destination.is_some_and(|destination| destination.credential().is_some()) {
            caller.token = self.callers.token_of(record.owner, &record.access.upstream).await;
        }
        Arc::new(caller)
    }

    fn note(&self, task: &Task, what: Happening) {
        self.authority.note(event(task, what));
    }
}

fn event(task: &Task, what: Happening) -> Event {
    Event::new(what, task.id, Some(&task.record.access.upstream), task.record.caller.names())
}
