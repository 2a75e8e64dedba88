//! What the contract needs from outside: a store, a policy engine and a place for receipts.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};
use uuid::Uuid;

use super::{Access, Answer, Caller, Change, Ended, Event, Question, Receipt, TaskState, Usage};
use crate::{
    clock::UnixMs,
    fair::Holder,
    secret::{CryptoError, Digest},
    target::NamedPaths,
};

pub(crate) const LOG_PAGE_LENGTH: usize = 4096;

/// The pause between two tries of an operation that fails.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// State that must survive a crash. Each change is atomic, durable when it returns, and safe to
/// repeat. Names and content arrive encrypted or as keyed hashes.
#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// The one call that ends a fresh decision.
    async fn confirm(&self, task: Option<Uuid>) -> Result<Confirmation, StoreError>;

    /// Ends a fresh decision on what a worker does within `executions`, each of which is a task or
    /// on [`Table::Calls`]. Returns the log's number. A `commit` takes its fencing number in this
    /// step.
    async fn confirm_running(
        &self,
        executions: &[Uuid],
        commit: bool,
    ) -> Result<(u64, Run), StoreError>;

    /// Adds an entry to the revocation log, to be kept until `expires_at` or for good.
    async fn append(&self, entry: String, expires_at: Option<UnixMs>) -> Result<(), StoreError>;

    /// The entries above `number` in order, and the highest number given out. After lost entries
    /// were restored, it gives them all. It may stop after [`LOG_PAGE_LENGTH`] entries, and then
    /// gives the number of the last.
    async fn log_after(&self, number: u64) -> Result<(Vec<(u64, String)>, u64), StoreError>;

    /// Records a task unless its id is known, and retires any other task with its `server_key`.
    /// Returns its state, and how many tasks its owner has.
    async fn insert_task(&self, task: StoredTask) -> Result<(TaskState, u64), StoreError>;

    async fn task(&self, id: Uuid) -> Result<Option<StoredTask>, StoreError>;

    async fn change_task(&self, id: Uuid, change: Change) -> Result<Option<TaskState>, StoreError>;

    async fn remove_task(&self, id: Uuid) -> Result<(), StoreError>;

    /// Tasks in the order of their ids: all, or those with `tag`.
    async fn tasks(
        &self,
        tag: Option<Digest>,
        after: Option<Uuid>,
        limit: usize,
    ) -> Result<Vec<StoredTask>, StoreError>;

    /// The same in reverse order.
    async fn tasks_before(
        &self,
        _tag: Option<Digest>,
        _before: Option<Uuid>,
        _limit: usize,
    ) -> Result<Vec<StoredTask>, StoreError> {
        Err(StoreError("this kind of store lists tasks only from the oldest".into()))
    }

    async fn count_tasks(&self, owner: Digest) -> Result<u64, StoreError>;

    /// Tasks whose [`TaskState::due_at`] has come.
    async fn due_tasks(&self, now: UnixMs, limit: usize) -> Result<Vec<StoredTask>, StoreError>;

    async fn put(
        &self,
        table: Table,
        key: &str,
        value: String,
        expires_at: Option<UnixMs>,
    ) -> Result<(), StoreError>;

    /// Puts `new` only if the value is `old`. Returns whether it was.
    async fn swap(
        &self,
        table: Table,
        key: &str,
        old: Option<String>,
        new: String,
        expires_at: UnixMs,
    ) -> Result<bool, StoreError>;

    /// Puts all of `batch` for good, or nothing if its guard has another value. Returns which.
    async fn put_all(&self, _batch: &Batch) -> Result<bool, StoreError> {
        Err(StoreError("this kind of store puts one value at a time".into()))
    }

    async fn get(&self, table: Table, key: &str) -> Result<Option<String>, StoreError>;

    async fn delete(&self, table: Table, key: &str) -> Result<(), StoreError>;

    /// Every key and value on a table.
    async fn all(&self, table: Table) -> Result<Vec<(String, String)>, StoreError>;

    /// Removes the log entries, shelved values and charges that have expired.
    async fn purge(&self, now: UnixMs) -> Result<(), StoreError>;

    /// Sets or ends the charge under each name. Repeating one that `adds` counts it twice.
    async fn charge(&self, _changes: Vec<(Digest, Option<Charge>)>) -> Result<(), StoreError> {
        Ok(())
    }

    /// The room that callers share, and how much of it is charged, in bytes.
    async fn usage(&self, _holder: Option<Holder>) -> Result<(u64, Usage), StoreError> {
        Ok((u64::MAX, Usage::default()))
    }

    /// Returns all that the store holds, as of one moment. This blocks.
    fn backup(&self) -> Result<serde_json::Value, StoreError> {
        Err(StoreError("this kind of store makes no backups".into()))
    }

    /// `None` if no other gateway uses it.
    fn shared(&self) -> Option<&dyn SharedStore> {
        None
    }
}

/// What replicas need of the store that they share.
#[async_trait]
pub(crate) trait SharedStore: Send + Sync {
    /// Returns when the log may have grown. That news can be lost.
    async fn changed(&self);

    /// Returns once all that this replica has written would survive a failover.
    async fn replicated(&self) -> Result<(), StoreError>;

    /// The name of this replica, which lasts across its restarts.
    fn replica(&self) -> &str;

    /// The names of the replicas that run, sorted. Empty until that is known.
    fn alive(&self) -> Arc<Vec<String>>;

    /// Rises at each new connection.
    fn joins(&self) -> u64;

    /// Changes whenever the store may have lost writes.
    fn generation(&self) -> Arc<String>;

    /// Whether no replica has claimed `name` within `time`. It now has.
    async fn claim(&self, name: Digest, time: Duration) -> Result<bool, StoreError>;
}

/// Values that are stored in one step, each with its table and key.
#[derive(Clone)]
pub(crate) struct Batch {
    /// Its value is this batch's alone, so that a repeat can be told from a rival.
    pub(crate) guard: (Table, String, String),
    pub(crate) values: Vec<(Table, String, String)>,
}

/// Room in the store that counts against a holder `until` then.
#[derive(Clone, Copy)]
pub(crate) struct Charge {
    pub(crate) holder: Holder,
    pub(crate) bytes: u64,
    pub(crate) until: UnixMs,
    /// It adds to the earlier charge of its name, which it would otherwise replace.
    pub(crate) adds: bool,
}

pub(crate) struct Confirmation {
    pub(crate) log_number: u64,
    pub(crate) task: Option<TaskState>,
}

/// Whether executions still run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Run {
    /// With a commit's fencing number, which is above every earlier one.
    Running(Option<u64>),
    Cancelled,
    Ended,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredTask {
    pub(crate) id: Uuid,
    pub(crate) state: TaskState,
    /// The encrypted [`super::TaskRecord`].
    pub(crate) record: String,
    /// Stands for its owner and upstream.
    pub(crate) owner: Digest,
    /// Stands for its upstream, its session or process, and the server's id.
    pub(crate) server_key: Digest,
    /// What it can be found by, besides `owner` and `server_key`.
    pub(crate) tags: Vec<Digest>,
}

/// Small values under a name.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Table {
    Keys,
    /// The name in [`Table::Keys`] of each key, by a keyed hash of its id.
    KeyIds,
    /// When each key was last used, by a keyed hash of its id.
    KeyUses,
    /// The first key of each import, by a keyed hash of what was imported.
    Imports,
    /// Keyed hashes of the names that credentials have carried.
    Seen,
    /// What each token holder's newest token said.
    Holders,
    /// The head of each replica's receipts.
    Heads,
    /// The owner of each handle that a tool has issued.
    Handles,
    /// Users' tokens for upstreams.
    Consents,
    /// The stored caller of each owner that has a live task.
    Callers,
    /// What one replica notes for its own next start.
    Notes,
    /// The calls with a permit that run now, and are no tasks.
    Calls,
    /// What each execution has read under its permit.
    Parents,
    /// Finished tasks' results, and those in quarantine.
    Results,
    /// How far each replica has acted on the log.
    Enforced,
    /// Each principal's requests for approval.
    Approvals,
    /// The rounds of approved calls that have been answered.
    Rounds,
    /// What is known of each principal's withheld results.
    Quarantine,
    /// The tasks whose withheld results an operator has discarded.
    Discards,
    /// Who ruled on each principal's requests and declassified their results.
    Attributions,
    /// The classes that each owner has read lately.
    Reads,
    /// When records were last found to be lost.
    Losses,
    /// When each stream of signals was verified, and its id if its transmitter keeps no description.
    Streams,
    /// Whose each destination is that two callers' names could lead to. That never changes.
    Destinations,
    /// The cookies that servers have set.
    Cookies,
    /// What each link to give a consent stands for.
    Links,
    /// Where each replica is called, and when it last ran.
    Replicas,
    /// The last order to drain or resume each upstream.
    Drains,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("the store failed: {0}")]
pub(crate) struct StoreError(pub(crate) String);

#[async_trait]
pub(crate) trait Policy: Send + Sync {
    fn revision(&self) -> PolicyRevision;

    /// Whether the caller may have this access and, with `disclose`, be shown its result.
    async fn ask(&self, question: &Question, disclose: bool) -> (Answer, PolicyRevision);

    /// Answers for each item of a list.
    async fn ask_each(
        &self,
        _caller: &Arc<Caller>,
        items: &Arc<[Access]>,
    ) -> (Vec<Answer>, PolicyRevision) {
        (vec![Answer::None; items.len()], self.revision())
    }

    /// Returns the paths that each policy set in force names.
    fn named_paths(&self) -> Vec<Arc<NamedPaths>> {
        Vec::new()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct PolicyRevision {
    /// Names the archived policy set.
    pub(crate) hash: Digest,
    /// Rises at each reload, so that going back to an earlier set revives no lease.
    pub(crate) generation: u64,
}

/// A policy engine outside the gateway. It is asked about what [`Policy`] allows.
#[async_trait]
pub(crate) trait OutsideEngine: Send + Sync {
    /// `Answer::None` if it gave none in its time, and `None` if the question is not for it.
    async fn ask(&self, question: &Question, disclose: bool) -> Option<(Answer, Basis)>;

    /// Answers as `ask` does for the first of a list's items: as many as one round of requests
    /// holds. `None` if it gave no answer in its time.
    async fn ask_some(
        &self,
        caller: &Caller,
        items: &[&Access],
    ) -> Option<Vec<Option<(Answer, Basis)>>>;
}

/// What an outside engine says that its answer rests on.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Basis {
    /// The id of the engine's authorization model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) model_id: Option<Arc<str>>,
    /// The revision of the engine's data.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) data_revision: Option<u64>,
}

#[async_trait]
pub(crate) trait Receipts: Send + Sync {
    /// Returns once the receipt is written, with its id or that of an earlier one that it repeats.
    async fn write(&self, receipt: Receipt) -> Result<Uuid, Unwritten>;

    /// Queues a receipt that may lag. Fails while receipts cannot be written.
    fn queue(&self, receipt: Receipt) -> Result<(), Unwritten>;

    /// Queues an event. Returns its id, or `None` while receipts cannot be written.
    fn note(&self, event: Event) -> Option<Uuid> {
        let id = event.id;
        self.queue(Receipt::Event(event)).ok().map(|()| id)
    }

    /// Notes how a call ended. That is written within a second or so, and nothing waits for it.
    fn end(&self, _call: Ended) {}

    fn room_for(&self, _caller: &Caller) -> ReceiptRoom {
        ReceiptRoom::Plenty
    }
}

/// How much room a caller has for receipts, from the most to the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ReceiptRoom {
    Plenty,
    /// Its tenant has its share of the queue, so it must wait for each receipt.
    Queued,
    /// It is over its share of the disk. What runs may finish, and no new call starts.
    ForRunningWork,
    /// It gets no decision that needs a receipt.
    None,
}

#[derive(Debug, Clone, Copy, thiserror::Error)]
#[error("a receipt could not be written")]
pub(crate) struct Unwritten;

impl PolicyRevision {
    pub(crate) const NONE: Self = Self { hash: Digest([0; 16]), generation: 0 };
}

impl StoredTask {
    /// Stands for a row that cannot be read, so that its neighbours can. Its record does not open.
    pub(crate) fn damaged(id: Uuid) -> Self {
        let (state, none) = (TaskState::new(0, 0), Digest([0; 16]));
        Self { id, state, record: String::new(), owner: none, server_key: none, tags: Vec::new() }
    }
}

impl Basis {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Run {
    /// Returns the state of an execution that is a task.
    pub(crate) fn of(task: &TaskState) -> Self {
        if !task.status.is_final() {
            Self::Running(None)
        } else if task.epoch > 0 {
            Self::Cancelled
        } else {
            Self::Ended
        }
    }
}

impl Table {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Keys => "keys",
            Self::KeyIds => "key_ids",
            Self::KeyUses => "key_uses",
            Self::Imports => "imports",
            Self::Seen => "seen",
            Self::Holders => "holders",
            Self::Heads => "heads",
            Self::Handles => "handles",
            Self::Consents => "consents",
            Self::Callers => "callers",
            Self::Notes => "notes",
            Self::Calls => "calls",
            Self::Parents => "parents",
            Self::Results => "results",
            Self::Enforced => "enforced",
            Self::Approvals => "approvals",
            Self::Rounds => "rounds",
            Self::Quarantine => "quarantine",
            Self::Discards => "discards",
            Self::Attributions => "attributions_1",
            Self::Reads => "reads",
            Self::Losses => "losses",
            Self::Streams => "streams",
            Self::Destinations => "places",
            Self::Cookies => "cookies",
            Self::Links => "links",
            Self::Replicas => "replicas",
            Self::Drains => "drains",
        }
    }
}

impl StoreError {
    /// Repeats an `attempt` that fails, until the `budget` has passed. The first is never cut short.
    pub(crate) async fn retried<T, Attempt: Future<Output = Result<T, Self>>>(
        budget: Duration,
        attempt: impl Fn() -> Attempt,
    ) -> Result<T, Self> {
        let (deadline, mut outcome) = (Instant::now() + budget, attempt().await);
        while outcome.is_err() && Instant::now() + RETRY_PAUSE < deadline {
            sleep(RETRY_PAUSE).await;
            outcome = timeout_at(deadline, attempt()).await.unwrap_or(outcome);
        }
        outcome
    }

    pub(crate) fn unreadable(what: &str) -> Self {
        Self(format!(
            "a stored {what} cannot be decrypted with this secret; see `old_secrets` and \
             `next_secret`"
        ))
    }
}

impl From<CryptoError> for StoreError {
    fn from(error: CryptoError) -> Self {
        Self(error.to_string())
    }
}
