//! The thread of one sink. It moves the position only past what the receiver has confirmed.

use std::{
    collections::VecDeque,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use super::{
    LAST_DELIVERY_TIME, Position,
    message::{Message, Wording},
    output::{Failure, Output},
};
use crate::{
    clock,
    config::Sink,
    health::Health,
    receipts::{Entry, Feed, Head},
    secret::Secret,
};

/// A batch is below what common receivers take, unless one record is larger.
const BATCH_RECORDS: usize = 500;
const BATCH_BYTES: usize = 512 << 10;
/// Most of these may be lines that make no record.
const BATCH_LINES: usize = 5000;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(300);
/// A receiver that confirms later is asked to after this long, or after this long without a batch.
const CONFIRM_EVERY: Duration = Duration::from_secs(10);
const CONFIRM_WHEN_IDLE: Duration = Duration::from_millis(1500);
const SAVE_EVERY: Duration = Duration::from_secs(1);
/// How long a sink that a reload has replaced may take over what it has in flight.
const RETIRING_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Running,
    /// It sends nothing more.
    Retired,
    /// It sends what is left, and ends at the first failure.
    Finishing,
}

/// The chain that a sink reads.
pub(super) struct Source {
    pub(super) folder: PathBuf,
    pub(super) replica: String,
    pub(super) secret: Arc<Secret>,
    /// The last line that is on disk.
    pub(super) head: watch::Receiver<Head>,
}

/// What a sink keeps through reloads.
pub(super) struct Shared {
    pub(super) position: Mutex<Position>,
    /// Its thread holds this, so that the thread of the next config waits.
    turn: Mutex<()>,
}

struct Worker<'a> {
    sink: &'a Sink,
    source: &'a Source,
    position: &'a Mutex<Position>,
    output: &'a mut Output,
    wording: Wording,
    feed: Feed<'a>,
    /// What has been read and not sent.
    unsent: VecDeque<Message>,
    unconfirmed: Unconfirmed,
    /// The most records in a batch, and batches before a confirmation. Each shrinks when the receiver
    /// fails, so that one which takes only a little still gets everything.
    batch_records: usize,
    window: usize,
    pause: Duration,
    /// The position in the file, and when it was written.
    saved: Option<(Position, Instant)>,
    delivering: Health,
    saving: Health,
}

/// What has been read since the position last moved.
#[derive(Default)]
struct Unconfirmed {
    batches: usize,
    /// When the first and the last of them were sent.
    sent: Option<(Instant, Instant)>,
    missing: u64,
    dropped: u64,
    cut: u64,
}

impl Shared {
    pub(super) fn open(sink: &Sink, source: &Source) -> Self {
        let head = *source.head.borrow();
        let position = Position::open(&source.folder, sink, &source.replica, head);
        Self { position: position.into(), turn: Mutex::default() }
    }
}

/// The sender is closed once the thread has ended.
pub(super) fn start(
    sink: Sink,
    mut output: Output,
    source: Source,
    shared: Arc<Shared>,
) -> watch::Sender<Phase> {
    let (sender, phase) = watch::channel(Phase::Running);
    let (name, own) = (sink.name().to_owned(), shared.clone());
    let fail = move |why: &dyn std::fmt::Display| {
        tracing::error!("sink {name} does not run: {why}");
        own.position.lock().failure = Some((clock::now(), format!("it does not run: {why}")));
    };
    let report = fail.clone();
    let work = move || {
        let _turn = shared.turn.lock();
        loop {
            let run = || run(&sink, &source, &shared.position, &mut output, phase.clone());
            match catch_unwind(AssertUnwindSafe(run)) {
                Ok(Ok(())) => return,
                Ok(Err(error)) => report(&error),
                Err(_) => report(&"its thread panicked; please report this as a bug"),
            }
            if *phase.borrow() != Phase::Running {
                return;
            }
            thread::sleep(LONGEST_PAUSE);
        }
    };
    if let Err(error) = thread::Builder::new().name("sink".into()).spawn(work) {
        fail(&error);
    }
    sender
}

/// The runtime is the thread's own, so that reading files and TLS take no time from calls.
fn run(
    sink: &Sink,
    source: &Source,
    position: &Mutex<Position>,
    output: &mut Output,
    mut phase: watch::Receiver<Phase>,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut worker = Worker::new(sink, source, position, output);
    runtime.block_on(async {
        let deliver = worker.deliver(phase.clone());
        let out_of_time = async {
            let ended = phase.wait_for(|own| *own != Phase::Running).await.map(|own| *own);
            let is_last = matches!(ended, Ok(Phase::Finishing));
            sleep(if is_last { LAST_DELIVERY_TIME } else { RETIRING_TIME }).await;
        };
        tokio::select! { () = deliver => {}, () = out_of_time => {} }
        worker.save();
    });
    runtime.shutdown_background();
    if *phase.borrow() == Phase::Finishing && position.lock().waiting_since.is_some() {
        tracing::warn!("sink {} is behind, and gets the rest after the next start", sink.name());
    }
    Ok(())
}

impl<'a> Worker<'a> {
    fn new(
        sink: &'a Sink,
        source: &'a Source,
        position: &'a Mutex<Position>,
        output: &'a mut Output,
    ) -> Self {
        let seq = position.lock().seq;
        Self {
            wording: Wording::new(sink),
            feed: feed(sink, source, seq),
            unsent: VecDeque::new(),
            unconfirmed: Unconfirmed::default(),
            batch_records: BATCH_RECORDS,
            window: 1,
            pause: FIRST_PAUSE,
            saved: None,
            delivering: Health::new(format!("sink {} ({})", sink.name(), sink.url)),
            saving: Health::new(format!("saving the position of sink {}", sink.name())),
            sink,
            source,
            position,
            output,
        }
    }

    async fn deliver(&mut self, mut phase: watch::Receiver<Phase>) {
        let mut heads = self.source.head.clone();
        self.save();
        loop {
            let (now, head) = (*phase.borrow_and_update(), *heads.borrow_and_update());
            let stepped = self.step(now, head).await;
            let is_idle = now == Phase::Retired || self.feed.seq() >= head.last_line();
            let is_pausing = stepped.is_err();
            let wake_at = match stepped {
                Err(failure) => Some(Instant::now() + self.fail(failure)),
                Ok(()) if is_idle => self.unconfirmed.due_at(),
                Ok(()) => {
                    if self.saved.as_ref().is_none_or(|(_, at)| at.elapsed() >= SAVE_EVERY) {
                        self.save();
                    }
                    tokio::task::yield_now().await;
                    continue;
                }
            };
            if now != Phase::Running {
                return;
            }
            self.save();
            tokio::select! {
                () = sleep_until(wake_at.unwrap_or_else(Instant::now)), if wake_at.is_some() => {}
                Ok(()) = heads.changed(), if !is_pausing => {}
                changed = phase.changed() => if changed.is_err() { return },
            }
        }
    }

    /// Sends one batch's worth, and moves the position if it is time to.
    async fn step(&mut self, phase: Phase, head: Head) -> Result<(), Failure> {
        if phase != Phase::Retired {
            self.read(head)?;
            self.send().await?;
        }
        let is_last = phase == Phase::Retired
            || (phase == Phase::Finishing && self.feed.seq() >= head.last_line());
        let is_due = self.unconfirmed.due_at().is_none_or(|at| at <= Instant::now())
            || self.unconfirmed.batches >= self.window;
        if self.unsent.is_empty() && (is_last || is_due || !self.output.confirms_later()) {
            self.output.confirm().await?;
            self.advance();
        }
        Ok(())
    }

    fn read(&mut self, head: Head) -> Result<(), Failure> {
        let mut bytes = self.unsent.iter().map(|message| message.text.len()).sum::<usize>();
        for _ in 0..BATCH_LINES {
            if self.unsent.len() >= BATCH_RECORDS || bytes >= BATCH_BYTES {
                break;
            }
            let entry = self.feed.next(head);
            let records =
                match entry.map_err(|why| format!("the receipts cannot be read: {why}"))? {
                    None => break,
                    Some(Entry::Records(records)) => records,
                    Some(Entry::Gap(lines, record)) => {
                        self.unconfirmed.missing += lines;
                        self.note_missing(self.unconfirmed.missing);
                        vec![record]
                    }
                };
            for message in records.into_iter().map(|record| self.wording.message(record)) {
                bytes += message.text.len();
                self.unsent.push_back(message);
            }
        }
        let mut position = self.position.lock();
        position.waiting_since =
            position.waiting_since.or(self.unsent.front().and_then(Message::time));
        Ok(())
    }

    /// A batch that is refused is halved until one record is left, and that one is cut until it is
    /// taken. Nothing is skipped: a receiver that refuses even its essentials would refuse them all.
    async fn send(&mut self) -> Result<(), Failure> {
        let mut was_refused = false;
        while !self.unsent.is_empty() {
            let batch = first_batch(&self.unsent, self.batch_records);
            let (sent, count) = (self.output.send(&batch).await, batch.len());
            match (sent, self.unsent.front_mut()) {
                (Ok(dropped), first) => {
                    if let Some(first) = first.filter(|_| std::mem::take(&mut was_refused)) {
                        let (name, id) = (self.sink.name(), first.id());
                        tracing::warn!("sink {name} refused record {id}, and took it only in part");
                    }
                    let cut = self.unsent.drain(..count).filter(Message::is_cut).count();
                    self.unconfirmed.add_batch(dropped, cut as u64);
                    self.batch_records = BATCH_RECORDS.min(self.batch_records * 9 / 8 + 1);
                }
                (Err(failure), _) if failure.is_refusal && count > 1 => {
                    self.batch_records = count / 2;
                }
                (Err(failure), Some(first)) => {
                    if !(failure.is_refusal && self.wording.cut(first)) {
                        self.wording.restore(first);
                        return Err(failure);
                    }
                    (was_refused, self.batch_records) = (true, 1);
                }
                (Err(failure), None) => return Err(failure),
            }
        }
        Ok(())
    }

    fn advance(&mut self) {
        let Unconfirmed { sent, missing, dropped, cut, .. } = std::mem::take(&mut self.unconfirmed);
        let mut position = self.position.lock();
        if position.seq == self.feed.seq() {
            return;
        }
        position.seq = self.feed.seq();
        position.lost += missing + dropped;
        position.overtaken = position.overtaken.saturating_sub(missing);
        position.cut += cut;
        position.delivered_at = sent.map(|_| clock::now()).or(position.delivered_at);
        (position.waiting_since, position.failure) = (None, None);
        drop(position);
        if dropped > 0 {
            tracing::error!("the receiver of sink {} dropped {dropped} records", self.sink.name());
        }
        self.delivering.note(Ok::<_, &str>(()));
        (self.pause, self.window) = (FIRST_PAUSE, self.window.saturating_mul(2));
    }

    /// Returns how long to wait.
    fn fail(&mut self, Failure { text, pause, .. }: Failure) -> Duration {
        self.delivering.note(Err::<(), _>(&text));
        let seq = {
            let mut position = self.position.lock();
            let since = position.failure.take().map_or_else(clock::now, |(since, _)| since);
            position.failure = Some((since, text));
            position.seq
        };
        let removed = self.source.head.borrow().last_removed().saturating_sub(seq);
        self.note_missing(removed);
        // A new feed holds no removed file open. What retention has removed is not kept in memory.
        let goes_back = self.output.confirms_later() || removed > 0 || self.unsent.is_empty();
        self.feed = feed(self.sink, self.source, if goes_back { seq } else { self.feed.seq() });
        if goes_back {
            (self.unsent, self.unconfirmed, self.window) = (VecDeque::new(), Default::default(), 1);
        }
        let longer = LONGEST_PAUSE.min(2 * self.pause);
        let own = std::mem::replace(&mut self.pause, longer);
        own.max(pause.unwrap_or_default().min(LONGEST_ASKED_PAUSE))
    }

    /// `lines` after the position are gone.
    fn note_missing(&self, lines: u64) {
        let mut position = self.position.lock();
        let (before, seq) = (position.overtaken, position.seq);
        position.overtaken = before.max(lines);
        drop(position);
        if lines > before {
            tracing::error!(
                "sink {} will never get {lines} lines after line {seq}, which were removed or \
                 damaged before it took them; it gets a `gap` record in their place",
                self.sink.name()
            );
        }
    }

    fn save(&mut self) {
        let position = self.position.lock().clone();
        if self.saved.as_ref().is_none_or(|(saved, _)| *saved != position)
            && self.saving.note(position.save(&self.source.folder, self.sink)).is_some()
        {
            self.saved = Some((position, Instant::now()));
        }
    }
}

impl Unconfirmed {
    fn add_batch(&mut self, dropped: u64, cut: u64) {
        let now = Instant::now();
        self.sent = Some((self.sent.map_or(now, |(first, _)| first), now));
        self.batches += 1;
        self.dropped += dropped;
        self.cut += cut;
    }

    fn due_at(&self) -> Option<Instant> {
        self.sent.map(|(first, last)| (first + CONFIRM_EVERY).min(last + CONFIRM_WHEN_IDLE))
    }
}

fn feed<'a>(sink: &Sink, source: &'a Source, seq: u64) -> Feed<'a> {
    Feed::new(&source.folder, &source.replica, seq, sink.reveal.then_some(&*source.secret))
}

fn first_batch(messages: &VecDeque<Message>, most: usize) -> Vec<&str> {
    let mut bytes = 0;
    let fits = |text: &&str| {
        let is_first = bytes == 0;
        bytes += text.len();
        is_first || bytes <= BATCH_BYTES
    };
    messages.iter().take(most).map(|message| message.text.as_str()).take_while(fits).collect()
}
