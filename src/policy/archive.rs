//! Every policy set that was ever in force, encrypted, under the hash that receipts name it by.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    config::FileError,
    secret::{Digest, Secret},
    state,
};

pub(crate) struct Archive {
    folder: PathBuf,
    secret: Arc<Secret>,
}

impl Archive {
    pub(crate) fn new(receipts: &Path, secret: Arc<Secret>) -> Self {
        Self { folder: receipts.join("policies"), secret }
    }

    pub(crate) fn keep(&self, sources: &impl Serialize) -> Result<Digest, FileError> {
        let fault = |error: &dyn ToString| FileError::new(&self.folder, error.to_string());
        let text = serde_json::to_vec(sources).map_err(|error| fault(&error))?;
        let hash = self.secret.digest("policy", &[&text]);
        if !self.path(hash).exists() {
            let encrypted =
                self.secret.cipher.encrypt(&hash.0, sources).map_err(|error| fault(&error))?;
            state::create_folder(&self.folder)
                .and_then(|()| state::write_private(&self.path(hash), &encrypted))
                .map_err(|error| fault(&error))?;
        }
        Ok(hash)
    }

    pub(crate) fn find<T: DeserializeOwned>(&self, hash: Digest) -> Option<T> {
        self.secret.cipher.decrypt(&hash.0, &fs::read_to_string(self.path(hash)).ok()?)
    }

    fn path(&self, hash: Digest) -> PathBuf {
        self.folder.join(format!("{hash}.sealed"))
    }
}
