//! Task records in the store: encrypted on the way in, and found by keyed hashes.

use std::{sync::Arc, time::Duration};

use dashmap::{DashMap, DashSet};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    lease::{
        Caller, Cause, Change, Field, Observed, Receipts, Room, Route, Store, StoreError,
        StoredTask, Task, TaskRecord, TaskState, Watches, revocation::revocations::Revocations,
    },
    secret::{Digest, Hasher, Secret},
};

/// How long after its TTL a task may still be on record.
const AFTERLIFE: Duration = Duration::from_secs(2 * 3600);
/// What a task takes besides its record: its state, its tags and its place among the watches.
const TASK_BYTES: usize = 2048;
const PAGE_LENGTH: usize = 1024;

pub(crate) struct Tasks {
    store: Arc<dyn Store>,
    secret: Arc<Secret>,
    room: Arc<Room>,
    revocations: Arc<Revocations>,
    /// Hears of each task that ends.
    watches: Arc<Watches>,
    receipts: Arc<dyn Receipts>,
    max_ttl: Duration,
    max_per_owner: u64,
    /// Owners that were at their limit when last counted. Nobody else is counted before a call.
    full: DashSet<Digest>,
    /// Cancels that the store has not taken. They hold here meanwhile.
    unsaved: DashMap<Uuid, Cause>,
    /// The records that were found not to open, each logged once.
    unreadable: DashSet<Uuid>,
}

/// Which tasks to list.
#[derive(Clone, Copy)]
pub(crate) enum Among<'a> {
    All,
    Owner { owner: Digest, upstream: &'a str },
    Named(Field, &'a str),
    Route { upstream: &'a str, route: &'a Route },
}

impl Tasks {
    pub(in crate::lease) fn new(
        store: Arc<dyn Store>,
        secret: Arc<Secret>,
        room: Arc<Room>,
        revocations: Arc<Revocations>,
        watches: Arc<Watches>,
        receipts: Arc<dyn Receipts>,
        (max_ttl, max_per_owner): (Duration, u64),
    ) -> Self {
        Self {
            store,
            secret,
            room,
            revocations,
            watches,
            receipts,
            max_ttl,
            max_per_owner,
            full: DashSet::new(),
            unsaved: DashMap::new(),
            unreadable: DashSet::new(),
        }
    }

    /// Records a task durably, as cancelled if there is a `cause`.
    pub(crate) async fn insert(
        &self,
        id: Uuid,
        record: TaskRecord,
        observed: &Observed,
        cause: Option<Cause>,
    ) -> Result<Task, StoreError> {
        let mut state = TaskState::new(record.created_at, self.expiry(&record, observed));
        if let Some(cause) = cause {
            state.apply(Change::Cancel { cause, at: record.created_at });
        }
        let (upstream, route) = (&*record.access.upstream, &record.route);
        let names = record.caller.names().map(|(field, name)| Among::Named(field, name));
        let owner = self.owner_tag(record.owner, upstream);
        let stored = StoredTask {
            id,
            state,
            record: self.secret.cipher.encrypt(id.as_bytes(), &record)?,
            owner,
            server_key: self.server_key(upstream, route, &record.server_id),
            tags: names
                .chain([Among::Route { upstream, route }])
                .filter_map(|a| self.tag(a))
                .collect(),
        };
        let bytes = stored.record.len() + TASK_BYTES;
        let (state, owned) = self.store.insert_task(stored).await?;
        let until = self.limit(&record).saturating_add(clock::millis(AFTERLIFE));
        self.room.charge(self.room.holder(&record.caller), &charge_name(id), bytes, until);
        if owned >= self.max_per_owner {
            self.full.insert(owner);
        }
        Ok(Task { id, limit: self.limit(&record), record, state })
    }

    /// Whether the caller is within its share of the store, and its limit at this upstream.
    pub(crate) async fn has_room(
        &self,
        caller: &Caller,
        upstream: &str,
    ) -> Result<bool, StoreError> {
        if !self.room.admits(caller.holder).await? {
            return Ok(false);
        }
        let owner = self.owner_tag(caller.owner, upstream);
        if !self.full.contains(&owner) {
            return Ok(true);
        }
        let room = self.store.count_tasks(owner).await? < self.max_per_owner;
        if room {
            self.full.remove(&owner);
        }
        Ok(room)
    }

    /// Returns `None` for a task that is past its end too.
    pub(crate) async fn get(&self, id: Uuid) -> Result<Option<Task>, StoreError> {
        Ok(self.get_any(id).await?.filter(is_current))
    }

    /// Returns a task that is past its end too.
    pub(crate) async fn get_any(&self, id: Uuid) -> Result<Option<Task>, StoreError> {
        self.store.task(id).await?.map(|stored| self.open(stored)).transpose()
    }

    /// The next few of every task on record, each unless it does not open.
    pub(crate) async fn any_after(
        &self,
        after: Option<Uuid>,
    ) -> Result<Vec<(Uuid, Option<Task>)>, StoreError> {
        let stored = self.store.tasks(None, after, PAGE_LENGTH).await?;
        Ok(stored.into_iter().map(|stored| (stored.id, self.open_or_skip(stored))).collect())
    }

    pub(crate) async fn by_server_id(
        &self,
        upstream: &str,
        route: &Route,
        server_id: &str,
    ) -> Result<Option<Task>, StoreError> {
        let key = self.server_key(upstream, route, server_id);
        let found = self.store.tasks(Some(key), None, 1).await?.pop();
        Ok(found.map(|stored| self.open(stored)).transpose()?.filter(is_current))
    }

    /// One page, oldest first, and where the next one starts.
    pub(crate) async fn page(
        &self,
        among: Among<'_>,
        after: Option<Uuid>,
        limit: usize,
    ) -> Result<(Vec<Task>, Option<Uuid>), StoreError> {
        Ok(self.open_page(self.store.tasks(self.tag(among), after, limit).await?, limit))
    }

    /// The same, newest first.
    pub(crate) async fn page_backwards(
        &self,
        among: Among<'_>,
        before: Option<Uuid>,
        limit: usize,
    ) -> Result<(Vec<Task>, Option<Uuid>), StoreError> {
        Ok(self.open_page(self.store.tasks_before(self.tag(among), before, limit).await?, limit))
    }

    fn open_page(&self, stored: Vec<StoredTask>, limit: usize) -> (Vec<Task>, Option<Uuid>) {
        let next = if stored.len() == limit { stored.last().map(|last| last.id) } else { None };
        let mut tasks = self.open_all(stored);
        tasks.retain(is_current);
        (tasks, next)
    }

    pub(crate) async fn all(
        &self,
        among: Among<'_>,
        wanted: impl Fn(&Task) -> bool,
    ) -> Result<Vec<Task>, StoreError> {
        let (mut found, mut after) = (Vec::new(), None);
        loop {
            let (page, next) = self.page(among, after, PAGE_LENGTH).await?;
            found.extend(page.into_iter().filter(&wanted));
            after = next;
            if after.is_none() {
                return Ok(found);
            }
        }
    }

    /// Whether any task still needs this session or process, if only to be cancelled.
    pub(crate) async fn use_route(
        &self,
        upstream: &str,
        route: &Route,
    ) -> Result<bool, StoreError> {
        let tag = self.tag(Among::Route { upstream, route });
        Ok(!self.store.tasks(tag, None, 1).await?.is_empty())
    }

    pub(crate) async fn due(&self, limit: usize) -> Result<Vec<Task>, StoreError> {
        // Those that do not open stay due, and must not take the others' places.
        let limit = limit + self.unreadable.len();
        Ok(self.open_all(self.store.due_tasks(clock::now(), limit).await?))
    }

    pub(crate) fn unreadable_count(&self) -> usize {
        self.unreadable.len()
    }

    /// Only once no TTL could still run, since the right secret may yet be configured.
    pub(crate) async fn remove_unreadable(&self) -> Result<(), StoreError> {
        let life = clock::millis(self.max_ttl + AFTERLIFE);
        let is_over = |id: &Uuid| clock::time_of(*id).saturating_add(life) < clock::now();
        let over: Vec<_> = self.unreadable.iter().map(|id| *id).filter(is_over).collect();
        for id in over {
            self.remove(id).await?;
            self.unreadable.remove(&id);
        }
        Ok(())
    }

    /// Takes in what the server says of `task`. Returns `false`, and retires the binding, if the
    /// server has given its id to another task.
    pub(crate) async fn observe(
        &self,
        task: &mut Task,
        seen: &Observed,
    ) -> Result<bool, StoreError> {
        if !task.is(seen) {
            self.remove(task.id).await?;
            return Ok(false);
        }
        let (now, mut expires_at) = (clock::now(), self.expiry(&task.record, seen));
        if seen.status.is_final() && !task.state.status.is_final() {
            self.change(task, Change::Finish { status: seen.status, at: now }).await?;
            expires_at = clock::after(seen.ttl.unwrap_or_default()).min(task.limit).max(expires_at);
        }
        // Some servers count a TTL down or up by the millisecond. That is not worth a write.
        if seen.ttl.is_some() && expires_at > task.state.expires_at.saturating_add(1000) {
            self.change(task, Change::Extend(expires_at)).await?;
        }
        self.put_off_expiry(task, seen.ttl).await.map(|()| true)
    }

    /// Gives a task that is past its TTL more time, since its server may still have it. The steps
    /// grow, or the gateway's own questions would renew it at the server for good.
    pub(crate) async fn put_off_expiry(
        &self,
        task: &mut Task,
        ttl: Option<Duration>,
    ) -> Result<(), StoreError> {
        let now = clock::now();
        if task.state.expires_at > now || task.ends_at() <= now {
            return Ok(());
        }
        let age = Duration::from_millis(now.saturating_sub(task.record.created_at));
        let step = ttl.unwrap_or_default().max(age / 4).max(Duration::from_secs(1));
        self.change(task, Change::Extend(clock::after(step).min(task.limit))).await
    }

    /// Raises the epoch, unless the task is final. If the store fails, it still holds here.
    pub(crate) async fn cancel(&self, task: &mut Task, cause: Cause) -> Result<(), StoreError> {
        let change = Change::Cancel { cause, at: clock::now() };
        let saved = async {
            self.change(task, change.clone()).await?;
            self.log_cancel(task).await
        };
        let saved = saved.await;
        if saved.is_err() {
            self.unsaved.insert(task.id, cause);
            task.state.apply(change);
            self.watches.remove_task(task.id);
        }
        saved
    }

    /// A cancel may be acknowledged only after this. It is safe to repeat.
    pub(crate) async fn log_cancel(&self, task: &Task) -> Result<(), StoreError> {
        let Some(cancel) = task.state.cancel else { return Ok(()) };
        let until = task.state.expires_at.saturating_add(clock::millis(AFTERLIFE));
        self.revocations.log_cancel(task.id, task.record.owner, cancel.cause, until).await
    }

    /// Stores the cancel that the log has.
    pub(crate) async fn restore_cancel(&self, task: &Task) -> Result<(), StoreError> {
        if self.store.shared().is_some()
            && let Some(cause) = self.revocations.cancelled(task.id)
        {
            self.store.change_task(task.id, Change::Cancel { cause, at: clock::now() }).await?;
        }
        Ok(())
    }

    pub(crate) async fn save(&self) -> Result<(), StoreError> {
        let unsaved: Vec<_> = self.unsaved.iter().map(|cancel| *cancel.key()).collect();
        for id in unsaved {
            self.save_cancel(id).await?;
        }
        Ok(())
    }

    /// Stores the task's cancel, if the store did not take it at first.
    pub(crate) async fn save_cancel(&self, id: Uuid) -> Result<(), StoreError> {
        let Some(cause) = self.unsaved.get(&id).map(|cause| *cause) else { return Ok(()) };
        if let Some(mut task) = self.get_any(id).await? {
            self.change(&mut task, Change::Cancel { cause, at: clock::now() }).await?;
            self.log_cancel(&task).await?;
        }
        self.unsaved.remove(&id);
        Ok(())
    }

    /// Adds to the task's parents, and returns all that came from its results.
    pub(crate) async fn link(
        &self,
        task: &mut Task,
        uris: &[String],
    ) -> Result<Vec<String>, StoreError> {
        let encrypted = uris.iter().map(|uri| self.secret.cipher.encrypt(task.id.as_bytes(), uri));
        let mut encrypted = encrypted.collect::<Result<Vec<_>, _>>()?;
        encrypted.retain(|link| !task.state.links.contains(link));
        if !encrypted.is_empty() {
            self.change(task, Change::Link(encrypted)).await?;
        }
        self.links(task)
    }

    pub(crate) fn links(&self, task: &Task) -> Result<Vec<String>, StoreError> {
        let open = |link: &String| self.secret.cipher.decrypt(task.id.as_bytes(), link);
        let links: Option<_> = task.state.links.iter().map(open).collect();
        links.ok_or_else(|| StoreError::unreadable("parent"))
    }

    pub(crate) async fn change(&self, task: &mut Task, change: Change) -> Result<(), StoreError> {
        // The store may have lost it.
        self.restore_cancel(task).await?;
        let was_final = task.state.status.is_final();
        match self.store.change_task(task.id, change.clone()).await? {
            Some(state) => task.state = state,
            // The record is gone, which the next decision finds.
            None => task.state.apply(change),
        }
        if task.state.status.is_final() {
            self.watches.remove_task(task.id);
            if !was_final {
                self.receipts.end(task.ended());
            }
        }
        Ok(())
    }

    pub(crate) async fn remove(&self, id: Uuid) -> Result<(), StoreError> {
        self.store.remove_task(id).await?;
        self.room.release(&charge_name(id));
        self.watches.remove_task(id);
        Ok(())
    }

    /// A cancel that the task's state in the store may not have.
    pub(in crate::lease) fn known_cancel(&self, id: Uuid) -> Option<Cause> {
        self.unsaved.get(&id).map(|cause| *cause).or_else(|| self.revocations.cancelled(id))
    }

    fn expiry(&self, record: &TaskRecord, observed: &Observed) -> UnixMs {
        let ttl = observed.ttl.unwrap_or(self.max_ttl).min(self.max_ttl);
        record.created_at.saturating_add(clock::millis(ttl))
    }

    fn limit(&self, record: &TaskRecord) -> UnixMs {
        record.created_at.saturating_add(clock::millis(self.max_ttl))
    }

    fn open(&self, stored: StoredTask) -> Result<Task, StoreError> {
        let StoredTask { id, mut state, record, .. } = stored;
        let record = self.secret.cipher.decrypt(id.as_bytes(), &record);
        if let Some(cause) = self.known_cancel(id) {
            state.apply(Change::Cancel { cause, at: clock::now() });
        }
        let record = record.ok_or_else(|| StoreError::unreadable("task"))?;
        Ok(Task { id, state, limit: self.limit(&record), record })
    }

    /// One record that does not open must not hide the others.
    fn open_or_skip(&self, stored: StoredTask) -> Option<Task> {
        let id = stored.id;
        let task = self.open(stored).ok();
        if task.is_none() && self.unreadable.insert(id) {
            tracing::error!(
                "the record of task {id} cannot be decrypted, so the task cannot be shown or \
                 cancelled; the record is damaged, or its secret is missing from `old_secrets`"
            );
        }
        task
    }

    fn open_all(&self, stored: Vec<StoredTask>) -> Vec<Task> {
        stored.into_iter().filter_map(|stored| self.open_or_skip(stored)).collect()
    }

    fn tag(&self, among: Among<'_>) -> Option<Digest> {
        Some(match among {
            Among::All => return None,
            Among::Owner { owner, upstream } => self.owner_tag(owner, upstream),
            Among::Named(field, name) => field.digest(name, &self.secret),
            Among::Route { upstream, route } => {
                self.route_hasher("route", upstream, route).finish()
            }
        })
    }

    fn owner_tag(&self, owner: Digest, upstream: &str) -> Digest {
        self.secret.digest("task owner", &[&owner.0, upstream.as_bytes()])
    }

    fn server_key(&self, upstream: &str, route: &Route, server_id: &str) -> Digest {
        let mut hasher = self.route_hasher("server task", upstream, route);
        hasher.part(server_id);
        hasher.finish()
    }

    fn route_hasher(&self, kind: &str, upstream: &str, route: &Route) -> Hasher {
        let mut hasher = self.secret.hasher(kind);
        hasher.part(upstream).optional(route.server.as_deref());
        if let Some(destination) = route.destination {
            hasher.part(destination.0);
        }
        hasher
    }
}

fn charge_name(id: Uuid) -> Vec<u8> {
    [b"task", &id.as_bytes()[..]].concat()
}

fn is_current(task: &Task) -> bool {
    task.ends_at() > clock::now()
}
