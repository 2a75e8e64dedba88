//! Telling whether Redis has lost records whose absence would widen access.

use tokio::sync::Notify;

use super::{link::Link, name};
use crate::{
    client::BoxError,
    lease::{Loss, Store, Table},
    store::Embedded,
};

/// Keeps the witness of the embedded store `disk` in step with Redis's count.
#[derive(Default)]
pub(super) struct Guard {
    has_risen: Notify,
}

impl Guard {
    /// Declares a loss if Redis's count is below the witness's, or if Redis was found empty by
    /// a replica that knew it before.
    pub(super) async fn join(&self, link: &Link, disk: &Embedded) -> Result<(), BoxError> {
        let earlier = disk.get(Table::Notes, "generation").await?;
        let is_back = earlier.as_ref().is_some_and(|earlier| earlier != link.generation());
        // The embedded store's reads do not move to Redis.
        let has_moved = disk.witness.has_moved(true)
            || (earlier.is_none() && !disk.all(Table::Reads).await?.is_empty());
        let loss = (name(Table::Losses, Loss::KEY), Loss::now());
        let arguments = (disk.witness.count(), has_moved, is_back, loss);
        let (count, is_lost): (u64, bool) = link.call("check_guarded", arguments).await?;
        if is_lost {
            tracing::warn!(
                "Redis has lost records; to be safe, its approvals count as used, and every caller \
                 is assumed to have read every resource class"
            );
        }
        disk.witness.see(count);
        self.has_risen.notify_one();
        Ok(())
    }

    /// A count that another replica has raised goes to the disk without holding up the beat.
    pub(super) fn saw(&self, count: u64, disk: &Embedded) {
        if disk.witness.see(count) {
            self.has_risen.notify_one();
        }
    }

    pub(super) async fn write<Never>(&self, disk: &Embedded) -> Never {
        loop {
            self.has_risen.notified().await;
            // The next count supersedes this one.
            _ = disk.witness.save(true).await;
        }
    }
}
