//! Tokens that their issuer is asked about.

use std::sync::{Arc, Mutex};

use rustix::process::Signal;

use crate::support::*;

const CLIENT: &str = "introspection = { client_id = 'gateway', client_secret = 'secret' }";

async fn opaque_token(office: &Office, seconds: u32, user: &str) -> String {
    office.issuer.token_as("opaque", AUDIENCE, seconds, json!({ "sub": user })).await
}

fn introspections(issuer: &Peer) -> usize {
    issuer.log.text().matches("introspection").count()
}

#[tokio::test]
async fn a_real_client_is_cut_off_when_its_token_is_revoked_at_the_issuer() {
    for (era, client) in [(Era::Old, "clients/sessions.ts"), (Era::New, "clients/stateless.ts")] {
        let office = Office::new(era, &format!("{CLIENT}\n[lease]\nduration = '1s'")).await;
        let arguments = json!({ "doc": "plan", "gate": office.gateway.gate("gate") }).to_string();
        let run = |token: &str| {
            command(&program(client, &[&office.gateway.url("docs"), token, "report", &arguments]))
                .output()
        };
        let (hers, his) =
            (opaque_token(&office, 3600, "alice").await, opaque_token(&office, 3600, "bob").await);
        let (alice, bob) = (tokio::spawn(run(&hers)), tokio::spawn(run(&his)));
        wait("both tasks run", async || office.gateway.task_records().await.len() == 2).await;
        office.issuer.revoke(&hers).await;
        let alice = tokio::time::timeout(PATIENCE, alice).await.unwrap().unwrap().unwrap();
        let said = String::from_utf8_lossy(&alice.stderr);
        assert!(
            !alice.status.success() && (said.contains("revoked") || said.contains("cancelled")),
            "{said}"
        );
        let records = office.gateway.task_records().await;
        let task = records.iter().find(|record| record["principal"] == "alice").unwrap();
        assert_eq!(
            office.gateway.cancel_of(task["task"].as_str().unwrap()).await["cause"],
            "revoked"
        );
        office.gateway.open("gate");
        assert!(
            String::from_utf8(bob.await.unwrap().unwrap().stdout)
                .unwrap()
                .contains("report on plan")
        );
        assert_eq!(office.server.log.count("tasks/cancel"), 1);
    }
}

#[tokio::test]
async fn reads_rest_on_the_last_answer_and_side_effects_and_disclosures_ask_afresh() {
    for era in ERAS {
        let office = Office::new(era, &format!("{CLIENT}\n[lease]\nduration = '1h'")).await;
        for discloses in [false, true] {
            let alice = office.connect(&opaque_token(&office, 3600, "alice").await).await;
            let task = alice.start("report", json!({ "doc": "plan" })).await;
            assert_eq!(
                [alice.fetch(&task).await.text(), alice.save("plan").await.text()],
                ["report on plan", "saved"]
            );
            let (stream, asked) = (alice.listen().await, introspections(&office.issuer));
            office.issuer.revoke(&alice.token).await;
            assert_eq!(
                (alice.echo().await.text(), introspections(&office.issuer)),
                ("hello".into(), asked)
            );
            let calls = office.server.log.count("tools/call");
            let refused =
                if discloses { alice.fetch(&task).await } else { alice.save("plan").await };
            assert!(refused.body.get("error").is_some() && !refused.mentions("report on"));
            assert!(discloses || refused.header("www-authenticate").contains("invalid_token"));
            assert_eq!(
                (alice.echo().await.status, office.server.log.count("tools/call")),
                (401, calls)
            );
            stream.finish().await;
        }
    }
}

#[tokio::test]
async fn with_nobody_polling_a_revoked_token_stops_its_work_and_an_expired_one_does_not() {
    let mut office = Office::new(Era::New, &format!("{CLIENT}\n[lease]\nduration = '300ms'")).await;
    let gate = office.gateway.gate("gate");
    let brief = office.connect(&opaque_token(&office, BRIEF_TOKEN, "alice").await).await;
    let (task, call) = (brief.report(&gate).await, brief.hold(&gate).await);
    let bob = office.connect(&opaque_token(&office, 3600, "bob").await).await;
    let (his_task, stream) = (bob.report(&gate).await, bob.listen().await);
    let carol = office.connect(&opaque_token(&office, 3600, "carol").await).await;
    let (her_task, clock) = (
        carol.report(&office.gateway.gate("never")).await,
        seconds_now() + u64::from(BRIEF_TOKEN) + 1,
    );
    office.issuer.revoke(&bob.token).await;
    stream.finish().await;
    assert_eq!(office.gateway.cancel_of(&his_task).await["cause"], "revoked");
    wait("the token has expired", async || seconds_now() >= clock).await;
    office.gateway.renewals(&her_task, 2).await;
    assert_eq!(brief.echo().await.status, 401);
    office.gateway.open("gate");
    assert_eq!(call.finish().await.text(), "held result");
    let lasting = brief.with_token(&opaque_token(&office, 3600, "alice").await);
    assert_eq!(lasting.fetch(&task).await.text(), "report on plan");

    office.gateway.stop(Signal::KILL).await;
    assert!(!office.gateway.store_text().contains(&carol.token));
    office.issuer.revoke(&carol.token).await;
    office.gateway.serve(&[]).await;
    assert_eq!(office.gateway.cancel_of(&her_task).await["cause"], "revoked");
}

#[tokio::test]
async fn an_issuer_that_cannot_introspect_jwts_works_unless_that_is_required() {
    for (setting, status, asked) in
        [("", 200, 1), (", jwt = false", 200, 0), (", jwt = true", 503, 1)]
    {
        let office = Office::new(Era::New, &CLIENT.replace(" }", &format!("{setting} }}"))).await;
        let alice = office.client(json!({})).await;
        assert_eq!([alice.save("plan").await.status, alice.save("plan").await.status], [status; 2]);
        assert!(introspections(&office.issuer) == asked || status == 503, "{setting}");
        // A machine's opaque token has no `sub`, and one for another audience is not ours.
        for (audience, status) in [(AUDIENCE, 200), ("https://other.example", 401)] {
            let token = office.issuer.token_as("opaque", audience, 600, json!({})).await;
            assert_eq!(alice.with_token(&token).echo().await.status, status);
        }
        assert_eq!(alice.with_token("made-up").echo().await.status, 401);
    }
}

#[tokio::test]
async fn an_opaque_token_is_shown_to_no_other_tenants_issuer() {
    let globex = Peer::issuer(&[]).await;
    let second = format!("[[issuers]]\nurl = '{}'\ntenant = 'globex'\n{CLIENT}", globex.base());
    let office = Office::new(Era::New, &format!("tenant = 'acme'\n{CLIENT}\n{second}")).await;
    let token = opaque_token(&office, 600, "alice").await;
    for (upstream, status, asked) in [("docs", 401, 0), ("t/acme/docs", 200, 1)] {
        let reply = Client::new(Era::New, &office.gateway.url(upstream), &token).echo().await;
        assert_eq!(
            (reply.status, introspections(&office.issuer), introspections(&globex)),
            (status, asked, 0)
        );
    }
}

/// A real issuer of JWTs, whose introspection is scripted. Without an answer it hangs.
async fn scripted(more: &str) -> (Office, Arc<Mutex<Option<(u16, Value)>>>) {
    let answer = Arc::new(Mutex::new(Some((200, active(json!({}))))));
    let own = answer.clone();
    let url = Mock::serve(move |_, asked| {
        own.lock().unwrap().clone().inspect(|(status, body)| asked.json(*status, body.clone()));
    });
    let table = CLIENT.replace(" }", &format!(", url = '{}' }}", url.await));
    (Office::new(Era::New, &format!("{table}\n[lease]\n{more}")).await, answer)
}

fn active(changes: Value) -> Value {
    let mut answer =
        json!({ "active": true, "sub": "alice", "aud": AUDIENCE, "groups": ["staff"] });
    answer.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    answer
}

#[tokio::test]
async fn an_issuer_that_is_down_slow_or_talks_nonsense_means_retry_and_never_401() {
    let (office, answer) = scripted("duration = '1h'\nretry_budget = '2s'").await;
    let jwt = office.client(json!({ "sub": "alice" })).await;
    let known = [jwt.with_token("opaque"), jwt];
    for client in &known {
        assert_eq!(client.save("plan").await.text(), "saved");
    }
    for fault in [
        None,
        Some((500, active(json!({})))),
        Some((401, json!({ "active": false }))),
        Some((400, json!({ "error": "unsupported_token_type" }))),
        Some((200, json!({ "active": "true" }))),
        Some((200, json!("<html>"))),
    ] {
        answer.lock().unwrap().clone_from(&fault);
        for client in &known {
            let reply = client.save("plan").await;
            assert_eq!((reply.status, reply.code()), (200, RETRY), "{fault:?}");
        }
        let new = known[0].with_token("new").echo().await;
        assert_eq!((new.status, new.code()), (503, RETRY), "{fault:?}");
    }
    *answer.lock().unwrap() = Some((200, active(json!({ "sub": "bob" }))));
    assert_eq!(
        (known[0].save("plan").await.code(), office.server.log.count("tools/call")),
        (RETRY, 2)
    );
    for (number, flaw) in [
        json!({ "token_type": "refresh_token" }),
        json!({ "aud": null }),
        json!({ "iss": "https://other.example" }),
        json!({ "exp": 1 }),
        json!({ "cnf": {} }),
    ]
    .into_iter()
    .enumerate()
    {
        *answer.lock().unwrap() = Some((200, active(flaw.clone())));
        assert_eq!(known[0].with_token(&number.to_string()).echo().await.status, 401, "{flaw}");
    }
    *answer.lock().unwrap() = Some((200, json!({ "active": false })));
    assert_eq!(known[1].save("plan").await.status, 401);
}

#[tokio::test]
async fn a_refresh_token_is_no_credential_however_its_issuer_marks_it() {
    let (office, answer) = scripted("").await;
    let client = Client::new(Era::New, &office.gateway.url("docs"), "");
    let mut served = 0;
    for (number, (key, kind, status)) in [
        ("token_use", "refresh_token", 401),
        ("token_use", "id", 401),
        ("typ", "Refresh", 401),
        ("typ", "Offline", 401),
        ("typ", "ID", 401),
        ("token_use", "access_token", 200),
        ("typ", "Bearer", 200),
    ]
    .into_iter()
    .enumerate()
    {
        *answer.lock().unwrap() = Some((200, active(json!({ "token_type": "Bearer", key: kind }))));
        assert_eq!(client.with_token(&number.to_string()).echo().await.status, status, "{kind}");
        served += usize::from(status == 200);
    }
    for (kind, status) in [("Refresh", 401), ("Bearer", 200)] {
        let jwt = office.client(json!({ "sub": "alice", "typ": kind })).await;
        assert_eq!(jwt.echo().await.status, status, "{kind}");
    }
    assert_eq!(office.server.log.count("tools/call"), served + 1);
}

#[tokio::test]
async fn a_token_that_is_labelled_for_another_use_is_no_credential() {
    let office = Office::new(Era::New, "").await;
    let mut served = 0;
    for (typ, label, kind, status) in [
        ("JWT", "token_use", "id", 401),
        ("JWT", "typ", "ID", 401),
        ("JWT", "token_type", "urn:ietf:params:oauth:token-type:refresh_token", 401),
        ("JWT", "tokenName", "refresh_token", 401),
        ("JWT", "tokenName", "id_token", 401),
        ("JWT", "tokenType", "refresh-token", 401),
        ("JWT", "type", "refresh", 401),
        ("rt+jwt", "name", "Alice", 401),
        ("application/id_token+jwt", "name", "Alice", 401),
        ("oi_reft+jwt", "name", "Alice", 401),
        ("at+jwt", "token_use", "access", 200),
        ("JWT", "typ", "Bearer", 200),
        ("JWT", "tokenName", "access_token", 200),
        ("JWT", "tokenType", "JWTToken", 200),
        ("JWT", "token_type", "urn:ietf:params:oauth:token-type:access_token", 200),
        ("JWT", "type", "normal-user", 200),
    ] {
        let claims = json!({ "iss": office.issuer.base(), "aud": AUDIENCE, "sub": "alice", "iat": seconds_now(), "exp": seconds_now() + 600, label: kind });
        let token = office.issuer.sign(json!({ "typ": typ }), claims).await;
        let reply = Client::new(Era::New, &office.gateway.url("docs"), &token).echo().await;
        assert_eq!(reply.status, status, "{typ} {kind}");
        served += usize::from(status == 200);
    }
    assert_eq!(office.server.log.count("tools/call"), served);
}

#[tokio::test]
async fn a_list_of_groups_is_not_whole_if_the_token_says_that_they_are_elsewhere() {
    let office = Office::new(Era::New, "").await;
    office.gateway.forbid(r#"forbid (principal in Group::"temps", action, resource);"#).await;
    for claims in [
        json!({ "groups": [], "_claim_names": { "groups": "src1" } }),
        json!({ "groups": ["staff"], "_claim_names": { "groups": "src1" } }),
        json!({ "groups": [], "hasgroups": true }),
    ] {
        assert_eq!(office.client(claims).await.save("plan").await.code(), DENY);
    }
    let whole = json!({ "groups": [], "_claim_names": { "address": "src1" } });
    assert_eq!(office.client(whole).await.save("plan").await.text(), "saved");
    assert_eq!(office.server.log.count("tools/call"), 1);
}

#[tokio::test]
async fn a_group_that_the_issuer_no_longer_names_ends_the_work_that_needed_it() {
    let (office, answer) = scripted("duration = '300ms'").await;
    office.gateway.set_policy(r#"permit (principal in Group::"staff", action, resource);"#).await;
    let alice = office.connect("opaque").await;
    let task = alice.report(&office.gateway.gate("gate")).await;
    office.gateway.renewals(&task, 1).await;
    *answer.lock().unwrap() = Some((200, active(json!({ "groups": [] }))));
    assert_eq!(office.gateway.cancel_of(&task).await["cause"], "denied");
    assert_eq!(alice.save("plan").await.code(), DENY);
    *answer.lock().unwrap() = Some((200, active(json!({}))));
    assert_eq!(alice.save("plan").await.text(), "saved");
    office.gateway.ok(&["receipts", "replay"]).await;
}

#[tokio::test]
async fn a_token_that_goes_inactive_just_before_its_expiry_cancels_nothing() {
    let (office, answer) = scripted("duration = '200ms'").await;
    let times = json!({ "iat": seconds_now() - 3600, "exp": seconds_now() + 25 });
    *answer.lock().unwrap() = Some((200, active(times)));
    let alice = office.connect("opaque").await;
    let task = alice.report(&office.gateway.gate("gate")).await;
    *answer.lock().unwrap() = Some((200, json!({ "active": false })));
    assert!(alice.save("plan").await.body.get("error").is_some());
    office.gateway.renewals(&task, 3).await;
    assert_eq!((alice.echo().await.status, office.server.log.count("tools/call")), (401, 1));
}

#[tokio::test]
async fn an_issuers_answer_that_was_under_way_does_not_outlive_an_invalidation() {
    let mut issuer = Mock::start().await;
    let table = CLIENT.replace(" }", &format!(", url = '{}' }}", issuer.url()));
    let office = Office::new(Era::New, &format!("{table}\n[lease]\nretry_budget = '50s'")).await;
    let alice = office.connect("opaque").await;
    issuer.during(alice.echo(), |asked| asked.json(200, active(json!({})))).await.result();
    for (principal, status) in [("bob", 200), ("alice", 401)] {
        let race = async {
            let asked = issuer.next().await;
            office.gateway.invalidate(json!({ "principal": principal })).await;
            asked.json(200, active(json!({})));
            if principal == "alice" {
                issuer.next().await.json(200, json!({ "active": false }));
            }
        };
        assert_eq!(tokio::join!(alice.save("plan"), race).0.status, status);
    }
    assert_eq!(office.server.log.count("tools/call"), 2);
}

#[tokio::test]
async fn where_owners_span_logins_each_login_is_asked_about_its_own_work() {
    let lease = "[lease]\nduration = '200ms'\nbind = ['principal', 'tenant', 'agent', 'purpose']";
    let office =
        Office::new(Era::New, &format!("claims.session = 'login'\n{CLIENT}\n{lease}")).await;
    let login = async |id: &str| {
        let claims = json!({ "sub": "alice", "login": id });
        office.connect(&office.issuer.token_as("opaque", AUDIENCE, 600, claims).await).await
    };
    let (first, second, gate) = (login("1").await, login("2").await, office.gateway.gate("gate"));
    let (task, other) = (first.report(&gate).await, second.report(&gate).await);
    office.issuer.revoke(&first.token).await;
    assert_eq!(office.gateway.cancel_of(&task).await["cause"], "revoked");
    assert_eq!(second.status(&other).await, "working");
}

async fn introspecting_at(url: &str) -> Office {
    let table = CLIENT.replace(" }", &format!(", url = '{url}' }}"));
    Office::new(Era::New, &format!("{table}\n{UNHURRIED}duration = '1h'")).await
}

fn token_in(asked: &Asked) -> String {
    url::form_urlencoded::parse(&asked.body).find(|(key, _)| key == "token").unwrap().1.into()
}

#[tokio::test]
async fn checked_tokens_are_bounded_by_bytes_and_a_flood_pushes_out_only_its_own() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let (own, groups) = (seen.clone(), Vec::from_iter((0..500).map(|n| format!("{n:036}"))));
    let url = Mock::serve(move |_, asked| {
        let token = token_in(&asked);
        asked.json(200, active(json!({ "sub": token.split('-').next(), "groups": groups })));
        own.lock().unwrap().push(token);
    });
    let office = introspecting_at(&url.await).await;
    let client = Client::new(Era::New, &office.gateway.url("docs"), "");
    // A body that is no message is refused just after the token is checked.
    let is_asked_about = async |token: &str| {
        seen.lock().unwrap().clear();
        assert_eq!(client.with_token(token).raw("").await.status, 400);
        !seen.lock().unwrap().is_empty()
    };
    assert!(is_asked_about("quiet").await);
    for n in 0..200 {
        assert!(is_asked_about(&format!("loud-{n}")).await);
    }
    assert!(!is_asked_about("quiet").await && !is_asked_about("loud-199").await);
    assert!(is_asked_about("loud-0").await);
}

#[tokio::test]
async fn made_up_tokens_from_one_address_hold_up_no_token_from_another_nor_one_that_is_known() {
    let mut issuer = Mock::start().await;
    let office = introspecting_at(&issuer.base).await;
    let client = Client::new(Era::New, &office.gateway.url("docs"), "");
    let send = |token: &str, address: &str| {
        let request = client.with_token(token).post(&client.message("tools/list", json!({})));
        tokio::spawn(Stream::of(request.header("x-forwarded-for", address)))
    };
    let accept = |asked: Asked| asked.json(200, active(json!({})));
    assert_eq!(issuer.during(send("known", "192.0.2.1"), accept).await.unwrap().status, 200);
    office.gateway.ok(&["reload"]).await;

    let _flood = Vec::from_iter((0..100).map(|n| send(&format!("made-up-{n}"), "192.0.2.1")));
    let mut held = Vec::new();
    while held.len() < 8 {
        held.push(issuer.next().await);
    }
    let (new, known) = (send("new", "192.0.2.2"), send("known", "192.0.2.1"));
    let asked = issuer.next().await;
    assert_eq!(token_in(&asked), "known");
    accept(asked);
    assert_eq!(known.await.unwrap().status, 200);

    let mut ahead = 0;
    while held.iter().all(|asked| token_in(asked) != "new") {
        held.remove(0).json(200, json!({ "active": false }));
        held.push(issuer.next().await);
        ahead += 1;
    }
    accept(held.pop().unwrap());
    assert!(new.await.unwrap().status == 200 && ahead < 20, "{ahead}");
}
