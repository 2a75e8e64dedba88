//! Deciding what a worker does of its own accord: a commit, a connection or a nested call.

use std::sync::Arc;

use uuid::Uuid;

use super::{Ask, Authority, Permitted, Refusal};
use crate::{
    lease::{
        Access, CanonicalRequest, Cause, Checkpoint, Effect, Event, Execution, Flaw, Late, Origin,
        Question, Resource, Stop, Task, Verdict, Work,
    },
    secret::Digest,
};

/// The execution that a permit or a process acts for.
pub(crate) struct Worker {
    pub(crate) id: Uuid,
    /// The question with which the work began.
    pub(crate) question: Arc<Question>,
    pub(crate) work: Work,
    pub(crate) request: Option<Digest>,
    pub(crate) origin: Origin,
    pub(crate) since: u64,
    /// What the store must confirm to run.
    pub(crate) within: Vec<Uuid>,
    pub(crate) task: Option<Task>,
    pub(crate) cancelled: Option<Cause>,
}

pub(crate) enum WorkerAction {
    /// The worker commits `action` on these resources, besides the execution's own.
    Commit { action: Effect, resources: Vec<Resource> },
    /// `listed` says whether the config lets the worker go there.
    Connect { destination: String, listed: bool },
    /// The call itself is then decided like any other.
    Nest,
}

/// An action that may go ahead.
pub(crate) struct Act {
    pub(crate) permitted: Permitted,
    /// What was decided, for the caller that now speaks for the work.
    pub(crate) question: Arc<Question>,
    pub(crate) execution: Execution,
}

impl Worker {
    /// Every action is a side effect, decided on the execution's own tool and resources.
    pub(crate) async fn decide(
        &self,
        authority: &Authority,
        action: WorkerAction,
    ) -> Result<Act, Refusal> {
        let (own, seen_at) = authority.work.current_question(&self.question);
        let (method, late) = match action {
            WorkerAction::Commit { .. } => ("(commit)", Late::Commit),
            WorkerAction::Connect { .. } => ("(egress)", Late::Connection),
            WorkerAction::Nest => ("(nested)", Late::NestedCall),
        };
        let (access, flaw) = action.applied_to(own.access.clone(), self.work);
        let flaw =
            flaw.or(authority.work.attended_for(seen_at).is_zero().then_some(Flaw::Unattended));
        let question = authority.question(&own.caller, access);
        let request =
            CanonicalRequest { hash: self.request, ..CanonicalRequest::plain(method, question) };
        let mut execution = Execution::new(request, self.origin.clone(), self.since);
        (execution.id, execution.within) = (self.id, self.within.clone());
        if let Some(cause) = self.cancelled {
            execution.stop(Stop::Cancelled(cause));
        }
        let ask = Ask::call(&execution, Checkpoint::SideEffect).on(self.task.as_ref());
        let ask = Ask { commit: late == Late::Commit, by_worker: true, ..ask.flawed(flaw) };
        let decided = authority.decide(ask).await;
        if let Err(refusal) = decided
            && (refusal.verdict == Verdict::Cancel || authority.local_facts(&ask).cancelled)
        {
            authority.went_on(self.id, late, |what| Event::of(&execution, what));
        }
        decided.map(|permitted| Act {
            permitted,
            question: execution.request.question.clone(),
            execution,
        })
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
                if is_new {
                    access.approval = None;
                }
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
