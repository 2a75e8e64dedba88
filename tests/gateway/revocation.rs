//! What an operator's revocation stops, and what it leaves alone.

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn it_closes_streams_cancels_live_work_and_reports_it() {
    for era in ERAS {
        let Rig { server, gateway, alice } = Rig::new(era).await;
        let (gate, bob) = (gateway.gate("gate"), gateway.client(era, "bob").await);
        let (task, stream, call) =
            (alice.report(&gate).await, alice.listen().await, alice.hold(&gate).await);
        let (his_task, his_call) = (bob.report(&gate).await, bob.hold(&gate).await);

        let revocation = gateway.revoke(json!({ "principal": "alice", "tenant": "acme" })).await;
        let expected = json!({ "streams_closed": 1, "calls_cancelled": 1, "tasks_cancelled": [task], "sealed_tasks": [], "cancels_owed": 0 });
        assert_eq!((&revocation["stopped"], &revocation["warnings"]), (&expected, &json!([])));
        assert_eq!(server.log.count("tasks/cancel"), 1);
        stream.finish().await;
        let ended = call.finish().await;
        assert_eq!((ended.code(), &ended.data()["forwarded"]), (CANCEL, &json!("yes")));
        assert_eq!(alice.with_token(&gateway.key("alice").await).echo().await.status, 401);

        gateway.open("gate");
        assert_eq!(his_call.finish().await.text(), "held result");
        assert_eq!(bob.fetch(&his_task).await.text(), "report on plan");
        gateway.lift(&revocation).await;
        assert_eq!(alice.echo().await.text(), "hello");
        assert_eq!(alice.status(&task).await, "cancelled");
        assert_eq!(gateway.lease_record(&task).await["last_invalidation_event"], revocation["id"]);
    }
}

#[tokio::test]
async fn a_sealed_task_may_finish_and_is_shown_only_after_the_lift() {
    for era in ERAS {
        let Rig { server, gateway, alice } = Rig::with(era, "tools.report.work = 'sealed'").await;
        let task = alice.report(&gateway.gate("gate")).await;
        let waiting = match era {
            Era::Old => Some(alice.open("tasks/result", json!({ "taskId": task })).await),
            Era::New => None,
        };
        let revocation = gateway.revoke(json!({ "agent": "writer" })).await;
        assert_eq!(revocation["stopped"]["sealed_tasks"], json!([task]));
        gateway.open("gate");
        if let Some(waiting) = waiting {
            assert_eq!(waiting.finish().await.code(), QUARANTINE);
        }
        assert_eq!(alice.fetch(&task).await.status, 401);
        gateway.lift(&revocation).await;
        assert_eq!(alice.fetch(&task).await.text(), "report on plan");
        assert_eq!(server.log.count("tasks/cancel"), 0);
    }
}

#[tokio::test]
async fn a_call_whose_client_left_is_still_found() {
    let Rig { server, gateway, alice } = Rig::new(Era::Old).await;
    drop(alice.hold(&gateway.gate("gate")).await);
    assert_eq!(alice.echo().await.text(), "hello");
    assert_eq!(server.log.count("notifications/cancelled"), 0);
    assert_eq!(
        gateway.revoke(json!({ "principal": "alice" })).await["stopped"]["calls_cancelled"],
        1
    );
    server.log.awaits("notifications/cancelled").await;
}

#[tokio::test]
async fn a_cancel_that_the_server_missed_is_sent_again() {
    let (mut mock, gateway, alice) = Mock::rig(Era::New, "").await;
    let task = || task_object("t1", "working", "2026-01-05T00:00:00Z");
    let serve = async { mock.expect("tools/call").await.reply(created(Era::New, task())) };
    let (handle, ()) = tokio::join!(alice.start("report", json!({})), serve);
    // The watchdog and the sweeper may each ask for the status too.
    let fail = async {
        loop {
            mock.expect("tasks/get").await.respond(503, &[], "");
        }
    };
    let revoked = tokio::select! {
        revoked = gateway.revoke(json!({ "principal": "alice" })) => revoked,
        () = fail => unreachable!(),
    };
    assert_eq!(revoked["stopped"]["cancels_owed"], 1);
    loop {
        match mock.next().await {
            asked if asked.message["method"] == "tasks/cancel" => break asked.reply(json!({})),
            asked => asked.reply(task()),
        }
    }
    wait("it is on record", async || {
        gateway.lease_record(&handle).await["cancel"]["server"] == "agreed"
    })
    .await;
}

#[tokio::test]
async fn the_admin_port_wants_its_token_and_a_clear_subject() {
    let Rig { server: _server, gateway, alice } = Rig::new(Era::New).await;
    let revoke = |token: &str| {
        http()
            .post(format!("{}/v1/revocations", gateway.admin))
            .bearer_auth(token)
            .json(&json!({ "principal": "alice" }))
    };
    assert_eq!(revoke(&alice.token).send().await.unwrap().status(), 401);
    for subject in [
        json!({}),
        json!({ "user": "alice" }),
        json!({ "principal": "" }),
        json!({ "principal": null }),
        json!([]),
    ] {
        assert_eq!(gateway.api("POST", "/v1/revocations", subject).await.0, 400);
    }
    let typo = gateway.run(&["revoke", "--principal", "Alice"]).await;
    assert!(
        typo.ok && typo.err.contains(r#"no caller has had the principal "Alice""#),
        "{}",
        typo.err
    );
    assert_eq!(alice.echo().await.text(), "hello");
    assert_eq!(revoke(&gateway.read(".leasegate/admin-token")).send().await.unwrap().status(), 200);
    assert_eq!(alice.echo().await.status, 401);
}

#[tokio::test]
async fn an_answered_call_whose_stream_is_still_open_is_not_counted() {
    let (mut mock, gateway, alice) = Mock::rig(Era::New, "").await;
    let (reply, _open) = tokio::join!(alice.echo(), async {
        let call = mock.next().await;
        let (answer, pipe) = (call.answer(text_result("hello")), call.stream());
        pipe.event(&answer);
        pipe
    });
    assert_eq!(reply.text(), "hello");
    let revoked = gateway.revoke(json!({ "principal": "alice" })).await;
    assert_eq!(revoked["stopped"]["calls_cancelled"], 0);
}

#[tokio::test]
async fn its_answer_lists_a_task_that_the_watchdog_cancelled_first() {
    let Rig { server: _server, gateway, .. } = Rig::new(Era::New).await;
    let gate = gateway.gate("gate");
    for round in 0..10 {
        let (name, mut tasks) = (format!("user{round}"), Vec::new());
        let client = gateway.client(Era::New, &name).await;
        for doc in 0..4 {
            tasks.push(
                client.start("report", json!({ "doc": doc.to_string(), "gate": gate })).await,
            );
        }
        // It makes every watch due, so the watchdog races the revocation.
        let recheck = gateway.invalidate(json!({ "resource": "document" }));
        let (revocation, _) = tokio::join!(gateway.revoke(json!({ "principal": name })), recheck);
        assert_eq!(revocation["stopped"]["tasks_cancelled"], json!(tasks));
    }
}

/// Returns the answers to those that were not acknowledged.
async fn revoke_at_once(gateway: &Gateway, count: usize) -> Vec<String> {
    let (client, token) = (http(), gateway.read(".leasegate/admin-token"));
    let revoke = async |n| {
        let request = client.post(format!("{}/v1/revocations", gateway.admin)).bearer_auth(&token);
        let subject = json!({ "principal": format!("user{n}") });
        let response = request.json(&subject).send().await.unwrap();
        if response.status() == 200 { None } else { Some(response.text().await.unwrap()) }
    };
    join_all((0..count).map(revoke)).await.into_iter().flatten().collect()
}

async fn on_redis_store(redis: &Redis, more: &str) -> Gateway {
    redis.skip_first_wait();
    let gateway = Gateway::start(&format!("{}{more}", redis.store())).await;
    gateway.ready(true).await;
    gateway
}

fn calls(redis: &Redis, command: &str) -> usize {
    let stats = redis.ask::<String>("INFO commandstats");
    let after = stats.split(&format!("cmdstat_{command}:calls=")).nth(1).unwrap();
    after.split(',').next().unwrap().parse().unwrap()
}

const NO_SERVER: &str = "upstreams.docs.command = ['true']";

#[tokio::test]
async fn revocations_that_come_at_once_are_logged_once_each() {
    let gateway = Gateway::start(NO_SERVER).await;
    assert_eq!(revoke_at_once(&gateway, 500).await, [""; 0]);
    let backup = gateway.api("GET", "/v1/backup", json!({})).await.1;
    assert_eq!(backup["log_number"], 500);

    let redis = Redis::start("").await;
    let gateway = on_redis_store(&redis, NO_SERVER).await;
    let before = calls(&redis, "evalsha");
    assert_eq!(revoke_at_once(&gateway, 500).await, [""; 0]);
    let each = (calls(&redis, "evalsha") - before) / 500;
    assert!(each < 10, "{each} operations each");
    assert_eq!(redis.ask::<usize>("ZCARD {leasegate}:log"), 500);
}

#[tokio::test]
async fn revocations_that_wait_for_a_hung_replica_of_redis_share_their_waits() {
    let redis = Redis::start("").await;
    let copy = redis.replica("").await;
    let gateway = on_redis_store(&redis, NO_SERVER).await;
    copy.signal(Signal::STOP);
    // One whose `WAIT` queued behind the others' would time out, and not hear its outcome.
    let refusals = revoke_at_once(&gateway, 30).await;
    let outcomes = refusals.iter().filter(|own| own.contains("`wait_for` asks for 1")).count();
    assert_eq!(outcomes, 30, "{refusals:?}");
    redis.ask::<()>("CLIENT KILL TYPE replica");
    wait("they are acknowledged", async || revoke_at_once(&gateway, 1).await.is_empty()).await;
    let waits = calls(&redis, "wait");
    assert!((1..10).contains(&waits), "{waits}");
}

#[tokio::test]
async fn revoking_a_key_reads_that_key_alone_once_the_keys_are_indexed() {
    let redis = Redis::start("").await;
    let gateway = on_redis_store(&redis, NO_SERVER).await;
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.push(
            gateway.api("POST", "/v1/keys", json!({ "principal": "ann" })).await.1["id"].take(),
        );
    }
    let names = || redis.ask::<Vec<String>>("ZRANGEBYLEX {leasegate}:names (key_ids: (key_ids;");
    // Returns whether the index was searched, which comes before any other key is read.
    let revoke = async |id: &Value| {
        let (mut monitor, mut has_searched) = (redis.monitor().await, false);
        let path = format!("/v1/keys/{}", id.as_str().unwrap());
        let (status, revoked) = gateway.api("DELETE", &path, json!({})).await;
        assert_eq!((status, &revoked["subject"]["session"]), (200, id));
        loop {
            match monitor.next().await {
                (name, _) if name == "append" => return has_searched,
                (name, table) => has_searched |= name == "shelf" && table == "key_ids",
            }
        }
    };
    assert!(!revoke(&ids[0]).await);
    for name in names() {
        redis.ask::<()>(&format!("ZREM {{leasegate}}:names {name}"));
        redis.ask::<()>(&format!("HDEL {{leasegate}}:values {name}"));
    }
    assert_eq!((revoke(&ids[1]).await, revoke(&ids[2]).await, names().len()), (true, false, 3));
}

#[tokio::test]
async fn a_cancel_waits_out_a_stall_of_redis_within_the_retry_budget() {
    let (redis, server) = (Redis::start("").await, Peer::server(Era::New).await);
    let config = format!("upstreams.docs.url = '{}'\n{UNHURRIED}", server.url());
    let gateway = on_redis_store(&redis, &config).await;
    let alice = gateway.client(Era::New, "alice").await;
    let task = alice.report(&gateway.gate("gate")).await;
    redis.signal(Signal::STOP);
    let (cancelled, ()) = tokio::join!(alice.about("tasks/cancel", &task), async {
        wait("the link is given up", async || gateway.read("log").contains("Redis fails")).await;
        redis.signal(Signal::CONT);
    });
    cancelled.result();
    assert_eq!(alice.status(&task).await, "cancelled");
}
