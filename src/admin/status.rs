//! How the gateway and its upstreams are doing: `/v1/me`, `/v1/upstreams`, `/v1/signals` and `/metrics`.

use std::{collections::HashMap, sync::Arc};

use axum::{Json, extract::State, http::header, response::IntoResponse};
use prometheus_client::{
    encoding::text::encode,
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use serde_json::json;

use super::{Answer, May, Problem, VIEW};
use crate::{
    clock::rfc3339,
    gateway::Core,
    lease::RequestStatus,
    metrics::{self, Label, Labels},
    upstream::Upstream,
};

const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Reading<'a> = &'a dyn Fn(&Upstream) -> i64;

pub(super) async fn me(operator: May<VIEW>, State(core): State<Arc<Core>>) -> Answer {
    let observed =
        visible(&core, operator.tenant.as_ref()).filter(|own| own.settings.is_observed());
    Ok(Json(json!({
        "name": operator.name,
        "roles": operator.roles,
        "rights": operator.rights(),
        "tenant": operator.tenant,
        "version": env!("CARGO_PKG_VERSION"),
        "replica": core.journal.replica(),
        "observed": observed.map(|upstream| &upstream.name).collect::<Vec<_>>(),
        "receipts_writable": core.journal.is_writable(),
    })))
}

pub(super) async fn upstreams(operator: May<VIEW>, State(core): State<Arc<Core>>) -> Answer {
    let running = running(&core, operator.tenant.as_ref());
    let describe = |upstream: &Upstream| {
        let (traffic, [calls, streams]) =
            (&upstream.traffic, running.get(&upstream.name).copied().unwrap_or_default());
        let (failed_at, failure) = traffic.last_failure().unzip();
        json!({
            "name": upstream.name,
            "transport": if upstream.is_stdio() { "stdio" } else { "http" },
            "mode": upstream.settings.mode_name(),
            "status": match traffic.last_answer() {
                _ if traffic.is_failing() => "failing",
                Some(_) => "ok",
                None => "unused",
            },
            "last_answer_at": traffic.last_answer().map(rfc3339),
            "last_failure_at": failed_at.map(rfc3339),
            "last_failure": failure.map(|failure| failure.to_string()),
            "calls": calls,
            "streams": streams,
        })
    };
    let listed: Vec<_> = visible(&core, operator.tenant.as_ref()).map(describe).collect();
    Ok(Json(json!({ "upstreams": listed })))
}

pub(super) async fn signals(operator: May<VIEW>, State(core): State<Arc<Core>>) -> Answer {
    operator.need_all_tenants()?;
    Ok(Json(json!({ "signals": core.signals.statuses() })))
}

pub(super) async fn metrics(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
) -> Result<impl IntoResponse, Problem> {
    operator.need_all_tenants()?;
    let (authority, journal) = (&core.authority, &core.journal);
    let (store, requests) =
        tokio::join!(authority.store.confirm(None), authority.approvals.list(None));
    let pending =
        requests.iter().flatten().filter(|own| own.status == RequestStatus::Pending).count();
    let mut registry = Registry::with_prefix("leasegate");
    journal.metrics.register(&mut registry);
    for (name, help, value) in [
        ("store_up", "Whether the store answers", store.is_ok().into()),
        ("receipts_writable", "Whether receipts can be written", journal.is_writable().into()),
        ("receipts_bytes", "The size of this replica's receipts", journal.bytes()),
        ("receipts_max_bytes", "Their cap", core.settings.receipts.max_size),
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
    Ok(([(header::CONTENT_TYPE, METRICS_TYPE)], text))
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
