//! What the receipts say beyond the last line that the store knows of. After a crash that is
//! little. More shows that the store was emptied, or that an older one was put back.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::Path,
};

use memchr::memmem::Finder;
use uuid::Uuid;

use super::{
    Head,
    format::{Body, Line},
    segment::Segment,
};
use crate::{
    clock::{self, UnixMs},
    lease::Happening,
};

/// Reading stops after the segment that brings the events to this many, which take a few MiB.
const MAX_EVENTS: usize = 50_000;

#[derive(Default)]
pub(crate) struct Tail {
    /// Each event comes with the id that it is about, and its time. A key's change has its own id.
    pub(crate) events: Vec<(Happening, Uuid, UnixMs)>,
    /// Retention has removed lines that the store does not know of.
    pub(crate) has_gap: bool,
    /// The last line of each chain that was read.
    pub(crate) ends: BTreeMap<String, u64>,
    /// There is more to read from `ends` on.
    pub(crate) has_more: bool,
}

impl Tail {
    /// Each chain is read from its head, or from its line in `checked` if that is later.
    pub(crate) fn read(
        folder: &Path,
        heads: &HashMap<String, Head>,
        checked: &BTreeMap<String, u64>,
    ) -> io::Result<Self> {
        let mut tail = Self::default();
        for (replica, segments) in Segment::list(folder)? {
            let head = heads.get(&replica).map(|head| head.seq);
            let known = head.max(checked.get(&replica).copied()).unwrap_or(0);
            let end = tail.read_chain(&segments, known)?;
            tail.ends.insert(replica, end);
        }
        Ok(tail)
    }

    fn read_chain(&mut self, segments: &[Segment], known: u64) -> io::Result<u64> {
        let (next, decision) = (known.saturating_add(1), Finder::new(r#""type":"decision""#));
        let first = segments.iter().rposition(|segment| segment.first <= next);
        self.has_gap |= first.is_none();
        let mut end = known;
        for segment in segments.iter().skip(first.unwrap_or(0)) {
            if self.events.len() >= MAX_EVENTS {
                self.has_more = true;
                break;
            }
            segment.read(|number, text| {
                let seq = segment.first.saturating_add(number as u64 - 1);
                end = end.max(seq);
                if seq <= known || decision.find(text).is_some() {
                    return;
                }
                // A line that does not parse is for `receipts verify` to report.
                let Ok(Line { time, body, .. }) = serde_json::from_slice(text) else { return };
                if let Body::Event { id, what, about, .. } = body
                    && takes_or_gives_back(what)
                {
                    let is_change = matches!(what, Happening::KeyRotated | Happening::KeyUpdated);
                    let about = if is_change { id } else { about };
                    self.events.push((what, about, clock::parse(&time).unwrap_or(UnixMs::MAX)));
                }
            })?;
        }
        Ok(end)
    }
}

fn takes_or_gives_back(what: Happening) -> bool {
    use Happening::*;
    matches!(what, Revoked | Signal { .. } | Cancelled { .. } | Lifted | KeyRotated | KeyUpdated)
}
