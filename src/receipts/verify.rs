//! Checking that no line was edited, removed, reordered or cut off.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Display,
    io,
    path::Path,
};

use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use serde::Serialize;

use super::{
    Head,
    format::{Body, Line, VERSION},
    segment::Segment,
};
use crate::secret::sha256;

/// One fault tends to cause many. This many are enough to find it.
const MAX_PROBLEMS: usize = 20;

#[derive(Default, Serialize)]
pub(crate) struct Report {
    pub(crate) receipts: u64,
    /// The last line that a checkpoint signs, for each replica.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) signed: BTreeMap<String, u64>,
    pub(crate) problems: Vec<String>,
    /// What is worth knowing and is no fault, such as the trace of a crash.
    pub(crate) notes: Vec<String>,
}

/// Hears how many bytes are done, and of how many.
pub(crate) type Progress<'a> = &'a dyn Fn(u64, u64);

/// Verifies every chain in `folder`. `heads` must have been read before the files are.
pub(crate) fn verify(
    folder: &Path,
    public_keys: &[Vec<u8>],
    heads: &HashMap<String, Head>,
    progress: Progress<'_>,
) -> io::Result<Report> {
    let mut chains = Segment::list(folder)?;
    for replica in heads.keys() {
        chains.entry(replica.clone()).or_default();
    }
    let mut report = Report::default();
    let (mut done, total) = (0, chains.values().flatten().map(Segment::bytes).sum());
    for (replica, segments) in &chains {
        let head = heads.get(replica).copied();
        let mut walk = Walk {
            report: &mut report,
            replica,
            public_keys,
            head,
            last: None,
            start: 1,
            first: 1,
            signed: 0,
        };
        for segment in segments {
            let (mut closed, file) = (false, segment.file());
            let torn = segment.read(|number, line| {
                let place = format_args!("{}:{number}", file.display());
                if closed {
                    walk.report.problem(place, "this line was added after the segment was closed");
                }
                closed = walk.line(&place, line);
                done += line.len() as u64 + 1;
                progress(done, total);
            });
            let (file, report) = (file.display(), &mut *walk.report);
            match torn {
                Ok(false) => {}
                Ok(true) if closed => {
                    report.problem(file, "text was added after the segment was closed");
                }
                Ok(true) => {
                    report
                        .notes
                        .push(format!("{file} ends in part of a line, as a crash leaves it"));
                }
                Err(error) => report.problem(file, format_args!("it cannot be read: {error}")),
            }
        }
        walk.finish();
    }
    Ok(report)
}

impl Report {
    pub(super) fn problem(&mut self, place: impl Display, problem: impl Display) {
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(format!("{place}: {problem}"));
        }
    }
}

struct Walk<'a> {
    report: &'a mut Report,
    /// As the files' names have it, which are not signed.
    replica: &'a str,
    public_keys: &'a [Vec<u8>],
    head: Option<Head>,
    /// The number and hash of the line before.
    last: Option<(u64, [u8; 32])>,
    /// Where the chain starts, and where its checkpoints say that it may.
    start: u64,
    first: u64,
    signed: u64,
}

impl Walk<'_> {
    /// Returns whether the line closes its segment.
    fn line(&mut self, place: &dyn Display, bytes: &[u8]) -> bool {
        let hash = sha256(bytes);
        let Ok(line) = serde_json::from_slice::<Line<'_>>(bytes) else {
            self.report.problem(place, "this line is not a receipt");
            self.last = self.last.map(|(seq, _)| (seq.saturating_add(1), hash));
            return false;
        };
        let mut problem = |text: &dyn Display| self.report.problem(place, text);
        if !(1..=VERSION).contains(&line.v) {
            problem(&format_args!("format {} needs a newer leasegate, or was edited", line.v));
        }
        if bytes.ends_with(b"\r") {
            problem(&"this line ends in CRLF; copy the files byte for byte");
        }
        if line.replica != self.replica {
            problem(&"this line belongs to a different replica than the file's name says");
        }
        match self.last.replace((line.seq, hash)) {
            None => self.start = line.seq,
            Some((seq, _)) if Some(line.seq) != seq.checked_add(1) => {
                problem(&format_args!(
                    "number {} follows {seq}: lines were removed or reordered",
                    line.seq
                ));
            }
            Some((_, prev)) if line.prev != prev => {
                problem(&"this line or the one before it was edited")
            }
            Some(_) => {}
        }
        if self.head.is_some_and(|head| head.seq == line.seq && head.hash != hash) {
            problem(&"this line is not the one that the store knows as the last");
        }
        match &line.body {
            Body::Decision { .. } | Body::Event { .. } => self.report.receipts += 1,
            Body::Segment { .. } | Body::Summary { .. } | Body::Outcomes { .. } => {}
            &Body::Checkpoint { first, closed, ref signature } => {
                let signature = hex::decode(signature).unwrap_or_default();
                let signed = line.signed(first, closed);
                let verifies = |key| {
                    UnparsedPublicKey::new(&ED25519, key)
                        .verify(signed.as_bytes(), &signature)
                        .is_ok()
                };
                if self.public_keys.iter().any(verifies) {
                    (self.first, self.signed) = (self.first.max(first), line.seq)
                } else {
                    problem(&"this checkpoint's signature is not the gateway's")
                }
                return closed;
            }
        }
        false
    }

    fn finish(self) {
        let replica = self.replica;
        let (place, last) = (format!("replica {replica}"), self.last.map_or(0, |(seq, _)| seq));
        self.report.signed.insert(replica.to_owned(), self.signed);
        if self.start > self.first {
            self.report.problem(
                &place,
                format!("lines {} to {} were removed", self.first, self.start - 1),
            );
        }
        match self.head {
            Some(head) if head.seq > last => {
                self.report.problem(
                    &place,
                    format!("the tail was cut off: it ends at {last}, not {}", head.seq),
                );
            }
            Some(_) => {}
            None => self.report.notes.push(format!(
                "{place}: the store has no record of the last line, so lines removed from the end \
                 would go unnoticed"
            )),
        }
        if last > self.signed {
            self.report
                .notes
                .push(format!("{place}: the last {} lines are not signed yet", last - self.signed));
        }
    }
}
