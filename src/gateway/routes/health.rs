//! The probes: whether the gateway runs, and whether it can decide.

use std::sync::Arc;

use http::{Response, StatusCode};
use serde_json::json;

use crate::gateway::{
    detached,
    fault::Fault,
    instance::Gateway,
    response::{Body, document},
};

pub(crate) const LIVE_PATH: &str = "/healthz";
pub(crate) const READY_PATH: &str = "/readyz";

pub(crate) fn live() -> Response<Body> {
    document(StatusCode::OK, &json!({ "status": "ok" }))
}

/// It catches up with the store, which a probe's hang-up must not cut short.
pub(crate) async fn ready(gateway: Arc<Gateway>) -> Result<Response<Body>, Fault> {
    let work = gateway.work.clone();
    let problem = detached::to_the_end(&work, async move { Ok(problem(&gateway).await) }).await?;
    Ok(match problem {
        Some(problem) => document(StatusCode::SERVICE_UNAVAILABLE, &json!({ "status": problem })),
        None => document(StatusCode::OK, &json!({ "status": "ready" })),
    })
}

async fn problem(Gateway { core, draining, .. }: &Gateway) -> Option<&'static str> {
    if draining.is_cancelled() {
        Some("draining")
    } else if core.enforcer.failures.any() {
        Some("a background job keeps dying")
    } else if !core.journal.is_writable() {
        Some("receipts cannot be written")
    } else if core.authority.store.confirm(None).await.is_err() {
        Some("the store is down")
    } else if core.authority.revocations.catch_up().await.is_err() {
        Some("the store's revocations cannot be read")
    } else {
        None
    }
}
