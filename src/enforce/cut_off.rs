//! How long a revocation took to stop its callers' work, which goes on record for auditors.

use std::sync::Arc;

use serde::Serialize;
use tokio::time::Instant;
use uuid::Uuid;

use super::{Calls, acknowledge::Fences};
use crate::{
    clock,
    lease::{Authority, Delivery, Event, Field, Happening, Task},
};

/// A revocation whose work is being stopped.
#[derive(Clone)]
pub(crate) struct CutOff {
    began: Instant,
    revocation: Uuid,
    names: Vec<(Field, String)>,
    /// The replicas that ran when it began.
    replicas: Arc<Vec<String>>,
    counts: Counts,
}

#[derive(Clone, Default, Serialize)]
struct Counts {
    /// The calls and streams are those of the replicas that answered.
    calls: usize,
    streams: usize,
    tasks: usize,
    sealed_tasks: usize,
    cancels_owed: usize,
    cancels_unconfirmed: usize,
}

#[derive(Serialize)]
struct Details {
    milliseconds: u64,
    stopped: bool,
    problem: Option<&'static str>,
    #[serde(flatten)]
    counts: Counts,
}

impl CutOff {
    /// `revoked` is the revocation's own event.
    pub(super) fn new(began: Instant, revoked: &Event, authority: &Authority) -> Self {
        let (revocation, names) = (revoked.about, revoked.names.clone());
        let replicas = authority.store.shared().map(|shared| shared.alive()).unwrap_or_default();
        Self { began, revocation, names, replicas, counts: Counts::default() }
    }

    pub(super) fn count(&mut self, calls: Calls, tasks: &[Task]) {
        let count = |wanted: fn(&Task) -> bool| tasks.iter().filter(|task| wanted(task)).count();
        self.counts = Counts {
            calls: calls.calls_cancelled,
            streams: calls.streams_closed,
            tasks: count(Task::is_cancelled),
            sealed_tasks: count(|task| !task.state.status.is_final()),
            cancels_owed: count(|task| task.state.owes_cancel()),
            cancels_unconfirmed: count(|task| {
                task.state.cancel.is_some_and(|own| matches!(own.delivery, Delivery::Unconfirmed))
            }),
        };
    }

    pub(super) fn add(&mut self, elsewhere: Calls) {
        self.counts.calls += elsewhere.calls_cancelled;
        self.counts.streams += elsewhere.streams_closed;
    }

    /// Waits until the other replicas have stopped their part, and then records the time.
    pub(super) async fn finish(self, authority: &Authority, fences: &Fences) {
        let problem = if self.counts.cancels_owed > 0 {
            Some("a server had not been told of a task's cancel yet")
        } else if self.counts.cancels_unconfirmed > 0 {
            Some("a server did not confirm a task's cancel")
        } else if !fences.is_confirmed_by(&self.replicas).await {
            Some("another replica did not confirm that it had stopped its part")
        } else {
            None
        };
        self.record(authority, problem);
    }

    /// With a `problem`, the work is not known to have stopped.
    pub(super) fn record(self, authority: &Authority, problem: Option<&'static str>) {
        let Self { began, revocation, names, counts, .. } = self;
        let milliseconds = clock::millis(began.elapsed());
        let details = Details { milliseconds, stopped: problem.is_none(), problem, counts };
        let event = Event::new(Happening::CutOff, revocation, None, std::iter::empty());
        // The revocation's own event names its operator.
        authority.note(Event { names, operator: None, ..event.with_details(details) });
    }
}
