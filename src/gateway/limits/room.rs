//! The memory that a call needs besides its messages, and what it is told after a wait in vain.

use uuid::Uuid;

use crate::{
    fair::{Claim, Holder, memory, turns},
    gateway::{call::state::Call, fault::Fault},
    lease::Checkpoint,
    mcp::Message,
    results::MAX_KEPT_BYTES,
    upstream::Failure,
};

pub(crate) const NO_ROOM: Fault = Fault::too_many(
    "the gateway's `memory` limit has no room for this caller's message now; try again when its \
     other large messages have been read",
);

/// Clients repeat a call after HTTP 429, which is safe only if it changed nothing.
pub(crate) fn after_answer(call: &Call, receipt: Option<Uuid>) -> Fault {
    if call.checkpoint() == Checkpoint::SideEffect || call.execution.may_become_task {
        Fault::Upstream { failure: Failure::NoRoom, receipt }
    } else {
        NO_ROOM
    }
}

/// Room for the copies that changing `message` makes. A long one then goes on in its turn.
pub(crate) async fn for_copies(holder: Holder, message: &Message) -> Result<Option<Claim>, Fault> {
    let Some(bytes) = message.long() else { return Ok(None) };
    let claim = Box::pin(memory::budget().for_copies(holder, bytes)).await.ok_or(NO_ROOM)?;
    turns::step_aside().await;
    Ok(Some(claim))
}

/// Room to read a result from the store, whose size is known only after that.
pub(crate) async fn for_kept(holder: Holder) -> Result<Claim, Fault> {
    let claim = memory::budget().answers.whole.take(holder, 3 * MAX_KEPT_BYTES);
    tokio::time::timeout(memory::WAIT, claim).await.or(Err(NO_ROOM))
}
