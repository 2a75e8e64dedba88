//! Fetching events from a transmitter (RFC 8936).

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::Method;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep_until};

use super::{Refused, receiver::Receiver};
use crate::client::BoxError;

const MAX_EVENTS: usize = 100;
/// How long a transmitter may hold a poll open.
const POLL_TIME: Duration = Duration::from_secs(60);
/// For one that answers at once when it has nothing.
const POLL_EVERY: Duration = Duration::from_secs(1);

/// Returns only a failure. An event is acknowledged once it is stored, and not before.
pub(super) async fn poll(receiver: &Arc<Receiver>, url: &str) -> Result<(), BoxError> {
    let (mut ack, mut errors) = (Vec::new(), Map::new());
    loop {
        let began = Instant::now();
        let wish = json!({ "maxEvents": MAX_EVENTS, "returnImmediately": false, "ack": ack, "setErrs": errors });
        let answer =
            match receiver.transmitter.call(Method::POST, url, Some(&wish), POLL_TIME).await? {
                Some((status, answer)) if status.is_success() => answer,
                Some((status, _)) => return Err(format!("a poll got {status}").into()),
                None => continue,
            };
        let events = answer.get("sets").and_then(Value::as_object);
        let events: Vec<_> = events.ok_or("a poll's answer has no `sets`")?.iter().collect();
        let earlier = std::mem::take(&mut ack);
        errors.clear();
        for events in events.chunks(MAX_EVENTS) {
            let receipts =
                events.iter().map(|(_, e)| receiver.receive(e.as_str().unwrap_or_default()));
            for ((id, _), outcome) in events.iter().zip(join_all(receipts).await) {
                match outcome {
                    Ok(()) => ack.push((*id).clone()),
                    Err(Refused::Unavailable) => {}
                    Err(refused) => errors.extend(refused.json().map(|e| ((*id).clone(), e))),
                }
            }
        }
        if let Some(error) = errors.values().next() {
            receiver
                .complain(format!("{} polled events were refused, one with {error}", errors.len()));
        }
        // One that ignores acknowledgements must not be polled without a pause either.
        if ack.iter().all(|id| earlier.contains(id)) {
            sleep_until(began + POLL_EVERY).await;
        }
    }
}
