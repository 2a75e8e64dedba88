//! Keys and tokens.

use base64::prelude::*;

use crate::support::*;

async fn with_issuer(era: Era, env: &[(&str, &str)], more: &str) -> (Peer, Peer, Gateway) {
    let (issuer, server) = tokio::join!(Peer::issuer(env), Peer::server(era));
    let gateway =
        Gateway::before(&server.url(), &format!("[[issuers]]\nurl = '{}'\n{more}", issuer.base()))
            .await;
    (issuer, server, gateway)
}

#[tokio::test]
async fn only_a_current_token_of_the_issuer_for_this_audience_passes() {
    let (issuer, server, gateway) =
        with_issuer(Era::New, &[("ALG", "ES256")], "tenants = ['acme']").await;
    let (url, stranger) = (gateway.url("docs"), Peer::issuer(&[("ALG", "ES256")]).await);
    let token = async |mut claims: Value| {
        claims.as_object_mut().unwrap().entry("tenant").or_insert("acme".into());
        issuer.token(&url, 3600, claims).await
    };
    let good = token(json!({})).await;
    let payload = good.split('.').nth(1).unwrap();
    for (fault, token) in [
        ("audience", token(json!({ "aud": "https://other.example" })).await),
        ("no audience", token(json!({ "aud": [] })).await),
        ("expired", token(json!({ "exp": 1000 })).await),
        ("no expiry", token(json!({ "exp": null })).await),
        ("not yet", token(json!({ "nbf": 99_999_999_999u64 })).await),
        ("sender-bound", token(json!({ "cnf": { "jkt": "x" } })).await),
        ("tenant", token(json!({ "tenant": "globex" })).await),
        ("mistyped", token(json!({ "sub": ["a"] })).await),
        ("issuer", stranger.token(&url, 3600, json!({ "tenant": "acme" })).await),
        (
            "key",
            stranger.token(&url, 3600, json!({ "tenant": "acme", "iss": issuer.base() })).await,
        ),
        ("unsigned", format!("{}.{payload}.", BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#))),
        ("unknown key", format!("lg_{}", "0".repeat(64))),
    ] {
        let reply = Client::new(Era::New, &url, &token).echo().await;
        assert_eq!((reply.status, reply.code()), (401, -31401), "{fault}");
        assert!(reply.header("www-authenticate").contains(r#"error="invalid_token""#));
    }
    assert!(server.log.all().is_empty());
    assert!(!gateway.receipts().iter().any(|line| line["type"] == "decision"));
    assert_eq!(Client::new(Era::New, &url, &good).echo().await.text(), "hello");
}

#[tokio::test]
async fn the_challenge_leads_to_metadata_for_the_url_that_was_called() {
    let (issuer, _server, gateway) = with_issuer(Era::New, &[], "scopes = ['mcp']").await;
    let challenge = Client::new(Era::New, &gateway.url("docs"), "").echo().await;
    let address = format!("{}/.well-known/oauth-protected-resource/docs/mcp", gateway.base);
    assert_eq!(
        challenge.header("www-authenticate"),
        format!(r#"Bearer resource_metadata="{address}", scope="mcp""#)
    );
    let metadata: Value = get_json(&address).await;
    assert_eq!(
        (&metadata["resource"], &metadata["authorization_servers"]),
        (&json!(gateway.url("docs")), &json!([issuer.base()]))
    );
}

#[tokio::test]
async fn a_rotated_key_is_fetched_and_an_issuer_that_is_down_means_retry() {
    let (mut issuer, _server, gateway) = with_issuer(Era::New, &[], "").await;
    let client = async |issuer: &Peer| {
        Client::new(
            Era::New,
            &gateway.url("docs"),
            &issuer.token(&gateway.url("docs"), 3600, json!({})).await,
        )
    };
    let before = client(&issuer).await;
    assert_eq!(before.echo().await.text(), "hello");
    issuer.kill();
    assert_eq!(before.echo().await.text(), "hello");
    let elsewhere =
        Peer::issuer(&[]).await.token(&before.url, 3600, json!({ "iss": issuer.base() })).await;
    let undecided = before.with_token(&elsewhere).echo().await;
    assert_eq!((undecided.status, undecided.code()), (503, RETRY));
    let issuer = Peer::issuer(&[("PORT", &issuer.port.to_string())]).await;
    let after = client(&issuer).await;
    wait("the new key is fetched", async || after.echo().await.status == 200).await;
    assert_eq!(before.echo().await.status, 401);
}

#[tokio::test]
async fn expiry_closes_standing_streams_and_spoils_no_call_or_task() {
    for era in ERAS {
        let (issuer, _server, gateway) = with_issuer(era, &[], "").await;
        let (url, gate) = (gateway.url("docs"), gateway.gate("gate"));
        let lasting = Client::connect(era, &url, &issuer.token(&url, 3600, json!({})).await).await;
        let brief = lasting.with_token(&issuer.token(&url, BRIEF_TOKEN, json!({})).await);
        let (stream, call, task) =
            (brief.listen().await, brief.hold(&gate).await, brief.report(&gate).await);
        stream.finish().await;
        assert_eq!(brief.echo().await.status, 401);
        gateway.open("gate");
        assert_eq!(call.finish().await.text(), "held result");
        assert_eq!(lasting.fetch(&task).await.text(), "report on plan");
    }
}

#[tokio::test]
async fn keys_are_made_listed_and_ended_and_stored_only_as_hashes() {
    let Rig { server: _server, gateway, alice } = Rig::new(Era::New).await;
    gateway.set_policy(r#"permit (principal in Group::"staff", action, resource) when { principal.scopes.contains("mcp") };"#).await;
    let create = async |more: &[&str]| {
        let arguments = [
            &["keys", "create", "--principal", "eve\x1b[2J", "--group", "staff", "--scope", "mcp"],
            more,
        ]
        .concat();
        alice.with_token(gateway.ok(&arguments).await.trim())
    };
    let (kept, brief) = (create(&[]).await, create(&["--expires", "1s"]).await);
    assert_eq!((kept.echo().await.text(), alice.echo().await.code()), ("hello".into(), DENY));
    wait("it expires", async || brief.echo().await.status == 401).await;
    let list = gateway.ok(&["keys", "list"]).await;
    assert!(
        list.contains("expired") && !list.contains('\x1b') && !list.contains(&kept.token),
        "{list}"
    );
    let store = gateway.store_text();
    assert!(!store.contains(&kept.token) && !store.contains("alice"));
    let id = list.lines().nth(2).unwrap().split(' ').next().unwrap();
    gateway.ok(&["keys", "revoke", id]).await;
    assert_eq!((kept.echo().await.status, alice.echo().await.status), (401, 200));
}

#[tokio::test]
async fn expiry_closes_a_stream_that_never_falls_silent() {
    let issuer = Peer::issuer(&[]).await;
    let (mut mock, _gateway, alice) =
        Mock::rig(Era::Old, &format!("[[issuers]]\nurl = '{}'", issuer.base())).await;
    let brief = alice.with_token(&issuer.token(&alice.url, BRIEF_TOKEN, json!({})).await);
    let notice = json!({ "jsonrpc": "2.0", "method": "notifications/tools/list_changed" });
    let events = Ok::<_, String>(format!("data: {notice}\n\n").repeat(1000));
    let flood = axum::body::Body::from_stream(futures_util::stream::repeat(events));
    let headers = [("content-type", "text/event-stream")];
    let mut stream = mock.during(brief.listen(), |asked| asked.respond(200, &headers, flood)).await;
    assert_eq!(stream.next().await, Some(notice));
    let ends = async { while stream.next().await.is_some() {} };
    tokio::time::timeout(PATIENCE, ends).await.expect("the stream outlived its token");
}

#[tokio::test]
async fn a_logins_name_is_kept_for_a_session_and_its_users_for_months() {
    let (issuer, _server, gateway) = with_issuer(Era::New, &[], "").await;
    let claims = json!({ "sub": "alice", "sid": "monday" });
    let token = issuer.token(&gateway.url("docs"), 3600, claims).await;
    assert_eq!(
        Client::connect(Era::New, &gateway.url("docs"), &token).await.echo().await.text(),
        "hello"
    );
    let kept_for_days = async || {
        let backup = gateway.api("GET", "/v1/backup", json!({})).await.1;
        let names = backup["shelves"].as_array()?.iter().filter(|row| row["shelf"] == "seen");
        let now = backup["taken_at"].as_f64()?;
        let left = |row: &Value| (row["expires_at"].as_f64().unwrap() - now) / 86_400_000.0;
        let mut days: Vec<_> = names.map(|row| left(row).round() as u64).collect();
        days.sort();
        days.starts_with(&[8, 90, 90]).then_some(())
    };
    until("one name is kept for a week and a day, and the others for 90 days", kept_for_days).await;
}
