//! The admin API against its own description, by schemathesis.

use std::collections::BTreeSet;

use crate::{
    operators::{key, operators},
    support::*,
};

const CHECKS: &str = "not_a_server_error,status_code_conformance,content_type_conformance,\
    response_schema_conformance,negative_data_rejection,ignored_auth,unsupported_method";

async fn description(gateway: &Gateway) -> Value {
    let (status, description) = gateway.api("GET", "/v1/openapi.json", json!({})).await;
    assert_eq!(status, 200);
    description
}

/// Each operation, with its method and path.
fn operations(description: &Value) -> Vec<(String, &str, &Value)> {
    let mut all = Vec::new();
    for (path, methods) in description["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            all.push((method.to_uppercase(), path.as_str(), operation));
        }
    }
    all
}

/// The published description lets answers gain members. This copy does not, so that a member
/// without a description fails the test.
fn write_strict(gateway: &Gateway, mut description: Value) {
    for schema in description["components"]["schemas"].as_object_mut().unwrap().values_mut() {
        if schema.get("properties").is_some() {
            schema["unevaluatedProperties"] = false.into();
        }
    }
    gateway.write("openapi.json", &description.to_string());
}

/// Runs a program in the gateway's folder.
async fn run(gateway: &Gateway, line: &[String]) -> Ran {
    let output = command(line).current_dir(&gateway.folder).output();
    let output = tokio::time::timeout(10 * PATIENCE, output).await.unwrap().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ran { ok: output.status.success(), out: text(&output.stdout), err: text(&output.stderr) }
}

async fn make_calls(gateway: &Gateway, calls: &[Value]) -> Ran {
    let arguments = ["openapi.json", &gateway.admin, &json!(calls).to_string()];
    run(gateway, &program("clients/admin_api.py", &arguments)).await
}

/// A gateway that has something in every list.
async fn busy_office() -> Office {
    let named = operators(&[("vic", "viewer", ""), ("ada", "admin", "tenant = 'globex'")]);
    let mut office = Office::configured(Era::New, &format!("signals = true\n{named}")).await;
    let config =
        office.gateway.read("leasegate.toml").replace("echo = {", "echo = { approval = true,");
    let (served, down) = (office.server.url(), nowhere());
    let more = format!(
        "[upstreams.trial]\nurl = '{served}'\nmode = 'observe'\ntools.echo.approval = true
         [upstreams.down]\nurl = '{down}'
         [[sinks]]\nurl = '{down}'\n[[sinks]]\nurl = 'file:audit.jsonl'\n"
    );
    office.gateway.write("leasegate.toml", &(config + &more));
    office.gateway.serve(&[]).await;

    let gateway = &office.gateway;
    let alice = gateway.client(Era::New, "alice").await;
    let at = |upstream| Client::new(Era::New, &gateway.url(upstream), &alice.token);
    assert_eq!(at("trial").echo().await.text(), "hello");
    assert!(at("down").rpc("tools/list", json!({})).await.body["error"].is_object());
    for text in ["one", "two", "three"] {
        assert!(alice.call("echo", json!({ "text": text })).await.is_pending());
    }
    let mut finished = Vec::new();
    for _ in 0..2 {
        let task = alice.start("report", json!({ "doc": "plan" })).await;
        alice.fetch(&task).await.text();
        finished.push(task);
    }
    gateway.forbid(NO_PLAN).await;
    for task in &finished {
        assert_eq!(alice.fetch(task).await.code(), QUARANTINE);
    }
    let bob = office.client(json!({ "sub": "bob" })).await;
    for client in [&alice, &bob] {
        client.start("report", json!({ "doc": "memo", "gate": gateway.gate("never") })).await;
    }
    let line = json!(program(Era::Old.server(), &["stdio"]));
    gateway.write(
        "leasegate.toml",
        &(gateway.read("leasegate.toml") + &format!("[upstreams.local]\ncommand = {line}\n")),
    );
    gateway.ok(&["reload"]).await;
    Client::connect(Era::Old, &gateway.url("local"), &alice.token).await;
    gateway.key_for(json!({ "principal": "carol", "groups": ["staff"], "expires_in": "1h" })).await;
    gateway.revoke(json!({ "principal": "mallory" })).await;
    for name in ["dave", "erin"] {
        office.send("risc/account-disabled", office.user(name), json!({})).await;
    }
    office
}

/// Calls with real ids, in an order in which each gets the status beside it.
async fn real_calls(gateway: &Gateway) -> Vec<(u16, Value)> {
    let ids = async |list: &str, query: &str, member: &str| -> Vec<Value> {
        let page = gateway.api("GET", &format!("/v1/{list}?{query}"), json!({})).await.1;
        page[list].as_array().unwrap().iter().map(|item| item[member].clone()).collect()
    };
    let (keys, approvals) = (ids("keys", "", "id").await, ids("approvals", "", "id").await);
    let (held, revocations) =
        (ids("quarantine", "", "id").await, ids("revocations", "", "id").await);
    let running = ids("tasks", "status=working&principal=alice", "task").await;
    let sessions = ids("running", "kind=session", "id").await;
    let finished = ids("tasks", "status=completed", "task").await;
    let refusals = ids("receipts", "verdict=quarantine", "id").await;
    let events = ids("receipts", "event=revoked", "id").await;
    let (reason, bob) = (json!({ "reason": "checked" }), json!({ "principal": "bob" }));
    let (reveal, vic, ada) = (json!({ "reveal": "true" }), key("vic"), key("ada"));
    let calls = [
        (200, "getOpenApi", json!({})),
        (200, "getMe", json!({})),
        (200, "getMe", json!({ "token": ada })),
        (200, "drainUpstream", json!({ "body": { "name": "trial", "reason": "upgrade" } })),
        (403, "drainUpstream", json!({ "body": { "name": "trial" }, "token": ada })),
        (200, "listUpstreams", json!({})),
        (200, "resumeUpstream", json!({ "body": { "name": "trial" } })),
        (404, "resumeUpstream", json!({ "body": { "name": "none" } })),
        (200, "listSignals", json!({})),
        (200, "getMetrics", json!({})),
        (403, "getMetrics", json!({ "token": ada })),
        (200, "createKey", json!({ "body": { "principal": "frank", "expires_in": "90d" } })),
        (403, "createKey", json!({ "body": bob, "token": vic })),
        (
            200,
            "createKey",
            json!({ "body": { "principal": "gil", "groups": ["staf"], "dry_run": true } }),
        ),
        (
            200,
            "importKeys",
            json!({ "body": { "csv": "principal,notes\ngil,new", "dry_run": true } }),
        ),
        (409, "importKeys", json!({ "body": { "csv": "principal,groups\ngil,staf" } })),
        (200, "importKeys", json!({ "body": { "csv": "principal,expires\ngil,90d" } })),
        (200, "rotateKey", json!({ "id": keys[1], "body": { "overlap": "1h" } })),
        (200, "updateKey", json!({ "id": keys[1], "body": { "expires_at": "2999-06-30" } })),
        (200, "getKey", json!({ "id": keys[1] })),
        (200, "revokeKey", json!({ "id": keys[1] })),
        (409, "rotateKey", json!({ "id": keys[1], "body": {} })),
        (200, "listKeys", json!({ "query": { "limit": 2 } })),
        (200, "getTask", json!({ "id": running[0] })),
        (200, "cancelTask", json!({ "id": running[0] })),
        (409, "cancelTask", json!({ "id": finished[0] })),
        (200, "listTasks", json!({ "query": { "limit": 3 } })),
        (403, "listTasks", json!({ "query": { "tenant": "acme" }, "token": ada })),
        (200, "listRunning", json!({})),
        (200, "endRunning", json!({ "id": sessions[0], "body": reason })),
        (404, "endRunning", json!({ "id": sessions[0], "body": {} })),
        (200, "previewRevocation", json!({ "body": bob })),
        (200, "revoke", json!({ "body": bob })),
        (200, "listRevocations", json!({})),
        (200, "liftRevocation", json!({ "id": revocations[0] })),
        (200, "liftRevocation", json!({ "id": revocations[1] })),
        (200, "invalidateLeases", json!({ "body": { "principal": "nobody" } })),
        (200, "getApproval", json!({ "id": approvals[0] })),
        (200, "getApproval", json!({ "id": approvals[0], "token": vic })),
        (200, "approveRequest", json!({ "id": approvals[0], "body": reason })),
        (200, "denyRequest", json!({ "id": approvals[1], "body": reason })),
        (409, "approveRequest", json!({ "id": approvals[1], "body": reason })),
        (200, "listApprovals", json!({})),
        (200, "getWithheldResult", json!({ "id": held[0] })),
        (200, "declassifyWithheldResult", json!({ "id": held[0], "body": reason })),
        (200, "discardWithheldResult", json!({ "id": held[1] })),
        (200, "listQuarantine", json!({})),
        (200, "reload", json!({})),
        (200, "getBackup", json!({})),
        (200, "explainReceipt", json!({ "id": refusals[0], "query": reveal })),
        (200, "explainReceipt", json!({ "id": events[0] })),
        (403, "explainReceipt", json!({ "id": events[0], "query": reveal, "token": vic })),
        (200, "searchReceipts", json!({ "query": { "limit": 1000, "reveal": "true" } })),
        (403, "searchReceipts", json!({ "query": reveal, "token": vic })),
        (
            200,
            "searchReceipts",
            json!({ "query": { "rows": "calls", "reveal": "true", "scope": "fleet" } }),
        ),
        (200, "getUsage", json!({})),
        (200, "listWouldBeRefusals", json!({})),
        (200, "suggestPolicy", json!({ "query": { "upstream": "docs,trial" } })),
        (200, "getUsage", json!({ "query": { "by": "day" }, "token": vic })),
        (200, "listReplicas", json!({})),
        (404, "forgetReplica", json!({ "body": { "name": "none", "reason": "retired" } })),
        (200, "getReceiptHeads", json!({})),
        (200, "exportBundle", json!({ "body": { "tenant": "acme" } })),
        (200, "exportBundle", json!({ "body": { "limit": 5 } })),
        (403, "exportBundle", json!({ "body": { "tenant": "acme" }, "token": ada })),
        (200, "listSinks", json!({})),
        (200, "listAccess", json!({ "query": { "kind": "all" } })),
        (200, "listAccess", json!({ "query": { "resource": "document:memo", "by": "principal" } })),
        (200, "compareAccess", json!({ "body": { "files": {} } })),
        (400, "compareAccess", json!({ "body": { "files": { "main.cedar": "permit" } } })),
    ];
    let admin = json!(gateway.read(".leasegate/admin-token"));
    let whole = |(status, operation, mut call): (u16, &str, Value)| {
        call["operation"] = operation.into();
        call["token"] = call.get("token").unwrap_or(&admin).clone();
        (status, call)
    };
    calls.map(whole).into()
}

#[tokio::test]
async fn every_operation_answers_as_it_is_described() {
    let office = busy_office().await;
    let (gateway, description) = (&office.gateway, description(&office.gateway).await);
    write_strict(gateway, description.clone());

    let (statuses, calls): (Vec<_>, Vec<_>) = real_calls(gateway).await.into_iter().unzip();
    let ran = make_calls(gateway, &calls).await;
    assert!(ran.ok, "{}", ran.err);
    assert_eq!(ran.out.parse::<Value>().unwrap(), json!(statuses));
    let succeeded = statuses.iter().zip(&calls).filter(|(status, _)| **status == 200);
    assert_eq!(
        // That one needs a second replica, so a test of the fleet has its success.
        BTreeSet::from_iter(
            succeeded.map(|(_, call)| call["operation"].as_str()).chain([Some("forgetReplica")])
        ),
        operations(&description).iter().map(|(.., own)| own["operationId"].as_str()).collect(),
        "give each operation a call in `real_calls`"
    );

    let bearer = format!("Authorization: Bearer {}", gateway.read(".leasegate/admin-token"));
    let mut line = vec![peer_path(".venv/bin/schemathesis"), "run".into(), "openapi.json".into()];
    for (flag, value) in [
        ("url", &*gateway.admin),
        ("header", &bearer),
        ("checks", CHECKS),
        ("phases", "examples,coverage,fuzzing"),
        ("seed", "1"),
        ("max-examples", "20"),
        ("generation-database", "none"),
        ("suppress-health-check", "all"),
        ("request-timeout", "60"),
    ] {
        line.push(format!("--{flag}={value}"));
    }
    let ran = run(gateway, &line).await;
    assert!(ran.ok, "{}{}", ran.out, ran.err);
    let tested = format!("Tested: {}", operations(&description).len());
    assert!(ran.out.contains(&tested), "{}", ran.out);
}

#[tokio::test]
async fn an_answer_that_differs_from_its_description_is_noticed() {
    let gateway = Gateway::before(&nowhere(), "").await;
    let mut description = description(&gateway).await;
    let me = &mut description["components"]["schemas"]["Me"]["properties"];
    me.as_object_mut().unwrap().remove("replica").unwrap();
    write_strict(&gateway, description);
    let call = json!({ "operation": "getMe", "token": gateway.read(".leasegate/admin-token") });
    let ran = make_calls(&gateway, &[call]).await;
    assert!(!ran.ok && ran.err.contains("'replica' was unexpected"), "{}", ran.err);
}

#[tokio::test]
async fn the_description_is_whole_and_the_manual_lists_its_routes() {
    let gateway = Gateway::before(&nowhere(), "").await;
    assert_eq!(gateway.api_as("", "GET", "/v1/openapi.json", json!({})).await.0, 401);
    let description = description(&gateway).await;
    let (mut rows, mut ids) = (BTreeSet::new(), BTreeSet::new());
    for (method, path, operation) in operations(&description) {
        assert!(ids.insert(operation["operationId"].as_str().unwrap()), "{path}");
        let parameters = operation["parameters"].as_array().unwrap();
        assert_eq!(
            path.contains("{id}"),
            parameters.iter().any(|own| own["in"] == "path"),
            "{path}"
        );
        let queries = parameters.iter().filter(|own| own["in"] == "query");
        assert!(queries.clone().all(|own| own["required"] == false), "{path} needs a query");
        for described in queries.chain([&operation["responses"]["200"]]) {
            assert_ne!(described["description"], "", "{path} lacks a doc comment: {described}");
        }
        let role = operation["security"][0]["operator"][0].as_str().unwrap();
        let tenants = if operation["x-all-tenants"] == true { ", all tenants" } else { "" };
        let summary = operation["summary"].as_str().unwrap();
        rows.insert(format!("| `{method} {path}` | `{role}`{tenants} | {summary} |"));
    }
    let page = include_str!("../../docs/reference/admin-api.md");
    let listed =
        page.split_once("## Routes").unwrap().1.lines().filter(|own| own.starts_with("| `"));
    assert_eq!(BTreeSet::from_iter(listed.map(String::from)), rows);
}

#[tokio::test]
async fn every_refusal_has_the_error_body() {
    let gateway = Gateway::before(&nowhere(), "").await;
    let padded = |spaces| format!(r#"{}{{"principal": "alice"}}"#, " ".repeat(spaces));
    for (route, body, status, words) in [
        ("POST /v1/revocations/preview", padded(1 << 20), 200, ""),
        ("POST /v1/revocations/preview", padded(2 << 20), 413, "larger than 2 MiB"),
        ("POST /v1/revocations/preview", r#"{"user": "a"}"#.into(), 400, "unknown field `user`"),
        ("POST /v1/revocations/preview", String::new(), 400, "must be a JSON object"),
        ("PUT /v1/keys", String::new(), 405, "does not take PUT"),
        ("GET /v1/key", String::new(), 404, "no such route"),
        ("GET /v1/tasks/7", String::new(), 404, "not a UUID"),
        ("GET /v1/tasks?limit=many", String::new(), 400, "query string is not valid: limit"),
        ("GET /v1/receipts?type=event", String::new(), 200, ""),
        ("GET /v1/receipts?type=events", String::new(), 400, "`decision` or `event`"),
    ] {
        let (method, path) = route.split_once(' ').unwrap();
        let request = http().request(method.parse().unwrap(), format!("{}{path}", gateway.admin));
        let request = request.bearer_auth(gateway.read(".leasegate/admin-token")).body(body);
        let reply = Stream::of(request).await.finish().await;
        let error = reply.body["error"].as_str().unwrap_or_default();
        assert!(reply.status == status && error.contains(words), "{route}: {reply:?}");
        assert_eq!(reply.header("allow").contains("POST"), status == 405, "{route}");
    }
}

#[tokio::test]
async fn an_array_is_not_read_as_the_fields_of_a_body() {
    let gateway = Gateway::before(&nowhere(), "").await;
    let in_order = json!([null, "alice", null, null, null]);
    assert_eq!(gateway.api("POST", "/v1/revocations", in_order).await.0, 400);
    gateway.revoke(json!({ "issuer": null, "principal": "alice" })).await;
}

#[tokio::test]
async fn an_id_from_any_time_is_only_unknown() {
    let gateway = Gateway::before(&nowhere(), "").await;
    // These hold the first and the last time that a UUID can.
    for id in ["00000000-0000-1000-8000-000000000000", "ffffffff-ffff-7fff-bfff-ffffffffffff"] {
        assert_eq!(gateway.api("GET", &format!("/v1/receipts/{id}"), json!({})).await.0, 404);
    }
}
