//! One gateway for each replica's name. Two would write two chains of receipts under it, and
//! each take the other's tasks for its own.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::link::Link;
use crate::client::BoxError;

/// Several beats, so that a gateway which runs is heard.
const LISTEN_TIME: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
#[error(
    "another gateway runs under this replica's name, so this `state_dir` is a copy of that \
     gateway's; start each replica with its own empty `state_dir`"
)]
pub(super) struct Taken;

/// Takes `name` for the process `instance`, unless another beats under it. One that was only
/// paused finds at its next beat that it has lost the name.
pub(super) async fn take(link: &Link, name: &str, instance: &str) -> Result<(), BoxError> {
    let heard = || link.call::<Option<String>>("last_beat", (name, instance));
    let (first, deadline) = (heard().await?, Instant::now() + LISTEN_TIME);
    while first.is_some() && Instant::now() < deadline {
        sleep(POLL).await;
        if heard().await?.is_some_and(|now| Some(now) != first) {
            return Err(Taken.into());
        }
    }
    Ok(link.call("take_name", (name, instance)).await?)
}
