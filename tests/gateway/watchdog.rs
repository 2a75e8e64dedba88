//! Running work is decided again with nobody asking.

use rustix::process::Signal;

use crate::support::*;

const BRIEF: &str = "[lease]\nduration = '200ms'";

#[tokio::test]
async fn a_denial_cancels_live_work_and_leaves_sealed_and_finished_work_alone() {
    for era in ERAS {
        let rules = "tools.report.resources = [{ class = 'document', at = '/doc' }]\ntools.ask_task.work = 'sealed'\ntools.hold = {}";
        let Rig { server, gateway, alice } = Rig::with(era, rules).await;
        let gate = gateway.gate("gate");
        // Nobody polls it, so the gateway does not know that it has finished.
        let finished = alice.start("report", json!({ "doc": "done" })).await;
        let sealed = alice.start("ask_task", json!({})).await;
        let (live, call) = (alice.report(&gate).await, alice.hold(&gate).await);
        gateway.forbid("forbid (principal, action, resource is Tool);").await;
        assert_eq!(gateway.cancel_of(&live).await["cause"], "denied");
        assert_eq!(call.finish().await.code(), CANCEL);
        let status = async |task: &str| {
            gateway.task_records().await.into_iter().find(|r| r["task"] == task).unwrap()["status"]
                .clone()
        };
        wait("it turns out to have finished", async || status(&finished).await == "completed")
            .await;
        assert_eq!(
            (status(&sealed).await, server.log.count("tasks/cancel")),
            (json!("working"), 1)
        );
        assert_eq!(alice.fetch(&finished).await.code(), QUARANTINE);
        gateway.forbid("").await;
        assert_eq!(alice.fetch(&finished).await.text(), "report on done");
        assert_eq!(alice.status(&live).await, "cancelled");
        assert!(gateway.receipts().iter().any(|r| r["method"] == "(watchdog)"
            && r["verdict"] == "deny"
            && r["execution"] == live));
        gateway.ok(&["receipts", "replay"]).await;
    }
}

#[tokio::test]
async fn a_wait_for_a_sealed_task_is_closed_and_the_task_runs_on() {
    let Rig { server, gateway, alice } = Rig::with(Era::Old, "tools.report.work = 'sealed'").await;
    let task = alice.report(&gateway.gate("gate")).await;
    let waiting = alice.open("tasks/result", json!({ "taskId": task })).await;
    gateway.forbid("forbid (principal, action, resource is Tool);").await;
    assert_eq!(waiting.finish().await.code(), QUARANTINE);
    gateway.forbid("").await;
    gateway.open("gate");
    assert_eq!(
        (alice.fetch(&task).await.text(), server.log.count("tasks/cancel")),
        ("report on plan".into(), 0)
    );
}

#[tokio::test]
async fn its_cancel_stops_a_task_on_a_server_that_checks_tokens() {
    let issuer = Peer::issuer(&[]).await;
    let server =
        Peer::start("servers/fastmcp_protected.py", &[], &[("ISSUER", &issuer.base())]).await;
    let config = format!(
        "auth = {{ type = 'token_exchange', issuer = '{0}', client_id = 'gateway', client_secret = 'secret' }}\n[[issuers]]\nurl = '{0}'\naudience = '{AUDIENCE}'",
        issuer.base()
    );
    let mut gateway = Gateway::before(&server.url(), &config).await;
    let mut tasks = Vec::new();
    for (user, seconds) in [("alice", 600), ("bob", 600), ("carol", BRIEF_TOKEN), ("dave", 600)] {
        let client = Client::new(
            Era::New,
            &gateway.url("docs"),
            &issuer.token(AUDIENCE, seconds, json!({ "sub": user })).await,
        );
        tasks.push((client.report(&gateway.gate(user)).await, client));
        wait("it runs", async || gateway.path(&format!("{user}.started")).exists()).await;
    }
    wait("carol's token expires", async || {
        tasks[2].1.about("tasks/get", &tasks[2].0).await.status == 401
    })
    .await;
    let stopped = |gateway: &Gateway, user: &str| gateway.path(&format!("{user}.stopped")).exists();
    gateway
        .forbid(r#"forbid (principal, action, resource) when { principal.name == "alice" };"#)
        .await;
    assert_eq!(gateway.cancel_of(&tasks[0].0).await["server"], "agreed");
    wait("her work stops", async || stopped(&gateway, "alice")).await;

    // After a restart, bob's stored token is exchanged again. Carol's has expired, and the server
    // does not show her task to the gateway's own client.
    gateway.stop(Signal::KILL).await;
    gateway.write(
        "policies/main.cedar",
        r#"permit (principal, action, resource) when { principal.name == "dave" };"#,
    );
    gateway.serve(&[]).await;
    assert_eq!(gateway.cancel_of(&tasks[1].0).await["server"], "agreed");
    wait("his work stops", async || stopped(&gateway, "bob")).await;
    assert_eq!(gateway.cancel_of(&tasks[2].0).await["server"], "did not confirm");
    gateway.open("dave");
    let dave = Client { url: gateway.url("docs"), ..tasks[3].1.clone() };
    assert_eq!(dave.fetch(&tasks[3].0).await.text(), "report on plan");
    assert!(!stopped(&gateway, "carol") && !stopped(&gateway, "dave"));
}

#[tokio::test]
async fn work_is_decided_from_its_owners_latest_credential_after_a_restart_too() {
    let mut office = Office::new(Era::New, BRIEF).await;
    let policy =
        |group: &str| format!(r#"permit (principal in Group::"{group}", action, resource);"#);
    office.gateway.set_policy(&[policy("old"), policy("new")].concat()).await;
    let token = async |office: &Office, groups: Value| {
        office.client(json!({ "sub": "alice", "groups": groups })).await
    };
    let task = token(&office, json!(["old"])).await.report(&office.gateway.gate("gate")).await;
    token(&office, json!(["new"])).await.echo().await.result();
    office.gateway.set_policy(&policy("new")).await;
    office.gateway.renewals(&task, 2).await;
    office.gateway.stop(Signal::TERM).await;
    office.gateway.serve(&[]).await;
    office.gateway.renewals(&task, 2).await;
    assert_eq!(token(&office, json!([])).await.echo().await.code(), DENY);
    assert_eq!(office.gateway.cancel_of(&task).await["cause"], "denied");
}

#[tokio::test]
async fn a_narrower_token_or_another_login_of_the_owner_takes_nothing_away() {
    let bind = "bind = ['principal', 'tenant', 'agent', 'purpose']";
    let office = Office::new(Era::New, &format!("signals = true\n{BRIEF}\n{bind}")).await;
    let (gateway, gate) = (&office.gateway, office.gateway.gate("gate"));
    let login = async |sid: &str| office.client(json!({ "sub": "alice", "sid": sid })).await;
    let task = login("s1").await.report(&gate).await;
    for (ended, other) in [("s2", "s2"), ("s1", "s3")] {
        gateway.renewals(&task, 2).await;
        login(other).await.echo().await.result();
        office.send("caep/session-revoked", opaque(ended), json!({})).await;
    }
    assert_eq!(gateway.cancel_of(&task).await["cause"], "revoked");

    let config = format!(
        "tools.report.scopes = ['write']\ntools.echo = {{}}\n[[issuers]]\nurl = '{}'\naudience = '{AUDIENCE}'\n{BRIEF}",
        office.issuer.base()
    );
    let gateway = Gateway::before(&office.server.url(), &config).await;
    let scoped = async |scope: &str| {
        Client::new(
            Era::New,
            &gateway.url("docs"),
            &office.issuer.token(AUDIENCE, 600, json!({ "scope": scope })).await,
        )
    };
    let (wide, witness) = (
        scoped("write").await,
        gateway.key_for(json!({ "principal": "bob", "scopes": ["write"] })).await,
    );
    let (task, clock) = (wide.report(&gate).await, wide.with_token(&witness).report(&gate).await);
    scoped("read").await.echo().await.result();
    gateway.renewals(&clock, 3).await;
    assert_eq!(wide.status(&task).await, "working");
}

#[tokio::test]
async fn an_older_token_or_one_for_another_upstream_takes_nothing_away() {
    let other = Peer::server(Era::New).await;
    let more = format!("signals = true\n{BRIEF}\n[upstreams.other]\nurl = '{}'", other.url());
    let (office, now) = (Office::new(Era::New, &more).await, seconds_now());
    let (gateway, policy) =
        (&office.gateway, r#"forbid (principal in Group::"guests", action, resource);"#);
    gateway.forbid(policy).await;
    let token = async |iat: u64, group: &str| {
        office.client(json!({ "sub": "alice", "iat": iat, "groups": [group] })).await
    };
    let task = token(now - 10, "staff").await.report(&gateway.gate("gate")).await;
    let elsewhere = Client { url: gateway.url("other"), ..token(now, "guests").await };
    assert_eq!(elsewhere.echo().await.code(), DENY);
    gateway.renewals(&task, 2).await;
    token(now - 100, "staff").await.echo().await.result();
    office
        .send("caep/session-revoked", office.user("alice"), json!({ "event_timestamp": now - 50 }))
        .await;
    gateway.renewals(&task, 2).await;
    assert_eq!(token(now, "guests").await.echo().await.code(), DENY);
    assert_eq!(gateway.cancel_of(&task).await["cause"], "denied");
}

#[tokio::test]
async fn invalidations_that_overtake_every_recheck_do_not_keep_denied_work_running() {
    let (engine, Rig { server, gateway, alice }) =
        MockEngine::rig(Era::New, "timeout = '50s'").await;
    let task = alice.report(&gateway.gate("gate")).await;
    engine.script().denies.push("plan");
    engine.script().held = Some(Vec::new());
    gateway.invalidate(json!({ "tenant": "acme" })).await;
    for _ in 0..3 {
        wait("it is asked", async || engine.holding() == 1).await;
        assert_eq!(server.log.count("tasks/cancel"), 0);
        gateway.invalidate(json!({ "tenant": "acme" })).await;
        let mut script = engine.script();
        let asked = script.held.as_mut().unwrap().remove(0);
        script.answer(asked);
    }
    server.log.awaits("tasks/cancel").await;
    assert!(engine.holding() == 0 && gateway.cancel_of(&task).await["cause"] == "denied");
}

#[tokio::test]
async fn a_live_task_is_cancelled_when_its_owner_stays_away() {
    let Rig { server, mut gateway, alice } =
        Rig::with(Era::New, "[lease]\nduration = '1h'\nmax_unattended = '8s'").await;
    let (gate, bob) = (gateway.gate("gate"), gateway.client(Era::New, "bob").await);
    let (his_task, task) = (bob.report(&gate).await, alice.report(&gate).await);
    wait("her task is cancelled", async || {
        bob.echo().await.result();
        server.log.count("tasks/cancel") > 0
    })
    .await;
    assert_eq!(gateway.cancel_of(&task).await["cause"], "unattended");
    assert_eq!(bob.status(&his_task).await, "working");
    let seen = gateway.lease_record(&his_task).await["owner_seen_at"].clone();
    gateway.stop(Signal::TERM).await;
    gateway.serve(&[]).await;
    assert_eq!(gateway.cancel_of(&his_task).await["cause"], "unattended");
    assert_eq!(
        gateway.lease_record(&his_task).await["owner_seen_at"],
        seen,
        "a restart is no visit"
    );
}

#[tokio::test]
async fn an_engine_that_is_down_blocks_at_once_and_cancels_only_after_the_grace_time() {
    for (grace, cancels) in [("1h", false), ("3s", true)] {
        let more = format!("{BRIEF}\nretry_budget = '1s'\ngrace = '{grace}'");
        let (engine, Rig { server, gateway, alice }) = MockEngine::rig(Era::New, &more).await;
        let (task, stream) = (alice.report(&gateway.gate("gate")).await, alice.listen().await);
        let began = std::time::Instant::now();
        engine.script().fault = Some((503, ""));
        assert_eq!(alice.save("plan").await.code(), RETRY);
        if cancels {
            assert_eq!(gateway.cancel_of(&task).await["cause"], "undecided");
            assert!(began.elapsed().as_secs() >= 3);
            assert_eq!(stream.finish().await.code(), RETRY);
            continue;
        }
        let before = engine.count();
        wait("rechecks fail and fail", async || engine.count() > before + 12).await;
        engine.script().fault = None;
        gateway.renewals(&task, 2).await;
        gateway.open("gate");
        assert_eq!(
            (alice.fetch(&task).await.text(), server.log.count("tasks/cancel")),
            ("report on plan".into(), 0)
        );
    }
}

#[tokio::test]
async fn a_cancel_that_did_not_arrive_is_sent_again_after_a_restart() {
    let (mut mock, mut gateway, alice) = Mock::rig(Era::New, "").await;
    let task = || task_object("t1", "working", "2026-01-05T00:00:00Z");
    let serve = async { mock.expect("tools/call").await.reply(created(Era::New, task())) };
    let (handle, ()) = tokio::join!(alice.start("report", json!({})), serve);
    gateway.set_policy("").await;
    mock.expect("tasks/get").await.reply(task());
    let _lost = mock.expect("tasks/cancel").await;
    gateway.stop(Signal::KILL).await;
    gateway.write("policies/main.cedar", ALLOW);
    gateway.serve(&[]).await;
    mock.expect("tasks/get").await.reply(task());
    mock.expect("tasks/cancel").await.reply(json!({}));
    assert_eq!(gateway.cancel_of(&handle).await["server"], "agreed");
}

#[tokio::test]
async fn rechecks_are_shared_and_bounded_and_yield_to_callers_and_to_revocations() {
    let more = "timeout = '50s'\n[lease]\nduration = '1h'\nretry_budget = '50s'";
    let (engine, Rig { server, gateway, alice }) = MockEngine::rig(Era::New, more).await;
    let (gate, bob) = (gateway.gate("gate"), gateway.client(Era::New, "bob").await);
    for number in 0..120 {
        alice.start("report", json!({ "doc": (number % 60).to_string(), "gate": gate })).await;
    }
    bob.report(&gate).await;
    let before = engine.count();
    engine.script().held = Some(Vec::new());
    gateway.forbid("").await;
    wait("every place is taken", async || engine.holding() == 32).await;
    gateway.revoke(json!({ "principal": "bob" })).await;
    assert_eq!(server.log.count("tasks/cancel"), 1);
    let pass = async {
        wait("the caller is not kept waiting", async || engine.holding() == 33).await;
        let mut script = engine.script();
        let asked = script.held.as_mut().unwrap().pop().unwrap();
        script.answer(asked);
    };
    assert_eq!(tokio::join!(alice.save("plan"), pass).0.text(), "saved");
    engine.release();
    let rechecked = || {
        gateway
            .receipts()
            .iter()
            .filter(|r| r["method"] == "(watchdog)" && r["verdict"] == "allow")
            .count()
    };
    wait("each question is asked again", async || rechecked() == 60).await;
    assert!(engine.count() - before <= 62 && server.log.count("tasks/cancel") == 1);
}

#[tokio::test]
async fn rechecks_keep_their_pace_and_unchanged_ones_are_only_counted() {
    let (engine, Rig { server: _server, mut gateway, alice }) =
        MockEngine::rig(Era::New, "[lease]\nduration = '100ms'\nrechecks_per_second = 10").await;
    for number in 0..5 {
        alice
            .start("report", json!({ "doc": number.to_string(), "gate": gateway.gate("gate") }))
            .await;
    }
    let (before, began) = (engine.count(), std::time::Instant::now());
    wait("they are rechecked", async || engine.count() >= before + 20).await;
    assert!(began.elapsed().as_millis() >= 1500, "{:?}", began.elapsed());
    gateway.stop(Signal::TERM).await;
    let receipts = gateway.receipts();
    let own: Vec<_> =
        receipts.iter().filter(|r| r["method"] == "(watchdog)").map(|r| &r["id"]).collect();
    let counts =
        receipts.iter().filter(|r| own.contains(&&r["of"])).map(|r| r["count"].as_u64().unwrap());
    assert!(own.len() == 5 && counts.sum::<u64>() >= 10);
    gateway.ok(&["receipts", "verify"]).await;
}

#[tokio::test]
async fn a_programs_task_is_cancelled_and_is_forgotten_once_its_process_has_ended() {
    let log = Received::new();
    let mut gateway =
        Gateway::start(&(stdio_upstream(&program(Era::Old.server(), &["stdio"]), &log) + TOOLS))
            .await;
    let (alice, gate) = (gateway.client(Era::Old, "alice").await, gateway.gate("gate"));
    let task = alice.report(&gate).await;
    alice.start("report", json!({ "doc": "notes", "gate": gate })).await;
    gateway.forbid(NO_PLAN).await;
    assert_eq!(
        (&gateway.cancel_of(&task).await["server"], log.count("tasks/cancel")),
        (&json!("agreed"), 1)
    );
    gateway.stop(Signal::TERM).await;
    gateway.serve(&[]).await;
    wait("only the cancelled one is left", async || gateway.task_records().await.len() == 1).await;
    assert_eq!(gateway.task_records().await[0]["task"], task);
}
