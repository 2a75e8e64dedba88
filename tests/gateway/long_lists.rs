//! Long lists and many resources.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use rustix::process::Signal;

use crate::support::*;

const READ_ALL: &str =
    "tools.'*'.effect = 'read'\n[lease]\nduration = '1h'\nretry_budget = '50s'\n";
const NO_SEVEN: &str = r#"forbid (principal, action, resource == Tool::"t7")
    unless { principal in Group::"group-3" };"#;

/// A server with the tools `t0` and up. Returns its URL, and the count of the calls that it got.
async fn server_of(tools: usize) -> (String, Arc<AtomicUsize>) {
    let tool = |at| json!({ "name": format!("t{at}"), "inputSchema": { "type": "object" } });
    let (list, calls) = (Value::from_iter((0..tools).map(tool)), Arc::new(AtomicUsize::new(0)));
    let counted = calls.clone();
    let base = Mock::serve(move |_, asked| {
        if asked.message["method"] == "tools/list" {
            return asked.reply(json!({ "tools": list }));
        }
        counted.fetch_add(usize::from(asked.message["method"] == "tools/call"), SeqCst);
        asked.reply(text_result("done"));
    });
    (format!("{}/mcp", base.await), calls)
}

/// Each call is a new login.
async fn member_of(gateway: &Gateway, groups: std::ops::Range<usize>) -> Client {
    let groups = Vec::from_iter(groups.map(|at| format!("group-{at}")));
    let key = gateway.key_for(json!({ "principal": "alice", "groups": groups })).await;
    Client::new(Era::New, &gateway.url("docs"), &key)
}

async fn lists_on_record(gateway: &Gateway, count: usize) -> Vec<Value> {
    until("the lists are on record", async || {
        let lists = gateway.receipts().into_iter().filter(|line| line.get("list").is_some());
        Some(Vec::from_iter(lists)).filter(|lists| lists.len() >= count)
    })
    .await
}

#[tokio::test]
async fn the_items_of_a_list_share_one_receipt_and_a_callers_groups_are_stored_once() {
    let mut gateway = Gateway::before(&server_of(500).await.0, READ_ALL).await;
    gateway.forbid(NO_SEVEN).await;
    for _ in 0..3 {
        let outsider = member_of(&gateway, 10..510).await;
        // The second is under the lease of the first.
        for _ in 0..2 {
            let tools = outsider.tools().await;
            assert!(tools.len() == 499 && !tools.contains(&"t7".into()));
        }
    }
    assert_eq!(member_of(&gateway, 0..5).await.tools().await.len(), 500);
    let metrics = gateway.metrics().await;
    assert!(
        metrics.contains(r#"verdict="allow"} 11"#) && !metrics.contains(r#""deny""#),
        "{metrics}"
    );
    gateway.stop(Signal::TERM).await;

    let lists = lists_on_record(&gateway, 4).await;
    let denied = Value::from_iter(lists.iter().map(|line| line["list"]["denied"].clone()));
    assert_eq!(denied, json!([1, 1, 1, 0]));
    assert!(gateway.ok(&["receipts", "replay"]).await.contains("11 verdicts reproduced"));
    gateway.ok(&["receipts", "verify"]).await;
    let text = segment_text(&gateway.segments()[0]);
    // The event of each key has its groups too.
    let lines = text.lines().filter(|line| !line.contains("key_created")).map(str::len);
    let (bytes, long) =
        (lines.clone().sum::<usize>(), Vec::from_iter(lines.filter(|bytes| *bytes > 2000)));
    // One line has the groups and one the items, whatever the number of logins.
    assert!(long.len() == 2 && bytes < 32 << 10, "{long:?} of {bytes}");
}

#[tokio::test]
async fn a_list_is_found_explained_revealed_and_replayed_as_a_list() {
    let mut gateway = Gateway::before(&server_of(9).await.0, READ_ALL).await;
    gateway.forbid(NO_SEVEN).await;
    let alice = member_of(&gateway, 0..1).await;
    assert_eq!(alice.tools().await.len(), 8);
    assert_eq!(alice.call("t1", json!({})).await.text(), "done");
    let id = lists_on_record(&gateway, 1).await[0]["id"].as_str().unwrap().to_owned();
    let found = async |option: &str, value: &str| {
        let (_, page) =
            gateway.api("GET", &format!("/v1/receipts?{option}={value}"), json!({})).await;
        page["receipts"].as_array().unwrap().len()
    };
    wait("the call is on record", async || found("tool", "t1").await == 1).await;
    assert_eq!(
        [found("tool", "t2").await, found("tool", "t7").await, found("verdict", "deny").await],
        [0; 3]
    );

    let explained = gateway.json(&["receipts", "explain", &id, "--reveal"]).await;
    assert!(explained["explanation"][1].as_str().unwrap().contains("had 9 items"), "{explained}");
    assert_eq!(explained["list"], json!({ "items": 9, "denied": 1 }));
    assert_eq!(explained["revealed"]["denied_items"], json!(["t7"]));
    assert_eq!(explained["revealed"]["allowed_items"].as_array().unwrap().len(), 8);
    assert!(!gateway.ok(&["receipts", "explain", &id]).await.contains("t8"));

    gateway.write("next/main.cedar", &format!("{ALLOW}{}", NO_SEVEN.replace("t7", "t2")));
    let changes = gateway.ok(&["receipts", "replay", "--policy", "next"]).await;
    for change in
        ["allow -> deny  docs tools/list t2", "deny -> allow  docs tools/list t7", "change 2."]
    {
        assert!(changes.contains(change), "{changes}");
    }
    let file = gateway.segments().remove(0);
    gateway.stop(Signal::TERM).await;
    let text = segment_text(&file);
    std::fs::write(&file, text.replace("aaaaaaada", "aaaaaaaad")).unwrap();
    assert!(gateway.run(&["receipts", "replay"]).await.err.contains("a different answer"));
    std::fs::write(&file, text).unwrap();
}

#[tokio::test]
async fn an_engine_is_asked_about_a_list_in_batches_and_its_denials_are_leased_until_a_change() {
    let (engine, (server, calls)) = tokio::join!(MockEngine::start(), server_of(5000));
    let more = format!("{READ_ALL}[policy.authzen]\nurl = '{}'", engine.base);
    let gateway = Gateway::before(&server, &more).await;
    engine.script().denies.extend(["t7", "t4999"]);
    let alice = member_of(&gateway, 0..1).await;
    let listed = alice.tools().await;
    assert!(listed.len() == 4998 && !listed.contains(&"t7".into()) && listed[4997] == "t4998");
    // Two more are about the list itself.
    assert_eq!(engine.count(), 5000 / 50 + 2);
    assert_eq!((alice.tools().await, engine.count()), (listed, 102));
    assert_eq!(
        lists_on_record(&gateway, 1).await[0]["list"],
        json!({ "items": 5000, "denied": 2 })
    );

    // A leased denial hides a tool, and refuses no call.
    engine.script().denies = vec!["t8"];
    assert_eq!(alice.call("t7", json!({})).await.text(), "done");
    assert_eq!((alice.call("t8", json!({})).await.code(), calls.load(SeqCst)), (DENY, 1));
    gateway.invalidate(json!({ "resource": "tool:t8" })).await;
    let listed = alice.tools().await;
    assert!(listed.contains(&"t7".into()) && !listed.contains(&"t8".into()));
}

#[tokio::test]
async fn an_item_that_the_engine_refuses_or_stops_at_hides_no_other() {
    let engine = Mock::serve(|_, asked| {
        let alone = [asked.message.clone()];
        let all = asked.message["evaluations"].as_array().map_or(&alone[..], Vec::as_slice);
        let ids = Vec::from_iter(all.iter().map(|own| own["resource"]["id"].as_str().unwrap()));
        if ids.contains(&"t1") {
            return asked.respond(400, &[], "");
        }
        let allowed = ids.iter().take_while(|id| **id != "t5").count();
        let decisions =
            (0..ids.len().min(allowed + 1)).map(|at| json!({ "decision": at < allowed }));
        let answer = json!({ "decision": allowed > 0, "evaluations": Value::from_iter(decisions) });
        asked.json(200, answer);
    })
    .await;
    let urls = format!("evaluation_url = '{engine}/one'\nevaluations_url = '{engine}/many'");
    let more = format!("{READ_ALL}[policy.authzen]\n{urls}\nbatch = 4");
    let gateway = Gateway::before(&server_of(8).await.0, &more).await;
    assert_eq!(member_of(&gateway, 0..1).await.tools().await, ["t0", "t2", "t3", "t4", "t6", "t7"]);
}

#[tokio::test]
async fn a_list_stops_asking_the_engine_when_its_caller_is_revoked() {
    let (engine, (server, _)) = tokio::join!(MockEngine::start(), server_of(1000));
    let more = format!("{READ_ALL}[policy.authzen]\nurl = '{}'\nask_upstream = false", engine.base);
    let gateway = Gateway::before(&server, &more).await;
    engine.script().held = Some(Vec::new());
    let alice = member_of(&gateway, 0..1).await;
    let revoke = async {
        wait("one round of requests waits", async || engine.holding() == 8).await;
        gateway.revoke(json!({ "principal": "alice" })).await;
    };
    let (refused, ()) = tokio::join!(alice.rpc("tools/list", json!({})), revoke);
    assert!([CANCEL, DENY].contains(&refused.code()));
    engine.release();
    let bob = Client::new(Era::New, &alice.url, &gateway.key("bob").await);
    assert_eq!((bob.tools().await.len(), engine.count()), (1000, 8 + 20));
}

#[tokio::test]
async fn a_list_too_long_for_one_receipt_is_filtered_whole() {
    let uri =
        |at: usize| format!("doc://{at}/{}", "x".repeat(if at == 3 { 2 << 20 } else { 50_000 }));
    let list = Value::from_iter((0..30).map(|at| json!({ "uri": uri(at), "name": "n" })));
    let server = Mock::serve(move |_, asked| asked.reply(json!({ "resources": list }))).await;
    let gateway = Gateway::before(&server, READ_ALL).await;
    gateway.forbid(r#"forbid (principal, action, resource is Resource) when { resource.id like "doc://25/*" };"#).await;
    let listed = member_of(&gateway, 0..1).await.names("resources/list", "resources", "uri").await;
    assert!(listed == Vec::from_iter((0..30).filter(|at| ![3, 25].contains(at)).map(uri)));
    let counts =
        Value::from_iter(lists_on_record(&gateway, 2).await.iter().map(|own| own["list"].clone()));
    assert_eq!(counts, json!([{ "items": 21, "denied": 0 }, { "items": 8, "denied": 1 }]));
}

#[tokio::test]
async fn each_of_many_resources_is_decided_for_a_caller_with_many_groups() {
    let (server, calls) = server_of(1).await;
    let tool = "tools.t0.resources = [{ class = 'document', at = '/docs' }]";
    let gateway = Gateway::before(&server, &format!("{tool}\n{UNHURRIED}")).await;
    gateway.forbid(&NO_SEVEN.replace(r#"Tool::"t7""#, r#"Resource::"document:d999""#)).await;
    let docs = json!({ "docs": Vec::from_iter((0..1000).map(|at| format!("d{at}"))) });
    assert_eq!(member_of(&gateway, 4..204).await.call("t0", docs.clone()).await.code(), DENY);
    assert_eq!(calls.load(SeqCst), 0);
    assert_eq!(member_of(&gateway, 0..200).await.call("t0", docs).await.text(), "done");
}

#[tokio::test]
async fn one_tenants_lists_leave_another_its_turn_at_the_engine() {
    let (engine, (server, _)) = tokio::join!(MockEngine::start(), server_of(400));
    let keys = "ask_upstream = false\nmax_requests = 8";
    let more = format!("{READ_ALL}[policy.authzen]\nurl = '{}'\n{keys}", engine.base);
    let gateway = Gateway::before(&server, &more).await;
    let (loud, quiet) = (member_of(&gateway, 0..1).await, gateway.key("bob").await);
    let quiet = Client::new(Era::New, &loud.url, &quiet);
    engine.script().held = Some(Vec::new());
    let beside = async {
        wait("the list has all the turns that it can get", async || engine.holding() >= 7).await;
        let held = engine.script().held.take();
        assert_eq!(quiet.call("t1", json!({})).await.text(), "done");
        engine.script().held = held;
        engine.release();
    };
    assert_eq!(tokio::join!(loud.tools(), beside).0.len(), 400);
}

#[tokio::test]
async fn the_lease_of_a_short_list_ends_with_an_invalidation_of_its_own_items_only() {
    let gateway = Gateway::before(&server_of(9).await.0, READ_ALL).await;
    let alice = member_of(&gateway, 0..1).await;
    let mut decided = Vec::new();
    for tool in ["t9", "t8", "t9"] {
        alice.tools().await;
        let metrics = gateway.metrics().await;
        let count = metrics.lines().find_map(|line| line.split_once(r#"verdict="allow"} "#));
        decided.push(count.unwrap().1.to_owned());
        gateway.invalidate(json!({ "resource": format!("tool:{tool}") })).await;
    }
    // Each list is one decision, and its items are another unless their lease holds.
    assert_eq!(decided, ["2", "3", "5"]);
}

#[tokio::test]
async fn a_list_whose_client_has_gone_asks_the_engine_no_more() {
    let (engine, (server, _)) = tokio::join!(MockEngine::start(), server_of(1000));
    let more = format!("{READ_ALL}[policy.authzen]\nurl = '{}'\nask_upstream = false", engine.base);
    let gateway = Gateway::before(&server, &more).await;
    engine.script().held = Some(Vec::new());
    let alice = member_of(&gateway, 0..1).await;
    tokio::select! {
        _ = alice.tools() => panic!("the list came without the engine"),
        () = wait("one round of requests waits", async || engine.holding() == 8) => {}
    }
    let is_over = async || gateway.metrics().await.contains(r#"running_calls{upstream="docs"} 0"#);
    wait("the call is over", is_over).await;
    engine.release();
    assert_eq!((alice.tools().await.len(), engine.count()), (1000, 8 + 20));
}

#[tokio::test]
async fn only_an_invalidation_of_its_own_items_voids_the_decision_on_a_long_list() {
    for (tool, requests) in [("unlisted", 6), ("t299", 12)] {
        let (engine, (server, _)) = tokio::join!(MockEngine::start(), server_of(300));
        let more =
            format!("{READ_ALL}[policy.authzen]\nurl = '{}'\nask_upstream = false", engine.base);
        let gateway = Gateway::before(&server, &more).await;
        engine.script().held = Some(Vec::new());
        let alice = member_of(&gateway, 0..1).await;
        let invalidate = async {
            wait("the engine is asked", async || engine.holding() == 6).await;
            gateway.invalidate(json!({ "resource": format!("tool:{tool}") })).await;
            engine.release();
        };
        assert_eq!(
            (tokio::join!(alice.tools(), invalidate).0.len(), engine.count()),
            (300, requests)
        );
    }
}
