//! Which blocks of a segment mention what. An index is made from the lines alone, so it can always
//! be made again.

mod builder;
mod file;
mod key;

use std::{collections::BTreeSet, io, sync::Arc};

pub(super) use builder::Builder;
pub(super) use key::Key;
use serde::{Deserialize, Serialize};

use self::file::IndexFile;
use super::{segment::Segment, tally::Tally};
use crate::{clock::UnixMs, secret::Secret};

/// A block ends with the line that brings it to this size. It is what a search decompresses for one
/// receipt, and smaller ones compress worse.
pub(super) const BLOCK_BYTES: u64 = 256 << 10;

/// Whole lines in a row.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Block {
    /// Where its text starts in the segment's, and how long it is.
    pub(super) start: u64,
    pub(super) bytes: u64,
    /// The number of its first line, and how many it has.
    pub(super) first: u64,
    pub(super) lines: u64,
    pub(super) earliest: UnixMs,
    pub(super) latest: UnixMs,
}

pub(super) enum Index {
    Stored(IndexFile),
    /// That of a segment which may still grow, or whose index cannot be stored.
    InMemory(Arc<Builder>),
}

impl Index {
    /// Returns `None` if the file is missing, damaged, or not for the segment as it is now.
    pub(super) fn stored(segment: &Segment, secret: &Arc<Secret>) -> Option<Self> {
        IndexFile::open(segment, secret.clone()).map(Self::Stored)
    }

    /// The blocks that a stored index lists, or none.
    pub(super) fn stored_blocks(segment: &Segment, secret: &Secret) -> Vec<Block> {
        IndexFile::blocks(segment, secret).unwrap_or_default()
    }

    /// Reads a closed segment and stores its index, unless `goes_on` says no in between.
    pub(super) fn make(
        segment: &Segment,
        secret: &Secret,
        goes_on: impl Fn() -> bool,
    ) -> io::Result<(Self, io::Result<()>)> {
        let (mut builder, mut tally) = (Builder::new(segment), Tally::default());
        let mut text = segment.text()?;
        let length = builder.catch_up(&mut *text, goes_on, |seq, line| tally.add(seq, line))?;
        let stored = file::write(segment, secret, length, &builder, &tally.settled());
        Ok((Self::InMemory(builder.into()), stored))
    }

    pub(super) fn blocks(&self) -> &[Block] {
        match self {
            Self::Stored(file) => &file.head.blocks,
            Self::InMemory(builder) => &builder.blocks,
        }
    }

    /// The numbers of the blocks that may have any of `keys`.
    pub(super) fn blocks_with(&mut self, keys: &[Key]) -> BTreeSet<u16> {
        let mut found = BTreeSet::new();
        for key in keys {
            let range = key::entry(*key, 0)..=key::entry(*key, u16::MAX);
            let mut add = |entries: &[u64]| {
                let from = entries.partition_point(|entry| entry < range.start());
                let own = entries.iter().skip(from).take_while(|entry| range.contains(entry));
                found.extend(own.map(|entry| *entry as u16));
            };
            let is_whole = match self {
                Self::Stored(file) => file.read_pages(&range, &mut add).is_some(),
                Self::InMemory(builder) => (add(&builder.entries), true).1,
            };
            // A damaged index must hide nothing.
            if !is_whole {
                return (0..=u16::MAX).take(self.blocks().len()).collect();
            }
        }
        found
    }

    /// The usage of the whole segment, if that is stored.
    pub(super) fn tally(&self) -> Option<Tally> {
        if let Self::Stored(file) = self { file.tally() } else { None }
    }
}
