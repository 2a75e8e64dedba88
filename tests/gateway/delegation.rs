//! What a tenant's admin may do with keys, and which requests an approver may decide on.

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::{
    operators::{key, operators},
    support::*,
};

again_on_redis! {
    a_tenants_admin_manages_keys_within_what_they_were_given,
    whoever_has_seen_a_key_decides_nothing_for_it,
    an_approver_keeps_to_their_upstreams,
}

const ADA: (&str, &str, &str) =
    ("ada", "admin", "tenant = 'acme'\nkey_groups = ['writers', 'staff']\nkey_scopes = ['docs']");

const READ: &str =
    r#"permit (principal, action in [Action::"read", Action::"disclose"], resource);"#;

const POLICY: &str = r#"
permit (principal in Group::"writers", action == Action::"write", resource);
permit (principal in Group::"finance", action == Action::"write", resource);
@approval permit (principal in Group::"writers", action == Action::"publish", resource);
forbid (principal in Group::"outsiders", action == Action::"write", resource);
"#;

const ENTITIES: &str = r#"[
    {"uid": {"type": "Group", "id": "contractors"}, "parents": [{"type": "Group", "id": "outsiders"}]},
    {"uid": {"type": "Group", "id": "payables"}, "parents": [{"type": "Group", "id": "finance"}]},
    {"uid": {"type": "User", "id": "leasegate#nested"}, "parents": [{"type": "Group", "id": "payables"}]},
    {"uid": {"type": "User", "id": "leasegate#author"}, "parents": [{"type": "Group", "id": "writers"}]},
    {"uid": {"type": "User", "id": "leasegate#abroad"}, "parents": [{"type": "Tenant", "id": "other"}]},
    {"uid": {"type": "User", "id": "leasegate#tagged"}, "tags": {"level": "high"}}
]"#;

async fn start(url: &str, more: &str) -> Gateway {
    let mut gateway = Gateway::configured(&format!("[upstreams.docs]\nurl = '{url}'\n{more}"));
    gateway.write("policies/main.cedar", &format!("{READ}{POLICY}"));
    gateway.write("policies/entities.json", ENTITIES);
    gateway.serve(&[]).await;
    gateway
}

/// `route` is a method and a path.
async fn by(gateway: &Gateway, name: &str, route: &str, body: Value) -> (u16, Value) {
    let (method, path) = route.split_once(' ').unwrap();
    gateway.api_as(&key(name), method, path, body).await
}

fn id(item: &Value) -> &str {
    item["id"].as_str().unwrap()
}

fn client(gateway: &Gateway, made: &Value) -> Client {
    Client::new(Era::New, &gateway.url("docs"), made["key"].as_str().unwrap())
}

#[tokio::test]
async fn a_tenants_admin_manages_keys_within_what_they_were_given() {
    let server = Peer::server(Era::New).await;
    let all = operators(&[ADA, ("ben", "admin", "tenant = 'acme'")]);
    let gateway = start(&server.url(), &format!("{TOOLS}{all}")).await;
    let foreign = json!({ "principal": "x", "tenant": "globex", "groups": ["secret-project"] });
    let foreign = gateway.api("POST", "/v1/keys", foreign).await.1;
    let ada = async |route: &str, body| by(&gateway, "ada", route, body).await;
    let limits = ada("GET /v1/me", json!({})).await.1["key_limits"].take();
    assert_eq!(
        json!([limits["groups"], limits["principals"]]),
        json!([["writers", "staff"], null])
    );
    for (name, body) in [
        ("ada", json!({ "principal": "a", "groups": ["writers", "finance"] })),
        ("ada", json!({ "principal": "a", "groups": ["secret-projekt"], "dry_run": true })),
        ("ada", json!({ "principal": "a", "scopes": ["admin"] })),
        ("ada", json!({ "principal": "a", "tenant": "globe" })),
        ("ben", json!({ "principal": "a", "groups": ["writers"] })),
    ] {
        let (status, refusal) = by(&gateway, name, "POST /v1/keys", body).await;
        let tells = ["globex", "secret-project"].map(|own| refusal.to_string().contains(own));
        assert_eq!((status, tells), (403, [false; 2]), "{refusal}");
    }
    let file = "principal,tenant,groups\nx,,staff\nb,globex,\nc,acme,finance\nnested,,\n";
    let trial = ada("POST /v1/keys/import", json!({ "csv": file, "dry_run": true })).await.1;
    assert_eq!(
        column(trial["errors"].as_array().unwrap(), "/column"),
        ["tenant", "groups", "principal"]
    );
    assert_eq!(ada("POST /v1/keys/import", json!({ "csv": file, "confirm": true })).await.0, 403);
    assert_eq!(gateway.list("keys", "").await.len(), 1);

    assert_eq!(by(&gateway, "ben", "POST /v1/keys", json!({ "principal": "b" })).await.0, 200);
    let imported =
        ada("POST /v1/keys/import", json!({ "csv": "principal,groups\nx,staff" })).await.1;
    assert_eq!(imported["keys"][0]["tenant"], "acme", "{imported}");
    let made = ada("POST /v1/keys", json!({ "principal": "alice", "scopes": ["docs"] })).await.1;
    let (alice, path) = (client(&gateway, &made), format!("/v1/keys/{}", id(&made)));
    assert_eq!(ada(&format!("PATCH {path}"), json!({ "add_groups": ["finance"] })).await.0, 403);
    assert_eq!((alice.save("plan").await.code(), server.log.count("tools/call")), (DENY, 0));
    assert_eq!(ada(&format!("PATCH {path}"), json!({ "add_groups": ["writers"] })).await.0, 200);
    let rotated = ada(&format!("POST {path}/rotate"), json!({})).await.1;
    assert_eq!(client(&gateway, &rotated).save("plan").await.text(), "saved");
    assert_eq!(ada(&format!("DELETE {path}"), json!({})).await.0, 200);
    assert_eq!(alice.echo().await.status, 401);
    for (route, body) in [("PATCH ID", json!({ "groups": [] })), ("POST ID/rotate", json!({}))] {
        let route = route.replace("ID", &format!("/v1/keys/{}", id(&foreign)));
        assert_eq!(ada(&route, body).await.0, 404);
    }
}

#[tokio::test]
async fn a_key_with_more_than_its_admin_may_give_can_only_lose() {
    let server = Peer::server(Era::New).await;
    let gateway = start(&server.url(), &format!("{TOOLS}{}", operators(&[ADA]))).await;
    let groups = ["finance", "contractors", "writers"];
    let body =
        json!({ "principal": "alice", "tenant": "acme", "groups": groups, "expires_in": "2h" });
    let made = gateway.api("POST", "/v1/keys", body).await.1;
    let (alice, path) = (client(&gateway, &made), format!("/v1/keys/{}", id(&made)));
    let rotate = async || by(&gateway, "ada", &format!("POST {path}/rotate"), json!({})).await.0;
    let update = async |body| by(&gateway, "ada", &format!("PATCH {path}"), body).await.0;
    assert_eq!(rotate().await, 403);
    for (body, status) in [
        (json!({ "expires_in": "3h" }), 403),
        (json!({ "expires_at": null }), 403),
        (json!({ "add_groups": ["staff"] }), 403),
        // A `forbid` rests on this group, and without it the key would write as `finance`.
        (json!({ "remove_groups": ["contractors"] }), 403),
        (json!({ "expires_in": "1h" }), 200),
        (json!({ "remove_groups": ["writers"] }), 200),
    ] {
        assert_eq!(update(body.clone()).await, status, "{body}");
    }
    assert_eq!((alice.save("plan").await.code(), server.log.count("tools/call")), (DENY, 0));
    assert_eq!((update(json!({ "groups": ["writers"] })).await, rotate().await), (200, 200));
    assert_eq!(alice.save("plan").await.text(), "saved");

    let rule = format!(
        r#"permit (principal, action, resource) when {{ principal has session && principal.session == "{}" }};"#,
        id(&made)
    );
    gateway.set_policy(&rule).await;
    assert_eq!((rotate().await, update(json!({ "expires_in": "9h" })).await), (403, 403));
}

#[tokio::test]
async fn a_tenants_admin_stores_no_more_than_a_key_needs_and_is_told_of_an_earlier_text() {
    let gateway = start(&nowhere(), &operators(&[ADA])).await;
    let ada = async |route: &str, body| by(&gateway, "ada", route, body).await.1;
    let made =
        ada("POST /v1/keys", json!({ "principal": "alice", "groups": vec!["staff"; 1000] })).await;
    assert_eq!(made["groups"], json!(["staff"]));
    let path = format!("/v1/keys/{}", id(&made));
    let unknown = Vec::from_iter((0..1000).map(|at| format!("{at:-<1000}")));
    let stored = async || gateway.api("GET", "/v1/backup", json!({})).await.1.to_string().len();
    let before = stored().await;
    let shortened =
        ada(&format!("PATCH {path}"), json!({ "remove_groups": unknown, "expires_in": "1h" }))
            .await;
    assert!(shortened["changed"] == true && (before..before + 100_000).contains(&stored().await));

    ada(&format!("POST {path}/rotate"), json!({})).await;
    let promoted = ada(&format!("PATCH {path}"), json!({ "add_groups": ["writers"] })).await;
    assert!(promoted["warnings"].to_string().contains("earlier text still works"), "{promoted}");
}

#[tokio::test]
async fn a_removal_that_gives_access_waits_for_receipts() {
    let redis = Redis::start("").await;
    redis.skip_first_wait();
    let mut gateway =
        Gateway::configured(&format!("{}[upstreams.docs]\nurl = '{}'", redis.store(), nowhere()));
    gateway.write("policies/main.cedar", &format!("{READ}{POLICY}"));
    gateway.serve(&[]).await;
    let body = json!({ "principal": "alice", "groups": ["writers", "finance", "outsiders"] });
    let made = gateway.api("POST", "/v1/keys", body).await.1;
    let pid = Pid::from_raw(gateway.child.as_ref().unwrap().id().unwrap() as i32);
    prlimit(pid, Resource::Fsize, Rlimit { current: Some(1), maximum: None }).unwrap();
    client(&gateway, &made).save("plan").await;
    gateway.ready(false).await;
    // The replica's copy of the log is on the same disk, so the other removal may fail for that.
    for (group, needs_receipt) in [("outsiders", true), ("finance", false)] {
        let (path, body) = (format!("/v1/keys/{}", id(&made)), json!({ "remove_groups": [group] }));
        let answer = gateway.api("PATCH", &path, body).await.1.to_string();
        assert_eq!(answer.contains("a receipt could not"), needs_receipt, "{group}: {answer}");
    }
    prlimit(pid, Resource::Fsize, Rlimit { current: None, maximum: None }).unwrap();
    gateway.ready(true).await;
    assert_eq!(gateway.list("keys", "group=outsiders").await.len(), 1);
}

/// Each rule is held against real calls: a key that the admin may make saves no more than a stranger's.
#[tokio::test]
async fn no_choice_of_names_gets_more_from_policy() {
    let server = Peer::server(Era::New).await;
    let gateway = start(&server.url(), &format!("{TOOLS}{}", operators(&[ADA]))).await;
    let permit = |when: &str| format!("permit (principal, action, resource) when {{ {when} }};");
    let forbid = |rest: &str| format!("{ALLOW} forbid (principal, action, resource) {rest};");
    let (root, plain) = (json!({ "principal": "root" }), json!({ "principal": "plain" }));
    let named = |name: &str| json!({ "principal": name });
    let with = |field: &str| json!({ "principal": "plain", field: "root" });
    let favouring = [
        (r#"permit (principal == User::"leasegate#root", action, resource);"#.into(), &root),
        (permit(r#"context.upstream == "docs" && principal.name == "root""#), &root),
        (permit(r#"principal.name like "ro*""#), &root),
        (permit(r#"principal has session && principal.name == "root""#), &root),
        (permit(r#"["a", "root"].contains(principal.name)"#), &root),
        (permit(r#"principal in [User::"leasegate#a", User::"leasegate#root"]"#), &root),
        (permit(r#"principal has agent && principal.agent == "root""#), &with("agent")),
        (permit(r#"principal has purpose && "root" == principal.purpose"#), &with("purpose")),
        (permit(r#"principal in Group::"finance""#), &named("nested")),
        (permit(r#"principal in Tenant::"other""#), &named("abroad")),
        (
            permit(r#"principal.hasTag("level") && principal.getTag("level") == "high""#),
            &named("tagged"),
        ),
        (forbid(r#"unless { principal.name == "root" }"#), &root),
        (forbid(r#"when { principal != User::"leasegate#root" }"#), &root),
        (
            format!(
                r#"{ALLOW} @approval forbid (principal, action, resource) unless {{ principal.name == "root" }};"#
            ),
            &root,
        ),
    ];
    let saves = async |made: &Value| client(&gateway, made).save("plan").await.mentions("saved");
    let stranger = by(&gateway, "ada", "POST /v1/keys", plain.clone()).await.1;
    for (policy, names) in favouring {
        gateway.set_policy(&policy).await;
        let (status, refusal) = by(&gateway, "ada", "POST /v1/keys", names.clone()).await;
        assert_eq!(status, 403, "{policy}: {refusal}");
        assert_eq!(by(&gateway, "ada", "POST /v1/keys", plain.clone()).await.0, 200, "{policy}");
        let mut names = names.clone();
        names["tenant"] = "acme".into();
        let favoured = gateway.api("POST", "/v1/keys", names).await.1;
        assert_eq!((saves(&favoured).await, saves(&stranger).await), (true, false), "{policy}");
    }
    for (policy, names, status) in [
        (forbid(r#"when { principal.name == "root" }"#), &root, 200),
        (permit(r#"principal.name == "root" && principal in Tenant::"other""#), &root, 200),
        (permit(r#"principal in Group::"writers""#), &named("author"), 200),
        (permit("principal has agent"), &with("agent"), 200),
        // No name is safe where a rule compares it with something that only a call has.
        (permit("context.upstream == principal.name"), &plain, 403),
        (permit(r#"{ who: principal }.who.name == "root""#), &plain, 403),
    ] {
        gateway.set_policy(&policy).await;
        assert_eq!(by(&gateway, "ada", "POST /v1/keys", names.clone()).await.0, status, "{policy}");
    }
}

#[tokio::test]
async fn names_that_count_beyond_the_tenant_must_be_given() {
    let given = "tenant = 'acme'\nkey_principals = ['*@acme.example']\nkey_agents = ['bot']";
    let all = operators(&[("ada", "admin", given), ("ben", "admin", "tenant = 'acme'")]);
    let url = nowhere();
    for (upstream, rule, is_open) in [
        ("headers.X-User = '{tenant}/{principal}'", ALLOW, true),
        ("headers.X-User = '{principal}'", ALLOW, false),
        ("auth.type = 'assertion'", ALLOW, false),
        (&format!("[policy.authzen]\nurl = '{url}'"), ALLOW, false),
        (
            "",
            r#"permit (principal, action, resource) when { principal.issuer == "leasegate" };"#,
            false,
        ),
        (
            "",
            r#"permit (principal, action, resource) when { principal.name like "*.example" };"#,
            false,
        ),
    ] {
        let mut gateway =
            Gateway::configured(&format!("[upstreams.docs]\nurl = '{url}'\n{upstream}{all}"));
        gateway.write("policies/main.cedar", rule);
        gateway.serve(&[]).await;
        let make = async |name, principal: &str, agent: &str| {
            by(&gateway, name, "POST /v1/keys", json!({ "principal": principal, "agent": agent }))
                .await
                .0
        };
        let statuses = [
            make("ben", "a@acme.example", "bot").await,
            make("ada", "a@acme.example", "bot").await,
            make("ada", "a@other.example", "bot").await,
            make("ada", "a@acme.example", "other").await,
        ];
        assert_eq!(statuses, [if is_open { 200 } else { 403 }, 200, 403, 403], "{upstream}{rule}");
    }
}

#[tokio::test]
async fn a_tenants_admin_is_held_to_the_policy_in_force_or_else_to_its_files() {
    let mut gateway = start(&nowhere(), &operators(&[ADA])).await;
    gateway.env.push(("LEASEGATE_OPERATOR_KEY", key("ada")));
    let makes = async |gateway: &Gateway| {
        let make = async |name| gateway.run(&["keys", "create", "--principal", name]).await.ok;
        [make("nested").await, make("plain").await]
    };
    gateway.write("policies/main.cedar", "permit (");
    assert_eq!(makes(&gateway).await, [false, true]);
    gateway.stop(Signal::TERM).await;
    assert_eq!(makes(&gateway).await, [false, false]);
    gateway.write("policies/main.cedar", POLICY);
    assert_eq!(makes(&gateway).await, [false, true]);
    assert!(gateway.ok(&["whoami"]).await.contains("writers"));
}

/// Returns a pending request of `caller`, and a result that is withheld from it.
async fn ask_and_be_withheld(gateway: &Gateway, caller: &Client) -> (String, String) {
    assert!(caller.echo().await.is_pending());
    let task = caller.start("report", json!({ "doc": "plan" })).await;
    caller.fetch(&task).await.text();
    gateway.forbid(NO_PLAN).await;
    assert_eq!(caller.fetch(&task).await.code(), QUARANTINE);
    let (request, held) =
        (gateway.pending().await.remove(0), gateway.list("quarantine", "").await.remove(0));
    (format!("/v1/approvals/{}", id(&request)), format!("/v1/quarantine/{}", id(&held)))
}

fn guarded_echo() -> String {
    TOOLS.replace("echo = {", "echo = { approval = true,")
}

/// What the lists say beforehand, and the statuses of approving, reading and declassifying.
async fn decide(gateway: &Gateway, name: &str, (request, held): &(String, String)) -> Value {
    let mut found = Vec::new();
    for list in ["approvals", "quarantine"] {
        let item = by(gateway, name, &format!("GET /v1/{list}"), json!({})).await.1[list][0].take();
        assert_eq!(item["obstacle"].is_null(), item["barred"].is_null());
        found.push(item["barred"].clone());
    }
    for route in [
        format!("POST {request}/approve"),
        format!("GET {held}"),
        format!("POST {held}/declassify"),
    ] {
        found.push(by(gateway, name, &route, json!({ "reason": "fine" })).await.0.into());
    }
    found.into()
}

#[tokio::test]
async fn whoever_has_seen_a_key_decides_nothing_for_it() {
    let server = Peer::server(Era::New).await;
    let all = operators(&[ADA, ("rob", "admin", ""), ("uma", "admin", "")]);
    let mut gateway = Gateway::before(&server.url(), &(guarded_echo() + &all)).await;
    let made =
        by(&gateway, "ada", "POST /v1/keys/import", json!({ "csv": "principal\nalice" })).await.1;
    let (alice, path) =
        (client(&gateway, &made["keys"][0]), format!("/v1/keys/{}", id(&made["keys"][0])));
    let items = ask_and_be_withheld(&gateway, &alice).await;
    assert_eq!(by(&gateway, "rob", &format!("POST {path}/rotate"), json!({})).await.0, 200);
    assert_eq!(
        by(&gateway, "uma", &format!("PATCH {path}"), json!({ "scopes": ["a"] })).await.0,
        200
    );
    for name in ["ada", "rob"] {
        assert_eq!(
            decide(&gateway, name, &items).await,
            json!(["own_key", "own_key", 403, 403, 403])
        );
    }
    gateway.env.push(("LEASEGATE_OPERATOR_KEY", key("rob")));
    assert!(gateway.run(&["approvals", "list"]).await.err.contains("you made or rotated"));
    gateway.env.pop();
    assert!(alice.echo().await.is_pending() && server.log.count("tools/call") == 1);
    assert_eq!(decide(&gateway, "uma", &items).await, json!([null, null, 200, 200, 200]));
    // With the key's text, whoever gave its grant could use that.
    let rotate = async |name| by(&gateway, name, &format!("POST {path}/rotate"), json!({})).await.0;
    assert_eq!((rotate("uma").await, rotate("rob").await), (403, 200));
    assert_eq!(alice.echo().await.text(), "hello");
    assert_eq!(rotate("uma").await, 200);

    let bob = gateway.client(Era::New, "bob").await;
    assert!(bob.echo().await.is_pending());
    gateway.approve(json!({})).await;
    assert_eq!(bob.echo().await.text(), "hello");
}

#[tokio::test]
async fn a_key_that_shares_its_owner_counts_as_the_same_key() {
    let server = Peer::server(Era::New).await;
    let bind = "[lease]\nbind = ['principal', 'tenant', 'agent', 'purpose']\n";
    let all = operators(&[ADA, ("rob", "admin", "")]);
    let gateway = Gateway::before(&server.url(), &format!("{}{bind}{all}", guarded_echo())).await;
    let alice = gateway.member(Era::New, "acme", "alice").await;
    let items = ask_and_be_withheld(&gateway, &alice).await;
    for (name, principal) in [("ada", "alice"), ("rob", "bob")] {
        let names = json!({ "principal": principal, "tenant": "acme" });
        assert_eq!(by(&gateway, name, "POST /v1/keys", names).await.0, 200);
    }
    assert_eq!(decide(&gateway, "ada", &items).await, json!(["own_key", "own_key", 403, 403, 403]));
    assert_eq!(decide(&gateway, "rob", &items).await, json!([null, null, 200, 200, 200]));
}

#[tokio::test]
async fn an_approver_keeps_to_their_upstreams() {
    let server = Peer::server(Era::New).await;
    let all = operators(&[
        ("dba", "approver", "upstreams = ['db']"),
        ("doc", "approver", "upstreams = ['db', 'docs']"),
    ]);
    let more = format!("{}[upstreams.db]\nurl = '{}'{all}", guarded_echo(), nowhere());
    let gateway = Gateway::before(&server.url(), &more).await;
    let alice = gateway.client(Era::New, "alice").await;
    let items @ (request, held) = &ask_and_be_withheld(&gateway, &alice).await;
    assert_eq!(by(&gateway, "dba", "GET /v1/me", json!({})).await.1["upstreams"], json!(["db"]));
    for route in ["GET /v1/approvals", "GET /v1/approvals?search=hello", &format!("GET {request}")]
    {
        for (name, sees) in [("dba", false), ("doc", true)] {
            let shown = by(&gateway, name, route, json!({})).await.1.to_string();
            assert_eq!(shown.contains("hello"), sees, "{name}: {shown}");
        }
    }
    for route in [format!("POST {request}/deny"), format!("DELETE {held}")] {
        assert_eq!(by(&gateway, "dba", &route, json!({ "reason": "no" })).await.0, 403);
    }
    assert_eq!(
        decide(&gateway, "dba", items).await,
        json!(["other_upstream", "other_upstream", 403, 403, 403])
    );
    assert!(alice.echo().await.is_pending() && server.log.count("tools/call") == 1);
    assert_eq!(decide(&gateway, "doc", items).await, json!([null, null, 200, 200, 200]));
    assert_eq!(alice.echo().await.text(), "hello");
}

#[tokio::test]
async fn the_limits_hold_at_every_replica() {
    let all = operators(&[
        ADA,
        ("rob", "admin", ""),
        ("dba", "approver", "upstreams = 'open'"),
        ("doc", "approver", ""),
    ]);
    let Fleet { redis: _redis, server: _server, one, two } =
        Fleet::on(Redis::start("").await, Era::New, &(guarded_echo() + &all)).await;
    let made = by(&one, "ada", "POST /v1/keys", json!({ "principal": "alice" })).await.1;
    let alice = client(&one, &made);
    let items = ask_and_be_withheld(&one, &alice).await;
    assert_eq!(
        by(&one, "rob", &format!("POST /v1/keys/{}/rotate", id(&made)), json!({})).await.0,
        200
    );
    for (name, bar) in [("rob", "own_key"), ("ada", "own_key"), ("dba", "other_upstream")] {
        assert_eq!(decide(&two, name, &items).await, json!([bar, bar, 403, 403, 403]));
    }
    assert_eq!(decide(&two, "doc", &items).await, json!([null, null, 200, 200, 200]));
    assert_eq!(alice.echo().await.text(), "hello");
}

#[tokio::test]
async fn a_limit_that_would_not_hold_does_not_load() {
    for (role, keys, words) in [
        (
            "approver",
            "upstreams = ['doc']",
            r#"no upstream is named "doc"; write one of these: docs"#,
        ),
        ("approver", "upstreams = []", "one or more"),
        ("admin", "upstreams = ['docs']", "an approver who is not an admin"),
        ("auditor", "upstreams = ['docs']", "an approver who is not an admin"),
        ("admin", "key_groups = ['a']", "give this operator a `tenant`"),
        ("approver", "key_scopes = ['a']\ntenant = 'a'", "only an admin makes keys"),
        ("admin", "key_principals = ['*@{tenant}']\ntenant = 'a'", "a table for each tenant"),
    ] {
        let all = operators(&[ADA, ("rob", role, keys)]);
        let gateway = Gateway::configured(&format!("[upstreams.docs]\nurl = '{}'{all}", nowhere()));
        let line =
            gateway.read("leasegate.toml").lines().position(|own| keys.lines().next() == Some(own));
        let ran = gateway.run(&["check", "--offline"]).await;
        let place = format!("leasegate.toml:{}:", line.unwrap() + 1);
        assert!(
            !ran.ok && ran.err.contains(&place) && ran.err.contains(words),
            "{keys}: {}",
            ran.err
        );
    }
}

#[tokio::test]
async fn a_table_with_limits_on_keys_takes_no_token_without_a_tenant() {
    let issuer = Peer::issuer(&[]).await;
    let (url, ours) = (issuer.base(), "https://admin.example");
    let more = format!(
        "[[issuers]]\nurl = '{url}'\naudience = '{AUDIENCE}'
         [[operators]]\nissuer = '{url}'\naudience = '{ours}'\ngroup = 'it'\nrole = 'admin'\nkey_groups = ['staff']"
    );
    let gateway = Gateway::before(&nowhere(), &more).await;
    for (claims, group, status) in [
        (json!({ "sub": "dana", "groups": ["it"] }), "staff", 401),
        (json!({ "sub": "dana", "groups": ["it"], "tenant": "acme" }), "finance", 403),
        (json!({ "sub": "dana", "groups": ["it"], "tenant": "acme" }), "staff", 200),
    ] {
        let (token, body) =
            (issuer.token(ours, 600, claims).await, json!({ "principal": "a", "groups": [group] }));
        assert_eq!(gateway.api_as(&token, "POST", "/v1/keys", body).await.0, status);
    }
}
