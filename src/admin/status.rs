//! How the gateway and its upstreams are doing: `/v1/me`, `/v1/upstreams`, `/v1/signals` and `/metrics`.

use std::{collections::HashMap, sync::Arc};

use axum::{
    Json,
    extract::State,
    http::header,
    response::{IntoResponse, Response},
};
use prometheus_client::{
    encoding::text::encode,
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;

use super::{
    AllTenants, Answer, May, Problem, Route, Time, VIEW, Words,
    operators::RIGHTS,
    route::{MakeSchema, Output},
};
use crate::{
    config::Role,
    fair::memory::budget,
    gateway::Core,
    lease::RequestStatus,
    metrics::{self, Label, Labels},
    signals::SignalStatus,
    upstream::Upstream,
};

type Reading<'a> = &'a dyn Fn(&Upstream) -> i64;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/me",
            me,
            Words {
                id: "getMe",
                summary: "Show who you are",
                description: "Returns your name, rights and tenant, and which gateway you reached.",
            },
        ),
        Route::get(
            "/v1/upstreams",
            upstreams,
            Words {
                id: "listUpstreams",
                summary: "List upstreams",
                description: "Lists the upstreams in the config's order, with the outcome of this \
                    replica's latest calls to each. The gateway sends no probe for this list.",
            },
        ),
        Route::get(
            "/v1/signals",
            signals,
            Words {
                id: "listSignals",
                summary: "List streams of security events",
                description: "Shows the state of each identity provider's stream of CAEP and RISC \
                    events, as this replica has seen it since it started.",
            },
        ),
        Route::get(
            "/metrics",
            metrics,
            Words {
                id: "getMetrics",
                summary: "Get metrics",
                description: "Returns this replica's metrics for Prometheus.",
            },
        ),
    ]
}

/// The operator who sent the request, and the gateway that answered.
#[derive(Serialize, JsonSchema)]
struct Me {
    /// The name that receipts record for you. The admin token's name is `admin-token`.
    name: Arc<str>,
    /// The roles that the config gives you.
    #[schemars(with = "Vec<String>", extend("items" = { "type": "string", "enum": RIGHTS.map(|own| own.role) }))]
    roles: Vec<Role>,
    /// What your roles allow.
    #[schemars(extend("items" = { "type": "string", "enum": RIGHTS.map(|own| own.name) }))]
    rights: Vec<&'static str>,
    /// The tenant to which you are limited, or null if you see all tenants.
    tenant: Option<String>,
    /// The gateway's version.
    version: &'static str,
    /// The name of the replica that answered.
    replica: String,
    /// The names of the upstreams that are in observe mode.
    observed: Vec<Arc<str>>,
    /// Whether the replica can write receipts. While it cannot, protected calls get `retry`.
    receipts_writable: bool,
    /// How many whole days are left until the replica's receipts fill 80% of their cap, at the recent
    /// rate. 3650 stands for that many or more.
    receipts_days_left: u64,
}

/// The upstreams that serve your tenant, or all upstreams if you see all tenants.
#[derive(Serialize, JsonSchema)]
struct UpstreamList {
    upstreams: Vec<UpstreamStatus>,
}

/// An MCP server behind the gateway.
#[derive(Serialize, JsonSchema)]
struct UpstreamStatus {
    /// The upstream's name in the config.
    name: Arc<str>,
    transport: Transport,
    /// `enforce`, `observe`, or `public` for an upstream that needs no credential.
    mode: &'static str,
    status: Health,
    /// When the server last answered a call.
    last_answer_at: Option<Time>,
    /// When a call to the server last failed.
    last_failure_at: Option<Time>,
    /// Why that call failed.
    last_failure: Option<String>,
    /// How many calls are running.
    calls: i64,
    /// How many standing streams are open.
    streams: i64,
}

/// How the gateway reaches the server.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Transport {
    Stdio,
    Http,
}

/// Whether the latest call to the server succeeded or failed, or no call has been made yet.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Health {
    Ok,
    Failing,
    Unused,
}

/// The streams of security events.
#[derive(Serialize, JsonSchema)]
struct SignalList {
    signals: Vec<SignalStatus>,
}

/// Metrics in the OpenMetrics text format.
#[derive(JsonSchema)]
struct Metrics(String);

impl Output for Metrics {
    const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    const SCHEMA: MakeSchema = SchemaGenerator::subschema_for::<Self>;
}

impl IntoResponse for Metrics {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, Self::MEDIA_TYPE)], self.0).into_response()
    }
}

async fn me(operator: May<VIEW>, State(core): State<Arc<Core>>) -> Answer<Me> {
    let observed =
        visible(&core, operator.tenant.as_ref()).filter(|own| own.settings.is_observed());
    Ok(Json(Me {
        name: operator.name.clone(),
        roles: operator.roles.clone(),
        rights: operator.rights(),
        tenant: operator.tenant.clone(),
        version: env!("CARGO_PKG_VERSION"),
        replica: core.journal.replica().into(),
        observed: observed.map(|upstream| upstream.name.clone()).collect(),
        receipts_writable: core.journal.is_writable(),
        receipts_days_left: core.journal.capacity().days_left as u64,
    }))
}

async fn upstreams(operator: May<VIEW>, State(core): State<Arc<Core>>) -> Answer<UpstreamList> {
    let running = running(&core, operator.tenant.as_ref());
    let describe = |upstream: &Upstream| {
        let (traffic, [calls, streams]) =
            (&upstream.traffic, running.get(&upstream.name).copied().unwrap_or_default());
        let (failed_at, failure) = traffic.last_failure().unzip();
        UpstreamStatus {
            name: upstream.name.clone(),
            transport: if upstream.is_stdio() { Transport::Stdio } else { Transport::Http },
            mode: upstream.settings.mode_name(),
            status: match traffic.last_answer() {
                _ if traffic.is_failing() => Health::Failing,
                Some(_) => Health::Ok,
                None => Health::Unused,
            },
            last_answer_at: traffic.last_answer().map(Time),
            last_failure_at: failed_at.map(Time),
            last_failure: failure.map(|failure| failure.to_string()),
            calls,
            streams,
        }
    };
    let upstreams = visible(&core, operator.tenant.as_ref()).map(describe).collect();
    Ok(Json(UpstreamList { upstreams }))
}

async fn signals(_: May<VIEW>, _: AllTenants, State(core): State<Arc<Core>>) -> Answer<SignalList> {
    Ok(Json(SignalList { signals: core.signals.statuses() }))
}

async fn metrics(
    _: May<VIEW>,
    _: AllTenants,
    State(core): State<Arc<Core>>,
) -> Result<Metrics, Problem> {
    let (authority, journal) = (&core.authority, &core.journal);
    let (store, requests) =
        tokio::join!(authority.store.confirm(None), authority.approvals.list(None));
    let pending =
        requests.iter().flatten().filter(|own| own.status == RequestStatus::Pending).count();
    let mut registry = Registry::with_prefix("leasegate");
    journal.metrics.register(&mut registry);
    let capacity = journal.capacity();
    for (name, help, value) in [
        ("store_up", "Whether the store answers", store.is_ok().into()),
        ("receipts_writable", "Whether receipts can be written", journal.is_writable().into()),
        ("receipts_bytes", "The size of this replica's receipts", capacity.bytes),
        ("receipts_max_bytes", "Their cap", capacity.max_bytes),
        ("receipts_days_left", "Days until they fill 80% of it", capacity.days_left as u64),
        ("memory_budget_bytes", "The memory for messages in flight", budget().bytes as u64),
        ("memory_held_bytes", "What they hold of it now", budget().held() as u64),
        (
            "revocations",
            "Revocations in force, with revoked keys",
            authority.revocations.in_force().len() as u64,
        ),
        (
            "unreadable_tasks",
            "Task records that were found not to open",
            authority.tasks.unreadable_count() as u64,
        ),
        ("approvals_pending", "Requests that wait for a person", pending as u64),
    ] {
        let gauge = Gauge::<i64>::default();
        gauge.set(value.try_into().unwrap_or(i64::MAX));
        registry.register(name, help, gauge);
    }
    let build = Family::<Labels<1>, Gauge>::default();
    build.get_or_create(&[("version", Label::Fixed(env!("CARGO_PKG_VERSION")))]).set(1);
    registry.register("build_info", "The version that runs", build);
    register_upstreams(&core, &mut registry);
    let mut text = String::new();
    encode(&mut text, &registry).map_err(Problem::retry)?;
    Ok(Metrics(text))
}

fn register_upstreams(core: &Core, registry: &mut Registry) {
    let running = running(core, None);
    let count = |upstream: &Upstream| running.get(&upstream.name).copied().unwrap_or_default();
    let gauges: [(_, _, Reading<'_>); 4] = [
        ("upstream_failing", "Whether its last call failed", &|own| {
            own.traffic.is_failing().into()
        }),
        ("upstream_observed", "Whether it is in observe mode", &|own| {
            own.settings.is_observed().into()
        }),
        ("running_calls", "Calls that run now", &|own| count(own)[0]),
        ("open_streams", "Standing streams", &|own| count(own)[1]),
    ];
    for (name, help, value) in gauges {
        let family = Family::<Labels<1>, Gauge>::default();
        for upstream in visible(core, None) {
            family.get_or_create(&[metrics::upstream(&upstream.name)]).set(value(upstream));
        }
        registry.register(name, help, family);
    }
}

/// In the config's order, those that have a place for `tenant`.
fn visible<'a>(core: &'a Core, tenant: Option<&'a String>) -> impl Iterator<Item = &'a Upstream> {
    let all = core.settings.upstreams.keys().filter_map(|name| core.upstreams.get(name.as_str()));
    all.map(Arc::as_ref).filter(move |upstream| {
        tenant.is_none()
            || upstream
                .settings
                .destinations
                .keys()
                .any(|own| own.is_none() || own.as_ref() == tenant)
    })
}

/// Calls and streams, by upstream.
fn running(core: &Core, tenant: Option<&String>) -> HashMap<Arc<str>, [i64; 2]> {
    let mut counts = HashMap::<_, [i64; 2]>::new();
    for call in core
        .authority
        .executions
        .of_anyone(|own| tenant.is_none() || own.caller().identity.tenant.as_ref() == tenant)
    {
        let [calls, streams] =
            counts.entry(call.request.question.access.upstream.clone()).or_default();
        *if call.standing { streams } else { calls } += 1;
    }
    counts
}
