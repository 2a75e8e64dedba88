//! What passes while an upstream drains: all that running work needs, and nothing that starts more.

use serde_json::json;
use uuid::Uuid;

use super::state::Call;
use crate::{
    clock,
    gateway::{context::RequestContext, fault::Fault, release::sink::Sink},
    lease::{Refusal, StoreError, Verdict},
    mcp::Touches,
    upstream::Forwarded,
};

const DRAINING: &str = "Not done: this server is paused for maintenance, and takes no new calls or \
    sessions for now. This request was not sent. Try again later";

/// Returns whether the call goes on to its server. If not, it has been answered.
///
/// The call is in the register by now, so a drain either counts it or is found here.
pub(crate) async fn admit(call: &Call, sink: &mut dyn Sink) -> Result<bool, Fault> {
    let context = &call.context;
    let round = call.execution.continues.filter(|_| call.method.touches != Touches::Input);
    let goes_on = || {
        call.task.is_some()
            || call.is_resumed()
            || matches!(call.method.touches, Touches::Input | Touches::Notice)
            // A server may put its questions on the stream of a session that it already has.
            || (call.method.touches == Touches::Stream && context.session.is_some())
            || round.is_some_and(|asked| is_awaited(context, asked))
    };
    if !goes_on() && is_on(context).await? {
        // A client whose ping fails may close its session, and its running work with it.
        if call.method.name == "ping" {
            sink.answer_metadata(call.request_id(), &json!({}));
            return Ok(false);
        }
        let refusal = Refusal { verdict: Verdict::Retry, receipt: None };
        return Err(Fault::Advised(refusal, Forwarded::No, DRAINING.into()));
    }
    if let Some(asked) = round {
        note_round(context, asked, true);
    }
    Ok(true)
}

/// Whether the server must not be asked for its tools, because the call is sure to be refused.
pub(crate) async fn bars_listing(context: &RequestContext, has_state: bool) -> Result<bool, Fault> {
    let upstream = &context.upstream;
    // The state has not been opened yet, and a made-up one must start no process.
    let has_round = || {
        let rounds = upstream.drain.rounds();
        rounds.iter().any(|(_, own)| own.owner == context.caller.owner && !own.is_answered)
    };
    Ok(is_on(context).await? && !(has_state && (!upstream.is_stdio() || has_round())))
}

/// A drain waits for a client's input for as long as a call waits for its server.
pub(crate) fn note_round(context: &RequestContext, asked: Uuid, is_answered: bool) {
    let until = clock::after(context.upstream.settings.timeout);
    context.upstream.drain.note_round(asked, &context.caller, is_answered, until);
}

async fn is_on(context: &RequestContext) -> Result<bool, StoreError> {
    let drain = &context.upstream.drain;
    // The gateway has started while its store was down.
    if drain.may_be_on() && !drain.is_on() {
        let drains = &context.services.enforcer.drains;
        StoreError::retried(context.authority().retry_budget, || drains.refresh()).await?;
    }
    Ok(drain.is_on())
}

/// A round that another replica asked for is taken only while that replica is sure to count it.
fn is_awaited(RequestContext { upstream, .. }: &RequestContext, asked: Uuid) -> bool {
    let until = clock::time_of(asked).saturating_add(clock::millis(upstream.settings.timeout));
    upstream.drain.awaits_round(asked).unwrap_or(!upstream.is_stdio() && until > clock::now())
}
