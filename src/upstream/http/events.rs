//! Reading a server's event stream, one message at a time.

use std::{num::NonZeroUsize, sync::Arc};

use bytes::Bytes;
use memchr::memmem;
use sse_core::{MessageEvent, SseDecoder, SseEvent};

use super::{Body, exchange::read};
use crate::{
    config::Limits,
    fair::{Holder, Intake, memory, turns},
    mcp::{Message, RequestId},
    upstream::{Failure, Incoming},
};

/// A longer id fits in no handle, so no client could resume from it.
const MAX_ID_BYTES: usize = 16 << 10;
/// SDKs put an answer's id at its start or at its end.
const EDGE_BYTES: usize = 128;

pub(super) struct Events {
    body: Body,
    chunk: Bytes,
    decoder: SseDecoder,
    /// The decoder holds this much at most.
    pending: usize,
    pub(super) intake: Intake,
    position: Option<Arc<str>>,
    /// It has carried another request's answer, so only this one's may still pass.
    pub(super) is_astray: bool,
    /// It has carried what was meant for a message, and perhaps for the answer.
    pub(super) was_unreadable: bool,
}

impl Events {
    pub(super) fn new(body: Body, holder: Holder, limits: &Limits) -> Box<Self> {
        Box::new(Self {
            body,
            chunk: Bytes::new(),
            decoder: decoder(limits),
            pending: 0,
            intake: Intake::new(&memory::budget().answers, holder, None, limits.message_size),
            position: None,
            is_astray: false,
            was_unreadable: false,
        })
    }

    /// It is cancel-safe. `request` is the one that the stream answers.
    pub(super) async fn next(
        &mut self,
        request: Option<RequestId>,
        limits: &Limits,
    ) -> Result<Incoming, Failure> {
        loop {
            if turns::is_long(self.pending) {
                Box::pin(self.intake.make_room(self.pending)).await.or(Err(Failure::OverBudget))?;
                turns::step_aside().await;
            }
            let (before, holds_nothing) = (self.chunk.len(), self.is_between_events());
            match self.decoder.next(&mut self.chunk) {
                Some(Ok(SseEvent::Message(event))) => {
                    let was_long = turns::is_long(self.pending + before - self.chunk.len());
                    let incoming = self.take(event, request, limits.nesting);
                    self.forget_event(was_long, limits);
                    if let Some(incoming) = incoming? {
                        return Ok(incoming);
                    }
                }
                Some(Ok(SseEvent::Retry(milliseconds))) => {
                    self.pending += before - self.chunk.len();
                    return Ok(Incoming::Retry(milliseconds));
                }
                Some(Err(_)) => return Err(Failure::TooLarge),
                None if before == 0 => {
                    let Some(chunk) = read(&mut self.body).await? else { return Ok(Incoming::End) };
                    self.chunk = chunk;
                }
                None if holds_nothing => self.forget_event(turns::is_long(self.pending), limits),
                None => self.pending += before,
            }
        }
    }

    /// Whether the decoder will hold nothing after the chunk. Keep-alives must not add up.
    fn is_between_events(&self) -> bool {
        let is_idle = self.pending == 0 && self.chunk.starts_with(b":");
        self.chunk.ends_with(b"\n\n")
            || self.chunk.ends_with(b"\n\r\n")
            || (is_idle
                && self.chunk.ends_with(b"\n")
                && memmem::find(&self.chunk, b"data").is_none())
    }

    /// A decoder keeps a buffer as large as its largest event.
    fn forget_event(&mut self, was_long: bool, limits: &Limits) {
        self.pending = 0;
        if was_long {
            let id = self.decoder.last_event_id().filter(|id| id.len() <= MAX_ID_BYTES).cloned();
            self.decoder = decoder(limits);
            self.decoder.reconnect_with_id(id);
            self.intake.finish(0);
        }
    }

    fn take(
        &mut self,
        event: MessageEvent,
        request: Option<RequestId>,
        nesting: usize,
    ) -> Result<Option<Incoming>, Failure> {
        let is_new = |id: &Arc<str>| id.len() <= MAX_ID_BYTES && self.position.as_ref() != Some(id);
        let position = event.last_event_id.filter(is_new);
        self.position = position.clone().or(self.position.take());
        // What is not a message cannot pass the gate, so it does not pass at all.
        if event.event == "message" {
            let (text, mut edges) = (event.data.into_bytes(), [0; 2 * EDGE_BYTES]);
            let (is_rpc, edge) = (text.starts_with(b"{"), text.len().min(EDGE_BYTES));
            let (first, last) = edges.split_at_mut(EDGE_BYTES);
            for (to, from) in [(first, text.get(..edge)), (last, text.get(text.len() - edge..))] {
                to.iter_mut().zip(from.unwrap_or_default()).for_each(|(to, from)| *to = *from);
            }
            match Message::mend(text, nesting) {
                Ok(message) => {
                    return Ok(Some(Incoming::Message(
                        message.counted(&mut self.intake),
                        position,
                    )));
                }
                // The server may keep the stream open, though it has no other answer.
                Err(problem) if is_rpc && request.is_some_and(|id| is_answer_to(id, &edges)) => {
                    return Err(Failure::unreadable(problem));
                }
                Err(_) => self.was_unreadable |= is_rpc,
            }
        }
        Ok(position.map(Incoming::Position))
    }
}

fn decoder(limits: &Limits) -> SseDecoder {
    SseDecoder::with_limit(NonZeroUsize::new(limits.message_size).unwrap_or(NonZeroUsize::MIN))
}

/// A notification of progress names the request too.
fn is_answer_to(request: RequestId, edges: &[u8]) -> bool {
    let has = |text: &[u8]| memmem::find(edges, text).is_some();
    has(request.to_json().to_string().as_bytes()) && !has(br#""method""#)
}
