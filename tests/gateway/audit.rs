//! An auditor's questions, answered from the receipts.

use rustix::process::Signal;

use crate::{
    operators::{key, operators},
    support::*,
};

const POLICY: &str = "permit (principal, action, resource);\r
// forbid (principal, action, resource == Resource::\"document:plan\");\r
forbid (principal, action, resource == Resource::\"document:plan\");\r
@approval\r
forbid (principal, action, resource == Resource::\"document:payroll\");";

#[tokio::test]
async fn who_read_payroll_that_day_and_who_approved_it() {
    let more =
        format!("{TOOLS}{}", operators(&[("dana", "approver", ""), ("otto", "auditor", "")]));
    let Rig { server: _server, mut gateway, alice } = Rig::with(Era::New, &more).await;
    gateway.set_policy(POLICY).await;
    let (odd, payroll) = (
        gateway.client(Era::New, "=1+1,\"x\"\n\x1b[2J").await,
        json!({ "doc": "payroll", "text": "t" }),
    );
    assert!(alice.call("save", payroll.clone()).await.is_pending());
    let path =
        format!("/v1/approvals/{}/approve", gateway.pending().await[0]["id"].as_str().unwrap());
    assert_eq!(
        gateway.api_as(&key("dana"), "POST", &path, json!({ "reason": "quarter's end" })).await.0,
        200
    );
    alice.call("save", payroll).await.text();
    odd.save("notes").await.text();
    let denied = alice.save("plan").await.data()["receipt"].as_str().unwrap().to_owned();
    assert!(gateway.stop(Signal::TERM).await);

    gateway.env.push(("LEASEGATE_OPERATOR_KEY", key("otto")));
    let receipts = gateway.receipts();
    let day = receipts.iter().find(|own| own["grant"].is_string()).unwrap()["time"]
        .as_str()
        .unwrap()
        .get(..10)
        .unwrap();
    let search = ["receipts", "search", "--resource", "document:payroll", "--verdict", "allow"];
    assert!(!gateway.ok(&[&search[..], &["--format", "csv"]].concat()).await.contains("alice"));
    assert_eq!(gateway.json(&[&search[..], &["--until", "2000-01-01"]].concat()).await, json!([]));
    let found = gateway.json(&[&search[..], &["--on", day, "--reveal"]].concat()).await;
    assert!(!found[0].is_null());
    for names in found.as_array().unwrap().iter().map(|own| &own["revealed"]) {
        assert_eq!(
            [&names["principal"], &names["approved_by"], &names["reason"]],
            ["alice", "dana", "quarter's end"]
        );
    }
    let looks = gateway.json(&["receipts", "search", "--event", "revealed", "--reveal"]).await;
    assert!(
        looks[0]["revealed"]["operator"] == "otto"
            && looks[0]["revealed"]["reason"].as_str().unwrap().contains("payroll")
    );

    let why = gateway.ok(&["receipts", "explain", &denied]).await;
    assert!(
        why.contains("Policy denied it.")
            && why.contains("main.cedar:3 (forbid)")
            && !why.contains("alice"),
        "{why}"
    );
    assert!(gateway.ok(&["receipts", "explain", &denied, "--reveal"]).await.contains("alice"));

    let csv = gateway
        .ok(&["receipts", "export", "--resource", "document:notes", "--reveal", "--format", "csv"])
        .await;
    let row: std::collections::HashMap<String, String> =
        csv::Reader::from_reader(csv.as_bytes()).deserialize().next().unwrap().unwrap();
    assert_eq!(row["principal"], "'=1+1,\"x\"\n\x1b[2J");
    let table = gateway
        .ok(&["receipts", "search", "--resource", "document:notes", "--reveal", "--limit", "1"])
        .await;
    assert!(table.lines().count() == 2 && !table.contains('\x1b'), "{table}");

    for (flag, value, problem) in
        [("--event", "aproved", "approved"), ("--since", "2999-01-01", "earlier")]
    {
        let refused =
            gateway.run(&["receipts", "search", "--until", "2998-01-01", flag, value]).await;
        assert!(!refused.ok && refused.err.contains(problem), "{}", refused.err);
    }
    gateway.ok(&["receipts", "search", "--event", "signal"]).await;

    gateway.write("next/all.cedar", &format!("\u{feff}{ALLOW}"));
    let changes = gateway.ok(&["receipts", "replay", "--policy", "next"]).await;
    assert!(
        changes.contains(&format!("{denied}  deny -> allow"))
            && changes.contains("would change 2."),
        "{changes}"
    );
    assert!(
        gateway
            .ok(&["receipts", "replay", "--policy", "policies"])
            .await
            .contains("would change 0.")
    );
}

#[tokio::test]
async fn several_replicas_chains_verify_with_the_public_key_alone() {
    let mut fleet = Fleet::new(Era::New).await;
    for client in fleet.clients(Era::New, "alice").await {
        client.save("plan").await.text();
    }
    let (auditor, public_key) = (Gateway::empty(), fleet.one.ok(&["receipts", "public-key"]).await);
    for (name, gateway) in [("a", &mut fleet.one), ("b", &mut fleet.two)] {
        assert!(gateway.stop(Signal::TERM).await);
        for file in gateway.segments() {
            auditor.write(
                &format!("{name}/{}", file.file_name().unwrap().display()),
                &std::fs::read_to_string(&file).unwrap(),
            );
        }
    }
    let verify = async |key: &str| {
        auditor.run(&["receipts", "verify", "--dir", "a", "--dir", "b", "--public-key", key]).await
    };
    let whole = verify(&public_key).await;
    assert!(
        whole.ok && whole.out.matches("is signed up to").count() == 2,
        "{}{}",
        whole.out,
        whole.err
    );
    assert!(!verify(&"ab".repeat(32)).await.ok);
    let file = format!("b/{}", fleet.two.segments()[0].file_name().unwrap().display());
    let name = fleet.one.segments()[0].file_name().unwrap().display().to_string();
    auditor.write(&format!("c/0{name}"), &auditor.read(&format!("a/{name}")));
    let renamed =
        auditor.run(&["receipts", "verify", "--dir", "c", "--public-key", &public_key]).await;
    assert!(renamed.err.contains("a different replica"), "{}", renamed.err);
    auditor.write(&file, &auditor.read(&file).replace("\"save\"", "\"echo\""));
    let edited = verify(&public_key).await;
    assert!(edited.err.contains("was edited"), "{}", edited.err);
    assert_eq!(edited.out.matches("is signed up to").count(), 1, "{}", edited.out);
}
