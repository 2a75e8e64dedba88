//! An error of the admin API.

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use schemars::JsonSchema;
use serde::Serialize;

use crate::{
    enforce::Unended,
    lease::{StoreError, Unstopped, Unwritten},
};

pub(super) struct Problem(pub(super) StatusCode, pub(super) String);

/// Why a request failed.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub(super) struct ErrorBody {
    /// A message for a person. Its wording can change between releases.
    error: String,
    /// Present with status 503, which means that you should repeat the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    verdict: Option<Retry>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum Retry {
    Retry,
}

impl Problem {
    pub(super) fn bad(text: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, text.to_string())
    }

    pub(super) fn forbidden(text: impl ToString) -> Self {
        Self(StatusCode::FORBIDDEN, text.to_string())
    }

    pub(super) fn not_found(text: &str) -> Self {
        Self(StatusCode::NOT_FOUND, text.into())
    }

    pub(super) fn retry(text: impl ToString) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, text.to_string())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let Self(status, error) = self;
        let verdict = (status == StatusCode::SERVICE_UNAVAILABLE).then_some(Retry::Retry);
        (status, Json(ErrorBody { error, verdict })).into_response()
    }
}

impl From<Unwritten> for Problem {
    fn from(error: Unwritten) -> Self {
        Self::retry(format!("{error}; see the gateway's log for the cause, then try again"))
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Self::retry(error)
    }
}

impl From<Unstopped> for Problem {
    fn from(_: Unstopped) -> Self {
        Self::retry(
            "the work is cancelled, but has not stopped yet; repeat the request to wait for it",
        )
    }
}

impl From<Unended> for Problem {
    fn from(why: Unended) -> Self {
        match why {
            Unended::Store(error) => error.into(),
            Unended::Unstopped(error) => error.into(),
        }
    }
}
