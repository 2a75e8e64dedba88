//! What was done: each call as one row, and the counts of usage.

use rustix::process::Signal;

use crate::{
    operators::{key, operators},
    support::*,
};

async fn usage(gateway: &Gateway, query: &str) -> Vec<Value> {
    let (status, answer) = gateway.api("GET", &format!("/v1/usage?{query}"), json!({})).await;
    assert_eq!(status, 200, "{answer}");
    answer["usage"].as_array().unwrap().clone()
}

fn counts(row: &Value) -> [u64; 4] {
    ["calls", "allowed", "refused", "pending"].map(|name| row[name].as_u64().unwrap())
}

#[tokio::test]
async fn listing_a_tool_is_not_calling_it() {
    let Rig { server: _server, gateway, alice } = Rig::new(Era::New).await;
    gateway.forbid(r#"forbid (principal, action, resource == Tool::"pay");"#).await;
    assert!(!alice.tools().await.contains(&"pay".into()));
    for tool in ["pay", "echo"] {
        assert_eq!(gateway.search(&format!("principal=alice&tool={tool}")).await.0.len(), 0);
    }
    assert!(!gateway.metrics().await.contains(r#"verdict="deny""#));
    assert!(usage(&gateway, "by=principal").await.is_empty());
    let (lists, _) = gateway.search("method=tools/list&rows=calls&reveal=true").await;
    assert_eq!(column(&lists, "/revealed/denied_items"), [json!(["pay"])]);
    let table = gateway.ok(&["receipts", "search", "--method", "tools/list"]).await;
    assert!(table.lines().count() == 2 && table.contains("items, 1 hidden"), "{table}");

    assert_eq!(alice.call("pay", json!({ "amount": 1 })).await.code(), DENY);
    assert_eq!(
        column(&gateway.search("principal=alice&tool=pay").await.0, "/outcome"),
        ["refused"]
    );
    assert!(gateway.metrics().await.contains(r#"verdict="deny""#));
}

#[tokio::test]
async fn an_approved_refund_is_one_row_with_its_amount_its_approver_and_its_outcome() {
    let tools = TOOLS.replace("pay = {", "pay = { approval = true,");
    let more = operators(&[("vic", "viewer", "")]);
    let Rig { server: _server, gateway, alice } = Rig::with(Era::New, &(tools + &more)).await;
    let refund = async || alice.call("pay", json!({ "amount": 4200 })).await;
    assert!(refund().await.is_pending() && refund().await.is_pending());
    gateway.approve(json!({})).await;
    assert_eq!(refund().await.text(), "paid 4200");

    let (rows, _) = gateway.search("tool=pay&rows=calls&reveal=true").await;
    assert_eq!(column(&rows, "/outcome"), ["pending", "succeeded"]);
    assert_eq!(rows[0]["repeats"], 1);
    let names = &rows[1]["revealed"];
    assert_eq!(
        [&names["facts"], &names["approved_by"], &names["reason"], &names["rules"]],
        [
            &json!({ "amount": 4200 }),
            &json!("admin-token"),
            &json!("checked by phone"),
            &json!(["main.cedar:1"])
        ]
    );
    assert!(rows[1]["duration_ms"].is_u64() && rows[0]["duration_ms"].is_null());
    assert_eq!(counts(&usage(&gateway, "by=tool").await[0]), [3, 1, 0, 2]);
    let why =
        gateway.ok(&["receipts", "explain", rows[1]["id"].as_str().unwrap(), "--reveal"]).await;
    assert!(why.contains("The call succeeded.") && why.contains("4200"), "{why}");

    // A viewer learns how it ended, and neither the amount nor who made it.
    let as_vic = async |path| gateway.api_as(&key("vic"), "GET", path, json!({})).await;
    let seen = as_vic("/v1/receipts?tool=pay&rows=calls&outcome=succeeded").await.1;
    assert!(
        seen["receipts"].as_array().unwrap().len() == 1 && !seen.to_string().contains("amount")
    );
    assert_eq!(
        [as_vic("/v1/usage?by=principal").await.0, as_vic("/v1/usage?by=tool").await.0],
        [403, 200]
    );
}

#[tokio::test]
async fn each_way_that_a_call_ends_is_its_outcome() {
    let (mut mock, mut gateway, alice) = Mock::rig(Era::New, "").await;
    type Reply = fn(Asked);
    let replies: [(Reply, _); 5] = [
        (|asked| asked.reply(text_result("done")), "succeeded"),
        (|asked| asked.reply(json!({ "content": [], "isError": true })), "failed"),
        (|asked| asked.fail(200, -32602, "no"), "failed"),
        (
            |asked| asked.reply(json!({ "resultType": "input_required", "requestState": "s" })),
            "input_required",
        ),
        (|asked| asked.respond(200, &[("content-type", "text/event-stream")], ""), "unknown"),
    ];
    let outcomes = async |gateway: &Gateway| {
        column(&gateway.search("method=tools/call&rows=calls").await.0, "/outcome")
    };
    let mut expected = Vec::new();
    for (reply, outcome) in replies {
        let serve = async {
            let asked = mock.expect("tools/call").await;
            assert_eq!(outcomes(&gateway).await.last().unwrap(), "running");
            reply(asked);
        };
        tokio::join!(alice.save("notes"), serve);
        expected.push(outcome);
    }
    let withhold = async {
        let asked = mock.expect("tools/call").await;
        gateway.forbid("forbid (principal, action, resource);").await;
        asked.reply(text_result("done"));
    };
    let (refusal, ()) = tokio::join!(alice.save("notes"), withhold);
    // The watchdog may come before the answer.
    expected.push(if gateway.search("event=cancelled").await.0.is_empty() {
        "withheld"
    } else {
        "cancelled"
    });
    assert!(refusal.body["error"].is_object());
    gateway.forbid("").await;
    let revoke = async {
        let _asked = mock.expect("tools/call").await;
        gateway.revoke(json!({ "principal": "alice" })).await;
    };
    tokio::join!(alice.save("notes"), revoke);
    expected.push("cancelled");
    wait("every call has ended", async || outcomes(&gateway).await == expected).await;

    // A call that a crash cut short is not shown as running, or as a success.
    let bob = gateway.client(Era::New, "bob").await;
    let _asked = tokio::select! { asked = mock.expect("tools/call") => asked, _ = bob.save("notes") => panic!() };
    gateway.stop(Signal::KILL).await;
    gateway.serve(&[]).await;
    assert_eq!(outcomes(&gateway).await.last().unwrap(), "unknown");
}

#[tokio::test]
async fn a_tasks_polls_at_any_replica_fold_under_its_call() {
    for era in [Era::New, Era::Old] {
        let fleet = Fleet::new(era).await;
        let (alice, [bob, _]) =
            (fleet.clients(era, "alice").await, fleet.clients(era, "bob").await);
        let task = alice[0].report(&fleet.one.gate("go")).await;
        for at in 0..30 {
            alice[at % 2].status(&task).await;
        }
        bob.save("plan").await.text();
        let rows = async |more: &str| {
            fleet
                .two
                .search(&format!("resource=document:plan&rows=calls&reveal=true{more}"))
                .await
                .0
        };
        for paging in ["", "&limit=1", "&limit=3&order=newest"] {
            let mut rows = rows(paging).await;
            paging.contains("newest").then(|| rows.reverse());
            assert_eq!(column(&rows, "/revealed/principal"), ["alice", "bob"], "{paging}");
            let row = &rows[0];
            assert_eq!(
                [&row["task"], &row["outcome"], &row["folded"]["polls"]],
                [&json!(task), &json!("running"), &json!(30)]
            );
        }
        assert!(fleet.one.search(&format!("task={task}")).await.0.len() > 30);
        fleet.one.open("go");
        alice[1].fetch(&task).await.text();
        let row = rows("").await.remove(0);
        assert!(row["outcome"] == "succeeded" && row["duration_ms"].as_u64() > Some(0), "{row}");
        let people = usage(&fleet.one, "by=principal&resource=document:plan").await;
        assert_eq!(Vec::from_iter(people.iter().map(counts)), [[1, 1, 0, 0]; 2]);
        let table = fleet.one.ok(&["receipts", "search", "--resource", "document:plan"]).await;
        assert!(table.lines().count() == 3 && table.contains(" polls"), "{table}");
    }
}

#[tokio::test]
async fn whoever_was_shown_a_resource_within_a_result_is_found() {
    let (mut mock, gateway, alice) = Mock::rig(Era::New, "").await;
    let link =
        json!({ "content": [{ "type": "resource_link", "name": "n", "uri": "docs://secret" }] });
    tokio::join!(alice.save("notes"), async { mock.expect("tools/call").await.reply(link) });
    let (rows, _) = gateway.search("resource=resource:docs://secret&rows=calls").await;
    assert_eq!(
        (column(&rows, "/tool"), column(&rows, "/outcome")),
        (vec![json!("save")], vec![json!("succeeded")])
    );
    assert_eq!(
        column(&usage(&gateway, "resource=resource:docs://secret").await, "/principal"),
        ["alice"]
    );
}

#[tokio::test]
async fn a_call_is_found_once_however_far_apart_its_receipts_are() {
    let Rig { server: _server, gateway, alice } = Rig::new(Era::New).await;
    let task = alice.report(&gateway.gate("go")).await;
    // These fill more than a block of the index, and no id of theirs is as old as the task's.
    let bob = gateway.client(Era::New, "bob").await;
    for at in 0..8 {
        bob.save(&format!("{at}{}", "x".repeat(60_000))).await.text();
    }
    let since = gateway.search("order=newest").await.0[0]["time"].as_str().unwrap().to_owned();
    gateway.open("go");
    alice.fetch(&task).await.text();
    for filter in [
        "resource=document:plan",
        "principal=alice&tool=report",
        &format!("tool=report&since={since}"),
    ] {
        for paging in ["", "&order=newest&limit=1"] {
            let (rows, _) = gateway.search(&format!("rows=calls&{filter}{paging}")).await;
            let told = [column(&rows, "/method"), column(&rows, "/outcome")].concat();
            assert_eq!(told, ["tools/call", "succeeded"], "{filter}{paging}");
        }
    }
}

#[tokio::test]
async fn a_result_that_was_refused_is_withheld_and_its_link_has_no_reader() {
    let (mut mock, gateway, alice) = Mock::rig(Era::New, "").await;
    gateway
        .forbid(r#"forbid (principal, action, resource == Resource::"resource:docs://secret");"#)
        .await;
    let link =
        json!({ "content": [{ "type": "resource_link", "name": "n", "uri": "docs://secret" }] });
    let (refusal, ()) =
        tokio::join!(alice.save("notes"), async { mock.expect("tools/call").await.reply(link) });
    assert_eq!(refusal.code(), QUARANTINE);
    let who = gateway.json(&["receipts", "who", "resource:docs://secret"]).await;
    let told = ["allowed", "outcomes", "rules"].map(|name| &who["people"][0][name]);
    assert_eq!(told, [&json!(0), &json!({ "withheld": 1 }), &json!([])]);

    let Rig { server: _server, gateway, alice } = Rig::with(Era::New, &sealed_report()).await;
    let task = alice.report(&gateway.gate("go")).await;
    gateway.forbid(NO_PLAN).await;
    gateway.open("go");
    let outcome = async || gateway.search("tool=report&rows=calls").await.0[0]["outcome"].clone();
    wait("its result is withheld", async || {
        alice.about("tasks/get", &task).await;
        outcome().await == "withheld"
    })
    .await;
    gateway.ok(&["receipts", "report", "report"]).await;
    assert!(!gateway.read("report/report.html").contains("Nothing was refused"));
    gateway.forbid("").await;
    alice.fetch(&task).await.text();
    assert_eq!(outcome().await, "succeeded");
}

#[tokio::test]
async fn usage_counts_every_call_once_by_each_key_also_after_a_restart() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    gateway.forbid(NO_PLAN).await;
    let odd = gateway.member(Era::New, "globex", "=1+1").await;
    for _ in 0..3 {
        alice.echo().await.text();
        assert_eq!(alice.save("plan").await.code(), DENY);
    }
    odd.save("notes").await.text();
    for _ in 0..2 {
        for (by, names, expected) in [
            ("principal", json!(["alice", "=1+1"]), vec![[6, 3, 3, 0], [1, 1, 0, 0]]),
            ("tenant", json!(["acme", "globex"]), vec![[6, 3, 3, 0], [1, 1, 0, 0]]),
            ("agent", json!(["writer", null]), vec![[6, 3, 3, 0], [1, 1, 0, 0]]),
            ("tool", json!(["save", "echo"]), vec![[4, 1, 3, 0], [3, 3, 0, 0]]),
            ("upstream", json!(["docs"]), vec![[7, 4, 3, 0]]),
        ] {
            let rows = usage(&gateway, &format!("by={by}")).await;
            assert_eq!(
                (json!(column(&rows, &format!("/{by}"))), Vec::from_iter(rows.iter().map(counts))),
                (names, expected)
            );
        }
        assert!(gateway.stop(Signal::TERM).await);
        gateway.serve(&[]).await;
    }
    for route in ["usage", "receipts"] {
        let ask = async |more| {
            gateway.api("GET", &format!("/v1/{route}?principal=alice%20{more}"), json!({})).await.0
        };
        assert_eq!([ask("").await, ask("&exact=true").await], [400, 200]);
    }
    assert!(usage(&gateway, "until=2020-01-01T00:00:00Z").await.is_empty());
    assert_eq!(usage(&gateway, "by=day").await.iter().map(|day| counts(day)[0]).sum::<u64>(), 7);
    let csv = gateway.ok(&["receipts", "usage", "--tenant", "globex", "--csv"]).await;
    assert!(csv.lines().count() == 2 && csv.contains("\n'=1+1,globex,1,0,1,0,0,"), "{csv}");
    assert!(!gateway.search("event=revealed").await.0.is_empty());
    wait("the closed segments are indexed", async || gateway.receipt_files(".index").len() >= 2)
        .await;
}
