//! A revocation, from the block to the last cancel.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{
    acknowledge::Fences,
    cancel::{AT_ONCE, Cancels, SERVER_TIME},
    consents::Consents,
    cut_off::CutOff,
    running::watches_under,
    tallies::{Calls, Tallies},
};
use crate::{
    clock::{self, UnixMs},
    lease::{
        Among, Authority, Cause, Event, Execution, Happening, Identity, Key, Revocation, Stop,
        StoreError, Subject, Task, Work,
    },
};

/// How often a revocation looks whether the watchdog has finished a cancel.
const POLL: Duration = Duration::from_millis(2);

/// What a revocation stopped.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Revoked {
    #[serde(skip)]
    pub(crate) revocation: Revocation,
    #[serde(skip)]
    cut_off: Option<CutOff>,
    #[serde(flatten)]
    stopped: Stopped,
    /// How many cancelled tasks have a server that has not been told yet.
    cancels_owed: usize,
}

/// The work that a revocation stops.
#[derive(Default, Serialize, JsonSchema)]
pub(crate) struct Stopped {
    #[serde(flatten)]
    pub(crate) calls: Calls,
    /// The ids of the live tasks.
    #[schemars(with = "Vec<String>")]
    tasks_cancelled: Vec<Uuid>,
    /// The ids of the sealed tasks, which may finish. Their results are withheld.
    #[schemars(with = "Vec<String>")]
    sealed_tasks: Vec<Uuid>,
}

impl Revoked {
    /// Takes in the calls that other replicas have stopped.
    pub(crate) fn add(&mut self, elsewhere: Calls) {
        self.stopped.calls.add(elsewhere);
        self.cut_off.iter_mut().for_each(|cut_off| cut_off.add(elsewhere));
    }
}

/// Revokes callers, and stops their work.
pub(crate) struct Revoker {
    pub(super) authority: Arc<Authority>,
    pub(super) cancels: Arc<Cancels>,
    pub(super) fences: Arc<Fences>,
    pub(super) consents: Arc<Consents>,
    /// The lock is held while calls are stopped and counted, so that nobody reads half a count.
    pub(super) tallies: Mutex<Tallies>,
}

impl Revoker {
    /// The calls at this replica that revoking `subject` would stop now.
    pub(crate) fn preview_calls(&self, subject: &Subject) -> Calls {
        let mut calls = self.calls_of(subject);
        calls.retain(|call| call.stop_reason().is_none());
        Calls::of(&calls)
    }

    /// The tasks that it would stop, as far as the store knows.
    pub(crate) async fn preview_tasks(&self, subject: &Subject) -> Result<Stopped, StoreError> {
        let tasks = self.tasks_of(subject, |task| !task.state.status.is_final()).await?;
        let ids = |work| {
            tasks.iter().filter(|task| task.record.work == work).map(|task| task.id).collect()
        };
        let (tasks_cancelled, sealed_tasks) = (ids(Work::Live), ids(Work::Sealed));
        Ok(Stopped { calls: Calls::default(), tasks_cancelled, sealed_tasks })
    }

    /// The revocation is in force here even if this fails. That of a `key` is permanent, and its
    /// events have the key's names.
    pub(crate) async fn revoke(
        &self,
        subject: Subject,
        key: Option<&Identity>,
        reason: Option<String>,
    ) -> Result<Revoked, StoreError> {
        let (authority, asked_at, permanent) = (&self.authority, Instant::now(), key.is_some());
        // Another replica may have lifted the revocation that this one would take for the same.
        if !authority.revocations.of_subject(&subject).is_empty() {
            authority.revocations.catch_up().await?;
        }
        let (began, mut running) = (clock::now(), self.calls_of(&subject));
        running.retain(|call| call.stop_reason().is_none());
        let revocation = authority.revocations.block(subject, permanent, reason.clone());
        let subject = &revocation.subject;
        let keys = Vec::from_iter(Key::of_subject(subject));
        self.stop_and_count(&revocation, running);
        let event = match key {
            Some(key) => Event::new(Happening::Revoked, revocation.id, None, key.names())
                .with_details(json!({ "key": key.session })),
            None => Event::new(Happening::Revoked, revocation.id, None, subject.names()),
        };
        let mut cut_off = CutOff::new(asked_at, &event, authority);
        let mut saved = authority.revocations.save().await;
        // The receipt comes after the save, since a start checks the store against receipts.
        authority.note(Event { reason, ..event });
        if saved.is_ok() {
            saved = authority.revocations.replicated().await;
        }
        let tasks = self.cancel_tasks_since(subject, began).await;
        // A task's stored caller may match where its record does not.
        authority.watches.urge(watches_under(&self.authority, &keys));
        self.consents.clear().await;
        let calls = self.tallies.lock().take(revocation.id);
        cut_off.count(calls, tasks.as_deref().unwrap_or_default());
        let failed = "the store failed, so tasks and other replicas may not have been reached";
        let tasks =
            saved.and(tasks).inspect_err(|_| cut_off.clone().record(authority, Some(failed)))?;
        let ids =
            |wanted: fn(&Task) -> bool| tasks.iter().filter(|t| wanted(t)).map(|t| t.id).collect();
        Ok(Revoked {
            stopped: Stopped {
                calls,
                tasks_cancelled: ids(Task::is_cancelled),
                sealed_tasks: ids(|task| !task.state.status.is_final()),
            },
            cancels_owed: tasks.iter().filter(|task| task.state.owes_cancel()).count(),
            revocation,
            cut_off: Some(cut_off),
        })
    }

    /// Records how long `revoked` took, given whether its processes and permits are `fenced`. A
    /// replica does not hold up its answer while it waits for the others.
    pub(crate) async fn record_cut_off(self: &Arc<Self>, revoked: &Revoked, fenced: bool) {
        let (this, Some(cut_off)) = (self.clone(), revoked.cut_off.clone()) else { return };
        if !fenced {
            let problem = "a process or a permit, here or at another replica, had not ended";
            return cut_off.record(&self.authority, Some(problem));
        }
        let finish = async move { cut_off.finish(&this.authority, &this.fences).await };
        // A command has no name among the replicas, and ends with its answer.
        match self.authority.store.shared() {
            Some(shared) if !shared.replica().is_empty() => drop(tokio::spawn(finish)),
            _ => finish.await,
        }
    }

    /// Stops this replica's calls for a revocation that another replica has made.
    pub(super) fn stop_for_peer(&self, revocation: &Revocation) {
        self.stop_and_count(revocation, self.calls_of(&revocation.subject));
    }

    /// Tells that replica what its revocation has stopped here since it last asked.
    pub(crate) fn report_to_peer(&self, revocation: Revocation) -> Revoked {
        self.stop_for_peer(&revocation);
        let stopped =
            Stopped { calls: self.tallies.lock().take(revocation.id), ..Stopped::default() };
        Revoked { revocation, cut_off: None, stopped, cancels_owed: 0 }
    }

    fn stop_and_count(&self, revocation: &Revocation, running: Vec<Arc<Execution>>) {
        let (tallies, subject) = (self.tallies.lock(), &revocation.subject);
        let mut stopped = self.stop_calls(&Vec::from_iter(Key::of_subject(subject)));
        // Another revocation may have come at the same time.
        stopped.retain(|call| subject.matches(&call.caller().identity));
        tallies.add(revocation.id, with_overtaken(stopped, running));
    }

    /// Cancels the subject's live tasks. Returns all that were unfinished, as they now stand.
    pub(crate) async fn cancel_tasks_of(&self, subject: &Subject) -> Result<Vec<Task>, StoreError> {
        self.cancel_tasks_since(subject, clock::now()).await
    }

    /// The watchdog sees a revocation from its start, and may be first to cancel a task. That counts too.
    async fn cancel_tasks_since(
        &self,
        subject: &Subject,
        began: UnixMs,
    ) -> Result<Vec<Task>, StoreError> {
        let was_revoked = |task: &Task| {
            task.state.cancel.is_some_and(|own| own.cause == Cause::Revoked && own.at >= began)
        };
        let tasks = self
            .tasks_of(subject, |task| !task.state.status.is_final() || was_revoked(task))
            .await?;
        let deadline = Instant::now() + SERVER_TIME;
        let cancel = |task: Task| async move {
            let id = task.id;
            if !task.is_cancelled()
                && let Some(task) = self.cancels.cancel_by(deadline, task, Cause::Revoked).await?
            {
                return Ok(Some(task));
            }
            while self.cancels.is_under_way(id) && Instant::now() < deadline {
                sleep(POLL).await;
            }
            Ok(self.authority.tasks.get_any(id).await?.filter(was_revoked))
        };
        let outcomes: Vec<_> = stream::iter(tasks).map(cancel).buffered(AT_ONCE).collect().await;
        outcomes.into_iter().filter_map(Result::transpose).collect()
    }

    fn calls_of(&self, subject: &Subject) -> Vec<Arc<Execution>> {
        let executions = &self.authority.executions;
        let is_theirs = |call: &Execution| subject.matches(&call.caller().identity);
        let owners = executions.owners(&Vec::from_iter(Key::of_subject(subject))).into_iter();
        owners.flat_map(|owner| executions.of_owner(owner, is_theirs)).collect()
    }

    async fn tasks_of(
        &self,
        subject: &Subject,
        wanted: impl Fn(&Task) -> bool,
    ) -> Result<Vec<Task>, StoreError> {
        let Some((field, name)) = subject.names().next() else { return Ok(Vec::new()) };
        let wanted = |task: &Task| wanted(task) && subject.matches(&task.record.caller);
        self.authority.tasks.all(Among::Named(field, name), wanted).await
    }

    /// Stops the calls and streams under `keys` whose caller is revoked, and returns them. Their
    /// processes are killed.
    pub(super) fn stop_calls(&self, keys: &[Key]) -> Vec<Arc<Execution>> {
        let (authority, executions) = (&self.authority, &self.authority.executions);
        let owners = executions.owners(keys).into_iter();
        let mut calls: Vec<_> =
            owners.flat_map(|owner| executions.of_owner(owner, |_| true)).collect();
        calls.retain(|call| match (call.task, call.request.terms.work) {
            _ if !authority.is_revoked(call.caller()) => false,
            // The task may finish, so whoever waits for it is not told that it was cancelled.
            (Some(_), Work::Sealed) => call.stop(Stop::Closed),
            _ => call.stop(Stop::Cancelled(Cause::Revoked)),
        });
        self.fences.kill_revoked();
        calls
    }
}

/// The watchdog sees a revocation from its start, and may be first to stop one of the calls that
/// were `running` then. Those count beside the ones that the revocation has `stopped` itself.
fn with_overtaken(
    mut stopped: Vec<Arc<Execution>>,
    mut running: Vec<Arc<Execution>>,
) -> Vec<Arc<Execution>> {
    let counted: HashSet<_> = stopped.iter().map(Arc::as_ptr).collect();
    running.retain(|call| {
        !counted.contains(&Arc::as_ptr(call))
            && matches!(
                call.stop_reason(),
                Some(Stop::Cancelled(Cause::Revoked) | Stop::Refused(_))
            )
    });
    stopped.append(&mut running);
    stopped
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        lease::{Access, Bind, Caller, CanonicalRequest, Identity, Question, Target},
        secret::Secret,
    };

    #[test]
    fn a_call_counts_once_whoever_stopped_it_and_not_if_it_had_its_answer() {
        let (secret, bind) =
            (Secret::new("secret").unwrap(), Bind { session: false, connection: false });
        let caller = Arc::new(Caller::new(Identity::default(), bind, &secret));
        let question =
            Question::new(caller, Access::read(&"docs".into(), Target::Upstream), &secret);
        let revoked = Stop::Cancelled(Cause::Revoked);
        let [own, overtaken, answered] = [revoked, revoked, Stop::Closed].map(|stop| {
            let request = CanonicalRequest::plain("ping", question.clone());
            let call = Execution::new(request, Default::default(), 0);
            call.stop(stop);
            Arc::new(call)
        });
        let counted =
            with_overtaken(vec![own.clone()], vec![own.clone(), overtaken.clone(), answered]);
        assert_eq!(Vec::from_iter(counted.iter().map(|call| call.id)), [own.id, overtaken.id]);
    }
}
