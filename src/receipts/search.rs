//! Finding one replica's receipts, a page at a time. A page's time and memory are bounded, whatever
//! it finds.

use std::{collections::HashSet, io};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::{Filter, Segments, segment::Segment};
use crate::{
    clock::{self, UnixMs},
    lease::Facts,
};

/// What one page reads, and holds, at most. Making an index counts as reading eight times its lines.
const PAGE_BYTES: u64 = 512 << 20;
const FOUND_BYTES: usize = 4 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Search {
    pub(crate) filter: Filter,
    pub(crate) newest_first: bool,
    /// A call is wanted once, and not each of its receipts.
    pub(crate) folds: bool,
    pub(crate) limit: usize,
}

pub(crate) struct Found {
    pub(super) segment: Segment,
    pub(super) line: Map<String, Value>,
}

/// A receipt that matches. `T` is a [`Found`], or what is shown of one.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hit<T = Found> {
    pub(crate) receipt: T,
    pub(crate) place: Place,
    /// The call that a decision belongs to.
    pub(crate) call: Option<Uuid>,
    pub(crate) opens_call: bool,
}

/// A line of a chain.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) time: UnixMs,
    pub(crate) seq: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Page<T = Found> {
    pub(crate) hits: Vec<Hit<T>>,
    /// The last line that was searched, if more follow.
    pub(crate) reached: Option<Place>,
    /// The numbers of about the first and the last line that the whole search covers.
    pub(crate) lines: (u64, u64),
}

impl Search {
    /// Goes on from the line `after`, in the order of the chain.
    pub(crate) fn page(&self, receipts: &Segments<'_>, after: Option<u64>) -> io::Result<Page> {
        let Self { filter, newest_first: back, .. } = self;
        let mut segments = receipts.between(filter.since, filter.until);
        let end_of = |segment: &Segment| {
            receipts.segments.iter().map(|own| own.first).find(|first| *first > segment.first)
        };
        let lines = segments.first().zip(segments.last());
        let lines = lines.map(|(first, last)| (first.first, end_of(last).unwrap_or(last.first)));
        let mut page = Page { hits: Vec::new(), reached: None, lines: lines.unwrap_or_default() };
        // Whether any of the lines from `first` on and before `end` is yet to be searched.
        let is_ahead = |first: u64, end: u64| {
            after.is_none_or(
                |after| if *back { first < after } else { after.saturating_add(1) < end },
            )
        };
        segments.retain(|own| is_ahead(own.first, end_of(own).unwrap_or(u64::MAX)));
        if *back {
            segments.reverse();
        }
        let matcher = filter.matcher();
        let (mut read, mut held, mut calls) = (0, 0, HashSet::new());
        for segment in segments {
            let Some(mut indexed) = receipts.open(segment)? else { continue };
            let all = indexed.index.blocks();
            let ends = all.first().copied().zip(all.last().copied());
            let mut blocks = filter.blocks(&mut indexed.index);
            blocks.retain(|block| is_ahead(block.first, block.first.saturating_add(block.lines)));
            if let Some((_, last)) = ends {
                page.lines.1 = page.lines.1.max(last.first.saturating_add(last.lines));
                read += if indexed.was_made { 8 * (last.start + last.bytes) } else { 0 };
            }
            if *back {
                blocks.reverse();
            }
            for block in blocks {
                let mut lines = indexed.lines(block)?;
                lines.retain(|(seq, _)| is_ahead(*seq, seq.saturating_add(1)));
                if *back {
                    lines.reverse();
                }
                for (seq, text) in lines {
                    let Some(line) = matcher.read(text) else { continue };
                    let place = Place { time: clock::parse(line.time).unwrap_or_default(), seq };
                    let (call, opens_call) = (line.call(), line.opens_call());
                    if self.folds
                        && !opens_call
                        && let Some(call) = call
                    {
                        // Of a call's further receipts, only the earliest can stand for it.
                        if !filter.lists_call_for(&line) {
                            continue;
                        } else if *back {
                            page.hits.retain(|own| own.opens_call || own.call != Some(call));
                        } else if calls.contains(&call) {
                            continue;
                        }
                    }
                    let Some(receipt) = Found::new(segment, text) else { continue };
                    calls.extend(call);
                    held += text.len();
                    page.hits.push(Hit { receipt, place, call, opens_call });
                    if page.hits.len() >= self.limit || held >= FOUND_BYTES {
                        return Ok(Page { reached: Some(place), ..page });
                    }
                }
                read += block.bytes;
                if read >= PAGE_BYTES {
                    return Ok(Page { reached: Some(block.edge(*back)), ..page });
                }
            }
            if let Some((first, last)) = ends.filter(|_| read >= PAGE_BYTES) {
                let reached = if *back { first.edge(true) } else { last.edge(false) };
                return Ok(Page { reached: Some(reached), ..page });
            }
        }
        Ok(page)
    }
}

impl super::index::Block {
    /// Its last line, or with `back` its first.
    fn edge(&self, back: bool) -> Place {
        if back {
            Place { time: self.earliest, seq: self.first }
        } else {
            Place { time: self.latest, seq: self.first.saturating_add(self.lines) - 1 }
        }
    }
}

impl Found {
    pub(super) fn new(segment: &Segment, text: &[u8]) -> Option<Self> {
        let mut found = Self { segment: segment.clone(), line: serde_json::from_slice(text).ok()? };
        let would_be = found.member::<Facts>("facts").and_then(|facts| facts.would_be());
        found.line.extend(would_be.map(|verdict| ("would_be".into(), json!(verdict))));
        Some(found)
    }

    /// Returns the line without the members that are encrypted, or that only link the chain.
    pub(crate) fn row(&self) -> Map<String, Value> {
        let hidden = [
            "v",
            "prev",
            "key",
            "question",
            "items",
            "names",
            "reason",
            "operator_name",
            "details",
        ];
        let shown = self.line.iter().filter(|(name, _)| !hidden.contains(&name.as_str()));
        shown.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    pub(super) fn member<T: serde::de::DeserializeOwned>(&self, name: &str) -> Option<T> {
        T::deserialize(self.line.get(name)?).ok()
    }
}
