//! What the admin API says of approvals and withheld results: who decided, and what still holds.

use crate::{
    operators::{key, operators},
    support::*,
};

const WHY: &str = "ticket 4411\nchecked by phone";

fn staff() -> String {
    operators(&[
        ("dana", "approver", ""),
        ("erik", "approver", ""),
        ("ally", "approver", "calls_as = 'alice'"),
        ("vic", "viewer", ""),
    ])
}

async fn held(gateway: &Gateway) -> Vec<Value> {
    gateway.list("quarantine", "").await
}

/// Finishes a task, and withholds its result. Returns the task, and the result's path in the API.
async fn withhold(gateway: &Gateway, owner: &Client) -> (String, String) {
    let task = owner.start("report", json!({ "doc": "plan" })).await;
    owner.fetch(&task).await.text();
    gateway.forbid(NO_PLAN).await;
    assert_eq!(owner.fetch(&task).await.code(), QUARANTINE);
    (task, format!("/v1/quarantine/{}", held(gateway).await[0]["id"].as_str().unwrap()))
}

async fn declassify(gateway: &Gateway, operator: &str, path: &str) -> (u16, Value) {
    let (path, body) = (format!("{path}/declassify"), json!({ "reason": WHY }));
    gateway.api_as(&key(operator), "POST", &path, body).await
}

#[tokio::test]
async fn a_ruling_says_who_made_it_when_and_why() {
    let more = format!("tools.echo.approval = true\n{}", staff());
    let Rig { server: _server, gateway, alice } = Rig::with(Era::New, &more).await;
    for (text, ruling, by, decision, status) in [
        ("one", "approve", "dana", "approved", "used"),
        ("two", "deny", "erik", "denied", "denied"),
    ] {
        let call = async || alice.call("echo", json!({ "text": text })).await;
        assert!(call().await.is_pending());
        let [request] = &*gateway.pending().await else { panic!() };
        assert!(request["decision"].is_null() && request["decided_by"].is_null());
        let id = request["id"].as_str().unwrap();
        let rule = async |by, ruling| {
            let path = format!("/v1/approvals/{id}/{ruling}");
            gateway.api_as(&key(by), "POST", &path, json!({ "reason": WHY })).await
        };
        assert_eq!(rule(by, ruling).await.1["decided_by"], by);
        let (code, late) = rule("ally", "deny").await;
        assert!(
            code == 409 && late.to_string().contains(&format!("{by} has {decision} it")),
            "{late}"
        );
        call().await;

        let [ruled] = &*gateway.list("approvals", &format!("search={id}")).await else { panic!() };
        let said = ["status", "decision", "decided_by", "reason"].map(|name| ruled[name].as_str());
        assert_eq!(said, [status, decision, by, WHY].map(Some));
        assert!(ruled["decided_at"].as_str() >= ruled["created_at"].as_str());
        let shown = gateway.ok(&["approvals", "show", id]).await;
        assert!(shown.contains("ticket 4411\n               checked by phone\n"), "{shown}");
    }
    let table = gateway.ok(&["approvals", "list", "--all"]).await;
    assert!(table.contains("erik") && table.contains("ticket 4411 checked by phone"), "{table}");
}

#[tokio::test]
async fn approvals_have_a_summary_and_can_be_filtered_and_paged() {
    let more = TOOLS.replace("pay = {", "pay = { approval = true,") + &staff();
    let Rig { server: _server, gateway, alice } = Rig::with(Era::New, &more).await;
    let bob = gateway.client(Era::New, "bob").await;
    for (client, amount) in [(&alice, 7101), (&bob, 7102), (&alice, 7103)] {
        let arguments =
            json!({ "a": "x".repeat(99), "b": 1, "c": { "d": 2 }, "e": "f", "amount": amount });
        assert!(client.call("pay", arguments).await.is_pending());
    }
    let page = async |query: &str| {
        gateway.api("GET", &format!("/v1/approvals?{query}"), json!({})).await.1
    };
    let amounts = |page: &Value| {
        json!(Vec::from_iter(
            page["approvals"].as_array().unwrap().iter().map(|own| &own["summary"][0]["value"])
        ))
    };
    let first = page("order=newest&limit=2").await;
    assert_eq!((amounts(&first), &first["total"]), (json!(["7103", "7102"]), &json!(3)));
    let rest =
        page(&format!("order=newest&limit=2&after={}", first["next"].as_str().unwrap())).await;
    assert_eq!((amounts(&rest), &rest["next"]), (json!(["7101"]), &json!(null)));
    let pairs = [
        ("amount", "7101".into()),
        ("b", "1".into()),
        ("c.d", "2".into()),
        ("a", format!("\"{}…", "x".repeat(59))),
    ];
    let summary = pairs.map(|(name, value): (_, String)| json!({ "name": name, "value": value }));
    assert_eq!(
        (&rest["approvals"][0]["summary"], &rest["approvals"][0]["summary_omits"]),
        (&json!(summary), &json!(1))
    );
    for (query, expected) in [
        ("principal=bob", json!(["7102"])),
        ("search=ALI&tool=pay", json!(["7101", "7103"])),
        ("upstream=other", json!([])),
    ] {
        assert_eq!(amounts(&page(query).await), expected, "{query}");
    }
    assert!(gateway.ok(&["approvals", "list", "--principal", "bob"]).await.contains("amount=7102"));

    // A viewer learns no argument, by a search either.
    let path = format!("/v1/approvals?search={}", "x".repeat(20));
    for (name, found) in [("dana", 3), ("vic", 0)] {
        assert_eq!(gateway.api_as(&key(name), "GET", &path, json!({})).await.1["total"], found);
    }
    let seen = gateway.api_as(&key("vic"), "GET", "/v1/approvals", json!({})).await.1;
    assert_eq!(amounts(&seen), json!([null, null, null]));
}

#[tokio::test]
async fn a_discarded_result_stays_discarded_when_its_owner_polls() {
    for era in ERAS {
        let Rig { server: _server, gateway, alice } = Rig::new(era).await;
        let other = alice.start("report", json!({ "doc": "plan" })).await;
        alice.fetch(&other).await.text();
        let (task, path) = withhold(&gateway, &alice).await;
        assert_eq!(gateway.api("DELETE", &path, json!({})).await.0, 200);
        for task in [&task, &other, &task] {
            assert_eq!(alice.fetch(task).await.code(), QUARANTINE);
        }
        let [left] = &*held(&gateway).await else { panic!() };
        assert_eq!(left["task"], other);
        let body = json!({ "reason": WHY });
        assert_eq!(gateway.api("POST", &format!("{path}/declassify"), body).await.0, 404);
        assert!(gateway.receipts().iter().filter(|own| own["event"] == "quarantined").count() <= 2);
    }
}

#[tokio::test]
async fn a_declassification_names_its_operator_and_is_shown_only_while_it_holds() {
    let Rig { server: _server, gateway, alice } =
        Rig::with(Era::New, &(TOOLS.to_owned() + &staff())).await;
    let (task, path) = withhold(&gateway, &alice).await;
    let state = async || {
        let own = held(&gateway).await.remove(0);
        let release = &own["declassification"];
        json!([
            own["status"],
            own["declassified"],
            release["by"],
            release["holds"],
            release["at"].is_string()
        ])
    };
    assert_eq!(state().await, json!(["withheld", null, null, null, false]));
    assert_eq!(declassify(&gateway, "dana", &path).await.0, 200);
    assert_eq!(state().await, json!(["declassified", WHY, "dana", true, true]));
    assert_eq!(gateway.list("quarantine", "status=withheld").await.len(), 0);

    let revocation = gateway.revoke(json!({ "principal": "alice" })).await;
    let (status, refusal) = declassify(&gateway, "erik", &path).await;
    assert!(status == 409 && refusal.to_string().contains("owner is revoked"), "{refusal}");
    assert_eq!(held(&gateway).await[0]["obstacle"], refusal["error"]);
    gateway.lift(&revocation).await;
    assert_eq!(state().await, json!(["withheld", null, "dana", false, true]));
    assert_eq!(alice.fetch(&task).await.code(), QUARANTINE);

    assert_eq!(declassify(&gateway, "erik", &path).await.0, 200);
    assert_eq!(state().await, json!(["declassified", WHY, "erik", true, true]));
    assert_eq!(alice.fetch(&task).await.text(), "report on plan");
}

#[tokio::test]
async fn a_withheld_result_expires_with_its_task() {
    let more = format!("{TOOLS}{}[limits]\ntask_ttl = '10m'", staff());
    let Rig { server: _server, gateway, alice } = Rig::with_clock(Era::New, &more).await;
    let (task, path) = withhold(&gateway, &alice).await;
    let (before, end) =
        (held(&gateway).await.remove(0), gateway.lease_record(&task).await["expires_at"].take());
    assert!(
        before["expires_at"] == end && before["kept_until"].as_str() > end.as_str(),
        "{before}"
    );
    assert!(before["obstacle"].is_null());

    gateway.set_clock("+601");
    wait("it has expired", async || held(&gateway).await[0]["status"] == "expired").await;
    let (status, refusal) = declassify(&gateway, "dana", &path).await;
    assert!(status == 409 && refusal.to_string().contains("task has expired"), "{refusal}");
    assert_eq!(alice.about("tasks/get", &task).await.code(), INVALID_PARAMS);
    assert!(!gateway.receipts().iter().any(|own| own["event"] == "declassified"));
    assert_eq!(gateway.api("GET", &path, json!({})).await.1["expires_at"], end);
}

#[tokio::test]
async fn nobody_reads_or_releases_their_own_withheld_result() {
    let Rig { server: _server, gateway, alice } =
        Rig::with(Era::New, &(TOOLS.to_owned() + &staff())).await;
    let (task, path) = withhold(&gateway, &alice).await;
    for (name, is_own, status) in [("ally", true, 403), ("dana", false, 200)] {
        let listed = gateway.api_as(&key(name), "GET", "/v1/quarantine", json!({})).await.1;
        assert_eq!(listed["quarantine"][0]["own"], is_own);
        let (code, read) = gateway.api_as(&key(name), "GET", &path, json!({})).await;
        assert_eq!((code, read.to_string().contains("report on")), (status, !is_own));
        assert_eq!(declassify(&gateway, name, &path).await.0, status);
        assert_eq!(alice.fetch(&task).await.mentions("report on"), !is_own);
    }
}

#[tokio::test]
async fn a_refusal_gives_its_receipt_and_a_bad_reason_gets_a_sentence() {
    let more = TOOLS.replace("echo = {", "echo = { approval = true,");
    let Rig { server: _server, gateway, alice } = Rig::with(Era::New, &more).await;
    assert!(alice.echo().await.is_pending());
    let [request] = &*gateway.pending().await else { panic!() };
    for (reason, words) in [
        (" \n".into(), "the reason is empty; please fill it in"),
        ("é".repeat(515), "the reason is too long; please shorten it by 3 characters"),
    ] {
        let refused = gateway.rule(request, "deny", json!({ "reason": reason })).await;
        assert_eq!(refused, (400, json!({ "error": words })));
    }
    assert_eq!(gateway.rule(request, "deny", json!({ "reason": "é".repeat(512) })).await.0, 200);
    gateway.forbid(NO_PLAN).await;
    for refused in [alice.echo().await, alice.save("plan").await] {
        let (message, receipt) = (&refused.body["error"]["message"], &refused.data()["receipt"]);
        assert!(message.as_str().unwrap().contains(receipt.as_str().unwrap()), "{message}");
    }
}

again_on_redis! {
    a_ruling_says_who_made_it_when_and_why,
    a_discarded_result_stays_discarded_when_its_owner_polls,
    a_declassification_names_its_operator_and_is_shown_only_while_it_holds,
}
