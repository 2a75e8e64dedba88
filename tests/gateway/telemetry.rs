//! Metrics, logs and traces.

use rustix::process::Signal;

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

/// A collector's URL, and the spans that it has been sent.
async fn collector() -> (String, Received) {
    let log = Received::new();
    let (file, mut text) = (log.path(), String::new());
    let url = Mock::serve(move |_, asked| {
        text += &format!("{}\n", asked.message);
        std::fs::write(&file, &text).unwrap();
        asked.json(200, json!({}));
    });
    (format!("[telemetry]\notlp = '{}/v1/traces'\n", url.await), log)
}

fn spans(log: &Received) -> Vec<Value> {
    let of = |batch: Value| {
        batch["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap().clone()
    };
    log.all().into_iter().flat_map(of).collect()
}

#[tokio::test]
async fn a_span_joins_the_clients_trace_and_the_server_gets_its_context() {
    let (telemetry, log) = collector().await;
    let (mut mock, mut gateway, alice) = Mock::rig(Era::New, &telemetry).await;
    let mut passed_on = Vec::new();
    for flags in ["01", "00"] {
        let message = alice.message("tools/call", json!({ "name": "echo" }));
        let request =
            alice.post(&message).header("traceparent", format!("00-{TRACE}-{PARENT}-{flags}"));
        let serve = |asked: Asked| {
            passed_on.push(asked.header("traceparent").to_owned());
            asked.reply(text_result("hello"));
        };
        mock.during(async { Stream::of(request).await.finish().await }, serve).await.text();
    }
    assert!(gateway.stop(Signal::TERM).await);
    let [span] = &spans(&log)[..] else { panic!("{}", log.text()) };
    assert_eq!(
        [&span["traceId"], &span["parentSpanId"], &span["name"]],
        [TRACE, PARENT, "tools/call echo"]
    );
    assert_eq!(
        passed_on,
        [
            format!("00-{TRACE}-{}-01", span["spanId"].as_str().unwrap()),
            format!("00-{TRACE}-{PARENT}-00")
        ]
    );
}

#[tokio::test]
async fn telemetry_shows_what_happened_and_names_nobody() {
    for era in ERAS {
        let ((telemetry, log), received) = (collector().await, Received::new());
        let upstream = stdio_upstream(&program(era.server(), &["stdio"]), &received);
        let mut gateway = Gateway::configured(&format!("{upstream}{TOOLS}{telemetry}"));
        gateway.env = vec![
            ("LEASEGATE_LOG_FORMAT", "json".into()),
            ("LEASEGATE_LOG", "leasegate=trace".into()),
        ];
        gateway.serve(&[]).await;
        gateway.forbid(NO_PLAN).await;
        let alice = gateway.client(era, "alice").await;
        alice.save("payroll").await.text();
        alice.call("echo", json!({ "text": cloud_key() })).await.text();
        alice.fetch(&alice.start("report", json!({ "doc": "payroll" })).await).await.text();
        let receipt = alice.save("plan").await.data()["receipt"].clone();
        assert_eq!(alice.with_token("lg_0").echo().await.status, 401);
        gateway.revoke(json!({ "principal": "alice" })).await;

        let metrics = gateway.metrics().await;
        for line in [
            r#"decisions_total{upstream="docs",checkpoint="side_effect",verdict="deny"} 1"#,
            r#"events_total{event="revoked"} 1"#,
            r#"call_duration_seconds_count{upstream="docs"} "#,
            r#"upstream_failing{upstream="docs"} 0"#,
            "authentication_failures_total 1",
            "revocations 1",
            "store_up 1",
        ] {
            assert!(metrics.contains(&format!("\nleasegate_{line}")), "{line}: {metrics}");
        }
        assert!(gateway.stop(Signal::TERM).await);
        assert!(
            json_lines(&gateway.read("log"))
                .iter()
                .any(|line| line["level"] == "INFO" && line["message"].is_string())
        );
        let (spans, context) = (spans(&log), received.of("tools/call")[0].to_string());
        assert!(spans.iter().any(|own| own["name"] == "tools/call save"
            && context.contains(own["spanId"].as_str().unwrap())));
        assert!(
            spans.iter().any(|own| own["status"]["code"] == 2
                && own.to_string().contains(receipt.as_str().unwrap()))
        );
        assert_names_nobody("a metric", &metrics);
        assert_names_nobody("a span", &log.text());
    }
}

#[tokio::test]
async fn an_upstream_fails_until_it_answers_again() {
    let mut calls = 0;
    let (gateway, [_, alice]) = scripted(Era::New, "", move |asked| {
        calls += usize::from(asked.message["method"] == "tools/call");
        if calls == 1 { asked.respond(502, &[], "") } else { asked.reply(text_result("hello")) }
    })
    .await;
    let status = async || gateway.json(&["upstreams"]).await["upstreams"][0]["status"].clone();
    assert_eq!(status().await, "unused");
    assert_eq!(alice.echo().await.code(), UPSTREAM);
    assert_eq!(status().await, "failing");
    alice.echo().await.text();
    assert_eq!(status().await, "ok");
    assert!(
        gateway.metrics().await.contains("leasegate_upstream_failures_total{upstream=\"docs\"} 1")
    );
}

#[tokio::test]
async fn a_tracestate_on_two_lines_reaches_the_server_whole() {
    for telemetry in [String::new(), collector().await.0] {
        let (mut mock, _gateway, alice) = Mock::rig(Era::New, &telemetry).await;
        for client in [Client::new(Era::New, &mock.url(), ""), alice] {
            let request = client.post(&client.message("tools/call", json!({ "name": "echo" })));
            let request = request.header("traceparent", format!("00-{TRACE}-{PARENT}-01"));
            let request = request.header("tracestate", "a=1,b=2").header("tracestate", "c=3");
            let serve = |asked: Asked| {
                let lines = asked.head.headers.get_all("tracestate").iter();
                let state = Vec::from_iter(lines.map(|line| line.to_str().unwrap())).join(",");
                asked.reply(text_result(&state));
            };
            let reply = mock.during(async { Stream::of(request).await.finish().await }, serve);
            assert_eq!(reply.await.text(), "a=1,b=2,c=3");
        }
    }
}

#[tokio::test]
async fn spans_are_sent_again_only_where_otlp_says_so_and_no_sooner_than_asked() {
    let mut collector = Mock::start().await;
    let telemetry = format!("[telemetry]\notlp = '{}/v1/traces'", collector.base);
    let (mut mock, gateway, alice) = Mock::rig(Era::New, &telemetry).await;
    let names = |asked: &Asked| {
        let spans = asked.message["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap();
        Value::from_iter(spans.iter().map(|span| span["name"].clone()))
    };
    let partly = json!({ "partialSuccess": { "rejectedSpans": "1", "errorMessage": "too old" } });
    for (tool, status, body, is_repeated) in [
        ("busy", 429, json!({}), true),
        ("down", 503, json!({}), true),
        ("bad", 400, json!({}), false),
        ("partly", 200, partly, false),
        ("last", 200, json!({}), false),
    ] {
        mock.during(alice.call(tool, json!({})), |asked| asked.reply(text_result(""))).await.text();
        let (sent, answered_at) = (collector.next().await, std::time::Instant::now());
        let own = json!([format!("tools/call {tool}")]);
        assert_eq!(names(&sent), own);
        sent.respond(status, &[("retry-after", "2")], body.to_string());
        if is_repeated {
            let again = collector.next().await;
            assert!(names(&again) == own && answered_at.elapsed().as_secs() >= 2);
            again.json(200, json!({ "partialSuccess": {} }));
        }
    }
    let log = gateway.read("log");
    assert!(log.contains(r#"rejected 1 spans, and says "too old""#), "{log}");
}

#[tokio::test]
async fn spans_wait_for_a_collector_that_is_away() {
    let port = free_port();
    let telemetry = format!("[telemetry]\notlp = 'http://127.0.0.1:{port}/v1/traces'");
    let (mut mock, gateway, alice) = Mock::rig(Era::New, &telemetry).await;
    mock.during(alice.echo(), |asked| asked.reply(text_result(""))).await.text();
    wait("sending has failed", async || gateway.read("log").contains("Connection refused")).await;
    assert!(Mock::at(port).await.next().await.message.to_string().contains("tools/call echo"));
}
