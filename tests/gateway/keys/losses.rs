//! No restart, restore or loss of data brings back a key's old groups or text.

use rustix::process::Signal;

use super::{fleet::strict_fleet, *};

again_on_redis! {
    a_change_while_the_gateway_is_stopped_reaches_its_stored_tasks,
}

/// `old` has the text from before the rotation, and `new` the one from after it.
async fn assert_changed(gateway: &Gateway, old: &Client, new: &Client) {
    let (old, new) = (old.at(gateway), new.at(gateway));
    wait("service returns", async || {
        assert!(!old.save("notes").await.mentions("saved"));
        assert!(!new.save("plan").await.mentions("saved"));
        new.save("notes").await.mentions("saved")
    })
    .await;
    assert_eq!((old.echo().await.status, new.save("plan").await.code()), (401, DENY));
}

#[tokio::test]
async fn a_change_while_the_gateway_is_stopped_reaches_its_stored_tasks() {
    let (_server, mut gateway) = strict(Era::New, TOOLS).await;
    let (key, gate) = (Holder::new(&gateway, Era::New, json!({})).await, gateway.gate("gate"));
    let forbidden = key.client.report(&gate).await;
    let allowed = key.client.start("report", json!({ "doc": "notes", "gate": gate })).await;
    gateway.stop(Signal::TERM).await;
    gateway.ok(&["keys", "update", &key.id, "--remove-group", "writers"]).await;
    let new = gateway.ok(&["keys", "rotate", &key.id, "--overlap", "0s"]).await;
    gateway.serve(&[]).await;
    gateway.ready(true).await;

    assert_eq!(gateway.cancel_of(&forbidden).await["cause"], "denied");
    let new = key.client.with_token(new.trim()).at(&gateway);
    assert_changed(&gateway, &key.client, &new).await;
    gateway.open("gate");
    assert_eq!(new.fetch(&allowed).await.text(), "report on notes");
}

#[tokio::test]
async fn an_older_backup_or_store_undoes_no_change() {
    let (_server, mut gateway) = strict(Era::New, TOOLS).await;
    let key = Holder::new(&gateway, Era::New, json!({})).await;
    key.update(&gateway, json!({ "add_groups": ["auditors"] })).await;
    gateway.stop(Signal::TERM).await;
    gateway.ok(&["backup", "backup.json"]).await;
    let [store, older] = [".leasegate/store.redb", "older"].map(|name| gateway.path(name));
    std::fs::copy(&store, &older).unwrap();
    gateway.serve(&[]).await;
    key.client.at(&gateway).echo().await.result();
    key.demote(&gateway).await;
    let new = key.rotate(&gateway, "0s").await;

    gateway.stop(Signal::TERM).await;
    gateway.ok(&["restore", "backup.json"]).await;
    gateway.serve(&[]).await;
    assert!(key.shown(&gateway).await["last_used_at"].is_string());
    assert_changed(&gateway, &key.client, &new).await;

    gateway.stop(Signal::TERM).await;
    std::fs::copy(&older, &store).unwrap();
    let refused = gateway.run(&["serve", "--listen", "127.0.0.1:0"]).await;
    assert!(!refused.ok && refused.err.contains("missing 2 revocations"), "{}", refused.err);
    assert!(refused.err.contains("key_updated"));
}

#[tokio::test]
async fn redis_gets_the_changes_back_after_it_has_lost_them() {
    for loses_all in [false, true] {
        let mut fleet = strict_fleet(Redis::start("save ''").await).await;
        let key = Holder::new(&fleet.one, Era::New, json!({})).await;
        assert_eq!(key.client.at(&fleet.two).save("plan").await.text(), "saved");
        fleet.redis.ask::<()>("SAVE");
        // This replica's copy has only the key as it was made.
        fleet.one.stop(Signal::TERM).await;
        let (_, new) = tokio::join!(key.demote(&fleet.two), key.rotate(&fleet.two, "0s"));
        if loses_all {
            fleet.redis.ask::<()>("FLUSHALL");
        } else {
            fleet.redis.kill().await;
            fleet.redis.run().await;
        }
        fleet.one.serve(&[]).await;
        for gateway in [&fleet.one, &fleet.two] {
            assert_changed(gateway, &key.client, &new).await;
        }
    }
}
