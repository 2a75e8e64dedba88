//! The admin API. The commands use it too: over HTTP, or in their own process if no gateway runs.

mod approvals;
mod assets;
mod invalidations;
mod keys;
mod lately;
mod operators;
mod paging;
mod problem;
mod quarantine;
mod receipts;
mod revocations;
mod status;
mod tasks;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{FromRef, Request, State},
    http::Method,
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use self::{
    lately::Lately,
    operators::{APPROVE, AUDIT, MANAGE, May, Operator, VIEW},
    problem::Problem,
};
use crate::{
    client::BoxError,
    gateway::Core,
    lease::{Happening, Identity, OPERATOR},
    secret::sha256,
};

type Answer = Result<Json<Value>, Problem>;

/// Why an operator decides as they do.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Reason {
    reason: String,
}

/// The gateway, as the last reload left it.
#[derive(Clone)]
pub(crate) struct Live {
    pub(crate) core: Arc<dyn Fn() -> Arc<Core> + Send + Sync>,
    /// This is `None` when a command calls the API in its own process.
    pub(crate) reload: Option<Arc<Reload>>,
}

type Reload = dyn Fn() -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync;

pub(crate) fn router(live: Live, token: &str) -> Router {
    let receipts = Router::new()
        .route("/v1/receipts", get(receipts::search))
        .route("/v1/receipts/heads", get(receipts::heads))
        .route("/v1/receipts/{id}", get(receipts::explain))
        .with_state((live.clone(), Lately::default()));
    let api = Router::new()
        .route("/v1/me", get(status::me))
        .route("/v1/upstreams", get(status::upstreams))
        .route("/v1/revocations/preview", post(revocations::preview))
        .route("/v1/revocations", get(revocations::list).post(revocations::revoke))
        .route("/v1/revocations/{id}", delete(revocations::lift))
        .route("/v1/invalidations", post(invalidations::invalidate))
        .route("/v1/signals", get(status::signals))
        .route("/v1/keys", get(keys::list).post(keys::create))
        .route("/v1/keys/{id}", delete(keys::revoke))
        .route("/v1/tasks", get(tasks::list))
        .route("/v1/tasks/{id}", get(tasks::show))
        .route("/v1/tasks/{id}/cancel", post(tasks::cancel))
        .route("/v1/approvals", get(approvals::list))
        .route("/v1/approvals/{id}", get(approvals::show))
        .route("/v1/approvals/{id}/approve", post(approvals::approve))
        .route("/v1/approvals/{id}/deny", post(approvals::deny))
        .route("/v1/quarantine", get(quarantine::list))
        .route("/v1/quarantine/{id}", get(quarantine::show).delete(quarantine::discard))
        .route("/v1/quarantine/{id}/declassify", post(quarantine::declassify))
        .merge(receipts)
        .route("/v1/reload", post(reload))
        .route("/v1/backup", get(backup))
        .route("/metrics", get(status::metrics))
        .fallback(async || Problem::not_found("no such route"))
        .layer(from_fn_with_state(live.clone(), catch_up))
        .layer(from_fn_with_state(live.clone(), finish))
        .layer(from_fn_with_state(
            (live.clone(), sha256(token.as_bytes()), Lately::default()),
            operators::authenticate,
        ));
    api.with_state(live).merge(assets::router())
}

/// An operator sees what another replica has just acknowledged. A revocation waits for nothing.
async fn catch_up(State(core): State<Arc<Core>>, request: Request, next: Next) -> Response {
    if request.method() != Method::POST
        && request.uri().path().starts_with("/v1/revocations")
        && let Err(error) = core.authority.revocations.catch_up().await
    {
        return Problem::from(error).into_response();
    }
    next.run(request).await
}

/// A change runs to its end even if its operator hangs up, and its receipts are on disk before it
/// is acknowledged. One that takes access away succeeds even if they cannot be written.
async fn finish(State(core): State<Arc<Core>>, request: Request, next: Next) -> Response {
    if request.method() == Method::GET && request.uri().path() != "/v1/backup" {
        return next.run(request).await;
    }
    let change = async move {
        let response = next.run(request).await;
        core.journal.flush().await;
        response
    };
    let finished = async {
        let operator = OPERATOR.try_get().map_err(Problem::retry)?;
        tokio::spawn(OPERATOR.scope(operator, change)).await.map_err(Problem::retry)
    };
    finished.await.into_response()
}

/// Fails unless receipts can be written, as a request must that lets someone in or destroys
/// something. Once queued, its event is owed until written.
fn need_receipts(core: &Core) -> Result<(), Problem> {
    core.journal.is_writable().then_some(()).ok_or_else(|| crate::lease::Unwritten.into())
}

async fn reload(operator: May<MANAGE>, State(live): State<Live>) -> Answer {
    operator.need_all_tenants()?;
    let reload =
        live.reload.ok_or_else(|| Problem::bad("no gateway runs with this `state_dir`"))?;
    reload().await.map_err(Problem::bad)?;
    (live.core)().authority.note(operator.event(Happening::Reloaded));
    Ok(Json(json!({ "reloaded": true })))
}

async fn backup(operator: May<MANAGE>, State(core): State<Arc<Core>>) -> Answer {
    operator.need_all_tenants()?;
    if core.settings.store.is_some() {
        return Err(Problem::bad("the store is Redis; back it up with Redis's own means"));
    }
    // Not waited for: a full disk is a time to take a backup.
    core.authority.note(operator.event(Happening::BackedUp));
    let backup = tokio::task::spawn_blocking(move || core.authority.store.backup()).await;
    Ok(Json(backup.map_err(Problem::retry)??))
}

fn check_name(field: &str, name: &str) -> Result<(), Problem> {
    if (1..=Identity::MAX_NAME_BYTES).contains(&name.len()) {
        Ok(())
    } else {
        Err(Problem::bad(format!("give `{field}` 1 to {} bytes", Identity::MAX_NAME_BYTES)))
    }
}

impl FromRef<Live> for Arc<Core> {
    fn from_ref(live: &Live) -> Self {
        (live.core)()
    }
}

impl Reason {
    fn checked(self) -> Result<String, Problem> {
        check_name("reason", self.reason.trim()).map(|()| self.reason.trim().into())
    }
}
