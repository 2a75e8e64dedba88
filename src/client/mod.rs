//! The HTTP client for issuers, engines and the admin port, and the connector that upstreams share.

mod connector;
mod trust;

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header::RETRY_AFTER};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};

pub(crate) use self::{
    connector::{Connector, Stream},
    trust::{Trust, config as tls_config, with_advice},
};
use crate::config::{ClientTls, FileError, Proxy};

/// Node and uvicorn close a connection that idles for 5 s. A call that meets that close may or
/// may not have been read, so connections are given up first.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(366 * 24 * 3600);

pub(crate) const PROXY_REFUSES: &str =
    "the proxy wants a user and password; write them in its URL, as http://USER:PASSWORD@HOST:PORT";

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// It sends a request again only if it never began to write it.
#[derive(Clone)]
pub(crate) struct Client {
    pooled: legacy::Client<Connector, Full<Bytes>>,
    connector: Connector,
}

pub(crate) fn client(trust: Trust, files: &ClientTls, proxy: &Proxy) -> Result<Client, FileError> {
    let connector = Connector::new(trust, files, proxy)?;
    let pooled = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIME)
        .build(connector.clone());
    Ok(Client { pooled, connector })
}

pub(crate) fn client_for(
    url: &http::Uri,
    files: &ClientTls,
    proxy: &Proxy,
) -> Result<Client, FileError> {
    client(Trust::of(files, url.scheme_str() == Some("https")), files, proxy)
}

/// Sends `request`, and returns its answer with the body unread.
pub(crate) async fn open(
    client: &Client,
    mut request: http::Request<Full<Bytes>>,
) -> Result<http::Response<hyper::body::Incoming>, BoxError> {
    let for_proxy = client.connector.forwarding_headers(request.uri());
    request.headers_mut().extend(for_proxy.unwrap_or_default());
    let response = client.pooled.request(request).await.map_err(|error| causes(&error))?;
    match response.status() {
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => Err(PROXY_REFUSES.into()),
        _ => Ok(response),
    }
}

/// Sends `request` and reads an answer of at most `limit` bytes.
pub(crate) async fn fetch(
    client: &Client,
    request: http::Request<Full<Bytes>>,
    limit: usize,
) -> Result<http::Response<Bytes>, BoxError> {
    let (head, body) = open(client, request).await?.into_parts();
    Ok(http::Response::from_parts(head, Limited::new(body, limit).collect().await?.to_bytes()))
}

/// The pause that a response asks for, in seconds or until a date.
pub(crate) fn retry_after(response: &HeaderMap) -> Option<Duration> {
    let text = response.get(RETRY_AFTER)?.to_str().ok()?;
    let until_date = || {
        let left = httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now());
        Some(left.map_or(0, |left| left.as_secs() + 1))
    };
    // Some servers give a fraction.
    let seconds = text.parse().ok().map(|seconds: f64| seconds.ceil() as u64);
    Some(Duration::from_secs(seconds.or_else(until_date)?).min(LONGEST_PAUSE))
}

/// An error with its causes, since hyper's own text says little.
pub(crate) fn causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    with_advice(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}
