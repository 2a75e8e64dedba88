//! One suite for every [`Store`], then what only the embedded one does.

use std::{os::unix::fs::FileExt, path::Path, time::Duration};

use futures_util::future::join_all;
use tempfile::tempdir;
use uuid::Uuid;

use super::{Embedded, OpenError, Redis, Role, tables};
use crate::{
    fair::Holder,
    lease::{
        Cause, Change, Charge, Delivery, LOG_PAGE_LENGTH, Run, Status, Store, StoredTask, Table,
        TaskState, Usage,
    },
    secret::Digest,
};

const CANCEL: Change = Change::Cancel { cause: Cause::Owner, at: 10 };
const FINISH: Change = Change::Finish { status: Status::Completed, at: 10 };
const EXPIRY: u64 = 100_000;

/// Runs each case on an empty store of each kind.
macro_rules! suite {
    ($($case:ident),* $(,)?) => {
        mod embedded {$(
            #[tokio::test]
            async fn $case() {
                let folder = tempfile::tempdir().unwrap();
                super::$case(&super::open(folder.path(), "key").unwrap()).await;
            }
        )*}
        mod redis {$(
            #[tokio::test]
            async fn $case() {
                super::$case(&super::OnRedis::start().await.store).await;
            }
        )*}
    };
}

suite!(
    the_log_is_numbered_in_order,
    a_repeated_insert_keeps_the_first_state,
    a_reissued_server_id_retires_the_old_task,
    tasks_are_paged_by_tag,
    a_removed_task_leaves_no_trace,
    racing_final_states_have_one_winner,
    a_task_is_due_at_its_expiry_or_for_an_owed_cancel,
    shelves_are_separate,
    of_racing_swaps_one_wins,
    a_commit_needs_all_its_executions_to_run,
    purge_removes_only_what_expired,
    charges_are_summed_until_they_end,
);

async fn charges_are_summed_until_they_end(store: &dyn Store) {
    let [ann, bob, cy] = [(1, 8), (1, 9), (2, 9)].map(|(t, p)| Holder::numbered(t, p));
    let charge =
        |name, holder, bytes, until, adds| (tag(name), Some(Charge { holder, bytes, until, adds }));
    let usage = async |holder| {
        let Usage { total, tenant, principal } = store.usage(Some(holder)).await.unwrap().1;
        [total, tenant, principal]
    };
    let first = [("a", ann, 1, 10), ("b", bob, 20, 30), ("c", cy, 5 << 32, 10)];
    let first = first.map(|(name, holder, bytes, until)| charge(name, holder, bytes, until, false));
    store.charge(first.into()).await.unwrap();
    assert_eq!(usage(ann).await, [(5 << 32) + 21, 21, 1]);
    let (more, instead) = (charge("a", ann, 2, 10, true), charge("c", cy, 300, 30, false));
    store.charge(vec![more, instead, (tag("unknown"), None)]).await.unwrap();
    assert_eq!((usage(ann).await, usage(cy).await), ([323, 23, 3], [323, 300, 300]));
    store.purge(20).await.unwrap();
    store.charge(vec![(tag("b"), None)]).await.unwrap();
    assert_eq!(usage(bob).await, [300, 0, 0]);
}

async fn the_log_is_numbered_in_order(store: &dyn Store) {
    let (entries, base) = store.log_after(0).await.unwrap();
    assert_eq!(entries, []);
    for (number, entry) in [(1, "a"), (2, "b")] {
        store.append(entry.into(), None).await.unwrap();
        assert_eq!(store.confirm(None).await.unwrap().log_number, base + number);
    }
    assert_eq!(store.log_after(base + 1).await.unwrap(), (vec![(base + 2, "b".into())], base + 2));
    // More than one of Redis's pages.
    join_all((0..600).map(|n| store.append(n.to_string(), None))).await;
    let (entries, highest) = store.log_after(base + 2).await.unwrap();
    assert!(entries.iter().map(|(number, _)| number - base).eq(3..=602));
    assert_eq!(highest, base + 602);
}

async fn a_repeated_insert_keeps_the_first_state(store: &dyn Store) {
    assert_eq!(store.insert_task(task(1)).await.unwrap(), (task(1).state, 1));
    let cancelled = store.change_task(id(1), CANCEL).await.unwrap().unwrap();
    assert_eq!(cancelled.epoch, 1);
    assert_eq!(store.insert_task(task(1)).await.unwrap(), (cancelled.clone(), 1));
    assert_eq!(store.confirm(Some(id(1))).await.unwrap().task, Some(cancelled));
    assert_eq!(store.insert_task(task(2)).await.unwrap(), (task(2).state, 2));
}

async fn a_reissued_server_id_retires_the_old_task(store: &dyn Store) {
    insert(store, [task(1), task(2)]).await;
    let reissued = StoredTask { server_key: task(1).server_key, owner: tag("bob"), ..task(3) };
    insert(store, [reissued]).await;
    assert_eq!(page(store, None, None, 9).await, [2, 3]);
    assert_eq!(page(store, Some(task(1).server_key), None, 9).await, [3]);
    assert_eq!(due(store, EXPIRY, 9).await, [2, 3]);
    assert_eq!(store.count_tasks(tag("ann")).await.unwrap(), 1);
    assert_eq!(store.count_tasks(tag("bob")).await.unwrap(), 1);
}

async fn tasks_are_paged_by_tag(store: &dyn Store) {
    insert(store, [4, 2, 5, 1, 3].map(task)).await;
    for (name, after, limit, expected) in [
        (None, None, 9, &[1, 2, 3, 4, 5][..]),
        (None, Some(2), 2, &[3, 4]),
        (None, Some(5), 9, &[]),
        (Some("odd"), None, 2, &[1, 3]),
        (Some("odd"), Some(3), 9, &[5]),
        (Some("even"), Some(1), 9, &[2, 4]),
        (Some("ann"), Some(3), 9, &[4, 5]),
        (Some("bob"), None, 9, &[]),
    ] {
        assert_eq!(page(store, name.map(tag), after, limit).await, expected, "{name:?} {after:?}");
    }
    for (name, before, limit, expected) in [
        (None, None, 2, &[5, 4][..]),
        (None, Some(4), 9, &[3, 2, 1]),
        (None, Some(1), 9, &[]),
        (Some("odd"), None, 2, &[5, 3]),
        (Some("odd"), Some(5), 1, &[3]),
        (Some("bob"), None, 9, &[]),
    ] {
        let found = store.tasks_before(name.map(tag), before.map(id), limit).await.unwrap();
        let expected = expected.iter().map(|n| id(*n));
        assert!(found.iter().map(|own| own.id).eq(expected), "{name:?} {before:?}");
    }
}

async fn a_removed_task_leaves_no_trace(store: &dyn Store) {
    insert(store, [task(1), task(3)]).await;
    for _ in 0..2 {
        store.remove_task(id(1)).await.unwrap();
    }
    assert_eq!(store.change_task(id(1), CANCEL).await.unwrap(), None);
    assert_eq!(store.confirm(Some(id(1))).await.unwrap().task, None);
    assert_eq!(store.count_tasks(tag("ann")).await.unwrap(), 1);
    // A stale index entry would take the one place.
    assert_eq!(page(store, Some(tag("odd")), None, 1).await, [3]);
    assert_eq!(due(store, EXPIRY, 1).await, [3]);
}

async fn racing_final_states_have_one_winner(store: &dyn Store) {
    for (n, changes) in [(1, [CANCEL, FINISH, CANCEL]), (2, [FINISH, CANCEL, FINISH])] {
        insert(store, [task(n)]).await;
        let seen = join_all(changes.map(|change| store.change_task(id(n), change))).await;
        let state = store.task(id(n)).await.unwrap().unwrap().state;
        assert!(state.status.is_final());
        assert_eq!(state.epoch, u64::from(state.status == Status::Cancelled));
        assert!(seen.into_iter().all(|seen| seen.unwrap().unwrap() == state));
    }
}

async fn a_task_is_due_at_its_expiry_or_for_an_owed_cancel(store: &dyn Store) {
    insert(store, [task(1)]).await;
    for (change, due_at) in [
        (Change::Link(vec!["uri".into()]), EXPIRY),
        (Change::Extend(2 * EXPIRY), 2 * EXPIRY),
        (CANCEL, 5_010),
        (Change::Deliver(Delivery::Owed { retry_at: 9_000 }), 9_000),
        (Change::Deliver(Delivery::Confirmed), 2 * EXPIRY),
    ] {
        store.change_task(id(1), change).await.unwrap();
        assert!(due(store, due_at - 1, 9).await.is_empty(), "{due_at}");
        assert_eq!(due(store, due_at, 9).await, [1], "{due_at}");
    }
}

async fn a_commit_needs_all_its_executions_to_run(store: &dyn Store) {
    let run = async |ids: &[u128], commit| {
        let ids: Vec<_> = ids.iter().copied().map(id).collect();
        store.confirm_running(&ids, commit).await.unwrap().1
    };
    insert(store, [1, 2, 3].map(task)).await;
    store.change_task(id(2), CANCEL).await.unwrap();
    store.change_task(id(3), FINISH).await.unwrap();
    // A task's state counts, though its call is still open.
    for n in [2, 4] {
        store.put(Table::Calls, &id(n).to_string(), "call".into(), None).await.unwrap();
    }
    for (ids, expected) in [([1, 2], Run::Cancelled), ([3, 4], Run::Ended), ([4, 5], Run::Ended)] {
        assert_eq!([run(&ids, false).await, run(&ids, true).await], [expected; 2], "{ids:?}");
    }
    assert_eq!(run(&[1, 4], false).await, Run::Running(None));
    let mut last = (crate::clock::now() - 1) * 1000;
    for _ in 0..20 {
        let Run::Running(Some(number)) = run(&[1, 4], true).await else { panic!() };
        assert!(number > std::mem::replace(&mut last, number));
    }
}

async fn of_racing_swaps_one_wins(store: &dyn Store) {
    for old in [None, Some("0".to_owned())] {
        let new = |n: usize| (n + 10 * old.iter().count()).to_string();
        let swap =
            |n| store.swap(Table::Parents, "key", old.clone(), new(n), u64::from(u32::MAX) << 12);
        let won: Vec<_> =
            join_all((0..10).map(swap)).await.into_iter().map(Result::unwrap).collect();
        assert_eq!(won.iter().filter(|won| **won).count(), 1);
        assert_eq!(
            store.get(Table::Parents, "key").await.unwrap(),
            won.iter().position(|w| *w).map(new)
        );
        store.put(Table::Parents, "key", "0".into(), None).await.unwrap();
    }
}

async fn shelves_are_separate(store: &dyn Store) {
    for (table, key, value) in
        [(Table::Keys, "a", "old"), (Table::Keys, "a", "new"), (Table::Seen, "b", "other")]
    {
        store.put(table, key, value.into(), None).await.unwrap();
    }
    assert_eq!(store.get(Table::Keys, "a").await.unwrap().as_deref(), Some("new"));
    assert_eq!(store.get(Table::Seen, "a").await.unwrap(), None);
    assert_eq!(store.all(Table::Keys).await.unwrap(), [("a".into(), "new".into())]);
    assert_eq!(store.all(Table::Heads).await.unwrap(), []);
    store.delete(Table::Seen, "a").await.unwrap();
    store.delete(Table::Seen, "b").await.unwrap();
    assert_eq!(store.all(Table::Seen).await.unwrap(), []);
    assert_eq!(store.all(Table::Keys).await.unwrap().len(), 1);
}

async fn purge_removes_only_what_expired(store: &dyn Store) {
    let base = store.confirm(None).await.unwrap().log_number;
    store.put(Table::Seen, "kept", String::new(), Some(10)).await.unwrap();
    for (key, expires_at) in [("kept", None), ("later", Some(30)), ("past", Some(10))] {
        store.append(key.into(), expires_at).await.unwrap();
        store.put(Table::Seen, key, String::new(), expires_at).await.unwrap();
    }
    for (now, left) in
        [(5, &["kept", "later", "past"][..]), (20, &["kept", "later"]), (40, &["kept"])]
    {
        store.purge(now).await.unwrap();
        let (entries, highest) = store.log_after(0).await.unwrap();
        assert_eq!(entries.iter().map(|(_, entry)| entry).collect::<Vec<_>>(), left);
        assert_eq!(highest, base + 3, "a number is never given out again");
        let mut shelved = store.all(Table::Seen).await.unwrap();
        shelved.sort();
        assert_eq!(shelved.iter().map(|(key, _)| key).collect::<Vec<_>>(), left);
    }
}

#[tokio::test]
async fn what_was_acknowledged_survives_a_stop_and_a_crash() {
    let [stopped, crashed] = [(); 2].map(|()| tempdir().unwrap());
    let store = open(stopped.path(), "key").unwrap();
    store.append("revoked".into(), None).await.unwrap();
    store.put(Table::Keys, "id", "hash".into(), None).await.unwrap();
    insert(&store, [task(1), task(2)]).await;
    let cancelled = store.change_task(id(1), CANCEL).await.unwrap();
    // A copy of the open file is what a killed process leaves.
    std::fs::copy(stopped.path().join("store"), crashed.path().join("store")).unwrap();
    drop(store);
    for folder in [stopped, crashed] {
        let store = open(folder.path(), "key").unwrap();
        let confirmed = store.confirm(Some(id(1))).await.unwrap();
        assert_eq!((confirmed.log_number, &confirmed.task), (1, &cancelled));
        assert_eq!(store.log_after(0).await.unwrap(), (vec![(1, "revoked".into())], 1));
        assert_eq!(store.get(Table::Keys, "id").await.unwrap().as_deref(), Some("hash"));
        assert_eq!(store.task(id(2)).await.unwrap().unwrap().record, "sealed 2");
        assert_eq!(store.count_tasks(tag("ann")).await.unwrap(), 2);
        assert_eq!(page(&store, Some(tag("even")), None, 9).await, [2]);
        assert_eq!(due(&store, EXPIRY - 1, 9).await, [1]);
    }
}

#[tokio::test]
async fn a_write_that_hangs_fails_the_store_until_one_succeeds() {
    let folder = tempdir().unwrap();
    let store = open(folder.path(), "key").unwrap();
    let (mend, hang) = std::sync::mpsc::channel();
    assert!(store.write(move |_| Ok(hang.recv()?)).await.is_err());
    assert!(store.confirm(None).await.is_err());
    mend.send(()).unwrap();
    store.append("a".into(), None).await.unwrap();
    assert_eq!(store.confirm(None).await.unwrap().log_number, 1);
}

#[tokio::test]
async fn two_logs_with_the_same_numbers_are_both_kept_once() {
    let folder = tempdir().unwrap();
    let store = open(folder.path(), "key").unwrap();
    store.append("own".into(), None).await.unwrap();
    for _ in 0..2 {
        store
            .keep(vec![super::Logged { number: 1, expires_at: Some(10), entry: "other".into() }])
            .await
            .unwrap();
    }
    for (now, left) in [(5, &["own", "other"][..]), (20, &["own"])] {
        store.purge(now).await.unwrap();
        assert!(store.logged().unwrap().iter().map(|logged| &logged.entry).eq(left));
    }
}

#[tokio::test]
async fn a_restore_leaves_a_reissued_handle_with_its_later_owner() {
    let folder = tempdir().unwrap();
    let store = open(folder.path(), "key").unwrap();
    let put = async |owner: &str| {
        for table in [Table::Handles, Table::Consents] {
            store.put(table, "a", owner.into(), None).await.unwrap();
        }
    };
    put("ann").await;
    let backup = store.backup().unwrap().to_string();
    put("bob").await;
    store.restore(super::Backup::read(backup.as_bytes(), "key").unwrap()).unwrap();
    for (table, owner) in [(Table::Handles, "bob"), (Table::Consents, "ann")] {
        assert_eq!(store.get(table, "a").await.unwrap().unwrap(), owner);
    }
}

#[test]
fn a_store_in_use_under_another_secret_or_of_a_newer_format_is_refused() {
    let folder = tempdir().unwrap();
    let refusal = |key_id| open(folder.path(), key_id).err().map(|error| error.to_string());
    let store = open(folder.path(), "key").unwrap();
    assert!(matches!(open(folder.path(), "key"), Err(OpenError::InUse)));
    drop(store);
    assert!(refusal("other").unwrap().contains("different `secret`"));
    assert_eq!(refusal("key"), None);

    let database = redb::Database::create(folder.path().join("store")).unwrap();
    let write = database.begin_write().unwrap();
    let meta = redb::TableDefinition::<&str, &str>::new("meta");
    write.open_table(meta).unwrap().insert("format", "2").unwrap();
    write.commit().unwrap();
    drop(database);
    assert!(refusal("key").unwrap().contains("newer version of leasegate"));
}

#[tokio::test]
async fn a_damaged_task_hides_no_other_and_can_be_removed() {
    let check = async |store: &dyn Store| {
        assert_eq!(due(store, EXPIRY, 9).await, [1, 2]);
        assert_eq!(page(store, None, None, 9).await, [1, 2]);
        store.remove_task(id(1)).await.unwrap();
        assert_eq!(due(store, EXPIRY, 9).await, [2]);
        assert_eq!(page(store, Some(tag("ann")), None, 9).await, [2]);
        assert_eq!(store.count_tasks(tag("ann")).await.unwrap(), 1);
    };
    let folder = tempdir().unwrap();
    insert(&open(folder.path(), "key").unwrap(), [task(1), task(2)]).await;
    let database = redb::Database::create(folder.path().join("store")).unwrap();
    let write = database.begin_write().unwrap();
    let tasks = redb::TableDefinition::<u128, &[u8]>::new("tasks");
    write.open_table(tasks).unwrap().insert(1, &b"{"[..]).unwrap();
    write.commit().unwrap();
    drop(database);
    check(&open(folder.path(), "key").unwrap()).await;

    let redis = OnRedis::start().await;
    insert(&redis.store, [task(1), task(2)]).await;
    let url = format!("unix://{}", redis.folder.path().join("socket").display());
    let mut connection = ::redis::Client::open(url).unwrap().get_connection().unwrap();
    let mut damage = ::redis::cmd("HSET");
    damage.arg("{leasegate}:tasks").arg(id(1).to_string()).arg("{").exec(&mut connection).unwrap();
    check(&redis.store).await;
}

#[tokio::test]
async fn repeats_in_the_log_are_removed_and_a_long_log_comes_in_pages() {
    let folder = tempdir().unwrap();
    let (store, length) = (open(folder.path(), "key").unwrap(), LOG_PAGE_LENGTH as u64);
    let log = move |t: &_| {
        (0..3 * length).try_for_each(|at| tables::append(t, &(at % (length + 1)).to_string(), None))
    };
    store.write(log).await.unwrap();
    drop(store);
    let store = open(folder.path(), "key").unwrap();
    let first = Vec::from_iter((0..length).map(|at| (at + 1, at.to_string())));
    assert_eq!(store.log_after(0).await.unwrap(), (first, length));
    let rest = vec![(length + 1, length.to_string())];
    assert_eq!(store.log_after(length).await.unwrap(), (rest, 3 * length));
}

#[tokio::test]
async fn with_any_one_page_zeroed_the_store_is_whole_or_says_that_it_is_damaged() {
    let folder = tempdir().unwrap();
    let (path, store) = (folder.path().join("store"), open(folder.path(), "key").unwrap());
    insert(&store, (1..=20).map(task)).await;
    store.append("entry".into(), None).await.unwrap();
    store.put(Table::Results, "long", "x".repeat(20_000), Some(EXPIRY)).await.unwrap();
    let contents = |store: &Embedded| {
        let mut backup = store.backup().unwrap();
        backup["taken_at"].take();
        backup
    };
    let whole = contents(&store);
    drop(store);
    let (file, mut refused) = (std::fs::read(&path).unwrap(), 0);
    for (at, _) in file.chunks(4096).enumerate().filter(|(_, page)| *page != [0; 4096]) {
        let mut damaged = file.clone();
        damaged[at * 4096..][..4096].fill(0);
        std::fs::write(&path, damaged).unwrap();
        match open(folder.path(), "key") {
            Ok(store) => assert_eq!(contents(&store), whole, "page {at}"),
            Err(error) => {
                assert!(error.to_string().contains("the store is damaged"), "page {at}: {error}");
                refused += 1;
            }
        }
    }
    assert!(refused > 10, "{refused}");
}

#[tokio::test]
async fn a_page_that_is_zeroed_while_the_store_is_open_is_never_believed() {
    let folder = tempdir().unwrap();
    let (path, store) = (folder.path().join("store"), open(folder.path(), "key").unwrap());
    // It is larger than the cache, so it is read from the file.
    let value = "x".repeat(6 << 20);
    store.put(Table::Results, "long", value.clone(), None).await.unwrap();
    assert!(store.get(Table::Results, "long").await.unwrap() == Some(value));
    let page = std::fs::read(&path).unwrap().chunks(4096).position(|page| page == [b'x'; 4096]);
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(&[0; 4096], page.unwrap() as u64 * 4096).unwrap();
    let errors = [
        store.get(Table::Results, "long").await.err(),
        store.confirm(None).await.err(),
        store.append("entry".into(), None).await.err(),
    ];
    assert!(errors.iter().all(|error| error.as_ref().unwrap().0.contains("the store is damaged")));
    assert!(matches!(open(folder.path(), "key"), Err(OpenError::InUse)));
}

struct OnRedis {
    store: Redis,
    _server: tokio::process::Child,
    folder: tempfile::TempDir,
}

impl OnRedis {
    async fn start() -> Self {
        let folder = tempdir().unwrap();
        let socket = folder.path().join("socket");
        let server = tokio::process::Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/.tools/bin/redis-server"
        ))
        .args(["--port", "0", "--save", "", "--logfile", "log", "--unixsocket"])
        .arg(&socket)
        .current_dir(&folder)
        .kill_on_drop(true)
        .spawn();
        let server = server.expect("redis-server is missing; run scripts/setup");
        let settings: crate::config::Store =
            toml::from_str(&format!("redis = 'unix://{}'", socket.display())).unwrap();
        let (copy, role) = (open(folder.path(), "key").unwrap(), Role::Replica("one".into()));
        // Spares it the wait for other replicas that may have copies to put back.
        let skip_wait = async {
            let mut script = ::redis::cmd("EVAL");
            script.arg("return redis.call('HGET', KEYS[1], 'began') and redis.call('HSET', KEYS[1], 'began', 0)");
            script.arg(1).arg("{leasegate}:meta");
            let client = ::redis::Client::open(settings.redis.0.clone()).unwrap();
            while !matches!(
                client.get_connection().and_then(|mut own| script.query(&mut own)),
                Ok(Some(0))
            ) {
                tokio::time::sleep(Duration::from_millis(15)).await;
            }
        };
        let serves = async {
            let store = tokio::join!(Redis::open(&settings, copy, "key".into(), role), skip_wait)
                .0
                .unwrap();
            while store.confirm(None).await.is_err() {}
            store
        };
        let store = tokio::time::timeout(Duration::from_secs(60), serves).await.unwrap();
        Self { store, _server: server, folder }
    }
}

fn open(folder: &Path, key_id: &str) -> Result<Embedded, OpenError> {
    Embedded::open(&folder.join("store"), key_id)
}

fn id(n: u128) -> Uuid {
    Uuid::from_u128(n)
}

fn tag(name: &str) -> Digest {
    Digest(*crate::secret::sha256(name.as_bytes()).first_chunk().unwrap())
}

fn task(n: u128) -> StoredTask {
    StoredTask {
        id: id(n),
        state: TaskState::new(0, EXPIRY),
        record: format!("sealed {n}"),
        owner: tag("ann"),
        server_key: tag(&format!("server {n}")),
        tags: vec![tag(if n % 2 == 1 { "odd" } else { "even" })],
    }
}

async fn insert(store: &dyn Store, tasks: impl IntoIterator<Item = StoredTask>) {
    for task in tasks {
        store.insert_task(task).await.unwrap();
    }
}

async fn page(store: &dyn Store, tag: Option<Digest>, after: Option<u128>, n: usize) -> Vec<u128> {
    store.tasks(tag, after.map(id), n).await.unwrap().iter().map(|t| t.id.as_u128()).collect()
}

async fn due(store: &dyn Store, now: u64, limit: usize) -> Vec<u128> {
    store.due_tasks(now, limit).await.unwrap().iter().map(|task| task.id.as_u128()).collect()
}
