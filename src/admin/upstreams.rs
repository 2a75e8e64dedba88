//! `/v1/upstreams`.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{Json, extract::State, http::Method};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

use super::{Answer, Fleet, May, Replicas, Route, Time, VIEW, Words, drains::Drain};
use crate::{gateway::Core, upstream::Upstream};

/// How many upstreams are pinged at once, and for how long more pings are begun.
const AT_ONCE: usize = 64;
const PINGING_TIME: Duration = Duration::from_secs(2);

pub(super) fn routes() -> Vec<Route> {
    vec![Route::get(
        "/v1/upstreams",
        list,
        Words {
            id: "listUpstreams",
            summary: "List upstreams",
            description: "Lists the upstreams in the config's order, with how each has fared at \
                every replica. A server that has been used and is quiet gets a ping, at most once \
                in 3 seconds from each replica.",
        },
    )]
}

/// The upstreams that serve your tenant, or all upstreams if you see all tenants.
#[derive(Serialize, Deserialize, JsonSchema)]
struct UpstreamList {
    upstreams: Vec<UpstreamStatus>,
    replicas: Replicas,
}

/// An MCP server behind the gateway.
#[derive(Serialize, Deserialize, JsonSchema)]
struct UpstreamStatus {
    /// The upstream's name in the config.
    name: Arc<str>,
    transport: Transport,
    /// `enforce`, `observe`, or `public` for an upstream that needs no credential.
    mode: String,
    status: Health,
    /// When the first of the failures came that have not ended, or null unless it is failing.
    failing_since: Option<Time>,
    /// The replicas at which it is failing.
    failing_at: Vec<String>,
    /// When the server last answered a call.
    last_answer_at: Option<Time>,
    /// When a call or a ping to the server last failed.
    last_failure_at: Option<Time>,
    /// Why that failed.
    last_failure: Option<String>,
    /// How many calls are running.
    calls: i64,
    /// How many standing streams are open.
    streams: i64,
    /// How far its drain has come, or null unless an operator drains it.
    drain: Option<Drain>,
}

/// How the gateway reaches the server.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Transport {
    Stdio,
    Http,
}

/// An upstream is `failing` if its latest call or ping failed at any replica, and `unused` if no
/// call has ended yet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Health {
    Unused,
    Ok,
    Failing,
}

async fn list(
    operator: May<VIEW>,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
) -> Answer<UpstreamList> {
    core.enforcer.drains.try_refresh().await;
    let (tenant, began, body) = (operator.tenant.as_ref(), Instant::now(), json!({}));
    let running = running(&core, tenant);
    let own = Vec::from_iter(visible(&core, tenant).map(async |upstream| {
        let counts = running.get(&upstream.name).copied().unwrap_or_default();
        let may_ping = began.elapsed() < PINGING_TIME;
        let status = UpstreamStatus::of(upstream, fleet.name(), tenant, counts, may_ping).await;
        UpstreamStatus { drain: Drain::here(&core, &fleet, upstream).await, ..status }
    }));
    let (mut upstreams, (others, replicas)) = tokio::join!(
        stream::iter(own).buffered(AT_ONCE).collect::<Vec<_>>(),
        fleet.others::<UpstreamList>(Method::GET, "/v1/upstreams", &body)
    );
    for (replica, list) in others {
        for theirs in list.upstreams {
            match upstreams.iter_mut().find(|own| own.name == theirs.name) {
                Some(own) => own.add(&replica, theirs),
                None => upstreams.push(theirs),
            }
        }
    }
    for drain in upstreams.iter_mut().flat_map(|own| &mut own.drain) {
        drain.conclude(&core, &fleet, &replicas);
    }
    Ok(Json(UpstreamList { upstreams, replicas }))
}

impl UpstreamStatus {
    async fn of(
        upstream: &Upstream,
        replica: &str,
        tenant: Option<&String>,
        [calls, streams]: [i64; 2],
        may_ping: bool,
    ) -> Self {
        let pinged = if may_ping { upstream.ping(tenant, calls + streams > 0).await } else { None };
        let traffic = upstream.traffic_of(tenant);
        let called = traffic.last_outage();
        let outages = pinged.iter().chain(called.iter().filter(|_| traffic.is_failing()));
        let since = outages.clone().map(|outage| outage.since).min();
        let last = outages.max_by_key(|outage| outage.at).or(called.as_ref());
        Self {
            name: upstream.name.clone(),
            transport: if upstream.is_stdio() { Transport::Stdio } else { Transport::Http },
            mode: upstream.settings.mode_name().into(),
            status: match since {
                Some(_) => Health::Failing,
                None if traffic.is_used() => Health::Ok,
                None => Health::Unused,
            },
            failing_since: since.map(Time),
            failing_at: Vec::from_iter(since.map(|_| replica.into())),
            last_answer_at: traffic.last_answer().map(Time),
            last_failure_at: last.map(|outage| Time(outage.at)),
            last_failure: last.map(|outage| outage.failure.to_string()),
            calls,
            streams,
            drain: None,
        }
    }

    /// Takes in what another replica knows.
    fn add(&mut self, replica: &str, other: Self) {
        // A failure that lasts explains the status, and a later one that is over does not.
        let weight = |own: &Self| (own.status == Health::Failing, own.last_failure_at);
        if weight(&other) > weight(self) {
            (self.last_failure_at, self.last_failure) = (other.last_failure_at, other.last_failure);
        }
        self.status = self.status.max(other.status);
        self.failing_since = self.failing_since.into_iter().chain(other.failing_since).min();
        self.failing_at.extend(other.failing_at);
        self.failing_at.sort();
        self.last_answer_at = self.last_answer_at.max(other.last_answer_at);
        self.calls += other.calls;
        self.streams += other.streams;
        Drain::add(&mut self.drain, replica, other.drain);
    }
}

/// In the config's order, those that have a place for `tenant`.
pub(super) fn visible<'a>(
    core: &'a Core,
    tenant: Option<&'a String>,
) -> impl Iterator<Item = &'a Upstream> {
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
pub(super) fn running(core: &Core, tenant: Option<&String>) -> HashMap<Arc<str>, [i64; 2]> {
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
