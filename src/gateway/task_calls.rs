//! Requests about a task, as far as they are settled before or without forwarding them.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::{
    call::Call,
    canonicalize::Params,
    fault::Fault,
    handles::Cursor,
    outlet::{self, Outlet},
    released::{Grounds, Released},
};
use crate::{
    enforce::Probe,
    lease::{Among, Ask, Cause, Checkpoint, Permitted, Proof, Refusal, Status, Task, Verdict},
    mcp::{Message, Revision, Touches, task_metadata},
    results::Kept,
    upstream::{Exchange, Forwarded, MessageKind},
};

const PAGE_LENGTH: usize = 100;
/// How long a list waits for servers. After that it shows the status on record.
const REFRESH_TIME: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 16;

const FINISHED: Fault = Fault::InvalidParams("the task has finished already");

impl Call {
    /// `None` if the owner has been answered with metadata instead.
    pub(super) async fn authorize_task_call(
        &mut self,
        kind: MessageKind,
        outlet: &mut Outlet,
    ) -> Result<Option<Permitted>, Fault> {
        let (touches, mut seen) = (self.method.touches, None);
        self.load_kept().await?;
        // Nothing that comes back for these says which task it is from, so the pin is checked first.
        if touches != Touches::TaskStatus && !self.record().is_some_and(Task::is_cancelled) {
            seen = Some(self.confirm_pin().await?);
        }
        let ask = Ask::call(&self.execution, self.checkpoint(kind))
            .on(self.record())
            .result(touches == Touches::TaskResult);
        let refusal = match self.visit.authority().decide(ask).await {
            Ok(permitted) => return Ok(Some(permitted)),
            Err(refusal) if touches == Touches::TaskStatus => refusal,
            Err(refusal) => {
                return Err(self.withheld(refusal, seen.unwrap_or(Status::Working), Forwarded::No));
            }
        };
        let seen = match refusal.verdict {
            Verdict::Cancel => Status::Cancelled,
            _ => self.confirm_pin().await?,
        };
        if self.must_carry_outcome(seen) {
            let ask = Ask::message(&self.execution)
                .on(self.record())
                .at(Checkpoint::Disclosure)
                .result(true);
            // If permission has come back in this very moment, the next poll gets the result.
            let refusal = self.visit.authority().decide(ask).await.err();
            let refusal = refusal.unwrap_or(Refusal { verdict: Verdict::Retry, receipt: None });
            return Err(self.withheld(refusal, seen, Forwarded::No));
        }
        outlet.answer_metadata(&self.status_result(seen));
        Ok(None)
    }

    pub(super) async fn cancel_task(&mut self, outlet: &mut Outlet) -> Result<(), Fault> {
        let task =
            self.task.as_mut().and_then(|task| task.record.as_mut()).ok_or(Fault::UnknownTask)?;
        let known = self.visit.core.enforcer.cancel(task, Cause::Owner).await;
        if !known.map_err(|_| Fault::retry(Forwarded::Unknown))? {
            return Err(Fault::UnknownTask);
        }
        self.visit.core.enforcer.task_fenced(task).await?;
        match (task.is_cancelled(), self.revision()) {
            (_, Revision::Stateless) => {
                outlet.answer_metadata(&json!({ "resultType": "complete" }))
            }
            (true, Revision::Sessions) => {
                outlet.answer_metadata(&self.status_result(Status::Cancelled))
            }
            (false, Revision::Sessions) => return Err(FINISHED),
        }
        Ok(())
    }

    /// From the gateway's records: a server's own list may hold anyone's tasks.
    pub(super) async fn list_tasks(
        &self,
        message: Option<&Message>,
        outlet: &mut Outlet,
    ) -> Result<(), Fault> {
        let (visit, scope) = (&self.visit, self.method.name.as_bytes());
        let decided =
            visit.authority().decide(Ask::call(&self.execution, Checkpoint::ProtectedRead)).await;
        let proof = decided.map_err(|refusal| Fault::refused(refusal, Forwarded::No))?.proof;
        let cursor = Params(message.and_then(Message::params))
            .at(&["cursor"])?
            .and_then(|cursor| cursor.as_str());
        let after = cursor.and_then(|cursor| visit.open::<Cursor>(scope, &cursor)?.0.parse().ok());
        let own = Among::Owner { owner: visit.caller.owner, upstream: &visit.upstream.name };
        let (mut tasks, next) = match visit.is_public() {
            true => (Vec::new(), None),
            false => visit.authority().tasks.page(own, after, PAGE_LENGTH).await?,
        };
        tasks.retain(|task| visit.owns(task) && !task.record.route.stateless);
        let deadline = Instant::now() + REFRESH_TIME;
        let listed =
            stream::iter(tasks).map(|task| self.list_entry(task, deadline)).buffered(AT_ONCE);
        let listed: Vec<_> = listed.filter_map(std::future::ready).collect().await;
        let result = match next {
            Some(next) => {
                json!({ "tasks": listed, "nextCursor": visit.encrypt(scope, &Cursor(next.to_string()))? })
            }
            None => json!({ "tasks": listed }),
        };
        self.answer_itself(&result, proof, outlet).await
    }

    /// With a result that the gateway has made from its own records.
    pub(super) async fn answer_itself(
        &self,
        result: &Value,
        proof: Proof,
        outlet: &mut Outlet,
    ) -> Result<(), Fault> {
        let message = outlet::result_message(outlet.id.as_deref(), result);
        let released = Released::upheld(Grounds::Decided(proof), self, message).await;
        let released = released.map_err(|refusal| Fault::refused(refusal, Forwarded::No))?;
        outlet.finish(StatusCode::OK, None, released);
        Ok(())
    }

    /// In the server's place, for a task whose result the gateway has.
    pub(super) fn kept_answer(&mut self) -> Result<Exchange, Fault> {
        let kept = self.kept.take().ok_or(Fault::UnknownTask)?;
        let member = match self.method.touches {
            Touches::TaskStatus => Some(kept.status),
            Touches::TaskResult => kept.result,
            _ => None,
        };
        let nesting = self.visit.core.settings.limits.nesting;
        Ok(Exchange::Kept(Some(Kept::answer(
            &member.ok_or(FINISHED)?,
            self.execution.id,
            nesting,
        )?)))
    }

    /// Reads the record again, since a call may have waited for long.
    pub(super) async fn refresh_task(&mut self) -> Result<(), Fault> {
        if let Some(task) = self.task.as_mut().and_then(|task| task.record.as_deref_mut()) {
            *task =
                self.visit.core.authority.tasks.get(task.id).await?.ok_or(Fault::UnknownTask)?;
        }
        Ok(())
    }

    pub(super) async fn probe(&mut self) -> Result<Probe, Fault> {
        let task =
            self.task.as_mut().and_then(|task| task.record.as_mut()).ok_or(Fault::UnknownTask)?;
        Ok(self.visit.core.enforcer.probe(task).await?)
    }

    /// A refusal with the task's metadata, which its owner may always have.
    pub(super) fn withheld(&self, refusal: Refusal, seen: Status, forwarded: Forwarded) -> Fault {
        let task = self.record().map(|task| Box::new(task_metadata(task, seen, self.revision())));
        Fault::Refused { refusal, forwarded, task }
    }

    /// In the stateless revision, a finished task's status is not valid without its result.
    pub(super) fn must_carry_outcome(&self, seen: Status) -> bool {
        let cancelled = self.record().is_some_and(Task::is_cancelled);
        self.route.stateless && !cancelled && matches!(seen, Status::Completed | Status::Failed)
    }

    pub(super) fn status_result(&self, seen: Status) -> Value {
        let mut result =
            self.record().map_or(Value::Null, |task| task_metadata(task, seen, self.revision()));
        if let Some(object) = result.as_object_mut().filter(|_| self.route.stateless) {
            object.insert("resultType".into(), "complete".into());
        }
        result
    }

    async fn confirm_pin(&mut self) -> Result<Status, Fault> {
        match self.probe().await? {
            Probe::Found(status) => Ok(status),
            Probe::Gone | Probe::Reissued => Err(Fault::UnknownTask),
            Probe::Failed(failure) => Err(self.visit.fault(failure, None)),
        }
    }

    async fn list_entry(&self, mut task: Task, deadline: Instant) -> Option<Value> {
        let mut seen = task.state.status;
        if !seen.is_final() {
            match timeout_at(deadline, self.visit.core.enforcer.probe(&mut task)).await {
                Ok(Ok(Probe::Found(status))) => seen = status,
                Ok(Ok(Probe::Gone | Probe::Reissued)) => return None,
                _ => {}
            }
        }
        Some(task_metadata(&task, seen, Revision::Sessions))
    }
}
