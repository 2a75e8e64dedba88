//! `/v1/replicas`.

use std::sync::Arc;

use axum::{
    Json,
    extract::State,
    http::{Method, StatusCode},
};
use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    AllTenants, Answer, Body, Fleet, MANAGE, May, Problem, Reason, Route, Time, VIEW, Words,
    need_receipts,
};
use crate::{
    fleet::Member,
    gateway::Core,
    lease::{Event, Happening},
};

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/replicas",
            list,
            Words {
                id: "listReplicas",
                summary: "List replicas",
                description: "Lists the replicas that share this gateway's store, and says why any \
                    of them cannot be reached. One that has stopped stays listed for as long as \
                    receipts are kept.",
            },
        ),
        Route::post(
            "/v1/replicas/forget",
            forget,
            Words {
                id: "forgetReplica",
                summary: "Forget a replica",
                description: "Takes a replica that will not return off the list, so that answers \
                    no longer name it as missing. It is listed again if it starts.",
            },
        )
        .fails(StatusCode::NOT_FOUND, "No replica has this name.")
        .fails(StatusCode::CONFLICT, "The replica is running."),
    ]
}

/// The replicas of this gateway.
#[derive(Serialize, JsonSchema)]
struct ReplicaList {
    replicas: Vec<Replica>,
}

/// One process of the gateway, with its own state folder and receipts.
#[derive(Serialize, JsonSchema)]
struct Replica {
    name: String,
    /// Whether it is the one that answers you.
    is_this: bool,
    /// Where the others call it.
    url: Option<String>,
    /// When it was last known to run, to within an hour.
    seen_at: Option<Time>,
    /// Why it cannot be reached, or null if it can.
    problem: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Forget {
    /// The replica's name.
    name: String,
    #[serde(flatten)]
    reason: Reason,
}

/// A replica that is no longer listed.
#[derive(Serialize, JsonSchema)]
struct Forgotten {
    name: String,
}

async fn list(
    _: May<VIEW>,
    _: AllTenants,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
) -> Answer<ReplicaList> {
    let (mut members, fleet) = (core.peers.members().await, &fleet);
    let describe = |name: &str, member: Option<&Member>, problem| Replica {
        name: name.into(),
        is_this: name == fleet.name(),
        url: member.and_then(|own| Some(own.address.as_ref()?.url.clone())),
        seen_at: member.map(|own| Time(own.seen_at)),
        problem,
    };
    let this = describe(fleet.name(), members.remove(fleet.name()).as_ref(), None);
    let probes = members.iter().map(|(name, member)| async move {
        describe(name, Some(member), problem_of(fleet, name, member).await)
    });
    let replicas = [this].into_iter().chain(join_all(probes).await).collect();
    Ok(Json(ReplicaList { replicas }))
}

async fn forget(
    operator: May<MANAGE>,
    _: AllTenants,
    State(core): State<Arc<Core>>,
    Body(Forget { name, reason }): Body<Forget>,
) -> Answer<Forgotten> {
    let alive = core.authority.store.shared().map(|shared| shared.alive()).unwrap_or_default();
    if name == core.peers.name() || alive.contains(&name) {
        let words = "this replica is running, or stopped only seconds ago";
        return Err(Problem(StatusCode::CONFLICT, words.into()));
    } else if !core.peers.members().await.contains_key(&name) {
        return Err(Problem::not_found("no replica has this name; see `leasegate replicas`"));
    }
    need_receipts(&core)?;
    let event =
        operator.event(Happening::ReplicaForgotten).with_details(json!({ "replica": name }));
    core.authority.record(Event { reason: Some(reason.checked()?), ..event }).await?;
    core.peers.forget(&name).await?;
    Ok(Json(Forgotten { name }))
}

async fn problem_of(fleet: &Fleet, name: &str, member: &Member) -> Option<String> {
    let asked = fleet.ask::<Value>((name, member), &Method::GET, "/v1/me".into(), Value::Null);
    match asked.await {
        Ok(Ok(_)) => None,
        Ok(Err(Problem(_, words))) => Some(words),
        Err(error) => Some(error.to_string()),
    }
}
