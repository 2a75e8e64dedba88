//! Checking that no line was edited, removed, reordered or cut off.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Display,
    io,
    path::Path,
};

use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use super::{
    Head,
    format::{Body, Line, VERSION},
    segment::Segment,
};
use crate::secret::sha256;

/// One fault tends to cause many. This many are enough to find it.
pub(super) const MAX_PROBLEMS: usize = 20;

#[derive(Default, Serialize)]
pub(crate) struct Report {
    pub(crate) receipts: u64,
    /// The last line that a checkpoint signs, for each replica.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) signed: BTreeMap<String, u64>,
    /// The replicas that a bundle says it lacks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) missing: Vec<String>,
    pub(crate) problems: Vec<String>,
    /// What is worth knowing and is no fault, such as the trace of a crash.
    pub(crate) notes: Vec<String>,
}

/// Hears how many bytes are done, and of how many.
pub(crate) type Progress<'a> = &'a dyn Fn(u64, u64);

/// What the lines of one chain must agree with.
#[derive(Clone, Copy)]
pub(super) struct Expected<'a> {
    /// As the files' names have it, which are not signed.
    pub(super) replica: &'a str,
    pub(super) public_keys: &'a [Vec<u8>],
    pub(super) head: Option<Head>,
}

/// What the lines so far have shown.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Links {
    /// The number and hash of the line before.
    last: Option<(u64, [u8; 32])>,
    /// The number of the first line that was checked.
    pub(super) start: Option<u64>,
    /// The last line that the checkpoints say was removed by retention.
    removed: u64,
    /// The last checkpoint whose signature holds.
    pub(super) signed: u64,
}

/// Verifies every chain in the gateway's own `folder`. `heads` must have been read before the files are.
pub(crate) fn verify(
    folder: &Path,
    public_keys: &[Vec<u8>],
    heads: &HashMap<String, Head>,
    progress: Progress<'_>,
) -> io::Result<Report> {
    verify_chains(folder, public_keys, Some(heads), progress)
}

/// Verifies a copy, which may begin with any segment. Only what a checkpoint signs is known to be the
/// gateway's.
pub(crate) fn verify_copy(
    folder: &Path,
    public_keys: &[Vec<u8>],
    progress: Progress<'_>,
) -> io::Result<Report> {
    verify_chains(folder, public_keys, None, progress)
}

fn verify_chains(
    folder: &Path,
    public_keys: &[Vec<u8>],
    heads: Option<&HashMap<String, Head>>,
    progress: Progress<'_>,
) -> io::Result<Report> {
    let mut chains = Segment::list(folder)?;
    for replica in heads.into_iter().flat_map(HashMap::keys) {
        chains.entry(replica.clone()).or_default();
    }
    let (mut report, mut extents) = (Report::default(), Vec::new());
    let (mut done, total) = (0, chains.values().flatten().map(Segment::bytes).sum());
    for (replica, segments) in &chains {
        let head = heads.and_then(|heads| heads.get(replica).copied());
        let (expected, mut links) = (Expected { replica, public_keys, head }, Links::default());
        let mut begins_a_segment = None;
        for segment in segments {
            let (mut closed, file) = (false, segment.file());
            let torn = segment.read(|number, bytes| {
                let mut problem = |text: &dyn Display| {
                    report.problem(format_args!("{}:{number}", file.display()), text);
                };
                if closed {
                    problem(&"this line was added after the segment was closed");
                }
                let body = links.check(bytes, expected, &mut problem).map(|line| line.body);
                closed = matches!(body, Some(Body::Checkpoint { closed: true, .. }));
                begins_a_segment.get_or_insert(matches!(body, Some(Body::Segment { .. })));
                report.receipts += u64::from(body.is_some_and(|body| is_receipt(&body)));
                done += bytes.len() as u64 + 1;
                progress(done, total);
            });
            let file = file.display();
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
        let is_part = heads.is_none()
            && begins_a_segment == Some(true)
            && links.start == segments.first().map(|segment| segment.first);
        links.conclude(expected, is_part, &mut report);
        extents.push((replica, links.start.unwrap_or(1), links.signed));
    }
    // A signature vouches for nothing in a copy that has been altered.
    let is_intact = report.problems.is_empty();
    for (replica, start, signed) in extents.into_iter().filter(|_| heads.is_none()) {
        if signed == 0 {
            report.problem(format_args!("replica {replica}"), "no line is signed by this key");
        } else if is_intact {
            report.notes.push(format!(
                "replica {replica} is signed up to line {signed}, and verified from line {start}"
            ));
        }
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

impl Links {
    /// Checks the next line, and returns it if it parses.
    pub(super) fn check(
        &mut self,
        bytes: &[u8],
        expected: Expected<'_>,
        problem: &mut dyn FnMut(&dyn Display),
    ) -> Option<Line<'static>> {
        let hash = sha256(bytes);
        let Ok(line) = serde_json::from_slice::<Line<'static>>(bytes) else {
            problem(&"this line is not a receipt");
            self.last = self.last.map(|(seq, _)| (seq.saturating_add(1), hash));
            return None;
        };
        if !(1..=VERSION).contains(&line.v) {
            problem(&format_args!("format {} needs a newer leasegate, or was edited", line.v));
        }
        if bytes.ends_with(b"\r") {
            problem(&"this line ends in CRLF; copy the files byte for byte");
        }
        if line.replica != expected.replica {
            problem(&"this line belongs to a different replica than the file's name says");
        }
        match self.last.replace((line.seq, hash)) {
            None => self.start = Some(line.seq),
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
        if expected.head.is_some_and(|head| head.seq == line.seq && head.hash != hash) {
            problem(&"this line is not the one that the store knows as the last");
        }
        if let &Body::Checkpoint { first, closed, ref signature } = &line.body {
            if is_signed(line.signed(first, closed).as_bytes(), signature, expected.public_keys) {
                self.removed = self.removed.max(first.saturating_sub(1));
                self.signed = line.seq;
            } else {
                problem(&"this checkpoint's signature is not the gateway's")
            }
        }
        Some(line)
    }

    /// The number of the last line that was checked, or zero.
    pub(super) fn end(&self) -> u64 {
        self.last.map_or(0, |(seq, _)| seq)
    }

    /// With `is_part`, the lines are a copy that begins where a segment does.
    fn conclude(&self, expected: Expected<'_>, is_part: bool, report: &mut Report) {
        let (place, last) = (format!("replica {}", expected.replica), self.end());
        report.signed.insert(expected.replica.to_owned(), self.signed);
        let (first, before) = (self.removed + 1, self.start.unwrap_or(1).saturating_sub(1));
        if before >= first && is_part {
            report.notes.push(format!(
                "{place}: lines {first} to {before} are not in this copy, so it shows nothing of them"
            ));
        } else if before >= first {
            report.problem(&place, format!("lines {first} to {before} were removed"));
        }
        match expected.head {
            Some(head) if head.seq > last => {
                report.problem(
                    &place,
                    format!("the tail was cut off: it ends at {last}, not {}", head.seq),
                );
            }
            Some(_) => {}
            None => report.notes.push(format!(
                "{place}: the store has no record of the last line, so lines removed from the end \
                 would go unnoticed"
            )),
        }
        if last > self.signed {
            let unsigned = last - self.signed.max(before).min(last);
            report.notes.push(format!("{place}: the last {unsigned} lines are not signed yet"));
        }
    }
}

pub(super) fn is_receipt(body: &Body<'_>) -> bool {
    matches!(body, Body::Decision { .. } | Body::Event { .. })
}

/// `signature` is in hex.
pub(super) fn is_signed(text: &[u8], signature: &str, public_keys: &[Vec<u8>]) -> bool {
    let signature = hex::decode(signature).unwrap_or_default();
    let verifies = |key| UnparsedPublicKey::new(&ED25519, key).verify(text, &signature).is_ok();
    public_keys.iter().any(verifies)
}
