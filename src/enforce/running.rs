//! Finding and stopping what this replica runs.

use uuid::Uuid;

use crate::{
    lease::{Authority, Cause, Event, Execution, Happening, Key, Stage, Stop, Task, WatchId},
    secret::Digest,
};

/// Ends all that this replica runs for a cancelled task.
pub(super) fn stop_work(authority: &Authority, task: Uuid, owner: Digest, cause: Cause) {
    let waits = |call: &Execution| call.waits_for(task);
    for execution in authority.executions.of_owner(owner, waits) {
        execution.stop(Stop::Cancelled(cause));
    }
    authority.jobs.advance(task, Stage::Cancelled(cause));
}

/// Returns the watches that began under one of `keys`, or whose owner's stored caller has one.
pub(super) fn watches_under(authority: &Authority, keys: &[Key]) -> Vec<WatchId> {
    let owners = authority.executions.owners(keys).into_iter().map(Key::owner);
    authority.watches.find(&owners.chain(keys.iter().copied()).collect::<Vec<_>>())
}

pub(super) fn event(task: &Task, what: Happening) -> Event {
    Event::new(what, task.id, Some(&task.record.access.upstream), task.record.caller.names())
}
