//! Asking a server about a task that no client asks about, to learn when it ends: a program's, one
//! with a permit, a sealed one whose result may need quarantine, or one that may go on after its cancel.

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use http::StatusCode;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{Probe, keeper::Keeper, running::stop_work, servers::Servers};
use crate::{
    fair::Pool,
    lease::{Authority, Cause, Stage, StoreError, Task},
    upstream::{Failure, Home},
};

/// The shortest and the longest pause between two looks. Within them, a quarter of the time so far.
const FOR_PROGRAM: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];
const FOR_SERVER: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];
const FOR_SEALED: [Duration; 2] = [Duration::from_secs(20), Duration::from_secs(300)];
const AFTER_CANCEL: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(300)];
/// How long an answer that says "finished" waits for the result to be kept.
const KEEPING_TIME: Duration = Duration::from_secs(4);

/// This limits how many servers are asked at once. Programs take no turn, so that a slow server
/// holds none of them up.
const AT_ONCE: usize = 64;

#[derive(Default)]
struct Followed {
    wake: Notify,
    done: CancellationToken,
}

/// What follows a look at a task.
enum Look {
    /// There is nothing more to learn.
    Over,
    Again,
    /// The server wants this pause.
    After(Duration),
}

/// Runs one loop for each task that is followed.
pub(super) struct Follower {
    authority: Arc<Authority>,
    servers: Arc<Servers>,
    keeper: Arc<Keeper>,
    followed: DashMap<Uuid, Arc<Followed>>,
    turns: Arc<Pool>,
}

impl Follower {
    pub(super) fn new(
        authority: Arc<Authority>,
        servers: Arc<Servers>,
        keeper: Arc<Keeper>,
    ) -> Self {
        Self {
            authority,
            servers,
            keeper,
            followed: DashMap::new(),
            turns: Pool::of_slots(AT_ONCE),
        }
    }

    /// Does nothing for a task whose end matters to no fence.
    pub(super) fn follow(self: &Arc<Self>, task: &Task) {
        let lives_in_replica = self.servers.home_of(task) == Some(Home::Replica);
        let mut pace = if task.is_cancelled() {
            AFTER_CANCEL
        } else if lives_in_replica {
            FOR_PROGRAM
        } else if task.record.permit {
            FOR_SERVER
        } else if self.keeper.may_need_quarantine(task) {
            FOR_SEALED
        } else {
            return;
        };
        let (id, followed) = (task.id, Arc::<Followed>::default());
        let is_new = Arc::ptr_eq(&self.followed.entry(id).or_insert(followed.clone()), &followed);
        if !is_new {
            return;
        }
        let (this, holder) = (self.clone(), self.authority.room.holder(&task.record.caller));
        tokio::spawn(async move {
            let (mut began, mut asked_for) = (Instant::now(), None);
            loop {
                let [shortest, longest] = pace;
                let pause = asked_for.unwrap_or((began.elapsed() / 4).clamp(shortest, longest));
                if timeout(pause, followed.wake.notified()).await.is_ok() && pace == FOR_SEALED {
                    (pace, began) = (FOR_SERVER, Instant::now());
                }
                let _turn =
                    if lives_in_replica { None } else { Some(this.turns.take(holder, 1).await) };
                asked_for = match Box::pin(this.look_at(id)).await {
                    Ok(Look::Over) => break,
                    Ok(Look::After(pause)) => Some(pause),
                    Ok(Look::Again) | Err(_) => None,
                };
            }
            this.followed.remove(&id);
            followed.done.cancel();
        });
    }

    /// Waits until the result is kept, so that whoever is told that the task has finished can rely
    /// on it, even if its process is killed next.
    pub(super) async fn await_keeping(&self, task: &Task) {
        let lives_in_replica = self.servers.home_of(task) == Some(Home::Replica);
        let followed = self.followed.get(&task.id).map(|followed| followed.clone());
        if let Some(followed) = followed
            && lives_in_replica
            && task.state.status.is_final()
            && !task.is_cancelled()
        {
            followed.wake.notify_one();
            _ = timeout(KEEPING_TIME, followed.done.cancelled()).await;
        }
    }

    /// Follows a task whose owner has been cut off, so that nobody else will ask about it.
    pub(super) fn follow_closely(self: &Arc<Self>, task: &Task) {
        self.follow(task);
        self.wake(task.id);
    }

    pub(super) fn wake(&self, task: Uuid) {
        if let Some(followed) = self.followed.get(&task) {
            followed.wake.notify_one();
        }
    }

    async fn look_at(&self, id: Uuid) -> Result<Look, StoreError> {
        let jobs = &self.authority.jobs;
        let Some(mut task) = self.authority.tasks.get_any(id).await? else {
            jobs.advance(id, Stage::Finished);
            return Ok(Look::Over);
        };
        let pause = self.servers.polls.own_pause(&task);
        let probe = if task.state.status.is_final() && !task.is_cancelled() {
            Probe::Found(task.state.status)
        } else if pause.is_zero() {
            self.servers.probe(&mut task).await?
        } else {
            Probe::Failed(Failure::Later(StatusCode::TOO_MANY_REQUESTS, 0))
        };
        let is_over = match probe {
            Probe::Found(status) => status.is_final(),
            Probe::Gone | Probe::Reissued => true,
            Probe::Failed(_) => false,
        };
        match task.state.cancel {
            Some(cancel) => stop_work(&self.authority, id, task.record.owner, cancel.cause),
            None if is_over => {
                jobs.advance(id, Stage::Finished);
                self.authority.executions.stop_nested(task.record.owner, id, Cause::Expired);
            }
            None => {}
        }
        match probe {
            Probe::Failed(Failure::Later(_, seconds)) => {
                let asked_for = Duration::from_secs(seconds.into()).max(pause);
                return Ok(Look::After(asked_for.clamp(FOR_PROGRAM[0], AFTER_CANCEL[1])));
            }
            _ if !is_over => return Ok(Look::Again),
            _ => {}
        }
        let Some(upstream) = self.servers.upstream_of(&task) else { return Ok(Look::Over) };
        let has_result = matches!(probe, Probe::Found(_)) && !task.is_cancelled();
        let is_wanted = has_result
            && (upstream.home() == Home::Replica || self.keeper.may_need_quarantine(&task));
        // A result that is too large stays in its process.
        if !is_wanted || self.keeper.keep(&mut task, upstream.home()).await? {
            upstream.release(&task.record.route, &task.record.server_id);
        }
        Ok(Look::Over)
    }
}
