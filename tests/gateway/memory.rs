//! `limits.memory`: large messages wait their turn, and one tenant's leave room for another's.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::{join, sync::mpsc};

use crate::support::*;

const MIB: usize = 1 << 20;
/// These are the default's proportions.
const LIMITS: &str =
    "[limits]\nmemory = '32 MiB'\nmessage_size = '4 MiB'\nrequest_size = '1 MiB'\n";
const EFFECTS: &str = "tools = { read.effect = 'read', write.effect = 'write' }\n";

/// Answers with so many `bytes` of text, as an event if the call says `streams`.
async fn large_server(calls: Arc<AtomicUsize>) -> String {
    let text = Bytes::from(vec![b' '; 5 * MIB]);
    let base = Mock::serve(move |_, asked| {
        calls.fetch_add(1, SeqCst);
        let arguments = &asked.message["params"]["arguments"];
        let bytes = arguments["bytes"].as_u64().unwrap_or(0) as usize;
        let answer = asked.answer(text_result("TEXT")).to_string();
        let (before, after) = answer.split_once("TEXT").unwrap();
        let length = (before.len() + bytes + after.len()).to_string();
        let (pipe, start, end) = match arguments["streams"] == true {
            true => (asked.stream(), "data: ", "\n\n"),
            false => {
                let headers = [("content-type", "application/json"), ("content-length", &length)];
                (asked.pipe(&headers), "", "")
            }
        };
        pipe.write(format!("{start}{before}"));
        pipe.write(text.slice(..bytes));
        pipe.write(format!("{after}{end}"));
    });
    format!("{}/mcp", base.await)
}

fn fetch(client: &Client, tool: &str, bytes: usize, streams: bool) -> reqwest::RequestBuilder {
    let params = json!({ "name": tool, "arguments": { "bytes": bytes, "streams": streams } });
    client.post(&client.message("tools/call", params))
}

async fn fetched(client: &Client, tool: &str, bytes: usize, streams: bool) -> Reply {
    Stream::of(fetch(client, tool, bytes, streams)).await.finish().await
}

/// In bytes. `field` is one of the sizes in the process's status.
fn size(gateway: &Gateway, field: &str) -> usize {
    let pid = gateway.child.as_ref().unwrap().id().unwrap();
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<usize>().unwrap() << 10
}

async fn held(gateway: &Gateway) -> usize {
    let metrics = gateway.metrics().await;
    let line = metrics.lines().find_map(|line| line.strip_prefix("leasegate_memory_held_bytes "));
    line.unwrap().parse::<f64>().unwrap() as usize
}

/// Sends `request`, and holds its answer unread until the test ends.
fn leave_unread(request: reqwest::RequestBuilder) {
    tokio::spawn(async {
        let _response = request.send().await;
        std::future::pending::<()>().await;
    });
}

#[tokio::test]
async fn many_large_answers_all_arrive_within_the_budget() {
    let gateway =
        Gateway::before(&large_server(Arc::default()).await, &[EFFECTS, LIMITS].concat()).await;
    let mut callers = Vec::new();
    for number in 0..40 {
        callers.push(
            gateway.member(Era::New, &format!("t{}", number % 8), &format!("p{number}")).await,
        );
    }
    fetched(&callers[0], "read", 100, true).await.result();
    let before = size(&gateway, "VmHWM");
    let read = async |(number, caller): (usize, &Client)| {
        let response = fetch(caller, "read", 3 * MIB, number % 2 == 0).send().await.unwrap();
        response.bytes().await.unwrap().len() / MIB
    };
    assert_eq!(join_all(callers.iter().enumerate().map(read)).await, [3; 40]);
    let grown = size(&gateway, "VmHWM") - before;
    assert!(grown < 80 * MIB, "120 MiB of answers took {} MiB", grown / MIB);
    wait("all memory is given back", async || held(&gateway).await == 0).await;
}

#[tokio::test]
async fn unread_answers_take_only_their_callers_share() {
    for streams in [false, true] {
        let calls = Arc::new(AtomicUsize::new(0));
        let config = format!("timeout = '5s'\n{EFFECTS}{LIMITS}write_time = '1h'");
        let gateway = Gateway::before(&large_server(calls.clone()).await, &config).await;
        let member = |tenant, principal| gateway.member(Era::New, tenant, principal);
        let (loud, colleague, stranger) =
            join!(member("acme", "ann"), member("acme", "bob"), member("zeta", "cy"));
        (0..20).for_each(|_| leave_unread(fetch(&loud, "read", 4_000_000, streams)));
        wait("answers are held", async || {
            calls.load(SeqCst) == 20 && held(&gateway).await > 3 * MIB
        })
        .await;

        // A write must not be repeated, so it is not told 429.
        let write = fetched(&loud, "write", 4_000_000, false).await;
        assert!(
            write.mentions("no memory free") && write.data()["forwarded"] == "yes",
            "{write:?}"
        );
        assert!(held(&gateway).await < 12 * MIB);
        assert_eq!(fetched(&loud, "read", 100, streams).await.text().len(), 100);
        for other in [colleague, stranger] {
            assert_eq!(fetched(&other, "read", 2 * MIB, streams).await.text().len(), 2 * MIB);
        }
    }
}

#[tokio::test]
async fn a_read_whose_answer_finds_no_room_is_told_to_come_back() {
    let config = format!("timeout = '3s'\n{EFFECTS}{LIMITS}write_time = '1h'");
    let gateway = Gateway::before(&large_server(Arc::default()).await, &config).await;
    let ann = Client::new(Era::Old, &gateway.url("docs"), &gateway.key("ann").await);
    let unread = fetch(&ann, "read", 4_000_000, false).send().await.unwrap();
    let refused = fetched(&ann, "read", 4_000_000, false).await;
    assert!(refused.status == 429 && refused.mentions("`memory`"), "{refused:?}");
    drop(unread);
    assert_eq!(fetched(&ann, "read", 4_000_000, false).await.text().len(), 4_000_000);
}

#[tokio::test]
async fn a_reader_that_stalls_is_cut_off_and_a_slow_one_is_not() {
    let config = format!("{EFFECTS}{LIMITS}write_time = '3s'");
    let gateway = Gateway::before(&large_server(Arc::default()).await, &config).await;
    let stall = async |name, streams, http: reqwest::ClientBuilder| {
        let client =
            Client { http: http.build().unwrap(), ..gateway.member(Era::New, name, name).await };
        fetch(&client, "read", 4_000_000, streams).send().await.unwrap()
    };
    let http2 = http_builder().http2_prior_knowledge().http2_initial_stream_window_size(1 << 16);
    let stalled = join!(
        stall("a", false, http_builder()),
        stall("b", true, http_builder()),
        stall("c", false, http2)
    );
    let mut slow = stall("d", false, http_builder()).await;
    let mut read = 0;
    while let Some(chunk) = slow.chunk().await.unwrap() {
        read += chunk.len();
        // It takes longer than `write_time` in all.
        tokio::time::sleep(Duration::from_micros(chunk.len() as u64)).await;
    }
    assert!(read > 4_000_000);
    wait("the stalled answers are dropped", async || held(&gateway).await < 2 * MIB).await;
    assert!(gateway.read("log").contains("read nothing for `write_time`"));
    for response in <[_; 3]>::from(stalled) {
        assert!(response.bytes().await.is_err());
    }
}

#[tokio::test]
async fn large_requests_wait_and_then_get_429_while_others_and_cancels_pass() {
    let (mut mock, gateway, _) =
        Mock::rig(Era::New, &format!("{EFFECTS}{LIMITS}body_time = '3s'")).await;
    let (loud, quiet) = (
        gateway.member(Era::New, "acme", "ann").await,
        gateway.member(Era::New, "zeta", "cy").await,
    );
    let arguments = json!({ "text": " ".repeat(1_000_000) });
    let (done, mut replies) = mpsc::unbounded_channel();
    for _ in 0..10 {
        let (loud, arguments, done) = (loud.clone(), arguments.clone(), done.clone());
        tokio::spawn(async move { done.send(loud.call("write", arguments).await) });
    }
    let at_server = [mock.next().await, mock.next().await];
    let refuse = async |replies: &mut mpsc::UnboundedReceiver<Reply>| {
        let refused = replies.recv().await.unwrap();
        assert!(refused.status == 429 && refused.mentions("`memory`"), "{refused:?}");
        assert_eq!(refused.header("retry-after"), "1");
    };
    for _ in 0..8 {
        refuse(&mut replies).await;
    }
    assert!(mock.is_idle());
    let answer = |asked: Asked| asked.reply(text_result("done"));
    assert_eq!(mock.during(quiet.call("write", arguments.clone()), answer).await.text(), "done");
    assert_eq!(loud.about("tasks/cancel", "unknown").await.code(), INVALID_PARAMS);

    let in_turn = async {
        at_server.into_iter().for_each(answer);
        answer(mock.next().await);
    };
    assert_eq!(join!(loud.call("write", arguments), in_turn).0.text(), "done");
}

#[tokio::test]
async fn a_message_that_could_never_fit_names_the_limit() {
    let calls = Arc::new(AtomicUsize::new(0));
    let config = format!("{EFFECTS}[limits]\nmemory = '8 MiB'");
    let gateway = Gateway::before(&large_server(calls.clone()).await, &config).await;
    assert!(gateway.read("log").contains("a request can have only 1.2 MiB and an answer 3.5 MiB"));
    let ann = gateway.client(Era::New, "ann").await;
    let refused = ann.call("write", json!({ "text": " ".repeat(2 * MIB) })).await;
    assert!(refused.status == 413 && refused.mentions("`memory`") && calls.load(SeqCst) == 0);
    ann.call("write", json!({ "text": " ".repeat(MIB) })).await.result();
    for streams in [false, true] {
        assert!(
            fetched(&ann, "read", 5 * MIB, streams)
                .await
                .mentions("too large for the gateway's `memory`")
        );
        assert_eq!(fetched(&ann, "read", 3 * MIB, streams).await.text().len(), 3 * MIB);
    }
}

#[tokio::test]
async fn tiny_values_take_at_most_four_times_their_size() {
    let (mut mock, gateway, alice) = Mock::rig(Era::New, EFFECTS).await;
    let mut pass = async |length: usize| {
        let zeros = format!("[{}0]", "0,".repeat(length / 2));
        let call =
            alice.message("tools/call", json!({ "name": "read", "arguments": { "a": "ZEROS" } }));
        let request = alice.post(&call).body(call.to_string().replace(r#""ZEROS""#, &zeros));
        let reply = |asked: Asked| {
            let answer = asked.answer(
                json!({ "content": [], "structuredContent": { "a": "ZEROS", "key": cloud_key() } }),
            );
            let answer = answer.to_string().replace(r#""ZEROS""#, &zeros);
            asked.respond(200, &[("content-type", "application/json")], answer);
        };
        let text = mock.during(request.send(), reply).await.unwrap().text().await.unwrap();
        assert!(text.contains(&zeros) && text.contains("[redacted:"));
        size(&gateway, "VmHWM")
    };
    let (before, after) = (pass(40_000).await, pass(3 * MIB).await);
    assert!(after - before <= 4 * 3 * MIB, "3 MiB took {} MiB", (after - before) / MIB);
}

#[tokio::test]
async fn a_declared_length_and_keep_alives_take_no_memory() {
    let (mut mock, gateway, alice) = Mock::rig(Era::New, EFFECTS).await;
    mock.during(alice.call("read", json!({})), |asked| asked.reply(text_result(""))).await.result();
    let (before, mut pipes) = (size(&gateway, "VmSize"), Vec::new());
    for _ in 0..40 {
        leave_unread(fetch(&alice, "read", 0, false));
        let headers = [("content-type", "application/json"), ("content-length", "62914560")];
        pipes.push(mock.next().await.pipe(&headers));
        pipes.last().unwrap().write("{");
    }
    let (mut stream, pipe) =
        join!(Stream::of(fetch(&alice, "read", 0, true)), async { mock.next().await.stream() });
    for _ in 0..200 {
        pipe.write(format!(":{:1000}\n", ""));
    }
    pipe.write("id: 1\n\n");
    pipe.notify("notifications/message", json!({ "level": "info", "data": "" }));
    stream.next().await.unwrap();
    assert_eq!(held(&gateway).await, 0);
    assert!(size(&gateway, "VmSize") - before < 1024 * MIB);
}

#[tokio::test]
async fn a_stream_does_not_keep_the_config_that_it_began_under() {
    let server = Peer::server(Era::New).await;
    let table = |number| {
        format!("[upstreams.u{number}]\nurl = '{}'\ntools.echo.effect = 'read'\n", server.url())
    };
    let gateway = Gateway::before(&server.url(), &String::from_iter((0..200).map(table))).await;
    let (alice, mut streams, mut sizes) =
        (gateway.client(Era::New, "alice").await, Vec::new(), Vec::new());
    let first = size(&gateway, "VmRSS");
    for _ in 0..12 {
        streams.push(alice.listen().await);
        gateway.ok(&["reload"]).await;
        sizes.push(size(&gateway, "VmRSS") / 1024);
    }
    let lowest = |sizes: &[usize]| *sizes.iter().min().unwrap();
    let grown = lowest(&sizes[9..]).saturating_sub(lowest(&sizes[3..6]));
    // Each config takes about 10 MiB, and the allocator's own ups and downs as much.
    assert!(grown < 30 << 10, "from {} KiB: {sizes:?}", first / 1024);
}

#[tokio::test]
async fn a_programs_unread_answers_wait_in_its_pipe() {
    let (gateway, _log) = crate::stdio::rig(Era::New, &[TOOLS, LIMITS].concat()).await;
    let (loud, quiet) = (
        gateway.member(Era::New, "acme", "ann").await,
        gateway.member(Era::New, "zeta", "cy").await,
    );
    let big = |client: &Client| {
        client.post(
            &client
                .message("tools/call", json!({ "name": "big", "arguments": { "bytes": 3 * MIB } })),
        )
    };
    let (sender, mut unread) = mpsc::unbounded_channel();
    for _ in 0..8 {
        let (request, sender) = (big(&loud), sender.clone());
        tokio::spawn(async move { sender.send(request.send().await.unwrap()) });
    }
    let first = unread.recv().await.unwrap();
    assert!(big(&quiet).send().await.unwrap().bytes().await.unwrap().len() > 3 * MIB);
    assert!(held(&gateway).await < 12 * MIB && unread.len() < 3);
    assert!(first.bytes().await.unwrap().len() > 3 * MIB);
    for _ in 1..8 {
        assert!(unread.recv().await.unwrap().bytes().await.unwrap().len() > 3 * MIB);
    }
}

#[tokio::test]
async fn a_short_kept_result_waits_for_no_memory() {
    let (mut gateway, _log) = crate::stdio::rig(Era::New, &[TOOLS, LIMITS].concat()).await;
    let (loud, quiet) = (
        gateway.member(Era::New, "acme", "ann").await,
        gateway.member(Era::New, "zeta", "cy").await,
    );
    gateway.open("gate");
    let task = quiet.report(&gateway.gate("gate")).await;
    let result = quiet.fetch(&task).await.text();
    // Only the store has it then.
    gateway.stop(rustix::process::Signal::TERM).await;
    gateway.serve(&[]).await;
    let (loud, quiet) = (loud.at(&gateway), quiet.at(&gateway));
    let call =
        loud.message("tools/call", json!({ "name": "big", "arguments": { "bytes": 3 * MIB } }));
    let _unread = loud.post(&call).send().await.unwrap();
    assert!(held(&gateway).await > 3 * MIB);
    assert_eq!(quiet.fetch(&task).await.text(), result);
}
