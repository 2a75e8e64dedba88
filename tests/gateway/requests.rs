//! What was decided is what is forwarded, and nothing else of the client's goes along.

use reqwest::Method;
use tokio::join;

use crate::support::*;

#[tokio::test]
async fn a_request_with_two_readings_is_refused() {
    let Rig { server, gateway: _gateway, alice } = Rig::new(Era::Old).await;
    let call = |params: &str| {
        format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{{params}}}}}"#)
    };
    let good = call(r#""name":"echo","arguments":{"text":"hello"}"#);
    let sent = server.log.all().len();
    for body in [
        format!("[{good}]"),
        format!("{good}{good}"),
        good.replace(r#""id":1"#, r#""id":1,"Method":"ping""#),
        good.replace(r#""id":1,"#, ""),
        call(r#""name":"echo","name":"save","arguments":{}"#),
        call(r#""name":"echo","Name":"save","arguments":{}"#),
        call(r#""name":"echo","arguments":{"a":[{"text":1,"te\u0078t":2}]}"#),
        call(r#""name":"save","arguments":{"doc":"a"},"ARGUMENTS":{"doc":"b"}"#),
        call(&format!(r#""name":"echo","arguments":{}{}"#, "[".repeat(300), "]".repeat(300))),
        String::new(),
    ] {
        let reply = alice.raw(body.clone()).await;
        assert_eq!(reply.status, 400, "{body}");
        assert!([-32600, -32700].contains(&reply.code()));
    }
    assert_eq!(alice.raw(b"{\"jsonrpc\":\"\xff\"}".to_vec()).await.status, 400);
    assert_eq!(alice.rpc("admin/reset", json!({})).await.code(), -32601);
    assert_eq!(server.log.all().len(), sent);
    assert_eq!(alice.raw(good).await.text(), "hello");
}

#[tokio::test]
async fn a_header_that_disagrees_with_the_body_is_refused() {
    let Rig { server, gateway: _gateway, alice } = Rig::new(Era::New).await;
    let send = async |name: &'static str, value: &str| {
        let message = alice.message(
            "tools/call",
            json!({ "name": "echo", "arguments": { "text": "hello", "other": "eu" } }),
        );
        let header = http::HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
        Stream::of(alice.post(&message).headers(header)).await.finish().await
    };
    for (name, value) in [
        ("mcp-method", "tools/list"),
        ("mcp-name", "save"),
        ("mcp-name", "=?base64?c2F2ZQ==?="),
        ("mcp-protocol-version", "2025-11-25"),
        ("mcp-param-text", "eu"),
        ("mcp-param-region", "us"),
    ] {
        let reply = send(name, value).await;
        assert_eq!((reply.status, reply.code()), (400, -32020), "{name}");
    }
    assert_eq!(server.log.count("tools/call"), 0);
    assert_eq!(send("mcp-name", "=?base64?ZWNobw==?=").await.text(), "hello");
    assert_eq!(send("mcp-param-text", "hello").await.text(), "hello");
    assert_eq!(server.log.of("tools/call")[1]["headers"]["mcp-param-text"], "hello");
}

#[tokio::test]
async fn the_server_gets_the_bytes_and_its_own_credential_and_no_roots() {
    for era in ERAS {
        let Rig { server, gateway: _gateway, alice } =
            Rig::with(era, "headers.Authorization = 'Bearer theirs'").await;
        let params = json!({ "name": "echo", "arguments": { "text": "hi", "n": "N" }, "_meta": { "mine": 1 }, "new": true });
        let message = alice.message("tools/call", params);
        let numbers = "[1e2,123456789012345678901234567890,0.10]";
        let request = alice.post(&message).body(message.to_string().replace(r#""N""#, numbers));
        let request = request
            .header("cookie", "private")
            .header("x-forwarded-user", "root")
            .header("traceparent", "00-1");
        assert_eq!(Stream::of(request).await.finish().await.text(), "hi");
        let (text, got) = (server.log.text(), server.log.of("tools/call").remove(0));
        assert!(text.contains(numbers));
        assert_eq!(
            (&got["message"]["params"]["_meta"]["mine"], &got["message"]["params"]["new"]),
            (&json!(1), &json!(true))
        );
        assert_eq!(
            (&got["headers"]["authorization"], &got["headers"]["traceparent"]),
            (&json!("Bearer theirs"), &json!("00-1"))
        );
        for private in [&*alice.token, "private", "x-forwarded-user", "roots"] {
            assert!(!text.contains(private), "{private}");
        }
    }
}

#[tokio::test]
async fn ids_come_back_as_sent_even_when_repeated_in_flight() {
    let Rig { server: _server, gateway, alice } = Rig::new(Era::Old).await;
    let held = alice.hold(&gateway.gate("gate")).await;
    assert_eq!(alice.echo().await.text(), "hello");
    gateway.open("gate");
    assert_eq!(held.finish().await.text(), "held result");
    for id in ["0", r#""""#, r#""a\"b""#, "123456789012345678901234567890", "-1.50"] {
        let request = alice
            .request(Method::POST)
            .body(format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"ping"}}"#));
        assert!(
            request.send().await.unwrap().text().await.unwrap().contains(&format!(r#""id":{id}"#)),
            "{id}"
        );
    }
}

#[tokio::test]
async fn a_session_is_its_owners_alone_by_every_http_method() {
    let Rig { server, gateway, alice } = Rig::new(Era::Old).await;
    let (bob, sent) = (alice.with_token(&gateway.key("bob").await), server.log.all().len());
    let unknown = Client { session: Some("never".into()), ..bob.clone() };
    assert_eq!((bob.echo().await.status, bob.echo().await.body), (404, unknown.echo().await.body));
    for method in [Method::GET, Method::DELETE] {
        assert_eq!(Stream::of(bob.request(method)).await.status, 404);
    }
    assert_eq!(server.log.all().len(), sent);
    let stream = alice.listen().await;
    assert_eq!(Stream::of(alice.request(Method::DELETE)).await.status, 200);
    stream.finish().await;
    assert_eq!(alice.echo().await.status, 404);
}

#[tokio::test]
async fn a_delete_without_a_session_id_is_told_which_header_is_missing() {
    let Rig { server: _server, gateway: _gateway, alice } = Rig::new(Era::Old).await;
    let without = Client { session: None, ..alice.clone() };
    let refused = without.request(Method::DELETE).send().await.unwrap();
    assert_eq!(refused.status(), 405);
    assert_eq!(refused.headers()["allow"], "GET, POST");
    let error = refused.json::<Value>().await.unwrap()["error"].take();
    assert_eq!(error["code"], -31405);
    assert!(error["message"].as_str().unwrap().contains("Mcp-Session-Id"), "{error}");
    assert_eq!(Stream::of(alice.request(Method::DELETE)).await.status, 200);
}

#[tokio::test]
async fn a_cursor_is_its_owners_alone() {
    let (mut mock, gateway, alice) = Mock::rig(Era::New, "").await;
    let page = async {
        mock.expect("tools/list").await.reply(json!({ "tools": [], "nextCursor": "page 2" }))
    };
    let cursor = join!(alice.rpc("tools/list", json!({})), page).0.result()["nextCursor"].clone();
    let bob = alice.with_token(&gateway.key("bob").await);
    for (client, method, cursor) in [
        (&bob, "tools/list", &cursor),
        (&alice, "prompts/list", &cursor),
        (&alice, "tools/list", &json!("page 2")),
    ] {
        assert_eq!(client.rpc(method, json!({ "cursor": cursor })).await.code(), INVALID_PARAMS);
    }
    assert!(mock.is_idle());
    let page = async {
        let asked = mock.expect("tools/list").await;
        assert_eq!(asked.message["params"]["cursor"], "page 2");
        asked.reply(json!({ "tools": [] }));
    };
    join!(alice.rpc("tools/list", json!({ "cursor": cursor })), page).0.result();
}

#[tokio::test]
async fn a_name_too_long_for_a_receipt_is_refused() {
    let (mut mock, _gateway, alice) = Mock::rig(Era::Old, "public = true").await;
    for (client, limit) in [(alice.with_token(""), 16 << 10), (alice, 1 << 20)] {
        let read = |bytes| client.rpc("resources/read", json!({ "uri": "x".repeat(bytes) }));
        assert!(read(limit).await.code() == INVALID_PARAMS && mock.is_idle());
        mock.during(read(limit - 100), |asked| asked.reply(json!({}))).await.result();
    }
}

#[tokio::test]
async fn a_completion_is_decided_on_both_spellings_of_its_uri() {
    let (mut mock, gateway, alice) = Mock::rig(Era::Old, "").await;
    gateway.forbid(r#"forbid (principal, action, resource is Resource) unless { resource.id like "file:///open/*" && !(resource.id like "*%*") };"#).await;
    let complete = |uri| {
        alice.rpc("completion/complete", json!({ "ref": { "type": "ref/resource", "uri": uri } }))
    };
    assert!(complete("file:///open/../secret/{name}").await.code() == DENY && mock.is_idle());
    mock.during(complete("file:///open/{name}"), |asked| asked.reply(json!({}))).await.result();
}

#[tokio::test]
async fn a_foreign_host_or_origin_is_refused() {
    let server = Peer::server(Era::New).await;
    let allowed = "allowed_hosts = ['gateway']\nallowed_origins = ['https://app.example']";
    let gateway =
        Gateway::start(&format!("{allowed}\nupstreams.docs.url = '{}'", server.url())).await;
    let alice = gateway.client(Era::New, "alice").await;
    let status = async |name: &str, value: &str| {
        Stream::of(alice.post(&alice.message("tools/list", json!({}))).header(name, value))
            .await
            .status
    };
    assert_eq!(
        (status("host", "evil.example").await, status("origin", "https://evil.example").await),
        (421, 403)
    );
    assert_eq!(status("origin", "null").await, 403);
    assert!(server.log.all().is_empty());
    assert_eq!(
        (status("host", "gateway:8700").await, status("origin", "https://app.example").await),
        (200, 200)
    );
    assert_eq!(server.log.all()[0]["headers"]["host"], format!("127.0.0.1:{}", server.port));
}

#[tokio::test]
async fn tls_serves_both_http_versions() {
    let (server, certificate) = (
        Peer::server(Era::New).await,
        rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(),
    );
    let mut gateway = Gateway::configured(&format!(
        "tls = {{ cert = 'cert.pem', key = 'key.pem' }}\nupstreams.docs.url = '{}'",
        server.url()
    ));
    gateway.write("cert.pem", &certificate.cert.pem());
    gateway.write("key.pem", &certificate.signing_key.serialize_pem());
    gateway.serve(&[]).await;
    let client = gateway.client(Era::New, "alice").await;
    let trusting = || {
        http_builder()
            .tls_certs_only([reqwest::Certificate::from_der(certificate.cert.der()).unwrap()])
    };
    for (builder, version) in
        [(trusting(), http::Version::HTTP_2), (trusting().http1_only(), http::Version::HTTP_11)]
    {
        let client = Client { http: builder.build().unwrap(), ..client.clone() };
        assert_eq!(client.echo().await.text(), "hello");
        assert_eq!(
            client.http.get(format!("{}/readyz", gateway.base)).send().await.unwrap().version(),
            version
        );
    }
}
