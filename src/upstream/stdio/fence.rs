//! The process fence: which process dies when work is cancelled or a caller is revoked.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{
    Pool,
    session::Session,
    spares::{self, Handle},
};
use crate::{
    lease::{Caller, Cause, Job, Stage, Unstopped},
    secret::Digest,
    upstream::Failure,
};

pub(super) const DYING_TIME: Duration = Duration::from_secs(5);

const KILLED: Failure = Failure::Broken("the server's process was killed");

/// From now on `job` runs in the process `handle` of `session`.
pub(super) fn attach(session: &Arc<Session>, job: Arc<Job>, handle: Arc<Handle>) {
    handle.pass.iter().for_each(|pass| pass.begin(job.clone()));
    handle.unfinished.fetch_add(1, SeqCst);
    let (session, own) = (session.clone(), job.clone());
    job.fence(async move {
        let stage = own.reaches(Stage::is_over).await;
        let kills = match stage {
            Stage::Cancelled(cause) => session.parent.is_some() || cause == Cause::Revoked,
            _ => false,
        };
        if stage == Stage::Finished {
            handle.unfinished.fetch_sub(1, SeqCst);
        }
        if kills {
            session.kill(&handle, KILLED);
        }
        if let Some(pass) = &handle.pass {
            pass.end(&own).await;
        }
        if kills { handle.dead.cancelled().await } else { session.end_if_spent() }
    });
}

/// Kills each process whose latest caller `is_revoked`. Sealed work in a process of its own may
/// finish.
pub(in crate::upstream) fn kill_revoked(pool: &Arc<Pool>, is_revoked: impl Fn(&Caller) -> bool) {
    for (session, handle) in all_living(pool) {
        if !session.is_sealed() && !handle.kill.is_cancelled() && is_revoked(&session.caller()) {
            session.kill(&handle, KILLED);
            spares::end_of(pool, &session.launch());
        }
    }
}

/// Returns when each process that was killed is dead: of one owner, or of all.
pub(in crate::upstream) async fn killed(
    pool: &Pool,
    owner: Option<Digest>,
) -> Result<(), Unstopped> {
    let mut killed = all_living(pool);
    killed.retain(|(session, handle)| {
        handle.kill.is_cancelled() && owner.is_none_or(|owner| owner == session.owner)
    });
    let dead = join_all(killed.iter().map(|(_, handle)| handle.dead.cancelled()));
    timeout(DYING_TIME, dead).await.map(drop).map_err(|_| Unstopped)
}

pub(super) fn all_living(pool: &Pool) -> Vec<(Arc<Session>, Arc<Handle>)> {
    pool.living.iter().map(|process| process.clone()).collect()
}
