//! Which stream is this gateway's, where the transmitter keeps no description to tell by.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::receiver::Receiver;
use crate::{
    clock,
    enforce::upgraded_at,
    lease::{StoreError, Table},
};

/// How long after an upgrade the stream that release 0.1.0 made is looked for.
const INHERITED_FOR: Duration = Duration::from_secs(24 * 3600);

pub(super) enum OnRecord {
    Id(String),
    /// The gateway was just upgraded from release 0.1.0, which kept no record.
    Inherited,
    Nothing,
}

/// The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
struct Record {
    v: u32,
    id: String,
}

/// `endpoint` is where the transmitter manages its streams.
pub(super) async fn on_record(receiver: &Receiver, endpoint: &str) -> Result<OnRecord, StoreError> {
    let store = &*receiver.enforcer.authority.store;
    let text = store.get(Table::Streams, &record_key(receiver, endpoint)).await?;
    if let Some(Record { id, .. }) = text.and_then(|text| serde_json::from_str(&text).ok()) {
        return Ok(OnRecord::Id(id));
    }
    let is_recent = |at: u64| at.saturating_add(clock::millis(INHERITED_FOR)) > clock::now();
    Ok(if upgraded_at(store).await?.is_some_and(is_recent) {
        OnRecord::Inherited
    } else {
        OnRecord::Nothing
    })
}

pub(super) async fn record(
    receiver: &Receiver,
    endpoint: &str,
    id: &str,
) -> Result<(), StoreError> {
    let text = serde_json::json!(Record { v: 1, id: id.into() }).to_string();
    receiver
        .enforcer
        .authority
        .store
        .put(Table::Streams, &record_key(receiver, endpoint), text, None)
        .await
}

fn record_key(receiver: &Receiver, endpoint: &str) -> String {
    let parts = [receiver.issuer.url.as_bytes(), endpoint.as_bytes()];
    receiver.enforcer.authority.secret.digest("stream", &parts).to_string()
}
