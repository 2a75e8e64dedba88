//! Limits, and servers and clients that misbehave.

use rustix::process::Signal;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    join,
    net::TcpStream,
    time::timeout,
};

use crate::support::*;

#[tokio::test]
async fn sizes_are_limited_both_ways() {
    for era in ERAS {
        let Rig { server, gateway: _gateway, alice } =
            Rig::with(era, "[limits]\nrequest_size = '64 KiB'\nmessage_size = '1 MiB'").await;
        let text = |bytes| json!({ "text": "x".repeat(bytes) });
        assert_eq!(alice.call("echo", text(8 << 20)).await.status, 413);
        let unannounced =
            futures_util::stream::iter((0..80).map(|_| Ok::<_, std::io::Error>(" ".repeat(1024))));
        assert_eq!(alice.raw(reqwest::Body::wrap_stream(unannounced)).await.status, 413);
        assert_eq!(server.log.count("tools/call"), 0);
        assert_eq!(alice.call("echo", text(60_000)).await.text().len(), 60_000);
        let large = alice.call("big", json!({ "bytes": 2 << 20 })).await;
        assert_eq!((large.code(), &large.data()["forwarded"]), (UPSTREAM, &json!("yes")));
        assert_eq!(alice.call("big", json!({ "bytes": 1_000_000 })).await.text().len(), 1_000_000);
    }
}

#[tokio::test]
async fn a_silent_or_slow_connection_is_closed() {
    let Rig { server: _server, gateway, alice } =
        Rig::with(Era::New, "[limits]\nheader_time = '2s'\nbody_time = '2s'").await;
    let held = alice.hold(&gateway.gate("gate")).await;
    let head = "POST /docs/mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: 9\r\n";
    let slow_body = format!("{head}authorization: Bearer {}\r\n\r\n{{", alice.token);
    for (start, answer) in [
        ("", ""),
        ("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", ""),
        (head, ""),
        (&slow_body, "HTTP/1.1 408"),
    ] {
        let (mut socket, mut got) = (
            TcpStream::connect(gateway.base.trim_start_matches("http://")).await.unwrap(),
            Vec::new(),
        );
        socket.write_all(start.as_bytes()).await.unwrap();
        timeout(PATIENCE, socket.read_to_end(&mut got)).await.unwrap().unwrap();
        assert!(got.starts_with(answer.as_bytes()));
    }
    gateway.open("gate");
    assert_eq!(held.finish().await.text(), "held result");
}

#[tokio::test]
async fn a_caller_at_its_limit_is_refused_can_cancel_and_holds_up_nobody() {
    for limit in ["streams_per_caller", "connections_per_caller"] {
        let Rig { server, gateway, alice } =
            Rig::with(Era::Old, &format!("[limits]\n{limit} = 2")).await;
        let held =
            [alice.hold(&gateway.gate("gate")).await, alice.hold(&gateway.gate("gate")).await];
        let refused = alice.echo().await;
        assert_eq!(
            (refused.status, refused.header("retry-after"), server.log.count("tools/call")),
            (429, "1", 2)
        );
        assert!(refused.mentions(limit));
        assert_eq!(gateway.client(Era::Old, "bob").await.echo().await.text(), "hello");
        let cancel = json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": 1 } });
        assert_eq!(alice.send(cancel).await.status, 202);
        for call in held {
            assert_eq!(call.finish().await.code(), CANCEL);
        }
        wait("there is room again", async || alice.echo().await.status == 200).await;
    }
}

#[tokio::test]
async fn a_dead_or_hanging_server_gives_a_clear_error_and_spares_the_others() {
    let (server, mut hanging) = (Peer::server(Era::New).await, Mock::start().await);
    let others = format!(
        "[upstreams.dead]\nurl = 'http://127.0.0.1:{}'\n[upstreams.hanging]\nurl = '{}'\ntimeout = '3s'",
        free_port(),
        hanging.url()
    );
    let gateway = Gateway::before(&server.url(), &others).await;
    let alice = gateway.client(Era::New, "alice").await;
    let at = |name| Client { url: gateway.url(name), ..alice.clone() };
    let dead = at("dead").echo().await;
    assert_eq!(
        (dead.status, dead.code(), &dead.data()["forwarded"]),
        (200, UPSTREAM, &json!("no"))
    );
    let meanwhile = async {
        let asked = hanging.next().await;
        assert_eq!(alice.echo().await.text(), "hello");
        asked
    };
    let stuck = at("hanging");
    let (hung, _asked) = join!(stuck.echo(), meanwhile);
    assert_eq!((hung.code(), &hung.data()["forwarded"]), (UPSTREAM, &json!("unknown")));
    wait("it is on record", async || {
        gateway.receipts().iter().any(|r| r["id"] == hung.data()["receipt"])
    })
    .await;
}

#[tokio::test]
async fn a_call_that_may_have_been_sent_is_never_sent_again() {
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway =
        Gateway::before(&format!("http://{}/mcp", socket.local_addr().unwrap()), "").await;
    let alice = gateway.client(Era::New, "alice").await;
    // The second call reuses the connection, which dies after reading it.
    let serve = async {
        let (mut connection, _) = socket.accept().await.unwrap();
        for answers in [true, false] {
            let mut request = Vec::new();
            while !request.ends_with(b"}}}}}") {
                request.push(connection.read_u8().await.unwrap());
            }
            _ = connection.try_read(&mut [0; 64]);
            let request = String::from_utf8(request).unwrap();
            let id = request.split(r#""id":"#).nth(1).unwrap().split(',').next().unwrap();
            let body = format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{}}}}"#);
            let answer = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
            if answers {
                connection.write_all(answer.as_bytes()).await.unwrap();
            }
        }
    };
    let (replies, ()) = join!(async { [alice.save("a").await, alice.save("b").await] }, async {
        timeout(PATIENCE, serve).await.unwrap()
    });
    let [answered, cut] = replies;
    answered.result();
    assert_eq!((cut.code(), &cut.data()["forwarded"]), (UPSTREAM, &json!("unknown")));
    assert!(futures_util::FutureExt::now_or_never(socket.accept()).is_none());
}

#[tokio::test]
async fn a_write_that_is_revoked_while_it_waits_for_its_connection_is_not_sent() {
    // The server never answers, so with TLS the handshake never ends.
    for (scheme, is_sent) in [("http", true), ("https", false)] {
        let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{scheme}://{}/mcp", socket.local_addr().unwrap());
        let gateway = Gateway::before(&url, "").await;
        let alice = gateway.client(Era::New, "alice").await;
        let serve = async {
            let (mut connection, _) = socket.accept().await.unwrap();
            let mut received = vec![connection.read_u8().await.unwrap()];
            gateway.revoke(json!({ "principal": "alice" })).await;
            connection.read_to_end(&mut received).await.unwrap();
            String::from_utf8_lossy(&received).contains("tools/call")
        };
        let (reply, arrived) = join!(alice.save("a"), timeout(PATIENCE, serve));
        assert_eq!(arrived.unwrap(), is_sent);
        assert_eq!(reply.data()["forwarded"] != "no", is_sent, "{reply:?}");
    }
}

#[tokio::test]
async fn a_servers_challenge_or_junk_never_reaches_the_client() {
    let (mut mock, _gateway, alice) = Mock::rig(Era::New, "").await;
    let json = ("content-type", "application/json");
    for (status, header, body) in [
        (401, ("www-authenticate", "Bearer realm=\"internal\""), "internal"),
        (307, ("location", "http://internal.invalid/mcp"), ""),
        (500, ("content-type", "text/html"), "<h1>internal</h1>"),
        (200, json, r#"{"jsonrpc":"2.0","id":"internal","result":{}}"#),
        (200, json, r#"[{"jsonrpc":"2.0","id":1,"result":"internal"}]"#),
        (200, json, ""),
        (202, json, ""),
        (200, ("content-type", "text/event-stream"), "data: internal\n\n"),
    ] {
        let (reply, ()) =
            join!(alice.echo(), async { mock.next().await.respond(status, &[header], body) });
        assert_eq!(
            (reply.status, reply.code(), &reply.body["id"]),
            (200, UPSTREAM, &json!(1)),
            "{status} {body}"
        );
        assert!(!format!("{reply:?}").contains("internal"));
    }
    assert_eq!(
        join!(alice.echo(), async { mock.next().await.reply(text_result("fine")) }).0.text(),
        "fine"
    );
}

#[tokio::test]
async fn a_slow_reader_slows_only_its_own_stream_and_can_still_be_revoked() {
    let (mut mock, gateway, alice) = Mock::rig(Era::Old, "").await;
    let (_unread, pipe) = join!(alice.listen(), async { mock.next().await.stream() });
    let log = json!({ "level": "info", "data": "x".repeat(1 << 20) });
    (0..64).for_each(|_| pipe.notify("notifications/message", log.clone()));
    assert_eq!(
        join!(alice.echo(), async { mock.next().await.reply(text_result("fine")) }).0.text(),
        "fine"
    );
    gateway.revoke(json!({ "principal": "alice" })).await;
    pipe.closed().await;
}

#[tokio::test]
async fn a_hang_up_cancels_a_stateless_call() {
    let (mut mock, _gateway, alice) = Mock::rig(Era::New, "").await;
    let (stream, pipe) = join!(alice.open("prompts/get", json!({ "name": "slow" })), async {
        mock.next().await.stream()
    });
    drop(stream);
    pipe.closed().await;
}

#[tokio::test]
async fn sigterm_lets_calls_finish_and_ends_streams() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::Old).await;
    let (stream, call) = (alice.listen().await, alice.hold(&gateway.gate("gate")).await);
    gateway.signal(Signal::TERM);
    stream.finish().await;
    wait("it stops accepting", async || {
        http().get(format!("{}/readyz", gateway.base)).send().await.is_err()
    })
    .await;
    gateway.open("gate");
    assert_eq!(call.finish().await.text(), "held result");
    assert!(gateway.ended().await);
    assert_eq!(gateway.receipts().last().unwrap()["closed"], true);
}

#[tokio::test]
async fn an_event_that_is_nested_too_deep_fails_its_call_though_the_stream_stays_open() {
    let (mut mock, _gateway, alice) = Mock::rig(Era::New, "timeout = '1h'").await;
    for depth in [100, 300] {
        let serve = async {
            let asked = mock.next().await;
            let answer = asked.answer(json!({ "content": [], "deep": "DEEP" })).to_string();
            let (pipe, deep) = (asked.stream(), "[".repeat(depth) + &"]".repeat(depth));
            pipe.write(format!("data: {}\n\n", answer.replace(r#""DEEP""#, &deep)));
            pipe
        };
        let (reply, _open) = join!(alice.echo(), serve);
        assert_eq!(reply.mentions("nested deeper than the gateway's `nesting`"), depth == 300);
        assert_eq!(reply.body["result"].is_object(), depth == 100);
    }
}

#[tokio::test]
async fn a_handshake_that_stalls_fails_its_call_before_the_timeout() {
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}/mcp", socket.local_addr().unwrap());
    let gateway = Gateway::before(&url, "timeout = '1h'").await;
    let reply = gateway.client(Era::New, "alice").await.echo().await;
    assert!(reply.mentions("cannot be reached") && reply.data()["forwarded"] == "no", "{reply:?}");
    assert!(gateway.read("log").contains("TLS handshake took more than 10 s"));
}
