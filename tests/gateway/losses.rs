//! No lost or damaged record widens what anyone may do, and no act is acknowledged unrecorded.

use std::fs;

use rustix::process::Signal;
use tokio::join;

use crate::support::*;

const STORE: &str = ".leasegate/store.redb";
const ACCEPT: &str = "--accept-lost-revocations";
const NO_LEAK: &str = r#"forbid (principal, action == Action::"publish", resource) when { context.recently_read.contains("document") };"#;

fn tables() -> String {
    TOOLS
        .replace("pay = {", "pay = { effect = 'publish',")
        .replace("save = {", "save = { approval = true,")
}

impl Gateway {
    fn copy(&self, from: &str, to: &str) {
        fs::copy(self.path(from), self.path(to)).unwrap();
    }

    async fn restart(&mut self, signal: Signal) {
        self.stop(signal).await;
        self.serve(&[]).await;
    }

    async fn refuses_to_start(&self, words: &str) {
        let ran = self.run(&["serve", "--listen", "127.0.0.1:0"]).await;
        assert!(!ran.ok && ran.err.contains(words), "{}", ran.err);
    }
}

impl Client {
    async fn read_a_document(&self) {
        self.fetch(&self.start("report", json!({ "doc": "plan" })).await).await.text();
    }

    async fn publish(&self) -> Reply {
        self.call("pay", json!({ "amount": 1 })).await
    }
}

#[tokio::test]
async fn a_store_that_lacks_a_revocation_keeps_the_gateway_from_starting() {
    for damage in ["emptied", "deleted", "older"] {
        let Rig { server, mut gateway, alice } = Rig::new(Era::New).await;
        gateway.stop(Signal::TERM).await;
        gateway.copy(STORE, "older");
        gateway.serve(&[]).await;
        gateway.revoke(json!({ "principal": "alice" })).await;
        gateway.stop(Signal::KILL).await;
        gateway.copy(STORE, "latest");
        gateway.ok(&["receipts", "verify"]).await;
        match damage {
            "emptied" => gateway.write(STORE, ""),
            "deleted" => fs::remove_file(gateway.path(STORE)).unwrap(),
            _ => gateway.copy("older", STORE),
        }
        gateway.refuses_to_start(ACCEPT).await;
        // A command writes receipts, and that must not make the loss look settled.
        gateway.ok(&["keys", "create", "--principal", "carol"]).await;
        let verified = gateway.run(&["receipts", "verify"]).await;
        assert!(!verified.ok && (verified.out + &verified.err).contains("is missing a revocation"));
        gateway.refuses_to_start(ACCEPT).await;
        if damage == "older" {
            let search = ["receipts", "search", "--event", "revoked", "--reveal"];
            assert!(gateway.ok(&search).await.contains("alice"));
            gateway.serve(&[ACCEPT]).await;
            gateway.event("loss_accepted").await;
            gateway.restart(Signal::KILL).await;
            assert_eq!(alice.at(&gateway).save("plan").await.text(), "saved");
        } else {
            gateway.copy("latest", STORE);
            gateway.serve(&[]).await;
            assert_eq!(alice.at(&gateway).save("plan").await.status, 401);
            assert_eq!(server.log.count("tools/call"), 0);
        }
    }
}

#[tokio::test]
async fn an_older_store_brings_back_no_grant_or_cancelled_task_and_forgets_no_read() {
    for is_older in [false, true] {
        let Rig { server, mut gateway, alice } = Rig::with(Era::New, &tables()).await;
        gateway.forbid(NO_LEAK).await;
        let (bob, carol) =
            join!(gateway.client(Era::New, "bob"), gateway.client(Era::New, "carol"));
        let task = carol.report(&gateway.gate("gate")).await;
        assert!(alice.save("plan").await.is_pending());
        gateway.approve(json!({ "uses": 2 })).await;
        gateway.stop(Signal::TERM).await;
        gateway.copy(STORE, "older");
        gateway.serve(&[]).await;
        assert_eq!(alice.at(&gateway).save("plan").await.text(), "saved");
        carol.at(&gateway).about("tasks/cancel", &task).await.result();
        // What was lifted again is no loss.
        gateway.lift(&gateway.revoke(json!({ "principal": "nobody" })).await).await;
        gateway.stop(Signal::KILL).await;
        if is_older {
            gateway.copy("older", STORE);
        }
        gateway.serve(&[]).await;
        assert_eq!(gateway.lease_record(&task).await["cancel"]["cause"], "owner");
        assert_eq!(alice.at(&gateway).save("plan").await.is_pending(), is_older);
        assert_eq!(bob.at(&gateway).publish().await.mentions("paid 1"), !is_older);
        assert_eq!(server.log.count("tools/call"), if is_older { 2 } else { 4 });
    }
}

#[tokio::test]
async fn a_store_that_is_older_than_the_oldest_receipt_keeps_the_gateway_from_starting() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    gateway.stop(Signal::TERM).await;
    gateway.copy(STORE, "older");
    for _ in 0..2 {
        gateway.serve(&[]).await;
        assert_eq!(alice.at(&gateway).echo().await.text(), "hello");
        gateway.stop(Signal::TERM).await;
    }
    // As retention would, this removes all segments but the last.
    for plain in gateway.segments().iter().rev().skip(1) {
        fs::remove_file(plain)
            .or_else(|_| fs::remove_file(plain.with_extension("jsonl.zst")))
            .unwrap();
    }
    gateway.copy(STORE, "latest");
    gateway.copy("older", STORE);
    gateway.refuses_to_start("older than the oldest receipt").await;
    gateway.copy("latest", STORE);
    gateway.serve(&[]).await;
    assert_eq!(alice.at(&gateway).echo().await.text(), "hello");
}

#[tokio::test]
async fn an_older_store_lets_no_approved_round_be_answered_again() {
    for is_older in [false, true] {
        let Rig { server, mut gateway, alice } =
            Rig::with(Era::New, "tools.ask.approval = true").await;
        assert!(alice.call("ask", json!({})).await.is_pending());
        gateway.approve(json!({})).await;
        let state = alice.call("ask", json!({})).await.result()["requestState"].clone();
        let answers = json!({ "name": { "action": "accept", "content": { "name": "Ann" } } });
        let round = json!({ "name": "ask", "arguments": {}, "requestState": state, "inputResponses": answers });
        gateway.stop(Signal::TERM).await;
        gateway.copy(STORE, "older");
        gateway.serve(&[]).await;
        if is_older {
            assert_eq!(alice.at(&gateway).rpc("tools/call", round.clone()).await.text(), "thanks");
            gateway.stop(Signal::KILL).await;
            gateway.copy("older", STORE);
            gateway.serve(&[]).await;
        }
        assert_eq!(alice.at(&gateway).rpc("tools/call", round).await.mentions("thanks"), !is_older);
        assert_eq!(server.log.count("tools/call"), 2);
    }
}

#[tokio::test]
async fn a_read_is_not_forgotten_when_a_crash_is_mended_with_an_older_store() {
    let Rig { server, mut gateway, alice } = Rig::with(Era::New, &tables()).await;
    gateway.forbid(NO_LEAK).await;
    gateway.stop(Signal::TERM).await;
    gateway.copy(STORE, "older");
    gateway.serve(&[]).await;
    assert_eq!(alice.at(&gateway).publish().await.text(), "paid 1");
    alice.at(&gateway).read_a_document().await;
    gateway.stop(Signal::KILL).await;
    gateway.copy("older", STORE);
    gateway.serve(&[]).await;
    assert_eq!(alice.at(&gateway).publish().await.code(), DENY);
    assert_eq!(server.log.count("tools/call"), 2);
}

#[tokio::test]
async fn a_replica_that_missed_a_read_and_finds_redis_empty_assumes_the_worst() {
    let mut fleet = Fleet::on(Redis::start("").await, Era::New, &tables()).await;
    fleet.two.forbid(NO_LEAK).await;
    let alice = fleet.two.client(Era::New, "alice").await;
    assert_eq!(alice.publish().await.text(), "paid 1");
    fleet.two.stop(Signal::TERM).await;
    alice.at(&fleet.one).read_a_document().await;
    fleet.one.stop(Signal::TERM).await;
    fleet.redis.ask::<()>("FLUSHALL");
    fleet.redis.skip_first_wait();
    fleet.two.serve(&[]).await;
    assert_eq!(alice.at(&fleet.two).publish().await.code(), DENY);
}

#[tokio::test]
async fn a_restore_brings_back_no_spent_grant() {
    let Rig { server, mut gateway, alice } = Rig::with(Era::New, &tables()).await;
    assert!(alice.save("plan").await.is_pending());
    gateway.approve(json!({})).await;
    gateway.ok(&["backup", "backup.json"]).await;
    assert_eq!(alice.save("plan").await.text(), "saved");
    gateway.stop(Signal::TERM).await;
    gateway.ok(&["restore", "backup.json"]).await;
    gateway.serve(&[]).await;
    assert!(alice.at(&gateway).save("plan").await.is_pending());
    assert_eq!(server.log.count("tools/call"), 1);
    gateway.approve(json!({})).await;
    assert_eq!(alice.at(&gateway).save("plan").await.text(), "saved");
}

async fn on(redis: &Redis, server: &Peer, more: &str) -> Gateway {
    redis.skip_first_wait();
    let config = format!("{}{more}\n[upstreams.docs]\nurl = '{}'", redis.store(), server.url());
    let gateway = Gateway::start(&(config + &tables())).await;
    gateway.ready(true).await;
    gateway
}

#[tokio::test]
async fn a_replica_starts_without_its_copy_only_while_redis_has_the_log() {
    let (redis, server) = join!(Redis::start(""), Peer::server(Era::New));
    let mut gateway = on(&redis, &server, "").await;
    let alice = gateway.client(Era::New, "alice").await;
    gateway.revoke(json!({ "principal": "alice" })).await;
    gateway.stop(Signal::TERM).await;
    fs::remove_file(gateway.path(STORE)).unwrap();
    gateway.ok(&["receipts", "verify"]).await;
    gateway.serve(&[]).await;
    assert_eq!(alice.at(&gateway).echo().await.status, 401);
    gateway.stop(Signal::TERM).await;

    fs::remove_file(gateway.path(STORE)).unwrap();
    redis.ask::<()>("FLUSHALL");
    redis.skip_first_wait();
    gateway.refuses_to_start(ACCEPT).await;
}

#[tokio::test]
async fn a_second_replica_from_a_copy_of_a_state_folder_is_refused() {
    let (redis, server) = join!(Redis::start(""), Peer::server(Era::New));
    let mut first = on(&redis, &server, "").await;
    let alice = first.client(Era::New, "alice").await;
    let mut second = Gateway::empty();
    for file in ["leasegate.toml", "policies/main.cedar", ".leasegate/replica"] {
        second.write(file, &first.read(file));
    }
    second.refuses_to_start("under this replica's name").await;
    assert_eq!(alice.echo().await.text(), "hello");
    // The control: once the first has died, the name is free.
    first.stop(Signal::KILL).await;
    second.serve(&[]).await;
    assert_eq!(alice.at(&second).echo().await.text(), "hello");
}

#[tokio::test]
async fn after_redis_loses_records_grants_are_spent_and_everything_was_read() {
    for fault in ["a restart that keeps all", "a flush", "older data"] {
        let (mut redis, server) = join!(Redis::start("save ''"), Peer::server(Era::New));
        let gateway = on(&redis, &server, "").await;
        gateway.forbid(NO_LEAK).await;
        let (alice, bob) =
            join!(gateway.client(Era::New, "alice"), gateway.client(Era::New, "bob"));
        let carol = gateway.client(Era::New, "carol").await;
        assert_eq!(carol.publish().await.text(), "paid 1", "a first start is no loss");
        assert!(bob.save("plan").await.is_pending());
        gateway.approve(json!({ "uses": 2 })).await;
        redis.ask::<()>("SAVE");
        assert_eq!(bob.save("plan").await.text(), "saved");
        alice.read_a_document().await;
        if fault == "a flush" {
            redis.ask::<()>("FLUSHALL");
        } else {
            if fault != "older data" {
                redis.ask::<()>("SAVE");
            }
            redis.kill().await;
            redis.run().await;
        }
        wait("it is noticed", async || gateway.read("log").contains("were put back")).await;
        gateway.ready(true).await;
        let (is_lost, calls) =
            (fault != "a restart that keeps all", server.log.count("tools/call"));
        assert_eq!(alice.publish().await.code(), DENY, "{fault}");
        alice.read_a_document().await;
        assert_eq!(alice.publish().await.code(), DENY, "{fault}");
        assert_eq!(carol.publish().await.mentions("paid 1"), !is_lost, "{fault}");
        assert_eq!(bob.save("plan").await.is_pending(), is_lost, "{fault}");
        assert_eq!(server.log.count("tools/call") - calls, if is_lost { 1 } else { 3 });
    }
}

#[tokio::test]
async fn a_flush_gives_no_users_place_to_a_namesake() {
    let more = "headers.X-User = '{principal}'";
    let fleet = Fleet::on(Redis::start("").await, Era::New, more).await;
    let own = fleet.one.member(Era::New, "acme", "admin").await;
    let namesake = fleet.two.member(Era::New, "globex", "admin").await;
    assert_eq!(own.echo().await.text(), "hello");
    fleet.redis.ask::<()>("FLUSHALL");
    for gateway in [&fleet.one, &fleet.two] {
        wait("it is noticed", async || gateway.read("log").contains("were put back")).await;
    }
    fleet.ready(true).await;
    assert_eq!(namesake.echo().await.code(), DENY);
    assert_eq!(own.at(&fleet.two).echo().await.text(), "hello");
    assert_eq!(fleet.server.log.count("tools/call"), 2);
}

#[tokio::test]
async fn lost_reads_count_for_as_long_as_reads_are_remembered() {
    let (redis, server) = join!(Redis::start(""), Peer::server(Era::New));
    let gateway = on(&redis, &server, "content.remember_reads = '3s'").await;
    gateway.forbid(NO_LEAK).await;
    let alice = gateway.client(Era::New, "alice").await;
    alice.read_a_document().await;
    redis.ask::<()>("FLUSHALL");
    wait("it is noticed", async || gateway.read("log").contains("have read every resource class"))
        .await;
    wait("publishing works again", async || alice.publish().await.mentions("paid 1")).await;
}

#[tokio::test]
async fn a_task_record_that_does_not_open_holds_up_no_other() {
    let (redis, mut mock) = join!(Redis::start(""), Mock::start());
    redis.skip_first_wait();
    let config = format!("{}[upstreams.docs]\nurl = '{}'\n{SEALED}", redis.store(), mock.url());
    let gateway = Gateway::start(&config).await;
    gateway.ready(true).await;
    let (alice, mut tasks) = (gateway.client(Era::New, "alice").await, Vec::new());
    for id in ["t1", "t2", "t3"] {
        let task = created(Era::New, task_object(id, "working", "2026-01-05T00:00:00Z"));
        tasks.push(mock.during(alice.start("report", json!({})), |call| call.reply(task)).await);
    }
    let [garbled, tampered, whole] = &*tasks else { panic!() };
    let record: String = redis.ask(&format!("HGET {{leasegate}}:tasks {tampered}"));
    let record = record.replace(r#""record":""#, r#""record":"AAAA"#);
    for (task, record) in [(garbled, "{"), (tampered, &record)] {
        redis.ask::<()>(&format!("HSET {{leasegate}}:tasks {task} {record}"));
        redis.ask::<()>(&format!("ZADD {{leasegate}}:due 1 {task}"));
    }
    // A cancel that the server has failed is the sweeper's to send again.
    let fail = async {
        mock.expect("tasks/get").await.respond(500, &[], "");
    };
    join!(alice.about("tasks/cancel", whole), fail).0.result();
    let cancelled = until("the cancel is sent again", async || {
        let asked = mock.next().await;
        let id = asked.message["params"]["taskId"].as_str().unwrap().to_owned();
        if asked.message["method"] == "tasks/cancel" {
            return Some(id);
        }
        asked.reply(task_object(&id, "working", "2026-01-05T00:00:00Z"));
        None
    });
    assert_eq!(cancelled.await, "t3");
    assert!(gateway.metrics().await.contains("leasegate_unreadable_tasks 2\n"));
    for task in [garbled, tampered] {
        assert_eq!(
            gateway.read("log").matches(&format!("task {task} cannot be decrypted")).count(),
            1
        );
    }
    assert_eq!(gateway.task_records().await.len(), 1);
}

/// Notes how long a segment of the receipts was at each sync: all that a power cut would leave.
const SYNC_WATCHER: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int fdatasync(int file) {
    char link[64], path[4096] = {0};
    struct stat status;
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    int is_segment = readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".jsonl");
    fstat(file, &status);
    int outcome = ((int (*)(int))dlsym(RTLD_NEXT, "fdatasync"))(file);
    if (is_segment) {
        FILE *log = fopen("synced", "a");
        fprintf(log, "%ld\n", (long)status.st_size);
        fclose(log);
    }
    return outcome;
}
"#;

#[tokio::test]
async fn an_operators_act_and_a_side_effect_are_on_disk_before_they_count() {
    let mut mock = Mock::start().await;
    let mut gateway = Gateway::configured(&format!(
        "[upstreams.docs]\nurl = '{}'\ntools.save.approval = true",
        mock.url()
    ));
    gateway.write("watcher.c", SYNC_WATCHER);
    gateway.write("synced", "0\n");
    let mut compile = std::process::Command::new("cc");
    compile.args(["-shared", "-fPIC", "-o", "watcher.so", "watcher.c", "-ldl"]);
    assert!(compile.current_dir(&gateway.folder).status().unwrap().success());
    gateway.env.push(("LD_PRELOAD", gateway.gate("watcher.so")));
    gateway.serve(&[]).await;
    let on_disk = |words: &str| {
        let length = json_lines(&gateway.read("synced")).pop().unwrap().as_u64().unwrap() as usize;
        let text = gateway.segments().first().map(|file| fs::read_to_string(file).unwrap());
        text.unwrap_or_default().get(..length).unwrap().matches(words).count()
    };
    // Several rounds, so that the sync of each second cannot pass this by chance.
    for round in 1..=4 {
        let alice = gateway.client(Era::New, "alice").await;
        assert_eq!(on_disk(r#""event":"key_created""#), round);
        assert!(alice.save("plan").await.is_pending());
        gateway.approve(json!({})).await;
        assert_eq!(on_disk(r#""event":"approved""#), round);
        let serve = |call: Asked| {
            let allowed = r#""checkpoint":"side_effect","policy":"allow""#;
            assert_eq!(on_disk(allowed), round);
            call.reply(text_result("saved"));
        };
        assert_eq!(mock.during(alice.save("plan"), serve).await.text(), "saved");
        let revocation = gateway.revoke(json!({ "principal": "alice" })).await;
        assert_eq!(on_disk(r#""event":"revoked""#), round);
        gateway.lift(&revocation).await;
        assert_eq!(on_disk(r#""event":"lifted""#), round);
    }
}
