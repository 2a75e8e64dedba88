//! What the store knows of executions with a permit: that a call still runs, and what it has read.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    fair,
    lease::{
        Access, Authority, Cause, Execution, Identity, Loss, MAX_PARENTS, Origin, Store,
        StoreError, Table, Task, Work, Worker, model::executions::Executions,
        revocation::revocations::Revocations,
    },
    secret::{Digest, Secret},
};

/// A task may outlast its TTL by this much, and a replayed answer its call.
const AFTERLIFE: Duration = Duration::from_secs(7 * 24 * 3600);
/// How long a call's late commits are told apart from those of a call that finished.
const CANCEL_TIME: Duration = Duration::from_secs(3600);
const NEWCOMER_TIME: Duration = Duration::from_secs(2);
const MAX_PARENT_BYTES: usize = 2 << 20;

pub(crate) struct Permits {
    store: Arc<dyn Store>,
    secret: Arc<Secret>,
    executions: Arc<Executions>,
    revocations: Arc<Revocations>,
    /// The longest that a permit works.
    pub(crate) lifetime: Duration,
    /// The store may hold a call that has ended.
    pub(crate) needs_sweep: AtomicBool,
}

/// A call with a permit. The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Call {
    pub(crate) owner: Digest,
    caller: Identity,
    access: Access,
    work: Work,
    request: Option<Digest>,
    origin: Origin,
    since: u64,
    within: Vec<Uuid>,
    replica: Option<String>,
}

/// An execution as the store has it.
pub(crate) enum Holder {
    Call(Box<Call>),
    Task(Box<Task>),
}

impl Permits {
    pub(in crate::lease) fn new(
        store: Arc<dyn Store>,
        secret: Arc<Secret>,
        executions: Arc<Executions>,
        revocations: Arc<Revocations>,
        lifetime: Duration,
    ) -> Self {
        Self { store, secret, executions, revocations, lifetime, needs_sweep: true.into() }
    }

    /// From now on, the call's permit works at every replica.
    pub(crate) async fn open(&self, execution: &Execution) -> Result<(), StoreError> {
        let (request, name) = (&execution.request, execution.id.to_string());
        let call = Call {
            owner: execution.caller().owner,
            caller: execution.caller().identity.clone(),
            access: request.question.access.clone(),
            work: request.terms.work,
            request: request.hash,
            origin: execution.origin.clone(),
            since: execution.since,
            within: execution.within.clone(),
            replica: self.store.shared().map(|shared| shared.replica().into()),
        };
        let encrypted = self.secret.cipher.encrypt(&context(Table::Calls, &name), &call)?;
        self.store.put(Table::Calls, &name, encrypted, Some(clock::after(self.lifetime))).await
    }

    async fn call(&self, execution: Uuid) -> Result<Option<Call>, StoreError> {
        Ok(self.read(Table::Calls, execution).await?.map(|(_, call)| call))
    }

    /// What the execution has read under its permit.
    pub(crate) async fn parents(&self, execution: Uuid) -> Result<Vec<Access>, StoreError> {
        Ok(self.read(Table::Parents, execution).await?.map(|(_, all)| all).unwrap_or_default())
    }

    /// Returns the parents for a decision. It fails if the store may have lost some.
    pub(crate) async fn all_parents(&self, execution: Uuid) -> Result<Vec<Access>, StoreError> {
        let parents = self.parents(execution).await?;
        if Loss::last(&*self.store).await? < Some(clock::time_of(execution)) {
            Ok(parents)
        } else {
            Err(StoreError("it may have lost the record of what a worker has read".into()))
        }
    }

    async fn join(&self, execution: Uuid, read: &[Access]) -> Result<bool, StoreError> {
        let name = execution.to_string();
        loop {
            let (old, mut parents) = match self.read(Table::Parents, execution).await? {
                Some((encrypted, parents)) => (Some(encrypted), parents),
                None => (None, Vec::new()),
            };
            read.iter().for_each(|access| merge(&mut parents, access));
            let new = self.secret.cipher.encrypt(&context(Table::Parents, &name), &parents)?;
            let count: usize = parents.iter().map(|access| access.parents().count().max(1)).sum();
            if count > MAX_PARENTS || new.len() > MAX_PARENT_BYTES {
                return Ok(false);
            }
            let until = clock::after(self.lifetime + AFTERLIFE);
            if old.as_ref() == Some(&new)
                || self.store.swap(Table::Parents, &name, old, new, until).await?
            {
                return Ok(true);
            }
        }
    }

    /// Call this once no result of the execution can be shown again.
    pub(crate) async fn forget_parents(&self, execution: Uuid) -> Result<(), StoreError> {
        self.store.delete(Table::Parents, &execution.to_string()).await
    }

    async fn read<T: serde::de::DeserializeOwned>(
        &self,
        table: Table,
        execution: Uuid,
    ) -> Result<Option<(String, T)>, StoreError> {
        let name = execution.to_string();
        let Some(encrypted) = self.store.get(table, &name).await? else { return Ok(None) };
        let opened = self.secret.cipher.decrypt(&context(table, &name), &encrypted);
        Ok(Some((encrypted, opened.ok_or_else(|| StoreError::unreadable("permit"))?)))
    }

    /// Stores `read` among the parents durably, before the worker is shown it. Returns `false` if
    /// the parents would be too many.
    pub(crate) async fn join_parents(
        &self,
        execution: Uuid,
        read: &[Access],
    ) -> Result<bool, StoreError> {
        let joined = self.join(execution, read).await?;
        self.revocations.replicated().await.map(|()| joined)
    }

    /// Ends a call's permit. A cancel goes into the log, so that it is not lost with the store's
    /// data, and is remembered at least `until` then.
    pub(crate) async fn close(
        &self,
        execution: &Execution,
        cancel: Option<(Cause, UnixMs)>,
    ) -> Result<(), StoreError> {
        let (id, owner) = (execution.id, execution.caller().owner);
        let mut logged = Ok(());
        if let Some((cause, until)) = cancel {
            self.executions.stop_nested(owner, id, cause);
            let until = until.max(clock::after(CANCEL_TIME));
            logged = self.revocations.end(id, execution.caller(), until).await;
        }
        let deleted = self.store.delete(Table::Calls, &id.to_string()).await;
        self.needs_sweep.fetch_or(deleted.is_err(), SeqCst);
        logged.and(deleted)
    }

    /// Ends the permit of a call that another replica carries, which may not hear of its cancel.
    pub(crate) async fn cancel(
        &self,
        owner: Digest,
        is_it: impl Fn(&Origin) -> bool,
        until: UnixMs,
    ) -> Result<(), StoreError> {
        for (name, encrypted) in self.store.all(Table::Calls).await? {
            let call: Option<Call> =
                self.secret.cipher.decrypt(&context(Table::Calls, &name), &encrypted);
            if let Some((id, Call { caller, .. })) = name
                .parse()
                .ok()
                .zip(call.filter(|call| call.owner == owner && is_it(&call.origin)))
            {
                let tenant = caller.tenant.as_deref();
                let holder =
                    fair::Holder::new(&caller.issuer, tenant, &caller.principal, &self.secret);
                let until = until.max(clock::after(CANCEL_TIME));
                self.revocations.end_of(id, owner, holder, until).await?;
                self.executions.stop_nested(owner, id, Cause::Owner);
                self.store.delete(Table::Calls, &name).await?;
            }
        }
        Ok(())
    }

    /// Closes this gateway's calls that ended with its last run, or while the store was down.
    pub(crate) async fn sweep(&self) -> Result<(), StoreError> {
        let own = self.store.shared().map(|shared| shared.replica());
        for (name, encrypted) in self.store.all(Table::Calls).await? {
            let call: Option<Call> =
                self.secret.cipher.decrypt(&context(Table::Calls, &name), &encrypted);
            if let Some((id, call)) = name.parse().ok().zip(call)
                && (own.is_none() || call.replica.as_deref() == own)
                && !self.runs(id, &call)
            {
                self.store.delete(Table::Calls, &name).await?;
            }
        }
        Ok(())
    }

    fn runs(&self, id: Uuid, call: &Call) -> bool {
        match self.store.shared().zip(call.replica.as_ref()) {
            // A replica that has just come may be missing from the list for a moment.
            Some((shared, replica)) if replica != shared.replica() => {
                shared.alive().contains(replica)
                    || clock::now() < clock::time_of(id) + clock::millis(NEWCOMER_TIME)
            }
            _ => !self.executions.of_owner(call.owner, |own| own.id == id).is_empty(),
        }
    }
}

impl Holder {
    pub(crate) fn owner(&self) -> Digest {
        match self {
            Self::Call(call) => call.owner,
            Self::Task(task) => task.record.owner,
        }
    }

    /// Returns `None` if `execution` is neither a task nor a call that still runs.
    pub(crate) async fn find(
        authority: &Authority,
        execution: Uuid,
    ) -> Result<Option<Self>, StoreError> {
        // The call is read first, since a task is recorded before its call is closed.
        let call = authority
            .permits
            .call(execution)
            .await?
            .filter(|call| authority.permits.runs(execution, call));
        if let Some(task) = authority.tasks.get_any(execution).await? {
            return Ok(Some(Self::Task(task.into())));
        }
        Ok(call.map(|call| Self::Call(call.into())))
    }

    /// The owner's stored caller must be known by now.
    pub(crate) fn into_worker(self, authority: &Authority, id: Uuid) -> Worker {
        match self {
            Self::Call(call) => {
                let Call { owner, caller, access, work, request, origin, since, .. } = *call;
                let own = authority.executions.of_owner(owner, |own| own.id == id).pop();
                let (cancelled, within) = (
                    own.as_ref().and_then(|own| own.cancelled()),
                    [call.within, vec![id]].concat(),
                );
                let question = own.map_or_else(
                    || authority.work.origin(owner, caller, access),
                    |own| own.request.question.clone(),
                );
                Worker { id, question, work, request, origin, since, within, task: None, cancelled }
            }
            Self::Task(task) => {
                let record = task.record.clone();
                Worker {
                    id,
                    question: authority.work.origin(record.owner, record.caller, record.access),
                    work: record.work,
                    request: record.request,
                    origin: record.origin,
                    since: u64::MAX,
                    within: vec![id],
                    task: Some(*task),
                    cancelled: None,
                }
            }
        }
    }
}

/// Reads by one tool become one question, so that they take one decision.
fn merge(parents: &mut Vec<Access>, read: &Access) {
    let is_like = |known: &&mut Access| {
        (&known.upstream, &known.target, known.effect, &known.facts, &known.scopes)
            == (&read.upstream, &read.target, read.effect, &read.facts, &read.scopes)
            && known.other_facts == read.other_facts
    };
    let Some(known) = parents.iter_mut().find(is_like) else { return parents.push(read.clone()) };
    known.resources.extend_from_slice(&read.resources);
    known.resources.sort_unstable();
    known.resources.dedup();
    known.links.extend_from_slice(&read.links);
    known.links.sort_unstable();
    known.links.dedup();
}

fn context(table: Table, name: &str) -> Vec<u8> {
    [table.as_str(), name].concat().into()
}
