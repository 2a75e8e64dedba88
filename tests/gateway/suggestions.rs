//! From observing to enforcing: `policy refusals` and `policy suggest`.

use futures_util::future::join_all;
use rustix::process::Signal;

use crate::{
    operators::{key, operators},
    support::*,
};

const OBSERVE: &str = "mode = 'observe'\n";

const GIT_TOOLS: &str = r#"
[upstreams.git.tools]
git_status = { effect = "read", resources = [{ class = "repo", at = "/repo_path", type = "path" }] }
git_log = { effect = "read", resources = [{ class = "repo", at = "/repo_path", type = "path" }] }
git_branch = { effect = "read" }
git_create_branch = { effect = "write", moves = false, resources = [{ class = "repo", at = "/repo_path", type = "path" }] }
git_reset = { effect = "write", moves = false, resources = [{ class = "repo", at = "/repo_path", type = "path" }] }
"#;

/// Puts the folder `next` in place, and ends observe mode.
pub async fn enforce(gateway: &Gateway) {
    let config = gateway.read("leasegate.toml").replace(OBSERVE, "");
    let with_next = config.replace("'policies'", "'next'").replace("\"policies\"", "'next'");
    let named =
        if with_next == config { format!("policy.dir = 'next'\n{config}") } else { with_next };
    gateway.write("leasegate.toml", &named);
    let tested = gateway.ok(&["policy", "test", "next/cases.toml"]).await;
    assert!(
        tested.ends_with(" passed, 0 failed.\n") && !tested.contains("before policy"),
        "{tested}"
    );
    gateway.ok(&["reload"]).await;
}

/// The filesystem preset with the starter policy, and the git server on two repositories.
pub async fn git_and_files() -> Gateway {
    let mut gateway = Gateway::empty();
    gateway.ok(&["init", "--preset", "filesystem"]).await;
    let files = json!(as_installed("node_modules/.bin/mcp-server-filesystem", &[])).to_string();
    let shipped = r#"["npx", "-y", "@modelcontextprotocol/server-filesystem@2026.8.31""#;
    let config = gateway.read("leasegate.toml").replace(shipped, files.trim_end_matches(']'));
    let config = config.replace("stateful = false\n", &format!("stateful = false\n{OBSERVE}"));
    let git = json!([peer_path(".venv/bin/python"), "-m", "mcp_server_git"]);
    let git = format!("[upstreams.git]\ncommand = {git}\nstateful = false\n{OBSERVE}{GIT_TOOLS}");
    gateway.write("leasegate.toml", &format!("admin.listen = '127.0.0.1:0'\n{config}\n{git}"));
    for name in (0..12)
        .map(|at| format!("src/{at}.txt"))
        .chain(["hr/pay.csv", "inbox/a.txt", "handbook.md"].map(Into::into))
    {
        gateway.write(&format!("data/acme/{name}"), "text");
    }
    let script = "for name in app site; do git init -q $name && \
        git -C $name -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first; done";
    let made =
        command(&["sh", "-ec", script].map(Into::into)).current_dir(&gateway.folder).status().await;
    assert!(made.unwrap().success());
    gateway.serve(&[]).await;
    gateway
}

#[tokio::test]
async fn a_week_on_the_git_and_filesystem_servers_becomes_an_enforced_policy() {
    let gateway = git_and_files().await;
    let person = async |name: &str, group: &str| {
        gateway
            .key_for(json!({ "principal": name, "tenant": "acme", "groups": ["staff", group] }))
            .await
    };
    let developers =
        join_all(["ann", "bob", "cy", "dee"].map(|name| person(name, "developers"))).await;
    let personnel = join_all(["hal", "hanna"].map(|name| person(name, "personnel"))).await;
    let connect =
        async |upstream, key: &String| Client::connect(Era::Old, &gateway.url(upstream), key).await;
    let (files, git) = tokio::join!(
        join_all(developers[..3].iter().chain(&personnel).map(|key| connect("files", key))),
        join_all(developers[..3].iter().map(|key| connect("git", key))),
    );
    let [app, site] = ["app", "site"].map(|name| gateway.path(name).canonicalize().unwrap());
    let week = async |branch: &str| {
        let mut calls = Vec::new();
        for (at, (files, git)) in files.iter().zip(&git).enumerate() {
            let paths = (0..4).map(|file| format!("src/{}.txt", 4 * at + file));
            calls.extend(paths.map(|path| (files, "read_text_file", json!({ "path": path }))));
            calls.push((files, "directory_tree", json!({ "path": "src" })));
            calls.push((git, "git_status", json!({ "repo_path": app })));
            calls.push((git, "git_log", json!({ "repo_path": app })));
        }
        for files in &files {
            calls.push((files, "read_text_file", json!({ "path": "handbook.md" })));
        }
        calls.extend(
            files[3..].iter().map(|own| (own, "read_text_file", json!({ "path": "hr/pay.csv" }))),
        );
        calls.extend([
            (&files[3], "write_file", json!({ "path": "hr/pay.csv", "content": "more" })),
            (
                &files[0],
                "move_file",
                json!({ "source": "inbox/a.txt", "destination": "src/a.txt" }),
            ),
            (&git[0], "git_create_branch", json!({ "repo_path": app, "branch_name": branch })),
            (&git[1], "git_branch", json!({ "repo_path": site, "branch_type": "local" })),
        ]);
        for (client, tool, arguments) in calls {
            let reply = client.call(tool, arguments.clone()).await;
            assert!(
                reply.body["result"].is_object() && reply.body["result"]["isError"] != true,
                "{tool} {arguments}: {reply:?}"
            );
        }
        let moved =
            ["src/a.txt", "inbox/a.txt"].map(|name| gateway.path(&format!("data/acme/{name}")));
        std::fs::rename(&moved[0], &moved[1]).unwrap();
    };
    week("first").await;
    assert!(git[0].tools().await.contains(&"git_reset".into()));
    assert_eq!(
        git[0].call("git_show", json!({ "repo_path": app, "revision": "HEAD" })).await.code(),
        DENY
    );

    let refusals = gateway.json(&["policy", "refusals"]).await;
    let rows = refusals["refusals"].as_array().unwrap();
    assert_eq!(column(rows, "/tool"), ["move_file", "git_create_branch", "write_file"]);
    assert_eq!(column(rows, "/principal"), ["ann", "ann", "hal"]);

    let said = gateway.ok(&["policy", "suggest", "next", "--since", "7d"]).await;
    let (policy, cases) = (gateway.read("next/suggested.cedar"), gateway.read("next/cases.toml"));
    println!("{said}\n{policy}\n{cases}");
    assert!(policy.matches("\npermit").count() <= 12 && policy.contains("and gain it: dee."));
    assert!(said.contains("[upstreams.git.tools]: git_branch\n  No resource or fact is declared"));
    assert!(said.contains("[upstreams.git.tools]: git_show\n  No table matches"));
    assert!(!said.contains("DENIED") && said.contains("leasegate access --policy next"));
    for what in ["observed", "another person", "another resource", "another tool", "another tenant"]
    {
        assert!(cases.contains(&format!(": {what}\"")), "{what}");
    }

    enforce(&gateway).await;
    week("second").await;
    assert_eq!(git[0].tools().await, ["git_status", "git_log", "git_create_branch"]);
    for (client, tool, arguments) in [
        (&files[0], "read_text_file", json!({ "path": "hr/pay.csv" })),
        (&files[0], "directory_tree", json!({ "path": "." })),
        (&files[1], "move_file", json!({ "source": "inbox/a.txt", "destination": "src/a.txt" })),
        (&files[3], "read_text_file", json!({ "path": "src/1.txt" })),
        (&files[4], "write_file", json!({ "path": "hr/pay.csv", "content": "less" })),
        (&git[0], "git_status", json!({ "repo_path": site })),
        (&git[0], "git_reset", json!({ "repo_path": app })),
        (&git[1], "git_create_branch", json!({ "repo_path": app, "branch_name": "third" })),
    ] {
        assert_eq!(client.call(tool, arguments.clone()).await.code(), DENY, "{tool} {arguments}");
    }
    assert_eq!(gateway.read("data/acme/hr/pay.csv"), "more");
    let exists = |name| app.join(".git/refs/heads").join(name).exists();
    assert!(exists("second") && !exists("third") && gateway.path("data/acme/inbox/a.txt").exists());
    let mut outsider = Client::new(Era::Old, &gateway.url("git"), &personnel[0]);
    assert_eq!(outsider.initialize().await.code(), DENY);
}

#[tokio::test]
async fn tasks_links_prompts_and_resources_pass_after_a_week_with_no_policy() {
    for era in ERAS {
        let (server, mut gateway) = (Peer::server(era).await, Gateway::empty());
        let upstream = format!("[upstreams.docs]\nurl = '{}'\n{OBSERVE}{TOOLS}", server.url());
        gateway.write("leasegate.toml", &format!("admin.listen = '127.0.0.1:0'\n{upstream}"));
        gateway.serve(&[]).await;
        let alice = gateway.client(era, "al\"ice*\n\u{202e}").await;
        let report = async |doc: &str, link: &str| {
            alice.fetch(&alice.start("report", json!({ "doc": doc, "link": link })).await).await
        };
        let week = async || {
            assert!(report("pl\"an*", "doc://notes").await.mentions("doc://notes"));
            assert!(
                alice.rpc("prompts/get", json!({ "name": "greeting" })).await.mentions("text of")
            );
            assert!(
                alice
                    .rpc("resources/read", json!({ "uri": "doc://plan" }))
                    .await
                    .mentions("contents of")
            );
            for amount in [5, 40] {
                assert!(alice.call("pay", json!({ "amount": amount })).await.mentions("paid"));
            }
            alice.tools().await
        };
        assert!(week().await.contains(&"save".into()));

        let draft = gateway.json(&["policy", "suggest", "next"]).await;
        assert_eq!(
            (&draft["check"]["allowed"], &draft["gaps"]),
            (&draft["check"]["questions"], &json!([]))
        );
        assert!(draft["kept"].is_null() && draft["policy"] == gateway.read("next/suggested.cedar"));
        enforce(&gateway).await;
        let mut tools = week().await;
        tools.sort();
        assert_eq!(tools, ["pay", "report"]);
        assert_eq!(report("pl\"an*", "doc://payroll").await.code(), QUARANTINE);
        let sent = server.log.count("tools/call");
        for (method, params) in [
            ("tools/call", json!({ "name": "pay", "arguments": { "amount": 41 } })),
            ("tools/call", json!({ "name": "report", "arguments": { "doc": "pl\"ans" } })),
            ("tools/call", json!({ "name": "echo", "arguments": { "text": "a" } })),
            ("prompts/get", json!({ "name": "secret_prompt" })),
            ("resources/read", json!({ "uri": "doc://payroll" })),
        ] {
            assert_eq!(alice.rpc(method, params.clone()).await.code(), DENY, "{params}");
        }
        assert_eq!(server.log.count("tools/call"), sent);

        // What was refused under enforce is no observation.
        assert!(
            gateway
                .run(&["policy", "suggest", "again"])
                .await
                .err
                .contains("no upstream is in observe mode")
        );
        let again = gateway.json(&["policy", "suggest", "again", "--upstream", "docs"]).await;
        let policy = again["policy"].as_str().unwrap();
        assert!(
            policy.contains("amount <= 40")
                && !policy.contains("echo")
                && !policy.contains("payroll"),
            "{policy}"
        );
    }
}

#[tokio::test]
async fn nobody_gets_a_call_without_the_approval_that_it_needed() {
    let server = Peer::server(Era::New).await;
    for (scope, condition) in [
        ("principal in Group::\"finance\"", "true"),
        ("principal", "principal.scopes.contains(\"pay\")"),
    ] {
        let gateway = Gateway::before(&server.url(), &format!("{OBSERVE}{TOOLS}")).await;
        let held = format!(
            "@approval permit ({scope}, action, resource == Tool::\"pay\") when {{ {condition} }};"
        );
        gateway
            .set_policy(&format!(
                "permit (principal, action == Action::\"read\", resource);\n{held}"
            ))
            .await;
        let mut people = Vec::new();
        for (name, groups) in [
            ("a", "finance dev"),
            ("b", "finance dev"),
            ("c", "finance dev"),
            ("d", "dev"),
            ("x", "finance"),
            ("y", "finance"),
        ] {
            let key = gateway
                .key_for(json!({ "principal": name, "groups": Vec::from_iter(groups.split(' ')) }))
                .await;
            people.push(Client::new(Era::New, &gateway.url("docs"), &key));
        }
        let pay = async |who: &Client| who.call("pay", json!({ "amount": 5 })).await;
        for who in &people[..3] {
            assert!(!pay(who).await.is_pending());
        }
        gateway.ok(&["policy", "suggest", "next"]).await;
        enforce(&gateway).await;
        let sent = server.log.count("tools/call");
        assert!(pay(&people[0]).await.is_pending(), "{held}");
        assert_eq!(
            (pay(&people[3]).await.code(), server.log.count("tools/call")),
            (DENY, sent),
            "{held}"
        );
    }
}

#[tokio::test]
async fn would_be_refusals_are_grouped_and_forbids_and_approvals_outlast_the_draft() {
    let Rig { server, mut gateway, alice } =
        Rig::with(Era::New, &format!("{OBSERVE}{TOOLS}")).await;
    let held = "@approval forbid (principal, action, resource == Tool::\"pay\");";
    let hidden = "forbid (principal, action == Action::\"disclose\", resource);";
    gateway.forbid(&format!("{NO_PLAN}\n{held}\n{hidden}")).await;
    let bob = gateway.client(Era::New, "bob").await;
    for (client, doc) in
        [(&alice, "plan"), (&alice, "plan"), (&alice, "plan"), (&alice, "notes"), (&bob, "notes")]
    {
        client.save(doc).await.text();
    }
    for amount in [1, 2] {
        bob.call("pay", json!({ "amount": amount })).await.text();
    }
    bob.fetch(&bob.start("report", json!({ "doc": "notes" })).await).await.text();

    let rows = gateway.json(&["policy", "refusals"]).await["refusals"].as_array().unwrap().clone();
    let brief = |row: &Value| {
        json!(["principal", "tool", "denied", "held", "withheld", "why"].map(|own| &row[own]))
    };
    assert_eq!(
        Vec::from_iter(rows.iter().map(brief)),
        [
            json!(["alice", "save", 3, 0, 0, ["main.cedar:2 forbids it."]]),
            json!(["bob", "pay", 0, 2, 0, ["main.cedar:3 asks for approval."]]),
            json!(["bob", "report", 0, 0, 1, ["main.cedar:4 forbids it."]]),
        ]
    );
    assert!(rows[0]["first"].as_str() < rows[0]["last"].as_str());
    let table = gateway.ok(&["policy", "refusals", "--principal", "bob", "--tool", "pay"]).await;
    assert!(table.lines().count() == 2 && table.contains("asks for approval"), "{table}");
    assert!(gateway.ok(&["policy", "refusals", "--until", "2020-01-01"]).await.contains("no call"));

    assert!(gateway.stop(Signal::TERM).await);
    gateway.write("mine/own.cedar", "mine");
    for (folder, words) in [("mine", "exists already"), ("policies/next", "at once")] {
        assert!(gateway.run(&["policy", "suggest", folder]).await.err.contains(words));
    }
    assert!(
        gateway
            .run(&["policy", "suggest", "next", "--until", "2020-01-01"])
            .await
            .err
            .contains("nothing was written")
    );
    assert!(!gateway.path("next").exists() && !gateway.path("policies/next").exists());
    let said = gateway.ok(&["policy", "suggest", "next"]).await;
    assert!(said.contains("2 held for approval, 2 forbidden as before"), "{said}");
    assert!(
        said.contains("stay in kept.cedar: main.cedar:2, main.cedar:3, main.cedar:4."),
        "{said}"
    );
    assert!(!gateway.read("next/suggested.cedar").contains("document:plan"));
    gateway.serve(&[]).await;
    enforce(&gateway).await;
    let (alice, bob, sent) = (alice.at(&gateway), bob.at(&gateway), server.log.count("tools/call"));
    assert_eq!(alice.save("plan").await.code(), DENY);
    assert!(bob.call("pay", json!({ "amount": 1 })).await.is_pending());
    assert_eq!(alice.call("pay", json!({ "amount": 1 })).await.code(), DENY);
    assert_eq!(
        (alice.save("notes").await.text(), server.log.count("tools/call")),
        ("saved".into(), sent + 1)
    );
}

again_on_redis! {
    would_be_refusals_are_grouped_and_forbids_and_approvals_outlast_the_draft,
}

#[tokio::test]
async fn a_draft_covers_every_replica_or_says_which_it_lacks_and_keeps_tenants_apart() {
    let named = operators(&[("vic", "viewer", ""), ("otto", "auditor", "tenant = 'acme'")]);
    let more = format!("{OBSERVE}{TOOLS}{named}");
    let Fleet { mut one, mut two, redis: _redis, server: _server } =
        Fleet::on(Redis::start("").await, Era::New, &more).await;
    let policy = "permit (principal in Tenant::\"globex\", action, resource);
        forbid (principal, action, resource == Resource::\"document:merger\");";
    tokio::join!(one.set_policy(policy), two.set_policy(policy), one.knows_replicas(2));
    let (alice, gus) =
        (one.client(Era::New, "alice").await, one.member(Era::New, "globex", "gus").await);
    for client in [&alice, &alice.at(&two), &gus] {
        client.echo().await.text();
    }
    alice.at(&two).save("notes").await.text();
    gus.at(&two).save("merger").await.text();

    for route in ["/v1/policy/refusals", "/v1/policy/suggestion"] {
        let get = async |name, query| {
            one.api_as(&key(name), "GET", &format!("{route}?{query}"), json!({})).await
        };
        assert_eq!((get("vic", "").await.0, get("otto", "tenant=globex").await.0), (403, 403));
        let (status, own) = get("otto", "").await;
        let (all, own) = (one.api("GET", route, json!({})).await.1.to_string(), own.to_string());
        assert!(status == 200 && own.contains("alice") && own.contains("save"), "{own}");
        assert!(
            all.contains("gus")
                && ["gus", "globex", "merger"].iter().all(|name| !own.contains(name)),
            "{own}"
        );
    }
    let looks = one
        .json(&["receipts", "search", "--event", "revealed", "--operator", "otto", "--reveal"])
        .await;
    assert!(
        looks.to_string().contains("suggestion") && looks.to_string().contains("refusals"),
        "{looks}"
    );
    let echoes = one.json(&["policy", "refusals", "--tool", "echo"]).await;
    assert_eq!(column(echoes["refusals"].as_array().unwrap(), "/denied"), [2]);

    // The other tenant keeps what it has.
    one.ok(&["policy", "suggest", "next", "--tenant", "acme"]).await;
    two.stop(Signal::KILL).await;
    let lacking = one.run(&["policy", "suggest", "partial"]).await;
    assert!(lacking.ok && lacking.err.contains(&two.replica()), "{}", lacking.err);
    let partial = one.read("partial/suggested.cedar");
    assert!(
        partial.contains("Incomplete: These replicas") && !partial.contains("notes"),
        "{partial}"
    );
    enforce(&one).await;
    assert_eq!(
        (alice.save("notes").await.text(), gus.save("other").await.text()),
        ("saved".into(), "saved".into())
    );
    assert_eq!((alice.save("other").await.code(), gus.save("merger").await.code()), (DENY, DENY));

    assert!(one.stop(Signal::TERM).await);
    for file in one.receipt_files(".key") {
        std::fs::remove_file(file).unwrap();
    }
    let erased = one.run(&["policy", "suggest", "erased", "--upstream", "docs"]).await;
    assert!(erased.err.contains("have been erased, so they have no rule"), "{}", erased.err);
}
