//! The SDKs' own clients run tasks to their results through the gateway.

use crate::support::*;

async fn run(client: &str, gateway: &Gateway, tool: &str, arguments: Value) -> String {
    let key = gateway.key("alice").await;
    let outcome =
        run_peer(client, &[&gateway.url("docs"), &key, tool, &arguments.to_string()]).await;
    if let Some(task) = outcome["task"].as_str() {
        assert_eq!(gateway.lease_record(task).await["status"], "completed");
    }
    assert_eq!(outcome["task"].is_null(), tool == "ask", "{outcome}");
    outcome["result"]["content"][0]["text"]
        .as_str()
        .unwrap_or_else(|| panic!("{outcome}"))
        .to_owned()
}

/// Over HTTP, and then over stdio.
async fn runs_tasks_and_answers_questions(client: &str, server: &str, asking_tools: &[&str]) {
    let (peer, log) = (Peer::start(server, &["http"], &[]).await, Received::new());
    let stdio = Gateway::start(&stdio_upstream(&program(server, &["stdio"]), &log)).await;
    for gateway in [Gateway::before(&peer.url(), "").await, stdio] {
        assert_eq!(
            run(client, &gateway, "report", json!({ "doc": "plan" })).await,
            "report on plan"
        );
        for tool in asking_tools {
            assert_eq!(run(client, &gateway, tool, json!({})).await, "thanks");
        }
    }
}

#[tokio::test]
async fn typescript_sdk_1_with_server_everything() {
    let (server, line) =
        (Peer::everything().await, program("node_modules/.bin/mcp-server-everything", &["stdio"]));
    let (http, stdio) = (
        Gateway::before(&server.url(), "").await,
        Gateway::start(&stdio_upstream(&line, &Received::new())).await,
    );
    let research = |gateway| {
        run(
            "clients/sessions.ts",
            gateway,
            "simulate-research-query",
            json!({ "topic": "leases", "ambiguous": true }),
        )
    };
    let reports = tokio::join!(research(&http), research(&stdio));
    assert!(
        reports.0.contains("Research Report: leases")
            && reports.1.contains("Research Report: leases"),
        "{reports:?}"
    );
}

#[tokio::test]
async fn typescript_sdk_1() {
    runs_tasks_and_answers_questions(
        "clients/sessions.ts",
        Era::Old.server(),
        &["ask", "ask_task"],
    )
    .await;
}

#[tokio::test]
async fn typescript_sdk_2() {
    runs_tasks_and_answers_questions(
        "clients/stateless.ts",
        Era::New.server(),
        &["ask", "ask_task"],
    )
    .await;
}

#[tokio::test]
async fn fastmcp() {
    let _alone = HEAVY.lock().await;
    runs_tasks_and_answers_questions(
        "clients/fastmcp_client.py",
        "servers/fastmcp_server.py",
        &["ask_task"],
    )
    .await;
}
