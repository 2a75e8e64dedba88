//! Keeps a hang-up from dropping the steps below, and gives them a sink for the answer. A step that
//! should end with its client asks the sink.
//!
//! Otherwise a hang-up could come between a server starting a task and the gateway recording it.

use super::{
    adapter::{Next, Reply},
    parse::Parsed,
};
use crate::{
    fair::turns::Movable,
    gateway::{
        detached,
        release::{sink::Sink, writer::ResponseWriter},
    },
    mcp::headers,
};

/// A request that outlives its client's connection.
pub(super) struct Detached {
    pub(super) parsed: Box<Parsed>,
    pub(super) sink: Box<dyn Sink>,
}

pub(super) async fn detach(parsed: Box<Parsed>, next: Next<Detached, ()>) -> Reply {
    let received = &parsed.request.received;
    // A GET asks for nothing but a stream, whatever its `Accept` says.
    let takes_events = parsed.message.is_none() || headers::accepts_events(&received.head.headers);
    let (writer, response) = ResponseWriter::new(parsed.admission.clone(), takes_events);
    let (work, holder) = (received.gateway.work.clone(), parsed.request.caller.holder);
    let rest = next.run(Detached { parsed, sink: Box::new(writer) });
    detached::until_response(&work, Movable::new(holder, rest), response).await
}
