//! The one thread that takes receipts from the queue to the chain.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    Capacity, Head,
    chain::Chain,
    outcomes::Outcomes,
    queue::{Queue, Queued},
    repeats::Repeats,
};
use crate::{
    config::Sync,
    lease::{Checkpoint, Receipt, Verdict},
};

/// The most in one write, so that a segment overshoots its size by little, and nobody waits long.
const BATCH_BYTES: usize = 1 << 20;
/// How long the receipt of a leased read may lag.
const LAG: Duration = Duration::from_millis(50);
const TEND_EVERY: Duration = Duration::from_secs(1);
const SUMMARIZE_EVERY: Duration = Duration::from_secs(10);
const SWEEP_EVERY: Duration = Duration::from_secs(5);

/// What the writer shares with those who hand receipts in.
pub(super) struct Shared {
    pub(super) queue: Queue,
    pub(super) repeats: Repeats,
    pub(super) outcomes: Outcomes,
    /// A search waits for the outcomes and the counts of repeats, which would otherwise lag.
    pub(super) is_searched: AtomicBool,
    pub(super) failing: AtomicBool,
    pub(super) closing: AtomicBool,
    pub(super) head: Mutex<Head>,
    pub(super) capacity: Mutex<Capacity>,
}

pub(super) struct Writer {
    chain: Chain,
    shared: Arc<Shared>,
    /// What a failed write left to be tried again.
    batch: Vec<Queued>,
    synced: watch::Sender<Head>,
    sync: Sync,
}

impl Shared {
    pub(super) fn new(chain: &Chain) -> Self {
        Self {
            queue: Queue::new(),
            repeats: Repeats::default(),
            outcomes: Outcomes::default(),
            is_searched: false.into(),
            failing: false.into(),
            closing: false.into(),
            head: chain.head().into(),
            capacity: chain.capacity().into(),
        }
    }

    pub(super) fn report(&self, outcome: io::Result<()>) {
        match (self.failing.swap(outcome.is_err(), SeqCst), outcome) {
            (false, Err(error)) => {
                tracing::error!(
                    "receipts cannot be written, so protected traffic is refused: {error}"
                );
            }
            (true, Ok(())) => tracing::info!("receipts are written again"),
            _ => {}
        }
    }
}

impl Writer {
    pub(super) fn new(
        chain: Chain,
        shared: Arc<Shared>,
        synced: watch::Sender<Head>,
        sync: Sync,
    ) -> Self {
        Self { chain, shared, batch: Vec::new(), synced, sync }
    }

    pub(super) fn run(mut self) {
        let [mut tended, mut summarized, mut swept] = [Instant::now(); 3];
        let mut is_compressing = false;
        loop {
            let closing = self.shared.closing.load(SeqCst);
            let due = closing || tended.elapsed() >= TEND_EVERY;
            if (due || is_compressing) && !closing {
                is_compressing = self.chain.compress();
            }
            if due || !self.shared.failing.load(SeqCst) {
                let mut outcome = self.drain(due);
                if due && outcome.is_ok() {
                    self.add_sequels(self.shared.outcomes.take());
                    outcome = self.flush();
                }
                if closing || summarized.elapsed() >= SUMMARIZE_EVERY {
                    summarized = Instant::now();
                    outcome = outcome.and(self.summarize());
                }
                if due {
                    tended = Instant::now();
                    outcome = outcome.and(self.tend(closing));
                    if self.batch.is_empty() && swept.elapsed() >= SWEEP_EVERY {
                        swept = Instant::now();
                        self.chain.remove_unneeded_policies();
                    }
                }
                self.shared.report(outcome);
            }
            if closing {
                return;
            }
            if self.shared.queue.len() == 0 || self.shared.failing.load(SeqCst) {
                thread::park_timeout(LAG);
            }
        }
    }

    /// Writes one batch, or with `all` what is queued now.
    fn drain(&mut self, all: bool) -> io::Result<()> {
        let mut owed = if all { self.shared.queue.len() } else { 0 };
        loop {
            let mut bytes = 0;
            while bytes < BATCH_BYTES
                && let Some(queued) = self.shared.queue.pop()
            {
                (bytes, owed) = (bytes + queued.bytes, owed.saturating_sub(1));
                self.batch.push(queued);
            }
            if !self.shared.failing.load(SeqCst) && self.shared.is_searched.swap(false, SeqCst) {
                let lagging =
                    self.shared.outcomes.take().into_iter().chain(self.shared.repeats.counts());
                self.add_sequels(lagging.collect());
            }
            self.flush()?;
            if owed == 0 || bytes == 0 {
                return Ok(());
            }
        }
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
        let needs_sync = self.batch.iter().any(|queued| needs_sync(queued, self.sync));
        self.batch.iter().for_each(|queued| self.shared.queue.release(queued));
        let waiting: Vec<_> = self.batch.drain(..).filter_map(|queued| queued.written).collect();
        self.batch.shrink_to(BATCH_BYTES / size_of::<Queued>());
        if needs_sync {
            self.chain.sync()?;
        }
        waiting.into_iter().for_each(|written| _ = written.send(()));
        room
    }

    /// Those who wait are refused. The others went ahead, so their receipts are still owed.
    fn refuse_waiting(&mut self) {
        self.batch.extend(std::iter::from_fn(|| self.shared.queue.pop()));
        let refused: Vec<_> =
            self.batch.extract_if(.., |queued| queued.written.is_some()).collect();
        let lost = refused.iter().flat_map(|queued| &queued.entry).map(Receipt::id);
        self.shared.repeats.forget(&lost.collect());
    }

    /// Outcomes and counts refer to receipts that may still be queued, and readers need those first.
    fn add_sequels(&mut self, sequels: Vec<Receipt>) {
        let queue = &self.shared.queue;
        let queued = if sequels.is_empty() { 0 } else { queue.len() };
        self.batch.extend(std::iter::from_fn(|| queue.pop()).take(queued));
        self.batch.extend(sequels.into_iter().map(Queued::uncounted));
    }

    fn summarize(&mut self) -> io::Result<()> {
        self.add_sequels(self.shared.repeats.summaries().collect());
        self.flush()
    }

    fn tend(&mut self, closing: bool) -> io::Result<()> {
        let tended = if closing { self.chain.close() } else { self.chain.tend() };
        *self.shared.capacity.lock() = self.chain.capacity();
        tended?;
        // Only a synced head goes to the store, so that a power cut does not look like tampering.
        let head = self.chain.head();
        *self.shared.head.lock() = head;
        self.synced.send_if_modified(|known| std::mem::replace(known, head) != head);
        // Those who are over their share try no write, and readiness must not wait for one.
        if closing { Ok(()) } else { self.chain.make_room() }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if thread::panicking() {
            self.shared.report(Err(io::Error::other("their writer has died; restart the gateway")));
        }
    }
}

/// An operator's act is always on disk first. A read or a refusal changes nothing, so it can lag.
fn needs_sync(queued: &Queued, setting: Sync) -> bool {
    queued.written.is_some()
        && match &queued.entry {
            Some(Receipt::Decision(decision)) => {
                let facts = decision.facts;
                let acts = facts.checkpoint != Checkpoint::ProtectedRead && !facts.public;
                setting == Sync::Always && acts && facts.verdict() == Verdict::Allow
            }
            _ => true,
        }
}
