use std::{
    collections::HashMap,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::{
    chain::Chain,
    index::Index,
    queue::{Queue, Queued},
    segment::Segment,
    *,
};
use crate::{
    clock,
    config::{self, WhenFull},
    lease::{
        Answer, Bind, Caller, Cause, Checkpoint, Decision, Ended, Event, Facts, Happening, Outcome,
        Question, Receipt, Receipts,
    },
    policy::{Archive, Sources},
    secret::{Digest, Secret, sha256},
    store::Embedded,
};

mod searching;

const REPLICA: &str = "5e1f09ab";
const POLICY: &str = r#"permit (principal, action == Action::"read", resource)
    unless { resource == Resource::"document:secret-payroll" };"#;
const OPEN: &str = "secret-plan";
const BARRED: &str = "secret-payroll";

/// The lines of each segment.
type Lines = Vec<Vec<String>>;

#[test]
fn verify_finds_each_kind_of_tampering_also_after_the_next_start() {
    fn edit(line: &mut String) {
        *line = line.replace("allow", "deny");
    }
    type Tamper = fn(&mut Lines);
    let cases: [(Tamper, &str); _] = [
        (|s| edit(&mut s[1][2]), "06.jsonl:4: this line or the one before it was edited"),
        (|s| s[0][1].insert(1, ' '), "01.jsonl:3: this line or the one before it was edited"),
        (|s| s[1][2].truncate(40), "06.jsonl:3: this line is not a receipt"),
        (|s| drop(s[1].remove(2)), "06.jsonl:3: number 9 follows 7"),
        (|s| s[1].swap(1, 2), "removed or reordered"),
        (|s| s[1].clear(), "number 11 follows 5"),
        (|s| s[0].clear(), "lines 1 to 5 were removed"),
        (|s| s[2].clear(), "cut off: it ends at 10, not 15"),
        (|s| s[2].truncate(3), "cut off: it ends at 13, not 15"),
        (|s| s.iter_mut().for_each(Vec::clear), "cut off: it ends at 0, not 15"),
        (|s| s[2][4].insert(1, ' '), "not the one that the store knows"),
        (|s| s[2].extend_from_within(1..2), "added after the segment was closed"),
        (
            |s| {
                edit(&mut s[1][2]);
                relink(s);
            },
            "06.jsonl:5: this checkpoint's signature is not the gateway's",
        ),
    ];
    for (tamper, expected) in cases {
        let mut rig = Rig::new();
        (0..3).for_each(|_| rig.run(3));
        let report = rig.verify();
        assert_eq!((report.receipts, report.problems, report.notes), (9, vec![], vec![]));
        rig.rewrite(tamper);
        assert_says(&rig.verify().problems, expected);
        rig.run(1);
        assert!(!rig.verify().problems.is_empty(), "a start hid: {expected}");
    }
}

#[test]
fn the_public_key_verifies_alone_and_no_other_does() {
    let mut rig = Rig::new();
    rig.run(1);
    let published = hex::decode(rig.lines("segment")[0]["public_key"].as_str().unwrap()).unwrap();
    let report = verify(rig.path(), &[published], &HashMap::new(), &|_, _| {}).unwrap();
    assert_eq!(report.problems, [""; 0]);
    assert_says(&report.notes, "would go unnoticed");
    let other = Secret::new("other").unwrap();
    let report = verify(rig.path(), &other.public_keys, &HashMap::new(), &|_, _| {}).unwrap();
    assert_says(&report.problems, "signature");
}

#[test]
fn a_crash_at_any_point_is_not_tampering() {
    // How many whole lines of the second segment reached the disk, and how much of the next.
    for (whole, torn) in [(0, 0), (0, 9), (1, 0), (2, 9), (3, 0), (3, usize::MAX)] {
        let mut rig = Rig::new();
        rig.run(1);
        let stored = rig.head;
        rig.run(2);
        rig.head = stored;
        let file = rig.segments().pop().unwrap();
        let text = fs::read_to_string(&file).unwrap();
        let lines: Vec<_> = text.split_inclusive('\n').collect();
        let part: String = lines[whole].trim_end().chars().take(torn).collect();
        fs::write(file, lines[..whole].concat() + &part).unwrap();

        let (report, receipts) = (rig.verify(), whole.max(1) as u64);
        assert_eq!((report.receipts, report.problems), (receipts, vec![]), "{whole} {torn}");
        assert_eq!(report.notes.iter().any(|note| note.contains("as a crash")), torn > 0);
        assert_eq!(report.notes.iter().any(|note| note.contains("not signed yet")), whole > 0);
        rig.run(1);
        for report in [rig.verify(), rig.replay()] {
            assert_eq!(
                (report.receipts, report.problems),
                (receipts + 1, vec![]),
                "{whole} {torn}"
            );
        }
    }
}

#[test]
fn replay_reproduces_verdicts_and_notices_a_wrong_one() {
    for (document, checkpoint, answer, reproduced) in [
        (OPEN, Checkpoint::ProtectedRead, Answer::Allow, true),
        (OPEN, Checkpoint::ProtectedRead, Answer::Deny, false),
        (BARRED, Checkpoint::SideEffect, Answer::Deny, true),
        (BARRED, Checkpoint::SideEffect, Answer::Allow, false),
        (OPEN, Checkpoint::Disclosure, Answer::Deny, true),
        (OPEN, Checkpoint::Disclosure, Answer::Allow, false),
        (BARRED, Checkpoint::Disclosure, Answer::None, true),
    ] {
        let mut rig = Rig::new();
        // The second refers to the question of the first.
        rig.write([(); 2].map(|()| {
            let mut decision = rig.decision(document);
            (decision.facts.checkpoint, decision.facts.policy) = (checkpoint, answer);
            Receipt::Decision(decision)
        }));
        assert_eq!(rig.lines("decision")[1]["question"], 2);
        let report = rig.replay();
        let wrong =
            report.problems.iter().filter(|p| p.contains("policy gives a different answer"));
        assert_eq!((report.receipts, wrong.count()), if reproduced { (2, 0) } else { (0, 2) });
    }
}

#[test]
fn replay_needs_the_facts_the_policy_and_the_segments_key() {
    let mut rig = Rig::new();
    rig.run(2);
    rig.rewrite(|s| s[0][2] = s[0][2].replace(r#""verdict":"allow""#, r#""verdict":"deny""#));
    let report = rig.replay();
    assert_eq!(report.receipts, 1);
    assert_says(&report.problems, "jsonl:3: its recorded facts give a different verdict");
    fs::remove_dir_all(rig.path().join("policies")).unwrap();
    assert_says(
        &rig.replay().problems,
        "jsonl:2: its archived policy or its recorded request cannot",
    );

    let mut rig = Rig::new();
    rig.run(2);
    fs::remove_file(rig.segments()[0].with_extension("key")).unwrap();
    assert_says(&rig.replay().notes, "only its facts were replayed");
    assert_eq!([rig.replay().problems, rig.verify().problems], [[""; 0]; 2]);
}

#[test]
fn no_name_resource_or_fact_is_in_clear() {
    let mut rig = Rig::new();
    let decision = rig.decision(OPEN);
    let (what, caller) = (Happening::Cancelled { cause: Cause::Owner }, &decision.question.caller);
    let event = Event::new(what, decision.execution, None, caller.identity.names());
    rig.write([Receipt::Decision(decision), Receipt::Event(event)]);
    assert_eq!((rig.verify().receipts, rig.verify().problems), (2, vec![]));
    let files = walkdir::WalkDir::new(rig.path()).into_iter().map(Result::unwrap);
    let files = files.filter(|file| file.file_type().is_file());
    let text: String = files.map(|file| fs::read_to_string(file.path()).unwrap()).collect();
    assert!(text.contains(r#""tool":"report""#) && !text.contains("secret-"), "{text}");
    let subjects = &rig.lines("decision")[0]["subjects"];
    assert_eq!(subjects.as_object().unwrap().len(), 5);
    assert_eq!(subjects, &rig.lines("event")[0]["subjects"]);
}

#[test]
fn the_manuals_sample_verifies() {
    let manual = include_str!("../../docs/reference/receipts.md");
    let sample = manual.split("```").find_map(|block| block.strip_prefix("jsonl\n")).unwrap();
    let rig = Rig::new();
    fs::write(Segment::new(rig.path(), REPLICA, 1).path, sample).unwrap();
    let key = hex::decode(rig.lines("segment")[0]["public_key"].as_str().unwrap()).unwrap();
    let report = verify(rig.path(), &[key], &HashMap::new(), &|_, _| {}).unwrap();
    assert_eq!((report.receipts, report.problems), (2, vec![]));
}

#[test]
fn retention_removes_old_segments_with_their_keys_and_signs_that() {
    for old in 0..=2 {
        let mut rig = Rig::new();
        (0..2).for_each(|_| rig.run(1));
        let segments = rig.segments();
        for file in &segments[..old] {
            let written = SystemTime::now() - rig.settings.retention - Duration::from_secs(1);
            File::open(file).unwrap().set_modified(written).unwrap();
        }
        rig.run(1);
        for (at, file) in segments.iter().enumerate() {
            assert_eq!([file.exists(), file.with_extension("key").exists()], [at >= old; 2]);
        }
        let report = rig.verify();
        assert_eq!((report.receipts, report.problems), (3 - old as u64, vec![]));
        rig.run(1);
        rig.rewrite(|s| s[0].clear());
        assert_says(&rig.verify().problems, "were removed");
    }
}

#[tokio::test]
async fn a_write_is_in_the_file_when_it_returns_and_its_head_reaches_the_store() {
    let mut rig = Rig::new();
    let (journal, store) = rig.journal().await;
    let id = journal.write(rig.receipt()).await.unwrap();
    assert_eq!(rig.lines("decision")[0]["id"], json!(id));
    let began = Instant::now();
    while rig.head.is_none() {
        assert!(began.elapsed() < Duration::from_secs(30), "no head was stored");
        tokio::time::sleep(Duration::from_millis(10)).await;
        rig.head = Journal::stored_heads(&*store).await.unwrap().remove(REPLICA);
    }
    assert_eq!(rig.lines("checkpoint")[0]["seq"], rig.head.unwrap().seq);

    (0..3000).for_each(|_| journal.queue(rig.receipt()).unwrap());
    rig.close(&journal, &store).await;
    let report = rig.verify();
    assert_eq!((report.receipts, report.problems, report.notes), (3001, vec![], vec![]));
    assert!(journal.queue(rig.receipt()).is_err());
}

#[tokio::test]
async fn an_outcome_follows_its_receipt_however_long_the_queue_is() {
    let mut rig = Rig::new();
    let (journal, store) = rig.journal().await;
    let decisions = Vec::from_iter((0..4000).map(|_| rig.decision(OPEN)));
    let last = decisions.last().unwrap().execution;
    decisions.into_iter().for_each(|own| journal.queue(Receipt::Decision(own)).unwrap());
    journal.end(Ended(last, Outcome::Succeeded, 1));
    journal.flush_for_search().await;
    rig.close(&journal, &store).await;
    let seq = |kind| rig.lines(kind).last().unwrap()["seq"].as_u64().unwrap();
    assert!(seq("decision") < seq("outcomes"));
}

#[tokio::test]
async fn repeats_are_counted_and_calls_never_are() {
    let mut rig = Rig::new();
    let (journal, store) = rig.journal().await;
    let (mut ids, repeated) = (Vec::new(), (BARRED, true));
    let receipts = [repeated, repeated, repeated, (OPEN, true), (OPEN, false), (OPEN, false)];
    for (document, repeatable) in receipts {
        let decision = Decision { repeatable, ..rig.decision(document) };
        ids.push(journal.write(Receipt::Decision(decision)).await.unwrap());
    }
    rig.close(&journal, &store).await;
    ids.dedup();
    let written = rig.lines("decision").into_iter().map(|line| line["id"].clone());
    assert_eq!((ids.len(), Value::from_iter(written)), (4, json!(ids)));
    let [summary] = &rig.lines("summary")[..] else { panic!("not one summary") };
    assert_eq!((&summary["of"], &summary["count"]), (&json!(ids[0]), &json!(2)));
}

#[tokio::test]
async fn at_the_cap_receipts_are_refused_or_the_oldest_go() {
    for when_full in [WhenFull::Refuse, WhenFull::DropOldest] {
        let mut rig = Rig::new();
        (rig.settings.max_size, rig.settings.when_full) = (Some(32 << 10), when_full);
        let (journal, store) = rig.journal().await;
        let mut written = 0;
        while written < 400 && journal.write(rig.receipt()).await.is_ok() {
            written += 1;
        }
        rig.close(&journal, &store).await;
        let bytes: u64 = rig.segments().iter().map(|file| file.metadata().unwrap().len()).sum();
        assert!((20 << 10..36 << 10).contains(&bytes), "{bytes}");
        let report = rig.verify();
        assert_eq!([report.problems, rig.replay().problems], [[""; 0]; 2]);
        match when_full {
            WhenFull::Refuse => assert!(written < 400 && report.receipts == written),
            WhenFull::DropOldest => assert!(written == 400 && report.receipts < written),
        }
    }
}

#[tokio::test]
async fn a_read_that_went_ahead_keeps_its_receipt_at_the_cap() {
    let mut rig = Rig::new();
    rig.run(4);
    rig.settings.max_size = Some(1024);
    let (journal, store) = rig.journal().await;
    journal.queue(rig.receipt()).unwrap();
    assert!(journal.write(rig.receipt()).await.is_err());
    rig.close(&journal, &store).await;
    assert!(!journal.is_writable());
    assert_eq!((rig.verify().receipts, rig.verify().problems), (5, vec![]));
}

#[tokio::test]
async fn writing_resumes_after_a_fault_and_no_id_stands_for_a_lost_receipt() {
    let mut rig = Rig::new();
    let (journal, store) = rig.journal().await;
    let obstacle = Segment::new(rig.path(), REPLICA, 1).path;
    fs::create_dir(&obstacle).unwrap();
    let refusal = || Receipt::Decision(Decision { repeatable: true, ..rig.decision(BARRED) });
    // The watcher runs before the writer gets the first refusal, so the repeat is counted by then.
    let (journal, repeat) = (Arc::new(journal), Mutex::new(Some(refusal())));
    let watched = Arc::downgrade(&journal);
    journal.watch(Box::new(move |_, _| {
        let repeat = repeat.lock().take();
        repeat.into_iter().for_each(|repeat| watched.upgrade().unwrap().queue(repeat).unwrap());
    }));
    assert!(journal.write(refusal()).await.is_err());

    fs::remove_dir(obstacle).unwrap();
    let began = Instant::now();
    let id = loop {
        match journal.write(refusal()).await {
            Ok(id) => break id,
            Err(_) => assert!(began.elapsed() < Duration::from_secs(30), "it never resumed"),
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    };
    rig.close(&journal, &store).await;
    assert!(rig.lines("decision").iter().any(|line| line["id"] == json!(id)));
    assert_eq!(rig.verify().problems, [""; 0]);
}

#[test]
fn pages_give_each_receipt_once_in_either_order_whatever_their_length() {
    let mut rig = Rig::new();
    let long = "x".repeat(600 << 10);
    rig.run(700);
    rig.write([rig.receipt(), Receipt::Decision(rig.decision(&long)), rig.receipt()]);
    rig.run(2);
    let torn = fs::read_to_string(&rig.segments()[1]).unwrap() + r#"{"v":1,"id""#;
    fs::write(&rig.segments()[1], &torn).unwrap();
    let written = rig
        .read()
        .into_iter()
        .flatten()
        .filter_map(|line| line.parse::<Value>().ok()?.get("id").cloned());
    let written: Vec<_> = written.collect();
    let cases = [(false, 1000), (true, 1000), (false, 7), (true, 7), (true, 705)];
    for (at, (newest_first, limit)) in
        cases.into_iter().chain([(false, 70), (true, 70)]).enumerate()
    {
        if at == cases.len() {
            rig.compress();
        }
        let found = rig.search(&Search { newest_first, limit, ..Search::default() });
        let mut ids = Vec::from_iter(found.iter().map(|found| found.row()["id"].clone()));
        newest_first.then(|| ids.reverse());
        assert_eq!((ids.len(), &ids), (705, &written), "{newest_first} {limit}");
    }
}

#[test]
fn a_small_call_takes_at_most_200_bytes_at_rest() {
    const CALLS: u64 = 3000;
    let kinds = [("read", false, 1), ("write", true, 1), ("write", true, 20)];
    for (effect, is_new, callers) in kinds {
        let mut rig = Rig::new();
        let (mut chain, began, mut ended) = (rig.chain(), clock::now(), Vec::new());
        for number in 0..CALLS {
            let name = rand::random_range(0..callers).to_string();
            let caller = json!({
                "issuer": "idp", "principal": name, "tenant": "acme", "agent": "bot", "session": name,
                "groups": ["staff"], "scopes": [],
            });
            let document = if is_new { clock::new_id().to_string() } else { OPEN.into() };
            let access = json!({
                "upstream": "docs", "target": {"tool": "report"}, "effect": effect,
                "resources": [{"class": "document", "id": document}],
            });
            // Each call has other arguments, and they come at 200 a second.
            let time = began + 5 * number;
            let id =
                || uuid::Builder::from_unix_timestamp_millis(time, &rand::random()).into_uuid();
            let (question, request) = (rig.question(caller, access), Some(Digest(rand::random())));
            let decision = Decision {
                id: id(),
                execution: id(),
                time,
                question,
                request,
                ..rig.decision(OPEN)
            };
            ended.push(Ended(decision.execution, Outcome::Succeeded, rand::random_range(5..50)));
            chain.append([Receipt::Decision(decision)].iter()).unwrap();
            if number % 200 == 199 {
                chain.append([Receipt::Outcomes(std::mem::take(&mut ended))].iter()).unwrap();
                chain.tend().unwrap();
            }
        }
        chain.close().unwrap();
        rig.head = Some(chain.head());
        rig.compress();
        let files = fs::read_dir(rig.path()).unwrap().map(|file| file.unwrap().metadata().unwrap());
        let bytes: u64 = files.filter(|file| file.is_file()).map(|file| file.len()).sum();
        println!("{effect} by {callers}: {} bytes a call", bytes / CALLS);
        assert!(bytes / CALLS <= 200);
        assert_eq!((rig.verify().receipts, rig.verify().problems), (CALLS, vec![]));
    }
}

#[test]
fn a_segment_of_the_first_release_reads_the_same_once_it_is_compressed() {
    let state = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/0.1.0/embedded/state");
    let mut rig = Rig::new();
    let secret = fs::read_to_string(state.join("secret")).unwrap();
    rig.secret = Arc::new(Secret::new(secret.trim()).unwrap());
    let released = state.join("receipts");
    for file in walkdir::WalkDir::new(&released).into_iter().map(Result::unwrap) {
        if file.file_type().is_file() {
            fs::copy(file.path(), rig.path().join(file.path().strip_prefix(&released).unwrap()))
                .unwrap();
        }
    }
    let read = || {
        let names = rig.names();
        assert!(names.len() > 20 && names.iter().all(Option::is_some));
        assert_eq!([rig.verify().problems, rig.replay().problems], [[""; 0]; 2]);
        (names, rig.verify().receipts, rig.replay().receipts)
    };
    let before = read();
    rig.compress();
    assert_eq!((read(), rig.segments()[0].extension()), (before, Some("zst".as_ref())));
}

#[test]
fn every_question_opens_as_it_was_asked() {
    let mut rig = Rig::new();
    let accesses = [
        json!({"target": "upstream"}),
        json!({"target": {"resource": "doc://a"}, "links": ["doc://b", ""]}),
        json!({"target": {"resource": "doc://c"}, "links": ["doc://d", "doc://e"]}),
        json!({"target": {"prompt": "p"}, "facts": {"a": {"long": 1}, "b": "unknown"}}),
        json!({"facts": {"a": {"bool": true}, "b": {"decimal": "1.50"}, "c": {"string": "s"}}}),
        json!({"target": {"prompt": "p"}, "facts": {"a": "unknown", "b": {"strings": ["x"]}}}),
        json!({"resources": [{"class": "c"}, {"class": "f", "id": "/a", "alias": "/b", "path": true}]}),
        json!({"resources": [{"class": "c", "id": "x".repeat(2000)}], "other_facts": {"a": [null]}}),
    ];
    let mut asked = Vec::new();
    for (name, groups) in
        [("a", vec![]), ("b", vec!["x", "y"]), ("c", vec!["x", "y"]), ("a", vec![])]
    {
        for changes in &accesses {
            let mut access = json!({"upstream": "docs", "target": {"tool": "t"}, "effect": "read"});
            access.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            let caller = json!({"issuer": "i", "principal": name, "groups": groups, "scopes": []});
            asked.push(rig.question(caller, access));
        }
    }
    let decision =
        |question: &Arc<_>| Decision { question: Arc::clone(question), ..rig.decision(OPEN) };
    rig.write(Vec::from_iter(asked.iter().map(decision).map(Receipt::Decision)));
    rig.compress();
    let found = rig.find(Filter::default());
    assert_eq!(found.len(), asked.len());
    for (found, question) in found.iter().zip(asked) {
        let opened = Revealer::new(&rig.secret).asked(found).unwrap();
        assert_eq!((&opened.caller, &opened.access), (&question.caller.identity, &question.access));
    }
}

#[test]
fn one_tenants_flood_leaves_room_in_the_queue_for_others_and_for_cancels() {
    let (rig, queue) = (Rig::new(), Queue::new());
    let queued = |tenant| {
        let decision = rig.decision_of(tenant, "secret-ann", &"x".repeat(3000));
        Queued::new(Some(Receipt::Decision(decision)), None)
    };
    let is_behind = |tenant| {
        queue.is_behind(&rig.decision_of(tenant, "secret-ann", OPEN).question.caller, u64::MAX)
    };
    queue.push(queued("quiet")).unwrap();
    let mut bytes = 0;
    while let Some(next) = Some(queued("loud")).filter(|next| queue.has_room(next)) {
        assert_eq!(is_behind("loud"), bytes > (3 << 20) - next.bytes / 2);
        assert!(!is_behind("quiet") || bytes > 5 << 20);
        bytes += next.bytes;
        queue.push(next).unwrap();
    }
    assert!((5 << 20..7 << 20).contains(&bytes) && queue.has_room(&queued("quiet")));
    let event = Event::new(Happening::Revoked, clock::new_id(), None, std::iter::empty());
    assert!(queue.has_room(&Queued::new(Some(Receipt::Event(event)), None)));
    std::iter::from_fn(|| queue.pop()).for_each(|written| queue.release(&written));
    assert!(!is_behind("loud"));
}

#[test]
fn a_long_tail_is_read_in_parts() {
    let (rig, about) = (Rig::new(), clock::new_id());
    let line = json!({
        "v": 1, "seq": 0, "time": "", "type": "event", "id": about, "event": "revoked",
        "about": about, "subjects": {}, "names": "", "replica": "", "key": "", "prev": "00".repeat(32),
    });
    for (first, count) in [(1, 50_000), (50_001, 2)] {
        let text = format!("{line}\n").repeat(count);
        fs::write(Segment::new(rig.path(), REPLICA, first).path, text).unwrap();
    }
    let first = Tail::read(rig.path(), &HashMap::new(), &Default::default()).unwrap();
    let rest = Tail::read(rig.path(), &HashMap::new(), &first.ends).unwrap();
    let parts = [first, rest].map(|tail| (tail.events.len(), tail.has_more, tail.has_gap));
    assert_eq!(parts, [(50_000, true, false), (2, false, false)]);
}

#[test]
fn questions_are_erased_before_their_receipts() {
    let mut rig = Rig::new();
    (0..2).for_each(|_| rig.run(2));
    rig.settings.question_retention = Some(Duration::from_secs(3600));
    let written = SystemTime::now() - Duration::from_secs(3601);
    File::open(&rig.segments()[0]).unwrap().set_modified(written).unwrap();
    let chain = Chain::recover(
        rig.path().into(),
        REPLICA.into(),
        rig.secret.clone(),
        rig.settings,
        rig.head,
    );
    chain.unwrap().tend().unwrap();
    let names = rig.names();
    let principals: Value = names.into_iter().map(|own| json!(own)["principal"].clone()).collect();
    assert_eq!(principals, json!([null, null, "secret-ann", "secret-ann"]));
    assert_eq!((rig.verify().receipts, rig.verify().problems), (4, vec![]));
}

struct Rig {
    receipts: TempDir,
    state: TempDir,
    secret: Arc<Secret>,
    settings: config::Receipts,
    policy: Digest,
    /// The store's copy.
    head: Option<Head>,
}

impl Rig {
    fn new() -> Self {
        let (receipts, state) = (tempdir().unwrap(), tempdir().unwrap());
        let secret = Arc::new(Secret::new("secret").unwrap());
        fs::write(state.path().join("a.cedar"), POLICY).unwrap();
        let files = config::PolicyFiles { dir: state.path().into(), entities: None };
        let sources = Sources::read(Some(&files), &Default::default()).unwrap();
        let policy = Archive::new(receipts.path(), secret.clone()).keep(&sources).unwrap().hash;
        Self { receipts, state, secret, settings: Default::default(), policy, head: None }
    }

    fn path(&self) -> &Path {
        self.receipts.path()
    }

    /// What [`POLICY`] says of reading `document`. Whatever must stay hidden begins with `secret-`.
    fn decision(&self, document: &str) -> Decision {
        self.decision_of("secret-acme", "secret-ann", document)
    }

    fn question(&self, identity: Value, access: Value) -> Arc<Question> {
        let bind = Bind { session: true, connection: false };
        let caller = Caller::new(serde_json::from_value(identity).unwrap(), bind, &self.secret);
        Question::new(caller.into(), serde_json::from_value(access).unwrap(), &self.secret)
    }

    fn decision_of(&self, tenant: &str, principal: &str, document: &str) -> Decision {
        let identity = json!({
            "issuer": "secret-idp", "principal": principal, "tenant": tenant,
            "agent": "secret-bot", "purpose": "secret-why", "session": "secret-login",
            "groups": ["secret-team"], "scopes": ["secret-scope"],
        });
        let access = json!({
            "upstream": "docs", "target": {"tool": "report"}, "effect": "read",
            "resources": [{"class": "document", "id": document}], "links": ["secret-uri"],
            "facts": {"note": {"string": "secret-note"}},
        });
        let policy = if document == BARRED { "deny" } else { "allow" };
        let facts = json!({"checkpoint": "protected_read", "policy": policy, "confirmed": true});
        Decision {
            id: clock::new_id(),
            time: clock::now(),
            execution: clock::new_id(),
            continues: None,
            task: None,
            method: "tools/call",
            request: Some(self.secret.digest("request", &[document.as_bytes()])),
            question: self.question(identity, access),
            facts: serde_json::from_value::<Facts>(facts).unwrap(),
            step: Default::default(),
            instead_of: None,
            policy: Some(self.policy),
            basis: Default::default(),
            items: None,
            repeatable: false,
        }
    }

    fn receipt(&self) -> Receipt {
        Receipt::Decision(self.decision(OPEN))
    }

    /// A gateway starts, writes one segment and stops.
    fn write(&mut self, receipts: impl IntoIterator<Item = Receipt>) {
        let mut chain = self.chain();
        let entries: Vec<_> = receipts.into_iter().collect();
        chain.make_room().unwrap();
        chain.append(entries.iter()).unwrap();
        chain.close().unwrap();
        self.head = Some(chain.head());
    }

    fn chain(&self) -> Chain {
        let (folder, secret) = (self.path().into(), self.secret.clone());
        Chain::recover(folder, REPLICA.into(), secret, self.settings, self.head).unwrap()
    }

    fn compress(&self) {
        for segment in Segment::list(self.path()).unwrap().into_values().flatten() {
            Index::make(&segment, &self.secret, || true).unwrap().1.unwrap();
            segment.compress(|| true).unwrap();
        }
    }

    fn searcher(&self) -> Searcher {
        Searcher::new(self.path().into(), self.secret.clone())
    }

    /// Goes through every page.
    fn search(&self, search: &Search) -> Vec<Found> {
        let (searcher, mut found) = (self.searcher(), Vec::new());
        for segments in searcher.replicas().unwrap().values() {
            let mut after = None;
            loop {
                let page = search.page(segments, after).unwrap();
                assert!(page.hits.len() <= search.limit);
                found.extend(page.hits.into_iter().map(|hit| hit.receipt));
                let Some(reached) = page.reached else { break };
                after = Some(reached.seq);
            }
        }
        found
    }

    fn find(&self, filter: Filter) -> Vec<Found> {
        self.search(&Search { filter, limit: 1000, ..Search::default() })
    }

    fn names(&self) -> Vec<Option<serde_json::Map<String, Value>>> {
        let mut revealer = Revealer::new(&self.secret);
        self.find(Filter::default()).iter().map(|found| revealer.shown(found, true)).collect()
    }

    fn run(&mut self, receipts: usize) {
        self.write(Vec::from_iter((0..receipts).map(|_| self.receipt())));
    }

    async fn journal(&self) -> (Journal, Arc<Embedded>) {
        let store = Arc::new(Embedded::open(&self.state.path().join("store"), "key").unwrap());
        let (folder, secret) = (self.path().into(), self.secret.clone());
        let journal = Journal::open(folder, REPLICA.into(), secret, self.settings, store.clone());
        (journal.await.unwrap(), store)
    }

    async fn close(&mut self, journal: &Journal, store: &Embedded) {
        journal.close().await;
        self.head = Journal::stored_heads(store).await.unwrap().remove(REPLICA);
    }

    fn verify(&self) -> Report {
        let heads = self.head.iter().map(|head| (REPLICA.to_owned(), *head)).collect();
        verify(self.path(), &self.secret.public_keys, &heads, &|_, _| {}).unwrap()
    }

    fn replay(&self) -> Report {
        replay(self.path(), &self.secret, None, &|_, _| {}).unwrap()
    }

    fn segments(&self) -> Vec<PathBuf> {
        Segment::list(self.path()).unwrap().into_values().flatten().map(|s| s.file()).collect()
    }

    fn read(&self) -> Lines {
        let lines = |file| fs::read_to_string(file).unwrap().lines().map(String::from).collect();
        self.segments().iter().map(lines).collect()
    }

    fn lines(&self, kind: &str) -> Vec<Value> {
        let lines = self.read().into_iter().flatten().map(|line| line.parse::<Value>().unwrap());
        lines.filter(|line| line["type"] == kind).collect()
    }

    /// A segment that is left with no line is removed.
    fn rewrite(&self, change: impl FnOnce(&mut Lines)) {
        let mut segments = self.read();
        change(&mut segments);
        for (file, lines) in self.segments().iter().zip(segments) {
            if lines.is_empty() {
                fs::remove_file(file).unwrap()
            } else {
                fs::write(file, lines.join("\n") + "\n").unwrap()
            }
        }
    }
}

/// Mends every `prev`, which takes no secret.
fn relink(segments: &mut Lines) {
    let mut prev = [0; 32];
    for line in segments.iter_mut().flatten() {
        *line = format!(
            r#"{}"prev":"{}"}}"#,
            line.rsplit_once(r#""prev":"#).unwrap().0,
            hex::encode(prev)
        );
        prev = sha256(line.as_bytes());
    }
}

#[track_caller]
fn assert_says(findings: &[String], expected: &str) {
    assert!(findings.iter().any(|finding| finding.contains(expected)), "{expected}: {findings:#?}");
}
