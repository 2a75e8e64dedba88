//! `access --policy`.

use super::*;

const READ: &str =
    r#"permit (principal, action in [Action::"read", Action::"disclose"], resource);"#;

/// The exit status, and the answer.
async fn propose(gateway: &Gateway, policy: &str, more: &[&str]) -> (i32, Value) {
    gateway.write("next/main.cedar", policy);
    let mut command = gateway.command(&[&["access", "--policy", "next", "--json"], more].concat());
    let output = command.output().await.unwrap();
    let answer = serde_json::from_slice(&output.stdout);
    (
        output.status.code().unwrap(),
        answer.unwrap_or_else(|_| String::from_utf8(output.stderr).unwrap().into()),
    )
}

fn changes(answer: &Value) -> Vec<String> {
    let mut all = answer["changes"].clone();
    for change in all.as_array_mut().unwrap() {
        let name =
            |at: &Value| answer["people"][at.as_u64().unwrap() as usize]["principal"].clone();
        change["people"] = change["people"].as_array().unwrap().iter().map(name).collect();
    }
    lines(&all, "change people action tools before after resources except")
}

fn writing(group: &str, most: u32) -> String {
    format!(
        r#"{READ}
        permit (principal in Group::"{group}", action == Action::"write", resource)
        unless {{ context.facts has amount && context.facts.amount > {most} }};"#
    )
}

#[tokio::test]
async fn gains_and_losses_are_named_and_set_the_exit_status() {
    let gateway = Gateway::before(&nowhere(), TOOLS).await;
    gateway.set_policy(&writing("writers", 100)).await;
    member(&gateway, "alice", &["writers"]).await;
    member(&gateway, "bob", &["staff"]).await;

    let (status, same) = propose(
        &gateway,
        &format!("// A comment.\n@id(\"reads\")\n{}", writing("writers", 100)),
        &[],
    )
    .await;
    assert_eq!((status, changes(&same)), (0, vec![]), "{same}");
    let (status, moved) = propose(&gateway, &writing("staff", 100), &[]).await;
    assert_eq!(
        changes(&moved),
        [
            "gain bob write ask,ask_task,hold,save deny allow",
            "gain bob write pay deny depends",
            "loss alice write ask,ask_task,hold,save allow deny",
            "loss alice write pay depends deny",
        ]
    );
    assert_eq!((status, lines(&moved["changes"], "rules")[0].as_str()), (3, "main.cedar:2"));
    let raised = propose(&gateway, &writing("writers", 1000), &["--fail-on", "gain"]).await;
    assert_eq!(
        (raised.0, changes(&raised.1)),
        (3, vec!["differs alice write pay depends depends".into()])
    );

    let narrower = format!("{}\n{NO_PLAN}", writing("writers", 100));
    let (status, lost) = propose(&gateway, &narrower, &["--fail-on", "gain"]).await;
    let of_plan = [
        "loss alice,bob read report allow deny document:plan",
        "loss alice write save allow deny document:plan",
    ];
    assert_eq!((status, changes(&lost)), (0, of_plan.map(String::from).into()));
    assert_eq!(propose(&gateway, &narrower, &["--fail-on", "gain,loss"]).await.0, 3);
    let shown = gateway.run(&["access", "--policy", "next"]).await;
    assert!(
        shown.out.contains("LOSS: write at docs") && !shown.err.contains("error"),
        "{}{}",
        shown.out,
        shown.err
    );

    let hidden = format!(
        "{}\nforbid (principal, action == Action::\"disclose\", resource == Tool::\"report\");",
        writing("writers", 100)
    );
    assert_eq!(
        changes(&propose(&gateway, &hidden, &[]).await.1),
        ["loss alice,bob disclose report allow deny"]
    );

    let (status, error) = propose(&gateway, "\npermit (", &[]).await;
    assert!(status == 1 && error.as_str().unwrap().contains("next/main.cedar:2"), "{error}");
    let filed = json!([{ "uid": { "type": "Group", "id": "staff" }, "parents": [{ "type": "Group", "id": "writers" }] }]);
    gateway.write("next/entities.json", &filed.to_string());
    let joined = propose(&gateway, &writing("writers", 100), &["--fail-on", "never"]).await;
    assert_eq!((joined.0, &joined.1["gaining"], &joined.1["losing"]), (0, &json!(1), &json!(0)));
    assert_eq!(rows(&gateway, "tool=hold", "principal").await, ["alice"]);
}

#[tokio::test]
async fn no_kind_of_gain_passes_unseen() {
    let gateway = Gateway::before(&nowhere(), TOOLS).await;
    member(&gateway, "alice", &["staff"]).await;
    let file = |secret: &[&str]| {
        let entity = |name: &str| {
            let parent = json!({ "type": "Collection", "id": if secret.contains(&name) { "secret" } else { "open" } });
            json!({ "uid": { "type": "Resource", "id": format!("document:{name}") }, "parents": [parent] })
        };
        json!(["agenda", "blog", "merger", "payroll", "wages"].map(entity)).to_string()
    };
    gateway.write("policies/entities.json", &file(&["merger", "payroll", "wages"]));
    let limits = r#"permit (principal, action, resource) when { context.facts has amount && context.facts.amount <= 100 };
        forbid (principal, action, resource) when { context.facts has amount && context.facts.amount > 10000 };"#;
    let secret = r#"permit (principal, action, resource) when { context has tool && context.tool == "save" };
        forbid (principal, action, resource in Collection::"secret");"#;
    let report = r#"permit (principal, action, resource == Tool::"echo");"#;
    let links = r#"permit (principal, action, resource in Class::"resource") when { context has tool && context.tool == "echo" };"#;
    let hidden = r#"forbid (principal, action == Action::"disclose", resource);"#;
    for (old, new, secrets, gains) in [
        (
            secret.into(),
            secret.into(),
            &["merger"][..],
            "gain alice write save deny allow document:payroll,document:wages",
        ),
        (
            limits.into(),
            format!(
                r#"{limits} permit (principal in Group::"staff", action, resource == Tool::"pay");"#
            ),
            &[],
            "differs alice write pay depends depends",
        ),
        (report.into(), format!("{report}{links}"), &[], "gain alice read echo deny allow"),
        (
            format!("{report}{hidden}"),
            format!("@approval {report}"),
            &[],
            "gain alice disclose echo deny approval",
        ),
    ] {
        gateway.write("policies/main.cedar", &old);
        gateway.ok(&["reload"]).await;
        gateway.write("next/entities.json", &file(secrets));
        let (status, answer) = propose(&gateway, &new, &["--fail-on", "gain"]).await;
        assert_eq!(
            (status, changes(&answer).first().map(String::as_str)),
            (3, Some(gains)),
            "{new}"
        );
    }
}

#[tokio::test]
async fn observed_work_is_named_and_is_not_counted_as_stopped() {
    let Rig { gateway, alice, server: _server } =
        Rig::with(Era::New, &format!("mode = 'observe'\n{TOOLS}")).await;
    let _call = alice.hold(&gateway.gate("gate")).await;
    let (status, answer) = propose(&gateway, READ, &["--fail-on", "stop"]).await;
    assert_eq!(
        (status, lines(&answer["stopped"], "tool would_be")),
        (0, vec!["hold refused_if_enforced".into()])
    );
    assert_eq!(propose(&gateway, READ, &[]).await.0, 3);
    assert_eq!(propose(&gateway, ALLOW, &[]).await.1["stopped"], json!([]));
}

#[tokio::test]
async fn the_work_that_it_names_at_every_replica_is_what_the_policy_then_stops() {
    let Fleet { one, mut two, server: _server, redis: _redis } = Fleet::new(Era::New).await;
    one.knows_replicas(2).await;
    let (alice, bob) = (member(&one, "alice", &[]).await, member(&one, "bob", &[]).await);
    let (alice, bob, gate) =
        (client_of(&two, &alice).await, client_of(&two, &bob).await, one.gate("gate"));
    let (task, kept_task) = (alice.report(&gate).await, bob.report(&gate).await);
    let (call, kept_call) = (alice.hold(&gate).await, bob.hold(&gate).await);

    let policy = format!(
        "{ALLOW}\nforbid (principal == User::\"leasegate#alice\", action, resource is Tool);"
    );
    let (status, answer) = propose(&one, &policy, &["--fail-on", "stop"]).await;
    let stopped = lines(&answer["stopped"], "principal kind tool would_be");
    assert_eq!(
        (status, stopped),
        (3, vec!["alice task report cancelled".into(), "alice call hold cancelled".into()])
    );
    assert_eq!(
        (&answer["stopped"][0]["id"], alice.status(&task).await),
        (&json!(task), json!("working"))
    );
    let unseen = format!("{ALLOW}\nforbid (principal, action == Action::\"disclose\", resource);");
    let withheld = propose(&one, &unseen, &[]).await.1;
    assert_eq!(
        lines(&withheld["stopped"], "principal kind would_be"),
        ["alice task withheld", "bob task withheld"]
    );

    tokio::join!(one.set_policy(&policy), two.set_policy(&policy));
    assert_eq!(call.finish().await.code(), CANCEL);
    assert_eq!(one.cancel_of(&task).await["cause"], "denied");
    one.open("gate");
    assert!(
        kept_call.finish().await.body["result"].is_object()
            && bob.fetch(&kept_task).await.body["result"].is_object()
    );

    // A check must not pass for want of a replica.
    assert_eq!(propose(&one, &policy, &[]).await.0, 0);
    two.stop(rustix::process::Signal::KILL).await;
    let (status, answer) = propose(&one, &policy, &[]).await;
    assert_eq!((status, answer["replicas"]["missing"].as_array().unwrap().len()), (1, 1));
}
