//! Backing up and restoring the embedded store.

use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn a_restore_drops_no_later_revocation_unasked() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    let (early, late) =
        (gateway.client(Era::New, "early").await, gateway.client(Era::New, "late").await);
    let gate = gateway.gate("gate");
    let (kept, cancelled) = (alice.report(&gate).await, alice.report(&gate).await);
    gateway.revoke(json!({ "principal": "early" })).await;
    gateway.ok(&["backup", "backup.json"]).await;
    assert!(!gateway.read("backup.json").contains("alice"));
    gateway.revoke(json!({ "principal": "late" })).await;
    alice.about("tasks/cancel", &cancelled).await.result();
    let (new, later) = (gateway.client(Era::New, "new").await, alice.report(&gate).await);
    assert!(
        gateway.run(&["backup", ".leasegate/store.redb"]).await.err.contains("is not a backup")
    );
    assert!(gateway.run(&["restore", "backup.json"]).await.err.contains("stop that gateway first"));

    gateway.stop(Signal::TERM).await;
    assert!(gateway.ok(&["restore", "backup.json"]).await.contains("1 later"));
    gateway.serve(&[]).await;
    assert_eq!(gateway.lease_record(&cancelled).await["cancel"]["cause"], "owner");
    assert_eq!(gateway.lease_record(&later).await["status"], "working");
    gateway.open("gate");
    assert_eq!(alice.at(&gateway).fetch(&kept).await.text(), "report on plan");
    for (client, words) in [(&early, "revoked"), (&late, "revoked"), (&new, "unknown")] {
        assert!(client.at(&gateway).echo().await.mentions(words));
    }
    gateway.ok(&["receipts", "verify"]).await;

    gateway.stop(Signal::TERM).await;
    std::fs::remove_file(gateway.path(".leasegate/store.redb")).unwrap();
    for _ in 0..2 {
        let refused = gateway.run(&["restore", "backup.json"]).await;
        assert!(
            !refused.ok && refused.err.contains("--accept-lost-revocations"),
            "{}",
            refused.err
        );
    }
    gateway.ok(&["restore", "backup.json", "--accept-lost-revocations"]).await;
    gateway.serve(&[]).await;
    assert_eq!(early.at(&gateway).echo().await.status, 401);
    assert_eq!(late.at(&gateway).echo().await.text(), "hello");
}

#[tokio::test]
async fn a_backup_that_is_cut_off_newer_or_foreign_is_refused_and_loses_nothing() {
    let [gateway, other] =
        [(); 2].map(|()| Gateway::configured("upstreams.docs.url = 'http://127.0.0.1:1'"));
    gateway.ok(&["keys", "create", "--principal", "alice"]).await;
    for gateway in [&gateway, &other] {
        gateway.ok(&["backup", "backup.json"]).await;
    }
    let good = gateway.read("backup.json");
    // Not even root can read this.
    std::os::unix::fs::symlink("loop", gateway.path("loop")).unwrap();
    assert!(!gateway.run(&["backup", "loop"]).await.ok && gateway.path("loop").is_symlink());
    for (text, words) in [
        (good.replace("}]", "}"), "not a complete backup"),
        (good.replace(r#""leasegate_backup":1"#, r#""leasegate_backup":2"#), "newer format"),
        (other.read("backup.json"), "different `secret`"),
    ] {
        gateway.write("bad.json", &text);
        let refused = gateway.run(&["restore", "bad.json", "--accept-lost-revocations"]).await;
        assert!(!refused.ok && refused.err.contains(words), "{}", refused.err);
    }
    assert!(gateway.ok(&["keys", "list"]).await.contains("alice"));
    gateway.ok(&["restore", "backup.json"]).await;
    assert!(gateway.ok(&["keys", "list"]).await.contains("alice"));
}
