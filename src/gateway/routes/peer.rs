//! A call from another replica.

use http::{Response, StatusCode, request::Parts};
use serde_json::json;

use crate::{
    fleet::{MAX_CALL_BYTES, TICKET},
    gateway::{
        core::Core,
        fault::Fault,
        request::body::RequestBody,
        response::{Body, document},
    },
};

const REFUSED: Fault = Fault::Http(StatusCode::FORBIDDEN, "only a replica may call this path");

pub(super) async fn serve(
    core: &Core,
    head: &Parts,
    mut body: RequestBody,
) -> Result<Response<Body>, Fault> {
    let ticket = head.headers.get(TICKET).and_then(|own| own.to_str().ok());
    let call = ticket.and_then(|ticket| core.peers.admit(ticket)).ok_or(REFUSED)?;
    let body = body.read(MAX_CALL_BYTES, core.settings.limits.body_time).await.or(Err(REFUSED))?;
    Ok(document(StatusCode::OK, &json!(call.answer(&body).await.ok_or(REFUSED)?)))
}
