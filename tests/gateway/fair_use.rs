//! One tenant's flood, slow calls or pile of tasks leaves the others served.

use crate::support::*;

#[track_caller]
fn assert_over(reply: &Reply, words: &str) {
    let seconds: u64 = reply.header("retry-after").parse().unwrap();
    // Every rate here is for a day.
    let waits = if words.contains("over") || words.contains("rate") {
        seconds > 3600
    } else {
        seconds == 1
    };
    assert!(reply.status == 429 && reply.mentions(words) && waits, "{reply:?}");
}

async fn members(gateway: &Gateway) -> [Client; 3] {
    let member = |tenant, principal| gateway.member(Era::New, tenant, principal);
    [member("acme", "ann").await, member("acme", "bob").await, member("zeta", "ann").await]
}

#[tokio::test]
async fn a_flood_uses_up_its_principals_rate_before_its_tenants() {
    let limits = "[limits]\nprincipal.rate = '3/d'\ntenant.rate = '5 / Day'";
    let Rig { server, gateway, .. } = Rig::with(Era::New, limits).await;
    let [ann, bob, other] = members(&gateway).await;
    let task = ann.report(&gateway.gate("gate")).await;
    for (client, words) in [(&ann, "principal is over"), (&bob, "tenant is over")] {
        for _ in 0..2 {
            client.echo().await.result();
        }
        for _ in 0..10 {
            let reply = client.echo().await;
            assert_over(&reply, if reply.mentions(words) { words } else { "principal is over" });
        }
    }
    assert_eq!(server.log.count("tools/call"), 5);
    gateway.ok(&["reload"]).await;
    let late = gateway.member(Era::New, "acme", "cy").await;
    assert_over(&late.echo().await, "tenant is over");
    assert_eq!(other.echo().await.text(), "hello");
    ann.about("tasks/cancel", &task).await.result();
}

#[tokio::test]
async fn slow_calls_fill_only_their_own_share() {
    let limits = "[limits]\nprincipal.concurrency = 1\ntenant.concurrency = 2";
    let Rig { server, gateway, alice } = Rig::with(Era::New, limits).await;
    let ([ann, bob, other], gate) = (members(&gateway).await, gateway.gate("gate"));
    let _stream = ann.listen().await;
    let first = ann.hold(&gate).await;
    assert_over(&ann.echo().await, "principal has reached its `concurrency`");
    let second = bob.hold(&gate).await;
    assert_over(&alice.echo().await, "tenant has reached its `concurrency`");
    assert_eq!(server.log.count("tools/call"), 2);
    assert_eq!(other.echo().await.text(), "hello");
    gateway.open("gate");
    for held in [first, second] {
        held.finish().await.result();
    }
    wait("the places are free", async || ann.echo().await.mentions("hello")).await;
}

#[tokio::test]
async fn a_tools_limits_are_counted_for_each_tenant_and_table() {
    let tools = "tools = { hold = { concurrency = 1 }, 'e*' = { rate = '1/d' }, save = {} }";
    let Rig { server, gateway, .. } = Rig::with(Era::New, tools).await;
    let ([ann, bob, other], gate) = (members(&gateway).await, gateway.gate("gate"));
    let _held = (ann.hold(&gate).await, other.hold(&gate).await);
    assert_over(&bob.call("hold", json!({ "gate": gate })).await, "tool's `concurrency`");
    ann.echo().await.result();
    assert_over(&bob.call("environment", json!({})).await, "tool's `rate`");
    assert_eq!(server.log.count("tools/call"), 3);
    assert_eq!(
        (other.echo().await.text(), bob.save("plan").await.text()),
        ("hello".into(), "saved".into())
    );
}

#[tokio::test]
async fn a_pile_of_tasks_stops_at_its_share_until_one_ends() {
    let limits = "[limits]\nprincipal.tasks = 1\ntenant.tasks = 2";
    let Rig { server, gateway, alice } = Rig::with(Era::New, limits).await;
    let ([ann, bob, other], gate) = (members(&gateway).await, gateway.gate("gate"));
    let start = async |client: &Client| {
        client.send(client.task_call("report", json!({ "doc": "plan" }))).await
    };
    let task = ann.report(&gate).await;
    assert_over(&start(&ann).await, "principal has reached its `tasks`");
    bob.report(&gate).await;
    assert_over(&start(&alice).await, "tenant has reached its `tasks`");
    assert_eq!(server.log.count("tools/call"), 2);
    other.report(&gate).await;
    gateway.open("gate");
    ann.fetch(&task).await.result();
    start(&alice).await.result();
}

#[tokio::test]
async fn a_tenant_takes_only_its_share_of_the_processes() {
    let log = Received::new();
    let upstream = stdio_upstream(&program(Era::New.server(), &["stdio"]), &log);
    let gateway =
        Gateway::start(&format!("{upstream}max_processes = 2\nmax_processes_per_tenant = 1")).await;
    let [ann, bob, other] = members(&gateway).await;
    let _held = ann.hold(&gateway.gate("gate")).await;
    assert_over(&bob.echo().await, "`max_processes_per_tenant`");
    assert_eq!(log.count("tools/call"), 1);
    assert_eq!(other.echo().await.text(), "hello");
}
