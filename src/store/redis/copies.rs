//! One replica's copy of the revocation log and the keys, and putting it back.

use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{PAGE_LENGTH, link::Link, name, optional};
use crate::{
    client::BoxError,
    lease::{Store, Table},
    store::{Embedded, Logged},
};

const PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Copies {
    pub(super) disk: Embedded,
    /// Entries that the disk has yet to take.
    waiting: Mutex<Vec<Logged>>,
    added: Notify,
}

impl Copies {
    pub(super) fn new(disk: Embedded) -> Self {
        Self { disk, waiting: Mutex::default(), added: Notify::new() }
    }

    /// A revocation takes effect without waiting for this replica's disk.
    pub(super) fn add(&self, entries: &[Logged]) {
        if !entries.is_empty() {
            self.waiting.lock().extend_from_slice(entries);
            self.added.notify_one();
        }
    }

    pub(super) async fn write<Never>(&self) -> Never {
        loop {
            self.added.notified().await;
            let batch = self.waiting.lock().clone();
            let count = batch.len();
            if self.disk.keep(batch).await.is_ok() {
                self.waiting.lock().drain(..count);
            } else {
                self.added.notify_one();
                sleep(PAUSE).await;
            }
        }
    }

    /// Copies the keys that other replicas make. None is ever deleted, so their count tells.
    pub(super) async fn follow_keys<Never>(&self, link: &Link) -> Never {
        let mut known = 0;
        loop {
            let began = Instant::now();
            let copy = async {
                let count: u64 = link.call("count_shelf", Table::Keys.as_str()).await?;
                if count != known {
                    for (key, value) in link.table(Table::Keys).await? {
                        if self.disk.get(Table::Keys, &key).await?.is_none() {
                            self.disk.put(Table::Keys, &key, value, None).await?;
                        }
                    }
                }
                Ok::<_, BoxError>(count)
            };
            known = copy.await.unwrap_or(known);
            sleep(PAUSE + began.elapsed()).await;
        }
    }

    /// Returns how many entries of the log Redis lacked.
    pub(super) async fn put_back(&self, link: &Link) -> Result<u64, BoxError> {
        // These first, since they move to the disk.
        let (mut entries, mut restored) = (self.waiting.lock().clone(), 0);
        entries.extend(self.disk.logged()?);
        for page in entries.chunks(PAGE_LENGTH) {
            let page: Vec<_> =
                page.iter().map(|l| (l.number, optional(l.expires_at), &l.entry)).collect();
            restored += link.call::<u64>("restore", page).await?;
        }
        // These never change, and a key ends only by an entry of the log.
        for table in [Table::Keys, Table::Destinations] {
            for page in self.disk.all(table).await?.chunks(PAGE_LENGTH) {
                let put = |(key, value): &(String, String)| {
                    link.call::<()>("put", (name(table, key), value.clone(), ""))
                };
                try_join_all(page.iter().map(put)).await?;
            }
        }
        Ok(restored)
    }
}
