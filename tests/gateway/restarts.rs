//! Restarting replicas in turn, behind the shipped balancer.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn a_rolling_restart_loses_no_call() {
    static RECEIVED: AtomicUsize = AtomicUsize::new(0);
    let server = Mock::serve(|_, asked| {
        // A response that began before the drain cannot say that its connection will close.
        if RECEIVED.fetch_add(1, SeqCst).is_multiple_of(2) {
            let answer = asked.answer(text_result("done"));
            asked.stream().event(&answer);
        } else {
            asked.reply(text_result("done"));
        }
    });
    let (redis, port) = (Redis::start("").await, free_port());
    redis.skip_first_wait();
    let config = format!(
        "public_url = 'http://127.0.0.1:{port}'\n{}{UNHURRIED}[upstreams.docs]\nurl = '{}/mcp'\ntools.save.effect = 'write'",
        redis.store(),
        server.await
    );
    let shipped = include_str!("../../docker-compose.yml").split_once("REPLICAS: ").unwrap().1;
    let mut upstreams = shipped.lines().next().unwrap().to_owned();
    let mut replicas = Vec::new();
    for name in ["gateway-1:8700", "gateway-2:8700"] {
        let (mut gateway, address) =
            (Gateway::configured(&config), format!("127.0.0.1:{}", free_port()));
        gateway.serve(&["--listen", &address]).await;
        upstreams = upstreams.replace(name, &address);
        replicas.push((gateway, address));
    }
    let _balancer = Balancer::start(port, &upstreams).await;
    let alice =
        Client::new(Era::New, &replicas[0].0.url("docs"), &replicas[0].0.key("alice").await);

    let (is_over, answered) = (AtomicBool::new(false), AtomicUsize::new(0));
    let calls = join_all((0..8).map(async |_| {
        while !is_over.load(SeqCst) {
            assert_eq!(alice.call("save", json!({})).await.text(), "done");
            answered.fetch_add(1, SeqCst);
        }
    }));
    let restarts = async {
        for round in 0..4 {
            let ((gateway, address), before) = (&mut replicas[round % 2], answered.load(SeqCst));
            wait("calls flow", async || answered.load(SeqCst) > before + 30).await;
            assert!(gateway.stop(Signal::TERM).await);
            gateway.serve(&["--listen", address]).await;
            wait("it is ready", async || {
                let probe = http().get(format!("http://{address}/readyz")).send().await;
                probe.is_ok_and(|probe| probe.status() == 200)
            })
            .await;
        }
        is_over.store(true, SeqCst);
    };
    tokio::join!(calls, restarts);
    assert_eq!(RECEIVED.load(SeqCst), answered.load(SeqCst));
}

#[tokio::test]
async fn a_drain_answers_on_a_kept_connection_and_tells_it_to_close() {
    let (mut mock, mut gateway, alice) = Mock::rig(Era::New, "").await;
    let (mut stream, (pipe, answer)) =
        tokio::join!(alice.open("tools/call", json!({ "name": "save" })), async {
            let asked = mock.next().await;
            let answer = asked.answer(text_result("first"));
            (asked.stream(), answer)
        });
    gateway.signal(Signal::TERM);
    let address = gateway.base.trim_start_matches("http://").to_owned();
    wait("the port closes", async || tokio::net::TcpStream::connect(&address).await.is_err()).await;
    pipe.event(&answer);
    drop(pipe);
    assert!(
        stream.next().await.unwrap().to_string().contains("first") && stream.next().await.is_none()
    );
    let second = mock
        .during(alice.call("save", json!({})), |asked| asked.reply(text_result("second")))
        .await;
    assert_eq!((&*second.text(), second.header("connection")), ("second", "close"));
    assert!(gateway.ended().await);
}
