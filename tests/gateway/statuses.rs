//! The status of a task or an upstream is true, or says how old it is, at any replica.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use rustix::process::Signal;

use crate::{stdio, support::*};

async fn upstream(gateway: &Gateway) -> Value {
    gateway.list("upstreams", "").await.into_iter().find(|own| own["name"] == "docs").unwrap()
}

async fn upstream_when(gateway: &Gateway, status: &str) -> Value {
    let look = async || Some(upstream(gateway).await).filter(|own| own["status"] == status);
    until(&format!("the upstream is {status}"), look).await
}

#[tokio::test]
async fn the_list_finds_out_what_became_of_tasks_that_nobody_polls() {
    let (gateway, [_, alice]) = scripted(Era::New, "", |asked| {
        let params = &asked.message["params"];
        let id =
            params["taskId"].as_str().or(params["arguments"]["fate"].as_str()).unwrap().to_owned();
        let task = |status| task_object(&id, status, "2026-01-05T09:00:00Z");
        match &*id {
            _ if asked.message["method"] == "tools/call" => {
                asked.reply(created(Era::New, task("working")))
            }
            "lost" => asked.fail(200, INVALID_PARAMS, "Task not found"),
            "silent" => asked.respond(503, &[], ""),
            status => asked.reply(task(status)),
        }
    })
    .await;
    let fates = ["completed", "input_required", "lost", "working", "silent"];
    for fate in fates {
        alice.start("report", json!({ "fate": fate })).await;
    }
    let tasks = until("four servers have answered", async || {
        let tasks = gateway.list("tasks", "refresh=true").await;
        let is_later = |own: &&Value| own["status_at"].as_str() > own["created_at"].as_str();
        (tasks.iter().filter(is_later).count() == 4).then_some(tasks)
    })
    .await;
    let statuses = Vec::from_iter(tasks.iter().map(|own| &own["status"]));
    assert_eq!(statuses, ["completed", "input_required", "lost", "working", "working"]);
    assert_eq!(tasks[4]["status_at"], tasks[4]["created_at"]);
    for (status, task) in fates.iter().zip(&tasks).take(3) {
        let [found] = &*gateway.list("tasks", &format!("status={status}")).await else { panic!() };
        assert_eq!(found["task"], task["task"]);
        assert_eq!(gateway.lease_record(task["task"].as_str().unwrap()).await["status"], *status);
    }
}

#[tokio::test]
async fn tasks_are_listed_newest_first_and_a_filter_fills_its_page() {
    let Rig { server: _server, gateway, alice } = Rig::new(Era::New).await;
    let (bob, mut ids) = (gateway.client(Era::New, "bob").await, Vec::new());
    for client in [&alice, &bob, &alice, &alice, &alice] {
        ids.push(client.report(&gateway.gate("never")).await);
    }
    alice.about("tasks/cancel", &ids[0]).await.result();
    let pages = async |query: &str| {
        let (mut pages, mut after) = (Vec::new(), String::new());
        loop {
            let page = gateway.api("GET", &format!("/v1/tasks?{query}{after}"), json!({})).await.1;
            let place = |own: &Value| ids.iter().position(|id| own["task"] == *id).unwrap();
            pages.push(Vec::from_iter(page["tasks"].as_array().unwrap().iter().map(place)));
            let Some(next) = page["next"].as_str() else { return json!(pages) };
            after = format!("&after={next}");
        }
    };
    for (query, expected) in [
        ("order=newest&limit=2", json!([[4, 3], [2, 1], [0]])),
        ("order=newest&limit=3&principal=alice", json!([[4, 3, 2], [0]])),
        ("order=newest&limit=2&search=BO", json!([[1]])),
        ("limit=2&search=ali", json!([[0, 2], [3, 4], []])),
        ("status=cancelled&tool=report", json!([[0]])),
        ("upstream=other", json!([[]])),
    ] {
        assert_eq!(pages(query).await, expected, "{query}");
    }
    assert_eq!(
        gateway.json(&["tasks", "list", "--order", "newest"]).await["tasks"][0]["task"],
        ids[4]
    );
}

#[tokio::test]
async fn a_tasks_lease_is_the_same_at_any_replica() {
    let more = format!("{TOOLS}[lease]\nduration = '2s'");
    let fleet = Fleet::on(Redis::start("").await, Era::New, &more).await;
    let ([alice, _], Fleet { one, two, .. }) = (fleet.clients(Era::New, "alice").await, &fleet);
    let task = alice.report(&one.gate("never")).await;
    two.knows_replicas(2).await;
    one.renewals(&task, 2).await;
    let lease =
        |own: &Value| ["issued_at", "valid_until", "owner_seen_at"].map(|name| own[name].clone());
    wait("both show one lease between two renewals", async || {
        let own = one.api("GET", &format!("/v1/tasks/{task}?scope=replica"), json!({})).await.1;
        lease(&own) == lease(&two.lease_record(&task).await)
            && lease(&own) == lease(&two.task_records().await[0])
    })
    .await;

    let name = one.json(&["whoami"]).await["replica"].take();
    one.signal(Signal::KILL);
    assert_eq!(two.lease_record(&task).await["replicas"]["missing"], json!([name]));
    assert!(two.run(&["tasks", "list"]).await.err.contains("not whole"));
}

#[tokio::test]
async fn a_frozen_or_dead_server_is_failing_though_nobody_calls_it() {
    let Rig { mut server, gateway, alice } = Rig::new(Era::Old).await;
    alice.echo().await.text();
    assert!(upstream_when(&gateway, "ok").await["failing_since"].is_null());
    server.signal(Signal::STOP);
    let frozen = upstream_when(&gateway, "failing").await;
    assert!(frozen["last_failure"].as_str().unwrap().contains("ping"), "{frozen}");
    assert!(frozen["failing_since"].as_str() > frozen["last_answer_at"].as_str());
    server.signal(Signal::CONT);
    upstream_when(&gateway, "ok").await;

    server.kill();
    let dead = upstream_when(&gateway, "failing").await;
    assert_eq!(alice.echo().await.code(), UPSTREAM);
    let later = upstream(&gateway).await;
    assert!(later["last_failure_at"].as_str() > dead["failing_since"].as_str(), "{later}");
    assert_eq!(later["failing_since"], dead["failing_since"]);
    let table = gateway.ok(&["upstreams"]).await;
    assert!(table.contains("RUNNING_CALLS") && table.contains("FAILING_SINCE"), "{table}");
}

#[tokio::test]
async fn a_frozen_process_is_failing_and_one_with_a_slow_call_is_not() {
    for era in ERAS {
        let (gateway, _log) = stdio::rig(era, "").await;
        let alice = gateway.client(era, "alice").await;
        let pid = stdio::pid(&alice).await.as_u64().unwrap();
        let _slow = alice.hold(&gateway.gate("never")).await;
        assert_eq!(upstream_when(&gateway, "ok").await["calls"], 1);
        signal(pid, Signal::STOP);
        assert!(upstream_when(&gateway, "failing").await["failing_since"].is_string());
        signal(pid, Signal::CONT);
        upstream_when(&gateway, "ok").await;
    }
}

#[tokio::test]
async fn a_503_with_a_json_rpc_body_is_a_failure_that_every_replica_shows() {
    let is_down = Arc::new(AtomicBool::new(false));
    let fails = is_down.clone();
    let url = Mock::serve(move |_, asked| {
        if fails.load(SeqCst) && asked.message["method"] == "tools/call" {
            asked.fail(503, -32603, "overloaded");
        } else {
            asked.reply(text_result("hello"));
        }
    })
    .await;
    let redis = Redis::start("").await;
    redis.skip_first_wait();
    let config = format!("{}[upstreams.docs]\nurl = '{url}/mcp'", redis.store());
    let (one, two) = tokio::join!(Gateway::start(&config), Gateway::start(&config));
    tokio::join!(one.ready(true), two.ready(true), two.knows_replicas(2));
    let alice = one.client(Era::New, "alice").await;
    assert_eq!(upstream(&two).await["status"], "unused");

    is_down.store(true, SeqCst);
    assert_eq!(alice.echo().await.code(), -32603);
    let first = upstream(&two).await;
    let name = one.json(&["whoami"]).await["replica"].take();
    assert_eq!((&first["status"], &first["failing_at"]), (&json!("failing"), &json!([name])));
    assert_eq!(alice.echo().await.code(), -32603);
    let second = upstream(&two).await;
    assert!(
        second["failing_since"] == first["last_failure_at"] && second["last_answer_at"].is_null(),
        "{second}"
    );

    is_down.store(false, SeqCst);
    alice.echo().await.text();
    assert!(upstream_when(&two, "ok").await["failing_since"].is_null());
}

again_on_redis! {
    tasks_are_listed_newest_first_and_a_filter_fills_its_page,
}
