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
    gateway::{fault::Fault, limits::admission::Admission, request::body::Unread},
    mcp::{Kind, Message, headers},
};

const NOT_JSON: Fault =
    Fault::Http(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send application/json, uncompressed");
const TOO_LARGE: Fault = Fault::Http(
    StatusCode::PAYLOAD_TOO_LARGE,
    "the request is larger than the gateway's `request_size`",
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
        Method::POST => Some(read(&mut request.received).await?),
        _ => None,
    };
    let id = message.as_ref().filter(|message| message.kind == Kind::Request).and_then(Message::id);
    let id = id.map(|id| id.raw().to_owned());
    let reply = next.run(Box::new(Parsed { request, admission, message })).await;
    Ok(reply.unwrap_or_else(|fault| fault.response(id.as_deref())))
}

async fn read(received: &mut Received) -> Result<Message, Fault> {
    let (given, limits) = (&received.head.headers, &received.gateway.core.settings.limits);
    let is_compressed = given.get(header::CONTENT_ENCODING).is_some_and(|name| name != "identity");
    if is_compressed || !headers::has_type(given, headers::JSON) {
        return Err(NOT_JSON);
    }
    match received.body.read(limits.request_size, limits.body_time).await {
        Ok(text) => Ok(Message::parse(text, limits.nesting)?),
        Err(Unread::TooLarge) => Err(TOO_LARGE),
        Err(Unread::TooSlow) => Err(TOO_SLOW),
        Err(Unread::BrokenOff) => Err(Fault::shape("the request body is incomplete")),
    }
}
