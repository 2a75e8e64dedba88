//! A chain's closed segments: what they take and need, and the thread that indexes and compresses them.

use std::{
    collections::{HashMap, VecDeque},
    fs, io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

use super::{index::Index, segment::Segment, shares::Shares, usage::Usage};
use crate::secret::{Digest, Secret};

/// A segment that could not be read or compressed is tried again after this long.
const PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Closed {
    /// Oldest first.
    segments: VecDeque<Entry>,
    /// The segments of other chains in the folder, until it is known which policy sets they name.
    foreign: Vec<Entry>,
    bytes: u64,
    /// How many segments name each policy set.
    policies: HashMap<Digest, usize>,
    shares: Arc<Shares>,
    secret: Arc<Secret>,
    job: Option<Job>,
}

#[derive(Clone, Copy)]
pub(super) struct OnDisk {
    pub(super) bytes: u64,
    /// The time of its last line.
    pub(super) written: SystemTime,
    pub(super) is_compressed: bool,
}

struct Entry {
    segment: Segment,
    file: OnDisk,
    /// Its usage is in `policies` and `shares`.
    is_counted: bool,
    /// It has been seen to have an index, or to need one in vain.
    is_indexed: bool,
    failed_at: Option<Instant>,
}

/// Reads one segment's usage, indexes it, and perhaps compresses it.
struct Job {
    segment: Segment,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<io::Result<Done>>,
}

struct Done {
    usage: Usage,
    /// The size of the compressed file, if the job was to make one.
    compressed: Option<io::Result<u64>>,
}

impl OnDisk {
    pub(super) fn of(segment: &Segment) -> io::Result<Self> {
        let path = segment.file();
        let file = fs::metadata(&path)?;
        Ok(Self {
            bytes: file.len(),
            written: file.modified()?,
            is_compressed: path != segment.path,
        })
    }
}

impl Closed {
    pub(super) fn load(
        own: Vec<Segment>,
        foreign: Vec<Segment>,
        shares: Arc<Shares>,
        secret: Arc<Secret>,
    ) -> io::Result<Self> {
        let foreign = foreign.into_iter().flat_map(Entry::new).collect();
        let (segments, policies, count) = (VecDeque::new(), HashMap::new(), own.len());
        let mut closed = Self { segments, foreign, bytes: 0, policies, shares, secret, job: None };
        for (at, segment) in own.into_iter().enumerate() {
            // After a crash the last one has no usage yet, and whoever filled it must stay refused.
            let is_last = at + 1 == count;
            let usage = if is_last {
                Usage::of(&segment, &closed.secret).ok()
            } else {
                Usage::saved(&segment)
            };
            let entry = Entry::new(segment)?;
            usage.iter().for_each(|usage| closed.shares.resize(usage, 0, entry.file.bytes));
            closed.push(entry, usage.as_ref());
        }
        Ok(closed)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&Segment, OnDisk)> {
        self.segments.iter().map(|entry| (&entry.segment, entry.file))
    }

    /// Takes the segment that was open until now.
    pub(super) fn add(&mut self, segment: Segment, bytes: u64) {
        let usage = self.shares.close(bytes, |usage| usage.save(&segment));
        let file = OnDisk { bytes, written: SystemTime::now(), is_compressed: false };
        self.push(
            Entry { segment, file, is_counted: false, is_indexed: false, failed_at: None },
            Some(&usage),
        );
    }

    pub(super) fn remove_oldest(&mut self) -> io::Result<()> {
        let oldest = self.segments.front().map(|entry| &entry.segment.path);
        if self.job.as_ref().is_some_and(|job| Some(&job.segment.path) == oldest) {
            self.stop();
        }
        let Some(Entry { segment, file, is_counted, .. }) = self.segments.front() else {
            return Ok(());
        };
        let usage = if *is_counted { Usage::of(segment, &self.secret).ok() } else { None };
        segment.remove()?;
        if let Some(usage) = usage {
            self.shares.resize(&usage, file.bytes, 0);
            for policy in &usage.policies {
                self.policies.entry(*policy).and_modify(|count| *count = count.saturating_sub(1));
            }
            self.policies.retain(|_, count| *count > 0);
        }
        self.bytes -= file.bytes;
        self.segments.pop_front();
        Ok(())
    }

    /// Whether it is known of every segment which policy sets it names.
    pub(super) fn is_counted(&self) -> bool {
        self.foreign.is_empty() && self.segments.iter().all(|entry| entry.is_counted)
    }

    pub(super) fn names(&self, policy: Digest) -> bool {
        self.policies.contains_key(&policy)
    }

    /// Takes up what the last job has done, and starts the next. Returns whether one runs.
    pub(super) fn work(&mut self) -> bool {
        if let Some(job) = self.job.take_if(|job| job.thread.is_finished()) {
            self.finish(job);
        }
        if self.job.is_none() {
            self.job = self.next().and_then(|(segment, compress)| self.start(segment, compress));
        }
        self.job.is_some()
    }

    /// Ends the job within one frame's time.
    fn stop(&mut self) {
        if let Some(job) = self.job.take() {
            job.stop.store(true, Relaxed);
            self.finish(job);
        }
    }

    fn push(&mut self, mut entry: Entry, usage: Option<&Usage>) {
        entry.is_counted = usage.is_some();
        usage.into_iter().for_each(|usage| count_policies(&mut self.policies, usage));
        self.bytes += entry.file.bytes;
        self.segments.push_back(entry);
    }

    /// Returns a segment that needs work, and whether to compress it. The newest stays plain, since
    /// it is read most, and an earlier release can go on from it.
    fn next(&self) -> Option<(&Segment, bool)> {
        let own = self.segments.iter().enumerate();
        let own =
            own.map(|(at, own)| (own, !own.file.is_compressed && at + 1 < self.segments.len()));
        let mut all = own.chain(self.foreign.iter().map(|entry| (entry, false)));
        let (entry, compress) = all.find(|(entry, compress)| {
            (*compress || !entry.is_counted || !entry.is_indexed)
                && entry.failed_at.is_none_or(|at| at.elapsed() > PAUSE)
        })?;
        Some((&entry.segment, compress))
    }

    fn start(&self, segment: &Segment, compress: bool) -> Option<Job> {
        let stop = Arc::new(AtomicBool::new(false));
        let (own, secret, stopped) = (segment.clone(), self.secret.clone(), stop.clone());
        let work = move || {
            let usage = Usage::of(&own, &secret)?;
            // A search makes up for an index that cannot be made here, or says why it cannot.
            if Index::stored(&own, &secret).is_none() {
                _ = Index::make(&own, &secret, || !stopped.load(Relaxed));
            }
            Ok(Done {
                usage,
                compressed: compress.then(|| own.compress(|| !stopped.load(Relaxed))),
            })
        };
        let thread = thread::Builder::new().name("compress".into()).spawn(work).ok()?;
        Some(Job { segment: segment.clone(), stop, thread })
    }

    fn finish(&mut self, Job { segment, thread, .. }: Job) {
        let done = thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread panicked")));
        let is_it = |entry: &Entry| entry.segment.path == segment.path;
        if let Ok(Done { usage, .. }) = &done
            && self.foreign.iter().any(is_it)
        {
            self.foreign.retain(|entry| !is_it(entry));
            return count_policies(&mut self.policies, usage);
        }
        let mut all = self.segments.iter_mut().chain(&mut self.foreign);
        let Some(entry) = all.find(|entry| is_it(entry)) else { return };
        let outcome = done.and_then(|Done { usage, compressed }| {
            if !std::mem::replace(&mut entry.is_counted, true) {
                count_policies(&mut self.policies, &usage);
                self.shares.resize(&usage, 0, entry.file.bytes);
            }
            entry.is_indexed = true;
            if let Some(bytes) = compressed.transpose()? {
                self.shares.resize(&usage, entry.file.bytes, bytes);
                self.bytes = self.bytes - entry.file.bytes + bytes;
                (entry.file.bytes, entry.file.is_compressed) = (bytes, true);
            }
            Ok(())
        });
        if let Err(error) = outcome
            && error.kind() != io::ErrorKind::Interrupted
            && entry.failed_at.replace(Instant::now()).is_none()
        {
            let file = segment.path.file_name().unwrap_or_default().display();
            tracing::warn!("the receipts in {file} cannot be read or compressed: {error}");
        }
    }
}

impl Drop for Closed {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Entry {
    fn new(segment: Segment) -> io::Result<Self> {
        let (file, is_indexed) = (OnDisk::of(&segment)?, segment.index_path().exists());
        Ok(Self { file, segment, is_counted: false, is_indexed, failed_at: None })
    }
}

fn count_policies(policies: &mut HashMap<Digest, usize>, usage: &Usage) {
    usage.policies.iter().for_each(|policy| *policies.entry(*policy).or_default() += 1);
}
