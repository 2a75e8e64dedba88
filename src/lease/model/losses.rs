//! When the store last lost records. What it may have forgotten is taken to be the worst: grants
//! are spent, rounds are answered, and everything was read.

use serde::{Deserialize, Serialize};

use crate::{
    clock::{self, UnixMs},
    lease::{Store, StoreError, Table},
};

/// The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Loss {
    v: u32,
    at: UnixMs,
}

impl Loss {
    pub(crate) const KEY: &str = "last";

    /// What is stored for a loss that is found now.
    pub(crate) fn now() -> String {
        serde_json::json!(Self { v: 1, at: clock::now() }).to_string()
    }

    pub(crate) async fn declare(store: &dyn Store) -> Result<(), StoreError> {
        store.put(Table::Losses, Self::KEY, Self::now(), None).await
    }

    /// When the last one was found.
    pub(crate) async fn last(store: &dyn Store) -> Result<Option<UnixMs>, StoreError> {
        let read = |text: String| serde_json::from_str(&text).map(|loss: Self| loss.at);
        let last = store.get(Table::Losses, Self::KEY).await?.map(read).transpose();
        last.or(Err(StoreError("the record of its last loss cannot be read".into())))
    }
}
