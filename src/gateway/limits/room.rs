//! The memory that a call needs besides its messages, and what it is told after a wait in vain.

use futures_util::FutureExt;
use uuid::Uuid;

use crate::{
    fair::{Claim, Holder, memory, turns},
    gateway::{call::state::Call, context::RequestContext, fault::Fault},
    lease::Checkpoint,
    mcp::Message,
    results::Kept,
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

/// Reads a kept result. A long one comes with the memory for it, and for a copy.
pub(crate) async fn read_kept(
    context: &RequestContext,
    execution: Uuid,
) -> Result<Option<(Kept, Option<Claim>)>, Fault> {
    let (results, mut claim) = (&context.services.enforcer.results, None);
    loop {
        let Some(encrypted) = results.encrypted(execution).await? else { return Ok(None) };
        if claim.is_none() && turns::is_long(encrypted.len()) {
            let pool = &memory::budget().answers.whole;
            let mut waiting = pool.take(context.caller.holder, 2 * encrypted.len());
            claim = (&mut waiting).now_or_never();
            // Its size is known only by reading it, and it must not be held during the wait.
            if claim.is_none() {
                drop(encrypted);
                claim = Some(tokio::time::timeout(memory::WAIT, waiting).await.or(Err(NO_ROOM))?);
                continue;
            }
        }
        return Ok(Some((results.open(execution, encrypted).await?, claim)));
    }
}
