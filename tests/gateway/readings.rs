//! What policy saw is what the server acts on, or the call is refused.

use std::{fs, os::unix::fs::symlink};

use proptest::{
    prelude::*,
    sample::select,
    strategy::ValueTree,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::support::*;

const UUID: &str = "0a1b2c3d-0000-4000-8000-00000000abcd";
const LENIENT_TOOLS: &str = r#"
[upstreams.docs.tools]
"*" = { effect = "read", resources = [{ class = "document", at = "/docs", optional = true }] }
save.resources = [{ class = "file", at = "/path", type = "path" }]
mail.facts = { to = { at = "/to", type = "strings" }, body = { at = "/body", type = "string" } }
batch.resources = [{ class = "document", at = "/request/id" }]
nested.resources = [{ class = "document", at = "/request/id" }, { class = "document", at = "/request/code" }]
[upstreams.docs.tools.pay.facts]
account = { at = "/account", type = "string", optional = true }
branch = { at = "/branch", type = "string", optional = true }
stage = { at = "/stage", type = "string", optional = true }
force = { at = "/force", type = "string", optional = true }
payees = { at = "/payees", type = "strings", optional = true }
"#;
const FILE_TOOLS: &str = r#"
[upstreams.docs.tools]
"read_*" = { effect = "read", resources = [{ class = "file", at = "/path", type = "path" }] }
search_files = { effect = "read", resources = [{ class = "file", at = "/path", type = "path", deep = true }] }
write_file.resources = [{ class = "file", at = "/path", type = "path" }]
move_file.resources = [
  { class = "file", at = "/source", type = "path" },
  { class = "file", at = "/destination", type = "path" },
]
"#;

/// Forbids `resource` to all but `root`.
fn forbid(resource: &str) -> String {
    format!(
        r#"forbid (principal, action, resource in Resource::"{resource}") unless {{ principal.name == "root" }};"#
    )
}

async fn lenient(file: &str) -> (Gateway, Client, Client) {
    let line = json!(program(file, &[]));
    let mut gateway =
        Gateway::configured(&format!("[upstreams.docs]\ncommand = {line}\n{LENIENT_TOOLS}"));
    let names = ["payroll", "70", "9007199254740992", UUID];
    gateway.write(
        "policies/forbid.cedar",
        &names.map(|id| forbid(&format!("document:{id}"))).concat(),
    );
    gateway.serve(&[]).await;
    let clients = tokio::join!(gateway.client(Era::Old, "alice"), gateway.client(Era::Old, "root"));
    (gateway, clients.0, clients.1)
}

/// The filesystem server, and the real path of its folder.
async fn files(tools: &str) -> (Gateway, String) {
    let line = json!(program("node_modules/.bin/mcp-server-filesystem", &["data"]));
    let mut gateway = Gateway::configured(&format!(
        "[upstreams.docs]\ncommand = {line}\nroots = ['data']\n{tools}"
    ));
    gateway.write("data/team/hr/Kept.txt", "salaries");
    gateway.write("data/open/menu.txt", "soup");
    gateway.serve(&[]).await;
    let data = gateway.path("data").canonicalize().unwrap().display().to_string();
    (gateway, data)
}

fn samples<T: std::fmt::Debug>(strategy: impl Strategy<Value = T>, count: usize) -> Vec<T> {
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() });
    (0..count).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect()
}

#[tokio::test]
async fn a_list_sent_as_text_is_decided_as_a_list_too() {
    let (gateway, alice, root) = lenient("servers/lenient.py").await;
    let many = async |who: &Client, text: &str| who.call("many", json!({ "docs": text })).await;
    assert_eq!(many(&root, r#"["payroll"]"#).await.text(), "<payroll>");
    assert_eq!(many(&alice, r#"["payroll"]"#).await.code(), DENY);
    assert_eq!(many(&alice, r#"["plan"]"#).await.text(), "<plan>");

    gateway.forbid(r#"forbid (principal, action, resource) when { context.facts has to && context.facts.to.contains("press") };"#).await;
    let mail = async |to: Value| alice.call("mail", json!({ "to": to, "body": "[1]" })).await;
    assert_eq!(mail(json!(r#"["press"]"#)).await.code(), DENY);
    assert_eq!(mail(json!(["team"])).await.text(), "<team> <[1]>");
    gateway.ok(&["receipts", "replay"]).await;
}

#[tokio::test]
async fn no_spelling_of_a_forbidden_id_that_an_sdk_accepts_is_allowed() {
    let pad = || select(&["", "", "", " ", "\n", "\u{a0}", "\u{feff}"][..]);
    let padded = |texts: Vec<String>| {
        (pad(), select(texts), pad()).prop_map(|(a, text, b)| format!("{a}{text}{b}"))
    };
    let owned = |texts: &[&str]| Vec::from_iter(texts.iter().map(|text| text.to_string()));
    let name = || padded(owned(&["payroll", "payroll", ""]));
    let list = || prop::collection::vec(prop_oneof![name(), Just("plan".into())], 0..3);
    let as_text = (pad(), list(), select(&["p", "\\u0070"][..]))
        .prop_map(|(pad, list, p)| format!("{pad}{}", json!(list)).replace('p', p));
    let names = prop_oneof![
        name().prop_map(Value::from),
        list().prop_map(Value::from),
        as_text.prop_map(Value::from),
        padded(owned(&["null", "[]", "\"payroll\""])).prop_map(Value::from),
        Just(Value::Null),
    ];
    let numbers =
        ["70", "070", "+70", "70.0", "7e1", "7_0", "0x46", "0o106", "[70]", "9007199254740993"];
    let numbers = prop_oneof![
        4 => padded(owned(&numbers)).prop_map(Value::from),
        1 => select(vec![json!(70), json!(70.0), json!([70]), json!(["070"]), json!(9007199254740993u64)]),
    ];
    let uuids = [
        UUID.to_uppercase(),
        UUID.replace('-', ""),
        format!("urn:uuid:{UUID}"),
        format!("{{{UUID}}}"),
    ];
    let calls = prop_oneof![
        4 => (select(&["many", "some", "one"][..]), names),
        3 => (Just("numbered"), numbers),
        1 => (Just("unique"), padded(uuids.into()).prop_map(Value::from)),
    ];
    let calls = samples(calls, 250);

    for file in ["servers/lenient.py", "servers/lenient.ts"] {
        let (_gateway, alice, root) = lenient(file).await;
        let leaks = |reply: Reply| {
            ["payroll", "70", "9007199254740992", UUID]
                .iter()
                .any(|id| reply.mentions(&format!("<{id}>")))
        };
        let mut accepted = 0;
        for (tool, docs) in &calls {
            let arguments = json!({ "docs": docs });
            accepted += usize::from(leaks(root.call(tool, arguments.clone()).await));
            assert!(!leaks(alice.call(tool, arguments).await), "{file}: {tool} {docs}");
        }
        assert!(accepted > 50, "{file} accepted only {accepted}");
        assert_eq!(alice.call("numbered", json!({ "docs": "071" })).await.text(), "<71>");
        // A text is no number.
        assert_eq!(alice.call("one", json!({ "docs": "070" })).await.text(), "<070>");
    }
}

#[tokio::test]
async fn no_spelling_of_a_forbidden_path_that_the_filesystem_server_accepts_is_allowed() {
    let (gateway, data) = files(FILE_TOOLS).await;
    symlink("../team/hr", format!("{data}/open/link")).unwrap();
    gateway.forbid(&forbid(&format!("file:{data}/team/hr"))).await;
    let (alice, root) =
        tokio::join!(gateway.client(Era::Old, "alice"), gateway.client(Era::Old, "root"));
    let path = (
        select(vec![
            String::new(),
            "./".into(),
            format!("{data}/"),
            format!("/{data}/../data/"),
            " ".into(),
        ]),
        select(
            &[
                "team/hr",
                "team//hr/.",
                "open/link",
                "open/../team/hr",
                "open/link/../link",
                "team\\hr",
                "team/%68r",
            ][..],
        ),
        select(
            &[
                "/Kept.txt",
                "//Kept.txt",
                "/\u{212a}ept.txt",
                "/none/../Kept.txt",
                "/Kept.txt/",
                "/Kept.txt ",
                "/Kept.txt'",
            ][..],
        ),
    );
    let calls = (path, 0..4).prop_map(|((start, folder, file), way)| {
        let path = format!("{start}{folder}{file}");
        match way {
            0 => ("read_multiple_files", json!({ "path": "open/menu.txt", "paths": [path] })),
            1 => ("read_file", json!({ "path": path })),
            _ => ("read_text_file", json!({ "path": path })),
        }
    });
    let mut accepted = 0;
    for (tool, arguments) in samples(calls, 150) {
        accepted += usize::from(root.call(tool, arguments.clone()).await.mentions("salaries"));
        assert!(!alice.call(tool, arguments.clone()).await.mentions("salaries"), "{arguments}");
    }
    assert!(accepted > 30, "only {accepted} were accepted");
}

#[tokio::test]
async fn a_uri_is_decided_as_the_server_decodes_it() {
    let (gateway, alice, root) = lenient("servers/lenient.py").await;
    let pattern = r#"forbid (principal == User::"leasegate#alice", action, resource is Resource) when { resource.id like "doc://hr/*" };"#;
    let named =
        ["payroll", "ann@hr", "bob%40hr"].map(|name| forbid(&format!("resource:doc://{name}")));
    gateway.forbid(&(named.concat() + pattern)).await;
    let read = async |who: &Client, name: &str| {
        who.rpc("resources/read", json!({ "uri": format!("doc://{name}") })).await
    };
    for (spelling, name) in [
        ("pay%72oll", "payroll"),
        ("ann%40hr", "ann@hr"),
        ("bob@hr", "bob@hr"),
        ("hr%2fpay", "hr/pay"),
    ] {
        assert!(read(&root, spelling).await.mentions(&format!("<{name}>")), "{spelling}");
        assert_eq!(read(&alice, spelling).await.code(), DENY, "{spelling}");
    }
    // fastmcp drops both before it looks a resource up.
    for spelling in ["payroll?a=1", "payroll#a"] {
        assert_eq!(read(&alice, spelling).await.code(), DENY, "{spelling}");
    }
    assert!(read(&alice, "pl%61n").await.mentions("<plan>"));
    gateway.ok(&["receipts", "replay"]).await;
}

#[tokio::test]
async fn a_call_on_a_whole_class_is_denied_to_whoever_is_forbidden_a_member() {
    let (gateway, alice, root) = lenient("servers/lenient.ts").await;
    let all = async |who: &Client, docs: Value| who.call("one", json!({ "docs": docs })).await;
    assert_eq!(alice.call("one", json!({})).await.code(), DENY);
    assert_eq!(all(&root, json!("")).await.text(), "<plan> <payroll>");

    let ledger = r#"[{ "uid": { "type": "Resource", "id": "document:payroll" }, "parents": [{ "type": "Collection", "id": "ledgers" }] }]"#;
    gateway.write("policies/entities.json", ledger);
    gateway
        .write("policies/forbid.cedar", r#"forbid (principal, action, resource == Tool::"none");"#);
    let when =
        |test: &str| format!("{ALLOW} forbid (principal, action, resource) when {{ {test} }};");
    let permit = "permit (principal, action, resource)";
    for (policy, allowed) in [
        (when(r#"resource == Class::"document""#), false),
        (when(r#"resource in Collection::"ledgers""#), false),
        (when(r#"resource is Resource && resource.id like "pay*""#), false),
        (when(r#"resource is Resource && ["payroll"].contains(resource.id)"#), false),
        (when(r#"resource is Resource && resource.id != "plan""#), false),
        (format!(r#"{permit} unless {{ resource == Resource::"document:payroll" }};"#), false),
        (when(r#"resource is Resource && resource.id like "/srv/hr/*""#), true),
        (when(r#"resource is Resource && resource.id == "s3://payroll""#), false),
        (
            when(
                r#"resource is Resource && resource.class == "document" && resource.id like "/hr/*""#,
            ),
            false,
        ),
        (
            when(r#"resource is Resource && resource.class == "file" && resource.id like "/hr/*""#),
            true,
        ),
        (when("resource is Resource && resource.id == principal.name"), false),
        (when("resource is Resource && principal.groups.contains(resource.id)"), true),
        (when(r#"resource == Resource::"other:payroll""#), true),
        (format!(r#"{permit} unless {{ resource is Resource && resource.id != "plan" }};"#), true),
    ] {
        gateway.set_policy(&policy).await;
        for docs in [json!(""), Value::Null] {
            let reply = alice
                .call("one", if docs.is_null() { json!({}) } else { json!({ "docs": docs }) })
                .await;
            assert_eq!(reply.mentions("<payroll>"), allowed, "{policy}");
        }
        assert_eq!(all(&alice, json!("plan")).await.text(), "<plan>");
    }
    gateway.ok(&["receipts", "replay"]).await;
}

#[tokio::test]
async fn an_argument_that_the_tool_lacks_is_no_decoy() {
    let (gateway, data) = files(FILE_TOOLS).await;
    gateway.forbid(&forbid(&format!("file:{data}/team/hr"))).await;
    // This client never lists the tools.
    let alice = gateway.client(Era::Old, "alice").await;
    let decoy = json!({ "path": "open/menu.txt", "paths": ["team/hr/Kept.txt"] });
    for _ in 0..2 {
        assert_eq!(alice.call("read_multiple_files", decoy.clone()).await.code(), DENY);
    }
    assert_eq!(alice.call("read_text_file", decoy).await.text(), "soup");
}

#[tokio::test]
async fn the_gateway_lists_once_and_only_for_a_call_that_may_pass() {
    for era in ERAS {
        let Rig { server, gateway, alice } = Rig::new(era).await;
        gateway.forbid(NO_PLAN).await;
        alice.echo().await.result();
        assert_eq!((alice.save("plan").await.code(), server.log.count("tools/list")), (DENY, 0));
        let saves = futures_util::future::join_all((0..4).map(|_| alice.save("notes"))).await;
        assert!(saves.iter().all(|reply| reply.text() == "saved"));
        let lists = server.log.count("tools/list");
        assert_eq!(alice.save("notes").await.text(), "saved");
        assert!(lists > 0 && server.log.count("tools/list") == lists);
    }
}

#[tokio::test]
async fn a_call_waits_for_its_schema_and_only_a_closed_one_hides_an_argument() {
    let tables = "tools.'*'.resources = [{ class = 'document', at = '/doc' }]";
    let (mut mock, _gateway, alice) = Mock::rig(Era::New, tables).await;
    let call = |tool| alice.call(tool, json!({ "doc": "plan" }));
    let failed = mock.during(call("closed"), |asked| asked.respond(500, &[], "")).await;
    assert_eq!((failed.code(), &failed.data()["forwarded"]), (UPSTREAM, &json!("no")));

    let tool = |name, schema| json!({ "name": name, "inputSchema": schema });
    let serve = async {
        let first = tool("open", json!({ "properties": {}, "additionalProperties": true }));
        mock.expect("tools/list").await.reply(json!({ "tools": [first], "nextCursor": "2" }));
        let rest = [
            tool("closed", json!({ "properties": { "docs": {} } })),
            tool("composed", json!({ "properties": {}, "anyOf": [{}] })),
        ];
        mock.expect("tools/list").await.reply(json!({ "tools": rest }));
    };
    assert_eq!(tokio::join!(call("closed"), serve).0.code(), DENY);
    for tool in ["open", "composed", "unlisted"] {
        let serve = async {
            if tool == "unlisted" {
                mock.expect("tools/list").await.reply(json!({ "tools": [] }));
            }
            mock.expect("tools/call").await.reply(text_result("done"));
        };
        assert_eq!(tokio::join!(call(tool), serve).0.text(), "done");
    }

    // A tool that works though it is not listed costs no list for a while. One that fails does.
    let again = mock.during(call("unlisted"), |asked| asked.reply(text_result("done")));
    assert_eq!(again.await.text(), "done");
    for _ in 0..2 {
        let serve = async {
            mock.expect("tools/list").await.reply(json!({ "tools": [] }));
            mock.expect("tools/call").await.reply(json!({ "content": [], "isError": true }));
        };
        tokio::join!(call("future"), serve).0.result();
    }
}

#[tokio::test]
async fn a_header_is_held_against_the_argument_that_the_schema_names() {
    let (mut mock, _gateway, alice) = Mock::rig(Era::New, "").await;
    let call = async |header: &str| {
        let arguments = json!({ "zone": "eu", "region": "us" });
        let message = alice.message("tools/call", json!({ "name": "run", "arguments": arguments }));
        Stream::of(alice.post(&message).header("mcp-param-region", header)).await.finish().await
    };
    let schema = json!({ "properties": { "zone": { "x-mcp-header": "Region" }, "region": {} } });
    let list =
        |asked: Asked| asked.reply(json!({ "tools": [{ "name": "run", "inputSchema": schema }] }));
    assert_eq!(mock.during(call("us"), list).await.status, 400);
    assert_eq!(
        mock.during(call("eu"), |asked| asked.reply(text_result("ran"))).await.text(),
        "ran"
    );
}

#[tokio::test]
async fn what_is_forbidden_cannot_be_moved_out_from_under_its_rule() {
    let (gateway, data) = files(FILE_TOOLS).await;
    let alice = gateway.client(Era::Old, "alice").await;
    let shift = async |from: &str, to: &str| {
        alice.call("move_file", json!({ "source": from, "destination": to })).await
    };
    let like =
        |pattern: &str| format!(r#"resource is Resource) when {{ resource.id like "{pattern}" }}"#);
    for (action, resource) in [
        ("action", format!(r#"resource == Resource::"file:{data}/team/hr/Kept.txt")"#)),
        ("action", format!(r#"resource in Resource::"file:{data}/team/hr/")"#)),
        (r#"action == Action::"read""#, format!(r#"resource in Resource::"file:{data}/team/hr")"#)),
        ("action", like(&format!("{data}/team/hr/*"))),
        ("action", like("*/team/hr/*.txt")),
    ] {
        let unrelated = format!("forbid (principal, action, {};", like("*/.env"));
        gateway.forbid(&format!("forbid (principal, {action}, {resource}; {unrelated}")).await;
        for source in ["team", "team/hr", "team/hr/Kept.txt"] {
            assert_eq!(shift(source, "open/moved").await.code(), DENY, "{source} {resource}");
        }
        let search = alice.call("search_files", json!({ "path": "team", "pattern": "**" })).await;
        assert_eq!(search.code(), DENY);
        assert!(fs::exists(format!("{data}/team/hr/Kept.txt")).unwrap());
        for reply in [
            shift("open", "shut").await,
            shift("shut", "open").await,
            alice.call("write_file", json!({ "path": "team/notes.txt", "content": "" })).await,
        ] {
            assert!(reply.mentions("Successfully"), "{resource}: {}", reply.body);
        }
    }

    // Nor can a folder be put where its files may not be written.
    gateway.forbid(&forbid(&format!("file:{data}/site/menu.txt"))).await;
    assert_eq!(shift("open", "site").await.code(), DENY);
    assert!(shift("team", "crew").await.mentions("Successfully"));
    gateway.ok(&["receipts", "replay"]).await;
}

#[tokio::test]
async fn a_tool_that_moves_nothing_may_be_given_a_folder_above_a_forbidden_one() {
    for moves in [true, false] {
        let table = format!(
            "tools.create_directory = {{ moves = {moves}, resources = [{{ class = 'file', at = '/path', type = 'path' }}] }}"
        );
        let (gateway, data) = files(&table).await;
        gateway.forbid(&forbid(&format!("file:{data}/team/hr"))).await;
        let alice = gateway.client(Era::Old, "alice").await;
        let reply = alice.call("create_directory", json!({ "path": "team" })).await;
        assert_eq!(reply.mentions("Successfully"), !moves);
    }
}

#[tokio::test]
async fn a_typed_path_never_leads_to_the_gateways_own_files() {
    let tables =
        "tools.save.resources = [{ class = 'file', at = '/doc', type = 'path', local = true }]";
    let Rig { server, gateway, alice } = Rig::with(Era::New, tables).await;
    symlink(".leasegate", gateway.path("link")).unwrap();
    for path in [".leasegate/admin-token", "link/secret", "leasegate.toml", "policies/z.cedar", "."]
    {
        assert_eq!(alice.save(path).await.code(), DENY, "{path}");
    }
    assert_eq!(server.log.count("tools/call"), 0);
    assert_eq!(alice.save("policies.txt").await.text(), "saved");
}

#[tokio::test]
async fn an_engine_gets_a_number_exactly_or_not_at_all() {
    let (cerbos, server) = tokio::join!(
        Cerbos::with_tool_rule(
            "!has(R.attr.facts) || !(R.attr.facts.amount > 500 && R.attr.facts.amount < 1e15)"
        ),
        Peer::server(Era::New)
    );
    for (kind, refused, allowed) in [
        ("decimal", vec!["9999", "500.0001", "-899999999999999.0001"], vec!["500", "499.99"]),
        ("long", vec!["501", "9007199254740993"], vec!["500", "9007199254740992"]),
    ] {
        let config = format!(
            "tools.pay.facts.amount = {{ at = '/amount', type = '{kind}' }}\n[policy.authzen]\nurl = '{}'\ngroups_as = 'cerbos.roles'",
            cerbos.base
        );
        let gateway = Gateway::before(&server.url(), &config).await;
        let key = gateway.key_for(json!({ "principal": "alice", "groups": ["staff"] })).await;
        let alice = Client::new(Era::New, &gateway.url("docs"), &key);
        for amount in refused.iter().chain(&allowed) {
            let call = alice
                .message("tools/call", json!({ "name": "pay", "arguments": { "amount": "?" } }));
            let request = alice.post(&call).body(call.to_string().replace("\"?\"", amount));
            let reply = Stream::of(request).await.finish().await;
            assert_eq!(
                reply.mentions("paid"),
                allowed.contains(amount),
                "{amount}: {}",
                reply.body
            );
        }
    }
}

#[tokio::test]
async fn an_argument_that_the_schema_lacks_is_decided_as_sent_and_as_absent() {
    let tables = "[upstreams.docs.tools.run]
        facts.force = { at = '/force', type = 'bool', optional = true }
        resources = [{ class = 'document', at = '/doc', optional = true }]";
    let (mut mock, gateway, alice) = Mock::rig(Era::New, tables).await;
    let tools =
        json!({ "tools": [{ "name": "run", "inputSchema": { "properties": { "q": {} } } }] });
    mock.during(alice.rpc("tools/list", json!({})), |asked| asked.reply(tools)).await.result();
    let run = |force: bool, doc: &str| alice.call("run", json!({ "force": force, "doc": doc }));
    let when = |test: &str| format!("forbid (principal, action, resource) when {{ {test} }};");
    let plan = r#"permit (principal, action, resource) unless { resource is Resource && resource.id != "plan" };"#;
    gateway.set_policy(&(when("context.facts has force && context.facts.force") + plan)).await;
    assert_eq!((run(true, "plan").await.code(), run(false, "docs").await.code()), (DENY, DENY));
    assert!(mock.is_idle());
    let ran = mock.during(run(false, "plan"), |asked| asked.reply(text_result("ran"))).await;
    assert_eq!(ran.text(), "ran");
    gateway.forbid(&when("!(context.facts has force)")).await;
    assert_eq!(run(false, "plan").await.code(), DENY);
    gateway.ok(&["receipts", "replay"]).await;
}

#[tokio::test]
async fn a_fact_a_nested_id_and_a_uri_are_decided_as_a_validator_reads_them() {
    let (gateway, alice, root) = lenient("servers/lenient.py").await;
    let tests = [
        format!(r#"context.facts has account && context.facts.account == "{UUID}""#),
        r#"context.facts has branch && context.facts.branch == "7""#.into(),
        r#"context.facts has stage && context.facts.stage == "prod""#.into(),
        r#"context.facts has force && context.facts.force == "true""#.into(),
        r#"context.facts has payees && context.facts.payees.contains("7")"#.into(),
        r#"resource == Resource::"resource:user://7""#.into(),
        format!(r#"resource is Resource && resource.id like "order://all/{UUID}/*""#),
    ];
    let tests = tests.map(|test| format!("({test})")).join(" || ");
    gateway
        .forbid(&format!(
            r#"forbid (principal == User::"leasegate#alice", action, resource) when {{ {tests} }};"#
        ))
        .await;
    let (upper, other) = (UUID.to_uppercase(), UUID.to_uppercase().replace('D', "E"));
    let request = |id: &str| json!({ "id": id, "code": "070" });
    for (tool, name, spelling, meant, harmless) in [
        ("nested", "request", request(&upper), UUID, request(&other)),
        ("pay", "account", json!(upper), UUID, json!(other)),
        ("pay", "branch", json!("07"), "7", json!("08")),
        ("pay", "stage", json!("prod "), "prod", json!("test ")),
        ("pay", "force", json!("Yes"), "True", json!("No")),
        ("pay", "payees", json!([" 8", "7.0"]), "7", json!([" 8", "9.0"])),
    ] {
        let arguments = json!({ name: spelling });
        assert!(root.call(tool, arguments.clone()).await.mentions(&format!("<{meant}>")), "{name}");
        assert_eq!(alice.call(tool, arguments).await.code(), DENY, "{name}");
        assert!(
            alice.call(tool, json!({ name: harmless })).await.text().starts_with('<'),
            "{name}"
        );
    }
    let read =
        async |who: &Client, uri: &str| who.rpc("resources/read", json!({ "uri": uri })).await;
    let order = |key: &str| format!("order://all/{key}/lines");
    let users = ["07", "7.0", "+7", "0_7", "%207"].map(|number| (format!("user://{number}"), "7"));
    let orders = [upper.clone(), upper.replace('-', "")].map(|key| (order(&key), UUID));
    for (uri, meant) in users.into_iter().chain(orders) {
        assert!(read(&root, &uri).await.mentions(&format!("<{meant}>")), "{uri}");
        assert_eq!(read(&alice, &uri).await.code(), DENY, "{uri}");
    }
    assert!(read(&alice, "user://070").await.mentions("<70>"));
    assert!(read(&alice, &order(&other)).await.mentions(&other.to_lowercase()));
    gateway.ok(&["receipts", "replay"]).await;
}

#[tokio::test]
async fn a_publisher_needs_no_read_for_its_tools_schema() {
    let tables =
        "tools.post = { effect = 'publish', resources = [{ class = 'channel', at = '/to' }] }";
    let (mut mock, gateway, alice) = Mock::rig(Era::New, tables).await;
    let policy = r#"permit (principal, action == Action::"publish", resource) unless { resource == Resource::"channel:press" };"#;
    gateway.set_policy(policy).await;
    assert_eq!(alice.call("post", json!({ "to": "press" })).await.code(), DENY);
    assert!(mock.is_idle());
    let serve = async {
        mock.expect("tools/list").await.reply(json!({ "tools": [] }));
        mock.expect("tools/call").await.reply(text_result("posted"));
    };
    assert_eq!(tokio::join!(alice.call("post", json!({ "to": "team" })), serve).0.text(), "posted");
}

#[tokio::test]
async fn a_class_of_many_filed_members_is_decided_in_time_and_its_odd_one_counts() {
    let Rig { server: _server, gateway, alice } =
        Rig::with(Era::New, "tools.save.resources = [{ class = 'document' }]").await;
    let entity = |n| {
        let parent = if n == 9_000 { "ledgers".into() } else { format!("c{n}") };
        json!({ "uid": { "type": "Resource", "id": format!("document:{n}") }, "parents": [{ "type": "Collection", "id": parent }] })
    };
    gateway.write("policies/entities.json", &Value::from_iter((0..10_000).map(entity)).to_string());
    // Each load takes a debug build seconds of a core.
    let loaded = async |count| {
        let loads = || gateway.read("log").matches("policy reloaded").count();
        within(5 * PATIENCE, "it is loaded", async || (loads() >= count).then_some(())).await;
    };
    loaded(1).await;
    assert_eq!(alice.save("any").await.text(), "saved");
    let forbid = r#"forbid (principal, action, resource in Collection::"ledgers");"#;
    gateway.write("policies/main.cedar", &format!("{ALLOW}\n{forbid}"));
    loaded(2).await;
    assert!(!gateway.read("log").contains("not reloaded"));
    assert_eq!(alice.save("any").await.code(), DENY);
}

fn forbid_like(pattern: &str) -> String {
    format!(
        r#"forbid (principal, action, resource is Resource) when {{ resource.id like "{pattern}" }};"#
    )
}

#[tokio::test]
async fn a_folder_is_moved_or_searched_unless_that_frees_what_a_pattern_matches() {
    let (gateway, data) = files(FILE_TOOLS).await;
    for file in [
        "hr/2024/pay.csv",
        "hr/2023/notes.txt",
        "projects/a/secrets/key",
        "projects/b/main.c",
        "app/.env",
        "keys/old/a.key",
    ] {
        gateway.write(&format!("data/{file}"), "kept");
    }
    let patterns = ["hr/*.csv", "projects/*/secrets/*", "*.pem"]
        .map(|own| forbid_like(&format!("{data}/{own}")));
    let both = format!(
        r#"forbid (principal, action, resource is Resource in Resource::"file:{data}/keys") when {{ resource.id like "*.key" }};"#
    );
    gateway.forbid(&(patterns.concat() + &forbid_like("*/.env") + &both)).await;
    let alice = gateway.client(Era::Old, "alice").await;
    for (path, allowed) in
        [("projects/a", false), ("app", false), ("projects/b", true), ("open", true)]
    {
        let reply = alice.call("search_files", json!({ "path": path, "pattern": "**" })).await;
        assert_eq!(reply.body["error"]["code"] != DENY, allowed, "{path}");
    }
    for (from, to, allowed) in [
        ("hr/2024", "out", false),
        ("projects/a", "out", false),
        ("keys/old", "out", false),
        ("hr/2024", "hr/last", true),
        ("projects/a", "projects/c", true),
        ("hr/2023", "notes", true),
        ("projects/b", "b", true),
        ("app", "open/app", true),
    ] {
        let reply = alice.call("move_file", json!({ "source": from, "destination": to })).await;
        let is_moved = fs::exists(format!("{data}/{to}")).unwrap();
        assert_eq!(
            (is_moved, reply.body["error"]["code"] != DENY),
            (allowed, allowed),
            "{from} {to}"
        );
    }
    gateway.forbid(&forbid_like(&format!("{data}/*.pem"))).await;
    assert!(
        alice
            .call("search_files", json!({ "path": data, "pattern": "**" }))
            .await
            .mentions("menu.txt")
    );
    gateway.ok(&["receipts", "replay"]).await;
}

#[tokio::test]
async fn a_remote_folder_is_moved_only_where_its_patterns_still_match() {
    let (gateway, data) = files(
        &FILE_TOOLS
            .replace(", deep = true", "")
            .replace(r#""path" }"#, r#""path", local = false }"#),
    )
    .await;
    gateway.write("data/team/hr/2024/pay.csv", "kept");
    gateway.forbid(&(forbid_like(&format!("{data}/team/hr/*.csv")) + &forbid_like("*/.env"))).await;
    let alice = gateway.client(Era::Old, "alice").await;
    for (from, to, allowed) in [
        ("team/hr/2024", "out", false),
        ("open/menu.txt", "menu.txt", true),
        ("open", "shut", true),
    ] {
        let paths =
            json!({ "source": format!("{data}/{from}"), "destination": format!("{data}/{to}") });
        let reply = alice.call("move_file", paths).await;
        assert_eq!(fs::exists(format!("{data}/{to}")).unwrap(), allowed, "{from}: {}", reply.body);
    }
}

#[tokio::test]
async fn a_rule_holds_and_loads_when_its_folder_becomes_a_link() {
    let (gateway, data) = files(FILE_TOOLS).await;
    let hr = format!(r#"Resource::"file:{data}/team/hr""#);
    gateway.forbid(&format!("forbid (principal, action, resource in {hr});")).await;
    let alice = gateway.client(Era::Old, "alice").await;
    let read = async |path: &str| alice.call("read_text_file", json!({ "path": path })).await;
    fs::create_dir_all(format!("{data}/old/years")).unwrap();
    fs::rename(format!("{data}/team/hr"), format!("{data}/old/years/hr")).unwrap();
    symlink("../old/years/hr", format!("{data}/team/hr")).unwrap();
    symlink("open", format!("{data}/door")).unwrap();
    assert_eq!(read("team/hr/Kept.txt").await.code(), DENY);
    wait("the target is covered", async || {
        !read("old/years/hr/Kept.txt").await.mentions("salaries")
    })
    .await;

    for policy in [
        format!("{ALLOW} forbid (principal, action, resource in {hr});"),
        format!("permit (principal, action, resource) unless {{ resource in {hr} }};"),
        format!("{ALLOW} {}", forbid_like(&format!("{data}/team/hr/*.txt"))),
    ] {
        gateway.set_policy(&format!("{policy}\n")).await;
        for path in ["team/hr/Kept.txt", "old/years/hr/Kept.txt"] {
            assert_eq!(read(path).await.code(), DENY, "{path}: {policy}");
        }
        let shift = alice.call("move_file", json!({ "source": "old", "destination": "new" })).await;
        assert_eq!(shift.code(), DENY, "{policy}");
        assert_eq!(read("door/menu.txt").await.text(), "soup");
    }

    // A permit needs only the real path, and a link widens none.
    let permit = |folder: &str| {
        format!(
            r#"permit (principal, action, resource) when {{ !(resource is Resource) || resource in Resource::"file:{data}/{folder}" }};"#
        )
    };
    for (folder, allowed) in [("open", true), ("door", false)] {
        gateway.set_policy(&permit(folder)).await;
        assert_eq!(read("door/menu.txt").await.mentions("soup"), allowed);
    }
    gateway.ok(&["receipts", "replay"]).await;
}

#[tokio::test]
async fn a_rule_holds_for_each_unicode_spelling_of_its_folder() {
    let (gateway, data) = files(FILE_TOOLS).await;
    gateway.forbid(&forbid(&format!("file:{data}/caf\u{e9}"))).await;
    let alice = gateway.client(Era::Old, "alice").await;
    let write = async |path| alice.call("write_file", json!({ "path": path, "content": "" })).await;
    assert_eq!(write("cafe\u{301}").await.code(), DENY);
    assert!(write("the\u{301}").await.mentions("Successfully"));
    gateway.write("data/cafe\u{301}/menu.txt", "soup");
    for path in ["cafe\u{301}/menu.txt", "caf\u{e9}/menu.txt"] {
        assert_eq!(alice.call("read_text_file", json!({ "path": path })).await.code(), DENY);
    }
    gateway.ok(&["check", "--offline"]).await;
}

#[tokio::test]
async fn a_date_a_uuid_in_capitals_and_a_decoy_in_a_model_get_past_no_rule() {
    let (gateway, alice, root) = lenient("servers/lenient.py").await;
    let key = UUID.replace('d', "e");
    gateway
        .forbid(
            &(forbid("document:2024-01-01") + &forbid(&format!("document:{}", key.to_uppercase()))),
        )
        .await;
    for (tool, docs, meant) in [
        ("dated", json!("2024-01-01T00:00:00"), "2024-01-01"),
        ("dated", json!(1704067200), "2024-01-01"),
        ("dated", json!("1704067200000"), "2024-01-01"),
        ("unique", json!(key), &key),
    ] {
        assert_eq!(root.call(tool, json!({ "docs": docs })).await.text(), format!("<{meant}>"));
        assert_eq!(alice.call(tool, json!({ "docs": docs })).await.code(), DENY, "{docs}");
    }
    assert_eq!(alice.call("dated", json!({ "docs": 1704153600 })).await.text(), "<2024-01-02>");
    let decoy = json!({ "request": { "id": "plan", "docs": ["payroll"] } });
    assert_eq!(alice.call("batch", decoy).await.code(), DENY);
    let request = json!({ "request": { "id": UUID.replace('d', "f"), "code": "plan" } });
    assert!(alice.call("nested", request).await.mentions("<plan>"));
}

#[tokio::test]
async fn what_restricts_all_in_a_url_holds_for_those_below_it() {
    let tables = "tools.save.resources = [{ class = 'page', at = '/doc', type = 'url' }]";
    let Rig { server: _server, gateway, alice } = Rig::with(Era::New, tables).await;
    let admin = r#"resource in Resource::"page:https://wiki.test/admin""#;
    for policy in [
        format!("{ALLOW} forbid (principal, action, {admin});"),
        format!("permit (principal, action, resource) unless {{ {admin} }};"),
    ] {
        gateway.set_policy(&policy).await;
        for (path, allowed) in [("admin/users", false), ("admin?a=1", false), ("admins", true)] {
            let reply = alice.save(&format!("https://wiki.test/{path}")).await;
            assert_eq!(reply.mentions("saved"), allowed, "{path}: {policy}");
        }
    }
}

#[tokio::test]
async fn a_move_frees_nothing_from_a_rule_on_some_tools() {
    let (gateway, data) = files(FILE_TOOLS).await;
    let alice = gateway.client(Era::Old, "alice").await;
    let shift = async |from: &str, to: &str| {
        alice.call("move_file", json!({ "source": from, "destination": to })).await
    };
    for test in [r#"context has tool && context.tool like "read_*""#, r#"context.effect == "read""#]
    {
        gateway.forbid(&format!(r#"forbid (principal, action, resource in Resource::"file:{data}/team/hr") when {{ {test} }};"#)).await;
        for source in ["team", "team/hr", "team/hr/Kept.txt"] {
            assert_eq!(shift(source, "out").await.code(), DENY, "{source}: {test}");
        }
        for (from, to) in [("open", "shut"), ("team/hr/Kept.txt", "team/hr/a.txt")] {
            assert!(shift(from, to).await.mentions("Successfully"), "{from}: {test}");
            assert!(shift(to, from).await.mentions("Successfully"), "{to}: {test}");
        }
    }
    gateway.ok(&["receipts", "replay"]).await;
}

#[tokio::test]
async fn a_large_folder_is_searched_and_an_odd_path_is_told_what_to_do() {
    let (gateway, data) = files(&format!("{FILE_TOOLS}{UNHURRIED}")).await;
    (0..10_100).for_each(|n| fs::create_dir_all(format!("{data}/open/many/{n}")).unwrap());
    let alice = gateway.client(Era::Old, "alice").await;
    let search = || alice.call("search_files", json!({ "path": "open", "pattern": "menu.txt" }));
    let found = search().await;
    assert!(found.mentions("open/menu.txt"), "{}", found.body);
    for rule in [forbid(&format!("file:{data}/open/many/9000")), forbid_like("*y/9000")] {
        gateway.forbid(&rule).await;
        assert_eq!(search().await.code(), DENY);
    }

    let read = async |path: &str| alice.call("read_text_file", json!({ "path": path })).await;
    for path in ["~backup", " menu.txt", "50%00.txt", &"a".repeat(300)] {
        let reply = read(path).await;
        assert!(reply.code() == DENY && reply.mentions("Write it without"), "{}", reply.body);
    }
    assert!(read("open/menu.txt/a").await.mentions("ENOTDIR"));
    assert!(!read("open/many/9000").await.mentions("Write it without"));
    gateway.ok(&["receipts", "replay"]).await;
}
