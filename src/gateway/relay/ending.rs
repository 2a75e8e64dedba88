//! A call that ends without its answer: what the client is told, and what the server is.

use std::time::Duration;

use http::StatusCode;
use tokio::{sync::Semaphore, time::timeout};

use super::{Next, Relay};
use crate::{
    gateway::{Visit, bind::UNKNOWN_REQUEST, fault::Fault},
    lease::{Ask, Authority, Cause, Event, Execution, Happening, Late, Stage, Status, Stop},
    mcp::{Kind, Message, TaskView, Touches},
    metrics,
    upstream::{Exchange, Failure, Forwarded, Incoming, MessageKind, To},
};

/// How long the answer to a cancelled call is awaited, in case it announces a task.
const ORPHAN_WAIT: Duration = Duration::from_secs(5);
/// How long, and for how many at once, a result is listened for after that.
const LATE_WAIT: Duration = Duration::from_secs(30);
static LATE_LISTENERS: Semaphore = Semaphore::const_new(1024);

impl Relay<'_> {
    pub(super) async fn fail(&mut self, failure: Failure) -> Result<Next, Fault> {
        match (failure, self.call.method.touches) {
            (Failure::Restarted, touches) => {
                let stateless = self.call.route.stateless;
                // A client that asked for a task can read no tool result in its place.
                let as_result =
                    touches == Touches::Tool && (stateless || !self.call.execution.may_become_task);
                return Err(Fault::Restarted { as_result, stateless });
            }
            (Failure::Gone, Touches::Input) => return Err(UNKNOWN_REQUEST),
            (Failure::Gone, _) if self.call.task.is_some() => {
                // Its process ends once its result is kept, which may have been a moment ago.
                self.call.refresh_task().await?;
                self.call.load_kept().await?;
                self.exchange = self.call.kept_answer()?;
                return Ok(Next::More);
            }
            (Failure::Gone, _) => return Err(Fault::UnknownSession),
            (Failure::Broken(_), _) if self.resumable => {
                self.outlet.end();
                return Ok(if self.call.execution.standing { Next::Over } else { Next::More });
            }
            _ => {}
        }
        if self.resumes_call() && failure != Failure::Timeout {
            return Ok(self.fail_to_resume());
        }
        let unsent = failure.forwarded() == Forwarded::No || self.exchange.recall();
        let failure =
            if unsent && failure == Failure::Timeout { Failure::Unreachable } else { failure };
        let Visit { core, upstream, .. } = &self.call.visit;
        if upstream.traffic.failed(failure) {
            core.journal
                .metrics
                .upstream_failures
                .get_or_create(&[metrics::upstream(&upstream.name)])
                .inc();
        }
        let unknown = || {
            self.call
                .visit
                .authority()
                .note(Event::of(&self.call.execution, Happening::OutcomeUnknown))
        };
        let receipt = (!unsent && !self.call.execution.standing).then(unknown).flatten();
        let timed_out = failure == Failure::Timeout;
        _ = self
            .call
            .end_job(if timed_out { Stage::Cancelled(Cause::Expired) } else { Stage::Finished })
            .await;
        self.outlet.fail(&self.call.visit.fault(failure, receipt));
        if matches!(self.kind, MessageKind::Initialize(_)) {
            self.call.visit.upstream.own(self.call.to()).close().await;
        } else if timed_out {
            self.call.execution.stop(Stop::Cancelled(Cause::Expired));
            self.abandon().await;
        }
        Ok(Next::Over)
    }

    fn resumes_call(&self) -> bool {
        self.kind == MessageKind::Listen && !self.call.execution.standing
    }

    /// Whatever became of the GET, the call itself was sent. If it still runs, a cancel or
    /// revocation must still find it.
    pub(super) fn fail_to_resume(&mut self) -> Next {
        let failure = Failure::Broken("the call's stream could not be resumed");
        self.outlet.fail(&self.call.visit.fault(failure, None));
        self.exchange = Exchange::Spent;
        if self.call.took_over { Next::More } else { Next::Over }
    }

    pub(super) async fn stop(&mut self, stop: Stop) -> Result<Next, Fault> {
        let unsent = self.exchange.recall() && self.kind != MessageKind::Listen;
        let forwarded = if unsent { Forwarded::No } else { self.forwarded };
        let (call, authority) = (&*self.call, self.call.visit.authority());
        let revoked = authority.is_revoked(&call.visit.caller);
        if let Stop::Cancelled(cause) = stop
            && self.starts_work()
            && !call.execution.standing
        {
            authority.note(Event::of(&call.execution, Happening::Cancelled { cause }));
        }
        let stage = if stop == Stop::Superseded {
            Stage::Superseded
        } else {
            Stage::Cancelled(Cause::Expired)
        };
        let is_fenced = call.end_job(stage).await.is_ok();
        let fault = match stop {
            Stop::Superseded => return Ok(Next::Over),
            _ if !is_fenced => Fault::retry(forwarded),
            Stop::Shutdown => Fault::retry(forwarded),
            Stop::Refused(refusal) => call.withheld(refusal, Status::Working, forwarded),
            Stop::Closed if !revoked => {
                Fault::Http(StatusCode::UNAUTHORIZED, "the credential or the session has ended")
            }
            Stop::Closed | Stop::Cancelled(_) => {
                let ask =
                    Ask::message(&call.execution).on(call.record()).result(call.task.is_some());
                Fault::refused(authority.refuse(ask).await, forwarded)
            }
        };
        let fault = match fault {
            Fault::Http(..)
                if call
                    .visit
                    .session_id()
                    .is_some_and(|id| authority.revocations.has_ended(id)) =>
            {
                Fault::UnknownSession
            }
            fault => fault,
        };
        self.outlet.fail(&fault);
        if !unsent
            && self.starts_work()
            && (stop != Stop::Shutdown || self.call.execution.may_become_task)
        {
            self.call.execution.stop(Stop::Cancelled(Cause::Expired));
            self.abandon().await;
        }
        Ok(Next::Over)
    }

    /// Tells the server to stop. A server that is told first may never name the task that it made.
    async fn abandon(&mut self) {
        let visit = &self.call.visit;
        // Closing a permit has done the same.
        let has_permit = self.call.execution.request.terms.permit && self.call.job.is_some();
        if self.call.continuable && !self.call.execution.public && !has_permit {
            _ = visit
                .authority()
                .revocations
                .end(self.call.execution.id, visit.caller.owner, visit.handles_expire())
                .await;
        }
        if self.call.execution.may_become_task
            && let Ok(Some(answer)) = timeout(ORPHAN_WAIT, self.late_answer()).await
        {
            if TaskView::announced(&answer).is_some() {
                _ = self.call.record_task(&answer, self.kind).await;
            } else {
                note_late(self.call.visit.authority(), &self.call.execution, &answer);
            }
            return;
        }
        self.listen_for_late_result();
        let to = To { caller: &self.call.visit.caller, route: &self.call.route };
        self.call.visit.upstream.own(to).cancel_call(self.call.execution.id).await;
    }

    /// Only to put it on record. Over HTTP, the stateless revision cancels by closing the stream.
    fn listen_for_late_result(&mut self) {
        let (mut exchange, call) =
            (std::mem::replace(&mut self.exchange, Exchange::Spent), &*self.call);
        let can_come = call.visit.upstream.is_stdio() || !call.route.stateless;
        let is_wanted = can_come && call.execution.is_tool_call() && !call.execution.public;
        let Some(slot) = LATE_LISTENERS.try_acquire().ok().filter(|_| is_wanted) else { return };
        let (authority, execution) =
            (call.visit.core.authority.clone(), call.execution.shared.clone());
        exchange.mute();
        tokio::spawn(timeout(LATE_WAIT, async move {
            let _slot = slot;
            loop {
                match exchange.next().await {
                    Ok(Incoming::Message(answer, _)) if answer.kind == Kind::Answer => {
                        return note_late(&authority, &execution, &answer);
                    }
                    Ok(Incoming::End) | Err(_) => return,
                    Ok(_) => {}
                }
            }
        }));
    }

    async fn late_answer(&mut self) -> Option<Message> {
        loop {
            match self.exchange.next().await.ok()? {
                Incoming::Head(head) if self.call.visit.upstream.is_stdio() => {
                    self.call.route.server = head.server
                }
                Incoming::Message(answer, _)
                    if answer.kind == Kind::Answer && self.is_own(&answer) =>
                {
                    return Some(answer);
                }
                Incoming::End => return None,
                _ => {}
            }
        }
    }

    /// Whether the server works on this very request, and so can be told to stop.
    pub(super) fn starts_work(&self) -> bool {
        self.call.task.is_none()
            && !matches!(
                self.call.method.touches,
                Touches::Stream | Touches::Session | Touches::Notice | Touches::Input
            )
    }
}

/// An error is how a server says that it has stopped.
fn note_late(authority: &Authority, execution: &Execution, answer: &Message) {
    let failed = answer.root().at(&["result", "isError"]).and_then(|flag| flag.as_bool());
    if answer.error_code().is_none() && failed != Some(true) {
        authority.went_on(execution.id, Late::Result, |what| Event::of(execution, what));
    }
}
