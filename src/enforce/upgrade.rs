//! When a state folder that release 0.1.0 served from was first served from by a later one.

use serde::{Deserialize, Serialize};

use super::steady;
use crate::{
    clock::{self, UnixMs},
    lease::{Store, StoreError, Table},
};

const NOTE: &str = "upgrade";

/// The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
struct Upgrade {
    v: u32,
    at: Option<UnixMs>,
}

/// `None` if 0.1.0 never served from it. This must be asked before the clock is first noted, since
/// that note, which only a serving gateway makes, is all that tells.
pub(crate) async fn upgraded_at(store: &dyn Store) -> Result<Option<UnixMs>, StoreError> {
    let has_served = store.get(Table::Notes, steady::NOTE).await?.is_some();
    if let Some(text) = store.get(Table::Notes, NOTE).await? {
        return Ok(serde_json::from_str(&text).ok().and_then(|own: Upgrade| own.at));
    }
    let at = has_served.then(clock::now);
    store
        .put(Table::Notes, NOTE, serde_json::json!(Upgrade { v: 1, at }).to_string(), None)
        .await?;
    Ok(at)
}
