//! What comes back for one message. JSON bodies, event streams and stdio lines all look alike here.

use std::sync::Arc;

use http::{HeaderValue, StatusCode};
use serde::Serialize;
use tokio::sync::oneshot;

use super::{http as web, stdio};
use crate::{
    lease::Permitted,
    mcp::{JsonError, Malformed, Message},
};

/// Dropping it closes the stream, and tells the server nothing else.
pub(crate) enum Exchange {
    Http(web::Exchange),
    Stdio(stdio::Exchange),
    Failed(Failure),
    /// An answer that the gateway has kept.
    Kept(Option<Message>),
    /// It has ended, and yields nothing more.
    Spent,
}

pub(crate) enum Incoming {
    Turn(Turn),
    /// A message that acts has had to wait. It is written when the exchange is next asked.
    Waited(Wait),
    /// The server has the message. It comes again if a new process takes over.
    Head(Head),
    /// With the id of its event, if that is new.
    Message(Message, Option<Arc<str>>),
    /// An event without a message, from which a client can resume.
    Position(Arc<str>),
    Retry(u32),
    End,
}

/// The message has had to wait, and goes out only on a new decision. Dropping this recalls it.
pub(crate) struct Turn(pub(super) oneshot::Sender<Permitted>);

/// Whether a message is still permitted.
pub(crate) type LastLook = Box<dyn Fn() -> bool + Send + Sync>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Wait {
    /// The transport waited for a new connection, or followed a redirect.
    Connection,
    /// The transport waited for another credential, since the server refused the first.
    Credential,
}

#[derive(Default)]
pub(crate) struct Head {
    pub(crate) status: StatusCode,
    /// The session that an HTTP server opened, or the process that took the message.
    pub(crate) server: Option<String>,
    pub(crate) streams: bool,
    /// Some HTTP libraries read a stream as Latin-1 unless its type says otherwise.
    pub(crate) names_charset: bool,
    /// In seconds.
    pub(crate) retry_after: Option<u32>,
    /// The one that the gateway obtained for this message.
    pub(crate) credential: Option<HeaderValue>,
}

/// Its text is shown to the caller, so it holds nothing that the server wrote.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub(crate) enum Failure {
    #[error("the server cannot be reached")]
    Unreachable,
    #[error("{0}")]
    Busy(&'static str),
    #[error("the server no longer has this session")]
    Gone,
    #[error("this server needs a session: send `initialize` first, then its Mcp-Session-Id")]
    NeedsSession,
    #[error("the server refused the gateway's credential")]
    Unauthorized,
    #[error("{0}")]
    NoCredential(&'static str),
    #[error("the user has not let the gateway use this server")]
    NeedsConsent,
    #[error("the server answered HTTP {0}")]
    Status(StatusCode),
    /// The server asks for a pause of so many seconds.
    #[error("the server answered HTTP {0}, and asks to try again in {1} s")]
    Later(StatusCode, u32),
    #[error("{0}")]
    Broken(&'static str),
    #[error("the server's message is larger than the gateway's `message_size`")]
    TooLarge,
    #[error("the server's message is too large for the gateway's `memory` limit")]
    OverBudget,
    #[error(
        "the gateway had no memory free for the server's message within the upstream's `timeout`"
    )]
    NoRoom,
    #[error("the server sent no message within the upstream's `timeout`")]
    Timeout,
    #[error(
        "Not done: the server has restarted and lost its state, such as what earlier calls selected \
         or opened. This call was not sent. Set up again what it relies on, then repeat it."
    )]
    Restarted,
    #[error("the server did not list its tools, so the call could not be checked and was not sent")]
    NoSchema,
    #[error("this message differs from the one that the gateway checked, so it was not sent")]
    Unpermitted,
}

/// Tells an agent whether repeating a call could repeat its effect.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Forwarded {
    No,
    Yes,
    Unknown,
}

impl Exchange {
    /// Cancel-safe.
    pub(crate) async fn next(&mut self) -> Result<Incoming, Failure> {
        let next = match self {
            Self::Http(exchange) => exchange.next().await,
            Self::Stdio(exchange) => exchange.next().await,
            Self::Failed(failure) => Err(*failure),
            Self::Kept(answer) => {
                Ok(answer.take().map_or(Incoming::End, |a| Incoming::Message(a, None)))
            }
            Self::Spent => std::future::pending().await,
        };
        if matches!(next, Ok(Incoming::End) | Err(_)) {
            *self = Self::Spent;
        }
        next
    }

    /// Takes the message back if it still waits its turn. Returns whether it did.
    pub(crate) fn recall(&mut self) -> bool {
        match self {
            Self::Http(exchange) => exchange.recall(),
            Self::Stdio(exchange) => exchange.recall(),
            Self::Failed(_) => true,
            Self::Kept(_) | Self::Spent => false,
        }
    }

    /// Whether the server's message waits for memory, so that the silence is not the server's.
    pub(crate) fn waits_for_room(&self) -> bool {
        match self {
            Self::Http(exchange) => exchange.waits_for_room(),
            Self::Stdio(exchange) => exchange.waits_for_room(),
            _ => false,
        }
    }

    /// A program's messages are written by a task of its own, which takes the last look itself.
    pub(crate) fn guard(&self, last_look: impl FnOnce() -> LastLook) {
        if let Self::Stdio(exchange) = self {
            exchange.guard(last_look());
        }
    }

    /// For a cancelled call, which must take no other call's messages.
    pub(crate) fn mute(&self) {
        if let Self::Stdio(exchange) = self {
            exchange.mute();
        }
    }
}

impl Wait {
    /// The issuer that refused one credential may know of a change that no signal has told.
    pub(crate) fn voids_decision(self) -> bool {
        self == Self::Credential
    }
}

impl Turn {
    pub(crate) fn take(self, permitted: Permitted) {
        _ = self.0.send(permitted);
    }
}

impl Failure {
    pub(crate) const UNREADABLE: Self =
        Self::Broken("the server's answer is not valid, unambiguous JSON-RPC");
    pub(crate) const FOREIGN: Self = Self::Broken("the server answered another request");
    pub(crate) const NO_ANSWER: Self = Self::Broken("the server ended the call without an answer");

    pub(crate) const NO_STATUS: Self = Self::Broken("the server did not give the task's status");
    pub(crate) const PROXY_CUT: Self =
        Self::Broken("the connection to the proxy before the server broke");
    pub(crate) const ENDED: Self = Self::Broken("the server's process ended");
    pub(crate) const ENDED_BY_OPERATOR: Self =
        Self::Broken("the gateway's operator ended the server's process");

    pub(super) fn unreadable(problem: Malformed) -> Self {
        match problem {
            Malformed::Json(JsonError::TooIntricate) => {
                Self::Broken("the server's answer has too many deeply nested values")
            }
            Malformed::Json(JsonError::TooDeep(_)) => {
                Self::Broken("the server's answer is nested deeper than the gateway's `nesting`")
            }
            _ => Self::UNREADABLE,
        }
    }

    pub(super) fn of_status(status: StatusCode, retry_after: Option<u32>) -> Self {
        match retry_after {
            Some(seconds) => Self::Later(status, seconds),
            None if status == StatusCode::TOO_MANY_REQUESTS => Self::Later(status, 1),
            None => Self::Status(status),
        }
    }

    /// Whether the server may well answer a later try.
    pub(crate) fn is_outage(self) -> bool {
        matches!(
            self,
            Self::Unreachable
                | Self::Timeout
                | Self::Later(..)
                | Self::PROXY_CUT
                | super::http::CUT
        ) || matches!(self, Self::Status(status) if status.is_server_error())
    }

    pub(crate) fn forwarded(self) -> Forwarded {
        match self {
            Self::Unreachable
            | Self::Busy(_)
            | Self::Gone
            | Self::Restarted
            | Self::NoSchema
            | Self::Unpermitted
            | Self::NeedsSession
            | Self::NoCredential(_)
            | Self::NeedsConsent
            | Self::Unauthorized => Forwarded::No,
            Self::TooLarge | Self::OverBudget | Self::NoRoom => Forwarded::Yes,
            Self::Status(_) | Self::Later(..) | Self::Broken(_) | Self::Timeout => {
                Forwarded::Unknown
            }
        }
    }
}
