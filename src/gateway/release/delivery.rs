//! Writing a large message piece by piece, for only as long as its permission lasts.
//!
//! hyper does not poll the body of a client that reads nothing, so the call itself holds the
//! message, and can drop it.

use std::time::Duration;

use bytes::Bytes;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use crate::{
    gateway::{
        context::RequestContext,
        response::{FRAMES, Piece},
    },
    lease::{Execution, Proof},
};

/// A smaller message is handed over whole, as the connection's buffers would take it anyway.
pub(super) const LARGE_BYTES: usize = 256 << 10;
const PIECE_BYTES: usize = 128 << 10;
/// The message of a stalled reader is dropped this soon after its permission has ended.
const POLL: Duration = Duration::from_millis(100);

pub(crate) struct Delivery {
    message: Bytes,
    proof: Proof,
    pieces: mpsc::Sender<Piece>,
}

impl Delivery {
    pub(super) fn new(message: Bytes, proof: Proof, pieces: mpsc::Sender<Piece>) -> Box<Self> {
        Box::new(Self { message, proof, pieces })
    }

    /// Returns whether all of it went out. If not, the client's stream breaks off once it ends.
    pub(crate) async fn run(
        mut self: Box<Self>,
        context: &RequestContext,
        execution: &Execution,
    ) -> bool {
        let mut left = self.message.len();
        for piece in self.message.chunks(PIECE_BYTES) {
            left -= piece.len();
            if !self.has_room(context, execution).await
                || context.authority().uphold(execution, &mut self.proof).await.is_err()
            {
                return false;
            }
            // A slice would keep the whole message alive in the connection's buffer.
            let piece = Piece { bytes: Bytes::copy_from_slice(piece), is_last: left == 0 };
            if self.pieces.try_send(piece).is_err() {
                return false;
            }
        }
        true
    }

    /// Waits until the client has taken the last piece, for at most the upstream's `timeout`.
    async fn has_room(&self, context: &RequestContext, execution: &Execution) -> bool {
        let deadline = Instant::now() + context.upstream.settings.timeout;
        loop {
            tokio::select! {
                biased;
                room = self.pieces.reserve_many(FRAMES) => return room.is_ok(),
                () = sleep(POLL) => {}
            }
            if Instant::now() >= deadline || context.authority().has_ended(execution, &self.proof) {
                return false;
            }
        }
    }
}
