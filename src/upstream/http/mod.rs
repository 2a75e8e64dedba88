//! Streamable HTTP. A message that the server may have acted on is never sent again.

mod cookies;
mod dispatch;
mod events;
mod exchange;
mod pool;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
pub(super) use cookies::Cookies;
pub(crate) use exchange::Exchange;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, Uri,
    header::{
        ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, HOST, LOCATION, SET_COOKIE,
        USER_AGENT,
    },
    uri::PathAndQuery,
};
use http_body_util::{BodyExt, Either, Full, combinators::UnsyncBoxBody};
pub(super) use pool::Pool;
use tower::ServiceExt;
use tower_http::decompression::Decompression;
use url::{Position, Url};

use self::{cookies::Session, dispatch::Dispatch, pool::Unanswered};
use super::{
    Credential, Failure, MessageKind, Outgoing, To,
    credentials::{Bearer, Jar},
    exchange::Wait,
    ping::Pings,
};
use crate::{
    client::{self, BoxError},
    config::Limits,
    mcp::headers,
    oauth::Challenge,
    secret::Digest,
};

/// A server allows one listener on a stream, and may not have noticed yet that the last one left.
const CONFLICT_PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(250)];
const MAX_REDIRECTS: usize = 3;
pub(super) const CUT: Failure = Failure::Broken("the connection to the server broke");

type Request = http::Request<Full<Bytes>>;
type Body = Either<pool::Body, UnsyncBoxBody<Bytes, BoxError>>;

pub(super) struct Server {
    name: Arc<str>,
    url: Uri,
    /// The gateway's and the config's, which replace a client's.
    headers: HeaderMap,
    pub(super) credential: Option<Arc<Credential>>,
    pool: Arc<Pool>,
    cookies: Cookies,
    limits: Limits,
    /// Whether the server was last found unreachable, so that an outage is logged once.
    unreachable: AtomicBool,
    foreign_answers: AtomicU64,
    pub(super) pings: Pings,
}

/// What each try at a request is made from.
struct Delivery {
    method: Method,
    path: Option<PathAndQuery>,
    headers: HeaderMap,
    body: Bytes,
    session: Option<String>,
    opens_session: bool,
}

impl Server {
    pub(super) fn new(
        url: &Url,
        configured: HeaderMap,
        credential: Option<Arc<Credential>>,
        pool: Arc<Pool>,
        cookies: Cookies,
        limits: Limits,
    ) -> Option<Self> {
        let mut headers = HeaderMap::with_capacity(12);
        headers.insert(HOST, url[Position::BeforeHost..Position::AfterPort].try_into().ok()?);
        // A compressor holds events back until its buffer is full.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.insert(USER_AGENT, HeaderValue::from_static(crate::USER_AGENT));
        headers.extend(configured);
        let (name, url) = (cookies.upstream.clone(), cookies.server.clone());
        Some(Self {
            name,
            url,
            headers,
            credential,
            pool,
            cookies,
            limits,
            unreachable: false.into(),
            foreign_answers: 0.into(),
            pings: Pings::default(),
        })
    }

    /// `own` marks one of the gateway's own messages.
    pub(super) fn send(self: &Arc<Self>, to: To<'_>, own: bool, outgoing: Outgoing) -> Exchange {
        let Outgoing { kind, mut headers, body, acts, .. } = outgoing;
        let method = match kind {
            MessageKind::Listen => Method::GET,
            MessageKind::Close => Method::DELETE,
            _ => Method::POST,
        };
        let session = to.route.server.clone();
        headers.extend(session.as_deref().and_then(Session::id).map(|id| (headers::SESSION, id)));
        for (name, value) in &to.route.headers {
            if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), value.as_bytes().try_into())
            {
                headers.append(name, value);
            }
        }
        let (in_session, opens_session) =
            (session.is_some(), matches!(kind, MessageKind::Initialize(_)));
        let path = self.url.path_and_query().cloned();
        let request = Delivery { method, path, headers, body, session, opens_session };
        let bearer = Bearer { caller: to.caller.clone(), own };
        let dispatch = Arc::new(Dispatch::new(to.caller.owner, acts));
        let response = Box::pin(self.clone().deliver(request, bearer, dispatch.clone()));
        Exchange::new(self.clone(), response, dispatch, kind, to.caller.holder, in_session)
    }

    pub(super) fn host(&self) -> &str {
        self.url.authority().map_or("", |own| own.as_str())
    }

    /// Sends `ping` for no caller, so any refusal is a sign of life. It names a session that does
    /// not exist, because some servers open one for each request that names none.
    pub(super) async fn ping(&self) -> Result<(), Failure> {
        let session = (headers::SESSION, HeaderValue::from_static("leasegate-ping"));
        let ping = Delivery {
            method: Method::POST,
            path: self.url.path_and_query().cloned(),
            headers: HeaderMap::from_iter([session]),
            body: Bytes::from_static(br#"{"jsonrpc":"2.0","id":0,"method":"ping"}"#),
            session: None,
            opens_session: false,
        };
        let send = async || {
            let dispatch = Arc::new(Dispatch::new(Digest([0; 16]), false));
            let request = self.request(&ping, &None, &Jar::default());
            self.note(self.pool.send(&self.url, request, &dispatch).await).map(|own| own.status())
        };
        let status = match send().await {
            // The server may have closed an idle connection just then.
            Err(CUT) => send().await?,
            answered => answered?,
        };
        // Some servers answer 500 to a session that they do not know.
        if matches!(status.as_u16(), 502..=504) { Err(Failure::Status(status)) } else { Ok(()) }
    }

    /// A message is sent again only after an answer which says that the server did not take it.
    async fn deliver(
        self: Arc<Self>,
        mut request: Delivery,
        bearer: Bearer,
        dispatch: Arc<Dispatch>,
    ) -> Result<Response<Body>, Failure> {
        let (mut pauses, mut redirects, mut rejected) = (CONFLICT_PAUSES.into_iter(), 0, None);
        let (is_get, mut jar) = (request.method == Method::GET, Jar::default());
        if self.cookies.may_have(request.session.as_deref()) {
            jar = Box::pin(self.cookies.load(&bearer.caller, request.session.as_deref())).await;
            dispatch.note_wait(Wait::Connection);
            if request.method == Method::DELETE {
                Box::pin(self.cookies.forget(&bearer.caller, request.session.as_deref())).await;
            }
        }
        loop {
            let mut shown = None;
            if let Some(credential) = &self.credential {
                let value = Box::pin(credential.value(&bearer, rejected.as_ref())).await?;
                shown = Some(value);
                dispatch.note_wait(Wait::Connection);
            }
            let sent = self.pool.send(&self.url, self.request(&request, &shown, &jar), &dispatch);
            let mut response = self.note(sent.await)?;
            if request.opens_session
                || (response.headers().contains_key(SET_COOKIE) && request.method != Method::DELETE)
            {
                let (caller, session) = (&bearer.caller, request.session.as_deref());
                let kept = self.cookies.keep(
                    &mut jar,
                    &mut response,
                    caller,
                    session,
                    request.path.as_ref().map_or("/", PathAndQuery::path),
                    request.opens_session,
                );
                Box::pin(kept).await;
            }
            shown.clone().and_then(|value| response.extensions_mut().insert(value));
            match response.status() {
                // A new token of the same consent would lack the same scope.
                StatusCode::UNAUTHORIZED
                    if shown.is_some()
                        && rejected.is_none()
                        && !self.lacks_scope(response.headers()) =>
                {
                    rejected = shown;
                    dispatch.note_wait(Wait::Credential);
                }
                status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
                    if let Some(credential) =
                        self.credential.as_ref().filter(|own| own.needs_consent())
                        && let challenge =
                            Challenge::of(response.headers()).unwrap_or_default()
                        && (status == StatusCode::UNAUTHORIZED || challenge.lacks_scope) =>
                {
                    return Err(Box::pin(credential.challenged(challenge)).await);
                }
                StatusCode::PROXY_AUTHENTICATION_REQUIRED if self.pool.is_forwarded(&self.url) => {
                    return self.note(Err(Unanswered::Unreachable(client::PROXY_REFUSES.into())));
                }
                StatusCode::CONFLICT if is_get && let Some(pause) = pauses.next() => {
                    tokio::time::sleep(pause).await;
                }
                status if status.is_redirection() => {
                    // After a POST, 302 and 303 may mean that it was carried out.
                    let repeats = matches!(status.as_u16(), 301 | 307 | 308) || is_get;
                    let target = self.moved_to(&request, response.headers());
                    if !repeats || redirects >= MAX_REDIRECTS {
                        return Err(Failure::Status(status));
                    }
                    let target = target.ok_or(Failure::Status(status))?;
                    (request.path, redirects) = (Some(target), redirects + 1);
                    dispatch.note_wait(Wait::Connection);
                    dispatch.was_answered();
                }
                _ if response.headers().contains_key(CONTENT_ENCODING) => {
                    return Box::pin(decompressed(response)).await;
                }
                _ => return Ok(response.map(Either::Left)),
            }
            drop(response);
            dispatch.was_not_taken();
        }
    }

    fn lacks_scope(&self, response: &HeaderMap) -> bool {
        self.credential.as_ref().is_some_and(|own| own.needs_consent())
            && Challenge::of(response).is_some_and(|challenge| challenge.lacks_scope)
    }

    fn request(&self, delivery: &Delivery, credential: &Option<HeaderValue>, jar: &Jar) -> Request {
        let mut headers = self.headers.clone();
        let accept = match delivery.method {
            Method::GET => const { HeaderValue::from_static(headers::EVENT_STREAM) },
            _ => const { HeaderValue::from_static("application/json, text/event-stream") },
        };
        headers.entry(ACCEPT).or_insert(accept);
        if delivery.method == Method::POST {
            headers
                .entry(CONTENT_TYPE)
                .or_insert(const { HeaderValue::from_static(headers::JSON) });
        }
        for (name, value) in &delivery.headers {
            // A client's is here only if `pass_headers` names it.
            if name == USER_AGENT {
                headers.remove(USER_AGENT);
            }
            headers.entry(name).or_insert_with(|| value.clone());
        }
        self.cookies.put(jar, &mut headers);
        if let Some((own, value)) = self.credential.as_ref().zip(credential.clone()) {
            headers.insert(own.header(), value);
        }
        let mut request = Request::new(Full::new(delivery.body.clone()));
        *request.method_mut() = delivery.method.clone();
        *request.uri_mut() = delivery.path.clone().map(Uri::from).unwrap_or_default();
        *request.headers_mut() = headers;
        request
    }

    fn note<T>(&self, sent: Result<T, Unanswered>) -> Result<T, Failure> {
        let unreachable = match &sent {
            Err(Unanswered::Unreachable(error)) => Some(error),
            _ => None,
        };
        if self.unreachable.load(Relaxed) != unreachable.is_some() {
            self.unreachable.store(unreachable.is_some(), Relaxed);
            match unreachable.map(|error| client::causes(&**error)) {
                Some(error) => tracing::warn!("upstream {} cannot be reached: {error}", self.name),
                None => tracing::info!("upstream {} is reachable again", self.name),
            }
        }
        sent.map_err(|error| match error {
            Unanswered::Unreachable(_) => Failure::Unreachable,
            Unanswered::Cut if self.pool.is_forwarded(&self.url) => Failure::PROXY_CUT,
            Unanswered::Cut => CUT,
            Unanswered::NotHttp1 => Failure::Broken(
                "the server's answer is not HTTP/1.1; the gateway cannot use a server that speaks \
                 only HTTP/2, or that expects https at an http URL",
            ),
        })
    }

    /// Logged ever more rarely, so that a broken server cannot fill the log.
    fn note_foreign_answer(&self) {
        let count = self.foreign_answers.fetch_add(1, Relaxed) + 1;
        if count.is_power_of_two() {
            tracing::warn!(
                "upstream {} answered another request than the one it was sent, so that connection \
                 was closed ({count} so far)",
                self.name
            );
        }
    }

    /// Only the path of a redirect is followed, so a credential never goes to another server.
    fn moved_to(&self, request: &Delivery, response: &HeaderMap) -> Option<PathAndQuery> {
        let (scheme, server) = (self.url.scheme()?, self.url.authority()?);
        let from = Url::parse(&format!("{scheme}://{server}{}", request.path.as_ref()?)).ok()?;
        let to = from.join(response.get(LOCATION)?.to_str().ok()?).ok()?;
        // A server names itself by the `Host` that it was sent, and behind a TLS terminator as http.
        let host = &to[Position::BeforeHost..Position::AfterPort];
        let own = &from[Position::BeforeHost..Position::AfterPort];
        let same = host == own || self.headers.get(HOST).is_some_and(|sent| sent == host);
        if same { to[Position::BeforePath..Position::AfterQuery].parse().ok() } else { None }
    }
}

/// Some servers compress whatever they are asked. Size limits count what comes out of this.
async fn decompressed(mut response: Response<pool::Body>) -> Result<Response<Body>, Failure> {
    if let Some(coding) = response.headers_mut().get_mut(CONTENT_ENCODING)
        && let Ok(lower) = coding.as_bytes().to_ascii_lowercase().try_into()
    {
        *coding = lower;
    }
    let mut response = Some(response);
    let once = tower::service_fn(|_| std::future::ready(response.take().ok_or(CUT)));
    let response = Decompression::new(once).oneshot(http::Request::new(())).await?;
    Ok(response.map(|body| Either::Right(body.boxed_unsync())))
}
