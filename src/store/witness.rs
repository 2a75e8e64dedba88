//! A count of the writes whose loss would widen access: spent grants, answered rounds, recent reads
//! and parents. The store counts them too, so a store with a lower count has lost some.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    lease::{StoreError, Table},
    state,
};

/// A file beside the store, so that putting an older store back leaves it as it is.
pub(super) struct Witness {
    path: PathBuf,
    highest: AtomicU64,
    written: Mutex<Written>,
}

/// The names of its fields are a stored format.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Written {
    v: u32,
    writes: u64,
    on_redis: bool,
}

impl Witness {
    pub(super) fn covers(table: Table) -> bool {
        matches!(table, Table::Approvals | Table::Rounds | Table::Reads | Table::Parents)
    }

    pub(super) fn read(path: PathBuf) -> Result<Arc<Self>, String> {
        let written: Written = match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Written::default()),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        }
        .map_err(|error| format!("{}: {error}; restore it, or delete it", path.display()))?;
        Ok(Arc::new(Self { path, highest: written.writes.into(), written: written.into() }))
    }

    pub(super) fn count(&self) -> u64 {
        self.highest.load(SeqCst)
    }

    /// Whether what it has counted went to the other kind of store, and so is not in this one.
    pub(super) fn has_moved(&self, on_redis: bool) -> bool {
        let written = self.written.lock();
        written.writes > 0 && written.on_redis != on_redis
    }

    /// Returns whether `count` is new.
    pub(super) fn see(&self, count: u64) -> bool {
        self.highest.fetch_max(count, SeqCst) < count
    }

    /// Those who wait together share one write.
    pub(super) async fn save(self: &Arc<Self>, on_redis: bool) -> Result<(), StoreError> {
        let own = self.clone();
        let save = move || {
            let mut written = own.written.lock();
            let now = Written { v: 1, writes: own.count(), on_redis };
            if now.writes > 0 && now != *written {
                state::write_private(&own.path, &serde_json::to_string(&now)?)?;
                *written = now;
            }
            Ok(())
        };
        let saved = tokio::task::spawn_blocking(save).await.map_err(io::Error::other).flatten();
        saved.map_err(|error: io::Error| StoreError(format!("{}: {error}", self.path.display())))
    }
}
