//! Finding keys, and seeing when each was last used.

use rustix::process::Signal;

use super::*;
use crate::operators;

again_on_redis! {
    the_last_use_outlasts_a_restart_and_counts_no_refusal,
}

async fn principals(gateway: &Gateway, query: &str) -> String {
    let keys = gateway.list("keys", query).await;
    Vec::from_iter(keys.iter().map(|key| text(&key["principal"]))).join(" ")
}

#[tokio::test]
async fn each_filter_narrows_the_list() {
    let viewer = operators::operators(&[("vic", "viewer", "tenant = 'globex'")]);
    let Rig { server: _server, gateway, alice } = Rig::with_clock(Era::New, &viewer).await;
    for caller in [
        json!({ "principal": "bob", "tenant": "acme", "groups": ["Writers"], "expires_in": "45d" }),
        json!({ "principal": "cy", "tenant": "globex", "purpose": "nightly", "expires_in": "1d" }),
        json!({ "principal": "dee", "expires_in": "45d" }),
    ] {
        gateway.key_for(caller).await;
    }
    gateway.revoke(json!({ "principal": "dee" })).await;
    assert_eq!(principals(&gateway, "unused_for=30d").await, "");
    wait("uses are being recorded", async || {
        !principals(&gateway, "unused_for=1s").await.is_empty()
    })
    .await;
    gateway.set_clock("+40d");
    alice.echo().await.result();
    gateway.key_for(json!({ "principal": "eve" })).await;
    for (query, found) in [
        ("", "alice bob cy dee eve"),
        ("principal=bob", "bob"),
        ("tenant=acme", "alice bob"),
        ("tenant=acme&agent=writer", "alice"),
        ("group=Writers", "bob"),
        ("group=writers", ""),
        ("search=WRITER", "alice bob"),
        ("search=night", "cy"),
        ("status=active", "alice bob eve"),
        ("status=expired", "cy"),
        ("status=revoked", "dee"),
        ("unused_for=30d", "bob cy dee"),
        ("unused_for=50d", ""),
        ("expires_within=14d", "bob dee"),
        ("expires_within=1d", ""),
        ("status=active&order=newest&limit=2", "eve bob"),
    ] {
        assert_eq!(principals(&gateway, query).await, found, "{query}");
    }
    for query in ["unused_for=long", "status=lost", "user=bob", "principal=bob%20"] {
        assert_eq!(gateway.api("GET", &format!("/v1/keys?{query}"), json!({})).await.0, 400);
    }
    let vic = async |query: &str| {
        gateway.api_as(&operators::key("vic"), "GET", &format!("/v1/keys?{query}"), json!({})).await
    };
    assert_eq!(column(vic("").await.1["keys"].as_array().unwrap(), "/principal"), ["cy"]);
    assert_eq!(vic("tenant=acme").await.0, 403);

    let idle = gateway.run(&["keys", "list", "--status", "active", "--unused-for", "30d"]).await;
    assert!(idle.out.lines().count() == 2 && idle.out.contains("bob"), "{}", idle.out);
    assert!(idle.err.contains("are not on record"), "{}", idle.err);
    assert_eq!(gateway.ok(&["keys", "list", "--group", "none"]).await, "No keys match.\n");
}

#[tokio::test]
async fn the_last_use_outlasts_a_restart_and_counts_no_refusal() {
    let (_server, mut gateway) = strict(Era::New, TOOLS).await;
    let key = Holder::new(&gateway, Era::New, json!({})).await;
    let revoked = Holder::new(&gateway, Era::New, json!({ "principal": "mallory" })).await;
    gateway.revoke(json!({ "principal": "mallory" })).await;
    assert_eq!(revoked.client.echo().await.status, 401);
    key.client.echo().await.result();
    let first = key.shown(&gateway).await["last_used_at"].take();
    assert!(first.is_string());

    let new = key.rotate(&gateway, "1h").await;
    new.echo().await.result();
    assert!(gateway.ok(&["keys", "list"]).await.contains("unused, ends"));
    wait("a later use shows", async || {
        key.client.echo().await.result();
        key.shown(&gateway).await["previous_last_used_at"].as_str() > first.as_str()
    })
    .await;
    assert!(gateway.ok(&["keys", "list"]).await.contains("  used 2"));
    let before = key.shown(&gateway).await;
    gateway.stop(Signal::TERM).await;
    assert_eq!(gateway.json(&["keys", "show", "alice"]).await, before);
    assert!(gateway.json(&["keys", "show", &revoked.id]).await["last_used_at"].is_null());
}

#[tokio::test]
async fn a_key_whose_uses_were_lost_is_not_called_unused() {
    let redis = Redis::start("").await;
    let Fleet { redis, server: _server, one, two: _two } = Fleet::on(redis, Era::New, TOOLS).await;
    Holder::new(&one, Era::New, json!({})).await;
    wait("it has been idle", async || principals(&one, "unused_for=1s").await == "alice").await;
    redis.ask::<()>("FLUSHALL");
    wait("the key is back", async || {
        one.api("GET", "/v1/keys", json!({})).await.1["keys"][0].is_object()
    })
    .await;
    assert_eq!(principals(&one, "unused_for=1s").await, "");
}
