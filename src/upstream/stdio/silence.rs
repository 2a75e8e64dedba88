//! Telling a process that hangs from one that is only slow.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// A program that has said nothing yet may be installing itself.
const START_TIME: Duration = Duration::from_secs(60);
/// Looking now and then spares each call a wake-up.
const LOOK_EVERY: Duration = Duration::from_secs(2);

/// How long a process has owed an answer without saying anything.
#[derive(Default)]
pub(super) struct Silence(Mutex<State>);

#[derive(Default, Clone, Copy)]
struct State {
    /// The first call since its last message. It counts though its client has given up.
    since: Option<Instant>,
    has_spoken: bool,
}

impl Silence {
    pub(super) fn called(&self) {
        self.0.lock().since.get_or_insert_with(Instant::now);
    }

    pub(super) fn heard(&self) {
        *self.0.lock() = State { since: None, has_spoken: true };
    }

    /// Returns once the silence has lasted for `timeout`, in spite of a `ping` halfway.
    pub(super) async fn lasts(&self, timeout: impl Fn() -> Duration, ping: impl Fn()) {
        loop {
            let (State { since, has_spoken }, timeout) = (*self.0.lock(), timeout());
            let Some(called) = since else {
                sleep(LOOK_EVERY.min(timeout / 2)).await;
                continue;
            };
            if called.elapsed() < timeout / 2 {
                sleep(LOOK_EVERY.min((timeout / 2).saturating_sub(called.elapsed()))).await;
                continue;
            }
            ping();
            let pinged = Instant::now();
            while self.0.lock().since == since && pinged.elapsed() < timeout / 2 {
                sleep(LOOK_EVERY.min((timeout / 2).saturating_sub(pinged.elapsed()))).await;
            }
            if self.0.lock().since == since && (has_spoken || called.elapsed() >= START_TIME) {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_process_that_ignores_a_call_and_a_ping_hangs() {
        const TIMEOUT: Duration = Duration::from_secs(10);
        for (has_spoken, is_called, answers, after) in [
            (true, true, false, Some(TIMEOUT)),
            (false, true, false, Some(START_TIME)),
            (true, true, true, None),
            (true, false, false, None),
        ] {
            let (silence, began) = (Silence::default(), Instant::now());
            has_spoken.then(|| silence.heard());
            is_called.then(|| silence.called());
            let lasts = silence.lasts(|| TIMEOUT, || _ = answers.then(|| silence.heard()));
            assert_eq!(timeout(TIMEOUT * 100, lasts).await.ok().map(|()| began.elapsed()), after);
        }
    }
}
