//! An auditor's answer covers every replica, or names those that it lacks.

use rustix::process::Signal;

use crate::{
    operators::{key, operators},
    support::*,
};

const PAYROLL: &str = "resource=document:payroll&rows=calls&reveal=true";
const POLICY: &str = r#"permit (principal, action, resource);
@approval
forbid (principal, action, resource == Resource::"document:bonus");
forbid (principal, action, resource == Resource::"document:plan");"#;

fn names(gateways: &[&Gateway]) -> Value {
    let mut names = Vec::from_iter(gateways.iter().map(|own| own.replica()));
    names.sort();
    names.into()
}

async fn fleet(more: &str) -> Fleet {
    let fleet = Fleet::on(Redis::start("").await, Era::New, &format!("{TOOLS}{more}")).await;
    tokio::join!(fleet.one.set_policy(POLICY), fleet.two.set_policy(POLICY));
    fleet
}

#[tokio::test]
async fn either_replica_names_all_six_readers_the_approver_and_the_rule() {
    let fleet =
        fleet(&operators(&[("dana", "approver", ""), ("gus", "auditor", "tenant = 'globex'")]))
            .await;
    let (Fleet { one, two, .. }, readers) = (&fleet, ["p1", "p2", "p3", "p4", "p5", "p6"]);
    for (at, name) in readers.iter().enumerate() {
        fleet.clients(Era::New, name).await[at % 2].save("payroll").await.text();
    }
    let [_, at_two] = fleet.clients(Era::New, "alice").await;
    assert!(at_two.save("bonus").await.is_pending());
    let path = format!("/v1/approvals/{}/approve", one.pending().await[0]["id"].as_str().unwrap());
    assert_eq!(
        one.api_as(&key("dana"), "POST", &path, json!({ "reason": "year's end" })).await.0,
        200
    );
    at_two.save("bonus").await.text();
    let refusal =
        format!("/v1/receipts/{}", at_two.save("plan").await.data()["receipt"].as_str().unwrap());

    let whole = json!({ "searched": names(&[one, two]), "missing": [] });
    for (gateway, paging) in [(one, "scope=fleet"), (two, "limit=1"), (one, "limit=2&order=newest")]
    {
        let (mut rows, replicas) = gateway.search(&format!("{PAYROLL}&{paging}")).await;
        paging.contains("newest").then(|| rows.reverse());
        assert_eq!(
            (column(&rows, "/revealed/principal"), &replicas),
            (readers.map(Value::from).into(), &whole)
        );
        assert_eq!(column(&rows, "/outcome"), ["succeeded"; 6]);
        let (rows, _) = gateway.search("resource=document:bonus&verdict=allow&reveal=true").await;
        let told = ["approved_by", "reason"].map(|name| &rows[0]["revealed"][name]);
        assert_eq!(told, ["dana", "year's end"]);
        assert!(rows[0]["revealed"]["approved_at"].as_str() < rows[0]["time"].as_str());
        let (status, why) = gateway.api("GET", &refusal, json!({})).await;
        assert_eq!(
            (status, &why["rules"][0]["line"], &why["replica"]),
            (200, &json!(4), &json!(two.replica()))
        );
    }
    let usage =
        one.api("GET", "/v1/usage?by=principal&resource=document:payroll", json!({})).await.1;
    assert_eq!(column(usage["usage"].as_array().unwrap(), "/principal"), readers);
    assert_eq!(usage["replicas"], whole);
    let who = one.ok(&["receipts", "who", "document:bonus"]).await;
    assert!(
        ["alice", "1 pending,1 succeeded", "dana", "main.cedar:1"]
            .iter()
            .all(|own| who.contains(own)),
        "{who}"
    );

    let (rows, replicas) = one.search(&format!("{PAYROLL}&scope=replica")).await;
    assert_eq!((rows.len(), &replicas["missing"]), (3, &names(&[two])));

    // Another tenant's auditor finds none of it, at either replica's files, and does find their own.
    let own = Client::connect(
        Era::New,
        &two.url("docs"),
        &one.key_for(json!({ "principal": "gil", "tenant": "globex" })).await,
    )
    .await;
    own.save("payroll").await.text();
    let as_gus = async |path: &str| one.api_as(&key("gus"), "GET", path, json!({})).await;
    let seen = as_gus(&format!("/v1/receipts?{PAYROLL}")).await.1;
    assert_eq!(column(seen["receipts"].as_array().unwrap(), "/revealed/principal"), ["gil"]);
    assert_eq!(as_gus("/v1/usage?by=tenant").await.1["usage"].as_array().unwrap().len(), 1);
    for (path, status) in [(&*refusal, 404), ("/v1/usage?tenant=acme", 403), ("/v1/replicas", 403)]
    {
        assert_eq!(as_gus(path).await.0, status, "{path}");
    }
}

#[tokio::test]
async fn a_replica_that_hangs_or_has_stopped_is_named_until_it_is_back_or_forgotten() {
    let mut fleet = fleet("").await;
    let clients = fleet.clients(Era::New, "alice").await;
    for client in &clients {
        client.save("payroll").await.text();
    }
    let refusal = clients[1].save("plan").await.data()["receipt"].as_str().unwrap().to_owned();
    let (name, lacking) = (
        fleet.two.replica(),
        json!({ "searched": names(&[&fleet.one]), "missing": names(&[&fleet.two]) }),
    );
    let found = async |one: &Gateway| {
        let (rows, replicas) = one.search(&format!("{PAYROLL}&limit=1")).await;
        (rows.len(), replicas)
    };
    fleet.two.signal(Signal::STOP);
    assert_eq!(found(&fleet.one).await, (1, lacking.clone()));
    fleet.two.signal(Signal::CONT);
    assert_eq!(found(&fleet.one).await.0, 2);

    // Neither a Redis that hangs nor one that loses its data makes a replica forget another.
    fleet.redis.signal(Signal::STOP);
    assert_eq!(found(&fleet.one).await.0, 2);
    fleet.redis.signal(Signal::CONT);
    fleet.ready(true).await;
    let forget = ["replicas", "forget", &name, "--reason", "retired"];
    assert!(fleet.one.run(&forget).await.err.contains("is running"));
    assert!(fleet.two.stop(Signal::TERM).await);
    assert!(fleet.one.stop(Signal::TERM).await);
    fleet.redis.ask::<()>("FLUSHALL");
    fleet.redis.skip_first_wait();
    fleet.one.serve(&[]).await;
    assert_eq!(found(&fleet.one).await, (1, lacking));
    let commands: [&[_]; 4] =
        [&["search"], &["usage"], &["who", "document:payroll"], &["explain", &refusal]];
    for command in commands {
        let ran = fleet.one.run(&[&["receipts"], command].concat()).await;
        assert!(ran.err.contains(&name), "{command:?}: {}", ran.err);
    }
    let listed = fleet.one.json(&["replicas"]).await;
    assert_eq!(
        column(listed["replicas"].as_array().unwrap(), "/problem")
            .iter()
            .map(Value::is_null)
            .collect::<Vec<_>>(),
        [true, false]
    );

    // A command at the stopped replica searches its files, and asks the one that runs.
    let there =
        fleet.two.run(&["receipts", "search", "--resource", "document:payroll", "--json"]).await;
    assert!(there.out.lines().count() == 2 && !there.err.contains("not whole"), "{}", there.err);

    wait("it can be forgotten", async || fleet.one.run(&forget).await.ok).await;
    assert_eq!(found(&fleet.one).await.1["missing"], json!([]));
    assert_eq!(
        fleet.one.search("event=replica_forgotten&reveal=true").await.0[0]["revealed"]["details"]["replica"],
        name
    );
    fleet.two.serve(&[]).await;
    assert_eq!(found(&fleet.one).await.0, 2);
}

#[tokio::test]
async fn replicas_with_tls_find_each_other_whatever_their_certificate_names() {
    let (redis, pair) = (
        Redis::start("").await,
        rcgen::generate_simple_self_signed(["mcp.example.com".into()]).unwrap(),
    );
    redis.skip_first_wait();
    let config = format!(
        "{}tls = {{ cert = 'cert', key = 'key' }}\nupstreams.docs.url = '{}'",
        redis.store(),
        nowhere()
    );
    let [mut one, mut two] = [(); 2].map(|()| Gateway::configured(&config));
    for gateway in [&mut one, &mut two] {
        gateway.write("cert", &pair.cert.pem());
        gateway.write("key", &pair.signing_key.serialize_pem());
        gateway.serve(&["--listen", "0.0.0.0:0"]).await;
    }
    two.key("alice").await;
    let (rows, replicas) = one.search("event=key_created").await;
    assert_eq!((rows.len(), &replicas["searched"]), (1, &names(&[&one, &two])));
}

#[tokio::test]
async fn a_call_between_replicas_shows_no_name_and_cannot_be_forged_or_played_again() {
    let (mut fleet, mut tap) = (fleet("").await, Mock::start().await);
    fleet.clients(Era::New, "alice").await[1].save("payroll").await.text();
    assert!(fleet.two.stop(Signal::TERM).await);
    let address = tap.url().replace("/mcp", "");
    fleet.two.edit_config("policy.dir", &format!("peer_url = '{address}'\npolicy.dir"));
    fleet.two.serve(&[]).await;
    let send = async |ticket: &str, body: &[u8]| {
        let request = http().post(format!("{}/.leasegate/peer", fleet.two.base));
        let answer =
            request.header("leasegate-peer", ticket).body(body.to_vec()).send().await.unwrap();
        (answer.status().as_u16(), answer.text().await.unwrap())
    };
    let pass_on = async {
        loop {
            let asked = tap.next().await;
            if asked.path() == "/healthz" {
                asked.json(200, json!({}));
                continue;
            }
            let (ticket, body) = (asked.header("leasegate-peer").to_owned(), asked.body.clone());
            let forged = ticket.replacen(ticket.get(30..34).unwrap(), "AAAA", 1);
            assert_eq!([send("", &body).await.0, send(&forged, &body).await.0], [403; 2]);
            let (status, answer) = send(&ticket, &body).await;
            assert_eq!((status, send(&ticket, &body).await.0), (200, 403));
            assert!(!format!("{answer}{body:?}").contains("principal"));
            asked.respond(status, &[], answer);
        }
    };
    let (rows, _) =
        tokio::select! { found = fleet.one.search(PAYROLL) => found, never = pass_on => never };
    assert_eq!(column(&rows, "/revealed/principal"), ["alice"]);
}

#[tokio::test]
async fn with_one_of_three_replicas_stopped_an_auditor_answers_and_hands_over_a_week() {
    let fleet = fleet(&operators(&[("dana", "approver", ""), ("otto", "auditor", "")])).await;
    let Fleet { one, two, .. } = &fleet;
    let mut three = Gateway::empty();
    three.write("leasegate.toml", &one.read("leasegate.toml"));
    three.write("policies/main.cedar", POLICY);
    three.serve(&[]).await;
    for (name, asked_at, approved_at) in
        [("alice", one, two), ("bob", two, &three), ("carol", &three, one)]
    {
        let client = one.client(Era::New, name).await.at(asked_at);
        assert!(client.save("bonus").await.is_pending());
        let path =
            format!("/v1/approvals/{}/approve", one.pending().await[0]["id"].as_str().unwrap());
        assert_eq!(
            approved_at.api_as(&key("dana"), "POST", &path, json!({ "reason": "due" })).await.0,
            200
        );
        client.save("bonus").await.text();
    }
    assert!(three.stop(Signal::TERM).await);

    let (mut auditor, stopped) = (Gateway::empty(), three.replica());
    auditor.env =
        vec![("LEASEGATE_OPERATOR_KEY", key("otto")), ("LEASEGATE_ADMIN", one.admin.clone())];
    let run = async |line: &str| {
        let ran = auditor.run(&Vec::from_iter(line.split(' '))).await;
        assert!(
            ran.ok && format!("{}{}", ran.out, ran.err).contains(&stopped),
            "{line}: {}{}",
            ran.out,
            ran.err
        );
        ran.out
    };
    let who: Value = run("receipts who document:bonus --since 7d --json").await.parse().unwrap();
    let people = who["people"].as_array().unwrap();
    assert_eq!(column(people, "/principal"), ["alice", "bob"]);
    let policy = one.search("resource=document:bonus").await.0[0]["policy"].to_string();
    let rules =
        json!([1, 2].map(|line| format!("main.cedar:{line}@{}", policy.get(1..9).unwrap())));
    assert_eq!(column(people, "/rules"), [rules.clone(), rules]);
    // Bob's approval is on record at the stopped replica, and the store still knows it.
    assert_eq!(column(people, "/approved_by"), [json!(["dana"]), json!(["dana"])]);

    run("receipts report week --since 7d").await;
    assert!(
        auditor.read("week/report.html").contains(&stopped)
            && auditor.read("week/calls.csv").contains("dana")
    );
    let page = auditor.read("week/report.html");
    let approvals = page.split("<h2>").find(|own| own.starts_with("Approvals")).unwrap();
    for words in ["document:bonus", "approved earlier, or at a missing replica", "at least 0"] {
        assert!(approvals.contains(words), "{words}: {approvals}");
    }
    run("receipts bundle proof --since 7d").await;
    let (elsewhere, public_key) = (Gateway::empty(), one.ok(&["receipts", "public-key"]).await);
    std::fs::rename(auditor.path("proof"), elsewhere.path("proof")).unwrap();
    let verified = elsewhere
        .run(&["receipts", "verify", "--bundle", "proof", "--public-key", public_key.trim()])
        .await;
    assert!(
        verified.ok && format!("{}{}", verified.out, verified.err).contains(&stopped),
        "{}",
        verified.err
    );
}

#[tokio::test]
async fn replicas_that_start_together_all_reach_each_other() {
    let redis = Redis::start("").await;
    redis.skip_first_wait();
    let config = format!("{}upstreams.docs.url = '{}'", redis.store(), nowhere());
    let gateways = futures_util::future::join_all([(); 5].map(|()| Gateway::start(&config))).await;
    for gateway in &gateways {
        gateway.knows_replicas(5).await;
    }
}
