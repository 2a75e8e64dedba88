//! Connections to a destination's servers, each driven by the call that uses it.
//!
//! hyper-util's pool gives every connection a task, and a call then pays for two hand-overs each way.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, Once, Weak},
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Response, Uri};
use http_body::{Frame, SizeHint};
use http_body_util::Full;
use hyper::{body::Incoming, client::conn::http1};
use parking_lot::Mutex;
use tokio::{sync::SemaphorePermit, task::coop::unconstrained, time::Instant};
use tower::ServiceExt;

use super::{Request, dispatch::Dispatch};
use crate::{
    client::{BoxError, Connector, IDLE_TIME, Stream, causes},
    fair::descriptors,
    secret::Digest,
    upstream::exchange::Wait,
};

/// Bounds the head of a response, and what a large one holds beside itself.
const MAX_BUFFER_BYTES: usize = 128 << 10;
const REAP_EVERY: Duration = Duration::from_secs(1);
/// A server that sends a response too many does so soon. Until then, the connection is kept for
/// its last owner, who alone can then be handed that response.
const RESERVED_TIME: Duration = Duration::from_secs(1);
/// With this many idle connections, the one that has been silent longest is shared at once.
const MAX_RESERVED: usize = 1024;

pub(in crate::upstream) struct Pool {
    connector: Connector,
    /// The idle connections, in the order in which they came back.
    idle: Mutex<Vec<Idle>>,
    reaper: Once,
}

struct Idle {
    connection: Box<Connection>,
    owner: Digest,
    /// When its last response began, which is before the server began to count.
    answered: Instant,
    since: Instant,
    _descriptor: SemaphorePermit<'static>,
}

pub(super) enum Unanswered {
    /// Nothing was sent.
    Unreachable(BoxError),
    Cut,
    NotHttp1,
}

pub(super) struct Body {
    /// Dropped first, so that hyper skips what is left of it.
    incoming: Incoming,
    lent: Lent,
}

struct Connection {
    server: Uri,
    idle_time: Duration,
    sender: http1::SendRequest<Full<Bytes>>,
    /// This is `None` once the connection has closed.
    driver: Option<http1::Connection<Stream, Full<Bytes>>>,
}

/// Gives a connection back, if its response is over and was the right one.
struct Lent {
    connection: Option<Box<Connection>>,
    answered: Instant,
    pool: Arc<Pool>,
    dispatch: Arc<Dispatch>,
}

impl Pool {
    pub(in crate::upstream) fn new(connector: Connector) -> Arc<Self> {
        Arc::new(Self { connector, idle: Mutex::default(), reaper: Once::new() })
    }

    pub(super) fn is_forwarded(&self, server: &Uri) -> bool {
        self.connector.forwarding_headers(server).is_some()
    }

    /// Takes another connection only if hyper never began to write `request`.
    pub(super) async fn send(
        self: &Arc<Self>,
        server: &Uri,
        mut request: Request,
        dispatch: &Arc<Dispatch>,
    ) -> Result<Response<Body>, Unanswered> {
        if let Some(for_proxy) = self.connector.forwarding_headers(server) {
            let mut url = server.clone().into_parts();
            url.path_and_query = request.uri().path_and_query().cloned();
            *request.uri_mut() = url.try_into().map_err(|_| Unanswered::Cut)?;
            request.headers_mut().extend(for_proxy);
        }
        loop {
            let (mut connection, is_new) = match self.take(server, dispatch.owner) {
                Some(connection) => (connection, false),
                None => {
                    dispatch.note_wait(Wait::Connection);
                    (Box::pin(self.open(server)).await.map_err(Unanswered::Unreachable)?, true)
                }
            };
            if !dispatch.begin_try().await {
                return Err(Unanswered::Cut);
            }
            let mut answer = pin!(connection.sender.try_send_request(request));
            let answer = poll_fn(|context| {
                connection.drive(context);
                at_once(|context| answer.as_mut().poll(context))
            });
            request = match answer.await {
                Ok(response) => {
                    if is_new {
                        connection.idle_time = idle_time(response.headers());
                    }
                    let (connection, answered) = (Some(connection), Instant::now());
                    let lent = Lent {
                        connection,
                        answered,
                        pool: self.clone(),
                        dispatch: dispatch.clone(),
                    };
                    return Ok(response.map(|incoming| Body { incoming, lent }));
                }
                Err(mut error) => match error.take_message() {
                    Some(unsent) if !is_new => unsent,
                    _ if is_another_protocol(error.error()) => return Err(Unanswered::NotHttp1),
                    _ => return Err(Unanswered::Cut),
                },
            };
            dispatch.was_not_taken();
        }
    }

    /// The owner's own connection, or else one that has long been silent.
    fn take(&self, server: &Uri, owner: Digest) -> Option<Box<Connection>> {
        let mut idle = self.idle.lock();
        let is_fit =
            |idle: &Idle| address(&idle.connection.server) == address(server) && !idle.is_old();
        let own = idle.iter().rposition(|idle| idle.owner == owner && is_fit(idle));
        let is_crowded = idle.len() >= MAX_RESERVED;
        let is_free = |idle: &Idle| is_crowded || idle.since.elapsed() >= RESERVED_TIME;
        let found = own.or_else(|| idle.iter().position(|idle| is_fit(idle) && is_free(idle)))?;
        Some(idle.remove(found).connection)
    }

    async fn open(self: &Arc<Self>, server: &Uri) -> Result<Box<Connection>, BoxError> {
        self.reaper.call_once(|| _ = tokio::spawn(reap(Arc::downgrade(self))));
        let stream = self.connector.clone().oneshot(server.clone()).await?;
        let mut builder = http1::Builder::new();
        builder.max_buf_size(MAX_BUFFER_BYTES).allow_obsolete_multiline_headers_in_responses(true);
        let (sender, driver) = builder.handshake(stream).await?;
        Ok(Box::new(Connection {
            server: server.clone(),
            idle_time: IDLE_TIME,
            sender,
            driver: Some(driver),
        }))
    }
}

impl Idle {
    fn is_old(&self) -> bool {
        self.answered.elapsed() >= self.connection.idle_time
    }
}

impl Connection {
    /// An error reaches the response or its body.
    fn drive(&mut self, context: &mut Context<'_>) {
        self.driver.take_if(|driver| Pin::new(driver).poll(context).is_ready());
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take() else { return };
        if !self.dispatch.is_answered() {
            return;
        }
        // This also makes it forget the call's waker.
        _ = at_once(|context| {
            connection.drive(context);
            Poll::Ready(())
        });
        if connection.sender.is_ready()
            && let Some(_descriptor) = descriptors::spare()
        {
            let (owner, answered, since) = (self.dispatch.owner, self.answered, Instant::now());
            self.pool.idle.lock().push(Idle { connection, owner, answered, since, _descriptor });
        }
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { incoming, lent } = self.get_mut();
        let mut next = || at_once(|context| Pin::new(&mut *incoming).poll_frame(context));
        if let ready @ Poll::Ready(_) = next() {
            return ready;
        }
        lent.connection.iter_mut().for_each(|connection| connection.drive(context));
        next()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}

/// For what only driving the connection can make ready, and so needs no waker. Tokio's budget
/// would put it off with a wake-up that nobody hears.
fn at_once<T>(poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
    pin!(unconstrained(poll_fn(poll))).poll(&mut Context::from_waker(Waker::noop()))
}

/// An HTTP/2 server greets first, which hyper has no test for if the request was not yet written.
fn is_another_protocol(error: &hyper::Error) -> bool {
    let spoke_first = || causes(error).contains("unexpected message");
    (error.is_parse() && !error.is_parse_too_large()) || spoke_first()
}

/// A server may say that it closes an idle connection sooner than most do.
fn idle_time(response: &HeaderMap) -> Duration {
    let text = response.get("keep-alive").and_then(|own| own.to_str().ok()).unwrap_or_default();
    let seconds =
        text.split(',').find_map(|part| part.trim().strip_prefix("timeout=")?.parse().ok());
    seconds.map_or(IDLE_TIME, |own: u64| Duration::from_secs(own.saturating_sub(1)).min(IDLE_TIME))
}

fn address(server: &Uri) -> (Option<&str>, Option<&str>) {
    (server.scheme_str(), server.authority().map(|own| own.as_str()))
}

async fn reap(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(REAP_EVERY).await;
        let Some(pool) = pool.upgrade() else { return };
        let mut idle = pool.idle.lock();
        let closed: Vec<_> = idle.extract_if(.., |idle| idle.is_old()).collect();
        drop((idle, closed));
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;
    use tokio::{
        io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
        net::{TcpListener, TcpStream},
    };

    use super::*;
    use crate::client::Trust;

    const WHOLE: &str = "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi";

    struct Server(TcpListener, Uri);

    impl Server {
        async fn new() -> Self {
            let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}/", socket.local_addr().unwrap());
            Self(socket, url.parse().unwrap())
        }

        /// Takes the request on `known`, or else on a new connection.
        async fn call(
            &self,
            pool: &Arc<Pool>,
            known: Option<TcpStream>,
            answer: &str,
        ) -> (Body, TcpStream) {
            let serve = async {
                let mut stream = match known {
                    Some(stream) => stream,
                    None => self.0.accept().await.unwrap().0,
                };
                let mut lines = BufReader::new(&mut stream).lines();
                while !lines.next_line().await.unwrap().unwrap().is_empty() {}
                stream.write_all(answer.as_bytes()).await.unwrap();
                stream
            };
            let dispatch = dispatch();
            let both =
                async { tokio::join!(pool.send(&self.1, Request::default(), &dispatch), serve) };
            let (response, stream) = tokio::time::timeout(IDLE_TIME, both).await.unwrap();
            dispatch.was_answered();
            (response.ok().unwrap().into_body(), stream)
        }
    }

    const OWNER: Digest = Digest([1; 16]);

    fn dispatch() -> Arc<Dispatch> {
        Arc::new(Dispatch::new(OWNER, false))
    }

    fn pool() -> Arc<Pool> {
        Pool::new(
            Connector::new(Trust::Configured, &Default::default(), &Default::default()).unwrap(),
        )
    }

    #[tokio::test]
    async fn a_connection_serves_its_own_server_again_until_it_closes() {
        let (pool, one, other) = (pool(), Server::new().await, Server::new().await);
        // More chunks than Tokio lets a task take in one turn.
        let chunks = "1\r\na\r\n".repeat(1000);
        let chunked =
            format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{chunks}0\r\n\r\n");
        let (body, stream) = one.call(&pool, None, &chunked).await;
        assert_eq!(body.collect().await.unwrap().to_bytes().len(), 1000);
        let kept = other.call(&pool, None, WHOLE).await.1;
        let mut stream = one.call(&pool, Some(stream), WHOLE).await.1;
        stream.shutdown().await.unwrap();
        // A round trip, in which Tokio hears of the close.
        other.call(&pool, Some(kept), WHOLE).await;
        let (body, _) = one.call(&pool, None, WHOLE).await;
        assert_eq!(body.collect().await.unwrap().to_bytes(), "hi");
    }

    #[tokio::test]
    async fn the_rest_of_one_response_is_never_another_calls() {
        let (pool, server) = (pool(), Server::new().await);
        let mut stream = server.call(&pool, None, WHOLE.trim_end_matches('i')).await.1;
        assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
        let mut stream = server.call(&pool, None, &WHOLE.repeat(2)).await.1;
        let (body, _) = server.call(&pool, None, "HTTP/1.1 204 No Content\r\n\r\n").await;
        assert_eq!(body.collect().await.unwrap().to_bytes(), "");
        assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
    }

    #[tokio::test]
    async fn a_recalled_message_is_not_written() {
        let (pool, server, dispatch) = (pool(), Server::new().await, dispatch());
        let mut stream = server.call(&pool, None, WHOLE).await.1;
        assert!(dispatch.recall());
        let late = pool.send(&server.1, Request::default(), &dispatch);
        assert!(tokio::time::timeout(IDLE_TIME, late).await.unwrap().is_err());
        assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
    }

    #[tokio::test]
    async fn a_connection_ages_while_its_response_is_held() {
        let (pool, server) = (pool(), Server::new().await);
        let (body, _stream) = server.call(&pool, None, WHOLE).await;
        tokio::time::pause();
        tokio::time::advance(IDLE_TIME).await;
        drop(body);
        assert_eq!(pool.idle.lock().len(), 1);
        assert!(pool.take(&server.1, OWNER).is_none());
    }

    #[tokio::test]
    async fn a_connection_is_given_up_before_its_server_says_it_will_be() {
        for (header, is_kept) in [("Keep-Alive: timeout=2, max=9", false), ("Old: a\r\n b", true)] {
            let (pool, server) = (pool(), Server::new().await);
            let answer = WHOLE.replacen("\r\n", &format!("\r\n{header}\r\n"), 1);
            let _stream = server.call(&pool, None, &answer).await.1;
            tokio::time::pause();
            tokio::time::advance(Duration::from_secs(1)).await;
            assert_eq!(pool.take(&server.1, OWNER).is_some(), is_kept);
            tokio::time::resume();
        }
    }

    #[tokio::test]
    async fn another_owner_gets_a_connection_only_once_it_has_been_silent() {
        let (pool, server, other) = (pool(), Server::new().await, Digest([2; 16]));
        let (body, _stream) = server.call(&pool, None, WHOLE).await;
        tokio::time::pause();
        drop(body);
        assert!(pool.take(&server.1, other).is_none());
        tokio::time::advance(RESERVED_TIME).await;
        assert!(pool.take(&server.1, other).is_some());
    }

    #[tokio::test]
    async fn an_idle_connection_is_closed() {
        let (pool, server) = (pool(), Server::new().await);
        let mut stream = server.call(&pool, None, WHOLE).await.1;
        assert_eq!(pool.idle.lock().len(), 1);
        tokio::time::pause();
        assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
    }
}
