//! What a decision is asked about.

use std::sync::Arc;

use crate::lease::{Checkpoint, Execution, Flaw, Question, Task};

/// One checkpoint of one execution.
#[derive(Clone, Copy)]
pub(crate) struct Ask<'a> {
    pub(crate) execution: &'a Execution,
    pub(crate) checkpoint: Checkpoint,
    /// This is the execution's own question, unless a message is about something else or has more
    /// parents.
    pub(crate) question: &'a Arc<Question>,
    pub(crate) task: Option<&'a Task>,
    pub(crate) flaw: Option<Flaw>,
    /// What would pass is the result of finished work.
    pub(crate) result: bool,
    /// The client's call itself, which leaves a receipt even under a lease.
    pub(super) call: bool,
    /// An allow takes a fencing number.
    pub(super) commit: bool,
    /// A worker asks, for work that runs already.
    pub(super) by_worker: bool,
}

impl<'a> Ask<'a> {
    /// May the client's call go ahead?
    pub(crate) fn call(execution: &'a Execution, checkpoint: Checkpoint) -> Self {
        let flaw = execution.request.flaw;
        Self { checkpoint, flaw, call: true, ..Self::message(execution) }
    }

    /// May a message of this execution be shown?
    pub(crate) fn message(execution: &'a Execution) -> Self {
        Self {
            execution,
            checkpoint: Checkpoint::ProtectedRead,
            question: &execution.request.question,
            task: None,
            flaw: None,
            result: false,
            call: false,
            commit: false,
            by_worker: false,
        }
    }

    pub(crate) fn at(self, checkpoint: Checkpoint) -> Self {
        Self { checkpoint, ..self }
    }

    pub(crate) fn about(self, question: &'a Arc<Question>) -> Self {
        Self { question, ..self }
    }

    pub(crate) fn on(self, task: Option<&'a Task>) -> Self {
        Self { task, ..self }
    }

    pub(crate) fn flawed(self, flaw: Option<Flaw>) -> Self {
        Self { flaw: self.flaw.or(flaw), ..self }
    }

    pub(crate) fn result(self, result: bool) -> Self {
        Self { result, ..self }
    }

    /// Whether it is a call that neither belongs to running work nor is about a task.
    pub(super) fn starts_work(&self) -> bool {
        let execution = self.execution;
        let goes_on = self.by_worker || execution.is_nested() || execution.continues.is_some();
        self.call && self.task.is_none() && !goes_on
    }

    pub(super) fn may_lease(&self) -> bool {
        self.checkpoint == Checkpoint::ProtectedRead
            && !self.question.access.fresh
            && !self.execution.is_nested()
    }
}
