//! The routes, and the steps that a request takes on its way in.

use std::{sync::Arc, time::Duration};

use http::{Method, Request, Response, StatusCode, header, request::Parts};
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::json;
use tokio::time::timeout;

use super::{
    Gateway, Visit,
    authenticate::{Endpoint, METADATA_PATH},
    call, commit, consent, detach,
    fault::Fault,
    listener::Connection,
    outlet::{self, Body, Outlet},
    push,
    rewrite::Rewritten,
};
use crate::{
    config::Limits,
    mcp::{Kind, Message, headers},
    signals,
    upstream::Forwarded,
};

/// How long the rest of a refused body is read. A client that is cut off sees no answer.
const LINGER: Duration = Duration::from_secs(2);

const KEYS_PATH: &str = "/.well-known/jwks.json";

const NOT_FOUND: Fault =
    Fault::Http(StatusCode::NOT_FOUND, "nothing is here; an upstream is at /NAME/mcp");
const TOO_LARGE: Fault = Fault::Http(
    StatusCode::PAYLOAD_TOO_LARGE,
    "the request is larger than the gateway's `request_size`",
);

/// Whatever changes state runs to its end, though its client hang up.
pub(crate) async fn handle(
    gateway: Arc<Gateway>,
    request: Request<Incoming>,
    connection: Arc<Connection>,
) -> Response<Body> {
    // A call detaches itself, since a hang-up may be its client's way to cancel.
    let is_call = request.method() != Method::DELETE
        && request.uri().path().trim_end_matches('/').ends_with("/mcp");
    if is_call {
        return respond(gateway, request, connection).await;
    }
    let work = gateway.work.clone();
    let response = Box::pin(detach::to_the_end(&work, respond(gateway, request, connection))).await;
    response.unwrap_or_else(|| Fault::retry(Forwarded::Unknown).response(None))
}

async fn respond(
    gateway: Arc<Gateway>,
    request: Request<Incoming>,
    connection: Arc<Connection>,
) -> Response<Body> {
    let (head, mut body) = request.into_parts();
    let mut response = match (head.uri.path(), gateway.site.cors(&head)) {
        ("/healthz", _) => document(StatusCode::OK, &json!({ "status": "ok" })),
        ("/readyz", _) => readiness(&gateway).await,
        (_, Err(fault)) => fault.response(None),
        (_, Ok(cors)) => {
            let response = route(&gateway, &head, &mut body, &connection).await;
            let mut response = response.unwrap_or_else(|fault| fault.response(None));
            response.headers_mut().extend(cors);
            response
        }
    };
    if response.status().is_client_error() && !body.is_end_stream() {
        tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
    }
    if response.status() == StatusCode::TOO_MANY_REQUESTS && head.version < http::Version::HTTP_2 {
        response.headers_mut().insert(header::CONNECTION, http::HeaderValue::from_static("close"));
    }
    response
}

async fn route(
    gateway: &Gateway,
    head: &Parts,
    body: &mut Incoming,
    connection: &Arc<Connection>,
) -> Result<Response<Body>, Fault> {
    let (core, base) = (&gateway.core, gateway.site.base(head)?);
    let described = head.uri.path().strip_prefix(METADATA_PATH);
    let path = described.unwrap_or(head.uri.path());
    let unprefixed = path.strip_prefix(gateway.site.prefix());
    let find = |path| Endpoint::at(core, &base, path);
    let Some(endpoint) = unprefixed.and_then(find).or_else(|| find(path)) else {
        let path = unprefixed.filter(|rest| rest.starts_with('/')).unwrap_or(path);
        return match (described, path.strip_prefix(consent::PATH)) {
            (None, Some(page)) => Ok(Box::pin(consent::serve(core, page, head, body)).await),
            (None, None) if path == signals::PUSH_PATH => {
                Box::pin(push::serve(core, head, body)).await
            }
            (None, None) if path == commit::PATH => Box::pin(commit::serve(core, head, body)).await,
            (None, None) if path == KEYS_PATH => {
                let keys = core.vault.public_keys().ok_or(NOT_FOUND)?;
                Ok(document(StatusCode::OK, &json!(keys)))
            }
            _ => Err(NOT_FOUND),
        };
    };
    match (&head.method, described) {
        // A browser sends its preflight without the credential.
        (&Method::OPTIONS, _) => Ok(outlet::json(StatusCode::NO_CONTENT, Default::default())),
        (&Method::GET, Some(_)) => Ok(document(StatusCode::OK, &endpoint.metadata())),
        (_, Some(_)) => Err(Fault::MethodNotAllowed("GET")),
        (&Method::POST | &Method::GET | &Method::DELETE, None) => {
            mcp(gateway, endpoint, head, body, connection).await
        }
        (_, None) => Err(Fault::MethodNotAllowed("GET, POST, DELETE")),
    }
}

/// The stack. Each step takes what the one before it yields, so none can be skipped.
async fn mcp(
    gateway: &Gateway,
    endpoint: Endpoint<'_>,
    head: &Parts,
    body: &mut Incoming,
    connection: &Arc<Connection>,
) -> Result<Response<Body>, Fault> {
    // Authenticate and count before reading a body, so that a stranger costs no memory.
    let (caller, nesting) = match endpoint.permit(&head.headers) {
        Some(permit) => Box::pin(endpoint.nest(permit)).await?,
        None => (endpoint.authenticate(&head.headers).await?, None),
    };
    let mut admission = gateway.admit(&caller, connection)?;
    let mut message = match head.method {
        Method::POST => Some(read(head, body, gateway.core.settings.limits).await?),
        _ => None,
    };
    let id = message.as_ref().filter(|message| message.kind == Kind::Request).and_then(Message::id);
    let id = id.map(|id| id.raw().to_owned());
    let Some(destination) = endpoint.upstream.destination(&caller.identity) else {
        return Ok(Box::pin(endpoint.unserved(&caller)).await.response(id.as_deref()));
    };
    let (core, upstream) = (gateway.core.clone(), endpoint.upstream.clone());
    let mut visit = Visit {
        core,
        upstream,
        destination,
        caller,
        url: endpoint.url,
        session: None,
        nesting,
        calls_unlisted: false,
    };
    if head.method == Method::DELETE {
        return Box::pin(visit.end_session(&head.headers)).await;
    }
    let draft = async {
        let rewritten = match message.as_mut().filter(|message| visit.may_rewrite(message)) {
            Some(message) => Box::pin(visit.rewrite(&head.headers, message)).await?,
            None => Rewritten::default(),
        };
        let mut draft = visit.canonicalize(&head.headers, message.as_ref(), &rewritten)?;
        if !draft.method.ends_work() {
            admission.for_new_work()?;
            gateway.take_shares(&visit, &draft, &mut admission)?;
        }
        if draft.execution.request.terms.awaits_schema {
            Box::pin(visit.learn_schema(&head.headers, message.as_ref(), &rewritten, &mut draft))
                .await?;
        }
        visit.bind(&head.headers, message.as_ref(), &mut draft).await?;
        Ok::<_, Fault>(draft)
    };
    let draft = match draft.await {
        Ok(draft) => draft,
        Err(fault) => return Ok(fault.response(id.as_deref())),
    };
    // A hang-up cannot cut authorize, forward and release short.
    let (outlet, response) = Outlet::new(admission, headers::accepts_events(&head.headers), id);
    let call = Box::pin(call::run(visit, draft, message, outlet));
    let response = detach::until_response(&gateway.work, call, response).await;
    response.ok_or_else(|| Fault::retry(Forwarded::Unknown))
}

async fn read(head: &Parts, body: &mut Incoming, limits: Limits) -> Result<Message, Fault> {
    if !headers::has_type(&head.headers, headers::JSON)
        || head.headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity")
    {
        return Err(Fault::Http(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "send application/json, uncompressed",
        ));
    }
    if body.size_hint().lower() > limits.request_size as u64 {
        return Err(TOO_LARGE);
    }
    let mut text = Vec::new();
    let whole = async {
        while let Some(frame) = body.frame().await {
            let chunk = frame
                .map_err(|_| Fault::shape("the body broke off"))?
                .into_data()
                .unwrap_or_default();
            if text.len() + chunk.len() > limits.request_size {
                return Err(TOO_LARGE);
            }
            text.extend_from_slice(&chunk);
        }
        Ok(())
    };
    let late = Fault::Http(
        StatusCode::REQUEST_TIMEOUT,
        "the body took longer than the gateway's `body_time`",
    );
    timeout(limits.body_time, whole).await.map_err(|_| late)??;
    Ok(Message::parse(text, limits.nesting)?)
}

async fn readiness(gateway: &Gateway) -> Response<Body> {
    let problem = match () {
        () if gateway.draining.is_cancelled() => "draining",
        () if !gateway.core.journal.is_writable() => "receipts cannot be written",
        () if gateway.core.authority.store.confirm(None).await.is_err() => "the store is down",
        () if gateway.core.authority.revocations.catch_up().await.is_err() => {
            "the store's revocations cannot be read"
        }
        () => return document(StatusCode::OK, &json!({ "status": "ready" })),
    };
    document(StatusCode::SERVICE_UNAVAILABLE, &json!({ "status": problem }))
}

pub(super) fn document(status: StatusCode, document: &serde_json::Value) -> Response<Body> {
    outlet::json(status, document.to_string().into())
}
