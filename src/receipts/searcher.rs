//! Reading a folder of receipts through its indexes.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, SeekFrom},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{
    index::{Block, Builder, Index},
    segment::{Segment, Text},
};
use crate::{clock::UnixMs, secret::Secret};

/// The earliest and the latest time in each closed segment, by the number of its first line.
type Periods = HashMap<u64, (UnixMs, UnixMs)>;

pub(crate) struct Searcher {
    folder: PathBuf,
    secret: Arc<Secret>,
    /// For each replica, the index of the segment that may still grow. A search brings it up to date.
    growing: Mutex<HashMap<String, (u64, Arc<Builder>)>>,
    periods: Mutex<HashMap<String, Periods>>,
}

/// The segments of one replica, as they were a moment ago.
pub(crate) struct Segments<'a> {
    searcher: &'a Searcher,
    replica: String,
    pub(super) segments: Vec<Segment>,
}

/// A segment that is open for a search.
pub(super) struct Indexed {
    pub(super) index: Index,
    /// It had no index, so all of it was read just now.
    pub(super) was_made: bool,
    text: Box<dyn Text>,
    block: Vec<u8>,
}

impl Searcher {
    pub(crate) fn new(folder: PathBuf, secret: Arc<Secret>) -> Self {
        Self { folder, secret, growing: Mutex::default(), periods: Mutex::default() }
    }

    /// The receipts of each replica that has any here.
    pub(crate) fn replicas(&self) -> io::Result<BTreeMap<String, Segments<'_>>> {
        let own = |(replica, segments): (String, _)| {
            (replica.clone(), Segments { searcher: self, replica, segments })
        };
        Ok(Segment::list(&self.folder)?.into_iter().map(own).collect())
    }
}

impl Segments<'_> {
    pub(crate) fn folder(&self) -> &Path {
        &self.searcher.folder
    }

    pub(crate) fn secret(&self) -> &Arc<Secret> {
        &self.searcher.secret
    }

    /// The time of the oldest line.
    pub(crate) fn oldest(&self) -> Option<UnixMs> {
        self.segments.iter().find_map(Segment::began)
    }

    /// The same, if older lines that may have been from `since` on have been removed.
    pub(crate) fn complete_since(&self, since: Option<UnixMs>) -> Option<UnixMs> {
        let has_lost = self.segments.first().is_some_and(|segment| segment.first > 1);
        has_lost.then(|| self.oldest()).flatten().filter(|oldest| since < Some(*oldest))
    }

    /// The segments that may have a line from `since` on and before `until`.
    pub(super) fn between(&self, since: Option<UnixMs>, until: Option<UnixMs>) -> Vec<&Segment> {
        if since.or(until).is_none() {
            return self.segments.iter().collect();
        }
        let mut all = self.searcher.periods.lock();
        let known = all.entry(self.replica.clone()).or_default();
        let oldest = self.segments.first().map_or(0, |segment| segment.first);
        known.retain(|first, _| *first >= oldest);
        // A line bears the time of its decision, so only an index tells which times a segment has.
        let mut period = |segment: &Segment| {
            if !known.contains_key(&segment.first) && !self.is_last(segment) {
                let blocks = Index::stored_blocks(segment, self.secret());
                let earliest = blocks.iter().map(|block| block.earliest).min()?;
                known.insert(
                    segment.first,
                    (earliest, blocks.iter().map(|block| block.latest).max()?),
                );
            }
            known.get(&segment.first).copied()
        };
        let overlaps = |(earliest, latest)| {
            since.is_none_or(|since| since <= latest) && until.is_none_or(|until| earliest < until)
        };
        self.segments.iter().filter(|segment| period(segment).is_none_or(overlaps)).collect()
    }

    fn is_last(&self, segment: &Segment) -> bool {
        self.segments.last().is_some_and(|last| last.first == segment.first)
    }

    /// Returns `None` if retention has taken the segment since it was listed.
    pub(super) fn open(&self, segment: &Segment) -> io::Result<Option<Indexed>> {
        let opened = segment.text().and_then(|mut text| {
            let (index, was_made) = match Index::stored(segment, self.secret()) {
                Some(index) => (index, false),
                None if self.is_last(segment) => (self.catch_up(segment, &mut *text)?, false),
                None => (Index::make(segment, self.secret(), || true)?.0, true),
            };
            Ok(Indexed { index, was_made, text, block: Vec::new() })
        });
        match opened {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        }
    }

    fn catch_up(&self, segment: &Segment, text: &mut dyn Text) -> io::Result<Index> {
        let mut growing = self.searcher.growing.lock();
        let known = growing.remove(&self.replica).filter(|(first, _)| *first == segment.first);
        let mut builder = known.map_or_else(|| Builder::new(segment).into(), |known| known.1);
        Arc::make_mut(&mut builder).catch_up(text, || true, |_, _| {})?;
        growing.insert(self.replica.clone(), (segment.first, builder.clone()));
        Ok(Index::InMemory(builder))
    }
}

impl Indexed {
    pub(super) fn block(&self, number: u16) -> Option<Block> {
        self.index.blocks().get(usize::from(number)).copied()
    }

    /// Returns each line of `block` with its number.
    pub(super) fn lines(&mut self, block: Block) -> io::Result<Vec<(u64, &[u8])>> {
        self.block.resize(usize::try_from(block.bytes).map_err(io::Error::other)?, 0);
        self.text.seek(SeekFrom::Start(block.start))?;
        self.text.read_exact(&mut self.block)?;
        let (text, mut start) = (&self.block, 0);
        let lines = memchr::memchr_iter(b'\n', text)
            .filter_map(|end| text.get(std::mem::replace(&mut start, end + 1)..end));
        Ok((0..).map(|at| block.first.saturating_add(at)).zip(lines).collect())
    }
}
