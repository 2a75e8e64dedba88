//! The loop. It waits for whichever comes first: a stop, the server, a hang-up or a deadline.

use std::{sync::Arc, time::Duration};

use http::{
    HeaderValue, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER},
};
use serde_json::json;
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    client_side::{ClientSide, Flow},
    server_side::{self, ServerSide},
    timing,
};
use crate::{
    gateway::{
        call::state::Call,
        fault::Fault,
        handles::session,
        limits::room,
        release::settled::Settled,
        tasks::{kept, status},
    },
    lease::{Ask, Cause, Event, Happening, Stage, Status, Stop},
    mcp::{Kind, Message, Touches, Value, code, events, headers, key},
    metrics,
    upstream::{Exchange, Failure, Forwarded, Head, Incoming, MessageKind, Roots},
};

/// The end of a stream is awaited this long after its answer.
const END_TIME: Duration = Duration::from_millis(100);

const ENDED: Fault =
    Fault::Http(StatusCode::UNAUTHORIZED, "the credential or the session has ended");

pub(super) struct Pump<'a> {
    pub(super) call: &'a mut Call,
    pub(super) server: ServerSide,
    pub(super) client: ClientSide<'a>,
    /// It resumes a call that still ran, whose earlier reader it has ended.
    pub(super) took_over: bool,
}

impl Pump<'_> {
    pub(super) async fn run(&mut self) -> Result<(), Fault> {
        loop {
            let (deadline, keep_alive) = (self.deadline(), self.client.keep_alive);
            // A server that never falls silent must not keep a stream open past its end.
            let is_over =
                self.call.execution.standing && deadline.is_some_and(|at| at <= Instant::now());
            let flow = tokio::select! {
                biased;
                stop = self.call.execution.stopped() => Box::pin(self.stop(stop)).await,
                () = self.call.execution.end_moved(), if self.call.execution.standing => Flow::More,
                incoming = self.server.exchange.next(), if !is_over => match incoming {
                    Ok(incoming) => self.receive(incoming).await?,
                    Err(failure) => Box::pin(self.fail(failure)).await?,
                },
                flow = self.client.hung_up(self.call) => flow,
                () = sleep_until(deadline.map_or(keep_alive, |at| at.min(keep_alive))) => {
                    Box::pin(self.tick()).await?
                }
            };
            if flow == Flow::Over {
                return Ok(());
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        if self.call.execution.standing {
            timing::end_of_stream(self.call)
        } else if self.awaits_task() {
            timing::end_of_task(self.call)
        } else {
            Some(self.server.heard + timing::silence(self.call))
        }
    }

    fn awaits_task(&self) -> bool {
        self.call.method.touches == Touches::TaskResult && !self.client.is_done()
    }

    async fn tick(&mut self) -> Result<Flow, Fault> {
        if self.deadline().is_none_or(|deadline| deadline > Instant::now()) {
            // An HTTP server chooses the form of its answer itself.
            if self.call.context.upstream.is_stdio() {
                self.client.stream();
            }
            self.client.send_keep_alive();
            Ok(Flow::More)
        } else if self.call.execution.standing {
            Ok(self.stop(Stop::Closed).await)
        } else if self.awaits_task() {
            status::refresh(self.call).await.map(|()| Flow::More)
        } else if self.server.exchange.waits_for_room() {
            self.fail(Failure::NoRoom).await
        } else {
            self.fail(Failure::Timeout).await
        }
    }

    async fn receive(&mut self, incoming: Incoming) -> Result<Flow, Fault> {
        self.server.heard = Instant::now();
        let (call, client) = (&*self.call, &mut self.client);
        match incoming {
            Incoming::Turn(turn) => turn.take(Box::pin(server_side::decide_again(call)).await?),
            Incoming::Waited(wait) => {
                Box::pin(self.server.look_again(call, wait.voids_decision())).await?;
            }
            Incoming::Head(head) => return self.begin(head),
            Incoming::Message(answer, event) if answer.kind == Kind::Answer => {
                if self.server.answers(call, &answer) {
                    return self.answer(answer, event).await.map(|()| Flow::Over);
                }
            }
            Incoming::Message(request, _) if request.method() == Roots::METHOD => {
                Box::pin(server_side::answer_roots(call, &request)).await?;
            }
            Incoming::Message(message, event) => {
                Box::pin(client.message(call, message, event)).await?
            }
            Incoming::Position(event) => Box::pin(client.position(call, event)).await?,
            Incoming::Retry(pause) => Box::pin(client.frame(call, events::retry(pause))).await?,
            Incoming::End if call.method.touches == Touches::Stream => return Ok(Flow::Over),
            // The server wants the client to come back for the rest. The call stays registered.
            Incoming::End if client.resumable => client.pause(),
            Incoming::End => return Box::pin(self.fail(Failure::NO_ANSWER)).await,
        }
        Ok(Flow::More)
    }

    /// The server has the message.
    fn begin(&mut self, head: Head) -> Result<Flow, Fault> {
        let (call, client) = (&mut *self.call, &mut self.client);
        let opens_session = matches!(call.kind, MessageKind::Initialize(_));
        // A client would take these for a refusal of its own credential.
        let is_refusal = matches!(head.status.as_u16(), 401 | 403);
        self.server.status = if is_refusal { StatusCode::OK } else { head.status };
        client.gate.credential = head.credential;
        client.headers.extend(head.retry_after.map(|after| (RETRY_AFTER, after.into())));
        let is_stdio = call.context.upstream.is_stdio();
        if is_stdio || opens_session {
            call.route.server = head.server;
        }
        // A program may not have read what was written to it.
        if !is_stdio {
            client.forwarded = Forwarded::Yes;
        }
        if opens_session && head.status.is_success() {
            let handle = session::open(&mut call.context, &call.route)?;
            client.headers.extend(handle.try_into().ok().map(|handle| (headers::SESSION, handle)));
        }
        let has_no_stream =
            head.status.is_success() || matches!(head.status.as_u16(), 404..=406 | 501);
        match call.kind {
            MessageKind::Notice | MessageKind::WorkNotice if head.status.is_success() => {
                client.accept();
                return Ok(Flow::Over);
            }
            // The gateway may just have used up the server's allowance.
            _ if head.status == StatusCode::TOO_MANY_REQUESTS
                && status::may_cross_own_poll(call) =>
            {
                client.answer_metadata(call, &status::result(call, Status::Working));
                return Ok(Flow::Over);
            }
            _ if head.streams => {
                let with_charset = HeaderValue::from_static("text/event-stream; charset=utf-8");
                client.headers.extend(head.names_charset.then_some((CONTENT_TYPE, with_charset)));
                client.stream();
                client.headers.remove(CONTENT_TYPE);
                // Some balancers hold a response back until its body begins.
                if call.execution.standing {
                    client.send_keep_alive();
                }
            }
            MessageKind::Listen if self.took_over => return Ok(self.fail_to_resume()),
            MessageKind::Listen if has_no_stream => {
                return Err(Fault::MethodNotAllowed("POST, DELETE"));
            }
            _ => {}
        }
        Ok(Flow::More)
    }

    async fn answer(&mut self, answer: Message, event: Option<Arc<str>>) -> Result<(), Fault> {
        let (call, server, client) = (&mut *self.call, &mut self.server, &mut self.client);
        if server.status.is_server_error() {
            count_failure(call, Failure::Status(server.status));
        } else if !matches!(server.exchange, Exchange::Kept(_)) {
            call.context.upstream.note_answer(&call.context.caller.identity);
        }
        if call.calls_unlisted
            && let Some(tool) = call.access().tool()
            && let Some(result) = answer.result()
            && result.get("isError").and_then(Value::as_bool) != Some(true)
        {
            call.context.catalog().has_run_unlisted(tool);
        }
        let error = answer.error_code();
        let answer = Settled::new(call, answer, server.lease.as_ref()).await?;
        if answer.created().is_none() && client.is_done() {
            return Ok(());
        }
        client.flush(call).await?;
        let failed_to_open = matches!(call.kind, MessageKind::Initialize(_)) && error.is_some();
        if failed_to_open {
            client.headers.remove(headers::SESSION);
            session::forget(&call.context);
        }
        let status = error.and_then(|code| status_of(call, code)).unwrap_or(server.status);
        client.answer(call, answer, status, event).await?;
        if failed_to_open {
            Box::pin(call.context.upstream.own(call.to()).close()).await;
        }
        // A connection whose stream was not read to its end cannot be used again.
        if matches!(server.exchange, Exchange::Http(_)) && call.kind != MessageKind::Listen {
            _ = timeout(END_TIME, server.exchange.next()).await;
        }
        Ok(())
    }

    /// The server has failed, or has been silent for too long.
    async fn fail(&mut self, failure: Failure) -> Result<Flow, Fault> {
        let call = &mut *self.call;
        match failure {
            Failure::Restarted => {
                let (as_result, stateless) =
                    (call.takes_tool_result(), call.has_stateless_client());
                Err(Fault::Restarted { as_result, stateless })
            }
            Failure::Gone if call.method.touches == Touches::Input => Err(Fault::UNKNOWN_REQUEST),
            // A task's process ends once its result is kept, which may have been a moment ago.
            Failure::Gone if call.task.is_some() => {
                status::refresh(call).await?;
                let kept = kept::load(call).await?.ok_or(Fault::UnknownTask)?;
                self.server.exchange = kept::exchange(call, *kept)?;
                Ok(Flow::More)
            }
            Failure::Gone => Err(Fault::UnknownSession),
            // The session was opened at an HTTP server that a reload has replaced by a program.
            Failure::NeedsSession if call.context.session.is_some() => Err(Fault::UnknownSession),
            Failure::Broken(_) if self.client.resumable => {
                self.client.pause();
                Ok(if call.execution.standing { Flow::Over } else { Flow::More })
            }
            _ if call.is_resumed() && failure != Failure::Timeout => Ok(self.fail_to_resume()),
            _ => {
                self.give_up(failure).await;
                Ok(Flow::Over)
            }
        }
    }

    async fn give_up(&mut self, failure: Failure) {
        let (call, server) = (&mut *self.call, &mut self.server);
        let is_unsent = failure.forwarded() == Forwarded::No || server.exchange.recall();
        let failure =
            if is_unsent && failure == Failure::Timeout { Failure::Unreachable } else { failure };
        let (context, had_no_room) = (&call.context, failure == Failure::NoRoom);
        let timed_out = failure == Failure::Timeout || had_no_room;
        if had_no_room {
            // Its answer has come, so there is no late one to listen for.
            server.exchange = Exchange::Spent;
        } else {
            count_failure(call, failure);
        }
        let receipt = if is_unsent || call.execution.standing {
            None
        } else {
            context.authority().note(Event::of(&call.execution, Happening::OutcomeUnknown))
        };
        let stage = if timed_out { Stage::Cancelled(Cause::Expired) } else { Stage::Finished };
        let ended = call.job.end(stage).await;
        let fault = if had_no_room {
            room::after_answer(call, receipt)
        } else {
            context.fault(failure, receipt)
        };
        self.client.fail(call, ended, &fault);
        if matches!(call.kind, MessageKind::Initialize(_)) {
            session::forget(&call.context);
            call.context.upstream.own(call.to()).close().await;
        } else if timed_out {
            call.execution.stop(Stop::Cancelled(Cause::Expired));
            server.abandon(call, self.client.gate.continuable).await;
        }
    }

    /// Whatever became of the GET, the call itself was sent. If it still runs, a cancel or a
    /// revocation must still find it.
    fn fail_to_resume(&mut self) -> Flow {
        let failure = Failure::Broken("the call's stream could not be resumed");
        let fault = self.call.context.fault(failure, None);
        self.client.fail_to_resume(self.call, &fault);
        self.server.exchange = Exchange::Spent;
        if self.took_over { Flow::More } else { Flow::Over }
    }

    /// The call has been stopped from outside. Its job ends, then its client hears, then its server.
    async fn stop(&mut self, stop: Stop) -> Flow {
        let (call, server) = (&mut *self.call, &mut self.server);
        let is_unsent = server.exchange.recall() && call.kind != MessageKind::Listen;
        let forwarded = if is_unsent { Forwarded::No } else { self.client.forwarded };
        let (context, authority) = (&call.context, call.context.authority());
        let is_revoked = authority.is_revoked(&context.caller);
        if let Stop::Cancelled(cause) = stop
            && call.starts_work()
            && !call.execution.standing
        {
            authority.note(Event::of(&call.execution, Happening::Cancelled { cause }));
        }
        let stage = if stop == Stop::Superseded {
            Stage::Superseded
        } else {
            Stage::Cancelled(Cause::Expired)
        };
        let ended = call.job.end(stage).await;
        let fault = match stop {
            Stop::Superseded => return Flow::Over,
            _ if !ended.is_fenced() => Fault::retry(forwarded),
            // This tells a client that it may simply listen again.
            Stop::Shutdown if call.method.touches == Touches::Subscription => {
                let id: Option<serde_json::Value> =
                    call.request_id().and_then(|id| id.parse().ok());
                self.client.answer_metadata(
                    call,
                    &call.complete(json!({ "_meta": { key::SUBSCRIPTION_ID: id } })),
                );
                return Flow::Over;
            }
            Stop::Shutdown => Fault::retry(forwarded),
            Stop::Refused(refusal) => status::withheld(call, refusal, Status::Working, forwarded),
            Stop::Closed if !is_revoked => match context.session_id() {
                Some(id) if authority.revocations.has_ended(id) => Fault::UnknownSession,
                _ => ENDED,
            },
            Stop::Closed | Stop::Cancelled(_) => {
                let ask =
                    Ask::message(&call.execution).on(call.record()).result(call.task.is_some());
                Fault::refused(authority.refuse(ask).await, forwarded)
            }
        };
        self.client.fail(call, ended, &fault);
        let must_tell = stop != Stop::Shutdown || call.execution.may_become_task;
        if !is_unsent && call.starts_work() && must_tell {
            call.execution.stop(Stop::Cancelled(Cause::Expired));
            server.abandon(call, self.client.gate.continuable).await;
        }
        Flow::Over
    }
}

fn count_failure(Call { context, .. }: &Call, failure: Failure) {
    if context.upstream.note_failure(&context.caller.identity, failure) {
        let failures = &context.services.journal.metrics.upstream_failures;
        failures.get_or_create(&[metrics::upstream(&context.upstream.name)]).inc();
    }
}

/// The status that the stateless revision gives an error, for a server that speaks no HTTP.
fn status_of(call: &Call, error: i32) -> Option<StatusCode> {
    let is_mcp = call.method.touches != Touches::Plain;
    if !is_mcp || !call.has_stateless_client() || !call.context.upstream.is_stdio() {
        return None;
    }
    Some(match error {
        code::METHOD_NOT_FOUND => StatusCode::NOT_FOUND,
        code::HEADER_MISMATCH | code::MISSING_CAPABILITY | code::UNSUPPORTED_VERSION => {
            StatusCode::BAD_REQUEST
        }
        _ => StatusCode::OK,
    })
}
