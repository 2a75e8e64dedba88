//! A worker's calls to other upstreams, with its permit as the credential.

use rustix::process::Signal;

use crate::support::*;

const NO_PAYROLL: &str = r#"forbid (principal, action, resource == Resource::"document:payroll");"#;

/// The worker as `docs`, and one more server as both `crm`, which it may call, and `vault`.
struct Office {
    _worker: Peer,
    crm: Peer,
    gateway: Gateway,
    alice: Client,
}

impl Office {
    async fn new(era: Era, tool: &str, more: &str) -> Self {
        let (worker, crm) = tokio::join!(worker_server(era), worker_server(era));
        let tables = TOOLS
            .replace("upstreams.docs", "upstreams.crm")
            .replace("save = {", "save = { effect = 'write',");
        let url = crm.url();
        let config = format!(
            "permits = true\nnested = ['crm']\ntools.'work*' = {{ {tool} }}\n[upstreams.vault]\nurl = '{url}'\n\
             [upstreams.crm]\nurl = '{url}'\npermits = true\nauth.type = 'assertion'\n{tables}work = {{}}\n{more}"
        );
        let config = config.replace(
            r#"echo = { effect = "read" }"#,
            "echo = { effect = 'read', resources = [{ class = 'document', at = '/text' }] }",
        );
        let gateway = Gateway::before(&worker.url(), &config).await;
        Self { alice: gateway.client(era, "alice").await, _worker: worker, crm, gateway }
    }

    fn read(&self, doc: &str) -> Value {
        json!({ "do": "call", "url": self.gateway.url("crm"), "tool": "echo", "arguments": { "text": doc } })
    }

    /// A task that waits, and a client with its permit.
    async fn worker(&self, errand: &Errand) -> (String, Client) {
        let task = errand.start(&self.alice, &[errand.wait()]).await;
        (task, Client::new(self.alice.era, &self.gateway.url("crm"), &errand.permit()))
    }
}

#[tokio::test]
async fn what_a_worker_read_joins_the_parents() {
    for era in ERAS {
        let office = Office::new(era, "effect = 'read'", "").await;
        let Office { gateway, alice, .. } = &office;
        let [task, other, call] = [(); 3].map(|()| Errand::new());
        let (task, other) = (
            task.start(alice, &[office.read("payroll")]).await,
            other.start(alice, &[office.read("menu")]).await,
        );
        assert_eq!(alice.fetch(&task).await.text(), r#"["payroll"]"#);
        assert_eq!(
            gateway.lease_record(&task).await["parents"],
            json!([{ "class": "document", "id": "payroll" }])
        );
        let answer = call.begin(alice, &[office.read("payroll"), call.wait()]).await;
        call.outcomes(1).await;

        gateway.forbid(NO_PAYROLL).await;
        call.go_on();
        for withheld in [alice.fetch(&task).await, answer.await.unwrap()] {
            assert!(withheld.code() == QUARANTINE && !withheld.mentions("payroll"));
        }
        assert_eq!(alice.fetch(&other).await.text(), r#"["menu"]"#);
        // A read that was refused is no parent.
        assert!(
            Errand::new()
                .run(alice, &[office.read("payroll")])
                .await
                .to_string()
                .contains("Denied")
        );
        gateway.forbid("").await;
        assert_eq!(alice.fetch(&task).await.text(), r#"["payroll"]"#);
        gateway.ok(&["receipts", "replay"]).await;
    }
}

#[tokio::test]
async fn a_running_task_says_nothing_once_a_parent_is_forbidden_or_may_be_lost() {
    for change in ["nothing", "policy", "loss"] {
        let (mut mock, crm, redis) =
            tokio::join!(Mock::start(), Peer::server(Era::New), Redis::start(""));
        redis.skip_first_wait();
        let gateway = Gateway::start(&format!(
            "{}[upstreams.docs]\nurl = '{}'\npermits = true\nnested = ['crm']\n[upstreams.crm]\nurl = '{}'\n\
             tools.echo = {{ effect = 'read', resources = [{{ class = 'document', at = '/text' }}] }}",
            redis.store(),
            mock.url(),
            crm.url()
        ))
        .await;
        gateway.ready(true).await;
        let (alice, mut permit) = (gateway.client(Era::New, "alice").await, String::new());
        let mut status = task_object("t1", "working", "2026-01-05T00:00:00Z");
        status["pollIntervalMs"] = 600_000.into();
        let serve = |call: Asked| {
            permit = call.header("leasegate-permit").into();
            call.reply(created(Era::New, status.clone()));
        };
        let task = mock.during(alice.start("work", json!({})), serve).await;
        let worker = Client::new(Era::New, &gateway.url("crm"), &permit);
        assert_eq!(worker.call("echo", json!({ "text": "payroll" })).await.text(), "payroll");
        if change == "policy" {
            gateway.forbid(NO_PAYROLL).await;
        } else if change == "loss" {
            redis.ask::<()>(&format!("HDEL {{leasegate}}:values parents:{task} guarded_writes"));
            wait("it is noticed", async || gateway.read("log").contains("Redis has lost")).await;
            gateway.ready(true).await;
        }
        status["statusMessage"] = "the highest salary".into();
        let serve = async {
            loop {
                mock.expect("tasks/get").await.reply(status.clone());
            }
        };
        let reply = tokio::select! { reply = alice.about("tasks/get", &task) => reply, never = serve => never };
        assert_eq!(reply.result()["status"], "working");
        assert_eq!(reply.mentions("salary"), change == "nothing", "{change}");
    }
}

#[tokio::test]
async fn a_worker_acts_as_its_caller_and_never_wider() {
    let (office, errand) = (Office::new(Era::New, "effect = 'read'", "").await, Errand::new());
    let (_, worker) = office.worker(&errand).await;
    assert_eq!(worker.echo().await.text(), "hello");
    let asserted =
        claims_of(office.crm.log.of("tools/call")[0]["headers"]["authorization"].as_str().unwrap());
    assert_eq!(
        (&asserted["principal"], &asserted["act"]["sub"]),
        (&json!("alice"), &json!("writer"))
    );

    let own = Client { url: worker.url.clone(), ..office.alice.clone() };
    let (her_task, sent) = (own.report("never").await, office.crm.log.count("tools/call"));
    assert_eq!(worker.save("plan").await.code(), DENY);
    assert_eq!(worker.about("tasks/get", &her_task).await.code(), INVALID_PARAMS);
    assert_eq!(
        worker.rpc("subscriptions/listen", json!({ "notifications": {} })).await.code(),
        DENY
    );
    for (url, status) in [
        (office.gateway.url("vault"), 401),
        (office.gateway.url("docs"), 401),
        (office.gateway.url("t/globex/crm"), 403),
    ] {
        assert_eq!(Client { url, ..worker.clone() }.echo().await.status, status);
    }
    // The permit of a call to `crm`, whose upstream lists nothing in `nested`.
    let inner = Errand::new();
    inner.begin(&own, &[inner.wait()]).await;
    assert_eq!(worker.with_token(&inner.permit()).echo().await.status, 403);
    assert_eq!(office.crm.log.count("tools/call"), sent + 1);
    assert_eq!(own.save("plan").await.text(), "saved");
}

#[tokio::test]
async fn a_sealed_task_gets_no_new_read() {
    for (work, status, calls) in [("sealed", 403, 0), ("live", 200, 1)] {
        let (office, errand) = (
            Office::new(
                Era::New,
                &format!("work = '{work}', resources = [{{ class = 'document', at = '/doc' }}]"),
                "",
            )
            .await,
            Errand::new(),
        );
        let (_, worker) = office.worker(&errand).await;
        assert_eq!(
            (worker.echo().await.status, office.crm.log.count("tools/call")),
            (status, calls)
        );
        for (doc, status) in [("document:plan", 200), ("document:other", status)] {
            assert_eq!(
                office
                    .gateway
                    .commit(&worker.token, json!({ "action": "read", "resource": doc }))
                    .await
                    .0,
                status
            );
        }
    }
}

#[tokio::test]
async fn a_cancel_ends_the_nested_calls_and_their_permits() {
    let (office, outer, inner) =
        (Office::new(Era::New, "", "").await, Errand::new(), Errand::new());
    let (task, worker) = office.worker(&outer).await;
    let call = inner.begin(&worker, &[inner.wait()]).await;
    let commit =
        async || office.gateway.commit(&inner.permit(), json!({ "action": "write" })).await.0;
    assert_eq!(commit().await, 200);
    office.alice.about("tasks/cancel", &task).await.result();
    assert_eq!(
        (commit().await, call.await.unwrap().code(), worker.save("plan").await.code()),
        (403, CANCEL, CANCEL)
    );
    assert_eq!(office.crm.log.count("tools/call"), 1);
}

#[tokio::test]
async fn a_nested_call_ends_when_its_worker_has_answered() {
    let (office, outer, inner) =
        (Office::new(Era::New, "", "").await, Errand::new(), Errand::new());
    let answer = outer.begin(&office.alice, &[outer.wait()]).await;
    let worker = Client::new(Era::New, &office.gateway.url("crm"), &outer.permit());
    let call = inner.begin(&worker, &[inner.wait()]).await;
    outer.go_on();
    answer.await.unwrap().text();
    assert_eq!(call.await.unwrap().code(), CANCEL);
}

#[tokio::test]
async fn a_workers_calls_do_not_keep_its_task_attended() {
    let lease = "[lease]\nduration = '200ms'\nmax_unattended = '10m'";
    let (mut office, errand) = (Office::new(Era::New, "", lease).await, Errand::new());
    office.gateway.stop(Signal::TERM).await;
    office.gateway.fake_clock();
    office.gateway.serve(&[]).await;
    office.alice = office.alice.at(&office.gateway);
    let (task, worker) = office.worker(&errand).await;
    office.gateway.set_clock("+400");
    assert_eq!(worker.save("plan").await.text(), "saved");
    office.gateway.set_clock("+600");
    wait("it is cut off", async || worker.save("plan").await.status == 403).await;
    assert_eq!(office.gateway.cancel_of(&task).await["cause"], "unattended");
}

again_on_redis! {
    what_a_worker_read_joins_the_parents,
    a_cancel_ends_the_nested_calls_and_their_permits,
}
