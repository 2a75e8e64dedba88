//! `notifications/cancelled`. An owner needs no permission to cancel.

use super::state::Call;
use crate::{
    gateway::{context::RequestContext, fault::Fault},
    lease::{Cause, Notice, Origin, Stop},
    mcp::{MAX_ID_BYTES, Message},
};

/// Stops the call that the notification names. That call itself tells the server.
pub(crate) async fn named_call(notice: &Call, message: Option<&Message>) -> Result<(), Fault> {
    let context @ RequestContext { caller, upstream, .. } = &notice.context;
    let (authority, session) = (context.authority(), context.session_id());
    let named = message.and_then(Message::params).and_then(|params| params.get("requestId"));
    let Some(id) = named.map(|id| id.raw()) else { return Ok(()) };
    let calls = authority.executions.of_owner(caller.owner, |call| {
        call.origin.session == session
            && call.request.question.access.upstream == upstream.name
            && call.origin.has_request_id(id)
            && call.within == notice.execution.within
    });
    // Outside a session, the same id may be another client's.
    if session.is_some() || (calls.len() == 1 && !caller.is_anonymous()) {
        for call in &calls {
            call.stop(Stop::Cancelled(Cause::Owner));
        }
    }
    let may_run_elsewhere =
        session.is_some() && calls.is_empty() && !context.is_public() && id.len() <= MAX_ID_BYTES;
    if may_run_elsewhere && let Some(session) = session {
        let cancel = Notice::CancelCall { session, request_id: id.to_owned() };
        authority.revocations.notify(caller.owner, cancel).await?;
        if upstream.settings.permits {
            let is_it = |call: &Origin| call.session == Some(session) && call.has_request_id(id);
            authority.permits.cancel(caller.owner, is_it, context.handles_expire()).await?;
        }
    }
    if upstream.has_fences() {
        let elsewhere = may_run_elsewhere || !upstream.settings.nested.is_empty();
        context.services.enforcer.fenced(Some(caller.owner), elsewhere).await?;
    }
    Ok(())
}
