//! The admin API. The commands use it too: over HTTP, or in their own process if no gateway runs.

mod access;
mod approvals;
mod assets;
mod bars;
mod bundles;
mod drains;
mod filter;
mod fleet;
mod inputs;
mod invalidations;
mod keys;
mod lately;
mod lease_record;
mod maintenance;
mod names;
mod openapi;
mod operators;
mod paging;
mod policy;
mod problem;
mod quarantine;
mod receipts;
mod replicas;
mod revocations;
mod route;
mod running;
mod sinks;
mod status;
mod suggestions;
mod summary;
mod tasks;
mod upstreams;
mod usage;
mod values;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, FromRef, Request, State},
    http::{Method, StatusCode},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
use futures_util::future::BoxFuture;

use self::{
    fleet::{Fleet, Replicas},
    inputs::{Body, Params},
    lately::Lately,
    operators::{APPROVE, AUDIT, AllTenants, MANAGE, May, Operator, VIEW},
    problem::Problem,
    route::{Route, Words},
    values::{Caller, Id, MAX_NAME, Reason, Time, check_name},
};
use crate::{client::BoxError, fleet::Handler, gateway::Core, lease::OPERATOR, secret::sha256};

const OTHER_TENANT: &str =
    "Your credential is limited to one tenant, and you named another tenant.";

/// The doc comments of `T` and of its fields are published in the API's description.
type Answer<T> = Result<Json<T>, Problem>;

/// The gateway, as the last reload left it.
#[derive(Clone)]
pub(crate) struct Live {
    pub(crate) core: Arc<dyn Fn() -> Arc<Core> + Send + Sync>,
    /// This is `None` when a command calls the API in its own process.
    pub(crate) reload: Option<Arc<Reload>>,
}

type Reload = dyn Fn() -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync;

/// What a handler can take as its `State`.
#[derive(Clone)]
struct Shared {
    live: Live,
    lately: Lately,
}

/// Every route of the API, under the heading that it has in the description.
fn routes() -> Vec<(&'static str, Vec<Route>)> {
    vec![
        ("Status", status::routes()),
        ("Upstreams", upstreams::routes()),
        ("Drains", drains::routes()),
        ("Replicas", replicas::routes()),
        ("Keys", keys::routes()),
        ("Access", access::routes()),
        ("Revocations", revocations::routes()),
        ("Invalidations", invalidations::routes()),
        ("Tasks", tasks::routes()),
        ("Running", running::routes()),
        ("Approvals", approvals::routes()),
        ("Quarantine", quarantine::routes()),
        ("Receipts", receipts::routes()),
        ("Bundles", bundles::routes()),
        ("Sinks", sinks::routes()),
        ("Usage", usage::routes()),
        ("Policy", suggestions::routes()),
        ("Maintenance", maintenance::routes()),
        ("Description", openapi::routes()),
    ]
}

pub(crate) fn router(live: Live, token: &str) -> Router {
    let credentials = (live.clone(), sha256(token.as_bytes()), Lately::default());
    api(live, |_| true)
        .layer(from_fn_with_state(credentials, operators::authenticate))
        .merge(assets::router())
}

/// Serves the requests that other replicas pass on, whose operators they have authenticated.
pub(crate) fn for_peers(live: Live) -> Box<Handler> {
    let shared = Shared { live: live.clone(), lately: Lately::default() };
    let own = receipts::peer_routes().merge(usage::peer_routes()).merge(suggestions::peer_routes());
    let own = own.merge(access::peer_routes());
    // No replica has a reason to make a key or approve a call at another.
    let shared_routes =
        api(live, |route| route.signature.scope.is_some() || route.path == "/v1/me");
    let routes = own.layer(DefaultBodyLimit::disable()).with_state(shared).merge(shared_routes);
    // A 404 would count as an answer.
    let routes = routes.fallback(async || {
        Problem(StatusCode::NOT_IMPLEMENTED, "this replica's version has no such route".into())
    });
    Box::new(move |call| Box::pin(fleet::serve(routes.clone(), call)))
}

fn api(live: Live, is_served: fn(&Route) -> bool) -> Router {
    routes()
        .into_iter()
        .flat_map(|(_, routes)| routes)
        .filter(is_served)
        .fold(Router::new(), |router, route| router.route(route.path, route.serve))
        .fallback(async || {
            Problem::not_found("no such route; GET /v1/openapi.json lists the routes")
        })
        .method_not_allowed_fallback(async |method: Method| {
            Problem(StatusCode::METHOD_NOT_ALLOWED, format!("this route does not take {method}"))
        })
        .layer(from_fn_with_state(live.clone(), finish))
        .with_state(Shared { live, lately: Lately::default() })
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

impl FromRef<Live> for Arc<Core> {
    fn from_ref(live: &Live) -> Self {
        (live.core)()
    }
}

impl FromRef<Shared> for Arc<Core> {
    fn from_ref(shared: &Shared) -> Self {
        (shared.live.core)()
    }
}

impl FromRef<Shared> for Live {
    fn from_ref(shared: &Shared) -> Self {
        shared.live.clone()
    }
}
