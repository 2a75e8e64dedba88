//! A copy of the embedded store as JSON, and putting one back.

use std::collections::HashSet;

use redb::{ReadTransaction, WriteTransaction};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Logged,
    tables::{self, Failure, TableRow},
};
use crate::{
    clock::{self, UnixMs},
    lease::{StoredTask, Table},
};

const FORMAT: u64 = 1;

/// A copy of the embedded store. Its values are encrypted as they are in the store.
// The names of its fields are a stored format.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Backup {
    /// The version of the backup's format.
    leasegate_backup: u64,
    /// When the backup was taken, in milliseconds since 1970.
    pub(crate) taken_at: UnixMs,
    key_id: String,
    store_id: String,
    log_number: u64,
    #[schemars(with = "Vec<serde_json::Value>")]
    log: Vec<Logged>,
    #[schemars(with = "Vec<serde_json::Value>")]
    tasks: Vec<StoredTask>,
    #[schemars(with = "Vec<serde_json::Value>")]
    shelves: Vec<TableRow>,
}

impl Backup {
    pub(crate) fn format_of(bytes: &[u8]) -> Option<u64> {
        #[derive(Deserialize)]
        struct Head {
            leasegate_backup: u64,
        }
        serde_json::from_slice::<Head>(bytes).ok().map(|head| head.leasegate_backup)
    }

    pub(crate) fn read(bytes: &[u8], key_id: &str) -> Result<Self, &'static str> {
        let damaged = "the file is not a complete backup; `leasegate backup` writes one";
        if Self::format_of(bytes).ok_or(damaged)? != FORMAT {
            return Err(
                "the backup has a newer format; use the version of leasegate that wrote it",
            );
        }
        let backup = Some(serde_json::from_slice::<Self>(bytes).or(Err(damaged))?);
        backup.filter(|backup| backup.key_id == key_id).ok_or(super::OTHER_SECRET)
    }

    pub(super) fn take(t: &ReadTransaction) -> Result<Self, Failure> {
        Ok(Self {
            leasegate_backup: FORMAT,
            taken_at: clock::now(),
            key_id: tables::meta(t, "key_id")?,
            store_id: tables::meta(t, "store_id")?,
            log_number: tables::log_after(t, u64::MAX, 1)?.1,
            log: tables::logged(t)?,
            tasks: tables::tasks(t, None, None, usize::MAX)?,
            shelves: tables::shelved(t)?,
        })
    }

    pub(super) fn is_origin_of(&self, t: &ReadTransaction) -> Result<bool, Failure> {
        let same = tables::meta(t, "store_id")? == self.store_id;
        Ok(same && tables::log_after(t, u64::MAX, 1)?.1 >= self.log_number)
    }

    /// Replaces what is stored `now`, apart from its tasks and all that took authority away since.
    /// Returns how many later entries of the log it kept.
    pub(super) fn put_back(self, t: &WriteTransaction, now: Self) -> Result<usize, Failure> {
        tables::clear(t, &self.store_id, self.log_number.max(now.log_number))?;
        tables::keep(t, &self.log)?;
        let known: HashSet<_> = self.log.iter().map(|logged| &logged.entry).collect();
        let later: Vec<_> =
            now.log.iter().filter(|logged| !known.contains(&logged.entry)).collect();
        later.iter().try_for_each(|logged| tables::append(t, &logged.entry, logged.expires_at))?;

        // A later task may still run, and must stay watched. Its server's id retires an earlier one.
        let known: HashSet<_> = now.tasks.iter().map(|task| task.id).collect();
        for task in self.tasks.into_iter().filter(|task| !known.contains(&task.id)).chain(now.tasks)
        {
            tables::insert_task(t, task)?;
        }
        // The receipts are not restored, a server may have given a handle to someone else, and what
        // was spent or read since stays so.
        use Table::*;
        let later_wins = [
            Heads,
            Notes,
            Handles,
            Callers,
            Approvals,
            Rounds,
            Reads,
            Parents,
            Losses,
            Drains,
            Holders,
            Destinations,
            KeyUses,
        ];
        let later_wins = later_wins.map(Table::as_str);
        let stays = |value: &TableRow| later_wins.contains(&&*value.table);
        // The backup's last uses would make keys that were used since look idle.
        let earlier = self.shelves.into_iter().filter(|value| value.table != KeyUses.as_str());
        let shelves = earlier.chain(now.shelves.into_iter().filter(stays));
        for TableRow { table, key, expires_at, value } in shelves {
            tables::put(t, &table, &key, &value, expires_at)?;
        }
        Ok(later.len())
    }
}
