//! Stopping work: cancels, revocations, signals, the watchdog, and the sweeper that finishes what
//! they could not.
//!
//! Each file has one job. [`Enforcer::new`] builds the parts, each from those before it.

mod acknowledge;
mod callers;
mod cancel;
mod consents;
mod cut_off;
mod drains;
mod follow;
mod keeper;
mod key_change;
mod polls;
mod replicas;
mod revoke;
mod running;
mod servers;
mod sessions;
mod sightings;
mod signal;
mod steady;
mod sweeper;
mod tallies;
mod upgrade;
mod watchdog;
mod wind_down;

use std::{sync::Arc, time::Duration};

use uuid::Uuid;

use self::{
    acknowledge::Fences, cancel::Cancels, consents::Consents, drains::Drains, follow::Follower,
    keeper::Keeper, revoke::Revoker, servers::Servers, sessions::Sessions, signal::SignalHandler,
    tallies::Tallies, wind_down::WindDown,
};
pub(crate) use self::{
    callers::Callers,
    revoke::{Revoked, Stopped},
    servers::Probe,
    sessions::{Ending, OpenSession, Unended},
    sightings::Sighting,
    tallies::Calls,
    upgrade::upgraded_at,
    watchdog::Watchdog,
};
use crate::{
    health::Failures,
    lease::{Authority, Cause, Observed, StoreError, Task, Unstopped},
    results::{Kept, Quarantine, Results},
    secret::Digest,
    upstream::{Upstreams, Vault},
};

/// Holds the parts of enforcement. Its methods are what a request may ask of the private ones.
pub(crate) struct Enforcer {
    pub(crate) authority: Arc<Authority>,
    pub(crate) callers: Arc<Callers>,
    pub(crate) servers: Arc<Servers>,
    pub(crate) results: Results,
    pub(crate) quarantine: Arc<Quarantine>,
    pub(crate) revoker: Arc<Revoker>,
    pub(crate) signals: Arc<SignalHandler>,
    pub(crate) sessions: Sessions,
    pub(crate) drains: Drains,
    pub(crate) wind_down: WindDown,
    pub(crate) failures: Arc<Failures>,
    keeper: Arc<Keeper>,
    follower: Arc<Follower>,
    cancels: Arc<Cancels>,
    fences: Arc<Fences>,
    consents: Arc<Consents>,
}

impl Enforcer {
    /// `retention` is how long quarantine holds a result. Without it, nothing is held.
    pub(crate) fn new(
        authority: Arc<Authority>,
        upstreams: Upstreams,
        vault: Arc<Vault>,
        callers: Callers,
        retention: Option<Duration>,
    ) -> Arc<Self> {
        let callers = Arc::new(callers);
        let servers = Arc::new(Servers::new(authority.clone(), callers.clone(), upstreams));
        let results = Results::new(&authority);
        let quarantine = Arc::new(Quarantine::new(authority.clone(), results.clone(), retention));
        let keeper = Arc::new(Keeper {
            authority: authority.clone(),
            servers: servers.clone(),
            results: results.clone(),
            quarantine: quarantine.clone(),
        });
        let follower = Arc::new(Follower::new(authority.clone(), servers.clone(), keeper.clone()));
        let cancels = Arc::new(Cancels::new(authority.clone(), servers.clone(), follower.clone()));
        let fences = Arc::new(Fences::new(authority.clone(), servers.clone()));
        let consents = Arc::new(Consents::new(authority.clone(), vault));
        let revoker = Arc::new(Revoker {
            authority: authority.clone(),
            cancels: cancels.clone(),
            fences: fences.clone(),
            consents: consents.clone(),
            tallies: Tallies::new().into(),
        });
        let signals = Arc::new(SignalHandler {
            authority: authority.clone(),
            callers: callers.clone(),
            cancels: cancels.clone(),
            fences: fences.clone(),
            consents: consents.clone(),
            revoker: revoker.clone(),
        });
        Arc::new(Self {
            sessions: Sessions::new(authority.clone(), callers.clone(), fences.clone()),
            drains: Drains::new(authority.clone(), servers.clone()),
            wind_down: WindDown::new(authority.clone(), servers.clone(), keeper.clone()),
            authority,
            callers,
            servers,
            results,
            quarantine,
            revoker,
            signals,
            failures: Arc::default(),
            keeper,
            follower,
            cancels,
            fences,
            consents,
        })
    }

    /// Asks the server about `task`, and records a final state.
    pub(crate) async fn probe(&self, task: &mut Task) -> Result<Probe, StoreError> {
        self.servers.probe_patiently(task).await
    }

    /// The answer to the gateway's own poll, if a client's would come too soon after that.
    pub(crate) fn recent_answer(&self, task: &Task) -> Option<Kept> {
        self.servers.polls.answer(task)
    }

    /// Whether a client has polled within the task's interval, and the gateway has not.
    pub(crate) fn is_polled_too_soon(&self, task: &Task) -> bool {
        !self.servers.polls.pause(task).is_zero() && self.recent_answer(task).is_none()
    }

    /// The task is about to get input or has just got it, which changes its status.
    pub(crate) fn forget_answer(&self, task: &Task) {
        self.servers.polls.forget_answer(task.id);
    }

    /// Takes in what the server says of `task`. Returns `false` if that is about another task.
    pub(crate) async fn observe(
        &self,
        task: &mut Task,
        seen: &Observed,
    ) -> Result<bool, StoreError> {
        let is_same = self.servers.observe(task, seen, None).await?;
        if task.state.status.is_final() && !task.is_cancelled() {
            self.follower.wake(task.id);
        }
        Ok(is_same)
    }

    /// Cancels `task` unless it turns out to have finished. Returns `false` if it is unknown now.
    pub(crate) async fn cancel(&self, task: &mut Task, cause: Cause) -> Result<bool, StoreError> {
        self.cancels.cancel(task, cause).await
    }

    /// Cancels a task whose id has not gone out yet.
    pub(crate) async fn abort(&self, task: &mut Task, cause: Cause) {
        self.cancels.abort(task, cause).await;
    }

    /// Goes on asking the server about `task`, if its end matters to a fence.
    pub(crate) fn follow(&self, task: &Task) {
        self.follower.follow(task);
    }

    /// Waits until the result of a finished task no longer depends on its process.
    pub(crate) async fn await_keeping(&self, task: &Task) {
        self.follower.await_keeping(task).await;
    }

    /// Puts a task's result in quarantine. Returns its id there, unless it is discarded.
    pub(crate) async fn hold_task(
        &self,
        task: &mut Task,
        receipt: Option<Uuid>,
    ) -> Result<Option<Uuid>, StoreError> {
        self.keeper.hold_task(task, receipt).await
    }

    /// Waits for the stopped work of one owner or of all, and with `elsewhere` at other replicas too.
    pub(crate) async fn fenced(
        &self,
        owner: Option<Digest>,
        elsewhere: bool,
    ) -> Result<(), Unstopped> {
        self.fences.fenced(owner, elsewhere).await
    }

    /// Waits until every replica that runs has read all that this one has logged.
    pub(crate) async fn heard_elsewhere(&self) -> Result<(), Unstopped> {
        self.fences.enforced_elsewhere().await
    }

    /// Waits for the work that a cancel of `task` has stopped.
    pub(crate) async fn task_fenced(&self, task: &Task) -> Result<(), Unstopped> {
        self.fences.task_fenced(task).await
    }

    /// Runs the sweeper. Never returns.
    pub(crate) async fn sweep(self: Arc<Self>) {
        sweeper::sweep(&self).await;
    }

    /// Acts on what other replicas log. Never returns.
    pub(crate) async fn follow_log(self: Arc<Self>) {
        replicas::follow_log(&self).await;
    }
}
