//! Finds the MCP endpoint that a URL names. Any other URL is one of the gateway's own routes.

use http::{Method, StatusCode};

use super::{
    adapter::{Next, Reply},
    site::{Accepted, Received},
};
use crate::gateway::{
    auth::challenge::METADATA_PATH,
    detached,
    endpoint::Endpoint,
    fault::Fault,
    response,
    routes::{metadata, table},
};

/// A POST, GET or DELETE for an MCP endpoint.
pub(super) struct Addressed {
    pub(super) received: Box<Received>,
    pub(super) endpoint: Endpoint,
}

pub(super) async fn endpoint(request: Accepted, next: Next<Addressed>) -> Reply {
    let Accepted { received, base } = request;
    let (gateway, head) = (&received.gateway, &received.head);
    let described = head.uri.path().strip_prefix(METADATA_PATH);
    let path = described.unwrap_or(head.uri.path());
    let unprefixed = path.strip_prefix(gateway.site.prefix());
    let find = |path| Endpoint::at(&gateway.core.upstreams, &base, path);
    let Some(endpoint) = unprefixed.and_then(find).or_else(|| find(path)) else {
        if described.is_some() {
            return Err(table::NOT_FOUND);
        }
        let path = unprefixed.filter(|rest| rest.starts_with('/')).unwrap_or(path).to_owned();
        return Box::pin(serve_own_route(received, path)).await;
    };
    match (&head.method, described.is_some()) {
        (&Method::OPTIONS, _) => Ok(response::empty(StatusCode::NO_CONTENT)),
        (&Method::GET, true) => Ok(metadata::of(&endpoint, &gateway.core.settings.issuers)),
        (_, true) => Err(Fault::MethodNotAllowed("GET")),
        (&Method::POST | &Method::GET, false) => next.run(Addressed { received, endpoint }).await,
        // A client that ends its session often exits without waiting, before it is authenticated.
        (&Method::DELETE, false) => {
            let work = gateway.work.clone();
            detached::to_the_end(&work, next.run(Addressed { received, endpoint })).await
        }
        (_, false) => Err(Fault::MethodNotAllowed("GET, POST, DELETE")),
    }
}

/// These routes change state, so each runs to its end.
async fn serve_own_route(received: Box<Received>, path: String) -> Reply {
    let Received { gateway, head, body, .. } = *received;
    let work = gateway.work.clone();
    detached::to_the_end(&work, async move { table::serve(&gateway, &path, &head, body).await })
        .await
}
