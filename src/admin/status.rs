//! How the gateway is doing: `/v1/me`, `/v1/signals` and `/metrics`.

use std::{collections::BTreeSet, sync::Arc};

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
    AllTenants, Answer, MANAGE, May, Problem, Route, VIEW, Words,
    operators::RIGHTS,
    route::{MakeSchema, Output},
    upstreams::{running, visible},
};
use crate::{
    config::{self, Role},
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
    /// The only upstreams for which you are an approver, or null if there is no such limit.
    upstreams: Option<Vec<String>>,
    /// What you may put into keys. Null unless you are an admin of one tenant.
    key_limits: Option<KeyLimits>,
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
    /// The tenants in which this replica has refused a caller in the last hour for using up its
    /// share of the receipts. Null stands for the callers without a tenant.
    over_receipt_share: BTreeSet<Option<String>>,
}

/// What an admin of one tenant may put into keys.
#[derive(Serialize, JsonSchema)]
struct KeyLimits {
    groups: Vec<String>,
    scopes: Vec<String>,
    /// Globs of the only principals, or null for any that policy does not favour.
    principals: Option<Vec<String>>,
    /// The same for agents.
    agents: Option<Vec<String>>,
    /// The same for purposes.
    purposes: Option<Vec<String>>,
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
    let tenants = core.authority.over_share.iter().map(|(tenant, ())| (*tenant).clone());
    let config::KeyLimits { groups, scopes, principals, agents, purposes } =
        operator.key_limits.clone();
    let (groups, scopes) = (groups.unwrap_or_default(), scopes.unwrap_or_default());
    let limits = KeyLimits { groups, scopes, principals, agents, purposes };
    Ok(Json(Me {
        upstreams: operator.upstreams.clone(),
        key_limits: (operator.tenant.is_some() && operator.may(MANAGE)).then_some(limits),
        over_receipt_share: tenants.filter(|tenant| operator.sees(tenant.as_ref())).collect(),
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
    crate::sinks::register(&core.sinks.statuses(&core.settings, journal), &mut registry);
    let mut text = String::new();
    encode(&mut text, &registry).map_err(Problem::retry)?;
    Ok(Metrics(text))
}

fn register_upstreams(core: &Core, registry: &mut Registry) {
    let running = running(core, None);
    let count = |upstream: &Upstream| running.get(&upstream.name).copied().unwrap_or_default();
    let gauges: [(_, _, Reading<'_>); 5] = [
        ("upstream_failing", "Whether its last call failed", &|own| {
            own.traffic.is_failing().into()
        }),
        ("upstream_observed", "Whether it is in observe mode", &|own| {
            own.settings.is_observed().into()
        }),
        ("upstream_draining", "Whether an operator drains it", &|own| own.drain.is_on().into()),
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
