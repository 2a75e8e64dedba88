//! `/v1/upstreams/drain` and `/v1/upstreams/resume`, and how far a drain has come.

use std::{collections::HashSet, sync::Arc};

use axum::{
    Json,
    extract::State,
    http::{Method, StatusCode},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use super::{
    AllTenants, Answer, Body, Fleet, MANAGE, MAX_NAME, May, Problem, Replicas, Route, Time, Words,
    need_receipts, values::OptionalReason,
};
use crate::{
    gateway::Core,
    lease::{Event, Happening},
    upstream::Upstream,
};

const DRAIN: &str = "/v1/upstreams/drain";
const RESUME: &str = "/v1/upstreams/resume";
const UNKNOWN: &str = "No upstream has this name.";

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::post(
            DRAIN,
            drain,
            Words {
                id: "drainUpstream",
                summary: "Drain an upstream",
                description: "Makes every replica refuse new calls and sessions for one upstream, \
                    while its running work finishes. It returns at once with what is left, and is \
                    safe to repeat. The drain lasts until you resume the upstream.",
            },
        )
        .fails(StatusCode::NOT_FOUND, UNKNOWN),
        Route::post(
            RESUME,
            resume,
            Words {
                id: "resumeUpstream",
                summary: "Resume an upstream",
                description: "Ends an upstream's drain at every replica, and forgets which tools \
                    its server has listed. It is safe to repeat.",
            },
        )
        .fails(StatusCode::NOT_FOUND, UNKNOWN),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Named {
    /// The upstream's name in the config.
    #[schemars(example = &"docs")]
    name: String,
    /// Why you do this, in at most 1024 bytes. The receipt keeps the reason, encrypted.
    #[schemars(length(max = MAX_NAME), example = &"upgrade to 2.1")]
    reason: Option<String>,
}

/// The order is in force at the replicas that were searched. The others follow it within a second
/// of reaching the store.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "DrainOrder")]
struct Ordered {
    /// The upstream's name.
    name: String,
    /// How far its drain has come, or null if it has been resumed.
    drain: Option<Drain>,
    replicas: Replicas,
}

/// An upstream's drain. For an operator of one tenant, it covers only that tenant's work.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(super) struct Drain {
    state: DrainState,
    /// When the drain began.
    since: Time,
    /// Who ordered it. An operator of one tenant gets null.
    operator: Option<Arc<str>>,
    /// The reason that they gave. An operator of one tenant gets null.
    reason: Option<String>,
    left: Left,
    /// How many finished tasks have results that only the HTTP server holds, because they are too
    /// large for the gateway or the store has no room. The drain does not wait for them.
    unkept_results: usize,
    /// One sentence for each reason why more may be left than is counted.
    gaps: Vec<String>,
    /// Only another replica is sent these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    round_ids: Option<RoundIds>,
}

/// An upstream is `drained` once nothing is left and there are no gaps.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum DrainState {
    Draining,
    Drained,
}

/// What still needs the server, at all replicas together.
#[derive(Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "WorkLeft")]
struct Left {
    /// Calls in flight, with those that are held open for an approval.
    calls: usize,
    /// Calls of several rounds that wait for their client's input.
    rounds: usize,
    /// Tasks that run, or whose results the gateway has yet to fetch.
    tasks: usize,
    /// Processes of a stdio server.
    processes: usize,
}

/// One replica may ask for a round, and another get it.
#[derive(Default, Serialize, Deserialize)]
struct RoundIds {
    open: Vec<Uuid>,
    answered: HashSet<Uuid>,
}

async fn drain(
    operator: May<MANAGE>,
    _: AllTenants,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Body(named): Body<Named>,
) -> Answer<Ordered> {
    order(&core, &fleet, named, operator.event(Happening::DrainStarted)).await
}

async fn resume(
    operator: May<MANAGE>,
    _: AllTenants,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Body(named): Body<Named>,
) -> Answer<Ordered> {
    order(&core, &fleet, named, operator.event(Happening::DrainEnded)).await
}

async fn order(core: &Core, fleet: &Fleet, named: Named, event: Event) -> Answer<Ordered> {
    let (Named { name, reason }, is_drain) = (named, event.what == Happening::DrainStarted);
    let (reason, drains) = (OptionalReason { reason }.checked()?, &core.enforcer.drains);
    let upstream = core.upstreams.get(&*name);
    drains.refresh().await?;
    // The drain of an upstream that has left the config can still be ended.
    if upstream.is_none() && (is_drain || drains.of(&name).is_none()) {
        return Err(Problem::not_found("no upstream has this name; see `leasegate upstreams`"));
    }
    if !fleet.is_peer() {
        if !is_drain {
            need_receipts(core)?;
        }
        if drains.order(&name, is_drain, reason.clone()).await? {
            core.authority.note(Event { upstream: Some(name.as_str().into()), reason, ..event });
        }
    }
    core.enforcer.wind_down.end_outdated_processes();
    let (path, body) = (if is_drain { DRAIN } else { RESUME }, json!({ "name": name }));
    let (others, replicas) = fleet.others::<Ordered>(Method::POST, path, &body).await;
    let mut drain = match upstream {
        Some(upstream) => Drain::here(core, fleet, upstream).await,
        None => None,
    };
    for (replica, theirs) in others {
        Drain::add(&mut drain, &replica, theirs.drain);
    }
    drain.iter_mut().for_each(|drain| drain.conclude(core, fleet, &replicas));
    Ok(Json(Ordered { name, drain, replicas }))
}

impl Drain {
    /// What this replica knows. Returns `None` unless `upstream` drains.
    pub(super) async fn here(core: &Core, fleet: &Fleet, upstream: &Upstream) -> Option<Self> {
        let order = core.enforcer.drains.of(&upstream.name)?;
        let tenant = fleet.operator().tenant.as_ref();
        let own = core.enforcer.wind_down.left(upstream, tenant).await;
        let unread = || format!("Replica {} could not read the tasks.", fleet.name());
        Some(Self {
            state: DrainState::Draining,
            since: Time(order.at),
            operator: order.operator.filter(|_| tenant.is_none()),
            reason: order.reason.filter(|_| tenant.is_none()),
            left: Left {
                calls: own.calls,
                rounds: 0,
                tasks: own.tasks.unwrap_or_default(),
                processes: own.processes,
            },
            unkept_results: own.unkept_results,
            gaps: Vec::from_iter(own.tasks.is_none().then(unread)),
            round_ids: Some(RoundIds {
                open: own.open_rounds,
                answered: own.answered_rounds.into_iter().collect(),
            }),
        })
    }

    /// Takes in what another `replica` knows.
    pub(super) fn add(own: &mut Option<Self>, replica: &str, other: Option<Self>) {
        match (own.as_mut(), other) {
            (Some(own), Some(Self { left, unkept_results, gaps, round_ids, .. })) => {
                own.left.calls += left.calls;
                own.left.tasks += left.tasks;
                own.left.processes += left.processes;
                own.unkept_results += unkept_results;
                own.gaps.extend(gaps);
                let (ids, theirs) =
                    (own.round_ids.get_or_insert_default(), round_ids.unwrap_or_default());
                ids.open.extend(theirs.open);
                ids.answered.extend(theirs.answered);
            }
            (Some(own), None) => own.gaps.push(format!("Replica {replica} is not draining yet.")),
            (None, Some(mut other)) => {
                other.gaps.push(format!("Replica {replica} is draining, and this one is not."));
                *own = Some(other);
            }
            (None, None) => {}
        }
    }

    /// Works out the state, once every replica has been heard or found missing.
    pub(super) fn conclude(&mut self, core: &Core, fleet: &Fleet, replicas: &Replicas) {
        if fleet.is_peer() {
            return;
        }
        let RoundIds { open, answered } = self.round_ids.take().unwrap_or_default();
        self.left.rounds = open.iter().filter(|id| !answered.contains(id)).count();
        // One that has stopped stays listed as missing, and runs nothing.
        let alive = core.authority.store.shared().map(|shared| shared.alive()).unwrap_or_default();
        let silent = replicas.missing.iter().filter(|name| alive.contains(name));
        self.gaps.extend(silent.map(|name| format!("Replica {name} runs, and did not answer.")));
        if self.left == Left::default() && self.gaps.is_empty() {
            self.state = DrainState::Drained;
        }
    }
}
