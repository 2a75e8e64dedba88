//! Starting a background job again when it panics.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::health::Failures;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A job that has run this long again counts as well.
const RECOVERY_TIME: Duration = Duration::from_secs(10);

/// Runs `job` until it returns, or the handle is dropped. One that dies again before it has
/// recovered is among the `failures` until it has.
pub(super) fn supervise<Job: Future<Output = ()> + Send>(
    name: &'static str,
    failures: Arc<Failures>,
    job: impl Fn() -> Job + Send + 'static,
) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        let (mut pause, mut recovers_at) = (FIRST_PAUSE, None);
        while AssertUnwindSafe(job()).catch_unwind().await.is_err() {
            tracing::error!("{name} died, and is started again; please report this as a bug");
            let is_series = recovers_at.is_some_and(|at| Instant::now() < at);
            pause = if is_series { LONGEST_PAUSE.min(2 * pause) } else { FIRST_PAUSE };
            let until = *recovers_at.insert(Instant::now() + pause + RECOVERY_TIME);
            if is_series {
                failures.note_until(until);
            }
            sleep(pause).await;
        }
    }))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_job_that_dies_is_started_again_and_counts_as_failing_while_that_repeats() {
        for deaths in [0, 1, 4] {
            let (failures, starts) = (Arc::<Failures>::default(), Arc::<AtomicUsize>::default());
            let counted = starts.clone();
            let _job = supervise("a job", failures.clone(), move || {
                let dies = counted.fetch_add(1, SeqCst) < deaths;
                async move { assert!(!dies, "planted") }
            });
            sleep(LONGEST_PAUSE).await;
            assert_eq!((starts.load(SeqCst), failures.any()), (deaths + 1, deaths > 1));
            sleep(RECOVERY_TIME).await;
            assert_eq!((starts.load(SeqCst), failures.any()), (deaths + 1, false));
        }
    }
}
