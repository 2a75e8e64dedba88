//! A task's life: cancels, parents, its TTL and its route.

use reqwest::Method;

use crate::support::*;

#[tokio::test]
async fn a_cancel_holds_though_the_work_goes_on_and_needs_no_permission() {
    for era in ERAS {
        let Rig { server, gateway, alice } = Rig::with(era, "tools.report.work = 'sealed'").await;
        let task = alice.report(&gateway.gate("gate")).await;
        gateway.set_policy("").await;
        alice.about("tasks/cancel", &task).await.result();
        assert_eq!(server.log.count("tasks/cancel"), 1);
        gateway.open("gate");
        gateway.forbid("").await;
        assert_eq!(alice.status(&task).await, "cancelled");
        if era == Era::Old {
            assert_eq!(alice.fetch(&task).await.code(), CANCEL);
        }
        let record = gateway.lease_record(&task).await;
        assert_eq!(
            (&record["cancellation_epoch"], &record["cancel"]["server"]),
            (&json!(1), &json!("agreed"))
        );
    }
}

#[tokio::test]
async fn a_task_that_finished_first_stays_finished() {
    for era in ERAS {
        let Rig { server, gateway, alice } = Rig::new(era).await;
        let task = alice.start("report", json!({ "doc": "plan" })).await;
        wait("it finishes", async || gateway.lease_record(&task).await["status"] == "completed")
            .await;
        assert_eq!(
            alice.about("tasks/cancel", &task).await.body.get("error").is_some(),
            era == Era::Old
        );
        assert!(!gateway.run(&["tasks", "cancel", &task]).await.ok);
        assert_eq!(alice.fetch(&task).await.text(), "report on plan");
        assert_eq!(server.log.count("tasks/cancel"), 0);
    }
}

#[tokio::test]
async fn an_operator_lists_shows_and_cancels_and_the_wait_for_the_result_ends() {
    let Rig { server, gateway, alice } = Rig::new(Era::Old).await;
    let task = alice.report(&gateway.gate("gate")).await;
    let waiting = alice.open("tasks/result", json!({ "taskId": task })).await;
    assert!(gateway.ok(&["tasks", "list", "--principal", "alice"]).await.contains(&task));
    assert!(!gateway.ok(&["tasks", "list", "--principal", "bob"]).await.contains(&task));
    let record: Value = gateway.ok(&["tasks", "show", &task]).await.parse().unwrap();
    assert_eq!(
        (&record["tenant"], &record["parents"]),
        (&json!("acme"), &json!([{ "class": "document", "id": "plan" }]))
    );
    gateway.ok(&["tasks", "cancel", &task]).await;
    assert_eq!(waiting.finish().await.code(), CANCEL);
    assert_eq!(server.log.count("tasks/cancel"), 1);
}

#[tokio::test]
async fn the_table_of_tasks_shows_one_status_and_what_a_revocation_would_do() {
    for (tools, work, on_revoke) in
        [(String::new(), "live", "stop"), (sealed_report(), "sealed", "let finish")]
    {
        let Rig { server: _server, gateway, alice } = Rig::with(Era::Old, &tools).await;
        let task = alice.report(&gateway.gate("gate")).await;
        let shows = async |status: &str, last_cell: &str| {
            let table = gateway.ok(&["tasks", "list"]).await;
            let (titles, row) = table.trim_end().split_once('\n').unwrap();
            let from = |title: &str| row.get(titles.find(title).unwrap()..).unwrap();
            assert!(from("STATUS").starts_with(status) && !row.contains(work), "{table}");
            assert_eq!(from("ON_REVOKE"), last_cell, "{table}");
        };
        shows("working", on_revoke).await;
        gateway.open("gate");
        assert_eq!(alice.fetch(&task).await.text(), "report on plan");
        shows("completed", "-").await;
        let listed = &gateway.json(&["tasks", "list"]).await["tasks"][0];
        assert!(listed["work"] == work && listed.get("on_revoke").is_none(), "{listed}");
    }
}

#[tokio::test]
async fn what_a_result_links_is_a_parent() {
    for era in ERAS {
        let Rig { server: _server, gateway, alice } = Rig::new(era).await;
        gateway
            .forbid(
                r#"forbid (principal, action, resource == Resource::"resource:doc://payroll");"#,
            )
            .await;
        let linking = async |uri: &str| {
            alice.fetch(&alice.start("report", json!({ "doc": "plan", "link": uri })).await).await
        };
        assert_eq!(linking("doc://plan").await.text(), "report on plan");
        let withheld = linking("doc://payroll").await;
        assert_eq!(withheld.code(), QUARANTINE);
        assert!(!withheld.mentions("payroll"));
    }
}

#[tokio::test]
async fn without_a_decision_a_running_task_shows_metadata_only() {
    for era in ERAS {
        let Rig { server: _server, gateway, alice } = Rig::with(era, SEALED).await;
        let task = alice.start("ask_task", json!({})).await;
        wait("it asks", async || alice.status(&task).await == "input_required").await;
        let asks = async || match era {
            Era::Old => {
                alice.open("tasks/result", json!({ "taskId": task })).await.next().await.unwrap()
            }
            Era::New => alice.about("tasks/get", &task).await.body,
        };
        assert!(asks().await.to_string().contains("your name"));
        gateway.forbid(r#"forbid (principal, action, resource == Tool::"ask_task");"#).await;
        assert!(!asks().await.to_string().contains("your name"));
        let metadata = alice.about("tasks/get", &task).await.result();
        assert_eq!(
            (&metadata["taskId"], &metadata["status"]),
            (&json!(task), &json!("input_required"))
        );
    }
}

#[tokio::test]
async fn a_barred_tool_does_not_run_as_a_task() {
    for era in ERAS {
        let Rig { server, gateway, alice } =
            Rig::with(era, "tools.report.background = false\ntools.ask_task = {}").await;
        let reply = alice.send(alice.task_call("report", json!({ "doc": "plan" }))).await;
        match era {
            Era::Old => {
                assert_eq!((reply.code(), server.log.count("tools/call")), (DENY, 0));
                let tools = alice.rpc("tools/list", json!({})).await.result();
                assert_eq!(tools["tools"][0]["execution"]["taskSupport"], "forbidden");
                assert_eq!(
                    alice.call("report", json!({ "doc": "plan" })).await.text(),
                    "report on plan"
                );
            }
            Era::New => assert!(
                !server.log.of("tools/call")[0].to_string().contains("modelcontextprotocol/tasks")
            ),
        }
        assert!(gateway.task_records().await.is_empty());
        alice.start("ask_task", json!({})).await;
    }
}

#[tokio::test]
async fn at_its_ttl_an_unfinished_task_is_cancelled_and_its_record_removed() {
    let limits = format!("{TOOLS}\n[limits]\ntask_ttl = '10m'\ntasks_per_caller = 1");
    let Rig { server, gateway, alice } = Rig::with_clock(Era::New, &limits).await;
    let task = alice.report(&gateway.gate("gate")).await;
    let another =
        async || alice.send(alice.task_call("report", json!({ "doc": "plan" }))).await.status;
    assert_eq!((another().await, server.log.count("tools/call")), (429, 1));
    gateway.set_clock("+600");
    server.log.awaits("tasks/cancel").await;
    assert_eq!(alice.about("tasks/get", &task).await.code(), INVALID_PARAMS);
    wait("the record no longer counts", async || another().await == 200).await;
}

#[tokio::test]
async fn a_task_outlives_its_session_unless_it_is_bound_to_it() {
    let with_connection =
        "[lease]\nbind = ['principal', 'tenant', 'agent', 'purpose', 'connection']";
    for (config, outlives) in [("", true), (with_connection, false)] {
        let Rig { server: _server, gateway, alice } = Rig::with(Era::Old, config).await;
        let task = alice.report(&gateway.gate("gate")).await;
        assert_eq!(alice.status(&task).await, "working");
        assert_eq!(Stream::of(alice.request(Method::DELETE)).await.status, 200);
        assert_eq!(alice.echo().await.status, 404);
        gateway.open("gate");
        let again = Client::connect(Era::Old, &alice.url, &alice.token).await;
        assert_eq!(again.fetch(&task).await.mentions("report on plan"), outlives);
    }
}

#[tokio::test]
async fn status_notifications_carry_the_handle_and_are_gated() {
    let Rig { server: _server, gateway, alice } = Rig::with(Era::Old, &sealed_report()).await;
    let mut stream = alice.listen().await;
    let mut ending = async |gate: &str, forbid: &str| {
        let task = alice.report(&gateway.gate(gate)).await;
        gateway.forbid(forbid).await;
        gateway.open(gate);
        let notice = stream.find(|message| message["params"]["status"] == "completed").await;
        assert_eq!(notice["params"]["taskId"], task);
        notice["params"]["statusMessage"].clone()
    };
    assert_eq!(ending("first", "").await, "finished plan");
    assert!(ending("second", NO_PLAN).await.is_null());
}
