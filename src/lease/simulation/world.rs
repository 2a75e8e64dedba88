//! All that is outside a replica: the shared store, the network to it, and a slow policy.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use uuid::Uuid;

use super::model::{Fact, Moment};
use crate::{
    clock::UnixMs,
    lease::{
        Answer, Change, Confirmation, Policy, PolicyRevision, Question, Receipt, Receipts, Run,
        SharedStore, Store, StoreError, StoredTask, Table, TaskState, Unwritten,
    },
    secret::Digest,
};

pub(super) struct World {
    pub(super) began: Instant,
    pub(super) history: Mutex<Vec<(Duration, Fact)>>,
    pub(super) withdrawn: Mutex<BTreeSet<usize>>,
    /// Nothing is lost or late any more.
    pub(super) calm: Mutex<bool>,
    random: Mutex<StdRng>,
    /// The master's data, and what its replica has.
    data: Mutex<[Data; 2]>,
    grew: Notify,
}

#[derive(Clone, Default)]
pub(super) struct Data {
    generation: u64,
    number: u64,
    restored: u64,
    log: BTreeMap<u64, String>,
    pub(super) tasks: BTreeMap<Uuid, StoredTask>,
    /// Of the store's tables, the model has only that of calls.
    calls: BTreeMap<String, String>,
    fencing_number: u64,
}

/// One replica's way to the store. It outlasts a crash, as the replica's disk does.
pub(super) struct Link {
    name: String,
    world: Arc<World>,
    pub(super) cut_until: Mutex<Instant>,
    copy: Mutex<Data>,
}

impl World {
    pub(super) fn new(seed: u64) -> Arc<Self> {
        Arc::new(Self {
            began: Instant::now(),
            history: Mutex::default(),
            withdrawn: Mutex::default(),
            calm: false.into(),
            random: StdRng::seed_from_u64(seed).into(),
            data: Mutex::default(),
            grew: Notify::new(),
        })
    }

    pub(super) fn below(&self, end: usize) -> usize {
        self.random.lock().random_range(0..end)
    }

    pub(super) fn now(&self) -> Moment {
        (self.history.lock().len(), self.began.elapsed())
    }

    pub(super) fn note(&self, fact: Fact) {
        self.history.lock().push((self.began.elapsed(), fact));
    }

    /// To a copy that has missed all that nobody waited for.
    pub(super) fn fail_over(&self) {
        let [master, replica] = &mut *self.data.lock();
        (replica.generation, replica.number) = (master.generation + 1, master.number + 1);
        *master = replica.clone();
        self.note(Fact::FailedOver);
    }

    pub(super) fn has_raised(&self, task: Uuid) -> bool {
        self.data.lock()[0].tasks.get(&task).is_some_and(|task| task.state.epoch > 0)
    }

    fn befalls(&self, one_in: usize) -> bool {
        !*self.calm.lock() && self.below(one_in) == 0
    }

    async fn delay(&self, late_one_in: usize) {
        let most = if self.befalls(late_one_in) { 900 } else { 4 };
        sleep(Duration::from_millis(self.below(most) as u64)).await;
    }
}

impl Link {
    pub(super) fn new(world: &Arc<World>, name: String) -> Arc<Self> {
        let (world, cut_until) = (world.clone(), world.began.into());
        Arc::new(Self { name, world, cut_until, copy: Mutex::default() })
    }

    /// The request or its answer may be late or lost.
    async fn call<T>(&self, run: impl FnOnce(&mut [Data; 2]) -> T) -> Result<T, StoreError> {
        self.travel().await?;
        let answer = {
            let (mut data, mut copy) = (self.world.data.lock(), self.copy.lock());
            let master = &mut data[0];
            if std::mem::replace(&mut copy.generation, master.generation) != master.generation {
                master.log.extend(copy.log.clone());
                master.number += 1;
                master.restored = master.number;
            }
            run(&mut data)
        };
        self.travel().await.map(|()| answer)
    }

    async fn travel(&self) -> Result<(), StoreError> {
        self.world.delay(40).await;
        let lost = self.world.befalls(40) || Instant::now() < *self.cut_until.lock();
        if lost { Err(StoreError("lost".into())) } else { Ok(()) }
    }

    /// An answer from before a failover may come after it, and must be put back too.
    fn keep(&self, generation: u64, entries: impl IntoIterator<Item = (u64, String)>) {
        let mut copy = self.copy.lock();
        copy.log.extend(entries);
        copy.generation = copy.generation.min(generation);
    }
}

#[async_trait]
impl Store for Link {
    async fn confirm(&self, task: Option<Uuid>) -> Result<Confirmation, StoreError> {
        self.call(|[data, _]| {
            let task = task.and_then(|id| Some(data.tasks.get(&id)?.state.clone()));
            Confirmation { log_number: data.number, task }
        })
        .await
    }

    async fn confirm_running(&self, ids: &[Uuid], commit: bool) -> Result<(u64, Run), StoreError> {
        self.call(|[data, _]| {
            let run = |id: &Uuid| match data.tasks.get(id) {
                Some(task) => Run::of(&task.state),
                None if data.calls.contains_key(&id.to_string()) => Run::Running(None),
                None => Run::Ended,
            };
            let stopped = ids.iter().map(run).find(|run| *run != Run::Running(None));
            data.fencing_number += 1;
            (data.number, stopped.unwrap_or(Run::Running(commit.then_some(data.fencing_number))))
        })
        .await
    }

    async fn append(&self, entry: String, _: Option<UnixMs>) -> Result<(), StoreError> {
        let appended = self.call(|[data, _]| {
            data.number += 1;
            data.log.insert(data.number, entry.clone());
            self.world.grew.notify_waiters();
            (data.generation, data.number)
        });
        appended.await.map(|(generation, number)| self.keep(generation, [(number, entry)]))
    }

    async fn log_after(&self, number: u64) -> Result<(Vec<(u64, String)>, u64), StoreError> {
        let read = self.call(|[data, _]| {
            let from = if number < data.restored { 0 } else { number + 1 };
            let entries: Vec<_> = data.log.range(from..).map(|(n, e)| (*n, e.clone())).collect();
            (data.generation, entries, data.number)
        });
        let (generation, entries, highest) = read.await?;
        self.keep(generation, entries.clone());
        Ok((entries, highest))
    }

    async fn insert_task(&self, task: StoredTask) -> Result<(TaskState, u64), StoreError> {
        self.call(|[data, _]| (data.tasks.entry(task.id).or_insert(task).state.clone(), 1)).await
    }

    async fn task(&self, id: Uuid) -> Result<Option<StoredTask>, StoreError> {
        self.call(|[data, _]| data.tasks.get(&id).cloned()).await
    }

    async fn change_task(&self, id: Uuid, change: Change) -> Result<Option<TaskState>, StoreError> {
        self.call(|[data, _]| {
            let state = &mut data.tasks.get_mut(&id)?.state;
            state.apply(change);
            Some(state.clone())
        })
        .await
    }

    async fn remove_task(&self, _: Uuid) -> Result<(), StoreError> {
        unreachable!("no decision needs it")
    }

    async fn tasks(
        &self,
        _: Option<Digest>,
        _: Option<Uuid>,
        _: usize,
    ) -> Result<Vec<StoredTask>, StoreError> {
        unreachable!("no decision needs it")
    }

    async fn count_tasks(&self, _: Digest) -> Result<u64, StoreError> {
        unreachable!("no decision needs it")
    }

    async fn due_tasks(&self, _: UnixMs, _: usize) -> Result<Vec<StoredTask>, StoreError> {
        unreachable!("no decision needs it")
    }

    async fn put(
        &self,
        _: Table,
        key: &str,
        call: String,
        _: Option<UnixMs>,
    ) -> Result<(), StoreError> {
        self.call(|[data, _]| _ = data.calls.insert(key.into(), call)).await
    }

    async fn swap(
        &self,
        _: Table,
        _: &str,
        _: Option<String>,
        _: String,
        _: UnixMs,
    ) -> Result<bool, StoreError> {
        unreachable!("no decision needs it")
    }

    async fn get(&self, _: Table, key: &str) -> Result<Option<String>, StoreError> {
        self.call(|[data, _]| data.calls.get(key).cloned()).await
    }

    async fn delete(&self, _: Table, key: &str) -> Result<(), StoreError> {
        self.call(|[data, _]| _ = data.calls.remove(key)).await
    }

    async fn all(&self, _: Table) -> Result<Vec<(String, String)>, StoreError> {
        unreachable!("no decision needs it")
    }

    async fn purge(&self, _: UnixMs) -> Result<(), StoreError> {
        unreachable!("no decision needs it")
    }

    fn shared(&self) -> Option<&dyn SharedStore> {
        Some(self)
    }
}

#[async_trait]
impl SharedStore for Link {
    async fn changed(&self) {
        self.world.grew.notified().await;
        if self.world.befalls(2) {
            std::future::pending::<()>().await;
        }
    }

    async fn replicated(&self) -> Result<(), StoreError> {
        self.call(|[master, replica]| *replica = master.clone()).await
    }

    fn replica(&self) -> &str {
        &self.name
    }

    /// A crash goes unnoticed, which is the worse case for a permit.
    fn alive(&self) -> Arc<Vec<String>> {
        Arc::new((0..3).map(|n| n.to_string()).collect())
    }

    fn generation(&self) -> Arc<String> {
        unreachable!("no decision needs it")
    }

    fn joins(&self) -> u64 {
        unreachable!("no decision needs it")
    }

    async fn claim(&self, _: Digest, _: Duration) -> Result<bool, StoreError> {
        unreachable!("no decision needs it")
    }
}

#[async_trait]
impl Policy for World {
    fn revision(&self) -> PolicyRevision {
        PolicyRevision { hash: Digest([0; 16]), generation: 0 }
    }

    /// Its answer is from before its delay.
    async fn ask(&self, question: &Question, _: bool) -> (Answer, PolicyRevision) {
        let user = question.caller.identity.principal.parse().unwrap();
        let answer =
            if self.withdrawn.lock().contains(&user) { Answer::Deny } else { Answer::Allow };
        self.delay(3).await;
        (answer, self.revision())
    }
}

#[async_trait]
impl Receipts for World {
    async fn write(&self, receipt: Receipt) -> Result<Uuid, Unwritten> {
        self.delay(40).await;
        self.queue(receipt).map(|()| Uuid::nil())
    }

    fn queue(&self, _: Receipt) -> Result<(), Unwritten> {
        if self.befalls(100) { Err(Unwritten) } else { Ok(()) }
    }
}
