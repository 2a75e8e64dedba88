//! What an acknowledgement waits for: dead processes, cut tunnels and closed permits, here and at
//! the other replicas.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::servers::Servers;
use crate::{
    clock,
    lease::{Authority, Caller, SharedStore, StoreError, Table, Task, Together, Unstopped},
    secret::Digest,
};

/// The wait for other replicas is longer than one that has died counts as alive.
const REPLICA_TIME: Duration = Duration::from_secs(6);
const POLL: Duration = Duration::from_millis(5);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A replica reports anew after half of this.
const REPORT_TIME: Duration = Duration::from_secs(24 * 3600);

/// Closes the fences of revoked callers, and waits until stopped work is fenced.
pub(super) struct Fences {
    authority: Arc<Authority>,
    servers: Arc<Servers>,
    reading_reports: Together<Result<Vec<(String, String)>, StoreError>>,
}

impl Fences {
    pub(super) fn new(authority: Arc<Authority>, servers: Arc<Servers>) -> Self {
        Self { authority, servers, reading_reports: Together::default() }
    }

    /// Waits for the work that has been stopped, of one owner or of all. With `elsewhere`, it may
    /// have run at another replica.
    pub(super) async fn fenced(
        &self,
        owner: Option<Digest>,
        elsewhere: bool,
    ) -> Result<(), Unstopped> {
        if !self.servers.upstreams.load().values().any(|upstream| upstream.has_fences()) {
            return Ok(());
        }
        self.fenced_here(owner).await?;
        if elsewhere { self.enforced_elsewhere().await } else { Ok(()) }
    }

    /// Waits as [`Self::enforced_elsewhere`] does. One of those that `ran` and fell silent ends that
    /// wait, but has confirmed nothing.
    pub(super) async fn is_confirmed_by(&self, ran: &[String]) -> bool {
        let Some(shared) = self.authority.store.shared() else { return true };
        let number = self.authority.revocations.number();
        self.enforced_elsewhere().await.is_ok()
            && (ran.is_empty() || self.is_enforced(shared, number, ran).await.unwrap_or(false))
    }

    /// Waits until the other replicas have acted on all that this one has logged.
    pub(super) async fn enforced_elsewhere(&self) -> Result<(), Unstopped> {
        let Some(shared) = self.authority.store.shared() else { return Ok(()) };
        // A command is no replica, so it may find that none runs.
        if shared.replica().is_empty() && shared.alive().is_empty() {
            return Ok(());
        }
        let number = self.authority.revocations.number();
        let others = async {
            while !self
                .is_enforced(shared, number, &shared.alive())
                .await
                .is_ok_and(|enforced| enforced)
            {
                sleep(POLL).await;
            }
        };
        timeout(REPLICA_TIME, others).await.map_err(|_| Unstopped)
    }

    /// Waits for the work that a cancel of `task` has stopped.
    pub(super) async fn task_fenced(&self, task: &Task) -> Result<(), Unstopped> {
        let nests =
            self.servers.upstream_of(task).is_some_and(|own| !own.settings.nested.is_empty());
        let elsewhere = task.is_cancelled() && (nests || self.servers.is_out_of_reach(task));
        self.fenced(Some(task.record.owner), elsewhere).await
    }

    /// A process outlives a revoked token if its owner has gone on with another.
    pub(super) fn kill_revoked(&self) {
        let authority = &self.authority;
        for upstream in self.servers.upstreams.load().values() {
            let has_gone_on = |caller: &Caller| {
                let owner = authority.executions.last_seen(caller.owner);
                owner
                    .iter()
                    .flat_map(|owner| owner.at(&upstream.name))
                    .any(|now| !authority.is_revoked(now))
            };
            upstream.kill_revoked(|caller| authority.is_revoked(caller) && !has_gone_on(caller));
        }
    }

    /// Tells the other replicas how far this one has `acted` on the log. Never returns.
    pub(super) async fn report_enforced(&self, mut acted: watch::Receiver<u64>) {
        let store = &self.authority.store;
        while let Some(shared) = store.shared() {
            let (number, until) =
                (acted.borrow_and_update().to_string(), clock::after(REPORT_TIME));
            if self.fenced_here(None).await.is_ok()
                && store.put(Table::Enforced, shared.replica(), number, Some(until)).await.is_ok()
            {
                _ = timeout(REPORT_TIME / 2, acted.changed()).await;
            } else {
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn fenced_here(&self, owner: Option<Digest>) -> Result<(), Unstopped> {
        let (authority, upstreams) = (&self.authority, self.servers.upstreams.load_full());
        // The jobs are waited for twice, since closing a permit stops its nested calls.
        authority.jobs.fenced(owner).await?;
        authority.jobs.fenced(owner).await?;
        for upstream in upstreams.values() {
            upstream.killed(owner).await?;
        }
        if upstreams.values().any(|upstream| upstream.settings.permits) {
            // A permit that was closed while the store failed is not closed at other replicas.
            authority.revocations.save().await.or(Err(Unstopped))?;
            authority.revocations.replicated().await.or(Err(Unstopped))?;
        }
        Ok(())
    }

    async fn is_enforced(
        &self,
        shared: &dyn SharedStore,
        number: u64,
        alive: &[String],
    ) -> Result<bool, StoreError> {
        let read = async { self.authority.store.all(Table::Enforced).await };
        let reports: HashMap<_, _> = self.reading_reports.run(read).await?.into_iter().collect();
        let has_acted = |name| reports.get(name).and_then(|own| own.parse().ok()) >= Some(number);
        Ok(!alive.is_empty()
            && alive.iter().all(|name| name == shared.replica() || has_acted(name)))
    }
}
