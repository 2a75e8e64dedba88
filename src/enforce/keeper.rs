//! Fetching a finished task's result from its server, to keep it or to put it in quarantine.

use std::sync::Arc;

use uuid::Uuid;

use super::servers::Servers;
use crate::{
    lease::{
        Ask, Authority, CanonicalRequest, Change, Checkpoint, Execution, Origin, Refusal,
        StoreError, Task, Verdict, Work,
    },
    mcp::TaskView,
    results::{Kept, MAX_KEPT_BYTES, Quarantine, Results},
    upstream::{Failure, Home, To},
};

/// Takes results from servers into the store.
pub(super) struct Keeper {
    pub(super) authority: Arc<Authority>,
    pub(super) servers: Arc<Servers>,
    pub(super) results: Results,
    pub(super) quarantine: Arc<Quarantine>,
}

impl Keeper {
    /// Returns whether the server is needed no longer. An HTTP server keeps what may be shown.
    pub(super) async fn keep(&self, task: &mut Task, home: Home) -> Result<bool, StoreError> {
        let (authority, record) = (&self.authority, &task.record);
        if task.state.kept {
            return Ok(true);
        }
        let origin = authority.work.origin(record.owner, record.caller.clone(), record.shown());
        let request = CanonicalRequest::plain("(keep)", authority.work.current_question(&origin).0);
        let mut execution = Execution::new(request, Origin::default(), u64::MAX);
        execution.id = task.id;
        let ask = Ask::message(&execution).on(Some(task)).at(Checkpoint::Keeping).result(true);
        let refusal = match authority.decide(ask).await {
            Ok(mut permitted) if home == Home::Replica => {
                let Some(kept) = self.fetch(task).await? else { return Ok(false) };
                // A result without room stays in its process, as one that is too large does.
                if !self.results.has_room(&record.caller).await? {
                    return Ok(false);
                }
                let refusal = authority.uphold(&execution, &mut permitted.proof).await.err();
                if refusal.is_none() {
                    self.results.put(task.id, &record.caller, &kept, task.state.expires_at).await?;
                    authority.tasks.change(task, Change::Keep(true)).await?;
                }
                refusal
            }
            decided => decided.err(),
        };
        match refusal {
            Some(Refusal { verdict: Verdict::Quarantine, receipt }) => {
                _ = self.hold_task(task, receipt).await?
            }
            Some(Refusal { verdict: Verdict::Retry, .. }) => {
                return Err(StoreError(
                    "the gateway could not decide whether to keep a task's result".into(),
                ));
            }
            _ => {}
        }
        Ok(true)
    }

    /// Returns the result's id in quarantine, unless it is discarded. A cancelled task's always is.
    pub(super) async fn hold_task(
        &self,
        task: &mut Task,
        receipt: Option<Uuid>,
    ) -> Result<Option<Uuid>, StoreError> {
        if !self.quarantine.takes(task) || self.quarantine.was_discarded(task.id).await? {
            return Ok(None);
        }
        if let Some(held) = self.quarantine.of_execution(&task.record.caller, task.id).await?
            && task.state.kept
        {
            return Ok(Some(held.id));
        }
        let kept = if task.state.kept {
            self.results.get(task.id).await?
        } else {
            self.fetch(task).await?
        };
        let Some(kept) = kept else { return Ok(None) };
        self.quarantine.hold_task(task, &kept, receipt).await
    }

    pub(super) fn may_need_quarantine(&self, task: &Task) -> bool {
        task.record.work == Work::Sealed && self.quarantine.is_enabled()
    }

    /// Asks the server for the result. Returns `None` if it is too large, or another task's.
    async fn fetch(&self, task: &Task) -> Result<Option<Kept>, StoreError> {
        let (caller, record) = (self.servers.creator(task).await, &task.record);
        let Some(upstream) = self.servers.upstream_of(task) else { return Ok(None) };
        let to = To { caller: &caller, route: &record.route };
        let (status, result) = match upstream.own(to).outcome(&record.server_id).await {
            Err(Failure::TooLarge | Failure::Gone) => return Ok(None),
            outcome => outcome.map_err(|failure| StoreError(failure.to_string()))?,
        };
        let is_same =
            status.result().and_then(TaskView::of).is_some_and(|own| task.is(&own.observed()));
        let kept = Kept::of_task(&status, result.as_ref());
        Ok((is_same && kept.bytes() <= MAX_KEPT_BYTES).then_some(kept))
    }
}
