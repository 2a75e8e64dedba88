//! Permits, and what `POST /permits/commit` grants.

use rustix::process::Signal;

use crate::support::*;

pub const TABLES: &str = "permits = true
tools.'work*'.resources = [{ class = 'document', at = '/doc', case = 'lower' }]
";

fn write() -> Value {
    json!({ "action": "write" })
}

async fn rig(era: Era, more: &str) -> (Peer, Gateway, Client) {
    let server = worker_server(era).await;
    let gateway = Gateway::before(&server.url(), &format!("{TABLES}{more}")).await;
    let alice = gateway.client(era, "alice").await;
    (server, gateway, alice)
}

#[tokio::test]
async fn a_commit_is_decided_afresh_within_its_actions_and_classes() {
    let ((_server, gateway, alice), errand) = (rig(Era::New, "").await, Errand::new());
    let task = errand.start(&alice, &[errand.wait()]).await;
    let (permit, record) = (errand.permit(), gateway.lease_record(&task).await);
    let claims = claims_of(&permit);
    assert_eq!(
        [&claims["execution"], &claims["epoch"], &claims["request"]],
        [&json!(task), &json!(0), &record["request_hash"]]
    );
    assert!(!claims.to_string().contains("alice") && !claims.to_string().contains("plan"));

    gateway
        .forbid(r#"forbid (principal, action, resource == Resource::"document:payroll");"#)
        .await;
    let mut last = 0;
    for (body, status) in [
        (write(), 200),
        (json!({ "action": "write", "resource": "document:notes" }), 200),
        (json!({ "action": "read", "resource": { "class": "document", "id": "notes" } }), 200),
        (json!({ "action": "write", "resource": "document:PayRoll" }), 403),
        (json!({ "action": "write", "resource": "account:1" }), 403),
        (json!({ "action": "publish" }), 403),
        (json!({ "action": "write", "resources": ["document:payroll"] }), 400),
        (json!({}), 400),
    ] {
        let (got, answer) = gateway.commit(&permit, body.clone()).await;
        assert_eq!(got, status, "{body} {answer}");
        if status == 200 {
            let number = answer["fencing_number"].as_u64().unwrap();
            assert!(answer["verdict"] == "allow" && number > std::mem::replace(&mut last, number));
        }
    }
    let (head, signature) = permit.rsplit_once('.').unwrap();
    for forged in
        [format!("{head}.{}", signature.chars().rev().collect::<String>()), alice.token.clone()]
    {
        assert_eq!(gateway.commit(&forged, write()).await.0, 403);
    }
    // What it said that it read is a parent now.
    errand.go_on();
    alice.fetch(&task).await.text();
    gateway.forbid(r#"forbid (principal, action, resource == Resource::"document:notes");"#).await;
    assert_eq!(alice.fetch(&task).await.code(), QUARANTINE);
}

#[tokio::test]
async fn a_permit_stops_working_when_its_execution_ends() {
    for era in ERAS {
        let (_server, mut gateway, alice) = rig(era, "").await;
        let [answered, finished, crashed, task] = [(); 4].map(|()| Errand::new());
        let calls = [
            answered.begin(&alice, &[answered.wait()]).await,
            crashed.begin(&alice, &[crashed.wait()]).await,
        ];
        finished.start(&alice, &[finished.wait()]).await;
        task.start(&alice, &[task.wait()]).await;
        for errand in [&answered, &finished, &crashed, &task] {
            assert_eq!(gateway.commit(&errand.permit(), write()).await.0, 200);
        }
        answered.go_on();
        let [call, other] = calls;
        call.await.unwrap().text();
        let (status, refusal) = gateway.commit(&answered.permit(), write()).await;
        assert_eq!(
            (status, &refusal["verdict"], refusal["receipt"].is_string()),
            (403, &json!("deny"), true)
        );
        finished.go_on();
        wait("the end is seen, though no client asks", async || {
            gateway.commit(&finished.permit(), write()).await.0 == 403
        })
        .await;

        let before = gateway.commit(&task.permit(), write()).await.1["fencing_number"].as_u64();
        gateway.stop(Signal::KILL).await;
        other.abort();
        gateway.serve(&[]).await;
        assert_eq!(gateway.commit(&crashed.permit(), write()).await.0, 403);
        assert!(
            gateway.commit(&task.permit(), write()).await.1["fencing_number"].as_u64() > before
        );
        gateway.revoke(json!({ "principal": "alice" })).await;
        assert_eq!(gateway.commit(&task.permit(), write()).await.0, 403);
    }
}

#[tokio::test]
async fn a_commit_gets_503_while_the_store_is_down() {
    let (mut redis, server, errand) =
        (Redis::start("").await, worker_server(Era::New).await, Errand::new());
    redis.skip_first_wait();
    let config = format!("{}[upstreams.docs]\nurl = '{}'\n{TABLES}", redis.store(), server.url());
    let gateway = Gateway::start(&config).await;
    errand.start(&gateway.client(Era::New, "alice").await, &[errand.wait()]).await;
    assert_eq!(gateway.commit(&errand.permit(), write()).await.0, 200);
    redis.kill().await;
    let (status, answer) = gateway.commit(&errand.permit(), write()).await;
    assert_eq!((status, &answer["verdict"]), (503, &json!("retry")));
}

#[tokio::test]
async fn a_calls_cancel_holds_though_the_replica_that_carries_it_hangs() {
    let (redis, server, errand) =
        (Redis::start("").await, worker_server(Era::Old).await, Errand::new());
    redis.skip_first_wait();
    let config = format!("{}[upstreams.docs]\nurl = '{}'\n{TABLES}", redis.store(), server.url());
    let (one, two) = tokio::join!(Gateway::start(&config), Gateway::start(&config));
    tokio::join!(one.ready(true), two.ready(true));
    let alice = one.client(Era::Old, "alice").await;
    errand.begin(&alice, &[errand.wait()]).await;
    assert_eq!(two.commit(&errand.permit(), write()).await.0, 200);
    one.signal(Signal::STOP);
    assert_eq!(alice.at(&two).cancel_call().await.status, 202);
    assert_eq!(two.commit(&errand.permit(), write()).await.1["verdict"], "cancel");
}

#[tokio::test]
async fn a_clients_own_permit_never_reaches_a_worker() {
    let gateway = Gateway::start(&worker_program(Era::Old, TABLES)).await;
    let (alice, errand) = (gateway.client(Era::Old, "alice").await, Errand::new());
    let call = |key: &str| json!({ "name": "work", "arguments": errand.arguments(&[]), "_meta": { key: "forged" } });
    assert_eq!(alice.rpc("tools/call", call("Leasegate/Permit")).await.status, 400);
    alice.rpc("tools/call", call("leasegate/permit")).await.text();
    assert_eq!(claims_of(&errand.permit())["tool"], "work");
}

#[tokio::test]
async fn the_examples_commit_before_they_write() {
    for example in ["worker.py", "worker.mts"] {
        let line = json!(program(&format!("../../examples/permits/{example}"), &[]));
        for (effect, saved) in [("write", true), ("read", false)] {
            let config = format!(
                "[upstreams.docs]\ncommand = {line}\npermits = true\ntools.save.effect = '{effect}'"
            );
            let gateway = Gateway::start(&config).await;
            let alice = gateway.client(Era::Old, "alice").await;
            for _ in 0..2 {
                assert_eq!(alice.save("plan").await.text() == "saved", saved, "{example}");
            }
            let notes = std::fs::read(gateway.path("notes.db")).unwrap_or_default();
            assert_eq!(String::from_utf8_lossy(&notes).contains("plannew"), saved);
        }
    }
}

again_on_redis! {
    a_commit_is_decided_afresh_within_its_actions_and_classes,
    a_permit_stops_working_when_its_execution_ends,
}
