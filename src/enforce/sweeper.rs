//! What nobody waits for: cancels that are owed, expired records and idle processes.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use futures_util::{StreamExt, stream};

use super::{Enforcer, Probe, revoke::AT_ONCE, steady::SteadyClock};
use crate::{
    clock,
    health::Health,
    lease::{Cause, StoreError, Task},
    upstream::To,
};

const PAUSE: Duration = Duration::from_millis(500);
const BATCH_LENGTH: usize = 256;

impl Enforcer {
    /// Never returns. A failed step is tried again next time, and the store logs its own failure.
    pub(crate) async fn sweep(&self) {
        let tasks = async {
            // A crash may have come between a revocation and its cancels.
            for revocation in self.authority.revocations.in_force() {
                _ = self.cancel_tasks_of(&revocation.subject).await;
            }
            let health = Health::new("finding the tasks that are due".into());
            loop {
                let due = health.note(self.own_due_tasks().await).unwrap_or_default();
                let settled =
                    stream::iter(due).map(|task| self.settle(task)).buffer_unordered(AT_ONCE);
                if settled.filter(|outcome| std::future::ready(outcome.is_ok())).count().await
                    < BATCH_LENGTH
                {
                    tokio::time::sleep(PAUSE).await;
                }
            }
        };
        // Apart from the tasks, since those wait for servers.
        let chores = async {
            let store = &*self.authority.store;
            let mut steady = SteadyClock::load(store).await;
            for round in 0u64.. {
                self.upstreams.load().values().for_each(|upstream| upstream.reap_idle());
                // Introspection announces no revocation.
                self.kill_revoked();
                let permits = &self.authority.permits;
                if permits.needs_sweep.swap(false, SeqCst)
                    && self.authority.permits.sweep().await.is_err()
                {
                    permits.needs_sweep.store(true, SeqCst);
                }
                _ = self.authority.revocations.save().await;
                _ = self.authority.tasks.save().await;
                let now = steady.now(store).await;
                _ = store.purge(now).await;
                // It looks at every entry.
                if round.is_multiple_of(20) {
                    self.authority.revocations.purge(now);
                    _ = self.authority.tasks.remove_unreadable().await;
                }
                if self.vault.needs_clearing.swap(false, SeqCst) {
                    self.clear_consents().await;
                }
                tokio::time::sleep(PAUSE).await;
            }
        };
        tokio::join!(tasks, chores);
    }

    /// Looks further only while all that is due is another replica's.
    async fn own_due_tasks(&self) -> Result<Vec<Task>, StoreError> {
        for limit in [BATCH_LENGTH, 16 * BATCH_LENGTH] {
            let mut due = self.authority.tasks.due(limit).await?;
            let is_all = due.len() < limit;
            due.retain(|task| self.is_mine(task));
            if is_all || !due.is_empty() {
                return Ok(due);
            }
        }
        Ok(Vec::new())
    }

    async fn settle(&self, mut task: Task) -> Result<(), StoreError> {
        if task.state.owes_cancel() {
            return match self.probe(&mut task).await? {
                Probe::Reissued => Ok(()),
                probe => self.deliver(&mut task, probe).await,
            };
        }
        if !task.state.status.is_final() {
            let probe = self.probe(&mut task).await?;
            // The server may have raised the TTL, or finished, or forgotten the task as it expired.
            if task.state.expires_at > clock::now() {
                return Ok(());
            }
            if matches!(probe, Probe::Found(_) | Probe::Failed(_)) && !task.state.status.is_final()
            {
                self.raise_epoch(&mut task, Cause::Expired).await?;
                return self.deliver(&mut task, probe).await;
            }
        }
        self.authority.tasks.remove(task.id).await?;
        if task.record.permit {
            self.authority.permits.forget_parents(task.id).await?;
        }
        self.close_route(&task).await
    }

    /// A server's session that was kept open for its tasks is closed after the last of them.
    async fn close_route(&self, task: &Task) -> Result<(), StoreError> {
        let (record, authority) = (&task.record, &self.authority);
        if record.origin.session.is_some_and(|session| authority.revocations.has_ended(session))
            && let Some(upstream) = self.upstream_of(task)
            && !authority.tasks.use_route(&upstream.name, &record.route).await?
        {
            let caller = authority.caller(record.caller.clone());
            upstream.close(To { caller: &caller, route: &record.route }).await;
        }
        Ok(())
    }
}
