//! Replicas on one Redis act as one gateway.

use std::collections::HashMap;

use futures_util::future::join_all;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn a_session_and_a_task_work_through_any_replica_for_their_owner_alone() {
    for (era, program) in [(Era::Old, "redis-server"), (Era::New, "valkey-server")] {
        let fleet = Fleet::on(Redis::of(program, "", &[]).await, era, TOOLS).await;
        let ([alice, there], [_, bob]) =
            (fleet.clients(era, "alice").await, fleet.clients(era, "bob").await);
        let task = alice.start("report", json!({ "doc": "payroll" })).await;
        assert_eq!(bob.fetch(&task).await.code(), INVALID_PARAMS);
        assert!(era == Era::New || there.with_token(&bob.token).echo().await.status == 404);
        assert_eq!(fleet.server.log.count("tasks/get") + fleet.server.log.count("tasks/result"), 0);
        assert_eq!(there.fetch(&task).await.text(), "report on payroll");
        fleet.two.revoke(json!({ "principal": "alice" })).await;
        let stored = fleet.redis.text();
        assert!(stored.contains(&task));
        for private in ["alice", "writer", "payroll", &alice.token] {
            assert!(!stored.contains(private), "{private}");
        }
        let keys: Vec<String> = fleet.redis.ask("KEYS *");
        let lasts = |key: &String| fleet.redis.ask::<i64>(&format!("TTL {key}")) == -1;
        assert!(keys.iter().all(|key| key.starts_with("{leasegate}:") && lasts(key)), "{keys:?}");
    }
}

#[tokio::test]
async fn what_one_replica_acknowledged_holds_at_the_other_though_its_news_is_lost() {
    for (era, config) in [(Era::Old, ""), (Era::New, "rename-command PUBLISH ''")] {
        let fleet = Fleet::on(Redis::start(config).await, era, TOOLS).await;
        let ([alice, there], gate) = (fleet.clients(era, "alice").await, fleet.one.gate("gate"));
        let (cancelled, live) = (there.report(&gate).await, there.report(&gate).await);
        alice.about("tasks/cancel", &cancelled).await.result();
        assert_eq!(there.status(&cancelled).await, "cancelled");

        let (stream, held) = (there.listen().await, there.hold(&gate).await);
        assert_eq!(there.save("plan").await.text(), "saved");
        let sent = fleet.server.log.count("tools/call");
        let revocation = fleet.one.revoke(json!({ "principal": "alice" })).await;
        assert!(there.save("plan").await.body.get("error").is_some());
        assert_eq!(fleet.server.log.count("tools/call"), sent);
        assert_eq!(revocation["stopped"]["tasks_cancelled"], json!([live]));
        assert_eq!(held.finish().await.code(), CANCEL);
        stream.finish().await;
        assert_eq!(there.echo().await.status, 401);

        fleet.two.lift(&revocation).await;
        wait("the lift arrives", async || alice.echo().await.mentions("hello")).await;
        fleet.one.open("gate");
        assert!(!alice.fetch(&live).await.mentions("report on"));
    }
}

#[tokio::test]
async fn a_command_revokes_a_programs_caller_while_no_replica_runs() {
    let (redis, log) = (Redis::start("").await, Received::new());
    redis.skip_first_wait();
    let program = stdio_upstream(&program(Era::New.server(), &["stdio"]), &log);
    let mut gateway = Gateway::configured(&format!("{}{program}", redis.store()));
    let key = async |name| gateway.ok(&["keys", "create", "--principal", name]).await;
    let keys = [(key("alice").await, 401), (key("bob").await, 200)];
    gateway.ok(&["revoke", "--principal", "alice"]).await;
    gateway.serve(&[]).await;
    for (key, status) in keys {
        assert_eq!(
            Client::new(Era::New, &gateway.url("docs"), key.trim()).echo().await.status,
            status
        );
    }
    assert_eq!(log.count("tools/call"), 1);
}

#[tokio::test]
async fn a_revocation_made_at_a_stopped_replica_is_said_to_be_in_force() {
    let mut fleet = Fleet::new(Era::New).await;
    let [_, there] = fleet.clients(Era::New, "alice").await;
    fleet.one.stop(Signal::TERM).await;
    assert_eq!(there.save("plan").await.text(), "saved");
    let sent = fleet.server.log.count("tools/call");
    let said = fleet.one.ok(&["revoke", "--principal", "alice"]).await;
    assert!(said.contains("is in force"), "{said}");
    assert!(there.save("plan").await.body.get("error").is_some());
    assert_eq!(fleet.server.log.count("tools/call"), sent);
}

#[tokio::test]
async fn a_call_is_cancelled_and_a_session_ended_through_another_replica() {
    let fleet = Fleet::new(Era::Old).await;
    let ([alice, there], gate) = (fleet.clients(Era::Old, "alice").await, fleet.one.gate("gate"));
    let held = alice.hold(&gate).await;
    let cancel = json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": 1 } });
    assert_eq!(there.send(cancel).await.status, 202);
    fleet.server.log.awaits("notifications/cancelled").await;
    assert!(held.finish().await.body.get("result").is_none());

    let stream = alice.listen().await;
    assert_eq!(there.request(reqwest::Method::DELETE).send().await.unwrap().status(), 200);
    stream.finish().await;
    assert_eq!(alice.echo().await.status, 404);
}

#[tokio::test]
async fn an_ended_session_has_no_side_effect_at_a_replica_that_missed_the_news() {
    let fleet = Fleet::on(Redis::start("rename-command PUBLISH ''").await, Era::Old, TOOLS).await;
    for round in 1..=3 {
        let [alice, there] = fleet.clients(Era::Old, "alice").await;
        // Its task keeps the server's side of the session open.
        alice.report(&fleet.one.gate("gate")).await;
        assert_eq!(there.save("plan").await.text(), "saved");
        assert_eq!(alice.request(reqwest::Method::DELETE).send().await.unwrap().status(), 200);
        assert!(there.save("plan").await.body.get("error").is_some());
        assert_eq!(fleet.server.log.count("tools/call"), 2 * round);
    }
}

#[tokio::test]
async fn a_key_outlasts_redis_and_the_replica_that_made_it() {
    let mut fleet = Fleet::new(Era::New).await;
    let [_, there] = fleet.clients(Era::New, "alice").await;
    let name: Vec<String> = fleet.redis.ask("ZRANGEBYLEX {leasegate}:names (keys: (keys;");
    wait("it is copied", async || {
        fleet.two.store_text().contains(name[0].strip_prefix("keys:").unwrap())
    })
    .await;
    fleet.one.stop(Signal::KILL).await;
    fleet.redis.ask::<()>("FLUSHALL");
    wait("it works again", async || there.save("plan").await.mentions("saved")).await;
}

#[tokio::test]
async fn another_replica_watches_the_tasks_of_one_that_died() {
    let mut fleet = Fleet::new(Era::Old).await;
    let ([alice, _], gate) = (fleet.clients(Era::Old, "alice").await, fleet.two.gate("gate"));
    let denied = alice.report(&gate).await;
    let rightful = alice.start("report", json!({ "doc": "notes", "gate": gate })).await;
    fleet.one.stop(Signal::KILL).await;
    fleet.two.forbid(NO_PLAN).await;
    assert_eq!(fleet.two.cancel_of(&denied).await["cause"], "denied");
    fleet.two.open("gate");
    assert_eq!(alice.at(&fleet.two).fetch(&rightful).await.text(), "report on notes");
    assert_eq!(fleet.server.log.count("tasks/cancel"), 1);
}

#[tokio::test]
async fn a_programs_task_is_cancelled_through_a_replica_that_does_not_run_it() {
    let (redis, log) = (Redis::start("").await, Received::new());
    redis.skip_first_wait();
    let config = redis.store()
        + "lease.duration = '300ms'\n"
        + &stdio_upstream(&program(Era::Old.server(), &["stdio"]), &log);
    let (one, two) = tokio::join!(Gateway::start(&config), Gateway::start(&config));
    assert!(one.read("log").contains("load balancer must send"));
    let task = one.client(Era::Old, "alice").await.report(&one.gate("gate")).await;
    // The other takes it for dead meanwhile, and must not conclude that the task has died too.
    one.signal(Signal::STOP);
    wait("it is taken for dead", async || redis.ask::<u64>("ZCARD {leasegate}:replicas") == 1)
        .await;
    two.renewals(&task, 2).await;
    one.signal(Signal::CONT);
    one.ready(true).await;
    two.revoke(json!({ "principal": "alice" })).await;
    assert_eq!(two.cancel_of(&task).await["server"], "its process has ended");
    assert!(!is_running(&log.awaits("tools/call").await["pid"]));
}

#[tokio::test]
async fn keys_and_revocations_move_from_the_embedded_store_to_redis() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    let (redis, eve) = (Redis::start("").await, gateway.client(Era::New, "eve").await);
    redis.skip_first_wait();
    gateway.revoke(json!({ "principal": "eve" })).await;
    gateway.stop(Signal::TERM).await;
    let secret = gateway.read(".leasegate/secret");
    gateway.edit_config(
        "admin.",
        &format!("secret = '{secret}'\nstore.redis = '{}'\nadmin.", redis.url()),
    );
    gateway.serve(&[]).await;
    gateway.stop(Signal::TERM).await;
    std::fs::remove_dir_all(gateway.path(".leasegate")).unwrap();
    gateway.serve(&[]).await;
    assert_eq!(alice.at(&gateway).save("plan").await.text(), "saved");
    assert!(eve.at(&gateway).save("plan").await.mentions("revoked"));
}

#[tokio::test]
async fn a_leased_read_costs_no_round_trip_and_a_side_effect_one() {
    const BATCH: usize = 100;
    const AT_ONCE: usize = 10;
    let mut fleet = Fleet::new(Era::New).await;
    let [alice, _] = fleet.clients(Era::New, "alice").await;
    // Its chores would only hide the calls.
    fleet.two.stop(Signal::TERM).await;
    for (tool, each) in [("echo", 0), ("save", 1)] {
        let call = || alice.call(tool, json!({ "doc": "plan", "text": "hello" }));
        call().await.result();
        let (mut monitor, mut asked) = (fleet.redis.monitor().await, HashMap::<_, usize>::new());
        // No chore comes more often than the heartbeat. The calls go on until they dwarf that.
        let (mut calls, mut chores) = (0, 0);
        while calls <= 2 * chores {
            assert!(calls < 50 * BATCH, "the calls are too slow to tell them from the chores");
            // A gateway that is swamped falls behind the store, and rightly trusts no lease.
            for _ in 0..BATCH / AT_ONCE {
                join_all((0..AT_ONCE).map(|_| call()))
                    .await
                    .iter()
                    .for_each(|own| _ = own.result());
            }
            fleet.redis.ask::<()>("ECHO end");
            while let (name, _) = monitor.next().await
                && name != "end"
            {
                *asked.entry(name).or_default() += 1;
            }
            (calls, chores) = (calls + BATCH, asked.get("beat").unwrap_or(&0) * 3 / 2 + 10);
        }
        let confirmed = asked.entry("confirm".into()).or_default();
        *confirmed = confirmed.checked_sub(each * calls).expect("a side effect was not confirmed");
        assert!(asked.values().all(|count| *count <= chores), "{calls} of {tool}: {asked:?}");
    }
}

#[tokio::test]
async fn tls_and_a_password_are_used_and_missing_settings_are_named() {
    let mut authority = CertificateParams::new([]).unwrap();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate =
        CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    let (server, mut gateway) = (Peer::server(Era::New).await, Gateway::configured(""));
    let files =
        [("ca", authority.pem()), ("cert", certificate.pem()), ("key", key.serialize_pem())];
    let [ca, cert, key] = files.map(|(name, text)| {
        gateway.write(name, &text);
        gateway.gate(name)
    });
    let redis = Redis::start(&format!(
        "port 0\ntls-port PORT\ntls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {ca}\nrequirepass sesame\nmaxmemory-policy allkeys-lru"
    ))
    .await;
    let store = redis.store().replace("redis://", "rediss://");
    let tls = "store.tls = { ca = 'ca', cert = 'cert', key = 'key' }\nstore.password = 'wrong'";
    gateway.edit_config(
        "admin.",
        &format!("{store}{tls}\nupstreams.docs.url = '{}'\nadmin.", server.url()),
    );
    let refused = gateway.run(&["serve", "--listen", "127.0.0.1:0"]).await;
    assert!(!refused.ok && refused.err.contains("`password`"), "{}", refused.err);

    gateway.edit_config("wrong", "sesame");
    gateway.serve(&[]).await;
    assert_eq!(gateway.client(Era::New, "alice").await.save("plan").await.text(), "saved");
    let log = gateway.read("log");
    assert!(
        log.contains("`maxmemory-policy noeviction`") && log.contains("`appendonly yes`"),
        "{log}"
    );

    gateway.stop(Signal::TERM).await;
    std::fs::remove_dir_all(gateway.path(".leasegate")).unwrap();
    gateway.edit_config("every replica", "no other replica");
    let refused = gateway.run(&["serve", "--listen", "127.0.0.1:0"]).await;
    assert!(!refused.ok && refused.err.contains("different `secret`"), "{}", refused.err);
}
