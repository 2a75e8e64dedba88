//! Exporting one chain, a page at a time. All that it remembers between pages is in [`Walk`], which
//! travels with the request, so any replica can serve the next page.

use std::{
    fmt::Display,
    io,
    path::Path,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use super::{
    Order, Part, Piece,
    documents::{STATEMENT_FORMAT, Statement, VERSION, hash_with, lines_file},
    recent::Recent,
};
use crate::{
    clock::{self, UnixMs},
    lease::Field,
    receipts::{
        Head, Line,
        feed::{Lines, unless_gone},
        format::Body,
        segment::Segment,
        verify::{Expected, Links, MAX_PROBLEMS, is_receipt},
    },
    secret::{Digest, Secret},
};

const PAGE_BYTES: usize = 4 << 20;
const PAGE_TIME: Duration = Duration::from_secs(1);
/// A line bears the time of its decision, and may be written later.
const LAG_MS: UnixMs = 3_600_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Walk {
    /// The replica that wrote the chain, and the one in whose folder it is.
    pub(crate) replica: String,
    pub(crate) holder: String,
    /// The bytes that have been checked, and that will be.
    pub(crate) done: u64,
    pub(crate) total: u64,
    /// It is set by the last page.
    pub(crate) part: Option<Part>,
    /// Where the chain ended at the export. Only the replica that writes it knows.
    head: Option<Head>,
    /// The first line of the oldest segment, and its time, if the check begins there.
    oldest: Option<(u64, UnixMs)>,
    /// The check ends at the first checkpoint from this line on. That shows that the segment which
    /// begins here is as late as it says.
    beyond: Option<u64>,
    checked: Place,
    is_checked: bool,
    links: Links,
    /// What has been checked and is yet to be copied. It ends with the last line in the period, or with
    /// the checkpoint that signs that line.
    to_copy: Option<(Place, Place)>,
    lacks_checkpoint: bool,
    recent: Recent,
    /// Outcomes and counts that may be the tenant's.
    has_doubts: bool,
    lines: u64,
    receipts: u64,
    lines_hash: [u8; 32],
    problems: Vec<String>,
}

/// A place between two lines. The default is the start of the oldest segment.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
struct Place {
    segment: u64,
    offset: u64,
}

/// A chain's lines from one place on.
struct Reader {
    following: std::vec::IntoIter<Segment>,
    open: Option<Lines>,
    at: Place,
}

/// The text of a page, and what is left of its limits.
struct Page {
    text: String,
    lines_left: usize,
    ends_at: Instant,
}

impl Walk {
    /// One for each chain in `folder`, which always includes the `holder`'s own.
    pub(crate) fn plan(folder: &Path, holder: &str, order: &Order) -> io::Result<Vec<Self>> {
        let mut chains = Segment::list(folder)?;
        chains.entry(holder.into()).or_default();
        let one = |(replica, segments): (String, Vec<Segment>)| {
            let starts = Vec::from_iter(segments.iter().map(Segment::began));
            let is_early = |start: &&Option<UnixMs>| {
                start.zip(order.since).is_some_and(|(at, since)| at.saturating_add(LAG_MS) < since)
            };
            let is_late = |start: &&Option<UnixMs>| {
                start.zip(order.until).is_some_and(|(at, until)| at.saturating_sub(LAG_MS) > until)
            };
            let from = starts.iter().take_while(is_early).count().saturating_sub(1);
            let to = starts.len() - starts.iter().rev().take_while(is_late).count();
            let first = segments.get(from).map(|segment| segment.first);
            Self {
                replica,
                holder: holder.into(),
                total: segments.iter().take(to).skip(from).map(Segment::bytes).sum(),
                oldest: first.filter(|_| from == 0).zip(starts.first().map(|at| at.unwrap_or(0))),
                beyond: segments.get(to).map(|segment| segment.first),
                checked: Place { segment: first.unwrap_or(0), offset: 0 },
                ..Self::default()
            }
        };
        Ok(chains.into_iter().map(one).collect())
    }

    /// Gives the holder's own chain its `head`, which must have been read after the plan was made.
    pub(crate) fn end_at(&mut self, head: Head) {
        if self.replica == self.holder {
            (self.head, self.is_checked) = (Some(head), head.seq == 0);
        }
    }

    /// Reads at most `most_lines`. This blocks.
    pub(crate) fn page(
        &mut self,
        folder: &Path,
        order: &Order,
        secret: &Secret,
        most_lines: usize,
    ) -> io::Result<Vec<Piece>> {
        let segments = Segment::list(folder)?.remove(&self.replica).unwrap_or_default();
        let ends_at = Instant::now() + PAGE_TIME;
        let mut page = Page { text: String::new(), lines_left: most_lines, ends_at };
        // Copying keeps up with the check, since retention removes the oldest segments meanwhile.
        if self.has_copied_all() && !self.is_checked {
            self.check(Reader::new(segments.clone(), self.checked)?, order, secret, &mut page)?;
        }
        if !self.has_copied_all() {
            self.copy(segments, &mut page)?;
        }
        let mut pieces = vec![Piece { name: lines_file(&self.replica), text: page.text }];
        if self.is_checked && self.has_copied_all() {
            let (part, files) = self.statement(order).sign(secret)?;
            (self.part, self.recent, self.done) = (Some(part), Recent::default(), self.total);
            pieces.extend(files);
        }
        Ok(pieces)
    }

    fn has_copied_all(&self) -> bool {
        self.to_copy.is_none_or(|(from, to)| from >= to)
    }

    fn check(
        &mut self,
        mut reader: Reader,
        order: &Order,
        secret: &Secret,
        page: &mut Page,
    ) -> io::Result<()> {
        let (replica, tenant) = (self.replica.clone(), order.tenant_hash(secret));
        let expected =
            Expected { replica: &replica, public_keys: &secret.public_keys, head: self.head };
        while !self.is_checked && page.takes_a_line() {
            let (problems, after) = (&mut self.problems, self.links.end());
            let mut problem =
                |text: &dyn Display| note(problems, format!("after line {after}: {text}"));
            let Some((start, bytes)) = reader.next(&mut problem)? else {
                self.is_checked = true;
                break;
            };
            let is_first = self.links.start.is_none();
            let line = self.links.check(&bytes, expected, &mut problem);
            if is_first && self.links.start.is_some_and(|seq| seq != start.segment) {
                problem(&"lines were removed from the start of a segment");
            }
            (self.checked, self.done) = (reader.at, self.total.min(self.done + bytes.len() as u64));
            self.is_checked = self.head.is_some_and(|head| self.links.end() >= head.seq)
                || self.beyond.is_some_and(|seq| self.links.signed >= seq);
            match (line, tenant) {
                (Some(line), Some(tenant)) => self.extract(&line, &bytes, tenant, order, page),
                (Some(line), None) => self.include(&line, start, order),
                (None, _) => {}
            }
        }
        Ok(())
    }

    fn include(&mut self, line: &Line<'_>, start: Place, order: &Order) {
        let is_wanted = match line.body {
            Body::Checkpoint { .. } => std::mem::take(&mut self.lacks_checkpoint),
            Body::Segment { .. } => false,
            _ if !order.covers(&line.time) => false,
            _ => {
                self.receipts += u64::from(is_receipt(&line.body));
                self.lacks_checkpoint = true;
                true
            }
        };
        if is_wanted {
            self.to_copy = Some((self.to_copy.map_or(start, |(from, _)| from), self.checked));
        }
    }

    fn copy(&mut self, segments: Vec<Segment>, page: &mut Page) -> io::Result<()> {
        let Some((from, to)) = self.to_copy else { return Ok(()) };
        let mut reader = Reader::new(segments, from)?;
        while reader.at < to && page.takes_a_line() {
            // The check has reported any damage.
            let (_, bytes) = reader.next(&mut |_| {})?.ok_or_else(removed_meanwhile)?;
            self.emit(&String::from_utf8_lossy(&bytes), page);
        }
        self.to_copy = Some((reader.at, to));
        Ok(())
    }

    fn extract(
        &mut self,
        line: &Line<'_>,
        bytes: &[u8],
        tenant: Digest,
        order: &Order,
        page: &mut Page,
    ) {
        if !order.covers(&line.time) {
            return;
        }
        let is_tenants = match &line.body {
            Body::Decision { subjects, id, execution, task, .. }
                if subjects.get(&Field::Tenant) == Some(&tenant) =>
            {
                [id, execution].into_iter().chain(task).for_each(|id| self.recent.add(*id));
                true
            }
            Body::Event { subjects, id, .. } if subjects.get(&Field::Tenant) == Some(&tenant) => {
                self.recent.add(*id);
                true
            }
            Body::Summary { of, .. } => self.is_recent(*of),
            // One line has the outcomes of many tenants.
            Body::Outcomes { calls } => {
                let calls = Vec::from_iter(calls.iter().filter(|call| self.is_recent(call.0)));
                if !calls.is_empty() {
                    let Line { v, seq, time, replica, .. } = line;
                    let own = json!({
                        "v": v, "seq": seq, "time": time, "type": "outcomes", "calls": calls,
                        "replica": replica,
                    });
                    self.emit(&own.to_string(), page);
                }
                false
            }
            _ => false,
        };
        if is_tenants {
            self.receipts += u64::from(is_receipt(&line.body));
            self.emit(&String::from_utf8_lossy(bytes), page);
        }
    }

    fn is_recent(&mut self, id: Uuid) -> bool {
        let known = self.recent.has(id);
        self.has_doubts |= known.is_none();
        known.unwrap_or(false)
    }

    fn emit(&mut self, line: &str, page: &mut Page) {
        (self.lines, self.lines_hash) =
            (self.lines + 1, hash_with(self.lines_hash, line.as_bytes()));
        page.text.extend([line, "\n"]);
    }

    fn statement(&self, order: &Order) -> Statement {
        let (name, end, mut problems) = (&self.replica, self.links.end(), self.problems.clone());
        let is_beyond = self.beyond.is_some_and(|seq| self.links.signed >= seq);
        let mut limits = Vec::new();
        match self.head {
            Some(head) if head.seq > end && !is_beyond => {
                problems.push(format!("the tail was cut off: it ends at {end}, not {}", head.seq));
            }
            Some(head) if head.seq == 0 => limits.push(format!("Replica {name} has no receipts.")),
            Some(_) => {}
            None => limits.push(format!(
                "The receipts of replica {name} are a copy in the folder of replica {}, so lines \
                 missing from their end would go unnoticed.",
                self.holder
            )),
        }
        if let Some((first, began)) = self.oldest {
            if let Some(head) = self.head.filter(|head| head.first < first) {
                problems.push(format!("lines {} to {} were removed", head.first, first - 1));
            }
            if order.since.is_none_or(|since| since < began) {
                let why = match first {
                    1 => "its chain begins there".into(),
                    _ => format!("lines 1 to {} are no longer kept", first.saturating_sub(1)),
                };
                limits.push(format!(
                    "The period begins before the oldest receipt of replica {name}, which is from \
                     {}: {why}.",
                    clock::rfc3339(began)
                ));
            }
        }
        if self.has_doubts {
            limits.push(format!(
                "At replica {name}, outcomes and counts of repeats that came some thousands of the \
                 tenant's receipts after their own receipt may be missing."
            ));
        }
        Statement {
            format: STATEMENT_FORMAT.into(),
            v: VERSION,
            bundle: order.id,
            replica: name.clone(),
            exported_by: self.holder.clone(),
            checked: self.links.start.map(|start| [start, end]),
            lines: self.lines,
            receipts: self.receipts,
            lines_hash: self.lines_hash,
            problems,
            limits,
        }
    }
}

impl Reader {
    fn new(mut segments: Vec<Segment>, at: Place) -> io::Result<Self> {
        segments.retain(|segment| segment.first >= at.segment);
        if at != Place::default() && segments.first().is_none_or(|own| own.first != at.segment) {
            return Err(removed_meanwhile());
        }
        Ok(Self { following: segments.into_iter(), open: None, at })
    }

    /// The next line, and where it starts.
    fn next(
        &mut self,
        problem: &mut dyn FnMut(&dyn Display),
    ) -> io::Result<Option<(Place, Vec<u8>)>> {
        loop {
            let mut lines = match self.open.take() {
                Some(lines) => lines,
                None => {
                    let Some(segment) = self.following.next() else { return Ok(None) };
                    let offset = if segment.first == self.at.segment { self.at.offset } else { 0 };
                    match Lines::open(segment, offset) {
                        Err(error) if error.kind() == io::ErrorKind::NotFound => {
                            return Err(removed_meanwhile());
                        }
                        opened => match unless_gone(opened)? {
                            Some(lines) => lines,
                            None => {
                                problem(&"a compressed segment is damaged");
                                continue;
                            }
                        },
                    }
                }
            };
            let start = Place { segment: lines.segment.first, offset: lines.offset };
            match unless_gone(lines.next())? {
                Some(Some(bytes)) => {
                    (self.at, self.open) = (Place { offset: lines.offset, ..start }, Some(lines));
                    return Ok(Some((start, bytes)));
                }
                Some(None) => {}
                None => problem(&"a compressed segment is damaged"),
            }
        }
    }
}

impl Page {
    /// The first line is always taken, so that every page makes progress.
    fn takes_a_line(&mut self) -> bool {
        let takes = self.lines_left > 0;
        let is_full = self.text.len() >= PAGE_BYTES || Instant::now() >= self.ends_at;
        self.lines_left = if is_full { 0 } else { self.lines_left.saturating_sub(1) };
        takes
    }
}

fn note(problems: &mut Vec<String>, problem: String) {
    if problems.len() < MAX_PROBLEMS {
        problems.push(problem);
    }
}

fn removed_meanwhile() -> io::Error {
    io::Error::other("receipts of the period were removed during the export; export it again")
}
