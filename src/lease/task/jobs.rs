//! Running work that has something to fence: a process, connections or a permit.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use dashmap::DashMap;
use tokio::{sync::watch, time::timeout};
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use crate::{
    lease::{Authority, Cause, Execution, Permitted, Refusal, Stop, Verdict, Worker, WorkerAction},
    secret::Digest,
};

/// How long an acknowledgement waits for the fences to close.
const CLOSING_TIME: Duration = Duration::from_secs(6);

#[derive(Default)]
pub(crate) struct Jobs(DashMap<Uuid, Weak<Job>>);

/// An execution, from its call to the end of the task that it may become.
pub(crate) struct Job {
    pub(crate) execution: Arc<Execution>,
    authority: Arc<Authority>,
    stage: watch::Sender<Stage>,
    fences: TaskTracker,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Call,
    Task,
    Finished,
    Cancelled(Cause),
    /// Its stream was resumed, and the new reader has a job of its own.
    Superseded,
}

#[derive(Debug, thiserror::Error)]
#[error("the cancel is in force, but the work has not stopped yet")]
pub(crate) struct Unstopped;

impl Job {
    pub(crate) fn new(authority: &Arc<Authority>, execution: Arc<Execution>) -> Arc<Self> {
        let (stage, fences) = (watch::Sender::new(Stage::Call), TaskTracker::new());
        fences.close();
        let job = Arc::new(Self { execution, authority: authority.clone(), stage, fences });
        authority.jobs.0.insert(job.execution.id, Arc::downgrade(&job));
        job
    }

    /// A cancel of its call counts from the moment that it is made.
    pub(crate) fn stage(&self) -> Stage {
        match (*self.stage.borrow(), self.execution.cancelled()) {
            (stage, Some(cause)) if !stage.is_over() => Stage::Cancelled(cause),
            (stage, _) => stage,
        }
    }

    /// The first end wins.
    pub(crate) fn advance(&self, to: Stage) {
        let to = self.execution.cancelled().map_or(to, Stage::Cancelled);
        self.stage.send_modify(|stage| *stage = if stage.is_over() { *stage } else { to });
    }

    pub(crate) async fn reaches(&self, wanted: impl Fn(Stage) -> bool) -> Stage {
        let mut changes = self.stage.subscribe();
        while !wanted(self.stage()) {
            let cancelled = async {
                if !matches!(self.execution.stopped().await, Stop::Cancelled(_)) {
                    std::future::pending().await
                }
            };
            tokio::select! { _ = changes.changed() => {}, () = cancelled => {} }
        }
        self.stage()
    }

    /// `close` waits for the job's end and then closes something. Acknowledgements wait for it.
    pub(crate) fn fence(&self, close: impl Future<Output = ()> + Send + 'static) {
        self.fences.spawn(close);
    }

    /// Returns at once unless it is over.
    pub(crate) async fn fenced(&self) -> Result<(), Unstopped> {
        if self.stage().is_over() {
            timeout(CLOSING_TIME, self.fences.wait()).await.map_err(|_| Unstopped)
        } else {
            Ok(())
        }
    }

    /// May its process open a connection?
    pub(crate) async fn connect(
        &self,
        destination: &str,
        listed: bool,
    ) -> Result<Permitted, Refusal> {
        let (execution, authority) = (&*self.execution, &self.authority);
        let mut task = None;
        if self.stage() == Stage::Task {
            let refused = |verdict| Refusal { verdict, receipt: None };
            let found = authority.tasks.get_any(execution.id).await;
            let found = found.map_err(|_| refused(Verdict::Retry))?;
            let runs = found.filter(|task| task.is_cancelled() || !task.state.status.is_final());
            task = Some(runs.ok_or(refused(Verdict::Deny))?);
        }
        let worker = Worker {
            id: execution.id,
            question: execution.request.question.clone(),
            work: execution.request.terms.work,
            request: execution.request.hash,
            origin: if task.is_some() { Default::default() } else { execution.origin.clone() },
            since: execution.since,
            within: execution.within.clone(),
            cancelled: if let Stage::Cancelled(cause) = self.stage() { Some(cause) } else { None },
            task,
        };
        let action = WorkerAction::Connect { destination: destination.into(), listed };
        worker.decide(authority, action).await.map(|act| act.permitted)
    }
}

impl Jobs {
    pub(crate) fn get(&self, execution: Uuid) -> Option<Arc<Job>> {
        // The map is unlocked before the upgrade, since dropping a job locks it.
        let job = self.0.get(&execution)?.clone();
        job.upgrade()
    }

    pub(crate) fn advance(&self, execution: Uuid, to: Stage) {
        if let Some(job) = self.get(execution) {
            job.advance(to);
        }
    }

    /// Waits for every job that is over: of one owner, or of all.
    pub(crate) async fn fenced(&self, owner: Option<Digest>) -> Result<(), Unstopped> {
        let all: Vec<_> = self.0.iter().map(|job| job.clone()).collect();
        let jobs = all.iter().filter_map(Weak::upgrade);
        let jobs =
            jobs.filter(|job| owner.is_none_or(|owner| job.execution.caller().owner == owner));
        let over: Vec<_> = jobs.filter(|job| job.stage().is_over()).collect();
        futures_util::future::try_join_all(over.iter().map(|job| job.fenced())).await.map(drop)
    }
}

impl Stage {
    pub(crate) fn is_over(self) -> bool {
        !matches!(self, Self::Call | Self::Task)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.authority.jobs.0.remove_if(&self.execution.id, |_, job| job.strong_count() == 0);
    }
}
