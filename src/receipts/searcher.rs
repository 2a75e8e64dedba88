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

/// A line bears the time of its decision, and may be written later.
pub(super) const LAG_MS: UnixMs = 3_600_000;

pub(crate) struct Searcher {
    folder: PathBuf,
    secret: Arc<Secret>,
    /// For each replica, the index of the segment that may still grow. A search brings it up to date.
    growing: Mutex<HashMap<String, (u64, Arc<Builder>)>>,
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
        Self { folder, secret, growing: Mutex::default() }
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
        // A clock can be set back, so the segments' times need not be in order.
        let starts = Vec::from_iter(self.segments.iter().map(Segment::began));
        let ends = starts.iter().skip(1).chain([&None]);
        let overlaps = |(start, end): (&Option<UnixMs>, &Option<UnixMs>)| {
            let is_early =
                end.zip(since).is_some_and(|(end, since)| end.saturating_add(LAG_MS) < since);
            let is_late =
                start.zip(until).is_some_and(|(start, until)| start.saturating_sub(LAG_MS) > until);
            (!is_early && !is_late) || end.is_some_and(|end| Some(end) < *start)
        };
        let wanted = starts.iter().zip(ends).map(overlaps);
        self.segments.iter().zip(wanted).filter_map(|(own, is)| is.then_some(own)).collect()
    }

    /// Returns `None` if retention has taken the segment since it was listed.
    pub(super) fn open(&self, segment: &Segment) -> io::Result<Option<Indexed>> {
        let opened = segment.text().and_then(|mut text| {
            let is_last = self.segments.last().is_some_and(|last| last.first == segment.first);
            let (index, was_made) = match Index::stored(segment, self.secret()) {
                Some(index) => (index, false),
                None if is_last => (self.catch_up(segment, &mut *text)?, false),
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
