//! The policy sets that are in force or that receipts name, encrypted, each under its hash.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    config::FileError,
    secret::{Digest, Secret},
    state,
};

/// A set stays for this long after it was in force, since its last receipts may be on their way.
const GRACE: Duration = Duration::from_secs(10);

pub(crate) struct Archive {
    folder: PathBuf,
    secret: Arc<Secret>,
}

/// While this lives, its lock on the set's file keeps every process from removing that.
pub(crate) struct Archived {
    pub(crate) hash: Digest,
    file: File,
}

impl Archive {
    pub(crate) fn new(receipts: &Path, secret: Arc<Secret>) -> Self {
        Self { folder: receipts.join("policies"), secret }
    }

    pub(crate) fn keep(&self, sources: &impl Serialize) -> Result<Archived, FileError> {
        let fault = |error: &dyn ToString| FileError::new(&self.folder, error.to_string());
        let text = serde_json::to_vec(sources).map_err(|error| fault(&error))?;
        let hash = self.secret.digest("policy", &[&text]);
        drop(text);
        if let Ok(archived) = self.lock(hash) {
            return Ok(archived);
        }
        let encrypted =
            self.secret.cipher.encrypt(&hash.0, sources).map_err(|error| fault(&error))?;
        state::create_folder(&self.folder)
            .and_then(|()| state::write_private(&self.path(hash), &encrypted))
            .and_then(|()| self.lock(hash))
            .map_err(|error| fault(&error))
    }

    pub(crate) fn find<T: DeserializeOwned>(&self, hash: Digest) -> Option<T> {
        self.secret.cipher.decrypt(&hash.0, &fs::read_to_string(self.path(hash)).ok()?)
    }

    /// Removes each set that is neither needed nor in force. What fails is left for the next time.
    pub(crate) fn remove_unless(&self, is_needed: impl Fn(Digest) -> bool) {
        for path in fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|own| own.path())
        {
            let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".sealed"));
            let hash = name.and_then(|name| hex::FromHex::from_hex(name).ok()).map(Digest);
            if hash.is_some_and(|hash| !is_needed(hash)) {
                _ = remove_if_unused(&path);
            }
        }
    }

    fn lock(&self, hash: Digest) -> io::Result<Archived> {
        let file = File::open(self.path(hash))?;
        // Where files cannot be locked, none is removed either.
        _ = file.lock_shared();
        if file.metadata()?.nlink() == 0 {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Archived { hash, file })
    }

    fn path(&self, hash: Digest) -> PathBuf {
        self.folder.join(format!("{hash}.sealed"))
    }
}

impl Drop for Archived {
    fn drop(&mut self) {
        _ = self.file.set_modified(SystemTime::now());
    }
}

fn remove_if_unused(path: &Path) -> io::Result<()> {
    // NFS gives an exclusive lock only on a file that is open for writing.
    let file = File::options().write(true).open(path)?;
    file.try_lock()?;
    if file.metadata()?.modified()?.elapsed().is_ok_and(|age| age >= GRACE) {
        fs::remove_file(path)?;
    }
    Ok(())
}
