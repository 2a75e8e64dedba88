//! The queue in front of the chain, and the one thread that writes it in batches.

use std::{
    collections::{HashMap, HashSet, hash_map},
    io,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use crossbeam_queue::ArrayQueue;
use parking_lot::Mutex;
use tokio::{
    sync::{oneshot, watch},
    task::JoinHandle,
};
use uuid::Uuid;

use super::{Head, chain::Chain};
use crate::{
    config::{self, Sync},
    lease::{Facts, Happening, Receipt, Receipts, Store, StoreError, Table, Unwritten, Verdict},
    metrics::Metrics,
    secret::{Digest, Secret},
};

const QUEUE_LENGTH: usize = 65_536;
/// The most receipts in one write, so that a segment overshoots its size by little.
const BATCH_LENGTH: usize = 1024;
/// How long the receipt of a leased read may lag.
const LAG: Duration = Duration::from_millis(50);
const TEND_EVERY: Duration = Duration::from_secs(1);
const SUMMARIZE_EVERY: Duration = Duration::from_secs(10);
/// Past this many different refusals between two summaries, each gets a line of its own.
const MAX_REPEATABLE: usize = 65_536;
/// How many events of revocations and cancels are kept while receipts cannot be written.
const MAX_OWED: u64 = 65_536;
/// A disk that hangs is a disk that failed.
const WRITE_TIME: Duration = Duration::from_secs(5);

/// Is shown every receipt as it is made, repeats included.
pub(crate) type Watcher = Box<dyn Fn(&Receipt, Uuid) + Send + std::marker::Sync>;

pub(crate) struct Journal {
    shared: Arc<Shared>,
    writer: Thread,
    /// Copies the head to the store, and ends after the writer.
    keeper: Mutex<Option<JoinHandle<()>>>,
    replica: String,
    watcher: OnceLock<Watcher>,
    pub(crate) metrics: Metrics,
}

struct Shared {
    queue: ArrayQueue<Box<Queued>>,
    failing: AtomicBool,
    closing: AtomicBool,
    /// The events that have come since writing began to fail.
    owed: AtomicU64,
    head: Mutex<Head>,
    bytes: AtomicU64,
    /// The first receipt of each kind of refusal or renewal, and its repeats so far.
    repeats: Mutex<HashMap<Likeness, (Uuid, u64)>>,
}

type Likeness = (Digest, Facts, &'static str, Option<Uuid>, Option<Digest>);

struct Queued {
    /// This is `None` for a caller who only waits until the earlier receipts are on disk.
    entry: Option<Receipt>,
    written: Option<oneshot::Sender<()>>,
}

impl Journal {
    pub(crate) async fn open(
        folder: PathBuf,
        replica: String,
        secret: Arc<Secret>,
        settings: config::Receipts,
        store: Arc<dyn Store>,
    ) -> io::Result<Self> {
        let stored = Self::stored_heads(&*store).await.map_err(io::Error::other)?.remove(&replica);
        let chain = Chain::recover(folder, replica.clone(), secret, settings, stored)?;
        let shared = Arc::new(Shared {
            queue: ArrayQueue::new(QUEUE_LENGTH),
            failing: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            owed: 0.into(),
            head: Mutex::new(chain.head()),
            bytes: chain.bytes().into(),
            repeats: Mutex::default(),
        });
        let (synced, heads) = watch::channel(chain.head());
        let writer = Writer {
            chain,
            shared: shared.clone(),
            batch: Vec::new(),
            synced,
            sync: settings.sync,
        };
        let writer = thread::Builder::new().name("receipts".into()).spawn(|| writer.run())?;
        let keeper = Mutex::new(Some(tokio::spawn(keep_head(heads, store, replica.clone()))));
        Ok(Self {
            shared,
            writer: writer.thread().clone(),
            keeper,
            replica,
            watcher: OnceLock::new(),
            metrics: Metrics::new(),
        })
    }

    pub(crate) fn watch(&self, watcher: Watcher) {
        _ = self.watcher.set(watcher);
    }

    pub(crate) fn replica(&self) -> &str {
        &self.replica
    }

    /// The size of this replica's segments, as of a moment ago.
    pub(crate) fn bytes(&self) -> u64 {
        self.shared.bytes.load(SeqCst)
    }

    pub(crate) fn is_writable(&self) -> bool {
        !self.shared.failing.load(SeqCst)
    }

    /// The heads in the store. This replica's is as far as it has written.
    pub(crate) async fn heads(
        &self,
        store: &dyn Store,
    ) -> Result<HashMap<String, Head>, StoreError> {
        let mut heads = Self::stored_heads(store).await?;
        heads.insert(self.replica.clone(), *self.shared.head.lock());
        Ok(heads)
    }

    /// Returns once all that is queued is on disk, or cannot be written.
    pub(crate) async fn flush(&self) {
        let (written, wait) = oneshot::channel();
        let barrier = Box::new(Queued { entry: None, written: Some(written) });
        if self.is_writable() && self.shared.queue.push(barrier).is_ok() {
            self.writer.unpark();
            _ = tokio::time::timeout(WRITE_TIME, wait).await;
        }
    }

    /// Writes what is queued, signs it and stores the head.
    pub(crate) async fn close(&self) {
        self.shared.closing.store(true, SeqCst);
        self.writer.unpark();
        let keeper = self.keeper.lock().take();
        if let Some(keeper) = keeper {
            _ = tokio::time::timeout(WRITE_TIME, keeper).await;
        }
    }

    pub(crate) async fn stored_heads(
        store: &dyn Store,
    ) -> Result<HashMap<String, Head>, StoreError> {
        let parse =
            |(replica, head): (String, String)| Some((replica, serde_json::from_str(&head).ok()?));
        let heads: Option<_> = store.all(Table::Heads).await?.into_iter().map(parse).collect();
        heads.ok_or_else(|| StoreError::unreadable("head of the receipts"))
    }

    /// Returns the id that stands for `receipt`. A repeat drops `written` unanswered.
    fn push(
        &self,
        receipt: Receipt,
        written: Option<oneshot::Sender<()>>,
    ) -> Result<Uuid, Unwritten> {
        self.metrics.count(&receipt);
        let Shared { queue, failing, closing, owed, .. } = &*self.shared;
        // A revocation or a cancel goes ahead whatever the disk does, and its event waits for that.
        let can_wait =
            || written.is_none() && ends_access(&receipt) && owed.fetch_add(1, SeqCst) < MAX_OWED;
        if (failing.load(SeqCst) && !can_wait()) || closing.load(SeqCst) || queue.is_full() {
            return Err(Unwritten);
        }
        let first = self.shared.repeated(&receipt);
        let id = first.unwrap_or_else(|| receipt.id());
        if let Some(watcher) = self.watcher.get() {
            watcher(&receipt, id);
        }
        if first.is_none() {
            let queued = Box::new(Queued { entry: Some(receipt), written });
            queue.push(queued).map_err(|_| Unwritten)?;
        }
        Ok(id)
    }
}

#[async_trait]
impl Receipts for Journal {
    async fn write(&self, receipt: Receipt) -> Result<Uuid, Unwritten> {
        let (own, (written, wait)) = (receipt.id(), oneshot::channel());
        let id = self.push(receipt, Some(written))?;
        if id == own {
            // The requests that came with this one then share one wake-up and one write.
            tokio::task::yield_now().await;
            if wait.is_empty() {
                self.writer.unpark();
            }
            tokio::time::timeout(WRITE_TIME, wait)
                .await
                .ok()
                .and_then(Result::ok)
                .ok_or(Unwritten)?;
        }
        Ok(id)
    }

    fn queue(&self, receipt: Receipt) -> Result<(), Unwritten> {
        self.push(receipt, None).map(drop)
    }
}

impl Queued {
    /// An operator's act is always on disk first. A refusal lets nothing happen, so it can lag.
    fn needs_sync(&self, setting: Sync) -> bool {
        self.written.is_some()
            && match &self.entry {
                Some(Receipt::Decision(decision)) => {
                    setting == Sync::Always && decision.facts.verdict() == Verdict::Allow
                }
                _ => true,
            }
    }
}

impl Shared {
    fn queued(&self) -> impl Iterator<Item = Queued> {
        std::iter::from_fn(|| self.queue.pop().map(|queued| *queued))
    }

    fn repeated(&self, receipt: &Receipt) -> Option<Uuid> {
        let Receipt::Decision(d) = receipt else { return None };
        if !d.repeatable {
            return None;
        }
        let mut repeats = self.repeats.lock();
        let has_room = repeats.len() < MAX_REPEATABLE;
        match repeats.entry((d.question.digest, d.facts, d.method, d.task, d.policy)) {
            hash_map::Entry::Occupied(first) => {
                let (id, count) = first.into_mut();
                *count += 1;
                Some(*id)
            }
            hash_map::Entry::Vacant(place) => {
                has_room.then(|| place.insert((d.id, 0)));
                None
            }
        }
    }
}

struct Writer {
    chain: Chain,
    shared: Arc<Shared>,
    /// What a failed write left to be tried again.
    batch: Vec<Queued>,
    synced: watch::Sender<Head>,
    sync: Sync,
}

impl Writer {
    fn run(mut self) {
        let (mut tended, mut summarized) = (Instant::now(), Instant::now());
        loop {
            let closing = self.shared.closing.load(SeqCst);
            let due = closing || tended.elapsed() >= TEND_EVERY;
            if due || !self.shared.failing.load(SeqCst) {
                let mut outcome = self.drain(due);
                if closing || summarized.elapsed() >= SUMMARIZE_EVERY {
                    summarized = Instant::now();
                    outcome = outcome.and(self.summarize());
                }
                if due {
                    tended = Instant::now();
                    outcome = outcome.and(self.tend(closing));
                }
                self.report(outcome);
            }
            if closing {
                return;
            }
            if self.shared.queue.is_empty() || self.shared.failing.load(SeqCst) {
                thread::park_timeout(LAG);
            }
        }
    }

    /// Writes one batch, or with `all` what is queued now.
    fn drain(&mut self, all: bool) -> io::Result<()> {
        let batches = if all { self.shared.queue.len() / BATCH_LENGTH + 2 } else { 1 };
        for _ in 0..batches {
            let room = BATCH_LENGTH.saturating_sub(self.batch.len());
            self.batch.extend(self.shared.queued().take(room));
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        // After a failure, even an empty batch shows whether writing works again.
        if self.batch.is_empty() && !self.shared.failing.load(SeqCst) {
            return Ok(());
        }
        // What is owed is written even past the cap, or a restart would lose it.
        let room = self.chain.make_room();
        if room.is_err() {
            self.refuse_waiting();
            if self.batch.is_empty() {
                return room;
            }
        }
        if let Err(error) = self.chain.append(self.batch.iter().flat_map(|queued| &queued.entry)) {
            self.refuse_waiting();
            return Err(error);
        }
        *self.shared.head.lock() = self.chain.head();
        let needs_sync = self.batch.iter().any(|queued| queued.needs_sync(self.sync));
        let waiting: Vec<_> = self.batch.drain(..).filter_map(|queued| queued.written).collect();
        if needs_sync {
            self.chain.sync()?;
        }
        waiting.into_iter().for_each(|written| _ = written.send(()));
        room
    }

    /// Those who wait are refused. The others went ahead, so their receipts are still owed.
    fn refuse_waiting(&mut self) {
        self.batch.extend(self.shared.queued());
        let refused: Vec<_> =
            self.batch.extract_if(.., |queued| queued.written.is_some()).collect();
        let lost: HashSet<_> =
            refused.iter().flat_map(|queued| &queued.entry).map(Receipt::id).collect();
        // A later repeat must not be given the id of a receipt that was never written.
        self.shared.repeats.lock().retain(|_, (id, _)| !lost.contains(id));
    }

    fn summarize(&mut self) -> io::Result<()> {
        let repeats = std::mem::take(&mut *self.shared.repeats.lock());
        let summaries = repeats.into_values().filter(|(_, count)| *count > 0);
        let queued =
            |(of, count)| Queued { entry: Some(Receipt::Summary { of, count }), written: None };
        self.batch.extend(summaries.map(queued));
        self.flush()
    }

    fn tend(&mut self, closing: bool) -> io::Result<()> {
        if closing { self.chain.close() } else { self.chain.tend() }?;
        self.shared.bytes.store(self.chain.bytes(), SeqCst);
        // Only a synced head goes to the store, so that a power cut does not look like tampering.
        let head = self.chain.head();
        *self.shared.head.lock() = head;
        self.synced.send_if_modified(|known| std::mem::replace(known, head) != head);
        Ok(())
    }

    fn report(&self, outcome: io::Result<()>) {
        match (self.shared.failing.swap(outcome.is_err(), SeqCst), outcome) {
            (false, Err(error)) => {
                tracing::error!(
                    "receipts cannot be written, so protected traffic is refused: {error}"
                );
            }
            (true, Ok(())) => {
                self.shared.owed.store(0, SeqCst);
                tracing::info!("receipts are written again");
            }
            _ => {}
        }
    }
}

fn ends_access(receipt: &Receipt) -> bool {
    use Happening::*;
    let Receipt::Event(event) = receipt else { return false };
    matches!(event.what, Revoked | Signal { .. } | Invalidated | Cancelled { .. })
}

async fn keep_head(mut heads: watch::Receiver<Head>, store: Arc<dyn Store>, replica: String) {
    while heads.changed().await.is_ok() {
        let head = serde_json::to_string(&*heads.borrow_and_update()).unwrap_or_default();
        // The store reports its own failure, and the next head supersedes this one.
        _ = store.put(Table::Heads, &replica, head, None).await;
    }
}
