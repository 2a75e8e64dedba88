//! Telling a process that hangs from one that is only slow.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

/// A program that has said nothing yet may be installing itself.
const START_TIME: Duration = Duration::from_secs(60);
/// Looking now and then spares each call a wake-up.
const LOOK_EVERY: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

/// How long a process has owed an answer without saying anything.
#[derive(Default)]
pub(super) struct Silence {
    state: Mutex<State>,
    wants_ping: Notify,
}

#[derive(Default, Clone, Copy)]
struct State {
    /// The first call since its last message. It counts though its client has given up.
    since: Option<Instant>,
    has_spoken: bool,
    /// An operator's ping waits for any message.
    is_asked: bool,
}

impl Silence {
    pub(super) fn called(&self) {
        self.state.lock().since.get_or_insert_with(Instant::now);
    }

    pub(super) fn heard(&self) {
        *self.state.lock() = State { since: None, has_spoken: true, is_asked: false };
    }

    pub(super) fn has_spoken(&self) -> bool {
        self.state.lock().has_spoken
    }

    /// Whether it has said nothing since [`Self::ask_for_a_word`].
    pub(super) fn is_asked(&self) -> bool {
        self.state.lock().is_asked
    }

    /// Has the process pinged, and returns once it says anything.
    pub(super) async fn ask_for_a_word(&self) {
        self.state.lock().is_asked = true;
        self.wants_ping.notify_one();
        while self.is_asked() {
            sleep(POLL).await;
        }
    }

    /// Sends the pings that [`Self::ask_for_a_word`] wants. Never returns.
    pub(super) async fn send_pings(&self, ping: impl Fn()) {
        loop {
            self.wants_ping.notified().await;
            ping();
        }
    }

    /// Returns once the silence has lasted for `timeout`, in spite of a `ping` halfway.
    pub(super) async fn lasts(&self, timeout: impl Fn() -> Duration, ping: impl Fn()) {
        loop {
            let (State { since, has_spoken, .. }, timeout) = (*self.state.lock(), timeout());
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
            while self.state.lock().since == since && pinged.elapsed() < timeout / 2 {
                sleep(LOOK_EVERY.min((timeout / 2).saturating_sub(pinged.elapsed()))).await;
            }
            if self.state.lock().since == since && (has_spoken || called.elapsed() >= START_TIME) {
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
