//! A new text for the same key.

use super::*;
use crate::{changes::revealed, operators};

again_on_redis! {
    work_goes_on_with_the_new_text_and_the_old_one_ends_at_once,
    a_stream_closes_when_the_overlap_of_its_text_ends,
    a_later_rotation_shortens_an_overlap_and_never_lengthens_one,
    only_a_key_that_has_not_ended_is_rotated,
}

#[tokio::test]
async fn work_goes_on_with_the_new_text_and_the_old_one_ends_at_once() {
    for era in ERAS {
        let (server, gateway) = strict(era, TOOLS).await;
        let (key, gate) = (Holder::new(&gateway, era, json!({})).await, gateway.gate("gate"));
        let old = &key.client;
        let (task, call) = (old.report(&gate).await, old.hold(&gate).await);
        let stream = old.listen().await;
        assert_eq!(old.echo().await.text(), "hello");

        let new = key.rotate(&gateway, "0s").await;
        let (calls, refused) = (server.log.count("tools/call"), old.echo().await);
        assert!(refused.status == 401 && refused.mentions("rotated"), "{refused:?}");
        assert_eq!(server.log.count("tools/call"), calls);
        stream.finish().await;
        assert_eq!(new.echo().await.text(), "hello");
        assert_eq!(new.status(&task).await, "working");

        gateway.open("gate");
        assert_eq!(call.finish().await.text(), "held result");
        assert_eq!(new.fetch(&task).await.text(), "report on plan");
        assert_eq!(server.log.count("tasks/cancel"), 0);
        assert_eq!(gateway.list("keys", "").await.len(), 1);
        assert!(!gateway.store_text().contains(&new.token));
    }
}

#[tokio::test]
async fn a_stream_closes_when_the_overlap_of_its_text_ends() {
    let (_server, gateway) = strict(Era::New, TOOLS).await;
    let key = Holder::new(&gateway, Era::New, json!({})).await;
    let (old, gate) = (&key.client, gateway.gate("gate"));
    let (stream, call) = (old.listen().await, old.hold(&gate).await);
    let new = key.rotate(&gateway, "2s").await;
    let _kept = new.listen().await;

    stream.finish().await;
    wait("the old text ends", async || old.echo().await.status == 401).await;
    gateway.open("gate");
    assert_eq!(call.finish().await.text(), "held result");
    assert_eq!(gateway.revoke(json!({ "session": key.id })).await["stopped"]["streams_closed"], 1);
}

#[tokio::test]
async fn both_texts_work_until_the_overlap_ends() {
    let Rig { server: _server, gateway, .. } = Rig::with_clock(Era::New, TOOLS).await;
    let key = Holder::new(&gateway, Era::New, json!({})).await;
    let rotated = succeeded(key.ask(&gateway, "POST", "/rotate", json!({})).await);
    let new = key.client.with_token(text(&rotated["key"]));
    assert!(rotated["id"] == key.id && rotated["previous_expires_at"].is_string(), "{rotated}");
    for (clock, status) in [("+59m", 200), ("+61m", 401)] {
        gateway.set_clock(clock);
        assert_eq!([key.client.echo().await.status, new.echo().await.status], [status, 200]);
    }
    assert!(key.shown(&gateway).await["previous_expires_at"].is_null());
}

#[tokio::test]
async fn a_later_rotation_shortens_an_overlap_and_never_lengthens_one() {
    let (_server, gateway) = strict(Era::New, TOOLS).await;
    let key = Holder::new(&gateway, Era::New, json!({})).await;
    let mut texts = vec![key.client.clone()];
    for (overlap, statuses) in [
        ("1h", &[200, 200][..]),
        ("1h", &[200, 200, 200]),
        ("0s", &[401, 401, 401, 200]),
        ("1h", &[401, 401, 401, 200, 200]),
    ] {
        texts.push(key.rotate(&gateway, overlap).await);
        for (client, status) in texts.iter().zip(statuses) {
            assert_eq!(client.echo().await.status, *status, "after {} texts", texts.len());
        }
    }
    succeeded(key.ask(&gateway, "DELETE", "", json!({})).await);
    for client in &texts {
        assert_eq!(client.echo().await.status, 401);
    }
}

#[tokio::test]
async fn only_a_key_that_has_not_ended_is_rotated() {
    let (_server, gateway) = strict(Era::New, TOOLS).await;
    let expired = Holder::new(&gateway, Era::New, json!({ "expires_in": "1ms" })).await;
    let revoked = Holder::new(&gateway, Era::New, json!({})).await;
    let suspended = Holder::new(&gateway, Era::New, json!({})).await;
    succeeded(revoked.ask(&gateway, "DELETE", "", json!({})).await);
    for (key, words) in [(&expired, "expired"), (&revoked, "revoked permanently")] {
        for (method, rest, body) in
            [("POST", "/rotate", json!({})), ("PATCH", "", json!({ "expires_at": null }))]
        {
            let (status, refusal) = key.ask(&gateway, method, rest, body).await;
            assert!(status == 409 && text(&refusal["error"]).contains(words), "{refusal}");
        }
        assert_eq!(key.client.echo().await.status, 401);
    }
    for body in [json!({ "overlap": "91d" }), json!({ "overlap": "soon" }), json!({ "for": "1h" })]
    {
        assert_eq!(suspended.ask(&gateway, "POST", "/rotate", body).await.0, 400);
    }
    assert!(suspended.shown(&gateway).await["rotated_at"].is_null());

    // This is how a leaked key is dealt with, if its work must stop too.
    let revocation = gateway.revoke(json!({ "principal": "alice" })).await;
    let new = suspended.rotate(&gateway, "0s").await;
    assert_eq!(new.echo().await.status, 401);
    gateway.lift(&revocation).await;
    assert_eq!([suspended.client.echo().await.status, new.echo().await.status], [401, 200]);
}

#[tokio::test]
async fn a_grant_goes_on_and_the_record_names_who_has_seen_a_text() {
    let admins = operators::operators(&[("ada", "admin", ""), ("bea", "admin", "")]);
    let (server, gateway) =
        strict(Era::New, &format!("tools.save.approval = true\n{admins}")).await;
    let caller = json!({ "principal": "alice", "groups": ["writers"] });
    let made = succeeded(gateway.api_as(&operators::key("ada"), "POST", "/v1/keys", caller).await);
    let alice = Client::new(Era::New, &gateway.url("docs"), text(&made["key"]));
    assert!(alice.save("plan").await.is_pending());
    gateway.approve(json!({})).await;

    let path = format!("/v1/keys/{}/rotate", text(&made["id"]));
    let body = json!({ "overlap": "0s", "reason": "laptop lost" });
    let rotated = succeeded(gateway.api_as(&operators::key("bea"), "POST", &path, body).await);
    assert_eq!((&rotated["created_by"], &rotated["rotated_by"]), (&json!("ada"), &json!(["bea"])));
    assert_eq!(alice.with_token(text(&rotated["key"])).save("plan").await.text(), "saved");
    assert_eq!(saves(&server), 1);

    let event = revealed(&gateway, "key_rotated", 1).await.remove(0);
    let details = &event["details"];
    assert!(event["reason"] == "laptop lost" && details["overlap"] == "0s", "{event}");
    assert_eq!(details["after"]["rotated_at"], rotated["rotated_at"]);
    assert!(details["before"]["rotated_at"].is_null());
    assert!(!event.to_string().contains(text(&rotated["key"])));
}

#[tokio::test]
async fn a_program_keeps_its_process_and_its_running_call() {
    let log = Received::new();
    let gateway =
        Gateway::start(&stdio_upstream(&program(Era::Old.server(), &["stdio"]), &log)).await;
    let key = Holder::new(&gateway, Era::Old, json!({})).await;
    let call = key.client.hold(&gateway.gate("gate")).await;
    let rotated = gateway.run(&["keys", "rotate", "alice", "--overlap", "0s"]).await;
    assert!(rotated.ok && rotated.err.contains("no longer works"), "{}", rotated.err);
    gateway.ok(&["keys", "update", "alice", "--add-group", "auditors"]).await;
    gateway.open("gate");
    assert_eq!(call.finish().await.text(), "held result");
    assert_eq!(key.client.with_token(rotated.out.trim()).echo().await.text(), "hello");
    assert_eq!(log.count("initialize"), 1);
}
