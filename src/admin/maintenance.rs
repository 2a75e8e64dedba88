//! `/v1/reload` and `/v1/backup`.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::{AllTenants, Answer, Live, MANAGE, May, Problem, Route, Words};
use crate::{gateway::Core, lease::Happening, store::Backup};

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::post(
            "/v1/reload",
            reload,
            Words {
                id: "reload",
                summary: "Reload the config",
                description: "Makes this replica read its config, policy and certificates again. \
                    Either every change is applied or none is. Every lease ends.",
            },
        )
        .fails(StatusCode::BAD_REQUEST, "The new config is not valid, or needs a restart."),
        Route::get(
            "/v1/backup",
            backup,
            Words {
                id: "getBackup",
                summary: "Back up the embedded store",
                description: "Returns the embedded store as of one moment. Save the answer \
                    unchanged as the file for `leasegate restore`. The backup is useless without \
                    the gateway's secret, which is not in the backup.",
            },
        )
        .fails(StatusCode::BAD_REQUEST, "The gateway's store is Redis."),
    ]
}

/// The new config is in force.
#[derive(Serialize, JsonSchema)]
struct Reloaded {
    /// Always true.
    reloaded: bool,
}

/// The store hands its backup over as JSON.
#[derive(Serialize, JsonSchema)]
#[schemars(inline, description = "")]
struct Taken(#[schemars(with = "Backup")] Value);

async fn reload(
    operator: May<MANAGE>,
    _: AllTenants,
    State(live): State<Live>,
) -> Answer<Reloaded> {
    let stopped = "no gateway runs with this `state_dir`, so there is nothing to reload";
    let reload = live.reload.ok_or_else(|| Problem::bad(stopped))?;
    reload().await.map_err(Problem::bad)?;
    (live.core)().authority.note(operator.event(Happening::Reloaded));
    Ok(Json(Reloaded { reloaded: true }))
}

async fn backup(
    operator: May<MANAGE>,
    _: AllTenants,
    State(core): State<Arc<Core>>,
) -> Answer<Taken> {
    if core.settings.store.is_some() {
        return Err(Problem::bad("this gateway's store is Redis; back it up with Redis's tools"));
    }
    // Not waited for: a full disk is a time to take a backup.
    core.authority.note(operator.event(Happening::BackedUp));
    let backup = tokio::task::spawn_blocking(move || core.authority.store.backup()).await;
    Ok(Json(Taken(backup.map_err(Problem::retry)??)))
}
