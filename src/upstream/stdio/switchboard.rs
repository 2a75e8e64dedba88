//! Which stream each line of a process belongs on. All of them are one owner's, so a wrong guess
//! shows nothing to anyone else.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use bytes::Bytes;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{
    queued::{Queued, Sender, Ticket},
    session::Session,
};
use crate::{
    fair::turns,
    mcp::{Kind, Message, RequestId, key},
    upstream::{Failure, Head, Incoming, MessageKind, exchange::LastLook},
};

/// Messages that wait for a client to open a stream. Past either limit the oldest is dropped, and
/// so is a message that is too large.
const BACKLOG_LENGTH: usize = 64;
const BACKLOG_BYTES: usize = 256 << 10;
const BACKLOG_MESSAGE_BYTES: usize = 64 << 10;
/// What a queued message costs besides its text.
const OVERHEAD_BYTES: usize = 512;

#[derive(Default)]
pub(super) struct Switchboard(Mutex<Board>);

#[derive(Default)]
struct Board {
    /// Oldest first.
    calls: Vec<Listener>,
    stream: Option<Listener>,
    backlog: VecDeque<Message>,
    /// The process's next message waits for memory.
    is_held_back: bool,
}

struct Listener {
    kind: MessageKind,
    to: Sender,
    ticket: Arc<Ticket>,
    /// Bounds the queue, so that the process need not wait for a slow reader.
    budget: usize,
}

pub(crate) struct Exchange {
    session: Arc<Session>,
    from: mpsc::UnboundedReceiver<Result<Incoming, Failure>>,
    ticket: Arc<Ticket>,
    kind: MessageKind,
}

impl Switchboard {
    /// `elsewhere` may take what no call of this process listens for. Returns whether the message
    /// answers a call.
    pub(super) fn route(
        &self,
        message: Message,
        has_sessions: bool,
        elsewhere: impl Fn(Message) -> Option<Message>,
    ) -> bool {
        let mut board = self.0.lock();
        let params = message.params();
        let named = match message.kind {
            Kind::Answer => message.id(),
            _ if message.method() == "notifications/progress" => {
                params.and_then(|p| p.get("progressToken"))
            }
            _ if message.method() == "notifications/cancelled" => {
                params.and_then(|p| p.get("requestId"))
            }
            _ => params.and_then(|params| params.at(&["_meta", key::SUBSCRIPTION_ID])),
        };
        let Board { calls, stream, backlog, .. } = &mut *board;
        let is_named =
            |call: &Listener| call.kind.id().zip(named).is_some_and(|(id, own)| id.is(own));
        let own = calls.iter().position(is_named);
        if message.kind == Kind::Answer {
            let Some(call) = own.map(|at| calls.remove(at)) else { return false };
            call.ticket.answered.cancel();
            call.pass(message);
            return matches!(call.kind, MessageKind::Call(_));
        }
        // A client may have no standing stream, and a call's log should come before its answer.
        let for_a_call = message.kind == Kind::Request
            || message.method() == "notifications/message"
            || (has_sessions && stream.is_none() && message.method().ends_with("/list_changed"));
        let latest = calls.iter().rposition(Listener::takes_requests);
        let latest = if for_a_call { latest } else { None };
        match (own.or(latest), &*stream) {
            (Some(at), _) => {
                if calls.get(at).is_some_and(|call| !call.pass(message)) {
                    calls.remove(at);
                }
            }
            (None, Some(listener)) => {
                if !listener.pass(message) {
                    *stream = None;
                }
            }
            (None, None) => {
                let fits = |message: &Message| message.root().raw().len() <= BACKLOG_MESSAGE_BYTES;
                backlog.extend(elsewhere(message).filter(fits));
                while backlog.len() > BACKLOG_LENGTH
                    || backlog.iter().map(cost).sum::<usize>() > BACKLOG_BYTES
                {
                    backlog.pop_front();
                }
            }
        }
        false
    }

    /// Puts a message of another `process` on the stream of this, the `own` one. Returns it if
    /// there is no stream.
    pub(super) fn pass_for(
        &self,
        process: String,
        message: Message,
        own: String,
    ) -> Option<Message> {
        let mut board = self.0.lock();
        let Some(stream) = &board.stream else { return Some(message) };
        stream.greet(process);
        if stream.pass(message) {
            stream.greet(own)
        } else {
            board.stream = None;
        }
        None
    }

    /// Fails the calls whose id is in `text`, a piece of a line that could not be read.
    pub(super) fn fail_named(&self, text: &[u8], failure: Failure) {
        let is_named = |id: RequestId| {
            memchr::memmem::find(text, id.to_json().to_string().as_bytes()).is_some()
        };
        let mut board = self.0.lock();
        for call in board.calls.extract_if(.., |call| call.kind.id().is_some_and(is_named)) {
            _ = call.to.send(Err(failure));
        }
    }

    pub(super) fn fail_calls(&self, failure: Failure) {
        for call in self.0.lock().calls.drain(..) {
            _ = call.to.send(Err(call.ticket.take().map_or(failure, |_| Failure::Unreachable)));
        }
    }

    /// A new process takes over, and owes nothing that the last one asked for.
    pub(super) fn announce(&self, process: String) {
        let mut board = self.0.lock();
        board.backlog.clear();
        board.is_held_back = false;
        board.stream.iter().for_each(|stream| stream.greet(process.clone()));
    }

    pub(super) fn forget_backlog(&self) {
        self.0.lock().backlog = VecDeque::new();
    }

    /// Whether any client has much that it has not read.
    pub(super) fn is_behind(&self) -> bool {
        let board = self.0.lock();
        let mut listeners = board.calls.iter().chain(&board.stream);
        listeners.any(|own| turns::is_long(own.ticket.unread_bytes.load(SeqCst)))
    }

    pub(super) fn set_held_back(&self, is_held_back: bool) {
        self.0.lock().is_held_back = is_held_back;
    }

    pub(super) fn end_stream(&self) {
        self.0.lock().stream = None;
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.0.lock().calls.is_empty()
    }

    pub(super) fn can_ask_client(&self) -> bool {
        let board = self.0.lock();
        // A client's answer would wait behind a handshake.
        !board.calls.iter().any(|call| matches!(call.kind, MessageKind::Initialize(_)))
            && (board.stream.is_some() || board.calls.iter().any(Listener::takes_requests))
    }

    pub(super) fn awaits(&self, id: RequestId) -> bool {
        self.0.lock().calls.iter().any(|call| call.kind.id() == Some(id))
    }

    pub(super) fn has_stream(&self) -> bool {
        self.0.lock().stream.is_some()
    }
}

impl Listener {
    fn takes_requests(&self) -> bool {
        matches!(self.kind, MessageKind::Call(_) | MessageKind::Wait(_))
    }

    fn head(&self, process: String) -> Head {
        let streams = self.kind == MessageKind::Listen;
        Head { status: StatusCode::OK, server: Some(process), streams, ..Head::default() }
    }

    fn greet(&self, process: String) {
        _ = self.to.send(Ok(Incoming::Head(self.head(process))));
    }

    /// Returns whether the listener keeps up.
    fn pass(&self, message: Message) -> bool {
        let keeps_up = self.ticket.unread_bytes.fetch_add(cost(&message), SeqCst) <= self.budget;
        let lagging = Failure::Broken("the client reads its stream too slowly");
        _ = self.to.send(if keeps_up {
            Ok(Incoming::Message(message, None))
        } else {
            Err(lagging)
        });
        keeps_up
    }
}

impl Exchange {
    pub(super) fn open(
        session: &Arc<Session>,
        kind: MessageKind,
        body: Bytes,
        process: String,
        budget: usize,
    ) -> (Self, Queued) {
        let ((to, from), ticket) = (mpsc::unbounded_channel(), Ticket::new(body));
        let listener = Listener { kind, to: to.clone(), ticket: ticket.clone(), budget };
        let mut head = None;
        match kind {
            MessageKind::Notice | MessageKind::WorkNotice => head = Some(listener.head(process)),
            _ => listener.greet(process),
        }
        let mut board = session.board.0.lock();
        match kind {
            MessageKind::Notice | MessageKind::WorkNotice | MessageKind::Close => {}
            MessageKind::Listen => {
                board.backlog.drain(..).for_each(|message| _ = listener.pass(message));
                board.stream = Some(listener);
            }
            _ => {
                // A task's request for input may have come while nobody listened.
                if matches!(kind, MessageKind::Wait(_) | MessageKind::Call(_)) {
                    let waiting = std::mem::take(&mut board.backlog).into_iter();
                    let (requests, rest): (VecDeque<_>, _) =
                        waiting.partition(|m| m.kind == Kind::Request);
                    requests.into_iter().for_each(|request| _ = listener.pass(request));
                    board.backlog = rest;
                }
                board.calls.push(listener);
            }
        }
        let queued = Queued::new(ticket.clone(), to, head);
        (Self { session: session.clone(), from, ticket, kind }, queued)
    }

    pub(in crate::upstream) async fn next(&mut self) -> Result<Incoming, Failure> {
        let next = self.from.recv().await.unwrap_or(Ok(Incoming::End));
        if let Ok(Incoming::Message(message, _)) = &next {
            self.ticket.unread_bytes.fetch_sub(cost(message), SeqCst);
            if message.kind == Kind::Answer {
                self.session.touch();
            }
        }
        next
    }

    /// From now on it gets its answer, and nothing else.
    pub(in crate::upstream) fn mute(&self) {
        self.ticket.abandoned.cancel();
        let mut board = self.session.board.0.lock();
        let own = board.calls.iter_mut().find(|call| Arc::ptr_eq(&call.ticket, &self.ticket));
        if let Some((own, id)) = own.zip(self.kind.id()) {
            own.kind = MessageKind::FollowUp(id);
        }
    }

    pub(in crate::upstream) fn waits_for_room(&self) -> bool {
        self.session.board.0.lock().is_held_back
    }

    pub(in crate::upstream) fn guard(&self, last_look: LastLook) {
        _ = self.ticket.last_look.set(last_look);
    }

    pub(in crate::upstream) fn recall(&mut self) -> bool {
        self.ticket.take().is_some()
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if self.kind.id().is_some() {
            self.recall();
        }
        self.ticket.abandoned.cancel();
        let mut board = self.session.board.0.lock();
        let is_own = |listener: &Listener| Arc::ptr_eq(&listener.ticket, &self.ticket);
        board.calls.retain(|call| !is_own(call));
        board.stream.take_if(|stream| is_own(stream));
    }
}

pub(super) fn cost(message: &Message) -> usize {
    message.root().raw().len() + OVERHEAD_BYTES
}
