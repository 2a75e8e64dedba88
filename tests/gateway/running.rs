//! Listing and ending the calls, sessions and processes that run now.

use crate::{
    operators::{key, operators},
    stdio,
    support::*,
};

async fn of_kind(gateway: &Gateway, kind: &str) -> Vec<Value> {
    gateway.list("running", &format!("kind={kind}")).await
}

fn end_of(item: &Value) -> String {
    format!("/v1/running/{}/end", item["id"].as_str().unwrap())
}

#[tokio::test]
async fn calls_and_sessions_are_listed_and_ended_at_any_replica() {
    let fleet = Fleet::new(Era::Old).await;
    let Fleet { one, two, server, .. } = &fleet;
    let ([at_one, at_two], gate) = (fleet.clients(Era::Old, "alice").await, one.gate("gate"));
    let (first, second) = (at_one.hold(&gate).await, at_two.hold(&gate).await);
    let mut stream = at_two.listen().await;
    tokio::join!(one.knows_replicas(2), two.knows_replicas(2));

    let all = one.list("running", "").await;
    assert_eq!(
        Vec::from_iter(all.iter().map(|own| &own["kind"])),
        ["session", "call", "call", "stream"]
    );
    assert_eq!(two.list("running", "").await, all);
    let call = &all[1];
    assert_eq!(
        json!([call["principal"], call["tool"], call["mcp_session"]]),
        json!(["alice", "hold", all[0]["id"]])
    );
    assert_ne!(call["replica"], all[2]["replica"]);
    let (mut paged, mut after) = (Vec::new(), String::new());
    for _ in 0..4 {
        let page =
            two.api("GET", &format!("/v1/running?order=newest&limit=1{after}"), json!({})).await.1;
        assert_eq!(page["total"], 4);
        paged.insert(0, page["running"][0].clone());
        after = page["next"].as_str().map(|next| format!("&after={next}")).unwrap_or_default();
    }
    assert_eq!((&paged, &*after), (&all, ""));

    two.ok(&["running", "end", call["id"].as_str().unwrap(), "--reason", "it loops"]).await;
    assert_eq!(first.finish().await.code(), CANCEL);
    server.log.awaits("notifications/cancelled").await;
    assert_eq!(of_kind(one, "call").await, &all[2..3]);
    assert_eq!(two.api("POST", &end_of(call), json!({})).await.0, 404);
    assert_eq!(one.event("ended_by_operator").await["about"], call["id"]);
    let query = "event=ended_by_operator&reveal=true";
    let revealed = one.list("receipts", query).await[0]["revealed"].to_string();
    assert!(revealed.contains("it loops") && revealed.contains("admin-token"), "{revealed}");
    assert_eq!(at_one.echo().await.text(), "hello");

    let server_has_session = async || {
        let id = server.log.of("tools/call")[0]["headers"]["mcp-session-id"].take();
        let direct = Client::new(Era::Old, &server.url(), "");
        let ping = direct.post(&direct.message("ping", json!({})));
        Stream::of(ping.header("mcp-session-id", id.as_str().unwrap())).await.status == 200
    };
    assert!(server_has_session().await);
    assert_eq!(two.api("POST", &end_of(&all[0]), json!({})).await.0, 200);
    assert_eq!(second.finish().await.code(), CANCEL);
    while stream.next().await.is_some() {}
    assert_eq!([at_one.echo().await.status, at_two.echo().await.status], [404; 2]);
    assert!(!server_has_session().await);
    assert!(two.ok(&["running"]).await.contains("Nothing is running."));
}

#[tokio::test]
async fn a_process_is_listed_and_killed_and_its_caller_gets_another() {
    for era in ERAS {
        let (gateway, _log) = stdio::rig(era, TOOLS).await;
        let (alice, bob) = (gateway.client(era, "alice").await, gateway.client(era, "bob").await);
        let (hers, his) = (stdio::pid(&alice).await, stdio::pid(&bob).await);
        let call = alice.hold(&gateway.gate("never")).await;
        let [process] = &*gateway.list("running", "kind=process&principal=alice").await else {
            panic!()
        };
        assert_eq!((&process["pid"], &process["calls"]), (&hers, &json!(1)));

        assert_eq!(gateway.api("POST", &end_of(process), json!({})).await.0, 200);
        assert!(!is_running(&hers) && is_running(&his));
        assert!(call.finish().await.mentions("operator ended the server's process"));
        assert!(gateway.list("upstreams", "").await[0]["last_failure_at"].is_null());
        alice.echo().await.result();
        assert_eq!(of_kind(&gateway, "process").await.len(), 2);
        assert_eq!(gateway.api("POST", &end_of(process), json!({})).await.0, 404);
    }
}

#[tokio::test]
async fn a_tenants_operator_sees_and_ends_only_what_its_tenant_runs() {
    let (gateway, _log) =
        stdio::rig(Era::Old, &operators(&[("ada", "admin", "tenant = 'acme'")])).await;
    let (alice, gus) =
        (gateway.client(Era::Old, "alice").await, gateway.member(Era::Old, "globex", "gus").await);
    let (hers, his) =
        (alice.hold(&gateway.gate("gate")).await, gus.hold(&gateway.gate("gate")).await);
    let ada = async |method, path: &str| gateway.api_as(&key("ada"), method, path, json!({})).await;

    let seen = ada("GET", "/v1/running").await.1;
    assert!(seen["total"] == 3 && !seen.to_string().contains("globex"), "{seen}");
    assert_eq!(ada("GET", "/v1/running?tenant=globex").await.0, 403);
    let theirs = gateway.list("running", "tenant=globex").await;
    assert_eq!(theirs.len(), 3);
    for item in &theirs {
        assert_eq!(ada("POST", &end_of(item)).await.0, 404);
    }
    assert_eq!(ada("POST", &end_of(&of_kind(&gateway, "call").await[0])).await.0, 200);
    gateway.open("gate");
    assert_eq!(hers.finish().await.code(), CANCEL);
    his.finish().await.result();

    Stream::of(gus.request(reqwest::Method::DELETE)).await;
    let [left] = &*of_kind(&gateway, "session").await else { panic!() };
    assert_eq!(left["principal"], "alice");
}

#[tokio::test]
async fn a_revoked_callers_session_is_not_listed_until_the_lift() {
    let Rig { server: _server, gateway, alice: _alice } = Rig::new(Era::Old).await;
    let revocation = gateway.revoke(json!({ "principal": "alice" })).await;
    assert_eq!(of_kind(&gateway, "session").await.len(), 0);
    gateway.lift(&revocation).await;
    assert_eq!(of_kind(&gateway, "session").await.len(), 1);
}
