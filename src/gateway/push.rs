//! `POST /ssf/events`: one security event from a transmitter (RFC 8935).

use http::{HeaderValue, Method, Response, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::time::timeout;

use super::{
    Core, bearer,
    fault::Fault,
    outlet::{self, Body},
};
use crate::{signals::Refused, upstream::Forwarded};

const MAX_EVENT_BYTES: usize = 64 << 10;

pub(super) async fn serve(
    core: &Core,
    head: &Parts,
    body: &mut Incoming,
) -> Result<Response<Body>, Fault> {
    if core.signals.is_empty() {
        return Err(Fault::Http(StatusCode::NOT_FOUND, "no issuer has `signals` in the config"));
    }
    if head.method != Method::POST {
        return Err(Fault::MethodNotAllowed("POST"));
    }
    let read =
        timeout(core.settings.limits.body_time, Limited::new(body, MAX_EVENT_BYTES).collect());
    let token = head.headers.get(header::AUTHORIZATION).and_then(|h| bearer(h.to_str().ok()?));
    let outcome = match read.await {
        Ok(Ok(event)) => {
            core.signals.push(&String::from_utf8_lossy(&event.to_bytes()), token).await
        }
        Ok(Err(_)) => Err(Refused::request("send one event of at most 64 KiB")),
        Err(_) => Err(Refused::Unavailable),
    };
    match outcome.map_err(|refused| refused.json()) {
        Ok(()) => Ok(outlet::json(StatusCode::ACCEPTED, Default::default())),
        // A transmitter may never repeat what got a 400.
        Err(None) => Err(Fault::retry(Forwarded::No)),
        Err(Some(error)) => {
            let mut response = outlet::json(StatusCode::BAD_REQUEST, error.to_string().into());
            response.headers_mut().insert(header::CONTENT_LANGUAGE, HeaderValue::from_static("en"));
            Ok(response)
        }
    }
}
