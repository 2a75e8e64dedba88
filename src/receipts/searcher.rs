//! Reading a folder of receipts through its indexes.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, SeekFrom},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{
    Filter,
    index::{Block, Builder, Index},
    segment::{Segment, Text},
};
use crate::{clock::UnixMs, secret::Secret};

/// The times that a closed segment has, and the number of the line after its last.
#[derive(Clone, Copy)]
struct Extent {
    earliest: UnixMs,
    latest: UnixMs,
    end: u64,
}

pub(crate) struct Searcher {
    folder: PathBuf,
    secret: Arc<Secret>,
    /// For each replica, the index of the segment that may still grow. A search brings it up to date.
    growing: Mutex<HashMap<String, (u64, Arc<Builder>)>>,
    /// By replica, and by the number of a segment's first line.
    extents: Mutex<HashMap<String, HashMap<u64, Extent>>>,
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
        Self { folder, secret, growing: Mutex::default(), extents: Mutex::default() }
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

    /// The time from which no line is missing, if the filter's period may lack earlier ones. Call this
    /// after a search, which indexes the segments of its period.
    pub(crate) fn complete_since(&self, Filter { since, until, .. }: &Filter) -> Option<UnixMs> {
        let (mut before, mut found) = (Some(Extent { earliest: 0, latest: 0, end: 1 }), None);
        for (segment, extent) in self.segments.iter().zip(self.extents()) {
            if before.is_some_and(|own| {
                own.end < segment.first && until.is_none_or(|until| own.latest < until)
            }) {
                found = found.max(segment.began());
            }
            before = extent;
        }
        found.filter(|time| *since < Some(*time))
    }

    /// The segments that may have a line from `since` on and before `until`.
    pub(super) fn between(&self, since: Option<UnixMs>, until: Option<UnixMs>) -> Vec<&Segment> {
        let overlaps = |own: Extent| {
            since.is_none_or(|since| since <= own.latest)
                && until.is_none_or(|until| own.earliest < until)
        };
        let all = self.segments.iter().zip(self.extents());
        all.filter_map(|(segment, extent)| extent.is_none_or(overlaps).then_some(segment)).collect()
    }

    /// A line bears the time of its decision, so only an index tells which times a segment has.
    fn extents(&self) -> Vec<Option<Extent>> {
        let mut all = self.searcher.extents.lock();
        let known = all.remove(&self.replica).unwrap_or_default();
        let read = |segment: &Segment| {
            let blocks = Index::stored_blocks(segment, self.secret());
            Some(Extent {
                earliest: blocks.iter().map(|block| block.earliest).min()?,
                latest: blocks.iter().map(|block| block.latest).max()?,
                end: blocks.last().map(|last| last.first.saturating_add(last.lines))?,
            })
        };
        let extent = |own: &Segment| {
            known.get(&own.first).copied().or_else(|| (!self.is_last(own)).then(|| read(own))?)
        };
        let extents = Vec::from_iter(self.segments.iter().map(extent));
        let kept = self
            .segments
            .iter()
            .zip(&extents)
            .filter_map(|(own, extent)| Some((own.first, (*extent)?)));
        all.insert(self.replica.clone(), kept.collect());
        extents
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
