//! What nobody waits for: cancels that are owed, expired records and idle processes.

use std::{
    sync::atomic::Ordering::SeqCst,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};

use super::{Enforcer, Probe, cancel::AT_ONCE, steady::SteadyClock};
use crate::{
    clock,
    health::Health,
    lease::{Cause, StoreError, Task},
    upstream::To,
};

const PAUSE: Duration = Duration::from_millis(500);
const BATCH_LENGTH: usize = 256;
/// After this much of one sweep, tasks whose TTL has ended are put off and no server is asked about
/// them, so that a slow server holds up no cancel.
const ASKING_TIME: Duration = Duration::from_secs(1);

/// Never returns. A failed step is tried again next time, and the store logs its own failure.
pub(super) async fn sweep(enforcer: &Enforcer) {
    let tasks = async {
        // A crash may have come between a revocation and its cancels.
        for revocation in enforcer.authority.revocations.in_force() {
            _ = enforcer.revoker.cancel_tasks_of(&revocation.subject).await;
        }
        let health = Health::new("finding the tasks that are due".into());
        let mut began = Instant::now();
        loop {
            let due = health.note(own_due_tasks(enforcer).await).unwrap_or_default();
            let settled = stream::iter(due)
                .map(|task| settle(enforcer, task, began))
                .buffer_unordered(AT_ONCE);
            if settled.filter(|outcome| std::future::ready(outcome.is_ok())).count().await
                < BATCH_LENGTH
            {
                tokio::time::sleep(PAUSE).await;
                began = Instant::now();
            }
        }
    };
    // The chores run apart from the tasks, since those wait for servers.
    let chores = async {
        let store = &*enforcer.authority.store;
        let mut steady = SteadyClock::load(store).await;
        for round in 0u64.. {
            enforcer.servers.upstreams.load().values().for_each(|upstream| upstream.reap_idle());
            enforcer.wind_down.end_outdated_processes();
            // Introspection announces no revocation.
            enforcer.fences.kill_revoked();
            let permits = &enforcer.authority.permits;
            if permits.needs_sweep.swap(false, SeqCst)
                && enforcer.authority.permits.sweep().await.is_err()
            {
                permits.needs_sweep.store(true, SeqCst);
            }
            _ = enforcer.authority.revocations.save().await;
            _ = enforcer.authority.tasks.save().await;
            let now = steady.now(store).await;
            _ = store.purge(now).await;
            // Purging looks at every entry, so it is done seldom.
            if round.is_multiple_of(20) {
                enforcer.authority.revocations.purge(now);
                _ = enforcer.authority.tasks.remove_unreadable().await;
            }
            enforcer.consents.clear_if_needed().await;
            tokio::time::sleep(PAUSE).await;
        }
    };
    let cookies = async {
        loop {
            enforcer.consents.vault.jars.refresh().await;
            tokio::time::sleep(PAUSE).await;
        }
    };
    let charges = async {
        loop {
            _ = enforcer.authority.room.flush().await;
            tokio::time::sleep(PAUSE).await;
        }
    };
    let (drains, results) = (enforcer.drains.follow(), enforcer.wind_down.keep_results());
    tokio::join!(tasks, chores, cookies, charges, drains, results);
}

/// Looks further only while all that is due is another replica's.
async fn own_due_tasks(enforcer: &Enforcer) -> Result<Vec<Task>, StoreError> {
    for limit in [BATCH_LENGTH, 16 * BATCH_LENGTH] {
        let mut due = enforcer.authority.tasks.due(limit).await?;
        let is_all = due.len() < limit;
        due.retain(|task| enforcer.servers.is_mine(task));
        if is_all || !due.is_empty() {
            return Ok(due);
        }
    }
    Ok(Vec::new())
}

async fn settle(enforcer: &Enforcer, mut task: Task, began: Instant) -> Result<(), StoreError> {
    if task.state.owes_cancel() {
        return match enforcer.servers.probe(&mut task).await? {
            Probe::Reissued => Ok(()),
            probe => enforcer.cancels.deliver(&mut task, probe).await,
        };
    }
    let tasks = &enforcer.authority.tasks;
    // A server that has just given the status might refuse to give it again.
    if began.elapsed() > ASKING_TIME || enforcer.servers.polls.status(&task).is_some() {
        tasks.put_off_expiry(&mut task, None).await?;
        if task.state.expires_at > clock::now() {
            return Ok(());
        }
    }
    // The server is asked, since a kept result does not say how long its task lasts.
    task.state.kept = false;
    if !task.state.status.is_final() || task.ends_at() > clock::now() {
        // Finding the task puts off its expiry, and so does a failure to ask.
        let probe = enforcer.servers.probe(&mut task).await?;
        let runs = !task.state.status.is_final();
        if matches!(probe, Probe::Failed(failure) if runs || failure.is_outage())
            && !enforcer.servers.is_out_of_reach(&task)
        {
            tasks.put_off_expiry(&mut task, None).await?;
        }
        if task.state.expires_at > clock::now() {
            return Ok(());
        }
        if matches!(probe, Probe::Found(_) | Probe::Failed(_)) && !task.state.status.is_final() {
            enforcer.cancels.raise_epoch(&mut task, Cause::Expired).await?;
            return enforcer.cancels.deliver(&mut task, probe).await;
        }
    }
    if let Some(upstream) = enforcer.servers.upstream_of(&task) {
        upstream.release(&task.record.route, &task.record.server_id);
    }
    enforcer.authority.tasks.remove(task.id).await?;
    if task.record.permit {
        enforcer.authority.permits.forget_parents(task.id).await?;
    }
    close_route(enforcer, &task).await
}

/// A server's session that was kept open for its tasks is closed after the last of them.
async fn close_route(enforcer: &Enforcer, task: &Task) -> Result<(), StoreError> {
    let (record, authority) = (&task.record, &enforcer.authority);
    if record.origin.session.is_some_and(|session| authority.revocations.has_ended(session))
        && let Some(upstream) = enforcer.servers.upstream_of(task)
        && !authority.tasks.use_route(&upstream.name, &record.route).await?
    {
        let caller = authority.caller(record.caller.clone());
        upstream.own(To { caller: &caller, route: &record.route }).close().await;
    }
    Ok(())
}
