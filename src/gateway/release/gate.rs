//! The gate that every message passes on its way to a client. It screens the message, has it
//! decided, and puts the gateway's handles in place of the server's.

use bytes::Bytes;
use http::HeaderValue;

use super::{
    answer, notice,
    released::Grounds,
    result::asks_for_input,
    screen::{Screen, Screened, Unscreened},
    settled::Settled,
    skills, task,
};
use crate::{
    enforce::Probe,
    fair::{Claim, turns},
    gateway::{
        call::state::Call,
        fault::Fault,
        handles::encrypted::{Handle, MAX_HANDLE_BYTES, Position, Resumable},
        limits::room,
        tasks::bound::{BoundTask, Named},
    },
    lease::{Ask, Flaw, Status, Task},
    mcp::{Edits, Message, TaskView, Touches, Value, key, quote, task_metadata},
    upstream::Forwarded,
};

/// Each call has one.
#[derive(Default)]
pub(crate) struct Gate {
    /// The gateway showed the server this token, which must not come back.
    pub(crate) credential: Option<HeaderValue>,
    /// A handle has gone out with which the client could continue the call.
    pub(crate) continuable: bool,
}

/// An answer that has passed the gate, and awaits its last look.
pub(crate) struct Passed {
    pub(crate) edits: Edits,
    /// If the rules for content changed the answer, the edits apply to this instead.
    pub(crate) screened: Option<Message>,
    pub(crate) grounds: Grounds,
    /// This covers `screened`, while the answer exists beside it.
    pub(crate) copies: Option<Claim>,
}

/// What becomes of a notification, or of a request of the server's.
pub(crate) enum Gated {
    Shown(Bytes, Grounds),
    /// It is about a task that this call's answer may yet announce.
    Early,
    Withheld,
}

impl Gate {
    pub(crate) fn screen<'a>(&'a self, call: &'a Call) -> Screen<'a> {
        Screen { call, credential: self.credential.as_ref() }
    }

    /// It is safe to repeat this for the same answer.
    pub(crate) async fn answer(&self, call: &mut Call, settled: &Settled) -> Result<Passed, Fault> {
        let (answer, created) = (settled.message(), settled.created());
        let task = created.and_then(|task| task.record.as_deref()).or(call.record());
        let Screened { message: screened, links, copies } =
            match self.screen(call).message(answer, task).await {
                Ok(screened) => screened,
                Err(Unscreened::NoRoom) => return Err(room::after_answer(call, None)),
                Err(Unscreened::Flawed(flaw)) => {
                    let task = task.cloned();
                    return Err(Box::pin(refuse_content(call, answer, task, flaw)).await);
                }
            };
        let (answer, mut edits) = (screened.as_ref().unwrap_or(answer), Edits::default());
        edits.set(answer.root(), "id", call.request_id().unwrap_or("null"));
        restore_subscription(call, answer, &mut edits);
        let grounds = match created {
            Some(task) => Box::pin(task::creation(call, answer, task, &links, &mut edits)).await?,
            None if call.task.is_some() => {
                Box::pin(task::answer(call, answer, &links, &mut edits)).await?
            }
            None => Grounds::Decided(answer::decide(call, answer, &links, &mut edits).await?),
        };
        Ok(Passed { edits, screened, grounds, copies })
    }

    /// Takes a notification or a request of the server's. An error ends the stream. With
    /// `may_wait`, a message about an unknown task is early and not withheld.
    pub(crate) async fn message(
        &mut self,
        call: &Call,
        message: &Message,
        may_wait: bool,
    ) -> Result<Gated, Fault> {
        if names_other_subscription(call, message) {
            return Ok(Gated::Withheld);
        }
        let (notified, mut task) = (TaskView::notified(message).map(TaskView::of), None);
        let named = notified.map(|view| view.map(|view| view.id));
        if let Some(id) = named.or(message.related_task().map(Some)) {
            let Some(id) = id.and_then(Value::as_str) else { return Ok(Gated::Withheld) };
            let seen = notified.flatten().map(TaskView::observed);
            let named = Named { server_id: &id, route: &call.route, seen: seen.as_ref() };
            task = BoundTask::find_named(&call.context, &call.execution, named, !may_wait).await?;
            if task.is_none() {
                return Ok(if may_wait { Gated::Early } else { Gated::Withheld });
            }
        }
        let record = task.as_ref().or(call.task.as_deref()).and_then(|task| task.record.as_deref());
        let Screened { message: screened, links, copies: _copies } =
            match self.screen(call).message(message, record).await {
                Ok(screened) => screened,
                Err(Unscreened::NoRoom) => return Err(room::after_answer(call, None)),
                Err(Unscreened::Flawed(flaw)) => {
                    let ask = Ask::message(&call.execution).on(record).flawed(Some(flaw));
                    call.context.authority().refuse(ask).await;
                    return Ok(Gated::Withheld);
                }
            };
        let (message, mut edits) = (screened.as_ref().unwrap_or(message), Edits::default());
        restore_subscription(call, message, &mut edits);
        if let Some((id, task)) = message.related_task().zip(task.as_ref()) {
            edits.replace(id, quote(&task.handle));
        }
        let grounds = match (TaskView::notified(message).and_then(TaskView::of), task) {
            (Some(view), Some(task)) => task::notice(call, view, task, &links, &mut edits).await?,
            (_, task) => {
                let decided = notice::decide(call, message, task, &mut edits).await?;
                self.continuable |= decided.as_ref().is_some_and(|decided| decided.has_handle);
                decided.map(|decided| Grounds::Decided(decided.proof))
            }
        };
        let Some(grounds) = grounds else { return Ok(Gated::Withheld) };
        turns::step_aside_if(message.long().is_some()).await;
        Ok(Gated::Shown(edits.apply(message.root()), grounds))
    }

    /// The handle for the server's `event`. Returns `None` if the call cannot be resumed.
    pub(crate) fn position(&mut self, call: &Call, event: &str) -> Option<String> {
        let execution = &*call.execution;
        if execution.is_nested() || call.has_stateless_client() {
            return None;
        }
        let resumable = (!execution.standing).then(|| Resumable {
            execution: execution.id,
            since: execution.since,
            method: call.method.name.to_owned(),
            access: call.access().clone(),
            hash: execution.request.hash,
            terms: execution.request.terms,
            origin: execution.origin.clone(),
            route: call.route.clone(),
            task: call.task.as_ref().map(|task| task.handle.clone()),
            may_become_task: execution.may_become_task,
        });
        let position = Position { event: event.to_owned(), call: resumable };
        let handle = position.issue(&call.context, b"").ok();
        let handle = handle.filter(|handle| handle.len() <= MAX_HANDLE_BYTES)?;
        self.continuable = true;
        Some(handle)
    }
}

/// A task's owner still gets its metadata, and its id if that is new.
async fn refuse_content(
    call: &mut Call,
    answer: &Message,
    mut task: Option<Task>,
    flaw: Flaw,
) -> Fault {
    let mut seen = Status::Working;
    if let Some(task) = &mut task
        && let Ok(Probe::Found(status)) = call.context.services.enforcer.probe(task).await
    {
        seen = status;
    }
    let is_result = match &task {
        Some(task) => task.state.status.is_final(),
        None => {
            matches!(call.method.touches, Touches::Tool | Touches::Plain)
                && !answer.result().is_some_and(asks_for_input)
        }
    };
    let ask = Ask::message(&call.execution).on(task.as_ref()).flawed(Some(flaw)).result(is_result);
    let refusal = call.context.authority().refuse(ask).await;
    if flaw == Flaw::Secret && skills::is_read_by(call) {
        return Fault::Advised(refusal, Forwarded::Yes, skills::WITHHELD.into());
    }
    let metadata = task.as_ref().map(|task| task_metadata(task, seen, call.revision).into());
    if let Some(bound) = &mut call.task {
        bound.record = task.map(Box::new);
    }
    Fault::Refused { refusal, forwarded: Forwarded::Yes, task: metadata }
}

fn restore_subscription(call: &Call, message: &Message, edits: &mut Edits) {
    if call.method.touches == Touches::Subscription
        && let Some(payload) = message.payload()
        && let Some(id) = payload.at(&["_meta", key::SUBSCRIPTION_ID])
        && let Some(theirs) = call.request_id()
    {
        edits.replace(id, theirs);
    }
}

fn names_other_subscription(call: &Call, message: &Message) -> bool {
    let named = message.params().and_then(|params| params.at(&["_meta", key::SUBSCRIPTION_ID]));
    named.is_some_and(|id| !id.is_null() && !call.is_named_by(id))
}
