//! With no option set, what one tenant or principal takes is never taken from another.

use crate::{
    stdio::{pid, rig},
    support::*,
};

/// A quiet caller, as another tenant and as another principal of the loud caller's tenant.
const QUIET: [(&str, &str); 2] = [("other", "quinn"), ("acme", "quinn")];

async fn another_session(client: &Client) -> Client {
    Client::connect(Era::Old, &client.url, &client.token).await
}

#[tokio::test]
async fn a_caller_with_many_sessions_ends_only_its_own_processes() {
    let log = Received::new();
    let upstream = stdio_upstream(&program(Era::Old.server(), &["stdio"]), &log);
    let mut gateway = Gateway::configured(&format!("{upstream}max_processes = 3"));
    gateway.fake_clock();
    gateway.env.retain(|(name, _)| *name != "DONT_FAKE_MONOTONIC");
    gateway.serve(&[]).await;
    let quiet = gateway.member(Era::Old, "other", "quinn").await;
    let (theirs, loud) = (pid(&quiet).await, gateway.member(Era::Old, "acme", "lou").await);
    let (first, second) = (pid(&loud).await, another_session(&loud).await);
    let _streams = (loud.listen().await, second.listen().await);
    gateway.set_clock("+31");
    another_session(&loud).await.echo().await.text();
    assert!(!is_running(&first));
    assert_eq!(pid(&quiet).await, theirs);
}

#[tokio::test]
async fn a_caller_that_has_every_process_gives_one_back_and_an_idle_one_first() {
    for ((tenant, principal), are_all_busy) in QUIET.into_iter().zip([true, false]) {
        let (gateway, log) = rig(Era::Old, "max_processes = 2\nstateful = true").await;
        let (first, gate) = (gateway.member(Era::Old, "acme", "lou").await, gateway.gate("gate"));
        let (held, second) = (first.hold(&gate).await, another_session(&first).await);
        let newest = pid(&second).await;
        let cut = if are_all_busy { Some(second.hold(&gate).await) } else { None };

        let quiet = gateway.member(Era::Old, tenant, principal).await;
        let theirs = pid(&quiet).await;
        assert!(!is_running(&newest));
        if let Some(cut) = cut {
            let cut = cut.finish().await;
            assert!(cut.mentions("its share") && cut.data()["forwarded"] == "unknown", "{cut:?}");
        }
        assert_eq!(gateway.read("log").contains("a busy process was stopped"), are_all_busy);

        let refused = Client::new(Era::Old, &first.url, &first.token).initialize().await;
        assert_eq!((refused.status, log.count("initialize")), (429, 3));
        gateway.open("gate");
        assert_eq!((&*held.finish().await.text(), pid(&quiet).await), ("held result", theirs));
    }
}
