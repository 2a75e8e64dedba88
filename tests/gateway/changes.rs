//! Each change of policy, config, key or grant is an event that says what changed.

use rustix::process::Signal;

use crate::{
    operators::{key, operators},
    support::*,
};

/// The revealed parts of the events of a kind, oldest first, once there are `count` of them.
pub async fn revealed(gateway: &Gateway, event: &str, count: usize) -> Vec<Value> {
    let found = until(event, async || {
        let found = gateway.json(&["receipts", "search", "--event", event, "--reveal"]).await;
        found.as_array().filter(|all| all.len() >= count).cloned()
    });
    let found = Vec::from_iter(found.await.iter().map(|own| own["revealed"].clone()));
    assert_eq!(found.len(), count, "{found:?}");
    found
}

#[tokio::test]
async fn a_policy_edit_names_its_hashes_its_files_and_the_rules_that_came_and_went() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    gateway.forbid(NO_PLAN).await;
    let refusal = alice.save("plan").await.data()["receipt"].clone();
    let decided = gateway.receipts().into_iter().find(|line| line["id"] == refusal).unwrap();
    let [first, edit] = &*revealed(&gateway, "policy_changed", 2).await else { panic!() };
    assert_eq!(first["details"]["added"][0]["text"], ALLOW);
    let forbid = json!({ "file": "main.cedar", "line": 2, "effect": "forbid", "text": NO_PLAN });
    assert_eq!(
        edit,
        &json!({ "details": {
            "via": "edit", "from": first["details"]["to"], "to": decided["policy"],
            "files": [{ "name": "main.cedar", "change": "changed" }],
            "added": [forbid], "added_count": 1, "removed": [], "removed_count": 0,
        } })
    );

    gateway.write("policies/main.cedar", "permit (principal");
    let refused = &revealed(&gateway, "policy_refused", 1).await[0]["details"];
    assert!(refused["problem"].as_str().unwrap().contains("main.cedar:1"), "{refused}");
    assert_eq!(alice.save("plan").await.code(), DENY);

    // A rule that only moves, or is laid out anew, has not changed.
    assert!(gateway.stop(Signal::TERM).await);
    let member =
        r#"{"uid":{"type":"User","id":"leasegate#bob"},"parents":[{"type":"Group","id":"hr"}]}"#;
    gateway.write("policies/main.cedar", "// Only this is left.");
    gateway.write("policies/all.cedar", &ALLOW.replace(", ", ",\n    "));
    gateway.write("policies/entities.json", &format!("[\n{member}\n]"));
    gateway.serve(&[]).await;
    let stopped = &revealed(&gateway, "policy_changed", 3).await[2]["details"];
    assert_eq!([&stopped["via"], &stopped["from"]], [&json!("start"), &edit["details"]["to"]]);
    assert_eq!(stopped["removed"], json!([forbid]));
    assert_eq!(
        stopped["added"],
        json!([{ "file": "(entities)", "line": 2, "effect": "entity", "text": member }])
    );
    let files = stopped["files"].as_array().unwrap().iter();
    assert_eq!(
        Vec::from_iter(
            files.map(|own| format!("{} {}", own["name"], own["change"]).replace('"', ""))
        ),
        ["(entities) added", "all.cedar added", "main.cedar changed"]
    );

    // Neither a crash, a start nor a reload is a change by itself.
    gateway.stop(Signal::KILL).await;
    gateway.serve(&[]).await;
    gateway.ok(&["reload"]).await;
    revealed(&gateway, "policy_changed", 3).await;
    revealed(&gateway, "config_changed", 1).await;
    assert!(!gateway.read(".leasegate/receipts/in-force").contains("permit"));
}

#[tokio::test]
async fn a_change_of_the_config_names_its_settings_and_its_operator_and_shows_no_secret() {
    let staff = operators(&[
        ("vic", "viewer", ""),
        ("ada", "admin", ""),
        ("tess", "auditor", "tenant = 'acme'"),
    ]);
    let url = format!("{}/path-secret-1?key=query-secret-1", nowhere());
    let tables = "headers = { role = 'header-secret-1' }\ntools.echo = {}\n";
    let mut gateway = Gateway::before(&url, &format!("{tables}{staff}")).await;
    for (from, to) in [
        ("path-secret-1", "path-secret-2"),
        ("header-secret-1", "header-secret-2"),
        ("tools.echo = {}", "tools.echo = {}\ntools.'a.b' = { approval = true }"),
        (&*operators(&[("vic", "viewer", "")]), "\n"),
        ("role = 'auditor'", "role = 'admin'"),
    ] {
        gateway.edit_config(from, to);
    }
    let reload = async |gateway: &Gateway| {
        gateway.api_as(&key("ada"), "POST", "/v1/reload", json!({})).await.0
    };
    assert_eq!(reload(&gateway).await, 200);
    let changes = revealed(&gateway, "config_changed", 2).await;
    let origin = format!("{}/…", url.split('/').take(3).collect::<Vec<_>>().join("/"));
    assert_eq!([&changes[1]["operator"], &changes[1]["details"]["via"]], ["ada", "reload"]);
    assert_eq!(
        changes[1]["details"]["settings"],
        json!([
            { "name": r#"operators["tess"].role"#, "change": "changed", "from": "auditor", "to": "admin" },
            { "name": r#"operators["vic"].key"#, "change": "removed" },
            { "name": r#"operators["vic"].name"#, "change": "removed", "from": "vic" },
            { "name": r#"operators["vic"].role"#, "change": "removed", "from": "viewer" },
            { "name": "upstreams.docs.headers.role", "change": "changed" },
            { "name": r#"upstreams.docs.tools."a.b".approval"#, "change": "added", "to": true },
            { "name": "upstreams.docs.url", "change": "changed", "from": origin, "to": origin },
        ])
    );
    let all = json!(changes).to_string();
    assert!(!all.contains("-secret-") && !all.contains(&key("ada")), "{all}");

    gateway.edit_config("tools.echo", "toolz.echo");
    assert_eq!(reload(&gateway).await, 400);
    let refused = &revealed(&gateway, "config_refused", 1).await[0];
    assert!(refused["details"]["problem"].as_str().unwrap().contains("toolz"), "{refused}");
    assert_eq!(refused["operator"], "ada");

    // These may name any tenant's people.
    for (name, count) in [("ada", 2), ("tess", 0)] {
        let path = "/v1/receipts?event=config_changed&reveal=true";
        let (_, page) = gateway.api_as(&key(name), "GET", path, json!({})).await;
        assert_eq!(page["receipts"].as_array().unwrap().len(), count, "{page}");
    }

    assert!(gateway.stop(Signal::TERM).await);
    gateway.edit_config("toolz.echo", "timeout = '7s'\ntools.echo");
    gateway.serve(&[]).await;
    assert_eq!(
        revealed(&gateway, "config_changed", 3).await[2]["details"]["settings"],
        json!([{ "name": "upstreams.docs.timeout", "change": "added", "to": "7s" }])
    );
}

#[tokio::test]
async fn a_keys_events_have_its_terms_and_its_names() {
    let gateway = Gateway::before(&nowhere(), "").await;
    let terms = ["--group", "hr", "--scope", "read", "--expires", "90d"];
    let create = ["keys", "create", "--principal", "bob", "--tenant", "acme"];
    let made = gateway.json(&[&create[..], &terms].concat()).await;
    assert_eq!(
        revealed(&gateway, "key_created", 1).await[0]["details"],
        json!({ "groups": ["hr"], "scopes": ["read"], "expires_at": made["expires_at"] })
    );
    gateway.ok(&["keys", "revoke", made["id"].as_str().unwrap(), "--reason", "laptop lost"]).await;
    let search = ["receipts", "search", "--principal", "bob", "--tenant", "acme", "--reveal"];
    let found = gateway.json(&[&search[..], &["--event", "revoked"]].concat()).await;
    let revoked = &found[0]["revealed"];
    assert_eq!(
        [&revoked["details"]["key"], &revoked["reason"]],
        [&made["id"], &json!("laptop lost")]
    );
}

#[tokio::test]
async fn a_grants_events_have_its_time_and_its_uses() {
    let Rig { server: _server, gateway, alice } =
        Rig::with(Era::New, "tools.save.approval = true").await;
    assert!(alice.save("plan").await.is_pending());
    let before = seconds_now();
    let grant = gateway.approve(json!({ "uses": 2, "expires_in": "30m" })).await;
    alice.save("plan").await.text();
    let approved = &revealed(&gateway, "approved", 1).await[0]["details"];
    assert_eq!([&approved["tool"], &approved["uses"]], [&json!("save"), &json!(2)]);
    let seconds = |time: &Value| {
        time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second() as u64
    };
    assert!(
        (before + 1800..=seconds(&grant["expires_at"])).contains(&seconds(&approved["expires_at"]))
    );
    assert_eq!(revealed(&gateway, "approval_used", 1).await[0]["details"]["uses_left"], 1);
}

#[tokio::test]
async fn a_revocation_has_its_reason_and_its_time_to_cut_off_or_says_that_work_went_on() {
    let Rig { mut server, gateway, alice } = Rig::new(Era::New).await;
    let (gate, bob) = (gateway.gate("gate"), gateway.client(Era::New, "bob").await);
    let (_task, call, _other) =
        (alice.report(&gate).await, alice.hold(&gate).await, bob.report(&gate).await);
    let began = std::time::Instant::now();
    let revocation = gateway.json(&["revoke", "--principal", "alice", "--reason", "left"]).await;
    let (taken, id) = (began.elapsed().as_millis() as u64, revocation["id"].as_str().unwrap());
    assert_eq!(call.finish().await.code(), CANCEL);
    assert_eq!(gateway.event("cut_off").await["about"], id);
    let cut_off = &revealed(&gateway, "cut_off", 1).await[0];
    let details = &cut_off["details"];
    assert_eq!(
        json!([details["stopped"], details["calls"], details["tasks"]]),
        json!([true, 1, 1])
    );
    assert!((1..=taken).contains(&details["milliseconds"].as_u64().unwrap()), "{details}");
    assert_eq!(cut_off["principal"], "alice");
    gateway.ok(&["revocations", "lift", id, "--reason", "came back"]).await;
    assert_eq!(revealed(&gateway, "revoked", 1).await[0]["reason"], "left");
    assert_eq!(revealed(&gateway, "lifted", 1).await[0]["reason"], "came back");

    server.kill();
    gateway.revoke(json!({ "principal": "bob" })).await;
    let details = &revealed(&gateway, "cut_off", 2).await[1]["details"];
    assert_eq!(json!([details["stopped"], details["cancels_owed"]]), json!([false, 1]));
}

#[tokio::test]
async fn the_time_to_cut_off_includes_the_other_replicas_or_says_that_one_was_silent() {
    let mut fleet = Fleet::new(Era::New).await;
    // From its next start on, it knows that the other one runs.
    assert!(fleet.one.stop(Signal::TERM).await);
    fleet.one.serve(&[]).await;
    fleet.ready(true).await;
    let [_, there] = fleet.clients(Era::New, "alice").await;
    let call = there.hold(&fleet.one.gate("gate")).await;
    fleet.one.revoke(json!({ "principal": "alice" })).await;
    assert_eq!(call.finish().await.code(), CANCEL);
    assert_eq!(revealed(&fleet.one, "cut_off", 1).await[0]["details"]["stopped"], true);

    fleet.two.signal(Signal::STOP);
    // Its other threads run on until one of them has taken the signal.
    let stat = format!("/proc/{}/stat", fleet.two.child.as_ref().unwrap().id().unwrap());
    wait("it is frozen", async || std::fs::read_to_string(&stat).unwrap().contains(") T ")).await;
    fleet.one.revoke(json!({ "principal": "bob" })).await;
    let recorded = || fleet.one.receipts().iter().filter(|own| own["event"] == "cut_off").count();
    wait("the wait for it ends", async || recorded() == 2).await;
    fleet.two.signal(Signal::CONT);
    let details = &revealed(&fleet.one, "cut_off", 2).await[1]["details"];
    assert_eq!(details["stopped"], false);
    assert!(details["problem"].as_str().unwrap().contains("another replica"), "{details}");
}
