//! Asking a server whether it is there, when an operator looks. Calls cannot tell a frozen server
//! from a slow tool, and say nothing while there are none.

use std::time::Duration;

use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::{Failure, traffic::Outage};
use crate::clock;

/// A server is pinged at most once in this time, and not if it has answered a call within it.
pub(super) const PAUSE: Duration = Duration::from_secs(3);
const ANSWER_TIME: Duration = Duration::from_millis(1500);

const NO_ANSWER: Failure = Failure::Broken("the server did not answer a ping within 1.5 s");

/// When one server or process was last pinged, and what came of that.
#[derive(Default)]
pub(super) struct Pings(Mutex<Option<(Instant, Option<Outage>)>>);

impl Pings {
    /// Runs `ping`, unless one has just ended. An outage dates from the first ping that failed,
    /// or from this one if the server has answered a call since, at `answered_at`.
    pub(super) async fn run(
        &self,
        answered_at: Option<clock::UnixMs>,
        ping: impl Future<Output = Result<(), Failure>>,
    ) -> Option<Outage> {
        let mut last = self.0.lock().await;
        let earlier = last.and_then(|(_, outage)| outage).filter(|own| Some(own.at) > answered_at);
        if last.is_some_and(|(ended, _)| ended.elapsed() < PAUSE) {
            return earlier;
        }
        let at = clock::now();
        let failure = timeout(ANSWER_TIME, ping).await.unwrap_or(Err(NO_ANSWER)).err();
        let since = earlier.map_or(at, |earlier| earlier.since);
        let outage = failure.map(|failure| Outage { since, at, failure });
        *last = Some((Instant::now(), outage));
        outage
    }
}
