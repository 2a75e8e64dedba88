//! What an operator is told before and after a revocation, at any replica and during an outage.

use rustix::process::Signal;

use crate::{
    operators::{key, operators},
    support::*,
};

async fn preview(gateway: &Gateway, subject: Value) -> (u16, Value) {
    gateway.api("POST", "/v1/revocations/preview", subject).await
}

async fn agent(gateway: &Gateway, name: &str) -> Client {
    let key =
        gateway.key_for(json!({ "principal": "alice", "tenant": "acme", "agent": name })).await;
    Client::connect(Era::New, &gateway.url("docs"), &key).await
}

#[tokio::test]
async fn a_revocation_says_who_made_it_when_and_why_also_after_a_restart() {
    let mut gateway = Gateway::before(&nowhere(), &operators(&[("ada", "admin", "")])).await;
    gateway.ready(true).await;
    let body = json!({ "principal": "alice", "reason": "left\nthe company" });
    let made = gateway.api_as(&key("ada"), "POST", "/v1/revocations", body).await.1;
    gateway.ok(&["revoke", "--agent", "bot", "--reason", "loops"]).await;
    gateway.stop(Signal::KILL).await;
    gateway.serve(&[]).await;
    gateway.ready(true).await;
    let [second, first] = &*gateway.list("revocations", "order=newest").await else { panic!() };
    let said = |own: &Value| json!([own["created_by"], own["reason"]]);
    assert_eq!(
        [first, second].map(said),
        [json!(["ada", "left\nthe company"]), json!(["admin-token", "loops"])]
    );
    assert_eq!(first["created_at"], made["created_at"]);
    assert_eq!(gateway.list("revocations", "search=COMPANY").await, std::slice::from_ref(first));
    assert!(gateway.ok(&["revocations", "list"]).await.contains("left the company"));
}

#[tokio::test]
async fn a_name_with_hidden_characters_is_refused_unless_a_caller_has_it() {
    let Rig { server: _server, gateway, .. } = Rig::new(Era::New).await;
    let (plain, odd) =
        (agent(&gateway, "rogue-bot").await, agent(&gateway, "sly\u{200b}bot ").await);
    for typed in ["rogue-bot ", " rogue-bot", "rogue-bot\n", "rogue\u{200b}-bot", "rogue-bot\u{a0}"]
    {
        let (status, refusal) =
            gateway.api("POST", "/v1/revocations", json!({ "agent": typed })).await;
        let words = refusal["error"].as_str().unwrap();
        assert!(status == 400 && words.contains("write it as \"rogue-bot\""), "{words}");
    }
    for command in [
        &["revoke", "--principal", "alice "][..],
        &["revoke", "--preview", "--tenant", "acme "],
        &["invalidate", "--principal", "alice "],
        &["invalidate", "--resource", "document:plan "],
        &["tasks", "list", "--agent", "rogue-bot "],
        &["running", "list", "--tool", "echo "],
    ] {
        assert!(gateway.run(command).await.err.contains("white space"), "{command:?}");
    }
    assert!(gateway.list("revocations", "").await.is_empty());
    assert_eq!([plain.echo().await.text(), odd.echo().await.text()], ["hello"; 2]);
    let made = gateway.run(&["keys", "create", "--principal", "bob "]).await;
    assert!(made.ok && made.err.contains("white space"), "{}", made.err);

    let by_looks = preview(&gateway, json!({ "agent": "slybot" })).await.1["warnings"].take();
    assert!(by_looks[1].as_str().unwrap().contains(r#""sly\u{200b}bot ""#), "{by_looks}");
    gateway.revoke(json!({ "agent": "sly\u{200b}bot " })).await;
    assert_eq!([plain.echo().await.status, odd.echo().await.status], [200, 401]);
    gateway.ok(&["revoke", "--agent", "future ", "--exact"]).await;
    assert_eq!(agent(&gateway, "future ").await.echo().await.status, 401);
}

#[tokio::test]
async fn a_tenants_operator_sees_a_revocation_without_a_tenant_if_it_stops_their_caller() {
    let more = operators(&[("ada", "admin", "tenant = 'acme'")]);
    let Rig { server: _server, gateway, alice } = Rig::with(Era::New, &more).await;
    gateway.member(Era::New, "globex", "gus").await;
    let own = gateway.revoke(json!({ "principal": "alice", "reason": "with gus at globex" })).await;
    let foreign = gateway.revoke(json!({ "principal": "gus" })).await;
    gateway.revoke(json!({ "principal": "gus", "agent": "writer" })).await;
    gateway.revoke(json!({ "principal": "alice", "tenant": "globex" })).await;
    let ada = async |method, path: &str| gateway.api_as(&key("ada"), method, path, json!({})).await;

    let seen = ada("GET", "/v1/revocations").await.1;
    let [entry] = &**seen["revocations"].as_array().unwrap() else { panic!("{seen}") };
    assert_eq!(
        (&entry["id"], &entry["may_lift"], &seen["total"]),
        (&own["id"], &json!(false), &json!(1))
    );
    assert!(!seen.to_string().contains("gus"), "{seen}");
    assert_eq!(ada("GET", "/v1/revocations?search=gus").await.1["total"], 0);
    for (revocation, status) in [(&own, 403), (&foreign, 404)] {
        let path = format!("/v1/revocations/{}", revocation["id"].as_str().unwrap());
        assert_eq!(ada("DELETE", &path).await.0, status);
    }
    assert_eq!(alice.echo().await.status, 401);
}

#[tokio::test]
async fn a_tenants_operator_sees_only_its_own_disabled_accounts() {
    let more = format!("signals = true\n{}", operators(&[("ada", "admin", "tenant = 'acme'")]));
    let office = Office::new(Era::New, &more).await;
    for (name, tenant) in [("alice", "acme"), ("gus", "globex")] {
        office.client(json!({ "sub": name, "tenant": tenant })).await.echo().await.text();
        office.send("risc/account-disabled", office.user(name), json!({})).await;
    }
    assert_eq!(office.gateway.list("revocations", "").await.len(), 2);
    let seen = office.gateway.api_as(&key("ada"), "GET", "/v1/revocations", json!({})).await.1;
    let [entry] = &**seen["revocations"].as_array().unwrap() else { panic!("{seen}") };
    assert_eq!(json!([entry["subject"]["principal"], entry["may_lift"]]), json!(["alice", false]));
}

#[tokio::test]
async fn a_preview_and_a_revocation_count_every_replicas_calls() {
    let fleet = Fleet::new(Era::New).await;
    let ([at_one, at_two], Fleet { one, two, .. }) =
        (fleet.clients(Era::New, "alice").await, &fleet);
    let (gate, alice) = (one.gate("never"), json!({ "principal": "alice" }));
    let calls = [at_one.hold(&gate).await, at_one.hold(&gate).await, at_two.hold(&gate).await];
    let (_stream, task) = (at_one.listen().await, at_one.report(&gate).await);
    let counts = |own: &Value| {
        json!([own["calls_cancelled"], own["streams_closed"], own["tasks_cancelled"]])
    };
    for gateway in [one, two] {
        gateway.knows_replicas(2).await;
        assert_eq!(
            counts(&preview(gateway, alice.clone()).await.1["would_stop"]),
            json!([3, 1, [task]])
        );
    }
    let revoked = two.revoke(alice.clone()).await;
    assert_eq!(counts(&revoked["stopped"]), json!([3, 1, [task]]));
    assert_eq!(revoked["replicas"]["searched"].as_array().unwrap().len(), 2);
    for call in calls {
        assert_eq!(call.finish().await.code(), CANCEL);
    }
    assert_eq!(counts(&two.revoke(alice.clone()).await["stopped"]), json!([0, 0, []]));

    let name = one.json(&["whoami"]).await["replica"].take();
    one.signal(Signal::KILL);
    assert_eq!(preview(two, alice).await.1["replicas"]["missing"], json!([name]));
    let ran = two.run(&["revoke", "--principal", "alice", "--preview"]).await;
    assert!(ran.ok && ran.err.contains("not whole"), "{}", ran.err);
}

#[tokio::test]
async fn with_redis_frozen_an_operator_can_sign_in_preview_and_revoke() {
    let fleet = Fleet::new(Era::New).await;
    let ([alice, _], gateway) = (fleet.clients(Era::New, "alice").await, &fleet.one);
    let (call, subject) =
        (alice.hold(&gateway.gate("never")).await, json!({ "principal": "alice" }));
    assert_eq!(preview(gateway, subject.clone()).await.1["gaps"], json!([]));
    fleet.redis.signal(Signal::STOP);

    assert_eq!(gateway.api("GET", "/v1/me", json!({})).await.0, 200);
    let (status, seen) = preview(gateway, subject.clone()).await;
    assert_eq!((status, &seen["would_stop"]["calls_cancelled"]), (200, &json!(1)), "{seen}");
    assert!(seen["gaps"][0].as_str().unwrap().contains("no tasks are counted"));
    let unchecked = preview(gateway, json!({ "agent": "unseen" })).await.1;
    assert!(unchecked["warnings"][0].as_str().unwrap().contains("was not checked"), "{unchecked}");

    let (status, unsaved) = gateway.api("POST", "/v1/revocations", subject.clone()).await;
    assert!(status == 503 && unsaved.to_string().contains("in force at this gateway"), "{unsaved}");
    assert_eq!(call.finish().await.code(), CANCEL);
    let listed = gateway.api("GET", "/v1/revocations", json!({})).await.1;
    assert!(
        listed["revocations"][0]["subject"] == subject && listed["gaps"][0].is_string(),
        "{listed}"
    );
    fleet.redis.signal(Signal::CONT);
}

again_on_redis! {
    a_revocation_says_who_made_it_when_and_why_also_after_a_restart,
    a_tenants_operator_sees_a_revocation_without_a_tenant_if_it_stops_their_caller,
}
