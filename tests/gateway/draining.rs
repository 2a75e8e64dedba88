//! One upstream is drained for an upgrade, while its running work finishes.

use rustix::process::Signal;

use crate::{
    operators::{key, operators},
    program_settings::started,
    stdio::{launched, pid},
    support::*,
};

const DRAIN: [&str; 3] = ["upstreams", "drain", "docs"];
const AWAIT: [&str; 4] = ["upstreams", "drain", "docs", "--wait"];
const RESUME: [&str; 3] = ["upstreams", "resume", "docs"];

#[track_caller]
fn assert_refused(reply: &Reply) {
    assert_eq!((reply.code(), &reply.data()["forwarded"]), (RETRY, &json!("no")));
    assert!(reply.mentions("paused for maintenance"), "{reply:?}");
}

async fn drain_of(gateway: &Gateway) -> Value {
    let all = gateway.list("upstreams", "").await;
    all.into_iter().find(|own| own["name"] == "docs").unwrap()["drain"].take()
}

/// Waits for these numbers of calls, rounds, tasks and processes.
async fn left_is(gateway: &Gateway, [calls, rounds, tasks, processes]: [u32; 4]) {
    let left = json!({ "calls": calls, "rounds": rounds, "tasks": tasks, "processes": processes });
    wait(&format!("{left} is left"), async || drain_of(gateway).await["left"] == left).await;
}

fn accepted() -> Value {
    json!({ "action": "accept", "content": { "name": "x" } })
}

/// A call of the tool `ask` that has put its question.
enum Asking {
    Stream(Box<Stream>, Value),
    Round(Value),
}

impl Asking {
    async fn new(client: &Client) -> Self {
        let mut call = client.open("tools/call", json!({ "name": "ask", "arguments": {} })).await;
        let first = call.next().await.unwrap();
        match client.era {
            Era::Old => Self::Stream(call.into(), first["id"].clone()),
            Era::New => Self::Round(first["result"]["requestState"].clone()),
        }
    }

    async fn answer(self, client: &Client) -> Reply {
        match self {
            Self::Stream(call, id) => {
                let answer = json!({ "jsonrpc": "2.0", "id": id, "result": accepted() });
                assert_eq!(client.send(answer).await.status, 202);
                call.finish().await
            }
            Self::Round(state) => {
                let input = json!({ "name": accepted() });
                let params = json!({ "name": "ask", "arguments": {}, "requestState": state, "inputResponses": input });
                client.rpc("tools/call", params).await
            }
        }
    }
}

#[tokio::test]
async fn an_http_server_is_drained_at_two_replicas_and_its_results_outlast_it() {
    for era in ERAS {
        let mut fleet = Fleet::new(era).await;
        let [alice, elsewhere] = fleet.clients(era, "alice").await;
        let Fleet { one, two, server, .. } = &mut fleet;
        tokio::join!(one.knows_replicas(2), two.knows_replicas(2));
        let gate = one.gate("gate");
        let unfetched = alice.start("report", json!({ "doc": "memo" })).await;
        let (task, cancelled) = (alice.report(&gate).await, elsewhere.report(&gate).await);
        let (held, asking) = (elsewhere.hold(&gate).await, Asking::new(&alice).await);

        let answer = one.json(&[&DRAIN[..], &["--reason", "to 2.1"]].concat()).await;
        assert_eq!(answer["drain"]["state"], "draining");
        assert_eq!(answer["replicas"]["searched"].as_array().unwrap().len(), 2);
        let sent = |method| server.log.count(method);
        let before = ["tools/call", "tools/list", "initialize"].map(sent);
        for client in [&elsewhere, &alice] {
            assert_refused(&client.save("plan").await);
            assert_refused(&client.rpc("tools/list", json!({})).await);
            assert_refused(&Client::new(Era::Old, &client.url, &client.token).initialize().await);
        }
        assert_eq!(["tools/call", "tools/list", "initialize"].map(sent), before);
        assert_eq!(Client::connect(era, &two.url("open"), "").await.echo().await.text(), "hello");
        if era == Era::Old {
            assert_eq!(alice.rpc("ping", json!({})).await.result(), json!({}));
        }

        left_is(two, if era == Era::Old { [2, 0, 2, 0] } else { [1, 1, 2, 0] }).await;
        let late = two.run(&[&AWAIT[..], &["--timeout", "1ms"]].concat()).await;
        assert!(!late.ok && late.out.contains("tasks 2") && late.err.contains("not drained yet"));
        assert_eq!(asking.answer(&elsewhere).await.text(), "thanks");
        assert_eq!(elsewhere.status(&task).await, "working");
        alice.about("tasks/cancel", &cancelled).await.result();
        server.log.awaits("tasks/cancel").await;
        left_is(one, [1, 0, 1, 0]).await;
        one.open("gate");
        assert_eq!(held.finish().await.text(), "held result");
        assert!(two.ok(&AWAIT).await.contains("docs is drained"));
        assert!(one.ok(&["upstreams"]).await.contains("drained"));

        server.kill();
        let port = server.port.to_string();
        let upgraded = Peer::start(era.server(), &["http"], &[("PORT", &port)]).await;
        two.ok(&RESUME).await;
        assert!(drain_of(one).await.is_null());
        let alice = Client::connect(era, &alice.url, &alice.token).await;
        assert_eq!(alice.save("plan").await.text(), "saved");
        assert_eq!(alice.fetch(&task).await.text(), "report on plan");
        assert_eq!(alice.at(two).fetch(&unfetched).await.text(), "report on memo");
        assert_eq!(["tools/list", "tools/call"].map(|own| upgraded.log.count(own)), [1, 1]);

        let events = one.search("event=drain_started&reveal=true").await.0;
        assert!(events.len() == 1 && events[0].to_string().contains("to 2.1"), "{events:?}");
        assert_eq!(two.event("drain_ended").await["upstream"], "docs");
    }
}

#[tokio::test]
async fn a_program_is_drained_at_two_replicas_and_the_new_one_runs_afterwards() {
    for era in ERAS {
        let (redis, log) = (Redis::start("").await, Received::new());
        redis.skip_first_wait();
        let script = r#"echo $$ >> pids; export VERSION="$(cat version)"; exec "$@""#;
        let config = redis.store() + &stdio_upstream(&launched(script, era), &log) + TOOLS;
        let (one, two) = tokio::join!(Gateway::start(&config), Gateway::start(&config));
        tokio::join!(one.ready(true), two.ready(true));
        tokio::join!(one.knows_replicas(2), two.knows_replicas(2));
        let (alice, bob) = (one.client(era, "alice").await, two.client(era, "bob").await);
        let (carol, dave) = (two.client(era, "carol").await, one.client(era, "dave").await);
        let (idle, mut stream) = (pid(&carol).await, carol.listen().await);
        assert_eq!(alice.save("plan").await.text(), "saved");
        let gate = one.gate("gate");
        let (task, held) = (alice.report(&gate).await, bob.hold(&gate).await);
        let asking = Asking::new(&dave).await;

        one.ok(&DRAIN).await;
        let before = (started(&one), started(&two), log.count("tools/call"));
        wait("the idle process ends", async || !is_running(&idle)).await;
        left_is(&one, if era == Era::Old { [2, 0, 1, 3] } else { [1, 1, 1, 3] }).await;
        for client in [&alice, &bob, &carol] {
            assert_refused(&client.echo().await);
            assert_refused(&client.save("plan").await);
        }
        assert_eq!((started(&one), started(&two), log.count("tools/call")), before);
        assert_eq!(asking.answer(&dave).await.text(), "thanks");
        one.open("gate");
        assert_eq!(held.finish().await.text(), "held result");
        two.ok(&AWAIT).await;
        assert_eq!((started(&one), started(&two)), (before.0.clone(), before.1.clone()));
        assert!(!before.0.iter().chain(&before.1).any(is_running));
        assert_eq!(alice.fetch(&task).await.text(), "report on plan");

        [&one, &two].iter().for_each(|gateway| gateway.write("version", "upgraded"));
        let lists = log.count("tools/list");
        two.ok(&RESUME).await;
        match era {
            Era::Old => {
                _ = stream.find(|own| own["method"] == "notifications/tools/list_changed").await
            }
            Era::New => _ = stream.finish().await.result(),
        }
        for client in [&alice, &carol] {
            let reply = client.call("environment", json!({})).await;
            assert!(reply.mentions("upgraded") && reply.mentions("has restarted"), "{reply:?}");
        }
        assert_eq!(alice.save("plan").await.text(), "saved");
        assert_eq!(log.count("tools/list"), lists + 1);
    }
}

#[tokio::test]
async fn spares_end_while_commits_input_and_revocations_go_on() {
    let line = json!(launched(r#"echo $$ >> pids; exec "$@""#, Era::New));
    let more = "env.WORKER = '1'\nisolation = 'call'\npermits = true";
    let gateway = Gateway::start(&format!("[upstreams.docs]\ncommand = {line}\n{more}")).await;
    let (alice, bob) =
        (gateway.client(Era::New, "alice").await, gateway.client(Era::New, "bob").await);
    let (writer, revoked) = (Errand::new(), Errand::new());
    let commit =
        json!({ "do": "commit", "body": { "action": "write" }, "file": writer.file("landed") });
    let task = writer.start(&alice, &[writer.wait(), commit]).await;
    revoked.start(&bob, &[revoked.wait()]).await;
    let (questioner, asking) =
        (alice.start("ask_task", json!({})).await, Asking::new(&alice).await);

    gateway.ok(&DRAIN).await;
    left_is(&gateway, [0, 1, 3, 3]).await;
    let count = started(&gateway).len();
    gateway.revoke(json!({ "principal": "bob" })).await;
    assert!(!is_running(&revoked.pid()));
    assert_eq!(asking.answer(&alice).await.text(), "thanks");
    let input = json!({ "taskId": questioner, "inputResponses": { "name": accepted() } });
    alice.rpc("tasks/update", input).await.result();
    writer.go_on();
    gateway.ok(&AWAIT).await;
    assert!(writer.has("landed") && !started(&gateway).iter().any(is_running));
    // Only the later round needed another process.
    assert_eq!(started(&gateway).len(), count + 1);
    assert_eq!(alice.fetch(&questioner).await.text(), "thanks");
    assert!(alice.fetch(&task).await.text().contains("fencing_number"));
}

#[tokio::test]
async fn a_round_passes_once_and_only_in_time_even_if_its_server_gave_no_state() {
    let (mut mock, gateway, alice) = Mock::rig(Era::New, "").await;
    let question = json!({ "name": { "method": "elicitation/create", "params": {} } });
    let asks = json!({ "resultType": "input_required", "inputRequests": question });
    let ask = async |mock: &mut Mock| {
        let Asking::Round(state) =
            mock.during(Asking::new(&alice), |own| own.reply(asks.clone())).await
        else {
            panic!()
        };
        state
    };
    let state = ask(&mut mock).await;
    assert_eq!(gateway.json(&DRAIN).await["drain"]["left"]["rounds"], 1);
    let serve = |asked: Asked| {
        assert!(asked.message["params"].get("requestState").is_none());
        asked.reply(text_result("thanks"));
    };
    assert_eq!(
        mock.during(Asking::Round(state.clone()).answer(&alice), serve).await.text(),
        "thanks"
    );
    assert_refused(&Asking::Round(state).answer(&alice).await);
    assert!(mock.is_idle());

    gateway.ok(&RESUME).await;
    gateway.edit_config("url =", "timeout = '2s'\nurl =");
    gateway.ok(&["reload"]).await;
    let abandoned = ask(&mut mock).await;
    wait("it is drained", async || gateway.json(&DRAIN).await["drain"]["state"] == "drained").await;
    assert_refused(&Asking::Round(abandoned).answer(&alice).await);
    assert!(mock.is_idle());
}

#[tokio::test]
async fn an_approval_is_not_spent_on_a_refused_call_and_a_held_call_may_finish() {
    let Rig { server, gateway, alice } = Rig::with(Era::New, "tools.echo.approval = true").await;
    assert!(alice.echo().await.is_pending());
    gateway.ok(&AWAIT).await;
    gateway.approve(json!({ "uses": 1 })).await;
    assert_refused(&alice.echo().await);
    gateway.ok(&RESUME).await;
    assert_eq!(alice.echo().await.text(), "hello");

    gateway.edit_config("policy.dir", "approvals.hold = '50s'\npolicy.dir");
    gateway.ok(&["reload"]).await;
    let (held, ()) = tokio::join!(alice.echo(), async {
        wait("it waits", async || gateway.pending().await.len() == 1).await;
        assert_eq!(gateway.json(&DRAIN).await["drain"]["left"]["calls"], 1);
        gateway.approve(json!({})).await;
    });
    assert_eq!((&*held.text(), server.log.count("tools/call")), ("hello", 2));
}

#[tokio::test]
async fn a_drain_outlasts_a_reload_and_a_restart_and_takes_an_admin_of_all_tenants() {
    let named = operators(&[("vic", "viewer", ""), ("ada", "admin", "tenant = 'globex'")]);
    let Rig { server, mut gateway, alice } = Rig::with(Era::New, &named).await;
    for (name, path) in [("vic", "drain"), ("ada", "drain"), ("vic", "resume"), ("ada", "resume")] {
        let (path, body) = (format!("/v1/upstreams/{path}"), json!({ "name": "docs" }));
        assert_eq!(gateway.api_as(&key(name), "POST", &path, body).await.0, 403);
    }
    assert!(gateway.run(&["upstreams", "drain", "dosc"]).await.err.contains("no upstream has"));
    let held = alice.hold(&gateway.gate("gate")).await;
    let own = gateway.json(&[&DRAIN[..], &["--reason", "for acme"]].concat()).await["drain"].take();
    let theirs = &gateway.api_as(&key("ada"), "GET", "/v1/upstreams", json!({})).await.1;
    let theirs = &theirs["upstreams"][0]["drain"];
    assert_eq!((&own["left"]["calls"], &own["reason"]), (&json!(1), &json!("for acme")));
    assert_eq!((&theirs["left"]["calls"], &theirs["reason"]), (&json!(0), &Value::Null));
    gateway.open("gate");
    held.finish().await.text();

    gateway.ok(&["reload"]).await;
    assert_refused(&alice.echo().await);
    assert!(gateway.metrics().await.contains(r#"upstream_draining{upstream="docs"} 1"#));
    // The upstream leaves the config, and a reload of the next gateway brings it back.
    gateway.stop(Signal::KILL).await;
    gateway.edit_config("upstreams.docs", "upstreams.other");
    gateway.serve(&[]).await;
    gateway.edit_config("upstreams.other", "upstreams.docs");
    gateway.ok(&["reload"]).await;
    assert_refused(&alice.at(&gateway).echo().await);
    assert_eq!(drain_of(&gateway).await["since"], own["since"]);

    for (command, is_refused) in [(RESUME, false), (DRAIN, true)] {
        gateway.stop(Signal::TERM).await;
        gateway.ok(&command).await;
        gateway.serve(&[]).await;
        assert_eq!(alice.at(&gateway).echo().await.mentions("maintenance"), is_refused);
    }
    assert_eq!(server.log.count("tools/call"), 2);
}

#[tokio::test]
async fn a_drain_reaches_a_replica_that_was_silent_or_joins_later_and_outlasts_a_loss() {
    let fleet = Fleet::new(Era::New).await;
    let ([alice, _], Fleet { one, two, redis, server }) =
        (fleet.clients(Era::New, "alice").await, &fleet);
    one.knows_replicas(2).await;
    let name = two.json(&["whoami"]).await["replica"].take();
    two.signal(Signal::STOP);
    let answer = one.json(&DRAIN).await;
    two.signal(Signal::CONT);
    assert_eq!(answer["replicas"]["missing"], json!([name]));
    wait("it finds the order", async || alice.at(two).echo().await.mentions("maintenance")).await;

    let sent = server.log.count("tools/call");
    let join = async || {
        let mut late = Gateway::configured("");
        late.write("leasegate.toml", &one.read("leasegate.toml"));
        late.serve(&[]).await;
        late
    };
    assert_refused(&alice.at(&join().await).echo().await);
    redis.ask::<()>("FLUSHALL");
    wait("the order is put back", async || redis.text().contains("drains:1/docs")).await;
    let late = join().await;
    late.ready(true).await;
    assert_refused(&Client::new(Era::New, &late.url("docs"), &late.key("bob").await).echo().await);
    assert_eq!(server.log.count("tools/call"), sent);
    late.ok(&RESUME).await;
    wait("it serves", async || alice.echo().await.mentions("hello")).await;
}

#[tokio::test]
async fn a_replica_that_starts_while_redis_is_down_lets_nothing_past_a_drain() {
    let mut fleet =
        Fleet::on(Redis::start("appendonly yes\nappendfsync always").await, Era::New, TOOLS).await;
    let [_, alice] = fleet.clients(Era::New, "alice").await;
    let Fleet { one, two, redis, server } = &mut fleet;
    one.knows_replicas(2).await;
    one.ok(&["upstreams", "drain", "open"]).await;
    two.stop(Signal::TERM).await;
    one.ok(&DRAIN).await;
    redis.kill().await;
    two.serve(&[]).await;
    // It has a copy of the first order, and has never heard of the second.
    assert_refused(&Client::new(Era::New, &two.url("open"), "").echo().await);
    redis.run().await;
    let alice = alice.at(two);
    wait("it learns of the drain", async || alice.echo().await.mentions("maintenance")).await;
    assert_eq!(server.log.count("tools/call"), 0);
    two.ok(&RESUME).await;
    assert_eq!(alice.echo().await.text(), "hello");
}

#[tokio::test]
async fn a_tenants_operator_sees_no_failure_of_another_tenants_server() {
    let server = Peer::server(Era::New).await;
    let named =
        operators(&[("ada", "viewer", "tenant = 'acme'"), ("zed", "viewer", "tenant = 'zeta'")]);
    let servers =
        format!("tenants.acme.url = '{}'\ntenants.zeta.url = '{}'", server.url(), nowhere());
    let line = json!(launched(r#"[ "$TENANT" = acme ] && exec "$@""#, Era::New));
    for upstream in [servers, format!("command = {line}\nenv.TENANT = '{{tenant}}'")] {
        let gateway = Gateway::start(&format!("[upstreams.docs]\n{upstream}\n{named}")).await;
        let seen_by = async |name| {
            gateway.api_as(&key(name), "GET", "/v1/upstreams", json!({})).await.1["upstreams"][0]
                .take()
        };
        let alice = gateway.member(Era::New, "acme", "alice").await;
        let zoe = gateway.member(Era::New, "zeta", "zoe").await;
        alice.echo().await.text();
        assert_eq!(seen_by("zed").await["status"], "unused");
        assert_eq!(zoe.echo().await.code(), UPSTREAM);
        let own = seen_by("ada").await;
        assert!(own["status"] == "ok" && own["last_failure"].is_null(), "{own}");
        assert_eq!(gateway.list("upstreams", "").await[0]["status"], "failing");
        alice.echo().await.text();
        assert_eq!(seen_by("zed").await["status"], "failing");
    }
}

again_on_redis! {
    spares_end_while_commits_input_and_revocations_go_on,
    a_drain_outlasts_a_reload_and_a_restart_and_takes_an_admin_of_all_tenants,
}
