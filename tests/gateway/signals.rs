//! Pushed security events: their effects, their order, their dialects, and what is refused.

use crate::support::*;

#[tokio::test]
async fn an_end_refuses_earlier_tokens_alone_and_a_late_one_spares_a_new_login() {
    let office = Office::new(Era::New, "signals = true").await;
    let (now, gate) = (seconds_now(), office.gateway.gate("gate"));
    let token = async |iat: u64| office.client(json!({ "sub": "alice", "iat": iat })).await;
    let (old, new) = (token(now - 100).await, token(now - 10).await);
    let (task, old_stream) = (old.report(&gate).await, old.listen().await);
    let (mut new_stream, call) = (new.listen().await, new.hold(&gate).await);

    // These tokens name no session, so the event reaches them by their user.
    let subject =
        json!({ "format": "complex", "user": office.user("alice"), "session": opaque("s1") });
    office.send("caep/session-revoked", subject, json!({ "event_timestamp": now - 50 })).await;
    old_stream.finish().await;
    assert_eq!((old.echo().await.status, new.status(&task).await), (401, json!("working")));
    office.gateway.open("gate");
    assert_eq!(call.finish().await.text(), "held result");
    assert_eq!(new.fetch(&task).await.text(), "report on plan");

    let task = new.report(&office.gateway.gate("second")).await;
    office.send("caep/token-claims-change", office.user("alice"), json!({})).await;
    while new_stream.next().await.is_some() {}
    assert_eq!(office.gateway.cancel_of(&task).await["cause"], "revoked");
    assert_eq!((new.echo().await.status, token(now + 30).await.echo().await.status), (401, 200));
    let too_old = token(now - 31 * 24 * 3600).await.echo().await;
    assert!(too_old.status == 401 && too_old.mentions("too old"));
}

#[tokio::test]
async fn a_disabled_account_stays_out_until_a_later_event_or_an_operator_says_otherwise() {
    let office = Office::new(Era::New, "signals = true").await;
    let (now, gateway) = (seconds_now(), &office.gateway);
    let status = async |name: &str, iat: u64| {
        office.client(json!({ "sub": name, "iat": iat })).await.echo().await.status
    };
    let event = async |kind: &str, name: &str, at: u64| {
        office
            .event(
                &format!("risc/account-{kind}"),
                office.user(name),
                json!({ "event_timestamp": at }),
            )
            .await
    };
    let disabled = event("disabled", "alice", now - 60).await;
    for event in [&disabled, &event("enabled", "alice", now - 90).await] {
        assert_eq!((gateway.push(event).await.0, status("alice", now).await), (202, 401));
    }
    assert!(gateway.ok(&["revocations", "list"]).await.contains("account_disabled"));
    // A replay, and a disabling that comes late, undo nothing.
    for event in [
        event("enabled", "alice", now - 30).await,
        disabled,
        event("disabled", "alice", now - 70).await,
    ] {
        assert_eq!((gateway.push(&event).await.0, status("alice", now).await), (202, 200));
    }
    assert_eq!([status("alice", now - 100).await, status("alice", now - 45).await], [401, 401]);

    let purged = event("purged", "bob", now - 60).await;
    for event in [&purged, &event("enabled", "bob", now - 30).await] {
        assert_eq!((gateway.push(event).await.0, status("bob", now).await), (202, 401));
    }
    let listed = gateway.api("GET", "/v1/revocations", json!({})).await.1["revocations"].clone();
    assert_eq!(
        (listed.as_array().unwrap().len(), &listed[0]["subject"]["principal"]),
        (1, &json!("bob"))
    );
    gateway.lift(&listed[0]).await;
    assert_eq!(gateway.push(&purged).await.0, 202);
    assert_eq!([status("bob", now).await, status("bob", now - 100).await], [200, 401]);
    let noted = || gateway.receipts().iter().filter(|r| r["event"] == "signal").count();
    wait("each event is on record once", async || noted() == 6).await;
    assert!(!gateway.store_text().contains("alice"));
}

#[tokio::test]
async fn a_recheck_ends_its_subjects_leases_and_logs_nobody_out() {
    let engine = MockEngine::start().await;
    let more = format!(
        "signals = true\n[lease]\nduration = '1h'\n[policy.authzen]\nurl = '{}'",
        engine.base
    );
    let office = Office::new(Era::New, &more).await;
    let (alice, bob) = (
        office.client(json!({ "sub": "alice" })).await,
        office.client(json!({ "sub": "bob" })).await,
    );
    let task = alice.report(&office.gateway.gate("gate")).await;
    assert_eq!([alice.echo().await.text(), bob.echo().await.text()], ["hello", "hello"]);
    engine.script().denies.extend(["alice", "bob"]);
    office
        .send("caep/risk-level-change", office.user("alice"), json!({ "current_level": "MEDIUM" }))
        .await;
    assert_eq!((alice.echo().await.code(), bob.echo().await.text()), (DENY, "hello".into()));
    assert_eq!(office.gateway.cancel_of(&task).await["cause"], "denied");
    engine.script().denies.clear();
    assert_eq!(alice.echo().await.text(), "hello");
}

#[tokio::test]
async fn what_is_not_the_transmitters_or_has_no_known_form_is_refused_and_reported() {
    let stranger = Peer::issuer(&[]).await;
    let second = format!(
        "[[issuers]]\nurl = '{}'\naudience = '{AUDIENCE}'\ntenant = 'globex'\nsignals = true",
        stranger.base()
    );
    let office = Office::new(Era::New, &format!("tenant = 'acme'\nsignals = true\n{second}")).await;
    let (alice, gateway, issuer) =
        (office.client(json!({ "sub": "alice" })).await, &office.gateway, &office.issuer);
    let with = |key: &str, value: Value| {
        let mut claims =
            event_claims(&issuer.base(), "caep/session-revoked", office.user("alice"), json!({}));
        claims[key] = value;
        claims
    };
    let (good, addresses) = (
        with("txn", json!("1")),
        json!({ "format": "ip-addresses", "ip-addresses": ["10.0.0.1"] }),
    );
    let widened = json!({ "format": "complex", "user": addresses, "tenant": opaque("acme") });
    for (code, event) in [
        ("invalid_request", "nonsense".to_owned()),
        ("invalid_request", "x".repeat(70_000)),
        ("invalid_request", issuer.sign(json!({ "typ": "at+jwt" }), good.clone()).await),
        ("invalid_request", issuer.sign(json!({ "typ": "JWT" }), good.clone()).await),
        ("invalid_key", stranger.event(good.clone()).await),
        ("invalid_issuer", issuer.event(with("iss", json!("https://other.example"))).await),
        ("invalid_audience", issuer.event(with("aud", json!(["https://other.example"]))).await),
        ("invalid_audience", issuer.event(with("aud", json!(null))).await),
        ("access_denied", stranger.event(with("iss", json!(stranger.base()))).await),
        ("invalid_request", issuer.event(with("jti", json!(null))).await),
        ("invalid_request", issuer.event(with("sub_id", addresses)).await),
        ("invalid_request", issuer.event(with("sub_id", widened)).await),
    ] {
        let (status, answer) = gateway.push(&event).await;
        assert_eq!((status, answer["err"].as_str()), (400, Some(code)), "{answer}");
    }
    assert_eq!(alice.echo().await.text(), "hello");
    let log = gateway.read("log");
    assert!(
        ["no key of", "as its transmitter", "other.example"].iter().all(|why| log.contains(why)),
        "{log}"
    );
    // The other issuer's alice, and an event of a type from the future.
    let namesake =
        event_claims(&stranger.base(), "risc/account-disabled", opaque("alice"), json!({}));
    assert_eq!(gateway.push(&stranger.event(namesake).await).await.0, 202);
    let address = json!({ "format": "email", "email": "alice@example.com" });
    office.send("risc/account-disabled", address, json!({})).await;
    assert!(gateway.read("log").contains(r#"by "email", which no token has carried"#));
    office.send("caep/mood-change", office.user("alice"), json!({})).await;
    assert_eq!(alice.echo().await.text(), "hello");
    assert_eq!(gateway.signal_status().await["unread"], 5);
    assert!(gateway.read("log").contains("mood-change") && !gateway.read("log").contains("alice"));
    assert!(gateway.run(&["signals"]).await.err.contains("mood-change"));
    wait("it is on record", async || {
        gateway.receipts().iter().any(|r| r["event"] == "signal_unread")
    })
    .await;

    let event = issuer.event(good).await;
    assert_eq!(alice.with_token(&event).echo().await.status, 401);
    assert_eq!(
        (gateway.push(&format!("{event}\r\n")).await.0, alice.echo().await.status),
        (202, 401)
    );
}

#[tokio::test]
async fn each_dialect_reaches_its_user_and_no_other() {
    let (signer, server) = tokio::join!(Peer::issuer(&[]), Peer::server(Era::New));
    let keys = format!("{}/jwks", signer.base());
    let org = Mock::serve(move |base, asked| match asked.path() {
        "/oauth2/default/.well-known/openid-configuration" => {
            asked
                .json(200, json!({ "issuer": format!("{base}/oauth2/default"), "jwks_uri": keys }));
        }
        "/.well-known/risc-configuration" => {
            asked.json(200, json!({ "issuer": base, "jwks_uri": keys }))
        }
        _ => asked.respond(404, &[], ""),
    })
    .await;
    let issuer = format!("{org}/oauth2/default");
    let config = format!(
        "[[issuers]]\nurl = '{issuer}'\naudience = '{AUDIENCE}'\nsignals.claims.device = 'hw.id'"
    );
    let (gateway, now) = (Gateway::before(&server.url(), &config).await, seconds_now());
    let status = async |number: usize, iat: u64| {
        let claims = json!({ "iss": issuer, "iat": iat, "sub": format!("User{number}@Example.com"), "uid": format!("u{number}"), "sid": format!("s{number}"), "jti": format!("j{number}"), "hw": { "id": format!("d{number}") }, "groups": [format!("g{number}")], "tenant": format!("t{number}") });
        Client::new(Era::New, &gateway.url("docs"), &signer.token(AUDIENCE, 600, claims).await)
            .echo()
            .await
            .status
    };
    let user = |uid: &str| json!({ "format": "iss_sub", "iss": org, "sub": uid });
    let (revoked, typed) = ("caep/session-revoked", "secevent+jwt");
    let email = json!({ "format": "email", "email": "user3@example.COM" });
    for (number, (typ, kind, subject, mut body)) in [
        // Okta, Google and Keycloak.
        (typed, revoked, Value::Null, json!({ "subject": { "user": user("u0") }, "event_timestamp": now * 1000 })),
        ("JWT", "oauth/tokens-revoked", Value::Null, json!({ "subject": { "subject_type": "iss-sub", "iss": format!("{org}/"), "sub": "u1" } })),
        (typed, revoked, json!({ "format": "complex", "user": user("u2"), "session": opaque("ALL") }), json!({})),
        (typed, "risc/credential-compromise", json!({ "format": "aliases", "identifiers": [{ "format": "other" }, email] }), json!({})),
        (typed, "caep/token-claims-change", json!({ "format": "jwt_id", "iss": issuer, "jti": "j4" }), json!({})),
        (typed, "caep/device-compliance-change", opaque("d5"), json!({ "current_status": "not-compliant" })),
        (typed, revoked, json!({ "format": "complex", "group": opaque("g6") }), json!({})),
        (typed, "caep/risk-level-change", opaque("t7"), json!({ "principal": "TENANT", "current_level": "HIGH" })),
        (typed, revoked, json!({ "format": "complex", "user": user("u8"), "tenant": opaque("t8") }), json!({ "event_timestamp": now + 86_400 })),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(status(number, now).await, 200, "{number}");
        body["reason_admin"] = json!({ "en": "test" });
        let mut claims = event_claims(&org, kind, subject, body);
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        assert_eq!(gateway.push(&signer.sign(json!({ "typ": typ }), claims).await).await.0, 202, "{number}");
        assert_eq!([status(number, now).await, status(number, now + 120).await], [401, 200], "{number}");
    }
}

#[tokio::test]
async fn unknown_key_ids_flood_nobody_and_keys_that_cannot_be_had_mean_retry() {
    let (signer, server) = tokio::join!(Peer::issuer(&[]), Peer::server(Era::New));
    let real = get_json(&format!("{}/jwks", signer.base())).await;
    let state = std::sync::Arc::new(std::sync::Mutex::new((real, 0)));
    let own = state.clone();
    let issuer = Mock::serve(move |base, asked| match asked.path() {
        "/keys" => {
            let (keys, fetches) = &mut *own.lock().unwrap();
            *fetches += 1;
            asked.json(200, keys.clone());
        }
        "/.well-known/openid-configuration" => {
            asked.json(200, json!({ "issuer": base, "jwks_uri": format!("{base}/keys") }))
        }
        _ => asked.respond(404, &[], ""),
    })
    .await;
    let config = format!("[[issuers]]\nurl = '{issuer}'\naudience = '{AUDIENCE}'\nsignals = true");
    let (gateway, began) =
        (Gateway::before(&server.url(), &config).await, std::time::Instant::now());
    let alice = Client::new(
        Era::New,
        &gateway.url("docs"),
        &signer.token(AUDIENCE, 600, json!({ "iss": issuer })).await,
    );
    let unknown = async |number: usize| {
        let claims = event_claims(&issuer, "caep/session-revoked", opaque("x"), json!({}));
        let (kid, token) = (number.to_string(), json!({ "iss": issuer }));
        let event = signer.sign(json!({ "typ": "secevent+jwt", "kid": kid }), claims).await;
        let client = alice.with_token(&signer.sign(json!({ "kid": kid }), token).await);
        let (pushed, called) = tokio::join!(gateway.push(&event), client.echo());
        (pushed.0, called.status)
    };
    let statuses = futures_util::future::join_all((0..40).map(unknown)).await;
    assert!(gateway.run(&["signals"]).await.err.contains("a push was refused"));
    assert!(statuses.contains(&(400, 401)), "{statuses:?}");
    // One a second each for tokens and events, and those of the start.
    assert!(state.lock().unwrap().1 <= 2 * (began.elapsed().as_secs() + 2));
    state.lock().unwrap().0 = json!({ "keys": [] });
    assert_eq!((unknown(0).await, alice.echo().await.status), ((503, 503), 200));
}
