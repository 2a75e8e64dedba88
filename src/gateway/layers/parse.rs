//! Reads a POST's body, once, as one JSON-RPC message.
//!
//! The request's id is known from here on, so this step words the faults of the steps below it.

use std::sync::Arc;

use http::{Method, StatusCode, header};

use super::{
    adapter::{Next, Reply},
    admit::Admitted,
    authenticate::Authenticated,
    site::Received,
};
use crate::{
    config::Limits,
    fair::{
        Holder, Intake, memory,
        turns::{self, Movable},
    },
    gateway::{
        fault::Fault,
        limits::{admission::Admission, room::NO_ROOM},
        request::body::{RequestBody, Unread},
    },
    mcp::{Kind, Message, headers},
};

const NOT_JSON: Fault =
    Fault::Http(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send application/json, uncompressed");
const TOO_LARGE: Fault = Fault::Http(
    StatusCode::PAYLOAD_TOO_LARGE,
    "the request is larger than the gateway's `request_size`",
);
const OVER_BUDGET: Fault = Fault::Http(
    StatusCode::PAYLOAD_TOO_LARGE,
    "the request is too large for the gateway's `memory` limit",
);
const TOO_SLOW: Fault =
    Fault::Http(StatusCode::REQUEST_TIMEOUT, "the body took longer than the gateway's `body_time`");

/// A request with its message. A GET or a DELETE has none.
pub(super) struct Parsed {
    pub(super) request: Authenticated,
    pub(super) admission: Arc<Admission>,
    pub(super) message: Option<Message>,
}

pub(super) async fn parse(request: Admitted, next: Next<Box<Parsed>>) -> Reply {
    let Admitted { mut request, admission } = request;
    let message = match request.received.head.method {
        Method::POST => Some(read(&mut request.received, request.caller.holder).await?),
        _ => None,
    };
    let id = message.as_ref().filter(|message| message.kind == Kind::Request).and_then(Message::id);
    let id = id.map(|id| id.raw().to_owned());
    let reply = next.run(Box::new(Parsed { request, admission, message })).await;
    Ok(reply.unwrap_or_else(|fault| fault.response(id.as_deref())))
}

async fn read(received: &mut Received, holder: Holder) -> Result<Message, Fault> {
    let (given, limits) = (&received.head.headers, &received.gateway.core.settings.limits);
    let is_compressed = given.get(header::CONTENT_ENCODING).is_some_and(|name| name != "identity");
    if is_compressed || !headers::has_type(given, headers::JSON) {
        return Err(NOT_JSON);
    }
    if received.body.declared().is_none_or(turns::is_long) {
        return Movable::new(holder, Box::pin(read_long(received.body.take(), holder, *limits)))
            .await;
    }
    let text = received.body.read(limits.request_size, limits.body_time).await.map_err(fault)?;
    Ok(Message::parse(text, limits.nesting)?)
}

async fn read_long(body: RequestBody, holder: Holder, limits: Limits) -> Result<Message, Fault> {
    let (way, most) = (&memory::budget().requests, limits.request_size);
    let mut intake = Intake::new(way, holder, body.declared(), most);
    let text = body.read_into(&mut intake, most, limits.body_time).await.map_err(fault)?;
    turns::step_aside_if(turns::is_long(text.len())).await;
    Ok(Message::parse(text, limits.nesting)?.counted(&mut intake))
}

fn fault(unread: Unread) -> Fault {
    match unread {
        Unread::TooLarge => TOO_LARGE,
        Unread::OverBudget => OVER_BUDGET,
        Unread::NoRoom => NO_ROOM,
        Unread::TooSlow => TOO_SLOW,
        Unread::BrokenOff => Fault::shape("the request body is incomplete"),
    }
}
