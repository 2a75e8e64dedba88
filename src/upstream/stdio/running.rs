//! The processes of a program, as an operator sees and ends them.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use futures_util::future::join_all;
use tokio::time::timeout;
use uuid::Uuid;

use super::{
    Pool,
    fence::{DYING_TIME, all_living},
    session::Session,
    spares::Handle,
};
use crate::{
    clock,
    lease::{Caller, Unstopped},
    upstream::{Failure, traffic::Outage},
};

/// A process that serves a caller. A warm spare is none.
pub(crate) struct RunningProcess {
    session: Arc<Session>,
    handle: Arc<Handle>,
}

impl RunningProcess {
    pub(in crate::upstream) fn all(pool: &Pool) -> Vec<Self> {
        let living = all_living(pool).into_iter().filter(|(_, handle)| !handle.kill.is_cancelled());
        living.map(|(session, handle)| Self { session, handle }).collect()
    }

    /// The id also says when it was started.
    pub(crate) fn id(&self) -> Uuid {
        self.handle.id
    }

    /// This is `None` while it waits to start.
    pub(crate) fn pid(&self) -> Option<u32> {
        Some(self.handle.pid.load(SeqCst)).filter(|pid| *pid > 0)
    }

    pub(crate) fn caller(&self) -> Arc<Caller> {
        self.session.caller()
    }

    /// How many of its calls and tasks run, or were cancelled and may go on.
    pub(crate) fn unfinished(&self) -> usize {
        self.handle.unfinished.load(SeqCst)
    }

    /// Kills it, and returns once it is dead. The session's next call starts another.
    pub(crate) async fn kill(&self) -> Result<(), Unstopped> {
        self.session.kill(&self.handle, Failure::ENDED_BY_OPERATOR);
        timeout(DYING_TIME, self.handle.dead.cancelled()).await.map_err(|_| Unstopped)
    }

    /// Pings each of `processes` that has finished starting.
    pub(in crate::upstream) async fn ping(processes: &[Self]) -> Vec<Option<Outage>> {
        let started =
            processes.iter().filter(|own| own.handle.silence.has_spoken() && own.is_in_use());
        join_all(started.map(|Self { handle, .. }| {
            let answered_at = (!handle.silence.is_asked()).then(clock::now);
            handle.pings.run(answered_at, async {
                handle.dead.run_until_cancelled(handle.silence.ask_for_a_word()).await;
                Ok(())
            })
        }))
        .await
    }

    /// Neither is one that is being probed, nor one that has been told to end.
    fn is_in_use(&self) -> bool {
        !self.session.is_on_trial() && self.session.holds(&self.handle)
    }
}
