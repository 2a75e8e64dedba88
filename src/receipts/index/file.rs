//! An index on disk: a head, pages of entries, and the segment's usage. Each part is encrypted for its
//! segment and place, so that a search reads few of them and no edit can hide a receipt.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, BufWriter, Write},
    ops::RangeInclusive,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::Arc,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Block, Builder};
use crate::{
    receipts::{
        segment::{self, Segment},
        tally::Tally,
    },
    secret::Secret,
    state,
};

/// The head's length follows it, in four bytes.
const MAGIC: &[u8; 18] = b"leasegate index 1\n";
const HEAD_START: u64 = MAGIC.len() as u64 + 4;
const ENTRY_BYTES: usize = 6;
const PAGE_ENTRIES: usize = 680;
const TAG_BYTES: usize = 16;
const MAX_PART_BYTES: u64 = 64 << 20;
/// The pages have the numbers from 0 on.
const HEAD: u64 = u64::MAX;
const TALLY: u64 = u64::MAX - 1;

#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    pub(super) blocks: Vec<Block>,
    /// The first entry of each page.
    fences: Vec<u64>,
    entries: usize,
    tally_bytes: u64,
}

pub(in crate::receipts) struct IndexFile {
    parts: Parts,
    secret: Arc<Secret>,
    pub(super) head: Head,
    pages_start: u64,
    pages: HashMap<usize, Vec<u64>>,
}

struct Parts {
    path: PathBuf,
    file: File,
    context: Vec<u8>,
}

impl IndexFile {
    pub(super) fn open(segment: &Segment, secret: Arc<Secret>) -> Option<Self> {
        let (parts, head, pages_start) = Parts::open(segment, &secret)?;
        Some(Self { parts, secret, head, pages_start, pages: HashMap::new() })
    }

    pub(super) fn blocks(segment: &Segment, secret: &Secret) -> Option<Vec<Block>> {
        Some(Parts::open(segment, secret)?.1.blocks)
    }

    /// Shows `each` the pages that may have entries in `range`. Returns `None` if one is damaged.
    pub(super) fn read_pages(
        &mut self,
        range: &RangeInclusive<u64>,
        each: &mut dyn FnMut(&[u64]),
    ) -> Option<()> {
        let after = |entry| self.head.fences.partition_point(|fence| fence <= entry);
        for number in after(range.start()).saturating_sub(1)..after(range.end()) {
            if !self.pages.contains_key(&number) {
                let (start, end) = (self.page_start(number), self.page_start(number + 1));
                let bytes = self.parts.read(&self.secret, number as u64, start, end - start)?;
                let entry = |[a, b, c, d, e, f]: [u8; ENTRY_BYTES]| {
                    u64::from_be_bytes([0, 0, a, b, c, d, e, f])
                };
                self.pages.insert(number, bytes.as_chunks().0.iter().copied().map(entry).collect());
            }
            each(self.pages.get(&number)?);
        }
        Some(())
    }

    pub(super) fn tally(&self) -> Option<Tally> {
        let start = self.page_start(self.head.fences.len());
        unpack(&self.parts.read(&self.secret, TALLY, start, self.head.tally_bytes)?)
    }

    fn page_start(&self, number: usize) -> u64 {
        let entries = self.head.entries.min(number * PAGE_ENTRIES);
        self.pages_start + (entries * ENTRY_BYTES + number * TAG_BYTES) as u64
    }
}

impl Parts {
    /// Also returns the head, and where it ends.
    fn open(segment: &Segment, secret: &Secret) -> Option<(Self, Head, u64)> {
        let path = segment.index_path();
        let (file, mut start) = (File::open(&path).ok()?, [0; HEAD_START as usize]);
        file.read_exact_at(&mut start, 0).ok()?;
        let length = u32::from_le_bytes(start.strip_prefix(MAGIC)?.try_into().ok()?).into();
        let parts = Self { path, file, context: context(segment, segment.bytes()) };
        let head = unpack(&parts.read(secret, HEAD, HEAD_START, length)?)?;
        Some((parts, head, HEAD_START + length))
    }

    /// A file that is damaged is removed, and so made again.
    fn read(&self, secret: &Secret, number: u64, start: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; usize::try_from(length.min(MAX_PART_BYTES)).ok()?];
        let read = self.file.read_exact_at(&mut bytes, start).ok();
        let opened =
            read.and_then(|()| secret.cipher.decrypt_numbered(&self.context, number, bytes));
        if opened.is_none() {
            _ = fs::remove_file(&self.path);
        }
        opened
    }
}

/// A file that a crash cuts short does not open, so this does not sync.
pub(super) fn write(
    segment: &Segment,
    secret: &Secret,
    length: u64,
    Builder { blocks, entries, .. }: &Builder,
    tally: &Tally,
) -> io::Result<()> {
    let (context, path) = (context(segment, length), segment.index_path());
    let encrypt = |number, bytes| {
        secret.cipher.encrypt_numbered(&context, number, bytes).map_err(io::Error::other)
    };
    let tally = encrypt(TALLY, pack(tally)?)?;
    let head = Head {
        blocks: blocks.clone(),
        fences: entries.iter().step_by(PAGE_ENTRIES).copied().collect(),
        entries: entries.len(),
        tally_bytes: tally.len() as u64,
    };
    let head = encrypt(HEAD, pack(&head)?)?;
    // Whoever else writes it at the same time writes the same bytes.
    let draft = segment.index_draft_path();
    let mut out =
        BufWriter::new(state::private().write(true).create(true).truncate(false).open(&draft)?);
    out.write_all(&[MAGIC.as_slice(), &(head.len() as u32).to_le_bytes(), &head].concat())?;
    for (number, page) in (0..).zip(entries.chunks(PAGE_ENTRIES)) {
        let bytes = page.iter().flat_map(|entry| entry.to_be_bytes().into_iter().skip(2));
        out.write_all(&encrypt(number, bytes.collect())?)?;
    }
    out.write_all(&tally)?;
    out.into_inner().map_err(io::IntoInnerError::into_error)?;
    fs::rename(draft, &path)?;
    // Retention may have taken the segment meanwhile.
    if segment.file().exists() { Ok(()) } else { segment::remove(&path) }
}

fn context(segment: &Segment, length: u64) -> Vec<u8> {
    let name = segment.path.file_stem().unwrap_or_default().display();
    format!("index 1 {name} {length}").into_bytes()
}

fn pack(value: &impl Serialize) -> io::Result<Vec<u8>> {
    zstd::bulk::compress(&serde_json::to_vec(value)?, 1)
}

fn unpack<T: DeserializeOwned>(packed: &[u8]) -> Option<T> {
    serde_json::from_slice(&zstd::decode_all(packed).ok()?).ok()
}
