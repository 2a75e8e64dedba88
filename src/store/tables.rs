//! The layout of the embedded store, and each operation on it within one transaction.

use std::collections::{HashMap, HashSet};

use redb::{
    Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction,
};
use uuid::Uuid;

use super::{Logged, charges};
use crate::{
    clock::{self, UnixMs},
    lease::{Change, Run, StoredTask, Table, TaskState},
    secret::{Digest, random_token, sha256},
};

pub(super) type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The version of this layout and of the values in it.
const FORMAT: &str = "1";

/// `format`, `key_id`, and the `store_id` by which a backup knows its store.
const META: TableDefinition<&str, &str> = TableDefinition::new("meta");
/// The highest number given out in the log, which outlives its entry.
const LOG_NUMBER: TableDefinition<(), u64> = TableDefinition::new("log_number");
/// The last commit's. A restore leaves it as it is.
const FENCING_NUMBER: TableDefinition<(), u64> = TableDefinition::new("fencing_number");
/// What the witness counts. A restore leaves it as it is.
const GUARDED_WRITES: TableDefinition<(), u64> = TableDefinition::new("guarded_writes");
const LOG: TableDefinition<u64, &str> = TableDefinition::new("log");
const LOG_EXPIRY: TableDefinition<(UnixMs, u64), ()> = TableDefinition::new("log_expiry");
/// A [`StoredTask`] as JSON.
const TASKS: TableDefinition<u128, &[u8]> = TableDefinition::new("tasks");
const TASK_TAGS: TableDefinition<(u128, u128), ()> = TableDefinition::new("task_tags");
const TASKS_DUE: TableDefinition<(UnixMs, u128), ()> = TableDefinition::new("tasks_due");
const TASK_COUNTS: TableDefinition<u128, u64> = TableDefinition::new("task_counts");
/// The expiry and the value of each record, by table and key. The names in quotes are a stored
/// format.
const RECORDS: TableDefinition<(&str, &str), (UnixMs, &str)> = TableDefinition::new("shelves");
const RECORD_EXPIRY: TableDefinition<(UnixMs, &str, &str), ()> =
    TableDefinition::new("shelf_expiry");

/// The names of its fields are a stored format.
#[derive(serde::Serialize, serde::Deserialize)]
pub(super) struct TableRow {
    #[serde(rename = "shelf")]
    pub(super) table: String,
    pub(super) key: String,
    pub(super) expires_at: Option<UnixMs>,
    pub(super) value: String,
}

/// Creates what is missing, checks format and secret, and returns the log's number.
pub(super) fn prepare(database: &Database, key_id: &str) -> Result<u64, Failure> {
    let t = database.begin_write()?;
    let claim = |key: &str, ours: &str| -> Result<String, Failure> {
        let mut meta = t.open_table(META)?;
        let theirs = meta.get(key)?.map_or(ours.to_owned(), |value| value.value().to_owned());
        meta.insert(key, theirs.as_str())?;
        Ok(theirs)
    };
    let format = claim("format", FORMAT)?;
    if format != FORMAT {
        return Err(format!(
            "the store has format {format}; use the newer version of leasegate that wrote it"
        )
        .into());
    }
    if claim("key_id", key_id)? != key_id {
        return Err(super::OTHER_SECRET.into());
    }
    claim("store_id", &random_token())?;
    t.open_table(GUARDED_WRITES)?;
    t.open_table(LOG)?;
    t.open_table(LOG_EXPIRY)?;
    t.open_table(TASKS)?;
    t.open_table(TASK_TAGS)?;
    t.open_table(TASKS_DUE)?;
    t.open_table(TASK_COUNTS)?;
    t.open_table(RECORDS)?;
    t.open_table(RECORD_EXPIRY)?;
    charges::prepare(&t)?;
    let number = log_number(&t)?;
    t.commit()?;
    Ok(number)
}

pub(super) fn meta(t: &ReadTransaction, key: &str) -> Result<String, Failure> {
    Ok(t.open_table(META)?.get(key)?.map(|value| value.value().to_owned()).unwrap_or_default())
}

/// Empties the store, whose log then goes on from `log_number`.
pub(super) fn clear(t: &WriteTransaction, store_id: &str, log_number: u64) -> Result<(), Failure> {
    t.open_table(META)?.insert("store_id", store_id)?;
    t.open_table(LOG_NUMBER)?.insert((), log_number)?;
    t.open_table(LOG)?.retain(|_, _| false)?;
    t.open_table(LOG_EXPIRY)?.retain(|_, _| false)?;
    t.open_table(TASKS)?.retain(|_, _| false)?;
    t.open_table(TASK_TAGS)?.retain(|_, _| false)?;
    t.open_table(TASKS_DUE)?.retain(|_, _| false)?;
    t.open_table(TASK_COUNTS)?.retain(|_, _| false)?;
    t.open_table(RECORDS)?.retain(|_, _| false)?;
    Ok(t.open_table(RECORD_EXPIRY)?.retain(|_, _| false)?)
}

pub(super) fn log_number(t: &WriteTransaction) -> Result<u64, Failure> {
    Ok(t.open_table(LOG_NUMBER)?.get(())?.map_or(0, |number| number.value()))
}

pub(super) fn guarded_writes(t: &ReadTransaction) -> Result<u64, Failure> {
    Ok(t.open_table(GUARDED_WRITES)?.get(())?.map_or(0, |count| count.value()))
}

/// Raises the count by one, and to `at_least`.
pub(super) fn count_guarded(t: &WriteTransaction, at_least: u64) -> Result<u64, Failure> {
    let mut table = t.open_table(GUARDED_WRITES)?;
    let count = table.get(())?.map_or(0, |count| count.value()).saturating_add(1).max(at_least);
    table.insert((), count)?;
    Ok(count)
}

pub(super) fn run(t: &ReadTransaction, executions: &[Uuid]) -> Result<Run, Failure> {
    run_in(&t.open_table(TASKS)?, &t.open_table(RECORDS)?, executions)
}

/// Numbers keep up with the clock, so that they go on rising in another store.
pub(super) fn commit(t: &WriteTransaction, executions: &[Uuid]) -> Result<(u64, Run), Failure> {
    let mut run = run_in(&t.open_table(TASKS)?, &t.open_table(RECORDS)?, executions)?;
    if let Run::Running(number) = &mut run {
        let mut table = t.open_table(FENCING_NUMBER)?;
        let last = table.get(())?.map_or(0, |last| last.value());
        table.insert((), *number.insert((last + 1).max(clock::now() * 1000)))?;
    }
    Ok((log_number(t)?, run))
}

pub(super) fn append(
    t: &WriteTransaction,
    entry: &str,
    expires_at: Option<UnixMs>,
) -> Result<(), Failure> {
    let number = log_number(t)? + 1;
    t.open_table(LOG_NUMBER)?.insert((), number)?;
    t.open_table(LOG)?.insert(number, entry)?;
    if let Some(expires_at) = expires_at {
        t.open_table(LOG_EXPIRY)?.insert((expires_at, number), ())?;
    }
    Ok(())
}

pub(super) fn log_after(
    t: &ReadTransaction,
    number: u64,
    limit: usize,
) -> Result<(Vec<(u64, String)>, u64), Failure> {
    let mut entries = Vec::new();
    for row in t.open_table(LOG)?.range(number.saturating_add(1)..)? {
        let (number, entry) = row?;
        entries.push((number.value(), entry.value().to_owned()));
        if entries.len() == limit {
            return Ok((entries, number.value()));
        }
    }
    Ok((entries, t.open_table(LOG_NUMBER)?.get(())?.map_or(0, |number| number.value())))
}

/// Removes each entry of the log that repeats an earlier one, which changes nothing that the log
/// says. Release 0.1.0 logged revocations many times over when they came at once. Returns how many
/// it removed.
pub(super) fn remove_repeats(database: &Database) -> Result<usize, Failure> {
    let (mut seen, mut repeats) = (HashSet::new(), Vec::new());
    for row in database.begin_read()?.open_table(LOG)?.range(0..)? {
        let (number, entry) = row?;
        let hash = sha256(entry.value().as_bytes()).first_chunk::<16>().copied();
        if !seen.insert(hash) {
            repeats.push(number.value());
        }
    }
    if !repeats.is_empty() {
        let t = database.begin_write()?;
        let mut log = t.open_table(LOG)?;
        repeats.iter().try_for_each(|number| log.remove(number).map(drop))?;
        drop(log);
        t.commit()?;
    }
    Ok(repeats.len())
}

/// Two logs from before they were shared have the same numbers. This much higher is above both, and
/// below Redis's own.
const STRIDE: u64 = 1 << 40;

/// Adds entries under the numbers that another store gave them.
pub(super) fn keep(t: &WriteTransaction, entries: &[Logged]) -> Result<(), Failure> {
    let (mut log, mut expiry) = (t.open_table(LOG)?, t.open_table(LOG_EXPIRY)?);
    let mut highest = log_number(t)?;
    for Logged { number, expires_at, entry } in entries {
        let mut number = *number;
        while log.get(number)?.is_some_and(|other| other.value() != entry) {
            number = number.checked_add(STRIDE).ok_or("the log has no number left")?;
        }
        log.insert(number, entry.as_str())?;
        if let Some(expires_at) = expires_at {
            expiry.insert((*expires_at, number), ())?;
        }
        highest = highest.max(number);
    }
    t.open_table(LOG_NUMBER)?.insert((), highest)?;
    Ok(())
}

pub(super) fn logged(t: &ReadTransaction) -> Result<Vec<Logged>, Failure> {
    let mut expiries = HashMap::new();
    for row in t.open_table(LOG_EXPIRY)?.range(..=(UnixMs::MAX, u64::MAX))? {
        let (expires_at, number) = row?.0.value();
        expiries.insert(number, expires_at);
    }
    let logged = |(number, entry)| Logged { number, expires_at: expiries.remove(&number), entry };
    Ok(log_after(t, 0, usize::MAX)?.0.into_iter().map(logged).collect())
}

pub(super) fn insert_task(
    t: &WriteTransaction,
    task: StoredTask,
) -> Result<(TaskState, u64), Failure> {
    let id = task.id.as_u128();
    let known = read_task(&t.open_table(TASKS)?, id)?;
    if let Some(known) = known {
        return Ok((known.state, add_to_count(t, known.owner, 0)?));
    }
    let reissued = tagged(&t.open_table(TASK_TAGS)?, task.server_key, 0, usize::MAX)?;
    reissued.into_iter().try_for_each(|old| remove_task(t, old))?;
    t.open_table(TASKS)?.insert(id, serde_json::to_vec(&task)?.as_slice())?;
    t.open_table(TASKS_DUE)?.insert((task.state.due_at(), id), ())?;
    let mut tags = t.open_table(TASK_TAGS)?;
    for tag in all_tags(&task) {
        tags.insert((tag, id), ())?;
    }
    Ok((task.state, add_to_count(t, task.owner, 1)?))
}

pub(super) fn change_task(
    t: &WriteTransaction,
    id: Uuid,
    change: Change,
) -> Result<Option<TaskState>, Failure> {
    let (id, mut tasks, mut due) = (id.as_u128(), t.open_table(TASKS)?, t.open_table(TASKS_DUE)?);
    let Some(mut task) = read_task(&tasks, id)? else { return Ok(None) };
    due.remove((task.state.due_at(), id))?;
    task.state.apply(change);
    due.insert((task.state.due_at(), id), ())?;
    tasks.insert(id, serde_json::to_vec(&task)?.as_slice())?;
    Ok(Some(task.state))
}

pub(super) fn remove_task(t: &WriteTransaction, id: u128) -> Result<(), Failure> {
    let (mut tasks, mut tags) = (t.open_table(TASKS)?, t.open_table(TASK_TAGS)?);
    let Some(row) = tasks.remove(id)? else { return Ok(()) };
    let Ok(task) = serde_json::from_slice::<StoredTask>(row.value()) else {
        // What a damaged row was filed under is found only by looking at everything.
        t.open_table(TASKS_DUE)?.retain(|(_, own), ()| own != id)?;
        for row in tags.extract_if(.., |(_, own), ()| own == id)? {
            add_to_count(t, Digest(row?.0.value().0.to_be_bytes()), -1)?;
        }
        return Ok(());
    };
    t.open_table(TASKS_DUE)?.remove((task.state.due_at(), id))?;
    for tag in all_tags(&task) {
        tags.remove((tag, id))?;
    }
    add_to_count(t, task.owner, -1).map(drop)
}

pub(super) fn task(t: &ReadTransaction, id: Uuid) -> Result<Option<StoredTask>, Failure> {
    read_task(&t.open_table(TASKS)?, id.as_u128())
}

pub(super) fn tasks(
    t: &ReadTransaction,
    tag: Option<Digest>,
    after: Option<Uuid>,
    limit: usize,
) -> Result<Vec<StoredTask>, Failure> {
    let from = after.map_or(0, |id| id.as_u128().saturating_add(1));
    match tag {
        Some(tag) => read_tasks(t, tagged(&t.open_table(TASK_TAGS)?, tag, from, limit)?),
        None => {
            let tasks = t.open_table(TASKS)?;
            let rows = tasks.range(from..)?.take(limit);
            rows.map(|row| Ok(row.map(|(id, row)| parse_task(id.value(), row.value()))?)).collect()
        }
    }
}

pub(super) fn tasks_before(
    t: &ReadTransaction,
    tag: Option<Digest>,
    before: Option<Uuid>,
    limit: usize,
) -> Result<Vec<StoredTask>, Failure> {
    let end = before.map_or(u128::MAX, |id| id.as_u128());
    let ids: Result<_, Failure> = match tag.map(number) {
        Some(tag) => {
            let tags = t.open_table(TASK_TAGS)?;
            tags.range((tag, 0)..(tag, end))?
                .rev()
                .take(limit)
                .map(|row| Ok(row?.0.value().1))
                .collect()
        }
        None => {
            let tasks = t.open_table(TASKS)?;
            tasks.range(..end)?.rev().take(limit).map(|row| Ok(row?.0.value())).collect()
        }
    };
    read_tasks(t, ids?)
}

pub(super) fn count_tasks(t: &ReadTransaction, owner: Digest) -> Result<u64, Failure> {
    Ok(t.open_table(TASK_COUNTS)?.get(number(owner))?.map_or(0, |count| count.value()))
}

pub(super) fn due_tasks(
    t: &ReadTransaction,
    now: UnixMs,
    limit: usize,
) -> Result<Vec<StoredTask>, Failure> {
    let due = t.open_table(TASKS_DUE)?;
    let ids = due.range(..=(now, u128::MAX))?.take(limit).map(|row| Ok(row?.0.value().1));
    read_tasks(t, ids.collect::<Result<_, Failure>>()?)
}

pub(super) fn put(
    t: &WriteTransaction,
    table: &str,
    key: &str,
    value: &str,
    expires_at: Option<UnixMs>,
) -> Result<(), Failure> {
    let (mut records, mut expiry) = (t.open_table(RECORDS)?, t.open_table(RECORD_EXPIRY)?);
    if let Some(old) = records.insert((table, key), (expires_at.unwrap_or(UnixMs::MAX), value))? {
        expiry.remove((old.value().0, table, key))?;
    }
    if let Some(expires_at) = expires_at {
        expiry.insert((expires_at, table, key), ())?;
    }
    Ok(())
}

pub(super) fn has(
    t: &WriteTransaction,
    table: &str,
    key: &str,
    value: Option<&str>,
) -> Result<bool, Failure> {
    Ok(t.open_table(RECORDS)?.get((table, key))?.as_ref().map(|row| row.value().1) == value)
}

pub(super) fn get(t: &ReadTransaction, table: &str, key: &str) -> Result<Option<String>, Failure> {
    Ok(t.open_table(RECORDS)?.get((table, key))?.map(|row| row.value().1.to_owned()))
}

pub(super) fn delete(t: &WriteTransaction, table: &str, key: &str) -> Result<(), Failure> {
    if let Some(old) = t.open_table(RECORDS)?.remove((table, key))? {
        t.open_table(RECORD_EXPIRY)?.remove((old.value().0, table, key))?;
    }
    Ok(())
}

pub(super) fn all(t: &ReadTransaction, table: &str) -> Result<Vec<(String, String)>, Failure> {
    let mut found = Vec::new();
    for row in t.open_table(RECORDS)?.range((table, "")..)? {
        let (key, value) = row?;
        if key.value().0 != table {
            break;
        }
        found.push((key.value().1.to_owned(), value.value().1.to_owned()));
    }
    Ok(found)
}

pub(super) fn shelved(t: &ReadTransaction) -> Result<Vec<TableRow>, Failure> {
    let mut found = Vec::new();
    for row in t.open_table(RECORDS)?.range(("", "")..)? {
        let (name, stored) = row?;
        let ((table, key), (expiry, value)) = (name.value(), stored.value());
        let expires_at = Some(expiry).filter(|expiry| *expiry != UnixMs::MAX);
        found.push(TableRow {
            table: table.into(),
            key: key.into(),
            expires_at,
            value: value.into(),
        });
    }
    Ok(found)
}

pub(super) fn any_expired(t: &ReadTransaction, now: UnixMs) -> Result<bool, Failure> {
    let log = t.open_table(LOG_EXPIRY)?.first()?.is_some_and(|(key, _)| key.value().0 < now);
    Ok(log || t.open_table(RECORD_EXPIRY)?.first()?.is_some_and(|(key, _)| key.value().0 < now))
}

pub(super) fn purge(t: &WriteTransaction, now: UnixMs) -> Result<(), Failure> {
    let (mut log, mut records) = (t.open_table(LOG)?, t.open_table(RECORDS)?);
    for row in t.open_table(LOG_EXPIRY)?.extract_if(..(now, 0), |_, ()| true)? {
        log.remove(row?.0.value().1)?;
    }
    for row in t.open_table(RECORD_EXPIRY)?.extract_if(..(now, "", ""), |_, ()| true)? {
        let key = row?.0;
        let (_, table, key) = key.value();
        records.remove((table, key))?;
    }
    Ok(())
}

fn run_in(
    tasks: &impl ReadableTable<u128, &'static [u8]>,
    records: &impl ReadableTable<(&'static str, &'static str), (UnixMs, &'static str)>,
    executions: &[Uuid],
) -> Result<Run, Failure> {
    for id in executions {
        let run = match read_task(tasks, id.as_u128())? {
            Some(task) => Run::of(&task.state),
            None if records.get((Table::Calls.as_str(), &*id.to_string()))?.is_some() => continue,
            None => Run::Ended,
        };
        if run != Run::Running(None) {
            return Ok(run);
        }
    }
    Ok(Run::Running(None))
}

fn read_task(
    tasks: &impl ReadableTable<u128, &'static [u8]>,
    id: u128,
) -> Result<Option<StoredTask>, Failure> {
    Ok(tasks.get(id)?.map(|row| serde_json::from_slice(row.value())).transpose()?)
}

fn read_tasks(t: &ReadTransaction, ids: Vec<u128>) -> Result<Vec<StoredTask>, Failure> {
    let tasks = t.open_table(TASKS)?;
    let read = |id| Ok(tasks.get(id)?.map(|row| parse_task(id, row.value())));
    ids.into_iter().filter_map(|id| read(id).transpose()).collect()
}

fn parse_task(id: u128, row: &[u8]) -> StoredTask {
    serde_json::from_slice(row).unwrap_or_else(|_| StoredTask::damaged(Uuid::from_u128(id)))
}

fn tagged(
    tags: &impl ReadableTable<(u128, u128), ()>,
    tag: Digest,
    from: u128,
    limit: usize,
) -> Result<Vec<u128>, Failure> {
    let rows = tags.range((number(tag), from)..=(number(tag), u128::MAX))?;
    rows.take(limit).map(|row| Ok(row?.0.value().1)).collect()
}

fn add_to_count(t: &WriteTransaction, owner: Digest, step: i64) -> Result<u64, Failure> {
    let mut counts = t.open_table(TASK_COUNTS)?;
    let count = counts.remove(number(owner))?.map_or(0, |count| count.value());
    let count = count.saturating_add_signed(step);
    if count > 0 {
        counts.insert(number(owner), count)?;
    }
    Ok(count)
}

fn all_tags(task: &StoredTask) -> impl Iterator<Item = u128> {
    task.tags.iter().copied().chain([task.owner, task.server_key]).map(number)
}

pub(super) fn number(digest: Digest) -> u128 {
    u128::from_be_bytes(digest.0)
}
