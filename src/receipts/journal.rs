//! Where receipts are handed in. One thread writes them to the chain, in batches.

use std::{
    collections::HashMap,
    io,
    path::PathBuf,
    sync::{Arc, OnceLock, atomic::Ordering::SeqCst},
    thread::{self, Thread},
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::{
    sync::{oneshot, watch},
    task::JoinHandle,
};
use uuid::Uuid;

use super::{
    Capacity, Head, Searcher,
    chain::Chain,
    queue::{Queued, ends_access},
    shares::Shares,
    writer::{Shared, Writer},
};
use crate::{
    config,
    lease::{Caller, Ended, Receipt, ReceiptRoom, Receipts, Store, StoreError, Table, Unwritten},
    metrics::Metrics,
    secret::Secret,
};

/// A disk that hangs is a disk that failed.
const WRITE_TIME: Duration = Duration::from_secs(5);

/// Is shown every receipt as it is made, repeats included.
pub(crate) type Watcher = Box<dyn Fn(&Receipt, Uuid) + Send + std::marker::Sync>;

pub(crate) struct Journal {
    shared: Arc<Shared>,
    shares: Arc<Shares>,
    secret: Arc<Secret>,
    writer: Thread,
    /// Copies the head to the store, and ends after the writer.
    keeper: Mutex<Option<JoinHandle<()>>>,
    synced: watch::Receiver<Head>,
    replica: String,
    watcher: OnceLock<Watcher>,
    pub(crate) metrics: Metrics,
    pub(crate) searcher: Searcher,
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
        let searcher = Searcher::new(folder.clone(), secret.clone());
        let chain = Chain::recover(folder, replica.clone(), secret.clone(), settings, stored)?;
        let (shared, shares) = (Arc::new(Shared::new(&chain)), chain.shares());
        let (synced, heads) = watch::channel(chain.head());
        let writer = Writer::new(chain, shared.clone(), synced, settings.sync);
        let writer = thread::Builder::new().name("receipts".into()).spawn(|| writer.run())?;
        let keeper =
            Mutex::new(Some(tokio::spawn(keep_head(heads.clone(), store, replica.clone()))));
        Ok(Self {
            shared,
            shares,
            secret,
            writer: writer.thread().clone(),
            keeper,
            synced: heads,
            replica,
            watcher: OnceLock::new(),
            metrics: Metrics::new(),
            searcher,
        })
    }

    pub(crate) fn watch(&self, watcher: Watcher) {
        _ = self.watcher.set(watcher);
    }

    pub(crate) fn replica(&self) -> &str {
        &self.replica
    }

    /// What this replica's segments take and may take, as of a moment ago.
    pub(crate) fn capacity(&self) -> Capacity {
        *self.shared.capacity.lock()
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
        let barrier = Queued::new(None, Some(written));
        if self.is_writable() && self.shared.queue.push(barrier).is_ok() {
            self.writer.unpark();
            _ = tokio::time::timeout(WRITE_TIME, wait).await;
        }
    }

    /// Does the same, and includes the outcomes and the counts of repeats so far.
    pub(crate) async fn flush_for_search(&self) {
        self.shared.is_searched.store(true, SeqCst);
        self.flush().await;
    }

    /// Follows the last line that is on disk. No failed write takes it back.
    pub(crate) fn synced(&self) -> watch::Receiver<Head> {
        self.synced.clone()
    }

    /// Returns the head once a checkpoint signs all that is queued, or as far as that could be written.
    pub(crate) async fn signed_head(&self) -> Head {
        self.flush_for_search().await;
        let (written, mut synced) = (*self.shared.head.lock(), self.synced());
        let signed =
            async { synced.wait_for(|head| head.seq >= written.seq).await.map(|own| *own) };
        tokio::time::timeout(WRITE_TIME, signed).await.ok().and_then(Result::ok).unwrap_or(written)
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
        let Shared { queue, repeats, failing, closing, .. } = &*self.shared;
        // A revocation or a cancel goes ahead whatever the disk does, and its event waits for that.
        let can_wait = || written.is_none() && ends_access(&receipt);
        if (failing.load(SeqCst) && !can_wait()) || closing.load(SeqCst) {
            return Err(Unwritten);
        }
        let queued = Queued::new(Some(receipt), written);
        let Some(receipt) = queued.entry.as_ref().filter(|_| queue.has_room(&queued)) else {
            return Err(Unwritten);
        };
        let first = repeats.first_of(receipt);
        let id = first.unwrap_or_else(|| receipt.id());
        if let Some(watcher) = self.watcher.get() {
            watcher(receipt, id);
        }
        if first.is_none() {
            queue.push(queued)?;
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
            let Ok(written) = tokio::time::timeout(WRITE_TIME, wait).await else {
                // Otherwise the queue would fill with receipts that nobody waits for any more.
                self.shared.report(Err(io::Error::other("the disk did not answer within 5 s")));
                return Err(Unwritten);
            };
            written.or(Err(Unwritten))?;
        }
        Ok(id)
    }

    fn queue(&self, receipt: Receipt) -> Result<(), Unwritten> {
        self.push(receipt, None).map(drop)
    }

    fn end(&self, call: Ended) {
        self.shared.outcomes.push(call);
    }

    fn room_for(&self, caller: &Caller) -> ReceiptRoom {
        let on_disk = self.shares.room_for(&caller.identity, &self.secret);
        let is_behind = self.shared.queue.is_behind(caller, self.shares.free_bytes());
        if is_behind { on_disk.max(ReceiptRoom::Queued) } else { on_disk }
    }
}

async fn keep_head(mut heads: watch::Receiver<Head>, store: Arc<dyn Store>, replica: String) {
    while heads.changed().await.is_ok() {
        let head = serde_json::to_string(&*heads.borrow_and_update()).unwrap_or_default();
        // The store reports its own failure, and the next head supersedes this one.
        _ = store.put(Table::Heads, &replica, head, None).await;
    }
}
