//! How the limit on open files is divided, so that clients cannot take what stops their work.

use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

/// For the store, the receipts, the issuers, their signals and cancels. A high limit gives them more.
const OWN: usize = 32;
/// A process takes its pipes and the handles by which it is watched.
const PER_PROCESS: usize = 6;

static LIMIT: LazyLock<usize> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok());
    limit.unwrap_or(usize::MAX).min(1 << 24)
});
static SPARE: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(spares()));

/// Leave to keep a connection to a server that no call needs.
pub(crate) fn spare() -> Option<SemaphorePermit<'static>> {
    SPARE.try_acquire().ok()
}

fn spares() -> usize {
    (*LIMIT / 8).min((*LIMIT / 32).max(1024))
}

/// How many connections an admin port may have.
pub(crate) fn for_operators() -> usize {
    (*LIMIT / 16).clamp(4, 1024)
}

/// How many processes a program may have, if it wants `own` and all programs together `all`.
pub(crate) fn for_program(own: usize, all: usize) -> usize {
    (own * most_processes() / all.max(1)).max(2).min(own)
}

fn most_processes() -> usize {
    *LIMIT / 3 / PER_PROCESS
}

/// How many connections clients may have beside so many `processes`. Each may need another to its
/// server.
pub(crate) fn for_clients(processes: usize) -> usize {
    let others = OWN + (*LIMIT / 16).min(256) + spares() + for_operators();
    (LIMIT.saturating_sub(others + processes.min(most_processes()) * PER_PROCESS) / 2).max(4)
}
