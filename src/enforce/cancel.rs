//! Cancelling a task: in the store, at this replica, and at its server.

use std::{sync::Arc, time::Duration};

use dashmap::DashSet;
use moka::{policy::EvictionPolicy, sync::Cache};
use tokio::time::{Instant, timeout_at};
use uuid::Uuid;

use super::{
    Probe,
    follow::Follower,
    running::{event, stop_work},
    servers::Servers,
};
use crate::{
    clock,
    lease::{Authority, Cause, Change, Delivery, Happening, Stage, Status, StoreError, Task, Work},
    upstream::{Failure, To},
};

/// The longest pause between two tries to tell a server of a cancel.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// How long after a task's TTL a cancel is still tried.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3600);
/// Each takes about 200 bytes.
const MAX_NOTED: u64 = 4096;
/// How long a revocation waits for servers. The sweeper tells those that it did not reach.
pub(super) const SERVER_TIME: Duration = Duration::from_secs(5);
/// How many tasks are cancelled at once.
pub(super) const AT_ONCE: usize = 32;

pub(super) struct Cancels {
    authority: Arc<Authority>,
    servers: Arc<Servers>,
    follower: Arc<Follower>,
    /// The watched tasks that are being cancelled, so that a server is told once.
    cancelling: DashSet<Uuid>,
    /// The latest cancels that are on record.
    noted: Cache<Uuid, ()>,
}

impl Cancels {
    pub(super) fn new(
        authority: Arc<Authority>,
        servers: Arc<Servers>,
        follower: Arc<Follower>,
    ) -> Self {
        let noted = Cache::builder().max_capacity(MAX_NOTED).time_to_live(LONGEST_PAUSE);
        let noted = noted.eviction_policy(EvictionPolicy::lru()).build();
        Self { authority, servers, follower, cancelling: DashSet::new(), noted }
    }

    /// Cancels `task` unless it turns out to have finished. Returns `false` if it is unknown now.
    /// After a store failure the cancel still holds here, and the server has still been told.
    pub(super) async fn cancel(&self, task: &mut Task, cause: Cause) -> Result<bool, StoreError> {
        if task.state.status.is_final() {
            self.note(task, Happening::NothingToCancel);
            // An earlier try may have failed halfway.
            if let Some(cancel) = task.state.cancel {
                stop_work(&self.authority, task.id, task.record.owner, cancel.cause);
            }
            return self.store_patiently(task).await.map(|()| true);
        }
        let probe = self.servers.last_probe(task).await?;
        if probe == Probe::Reissued {
            return Ok(false);
        }
        let saved = self.raise_epoch(task, cause).await;
        let delivered = self.deliver(task, probe).await;
        if saved.and(delivered).is_err() {
            self.store_patiently(task).await?;
        }
        Ok(true)
    }

    /// Makes a cancel last that holds here already, within the retry budget.
    async fn store_patiently(&self, task: &Task) -> Result<(), StoreError> {
        let tasks = &self.authority.tasks;
        let store = || async {
            tasks.save_cancel(task.id).await?;
            tasks.log_cancel(task).await
        };
        StoreError::retried(self.authority.retry_budget, store).await
    }

    /// Cancels a task whose id has not gone out yet, whatever its state on the server.
    pub(super) async fn abort(&self, task: &mut Task, cause: Cause) {
        // The sweeper makes up for whatever fails here.
        _ = self.raise_epoch(task, cause).await;
        _ = self.deliver(task, Probe::Found(Status::Working)).await;
    }

    pub(super) async fn raise_epoch(
        &self,
        task: &mut Task,
        cause: Cause,
    ) -> Result<(), StoreError> {
        let saved = self.authority.tasks.cancel(task, cause).await;
        if !task.is_cancelled() {
            self.note(task, Happening::NothingToCancel);
            return saved;
        }
        stop_work(&self.authority, task.id, task.record.owner, cause);
        // A revocation and the watchdog may both get here.
        self.noted.get_with(task.id, || self.note(task, Happening::Cancelled { cause }));
        saved
    }

    /// Tells the server of a cancel that is owed. `probe` is its latest word on the task.
    pub(super) async fn deliver(&self, task: &mut Task, probe: Probe) -> Result<(), StoreError> {
        let upstream = self.servers.upstream_of(task);
        if !task.state.owes_cancel() {
            return Ok(());
        }
        if let Some(job) = self.authority.jobs.get(task.id) {
            _ = job.fenced().await;
        }
        if self.servers.has_lost_process(task) {
            return self.authority.tasks.change(task, Change::Deliver(Delivery::Killed)).await;
        }
        let caller = self.servers.creator(task).await;
        let to = To { caller: &caller, route: &task.record.route };
        let agreed = match (probe, &upstream) {
            (Probe::Found(Status::Cancelled), _) => Some(true),
            (Probe::Found(status), Some(upstream)) if !status.is_final() => {
                upstream.own(to).cancel_task(&task.record.server_id).await.ok()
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
        if agreed.is_some()
            && let Some(upstream) = upstream
        {
            upstream.release(&task.record.route, &task.record.server_id);
        }
        // In the stateless revision, agreeing says only that the server has heard.
        let may_go_on = agreed == Some(false) || (agreed.is_some() && task.record.route.stateless);
        if may_go_on && matches!(probe, Probe::Found(status) if !status.is_final()) {
            self.follower.follow(task);
        }
        self.authority.tasks.change(task, Change::Deliver(delivery)).await
    }

    /// Cancels a watched task, unless it turns out to have finished.
    pub(super) async fn cancel_watched(&self, id: Uuid, cause: Cause) -> Result<(), StoreError> {
        if !self.cancelling.insert(id) {
            return Ok(());
        }
        let cancel = async {
            if let Some(task) = self.authority.tasks.get_any(id).await?.filter(Task::runs_live) {
                self.cancel_by(Instant::now() + SERVER_TIME, task, cause).await?;
            }
            self.authority.watches.remove_task(id);
            Ok(())
        };
        let outcome = cancel.await;
        if outcome.is_err() {
            // Its record cannot be reached, but its process can.
            self.authority.jobs.advance(id, Stage::Cancelled(cause));
        }
        self.cancelling.remove(&id);
        outcome
    }

    /// Whether [`Self::cancel_watched`] is at work on the task `id`.
    pub(super) fn is_under_way(&self, id: Uuid) -> bool {
        self.cancelling.contains(&id)
    }

    /// Cancels a live task, and waits for its server until `deadline`. Returns the task as it now
    /// stands, or `None` if it had finished or is unknown.
    pub(super) async fn cancel_by(
        &self,
        deadline: Instant,
        mut task: Task,
        cause: Cause,
    ) -> Result<Option<Task>, StoreError> {
        if task.record.work == Work::Sealed && !self.servers.has_lost_process(&task) {
            self.follower.follow_closely(&task);
            return Ok(Some(task));
        }
        let probe = timeout_at(deadline, self.servers.last_probe(&mut task)).await;
        let probe = probe.unwrap_or(Ok(Probe::Failed(Failure::Timeout)))?;
        if probe == Probe::Reissued || task.state.status.is_final() {
            return Ok(None);
        }
        let saved = self.raise_epoch(&mut task, cause).await;
        _ = timeout_at(deadline, self.deliver(&mut task, probe)).await;
        saved.map(|()| Some(task))
    }

    fn note(&self, task: &Task, what: Happening) {
        self.authority.note(event(task, what));
    }
}
