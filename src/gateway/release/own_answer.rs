//! A result that the gateway has made from its own records gets a last look like a server's.

use http::StatusCode;

use super::{
    released::{Grounds, Released},
    sink::Sink,
};
use crate::{
    gateway::{call::state::Call, fault::Fault, response::result_message},
    lease::Proof,
};

pub(crate) async fn send(
    call: &Call,
    result: &serde_json::Value,
    proof: Proof,
    sink: &mut dyn Sink,
) -> Result<(), Fault> {
    let (grounds, message) = (Grounds::Decided(proof), result_message(call.request_id(), result));
    let released = Released::upheld(grounds, call.context.authority(), &call.execution, message);
    let released = released.await.map_err(Fault::unsent)?;
    sink.finish(StatusCode::OK.into(), None, released);
    Ok(())
}
