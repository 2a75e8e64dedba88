//! `/v1/sinks`.

use std::sync::Arc;

use axum::{Json, extract::State, http::Method};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{AllTenants, Answer, Fleet, May, Replicas, Route, VIEW, Words};
use crate::{gateway::Core, sinks::SinkStatus};

const PATH: &str = "/v1/sinks";

pub(super) fn routes() -> Vec<Route> {
    vec![Route::get(
        PATH,
        sinks,
        Words {
            id: "listSinks",
            summary: "List sinks",
            description: "Shows how far each sink has come at each replica, and why it fails if it \
                does. Each replica sends its own receipts.",
        },
    )]
}

/// The sinks of this replica, and then those of the others.
#[derive(Serialize, Deserialize, JsonSchema)]
struct SinkList {
    sinks: Vec<SinkStatus>,
    replicas: Replicas,
}

async fn sinks(
    _: May<VIEW>,
    _: AllTenants,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
) -> Answer<SinkList> {
    let (others, replicas) = fleet.others::<SinkList>(Method::GET, PATH, &Value::Null).await;
    let mut sinks = core.sinks.statuses(&core.settings, &core.journal);
    sinks.extend(others.into_iter().flat_map(|(_, list)| list.sinks));
    Ok(Json(SinkList { sinks, replicas }))
}
