//! Making keys: many from a file, and none for a mistyped name unawares.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use tokio::io::AsyncWriteExt;

use crate::support::*;

again_on_redis! {
    a_spreadsheets_file_gives_keys_that_work,
    a_second_run_doubles_nobodys_key,
    keys_that_cannot_be_written_are_revoked,
    a_name_that_nothing_knows_is_questioned,
    the_largest_file_is_imported_whole,
}

const POLICY: &str = r#"
permit (principal, action == Action::"read", resource);
permit (principal in Group::"writers", action, resource);
"#;

async fn start(url: &str, more: &str) -> Gateway {
    let mut gateway = Gateway::configured(&format!("[upstreams.docs]\nurl = '{url}'\n{more}"));
    gateway.write("policies/main.cedar", POLICY);
    gateway.serve(&[]).await;
    gateway
}

fn people(count: usize) -> String {
    let rows = (0..count).map(|number| format!("person{number},writers\n"));
    format!("principal,groups\n{}", String::from_iter(rows))
}

fn rows(csv: &str) -> Vec<Value> {
    let mut reader = csv::Reader::from_reader(csv.as_bytes());
    let rows = reader.deserialize::<std::collections::BTreeMap<String, String>>();
    rows.map(|row| json!(row.unwrap())).collect()
}

async fn import(gateway: &Gateway, body: Value) -> (u16, Value) {
    gateway.api("POST", "/v1/keys/import", body).await
}

async fn keys(gateway: &Gateway) -> Vec<Value> {
    gateway.json(&["keys", "list"]).await["keys"].as_array().unwrap().clone()
}

fn events(gateway: &Gateway, name: &str) -> usize {
    gateway.receipts().iter().filter(|own| own["event"] == name).count()
}

/// Runs a command on a terminal, at which someone types `typed`. Returns what it shows.
async fn on_terminal(gateway: &Gateway, arguments: &[&str], typed: &str) -> String {
    let spawn = "import pty, sys; pty.spawn(sys.argv[1:])";
    let mut python = command(&["python3", "-c", spawn, &binary()].map(String::from));
    python.args(arguments).current_dir(&gateway.folder);
    python.env("XDG_STATE_HOME", gateway.state_home.path());
    let mut child = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut keyboard = child.stdin.take().unwrap();
    keyboard.write_all(typed.as_bytes()).await.unwrap();
    let output = tokio::time::timeout(PATIENCE, child.wait_with_output()).await.unwrap().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn a_spreadsheets_file_gives_keys_that_work() {
    let server = Peer::server(Era::New).await;
    let gateway = start(&server.url(), TOOLS).await;
    gateway.write(
        "people.csv",
        "\u{feff}sep=;\r\n Principal ;Full name;GROUPS;Expires;;\r\nalice;Alice A;writers;31.12.2099;;\r\n\
         ;;;;;\r\nJosé ;J;;90d;;\r\n=1+1;Formula;;;;\r\n",
    );
    let line = ["keys", "import", "people.csv", "--ignore-column", "full name"];
    let trial = gateway.run(&[&line[..], &["--dry-run"]].concat()).await;
    assert!(
        trial.out.contains("2099-12-31") && trial.err.contains("makes 3 keys"),
        "{}",
        trial.err
    );
    assert_eq!((keys(&gateway).await.len(), events(&gateway, "key_created")), (0, 0));

    let printed = gateway.ok(&[&line[..], &["--out", "keys.csv", "--json"]].concat()).await;
    assert!(printed.contains("alice") && !printed.contains("lg_"), "{printed}");
    assert_eq!(fs::metadata(gateway.path("keys.csv")).unwrap().permissions().mode() & 0o777, 0o600);
    let made = rows(&gateway.read("keys.csv"));
    assert_eq!(column(&made, "/principal"), ["alice", "José", "'=1+1"]);
    let listed = column(&keys(&gateway).await, "/id");
    assert!(listed.len() == 3 && made.iter().all(|own| listed.contains(&own["id"])));
    assert_eq!(events(&gateway, "key_created"), 3);
    let [alice, jose] = [0, 1]
        .map(|at| Client::new(Era::New, &gateway.url("docs"), made[at]["key"].as_str().unwrap()));
    assert_eq!(
        (alice.save("plan").await.text(), jose.save("plan").await.code()),
        ("saved".into(), DENY)
    );
    assert_eq!((jose.echo().await.text(), server.log.count("tools/call")), ("hello".into(), 2));
}

#[tokio::test]
async fn a_file_with_errors_makes_no_key_and_each_error_is_named() {
    let gateway = start(&nowhere(), "").await;
    gateway
        .write("people.csv", "principal,expirse,expires\nann,90d,\n\n,,1d\nbo,,03/04/2099\nann\n");
    let ran = gateway.run(&["keys", "import", "people.csv", "--out", "keys.csv", "--yes"]).await;
    for words in [
        r#"row 1, column "expirse": this column is unknown; did you mean "expires"?"#,
        r#"row 4, column "principal": this is empty"#,
        r#"row 5, column "expires": "03/04/2099" may be 2099-04-03 or 2099-03-04"#,
        r#"row 6, column "principal": "ann" is also in row 2"#,
    ] {
        assert!(ran.err.contains(words), "{words}: {}", ran.err);
    }
    let (status, refusal) =
        import(&gateway, json!({ "csv": gateway.read("people.csv"), "confirm": true })).await;
    assert_eq!((status, refusal["error"].as_str().unwrap().lines().count()), (400, 5));
    fs::write(gateway.path("people.csv"), b"principal\nJos\xe9\n").unwrap();
    assert!(gateway.run(&["keys", "import", "people.csv"]).await.err.contains("CSV UTF-8"));
    assert!(!ran.ok && !gateway.path("keys.csv").exists() && keys(&gateway).await.is_empty());

    gateway.write("people.csv", "principal,expires\nbo,03/04/2099\n");
    let made = rows(&gateway.ok(&["keys", "import", "people.csv", "--date-order", "mdy"]).await);
    assert_eq!(column(&made, "/expires_at"), ["2099-03-04T23:59:59.999Z"]);
}

#[tokio::test]
async fn a_second_run_doubles_nobodys_key() {
    let gateway = start(&nowhere(), "").await;
    gateway.write("people.csv", &people(2));
    let line = ["keys", "import", "people.csv"];
    let first = rows(&gateway.ok(&line).await);
    let again = gateway.run(&line).await;
    assert!(!again.ok && again.err.contains(first[1]["id"].as_str().unwrap()), "{}", again.err);

    // A revocation that can be lifted leaves a key in place, and one of the key itself does not.
    gateway.revoke(json!({ "principal": "person0" })).await;
    gateway.ok(&["keys", "revoke", first[1]["id"].as_str().unwrap()]).await;
    gateway.write("people.csv", &people(3).replace("person0,writers", "person0,"));
    let grown = gateway.run(&[&line[..], &["--existing", "skip"]].concat()).await;
    assert_eq!(column(&rows(&grown.out), "/principal"), ["person1", "person2"]);
    assert!(grown.err.contains("row 2 is skipped, and the key"), "{}", grown.err);
    let added = gateway.run(&[&line[..], &["--existing", "add"]].concat()).await;
    assert!(added.err.contains("row 2: this key will be refused"), "{}", added.err);
    assert_eq!(keys(&gateway).await.len(), 7);
}

#[tokio::test]
async fn keys_that_cannot_be_written_are_revoked() {
    let gateway = start(&nowhere(), "").await;
    gateway.write("people.csv", &people(3));
    gateway.write("keys.csv", "earlier keys");
    for out in ["keys.csv", "no-folder/keys.csv"] {
        assert!(!gateway.run(&["keys", "import", "people.csv", "--out", out]).await.ok);
    }
    assert_eq!((keys(&gateway).await.len(), &*gateway.read("keys.csv")), (0, "earlier keys"));

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut unread = gateway.command(&["keys", "import", "people.csv"]);
    let unread = unread.stdout(writer).stderr(Stdio::piped()).spawn().unwrap();
    let unread = unread.wait_with_output().await.unwrap();
    let said = String::from_utf8(unread.stderr).unwrap();
    assert!(!unread.status.success() && said.contains("so they were revoked"), "{said}");
    assert_eq!(column(&keys(&gateway).await, "/status"), ["revoked"; 3]);
    assert_eq!(rows(&gateway.ok(&["keys", "import", "people.csv"]).await).len(), 3);
}

#[tokio::test]
async fn receipts_that_fail_half_way_leave_no_key() {
    let gateway = start(&nowhere(), "").await;
    let pid = Pid::from_raw(gateway.child.as_ref().unwrap().id().unwrap() as i32);
    let limit = |current| prlimit(pid, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    let file = json!({ "csv": people(1000) });
    limit(Some(300_000));
    let (status, refusal) = import(&gateway, file.clone()).await;
    assert!(status == 503 && refusal.to_string().contains("a receipt could not"), "{refusal}");
    assert!((1..1000).contains(&events(&gateway, "key_created")));
    limit(None);
    gateway.ready(true).await;
    assert!(keys(&gateway).await.is_empty());
    wait("each receipt is taken back", async || {
        events(&gateway, "key_not_issued") >= events(&gateway, "key_created")
    })
    .await;
    assert_eq!(import(&gateway, file).await.1["keys"].as_array().unwrap().len(), 1000);
}

#[tokio::test]
async fn replicas_import_a_file_once_and_whole() {
    let fleet = Fleet::new(Era::New).await;
    let file = json!({ "csv": people(40), "confirm": true });
    fleet.redis.ask::<()>("CONFIG SET maxmemory 1");
    assert_eq!(import(&fleet.one, file.clone()).await.0, 503);
    fleet.redis.ask::<()>("CONFIG SET maxmemory 0");
    fleet.ready(true).await;
    assert!(keys(&fleet.two).await.is_empty());
    assert_eq!(events(&fleet.one, "key_not_issued"), events(&fleet.one, "key_created"));

    let (one, two) = tokio::join!(import(&fleet.one, file.clone()), import(&fleet.two, file));
    let (won, lost, other) =
        if one.0 == 200 { (one, two, &fleet.two) } else { (two, one, &fleet.one) };
    assert!(won.0 == 200 && [400, 409].contains(&lost.0), "{won:?} {lost:?}");
    assert_eq!(keys(other).await.len(), 40);
    let client =
        Client::new(Era::New, &other.url("docs"), won.1["keys"][39]["key"].as_str().unwrap());
    assert_eq!(client.echo().await.text(), "hello");

    // The replica that made the keys has a copy of them.
    fleet.redis.ask::<()>("FLUSHALL");
    wait("the keys are put back", async || {
        let page = fleet.one.api("GET", "/v1/keys", json!({})).await.1;
        page["keys"].as_array().is_some_and(|all| all.len() == 40)
    })
    .await;
}

#[tokio::test]
async fn the_largest_file_is_imported_whole() {
    let _turn = HEAVY.lock().await;
    let gateway = start(&nowhere(), UNHURRIED).await;
    let (status, refusal) = import(&gateway, json!({ "csv": people(5001) })).await;
    assert!(status == 400 && refusal.to_string().contains("files of 5000"), "{refusal}");
    let (status, made) = import(&gateway, json!({ "csv": people(5000) })).await;
    assert_eq!(status, 200, "{made}");
    let last = made["keys"][4999]["id"].as_str().unwrap();
    let found = gateway.api("GET", &format!("/v1/keys/{last}"), json!({})).await.1;
    assert_eq!(found["principal"], "person4999");
}

#[tokio::test]
async fn a_name_that_nothing_knows_is_questioned() {
    let issuer = Peer::issuer(&[]).await;
    let mut gateway = Gateway::configured(&format!(
        "[upstreams.docs]\nurl = '{}'\n[upstreams.own]\nurl = '{0}'\ntenants.listed = {{}}
         [[issuers]]\nurl = '{}'\naudience = '{AUDIENCE}'{}",
        nowhere(),
        issuer.base(),
        crate::operators::operators(&[(
            "ada",
            "admin",
            "tenant = 'managed'\nkey_groups = ['given']"
        )]),
    ));
    let rules = r#"forbid (principal in Tenant::"scoped", action, resource) when {
        principal.groups.containsAny(["compared"])
        || (principal has tenant && (principal.tenant == "equal" || principal.tenant like "eu-*"))
    };"#;
    gateway.write("policies/main.cedar", &format!("{POLICY}{rules}"));
    gateway.write("policies/entities.json", r#"[{"uid": {"type": "Group", "id": "filed"}}]"#);
    gateway.serve(&[]).await;
    let token = issuer.token(AUDIENCE, 600, json!({ "sub": "eve", "tenant": "seen" })).await;
    Client::new(Era::New, &gateway.url("docs"), &token).echo().await;
    let ask = async |tenant: &str, groups: Value| {
        let body = json!({ "principal": "p", "tenant": tenant, "groups": groups, "dry_run": true });
        let questions = gateway.api("POST", "/v1/keys", body).await.1["questions"].take();
        let pair = |own: &Value| json!([own["name"], own["suggestion"]]);
        Value::from_iter(questions.as_array().unwrap().iter().map(pair))
    };
    for tenant in ["listed", "managed", "scoped", "equal", "eu-west", "seen"] {
        assert_eq!(ask(tenant, json!(["writers", "compared", "filed", "given"])).await, json!([]));
    }
    assert_eq!(
        ask("Listed", json!(["ops", "writres"])).await,
        json!([["Listed", "listed"], ["ops", null], ["writres", "writers"]])
    );
    assert!(keys(&gateway).await.is_empty());

    // A script still gets its key.
    let line = ["keys", "create", "--principal", "p", "--group", "ops", "--expires", "2099-06-30"];
    assert!(gateway.ok(&[&line[..], &["--dry-run"]].concat()).await.starts_with("No key was made"));
    let ran = gateway.run(&line).await;
    assert_eq!(column(&keys(&gateway).await, "/expires_at"), ["2099-06-30T23:59:59.999Z"]);
    assert!(
        ran.out.starts_with("lg_") && ran.err.contains(r#"names the group "ops""#),
        "{}",
        ran.err
    );
    assert_eq!(ask("seen", json!(["ops", "opps"])).await, json!([["opps", "ops"]]));
    gateway.ok(&["keys", "revoke", keys(&gateway).await[0]["id"].as_str().unwrap()]).await;
    let made =
        gateway.api("POST", "/v1/keys", json!({ "principal": "p", "groups": ["ops"] })).await.1;
    assert!(made["key"].is_string() && made["warnings"].to_string().contains("ops"), "{made}");

    let path = format!("/v1/keys/{}", made["id"].as_str().unwrap());
    let updated = gateway.api("PATCH", &path, json!({ "add_groups": ["writer"] })).await.1;
    assert_eq!(
        updated["warnings"],
        json!([r#"no policy, config or key names the group "writer"; did you mean "writers"?"#])
    );
}

#[tokio::test]
async fn a_fresh_gateway_without_a_policy_questions_only_what_looks_like_a_slip() {
    let mut gateway = Gateway::configured(&format!("[upstreams.docs]\nurl = '{}'", nowhere()));
    gateway.edit_config("policy.dir = 'policies'", "");
    gateway.serve(&[]).await;
    let file = "principal,tenant,groups\na,acmee,staff\nb,acme,staff;finance\nc,acme,Staff\n";
    let trial = import(&gateway, json!({ "csv": file, "dry_run": true })).await.1;
    let questions = trial["questions"].as_array().unwrap();
    assert_eq!(
        json!([column(questions, "/suggestion"), column(questions, "/rows")]),
        json!([["acme", "staff"], [[2], [4]]])
    );
    let first = json!({ "principal": "a", "tenant": "acme", "groups": ["staff"] });
    assert_eq!(gateway.api("POST", "/v1/keys", first).await.1["warnings"], json!([]));
}

#[tokio::test]
async fn nothing_is_made_until_a_person_has_answered() {
    let mut gateway = start(&nowhere(), "").await;
    gateway.write("people.csv", "principal,groups\nann,writres\n");
    let (create, line) = (
        ["keys", "create", "--principal", "bo", "--group", "ops"],
        ["keys", "import", "people.csv"],
    );
    let unasked = gateway.run(&line).await;
    assert!(!unasked.ok && unasked.err.contains("add --yes"), "{}", unasked.err);
    assert_eq!(import(&gateway, json!({ "csv": gateway.read("people.csv") })).await.0, 409);
    for (typed, count) in [("\n", 0), ("y\n", 2)] {
        for command in [&create[..], &line] {
            let shown = on_terminal(&gateway, command, typed).await;
            assert!(
                shown.contains("anyway? [y/N]") && shown.contains("lg_") == (count > 0),
                "{shown}"
            );
        }
        assert_eq!(keys(&gateway).await.len(), count);
    }

    // With the gateway stopped, the policy's names come from its files.
    gateway.stop(Signal::TERM).await;
    gateway.write("people.csv", "principal,groups\ncy,writers\n");
    assert_eq!(rows(&gateway.ok(&line).await).len(), 1);
    gateway.write("people.csv", "principal,groups\ndi,new\n");
    gateway.write("policies/main.cedar", "permit (");
    assert!(gateway.run(&line).await.err.contains("the policy does not load"));
    assert_eq!(rows(&gateway.ok(&[&line[..], &["--yes"]].concat()).await).len(), 1);
}
