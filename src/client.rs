//! The HTTP client for issuers, engines and the admin port, and the connector that upstreams share.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs};

use crate::{
    config::{ClientTls, FileError},
    pem,
};

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// Node and uvicorn close a connection that idles for 5 s. A call that meets that close may or
/// may not have been read, so connections are given up first.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(4);
const TCP_KEEP_ALIVE: Duration = Duration::from_secs(60);

/// It sends a request again only if it never began to write it.
pub(crate) type Client = legacy::Client<Connector, Full<Bytes>>;

pub(crate) type Connector = HttpsConnector<HttpConnector>;
pub(crate) type Stream = MaybeHttpsStream<TokioIo<tokio::net::TcpStream>>;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Which certificate authorities a client trusts.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Trust {
    /// The client trusts only a configured `ca`. Loading the system's takes longer than the rest of
    /// start-up.
    Configured,
    SystemToo,
}

impl Trust {
    /// A configured `ca` replaces the system's.
    pub(crate) fn of(files: &ClientTls, is_https: bool) -> Self {
        if files.ca.is_none() && is_https { Self::SystemToo } else { Self::Configured }
    }
}

pub(crate) fn client(trust: Trust, files: &ClientTls) -> Result<Client, FileError> {
    Ok(legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIME)
        .build(connector(trust, files)?))
}

pub(crate) fn connector(trust: Trust, files: &ClientTls) -> Result<Connector, FileError> {
    static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Arc::new(roots)
    });
    let mut roots = match trust {
        Trust::Configured => Arc::new(RootCertStore::empty()),
        Trust::SystemToo => SYSTEM_ROOTS.clone(),
    };
    if let Some(file) = &files.ca {
        for certificate in pem::certificates(file)? {
            Arc::make_mut(&mut roots).add(certificate).map_err(|e| FileError::new(file, e))?;
        }
    }
    #[expect(clippy::expect_used, reason = "the built-in provider has the default versions")]
    let tls = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("TLS 1.2 and 1.3 are built in")
        .with_root_certificates(roots);
    let tls = match files.cert.as_ref().zip(files.key.as_ref()) {
        Some((cert, key)) => tls
            .with_client_auth_cert(pem::certificates(cert)?, pem::key(key)?)
            .map_err(|error| pem::unfit_key(key, &error))?,
        None => tls.with_no_client_auth(),
    };
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIME));
    tcp.set_keepalive(Some(TCP_KEEP_ALIVE));
    // HTTP/1.1 alone: on a shared HTTP/2 connection, one slow reader would hold up the others.
    let builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    Ok(builder.enable_http1().wrap_connector(tcp))
}

pub(crate) fn client_for(url: &http::Uri, files: &ClientTls) -> Result<Client, FileError> {
    client(Trust::of(files, url.scheme_str() == Some("https")), files)
}

/// Sends `request` and reads an answer of at most `limit` bytes.
pub(crate) async fn fetch(
    client: &Client,
    request: http::Request<Full<Bytes>>,
    limit: usize,
) -> Result<http::Response<Bytes>, BoxError> {
    let (head, body) = client.request(request).await.map_err(|error| causes(&error))?.into_parts();
    Ok(http::Response::from_parts(head, Limited::new(body, limit).collect().await?.to_bytes()))
}

/// An error with its causes, since hyper's own text says little.
pub(crate) fn causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
