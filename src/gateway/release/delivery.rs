//! Writing a large message piece by piece, for only as long as its permission lasts.
//!
//! hyper does not poll the body of a client that reads nothing, so the call itself holds the
//! message, and can drop it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use crate::{
    fair::{Claim, Holder, memory},
    gateway::{
        context::RequestContext,
        response::{FRAMES, Piece},
    },
    lease::{Execution, Proof},
    mcp::events,
};

/// A smaller message is handed over whole, as the connection's buffers would take it anyway.
pub(super) const LARGE_BYTES: usize = 256 << 10;
const PIECE_BYTES: usize = 128 << 10;
/// The channel and the connection's buffer hold this many, and may outlast the message.
const UNREAD_PIECES: usize = 4;
/// The message of a stalled reader is dropped this soon after its permission has ended.
const POLL: Duration = Duration::from_millis(100);

pub(crate) struct Delivery {
    message: Bytes,
    /// It is present if the message goes out as an event, and is what comes before it there.
    event: Option<Vec<u8>>,
    proof: Proof,
    pieces: mpsc::Sender<Piece>,
}

impl Delivery {
    pub(super) fn new(
        message: Bytes,
        event: Option<Vec<u8>>,
        proof: Proof,
        pieces: mpsc::Sender<Piece>,
    ) -> Box<Self> {
        Box::new(Self { message, event, proof, pieces })
    }

    /// Returns whether all of it went out. If not, the client's stream breaks off once it ends.
    pub(crate) async fn run(
        mut self: Box<Self>,
        context: &RequestContext,
        execution: &Execution,
    ) -> bool {
        let mut left = self.message.len();
        let unread = charge(context.caller.holder, UNREAD_PIECES * PIECE_BYTES);
        for piece in self.message.chunks(PIECE_BYTES) {
            left -= piece.len();
            if !self.has_room(context, execution).await
                || context.authority().uphold(execution, &mut self.proof).await.is_err()
            {
                return false;
            }
            // A slice would keep the whole message alive in the connection's buffer.
            let bytes = match &mut self.event {
                None => piece.to_vec(),
                Some(start) => {
                    let mut bytes = std::mem::take(start);
                    bytes.reserve_exact(piece.len() + events::END.len());
                    events::put_in_line(&mut bytes, piece);
                    bytes.extend_from_slice(if left == 0 { events::END } else { b"" });
                    bytes
                }
            };
            let bytes = unread.clone().attach(bytes.into());
            if self.pieces.try_send(Piece { bytes, is_last: left == 0 }).is_err() {
                return false;
            }
        }
        true
    }

    /// Waits until the client has taken the last piece, for at most `write_time`.
    async fn has_room(&self, context: &RequestContext, execution: &Execution) -> bool {
        let deadline = Instant::now() + context.limits().write_time;
        loop {
            tokio::select! {
                biased;
                room = self.pieces.reserve_many(FRAMES) => return room.is_ok(),
                () = sleep(POLL) => {}
            }
            let is_late = Instant::now() >= deadline;
            if is_late {
                tracing::info!("a client read nothing for `write_time`, so its answer was dropped");
            }
            if is_late || context.authority().has_ended(execution, &self.proof) {
                return false;
            }
        }
    }
}

/// What a client has not read counts against the memory budget.
pub(super) fn charge(holder: Holder, bytes: usize) -> Arc<Claim> {
    Arc::new(memory::budget().answers.whole.charge(holder, bytes))
}
