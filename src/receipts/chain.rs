//! Appending to one replica's chain: linking lines, signing checkpoints, rotation and retention.

use std::{
    borrow::Cow,
    collections::{HashMap, VecDeque},
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use aws_lc_rs::signature::KeyPair;

use super::{
    format::{
        Asked, Body, DETAIL_CONTEXT, Head, Line, Stored, Subjects, VERSION, operator_digest,
        resource_digest,
    },
    segment::Segment,
};
use crate::{
    clock::{self, UnixMs},
    config::{Receipts, WhenFull},
    lease::{Decision, Event, Field, Receipt},
    secret::{Cipher, Digest, Secret, sha256},
    state,
};

const MAX_SEGMENT_BYTES: u64 = 64 << 20;
const MAX_SEGMENT_AGE: Duration = Duration::from_secs(24 * 3600);
/// Past this many, a question is written out again instead of being referred to.
const MAX_REMEMBERED_QUESTIONS: usize = 16_384;

pub(super) struct Chain {
    folder: PathBuf,
    settings: Receipts,
    link: Link,
    /// Oldest first, each with its size and the time of its last line.
    closed: VecDeque<(Segment, u64, SystemTime)>,
    closed_bytes: u64,
    open: Option<Open>,
    warned_of_size: bool,
    /// Segments that begin up to this line have no key any more.
    erased: u64,
}

/// What a line needs to join the chain.
struct Link {
    secret: Arc<Secret>,
    replica: String,
    key_id: String,
    /// The last line that is in a file.
    head: Head,
    /// Lines that follow it, and the head that they lead to.
    staged: Vec<u8>,
    staged_head: Head,
}

struct Open {
    segment: Segment,
    file: File,
    bytes: u64,
    began: Instant,
    unsigned: bool,
    cipher: Cipher,
    questions: HashMap<Digest, Remembered>,
}

/// The line that holds a question, and the hashes of its names and resources.
type Remembered = (u64, Arc<Subjects>, Arc<[Digest]>);

impl Chain {
    /// Finds the end of the chain. `stored` is the store's copy of it.
    pub(super) fn recover(
        folder: PathBuf,
        replica: String,
        secret: Arc<Secret>,
        settings: Receipts,
        stored: Option<Head>,
    ) -> io::Result<Self> {
        let segments = Segment::list(&folder)?.remove(&replica).unwrap_or_default();
        let mut head = last_line(&segments)?;
        if let Some(stored) = stored {
            head.first = stored.first;
            if stored.seq >= head.seq && stored != head {
                // Going on from the files would hide the damage for good.
                tracing::error!("receipts are missing or changed; run `leasegate receipts verify`");
                head = stored;
            }
        }
        let mut closed = VecDeque::new();
        for segment in segments {
            let metadata = fs::metadata(&segment.path)?;
            // A crash came before its first line, and the next segment needs its name.
            if segment.first > head.seq {
                fs::rename(&segment.path, segment.path.with_extension("torn"))?;
                continue;
            }
            closed.push_back((segment, metadata.len(), metadata.modified()?));
        }
        let closed_bytes = closed.iter().map(|(_, bytes, _)| bytes).sum();
        let key_id = secret.id();
        let link = Link { secret, replica, key_id, head, staged: Vec::new(), staged_head: head };
        Ok(Self {
            folder,
            settings,
            link,
            closed,
            closed_bytes,
            open: None,
            warned_of_size: false,
            erased: 0,
        })
    }

    pub(super) fn head(&self) -> Head {
        self.link.head
    }

    /// Rotates and retires segments, and fails if the cap still leaves no room.
    pub(super) fn make_room(&mut self) -> io::Result<()> {
        if self.open.as_ref().is_some_and(|open| open.bytes >= self.segment_bytes()) {
            self.close()?;
        }
        self.retire()?;
        if self.bytes() >= self.settings.max_size && self.settings.when_full == WhenFull::Refuse {
            return Err(io::Error::other(
                "the receipts have reached `max_size` under [receipts]; raise it, shorten \
                 `retention`, or set `when_full = \"drop_oldest\"`",
            ));
        }
        Ok(())
    }

    /// Writes all the entries or none.
    pub(super) fn append<'a>(
        &mut self,
        entries: impl Iterator<Item = &'a Receipt>,
    ) -> io::Result<()> {
        self.write(|link, open| {
            for entry in entries {
                match entry {
                    Receipt::Decision(decision) => link.decision(open, decision)?,
                    Receipt::Event(event) => link.event(open, event)?,
                    &Receipt::Summary { of, count } => {
                        link.stage(clock::now(), Body::Summary { of, count })?
                    }
                }
            }
            open.unsigned = true;
            Ok(())
        })
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.open.as_ref().map_or(Ok(()), |open| open.file.sync_data())
    }

    /// Signs and syncs what is new, and applies rotation and retention.
    pub(super) fn tend(&mut self) -> io::Result<()> {
        let readable_for = self.settings.question_retention.unwrap_or(Duration::MAX);
        if let Some(open) = &self.open {
            let (unsigned, age) = (open.unsigned, open.began.elapsed());
            if open.file.metadata()?.nlink() == 0 {
                self.open = None;
                return Err(io::Error::other("the current receipts file was deleted"));
            } else if age >= MAX_SEGMENT_AGE.min(self.settings.retention).min(readable_for) {
                self.close()?;
            } else if unsigned {
                self.checkpoint(false)?;
            }
        }
        self.retire()?;
        for (segment, _, written) in &self.closed {
            if segment.first > self.erased && written.elapsed().is_ok_and(|age| age >= readable_for)
            {
                segment.erase_key()?;
                self.erased = segment.first;
            }
        }
        let crowded = self.bytes() > self.settings.max_size / 5 * 4;
        if crowded && !self.warned_of_size && self.settings.when_full == WhenFull::Refuse {
            tracing::warn!("receipts fill 80% of `max_size`; at 100% protected traffic is refused");
        }
        self.warned_of_size = crowded;
        Ok(())
    }

    pub(super) fn close(&mut self) -> io::Result<()> {
        if self.open.is_some() {
            self.checkpoint(true)?;
            self.set_aside();
        }
        Ok(())
    }

    fn checkpoint(&mut self, closed: bool) -> io::Result<()> {
        self.write(|link, open| {
            open.unsigned = false;
            link.checkpoint(closed)
        })?;
        self.sync()
    }

    /// Removes the oldest segments, after signing that they are meant to be gone.
    fn retire(&mut self) -> io::Result<()> {
        while let Some((segment, bytes, written)) = self.closed.front().cloned() {
            let old = written.elapsed().is_ok_and(|age| age >= self.settings.retention);
            let full = self.bytes() >= self.settings.max_size;
            if !(old || full && self.settings.when_full == WhenFull::DropOldest) {
                break;
            }
            let next = self.closed.get(1).map(|(next, ..)| next);
            let next = next.or(self.open.as_ref().map(|open| &open.segment));
            self.link.head.first = next.map_or(self.link.head.seq + 1, |next| next.first);
            self.checkpoint(false)?;
            segment.remove()?;
            self.closed.pop_front();
            self.closed_bytes -= bytes;
        }
        Ok(())
    }

    fn write(
        &mut self,
        stage: impl FnOnce(&mut Link, &mut Open) -> io::Result<()>,
    ) -> io::Result<()> {
        let Self { link, open, folder, .. } = self;
        link.staged.clear();
        link.staged.shrink_to(1 << 20);
        link.staged_head = link.head;
        let open = match open {
            Some(open) => open,
            None => open.insert(Open::create(
                Segment::new(folder, &link.replica, link.head.seq + 1),
                link,
            )?),
        };
        if open.bytes == 0 {
            let public_key = hex::encode(link.secret.signer.public_key());
            link.stage(clock::now(), Body::Segment { public_key })?;
        }
        let written = stage(link, open).and_then(|()| open.file.write_all(&link.staged));
        match written {
            Ok(()) => {
                (open.bytes, link.head) = (open.bytes + link.staged.len() as u64, link.staged_head)
            }
            Err(_) => {
                // Takes back what part of the batch got through, and every reference to it.
                open.questions.clear();
                open.unsigned = true;
                if open.file.set_len(open.bytes).is_err() {
                    self.set_aside();
                }
            }
        }
        written
    }

    fn set_aside(&mut self) {
        if let Some(Open { segment, bytes, .. }) = self.open.take().filter(|open| open.bytes > 0) {
            self.closed.push_back((segment, bytes, SystemTime::now()));
            self.closed_bytes += bytes;
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.closed_bytes + self.open.as_ref().map_or(0, |open| open.bytes)
    }

    /// Small enough that dropping one segment loses a small part of the whole.
    fn segment_bytes(&self) -> u64 {
        MAX_SEGMENT_BYTES.min(self.settings.max_size / 8)
    }
}

impl Open {
    fn create(segment: Segment, link: &Link) -> io::Result<Self> {
        let file = state::private().append(true).create(true).open(&segment.path)?;
        file.set_len(0)?;
        let cipher = segment.create_key(&link.secret)?;
        let (began, questions) = (Instant::now(), HashMap::new());
        Ok(Self { segment, file, bytes: 0, began, unsigned: false, cipher, questions })
    }
}

impl Link {
    fn decision(&mut self, open: &mut Open, decision: &Decision) -> io::Result<()> {
        let Decision { id, execution, continues, task, request, facts, policy, .. } = *decision;
        let (caller, access) = (&decision.question.caller.identity, &decision.question.access);
        let (question, subjects, resources) = match open.questions.get(&decision.question.digest) {
            Some((seq, subjects, resources)) => {
                (Stored::At(*seq), subjects.clone(), resources.clone())
            }
            None => {
                let asked = Asked { caller: Cow::Borrowed(caller), access: Cow::Borrowed(access) };
                let encrypted =
                    open.cipher.encrypt(DETAIL_CONTEXT, &asked).map_err(io::Error::other)?;
                let subjects = Arc::new(self.subjects(caller.names()));
                let resources: Arc<[_]> = access
                    .parents()
                    .map(|(class, id)| resource_digest(class, id, &self.secret))
                    .collect();
                if open.questions.len() >= MAX_REMEMBERED_QUESTIONS {
                    open.questions.clear();
                }
                let known = (self.staged_head.seq + 1, subjects.clone(), resources.clone());
                open.questions.insert(decision.question.digest, known);
                (Stored::Encrypted(encrypted), subjects, resources)
            }
        };
        let body = Body::Decision {
            id,
            verdict: facts.verdict(),
            upstream: Cow::Borrowed(&access.upstream),
            method: decision.method.into(),
            tool: access.tool().map(Cow::Borrowed),
            facts,
            execution,
            continues,
            task,
            grant: access.grant(),
            policy,
            basis: decision.basis.clone(),
            request,
            subjects,
            resources,
            question,
        };
        self.stage(decision.time, body)
    }

    fn event(&mut self, open: &Open, event: &Event) -> io::Result<()> {
        let encrypt =
            |text: &str| open.cipher.encrypt(DETAIL_CONTEXT, &text).map_err(io::Error::other);
        let body = Body::Event {
            id: event.id,
            what: event.what,
            about: event.about,
            upstream: event.upstream.as_deref().map(Cow::Borrowed),
            subjects: self
                .subjects(event.names.iter().map(|(field, name)| (*field, name.as_str()))),
            names: open.cipher.encrypt(DETAIL_CONTEXT, &event.names).map_err(io::Error::other)?,
            reason: event.reason.as_deref().map(encrypt).transpose()?,
            operator: event.operator.as_deref().map(|name| operator_digest(name, &self.secret)),
            operator_name: event.operator.as_deref().map(encrypt).transpose()?,
        };
        self.stage(event.time, body)
    }

    fn checkpoint(&mut self, closed: bool) -> io::Result<()> {
        let (time, first) = (clock::now(), self.head.first);
        let unsigned = Body::Checkpoint { first, closed, signature: String::new() };
        let signed = line(&self.replica, &self.key_id, self.staged_head, time, unsigned)
            .signed(first, closed);
        let signature = hex::encode(self.secret.signer.sign(signed.as_bytes()));
        self.stage(time, Body::Checkpoint { first, closed, signature })
    }

    fn stage(&mut self, time: UnixMs, body: Body<'_>) -> io::Result<()> {
        let start = self.staged.len();
        let line = line(&self.replica, &self.key_id, self.staged_head, time, body);
        serde_json::to_writer(&mut self.staged, &line)?;
        self.staged_head.seq += 1;
        self.staged_head.hash = sha256(self.staged.get(start..).unwrap_or_default());
        self.staged.push(b'\n');
        Ok(())
    }

    fn subjects<'a>(&self, names: impl Iterator<Item = (Field, &'a str)>) -> Subjects {
        names.map(|(field, name)| (field, field.digest(name, &self.secret))).collect()
    }
}

fn line<'a>(replica: &'a str, key: &'a str, after: Head, time: UnixMs, body: Body<'a>) -> Line<'a> {
    let (time, replica, key) = (clock::rfc3339(time), replica.into(), key.into());
    Line { v: VERSION, seq: after.seq + 1, time, body, replica, key, prev: after.hash }
}

/// The head that the files show: the last whole line of the last segment that has one.
fn last_line(segments: &[Segment]) -> io::Result<Head> {
    let first = segments.first().map_or(1, |segment| segment.first);
    for segment in segments.iter().rev() {
        let (mut count, mut last) = (0, Vec::new());
        segment.read(|number, line| {
            count = number as u64;
            line.clone_into(&mut last);
        })?;
        if count > 0 {
            let seq = serde_json::from_slice(&last)
                .map_or(segment.first + count - 1, |l: Line<'_>| l.seq);
            return Ok(Head { seq, hash: sha256(&last), first });
        }
    }
    Ok(Head::START)
}
