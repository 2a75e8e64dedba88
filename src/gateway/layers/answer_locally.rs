//! Answers the requests that the gateway settles from its own records, with no server's answer.

use http::StatusCode;

use super::{
    adapter::{Next, Outcome},
    register::Registered,
};
use crate::{
    gateway::{call::cancel, release::quarantine, tasks},
    mcp::Touches,
};

/// A call that only the server can answer.
pub(super) struct ForServer(pub(super) Registered);

pub(super) async fn answer_locally(
    mut registered: Registered,
    next: Next<ForServer, ()>,
) -> Outcome {
    let (call, sink) = registered.loan.parts();
    let message = registered.unsent.message.as_ref();
    match call.method.touches {
        Touches::Resource if quarantine::is_asked_for(call) => {
            Box::pin(quarantine::read(call, sink)).await
        }
        Touches::CallCancel => {
            Box::pin(cancel::named_call(call, message)).await?;
            sink.acknowledge(StatusCode::ACCEPTED.into());
            Ok(())
        }
        // A server has the configured roots, so a change in the client's means nothing to it.
        Touches::Roots => {
            sink.acknowledge(StatusCode::ACCEPTED.into());
            Ok(())
        }
        Touches::TaskList => Box::pin(tasks::list::answer(call, message, sink)).await,
        Touches::TaskCancel if call.record().is_some() => {
            Box::pin(tasks::cancel::answer(call, sink)).await
        }
        _ => next.run(ForServer(registered)).await,
    }
}
