//! Asking a server about a task that no client asks about, to learn when it ends: a program's, one
//! with a permit, a sealed one whose result may need quarantine, or one that may go on after its cancel.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{Enforcer, Probe};
use crate::{
    lease::{Cause, Stage, StoreError, Task, Work},
    upstream::Home,
};

/// The shortest and the longest pause between two looks. Within them, a quarter of the time so far.
const FOR_PROGRAM: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];
const FOR_SERVER: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];
const FOR_SEALED: [Duration; 2] = [Duration::from_secs(20), Duration::from_secs(300)];
const AFTER_CANCEL: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(300)];
/// How long an answer that says "finished" waits for the result to be kept.
const KEEPING_TIME: Duration = Duration::from_secs(4);

/// Looks at servers at once. Programs take no turn, so that a slow server holds none of them up.
static TURNS: Semaphore = Semaphore::const_new(64);

#[derive(Default)]
pub(super) struct Followed {
    wake: Notify,
    done: CancellationToken,
}

impl Enforcer {
    /// Does nothing for a task whose end matters to no fence.
    pub(crate) fn follow(&self, task: &Task) {
        let lives_in_replica = self.home_of(task) == Some(Home::Replica);
        let mut pace = match () {
            () if task.is_cancelled() => AFTER_CANCEL,
            () if lives_in_replica => FOR_PROGRAM,
            () if task.record.permit => FOR_SERVER,
            () if self.may_need_quarantine(task) => FOR_SEALED,
            () => return,
        };
        let (id, followed) = (task.id, Arc::<Followed>::default());
        let is_new = Arc::ptr_eq(&self.followed.entry(id).or_insert(followed.clone()), &followed);
        let Some(this) = self.this.upgrade().filter(|_| is_new) else { return };
        tokio::spawn(async move {
            let mut began = Instant::now();
            loop {
                let [shortest, longest] = pace;
                let pause = (began.elapsed() / 4).clamp(shortest, longest);
                if timeout(pause, followed.wake.notified()).await.is_ok() && pace == FOR_SEALED {
                    (pace, began) = (FOR_SERVER, Instant::now());
                }
                let _turn = if lives_in_replica { None } else { TURNS.acquire().await.ok() };
                if Box::pin(this.look_at(id)).await.is_ok_and(|is_over| is_over) {
                    break;
                }
            }
            this.followed.remove(&id);
            followed.done.cancel();
        });
    }

    /// So that whoever is told that a task has finished can rely on its result, though its process
    /// be killed next.
    pub(crate) async fn await_keeping(&self, task: &Task) {
        let lives_in_replica = self.home_of(task) == Some(Home::Replica);
        let followed = self.followed.get(&task.id).map(|followed| followed.clone());
        if let Some(followed) = followed
            .filter(|_| lives_in_replica && task.state.status.is_final() && !task.is_cancelled())
        {
            followed.wake.notify_one();
            _ = timeout(KEEPING_TIME, followed.done.cancelled()).await;
        }
    }

    /// Its owner has been cut off, so nobody else will ask.
    pub(super) fn follow_closely(&self, task: &Task) {
        self.follow(task);
        self.followed.get(&task.id).inspect(|followed| followed.wake.notify_one());
    }

    fn may_need_quarantine(&self, task: &Task) -> bool {
        task.record.work == Work::Sealed && self.retention.is_some()
    }

    /// Returns whether there is nothing more to learn.
    async fn look_at(&self, id: Uuid) -> Result<bool, StoreError> {
        let jobs = &self.authority.jobs;
        let Some(mut task) = self.authority.tasks.get_any(id).await? else {
            jobs.advance(id, Stage::Finished);
            return Ok(true);
        };
        let probe = self.probe(&mut task).await?;
        let is_over = match probe {
            Probe::Found(status) => status.is_final(),
            Probe::Gone | Probe::Reissued => true,
            Probe::Failed(_) => false,
        };
        match task.state.cancel {
            Some(cancel) => self.stop_work(id, task.record.owner, cancel.cause),
            None if is_over => {
                jobs.advance(id, Stage::Finished);
                self.authority.executions.stop_nested(task.record.owner, id, Cause::Expired);
            }
            None => {}
        }
        let Some(upstream) = self.upstream_of(&task).filter(|_| is_over) else {
            return Ok(is_over);
        };
        let has_result = matches!(probe, Probe::Found(_)) && !task.is_cancelled();
        let is_wanted =
            has_result && (upstream.home() == Home::Replica || self.may_need_quarantine(&task));
        // A result that is too large stays in its process.
        if !is_wanted || self.keep(&mut task, upstream.home()).await? {
            upstream.release(&task.record.route, &task.record.server_id);
        }
        Ok(true)
    }
}
