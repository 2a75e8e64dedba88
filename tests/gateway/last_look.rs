//! No wait comes between a decision and a write, and what changes state runs to its end.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    join,
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::timeout,
};

use crate::support::*;

const MONDAY: &str = "2026-01-05T00:00:00Z";
const NO_REPORT: &str = r#"forbid (principal, action, resource == Tool::"report");"#;

async fn start(mock: &mut Mock, client: &Client) -> String {
    let task = created(client.era, task_object("t1", "working", MONDAY));
    mock.during(client.start("report", json!({})), |call| call.reply(task)).await
}

/// A poll by a client that has no roots of its own.
async fn poll(client: &Client, task: &str) -> Reply {
    let mut message = client.message("tasks/get", json!({ "taskId": task }));
    let capabilities =
        &mut message["params"]["_meta"]["io.modelcontextprotocol/clientCapabilities"];
    capabilities.as_object_mut().unwrap().remove("roots");
    client.send(message).await
}

fn asks_for_roots_and_more() -> Value {
    let mut task = task_object("t1", "input_required", MONDAY);
    task["resultType"] = "complete".into();
    task["inputRequests"] = json!({
        "where": { "method": "roots/list" },
        "sure": { "method": "elicitation/create", "params": { "message": "the merger plan" } },
    });
    task
}

#[tokio::test]
async fn a_question_is_withheld_if_authority_ends_while_the_server_takes_its_roots() {
    for change in ["nothing", "revocation", "cancel", "policy"] {
        let (mut mock, gateway, alice) = Mock::rig(Era::New, SEALED).await;
        let task = start(&mut mock, &alice).await;
        let serve = async {
            mock.expect("tasks/get").await.reply(asks_for_roots_and_more());
            let update = mock.expect("tasks/update").await;
            match change {
                "revocation" => _ = gateway.revoke(json!({ "principal": "alice" })).await,
                "policy" => gateway.forbid(NO_REPORT).await,
                "cancel" => {
                    let agree = async {
                        mock.expect("tasks/get").await.reply(task_object("t1", "working", MONDAY));
                        mock.expect("tasks/cancel").await.reply(json!({}));
                    };
                    join!(alice.about("tasks/cancel", &task), agree).0.result();
                }
                _ => {}
            }
            update.reply(json!({}));
        };
        let (reply, ()) = join!(poll(&alice, &task), serve);
        assert_eq!(reply.mentions("the merger plan"), change == "nothing", "{change}: {reply:?}");
    }
}

#[tokio::test]
async fn roots_for_a_task_are_decided_as_a_side_effect() {
    for is_allowed in [true, false] {
        let (mut mock, gateway, alice) = Mock::rig(Era::New, SEALED).await;
        let task = start(&mut mock, &alice).await;
        let serve = async {
            let status = mock.expect("tasks/get").await;
            if !is_allowed {
                gateway.forbid(NO_REPORT).await;
            }
            status.reply(asks_for_roots_and_more());
            if is_allowed {
                mock.expect("tasks/update").await.reply(json!({}));
            }
        };
        join!(poll(&alice, &task), serve).0.result();
        assert!(mock.is_idle());
        let is_input = |receipt: &Value| {
            receipt["task"] == task && receipt["facts"]["checkpoint"] == "side_effect"
        };
        let receipt = gateway.receipts().into_iter().find(is_input).expect("no decision");
        assert_eq!(receipt["verdict"], if is_allowed { "allow" } else { "deny" });
    }
}

#[tokio::test]
async fn roots_are_not_sent_if_policy_changes_while_they_are_redirected() {
    for is_allowed in [true, false] {
        let (mut mock, gateway, alice) = Mock::rig(Era::New, SEALED).await;
        let task = start(&mut mock, &alice).await;
        let serve = async {
            mock.expect("tasks/get").await.reply(asks_for_roots_and_more());
            let first = mock.expect("tasks/update").await;
            if !is_allowed {
                gateway.forbid(NO_REPORT).await;
            }
            first.respond(307, &[("location", "/moved")], "");
            if is_allowed {
                mock.expect("tasks/update").await.reply(json!({}));
            }
        };
        join!(poll(&alice, &task), serve).0.result();
        assert!(mock.is_idle());
    }
}

#[tokio::test]
async fn a_list_of_tasks_is_withheld_if_policy_changes_while_it_is_gathered() {
    for is_allowed in [true, false] {
        let (mut mock, gateway, alice) = Mock::rig(Era::Old, SEALED).await;
        let task = start(&mut mock, &alice).await;
        let serve = async {
            let status = mock.expect("tasks/get").await;
            if !is_allowed {
                gateway.forbid("forbid (principal, action, resource);").await;
            }
            status.reply(task_object("t1", "working", MONDAY));
        };
        let (reply, ()) = join!(alice.rpc("tasks/list", json!({})), serve);
        assert_eq!(reply.mentions(&task), is_allowed, "{reply:?}");
    }
}

/// Recording a result's handles comes after its decision, and waits for the store.
#[tokio::test]
async fn a_result_is_withheld_if_its_caller_is_revoked_while_its_handles_are_recorded() {
    for is_allowed in [true, false] {
        let (redis, mut mock) = (Redis::start("").await, Mock::start().await);
        redis.skip_first_wait();
        let gateway = Gateway::start(&format!(
            "{}[upstreams.docs]\nurl = '{}'\n[upstreams.docs.tools.report]\neffect = 'read'\n\
             work = 'sealed'\nissues = [{{ kind = 'cart', at = '/structuredContent/carts' }}]\n{UNHURRIED}",
            redis.store(),
            mock.url()
        ))
        .await;
        gateway.ready(true).await;
        let alice = gateway.client(Era::New, "alice").await;
        let serve = async {
            let mut result = text_result("the merger plan");
            result["structuredContent"]["carts"] = (0..10_000).map(|n| format!("c{n}")).collect();
            mock.expect("tools/call").await.reply(result);
            let recorded = || redis.ask::<usize>("ZLEXCOUNT {leasegate}:names (handles: (handles;");
            wait("the first handle is recorded", async || recorded() > 0).await;
            if !is_allowed {
                gateway.revoke(json!({ "principal": "alice" })).await;
            }
            recorded()
        };
        let (reply, recorded) = join!(alice.call("report", json!({})), serve);
        assert!(recorded < 10_000, "the change came too late to show anything");
        assert_eq!(reply.mentions("the merger plan"), is_allowed, "{}", reply.body["error"]);
    }
}

#[tokio::test]
async fn a_write_is_not_sent_if_policy_changes_while_it_is_redirected() {
    for is_allowed in [true, false] {
        let (mut mock, gateway, alice) = Mock::rig(Era::New, SEALED).await;
        let serve = async {
            let first = mock.expect("tools/call").await;
            if !is_allowed {
                gateway.forbid(NO_REPORT).await;
            }
            first.respond(307, &[("location", "/moved")], "");
            if is_allowed {
                mock.expect("tools/call").await.reply(text_result("done"));
            }
        };
        let (reply, ()) = join!(alice.call("report", json!({})), serve);
        match is_allowed {
            true => assert_eq!(reply.text(), "done"),
            false => assert_eq!((reply.code(), &reply.data()["forwarded"]), (DENY, &json!("no"))),
        }
        assert!(mock.is_idle());
    }
}

#[tokio::test]
async fn a_session_ends_whole_though_its_client_hangs_up() {
    for hangs_up in [false, true, true, true] {
        // Where the test repeats its DELETE, the server may get both, so each round has its own.
        let (mut mock, gateway, mut alice) = Mock::rig(Era::Old, "").await;
        let address = gateway.base.strip_prefix("http://").unwrap();
        let open = async {
            let asked = mock.expect("initialize").await;
            let answer =
                asked.answer(json!({ "protocolVersion": "2025-11-25", "capabilities": {} }));
            asked.respond(200, &[("mcp-session-id", "theirs")], answer.to_string());
            mock.next().await.respond(202, &[], "");
        };
        join!(alice.initialize(), open).0.result();
        let call = alice.open("tools/call", json!({ "name": "save" }));
        let (write, _running) = join!(call, async { mock.next().await.stream() });
        let head = format!(
            "DELETE /docs/mcp HTTP/1.1\r\nhost: {address}\r\nauthorization: Bearer {}\r\n\
             mcp-session-id: {}\r\n\r\n",
            alice.token,
            alice.session.as_ref().unwrap()
        );
        let mut socket = TcpStream::connect(address).await.unwrap();
        socket.write_all(head.as_bytes()).await.unwrap();
        let _kept = (!hangs_up).then_some(socket);
        // If the hang-up is seen before the request, nothing has happened, which is whole too.
        if hangs_up && alice.cancel_other_call().await != 404 {
            tokio::spawn(alice.request(reqwest::Method::DELETE).send());
        }
        assert_eq!(timeout(PATIENCE, write.finish()).await.expect("it goes on").code(), CANCEL);
        assert_eq!(alice.cancel_other_call().await, 404);
        let mut told = std::collections::BTreeSet::new();
        while told.len() < 2 {
            let asked = mock.next().await;
            told.insert(asked.head.method.to_string());
            asked.respond(202, &[], "");
        }
        assert_eq!(Vec::from_iter(told), ["DELETE", "POST"]);
    }
}

impl Client {
    /// The gateway answers this itself, so its status shows whether the session is known.
    async fn cancel_other_call(&self) -> u16 {
        let params = json!({ "requestId": "other" });
        let notice =
            json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": params });
        self.send(notice).await.status
    }
}

/// Speaks HTTP/1.1 by hand. Each request is handed over with the way to write on its connection.
async fn bare_server() -> (String, mpsc::UnboundedReceiver<(Value, Wire)>, Arc<AtomicUsize>) {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/mcp", socket.local_addr().unwrap());
    let ((asked, requests), opened) = (mpsc::unbounded_channel(), Arc::new(AtomicUsize::new(0)));
    let count = opened.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = socket.accept().await {
            let (reader, mut writer) = stream.into_split();
            let (asked, (bytes, mut to_write)) =
                (asked.clone(), mpsc::unbounded_channel::<String>());
            let wire = Wire { number: count.fetch_add(1, SeqCst), bytes };
            tokio::spawn(async move {
                while let Some(text) = to_write.recv().await {
                    _ = writer.write_all(text.as_bytes()).await;
                }
            });
            tokio::spawn(async move {
                let (mut reader, mut line, mut length) = (BufReader::new(reader), String::new(), 0);
                while reader.read_line(&mut line).await.is_ok_and(|read| read > 0) {
                    if let Some(number) = line.strip_prefix("content-length: ") {
                        length = number.trim().parse().unwrap();
                    } else if line == "\r\n" {
                        let mut body = vec![0; length];
                        reader.read_exact(&mut body).await.unwrap();
                        _ = asked.send((serde_json::from_slice(&body).unwrap(), wire.clone()));
                    }
                    line.clear();
                }
            });
        }
    });
    (url, requests, opened)
}

#[derive(Clone)]
struct Wire {
    number: usize,
    bytes: mpsc::UnboundedSender<String>,
}

impl Wire {
    fn send(&self, response: &str) {
        _ = self.bytes.send(response.into());
    }
}

/// A response to `request` that shows its text: in an error's body, or in a log line and a result.
fn showing_its_text(request: &Value, as_error: bool) -> String {
    let (id, text) = (&request["id"], &request["params"]["arguments"]["text"]);
    let (status, media_type, body) = if as_error {
        let error = json!({ "jsonrpc": "2.0", "id": id, "error": { "code": 1, "message": text } });
        (400, "application/json", error.to_string())
    } else {
        let params = json!({ "level": "info", "data": text });
        let log = json!({ "jsonrpc": "2.0", "method": "notifications/message", "params": params });
        let answer = json!({ "jsonrpc": "2.0", "id": id, "result": { "content": [] } });
        (200, "text/event-stream", format!("data: {log}\n\ndata: {answer}\n\n"))
    };
    let length = body.len();
    format!(
        "HTTP/1.1 {status} X\r\ncontent-type: {media_type}\r\ncontent-length: {length}\r\n\r\n{body}"
    )
}

#[tokio::test]
async fn a_response_too_many_reaches_no_other_caller_and_ends_its_connection() {
    for as_error in [true, false] {
        let (url, mut requests, opened) = bare_server().await;
        let gateway = Gateway::before(&url, "tools.'*'.effect = 'read'").await;
        let mut clients = Vec::new();
        for n in 0..20 {
            clients.push(gateway.member(Era::New, &format!("tenant{n}"), "someone").await);
        }
        // From its first response on, the first connection answers each request with the one before.
        let mut behind = None;
        let mut call = async |client: &Client, text: &str| {
            let serve = async {
                let (request, wire) = requests.recv().await.unwrap();
                let own = showing_its_text(&request, as_error);
                match wire.number {
                    0 => wire.send(&behind.replace(own.clone()).unwrap_or(own)),
                    _ => wire.send(&own),
                }
                wire.number
            };
            join!(client.call("echo", json!({ "text": text })), serve)
        };
        assert!(call(&clients[0], "secret 0;").await.0.mentions("secret 0;"));
        let (second, wire) = call(&clients[0], "again").await;
        assert_eq!((wire, second.code()), (0, UPSTREAM), "{second:?}");
        assert!(gateway.read("log").contains("answered another request"));
        for (n, client) in clients.iter().enumerate() {
            let (reply, wire) = call(client, &format!("secret {n};")).await;
            assert!(wire > 0 && reply.mentions(&format!("secret {n};")), "{reply:?}");
        }
        // The control: a connection that is in step is used again.
        call(&clients[19], "one").await;
        let before = opened.load(SeqCst);
        assert!(call(&clients[19], "two").await.0.mentions("two"));
        assert_eq!(opened.load(SeqCst), before);
    }
}

#[tokio::test]
async fn a_notification_for_another_subscription_is_withheld() {
    let (mut mock, _gateway, alice) = Mock::rig(Era::New, "").await;
    let serve = async {
        let asked = mock.expect("subscriptions/listen").await;
        let (own, pipe) = (asked.message["id"].clone(), asked.stream());
        for (id, name) in [(json!("01990000-0000-7000-8000-000000000000"), "theirs"), (own, "own")]
        {
            let meta = json!({ "io.modelcontextprotocol/subscriptionId": id, "name": name });
            pipe.notify("notifications/tools/list_changed", json!({ "_meta": meta }));
        }
        pipe
    };
    let (mut stream, _pipe) = join!(alice.listen(), serve);
    assert_eq!(stream.next().await.unwrap()["params"]["_meta"]["name"], "own");
}

#[tokio::test]
async fn a_large_answer_is_cut_off_when_its_permission_ends() {
    const BYTES: usize = 40 << 20;
    let (mut mock, gateway, _) = Mock::rig(Era::New, "secrets = 'off'").await;
    let cases =
        [("nothing", false), ("nothing", true), ("revocation", false), ("revocation", true)];
    for (n, (change, as_event)) in cases.into_iter().chain([("policy", false)]).enumerate() {
        let name = format!("user{n}");
        let client = gateway.client(Era::New, &name).await;
        let call = client.post(&client.message("tools/call", json!({ "name": "report" }))).send();
        let serve = |asked: Asked| {
            let answer =
                r#"{"jsonrpc":"2.0","id":ID,"result":{"content":[{"type":"text","text":"*"}]}}"#;
            let answer = answer.replace("ID", &asked.message["id"].to_string());
            let answer = answer.replace('*', &" ".repeat(BYTES));
            match as_event {
                true => asked.stream().write(format!("data: {answer}\n\n")),
                false => asked.respond(200, &[("content-type", "application/json")], answer),
            }
        };
        let mut response = mock.during(call, serve).await.unwrap();
        let mut read = response.chunk().await.unwrap().unwrap().len();
        match change {
            "revocation" => _ = gateway.revoke(json!({ "principal": name })).await,
            "policy" => gateway.forbid(NO_REPORT).await,
            _ => {}
        }
        let is_whole = loop {
            match response.chunk().await {
                Ok(Some(chunk)) => read += chunk.len(),
                end => break end.is_ok(),
            }
        };
        assert_eq!((is_whole, read > BYTES), (change == "nothing", change == "nothing"), "{n}");
        assert!(is_whole || read < BYTES / 2, "{read}");
    }
}

#[tokio::test]
async fn the_unread_answer_of_a_revoked_caller_is_dropped() {
    let (mut mock, gateway, alice) = Mock::rig(Era::New, "secrets = 'off'").await;
    let call = alice.post(&alice.message("tools/call", json!({ "name": "report" }))).send();
    let large = text_result(&" ".repeat(20 << 20));
    let _unread = mock.during(call, |asked| asked.reply(large)).await.unwrap();
    let is_running =
        async || gateway.metrics().await.contains(r#"running_calls{upstream="docs"} 1"#);
    assert!(is_running().await);
    gateway.revoke(json!({ "principal": "alice" })).await;
    wait("the call lets go of its answer", async || !is_running().await).await;
}

#[tokio::test]
async fn a_keys_expiry_ends_its_work() {
    for era in ERAS {
        let server = Peer::server(era).await;
        let mut gateway = Gateway::configured(&format!(
            "lease.duration = '300ms'\n[upstreams.docs]\nurl = '{}'\n{TOOLS}",
            server.url()
        ));
        gateway.fake_clock();
        gateway.serve(&[]).await;
        let client = async |time: &str| {
            let key = gateway.key_for(json!({ "principal": "alice", "expires_in": time })).await;
            Client::connect(era, &gateway.url("docs"), &key).await
        };
        let (brief, lasting) = (client("2m").await, client("1h").await);
        let gate = gateway.gate("gate");
        let (ended, goes_on) = (brief.hold(&gate).await, lasting.hold(&gate).await);
        let (task, other) = (brief.report(&gate).await, lasting.report(&gate).await);
        gateway.set_clock("+150");
        assert_eq!(gateway.cancel_of(&task).await["cause"], "revoked");
        assert_eq!(ended.finish().await.code(), CANCEL);
        gateway.open("gate");
        assert_eq!(goes_on.finish().await.text(), "held result");
        assert!(lasting.fetch(&other).await.mentions("report on"));
    }
}

again_on_redis! {
    a_question_is_withheld_if_authority_ends_while_the_server_takes_its_roots,
    a_session_ends_whole_though_its_client_hangs_up,
}
