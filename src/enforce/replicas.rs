//! Acting on what the other replicas have logged, and on every change of a key.

use std::sync::Arc;

use super::{
    Enforcer, key_change,
    running::{stop_work, watches_under},
};
use crate::{
    lease::{Cause, Entry, Execution, Impact, Notice, Stop},
    secret::Digest,
    upstream::Home,
};

/// Never returns.
pub(super) async fn follow_log(enforcer: &Arc<Enforcer>) {
    let revocations = &enforcer.authority.revocations;
    let (acted, to_report) = tokio::sync::watch::channel(0);
    let act = async {
        loop {
            let (number, news) = revocations.news().await;
            news.into_iter().for_each(|entry| act_on(enforcer, entry));
            acted.send_if_modified(|last| std::mem::replace(last, number) != number);
        }
    };
    tokio::join!(revocations.follow(), act, enforcer.fences.report_enforced(to_report));
}

fn act_on(enforcer: &Arc<Enforcer>, entry: Entry) {
    let stop = |owner: Digest, stop: &dyn Fn(&Execution) -> Option<Stop>| {
        for call in enforcer.authority.executions.of_owner(owner, |_| true) {
            if let Some(stop) = stop(&call) {
                call.stop(stop);
            }
        }
    };
    match entry {
        Entry::Block(revocation) => {
            // Its own replica cancels the tasks. If that dies first, their rechecks do.
            enforcer.revoker.stop_for_peer(&revocation);
        }
        Entry::Signal(signal) if signal.impact == Impact::Recheck => {
            enforcer.authority.watches.urge(watches_under(&enforcer.authority, &signal.keys()));
        }
        Entry::Signal(signal) => enforcer.signals.enforce(&signal),
        Entry::KeyChange(change) => key_change::act_on(&enforcer.authority, &change),
        Entry::Ended { id, owner, .. } => stop(owner, &|call| match call.origin.session {
            Some(session) if session == id => Some(call.stop_with_session()),
            _ => (call.id == id || call.within.contains(&id))
                .then_some(Stop::Cancelled(Cause::Owner)),
        }),
        Entry::Cancelled { id, owner, cause, .. } => {
            enforcer.authority.watches.remove_task(id);
            stop_work(&enforcer.authority, id, owner, cause);
            tokio::spawn(deliver_here(enforcer.clone(), id));
        }
        Entry::Notice { owner, what: Notice::CancelCall { session, request_id }, .. } => {
            let is_it = |call: &Execution| {
                call.origin.session == Some(session) && call.origin.has_request_id(&request_id)
            };
            stop(owner, &|call| is_it(call).then_some(Stop::Cancelled(Cause::Owner)));
        }
        Entry::Notice { owner, what: Notice::Resumed(id), .. } => {
            stop(owner, &|call| (call.id == id).then_some(Stop::Superseded));
        }
        Entry::Lift { .. } => {}
    }
}

/// Only the replica that has a program can tell it. The sweeper makes up for what fails.
async fn deliver_here(enforcer: Arc<Enforcer>, id: uuid::Uuid) {
    if enforcer.servers.upstreams.load().values().any(|upstream| upstream.home() == Home::Replica)
        && let Ok(Some(mut task)) = enforcer.authority.tasks.get_any(id).await
        && enforcer.servers.home_of(&task) == Some(Home::Replica)
        && enforcer.servers.is_mine(&task)
        && let Ok(probe) = enforcer.servers.probe(&mut task).await
    {
        _ = enforcer.cancels.deliver(&mut task, probe).await;
    }
}
