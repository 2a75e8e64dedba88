//! Refuses a foreign `Host` or `Origin`, and lets an allowed web page read its answers.

use std::{convert::Infallible, sync::Arc};

use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header, request::Parts};
use tower::{Layer, ServiceExt, service_fn};
use tower_http::cors::CorsLayer;

use super::adapter::{Next, Reply};
use crate::gateway::{
    instance::Gateway,
    listener::Connection,
    request::body::RequestBody,
    response::{self, Body},
    routes::health,
};

/// A request as the listener hands it over.
pub(super) struct Received {
    pub(super) gateway: Arc<Gateway>,
    pub(super) connection: Arc<Connection>,
    pub(super) head: Parts,
    pub(super) body: RequestBody,
}

/// A request for one of the gateway's own names.
pub(super) struct Accepted {
    pub(super) received: Box<Received>,
    /// The URL that the client called begins with this.
    pub(super) base: String,
}

pub(super) async fn site(received: Box<Received>, next: Next<Accepted>) -> Reply {
    // A probe calls whatever name or address it knows.
    match received.head.uri.path() {
        health::LIVE_PATH => return Ok(health::live()),
        health::READY_PATH => return Box::pin(health::ready(received.gateway)).await,
        _ => {}
    }
    match received.head.headers.get(header::ORIGIN) {
        None => Ok(respond(received, next).await),
        Some(origin) => {
            let cors = received.gateway.site.cors(origin)?;
            if received.head.method == Method::OPTIONS {
                // The CORS layer answers a preflight itself, so its `Host` is checked here.
                received.gateway.site.base(&received.head)?;
            }
            Ok(Box::pin(respond_to_page(received, cors, next)).await)
        }
    }
}

async fn respond(received: Box<Received>, next: Next<Accepted>) -> Response<Body> {
    let is_http1 = received.head.version < Version::HTTP_2;
    let reply = match received.gateway.site.base(&received.head) {
        Ok(base) => next.run(Accepted { received, base }).await,
        Err(fault) => Err(fault),
    };
    let mut response = reply.unwrap_or_else(|fault| fault.response(None));
    // A caller that has too much open must not keep one more connection.
    if is_http1 && response.status() == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn respond_to_page(
    received: Box<Received>,
    cors: CorsLayer,
    next: Next<Accepted>,
) -> Response<Body> {
    let Received { gateway, connection, head, body } = *received;
    let is_preflight = head.method == Method::OPTIONS;
    let service = cors.layer(service_fn(move |request: Request<RequestBody>| {
        let (gateway, connection) = (gateway.clone(), connection.clone());
        let (head, body) = request.into_parts();
        let received = Box::new(Received { gateway, connection, head, body });
        async move { Ok::<_, Infallible>(respond(received, next).await) }
    }));
    let Ok(answer) = service.oneshot(Request::from_parts(head, body)).await;
    if !is_preflight {
        return answer;
    }
    let mut preflight = response::empty(StatusCode::NO_CONTENT);
    preflight.headers_mut().extend(answer.into_parts().0.headers);
    preflight
}
