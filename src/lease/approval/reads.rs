//! The classes of resources that an owner has read lately, which policy sees when it publishes.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use moka::sync::Cache;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    lease::{Access, ListItem, Lists, Loss, Store, StoreError, Table},
    secret::Digest,
};

const MAX_CACHED_BYTES: u64 = 2 << 20;
const ENTRY_BYTES: usize = 256;
const IDLE_TIME: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct Read {
    class: String,
    until: UnixMs,
}

impl ListItem for Read {
    const TABLE: Table = Table::Reads;

    fn kept_until(&self) -> UnixMs {
        self.until
    }
}

/// Records and recalls which classes each owner has read.
pub(crate) struct Reads {
    lists: Lists,
    store: Arc<dyn Store>,
    /// The expiry of each stored read marker, by owner and class, to skip repeated writes.
    expiries: Cache<(Digest, String), UnixMs>,
}

impl Reads {
    pub(in crate::lease) fn new(lists: Lists, store: Arc<dyn Store>) -> Self {
        let weight = |(_, class): &(Digest, String), _: &UnixMs| (ENTRY_BYTES + class.len()) as u32;
        let expiries = Cache::builder().weigher(weight).max_capacity(MAX_CACHED_BYTES);
        Self { lists, store, expiries: expiries.time_to_idle(IDLE_TIME).build() }
    }

    /// Call this before the owner is shown anything of `access`. A class is stored for a tenth
    /// longer than `time`, so that most reads write nothing.
    pub(crate) async fn note(
        &self,
        owner: Digest,
        access: &Access,
        time: Duration,
    ) -> Result<(), StoreError> {
        let (needed, until) = (clock::after(time), clock::after(with_slack(time)));
        for class in access.parents().map(|(class, _)| class).collect::<BTreeSet<_>>() {
            let key = (owner, class.to_owned());
            if self.expiries.get(&key) < Some(needed) {
                let note = |list: &mut Vec<Read>| {
                    list.retain(|read| read.class != class);
                    list.push(Read { class: class.into(), until });
                };
                self.lists.update(Uuid::from_bytes(owner.0), note).await?;
                self.expiries.insert(key, until);
            }
        }
        Ok(())
    }

    /// Returns the classes that `owner` has read within `time`. While reads that the store has lost
    /// would still count, it returns `every` class.
    pub(crate) async fn recent(
        &self,
        owner: Digest,
        time: Duration,
        every: impl FnOnce() -> Vec<String>,
    ) -> Result<Vec<String>, StoreError> {
        // In this order, a loss that the reads show has been declared when it is looked for.
        let reads = self.lists.get::<Read>(Uuid::from_bytes(owner.0)).await?;
        let lost_at = Loss::last(&*self.store).await?;
        let mut classes: BTreeSet<_> = reads.into_iter().map(|read| read.class).collect();
        let span = clock::millis(with_slack(time));
        if lost_at.is_some_and(|at| clock::now() < at.saturating_add(span)) {
            classes.extend(every());
        }
        Ok(classes.into_iter().collect())
    }
}

fn with_slack(time: Duration) -> Duration {
    time + time / 10
}
