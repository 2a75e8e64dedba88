//! The way of a request, outermost step first.

use std::sync::{Arc, LazyLock};

use http::{Request, Response};
use hyper::body::Incoming;
use tower::ServiceBuilder;

use super::{
    adapter::{Next, step},
    admit::admit,
    answer_locally::answer_locally,
    authenticate::authenticate,
    authorize::authorize,
    bind::bind,
    canonicalize::canonicalize,
    deadline::deadline,
    detach::detach,
    endpoint::endpoint,
    learn_schema::learn_schema,
    limit::limit,
    parse::parse,
    prepare::prepare,
    register::register,
    rewrite::rewrite,
    route::route,
    site::{Received, site},
};
use crate::gateway::{
    instance::Gateway, listener::Connection, relay::run::relay, request::body::RequestBody,
    response::Body,
};

static STACK: LazyLock<Next<Box<Received>>> = LazyLock::new(stack);

/// Each step takes the type that the one above it yields, so no other order compiles.
fn stack() -> Next<Box<Received>> {
    let stack = ServiceBuilder::new()
        .layer(step(site))
        .layer(step(endpoint))
        // The caller is known and counted before its body is read, so a stranger costs no memory.
        .layer(step(authenticate))
        .layer(step(admit))
        .layer(step(parse))
        // From here on a hang-up ends only a step that listens for it, and answers go to a sink.
        .layer(step(detach))
        .layer(step(route))
        // Arguments are changed before they are read, so what is decided is what is forwarded.
        .layer(step(rewrite))
        .layer(step(canonicalize))
        // Limits come before the first step that can ask the server anything.
        .layer(step(limit))
        .layer(step(learn_schema))
        .layer(step(bind))
        // From here on a cancel or a revocation finds the call.
        .layer(step(register))
        .layer(step(answer_locally))
        .layer(step(deadline))
        // All that waits comes before the decision that counts.
        .layer(step(prepare))
        .layer(step(authorize))
        .service_fn(relay);
    Next::new(stack)
}

pub(crate) async fn handle(
    gateway: Arc<Gateway>,
    request: Request<Incoming>,
    connection: Arc<Connection>,
) -> Response<Body> {
    let (head, body) = request.into_parts();
    let received = Received { gateway, connection, head, body: RequestBody::new(body) };
    STACK.run(Box::new(received)).await.unwrap_or_else(|fault| fault.response(None))
}
