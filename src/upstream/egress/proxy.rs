//! One request to the proxy: `CONNECT`, or plain HTTP with an absolute URL.

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{Either, Full};
use hyper::{body::Incoming, client, server, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite, copy_bidirectional},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
    time::timeout,
};
use url::Host;

use super::{Pass, Proxy, pass::Hold, rules::Target};
use crate::{
    config::{HostRule, host_of},
    lease::Verdict,
};

/// Resolving a name gets this long, and so does connecting to each of its addresses.
const CONNECT_TIME: Duration = Duration::from_secs(5);
const MAX_ADDRESSES: usize = 4;
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "upgrade",
];

type Body = Either<Incoming, Full<Bytes>>;

/// The program reads this text, and may pass it on to its caller.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Refused(pub(super) StatusCode, &'static str);

const UNKNOWN: Refused =
    Refused(StatusCode::PROXY_AUTHENTICATION_REQUIRED, "use the credentials in HTTP_PROXY");
const MALFORMED: Refused =
    Refused(StatusCode::BAD_REQUEST, "send CONNECT HOST:PORT, or a request for an http:// URL");
const UNLISTED: Refused =
    Refused(StatusCode::FORBIDDEN, "this destination is not in `egress` or `egress_always`");
pub(super) const PRIVATE: Refused = Refused(
    StatusCode::FORBIDDEN,
    "this name resolves to an address that is not in `egress_private`",
);
const NO_WORK: Refused =
    Refused(StatusCode::FORBIDDEN, "this process has no running call or task that may connect");
const UNDECIDED: Refused =
    Refused(StatusCode::SERVICE_UNAVAILABLE, "not decided: try again shortly");
const TOO_MANY: Refused =
    Refused(StatusCode::TOO_MANY_REQUESTS, "a process may have at most 512 connections");
const UNREACHABLE: Refused = Refused(StatusCode::BAD_GATEWAY, "the destination cannot be reached");

pub(super) async fn converse(
    proxy: Arc<Proxy>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    slot: OwnedSemaphorePermit,
) {
    let slot = Arc::new(slot);
    let service = service_fn(|request| async {
        Ok::<_, Infallible>(
            answer(&proxy, request, slot.clone()).await.unwrap_or_else(Refused::response),
        )
    });
    let mut builder = server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).preserve_header_case(true).auto_date_header(false);
    _ = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}

async fn answer(
    proxy: &Proxy,
    mut request: Request<Incoming>,
    slot: Arc<OwnedSemaphorePermit>,
) -> Result<Response<Body>, Refused> {
    let credentials = request.headers().get(header::PROXY_AUTHORIZATION);
    let pass = credentials.and_then(|value| proxy.pass_for(value.to_str().ok()?)).ok_or(UNKNOWN)?;
    let (uri, tunnel) = (request.uri().clone(), request.method() == Method::CONNECT);
    let authority = uri.authority().filter(|a| !a.as_str().contains('@')).ok_or(MALFORMED)?;
    let port = match (tunnel, uri.scheme_str()) {
        (true, None) => authority.port_u16(),
        (false, Some("http")) => authority.port_u16().or(Some(80)),
        _ => None,
    };
    let (host, port) = host_of(authority.host()).zip(port).ok_or(MALFORMED)?;
    let (mut stream, hold, target) = connect(proxy, &pass, &host, port).await?;
    let barred = barred(proxy, target);
    if tunnel {
        tokio::spawn(async move {
            let carry = async {
                let mut inner = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
                copy_bidirectional(&mut inner, &mut stream).await.ok()
            };
            until_cut(&hold, barred, carry).await;
            drop((stream, hold, slot));
        });
        return Ok(Response::new(Either::Right(Full::default())));
    }
    let mut builder = client::conn::http1::Builder::new();
    let handshake = builder.preserve_header_case(true).handshake(TokioIo::new(stream)).await;
    let (mut sender, connection) = handshake.or(Err(UNREACHABLE))?;
    tokio::spawn(async move {
        until_cut(&hold, barred, connection).await;
        drop(hold);
    });
    strip(request.headers_mut());
    // The server is told the name that was decided on, whatever `Host` the program wrote.
    let name = if port == 80 { host.to_string() } else { format!("{host}:{port}") };
    request.headers_mut().insert(header::HOST, name.try_into().or(Err(MALFORMED))?);
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    *request.uri_mut() = format!("{}{query}", uri.path()).parse().or(Err(MALFORMED))?;
    let mut response = sender.send_request(request).await.or(Err(UNREACHABLE))?;
    strip(response.headers_mut());
    Ok(response.map(Either::Left))
}

/// Returns once the rules no longer allow `target`, which a reload may just have brought about.
fn barred(proxy: &Proxy, target: Target) -> impl Future<Output = ()> + use<> {
    let mut rules = proxy.rules.subscribe();
    async move { _ = rules.wait_for(|rules| !rules.allow(&target)).await }
}

async fn until_cut(hold: &Hold, barred: impl Future<Output = ()>, carry: impl Future) {
    tokio::select! {
        biased;
        () = barred => {}
        _ = hold.cut.run_until_cancelled(carry) => {}
    }
}

async fn connect(
    proxy: &Proxy,
    pass: &Pass,
    host: &Host,
    port: u16,
) -> Result<(TcpStream, Hold, Target), Refused> {
    let rules = proxy.rules.borrow().clone();
    let listed = |rules: &[HostRule]| rules.iter().any(|rule| rule.matches(host, port));
    let is_gateway = rules.is_gateway(host, port);
    let for_work = pass.is_closed() || !(is_gateway || listed(&rules.egress.always));
    let hold = pass.hold(for_work).ok_or(TOO_MANY)?;
    // Looking a name up sends it out, so that too takes running work.
    let addresses = if for_work && !listed(&rules.egress.for_work) {
        Err(UNLISTED)
    } else if for_work && !pass.has_work() {
        Err(NO_WORK)
    } else {
        let lookup = vetted_addresses(proxy, host, is_gateway);
        hold.cut.run_until_cancelled(lookup).await.unwrap_or(Err(NO_WORK))
    };
    let is_barred = matches!(addresses, Err(UNLISTED | PRIVATE));
    if is_barred {
        tracing::debug!("upstream {}: a connection to {host}:{port} is refused", proxy.upstream);
    }
    if for_work {
        let destination = format!("{host}:{port}");
        let decided = pass.decide(&destination, !is_barred);
        // A refusal is put on record, though its connection be cut already.
        let decided = if addresses.is_ok() {
            hold.cut.run_until_cancelled(decided).await.ok_or(NO_WORK)?
        } else {
            drop(hold);
            drop(decided.await);
            return Err(addresses.err().unwrap_or(NO_WORK));
        };
        drop(decided.map_err(|r| if r.verdict == Verdict::Retry { UNDECIDED } else { NO_WORK })?);
    }
    for address in addresses?.into_iter().take(MAX_ADDRESSES) {
        let connect = timeout(CONNECT_TIME, TcpStream::connect(SocketAddr::new(address, port)));
        if let Ok(Ok(stream)) = hold.cut.run_until_cancelled(connect).await.ok_or(NO_WORK)? {
            _ = stream.set_nodelay(true);
            return Ok((stream, hold, Target { host: host.clone(), port, address, for_work }));
        }
    }
    Err(UNREACHABLE)
}

/// One lookup gives the addresses that are checked and then connected to. An address that is
/// itself listed needs no further leave.
pub(super) async fn vetted_addresses(
    proxy: &Proxy,
    host: &Host,
    any: bool,
) -> Result<Vec<IpAddr>, Refused> {
    let mut addresses = match host {
        Host::Ipv4(address) => return Ok(vec![(*address).into()]),
        Host::Ipv6(address) => return Ok(vec![(*address).into()]),
        Host::Domain(name) => {
            let found = timeout(CONNECT_TIME, (proxy.resolver)(name.clone())).await;
            found.ok().and_then(Result::ok).ok_or(UNREACHABLE)?
        }
    };
    let rules = proxy.rules.borrow().clone();
    addresses.retain(|address| any || rules.may_resolve_to(*address));
    if addresses.is_empty() { Err(PRIVATE) } else { Ok(addresses) }
}

impl Refused {
    fn response(self) -> Response<Body> {
        let mut response = Response::new(Either::Right(format!("leasegate: {}\n", self.1).into()));
        *response.status_mut() = self.0;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        if self == UNKNOWN {
            let challenge = HeaderValue::from_static(r#"Basic realm="leasegate""#);
            headers.insert(header::PROXY_AUTHENTICATE, challenge);
        }
        response
    }
}

fn strip(headers: &mut HeaderMap) {
    let lines = headers.get_all(header::CONNECTION).iter().filter_map(|line| line.to_str().ok());
    let named: Vec<_> =
        lines.flat_map(|line| line.split(',')).map(|n| n.trim().to_owned()).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}
