//! No fault of Redis, a disk or a clock brings authority back, and service returns by itself.

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::support::*;

/// Alice is rightful and has a cancelled task, which its server has finished. Eve is revoked.
struct Scene {
    fleet: Fleet,
    alice: Client,
    eve: Client,
    task: String,
}

impl Scene {
    /// Redis has saved what it held before the cancel and the revocation.
    async fn new() -> Self {
        let fleet = Fleet::on(Redis::start("save ''").await, Era::New, TOOLS).await;
        let (alice, eve) =
            (fleet.one.client(Era::New, "alice").await, fleet.one.client(Era::New, "eve").await);
        let task = alice.report(&fleet.one.gate("gate")).await;
        for client in [&alice, &eve, &alice.at(&fleet.two), &eve.at(&fleet.two)] {
            assert_eq!(client.echo().await.text(), "hello");
        }
        fleet.redis.ask::<()>("SAVE");
        alice.about("tasks/cancel", &task).await.result();
        fleet.one.revoke(json!({ "principal": "eve" })).await;
        fleet.one.open("gate");
        Self { fleet, alice, eve, task }
    }

    async fn assert_down(&self) {
        let Self { fleet, alice, .. } = self;
        fleet.ready(false).await;
        wait("the lease is no longer trusted", async || {
            alice.echo().await.body["error"]["code"] == RETRY
        })
        .await;
        let sent = fleet.server.log.count("tools/call");
        let refused = alice.save("plan").await;
        assert_eq!((refused.code(), &refused.data()["forwarded"]), (RETRY, &json!("no")));
        assert_eq!(fleet.server.log.count("tools/call"), sent);
        assert_eq!(Client::new(Era::New, &fleet.two.url("open"), "").echo().await.text(), "hello");
    }

    /// Also at a replica that knows only what Redis tells it.
    async fn assert_back(&self) {
        let Self { fleet, alice, eve, task } = self;
        let (mut new, saves) =
            (Gateway::empty(), || fleet.server.log.text().matches("eve's").count());
        new.write("leasegate.toml", &fleet.one.read("leasegate.toml"));
        new.write("policies/main.cedar", ALLOW);
        new.serve(&[]).await;
        for gateway in [&new, &fleet.one, &fleet.two] {
            let (alice, eve) = (alice.at(gateway), eve.at(gateway));
            wait("service returns", async || {
                assert!(!eve.save("eve's").await.mentions("saved"));
                alice.save("plan").await.mentions("saved")
            })
            .await;
            gateway.ready(true).await;
            assert!(eve.save("eve's").await.mentions("revoked"));
            let answer = alice.about("tasks/get", task).await.body;
            assert!(
                answer["result"]["status"] == "cancelled"
                    || answer["error"]["code"] == INVALID_PARAMS,
                "{answer}"
            );
        }
        assert_eq!(saves(), 0);
    }
}

#[tokio::test]
async fn redis_stops_and_restarts_empty_while_the_gateways_restart_too() {
    let mut scene = Scene::new().await;
    scene.fleet.redis.kill().await;
    scene.assert_down().await;
    for gateway in [&mut scene.fleet.one, &mut scene.fleet.two] {
        gateway.stop(Signal::KILL).await;
        gateway.serve(&[]).await;
    }
    scene.alice = scene.alice.at(&scene.fleet.one);
    scene.assert_down().await;
    std::fs::remove_file(scene.fleet.redis.folder.path().join("dump.rdb")).unwrap();
    scene.fleet.redis.run().await;
    scene.assert_back().await;
}

#[tokio::test]
async fn redis_hangs() {
    let scene = Scene::new().await;
    scene.fleet.redis.signal(Signal::STOP);
    scene.assert_down().await;
    scene.fleet.redis.signal(Signal::CONT);
    scene.assert_back().await;
}

#[tokio::test]
async fn redis_is_flushed() {
    let scene = Scene::new().await;
    let number = || scene.fleet.redis.ask::<u64>("HGET {leasegate}:meta number");
    let before = number();
    scene.fleet.redis.ask::<()>("FLUSHALL");
    scene.assert_back().await;
    assert!(number() > before);
    assert!(scene.fleet.one.read("log").contains("lost its data"));
}

#[tokio::test]
async fn redis_runs_out_of_memory() {
    let scene = Scene::new().await;
    scene.fleet.redis.ask::<()>("CONFIG SET maxmemory 1");
    scene.assert_down().await;
    let bob = json!({ "principal": "bob" });
    assert_eq!(scene.fleet.one.api("POST", "/v1/revocations", bob).await.0, 503);
    scene.fleet.redis.ask::<()>("CONFIG SET maxmemory 0");
    scene.assert_back().await;
    wait("what was refused is stored after all", async || {
        scene.fleet.two.ok(&["revocations", "list"]).await.contains("bob")
    })
    .await;
}

#[tokio::test]
async fn expired_tasks_are_removed_from_a_redis_that_is_full() {
    let fleet = Fleet::on(Redis::start("").await, Era::New, "[limits]\ntask_ttl = '10s'").await;
    let [alice, _] = fleet.clients(Era::New, "alice").await;
    alice.fetch(&alice.start("report", json!({ "doc": "plan" })).await).await.result();
    fleet.redis.ask::<()>("CONFIG SET maxmemory 1");
    let tasks = || fleet.redis.ask::<u64>("HLEN {leasegate}:tasks");
    assert_eq!(tasks(), 1);
    wait("it is removed", async || tasks() == 0).await;
    fleet.ready(false).await;
}

#[tokio::test]
async fn a_new_replica_waits_for_one_that_is_slow_to_put_its_copy_back() {
    let Scene { mut fleet, eve, .. } = Scene::new().await;
    fleet.two.stop(Signal::KILL).await;
    fleet.one.signal(Signal::STOP);
    // The copy that comes back has her key, and not her revocation.
    fleet.redis.kill().await;
    fleet.redis.run().await;
    let wake = async {
        let age = "EVAL return(redis.call('TIME')[1]*1000-redis.call('HGET',KEYS[1],'began')) 1 {leasegate}:meta";
        let joined = async || {
            fleet.redis.try_ask::<u64>("ZCARD {leasegate}:replicas").is_ok_and(|count| count == 1)
        };
        let before: String = fleet.redis.ask("HGET {leasegate}:meta generation");
        wait("a generation begins", async || {
            fleet.redis.ask::<String>("HGET {leasegate}:meta generation") != before
        })
        .await;
        wait("the new replica has joined", joined).await;
        wait("a replica that knows the others would serve", async || {
            fleet.redis.ask::<i64>(age) > 1800
        })
        .await;
        fleet.one.signal(Signal::CONT);
    };
    let mut new = Gateway::empty();
    new.write("leasegate.toml", &fleet.two.read("leasegate.toml"));
    new.write("policies/main.cedar", ALLOW);
    let serve = async {
        new.serve(&[]).await;
        let eve = eve.at(&new);
        assert!(!eve.save("plan").await.mentions("saved"));
        assert!(eve.save("plan").await.mentions("revoked"));
    };
    tokio::join!(wake, serve);
}

#[tokio::test]
async fn redis_comes_back_as_a_copy_that_missed_writes() {
    let mut scene = Scene::new().await;
    scene.fleet.redis.kill().await;
    scene.fleet.redis.run().await;
    scene.assert_back().await;
    let state = format!("HGET {{leasegate}}:states {}", scene.task);
    wait("the cancel is stored again", async || {
        scene.fleet.redis.ask::<String>(&state).contains("cancelled")
    })
    .await;
}

#[tokio::test]
async fn what_redis_missed_of_a_cancel_or_a_sessions_end_is_made_up_for() {
    let mut fleet = Fleet::on(Redis::start("save ''").await, Era::Old, TOOLS).await;
    let [alice, there] = fleet.clients(Era::Old, "alice").await;
    let gate = fleet.one.gate("gate");
    // The second keeps the server's side of the session open.
    let (task, _) = (alice.report(&gate).await, alice.report(&gate).await);
    fleet.redis.ask::<()>("SAVE");
    alice.about("tasks/cancel", &task).await.result();
    fleet.redis.kill().await;
    assert_eq!(alice.request(reqwest::Method::DELETE).send().await.unwrap().status(), 503);
    fleet.redis.run().await;
    let state = format!("HGET {{leasegate}}:states {task}");
    let stored = async || {
        fleet.redis.try_ask::<String>(&state).is_ok_and(|state| state.contains("cancelled"))
    };
    wait("the cancel is stored again, with nobody asking", stored).await;
    wait("the other hears of the end", async || there.echo().await.status == 404).await;
}

#[tokio::test]
async fn nothing_is_acknowledged_before_rediss_replicas_have_it() {
    let master = Redis::start("").await;
    let replica = master.replica("").await;
    let fleet = Fleet::on(master, Era::New, TOOLS).await;
    let [alice, _] = fleet.clients(Era::New, "alice").await;
    let (task, eve) = (alice.report(&fleet.one.gate("gate")).await, json!({ "principal": "eve" }));
    replica.signal(Signal::STOP);
    assert_eq!(fleet.one.api("POST", "/v1/revocations", eve.clone()).await.0, 503);
    for _ in 0..2 {
        assert_eq!(alice.about("tasks/cancel", &task).await.code(), RETRY);
    }
    replica.signal(Signal::CONT);
    fleet.one.revoke(eve).await;
    alice.about("tasks/cancel", &task).await.result();
    assert!(replica.ask::<u64>("ZCARD {leasegate}:log") >= 2);
}

#[tokio::test]
async fn a_replica_whose_clock_disagrees_with_rediss_serves_nothing_protected() {
    let mut scene = Scene::new().await;
    let one = &mut scene.fleet.one;
    one.stop(Signal::TERM).await;
    one.fake_clock();
    one.serve(&[]).await;
    for offset in ["+40d", "-1h"] {
        let (one, two) = (&scene.fleet.one, &scene.fleet.two);
        one.set_clock(offset);
        one.ready(false).await;
        assert_eq!(scene.alice.at(one).save("plan").await.code(), RETRY);
        assert_eq!(scene.alice.at(two).save("plan").await.text(), "saved");
        let alive = async || scene.fleet.redis.ask::<u64>("ZCARD {leasegate}:replicas") == 1;
        wait("it has left its tasks to the other", alive).await;
        one.set_clock("+0");
        one.ready(true).await;
    }
    assert!(scene.fleet.one.read("log").contains("s apart"));
    scene.assert_back().await;
}

#[tokio::test]
async fn a_clock_that_jumps_ahead_purges_nothing_that_still_matters() {
    let server = Peer::server(Era::Old).await;
    let mut gateway = Gateway::configured(&format!("upstreams.docs.url = '{}'", server.url()));
    gateway.fake_clock();
    gateway.serve(&[]).await;
    let (ended, open) =
        (gateway.client(Era::Old, "alice").await, gateway.client(Era::Old, "bob").await);
    // Its task keeps the server's side of the session open.
    ended.report(&gateway.gate("gate")).await;
    assert_eq!(ended.request(reqwest::Method::DELETE).send().await.unwrap().status(), 200);
    gateway.set_clock("+40d");
    server.log.awaits("tasks/cancel").await;
    gateway.stop(Signal::TERM).await;
    // It purges as it starts, and writes in order.
    gateway.serve(&[]).await;
    gateway.key("carol").await;
    gateway.stop(Signal::TERM).await;
    gateway.set_clock("+0");
    gateway.serve(&[]).await;
    let sent = server.log.count("tools/call");
    assert_eq!(ended.at(&gateway).echo().await.status, 404);
    assert_eq!(server.log.count("tools/call"), sent);
    assert_eq!(open.at(&gateway).echo().await.text(), "hello");
}

#[tokio::test]
async fn a_full_disk_stops_protected_traffic_until_there_is_room() {
    let server = Peer::server(Era::New).await;
    let open = format!("{TOOLS}[upstreams.open]\nurl = '{}'\npublic = true", server.url());
    let mut gateway = Gateway::before(&server.url(), &open).await;
    let (alice, eve) =
        (gateway.client(Era::New, "alice").await, gateway.client(Era::New, "eve").await);
    assert_eq!(
        (alice.echo().await.text(), eve.echo().await.text()),
        ("hello".into(), "hello".into())
    );
    let pid = Pid::from_raw(gateway.child.as_ref().unwrap().id().unwrap() as i32);
    let limit = |current| prlimit(pid, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    limit(Some(1));
    assert_eq!(gateway.api("POST", "/v1/revocations", json!({ "principal": "eve" })).await.0, 503);
    gateway.ready(false).await;
    assert_eq!((alice.save("plan").await.code(), eve.echo().await.status), (RETRY, 401));
    assert_eq!(server.log.count("tools/call"), 2);
    assert_eq!(Client::new(Era::New, &gateway.url("open"), "").echo().await.text(), "hello");
    assert_eq!(gateway.api("POST", "/v1/revocations", json!({ "principal": "dan" })).await.0, 503);

    limit(None);
    gateway.ready(true).await;
    assert_eq!(alice.save("plan").await.text(), "saved");
    assert_eq!(gateway.receipts().iter().filter(|own| own["event"] == "revoked").count(), 2);
    gateway.revoke(json!({ "principal": "bob" })).await;
    gateway.stop(Signal::KILL).await;
    gateway.serve(&[]).await;
    assert_eq!(eve.at(&gateway).echo().await.status, 401);
    gateway.ok(&["receipts", "verify"]).await;
}
