//! Carrying what a server sends to the client, until the answer or whatever ends the call first.

mod answer;
mod ending;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{StatusCode, header::RETRY_AFTER};
use tokio::time::{Instant, sleep_until};

use super::{
    call::Call,
    fault::Fault,
    handles::Session,
    outlet::Outlet,
    release::Gated,
    released::{Grounds, Released},
};
use crate::{
    clock,
    lease::{Ask, Cause, Permitted, Proof, Stop},
    mcp::{Kind, Message, Touches, events, headers},
    upstream::{Exchange, Failure, Forwarded, Head, Incoming, MessageKind, Roots},
};

/// Below the 30 s and more after which load balancers cut a quiet connection.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// For methods that make a server do no work.
const QUICK_TIMEOUT: Duration = Duration::from_secs(60);
/// Messages that came ahead of the answer that names their task. Later ones are dropped.
const MAX_EARLY: usize = 64;

pub(super) struct Relay<'a> {
    call: &'a mut Call,
    kind: MessageKind,
    exchange: Exchange,
    /// Of a message that acts, which the transport may make wait.
    proof: Option<Proof>,
    outlet: &'a mut Outlet,
    status: StatusCode,
    forwarded: Forwarded,
    /// The client has an event id from which it can resume.
    resumable: bool,
    early: Vec<Message>,
    heard: Instant,
    keep_alive: Instant,
}

/// Whether a call goes on after a step.
#[derive(PartialEq)]
enum Next {
    More,
    Over,
}

impl<'a> Relay<'a> {
    pub(super) fn new(
        call: &'a mut Call,
        kind: MessageKind,
        exchange: Exchange,
        proof: Option<Proof>,
        outlet: &'a mut Outlet,
    ) -> Self {
        let (status, forwarded, heard) = (StatusCode::OK, Forwarded::Unknown, Instant::now());
        let keep_alive = heard + KEEP_ALIVE;
        if let Some(proof) = &proof {
            exchange.guard(|| {
                let (authority, proof) = (call.visit.core.authority.clone(), proof.clone());
                let execution = call.execution.shared.clone();
                Box::new(move || authority.still_holds(&execution, &proof))
            });
        }
        Self {
            call,
            kind,
            exchange,
            proof,
            outlet,
            status,
            forwarded,
            resumable: false,
            early: Vec::new(),
            heard,
            keep_alive,
        }
    }

    pub(super) async fn run(mut self) -> Result<(), Fault> {
        loop {
            let deadline = self.deadline();
            // A server that never falls silent must not keep a stream open past its end.
            let over =
                self.call.execution.standing && deadline.is_some_and(|at| at <= Instant::now());
            let next = tokio::select! {
                biased;
                stop = self.call.execution.stopped() => Box::pin(self.stop(stop)).await,
                incoming = self.exchange.next(), if !over => match incoming {
                    Ok(incoming) => self.receive(incoming).await,
                    Err(failure) => Box::pin(self.fail(failure)).await,
                },
                () = self.outlet.hung_up() => Ok(self.hang_up()),
                () = sleep_until(deadline.map_or(self.keep_alive, |at| at.min(self.keep_alive))) => {
                    Box::pin(self.tick()).await
                }
            };
            if next? == Next::Over {
                return Ok(());
            }
        }
    }

    /// When waiting ends. A standing stream lasts as long as its credential and its session.
    fn deadline(&self) -> Option<Instant> {
        let (visit, limit) = (&self.call.visit, self.call.visit.upstream.settings.timeout);
        let at = |time| Instant::now().checked_add(clock::until(time));
        match self.call.method.touches {
            _ if self.call.execution.standing => visit
                .caller
                .identity
                .expires_at
                .into_iter()
                .chain(visit.session.map(|s| s.1))
                .min()
                .and_then(at),
            Touches::TaskResult if !self.outlet.is_done() => {
                self.call.record().and_then(|t| at(t.state.expires_at))
            }
            Touches::Tool
            | Touches::Plain
            | Touches::Prompt
            | Touches::Resource
            | Touches::Session => Some(self.heard + limit),
            _ => Some(self.heard + limit.min(QUICK_TIMEOUT)),
        }
    }

    async fn tick(&mut self) -> Result<Next, Fault> {
        if self.deadline().is_none_or(|deadline| deadline > Instant::now()) {
            self.keep_alive = Instant::now() + KEEP_ALIVE;
            // An HTTP server has chosen the form of its answer, or is yet to.
            if self.call.visit.upstream.is_stdio() {
                self.outlet.stream();
            }
            self.outlet.keep_alive();
            return Ok(Next::More);
        }
        if self.call.execution.standing {
            return self.stop(Stop::Closed).await;
        }
        if self.call.method.touches == Touches::TaskResult && !self.outlet.is_done() {
            return self.call.refresh_task().await.map(|()| Next::More);
        }
        self.fail(Failure::Timeout).await
    }

    /// In the older revision a call outlives its connection, and a revocation must still find it.
    fn hang_up(&mut self) -> Next {
        let execution = &self.call.execution;
        if self.call.route.stateless {
            execution.stop(if self.starts_work() {
                Stop::Cancelled(Cause::Owner)
            } else {
                Stop::Closed
            });
        } else if execution.standing || self.call.method.touches == Touches::TaskResult {
            return Next::Over;
        }
        Next::More
    }

    async fn receive(&mut self, incoming: Incoming) -> Result<Next, Fault> {
        self.heard = Instant::now();
        match incoming {
            Incoming::Turn(turn) => {
                turn.take(Box::pin(self.decide_again()).await?);
                Ok(Next::More)
            }
            Incoming::Waited(wait) => {
                Box::pin(self.look_again(wait.voids_decision())).await.map(|()| Next::More)
            }
            Incoming::Head(head) => self.begin(head),
            Incoming::Message(answer, event) if answer.kind == Kind::Answer => {
                match self.is_own(&answer) {
                    true => self.answer(answer, event).await,
                    false => Ok(Next::More),
                }
            }
            Incoming::Message(message, event) => Box::pin(self.pass(message, event)).await,
            Incoming::Position(event) => {
                if let Some(id) = self.event_id(Some(event)) {
                    self.send(events::event(Some(&id), b"")).await?;
                }
                Ok(Next::More)
            }
            Incoming::Retry(milliseconds) => {
                self.send(events::retry(milliseconds)).await.map(|()| Next::More)
            }
            Incoming::End if self.call.method.touches == Touches::Stream => Ok(Next::Over),
            // The server wants the client to come back for the rest. The call stays registered.
            Incoming::End if self.resumable => {
                self.outlet.end();
                Ok(Next::More)
            }
            Incoming::End => Box::pin(self.fail(Failure::NO_ANSWER)).await,
        }
    }

    async fn decide_again(&mut self) -> Result<Permitted, Fault> {
        let call = &*self.call;
        let ask = Ask::message(&call.execution).on(call.record()).at(call.checkpoint(self.kind));
        let decided = call.visit.authority().decide(ask).await;
        decided.map_err(|refusal| Fault::refused(refusal, Forwarded::No))
    }

    /// The message is written when the exchange is next asked.
    async fn look_again(&mut self, is_void: bool) -> Result<(), Fault> {
        let (authority, execution) = (self.call.visit.authority(), &self.call.execution);
        let holds = self.proof.as_ref().is_some_and(|own| authority.still_holds(execution, own));
        if is_void || !holds {
            self.proof = Some(self.decide_again().await?.proof);
        }
        Ok(())
    }

    fn begin(&mut self, head: Head) -> Result<Next, Fault> {
        let (call, opens_session) =
            (&mut *self.call, matches!(self.kind, MessageKind::Initialize(_)));
        (self.status, call.credential) = (head.status, head.credential);
        self.outlet.headers.extend(head.retry_after.map(|after| (RETRY_AFTER, after)));
        if call.visit.upstream.is_stdio() {
            call.route.server = head.server;
        } else {
            self.forwarded = Forwarded::Yes;
            call.route.server = if opens_session { head.server } else { call.route.server.take() };
        }
        if opens_session && head.status.is_success() {
            // Also for a server without sessions: cancels and answers need one to be told apart.
            let session = Session {
                id: clock::new_id(),
                server: call.visit.upstream.session_route(&call.route).server,
            };
            let until = call.visit.handles_expire();
            let handle = call.visit.seal_until(until, b"", &session)?;
            self.outlet
                .headers
                .extend(handle.try_into().ok().map(|handle| (headers::SESSION, handle)));
            call.visit.session = Some((session.id, until));
        }
        let no_stream = head.status.is_success() || matches!(head.status.as_u16(), 404..=406 | 501);
        match self.kind {
            MessageKind::Notice | MessageKind::WorkNotice if head.status.is_success() => {
                self.outlet.accept();
                return Ok(Next::Over);
            }
            MessageKind::Listen if !head.streams && call.took_over => {
                return Ok(self.fail_to_resume());
            }
            MessageKind::Listen if !head.streams && no_stream => {
                return Err(Fault::MethodNotAllowed("POST, DELETE"));
            }
            _ if head.streams => _ = self.outlet.stream(),
            _ => {}
        }
        Ok(Next::More)
    }

    /// An error without an id can only be about the request that it came back on.
    fn is_own(&self, answer: &Message) -> bool {
        let own = |id: crate::mcp::Value<'_>| {
            id.as_str().is_some_and(|id| id.parse() == Ok(self.call.execution.id))
        };
        let refused_request =
            answer.result().is_none_or(|result| result.is_null()) && !self.status.is_success();
        refused_request || answer.id().map_or(self.kind != MessageKind::Listen, own)
    }

    async fn pass(&mut self, message: Message, event: Option<Arc<str>>) -> Result<Next, Fault> {
        if message.method() == Roots::METHOD {
            return self.answer_roots(&message).await.map(|()| Next::More);
        }
        let may_wait = self.call.execution.may_become_task && self.early.len() < MAX_EARLY;
        self.release(message, event, may_wait).await.map(|()| Next::More)
    }

    async fn release(
        &mut self,
        message: Message,
        event: Option<Arc<str>>,
        may_wait: bool,
    ) -> Result<(), Fault> {
        // The server can replay it when the client comes back.
        if self.outlet.is_done() && self.resumable {
            return Ok(());
        }
        self.ready().await?;
        let gated = match self.outlet.accepts_events && !self.outlet.is_done() {
            true => self.call.release(&message, may_wait).await?,
            false => Gated::Withheld,
        };
        let is_shown = match gated {
            Gated::Shown(bytes, grounds) => self.write(bytes, grounds, event).await?,
            Gated::Early => {
                self.early.push(message);
                return Ok(());
            }
            Gated::Withheld => false,
        };
        if let Some(id) = message.id().filter(|_| !is_shown && message.kind == Kind::Request) {
            self.call.visit.upstream.own(self.call.to()).decline(id.raw()).await;
        }
        Ok(())
    }

    /// Returns whether the client got all of the message.
    async fn write(
        &mut self,
        message: Bytes,
        grounds: Grounds,
        event: Option<Arc<str>>,
    ) -> Result<bool, Fault> {
        {
            let Ok(released) = Released::upheld(grounds, self.call, message).await else {
                return Ok(false);
            };
            self.outlet.stream();
            let event = self.event_id(event);
            self.outlet.send_event(event.as_deref(), released);
        }
        let mut is_whole = true;
        if let Some(delivery) = self.outlet.delivery.take() {
            is_whole = tokio::select! {
                biased;
                _ = self.call.execution.stopped() => false,
                is_whole = delivery.run(self.call) => is_whole,
            };
        }
        self.keep_alive = Instant::now() + KEEP_ALIVE;
        if !is_whole {
            self.outlet.end();
            if self.hang_up() == Next::Over {
                return Err(Fault::retry(self.forwarded));
            }
        }
        Ok(is_whole)
    }

    /// A session's roots are its configuration. A task's request for them is one for input.
    async fn answer_roots(&mut self, request: &Message) -> Result<(), Fault> {
        let (call, Some(id)) = (&*self.call, request.id()) else { return Ok(()) };
        let named = match request.related_task().and_then(|task| task.as_str()) {
            Some(task) => call.find_task(&task, None, true).await?,
            None => None,
        };
        let (upstream, mut proof) = (&call.visit.upstream, None);
        if let Some(task) = named.as_ref().or(call.task.as_ref()) {
            let Ok(decided) = call.decide_input(task).await else {
                upstream.own(call.to()).decline(id.raw()).await;
                return Ok(());
            };
            proof = Some(decided);
        }
        let authority = call.visit.authority();
        let holds = || proof.as_ref().is_none_or(|own| authority.still_holds(&call.execution, own));
        upstream.own(call.to()).tell_roots(&call.visit.destination.roots, id.raw(), holds).await;
        Ok(())
    }

    fn event_id(&mut self, event: Option<Arc<str>>) -> Option<String> {
        let id = self.call.seal_position(&event.filter(|_| self.outlet.is_streaming())?)?;
        self.resumable = true;
        Some(id)
    }

    async fn send(&mut self, frame: Bytes) -> Result<(), Fault> {
        self.ready().await?;
        if self.call.execution.cancelled().is_none() {
            self.outlet.send_frame(Released::framing(frame));
        }
        Ok(())
    }

    /// Waits for a slow reader, unless the call is stopped. The gate then refuses what follows.
    async fn ready(&mut self) -> Result<(), Fault> {
        if self.outlet.is_streaming() {
            let patience = Instant::now() + self.call.visit.upstream.settings.timeout;
            let end = self.deadline().filter(|_| self.call.execution.standing);
            tokio::select! {
                biased;
                () = self.outlet.ready() => {}
                stop = self.call.execution.stopped() => {
                    if !matches!(stop, Stop::Cancelled(_)) {
                        self.outlet.end();
                    }
                }
                () = sleep_until(end.map_or(patience, |end| end.min(patience))) => self.outlet.end(),
            }
            if self.outlet.is_done() && self.hang_up() == Next::Over {
                return Err(Fault::retry(self.forwarded));
            }
        }
        Ok(())
    }
}
