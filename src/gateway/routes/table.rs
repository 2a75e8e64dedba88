//! Which route serves a path.

use http::{Response, StatusCode, request::Parts};
use serde_json::json;

use super::{commit, consent, events, peer};
use crate::{
    fleet,
    gateway::{
        auth::consent_link,
        fault::Fault,
        instance::Gateway,
        request::body::RequestBody,
        response::{Body, document},
    },
    signals,
};

const KEYS_PATH: &str = "/.well-known/jwks.json";

pub(crate) const NOT_FOUND: Fault = Fault::Http(
    StatusCode::NOT_FOUND,
    "nothing is served at this path; an upstream's URL ends in /NAME/mcp",
);

/// `path` is without the prefix that `public_url` adds.
pub(crate) async fn serve(
    gateway: &Gateway,
    path: &str,
    head: &Parts,
    body: RequestBody,
) -> Result<Response<Body>, Fault> {
    let core = &gateway.core;
    if let Some(page) = path.strip_prefix(consent_link::PATH) {
        return Ok(consent::steps::serve(core, page, head, body).await);
    }
    match path {
        signals::PUSH_PATH => events::serve(core, head, body).await,
        fleet::PATH => peer::serve(core, head, body).await,
        commit::PATH => commit::serve(gateway, head, body).await,
        KEYS_PATH => {
            Ok(document(StatusCode::OK, &json!(core.vault.public_keys().ok_or(NOT_FOUND)?)))
        }
        _ => Err(NOT_FOUND),
    }
}
