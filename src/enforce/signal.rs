//! A signal, from the log to the work that it is about.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures_util::{StreamExt, stream};
use uuid::Uuid;

use super::{
    Callers,
    acknowledge::Fences,
    cancel::{AT_ONCE, Cancels},
    consents::Consents,
    revoke::Revoker,
    running::watches_under,
};
use crate::lease::{
    Authority, Cause, Event, Happening, Impact, Key, Signal, Stop, StoreError, WatchId, WatchKind,
};

/// Puts signals in force, and stops the work that they end.
pub(crate) struct SignalHandler {
    pub(super) authority: Arc<Authority>,
    pub(super) callers: Arc<Callers>,
    pub(super) cancels: Arc<Cancels>,
    pub(super) fences: Arc<Fences>,
    pub(super) consents: Arc<Consents>,
    pub(super) revoker: Arc<Revoker>,
}

impl SignalHandler {
    /// When this returns, the signal is stored and in force, its streams are closed, its processes
    /// dead and its cancels are on their way. If it fails, the signal is in force here all the same, unless
    /// too many are. `what` goes on record if the signal is new.
    pub(crate) async fn apply(
        self: &Arc<Self>,
        signal: Signal,
        what: Happening,
    ) -> Result<(), StoreError> {
        let (authority, keys) = (&self.authority, signal.keys());
        let stops = !matches!(signal.impact, Impact::Recheck | Impact::Enable);
        let new = authority.revocations.hear(&signal)?;
        let event = new.then(|| Event::new(what, signal.id, None, signal.about.names()));
        if new && signal.impact != Impact::Recheck {
            self.enforce(&signal);
        }
        // This runs in its own task, so that a sender's hang-up cannot part saving from recording.
        let this = self.clone();
        let save = tokio::spawn(async move {
            let saved = this.authority.revocations.save_signal(&signal).await;
            // The receipt comes after the save, since a start checks the store against receipts.
            if let Some(event) = event {
                this.authority.note(event);
            }
            if new && signal.impact == Impact::Recheck {
                this.authority.watches.urge(watches_under(&this.authority, &keys));
            }
            saved
        });
        save.await.map_err(|error| StoreError(error.to_string()))??;
        if stops {
            self.fences.fenced(None, true).await.map_err(|error| StoreError(error.to_string()))
        } else {
            Ok(())
        }
    }

    /// Stops the work on this replica whose callers `signal` has revoked.
    pub(super) fn enforce(self: &Arc<Self>, signal: &Signal) {
        if signal.impact != Impact::Enable {
            self.revoker.stop_calls(&signal.keys());
            tokio::spawn(self.clone().cancel_revoked(signal.keys()));
        }
        if matches!(signal.impact, Impact::Disable | Impact::Purge) {
            self.consents.clear_later();
        }
    }

    /// Cancels the work under `keys` whose caller is revoked. This bypasses the watchdog, whose
    /// queue and pace are for questions that need asking.
    async fn cancel_revoked(self: Arc<Self>, keys: Vec<Key>) {
        let (authority, mut tasks) = (&self.authority, HashMap::<_, Vec<_>>::new());
        let mut refreshed = HashSet::new();
        for id in watches_under(&self.authority, &keys) {
            if let Some(watched) = authority.watches.get(id)
                && watched.kind == WatchKind::Work
                && let owner = watched.origin.caller.owner
                && (!refreshed.insert(owner) || self.callers.refresh(owner).await.is_ok())
                && authority.is_revoked(&authority.work.question_of(&watched).0.caller)
            {
                watched
                    .calls
                    .iter()
                    .for_each(|call| _ = call.stop(Stop::Cancelled(Cause::Revoked)));
                let tasks = tasks.entry(watched.origin.access.upstream.clone()).or_default();
                tasks.extend(watched.tasks.iter().map(|task| (id, *task)));
            }
            tokio::task::coop::consume_budget().await;
        }
        // Each upstream gets a task, so that a slow server holds up only its own cancels.
        tasks.into_values().for_each(|own| _ = tokio::spawn(self.clone().cancel_all(own)));
    }

    async fn cancel_all(self: Arc<Self>, tasks: Vec<(WatchId, Uuid)>) {
        let cancel = async |(watch, task)| {
            if self.cancels.cancel_watched(task, Cause::Revoked).await.is_err() {
                self.authority.watches.urge([watch]);
            }
        };
        stream::iter(tasks).for_each_concurrent(AT_ONCE, cancel).await;
    }
}
