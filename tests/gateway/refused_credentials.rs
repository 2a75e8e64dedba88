//! A credential that was once valid can be found among the receipts when it is refused.

use rustix::process::Signal;

use crate::{
    changes::revealed,
    operators::{key, operators},
    support::*,
};

async fn refused(gateway: &Gateway, token: &str) {
    assert_eq!(Client::new(Era::New, &gateway.url("docs"), token).echo().await.status, 401);
}

#[tokio::test]
async fn each_kind_that_was_ours_is_found_by_its_names_and_a_strangers_leaves_nothing() {
    let more = "introspection = { client_id = 'gateway', client_secret = 'secret' }\n\
                [lease]\nduration = '100ms'\n";
    let tess = operators(&[("tess", "auditor", "tenant = 'acme'")]);
    let office = Office::new(Era::New, &format!("{more}{tess}")).await;
    let (gateway, issuer) = (&office.gateway, &office.issuer);
    let stranger = Peer::issuer(&[]).await;
    for garbage in [
        "garbage".to_owned(),
        format!("lg_{}", "0".repeat(64)),
        stranger.token(AUDIENCE, 3600, json!({ "iss": issuer.base(), "exp": 1000 })).await,
        issuer.token("https://other.example", 3600, json!({ "exp": 1000 })).await,
    ] {
        refused(gateway, &garbage).await;
    }

    let make = async |key: Value| gateway.api("POST", "/v1/keys", key).await.1;
    let lost = make(json!({ "principal": "kim", "tenant": "acme" })).await;
    gateway.ok(&["keys", "revoke", lost["id"].as_str().unwrap()]).await;
    refused(gateway, lost["key"].as_str().unwrap()).await;
    let brief = make(json!({ "principal": "kay", "tenant": "globex", "expires_in": "1ms" })).await;
    refused(gateway, brief["key"].as_str().unwrap()).await;
    refused(gateway, &issuer.token(AUDIENCE, 3600, json!({ "sub": "eve", "exp": 1000 })).await)
        .await;
    gateway.revoke(json!({ "principal": "rex" })).await;
    refused(gateway, &issuer.token(AUDIENCE, 3600, json!({ "sub": "rex" })).await).await;
    let opaque = issuer.token_as("opaque", AUDIENCE, 3600, json!({ "sub": "ivy" })).await;
    let ivy = office.connect(&opaque).await;
    assert_eq!(ivy.echo().await.text(), "hello");
    issuer.revoke(&opaque).await;
    wait("the issuer is asked again", async || ivy.echo().await.status == 401).await;

    let words = |own: &Value| {
        json!([own["principal"], own["details"]["why"], own["details"]["credential"]])
    };
    assert_eq!(
        Value::from_iter(revealed(gateway, "credential_refused", 5).await.iter().map(words)),
        json!([
            ["kim", "revoked", "key"],
            ["kay", "expired", "key"],
            ["eve", "expired", "token"],
            ["rex", "revoked", "token"],
            ["ivy", "revoked", "token"],
        ])
    );
    let session = format!("&session={}", lost["id"].as_str().unwrap());
    let admin = gateway.read(".leasegate/admin-token");
    for (who, filter, name) in
        [(&admin, &*session, "kim"), (&admin, "&principal=eve", "eve"), (&key("tess"), "", "kim")]
    {
        let path = format!("/v1/receipts?event=credential_refused&reveal=true{filter}");
        let (_, page) = gateway.api_as(who, "GET", &path, json!({})).await;
        let found = page["receipts"].as_array().unwrap().iter();
        assert_eq!(Vec::from_iter(found.map(|own| &own["revealed"]["principal"])), [name]);
    }
}

#[tokio::test]
async fn repeats_are_counted_also_across_a_reload() {
    let Rig { server, mut gateway, alice } = Rig::new(Era::New).await;
    gateway.revoke(json!({ "principal": "alice" })).await;
    for attempt in 0..200 {
        assert_eq!(alice.echo().await.status, 401);
        if attempt == 100 {
            gateway.ok(&["reload"]).await;
        }
    }
    assert_eq!(server.log.count("tools/call"), 0);
    assert!(gateway.stop(Signal::TERM).await);
    let found =
        gateway.json(&["receipts", "search", "--event", "credential_refused", "--reveal"]).await;
    let events = found.as_array().unwrap().iter();
    let attempts =
        Vec::from_iter(events.map(|own| own["revealed"]["details"]["attempts"].as_u64().unwrap()));
    assert!(attempts[0] == 1 && attempts.len() <= 4, "{attempts:?}");
    assert_eq!(attempts.iter().sum::<u64>(), 200);
}
