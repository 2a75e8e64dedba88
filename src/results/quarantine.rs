//! Results that may not be shown now, held for an operator.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Kept, Results, kept::MAX_KEPT_BYTES};
use crate::{
    clock::{self, UnixMs},
    lease::{
        Access, Attributions, Authority, Change, Event, Execution, Happening, Identity, ListItem,
        Member, StoreError, Table, Task,
    },
    secret::Digest,
};

/// These limits hold for each principal. A result past either, or past its caller's share of the
/// store, is discarded.
const MAX_HELD: usize = 200;
const MAX_HELD_BYTES: usize = 256 << 20;
/// A discard is remembered for this long after its task's end, since clocks differ.
const DISCARD_MARGIN_MS: u64 = 3_600_000;

/// All but the content, which is kept under the id of its execution.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Held {
    pub(crate) id: Uuid,
    pub(crate) execution: Uuid,
    pub(crate) is_task: bool,
    pub(crate) owner: Digest,
    pub(crate) caller: Identity,
    pub(crate) upstream: Arc<str>,
    pub(crate) tool: Option<String>,
    /// The receipt of the refusal that withheld the result.
    pub(crate) receipt: Option<Uuid>,
    pub(crate) bytes: usize,
    pub(crate) created_at: UnixMs,
    pub(crate) expires_at: UnixMs,
    /// The operator's reason, and the revocation log's number then.
    pub(crate) declassified: Option<(String, u64)>,
    /// The end of its task's TTL when it was withheld. It is only shown, once the task is gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    task_expires_at: Option<UnixMs>,
}

/// What a withheld result's owner can still get of it.
pub(crate) struct Standing {
    /// The owner can fetch it until this time, or for longer if a server renews its task.
    pub(crate) expires_at: UnixMs,
    pub(crate) is_declassified: bool,
    pub(crate) obstacle: Option<Obstacle>,
}

/// Why a declassification would release nothing.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Obstacle {
    TaskGone,
    KeyExpired,
    OwnerRevoked,
}

/// The task or call whose result is withheld.
struct Source<'a> {
    execution: Uuid,
    is_task: bool,
    owner: Digest,
    caller: &'a Identity,
    access: &'a Access,
    task_expires_at: Option<UnixMs>,
}

impl ListItem for Held {
    const TABLE: Table = Table::Quarantine;

    fn kept_until(&self) -> UnixMs {
        self.expires_at
    }
}

impl Held {
    pub(crate) fn event(&self, what: Happening) -> Event {
        Event::new(what, self.execution, Some(&self.upstream), self.caller.names())
    }

    /// Stands for its declassification among the [`Attributions`].
    pub(crate) fn declassification(&self) -> Option<Digest> {
        self.declassified.as_ref().map(|own| Digest::unkeyed(&serde_json::json!(own)))
    }
}

/// Files withheld results, and lets an operator declassify or discard them.
pub(crate) struct Quarantine {
    authority: Arc<Authority>,
    results: Results,
    /// How long a result is held. Without it, nothing is held.
    retention: Option<Duration>,
}

impl Quarantine {
    pub(crate) fn new(
        authority: Arc<Authority>,
        results: Results,
        retention: Option<Duration>,
    ) -> Self {
        Self { authority, results, retention }
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.retention.is_some()
    }

    /// The result of a cancelled task is never held.
    pub(crate) fn takes(&self, task: &Task) -> bool {
        self.is_enabled() && !task.is_cancelled() && task.state.status.is_final()
    }

    /// Holds the result `kept` of a finished task. Returns its id here, unless it is discarded.
    pub(crate) async fn hold_task(
        &self,
        task: &mut Task,
        kept: &Kept,
        receipt: Option<Uuid>,
    ) -> Result<Option<Uuid>, StoreError> {
        if !self.takes(task) {
            return Ok(None);
        }
        let record = &task.record;
        let source = Source {
            execution: task.id,
            is_task: true,
            owner: record.owner,
            caller: &record.caller,
            access: &record.access,
            task_expires_at: Some(task.state.expires_at),
        };
        let Some(held) = self.file(self.new_held(source, kept, receipt), task.state.kept).await?
        else {
            return Ok(None);
        };
        // A program's result that is kept already stays until its TTL.
        if !task.state.kept {
            self.results.put(task.id, &held.caller, kept, held.expires_at).await?;
            self.authority.tasks.change(task, Change::Keep(true)).await?;
        }
        // An operator may have discarded it while it was being fetched again.
        if self.was_discarded(task.id).await? {
            return self.remove(&held).await.map(|()| None);
        }
        Ok(Some(held.id))
    }

    /// Holds the result of a plain call. Returns its id here, unless it is discarded.
    pub(crate) async fn hold_call(
        &self,
        call: &Execution,
        mut kept: Kept,
        receipt: Option<Uuid>,
    ) -> Result<Option<Uuid>, StoreError> {
        let (caller, access) = (call.caller(), &call.request.question.access);
        if !self.is_enabled() || call.cancelled().is_some() || kept.bytes() > MAX_KEPT_BYTES {
            return Ok(None);
        }
        kept.access = Some(access.clone());
        let source = Source {
            execution: call.id,
            is_task: false,
            owner: caller.owner,
            caller: &caller.identity,
            access,
            task_expires_at: None,
        };
        let Some(held) = self.file(self.new_held(source, &kept, receipt), false).await? else {
            return Ok(None);
        };
        self.results
            .put(call.id, &held.caller, &kept, held.expires_at)
            .await
            .map(|()| Some(held.id))
    }

    pub(crate) async fn get(&self, id: Uuid) -> Result<Option<Held>, StoreError> {
        Ok(self.authority.lists.get::<Held>(id).await?.into_iter().find(|held| held.id == id))
    }

    pub(crate) async fn of_execution(
        &self,
        caller: &Identity,
        execution: Uuid,
    ) -> Result<Option<Held>, StoreError> {
        let all = self.authority.lists.get::<Held>(self.authority.lists.new_id(caller)).await?;
        Ok(all.into_iter().find(|held| held.execution == execution))
    }

    /// A later revocation of its owner ends a declassification for good.
    pub(crate) async fn is_declassified(&self, held: &Held) -> Result<bool, StoreError> {
        let (Some((_, since)), revocations) = (&held.declassified, &self.authority.revocations)
        else {
            return Ok(false);
        };
        revocations.catch_up().await.map(|()| !revocations.hit_since(&held.caller, *since))
    }

    /// Returns `None` for a discarded result that a replica of release 0.1.0 has filed again. The
    /// revocation log must be current.
    pub(crate) async fn standing(&self, held: &Held) -> Result<Option<Standing>, StoreError> {
        let (mut expires_at, mut obstacle) = (held.expires_at, self.obstacle_of(&held.caller));
        if held.is_task {
            let id = held.execution;
            let (task, was_discarded) =
                tokio::try_join!(self.authority.tasks.get(id), self.was_discarded(id))?;
            if was_discarded {
                return Ok(None);
            }
            let ended = held.task_expires_at.unwrap_or(held.created_at).min(clock::now());
            expires_at = expires_at.min(task.as_ref().map_or(ended, |own| own.state.expires_at));
            obstacle = if task.is_none() { Some(Obstacle::TaskGone) } else { obstacle };
        }
        let is_declassified = obstacle.is_none()
            && held.declassified.as_ref().is_some_and(|(_, since)| {
                !self.authority.revocations.hit_since(&held.caller, *since)
            });
        Ok(Some(Standing { expires_at, is_declassified, obstacle }))
    }

    /// The owner may come back with a newer token and, unless owners are bound to it, another login.
    fn obstacle_of(&self, caller: &Identity) -> Option<Obstacle> {
        let mut owner = Identity { issued_at: Some(UnixMs::MAX), ..caller.clone() };
        if !self.authority.bind.session {
            owner.session = None;
            owner.aliases.retain(|name| name.0 != Member::Session);
        } else if self.authority.revocations.keys().has_expired(caller) {
            return Some(Obstacle::KeyExpired);
        }
        self.authority.revocations.standing(&owner).revoked.then_some(Obstacle::OwnerRevoked)
    }

    pub(crate) async fn declassify(
        &self,
        held: &Held,
        reason: &str,
    ) -> Result<Option<Held>, StoreError> {
        let Authority { revocations, lists, .. } = &*self.authority;
        revocations.catch_up().await?;
        let marked =
            Held { declassified: Some((reason.into(), revocations.number())), ..held.clone() };
        if let Some(digest) = marked.declassification() {
            Attributions::record(lists, held.id, digest, held.expires_at).await?;
        }
        let mark = |all: &mut Vec<Held>| {
            let own = all.iter_mut().find(|own| own.id == held.id)?;
            own.declassified = marked.declassified.clone();
            Some(own.clone())
        };
        lists.update(held.id, mark).await
    }

    /// A task's server may still have the result, so the discard is remembered while the task lasts.
    pub(crate) async fn discard(&self, held: &Held) -> Result<(), StoreError> {
        if held.is_task
            && let Some(task) = self.authority.tasks.get(held.execution).await?
        {
            let until = Some(task.ends_at().saturating_add(DISCARD_MARGIN_MS));
            let key = discard_key(task.id);
            self.authority.store.put(Table::Discards, &key, String::new(), until).await?;
        }
        self.remove(held).await
    }

    pub(crate) async fn was_discarded(&self, task: Uuid) -> Result<bool, StoreError> {
        Ok(self.authority.store.get(Table::Discards, &discard_key(task)).await?.is_some())
    }

    async fn remove(&self, held: &Held) -> Result<(), StoreError> {
        self.results.delete(held.execution).await?;
        self.authority
            .lists
            .update(held.id, |all: &mut Vec<Held>| all.retain(|other| other.id != held.id))
            .await
    }

    fn new_held(&self, source: Source<'_>, kept: &Kept, receipt: Option<Uuid>) -> Held {
        let Source { execution, is_task, owner, caller, access, task_expires_at } = source;
        Held {
            id: self.authority.lists.new_id(caller),
            execution,
            is_task,
            owner,
            caller: caller.names_only(),
            upstream: access.upstream.clone(),
            tool: access.tool().map(Into::into),
            receipt,
            bytes: kept.bytes(),
            created_at: clock::now(),
            expires_at: clock::after(self.retention.unwrap_or_default()),
            declassified: None,
            task_expires_at,
        }
    }

    /// A result that `is_stored` already needs no more room.
    async fn file(&self, new: Held, is_stored: bool) -> Result<Option<Held>, StoreError> {
        let has_room = is_stored || self.results.has_room(&new.caller).await?;
        let file = |all: &mut Vec<Held>| {
            if let Some(known) = all.iter().find(|held| held.execution == new.execution) {
                return Some(known.clone());
            }
            let bytes = all.iter().map(|held| held.bytes).sum::<usize>() + new.bytes;
            if !has_room || all.len() >= MAX_HELD || bytes > MAX_HELD_BYTES {
                return None;
            }
            all.push(new.clone());
            Some(new.clone())
        };
        let held = self.authority.lists.update(new.id, file).await?;
        if held.as_ref().is_none_or(|held| held.id == new.id) {
            let what = if held.is_some() {
                Happening::Quarantined
            } else {
                Happening::QuarantineDiscarded
            };
            self.authority.note(new.event(what));
        }
        Ok(held)
    }
}

/// The key begins with its format's version.
fn discard_key(task: Uuid) -> String {
    format!("1/{task}")
}
