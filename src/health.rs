//! What fails for now: an outside party, which is logged once for each outage and not for each
//! request, or a background job.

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

/// Whether any background job keeps dying, which makes the gateway not ready.
#[derive(Default)]
pub(crate) struct Failures(Mutex<Option<Instant>>);

impl Failures {
    pub(crate) fn note_until(&self, until: Instant) {
        let mut latest = self.0.lock();
        *latest = latest.max(Some(until));
    }

    pub(crate) fn any(&self) -> bool {
        self.0.lock().is_some_and(|until| Instant::now() < until)
    }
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
