//! A damaged store gives a clear error with a remedy, at a start and while the gateway runs.

use std::{fs, os::unix::fs::FileExt};

use rustix::process::Signal;

use crate::support::*;

const STORE: &str = ".leasegate/store.redb";

/// Zeroes each page that has `text` in it.
fn zero_pages_with(gateway: &Gateway, text: &str) {
    let file = fs::File::options().write(true).open(gateway.path(STORE)).unwrap();
    for (at, page) in fs::read(gateway.path(STORE)).unwrap().chunks(4096).enumerate() {
        if memchr::memmem::find(page, text.as_bytes()).is_some() {
            file.write_all_at(&[0; 4096], at as u64 * 4096).unwrap();
        }
    }
}

#[tokio::test]
async fn a_damaged_store_keeps_the_gateway_from_starting_until_the_remedy_is_followed() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    let eve = gateway.client(Era::New, "eve").await;
    gateway.revoke(json!({ "principal": "eve" })).await;
    gateway.ok(&["backup", "backup.json"]).await;
    gateway.stop(Signal::TERM).await;
    zero_pages_with(&gateway, "keys");
    for command in [&["serve", "--listen", "127.0.0.1:0"][..], &["keys", "list"]] {
        let Ran { ok, err, .. } = gateway.run(command).await;
        assert!(!ok && err.contains("the store is damaged") && !err.contains("panicked"), "{err}");
    }

    fs::rename(gateway.path(STORE), gateway.path("damaged")).unwrap();
    gateway.ok(&["restore", "backup.json", "--accept-lost-revocations"]).await;
    gateway.serve(&[]).await;
    assert_eq!(alice.at(&gateway).echo().await.text(), "hello");
    assert_eq!(eve.at(&gateway).echo().await.status, 401);
}

#[tokio::test]
async fn damage_while_the_gateway_runs_fails_readiness_and_lets_nothing_through() {
    let Rig { server, gateway, alice } = Rig::new(Era::New).await;
    assert_eq!(alice.save("plan").await.text(), "saved");
    // These do not fit in the store's cache, so a list of them reads the file.
    let groups = Vec::from_iter((0..50).map(|at| format!("{at:g<1000}")));
    for _ in 0..40 {
        gateway.key_for(json!({ "principal": "bob", "groups": groups })).await;
    }
    gateway.ready(true).await;
    zero_pages_with(&gateway, "keys");
    let (status, problem) = gateway.api("GET", "/v1/keys", json!({})).await;
    assert!(status == 503 && problem.to_string().contains("the store is damaged"), "{status}");
    gateway.ready(false).await;
    assert_eq!((alice.save("plan").await.code(), server.log.count("tools/call")), (RETRY, 1));
    wait("it is logged", async || gateway.read("log").contains("move store.redb away")).await;
    assert!(!gateway.read("log").contains("panicked"));
}
