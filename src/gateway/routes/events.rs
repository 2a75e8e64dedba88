//! `POST /ssf/events`: one security event from a transmitter (RFC 8935).

use http::{HeaderValue, Method, Response, StatusCode, header, request::Parts};

use crate::{
    gateway::{
        auth::bearer::first_token,
        core::Core,
        fault::Fault,
        request::body::{RequestBody, Unread},
        response::{self, Body},
    },
    signals::Refused,
    upstream::Forwarded,
};

const MAX_EVENT_BYTES: usize = 64 << 10;

pub(super) async fn serve(
    core: &Core,
    head: &Parts,
    mut body: RequestBody,
) -> Result<Response<Body>, Fault> {
    if core.signals.is_empty() {
        return Err(Fault::Http(StatusCode::NOT_FOUND, "no issuer has `signals` in the config"));
    }
    if head.method != Method::POST {
        return Err(Fault::MethodNotAllowed("POST"));
    }
    let outcome = match body.read(MAX_EVENT_BYTES, core.settings.limits.body_time).await {
        Ok(event) => {
            core.signals.push(&String::from_utf8_lossy(&event), first_token(&head.headers)).await
        }
        Err(Unread::TooSlow) => Err(Refused::Unavailable),
        Err(_) => Err(Refused::request("send one event of at most 64 KiB")),
    };
    match outcome.map_err(|refused| refused.json()) {
        Ok(()) => Ok(response::empty(StatusCode::ACCEPTED)),
        // A transmitter may never repeat what got a 400.
        Err(None) => Err(Fault::retry(Forwarded::No)),
        Err(Some(error)) => {
            let mut response = response::document(StatusCode::BAD_REQUEST, &error);
            response.headers_mut().insert(header::CONTENT_LANGUAGE, HeaderValue::from_static("en"));
            Ok(response)
        }
    }
}
