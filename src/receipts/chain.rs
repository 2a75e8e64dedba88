//! Appending to one replica's chain: linking lines, signing checkpoints, rotation and retention.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use aws_lc_rs::signature::KeyPair;

use super::{
    capacity::Capacity,
    closed::{Closed, OnDisk},
    encoder::Encoder,
    format::{Body, Head, Line, VERSION},
    segment::{self, Segment},
    shares::Shares,
    usage::Charge,
};
use crate::{
    clock::{self, UnixMs},
    config::{Receipts, WhenFull},
    lease::Receipt,
    policy::Archive,
    secret::{Secret, sha256},
    state,
};

const MAX_SEGMENT_BYTES: u64 = 64 << 20;
const MAX_SEGMENT_AGE: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Chain {
    folder: PathBuf,
    settings: Receipts,
    link: Link,
    closed: Closed,
    open: Option<Open>,
    shares: Arc<Shares>,
    capacity: Capacity,
    /// When the oldest segment began.
    since: Option<UnixMs>,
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
    charges: Vec<Charge>,
}

struct Open {
    segment: Segment,
    file: File,
    bytes: u64,
    began: Instant,
    unsigned: bool,
    encoder: Encoder,
}

impl Chain {
    /// Finds the end of the chain. `stored` is the store's copy of it.
    pub(super) fn recover(
        folder: PathBuf,
        replica: String,
        secret: Arc<Secret>,
        settings: Receipts,
        stored: Option<Head>,
    ) -> io::Result<Self> {
        let mut chains = Segment::list(&folder)?;
        let mut segments = chains.remove(&replica).unwrap_or_default();
        let mut head = last_line(&segments)?;
        if let Some(stored) = stored {
            head.first = stored.first;
            if stored.seq >= head.seq && stored != head {
                // Going on from the files would hide the damage for good.
                tracing::error!("receipts are missing or changed; run `leasegate receipts verify`");
                head = stored;
            }
        }
        // A crash came before its first line, and the next segment needs its name.
        while let Some(torn) = segments.pop_if(|segment| segment.first > head.seq) {
            fs::rename(torn.file(), torn.path.with_extension("torn"))?;
        }
        let (since, shares) = (segments.first().and_then(Segment::began), Arc::<Shares>::default());
        let foreign = chains.into_values().flatten().collect();
        let closed = Closed::load(segments, foreign, shares.clone(), secret.clone())?;
        let (key_id, staged, charges) = (secret.id(), Vec::new(), Vec::new());
        let mut chain = Self {
            folder,
            settings,
            link: Link { secret, replica, key_id, head, staged, staged_head: head, charges },
            closed,
            open: None,
            shares,
            capacity: Capacity::default(),
            since,
            warned_of_size: false,
            erased: 0,
        };
        chain.measure();
        Ok(chain)
    }

    pub(super) fn head(&self) -> Head {
        self.link.head
    }

    pub(super) fn shares(&self) -> Arc<Shares> {
        self.shares.clone()
    }

    pub(super) fn capacity(&self) -> Capacity {
        Capacity { bytes: self.bytes(), ..self.capacity }
    }

    /// Rotates and retires segments, and fails if the cap still leaves no room.
    pub(super) fn make_room(&mut self) -> io::Result<()> {
        if self.open.as_ref().is_some_and(|open| open.bytes >= self.segment_bytes()) {
            self.close()?;
            self.compress();
        }
        self.retire()?;
        if self.is_full() && self.settings.when_full == WhenFull::Refuse {
            return Err(io::Error::other(
                "the receipts have reached their cap; free space on their disk, or under \
                 [receipts] raise `max_size`, shorten `retention`, or set `when_full = \
                 \"drop_oldest\"`",
            ));
        }
        Ok(())
    }

    /// Keeps the compression of closed segments going. Returns whether there is more of it to come.
    pub(super) fn compress(&mut self) -> bool {
        let is_working = self.closed.work();
        self.tell_room();
        is_working
    }

    /// Call this only when every receipt that was made a while ago has been appended.
    pub(super) fn remove_unneeded_policies(&self) {
        if self.closed.is_counted() {
            let open = self.shares.with_open(|usage| usage.policies.clone());
            Archive::new(&self.folder, self.link.secret.clone())
                .remove_unless(|policy| open.contains(&policy) || self.closed.names(policy));
        }
    }

    /// Writes all the entries or none.
    pub(super) fn append<'a>(
        &mut self,
        entries: impl Iterator<Item = &'a Receipt>,
    ) -> io::Result<()> {
        self.write(|link, open| {
            for entry in entries {
                link.receipt(&mut open.encoder, entry)?;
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
        self.measure();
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
        for (segment, file) in self.closed.iter() {
            if segment.first > self.erased
                && file.written.elapsed().is_ok_and(|age| age >= readable_for)
            {
                segment.erase_key()?;
                self.erased = segment.first;
            }
        }
        let crowded = self.capacity.is_nearly_full();
        if crowded && !self.warned_of_size && self.settings.when_full == WhenFull::Refuse {
            tracing::warn!(
                "receipts fill 80% of their cap; from here on, the tenants and principals who have \
                 written most are refused; free space on their disk, or raise `max_size`"
            );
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
        loop {
            let mut segments = self.closed.iter();
            let Some((_, oldest)) = segments.next() else { return Ok(()) };
            let old = oldest.written.elapsed().is_ok_and(|age| age >= self.settings.retention);
            if !(old || self.is_full() && self.settings.when_full == WhenFull::DropOldest) {
                return Ok(());
            }
            let next = segments.next().map(|(next, _)| next);
            let next = next.or(self.open.as_ref().map(|open| &open.segment));
            self.link.head.first = next.map_or(self.link.head.seq + 1, |next| next.first);
            self.since = next.and_then(Segment::began);
            drop(segments);
            self.checkpoint(false)?;
            self.closed.remove_oldest()?;
        }
    }

    fn write(
        &mut self,
        stage: impl FnOnce(&mut Link, &mut Open) -> io::Result<()>,
    ) -> io::Result<()> {
        let Self { link, open, folder, .. } = self;
        link.staged.clear();
        link.staged.shrink_to(1 << 20);
        link.staged_head = link.head;
        link.charges.clear();
        let open = match open {
            Some(open) => open,
            None => open.insert(Open::create(
                Segment::new(folder, &link.replica, link.head.seq + 1),
                link,
            )?),
        };
        if open.bytes == 0 {
            self.since.get_or_insert_with(clock::now);
            let public_key = hex::encode(link.secret.signer.public_key());
            link.stage(clock::now(), Body::Segment { public_key })?;
        }
        let written = stage(link, open).and_then(|()| open.file.write_all(&link.staged));
        match written {
            Ok(()) => {
                (open.bytes, link.head) = (open.bytes + link.staged.len() as u64, link.staged_head);
                self.shares.charge(&link.charges);
                self.tell_room();
            }
            Err(_) => {
                // Takes back what part of the batch got through, and every reference to it.
                open.encoder.forget();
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
            self.closed.add(segment, bytes);
        }
    }

    /// Looks at the disk, which the default cap follows.
    fn measure(&mut self) {
        let (written, is_compressed) = (SystemTime::now(), false);
        let open =
            self.open.iter().map(|open| OnDisk { bytes: open.bytes, written, is_compressed });
        let files = Vec::from_iter(self.closed.iter().map(|(_, file)| file).chain(open));
        self.capacity = Capacity::new(&self.folder, &self.settings, &files, self.since);
        self.tell_room();
    }

    fn tell_room(&self) {
        let capacity = self.capacity();
        match self.settings.when_full {
            WhenFull::Refuse => {
                let free = capacity.max_bytes.saturating_sub(capacity.bytes);
                self.shares.set_room(free, capacity.is_nearly_full());
            }
            WhenFull::DropOldest => self.shares.set_room(u64::MAX, false),
        }
    }

    fn bytes(&self) -> u64 {
        self.closed.bytes() + self.open.as_ref().map_or(0, |open| open.bytes)
    }

    fn is_full(&self) -> bool {
        self.bytes() >= self.capacity.max_bytes
    }

    /// Small enough that dropping one segment loses a small part of the whole.
    fn segment_bytes(&self) -> u64 {
        MAX_SEGMENT_BYTES.min(self.capacity.max_bytes / 8)
    }
}

impl Open {
    fn create(segment: Segment, link: &Link) -> io::Result<Self> {
        let file = state::private().append(true).create(true).open(&segment.path)?;
        file.set_len(0)?;
        segment::remove(&segment.usage_path())?;
        segment::remove(&segment.index_path())?;
        let encoder = Encoder::new(link.secret.clone(), segment.create_key(&link.secret)?);
        Ok(Self { segment, file, bytes: 0, began: Instant::now(), unsigned: false, encoder })
    }
}

impl Link {
    fn receipt(&mut self, encoder: &mut Encoder, receipt: &Receipt) -> io::Result<()> {
        let (seq, start) = (self.staged_head.seq + 1, self.staged.len());
        let (time, policy, (body, account)) = match receipt {
            Receipt::Decision(own) => (own.time, own.policy, encoder.decision(seq, own)?),
            Receipt::Event(own) => (own.time, None, encoder.event(own)?),
            &Receipt::Summary { of, count } => {
                return self.stage(clock::now(), Body::Summary { of, count });
            }
            Receipt::Outcomes(calls) => {
                return self.stage(clock::now(), Body::Outcomes { calls: calls.into() });
            }
        };
        self.stage(time, body)?;
        let bytes = (self.staged.len() - start) as u64;
        match self.charges.last_mut() {
            Some(last) if (last.account, last.policy) == (account, policy) => last.bytes += bytes,
            _ => self.charges.push(Charge { account, policy, bytes }),
        }
        Ok(())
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
