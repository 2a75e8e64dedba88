//! The time by which records are purged. It follows the wall clock forward at twice the speed of the
//! monotonic one at most, across restarts too, so that no jump purges what still matters.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    clock::{self, UnixMs},
    lease::{Store, Table},
};

pub(super) const NOTE: &str = "clock";
const NOTE_EVERY: Duration = Duration::from_secs(600);

pub(super) struct SteadyClock {
    time: UnixMs,
    read: Instant,
    noted: Option<Instant>,
}

impl SteadyClock {
    pub(super) async fn load(store: &dyn Store) -> Self {
        // The first note of the time would make a new state folder look like an upgraded one.
        _ = super::upgraded_at(store).await;
        let noted = store.get(Table::Notes, NOTE).await.ok().flatten().and_then(|t| t.parse().ok());
        Self { time: noted.unwrap_or_else(clock::now), read: Instant::now(), noted: None }
    }

    pub(super) async fn now(&mut self, store: &dyn Store) -> UnixMs {
        let (wall, passed) =
            (clock::now(), std::mem::replace(&mut self.read, Instant::now()).elapsed());
        self.time = wall.clamp(self.time, self.time.saturating_add(2 * clock::millis(passed)));
        if self.noted.is_none_or(|at| at.elapsed() > NOTE_EVERY) {
            self.noted = Some(Instant::now());
            _ = store.put(Table::Notes, NOTE, self.time.to_string(), None).await;
        }
        self.time.min(wall)
    }
}
