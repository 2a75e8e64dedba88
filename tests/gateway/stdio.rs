//! Programs as upstreams: their processes, their environment and their end.

use reqwest::Method;
use rustix::process::Signal;

use crate::support::*;

pub async fn rig(era: Era, more: &str) -> (Gateway, Received) {
    let log = Received::new();
    (Gateway::start(&(stdio_upstream(&program(era.server(), &["stdio"]), &log) + more)).await, log)
}

/// The server's command line as the arguments of a shell script.
pub fn launched(script: &str, era: Era) -> Vec<String> {
    [["sh", "-c", script, "sh"].map(String::from).to_vec(), program(era.server(), &["stdio"])]
        .concat()
}

async fn environment(client: &Client) -> Value {
    client.call("environment", json!({})).await.text().parse().unwrap()
}

pub async fn pid(client: &Client) -> Value {
    environment(client).await["pid"].clone()
}

#[tokio::test]
async fn each_session_or_owner_gets_a_process_up_to_the_cap() {
    for era in ERAS {
        let (gateway, _log) = rig(era, "max_processes = 2").await;
        let (alice, bob) = (gateway.client(era, "alice").await, gateway.client(era, "bob").await);
        let hers = pid(&alice).await;
        assert_ne!(hers, pid(&bob).await);
        assert_eq!(hers, pid(&alice).await);
        let mut carol = Client::new(era, &alice.url, &gateway.key("carol").await);
        let refused = if era == Era::Old { carol.initialize().await } else { carol.echo().await };
        assert_eq!((refused.status, &refused.data()["forwarded"]), (429, &json!("no")));
        if era == Era::Old {
            Stream::of(alice.request(Method::DELETE)).await;
            carol.initialize().await.result();
            assert!(!is_running(&hers));
        }
    }
}

#[tokio::test]
async fn a_program_gets_a_small_environment() {
    let log = Received::new();
    let mut gateway =
        Gateway::configured(&stdio_upstream(&program(Era::New.server(), &["stdio"]), &log));
    gateway.env =
        ["LEASEGATE_SECRET", "AWS_SECRET_ACCESS_KEY", "LC_TIME", "https_proxy", "USER", "SHELL"]
            .map(|name| (name, "C".into()))
            .into();
    gateway.serve(&[]).await;
    let env = &environment(&gateway.client(Era::New, "alice").await).await["env"];
    let has = |name: &str| env.get(name).is_some();
    assert_eq!(["PATH", "LC_TIME", "https_proxy", "RECEIVED", "USER", "SHELL"].map(has), [true; 6]);
    assert_eq!(["LEASEGATE_SECRET", "AWS_SECRET_ACCESS_KEY", "CARGO"].map(has), [false; 3]);
}

#[tokio::test]
async fn no_part_of_a_process_group_outlives_the_gateway() {
    for how in [Signal::TERM, Signal::KILL] {
        // A launcher whose other child ignores both the end of its input and SIGTERM.
        let script = r#"(trap '' TERM; exec sleep 600) & echo $! > stubborn; exec "$@""#;
        let line = launched(script, Era::New);
        let log = Received::new();
        let mut gateway = Gateway::start(&stdio_upstream(&line, &log)).await;
        let pids = [
            pid(&gateway.client(Era::New, "alice").await).await,
            gateway.read("stubborn").parse().unwrap(),
        ];
        assert!(pids.iter().all(is_running));
        gateway.stop(how).await;
        wait("the group is gone", async || !pids.iter().any(is_running)).await;
    }
}

#[tokio::test]
async fn a_process_that_dies_or_cannot_start_gives_a_clear_error() {
    let (gateway, log) =
        rig(Era::New, "stateful = false\n[upstreams.missing]\ncommand = ['no-such-program']").await;
    let alice = gateway.client(Era::New, "alice").await;
    let missing = Client { url: gateway.url("missing"), ..alice.clone() }.echo().await;
    assert_eq!((missing.code(), &missing.data()["forwarded"]), (UPSTREAM, &json!("no")));
    assert!(gateway.read("log").contains("cannot start `no-such-program`"));

    let (pid, call) = (pid(&alice).await, alice.hold(&gateway.gate("gate")).await);
    signal(pid.as_u64().unwrap(), Signal::KILL);
    let cut = call.finish().await;
    assert_eq!((cut.code(), &cut.data()["forwarded"]), (UPSTREAM, &json!("unknown")));
    assert_eq!(alice.echo().await.text(), "hello");
    assert_eq!(
        log.of("tools/call")
            .iter()
            .filter(|entry| entry["message"]["params"]["name"] == "hold")
            .count(),
        1
    );
}

#[tokio::test]
async fn a_message_over_the_limit_fails_its_own_call_only() {
    let (gateway, _log) = rig(Era::Old, "[limits]\nmessage_size = '1 MiB'").await;
    let alice = gateway.client(Era::Old, "alice").await;
    assert_eq!(alice.call("big", json!({ "bytes": 2 << 20 })).await.code(), UPSTREAM);
    assert_eq!(alice.call("big", json!({ "bytes": 1_000_000 })).await.text().len(), 1_000_000);
}

#[tokio::test]
async fn a_revocation_reaches_a_programs_task_and_call() {
    for era in ERAS {
        let (gateway, log) = rig(era, "").await;
        let (alice, gate) = (gateway.client(era, "alice").await, gateway.gate("gate"));
        let (task, call) = (alice.report(&gate).await, alice.hold(&gate).await);
        assert_eq!(
            gateway.revoke(json!({ "principal": "alice" })).await["stopped"]["tasks_cancelled"],
            json!([task])
        );
        assert!(!is_running(&log.awaits("tools/call").await["pid"]));
        assert_eq!(call.finish().await.code(), CANCEL);
    }
}

#[tokio::test]
async fn an_idle_process_is_reaped_and_its_session_lives_on_unless_it_is_stateful() {
    for stateful in [false, true] {
        let (gateway, log) =
            rig(Era::Old, &format!("idle_time = '1s'\nstateful = {stateful}")).await;
        let alice = gateway.client(Era::Old, "alice").await;
        let first = pid(&alice).await;
        wait("it is reaped", async || !is_running(&first)).await;
        if stateful {
            assert_eq!(alice.echo().await.status, 404);
            continue;
        }
        let second = pid(&alice).await;
        let sent = |pid: &Value| {
            log.all()
                .into_iter()
                .filter(|e| e["pid"] == *pid)
                .map(|e| e["message"].clone())
                .take(2)
                .collect::<Vec<_>>()
        };
        assert!(first != second && sent(&first) == sent(&second));
        assert_eq!(sent(&second)[0]["method"], "initialize");
    }
}

#[tokio::test]
async fn a_running_task_spares_its_process() {
    for era in ERAS {
        let (gateway, _log) = rig(era, "idle_time = '1s'").await;
        let alice = gateway.client(era, "alice").await;
        let (task, hers) = (alice.report(&gateway.gate("gate")).await, pid(&alice).await);
        // A process that was used later goes first.
        let later = pid(&gateway.client(era, "bob").await).await;
        wait("the idle one is reaped", async || !is_running(&later)).await;
        assert!(is_running(&hers));
        gateway.open("gate");
        wait("it is reaped", async || !is_running(&hers)).await;
        assert_eq!(alice.fetch(&task).await.text(), "report on plan");
    }
}

#[tokio::test]
async fn a_crashing_program_is_started_ever_more_slowly_and_log_noise_is_skipped() {
    let script = r#"echo >> starts; test -e mended || exit 1; printf 'Starting\r\n{"level":"info"}\n\n\377\n'; exec "$@""#;
    let line = launched(script, Era::New);
    let log = Received::new();
    let gateway = Gateway::start(&stdio_upstream(&line, &log)).await;
    let alice = gateway.client(Era::New, "alice").await;
    wait("it backs off", async || alice.echo().await.mentions("keeps crashing")).await;
    assert!((5..=8).contains(&gateway.read("starts").lines().count()));
    gateway.open("mended");
    wait("it is started again", async || alice.echo().await.mentions("hello")).await;
}

#[tokio::test]
async fn a_write_that_waited_for_its_process_is_decided_again() {
    let script = r#"until rm may-start; do sleep 0.02; done; exec "$@""#;
    let log = Received::new();
    let more = "idle_time = '1s'\nstateful = false\nmethods.'doc.put'.work = 'sealed'";
    let gateway = Gateway::start(&(stdio_upstream(&launched(script, Era::Old), &log) + more)).await;
    gateway.open("may-start");
    let alice = gateway.client(Era::Old, "alice").await;
    let decisions = || gateway.receipts().iter().filter(|r| r["tool"] == "doc.put").count();
    let notice = json!({ "jsonrpc": "2.0", "method": "doc.put" });
    let forbid = r#"forbid (principal, action, resource == Tool::"doc.put");"#;
    for (forbids, status, sent) in [("// nothing", 202, 1), (forbid, 403, 1)] {
        let (asleep, before) = (pid(&alice).await, decisions());
        wait("it is reaped", async || !is_running(&asleep)).await;
        let (reply, ()) = tokio::join!(alice.send(notice.clone()), async {
            wait("it is permitted", async || decisions() > before).await;
            gateway.forbid(forbids).await;
            gateway.open("may-start");
        });
        assert_eq!(alice.echo().await.text(), "hello");
        assert_eq!((reply.status, log.count("doc.put")), (status, sent));
    }
}

#[tokio::test]
async fn crashes_with_good_calls_between_them_are_no_series() {
    let (gateway, _log) = rig(Era::New, "stateful = false").await;
    let alice = gateway.client(Era::New, "alice").await;
    for crashes in 1..=7 {
        signal(pid(&alice).await.as_u64().unwrap(), Signal::KILL);
        let ends = || gateway.read("log").matches("its process ended").count();
        wait("its end is seen", async || ends() == crashes).await;
    }
    assert_eq!(alice.echo().await.text(), "hello");
}

#[tokio::test]
async fn a_process_that_hangs_is_replaced_and_one_that_is_slow_is_not() {
    for era in ERAS {
        let (gateway, _log) = rig(era, "stateful = false").await;
        let alice = gateway.client(era, "alice").await;
        let first = pid(&alice).await;
        gateway.edit_config("stateful", "timeout = '4s'\nstateful");
        gateway.ok(&["reload"]).await;
        let slow = alice.call("hold", json!({ "gate": gateway.gate("never") })).await;
        assert!(slow.mentions("`timeout`"), "{}", slow.body);
        assert_eq!(pid(&alice).await, first);

        signal(first.as_u64().unwrap(), Signal::STOP);
        wait("a new process answers", async || alice.echo().await.mentions("hello")).await;
        wait("the old one is gone", async || !is_running(&first)).await;
        assert_eq!(gateway.read("log").matches("neither a call nor a ping").count(), 1);
    }
}
