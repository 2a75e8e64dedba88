//! How long a call waits for its server.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    clock::{self, UnixMs},
    gateway::call::state::Call,
    lease::TextEnd,
    mcp::Touches,
};

/// Methods that make a server do no work get at most this long.
const QUICK_TIMEOUT: Duration = Duration::from_secs(60);

/// A standing stream lasts as long as its credential and its session.
pub(super) fn end_of_stream(call: &Call) -> Option<Instant> {
    let session = call.context.session.map(|(_, until)| until);
    let (caller, keys) = (&call.context.caller, call.context.authority().revocations.keys());
    let text = keys.text_end(caller).map(TextEnd::deadline);
    [keys.expiry(&caller.identity), text, session].into_iter().flatten().min().and_then(instant)
}

/// A wait for a task's result lasts as long as the task.
pub(super) fn end_of_task(call: &Call) -> Option<Instant> {
    instant(call.record()?.ends_at())
}

/// Any other call ends once its server has been silent for this long.
pub(in crate::gateway) fn silence(call: &Call) -> Duration {
    use Touches::*;
    let timeout = call.context.upstream.settings.timeout;
    let does_work =
        matches!(call.method.touches, Tool | Plain | Prompt | Resource | Session | Skill | List(_));
    if does_work { timeout } else { timeout.min(QUICK_TIMEOUT) }
}

fn instant(time: UnixMs) -> Option<Instant> {
    Instant::now().checked_add(clock::until(time))
}
