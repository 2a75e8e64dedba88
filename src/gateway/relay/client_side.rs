//! The client's side of a call. It waits for the reader, then asks the gate, and then writes.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tokio::time::{Instant, sleep_until};

use super::timing;
use crate::{
    fair::turns,
    gateway::{
        call::{job::JobEnded, optional::CacheEntry, restart, state::Call},
        fault::Fault,
        release::{
            gate::{Gate, Gated, Passed},
            parents, quarantine,
            released::{Grounds, Released},
            settled::Settled,
            sink::{Head, Sink},
        },
    },
    lease::{Cause, MAX_LAPSES, Stop},
    mcp::{Kind, Message, Touches, events},
    upstream::Forwarded,
};

/// Load balancers cut a quiet connection after 30 s or more.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// So many messages may come ahead of the answer that names their task. Later ones are dropped.
const MAX_EARLY: usize = 64;

pub(super) struct ClientSide<'a> {
    sink: &'a mut dyn Sink,
    pub(super) gate: Gate,
    /// They are added to the response, if that has not begun and is no fault.
    pub(super) headers: HeaderMap,
    /// A fault tells the client this about whether the server got the call.
    pub(super) forwarded: Forwarded,
    /// The client has an event id from which it can resume.
    pub(super) resumable: bool,
    /// The next keep-alive is due then.
    pub(super) keep_alive: Instant,
    early: Vec<Message>,
    /// The answer goes there as well.
    cache: Option<CacheEntry>,
}

/// Whether a call goes on.
#[derive(PartialEq)]
pub(super) enum Flow {
    More,
    Over,
}

impl<'a> ClientSide<'a> {
    pub(super) fn new(call: &Call, sink: &'a mut dyn Sink, cache: Option<CacheEntry>) -> Self {
        Self {
            sink,
            gate: Gate { credential: None, continuable: call.is_resumed() },
            headers: HeaderMap::new(),
            forwarded: Forwarded::Unknown,
            resumable: false,
            keep_alive: Instant::now() + KEEP_ALIVE,
            early: Vec::new(),
            cache,
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.sink.is_done()
    }

    pub(super) fn stream(&mut self) {
        self.sink.stream(&mut self.headers);
    }

    pub(super) fn accept(&mut self) {
        let headers = std::mem::take(&mut self.headers);
        self.sink.acknowledge(Head { status: StatusCode::ACCEPTED, headers });
    }

    pub(super) fn answer_metadata(&mut self, call: &Call, result: &serde_json::Value) {
        self.sink.answer_metadata(call.request_id(), result);
    }

    /// Ends the stream of a call that the client can come back for.
    pub(super) fn pause(&mut self) {
        self.sink.end();
    }

    pub(super) fn fail(&mut self, call: &mut Call, _: JobEnded, fault: &Fault) {
        call.fail(self.sink, fault);
    }

    /// Only the GET has failed, so the job of the call that it was to resume goes on.
    pub(super) fn fail_to_resume(&mut self, call: &mut Call, fault: &Fault) {
        call.fail(self.sink, fault);
    }

    pub(super) fn send_keep_alive(&mut self) {
        self.keep_alive = Instant::now() + KEEP_ALIVE;
        self.sink.keep_alive();
    }

    /// Returns when the client hangs up.
    pub(super) async fn hung_up(&mut self, call: &Call) -> Flow {
        self.sink.hung_up().await;
        after_hang_up(call)
    }

    /// Passes on an event that has only an id, from which the client can resume.
    pub(super) async fn position(&mut self, call: &Call, event: Arc<str>) -> Result<(), Fault> {
        match self.event_id(call, Some(event)) {
            Some(id) => self.frame(call, events::event(Some(&id), b"")).await,
            None => Ok(()),
        }
    }

    /// Passes on an event that has no message.
    pub(super) async fn frame(&mut self, call: &Call, frame: Bytes) -> Result<(), Fault> {
        self.ready(call).await?;
        if call.execution.cancelled().is_none() {
            self.sink.send_frame(Released::framing(frame));
        }
        Ok(())
    }

    /// Passes on a notification or a request of the server's, if the gate lets it.
    pub(super) async fn message(
        &mut self,
        call: &Call,
        message: Message,
        event: Option<Arc<str>>,
    ) -> Result<(), Fault> {
        let may_wait = call.execution.may_become_task && self.early.len() < MAX_EARLY;
        self.release(call, message, event, may_wait).await
    }

    /// Passes on the answer. Call [`Self::flush`] first.
    ///
    /// An answer whose decision was overtaken passes the whole gate again, which knows what is left
    /// for the caller: less of a list, a task's metadata or a place in quarantine.
    pub(super) async fn answer(
        &mut self,
        call: &mut Call,
        answer: Settled,
        status: StatusCode,
        event: Option<Arc<str>>,
    ) -> Result<(), Fault> {
        for _ in 0..MAX_LAPSES {
            let Passed { edits, screened, grounds, copies: _copies } =
                match self.pass_gate(call, &answer).await {
                    Ok(passed) => passed,
                    Err(mut fault) => {
                        let screen = self.gate.screen(call);
                        Box::pin(quarantine::hold_answer(screen, answer.message(), &mut fault))
                            .await;
                        return Err(fault.after_answer());
                    }
                };
            let spends_parents = self.spends_parents(call, &answer, &grounds);
            call.conclude().await;
            // The sink counts the answer anew, so it is counted throughout.
            let _claim = answer.message().claim.clone();
            turns::step_aside_if(answer.message().long().is_some()).await;
            let authority = call.context.authority();
            let Some(released) = Released::on(grounds, authority, &call.execution, edits) else {
                continue;
            };
            if let Some(entry) = &self.cache {
                entry.fill(self.gate.screen(call), answer.message());
            }
            let event = self.event_id(call, event);
            let message = screened.unwrap_or(answer.into_message());
            let released =
                released.render(|edits| restart::add_notice(call, edits.apply_to(message)));
            let head = Head { status, headers: std::mem::take(&mut self.headers) };
            self.sink.finish(head, event.as_deref(), released);
            if spends_parents {
                parents::forget(call);
            }
            return Ok(());
        }
        Err(Fault::retry(Forwarded::Yes))
    }

    /// A list may take long, and changes nothing, so it is given up with its client.
    async fn pass_gate(&mut self, call: &mut Call, answer: &Settled) -> Result<Passed, Fault> {
        let is_list = matches!(call.method.touches, Touches::List(_));
        let passed = self.gate.answer(call, answer);
        if !is_list {
            return passed.await;
        }
        tokio::select! {
            biased;
            () = self.sink.hung_up() => Err(Fault::retry(Forwarded::Yes)),
            passed = passed => passed,
        }
    }

    /// Passes on the messages that came ahead of the answer, and waits until there is room for that.
    pub(super) async fn flush(&mut self, call: &Call) -> Result<(), Fault> {
        for message in std::mem::take(&mut self.early) {
            Box::pin(self.release(call, message, None, false)).await?;
        }
        self.ready(call).await
    }

    /// Whether this is the last answer of a plain call whose worker has read something.
    fn spends_parents(&self, call: &Call, answer: &Settled, grounds: &Grounds) -> bool {
        let has_round = || {
            let result = answer.message().result();
            result.is_some_and(|r| r.get("inputRequests").or(r.get("requestState")).is_some())
        };
        call.execution.request.terms.permit
            && answer.created().is_none()
            && matches!(grounds, Grounds::Decided(proof) if proof.has_others())
            && !(call.task.is_some() || self.gate.continuable || has_round())
    }

    async fn release(
        &mut self,
        call: &Call,
        message: Message,
        event: Option<Arc<str>>,
        may_wait: bool,
    ) -> Result<(), Fault> {
        // The server can replay it when the client comes back.
        if self.sink.is_done() && self.resumable {
            return Ok(());
        }
        self.ready(call).await?;
        let mut is_shown = false;
        if self.sink.takes_events() && !self.sink.is_done() {
            match self.gate.message(call, &message, may_wait).await? {
                // Only a request is needed again, to decline it.
                Gated::Shown(bytes, grounds) if message.kind != Kind::Request => {
                    let _claim = message.claim.clone();
                    drop(message);
                    return self.write(call, bytes, grounds, event).await.map(drop);
                }
                Gated::Shown(bytes, grounds) => {
                    is_shown = self.write(call, bytes, grounds, event).await?
                }
                Gated::Early => {
                    self.early.push(message);
                    return Ok(());
                }
                Gated::Withheld => {}
            }
        }
        if !is_shown && message.kind == Kind::Request {
            call.context.upstream.own(call.to()).decline(&message).await;
        }
        Ok(())
    }

    /// Returns whether the client got all of the message.
    async fn write(
        &mut self,
        call: &Call,
        message: Bytes,
        grounds: Grounds,
        event: Option<Arc<str>>,
    ) -> Result<bool, Fault> {
        match Released::upheld(grounds, call.context.authority(), &call.execution, message).await {
            Ok(released) => {
                self.stream();
                let event = self.event_id(call, event);
                self.sink.send_event(event.as_deref(), released);
            }
            Err(_) => return Ok(false),
        }
        let mut is_whole = true;
        if let Some(delivery) = self.sink.take_delivery() {
            is_whole = tokio::select! {
                biased;
                _ = call.execution.stopped() => false,
                is_whole = delivery.run(&call.context, &call.execution) => is_whole,
            };
        }
        self.keep_alive = Instant::now() + KEEP_ALIVE;
        if !is_whole {
            self.sink.end();
            self.go_on_without_client(call)?;
        }
        Ok(is_whole)
    }

    /// Waits for a slow reader, unless the call is stopped. The gate then refuses what follows.
    async fn ready(&mut self, call: &Call) -> Result<(), Fault> {
        if !self.sink.is_streaming() {
            return Ok(());
        }
        let patience = Instant::now() + call.context.limits().write_time;
        let end = if call.execution.standing { timing::end_of_stream(call) } else { None };
        let gives_up = tokio::select! {
            biased;
            () = self.sink.ready() => false,
            stop = call.execution.stopped() => !matches!(stop, Stop::Cancelled(_)),
            () = sleep_until(end.map_or(patience, |end| end.min(patience))) => true,
        };
        if gives_up {
            self.sink.end();
            self.go_on_without_client(call)?;
        }
        Ok(())
    }

    fn go_on_without_client(&self, call: &Call) -> Result<(), Fault> {
        match after_hang_up(call) {
            Flow::More => Ok(()),
            Flow::Over => Err(Fault::retry(self.forwarded)),
        }
    }

    fn event_id(&mut self, call: &Call, event: Option<Arc<str>>) -> Option<String> {
        if !self.sink.is_streaming() {
            return None;
        }
        let id = self.gate.position(call, &event?)?;
        self.resumable = true;
        Some(id)
    }
}

/// A stateless client cancels by hanging up. In the older revision a call outlives its connection,
/// and a revocation must still find it.
fn after_hang_up(call: &Call) -> Flow {
    if call.has_stateless_client() {
        let stop = if call.starts_work() { Stop::Cancelled(Cause::Owner) } else { Stop::Closed };
        call.execution.stop(stop);
    } else if call.execution.standing || call.method.touches == Touches::TaskResult {
        return Flow::Over;
    }
    Flow::More
}
