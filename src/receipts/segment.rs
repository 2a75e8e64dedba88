//! The files of a chain: `REPLICA-SEQ.jsonl`, and beside each the key that opens its questions.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use crate::{
    secret::{Cipher, Secret},
    state,
};

/// The longest question, encrypted, with the hashes of its resources, takes under 2 MiB.
pub(super) const MAX_LINE_BYTES: u64 = 8 << 20;
const KEY_CONTEXT: &[u8] = b"segment key";

#[derive(Clone)]
pub(super) struct Segment {
    pub(super) path: PathBuf,
    pub(super) first: u64,
}

impl Segment {
    pub(super) fn new(folder: &Path, replica: &str, first: u64) -> Self {
        Self { path: folder.join(format!("{replica}-{first:012}.jsonl")), first }
    }

    /// The segments in `folder`, by replica and in order.
    pub(super) fn list(folder: &Path) -> io::Result<BTreeMap<String, Vec<Self>>> {
        let mut chains = BTreeMap::<_, Vec<Self>>::new();
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jsonl"));
            if let Some((replica, first)) = name.and_then(|name| name.rsplit_once('-'))
                && let Ok(first) = first.parse()
            {
                chains.entry(replica.to_owned()).or_default().push(Self { path, first });
            }
        }
        chains.values_mut().for_each(|chain| chain.sort_by_key(|segment| segment.first));
        Ok(chains)
    }

    /// Calls `each` with every whole line and its number. Returns whether part of a line follows,
    /// as a crash leaves it.
    pub(super) fn read(&self, mut each: impl FnMut(usize, &[u8])) -> io::Result<bool> {
        let (mut reader, mut line) =
            (BufReader::with_capacity(1 << 16, File::open(&self.path)?), Vec::new());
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
        self.erase_key().and_then(|()| remove(&self.path))
    }

    pub(super) fn bytes(&self) -> u64 {
        fs::metadata(&self.path).map_or(0, |metadata| metadata.len())
    }

    fn key_path(&self) -> PathBuf {
        self.path.with_extension("key")
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}
