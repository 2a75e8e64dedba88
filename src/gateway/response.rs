//! HTTP responses and their bodies.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body::{Frame, SizeHint};
use tokio::sync::mpsc;

use crate::mcp::headers;

/// A body's channel holds one event, and has room for the error that may have to follow it.
pub(crate) const FRAMES: usize = 2;

pub(crate) enum Body {
    Whole(Option<Bytes>),
    /// It carries events, or one large answer of which `left` bytes remain.
    Pieces {
        pieces: mpsc::Receiver<Piece>,
        left: Option<u64>,
        is_torn: bool,
    },
}

/// All or part of a message.
pub(crate) struct Piece {
    pub(crate) bytes: Bytes,
    pub(crate) is_last: bool,
}

/// Makes hyper break the response off, so that no client takes part of a message for the whole.
#[derive(Debug, thiserror::Error)]
#[error("the rest of the message was withheld")]
pub(crate) struct CutOff;

pub(crate) fn new(
    status: StatusCode,
    media_type: Option<&'static str>,
    body: Body,
) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.extend(media_type.map(|text| (header::CONTENT_TYPE, HeaderValue::from_static(text))));
    headers.insert(header::CACHE_CONTROL, const { HeaderValue::from_static("no-store") });
    response
}

pub(crate) fn empty(status: StatusCode) -> Response<Body> {
    new(status, None, Body::default())
}

pub(crate) fn json(status: StatusCode, body: Bytes) -> Response<Body> {
    if body.is_empty() {
        return empty(status);
    }
    new(status, Some(headers::JSON), Body::Whole(Some(body)))
}

pub(crate) fn document(status: StatusCode, document: &serde_json::Value) -> Response<Body> {
    json(status, document.to_string().into())
}

/// `id` is the request's, as JSON text.
pub(crate) fn result_message(id: Option<&str>, result: &serde_json::Value) -> Bytes {
    format!(r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#, id.unwrap_or("null")).into()
}

impl Default for Body {
    fn default() -> Self {
        Self::Whole(None)
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = CutOff;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, CutOff>>> {
        Poll::Ready(match self.get_mut() {
            Self::Whole(bytes) => bytes.take().map(|bytes| Ok(Frame::data(bytes))),
            Self::Pieces { pieces, left, is_torn } => match ready!(pieces.poll_recv(context)) {
                Some(Piece { bytes, is_last }) => {
                    *left = left.map(|left| left.saturating_sub(bytes.len() as u64));
                    *is_torn = !is_last;
                    Some(Ok(Frame::data(bytes)))
                }
                None => is_torn.then_some(Err(CutOff)),
            },
        })
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Whole(None) | Self::Pieces { left: Some(0), .. })
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => {
                SizeHint::with_exact(bytes.as_ref().map_or(0, |bytes| bytes.len() as u64))
            }
            Self::Pieces { left, .. } => left.map(SizeHint::with_exact).unwrap_or_default(),
        }
    }
}
