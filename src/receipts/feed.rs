//! Reading one replica's chain in order, from any line on, as the records that sinks get.

use std::{
    io::{self, BufRead, Read, SeekFrom},
    path::Path,
};

use serde_json::{Map, Value, json};
use uuid::Uuid;

use super::{
    Found, Head, Revealer,
    segment::{MAX_LINE_BYTES, Segment, Text},
};
use crate::{
    clock,
    lease::Facts,
    secret::{Secret, sha256},
};

/// It has at least `id`, `seq`, `time`, `type` and `replica`.
pub(crate) type Record = Map<String, Value>;

pub(crate) struct Feed<'a> {
    folder: &'a Path,
    replica: &'a str,
    /// The number of the last line that was read, or found missing.
    seq: u64,
    /// The head up to which it has been reading.
    until: u64,
    open: Option<Lines>,
    /// It is absent unless names are revealed.
    revealer: Option<Revealer<'a>>,
}

/// What the next line comes to.
pub(crate) enum Entry {
    /// A line that only links the chain has none.
    Records(Vec<Record>),
    /// This many lines are gone or damaged, as the record says.
    Gap(u64, Record),
}

/// A segment, read from one place on.
pub(super) struct Lines {
    pub(super) segment: Segment,
    text: Box<dyn Text>,
    /// Where the next line starts.
    pub(super) offset: u64,
}

impl<'a> Feed<'a> {
    /// Begins after line `seq`. With a `secret`, records have their names.
    pub(crate) fn new(
        folder: &'a Path,
        replica: &'a str,
        seq: u64,
        secret: Option<&'a Secret>,
    ) -> Self {
        Self { folder, replica, seq, until: seq, open: None, revealer: secret.map(Revealer::new) }
    }

    pub(crate) fn seq(&self) -> u64 {
        self.seq
    }

    /// Returns `None` at `head`, which must be on disk. A failed write can take later lines back.
    pub(crate) fn next(&mut self, head: Head) -> io::Result<Option<Entry>> {
        // What was buffered beyond an earlier head may have changed since.
        if std::mem::replace(&mut self.until, head.seq) != head.seq {
            self.open.iter_mut().try_for_each(|lines| lines.seek(lines.offset))?;
        }
        while self.seq < head.seq {
            let wanted = self.seq + 1;
            let Some((segment, start, bytes)) = self.line(wanted)? else {
                let following = self.segments()?.into_iter().find(|own| own.first > wanted);
                let last = following.map_or(head.seq, |own| head.seq.min(own.first - 1));
                return Ok(Some(self.gap(last)));
            };
            let line: Record = serde_json::from_slice(&bytes).unwrap_or_default();
            match line.get("seq").and_then(Value::as_u64).filter(|seq| *seq <= head.seq) {
                Some(seq) if seq < wanted => {}
                Some(seq) if seq > wanted => {
                    self.open.iter_mut().try_for_each(|lines| lines.seek(start))?;
                    return Ok(Some(self.gap(seq - 1)));
                }
                Some(_) => {
                    self.seq = wanted;
                    return Ok(Some(Entry::Records(self.records(Found { segment, line }, &bytes))));
                }
                None => return Ok(Some(self.gap(wanted))),
            }
        }
        Ok(None)
    }

    /// The next line, with its segment and its place in that. `None` if no file has line `wanted`.
    fn line(&mut self, wanted: u64) -> io::Result<Option<(Segment, u64, Vec<u8>)>> {
        let read = |lines: &mut Lines| {
            let (segment, start) = (lines.segment.clone(), lines.offset);
            unless_gone(lines.next()).map(|line| Some((segment, start, line.flatten()?)))
        };
        if let Some(line) = self.open.as_mut().map(read).transpose()?.flatten() {
            return Ok(Some(line));
        }
        let ended = self.open.take().map(|lines| lines.segment.first);
        let holder = self.segments()?.into_iter().rfind(|segment| segment.first <= wanted);
        let Some(segment) = holder.filter(|segment| Some(segment.first) != ended) else {
            return Ok(None);
        };
        let before = wanted - segment.first;
        self.open = unless_gone(Lines::open(segment, 0).and_then(|own| own.skip(before)))?;
        Ok(self.open.as_mut().map(read).transpose()?.flatten())
    }

    fn segments(&self) -> io::Result<Vec<Segment>> {
        Ok(Segment::list(self.folder)?.remove(self.replica).unwrap_or_default())
    }

    fn gap(&mut self, last: u64) -> Entry {
        let first = std::mem::replace(&mut self.seq, last) + 1;
        let record = record([
            ("id", json!(derived_id(format!("{} {first} {last}", self.replica).as_bytes()))),
            ("seq", first.into()),
            ("time", clock::rfc3339(clock::now()).into()),
            ("type", "gap".into()),
            ("last_seq", last.into()),
            ("replica", self.replica.into()),
        ]);
        Entry::Gap(last - first + 1, record)
    }

    fn records(&mut self, found: Found, bytes: &[u8]) -> Vec<Record> {
        let member = |name: &'static str| (name, found.line.get(name).cloned().unwrap_or_default());
        match found.line.get("type").and_then(Value::as_str) {
            Some("decision" | "event") => {
                let mut row = found.row();
                let would_be = found.member::<Facts>("facts").and_then(|facts| facts.would_be());
                row.extend(would_be.map(|verdict| ("would_be".into(), json!(verdict))));
                if let Some(revealer) = &mut self.revealer {
                    let mut names = revealer.names(&found);
                    names.iter_mut().for_each(|own| own.retain(|_, value| !value.is_null()));
                    row.insert("revealed".into(), json!(names));
                }
                vec![row]
            }
            Some("summary") => {
                let members = ["seq", "time", "type", "of", "count", "replica"].map(member);
                vec![record([("id", json!(derived_id(bytes)))].into_iter().chain(members))]
            }
            Some("outcomes") => {
                let (hash, calls) = (sha256(bytes), found.member::<Vec<Vec<Value>>>("calls"));
                let one = |(at, call): (usize, Vec<Value>)| {
                    let id = derived_id(&[&hash[..], &(at as u64).to_be_bytes()].concat());
                    let head = [("id", json!(id)), member("seq"), member("time")];
                    let call = ["execution", "outcome", "duration_ms"].into_iter().zip(call);
                    let members = head.into_iter().chain([("type", "outcome".into())]).chain(call);
                    record(members.chain([member("replica")]))
                };
                calls.into_iter().flatten().enumerate().map(one).collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Lines {
    pub(super) fn open(segment: Segment, offset: u64) -> io::Result<Self> {
        let mut lines = Self { text: segment.text()?, segment, offset };
        lines.seek(offset).map(|()| lines)
    }

    /// The next whole line, without its line feed. One that is too long to be a receipt is cut.
    pub(super) fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        let mut length = (&mut self.text).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
        if line.pop_if(|last| *last == b'\n').is_none() {
            if length < MAX_LINE_BYTES {
                return self.seek(self.offset).map(|()| None);
            }
            length += self.text.skip_until(b'\n')? as u64;
        }
        self.offset += length;
        Ok(Some(line))
    }

    fn skip(mut self, lines: u64) -> io::Result<Self> {
        for _ in 0..lines {
            match self.text.skip_until(b'\n')? {
                0 => break,
                length => self.offset += length as u64,
            }
        }
        Ok(self)
    }

    fn seek(&mut self, offset: u64) -> io::Result<()> {
        self.offset = self.text.seek(SeekFrom::Start(offset))?;
        Ok(())
    }
}

impl Head {
    /// The number of the last line.
    pub(crate) fn last_line(self) -> u64 {
        self.seq
    }

    /// The number of the last line that retention or the cap has removed, or zero.
    pub(crate) fn last_removed(self) -> u64 {
        self.first.saturating_sub(1)
    }
}

/// `None` for a file that was removed or does not decompress. The system's other errors may pass.
pub(super) fn unless_gone<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) if error.raw_os_error().is_none() => Ok(None),
        read => read.map(Some),
    }
}

fn record(members: impl IntoIterator<Item = (&'static str, Value)>) -> Record {
    members.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// An id for what has none in the chain, which is the same each time that it is sent.
fn derived_id(from: &[u8]) -> Uuid {
    let bytes = sha256(from).first_chunk().copied().unwrap_or_default();
    uuid::Builder::from_custom_bytes(bytes).into_uuid()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;

    use super::*;

    fn line(seq: u64, id: &str) -> String {
        format!("{}\n", json!({ "seq": seq, "type": "event", "id": id }))
    }

    fn read(feed: &mut Feed<'_>, seq: u64) -> Vec<Record> {
        let entries = std::iter::from_fn(|| feed.next(Head { seq, ..Head::START }).unwrap());
        let records = |entry| match entry {
            Entry::Records(records) => records,
            Entry::Gap(_, record) => vec![record],
        };
        entries.flat_map(records).collect()
    }

    #[test]
    fn a_line_that_a_failed_write_takes_back_is_never_read() {
        let folder = tempfile::tempdir().unwrap();
        let (file, mut feed) =
            (Segment::new(folder.path(), "r", 1).path, Feed::new(folder.path(), "r", 0, None));
        fs::write(&file, line(1, "first") + &line(2, "taken back")).unwrap();
        let mut records = read(&mut feed, 1);
        fs::write(&file, line(1, "first") + &line(2, "second")).unwrap();
        records.extend(read(&mut feed, 2));
        assert_eq!(Vec::from_iter(records.iter().map(|own| &own["id"])), ["first", "second"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

        #[test]
        fn from_any_line_on_each_line_is_read_or_in_a_gap_once_and_in_order(
            segments in prop::collection::vec((1..5u64, 0..5u8), 1..6),
            start: prop::sample::Index,
            stride in 1..7usize,
        ) {
            let (folder, mut is_kept) = (tempfile::tempdir().unwrap(), Vec::new());
            for (length, fate) in segments {
                let first = is_kept.len() as u64 + 1;
                let segment = Segment::new(folder.path(), "r", first);
                let text = String::from_iter((first..first + length).map(|seq| line(seq, "id")));
                // A crash leaves part of a line.
                fs::write(&segment.path, text + if fate == 1 { "{\"seq\":" } else { "" }).unwrap();
                if fate >= 2 {
                    segment.compress(|| true).unwrap();
                }
                match fate {
                    3 => segment.remove().unwrap(),
                    4 => fs::write(segment.file(), "damaged").unwrap(),
                    _ => {}
                }
                is_kept.extend((0..length).map(|_| fate < 3));
            }
            let (start, end) = (start.index(is_kept.len()) as u64, is_kept.len() as u64);
            let (mut feed, mut found) = (Feed::new(folder.path(), "r", start, None), Vec::new());
            for head in (start..end).step_by(stride).chain([end]) {
                for record in read(&mut feed, head) {
                    let [first, last] = [&record["seq"], record.get("last_seq").unwrap_or(&record["seq"])];
                    let lines = first.as_u64().unwrap()..=last.as_u64().unwrap();
                    found.extend(lines.map(|seq| (seq, record["type"] != "gap")));
                }
            }
            prop_assert_eq!(found, Vec::from_iter((1..).zip(is_kept).skip(start as usize)));
        }
    }
}
