//! The embedded store: one redb file, read directly and written by one batching thread.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, Once,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::RwLock;
use redb::{
    CompactionMode, Database, DatabaseError, ReadTransaction, ReadableDatabase, StorageError,
    WriteTransaction,
};
use tokio::sync::{mpsc, oneshot};
use uuid::Uuid;

use super::{
    Backup, Logged, MAX_ROOM, charges,
    checked_file::CheckedFile,
    tables::{self, Failure},
    witness::Witness,
};
use crate::{
    clock::UnixMs,
    fair::Holder,
    lease::{
        Batch, Change, Charge, Confirmation, LOG_PAGE_LENGTH, Loss, Run, Store, StoreError,
        StoredTask, Table, TaskState, Usage,
    },
    secret::Digest,
};

/// Writers past this many wait their turn.
const QUEUE_LENGTH: usize = 1024;
/// A disk that hangs is a disk that failed.
const WRITE_TIME: Duration = Duration::from_secs(5);
/// The operating system caches the file too, so a miss costs little.
const CACHE_BYTES: usize = 4 << 20;
/// After a failed write, how often the file is opened anew, and how much it must then take.
const MEND_EVERY: Duration = Duration::from_millis(250);
const PROBE_BYTES: usize = 1 << 20;
/// A disk that is full at a start may well be cleared while the gateway runs.
const MIN_ROOM: u64 = 256 << 20;

const DAMAGED: &str = "the store is damaged; stop the gateway, move store.redb away, and run \
                       `leasegate restore` with the latest backup. A replica with Redis needs no \
                       backup: start it again without the file";

pub(crate) struct Embedded {
    shared: Arc<Shared>,
    pub(super) witness: Arc<Witness>,
    /// The bytes that callers share.
    room: u64,
    jobs: mpsc::Sender<Job>,
    /// Last, so that the queue is closed before the thread is waited for.
    _writer: Joined,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum OpenError {
    #[error("another leasegate process is using this store")]
    InUse,
    #[error("{0}")]
    Other(String),
}

struct Shared {
    path: PathBuf,
    /// This is `None` while the database cannot be opened again.
    database: RwLock<Option<Database>>,
    log_number: AtomicU64,
    /// The last write failed, so the store cannot vouch for its state.
    failing: AtomicBool,
    /// This lasts until a restart. Opening the file anew could undo the last commit unseen.
    is_damaged: Arc<AtomicBool>,
    told_of_damage: Once,
}

/// Makes its change, and returns what to call once the batch has committed.
type Job = Box<dyn FnOnce(&WriteTransaction) -> Result<Reply, Failure> + Send>;
type Reply = Box<dyn FnOnce() + Send>;

/// Waits for the writer, so that the file is closed cleanly and needs no repair.
struct Joined(Option<thread::JoinHandle<()>>);

impl Embedded {
    /// Opens or creates the store. `key_id` names the secret that encrypts its values.
    pub(crate) fn open(path: &Path, key_id: &str) -> Result<Self, OpenError> {
        let is_damaged = Arc::<AtomicBool>::default();
        let mut database = open_file(path, true, &is_damaged).map_err(|error| match error {
            DatabaseError::DatabaseAlreadyOpen => OpenError::InUse,
            damage if is_damage(&damage) => OpenError::Other(format!("{DAMAGED} ({damage})")),
            other => OpenError::Other(other.to_string()),
        })?;
        let other = |error: &dyn ToString| OpenError::Other(error.to_string());
        let log_number = tables::prepare(&database, key_id).map_err(|error| other(&error))?.into();
        // A disk that is too full for this is no reason not to serve.
        if tables::remove_repeats(&database).is_ok_and(|count| count > 0) {
            _ = database.compact(CompactionMode::Balanced);
        }
        let witness = Witness::read(path.with_extension("count")).map_err(OpenError::Other)?;
        let room = room_at(path).map_or(MAX_ROOM, |room| room.clamp(MIN_ROOM, MAX_ROOM));
        let (path, database) = (path.to_owned(), Some(database).into());
        let (failing, told_of_damage) = (AtomicBool::new(false), Once::new());
        let shared =
            Arc::new(Shared { path, database, log_number, failing, is_damaged, told_of_damage });
        let (jobs, queue) = mpsc::channel(QUEUE_LENGTH);
        let writer = thread::Builder::new().name("store".into()).spawn({
            let shared = shared.clone();
            move || shared.write_batches(queue)
        });
        Ok(Self {
            shared,
            witness,
            room,
            jobs,
            _writer: Joined(Some(writer.map_err(|error| other(&error))?)),
        })
    }

    /// Declares a loss if the store lacks writes that were counted. This is for a gateway that has
    /// no other store.
    pub(crate) async fn check_count(&self) -> Result<(), StoreError> {
        let (own, witnessed) = (self.read(tables::guarded_writes)?, self.witness.count());
        if own < witnessed || self.witness.has_moved(false) {
            tracing::warn!(
                "the store has lost records; to be safe, its approvals count as used, and every \
                 caller is assumed to have read every resource class"
            );
            Loss::declare(self).await?;
            self.write(move |t| tables::count_guarded(t, witnessed)).await?;
        }
        self.witness.save(false).await
    }

    /// Whether this is the store that `backup` was taken from, and so knows what came after.
    pub(crate) fn went_on_from(&self, backup: &Backup) -> Result<bool, StoreError> {
        self.read(|t| backup.is_origin_of(t))
    }

    /// Blocks, and nothing else may write meanwhile. Returns how many later entries it kept.
    pub(crate) fn restore(&self, backup: Backup) -> Result<usize, StoreError> {
        let now = self.read(Backup::take)?;
        self.shared
            .commit(|t| backup.put_back(t, now))
            .map_err(|error| StoreError(error.to_string()))
    }

    /// The whole log.
    pub(super) fn logged(&self) -> Result<Vec<Logged>, StoreError> {
        self.read(tables::logged)
    }

    /// Adds entries of another store's log.
    pub(super) async fn keep(&self, entries: Vec<Logged>) -> Result<(), StoreError> {
        self.write(move |t| tables::keep(t, &entries)).await
    }

    pub(super) fn log_number(&self) -> u64 {
        self.shared.log_number.load(SeqCst)
    }

    fn read<T>(
        &self,
        read: impl FnOnce(&ReadTransaction) -> Result<T, Failure>,
    ) -> Result<T, StoreError> {
        let outcome = self.shared.with(|database| read(&database.begin_read()?));
        outcome.map_err(|error| StoreError(error.to_string()))
    }

    pub(super) async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (reply, answer) = oneshot::channel();
        let job: Job = Box::new(move |transaction| {
            let value = change(transaction)?;
            Ok(Box::new(move || _ = reply.send(value)))
        });
        let committed = tokio::time::timeout(WRITE_TIME, async {
            _ = self.jobs.send(job).await;
            answer.await.ok()
        });
        let committed = committed.await.inspect_err(|_| self.shared.failing.store(true, SeqCst));
        let why = || if self.shared.is_damaged() { DAMAGED } else { "a write was not committed" };
        committed.ok().flatten().ok_or_else(|| StoreError(why().into()))
    }
}

impl Shared {
    fn write_batches(&self, mut queue: mpsc::Receiver<Job>) {
        let mut batch = Vec::new();
        while queue.blocking_recv_many(&mut batch, QUEUE_LENGTH) > 0 {
            let outcome: Result<Vec<_>, _> =
                self.commit(|t| batch.drain(..).map(|job| job(t)).collect());
            batch.clear();
            self.failing.store(outcome.is_err(), SeqCst);
            let error = match outcome {
                Ok(replies) => {
                    replies.into_iter().for_each(|reply| reply());
                    continue;
                }
                Err(_) if self.is_damaged() => return,
                Err(error) => error,
            };
            tracing::error!(
                "the store cannot be written, so protected traffic is refused: {error}"
            );
            loop {
                thread::sleep(MEND_EVERY);
                if queue.is_closed() || self.is_damaged() {
                    return;
                }
                if self.mend().is_ok() {
                    break;
                }
                while queue.try_recv().is_ok() {}
            }
            self.failing.store(false, SeqCst);
            tracing::info!("the store can be written again");
        }
    }

    /// After an I/O error, redb takes no write until its file is opened anew.
    fn mend(&self) -> Result<(), Failure> {
        let closed = self.database.write().take();
        drop(closed);
        // An empty file would open as a new store.
        self.is_damaged.fetch_or(self.path.metadata()?.len() == 0, SeqCst);
        if self.is_damaged() {
            return Err(DAMAGED.into());
        }
        let opened = open_file(&self.path, false, &self.is_damaged);
        let opened = opened.inspect_err(|e| _ = self.is_damaged.fetch_or(is_damage(e), SeqCst))?;
        *self.database.write() = Some(opened);
        let table = Table::Notes.as_str();
        self.commit(|t| tables::put(t, table, "probe", &" ".repeat(PROBE_BYTES), None))?;
        self.commit(|t| tables::delete(t, table, "probe"))
    }

    fn commit<T>(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.with(|database| {
            let transaction = database.begin_write()?;
            let (value, log_number) = (change(&transaction)?, tables::log_number(&transaction)?);
            transaction.commit()?;
            self.log_number.store(log_number, SeqCst);
            Ok(value)
        })
    }

    fn with<T>(&self, run: impl FnOnce(&Database) -> Result<T, Failure>) -> Result<T, Failure> {
        let outcome = match &*self.database.read() {
            Some(database) => run(database),
            None => Err("its file cannot be opened".into()),
        };
        outcome.map_err(|error| if self.is_damaged() { DAMAGED.into() } else { error })
    }

    fn is_damaged(&self) -> bool {
        let is_damaged = self.is_damaged.load(SeqCst);
        if is_damaged {
            self.told_of_damage.call_once(|| tracing::error!("{}: {DAMAGED}", self.path.display()));
        }
        is_damaged
    }
}

/// Verifies every page that is in use, which reads the whole file.
fn open_file(
    path: &Path,
    may_create: bool,
    is_damaged: &Arc<AtomicBool>,
) -> Result<Database, DatabaseError> {
    let file =
        File::options().read(true).write(true).create(may_create).truncate(false).open(path)?;
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    builder.create_with_backend(CheckedFile::new(file, is_damaged.clone()))
}

/// A quarter of what the file could grow to. Its pages are not full, and the receipts need room too.
fn room_at(path: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(path)?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize).saturating_add(path.metadata()?.len()) / 4)
}

fn is_damage(error: &DatabaseError) -> bool {
    match error {
        DatabaseError::Storage(StorageError::Corrupted(_)) => true,
        DatabaseError::Storage(StorageError::Io(error)) => {
            matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
        }
        _ => false,
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        _ = self.0.take().map(thread::JoinHandle::join);
    }
}

#[async_trait]
impl Store for Embedded {
    async fn confirm(&self, task: Option<Uuid>) -> Result<Confirmation, StoreError> {
        if self.shared.is_damaged() {
            return Err(StoreError(DAMAGED.into()));
        }
        if self.shared.failing.load(SeqCst) || self.jobs.is_closed() {
            return Err(StoreError("its last write failed".into()));
        }
        let task = match task {
            Some(id) => self.task(id).await?.map(|task| task.state),
            None => None,
        };
        Ok(Confirmation { log_number: self.shared.log_number.load(SeqCst), task })
    }

    async fn confirm_running(
        &self,
        executions: &[Uuid],
        commit: bool,
    ) -> Result<(u64, Run), StoreError> {
        if commit {
            let executions = executions.to_vec();
            return self.write(move |t| tables::commit(t, &executions)).await;
        }
        let run = self.read(|t| tables::run(t, executions))?;
        Ok((self.confirm(None).await?.log_number, run))
    }

    async fn append(&self, entry: String, expires_at: Option<UnixMs>) -> Result<(), StoreError> {
        self.write(move |t| tables::append(t, &entry, expires_at)).await
    }

    async fn log_after(&self, number: u64) -> Result<(Vec<(u64, String)>, u64), StoreError> {
        self.read(|t| tables::log_after(t, number, LOG_PAGE_LENGTH))
    }

    async fn insert_task(&self, task: StoredTask) -> Result<(TaskState, u64), StoreError> {
        self.write(move |t| tables::insert_task(t, task)).await
    }

    async fn task(&self, id: Uuid) -> Result<Option<StoredTask>, StoreError> {
        self.read(|t| tables::task(t, id))
    }

    async fn change_task(&self, id: Uuid, change: Change) -> Result<Option<TaskState>, StoreError> {
        self.write(move |t| tables::change_task(t, id, change)).await
    }

    async fn remove_task(&self, id: Uuid) -> Result<(), StoreError> {
        self.write(move |t| tables::remove_task(t, id.as_u128())).await
    }

    async fn tasks(
        &self,
        tag: Option<Digest>,
        after: Option<Uuid>,
        limit: usize,
    ) -> Result<Vec<StoredTask>, StoreError> {
        self.read(|t| tables::tasks(t, tag, after, limit))
    }

    async fn tasks_before(
        &self,
        tag: Option<Digest>,
        before: Option<Uuid>,
        limit: usize,
    ) -> Result<Vec<StoredTask>, StoreError> {
        self.read(|t| tables::tasks_before(t, tag, before, limit))
    }

    async fn count_tasks(&self, owner: Digest) -> Result<u64, StoreError> {
        self.read(|t| tables::count_tasks(t, owner))
    }

    async fn due_tasks(&self, now: UnixMs, limit: usize) -> Result<Vec<StoredTask>, StoreError> {
        self.read(|t| tables::due_tasks(t, now, limit))
    }

    async fn put(
        &self,
        table: Table,
        key: &str,
        value: String,
        expires_at: Option<UnixMs>,
    ) -> Result<(), StoreError> {
        let key = key.to_owned();
        self.write(move |t| tables::put(t, table.as_str(), &key, &value, expires_at)).await
    }

    async fn put_all(&self, batch: &Batch) -> Result<bool, StoreError> {
        let Batch { guard, values } = batch.clone();
        let put = move |t: &WriteTransaction| {
            let (table, key, value) = &guard;
            if !tables::has(t, table.as_str(), key, None)? {
                return tables::has(t, table.as_str(), key, Some(value));
            }
            for (table, key, value) in values.iter().chain([&guard]) {
                tables::put(t, table.as_str(), key, value, None)?;
            }
            Ok(true)
        };
        self.write(put).await
    }

    async fn swap(
        &self,
        table: Table,
        key: &str,
        old: Option<String>,
        new: String,
        expires_at: UnixMs,
    ) -> Result<bool, StoreError> {
        let (is_guarded, table, key) = (Witness::covers(table), table.as_str(), key.to_owned());
        let swap = move |t: &WriteTransaction| {
            if !tables::has(t, table, &key, old.as_deref())? {
                return Ok((false, None));
            }
            tables::put(t, table, &key, &new, Some(expires_at))?;
            Ok((true, is_guarded.then(|| tables::count_guarded(t, 0)).transpose()?))
        };
        let (is_swapped, count) = self.write(swap).await?;
        if let Some(count) = count {
            self.witness.see(count);
            self.witness.save(false).await?;
        }
        Ok(is_swapped)
    }

    async fn get(&self, table: Table, key: &str) -> Result<Option<String>, StoreError> {
        self.read(|t| tables::get(t, table.as_str(), key))
    }

    async fn delete(&self, table: Table, key: &str) -> Result<(), StoreError> {
        let key = key.to_owned();
        self.write(move |t| tables::delete(t, table.as_str(), &key)).await
    }

    async fn all(&self, table: Table) -> Result<Vec<(String, String)>, StoreError> {
        self.read(|t| tables::all(t, table.as_str()))
    }

    async fn purge(&self, now: UnixMs) -> Result<(), StoreError> {
        if self.read(|t| Ok(tables::any_expired(t, now)? || charges::any_expired(t, now)?))? {
            self.write(move |t| tables::purge(t, now).and_then(|()| charges::purge(t, now)))
                .await?;
        }
        Ok(())
    }

    async fn charge(&self, changes: Vec<(Digest, Option<Charge>)>) -> Result<(), StoreError> {
        self.write(move |t| charges::change(t, changes)).await
    }

    async fn usage(&self, holder: Option<Holder>) -> Result<(u64, Usage), StoreError> {
        Ok((self.room, self.read(|t| charges::usage(t, holder))?))
    }

    fn backup(&self) -> Result<serde_json::Value, StoreError> {
        self.read(|t| Ok(serde_json::to_value(Backup::take(t)?)?))
    }
}
