//! Calls that wait for a person.

use aws_lc_rs::hmac;
use base64::prelude::*;
use futures_util::future::join_all;

use crate::support::*;

fn tools(more: &str) -> String {
    TOOLS
        .replace("save = {", "save = { approval = true,")
        .replace("ask = {", "ask = { approval = true,")
        .replace("report = {", "report = { approval = true,")
        + more
}

#[tokio::test]
async fn a_grant_is_for_its_requester_and_that_request_alone() {
    for era in ERAS {
        let Rig { server, gateway, alice } = Rig::with(era, &tools("")).await;
        let key = gateway
            .key_for(json!({ "principal": "alice", "tenant": "acme", "agent": "mailer" }))
            .await;
        let other_agent = Client::connect(era, &alice.url, &key).await;
        let asked = alice.save("plan").await;
        assert!(asked.is_pending() && asked.text().contains("repeat exactly the same call"));
        assert!(alice.save("plan").await.is_pending());
        let grant = gateway.approve(json!({ "uses": 2 })).await;
        assert!(asked.text().contains(grant["id"].as_str().unwrap()));
        assert_eq!(
            (&grant["agent"], &grant["view"]["arguments"]),
            (&json!("writer"), &json!(r#"{"doc":"plan","text":"new"}"#))
        );

        assert!(
            other_agent.save("plan").await.is_pending() && alice.save("notes").await.is_pending()
        );
        assert_eq!(server.log.count("tools/call"), 0);
        for _ in 0..2 {
            assert_eq!(
                alice.call("save", json!({ "text": "new", "doc": "plan" })).await.text(),
                "saved"
            );
        }
        assert!(alice.save("plan").await.is_pending());
        assert_eq!(server.log.count("tools/call"), 2);
        assert!(gateway.event("approved").await["reason"].is_string());
        assert!(
            !(gateway.store_text() + &format!("{:?}", gateway.receipts())).contains("by phone")
        );
        gateway.ok(&["receipts", "replay"]).await;
    }
}

#[tokio::test]
async fn of_fifty_simultaneous_uses_of_a_grant_exactly_one_goes_through() {
    let Fleet { redis: _redis, server, one, two } =
        Fleet::on(Redis::start("").await, Era::New, &tools("")).await;
    let single = Gateway::before(&server.url(), &tools("")).await;
    for (round, gateways) in [[&single, &single], [&one, &two]].into_iter().enumerate() {
        let alice = gateways[0].client(Era::New, "alice").await;
        assert!(alice.save("plan").await.is_pending());
        gateways[1].approve(json!({})).await;
        let replies =
            join_all((0..50).map(async |n| alice.at(gateways[n % 2]).save("plan").await)).await;
        assert_eq!(replies.iter().filter(|reply| reply.is_pending()).count(), 49);
        assert_eq!(
            (server.log.count("tools/call"), gateways[0].pending().await.len()),
            (round + 1, 1)
        );
    }
}

#[tokio::test]
async fn a_grant_is_no_way_round_a_denial_and_ends_with_a_revocation() {
    let Rig { server, gateway, alice } = Rig::with(Era::New, &tools("")).await;
    alice.save("plan").await;
    gateway.approve(json!({ "uses": 3 })).await;
    gateway.forbid(NO_PLAN).await;
    assert_eq!(alice.save("plan").await.code(), DENY);
    gateway.forbid("").await;
    assert_eq!(alice.save("plan").await.text(), "saved");
    gateway.lift(&gateway.revoke(json!({ "agent": "writer" })).await).await;
    assert!(alice.save("plan").await.is_pending());

    let [request] = &*gateway.pending().await else { panic!() };
    for body in [
        json!({}),
        json!({ "reason": " " }),
        json!({ "reason": "r", "uses": 4 }),
        json!({ "reason": "r", "expires_in": "61m" }),
    ] {
        assert_eq!(gateway.rule(request, "approve", body).await.0, 400);
    }
    gateway
        .ok(&["approvals", "deny", request["id"].as_str().unwrap(), "--reason", "not today"])
        .await;
    let denied = alice.save("plan").await;
    assert!(denied.code() == DENY && !denied.mentions("not today"));
    assert_eq!(
        (
            gateway.rule(request, "approve", json!({ "reason": "r" })).await.0,
            server.log.count("tools/call")
        ),
        (409, 1)
    );
}

#[tokio::test]
async fn policy_marks_a_call_and_its_task_runs_under_the_grant() {
    let Rig { server, gateway, alice } =
        Rig::with(Era::New, &tools("[lease]\nduration = '1s'")).await;
    gateway.forbid("@approval forbid (principal, action, resource) when { context.facts has amount && context.facts.amount > 100 };").await;
    let pay = async |amount: u64| alice.call("pay", json!({ "amount": amount })).await;
    assert!(
        alice.tools().await.contains(&"pay".into())
            && pay(100).await.text() == "paid 100"
            && pay(101).await.is_pending()
    );
    assert_eq!(server.log.count("tools/call"), 1);
    gateway.approve(json!({})).await;
    assert_eq!(pay(101).await.text(), "paid 101");

    let gate = gateway.gate("gate");
    assert!(
        alice
            .send(alice.task_call("report", json!({ "doc": "plan", "gate": gate })))
            .await
            .is_pending()
    );
    gateway.approve(json!({ "expires_in": "10m" })).await;
    let task = alice.report(&gate).await;
    gateway.renewals(&task, 1).await;
    gateway.open("gate");
    assert_eq!(alice.fetch(&task).await.text(), "report on plan");
    gateway.ok(&["receipts", "replay"]).await;
    gateway.write("policies/main.cedar", "@aproval permit (principal, action, resource);");
    assert!(
        gateway
            .run(&["check", "--offline"])
            .await
            .err
            .contains("main.cedar:1: spell it `@approval`")
    );
}

#[tokio::test]
async fn one_use_pays_for_a_chain_of_rounds_and_none_is_replayed() {
    let Rig { server, gateway, alice } = Rig::with(Era::New, &tools("")).await;
    alice.call("ask", json!({})).await;
    gateway.approve(json!({})).await;
    let state = alice.call("ask", json!({})).await.result()["requestState"].clone();
    let answers = json!({ "name": { "action": "accept", "content": { "name": "Ann" } } });
    let round =
        json!({ "name": "ask", "arguments": {}, "requestState": state, "inputResponses": answers });
    assert_eq!(alice.rpc("tools/call", round.clone()).await.text(), "thanks");
    assert_eq!(alice.rpc("tools/call", round).await.code(), INVALID_PARAMS);
    assert!(
        alice
            .rpc("tools/call", json!({ "name": "ask", "arguments": {}, "inputResponses": answers }))
            .await
            .is_pending()
    );
    assert_eq!(server.log.count("tools/call"), 2);
}

#[tokio::test]
async fn a_request_or_a_grant_that_expires_during_classification_is_not_approved() {
    let mut classifier = Mock::start().await;
    let more = format!(
        "[approvals]\nexpires_after = '10m'\n[content.classifier]\nurl = '{}'\ntimeout = '30s'",
        classifier.base
    );
    let Rig { server, gateway, alice } = Rig::with_clock(Era::New, &tools(&more)).await;
    let mut save = async |doc: &str, clock: &str| {
        let classify = async {
            let asked = classifier.next().await;
            gateway.set_clock(clock);
            asked.json(200, json!({ "verdict": "allow" }));
        };
        tokio::join!(alice.save(doc), classify).0
    };
    let late = save("late", "+601").await.result()["_meta"]["leasegate/approval"].clone();
    let (status, problem) = gateway.rule(&late, "approve", json!({ "reason": "too slow" })).await;
    assert!(status == 409 && problem["error"].as_str().unwrap().contains("expired"));
    let receipt = gateway.event("approval_too_late").await;
    assert!(receipt["about"] == late["id"] && receipt["reason"].is_null());
    assert!(
        gateway.api("GET", "/v1/approvals", json!({})).await.1["approvals"][0]["view"].is_null()
    );

    assert!(save("in time", "+601").await.is_pending());
    gateway.approve(json!({ "expires_in": "10m" })).await;
    assert!(save("in time", "+1202").await.is_pending());
    assert_eq!(server.log.count("tools/call"), 0);
}

#[tokio::test]
async fn a_held_call_goes_on_when_approved_and_a_signed_webhook_tells_of_it() {
    let (mut hook, secret) = (Mock::start().await, "0123456789abcdef01234567");
    let more = format!(
        "permits = true\ntools.work.approval = true\n[approvals]\nhold = '50s'\nwebhook = {{ url = '{}', secret = '{secret}' }}",
        hook.base
    );
    let (gateway, errand) = (Gateway::start(&worker_program(Era::Old, &more)).await, Errand::new());
    let alice = gateway.client(Era::Old, "alice").await;
    let commit = [json!({ "do": "commit", "body": { "action": "write" } })];
    let (outcomes, ()) = tokio::join!(errand.run(&alice, &commit), async {
        hook.next().await.respond(500, &[], "");
        let asked = hook.next().await;
        let body = String::from_utf8(asked.body.to_vec()).unwrap();
        let signed =
            format!("{}.{}.{body}", asked.header("webhook-id"), asked.header("webhook-timestamp"));
        let signature = BASE64_STANDARD
            .decode(asked.header("webhook-signature").strip_prefix("v1,").unwrap())
            .unwrap();
        hmac::verify(
            &hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()),
            signed.as_bytes(),
            &signature,
        )
        .unwrap();
        assert!(!body.contains("alice") && !body.contains("plan") && !errand.has("log"));
        gateway
            .ok(&[
                "approvals",
                "approve",
                asked.message["data"]["id"].as_str().unwrap(),
                "--reason",
                "fine",
            ])
            .await;
    });
    assert_eq!(outcomes[0]["status"], 200);
}

#[tokio::test]
async fn an_approver_sees_every_byte_that_the_server_will_get() {
    let Rig { server, gateway, alice } = Rig::with(Era::New, &tools("")).await;
    let arguments =
        json!({ "doc": "plan", "text": format!("{}the last words", "word ".repeat(2500)) });
    assert!(alice.call("save", arguments.clone()).await.is_pending());
    let seen = gateway.approve(json!({})).await["view"]["arguments"].clone();
    assert_eq!(alice.call("save", arguments).await.text(), "saved");
    let received = server.log.of("tools/call")[0]["message"]["params"]["arguments"].to_string();
    assert!(seen == received);
}

#[tokio::test]
async fn a_grant_covers_no_member_of_the_call_that_its_approver_did_not_see() {
    let Rig { server, gateway, alice } = Rig::with(Era::New, &tools("")).await;
    let save = async |doc: &str, name: &str, value: &Value| {
        let arguments = json!({ "doc": doc, "text": "new" });
        alice
            .rpc("tools/call", json!({ "name": "save", "arguments": arguments, name: value }))
            .await
    };
    let answers = json!({ "confirm": { "action": "accept", "content": { "scope": "all" } } });
    for (round, (name, value)) in
        [("inputResponses", answers), ("force", json!(true))].into_iter().enumerate()
    {
        assert!(alice.save(name).await.is_pending());
        assert!(gateway.approve(json!({})).await["view"]["other_params"].is_null());
        assert!(save(name, name, &value).await.is_pending());
        assert_eq!(server.log.count("tools/call"), 2 * round);
        let traced = json!({ "progressToken": round, "example.com/trace": "another" });
        assert_eq!(save(name, "_meta", &traced).await.text(), "saved");

        let seen = gateway.approve(json!({})).await["view"]["other_params"].clone();
        assert_eq!(seen, json!({ name: value }).to_string());
        assert_eq!(save(name, name, &value).await.text(), "saved");
    }

    // Nor can a later round bring one in.
    alice.call("ask", json!({})).await;
    gateway.approve(json!({})).await;
    let state = alice.call("ask", json!({})).await.result()["requestState"].clone();
    let round = json!({ "name": "ask", "arguments": {}, "requestState": state, "force": true });
    assert_eq!(alice.rpc("tools/call", round).await.code(), INVALID_PARAMS);
    assert_eq!(server.log.count("tools/call"), 5);
}

#[tokio::test]
async fn the_view_is_whole_but_for_secrets_and_requests_are_capped() {
    let tables =
        tools("[approvals]\nmax_pending = 2").replace("save = {", "save = { secrets = 'off',");
    let Rig { server: _server, gateway, alice } = Rig::with(Era::New, &tables).await;
    let key = format!(
        "-----BEGIN {0}-----\n{1}\nDROP TABLE a\n-----END {0}-----",
        "PRIVATE KEY",
        "Qk7x".repeat(16)
    );
    let text = format!("{}the last words", "word ".repeat(10_000));
    let token = gateway.read(".leasegate/admin-token");
    let command = "echo https://a:x;rm$IFS-rf$IFS~;@b.co; rm -r Bearer /home/alice/projects/2026";
    let doc = format!("\u{1b}[2J\u{202e} {token} {command} {}", cloud_key());
    let items = Vec::from_iter(0..1000);
    alice
        .call(
            "save",
            json!({ "doc": doc, "text": text, "items": items, "key": key, cloud_key(): "named" }),
        )
        .await;
    let too_long =
        alice.call("save", json!({ "doc": "plan", "text": "word ".repeat(14_000) })).await;
    assert!(too_long.code() == INVALID_PARAMS && too_long.mentions("65536 bytes"));
    assert_eq!(gateway.pending().await.len(), 1);
    let id = gateway.pending().await[0]["id"].as_str().unwrap().to_owned();
    assert!(gateway.ok(&["approvals", "list"]).await.contains(&id));
    let shown = gateway.ok(&["approvals", "show", &id]).await;
    for part in [
        "[redacted:credential]",
        command,
        "[redacted:aws-key]",
        &text,
        &json!(items).to_string(),
        "DROP TABLE",
        "named",
    ] {
        assert!(shown.contains(part), "{part:.40}");
    }
    assert!(!shown.contains(['\u{1b}', '\u{202e}']) && !shown.contains(&token));
    assert!(!shown.contains("Qk7x") && !shown.contains(&cloud_key()));
    assert!(alice.save("second").await.is_pending());
    assert_eq!(alice.save("third").await.status, 429);
    assert!(
        alice.save("second").await.is_pending()
            && gateway.client(Era::New, "bob").await.save("third").await.is_pending()
    );
}

#[tokio::test]
async fn publishing_needs_approval_and_policy_sees_what_was_read() {
    let tables = TOOLS.replace("pay = {", "pay = { effect = 'publish',");
    let Rig { server, mut gateway, alice } = Rig::with(Era::New, &tables).await;
    let no_leak = r#"forbid (principal, action == Action::"publish", resource) when { context.recently_read.contains("document") };"#;
    gateway.set_policy(&format!("{}{no_leak}", include_str!("../../policies/starter.cedar"))).await;
    let writer = async |name: &str| {
        alice
            .with_token(&gateway.key_for(json!({ "principal": name, "groups": ["writers"] })).await)
    };
    let (bob, carol) = (writer("bob").await, writer("carol").await);
    let publish = async |client: &Client| client.call("pay", json!({ "amount": 1 })).await;
    assert!(publish(&alice).await.code() == DENY && publish(&bob).await.is_pending());
    gateway.approve(json!({})).await;
    bob.fetch(&bob.start("report", json!({ "doc": "plan" })).await).await.text();
    gateway.stop(rustix::process::Signal::KILL).await;
    gateway.serve(&[]).await;
    assert_eq!(publish(&bob.at(&gateway)).await.code(), DENY);
    assert!(publish(&carol.at(&gateway)).await.is_pending());
    gateway.approve(json!({})).await;
    assert_eq!(
        (publish(&carol.at(&gateway)).await.text(), server.log.count("tools/call")),
        ("paid 1".into(), 2)
    );
}

again_on_redis! {
    a_grant_is_for_its_requester_and_that_request_alone,
    a_grant_is_no_way_round_a_denial_and_ends_with_a_revocation,
    one_use_pays_for_a_chain_of_rounds_and_none_is_replayed,
    publishing_needs_approval_and_policy_sees_what_was_read,
}
