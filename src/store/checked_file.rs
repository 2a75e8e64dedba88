//! The embedded store's file, with a checksum in memory for each page.
//!
//! redb verifies the file when it opens it. From then on it trusts what it reads, and may panic on
//! a damaged page or give a wrong answer. Here such a read fails instead.

use std::{
    fs::File,
    io,
    ops::Bound,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend, backends::FileBackend};

const PAGE_BYTES: usize = 4096;
/// The checksum of a page that has been neither read nor written.
const UNKNOWN: u32 = 0;

#[derive(Debug)]
pub(super) struct CheckedFile {
    file: FileBackend,
    sums: Mutex<Vec<u32>>,
    is_damaged: Arc<AtomicBool>,
}

impl CheckedFile {
    /// It sets `is_damaged` when it finds a page that has changed behind its back.
    pub(super) fn new(file: File, is_damaged: Arc<AtomicBool>) -> Self {
        Self { file: FileBackend::new(file), sums: Mutex::default(), is_damaged }
    }

    /// Shows `visit` the stored checksum of each page that `bytes` touch, and theirs if they fill it.
    fn each_page(&self, offset: u64, bytes: &[u8], mut visit: impl FnMut(&mut u32, u32)) {
        let (first, skipped) = (offset as usize / PAGE_BYTES, offset as usize % PAGE_BYTES);
        let (whole, _) = if skipped == 0 { bytes.as_chunks() } else { Default::default() };
        let mut found = Vec::from_iter(whole.iter().map(checksum));
        found.resize((skipped + bytes.len()).div_ceil(PAGE_BYTES), UNKNOWN);
        let mut sums = self.sums.lock();
        let pages = sums.len().max(first + found.len());
        sums.resize(pages, UNKNOWN);
        sums.iter_mut().skip(first).zip(found).for_each(|(known, found)| visit(known, found));
    }
}

/// This guards against accidents only. Whoever can write the file can do worse.
fn checksum(page: &[u8; PAGE_BYTES]) -> u32 {
    let mut sum = 1u64;
    for word in page.as_chunks().0 {
        sum = (sum ^ u64::from_le_bytes(*word)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        sum ^= sum >> 32;
    }
    (sum as u32).max(UNKNOWN + 1)
}

macro_rules! pass_on {
    ($($method:ident($($name:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $method(&self, $($name: $type),*) -> Result<$output, BackendError> {
            self.file.$method($($name),*)
        }
    )*};
}

impl StorageBackend for CheckedFile {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file.read(offset, out)?;
        let mut has_changed = false;
        self.each_page(offset, out, |known, found| match *known {
            UNKNOWN => *known = found,
            _ => has_changed |= found != UNKNOWN && found != *known,
        });
        if has_changed {
            self.is_damaged.store(true, SeqCst);
            return Err(BackendError::Io(io::ErrorKind::InvalidData.into()));
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let written = self.file.write(offset, data);
        self.each_page(offset, data, |known, sum| {
            *known = if written.is_ok() { sum } else { UNKNOWN };
        });
        written
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.sums.lock().truncate(length as usize / PAGE_BYTES);
        self.file.set_len(length)
    }

    pass_on! {
        len() -> u64;
        sync_data() -> ();
        close() -> ();
        try_lock_range(start: Bound<u64>, end: Bound<u64>) -> bool;
        try_lock_shared_range(start: Bound<u64>, end: Bound<u64>) -> bool;
        lock_range(start: Bound<u64>, end: Bound<u64>) -> ();
        lock_shared_range(start: Bound<u64>, end: Bound<u64>) -> ();
        unlock_range(start: Bound<u64>, end: Bound<u64>) -> ();
        query_lock_range(start: Bound<u64>, end: Bound<u64>) -> bool;
    }
}
