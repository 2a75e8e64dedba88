//! Telling how a call ended, for its receipts.

use crate::{
    gateway::fault::Fault,
    lease::{Ended, Execution, Outcome, Stop, Task, Verdict},
    mcp::{Message, Touches, Value},
    upstream::Forwarded,
};

/// What is known so far of a call's end.
#[derive(Default)]
pub(crate) struct Ending {
    answered: Option<Outcome>,
    /// Only the first fault reaches the client.
    failed: Option<Outcome>,
}

impl Ending {
    pub(crate) fn note_task(&mut self) {
        self.answered = Some(Outcome::Running);
    }

    /// With `holds_task`, the result is a task's status, and the tool's own result is inside it.
    pub(crate) fn note_answer(&mut self, answer: &Message, holds_task: bool) {
        let mut outcome = Outcome::Succeeded;
        let result = answer.result();
        let own = if holds_task { result.and_then(|status| status.get("result")) } else { result };
        for (name, value) in own.into_iter().flat_map(Value::members) {
            match (&*name, value.raw()) {
                ("isError", "true") => outcome = Outcome::Failed,
                ("resultType", r#""input_required""#) => outcome = Outcome::InputRequired,
                _ => {}
            }
        }
        // An error about a task says nothing of how its work went.
        self.answered =
            Some(if result.is_none() && !holds_task { Outcome::Failed } else { outcome });
    }

    pub(crate) fn note_fault(&mut self, fault: &Fault) {
        self.failed.get_or_insert(match fault {
            _ if self.answered.is_some() => Outcome::Withheld,
            Fault::Refused { refusal, forwarded, .. } | Fault::Advised(refusal, forwarded, _) => {
                match (forwarded, refusal.verdict) {
                    (_, Verdict::Cancel) => Outcome::Cancelled,
                    (Forwarded::No, _) => Outcome::Refused,
                    (_, Verdict::Retry) => Outcome::Unknown,
                    _ => Outcome::Withheld,
                }
            }
            Fault::Upstream { failure, .. } if failure.forwarded() != Forwarded::No => {
                Outcome::Unknown
            }
            _ => Outcome::Failed,
        });
    }

    /// Returns `None` if the receipts need no more: the call was refused, or another reads on.
    pub(crate) fn of_call(
        &self,
        execution: &Execution,
        touches: Touches,
        ms: u64,
    ) -> Option<Ended> {
        let is_answered = self.answered.is_some();
        let outcome = match (execution.stop_reason(), self.failed.or(self.answered)) {
            _ if !execution.was_allowed() || touches == Touches::Input => return None,
            _ if self.answered == Some(Outcome::Running) => Outcome::Running,
            (Some(Stop::Superseded), _) if !is_answered => return None,
            (_, Some(Outcome::Unknown)) => Outcome::Unknown,
            (Some(Stop::Cancelled(_)), _) if !is_answered => Outcome::Cancelled,
            (_, Some(outcome)) => outcome,
            // Only its answer tells what became of work.
            (_, None) if matches!(touches, Touches::Tool | Touches::Plain) => {
                if execution.origin.request_id.is_some() {
                    Outcome::Unknown
                } else {
                    Outcome::Succeeded
                }
            }
            (_, None) => Outcome::Succeeded,
        };
        Some(Ended(execution.id, outcome, ms))
    }

    /// A server may complete a task whose tool has failed, which only its result shows.
    pub(crate) fn of_task(&self, task: &Task, touches: Touches) -> Option<Ended> {
        let shows_result = matches!(touches, Touches::TaskStatus | Touches::TaskResult);
        let has_failed = self.answered == Some(Outcome::Failed) && task.state.status.is_final();
        (shows_result && has_failed).then(|| Ended(task.id, Outcome::Failed, task.ended().2))
    }
}
