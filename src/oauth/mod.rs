//! The gateway as an OAuth client: discovery, the token endpoint, and the code flow.

mod code;
mod discovery;
mod token;

use std::time::Duration;

use bytes::Bytes;
pub(crate) use code::{Attempt, Callback};
pub(crate) use discovery::{Metadata, Protected, check_secure, well_known};
use http::{StatusCode, header, request::Builder};
use serde::de::DeserializeOwned;
pub(crate) use token::{TokenError, Tokens};
use tokio::time::timeout;

use crate::client::{self, BoxError, Client};

const ANSWER_TIME: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

pub(crate) async fn get<T: DeserializeOwned>(client: &Client, url: &str) -> Result<T, BoxError> {
    match send(client, http::Request::get(url), String::new()).await? {
        (StatusCode::OK, body) => Ok(serde_json::from_slice(&body)?),
        (status, _) => Err(format!("{url} answered {status}").into()),
    }
}

/// `None` if no such document is published there. A server that fails is an error.
pub(crate) async fn find<T: DeserializeOwned>(
    client: &Client,
    url: &str,
) -> Result<Option<T>, BoxError> {
    match send(client, http::Request::get(url), String::new()).await? {
        (status, _) if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
            Err(format!("{url} answered {status}").into())
        }
        // Some sites answer every path with their front page.
        (status, body) if status.is_success() => Ok(serde_json::from_slice(&body).ok()),
        _ => Ok(None),
    }
}

pub(crate) async fn send(
    client: &Client,
    request: Builder,
    body: String,
) -> Result<(StatusCode, Bytes), BoxError> {
    let request = request
        .header(header::ACCEPT, "application/json")
        .header(header::USER_AGENT, crate::USER_AGENT)
        .body(body.into())?;
    let answer = timeout(ANSWER_TIME, client::fetch(client, request, MAX_DOCUMENT_BYTES)).await??;
    Ok((answer.status(), answer.into_body()))
}
