//! The store that replicas share. `operations.lua` has its layout.
//!
//! Each replica also keeps the revocation log and the keys in its embedded store, and puts them
//! back when Redis may have lost them.

mod connect;
mod copies;
mod link;
mod losses;
mod replica_name;
mod trial;

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use async_trait::async_trait;
use redis::{FromRedisValue, ToRedisArgs};
use serde_json::{Map, Value, json};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use self::link::Keeper;
pub(crate) use self::link::Role;
use super::{Embedded, Logged, witness::Witness};
use crate::{
    client::BoxError,
    clock::UnixMs,
    config,
    fair::Holder,
    lease::{
        Batch, Change, Charge, Confirmation, Run, SharedStore, Store, StoreError, StoredTask,
        Table, TaskState, Usage,
    },
    secret::Digest,
};

/// Redis runs one script at a time, so none does much.
const PAGE_LENGTH: usize = 500;

pub(crate) struct Redis {
    keeper: Arc<Keeper>,
    _task: AbortOnDropHandle<()>,
}

impl Redis {
    /// Returns once Redis serves, or is found to be down. Fails if waiting cannot help. `key_id`
    /// names the secret behind the keyed hashes.
    pub(crate) async fn open(
        settings: &config::Store,
        copy: Embedded,
        key_id: String,
        role: Role,
    ) -> Result<Self, BoxError> {
        let keeper = Arc::new(Keeper::new(settings, copy, key_id, role)?);
        let task = AbortOnDropHandle::new(tokio::spawn(keeper.clone().run()));
        keeper.first_outcome().await?;
        Ok(Self { keeper, _task: task })
    }

    pub(crate) fn check(settings: &config::Store) -> Result<(), BoxError> {
        connect::Connector::new(settings).map(drop)
    }

    pub(crate) async fn try_out(settings: &config::Store) -> Result<Vec<&'static str>, BoxError> {
        trial::try_out(settings).await
    }

    async fn call<T: FromRedisValue>(
        &self,
        name: &str,
        arguments: impl ToRedisArgs + Send,
    ) -> Result<T, StoreError> {
        Ok(self.keeper.serving().await?.call(name, arguments).await?)
    }

    /// These are one replica's own, like its receipts.
    fn local(&self, table: Table) -> Option<&Embedded> {
        matches!(table, Table::Heads | Table::Notes).then_some(&self.keeper.copies.disk)
    }
}

#[async_trait]
impl Store for Redis {
    async fn confirm(&self, task: Option<Uuid>) -> Result<Confirmation, StoreError> {
        let (log_number, state): (_, Option<String>) = self.call("confirm", optional(task)).await?;
        Ok(Confirmation { log_number, task: state.as_deref().map(parse).transpose()? })
    }

    async fn confirm_running(
        &self,
        executions: &[Uuid],
        commit: bool,
    ) -> Result<(u64, Run), StoreError> {
        let ids: Vec<_> = executions.iter().map(Uuid::to_string).collect();
        let (log_number, run, number): (_, String, _) =
            self.call("confirm_running", (commit, ids)).await?;
        let run = match &*run {
            "running" => Run::Running(number),
            "cancelled" => Run::Cancelled,
            _ => Run::Ended,
        };
        Ok((log_number, run))
    }

    async fn append(&self, entry: String, expires_at: Option<UnixMs>) -> Result<(), StoreError> {
        let link = self.keeper.serving().await?;
        let number = link.call("append", (&entry, optional(expires_at))).await?;
        self.keeper.saw(number);
        self.keeper.copies.disk.keep(vec![Logged { number, expires_at, entry }]).await?;
        self.keeper.still_has(&link)
    }

    async fn log_after(&self, number: u64) -> Result<(Vec<(u64, String)>, u64), StoreError> {
        // One link for all pages, so that they are of one generation.
        let (link, mut entries, mut highest) =
            (self.keeper.serving().await?, Vec::<Logged>::new(), None);
        loop {
            let after = entries.last().map_or(number, |last| last.number);
            let (reached, page): (u64, Vec<(u64, Option<UnixMs>, String)>) =
                link.call("log_after", (after, PAGE_LENGTH, optional(highest))).await?;
            let (highest, more) = (*highest.get_or_insert(reached), page.len() >= PAGE_LENGTH);
            entries.extend(page.into_iter().map(|(number, expires_at, entry)| Logged {
                number,
                expires_at,
                entry,
            }));
            if !more {
                self.keeper.saw(reached);
                self.keeper.copies.add(&entries);
                self.keeper.still_has(&link)?;
                return Ok((entries.into_iter().map(|l| (l.number, l.entry)).collect(), highest));
            }
        }
    }

    async fn insert_task(&self, task: StoredTask) -> Result<(TaskState, u64), StoreError> {
        let StoredTask { id, state, record, owner, server_key, tags } = task;
        let fixed = json!({ "id": id, "record": record, "owner": owner, "server_key": server_key, "tags": tags });
        let arguments =
            (id.to_string(), fixed.to_string(), json!(state).to_string(), state.due_at());
        let (state, count): (String, _) = self.call("insert_task", arguments).await?;
        Ok((parse(&state)?, count))
    }

    async fn task(&self, id: Uuid) -> Result<Option<StoredTask>, StoreError> {
        Ok(read_tasks(self.call("task", id.to_string()).await?).pop())
    }

    /// A state changes a few times in its life, so a swap that loses a race soon wins one.
    async fn change_task(&self, id: Uuid, change: Change) -> Result<Option<TaskState>, StoreError> {
        let (_, mut stored): (u64, Option<String>) = self.call("confirm", id.to_string()).await?;
        while let Some(old) = stored {
            let mut state: TaskState = parse(&old)?;
            state.apply(change.clone());
            let new = json!(state).to_string();
            if new == old {
                return Ok(Some(state));
            }
            stored = self.call("swap_state", (id.to_string(), old, &new, state.due_at())).await?;
        }
        Ok(None)
    }

    async fn remove_task(&self, id: Uuid) -> Result<(), StoreError> {
        Ok(self.keeper.connected()?.call("remove_task", id.to_string()).await?)
    }

    async fn tasks(
        &self,
        tag: Option<Digest>,
        after: Option<Uuid>,
        limit: usize,
    ) -> Result<Vec<StoredTask>, StoreError> {
        Ok(read_tasks(self.call("tasks", (optional(tag), optional(after), limit)).await?))
    }

    async fn tasks_before(
        &self,
        tag: Option<Digest>,
        before: Option<Uuid>,
        limit: usize,
    ) -> Result<Vec<StoredTask>, StoreError> {
        let found = self.call("tasks_before", (optional(tag), optional(before), limit)).await?;
        Ok(read_tasks(found).into_iter().rev().collect())
    }

    async fn count_tasks(&self, owner: Digest) -> Result<u64, StoreError> {
        self.call("count_tasks", owner.to_string()).await
    }

    async fn due_tasks(&self, now: UnixMs, limit: usize) -> Result<Vec<StoredTask>, StoreError> {
        Ok(read_tasks(self.keeper.connected()?.call("due_tasks", (now, limit)).await?))
    }

    async fn put(
        &self,
        table: Table,
        key: &str,
        value: String,
        expires_at: Option<UnixMs>,
    ) -> Result<(), StoreError> {
        if self.local(table).is_none() {
            self.call::<()>("put", (name(table, key), &value, optional(expires_at))).await?;
        }
        if self.local(table).is_some() || matches!(table, Table::Keys) {
            self.keeper.copies.disk.put(table, key, value, expires_at).await?;
        }
        Ok(())
    }

    async fn put_all(&self, batch: &Batch) -> Result<bool, StoreError> {
        let named =
            |(table, key, value): &(Table, String, String)| json!([name(*table, key), value]);
        let pairs = Value::from_iter([&batch.guard].into_iter().chain(&batch.values).map(named));
        let is_put = self.call("put_all", pairs.to_string()).await?;
        if is_put {
            let mut keys = batch.clone();
            keys.values.retain(|(table, ..)| matches!(table, Table::Keys));
            // Redis has them, so this must not fail. A copy that is missing is made within seconds.
            _ = self.keeper.copies.disk.put_all(&keys).await;
        }
        Ok(is_put)
    }

    async fn swap(
        &self,
        table: Table,
        key: &str,
        old: Option<String>,
        new: String,
        expires_at: UnixMs,
    ) -> Result<bool, StoreError> {
        let arguments = (name(table, key), optional(old), new, expires_at);
        if !Witness::covers(table) {
            return self.call("swap", arguments).await;
        }
        let count: Option<u64> = self.call("swap_guarded", arguments).await?;
        if let Some(count) = count {
            let witness = &self.keeper.copies.disk.witness;
            witness.see(count);
            witness.save(true).await?;
        }
        Ok(count.is_some())
    }

    async fn get(&self, table: Table, key: &str) -> Result<Option<String>, StoreError> {
        if let Some(local) = self.local(table) {
            return local.get(table, key).await;
        }
        if !matches!(table, Table::Destinations) {
            return self.call("get", name(table, key)).await;
        }
        // Whoever has relied on a place's holder keeps a copy, and puts it back after a loss.
        let disk = &self.keeper.copies.disk;
        if let Some(holder) = disk.get(table, key).await? {
            return Ok(Some(holder));
        }
        let holder: Option<String> = self.call("get", name(table, key)).await?;
        if let Some(holder) = holder.clone() {
            disk.put(table, key, holder, None).await?;
        }
        Ok(holder)
    }

    async fn delete(&self, table: Table, key: &str) -> Result<(), StoreError> {
        match self.local(table) {
            Some(local) => local.delete(table, key).await,
            None => self.call("delete", name(table, key)).await,
        }
    }

    async fn all(&self, table: Table) -> Result<Vec<(String, String)>, StoreError> {
        if let Some(local) = self.local(table) {
            return local.all(table).await;
        }
        Ok(self.keeper.serving().await?.table(table).await?)
    }

    /// Like the removal of tasks that are due, also while Redis is out of memory, which this may end.
    async fn purge(&self, now: UnixMs) -> Result<(), StoreError> {
        self.keeper.copies.disk.purge(now).await?;
        let link = self.keeper.connected()?;
        while link.call("purge", (now, PAGE_LENGTH)).await? {}
        Ok(())
    }

    async fn charge(&self, changes: Vec<(Digest, Option<Charge>)>) -> Result<(), StoreError> {
        let arguments = |(name, charge): &(Digest, Option<Charge>)| match *charge {
            Some(Charge { holder: Holder { tenant, principal }, bytes, until, adds }) => {
                (name.to_string(), format!("{tenant} {principal}"), bytes, until, adds)
            }
            None => (name.to_string(), String::new(), 0, 0, false),
        };
        for page in changes.chunks(PAGE_LENGTH) {
            self.call::<()>("charge", Vec::from_iter(page.iter().map(arguments))).await?;
        }
        Ok(())
    }

    async fn usage(&self, holder: Option<Holder>) -> Result<(u64, Usage), StoreError> {
        let link = self.keeper.serving().await?;
        let parties =
            (optional(holder.map(|own| own.tenant)), optional(holder.map(|own| own.principal)));
        let (total, tenant, principal) = link.call("usage", parties).await?;
        Ok((link.room.load(SeqCst), Usage { total, tenant, principal }))
    }

    fn shared(&self) -> Option<&dyn SharedStore> {
        Some(self)
    }
}

#[async_trait]
impl SharedStore for Redis {
    async fn changed(&self) {
        self.keeper.changed.notified().await;
    }

    async fn replicated(&self) -> Result<(), StoreError> {
        self.keeper.serving().await?.replicated().await
    }

    fn replica(&self) -> &str {
        self.keeper.role.name()
    }

    fn alive(&self) -> Arc<Vec<String>> {
        self.keeper.alive.load_full()
    }

    fn generation(&self) -> Arc<String> {
        self.keeper.generation.load_full()
    }

    fn joins(&self) -> u64 {
        self.keeper.joins.load(SeqCst)
    }

    async fn claim(&self, name: Digest, time: Duration) -> Result<bool, StoreError> {
        self.call("claim", (format!("claims:{name}"), crate::clock::millis(time))).await
    }
}

impl From<redis::RedisError> for StoreError {
    fn from(error: redis::RedisError) -> Self {
        Self(error.to_string())
    }
}

/// Each row has the id, what never changes, and the state.
fn read_tasks(rows: Vec<(String, Vec<u8>, Vec<u8>)>) -> Vec<StoredTask> {
    let read = |fixed: &[u8], state: &[u8]| {
        let mut task: Map<_, Value> = serde_json::from_slice(fixed)?;
        task.insert("state".to_owned(), serde_json::from_slice(state)?);
        serde_json::from_value(task.into())
    };
    let task = |(id, fixed, state): (String, Vec<u8>, Vec<u8>)| {
        read(&fixed, &state).ok().or_else(|| id.parse().ok().map(StoredTask::damaged))
    };
    rows.into_iter().filter_map(task).collect()
}

fn name(table: Table, key: &str) -> String {
    format!("{}:{key}", table.as_str())
}

/// An argument keeps its place when it is absent.
fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn parse<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, StoreError> {
    serde_json::from_str(text).or(Err(StoreError::unreadable("task")))
}
