//! Sinks that write to a file or to standard output.

use std::os::unix::fs::{FileExt, PermissionsExt};

use rustix::process::Signal;

use super::*;

#[tokio::test]
async fn a_file_is_private_and_may_be_rotated_or_left_torn() {
    let sinks = sink("file:audit/now.jsonl", "reveal = true") + &sink("stdout", "");
    let Rig { server: _server, mut gateway, alice } = rig(&sinks).await;
    gateway.client(Era::New, HOSTILE).await.save("plan").await.text();
    let records = arrive(&gateway, || records_in(&gateway, "audit/now.jsonl")).await;
    assert!(records.iter().any(|own| own["revealed"]["principal"] == HOSTILE));
    let text = gateway.read("audit/now.jsonl");
    assert!(!text.contains(['\r', '\u{1b}', '\u{7f}', '\u{85}', '\u{2028}']) && text.contains('é'));
    assert_eq!(gateway.path("audit/now.jsonl").metadata().unwrap().permissions().mode() & 0o077, 0);

    fs::rename(gateway.path("audit/now.jsonl"), gateway.path("audit/old.jsonl")).unwrap();
    alice.save("memo").await.text();
    let both =
        || ["old", "now"].map(|name| records_in(&gateway, &format!("audit/{name}.jsonl"))).concat();
    arrive(&gateway, both).await;
    assert!(gateway.read("audit/now.jsonl").contains("document:memo"));

    assert!(gateway.stop(Signal::TERM).await);
    let out = gateway.read("out");
    let printed = json_lines(out.split_at(out.find("\n{").unwrap() + 1).1);
    assert_eq!(ids(&printed), ids(&gateway.receipts()));
    assert_names_nobody("standard output", &out);

    gateway.write("audit/now.jsonl", "{\"half\":");
    gateway.serve(&[]).await;
    alice.at(&gateway).save("last").await.text();
    assert!(gateway.stop(Signal::TERM).await);
    let text = gateway.read("audit/now.jsonl");
    let rest = json_lines(text.strip_prefix("{\"half\":\n").unwrap());
    assert!(text.contains("document:last") && !text.contains("document:memo") && !rest.is_empty());
}

#[tokio::test]
async fn a_full_file_keeps_whole_lines_and_gets_the_rest_later() {
    let mut gateway = Gateway::configured(&format!(
        "upstreams.docs.url = '{}'\n{}",
        nowhere(),
        sink("file:full.jsonl", "")
    ));
    // The file has a hole, and room for a part of one record.
    let size = (1 << 30) - 50;
    fs::File::create(gateway.path("full.jsonl")).unwrap().write_all_at(b"\n", size - 1).unwrap();
    gateway.serve_under(&["bash", "-c", "ulimit -f 1048576 && exec \"$@\"", "-"]).await;
    gateway.key("alice").await;
    assert!(failing(&gateway).await.contains("too large"));
    wait("the part is taken back", async || {
        gateway.path("full.jsonl").metadata().unwrap().len() == size
    })
    .await;
    fs::remove_file(gateway.path("full.jsonl")).unwrap();
    arrive(&gateway, || records_in(&gateway, "full.jsonl")).await;
}

#[tokio::test]
async fn a_position_that_cannot_be_used_repeats_records_and_damage_is_a_gap() {
    let Rig { server: _server, mut gateway, alice } =
        rig(&sink("file:all.jsonl", "name = 'own'")).await;
    for doc in ["one", "two", "three"] {
        alice.save(doc).await.text();
    }
    assert!(gateway.stop(Signal::TERM).await);
    let (file, first) = (".leasegate/receipts/sinks/own.json", records_in(&gateway, "all.jsonl"));
    let position: Value = gateway.read(file).parse().unwrap();
    let last = gateway.receipts().pop().unwrap();
    assert_eq!([&position["v"], &position["seq"]], [&json!(1), &last["seq"]]);

    let with = |name: &str, value: Value| {
        let mut own = position.clone();
        own[name] = value;
        own.to_string()
    };
    for unusable in [
        "{".into(),
        with("v", json!(2)),
        with("seq", json!(1_000_000)),
        with("replica", json!("other")),
    ] {
        gateway.write(file, &unusable);
        fs::remove_file(gateway.path("all.jsonl")).unwrap();
        gateway.serve(&[]).await;
        assert!(gateway.stop(Signal::TERM).await);
        assert!(gateway.read("log").contains("begins again at the oldest"), "{unusable}");
        assert!(records_in(&gateway, "all.jsonl").starts_with(&first), "{unusable}");
    }

    let (segment, saves) = (
        gateway.segments().remove(0),
        Vec::from_iter(first.iter().filter(|own| own["tool"] == "save")),
    );
    let text = segment_text(&segment);
    let line_of = |save: &Value| {
        text.split_inclusive('\n').find(|own| own.contains(save["id"].as_str().unwrap())).unwrap()
    };
    _ = fs::remove_file(segment.with_extension("jsonl.zst"));
    fs::write(
        &segment,
        text.replace(line_of(saves[0]), "garbage\n").replace(line_of(saves[2]), ""),
    )
    .unwrap();
    for gone in [file, "all.jsonl"] {
        fs::remove_file(gateway.path(gone)).unwrap();
    }
    gateway.serve(&[]).await;
    assert_eq!(caught_up(&gateway).await["lost_lines"], 2);
    let records = records_in(&gateway, "all.jsonl");
    let gaps =
        Vec::from_iter(records.iter().filter(|own| own["type"] == "gap").map(|own| &own["seq"]));
    assert_eq!(gaps, [&saves[0]["seq"], &saves[2]["seq"]]);
    assert!(records.contains(saves[1]));
    assert!(gateway.stop(Signal::TERM).await);
    fs::write(&segment, &text).unwrap();
}
