//! Policy over tools, resources, prompts and facts, as a client meets it.

use crate::support::*;

#[tokio::test]
async fn lists_show_only_what_may_be_used_and_the_rest_is_refused() {
    for era in ERAS {
        let Rig { server, gateway, alice } =
            Rig::with(era, "tools.echo = {}\ntools.'s*' = {}").await;
        assert_eq!(alice.tools().await, ["echo", "save"]);
        gateway
            .forbid(
                r#"forbid (principal, action, resource == Tool::"save");
                   forbid (principal, action, resource == Prompt::"secret_prompt");
                   forbid (principal, action, resource == Resource::"resource:doc://payroll");"#,
            )
            .await;
        assert_eq!(alice.tools().await, ["echo"]);
        assert_eq!(alice.names("prompts/list", "prompts", "name").await, ["greeting"]);
        assert_eq!(alice.names("resources/list", "resources", "uri").await, ["doc://plan"]);
        let sent = server.log.all().len();
        for (method, params) in [
            ("tools/call", json!({ "name": "save", "arguments": {} })),
            ("tools/call", json!({ "name": "pay", "arguments": { "amount": 1 } })),
            ("prompts/get", json!({ "name": "secret_prompt" })),
            ("resources/read", json!({ "uri": "doc://payroll" })),
            ("resources/read", json!({ "uri": "DOC://payroll" })),
            (
                "completion/complete",
                json!({ "ref": { "type": "ref/prompt", "name": "secret_prompt" } }),
            ),
        ] {
            assert_eq!(alice.rpc(method, params.clone()).await.code(), DENY, "{params}");
        }
        assert_eq!(server.log.all().len(), sent);
        assert!(
            alice
                .rpc("resources/read", json!({ "uri": "DOC://plan" }))
                .await
                .mentions("contents of plan")
        );
        assert!(
            alice
                .rpc("prompts/get", json!({ "name": "greeting" }))
                .await
                .mentions("text of greeting")
        );
    }
}

#[tokio::test]
async fn facts_reach_policy_and_a_mistyped_one_is_never_an_allow() {
    let Rig { server, gateway, alice } = Rig::new(Era::New).await;
    gateway.forbid("forbid (principal, action, resource) when { context.facts has amount && context.facts.amount > 100 };").await;
    assert!(alice.tools().await.contains(&"pay".into()));
    for arguments in [
        json!({ "amount": 101 }),
        json!({ "amount": "101" }),
        json!({ "amount": 100.5 }),
        json!({}),
    ] {
        assert_eq!(alice.call("pay", arguments).await.code(), DENY);
    }
    assert_eq!(alice.call("pay", json!({ "amount": 1, "Amount": 101 })).await.status, 400);
    assert_eq!(server.log.count("tools/call"), 0);
    assert_eq!(alice.call("pay", json!({ "amount": 100 })).await.text(), "paid 100");
}

#[tokio::test]
async fn an_answer_is_withheld_if_permission_ended_while_the_call_ran() {
    for era in ERAS {
        let Rig { server: _server, gateway, alice } =
            Rig::with(era, "tools.hold.work = 'sealed'").await;
        for (gate, forbid) in
            [("first", ""), ("second", r#"forbid (principal, action, resource == Tool::"hold");"#)]
        {
            let call = alice.hold(&gateway.gate(gate)).await;
            gateway.forbid(forbid).await;
            gateway.open(gate);
            let reply = call.finish().await;
            assert_eq!(reply.mentions("held result"), forbid.is_empty());
            assert!(
                forbid.is_empty()
                    || (reply.code() == QUARANTINE && reply.data()["forwarded"] == "yes")
            );
        }
    }
}

#[tokio::test]
async fn a_bad_edit_keeps_the_old_policy_and_says_why() {
    let Rig { server: _server, gateway, alice } = Rig::new(Era::New).await;
    gateway.forbid(NO_PLAN).await;
    gateway.write(
        "policies/main.cedar",
        "\npermit (principal, action, resource) when { principal.nmae == 1 };",
    );
    wait("it complains", async || gateway.read("log").contains("main.cedar:2")).await;
    assert_eq!(
        (alice.save("plan").await.code(), alice.save("notes").await.text()),
        (DENY, "saved".into())
    );
    gateway.set_policy(ALLOW).await;
    assert_eq!(alice.save("plan").await.text(), "saved");
}

#[tokio::test]
async fn cache_hints_are_private_and_no_longer_than_the_lease() {
    let Rig { server, gateway: _gateway, alice } = Rig::new(Era::New).await;
    for (method, params) in [
        ("tools/list", json!({})),
        ("server/discover", json!({})),
        ("resources/read", json!({ "uri": "doc://plan" })),
    ] {
        let direct =
            Client::new(Era::New, &server.url(), "").rpc(method, params.clone()).await.result();
        assert_eq!(
            (&direct["cacheScope"], &direct["ttlMs"]),
            (&json!("public"), &json!(3_600_000))
        );
        let reply = alice.rpc(method, params).await;
        assert_eq!(
            (&reply.result()["cacheScope"], reply.header("cache-control")),
            (&json!("private"), "no-store")
        );
        assert!((1..=30_000).contains(&reply.result()["ttlMs"].as_u64().unwrap()));
    }
}

#[tokio::test]
async fn annotations_count_only_when_trusted() {
    for (config, listed) in [("", vec![]), ("trust_annotations = true", vec!["echo"])] {
        let Rig { server, gateway, alice } = Rig::with(Era::New, config).await;
        gateway.set_policy(r#"permit (principal, action == Action::"read", resource);"#).await;
        assert_eq!(alice.tools().await, listed);
        assert_eq!(
            (alice.echo().await.mentions("hello"), server.log.count("tools/call")),
            (!listed.is_empty(), listed.len())
        );
    }
}

#[tokio::test]
async fn reads_use_the_lease_and_writes_and_fresh_tools_do_not() {
    let tools = "tools.echo.effect = 'read'\ntools.save = {}\ntools.big = { effect = 'read', fresh = true }";
    let Rig { server: _server, gateway, alice } = Rig::with(Era::New, tools).await;
    for _ in 0..2 {
        alice.save("plan").await.result();
        alice.call("big", json!({ "bytes": 1 })).await.result();
        alice.echo().await.result();
    }
    let leased = |tool: &str| -> Vec<_> {
        gateway
            .receipts()
            .iter()
            .filter(|r| r["tool"] == tool)
            .map(|r| r["facts"]["leased"] == true)
            .collect()
    };
    wait("the receipts are written", async || leased("echo").len() == 2).await;
    assert_eq!((leased("echo"), leased("save")), (vec![false, true], vec![false, false]));
    assert!(leased("big").len() >= 2 && !leased("big").contains(&true));
}
