//! Three replicas behind nginx serve real clients while one is killed and Sentinel fails over.

use std::{collections::HashMap, time::UNIX_EPOCH};

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::support::*;

const USERS: [&str; 6] = ["ann", "bea", "cy", "dee", "eve", "fay"];

#[tokio::test]
async fn the_history_shows_no_foreign_read_and_nothing_begun_after_a_revocation() {
    let settings = "appendonly yes\nmin-replicas-to-write 1\nrepl-diskless-sync-delay 0";
    let mut master = Redis::start(settings).await;
    let _copies = [master.replica(settings).await, master.replica(settings).await];
    let watch = format!(
        "sentinel monitor main 127.0.0.1 {} 2\nsentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 3000",
        master.port
    );
    let sentinels =
        join_all((0..3).map(|_| Redis::of("redis-server", &watch, &["--sentinel"]))).await;
    let (server, port) = (Peer::server(Era::Old).await, free_port());
    let config = format!(
        "{SECRET}\npublic_url = 'http://127.0.0.1:{port}'\nstore = {{ redis = 'redis://main', sentinels = {} }}\n[upstreams.docs]\nurl = '{}'\n{TOOLS}",
        json!(sentinels.iter().map(Redis::url).collect::<Vec<_>>()),
        server.url()
    );
    let mut gateways = Vec::new();
    for _ in 0..3 {
        let (mut gateway, own) =
            (Gateway::configured(&config), format!("127.0.0.1:{}", free_port()));
        gateway.serve(&["--listen", &own]).await;
        gateway.base = format!("http://{own}");
        gateway.ready(true).await;
        assert!(!gateway.read("log").contains("Redis"), "{}", gateway.read("log"));
        gateways.push(gateway);
    }
    let replicas: String = gateways
        .iter()
        .map(|g| g.base.replace("http://", "server ") + " fail_timeout=1s;")
        .collect();
    let _balancer = Balancer::start(port, &replicas).await;
    for sentinel in &sentinels {
        wait("the sentinels know each other", async || {
            sentinel.ask::<String>("INFO sentinel").contains("slaves=2,sentinels=3")
        })
        .await;
    }

    let (mut keys, history) = (HashMap::new(), Received::new());
    for user in USERS {
        keys.insert(user, gateways[0].key_for(json!({ "principal": user, "tenant": user })).await);
    }
    let arguments =
        [&*format!("http://127.0.0.1:{port}/docs/mcp"), &history.path(), &json!(keys).to_string()];
    let mut clients = command(&program("clients/load.ts", &arguments)).spawn().unwrap();
    let now = || UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let served = async |users: &[&str]| {
        let since = now();
        wait("the rightful users are served", async || {
            let mut recent = history.all();
            recent
                .retain(|line| line["began"].as_u64() > Some(since) && line["result"].is_object());
            let did = |user, kind| {
                recent.iter().filter(|line| line["user"] == user && line["kind"] == kind).count()
            };
            users.iter().all(|user| did(*user, "save") >= 3 && did(*user, "result") >= 3)
        })
        .await;
    };
    let revoke = async |gateway: &Gateway, user: &'static str| {
        let subject = json!({ "principal": user });
        wait("it is acknowledged", async || {
            gateway.api("POST", "/v1/revocations", subject.clone()).await.0 == 200
        })
        .await;
        (user, now())
    };

    served(&USERS).await;
    let mut revoked = vec![revoke(&gateways[0], "ann").await];
    gateways[0].stop(Signal::KILL).await;
    served(&USERS[1..]).await;
    revoked.push(revoke(&gateways[1], "bea").await);
    master.kill().await;
    revoked.push(revoke(&gateways[2], "cy").await);
    served(&USERS[3..]).await;
    revoked.push(revoke(&gateways[1], "dee").await);
    served(&USERS[4..]).await;
    clients.kill().await.unwrap();

    let (history, received) = (history.all(), server.log.of("tools/call"));
    let mut saved = received.iter().map(|call| &call["message"]["params"]).collect::<Vec<_>>();
    saved.retain(|call| call["name"] == "save");
    let foreign: Vec<_> = history.iter().filter(|line| line["kind"] == "foreign").collect();
    assert!(foreign.len() > 100 && foreign.iter().all(|line| line["result"].is_null()));
    for line in history.iter().filter(|line| line["kind"] == "result" && line["result"].is_object())
    {
        assert!(
            line["result"]
                .to_string()
                .contains(&format!("report on {}/", line["user"].as_str().unwrap())),
            "{line}"
        );
    }
    for (user, at) in revoked {
        let mut late: Vec<_> = history.iter().filter(|line| line["user"] == user).collect();
        late.retain(|line| {
            line["began"].as_u64() > Some(at)
                && (line["kind"] == "save" || line["kind"] == "result")
        });
        assert!(late.len() >= 2, "{user} has not tried");
        for line in late {
            let landed = line["kind"] == "save"
                && saved.iter().any(|call| call["arguments"]["doc"] == line["doc"]);
            assert!(line["result"].is_null() && !landed, "{line}");
        }
    }
    for gateway in &gateways[1..] {
        gateway.ok(&["receipts", "verify"]).await;
    }
    println!(
        "{} attempts, {} of them foreign; {} side effects",
        history.len(),
        foreign.len(),
        saved.len()
    );
}
