//! The threads for long work. The kernel prefers the threads that serve calls to these.

use std::{
    collections::HashMap,
    sync::{LazyLock, Once},
    thread,
};

use parking_lot::{Condvar, Mutex};

use super::{Holder, rota::Rota};
use crate::secret::Digest;

pub(super) const NAME: &str = "long-work";

type Job = Box<dyn FnOnce() + Send>;

static JOBS: LazyLock<Mutex<Jobs>> = LazyLock::new(Mutex::default);
static HAS_WORK: Condvar = Condvar::new();

#[derive(Default)]
struct Jobs {
    /// A request has one job here at most, so the limits on requests bound this.
    waiting: Rota<Job>,
    /// How many threads each tenant has now.
    running: HashMap<Digest, usize>,
}

/// A job that `continues` earlier work goes ahead of its principal's others. If they all advanced
/// together, they could all end too late.
pub(super) fn submit(holder: Holder, job: Job, continues: bool) {
    static START: Once = Once::new();
    // One tenant may have a thread for each core. The one beyond that is always there for another.
    START.call_once(|| {
        for _ in 0..=cores() {
            if let Err(error) = thread::Builder::new().name(NAME.into()).spawn(work) {
                tracing::error!("cannot start a thread for long work: {error}");
            }
        }
    });
    let push = if continues { Rota::push_first } else { Rota::push };
    push(&mut JOBS.lock().waiting, holder, job);
    HAS_WORK.notify_one();
}

pub(super) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

fn work() {
    // A third of a serving thread's weight. Elsewhere this would apply to the whole process.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::nice(5);
    let mut jobs = JOBS.lock();
    loop {
        let Jobs { waiting, running } = &mut *jobs;
        let has_room =
            |holder: Holder, _: &Job| running.get(&holder.tenant).is_none_or(|own| *own < cores());
        let Some((Holder { tenant, .. }, job)) = waiting.pop(has_room) else {
            HAS_WORK.wait(&mut jobs);
            continue;
        };
        *running.entry(tenant).or_default() += 1;
        drop(jobs);
        job();
        jobs = JOBS.lock();
        jobs.running.retain(|own, count| {
            *count -= usize::from(*own == tenant);
            *count > 0
        });
    }
}
