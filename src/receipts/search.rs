//! Finding receipts, a page at a time. A page's time and memory are bounded, whatever it finds.

use std::{
    io::{self, SeekFrom},
    path::Path,
};

use memchr::memmem;
use serde_json::{Map, Value, json};

use super::segment::{MAX_LINE_BYTES, Segment, Text};
use crate::{
    clock::{self, UnixMs},
    lease::Facts,
    mcp::quote,
};

const WINDOW_BYTES: u64 = 256 << 10;
/// What one page reads, and holds, at most.
const PAGE_BYTES: u64 = 64 << 20;
const FOUND_BYTES: usize = 4 << 20;
/// A line bears the time of its decision, and may be written later.
const LAG_MS: UnixMs = 3_600_000;

#[derive(Default)]
pub(crate) struct Filter {
    conditions: Vec<Condition>,
    pub(crate) since: Option<UnixMs>,
    /// The first moment that does not count.
    pub(crate) until: Option<UnixMs>,
    pub(crate) newest_first: bool,
    /// Only receipts that observe mode let pass are wanted.
    pub(crate) would_refuse: bool,
}

struct Condition {
    any_of: Vec<String>,
    text: String,
    /// A line without these bytes need not be parsed.
    spelled: memmem::Finder<'static>,
}

pub(crate) struct Found {
    pub(super) segment: Segment,
    pub(super) line: Map<String, Value>,
}

#[derive(Default)]
pub(crate) struct Page {
    pub(crate) found: Vec<Found>,
    pub(crate) next: Option<Cursor>,
    /// How far the search has come. This and `total` are in bytes.
    pub(crate) done: u64,
    pub(crate) total: u64,
}

/// A place between two lines, written `KEY~OFFSET`.
#[derive(Clone)]
pub(crate) struct Cursor(String, u64);

impl Filter {
    /// One of the members at `pointers` must be `text`, or list it.
    pub(crate) fn with(&mut self, pointers: &[&str], text: impl ToString) -> &mut Self {
        let text = text.to_string();
        let spelled = memmem::Finder::new(&quote(&text)).into_owned();
        let any_of = pointers.iter().map(|pointer| (*pointer).to_owned()).collect();
        self.conditions.push(Condition { any_of, text, spelled });
        self
    }

    /// Goes on from `after`. Several replicas' segments come in the order in which they began.
    pub(crate) fn page(
        &self,
        folder: &Path,
        after: Option<&Cursor>,
        limit: usize,
    ) -> io::Result<Page> {
        let segments = self.segments(folder)?;
        let mut page = Page { total: segments.iter().map(|own| own.2).sum(), ..Page::default() };
        let (mut read, mut held) = (0, 0);
        let span = [self.since, self.until].map(|time| time.map(clock::rfc3339));
        for (key, segment, size) in segments {
            let back = self.newest_first;
            let mut at = match after {
                Some(Cursor(own, offset)) if *own == key => size.min(*offset),
                Some(Cursor(own, _)) if (key < *own) != back => {
                    page.done += size;
                    continue;
                }
                _ if back => size,
                _ => 0,
            };
            // Retention may have taken it since it was listed.
            let mut file = match segment.text() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened?,
            };
            while let Some((start, text)) = window(&mut *file, at, size, back)? {
                let mut lines: Vec<_> = memchr::memchr_iter(b'\n', &text)
                    .scan(0, |from, end| Some(std::mem::replace(from, end + 1)..end + 1))
                    .collect();
                if back {
                    lines.reverse();
                }
                for range in lines {
                    if page.found.len() >= limit || read >= PAGE_BYTES || held >= FOUND_BYTES {
                        page.done += if back { size - at } else { at };
                        return Ok(Page { next: Some(Cursor(key, at)), ..page });
                    }
                    at = start + if back { range.start } else { range.end } as u64;
                    read += range.len() as u64;
                    let bytes = text.get(range).unwrap_or_default();
                    if let Some(line) = self.read(bytes, &span) {
                        held += bytes.len();
                        page.found.push(Found { segment: segment.clone(), line });
                    }
                }
            }
            page.done += size;
        }
        Ok(page)
    }

    /// Those that may have a line in the time, each with a key that orders them, and its size.
    fn segments(&self, folder: &Path) -> io::Result<Vec<(String, Segment, u64)>> {
        let mut wanted = Vec::new();
        for chain in Segment::list(folder)?.into_values() {
            let starts: Vec<_> = chain.iter().map(Segment::began).collect();
            let ends = starts.iter().skip(1).chain([&None]);
            for ((segment, start), end) in chain.into_iter().zip(&starts).zip(ends) {
                let early = end
                    .zip(self.since)
                    .is_some_and(|(end, since)| end.saturating_add(LAG_MS) < since);
                let late = start
                    .zip(self.until)
                    .is_some_and(|(start, until)| start.saturating_sub(LAG_MS) > until);
                let name = segment.path.file_stem().unwrap_or_default().to_string_lossy();
                if !early && !late {
                    let (key, size) =
                        (format!("{:015}-{name}", start.unwrap_or_default()), segment.bytes());
                    wanted.push((key, segment, size));
                }
            }
        }
        wanted.sort_by(|a, b| if self.newest_first { b.0.cmp(&a.0) } else { a.0.cmp(&b.0) });
        Ok(wanted)
    }

    /// Times of one form sort as text.
    fn read(
        &self,
        bytes: &[u8],
        [since, until]: &[Option<String>; 2],
    ) -> Option<Map<String, Value>> {
        let observed = !self.would_refuse || memmem::find(bytes, b"\"observed\"").is_some();
        if !observed || self.conditions.iter().any(|own| own.spelled.find(bytes).is_none()) {
            return None;
        }
        let line: Value = serde_json::from_slice(bytes).ok()?;
        let time = line.get("time")?.as_str()?;
        let in_time = since.as_deref().is_none_or(|since| since <= time)
            && until.as_deref().is_none_or(|until| time < until);
        let holds = |Condition { any_of, text, .. }: &Condition| {
            let mut members = any_of.iter().filter_map(|pointer| line.pointer(pointer));
            members.any(|own| {
                own == text || own.as_array().is_some_and(|all| all.iter().any(|own| own == text))
            })
        };
        let is_wanted = in_time && line.get("id").is_some() && self.conditions.iter().all(holds);
        if !is_wanted {
            return None;
        }
        let Value::Object(mut line) = line else { return None };
        let facts = line
            .get("facts")
            .and_then(|facts| <Facts as serde::Deserialize>::deserialize(facts).ok());
        let would_be = facts.and_then(|facts| facts.would_be());
        line.extend(would_be.map(|verdict| ("would_be".into(), json!(verdict))));
        (!self.would_refuse || would_be.is_some()).then_some(line)
    }
}

impl Found {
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

impl std::str::FromStr for Cursor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts =
            text.rsplit_once('~').and_then(|(key, at)| Some(Self(key.into(), at.parse().ok()?)));
        parts.ok_or("give `after` as the last page's `next`")
    }
}

impl std::fmt::Display for Cursor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}~{}", self.0, self.1)
    }
}

/// At least one whole line that follows `at`, or goes before it, and where the text starts.
fn window(
    file: &mut dyn Text,
    at: u64,
    size: u64,
    back: bool,
) -> io::Result<Option<(u64, Vec<u8>)>> {
    let mut length = WINDOW_BYTES;
    loop {
        let (start, end) =
            if back { (at.saturating_sub(length), at) } else { (at, size.min(at + length)) };
        let mut text = vec![0; usize::try_from(end - start).map_err(io::Error::other)?];
        file.seek(SeekFrom::Start(start))?;
        file.read_exact(&mut text)?;
        let first_end = memchr::memchr(b'\n', &text).map_or(text.len(), |at| at + 1);
        let partial = if back && start > 0 { first_end } else { 0 };
        text.drain(..partial);
        if text.contains(&b'\n') {
            return Ok(Some((start + partial as u64, text)));
        } else if end - start < length || (back && start == 0) {
            return Ok(None);
        } else if length >= 2 * MAX_LINE_BYTES {
            return Err(io::Error::other(
                "a line is too long to be a receipt; run `leasegate receipts verify`",
            ));
        }
        length *= 4;
    }
}
