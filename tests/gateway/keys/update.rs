//! Other groups, scopes or another end for the same key.

use futures_util::future::join_all;
use rustix::process::Signal;

use super::*;
use crate::{changes::revealed, operators, permits};

again_on_redis! {
    a_demotion_cancels_what_it_forbids_and_nothing_else,
    a_lost_scope_ends_leases_and_work,
    running_work_follows_the_new_end,
    changes_at_once_do_not_undo_each_other,
    a_permit_is_decided_with_the_new_groups,
}

#[tokio::test]
async fn a_demotion_cancels_what_it_forbids_and_nothing_else() {
    for era in ERAS {
        let (server, mut gateway) = strict(era, TOOLS).await;
        let (key, gate) = (Holder::new(&gateway, era, json!({})).await, gateway.gate("gate"));
        let (alice, other) = (&key.client, Holder::new(&gateway, era, json!({})).await);
        let (forbidden, call) = (alice.report(&gate).await, alice.hold(&gate).await);
        let allowed = alice.start("report", json!({ "doc": "notes", "gate": gate })).await;
        let (_stream, others) = (alice.listen().await, other.client.hold(&gate).await);
        assert_eq!(alice.save("plan").await.text(), "saved");
        assert!(alice.tools().await.contains(&"hold".into()));

        let updated = key.demote(&gateway).await;
        assert_eq!((&updated["groups"], &updated["changed"]), (&json!(["staff"]), &json!(true)));
        assert!(text(&updated["warnings"][0]).contains(&other.id), "{updated}");
        assert_eq!((alice.save("plan").await.code(), saves(&server)), (DENY, 1));
        assert!(!alice.tools().await.contains(&"hold".into()));
        assert_eq!(call.finish().await.code(), CANCEL);
        assert_eq!(gateway.cancel_of(&forbidden).await["cause"], "denied");

        gateway.open("gate");
        assert_eq!(alice.fetch(&allowed).await.text(), "report on notes");
        assert_eq!(others.finish().await.text(), "held result");
        key.update(&gateway, json!({ "groups": ["writers"] })).await;
        assert_eq!(alice.save("plan").await.text(), "saved");
        assert_eq!(alice.status(&forbidden).await, "cancelled");
        let stopped = succeeded(key.ask(&gateway, "DELETE", "", json!({})).await)["stopped"].take();
        assert_eq!(stopped["streams_closed"], 1);

        assert!(gateway.stop(Signal::TERM).await);
        for command in ["verify", "replay"] {
            gateway.ok(&["receipts", command]).await;
        }
    }
}

/// Sealed work is not watched, so only the gate stands between the answer and its caller.
#[tokio::test]
async fn an_answer_in_flight_is_decided_with_the_new_groups() {
    let (_server, gateway) = strict(Era::New, SEALED).await;
    let gate = gateway.gate("gate");
    let demoted = Holder::new(&gateway, Era::New, json!({})).await;
    let changed = Holder::new(&gateway, Era::New, json!({})).await;
    let calls = [demoted.client.hold(&gate).await, changed.client.hold(&gate).await];
    demoted.demote(&gateway).await;
    changed.update(&gateway, json!({ "remove_groups": ["staff"] })).await;
    gateway.open("gate");
    let [withheld, shown] = calls;
    let withheld = withheld.finish().await;
    assert!(withheld.body["error"].is_object() && !withheld.mentions("held result"));
    assert_eq!(shown.finish().await.text(), "held result");
}

#[tokio::test]
async fn a_lost_scope_ends_leases_and_work() {
    let tables =
        "tools.echo = { effect = 'read', scopes = ['read'] }\ntools.hold.scopes = ['read']";
    let (server, gateway) = strict(Era::New, tables).await;
    let key = Holder::new(&gateway, Era::New, json!({ "scopes": ["read"] })).await;
    assert_eq!(key.client.echo().await.text(), "hello");
    let call = key.client.hold(&gateway.gate("gate")).await;
    key.update(&gateway, json!({ "scopes": [] })).await;
    assert_eq!((key.client.echo().await.code(), server.log.count("tools/call")), (DENY, 2));
    assert!(call.finish().await.body["error"].is_object());
    key.update(&gateway, json!({ "add_scopes": ["read"] })).await;
    assert_eq!(key.client.echo().await.text(), "hello");
}

#[tokio::test]
async fn running_work_follows_the_new_end() {
    let (_server, gateway) = strict(Era::New, TOOLS).await;
    let (gate, brief) = (gateway.gate("gate"), json!({ "expires_in": format!("{BRIEF_TOKEN}s") }));
    let begin = async |key: &Holder| {
        (key.client.listen().await, key.client.hold(&gate).await, key.client.report(&gate).await)
    };
    let shortened = Holder::new(&gateway, Era::New, json!({})).await;
    let (stream, call, task) = begin(&shortened).await;
    let extended = Holder::new(&gateway, Era::New, brief.clone()).await;
    let (_stream, kept_call, kept_task) = begin(&extended).await;
    assert!(extended.update(&gateway, json!({ "expires_at": null })).await["expires_at"].is_null());
    // This end comes after the one that the other key had.
    shortened.update(&gateway, brief).await;

    stream.finish().await;
    assert_eq!(call.finish().await.code(), CANCEL);
    assert_eq!(gateway.cancel_of(&task).await["cause"], "revoked");
    assert_eq!(shortened.client.echo().await.status, 401);
    gateway.open("gate");
    assert_eq!(kept_call.finish().await.text(), "held result");
    assert_eq!(extended.client.fetch(&kept_task).await.text(), "report on plan");
    let revoked = succeeded(extended.ask(&gateway, "DELETE", "", json!({})).await);
    assert_eq!(revoked["stopped"]["streams_closed"], 1);
}

#[tokio::test]
async fn changes_at_once_do_not_undo_each_other() {
    let (_server, gateway) = strict(Era::New, TOOLS).await;
    let key = Holder::new(&gateway, Era::New, json!({})).await;
    let add = |n: usize| key.update(&gateway, json!({ "add_groups": [format!("g{n}")] }));
    tokio::join!(join_all((0..8).map(add)), key.demote(&gateway));
    let groups = key.shown(&gateway).await["groups"].take();
    assert!(groups.as_array().unwrap().len() == 9 && !groups.to_string().contains("writers"));

    // Each event starts where another ended.
    let events = revealed(&gateway, "key_updated", 9).await;
    let mut now = json!(["staff", "writers"]);
    for _ in 0..events.len() {
        let next = events.iter().find(|event| event["details"]["before"]["groups"] == now);
        now = next.unwrap_or_else(|| panic!("{events:?}"))["details"]["after"]["groups"].clone();
    }
    assert_eq!(now, groups);
}

#[tokio::test]
async fn a_permit_is_decided_with_the_new_groups() {
    let server = worker_server(Era::New).await;
    let gateway = Gateway::before(&server.url(), permits::TABLES).await;
    gateway.set_policy(&WRITERS_ONLY.replace("document:plan", "document:payroll")).await;
    let (key, errand) = (Holder::new(&gateway, Era::New, json!({})).await, Errand::new());
    errand.start(&key.client, &[errand.wait()]).await;
    let commit = async |resource: &str| {
        gateway.commit(&errand.permit(), json!({ "action": "write", "resource": resource })).await.0
    };
    assert_eq!(commit("document:payroll").await, 200);
    key.rotate(&gateway, "0s").await;
    key.demote(&gateway).await;
    assert_eq!([commit("document:payroll").await, commit("document:notes").await], [403, 200]);
}

#[tokio::test]
async fn a_server_is_told_the_new_groups() {
    let (server, gateway) =
        strict(Era::New, "auth = { type = 'assertion', header = 'X-Caller' }").await;
    let key = Holder::new(&gateway, Era::New, json!({})).await;
    let told = || claims_of(text(&server.log.all().pop().unwrap()["headers"]["x-caller"]));
    let task = key.client.report(&gateway.gate("gate")).await;
    assert_eq!(told()["groups"], json!(["staff", "writers"]));
    key.update(&gateway, json!({ "groups": ["writers"] })).await;
    key.client.echo().await.result();
    assert_eq!(told()["groups"], json!(["writers"]));
    succeeded(gateway.api("POST", &format!("/v1/tasks/{task}/cancel"), json!({})).await);
    assert_eq!(told()["groups"], json!(["writers"]));
}

#[tokio::test]
async fn a_call_that_waits_for_its_approval_goes_out_under_the_key_as_it_is_then() {
    let tables = format!(
        "auth = {{ type = 'assertion', header = 'X-Caller' }}\n{}[approvals]\nhold = '50s'",
        TOOLS.replace("save = {", "save = { approval = true,")
    );
    let (server, gateway) = strict(Era::New, &tables).await;
    for (group, is_saved) in [("writers", false), ("staff", true)] {
        let key = Holder::new(&gateway, Era::New, json!({})).await;
        let (reply, ()) = tokio::join!(key.client.save("plan"), async {
            wait("the call waits", async || !gateway.pending().await.is_empty()).await;
            key.rotate(&gateway, "0s").await;
            key.update(&gateway, json!({ "remove_groups": [group] })).await;
            gateway.approve(json!({})).await;
        });
        assert_eq!((reply.mentions("saved"), saves(&server)), (is_saved, is_saved.into()));
    }
    let sent = server.log.of("tools/call").remove(0);
    assert_eq!(claims_of(text(&sent["headers"]["x-caller"]))["groups"], json!(["writers"]));
}

#[tokio::test]
async fn a_bad_or_foreign_update_changes_nothing() {
    let tables =
        operators::operators(&[("vic", "viewer", ""), ("ada", "admin", "tenant = 'acme'")]);
    let (_server, gateway) = strict(Era::New, &tables).await;
    let key = Holder::new(&gateway, Era::New, json!({ "tenant": "globex" })).await;
    for (body, words) in [
        (json!({}), "say what to change"),
        (json!({ "reason": "none" }), "say what to change"),
        (json!({ "principal": "bob" }), "unknown field"),
        (json!({ "groups": [""] }), "is empty"),
        (json!({ "groups": [], "add_groups": ["a"] }), "either give all"),
        (json!({ "add_scopes": ["a"], "remove_scopes": ["a"] }), "both added and removed"),
        (json!({ "groups": [], "expires_at": "2001-01-01" }), "has passed"),
        (json!({ "expires_in": "1h", "expires_at": "2999-01-01" }), "not both"),
        (json!({ "add_groups": Vec::from_iter((0..10_000).map(|n| n.to_string())) }), "at most"),
    ] {
        let (status, refusal) = key.ask(&gateway, "PATCH", "", body).await;
        assert!(status == 400 && text(&refusal["error"]).contains(words), "{words}: {refusal}");
    }
    let path = format!("/v1/keys/{}", key.id);
    for (name, statuses) in [("vic", [200, 403, 403]), ("ada", [404; 3])] {
        let (operator, rotate) = (operators::key(name), format!("{path}/rotate"));
        let answers = [
            gateway.api_as(&operator, "GET", &path, json!({})).await.0,
            gateway.api_as(&operator, "PATCH", &path, json!({ "groups": [] })).await.0,
            gateway.api_as(&operator, "POST", &rotate, json!({})).await.0,
        ];
        assert_eq!(answers, statuses, "{name}");
    }
    let typo = key.update(&gateway, json!({ "remove_groups": ["Writers"] })).await;
    assert!(text(&typo["warnings"][0]).contains(r#"no group "Writers""#), "{typo}");
    assert!(
        typo["changed"] == false && typo["updated_at"].is_null() && typo["rotated_at"].is_null()
    );
    assert_eq!(key.client.save("plan").await.text(), "saved");
    let dated = key.update(&gateway, json!({ "expires_at": "2999-06-30" })).await;
    assert_eq!(dated["expires_at"], "2999-06-30T23:59:59.999Z");
}

#[tokio::test]
async fn a_command_takes_a_principal_only_where_that_is_clear() {
    let (_server, gateway) = strict(Era::New, TOOLS).await;
    let of =
        async |tenant: &str| Holder::new(&gateway, Era::New, json!({ "tenant": tenant })).await;
    let (laptop, phone, namesake) = (of("acme").await, of("acme").await, of("globex").await);
    let demote = async |which: &[&str]| {
        gateway.run(&[&["keys", "update", "--remove-group", "writers"], which].concat()).await
    };
    for (which, words) in [
        (&["alice", "--all"][..], "add --tenant"),
        (&["alice", "--tenant", "acme"], &*phone.id),
        (&["alise"], "neither a key's id"),
        (&[&*laptop.client.token], "not the key itself"),
        (&[&*laptop.id, "--all"], "goes with a principal's name"),
    ] {
        let refused = demote(which).await;
        assert!(!refused.ok && refused.err.contains(words), "{which:?}: {}", refused.err);
        assert!(!refused.err.contains(&laptop.client.token));
    }
    assert_eq!(gateway.list("keys", "group=writers").await.len(), 3);

    let demoted = demote(&["alice", "--tenant", "acme", "--all", "--reason", "moved"]).await;
    assert!(demoted.ok && demoted.out.matches("is in force").count() == 2, "{}", demoted.out);
    assert_eq!(demoted.err, "");
    assert_eq!(column(&gateway.list("keys", "group=writers").await, "/id"), [json!(namesake.id)]);
    assert_eq!(revealed(&gateway, "key_updated", 2).await[0]["reason"], "moved");

    let update = async |more: &[&str]| {
        gateway.json(&[&["keys", "update", "alice", "--tenant", "globex"], more].concat()).await
    };
    let dated = update(&["--no-groups", "--scope", "a", "--expires", "2999-06-30"]).await;
    assert_eq!(
        json!([dated["groups"], dated["scopes"], dated["expires_at"]]),
        json!([[], ["a"], "2999-06-30T23:59:59.999Z"])
    );
    assert_eq!(update(&["--group", "b"]).await["expires_at"], dated["expires_at"]);
    assert!(update(&["--expires", "never"]).await["expires_at"].is_null());
    let revoked = gateway.json(&["keys", "revoke", "alice", "--tenant", "acme", "--all"]).await;
    assert_eq!(revoked["revocations"].as_array().unwrap().len(), 2);
    assert_eq!(gateway.json(&["keys", "show", "alice"]).await["id"], namesake.id);
}
