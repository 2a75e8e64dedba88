//! Syslog over TCP (RFC 6587) or TLS (RFC 5425), with octet counting.
//!
//! Syslog acknowledges nothing, and a write succeeds long before the receiver reads it. So messages
//! count as delivered only once the receiver has closed its side after this side's close, which it
//! does when it has read to the end.

use std::{io, sync::Arc, time::Duration};

use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, timeout, timeout_at},
};
use tokio_rustls::TlsConnector;

use crate::{
    client::{self, BoxError, Trust},
    config::{ClientTls, FileError},
};

const CONNECT_TIME: Duration = Duration::from_secs(10);
const READ_TIME: Duration = Duration::from_secs(30);
/// A connection must outlast its last write by this long. A close that was already on its way would
/// otherwise pass for a confirmation.
const QUIET_TIME: Duration = Duration::from_millis(500);
const NOT_READ: &str = "the receiver did not read to the end and close the connection within 30 s";

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(crate) struct Syslog {
    host: String,
    port: u16,
    tls: Option<TlsConnector>,
    /// The connection, and when it was last written to.
    open: Option<(Box<dyn Stream>, Instant)>,
}

impl Syslog {
    pub(super) fn new(host: &str, port: u16, tls: Option<&ClientTls>) -> Result<Self, FileError> {
        let tls = tls.map(|files| client::tls_config(Trust::of(files, true), files)).transpose()?;
        let (host, tls) = (host.trim_matches(['[', ']']), tls.map(|own| Arc::new(own).into()));
        Ok(Self { host: host.into(), port, tls, open: None })
    }

    /// After an error, all that is not confirmed must be sent again.
    pub(super) async fn send(&mut self, messages: &[&str]) -> Result<(), BoxError> {
        let mut stream = match self.open.take() {
            Some((stream, _)) => stream,
            None => self.connect().await?,
        };
        let frames = String::from_iter(messages.iter().map(|own| format!("{} {own}", own.len())));
        let write = async {
            stream.write_all(frames.as_bytes()).await?;
            stream.flush().await
        };
        timeout(READ_TIME, write).await.or(Err(NOT_READ))??;
        self.open = Some((stream, Instant::now()));
        Ok(())
    }

    pub(super) async fn confirm(&mut self) -> Result<(), BoxError> {
        let Some((mut stream, written)) = self.open.take() else { return Ok(()) };
        // Even when that time has passed, the runtime needs a moment to hear of a close.
        let quiet_until = (written + QUIET_TIME).max(Instant::now() + QUIET_TIME / 10);
        if let Ok(ended) = timeout_at(quiet_until, end_of(&mut stream)).await {
            ended?;
            return Err("the receiver closed the connection, so it may not have read all".into());
        }
        let close = async {
            stream.shutdown().await?;
            end_of(&mut stream).await
        };
        Ok(timeout(READ_TIME, close).await.or(Err(NOT_READ))??)
    }

    pub(super) async fn try_out(mut self) -> Result<(), BoxError> {
        self.send(&[]).await?;
        self.confirm().await
    }

    async fn connect(&self) -> Result<Box<dyn Stream>, BoxError> {
        let connect = async {
            let tcp = TcpStream::connect((&*self.host, self.port)).await?;
            tcp.set_nodelay(true)?;
            Ok(match &self.tls {
                Some(tls) => {
                    Box::new(tls.connect(ServerName::try_from(self.host.clone())?, tcp).await?)
                }
                None => Box::new(tcp) as Box<dyn Stream>,
            })
        };
        timeout(CONNECT_TIME, connect).await.or(Err("no connection within 10 s"))?
    }
}

/// Many receivers end TLS without its closing message. One that leaves data unread resets the
/// connection, which is an error.
async fn end_of(stream: &mut Box<dyn Stream>) -> io::Result<()> {
    loop {
        match stream.read(&mut [0; 1024]).await {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            read => _ = read?,
        }
    }
}
