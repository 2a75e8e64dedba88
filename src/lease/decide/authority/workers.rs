//! Deciding what a worker does of its own accord: a commit, a connection or a nested call.

use std::sync::Arc;

use uuid::Uuid;

use super::{Ask, Authority, Permitted, Refusal};
use crate::lease::{
    Access, CanonicalRequest, Checkpoint, Effect, Event, Execution, Flaw, Happening, Late,
    Question, Resource, Stop, Verdict, Work, Worker,
};

pub(crate) enum WorkerAction {
    /// On these resources, besides the execution's own.
    Commit { action: Effect, resources: Vec<Resource> },
    /// `listed` says whether the config lets the worker go there.
    Connect { destination: String, listed: bool },
    /// The call itself is then decided like any other.
    Nest,
}

/// A action that may go ahead.
pub(crate) struct Act {
    pub(crate) permitted: Permitted,
    /// What was decided, for the caller that now speaks for the work.
    pub(crate) question: Arc<Question>,
    pub(crate) execution: Execution,
}

impl Authority {
    /// Each is a side effect, decided on the execution's own tool and resources.
    pub(crate) async fn decide_worker_action(
        &self,
        worker: &Worker,
        work_action: WorkerAction,
    ) -> Result<Act, Refusal> {
        let (own, seen_at) = self.question_of_work(&worker.question);
        let (method, late) = match work_action {
            WorkerAction::Commit { .. } => ("(commit)", Late::Commit),
            WorkerAction::Connect { .. } => ("(egress)", Late::Connection),
            WorkerAction::Nest => ("(nested)", Late::NestedCall),
        };
        let (access, flaw) = work_action.applied_to(own.access.clone(), worker.work);
        let flaw = flaw.or(self.attended_for(seen_at).is_zero().then_some(Flaw::Unattended));
        let question = self.question(&own.caller, access);
        let request =
            CanonicalRequest { hash: worker.request, ..CanonicalRequest::plain(method, question) };
        let mut execution = Execution::new(request, worker.origin.clone(), worker.since);
        (execution.id, execution.within) = (worker.id, worker.within.clone());
        worker.cancelled.inspect(|cause| _ = execution.stop(Stop::Cancelled(*cause)));
        let ask = Ask::call(&execution, Checkpoint::SideEffect).on(worker.task.as_ref());
        let ask = Ask { commit: late == Late::Commit, ..ask.flawed(flaw) };
        let decided = self.decide(ask).await;
        if let Err(refusal) = decided
            && (refusal.verdict == Verdict::Cancel || self.local_facts(&ask).cancelled)
        {
            self.went_on(worker.id, late, |what| Event::of(&execution, what));
        }
        decided.map(|permitted| Act {
            permitted,
            question: execution.request.question.clone(),
            execution,
        })
    }

    /// Puts on record that a server went on after a cancel, once for each execution and way.
    pub(crate) fn went_on(
        &self,
        execution: Uuid,
        with: Late,
        event: impl FnOnce(Happening) -> Event,
    ) -> Option<Uuid> {
        let note = || self.note(event(Happening::WentOn { with }));
        self.late.get_with((execution, Some(with)), note)
    }

    /// Refuses a permit whose execution has left no record to decide on.
    pub(crate) fn refuse_ended(&self, execution: Uuid, upstream: &Arc<str>, with: Late) -> Refusal {
        let event = |what| Event::new(what, execution, Some(upstream), std::iter::empty());
        if self.was_cancelled(execution) {
            return Refusal {
                verdict: Verdict::Cancel,
                receipt: self.went_on(execution, with, event),
            };
        }
        let note = || self.note(event(Happening::PermitEnded));
        Refusal { verdict: Verdict::Deny, receipt: self.late.get_with((execution, None), note) }
    }
}

impl WorkerAction {
    fn applied_to(self, mut access: Access, work: Work) -> (Access, Option<Flaw>) {
        let (mut flaw, mut is_new) = (None, true);
        match self {
            Self::Commit { action, mut resources } => {
                let classes = access.classes();
                let within = resources.iter().all(|resource| classes.contains(&*resource.class));
                flaw = (action > access.effect || !within).then_some(Flaw::BeyondPermit);
                resources.retain(|resource| !access.resources.contains(resource));
                is_new = !resources.is_empty();
                access.effect = action;
                // Nobody has approved the new ones.
                access.approval = access.approval.filter(|_| !is_new);
                access.resources.extend(resources);
            }
            Self::Connect { destination, listed } => {
                (access.destination, flaw) =
                    (Some(destination), (!listed).then_some(Flaw::Destination));
            }
            Self::Nest => {}
        }
        (access, flaw.or((work == Work::Sealed && is_new).then_some(Flaw::Sealed)))
    }
}
