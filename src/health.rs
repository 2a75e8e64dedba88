//! Logging that an outside party fails once for each outage, and not for each request.

use std::{fmt::Display, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

/// A party that fails only now and then gets one warning in this time.
const QUIET_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Health {
    name: String,
    /// When the last warning was, and whether it still stands.
    warned: Mutex<Option<(Instant, bool)>>,
}

impl Health {
    pub(crate) fn new(name: String) -> Self {
        Self { name, warned: Mutex::new(None) }
    }

    pub(crate) fn note<T>(&self, outcome: Result<T, impl Display>) -> Option<T> {
        let mut warned = self.warned.lock();
        match (&outcome, &mut *warned) {
            (Ok(_), Some((_, stands @ true))) => {
                *stands = false;
                tracing::info!("{} works again", self.name);
            }
            (Ok(_), _) | (Err(_), Some((_, true))) => {}
            (Err(_), Some((at, _))) if at.elapsed() < QUIET_TIME => {}
            (Err(error), _) => {
                *warned = Some((Instant::now(), true));
                tracing::warn!("{} fails: {error}", self.name);
            }
        }
        outcome.ok()
    }
}
