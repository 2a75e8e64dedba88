//! What the proxy knows of one process: the work that runs in it, and its open connections.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use crate::lease::{Job, Permitted, Refusal, Stage, Verdict, Work};

/// The limit on connections from one process.
const MAX_CONNECTIONS: usize = 512;
/// So many of a process's executions are asked for one connection.
const MAX_ASKED: usize = 8;

pub(in crate::upstream) struct Pass {
    /// `USER:PASSWORD`
    pub(in crate::upstream) credentials: String,
    state: Mutex<State>,
    /// The connections that need no execution.
    always: Connections,
    slots: Arc<Semaphore>,
}

#[derive(Default)]
struct State {
    jobs: Vec<Arc<Job>>,
    /// The last one that was, to which a late connection is put down.
    cancelled: Option<Arc<Job>>,
    for_work: Connections,
}

#[derive(Clone, Default)]
struct Connections {
    cut: CancellationToken,
    open: TaskTracker,
}

/// Held for as long as a connection is open. It must close when `cut` says so.
pub(super) struct Hold {
    pub(super) cut: CancellationToken,
    _open: TaskTrackerToken,
    _slot: OwnedSemaphorePermit,
}

impl Pass {
    pub(in crate::upstream) fn new() -> Arc<Self> {
        Arc::new(Self {
            credentials: super::new_credentials(),
            state: Mutex::default(),
            always: Connections::default(),
            slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        })
    }

    pub(in crate::upstream) fn begin(&self, job: Arc<Job>) {
        self.state.lock().jobs.push(job);
    }

    /// Nothing says whose a connection is, so a cancel cuts them all. So does the last end.
    pub(in crate::upstream) async fn end(&self, job: &Arc<Job>) {
        let connections = {
            let mut state = self.state.lock();
            state.jobs.retain(|other| !Arc::ptr_eq(other, job));
            let cancelled = matches!(job.stage(), Stage::Cancelled(_));
            if cancelled {
                state.cancelled = Some(job.clone());
            } else if state.jobs.iter().any(|job| is_live(job)) {
                return;
            }
            let next = Connections { cut: self.always.cut.child_token(), open: TaskTracker::new() };
            std::mem::replace(&mut state.for_work, next)
        };
        connections.cut().await;
    }

    /// Taken before the decision, so that a cancel either finds the connection or is found by it.
    pub(super) fn hold(&self, for_work: bool) -> Option<Hold> {
        let state = self.state.lock();
        let Connections { cut, open } = if for_work { &state.for_work } else { &self.always };
        let slot = self.slots.clone().try_acquire_owned().ok()?;
        Some(Hold { cut: cut.clone(), _open: open.token(), _slot: slot })
    }

    pub(super) fn has_work(&self) -> bool {
        !self.is_closed() && self.state.lock().jobs.iter().any(|job| is_live(job))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.always.cut.is_cancelled()
    }

    pub(super) fn was_cancelled(&self) -> bool {
        let state = self.state.lock();
        state.cancelled.is_some() || !state.jobs.is_empty()
    }

    /// Any one running execution that is allowed will do.
    pub(super) async fn decide(
        &self,
        destination: &str,
        listed: bool,
    ) -> Result<Permitted, Refusal> {
        let asked = {
            let state = self.state.lock();
            let live = state.jobs.iter().rev().filter(|job| is_live(job));
            let mut asked: Vec<_> =
                live.take(if listed { MAX_ASKED } else { 1 }).cloned().collect();
            if asked.is_empty() {
                let refused = |job: &&Arc<Job>| job.stage() != Stage::Finished;
                asked
                    .extend(state.jobs.iter().rfind(refused).or(state.cancelled.as_ref()).cloned());
            }
            asked
        };
        let mut refusal = Refusal { verdict: Verdict::Deny, receipt: None };
        for job in asked {
            match job.connect(destination, listed).await {
                Ok(permitted) => return Ok(permitted),
                Err(own) => refusal = own,
            }
        }
        Err(refusal)
    }

    pub(super) async fn close(&self) {
        self.always.cut().await;
        let for_work = self.state.lock().for_work.clone();
        for_work.cut().await;
    }
}

impl Connections {
    async fn cut(&self) {
        self.cut.cancel();
        self.open.close();
        self.open.wait().await;
    }
}

fn is_live(job: &Job) -> bool {
    !job.stage().is_over() && job.execution.request.terms.work == Work::Live
}
