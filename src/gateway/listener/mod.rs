//! Accepting connections: TLS, HTTP/1.1 and HTTP/2, and the limits that need no caller.

mod connections;
mod socket;
mod stall;

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderValue, Request, Response, Version, header::CONNECTION};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use rustls::{ServerConfig, crypto::aws_lc_rs};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::stall::Impatient;
use crate::{
    config::{FileError, Limits, Tls},
    pem,
};
pub(crate) use connections::{Connection, Connections};
pub(crate) use socket::bind;

/// This has room for a token with hundreds of groups, beside the gateway's handles.
const MAX_HEADER_BYTES: u32 = 64 << 10;
/// A request that waits for memory holds its stream's window. The connection's has room for many
/// of those, so that they hold up no other request.
const STREAM_WINDOW_BYTES: u32 = 128 << 10;
const WINDOW_BYTES: u32 = 512 * STREAM_WINDOW_BYTES;
/// A closing connection may take this long to send what it still has.
const FLUSH_TIME: Duration = Duration::from_secs(600);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// A drain closes a connection that has been idle for this long. Closing a busier one could cross
/// its next request, which a balancer cannot send again, so that is told to close in an answer.
const LAST_CALL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct Listener {
    /// It is read for each connection, since a reload replaces it.
    pub(crate) tls: Arc<ArcSwapOption<ServerConfig>>,
    pub(crate) limits: Limits,
    pub(crate) connections: Arc<Connections>,
    pub(crate) draining: CancellationToken,
    pub(crate) work: TaskTracker,
}

pub(crate) fn tls(files: &Tls) -> Result<Arc<ServerConfig>, FileError> {
    let (chain, key) = (pem::certificates(&files.cert)?, pem::key(&files.key)?);
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    let mut config = config.map_err(|error| pem::unfit_pair(&files.cert, &files.key, &error))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}

impl Listener {
    /// Returns soon after draining begins.
    pub(crate) async fn serve<H, F, B>(self, socket: TcpListener, handler: H)
    where
        H: Fn(Request<Incoming>, Arc<Connection>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response<B>> + Send + 'static,
        B: http_body::Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
    {
        // A drain waits for the last connections to be accepted.
        let _accepting = self.work.token();
        while let Some(accepted) = self.draining.run_until_cancelled(socket.accept()).await {
            match accepted {
                Ok(accepted) => self.take(accepted, handler.clone()).await,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        socket::ignore_new_connections(&socket);
        let last = async {
            while let Ok(Ok(accepted)) = timeout(socket::HANDSHAKE_TIME, socket.accept()).await {
                self.take(accepted, handler.clone()).await;
            }
        };
        _ = timeout(LAST_CALL, last).await;
    }

    async fn take<H, F, B>(&self, (stream, peer): (TcpStream, SocketAddr), handler: H)
    where
        H: Fn(Request<Incoming>, Arc<Connection>) -> F + Send + Sync + 'static,
        F: Future<Output = Response<B>> + Send + 'static,
        B: http_body::Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
    {
        let Some(slot) = self.connections.make_room().await else { return };
        _ = stream.set_nodelay(true);
        let (listener, connection) = (self.clone(), self.connections.add(peer.ip()));
        let stream = Impatient::new(stream, self.limits.write_time);
        self.work.spawn(async move {
            let _slot = slot;
            let Some(tls) = listener.tls.load_full().map(TlsAcceptor::from) else {
                return listener.converse(stream, connection, handler).await;
            };
            let secured = tokio::select! {
                secured = Box::pin(timeout(listener.limits.header_time, tls.accept(stream))) => secured,
                () = connection.must_give_way.notified() => return,
            };
            if let Ok(Ok(stream)) = secured {
                Box::pin(listener.converse(stream, connection, handler)).await;
            }
        });
    }

    async fn converse<F, B>(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        connection: Arc<Connection>,
        handler: impl Fn(Request<Incoming>, Arc<Connection>) -> F,
    ) where
        F: Future<Output = Response<B>> + Send + 'static,
        B: http_body::Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
    {
        let is_last = Arc::new(AtomicBool::new(false));
        let service = service_fn(|request: Request<Incoming>| {
            connection.requests.fetch_add(1, Relaxed);
            connection.is_http2.store(request.version() == Version::HTTP_2, Relaxed);
            let is_last = is_last.clone();
            handler(request, connection.clone()).map(move |mut response| {
                if is_last.load(Relaxed) {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response)
            })
        });
        let builder = self.builder();
        let mut served = pin!(builder.serve_connection(TokioIo::new(stream), service));
        let drained = async {
            self.draining.child_token().cancelled_owned().await;
            // HTTP/2 has its own way to close without crossing a request.
            if !connection.is_http2.load(Relaxed) {
                is_last.store(true, Relaxed);
                connection.left_idle(LAST_CALL).await;
            }
        };
        tokio::select! {
            biased;
            _ = &mut served => return,
            // hyper times neither the first bytes, which tell the versions apart, nor an idle HTTP/2 peer.
            () = connection.left_idle(self.limits.header_time) => {}
            () = drained => {}
            () = connection.must_give_way.notified() => {
                if connection.caller.lock().is_none() {
                    return;
                }
            }
        }
        if connection.requests.load(Relaxed) > 0 {
            served.as_mut().graceful_shutdown();
            let gives_way = connection.must_give_way.notified();
            tokio::select! { _ = timeout(FLUSH_TIME, served) => {}, () = gives_way => {} }
        }
    }

    fn builder(&self) -> auto::Builder<TokioExecutor> {
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(self.limits.header_time)
            .max_buf_size(4 * MAX_HEADER_BYTES as usize);
        builder
            .http2()
            .timer(TokioTimer::new())
            .max_header_list_size(MAX_HEADER_BYTES)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_concurrent_streams(1024);
        builder
    }
}
