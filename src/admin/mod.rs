//! The admin API. The commands use it too: over HTTP, or in their own process if no gateway runs.

mod invalidations;
mod keys;
mod revocations;
mod tasks;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{
        Request, State,
        rejection::{PathRejection, QueryRejection},
    },
    http::{StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use serde_json::{Value, json};

use crate::{
    gateway::{Core, bearer},
    lease::{Identity, StoreError},
    secret::sha256,
};

type Answer = Result<Json<Value>, Problem>;

struct Problem(StatusCode, String);

pub(crate) fn router(core: Arc<Core>, token: &str) -> Router {
    Router::new()
        .route("/v1/revocations", get(revocations::list).post(revocations::revoke))
        .route("/v1/revocations/{id}", delete(revocations::lift))
        .route("/v1/invalidations", post(invalidations::invalidate))
        .route("/v1/signals", get(signals))
        .route("/v1/keys", get(keys::list).post(keys::create))
        .route("/v1/keys/{id}", delete(keys::revoke))
        .route("/v1/tasks", get(tasks::list))
        .route("/v1/tasks/{id}", get(tasks::show))
        .route("/v1/tasks/{id}/cancel", post(tasks::cancel))
        .route("/v1/receipts/heads", get(heads))
        .fallback(async || Problem::not_found("no such route"))
        .layer(from_fn_with_state(sha256(token.as_bytes()), authenticate))
        .with_state(core)
}

/// Compares hashes, so that the time it takes says nothing about the token.
async fn authenticate(State(token): State<[u8; 32]>, request: Request, next: Next) -> Response {
    let given = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| bearer(str::from_utf8(value.as_bytes()).ok()?));
    if given.is_some_and(|given| sha256(given.as_bytes()) == token) {
        return ([(header::CACHE_CONTROL, "no-store")], next.run(request).await).into_response();
    }
    let problem = Problem(
        StatusCode::UNAUTHORIZED,
        "send the admin token as `Authorization: Bearer …`".into(),
    );
    ([(header::WWW_AUTHENTICATE, "Bearer")], problem).into_response()
}

async fn signals(State(core): State<Arc<Core>>) -> Json<Value> {
    Json(json!({ "signals": core.signals.statuses() }))
}

async fn heads(State(core): State<Arc<Core>>) -> Answer {
    Ok(Json(json!({ "heads": core.journal.heads(&*core.authority.store).await? })))
}

/// Runs a change to its end even if the operator hangs up.
async fn to_the_end<T: Send + 'static>(
    change: impl Future<Output = Result<T, Problem>> + Send + 'static,
) -> Result<T, Problem> {
    tokio::spawn(change)
        .await
        .map_err(|error| Problem(StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?
}

fn check_name(field: &str, name: &str) -> Result<(), Problem> {
    match (1..=Identity::MAX_NAME_BYTES).contains(&name.len()) {
        true => Ok(()),
        false => {
            Err(Problem::bad(format!("give `{field}` 1 to {} bytes", Identity::MAX_NAME_BYTES)))
        }
    }
}

impl Problem {
    fn bad(text: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, text.to_string())
    }

    fn not_found(text: &str) -> Self {
        Self(StatusCode::NOT_FOUND, text.into())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let body = match self.0 {
            StatusCode::SERVICE_UNAVAILABLE => json!({ "error": self.1, "verdict": "retry" }),
            _ => json!({ "error": self.1 }),
        };
        (self.0, Json(body)).into_response()
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
    }
}

impl From<serde_json::Error> for Problem {
    fn from(error: serde_json::Error) -> Self {
        Self::bad(error)
    }
}

impl From<PathRejection> for Problem {
    fn from(_: PathRejection) -> Self {
        Self::not_found("no such id")
    }
}

impl From<QueryRejection> for Problem {
    fn from(rejection: QueryRejection) -> Self {
        Self::bad(rejection.body_text())
    }
}
