//! One POST for each batch.

use std::time::Duration;

use http::{
    HeaderMap, Request, Response, Uri,
    header::{CONTENT_TYPE, USER_AGENT},
};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::time::timeout;

use super::Failure;
use crate::{
    client::{self, BoxError, Client},
    config::{FileError, Proxy, Sink, SinkFormat},
    sinks::format::otlp,
};

const ANSWER_TIME: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 1 << 20;

pub(crate) struct Http {
    url: Uri,
    headers: HeaderMap,
    is_otlp: bool,
    client: Client,
}

impl Http {
    pub(super) fn new(url: &Uri, sink: &Sink, proxy: &Proxy) -> Result<Self, FileError> {
        Ok(Self {
            client: client::client_for(url, &sink.tls, proxy)?,
            url: url.clone(),
            headers: sink.headers.clone(),
            is_otlp: sink.format == SinkFormat::Otlp,
        })
    }

    pub(super) async fn send(&self, messages: &[&str]) -> Result<u64, Failure> {
        let (head, body) = self.post(messages).await?.into_parts();
        // The status decides. Reading the rest lets the connection be used again.
        let body = timeout(ANSWER_TIME, Limited::new(body, MAX_ANSWER_BYTES).collect()).await;
        if !head.status.is_success() {
            return Err(Failure {
                text: format!("the receiver answered HTTP {}", head.status),
                is_refusal: matches!(head.status.as_u16(), 400 | 413 | 422),
                pause: client::retry_after(&head.headers),
            });
        }
        Ok(match body {
            Ok(Ok(body)) if self.is_otlp => {
                otlp::rejected(&body.to_bytes()).min(messages.len() as u64)
            }
            _ => 0,
        })
    }

    pub(super) async fn try_out(&self) -> Result<&'static str, BoxError> {
        match self.post(&[]).await?.status() {
            status if status.is_success() => Ok("it accepts an empty batch"),
            status if !self.is_otlp && matches!(status.as_u16(), 400 | 411 | 422) => {
                Ok("it answers, but takes no empty batch")
            }
            status => Err(format!("the receiver answered HTTP {status}").into()),
        }
    }

    async fn post(&self, messages: &[&str]) -> Result<Response<Incoming>, BoxError> {
        let (media_type, body) = if self.is_otlp {
            ("application/json", otlp::request(messages.iter().copied()))
        } else {
            ("application/x-ndjson", messages.iter().flat_map(|own| [*own, "\n"]).collect())
        };
        let request = Request::post(&self.url).header(CONTENT_TYPE, media_type);
        let mut request = request.header(USER_AGENT, crate::USER_AGENT).body(body.into())?;
        request.headers_mut().extend(self.headers.clone());
        let answer = timeout(ANSWER_TIME, client::open(&self.client, request)).await;
        answer.or(Err("the receiver did not answer within 30 s"))?
    }
}
