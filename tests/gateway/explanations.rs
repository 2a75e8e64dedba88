//! What `receipts explain` and `receipts replay` say is the whole reason, or says what it lacks.

use crate::{
    operators::{key, operators},
    support::*,
};

/// The explanation of the newest refusal.
async fn last_refusal(gateway: &Gateway, more: &[&str]) -> String {
    let refusal = gateway.receipts().into_iter().rfind(|line| line["verdict"] == "deny").unwrap();
    gateway.ok(&[&["receipts", "explain", refusal["id"].as_str().unwrap()], more].concat()).await
}

#[tokio::test]
async fn each_task_that_shares_the_recheck_which_denies_it_shows_the_denial() {
    let Rig { server: _server, gateway, alice } = Rig::new(Era::New).await;
    let gate = gateway.gate("gate");
    let tasks = [alice.report(&gate).await, alice.report(&gate).await, alice.report(&gate).await];
    gateway.forbid(NO_PLAN).await;
    for task in &tasks {
        assert_eq!(gateway.cancel_of(task).await["cause"], "denied");
        let found = until("its denial is found", async || {
            let found =
                gateway.json(&["receipts", "search", "--task", task, "--verdict", "deny"]).await;
            found.as_array().filter(|all| !all.is_empty()).cloned()
        });
        let [denial] = &*found.await else { panic!("more than one denial") };
        let why = gateway.ok(&["receipts", "explain", denial["id"].as_str().unwrap()]).await;
        assert!(why.contains("main.cedar:2 (forbid)"), "{why}");
    }
}

#[tokio::test]
async fn every_forbid_behind_a_refusal_is_shown_and_no_permit() {
    let Rig { server, gateway, alice } = Rig::new(Era::New).await;
    let on = |what: &str| format!("forbid (principal, action, resource == {what});");
    let rules = [
        on("Tool::\"save\""),
        NO_PLAN.into(),
        on("Resource::\"document:notes\""),
        on("Resource::\"document:other\""),
    ];
    gateway.forbid(&rules.join("\n")).await;
    let both = json!({ "doc": ["plan", "notes"], "text": "t" });
    assert_eq!((alice.call("save", both).await.code(), server.log.count("tools/call")), (DENY, 0));
    let why: Value = last_refusal(&gateway, &["--json"]).await.parse().unwrap();
    let lines = why["rules"].as_array().unwrap().iter().map(|rule| &rule["line"]);
    assert_eq!(Vec::from_iter(lines), [2, 3, 4]);

    gateway.set_policy(NO_PLAN).await;
    assert_eq!(alice.save("plan").await.code(), DENY);
    let why = last_refusal(&gateway, &[]).await;
    assert!(
        why.contains("No policy permits `write` on the tool.")
            && why.contains("main.cedar:1 (forbid)"),
        "{why}"
    );
}

#[tokio::test]
async fn a_flaw_is_explained_by_its_argument_and_its_limit() {
    let tools = "[upstreams.docs.tools]
        pay.facts.amount = { at = '/amount', type = 'decimal' }
        save.resources = [{ class = 'document', at = '/doc' }]
        report.resources = [{ class = 'file', at = '/doc', type = 'path' }]
        pair.resources = [{ class = 'repo', id = '{/owner}/{/name}' }]
        big.takes = [{ kind = 'cart', at = '/cart' }]
        ask.issues = [{ kind = 'cart', at = '/structuredContent/cart' }]
        echo.scopes = ['mail:send']";
    let Rig { server, gateway, alice } = Rig::with(Era::New, tools).await;
    let many = Vec::from_iter((0..10_001).map(|number| format!("d{number}")));
    for (tool, arguments, words) in [
        (
            "pay",
            json!({ "amount": 499.999999 }),
            ["`amount` must be", "at most four decimal places"],
        ),
        ("pay", json!({ "amount": 900_000_000_000_000u64 }), ["`amount`", "900,000,000,000,000"]),
        ("pay", json!({}), ["`amount`", "missing"]),
        ("save", json!({ "doc": "x".repeat(70_000) }), ["`doc`", "64 KiB"]),
        ("save", json!({ "doc": many }), ["`doc`", "10000 resources"]),
        ("save", json!({ "doc": "plan", "text": cloud_key() }), ["in the arguments", "aws"]),
        ("report", json!({ "doc": "~/notes" }), ["`doc`", "a leading `~`"]),
        ("pair", json!({ "owner": "a/b", "name": "c" }), ["`owner`, `name`", "separates"]),
        ("echo", json!({ "text": "t" }), ["lacked", "`mail:send`"]),
    ] {
        alice.call(tool, arguments).await;
        let why = last_refusal(&gateway, &[]).await;
        assert!(words.iter().all(|word| why.contains(word)), "{words:?}: {why}");
        assert!(!why.contains("499.9") && !why.contains("AKIA") && !why.contains("notes"), "{why}");
    }
    assert_eq!(server.log.count("tools/call"), 0);
    assert_eq!(alice.call("pay", json!({ "amount": 499.9999 })).await.text(), "paid 499.9999");
}

#[tokio::test]
async fn a_call_that_an_approver_denied_is_explained_by_that_denial() {
    let more = format!("tools.save.approval = true\n{}", operators(&[("dana", "approver", "")]));
    let Rig { server, gateway, alice } = Rig::with(Era::New, &more).await;
    assert!(alice.save("plan").await.is_pending());
    let request = gateway.pending().await[0]["id"].as_str().unwrap().to_owned();
    let (path, reason) =
        (format!("/v1/approvals/{request}/deny"), json!({ "reason": "no ticket" }));
    assert_eq!(gateway.api_as(&key("dana"), "POST", &path, reason).await.0, 200);
    alice.save("plan").await;
    assert_eq!(server.log.count("tools/call"), 0);
    let why = last_refusal(&gateway, &[]).await;
    assert!(
        why.contains("needed a person's approval.\nAn operator had denied")
            && why.contains(&request),
        "{why}"
    );
    assert!(
        !why.contains("a read") && !why.contains("dana") && !why.contains("no ticket"),
        "{why}"
    );
    let why = last_refusal(&gateway, &["--reveal"]).await;
    assert!(why.contains("denied_by  dana") && why.contains("no ticket"), "{why}");
}

#[tokio::test]
async fn replay_counts_apart_what_depends_on_a_fact_or_a_resource_that_was_not_recorded() {
    let tools = "mode = 'observe'\n[upstreams.docs.tools]\npay = {}\nsave = {}\n\
                 echo.facts.mood = { at = '/mood', type = 'string', optional = true }\n";
    let Rig { server: _server, gateway, alice } = Rig::with(Era::New, tools).await;
    alice.call("pay", json!({ "amount": 900 })).await.text();
    alice.save("plan").await.text();
    alice.echo().await.text();
    gateway.edit_config("pay = {}", "pay.facts.amount = { at = '/amount', type = 'long' }");
    gateway.edit_config("save = {}", "save.resources = [{ class = 'document', at = '/doc' }]");
    gateway.ok(&["reload"]).await;
    alice.call("pay", json!({ "amount": 900 })).await.text();

    let replay = async |rule: &str| {
        gateway.write("next/main.cedar", &format!("{ALLOW}\n{rule}"));
        gateway.ok(&["receipts", "replay", "--policy", "next"]).await
    };
    let when = |test: &str| format!("(principal, action, resource) when {{ {test} }};");
    let large = when("context.facts has amount && context.facts.amount > 500");
    let said = replay(&format!("forbid {large}")).await;
    assert!(
        said.contains("allow -> unknown  docs tools/call pay  (not recorded: the fact amount)"),
        "{said}"
    );
    assert!(said.contains("would change 1. For 1 more, replay cannot tell"), "{said}");
    let said = replay(&format!("@approval forbid {large}")).await;
    assert!(said.contains("would change 1. For 1 more"), "{said}");
    let said = replay(NO_PLAN).await;
    assert!(said.contains("save  (not recorded: its document resources)"), "{said}");
    assert!(said.contains("would change 0. For 1 more"), "{said}");

    // These need nothing that is missing: an optional fact that a call left out is on record as that.
    let no_pay = format!("forbid (principal, action, resource == Tool::\"pay\"); forbid {large}");
    let angry =
        format!("forbid {}", when("context.facts has mood && context.facts.mood == \"angry\""));
    for (rule, changes) in [("", 0), (&*no_pay, 2), (&*angry, 0)] {
        let said = replay(rule).await;
        assert!(said.ends_with(&format!("would change {changes}.\n")), "{rule}: {said}");
    }
}
