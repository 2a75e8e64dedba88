//! Reading a stream's configuration: whether it is this gateway's, and what it fails to deliver.
//! A credential may be shared, and polling another receiver's stream takes its events away.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{event, record::OnRecord};

/// How each gateway's description of its stream begins. Release 0.1.0 wrote no more.
pub(super) const PRODUCT: &str = "leasegate";
const ENDS_OF_SESSIONS: [&str; 2] = ["session-revoked", "sessions-revoked"];

/// The gateway's claims on a stream, from the strongest to none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Claim {
    Own,
    /// A gateway made it, and it does not say which.
    Unnamed,
    Foreign,
}

impl Claim {
    pub(super) fn on(stream: &Value, description: &str, record: &OnRecord) -> Self {
        match stream.get("description").and_then(Value::as_str).unwrap_or_default() {
            own if own == description => Self::Own,
            PRODUCT => Self::Unnamed,
            // A transmitter need not keep a description.
            "" => match record {
                OnRecord::Id(id) if stream.get("stream_id").is_some_and(|own| own == id) => {
                    Self::Own
                }
                OnRecord::Inherited if asks_the_same(stream) => Self::Unnamed,
                _ => Self::Foreign,
            },
            _ => Self::Foreign,
        }
    }
}

/// The short names of the requested types that `stream` does not deliver. One that its transmitter
/// says it never sends is no loss, unless that leaves nothing to end a session with.
pub(super) fn undelivered(stream: &Value) -> Vec<String> {
    let Some(delivered) = types(stream, "events_delivered") else { return Vec::new() };
    let supported = types(stream, "events_supported");
    let short = |kind: &String| kind.rsplit('/').next().unwrap_or_default().to_owned();
    let ends_sessions = delivered.iter().any(|kind| ENDS_OF_SESSIONS.contains(&&*short(kind)));
    let is_due = |kind: &&String| {
        supported.as_ref().is_none_or(|all| all.contains(*kind))
            || (!ends_sessions && kind.ends_with("/session-revoked"))
    };
    event::requested()
        .iter()
        .filter(is_due)
        .filter(|kind| !delivered.contains(*kind))
        .map(short)
        .collect()
}

/// A transmitter that does not show what was asked for delivers the part that it supports.
fn asks_the_same(stream: &Value) -> bool {
    let requested: BTreeSet<_> = event::requested().into_iter().collect();
    let supported = types(stream, "events_supported").unwrap_or(requested.clone());
    match types(stream, "events_requested") {
        Some(asked) => asked == requested,
        None => types(stream, "events_delivered") == Some(&requested & &supported),
    }
}

fn types(stream: &Value, list: &str) -> Option<BTreeSet<String>> {
    Some(
        stream.get(list)?.as_array()?.iter().filter_map(Value::as_str).map(str::to_owned).collect(),
    )
}
