//! What can this person do, and who can do this?

use super::*;
use crate::operators::{key, operators};

const POLICY: &str = r#"permit (principal, action in [Action::"read", Action::"disclose"], resource);
permit (principal in Group::"writers", action == Action::"write", resource)
unless { context.facts has amount && context.facts.amount > 100 };
forbid (principal, action, resource == Resource::"document:payroll") unless { principal in Group::"hr" };
@approval
permit (principal in Group::"interns", action == Action::"write", resource == Tool::"hold");
"#;

again_on_redis!(
    both_questions_are_answered_with_their_rules,
    a_token_holder_has_the_groups_of_the_newest_token_until_revoked,
);

async fn with_policy(more: &str) -> Gateway {
    let mut gateway =
        Gateway::configured(&format!("[upstreams.docs]\nurl = '{}'\n{more}", nowhere()));
    gateway.write("policies/main.cedar", POLICY);
    gateway.serve(&[]).await;
    gateway
}

#[tokio::test]
async fn both_questions_are_answered_with_their_rules() {
    let gateway = with_policy(TOOLS).await;
    let alice = member(&gateway, "alice", &["writers"]).await;
    member(&gateway, "hana", &["writers", "hr"]).await;
    member(&gateway, "ivan", &["interns"]).await;
    let names = "tool verdict rules depends_on";
    assert_eq!(
        rows(&gateway, "principal=alice&action=write", names).await,
        [
            "ask allow main.cedar:2",
            "ask_task allow main.cedar:2",
            "hold allow main.cedar:2",
            "pay depends main.cedar:2 facts",
            "save depends main.cedar:2,main.cedar:4 resource",
        ]
    );
    assert_eq!(
        rows(&gateway, "principal=ivan&action=write", names).await,
        ["hold approval main.cedar:5"]
    );
    let who = async |query: &str| rows(&gateway, query, "principal tool verdict").await;
    assert_eq!(who("resource=document:payroll&action=write").await, ["hana save allow"]);
    assert_eq!(
        who("resource=document:plan&action=write").await,
        ["alice save allow", "hana save allow"]
    );
    assert_eq!(who("resource=tool:hold&group=interns").await, ["ivan hold approval"]);
    let merged =
        rows(&gateway, "principal=hana&action=write&by=principal", "verdict tool_count tools")
            .await;
    assert_eq!(merged, ["allow 4 ask,ask_task,hold,save", "depends 1 pay"]);
    let page = review(&gateway, "resource=document:payroll&action=write").await;
    assert!(page["rules"]["main.cedar:2"]["text"].as_str().unwrap().contains("writers"));
    assert!(page["gaps"][0].as_str().unwrap().contains("ask, ask_task, hold, pay"), "{page}");

    let out = gateway.ok(&["access", "--principal", "alice"]).await;
    assert!(out.contains("groups writers") && out.contains("depends on facts"), "{out}");
    assert!(out.contains("document:*, except document:payroll"), "{out}");
    assert!(out.contains("(connect and list)") && !out.contains("hana"), "{out}");
    let out = gateway.ok(&["access", "--resource", "document:payroll", "--action", "Write"]).await;
    assert!(out.contains("hana") && !out.contains("alice"), "{out}");
    let looks = gateway.search("event=access_reviewed&reveal=true").await.0;
    assert!(
        column(&looks, "/revealed/reason").iter().any(|own| own.as_str().unwrap().contains("ivan"))
    );

    // A change of a key is in the next answer, and an ended key is explained.
    let path = format!("/v1/keys/{}", alice["id"].as_str().unwrap());
    assert_eq!(gateway.api("PATCH", &path, json!({ "groups": [] })).await.0, 200);
    assert_eq!(who("resource=document:plan&action=write").await, ["hana save allow"]);
    gateway.revoke(json!({ "principal": "hana" })).await;
    let page = review(&gateway, "principal=hana").await;
    assert!(
        page["access"] == json!([]) && page["notes"][0].as_str().unwrap().ends_with("is revoked."),
        "{page}"
    );
    assert!(
        review(&gateway, "principal=Alice").await["notes"][0]
            .as_str()
            .unwrap()
            .contains("compared exactly")
    );
}

#[tokio::test]
async fn pages_end_between_credentials_and_bad_questions_are_refused() {
    let gateway = with_policy(TOOLS).await;
    for name in ["=cmd|x", "bob", "bob", "cy"] {
        member(&gateway, name, &[]).await;
    }
    let (mut paged, mut after) = (Vec::new(), String::new());
    for left in (0..4).rev() {
        let page = gateway.api("GET", &format!("/v1/access?limit=1{after}"), json!({})).await.1;
        paged.extend(lines(&page["access"], "key tool"));
        assert_eq!(page["next"].is_null(), left == 0);
        let next = page["next"].as_str().unwrap_or_default().as_bytes();
        after = format!("&after={}", String::from_iter(url::form_urlencoded::byte_serialize(next)));
    }
    assert_eq!((paged.len(), paged), (16, rows(&gateway, "", "key tool").await));
    let csv = gateway.ok(&["access", "--csv", "--tool", "echo"]).await;
    assert!(csv.lines().count() == 5 && csv.contains("\n'=cmd|x,acme,"), "{csv}");

    for (query, words) in [
        ("resource=repo:web", "(document, resource)"),
        ("resource=payroll", "CLASS:ID"),
        ("upstream=dogs", "no upstream"),
        ("action=delete", "unknown variant"),
        ("principal=bob%20", "white space"),
        ("limit=0", "`limit`"),
        ("after=x", "`after`"),
    ] {
        let (status, answer) = gateway.api("GET", &format!("/v1/access?{query}"), json!({})).await;
        assert!(
            status == 400 && answer["error"].as_str().unwrap().contains(words),
            "{query}: {answer}"
        );
    }
}

#[tokio::test]
async fn a_token_holder_has_the_groups_of_the_newest_token_until_revoked() {
    let mut office = Office::configured(Era::New, "").await;
    let carol = format!("{}#carol", office.issuer.base());
    let filed = json!([{ "uid": { "type": "User", "id": carol }, "parents": [{ "type": "Group", "id": "writers" }] }]);
    office.gateway.write("policies/entities.json", &filed.to_string());
    office.gateway.write("policies/main.cedar", POLICY);
    office.gateway.serve(&[]).await;
    let token = async |age: u64, session: &str, groups: &[&str]| {
        let claims =
            json!({ "sub": "alice", "sid": session, "groups": groups, "iat": seconds_now() - age });
        let client = office.client(claims).await;
        assert_eq!(client.echo().await.text(), "hello");
    };
    let holds = async || {
        rows(&office.gateway, "tool=hold", "principal credential groups verdict depends_on").await
    };
    let unseen = "carol unseen  depends token";
    token(300, "one", &["writers"]).await;
    assert_eq!(holds().await, ["alice token writers allow", unseen]);
    token(100, "two", &["interns"]).await;
    token(200, "three", &["writers"]).await;
    assert_eq!(holds().await, ["alice token interns approval", unseen]);
    let page = review(&office.gateway, "principal=alice").await;
    assert!(
        page["access"][0]["seen_at"].is_string()
            && page["gaps"][0].as_str().unwrap().contains("90 days")
    );
    assert!(!office.gateway.store_text().contains("interns"));

    // Whoever has lost one login can start another.
    office.gateway.revoke(json!({ "session": "two" })).await;
    assert_eq!(holds().await.len(), 2);
    office.gateway.revoke(json!({ "principal": "alice" })).await;
    assert_eq!(holds().await, [unseen]);
}

#[tokio::test]
async fn a_token_that_was_shown_at_one_replica_is_known_at_the_other_and_a_refused_one_is_not() {
    let issuer = Peer::issuer(&[]).await;
    let more = format!("{TOOLS}[[issuers]]\nurl = '{}'\naudience = '{AUDIENCE}'", issuer.base());
    let fleet = Fleet::on(Redis::start("").await, Era::New, &more).await;
    for (name, audience, status) in
        [("mallory", "https://other.example", 401), ("alice", AUDIENCE, 200)]
    {
        let token = issuer.token(AUDIENCE, 3600, json!({ "sub": name, "aud": audience })).await;
        assert_eq!(
            Client::new(Era::New, &fleet.one.url("docs"), &token).echo().await.status,
            status
        );
    }
    let known = async || rows(&fleet.two, "tool=echo", "principal upstream mode").await;
    wait("the other replica knows alice", async || !known().await.is_empty()).await;
    assert_eq!(known().await, ["alice docs enforce", "alice open public"]);
}

#[tokio::test]
async fn a_tenants_auditor_sees_that_tenant_alone_and_no_policy_text() {
    let staff = operators(&[("ours", "auditor", "tenant = 'acme'"), ("viewer", "viewer", "")]);
    let gateway = with_policy(&format!("{TOOLS}{staff}")).await;
    member(&gateway, "alice", &[]).await;
    gateway.key_for(json!({ "principal": "gus", "tenant": "globex" })).await;
    assert_eq!(rows(&gateway, "tool=echo", "principal").await, ["alice", "gus"]);
    let ask = async |name, method, path| {
        gateway.api_as(&key(name), method, path, json!({ "files": {} })).await
    };
    let page = ask("ours", "GET", "/v1/access?tool=echo").await.1;
    assert_eq!(lines(&page["access"], "principal rules"), ["alice main.cedar:1"]);
    assert_eq!(page["rules"]["main.cedar:1"]["text"], "");
    assert_eq!(ask("ours", "GET", "/v1/access?principal=gus").await.1["access"], json!([]));
    assert_eq!(ask("ours", "GET", "/v1/access?tenant=globex").await.0, 403);
    assert_eq!(ask("ours", "POST", "/v1/access/changes").await.0, 403);
    assert_eq!(ask("viewer", "GET", "/v1/access").await.0, 403);
}

#[tokio::test]
async fn a_tenants_auditor_learns_no_tool_or_upstream_of_another_tenant() {
    let theirs = format!("[upstreams.crm.tenants.globex]\nurl = '{}'", nowhere());
    let gateway = Gateway::before(
        &nowhere(),
        &format!("{theirs}{}", operators(&[("ours", "auditor", "tenant = 'acme'")])),
    )
    .await;
    let rule = |tenant, tool| {
        format!(r#"forbid (principal in Tenant::"{tenant}", action, resource == Tool::"{tool}");"#)
    };
    gateway.forbid(&(rule("globex", "merger") + &rule("acme", "wipe"))).await;
    member(&gateway, "alice", &[]).await;
    let ask = async |query| {
        gateway.api_as(&key("ours"), "GET", &format!("/v1/access?{query}"), json!({})).await
    };
    assert_eq!(lines(&ask("").await.1["access"], "tool verdict except"), ["* allow wipe"]);
    assert_eq!((ask("upstream=crm").await.0, ask("upstream=docs").await.0), (400, 200));
}

#[tokio::test]
async fn a_row_says_that_its_holder_cannot_connect_and_a_gap_names_another_class_of_paths() {
    let table = |class| {
        format!(
            "tools.{class}.resources = [{{ class = '{class}', at = '/path', type = 'path' }}]\n"
        )
    };
    let gateway = Gateway::before(&nowhere(), &(table("repo") + &table("file"))).await;
    member(&gateway, "alice", &["writers"]).await;
    let page = review(&gateway, "resource=repo:/srv/web").await;
    assert_eq!(lines(&page["access"], "tool verdict cannot_connect"), ["repo allow null"]);
    assert!(page["gaps"][0].as_str().unwrap().ends_with("Ask about file:/srv/web too."), "{page}");
    gateway.forbid("forbid (principal, action, resource is Upstream);").await;
    assert_eq!(
        rows(&gateway, "resource=repo:/srv/web", "verdict cannot_connect").await,
        ["allow true"]
    );
}

#[tokio::test]
async fn observing_an_engine_and_annotations_are_shown_as_what_they_are() {
    let observed = with_policy(&format!("mode = 'observe'\n{TOOLS}")).await;
    member(&observed, "alice", &[]).await;
    let names = "verdict would_be rules";
    assert_eq!(rows(&observed, "tool=hold", names).await, ["allow deny config: observe"]);
    assert_eq!(rows(&observed, "tool=echo", names).await, ["allow null main.cedar:1"]);

    let (engine, rig) = MockEngine::rig(Era::New, "").await;
    let asked = engine.count();
    assert_eq!(rows(&rig.gateway, "tool=echo", "verdict depends_on").await, ["depends engine"]);
    assert_eq!(engine.count(), asked);

    let (mut mock, gateway, alice) = Mock::rig(Era::New, "trust_annotations = true").await;
    let names = "tool action verdict depends_on";
    assert_eq!(
        rows(&gateway, "", names).await,
        ["* read depends annotations", "* write depends annotations"]
    );
    let tools = json!({ "tools": [{ "name": "look", "annotations": { "readOnlyHint": true } }, { "name": "burn" }] });
    mock.during(alice.tools(), |asked| asked.reply(tools)).await;
    // The list may have had more pages, so the pattern keeps its rows.
    assert_eq!(
        rows(&gateway, "", names).await,
        [
            "* read depends annotations",
            "look read allow",
            "* write depends annotations",
            "burn write allow"
        ]
    );
}

#[tokio::test]
async fn a_path_is_resolved_for_each_tenant_with_the_gateway_stopped() {
    let gateway = Gateway::empty();
    gateway.ok(&["init", "--preset", "filesystem"]).await;
    gateway.write("data/acme/plan.txt", "ours");
    gateway.write("data/globex/plan.txt", "theirs");
    for (name, tenant) in [("alice", "acme"), ("gus", "globex")] {
        gateway
            .ok(&["keys", "create", "--principal", name, "--tenant", tenant, "--group", "writers"])
            .await;
    }
    let root = gateway.folder.path().canonicalize().unwrap().display().to_string();
    let who = async |path: &str| {
        let resource = format!("file:{path}");
        gateway.json(&["access", "--resource", &resource, "--tool", "write_file"]).await
    };
    let answer = who(&format!("{root}/data/globex/../acme/plan.txt")).await;
    assert_eq!(lines(&answer["access"], "principal verdict"), ["alice allow"]);
    assert_eq!(answer["resources"], json!([format!("file:{root}/data/acme/plan.txt")]));
    assert_eq!(lines(&who("plan.txt").await["access"], "principal"), ["alice", "gus"]);
    let outside = who("/etc/hosts").await;
    assert!(
        outside["access"] == json!([]) && outside["notes"][0].as_str().unwrap().contains("outside"),
        "{outside}"
    );
}

#[tokio::test]
async fn the_policy_in_force_counts_and_not_an_edit_that_was_refused() {
    let gateway = with_policy(TOOLS).await;
    member(&gateway, "alice", &["writers"]).await;
    gateway.write("policies/main.cedar", "permit (");
    wait("the edit is refused", async || gateway.read("log").contains("not reloaded")).await;
    assert_eq!(rows(&gateway, "tool=hold", "verdict").await, ["allow"]);
}

#[tokio::test]
async fn a_test_case_takes_its_caller_from_a_live_key() {
    let gateway = with_policy(TOOLS).await;
    let (alice, bob) =
        (member(&gateway, "alice", &["writers"]).await, member(&gateway, "bob", &[]).await);
    let test = async |caller: &str, expect: &str| {
        let case =
            format!("[[cases]]\n{caller}\nupstream = 'docs'\ntool = 'hold'\nexpect = '{expect}'");
        gateway.write("cases.toml", &case);
        gateway.run(&["policy", "test", "cases.toml"]).await
    };
    assert!(test(&format!("key = {}", alice["id"]), "allow").await.ok);
    assert!(test("key = 'alice'", "allow").await.ok && !test("key = 'bob'", "allow").await.ok);
    gateway.write("next/main.cedar", ALLOW);
    gateway.ok(&["policy", "test", "cases.toml", "--policy", "next"]).await;

    member(&gateway, "bob", &["writers"]).await;
    for (caller, words) in [
        ("key = 'bob'".into(), "several keys"),
        ("key = 'nobody'".into(), "no key has"),
        ("key = 'alice'\ngroups = ['hr']".into(), "remove the case's other"),
        (format!("key = {}", bob["key"]), "not the key itself"),
    ] {
        let ran = test(&caller, "deny").await;
        assert!(
            !ran.ok && ran.err.contains("cases.toml:1") && ran.err.contains(words),
            "{}",
            ran.err
        );
        assert!(!ran.err.contains(bob["key"].as_str().unwrap()));
    }
    gateway.revoke(json!({ "principal": "alice" })).await;
    let ran = test("key = 'alice'", "deny").await;
    assert!(ran.ok && ran.out.contains("revoked"), "{}", ran.out);
}
