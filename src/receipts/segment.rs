//! The files of a segment: its lines, plain or compressed, the key that opens its questions, and the
//! record of what it uses.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::compressed;
use crate::{
    clock::{self, UnixMs},
    secret::{Cipher, Secret},
    state,
};

/// The longest question, encrypted, with the hashes of its resources, takes under 2 MiB, and the items
/// of a list little over 4 MiB.
pub(super) const MAX_LINE_BYTES: u64 = 8 << 20;
const BUFFER_BYTES: usize = 1 << 16;
const KEY_CONTEXT: &[u8] = b"segment key";

#[derive(Clone)]
pub(super) struct Segment {
    /// The plain file, also once a compressed one has taken its place.
    pub(super) path: PathBuf,
    pub(super) first: u64,
}

/// The lines of a segment, however they are stored.
pub(super) trait Text: BufRead + Seek {}

impl<T: BufRead + Seek> Text for T {}

impl Segment {
    pub(super) fn new(folder: &Path, replica: &str, first: u64) -> Self {
        Self { path: folder.join(format!("{replica}-{first:012}.jsonl")), first }
    }

    /// The segments in `folder`, by replica and in order.
    pub(super) fn list(folder: &Path) -> io::Result<BTreeMap<String, Vec<Self>>> {
        let mut names = BTreeSet::new();
        // One pass can miss both files of a segment that is being compressed.
        for entry in fs::read_dir(folder)?.chain(fs::read_dir(folder)?) {
            let Ok(name) = entry?.file_name().into_string() else { continue };
            names.insert(name.strip_suffix(".zst").unwrap_or(&name).to_owned());
        }
        let mut chains = BTreeMap::<_, Vec<Self>>::new();
        for name in &names {
            let stem = name.strip_suffix(".jsonl");
            if let Some((replica, first)) = stem.and_then(|stem| stem.rsplit_once('-'))
                && let Ok(first) = first.parse()
            {
                let segment = Self { path: folder.join(name), first };
                chains.entry(replica.to_owned()).or_default().push(segment);
            }
        }
        chains.values_mut().for_each(|chain| chain.sort_by_key(|segment| segment.first));
        Ok(chains)
    }

    /// The file that holds its lines now. A crash can leave both, and then the plain one counts.
    pub(super) fn file(&self) -> PathBuf {
        if self.path.exists() { self.path.clone() } else { self.compressed_path() }
    }

    pub(super) fn text(&self) -> io::Result<Box<dyn Text>> {
        Ok(match self.open_plain()? {
            Some(plain) => Box::new(plain),
            None => Box::new(compressed::Reader::new(File::open(self.compressed_path())?)?),
        })
    }

    /// Calls `each` with every whole line and its number. Returns whether part of a line follows,
    /// as a crash leaves it.
    pub(super) fn read(&self, mut each: impl FnMut(usize, &[u8])) -> io::Result<bool> {
        let mut reader: Box<dyn BufRead> = match self.open_plain()? {
            Some(plain) => Box::new(plain),
            None => {
                let text = zstd::Decoder::new(File::open(self.compressed_path())?)?;
                Box::new(BufReader::with_capacity(BUFFER_BYTES, text))
            }
        };
        let mut line = Vec::new();
        for number in 1.. {
            line.clear();
            if (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64
                == MAX_LINE_BYTES
            {
                // No receipt is this long. Its start stands for it, and reads as none.
                reader.skip_until(b'\n')?;
                line.push(b'\n');
            }
            let Some(whole) = line.strip_suffix(b"\n") else { break };
            each(number, whole);
        }
        Ok(!line.is_empty())
    }

    /// The time of its first line.
    pub(super) fn began(&self) -> Option<UnixMs> {
        let mut first = String::new();
        self.text().ok()?.take(4096).read_line(&mut first).ok()?;
        clock::parse(first.parse::<Value>().ok()?.get("time")?.as_str()?)
    }

    /// Replaces the plain file, unless `goes_on` says no in between. The plain file is removed only
    /// once the other is on disk. Returns that one's size.
    pub(super) fn compress(&self, goes_on: impl Fn() -> bool) -> io::Result<u64> {
        let (plain, draft) = (File::open(&self.path)?, self.draft_path());
        let written = plain.metadata()?.modified()?;
        let write = || {
            let mut file = state::private().write(true).create(true).truncate(true).open(&draft)?;
            compressed::compress(plain, &mut file, goes_on)?;
            // Retention goes by this time.
            file.set_modified(written)?;
            file.sync_all()?;
            fs::rename(&draft, self.compressed_path())?;
            Ok(file.metadata()?.len())
        };
        let bytes = write().inspect_err(|_: &io::Error| _ = remove(&draft))?;
        self.path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())?;
        remove(&self.path).map(|()| bytes)
    }

    /// Makes the segment's own random key, and stores it wrapped by the secret.
    pub(super) fn create_key(&self, secret: &Secret) -> io::Result<Cipher> {
        let key: [u8; 32] = rand::random();
        let wrapped = secret.cipher.encrypt(KEY_CONTEXT, &key).map_err(io::Error::other)?;
        state::write_private(&self.key_path(), &wrapped)?;
        Cipher::new(&key).map_err(io::Error::other)
    }

    /// `None` once the key has been deleted, which erases the questions.
    pub(super) fn key(&self, secret: &Secret) -> Option<Cipher> {
        let wrapped = fs::read_to_string(self.key_path()).ok()?;
        Cipher::new(&secret.cipher.decrypt(KEY_CONTEXT, &wrapped)?).ok()
    }

    pub(super) fn erase_key(&self) -> io::Result<()> {
        remove(&self.key_path())
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        let beside =
            [self.key_path(), self.draft_path(), self.usage_path(), self.index_draft_path()];
        // A search may store the index anew until the lines are gone.
        let last =
            [self.index_path(), self.compressed_path(), self.path.clone(), self.index_path()];
        beside.iter().chain(&last).try_for_each(|file| remove(file))
    }

    /// The size of its lines, before any compression.
    pub(super) fn bytes(&self) -> u64 {
        self.text().and_then(|mut text| text.seek(SeekFrom::End(0))).unwrap_or(0)
    }

    pub(super) fn usage_path(&self) -> PathBuf {
        self.path.with_extension("usage")
    }

    pub(super) fn index_path(&self) -> PathBuf {
        self.path.with_extension("index")
    }

    pub(super) fn index_draft_path(&self) -> PathBuf {
        self.path.with_extension("index.part")
    }

    fn open_plain(&self) -> io::Result<Option<BufReader<File>>> {
        match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => Ok(Some(BufReader::with_capacity(BUFFER_BYTES, file?))),
        }
    }

    fn compressed_path(&self) -> PathBuf {
        self.path.with_extension("jsonl.zst")
    }

    fn draft_path(&self) -> PathBuf {
        self.path.with_extension("part")
    }

    fn key_path(&self) -> PathBuf {
        self.path.with_extension("key")
    }
}

pub(super) fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}
