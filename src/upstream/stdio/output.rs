//! Reading a program's messages within the memory budget. The program waits meanwhile.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{process::ChildStdout, time::timeout};

use super::{
    lines::{Line, Lines},
    session::Session,
    spares::Handle,
};
use crate::{
    config::Limits,
    fair::{
        Intake,
        memory::budget,
        turns::{self, Movable},
    },
    mcp::Message,
    upstream::Failure,
};

const REASSURE_EVERY: Duration = Duration::from_millis(200);

pub(super) struct Output {
    lines: Lines<ChildStdout>,
    intake: Intake,
    limits: Limits,
    session: Arc<Session>,
    handle: Arc<Handle>,
}

pub(super) enum Read {
    Message(Message),
    /// The line's edges may name the call that it was meant for.
    Failed(Failure, Vec<u8>),
    /// It is no message, but a log line or the like.
    Noise,
}

impl Output {
    pub(super) fn new(
        pipe: ChildStdout,
        limits: Limits,
        session: Arc<Session>,
        handle: Arc<Handle>,
    ) -> Box<Self> {
        let way = &budget().answers;
        let limit = limits.message_size.min(way.largest());
        let intake = Intake::new(way, session.holder, None, limit);
        Box::new(Self { lines: Lines::new(pipe, limit), intake, limits, session, handle })
    }

    /// Returns `None` at the end. It takes itself along, since a long line is read in its turn.
    pub(super) async fn next(mut self: Box<Self>) -> Option<(Read, Box<Self>)> {
        let holder = self.session.holder;
        Movable::new(holder, Box::pin(async move { Some((self.read().await?, self)) })).await
    }

    async fn read(&mut self) -> Option<Read> {
        let Self { lines, intake, limits, session, handle } = self;
        let Line { text, edges } = loop {
            if turns::is_long(lines.held()) {
                _ = held_back(intake.make_room(lines.held()), session, handle).await;
                turns::step_aside().await;
            }
            if let Some(line) = lines.read_more().await? {
                break line;
            }
        };
        turns::step_aside_if(text.as_ref().is_some_and(|text| turns::is_long(text.len()))).await;
        let read = match text.map(|text| Message::mend(text, limits.nesting)) {
            Some(Ok(message)) => {
                let mut message = message.counted(intake);
                // Short messages add up too, while they wait for a slow reader.
                if message.claim.is_none() && session.board.is_behind() {
                    let cost = super::switchboard::cost(&message);
                    let room = budget().answers.whole.take(session.holder, cost);
                    message.claim = Some(Arc::new(held_back(room, session, handle).await));
                }
                Read::Message(message)
            }
            Some(Err(_)) if !is_rpc(&edges) => Read::Noise,
            Some(Err(problem)) => Read::Failed(Failure::unreadable(problem), edges),
            None if limits.message_size > budget().answers.largest() => {
                Read::Failed(Failure::OverBudget, edges)
            }
            None => Read::Failed(Failure::TooLarge, edges),
        };
        intake.finish(0);
        Some(read)
    }
}

/// A program that waits for the gateway does not hang.
async fn held_back<T>(room: impl Future<Output = T>, session: &Session, handle: &Handle) -> T {
    let mut room = pin!(room);
    let mut found = room.as_mut().now_or_never();
    loop {
        session.board.set_held_back(found.is_none());
        if let Some(found) = found {
            return found;
        }
        handle.silence.heard();
        found = timeout(REASSURE_EVERY, room.as_mut()).await.ok();
    }
}

/// A log line may quote a request, id and all, and must not fail it.
fn is_rpc(edges: &[u8]) -> bool {
    let has = |text: &[u8]| memchr::memmem::find(edges, text).is_some();
    edges.starts_with(b"{") && has(br#""jsonrpc""#) && !has(br#""method""#)
}
