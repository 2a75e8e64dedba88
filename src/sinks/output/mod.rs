//! The ways in which messages leave.

mod file;
mod http;
mod syslog;

use std::time::Duration;

use self::{
    file::{File, Stdout},
    http::Http,
    syslog::Syslog,
};
use crate::{
    client::{self, BoxError},
    config::{FileError, Proxy, Sink, SinkUrl},
};

pub(super) enum Output {
    Http(Box<Http>),
    Syslog(Syslog),
    File(File),
    Stdout(Stdout),
}

/// Its text holds nothing that a receiver wrote, since that may repeat a record.
pub(super) struct Failure {
    pub(super) text: String,
    /// The receiver objects to these messages, and may take others.
    pub(super) is_refusal: bool,
    /// How long the receiver asks to be left alone.
    pub(super) pause: Option<Duration>,
}

impl Output {
    pub(super) fn new(sink: &Sink, proxy: &Proxy) -> Result<Self, FileError> {
        Ok(match &sink.url {
            SinkUrl::Http(url) => Self::Http(Http::new(url, sink, proxy)?.into()),
            SinkUrl::Syslog { host, port, has_tls } => {
                Self::Syslog(Syslog::new(host, *port, has_tls.then_some(&sink.tls))?)
            }
            SinkUrl::File(path) => Self::File(File(path.clone())),
            SinkUrl::Stdout => Self::Stdout(Stdout::default()),
        })
    }

    /// Returns how many of the messages the receiver says that it has dropped.
    pub(super) async fn send(&mut self, messages: &[&str]) -> Result<u64, Failure> {
        match self {
            Self::Http(http) => return http.send(messages).await,
            Self::Syslog(syslog) => syslog.send(messages).await?,
            Self::File(file) => file.append(messages)?,
            Self::Stdout(stdout) => stdout.write(messages)?,
        }
        Ok(0)
    }

    /// Whether what was sent counts as delivered only after [`Self::confirm`].
    pub(super) fn confirms_later(&self) -> bool {
        matches!(self, Self::Syslog(_))
    }

    pub(super) async fn confirm(&mut self) -> Result<(), Failure> {
        if let Self::Syslog(syslog) = self {
            syslog.confirm().await?;
        }
        Ok(())
    }

    pub(super) async fn try_out(self) -> Result<&'static str, BoxError> {
        match self {
            Self::Http(http) => http.try_out().await,
            Self::Syslog(syslog) => {
                syslog.try_out().await?;
                Ok("it takes a connection")
            }
            Self::File(file) => Ok(file.try_out().map(|()| "it can be written")?),
            Self::Stdout(_) => Ok("not tried"),
        }
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { text: client::causes(&*error.into()), is_refusal: false, pause: None }
    }
}
