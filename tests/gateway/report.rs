//! The auditor's report: a page and spreadsheets that are whole, or say what they lack.

use std::{collections::HashMap, fs};

use rustix::process::Signal;

use crate::{
    operators::{key, operators},
    support::*,
};

const ODD: &str = "=1+1<script>alert(1)</script>\u{202e}";
const ASKS: &str = "@approval forbid (principal, action, resource == Tool::\"pay\");";

type Row = HashMap<String, String>;

fn sheet(gateway: &Gateway, file: &str) -> Vec<Row> {
    let text = gateway.read(file);
    let text = text.strip_prefix('\u{feff}').unwrap();
    csv::Reader::from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect()
}

/// The cells of the one row that has `wanted`.
fn cells<const N: usize>(rows: &[Row], wanted: &[(&str, &str)], columns: [&str; N]) -> [String; N] {
    let found = rows.iter().filter(|row| wanted.iter().all(|(name, own)| row[*name] == *own));
    let [row] = Vec::from_iter(found)[..] else { panic!("not one has {wanted:?}: {rows:#?}") };
    columns.map(|name| row[name].clone())
}

/// The words of a section of the page, without its markup.
fn section(page: &str, title: &str) -> String {
    let body = page.split_once(&format!("<h2>{title}</h2>")).unwrap().1;
    let pieces = body.split_once("</section>").unwrap().0.split('<');
    let texts = pieces.filter_map(|piece| Some(piece.split_once('>')?.1));
    Vec::from_iter(texts.flat_map(str::split_whitespace)).join(" ")
}

fn assert_has(page: &str, title: &str, phrases: &[&str]) {
    let words = section(page, title);
    phrases.iter().for_each(|phrase| assert!(words.contains(phrase), "{title}: {phrase}: {words}"));
}

/// Two tenants call, are refused, are approved and are revoked.
async fn a_busy_day() -> (Peer, Gateway) {
    let staff = operators(&[
        ("dana", "approver", ""),
        ("otto", "auditor", ""),
        ("tess", "auditor", "tenant = 'acme'"),
    ]);
    let Rig { server, gateway, alice } = Rig::with(Era::New, &format!("{TOOLS}{staff}")).await;
    gateway.forbid(&format!("{NO_PLAN}\n{ASKS}")).await;
    let odd = gateway.member(Era::New, "acme", ODD).await;
    let gus = gateway.member(Era::New, "globex", "gus").await;
    for client in [&alice, &alice, &odd, &gus] {
        client.save("notes").await.text();
    }
    assert_eq!(alice.save("plan").await.code(), DENY);
    for (amount, ruling, reason) in [(40, "approve", "ticket <7>"), (9000, "deny", "too much")] {
        assert!(alice.call("pay", json!({ "amount": amount })).await.is_pending());
        let id = gateway.pending().await[0]["id"].as_str().unwrap().to_owned();
        let (path, body) = (format!("/v1/approvals/{id}/{ruling}"), json!({ "reason": reason }));
        assert_eq!(gateway.api_as(&key("dana"), "POST", &path, body).await.0, 200);
        alice.call("pay", json!({ "amount": amount })).await;
    }
    assert_eq!(server.log.count("tools/call"), 5);
    gateway.revoke(json!({ "principal": "alice", "reason": "left the project" })).await;
    gateway.revoke(json!({ "principal": "gus", "reason": "contract ended" })).await;
    assert_eq!(alice.echo().await.status, 401);
    gateway.event("credential_refused").await;
    (server, gateway)
}

#[tokio::test]
async fn a_stopped_gateways_report_says_who_did_what_and_keeps_users_text_as_text() {
    let (_server, mut gateway) = a_busy_day().await;
    assert!(gateway.stop(Signal::TERM).await);
    gateway.env.push(("LEASEGATE_OPERATOR_KEY", key("otto")));
    assert_eq!(gateway.json(&["receipts", "report", "all"]).await["missing"], json!([]));

    let page = gateway.read("all/report.html");
    assert_has(&page, "What is missing", &["Nothing."]);
    assert_has(
        &page,
        "Summary",
        &["9 tool calls", "3 people", "1 approvals given", "2 revocations 1 policy changes"],
    );
    assert_has(&page, "Calls by day", &["5 allowed", "2 pending", "2 refused"]);
    assert_has(&page, "Usage by person", &["alice acme 7 0 3 2 2", "gus globex 1 0 1 0 0"]);
    assert_has(&page, "Usage by tool", &["save docs 5 0 4 0 1", "pay docs 4 0 1 2 1"]);
    assert_has(
        &page,
        "Refusals",
        &["docs / save document:plan policy: main.cedar:2@", "an approver denied it"],
    );
    assert_has(&page, "Refused credentials", &["alice acme", "revoked key 1"]);
    let rulings = ["pay docs approved dana", "ticket &lt;7&gt; 1 of 1", "denied dana", "too much"];
    assert_has(&page, "Approvals", &rulings);
    assert_has(&page, "Revocations", &["principal alice admin-token", "left the project", " ms"]);
    let changes =
        ["a file was edited", "main.cedar changed", "document:plan", "upstreams.docs.url"];
    assert_has(&page, "Changes of policy and config", &changes);
    assert_has(&page, "New keys", &["gus globex", "never"]);
    assert!(page.contains(r"=1+1&lt;script&gt;alert(1)&lt;/script&gt;\u{202e}"));
    for active in ["<script", "\u{202e}", "src=", "href=", "url(", "@import"] {
        assert!(!page.contains(active), "{active}");
    }

    let calls = sheet(&gateway, "all/calls.csv");
    let columns = ["principal", "facts", "approved_by", "reason"];
    assert_eq!(
        cells(&calls, &[("tool", "pay"), ("outcome", "succeeded")], columns),
        ["alice", r#"{"amount":40}"#, "dana", "ticket <7>"]
    );
    assert_eq!(
        cells(&calls, &[("tool", "save"), ("outcome", "refused")], ["resources", "rules"]),
        [r#"["document:plan"]"#, r#"["main.cedar:2"]"#]
    );
    let guarded = format!("'{ODD}");
    let [duration] = cells(&calls, &[("principal", &guarded), ("tool", "save")], ["duration_ms"]);
    duration.parse::<u64>().unwrap();
    assert_eq!(calls.iter().filter(|row| row["method"] == "tools/call").count(), 9);
    let usage = sheet(&gateway, "all/usage.csv");
    assert_eq!(cells(&usage, &[("by", "tenant"), ("tenant", "acme")], ["calls"]), ["8"]);
    let events = sheet(&gateway, "all/events.csv");
    let [details] = cells(&events, &[("event", "cut_off"), ("principal", "gus")], ["details"]);
    assert_eq!(details.parse::<Value>().unwrap()["stopped"], true);
}

#[tokio::test]
async fn a_tenants_report_has_nothing_of_another_tenant() {
    let (_server, mut gateway) = a_busy_day().await;
    gateway.revoke(json!({ "session": "a login of gus" })).await;
    gateway.revoke(json!({ "issuer": "https://globex.example" })).await;
    let admin = gateway.admin.clone();
    let report = ["receipts", "report", "--admin", &admin];
    for (operator, more) in [("otto", &["--tenant", "acme"][..]), ("tess", &[])] {
        gateway.env = vec![("LEASEGATE_OPERATOR_KEY", key(operator))];
        gateway.ok(&[&report[..], &[operator], more].concat()).await;
        for file in ["report.html", "calls.csv", "usage.csv", "events.csv"] {
            let text = gateway.read(&format!("{operator}/{file}"));
            assert!(text.contains("alice"), "{file}");
            for foreign in ["gus", "globex", "contract ended", "forbid (", "upstreams.docs"] {
                assert!(!text.contains(foreign), "{operator}/{file} has {foreign}");
            }
        }
    }
    let page = gateway.read("otto/report.html");
    assert_has(&page, "Revocations", &["left the project", " ms"]);
    assert_has(&page, "Changes of policy and config", &["policy changed a file was edited"]);
    assert_has(
        &page,
        "What is missing",
        &["without their rules and settings", "1 revocations are left out"],
    );
    assert_has(
        &gateway.read("tess/report.html"),
        "What is missing",
        &["lacks what names no tenant"],
    );
    assert_has(&gateway.read("tess/report.html"), "Revocations", &["does not see the others"]);

    // None of these leaves anything behind, or harms the report that is there.
    let names = || fs::read_dir(gateway.path("")).unwrap().count();
    let (before, mut refused) = (names(), Vec::new());
    for (operator, more) in [
        ("tess", &["other", "--tenant", "globex"][..]),
        ("dana", &["other"]),
        ("otto", &["other", "--since", "2999-01-01"]),
        ("otto", &["otto"]),
    ] {
        let mut command = gateway.command(&[&report[..], more].concat());
        let output = command.env("LEASEGATE_OPERATOR_KEY", key(operator)).output().await.unwrap();
        assert!(!output.status.success());
        refused.push(String::from_utf8(output.stderr).unwrap());
    }
    for (said, words) in refused.iter().zip(["one tenant", "an auditor", "in the past", "exists"]) {
        assert!(said.contains(words), "{said}");
    }
    assert_eq!((names(), gateway.read("otto/report.html")), (before, page));
}

#[tokio::test]
async fn a_report_covers_every_replica_and_names_one_that_is_stopped() {
    let mut fleet = Fleet::new(Era::New).await;
    fleet.one.client(Era::New, "alice").await.save("plan").await.text();
    fleet.two.client(Era::New, "bob").await.save("plan").await.text();
    let savers = |gateway: &Gateway, folder: &str| {
        let calls = sheet(gateway, &format!("{folder}/calls.csv")).into_iter();
        Vec::from_iter(
            calls.filter(|row| row["tool"] == "save").map(|row| row["principal"].clone()),
        )
    };
    fleet.one.ok(&["receipts", "report", "both"]).await;
    assert_eq!(savers(&fleet.one, "both"), ["alice", "bob"]);
    assert!(!fleet.one.read("both/report.html").contains("did not answer"));

    assert!(fleet.two.stop(Signal::TERM).await);
    let ran = fleet.one.run(&["receipts", "report", "one"]).await;
    let gap = format!("1 of 2 replicas did not answer ({})", fleet.two.replica());
    assert!(ran.ok && ran.err.contains(&gap), "{}", ran.err);
    assert_has(&fleet.one.read("one/report.html"), "What is missing", &[&gap]);
    assert_eq!(savers(&fleet.one, "one"), ["alice"]);
}

#[tokio::test]
async fn the_page_says_what_is_erased_what_is_too_old_and_which_table_is_cut() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::New).await;
    alice.save("plan").await.text();
    assert!(gateway.stop(Signal::TERM).await);
    gateway.receipt_files(".key").iter().for_each(|file| fs::remove_file(file).unwrap());
    gateway.serve(&[]).await;
    let bob = gateway.client(Era::New, "bob").await;
    // Together these are more than one page of the admin API.
    for number in 0..1001 {
        bob.call(&format!("tool{number}"), json!({})).await;
    }
    gateway.ok(&["receipts", "report", "month", "--since", "30d", "--until", "2999-01-01"]).await;
    let page = gateway.read("month/report.html");
    let gaps = [
        "reaches back before the oldest receipt",
        "has not ended",
        "have been erased",
        "&quot;Refusals&quot; is cut to 500 rows",
    ];
    assert_has(&page, "What is missing", &gaps);
    assert_eq!(section(&page, "Refusals").matches("unknown tool").count(), 500);
    let calls = sheet(&gateway, "month/calls.csv");
    assert_eq!(calls.iter().filter(|row| row["flaw"] == "unknown_tool").count(), 1001);
    assert_eq!(cells(&calls, &[("tool", "save")], ["principal", "outcome"]), ["", "succeeded"]);
}

#[tokio::test]
async fn the_page_says_that_retention_has_removed_a_part_of_its_period() {
    let Rig { server: _server, gateway, alice } =
        Rig::with(Era::New, "[receipts]\nretention = '1s'").await;
    alice.save("plan").await.text();
    let saves = || gateway.receipts().iter().any(|line| line["tool"] == "save");
    assert!(saves());
    wait("its receipt is removed", async || !saves()).await;
    gateway.ok(&["receipts", "report", "all"]).await;
    assert_has(&gateway.read("all/report.html"), "What is missing", &["have been removed"]);
}
