//! What receipts take on disk, and who is refused when little is left.

use std::fs;

use rustix::process::Signal;

use crate::support::*;

const STATE: &str = ".leasegate/receipts";

/// The usual tools, where `echo` reads a document.
fn tools() -> String {
    let document = r#"resources = [{ class = "document", at = "/doc", optional = true }]"#;
    TOOLS.replace("echo = {", &format!("echo = {{ {document},"))
}

/// Nothing can compress it.
fn new_name(words: usize) -> String {
    (0..words).map(|_| format!("{:x}", rand::random::<u64>())).collect()
}

/// Calls until it is refused. Returns how many calls passed, and the refusal.
async fn flood(client: &Client) -> (usize, Reply) {
    for count in 0.. {
        let reply = client.call("echo", json!({ "text": "hello", "doc": new_name(60) })).await;
        if reply.body.get("error").is_some() {
            return (count, reply);
        }
    }
    unreachable!()
}

#[track_caller]
fn assert_over_share(reply: &Reply) {
    assert_eq!((reply.code(), &reply.data()["forwarded"]), (RETRY, &json!("no")));
    assert!(reply.mentions("has used its share"), "{}", reply.body);
}

/// Restarts the gateway, and waits until all closed segments but the newest are compressed.
async fn restart(gateway: &mut Gateway, how: Signal) {
    gateway.stop(how).await;
    let last = gateway.segments().pop().unwrap();
    gateway.serve(&[]).await;
    let is_done = || gateway.receipt_files(".jsonl").iter().all(|plain| *plain >= last);
    wait("the segments are compressed", async || is_done()).await;
}

#[tokio::test]
async fn near_the_cap_only_those_over_their_share_are_refused_also_after_a_crash() {
    let more = format!("{}[receipts]\nmax_size = '400 KiB'", tools());
    let Rig { server, mut gateway, alice } = Rig::with(Era::New, &more).await;
    let (bob, carol) =
        (gateway.client(Era::New, "bob").await, gateway.member(Era::New, "globex", "carol").await);
    let task = alice.report(&gateway.gate("never")).await;
    let mut served = 1;
    for _ in 0..2 {
        // Compression may make a little room again.
        let (count, refused) = flood(&alice.at(&gateway)).await;
        assert!(if served == 1 { count > 100 } else { count < 40 }, "{count}");
        assert_over_share(&refused);
        for other in [&bob, &carol] {
            assert_eq!(other.at(&gateway).save("plan").await.text(), "saved");
        }
        assert_eq!(alice.at(&gateway).status(&task).await, "working");
        served += count + 2;
        assert_eq!(server.log.count("tools/call"), served);
        assert!(gateway.metrics().await.contains("calls_over_receipt_share_total 1\n"));
        assert!(gateway.read("log").contains("over its share of the receipts"));
        assert_eq!(gateway.json(&["whoami"]).await["over_receipt_share"], json!(["acme"]));
        gateway.ready(true).await;
        restart(&mut gateway, Signal::KILL).await;
    }
    assert_eq!(gateway.receipts_gauge("days_left").await, 0);

    // A tenant gains nothing by having more principals.
    for name in ["p1", "p2", "p3", "p4"] {
        assert_over_share(&flood(&gateway.client(Era::New, name).await).await.1);
    }
    assert_eq!(carol.at(&gateway).save("plan").await.text(), "saved");
    assert!(gateway.receipts_gauge("bytes").await < 370 << 10);

    let alice = alice.at(&gateway);
    assert_over_share(&alice.echo().await);
    alice.about("tasks/cancel", &task).await.result();
    gateway.revoke(json!({ "principal": "alice" })).await;
    for event in ["cancelled", "revoked"] {
        gateway.event(event).await;
    }
    assert!(
        gateway.receipts().iter().all(|line| line["first"].as_u64().is_none_or(|own| own == 1))
    );
    gateway.ok(&["receipts", "verify"]).await;
}

#[tokio::test]
async fn the_rechecks_of_one_callers_tasks_do_not_fill_the_room_of_others() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    let (carol, gate) = (gateway.member(Era::New, "globex", "carol").await, gateway.gate("never"));
    for _ in 0..10 {
        alice.start("report", json!({ "doc": new_name(1000), "gate": gate })).await;
    }
    let task = alice.report(&gate).await;
    gateway.stop(Signal::TERM).await;
    // A tenth stays free, and each task's question would take nearly that in a new segment.
    let cap = gateway.segments()[0].metadata().unwrap().len() * 10 / 9;
    let config = gateway.read("leasegate.toml");
    gateway.write("leasegate.toml", &format!("{config}\n[receipts]\nmax_size = '{cap} B'"));
    gateway.serve(&[]).await;
    gateway.forbid(NO_PLAN).await;
    assert_eq!(gateway.cancel_of(&task).await["cause"], "denied");
    assert_eq!(carol.at(&gateway).save("notes").await.text(), "saved");
    let lines = json_lines(&segment_text(&gateway.segments()[1]));
    let rechecks = lines.iter().filter(|line| line["method"] == "(watchdog)");
    assert_eq!(Value::from_iter(rechecks.map(|line| line["verdict"].clone())), json!(["deny"]));
}

#[tokio::test]
async fn strangers_at_a_public_upstream_have_a_share_too() {
    let server = Peer::server(Era::New).await;
    let open = format!("[upstreams.open]\nurl = '{}'\npublic = true", server.url());
    let more = format!("{TOOLS}{open}\n[receipts]\nmax_size = '48 KiB'");
    let gateway = Gateway::before(&server.url(), &more).await;
    let stranger = Client::new(Era::New, &gateway.url("open"), "");
    let (count, refused) = flood(&stranger).await;
    assert_over_share(&refused);
    assert!(count > 20 && server.log.count("tools/call") == count);
    let key = gateway.key_for(json!({ "principal": "alice" })).await;
    assert_eq!(
        Client::new(Era::New, &gateway.url("docs"), &key).save("plan").await.text(),
        "saved"
    );
    let on_record = || gateway.receipts().iter().filter(|line| line["upstream"] == "open").count();
    wait("each call has its receipt", async || on_record() == count).await;
}

#[tokio::test]
async fn compressed_segments_open_with_zstd_and_verify_search_and_replay() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    gateway.forbid(NO_PLAN).await;
    let denied = alice.save("plan").await.data()["receipt"].as_str().unwrap().to_owned();
    assert_eq!(alice.save("notes").await.text(), "saved");
    gateway.stop(Signal::TERM).await;
    let plain = gateway.segments().remove(0);
    let (text, written) = (segment_text(&plain), plain.metadata().unwrap().modified().unwrap());
    // A crash may leave a draft, or a compressed file beside the plain one.
    for end in ["part", "jsonl.zst"] {
        fs::write(plain.with_extension(end), "torn").unwrap();
    }
    gateway.serve(&[]).await;
    gateway.ok(&["receipts", "verify"]).await;
    assert_eq!(alice.at(&gateway).save("notes").await.text(), "saved");
    restart(&mut gateway, Signal::TERM).await;

    let [compressed] = &*gateway.receipt_files(".zst") else { panic!("not one is compressed") };
    assert!(!plain.exists() && gateway.receipt_files(".part").is_empty());
    assert_eq!(compressed.metadata().unwrap().modified().unwrap(), written);
    let unpacked =
        std::process::Command::new(tool("zstd")).arg("-dc").arg(compressed).output().unwrap();
    assert_eq!(String::from_utf8(unpacked.stdout).unwrap(), text);
    gateway.ok(&["receipts", "verify"]).await;
    assert!(gateway.ok(&["receipts", "replay"]).await.contains("3 verdicts reproduced"));
    let search = ["receipts", "search", "--resource", "document:plan", "--reveal", "--newest"];
    let found = gateway.json(&search).await[0].take();
    assert_eq!((&found["id"], &found["revealed"]["principal"]), (&json!(denied), &json!("alice")));
    assert!(gateway.ok(&["receipts", "explain", &denied]).await.contains("(forbid)"));

    let whole = fs::read(compressed).unwrap();
    let edited = zstd::encode_all(text.replace("\"deny\"", "\"allow\"").as_bytes(), 1).unwrap();
    for (damaged, words) in
        [(&edited[..], "was edited"), (&whole[..whole.len() / 2], "cannot be read")]
    {
        fs::write(compressed, damaged).unwrap();
        let report = gateway.run(&["receipts", "verify"]).await;
        assert!(
            !report.ok && report.err.contains(words) && report.err.contains(".zst"),
            "{}",
            report.err
        );
    }
    fs::write(compressed, whole).unwrap();
}

#[tokio::test]
async fn redactions_in_one_call_are_counted() {
    let (mut mock, mut gateway, alice) = Mock::rig(Era::New, "tools.echo.effect = 'read'").await;
    let serve = async {
        let asked = mock.expect("tools/call").await;
        let (answer, pipe) = (asked.answer(text_result("done")), asked.stream());
        for _ in 0..300 {
            pipe.notify("notifications/message", json!({ "level": "info", "data": cloud_key() }));
        }
        pipe.event(&answer);
    };
    let call = async { alice.open("tools/call", json!({ "name": "echo" })).await.finish().await };
    assert_eq!(tokio::join!(call, serve).0.text(), "done");
    gateway.stop(Signal::TERM).await;
    let lines = gateway.receipts();
    let whole = lines.iter().filter(|line| line["event"] == "redacted").count() as u64;
    let counted: u64 = lines.iter().filter_map(|line| line["count"].as_u64()).sum();
    assert!(whole < 10 && whole + counted == 300, "{whole} and {counted}");
}

#[tokio::test]
async fn an_archived_policy_set_goes_with_the_last_receipt_that_names_it() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    let archived =
        |gateway: &Gateway| fs::read_dir(gateway.path(STATE).join("policies")).unwrap().count();
    let age = |file: &std::path::Path, days: u64| {
        let then = std::time::SystemTime::now() - std::time::Duration::from_secs(days * 24 * 3600);
        fs::File::open(file).unwrap().set_modified(then).unwrap();
    };
    // The first set and the second are each named by one segment, and the third by none.
    for document in ["a", "b"] {
        assert_eq!(alice.at(&gateway).save("notes").await.text(), "saved");
        gateway.forbid(&NO_PLAN.replace("plan", document)).await;
        restart(&mut gateway, Signal::TERM).await;
    }
    gateway.forbid(NO_PLAN).await;
    gateway.stop(Signal::TERM).await;
    assert_eq!(archived(&gateway), 4);
    age(&gateway.receipt_files(".zst")[0], 91);
    // What a segment names is read from its lines, as for one of the first release.
    gateway.receipt_files(".usage").iter().for_each(|file| fs::remove_file(file).unwrap());
    fs::read_dir(gateway.path(STATE).join("policies"))
        .unwrap()
        .for_each(|own| age(&own.unwrap().path(), 1));
    gateway.serve(&[]).await;
    wait("two sets are removed", async || archived(&gateway) == 2).await;
    // The set in force has stayed, though no receipt named it.
    assert_eq!(alice.at(&gateway).save("plan").await.code(), DENY);
    assert!(gateway.ok(&["receipts", "replay"]).await.contains("2 verdicts reproduced"));
}

#[tokio::test]
async fn the_cap_follows_the_disk_and_operators_are_told_the_days_left() {
    for (cap, is_short) in [("", false), ("[receipts]\nmax_size = '200 KiB'", true)] {
        let Rig { server: _server, gateway, alice } =
            Rig::with(Era::New, &format!("{TOOLS}{cap}")).await;
        for _ in 0..10 {
            alice.save("plan").await.text();
        }
        let bytes = gateway.segments()[0].metadata().unwrap().len();
        wait("they are measured", async || {
            gateway.receipts_gauge("bytes").await >= bytes
                && (gateway.receipts_gauge("days_left").await < 14) == is_short
        })
        .await;
        let (days, max_bytes) =
            (gateway.receipts_gauge("days_left").await, gateway.receipts_gauge("max_bytes").await);
        let disk = rustix::fs::statvfs(gateway.path(STATE)).unwrap();
        let part = max_bytes as f64 / (disk.f_bavail * disk.f_frsize) as f64;
        assert!(
            if is_short { days > 0 && max_bytes == 200 << 10 } else { (0.7..1.0).contains(&part) },
            "{days} {part}"
        );
        let (_, me) = gateway.api("GET", "/v1/me", json!({})).await;
        assert_eq!(me["receipts_days_left"].as_u64().unwrap() < 14, is_short);
        let findings = gateway.json(&["doctor"]).await["findings"].take();
        let found =
            findings.as_array().unwrap().iter().find(|own| own["part"] == "receipts").unwrap();
        assert_eq!(found["status"], if is_short { "warning" } else { "ok" });
        assert!(found["detail"].as_str().unwrap().contains(" days left"));
    }
}

#[tokio::test]
async fn work_that_runs_can_still_commit_when_its_caller_may_start_no_more() {
    let (server, errand) = (worker_server(Era::New).await, Errand::new());
    let more = format!("{}\n[receipts]\nmax_size = '400 KiB'", crate::permits::TABLES);
    let gateway = Gateway::before(&server.url(), &more).await;
    let alice = gateway.client(Era::New, "alice").await;
    errand.start(&alice, &[errand.wait()]).await;
    loop {
        let mut arguments = Errand::new().arguments(&[]);
        (arguments["doc"], arguments["log"]) = (new_name(60).into(), "/dev/null".into());
        let reply = alice.call("work", arguments).await;
        if reply.body.get("error").is_some() {
            break assert_over_share(&reply);
        }
    }
    assert_eq!(gateway.commit(&errand.permit(), json!({ "action": "write" })).await.0, 200);
}
