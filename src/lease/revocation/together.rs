//! Work that serves everyone who asked for it before it began, such as a flush.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tokio::sync::Mutex;

/// Runs one at a time. Those who wait together share the next run, and never one that is under
/// way, which may have missed what they did before they asked.
pub(crate) struct Together<T> {
    begun: AtomicU64,
    /// The number and the outcome of the last run that finished.
    last: Mutex<Option<(u64, T)>>,
}

impl<T: Clone> Together<T> {
    /// If the one who runs it is dropped, the next in line runs its own `work`.
    pub(crate) async fn run(&self, work: impl Future<Output = T>) -> T {
        let arrived = self.begun.load(SeqCst);
        let mut last = self.last.lock().await;
        if let Some((_, outcome)) = last.as_ref().filter(|(number, _)| *number > arrived) {
            return outcome.clone();
        }
        let number = self.begun.fetch_add(1, SeqCst) + 1;
        last.insert((number, work.await)).1.clone()
    }
}

impl<T> Default for Together<T> {
    fn default() -> Self {
        Self { begun: 0.into(), last: Mutex::new(None) }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;
    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn those_who_wait_share_the_next_run_though_the_first_is_dropped() {
        let (together, second) = (Together::default(), Duration::from_secs(1));
        let run = |name: u8| {
            together.run(async move {
                sleep(second).await;
                name
            })
        };
        assert_eq!(join_all([1, 2, 3, 4].map(run)).await, [1, 2, 2, 2]);
        let (dropped, rest) = tokio::join!(timeout(second / 2, run(5)), join_all([6, 7].map(run)));
        assert_eq!((dropped.ok(), rest), (None, vec![6, 6]));
    }
}
