//! OCSF and OTLP, against their published definitions.

use rustix::process::Signal;

use super::*;

/// What the format's definition says against the lines of `file`.
async fn problems(format: &str, gateway: &Gateway, file: &str) -> Vec<String> {
    let line = [
        peer_path("formats/.venv/bin/python"),
        peer_path("formats/check.py"),
        format.into(),
        gateway.gate(file),
    ];
    let output = command(&line).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Leaves records of every type and verdict, and many kinds of events. The sinks then stop.
async fn busy_day(sinks: &str) -> Gateway {
    let tools = TOOLS.replace("echo = {", "echo = { approval = true,");
    let Rig { server: _server, mut gateway, alice } = Rig::with(Era::New, &tools).await;
    // The first segment goes missing, which makes a gap.
    assert!(gateway.stop(Signal::TERM).await);
    gateway.serve(&[]).await;
    let alice = alice.at(&gateway);
    alice.tools().await;
    assert!(alice.echo().await.is_pending());
    gateway.approve(json!({})).await;
    alice.echo().await.text();
    alice.call("pay", json!({ "amount": 5 })).await;
    let task = alice.start("report", json!({ "doc": "plan" })).await;
    alice.fetch(&task).await.text();
    gateway.forbid(NO_PLAN).await;
    assert_eq!(alice.fetch(&task).await.code(), QUARANTINE);
    for _ in 0..3 {
        assert_eq!(alice.save("plan").await.code(), DENY);
    }
    let loner = gateway.key_for(json!({ "principal": HOSTILE })).await;
    alice.with_token(&loner).save(&"long".repeat(1000)).await.text();
    gateway.revoke(json!({ "principal": "alice" })).await;
    alice.save("memo").await;
    assert!(gateway.stop(Signal::TERM).await);

    let first = gateway.segments().remove(0);
    _ = [fs::remove_file(first.with_extension("jsonl.zst")), fs::remove_file(first)];
    gateway.write(
        "leasegate.toml",
        &(gateway.read("leasegate.toml") + sinks + &sink("file:plain.jsonl", "")),
    );
    gateway.serve(&[]).await;
    assert!(gateway.stop(Signal::TERM).await);
    let plain = records_in(&gateway, "plain.jsonl");
    let types = HashSet::from_iter(plain.iter().map(|own| own["type"].as_str().unwrap()));
    assert_eq!(types, HashSet::from(["decision", "event", "summary", "outcome", "gap"]));
    gateway
}

#[tokio::test]
async fn records_of_every_kind_fit_the_ocsf_schema() {
    let bare = Receiver::start(|body| if body.contains("\"user\"") { 400 } else { 200 }).await;
    let sinks = sink("file:hashed.jsonl", "format = 'ocsf'")
        + &sink("file:named.jsonl", "format = 'ocsf'\nreveal = true")
        + &sink("file:cut.jsonl", "format = 'ocsf'\nreveal = true\nrecord_size = 2000")
        + &sink(&bare.base, "format = 'ocsf'");
    let gateway = busy_day(&sinks).await;
    let files = ["hashed", "named", "cut"].map(|name| gateway.read(&format!("{name}.jsonl")));
    let essentials = bare.seen.lock().unwrap().taken.concat();
    assert!(files[2].contains("\"cut\":true") && essentials.contains("\"cut\":true"));
    gateway.write("all.jsonl", &(files.concat() + &essentials));
    assert_eq!(problems("ocsf", &gateway, "all.jsonl").await, [""; 0]);
    assert_names_nobody("an OCSF record", &files[0]);

    let (plain, named) = (records_in(&gateway, "plain.jsonl"), records_in(&gateway, "named.jsonl"));
    assert!(plain.iter().map(|own| &own["id"]).eq(named.iter().map(|own| &own["metadata"]["uid"])));
    let denied = named
        .iter()
        .find(|own| own["status_code"] == "deny" && own["resources"][0]["name"] == "save")
        .unwrap();
    for (pointer, value) in [
        ("/actor/user/name", json!("alice")),
        ("/actor/user/org/name", json!("acme")),
        ("/actor/app_name", json!("writer")),
        ("/api/operation", json!("tools/call")),
        ("/api/service/name", json!("docs")),
        ("/resources/1/name", json!("document:plan")),
        ("/status_id", json!(2)),
        ("/type_uid", json!(600_303)),
    ] {
        assert_eq!(denied.pointer(pointer), Some(&value), "{denied}");
    }
    let revoked = named.iter().find(|own| own["api"]["operation"] == "revoked").unwrap();
    assert_eq!(revoked["actor"]["user"]["name"], "admin-token");
    assert_eq!(revoked["unmapped"]["revealed"]["principal"], "alice");

    let mut wrong = denied.clone();
    wrong["actor"]["user"] = json!({ "nickname": "al" });
    gateway.write("wrong.jsonl", &format!("{wrong}\n"));
    assert!(problems("ocsf", &gateway, "wrong.jsonl").await.concat().contains("nickname"));
}

#[tokio::test]
async fn records_of_every_kind_fit_the_otlp_definitions() {
    let collector = Receiver::start(|_| 200).await;
    let otlp = "format = 'otlp'\nreveal = true";
    let gateway = busy_day(
        &(sink(&format!("{}/v1/logs", collector.base), otlp) + &sink("file:otlp.jsonl", otlp)),
    )
    .await;
    let bodies = collector.seen.lock().unwrap().taken.join("\n") + "\n";
    assert_eq!(collector.seen.lock().unwrap().heads[0].headers["content-type"], "application/json");
    gateway.write("all.jsonl", &(gateway.read("otlp.jsonl") + &bodies));
    assert_eq!(problems("otlp", &gateway, "all.jsonl").await, [""; 0]);

    let plain = records_in(&gateway, "plain.jsonl");
    for requests in [json_lines(&bodies), records_in(&gateway, "otlp.jsonl")] {
        let logs = requests.iter().flat_map(|own| {
            own["resourceLogs"][0]["scopeLogs"][0]["logRecords"].as_array().unwrap()
        });
        let sent = logs.map(|own| &own["attributes"][0]["value"]["stringValue"]);
        assert!(sent.eq(plain.iter().map(|own| &own["id"])));
    }
    assert!(bodies.contains(r#"{"key":"principal","value":{"stringValue":"alice"}}"#));
    gateway.write("wrong.jsonl", &bodies.replace("severityText", "severity"));
    assert!(problems("otlp", &gateway, "wrong.jsonl").await.concat().contains("severity"));
}

#[tokio::test]
async fn records_that_a_collector_drops_are_counted_as_lost() {
    let mut collector = Mock::start().await;
    let gateway = Gateway::before(&nowhere(), &sink(&collector.base, "format = 'otlp'")).await;
    gateway.key("alice").await;
    collector.next().await.json(200, json!({ "partialSuccess": { "rejectedLogRecords": "1" } }));
    status(&gateway, |own| own["lost_lines"] == 1).await;
    wait("it is logged", async || gateway.read("log").contains("dropped 1 records")).await;
}
