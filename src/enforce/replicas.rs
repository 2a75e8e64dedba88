//! Among replicas: whose a task is, and acting on what the others have logged.

use std::sync::Arc;

use super::Enforcer;
use crate::{
    lease::{Cause, Entry, Execution, Impact, Key, Notice, Stop, Task},
    secret::{Digest, sha256},
    upstream::Home,
};

impl Enforcer {
    /// Whether this replica watches and sweeps `task`: the one that it began on or, while that is
    /// away, one that all agree on.
    pub(super) fn is_mine(&self, task: &Task) -> bool {
        let Some(shared) = self.authority.store.shared() else { return true };
        let (alive, record) = (shared.alive(), &task.record);
        let heir =
            || alive.iter().max_by_key(|name| sha256(&[name.as_bytes(), &record.owner.0].concat()));
        let keeper = record.replica.as_ref().filter(|name| alive.contains(name)).or_else(heir);
        keeper.is_some_and(|name| name == shared.replica())
    }

    /// Whether `task` runs in a program that another replica may have, though it has been silent.
    pub(super) fn is_out_of_reach(&self, task: &Task) -> bool {
        let own = self.authority.store.shared().map(|shared| shared.replica());
        own.is_some_and(|own| task.record.replica.as_ref().is_some_and(|name| name != own))
            && self.home_of(task) == Some(Home::Replica)
    }

    /// Never returns.
    pub(crate) async fn follow_log(self: &Arc<Self>) {
        let revocations = &self.authority.revocations;
        let (acted, to_report) = tokio::sync::watch::channel(0);
        let act = async {
            loop {
                let (number, news) = revocations.news().await;
                news.into_iter().for_each(|entry| self.act_on(entry));
                acted.send_if_modified(|last| std::mem::replace(last, number) != number);
            }
        };
        tokio::join!(revocations.follow(), act, self.report_enforced(to_report));
    }

    fn act_on(self: &Arc<Self>, entry: Entry) {
        let stop = |owner: Digest, stop: &dyn Fn(&Execution) -> Option<Stop>| {
            for call in self.authority.executions.of_owner(owner, |_| true) {
                stop(&call).inspect(|stop| _ = call.stop(*stop));
            }
        };
        match entry {
            Entry::Block(revocation) => {
                // Its own replica cancels the tasks. If that dies first, their rechecks do.
                self.stop_calls(&Vec::from_iter(Key::of_subject(&revocation.subject)));
            }
            Entry::Signal(signal) if signal.impact == Impact::Recheck => {
                self.authority.watches.urge(self.watches_under(&signal.keys()));
            }
            Entry::Signal(signal) => self.enforce(&signal),
            Entry::Ended { id, owner, .. } => stop(owner, &|call| match call.origin.session {
                Some(session) if session == id => Some(call.stop_with_session()),
                _ => (call.id == id || call.within.contains(&id))
                    .then_some(Stop::Cancelled(Cause::Owner)),
            }),
            Entry::Cancelled { id, owner, cause, .. } => {
                self.authority.watches.remove_task(id);
                self.stop_work(id, owner, cause);
                tokio::spawn(self.clone().deliver_here(id));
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
    async fn deliver_here(self: Arc<Self>, id: uuid::Uuid) {
        if self.upstreams.load().values().any(|upstream| upstream.home() == Home::Replica)
            && let Ok(Some(mut task)) = self.authority.tasks.get_any(id).await
            && self.home_of(&task) == Some(Home::Replica)
            && self.is_mine(&task)
            && let Ok(probe) = self.probe(&mut task).await
        {
            _ = self.deliver(&mut task, probe).await;
        }
    }
}
