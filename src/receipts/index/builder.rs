//! Making an index from a segment's lines.

use std::{
    collections::HashSet,
    io::{self, BufRead, Read, SeekFrom},
};

use super::{BLOCK_BYTES, Block, Key, key};
use crate::{
    clock::{self, UnixMs},
    receipts::{
        brief::Brief,
        segment::{MAX_LINE_BYTES, Segment, Text},
    },
};

/// A line ends with the hash of the one before it.
const TAIL_BYTES: usize = 80;

#[derive(Clone)]
pub(in crate::receipts) struct Builder {
    /// The number of the segment's first line.
    first: u64,
    pub(super) blocks: Vec<Block>,
    /// Sorted.
    pub(super) entries: Vec<u64>,
    /// The end of the last line that was read.
    tail: Vec<u8>,
}

impl Builder {
    pub(in crate::receipts) fn new(segment: &Segment) -> Self {
        Self { first: segment.first, blocks: Vec::new(), entries: Vec::new(), tail: Vec::new() }
    }

    /// Reads the lines that are new, and shows `each` those that parse. Returns the text's length.
    pub(in crate::receipts) fn catch_up(
        &mut self,
        text: &mut dyn Text,
        goes_on: impl Fn() -> bool,
        mut each: impl FnMut(u64, &Brief<'_>),
    ) -> io::Result<u64> {
        // A write that fails takes its lines back.
        let mut found = Vec::new();
        text.seek(SeekFrom::Start(self.end().0 - self.tail.len() as u64))?;
        text.take(self.tail.len() as u64).read_to_end(&mut found)?;
        if found != self.tail {
            (self.blocks, self.entries, self.tail) = Default::default();
            text.rewind()?;
        }
        let read = self.read_lines(text, goes_on, &mut each);
        self.entries.sort();
        self.entries.dedup();
        read
    }

    fn read_lines(
        &mut self,
        text: &mut dyn Text,
        goes_on: impl Fn() -> bool,
        each: &mut dyn FnMut(u64, &Brief<'_>),
    ) -> io::Result<u64> {
        let (mut line, mut known) =
            (Vec::new(), HashSet::<Key, foldhash::fast::RandomState>::default());
        loop {
            line.clear();
            let (start, seq) = self.end();
            let bytes = text.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
            if bytes == MAX_LINE_BYTES {
                return Err(io::Error::other(
                    "a line is too long to be a receipt; run `leasegate receipts verify`",
                ));
            } else if !line.ends_with(b"\n") {
                return Ok(start + bytes);
            }
            // The first line has a block of its own, as it has a frame.
            let is_full = |last: &Block| last.bytes >= BLOCK_BYTES || last.start == 0;
            if self.blocks.last().is_none_or(is_full) {
                if !goes_on() {
                    return Err(io::ErrorKind::Interrupted.into());
                }
                let (earliest, latest) = (UnixMs::MAX, 0);
                self.blocks.push(Block { start, bytes: 0, first: seq, lines: 0, earliest, latest });
                known.clear();
            }
            let number = u16::try_from(self.blocks.len() - 1).map_err(io::Error::other)?;
            let Some(block) = self.blocks.last_mut() else { continue };
            (block.bytes, block.lines) = (block.bytes + bytes, block.lines + 1);
            self.tail.clear();
            self.tail.extend(line.iter().skip(line.len().saturating_sub(TAIL_BYTES)));
            let Some(brief) = Brief::parse(&line) else { continue };
            if let Some(time) = clock::parse(brief.time) {
                (block.earliest, block.latest) = (block.earliest.min(time), block.latest.max(time));
            }
            let new = Key::all(&brief).filter(|key| known.insert(*key));
            self.entries.extend(new.map(|key| key::entry(key, number)));
            each(seq, &brief);
        }
    }

    /// Where the next line starts, and its number.
    fn end(&self) -> (u64, u64) {
        let after = |last: &Block| (last.start + last.bytes, last.first.saturating_add(last.lines));
        self.blocks.last().map_or((0, self.first), after)
    }
}
