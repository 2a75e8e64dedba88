//! The egress fence. `src/upstream/egress/tests.rs` has the names and addresses.

use crate::support::*;

#[tokio::test]
async fn a_connection_needs_a_listed_destination_and_leave_for_a_private_address() {
    let (listed, other) = (Site::start().await, Site::start().await);
    let by_name = |site: &Site| json!({ "do": "tunnel", "url": format!("http://localhost:{}/name", site.port) });
    for (leave, status) in [("[]", 403), ("['127.0.0.0/8']", 200)] {
        let egress = format!(
            "egress = ['{}', 'LocalHost:{}']\negress_private = {leave}",
            listed.host(),
            listed.port
        );
        let mut gateway = Gateway::configured(&worker_program(Era::New, &egress));
        gateway.env = vec![
            ("NO_PROXY", "*".into()),
            ("https_proxy", format!("http://127.0.0.1:{}", free_port())),
        ];
        gateway.serve(&[]).await;
        let deeds = [
            listed.deed("fetch", "/fetch"),
            listed.deed("forward", "/forward?q"),
            other.deed("tunnel", "/"),
            other.deed("forward", "/"),
            by_name(&other),
            by_name(&listed),
        ];
        let outcomes = Errand::new().run(&gateway.client(Era::New, "alice").await, &deeds).await;
        assert_eq!(outcomes, json!([200, 200, 403, 403, 403, status]));
        let verdicts =
            gateway.receipts().into_iter().filter(|receipt| receipt["method"] == "(egress)");
        assert_eq!(
            verdicts.filter(|r| r["verdict"] == "allow").count(),
            2 + usize::from(status == 200)
        );
        assert!(!format!("{:?}", gateway.receipts()).contains("localhost"));
    }
    assert_eq!(listed.paths(), ["/fetch", "/forward?q", "/fetch", "/forward?q", "/name"]);
    let forwarded = listed.heads()[1].to_lowercase();
    assert!(
        forwarded.contains(&format!("host: {}", listed.host())) && !forwarded.contains("proxy-")
    );
    assert!(other.paths().is_empty());
}

#[tokio::test]
async fn a_tunnel_is_cut_by_a_cancel_a_revocation_or_the_end_of_the_work() {
    let (site, registry) = (Site::start().await, Site::start().await);
    let egress = format!("egress = ['{}']\negress_always = ['{}']", site.host(), registry.host());
    let gateway = Gateway::start(&worker_program(Era::Old, &egress)).await;
    let alice = gateway.client(Era::Old, "alice").await;
    Errand::new().run(&alice, &[registry.deed("tunnel", "/")]).await;
    for end in ["finish", "cancel", "revoke"] {
        let errand = Errand::new();
        let task = errand.start(&alice, &[site.deed("tunnel", "/"), errand.wait()]).await;
        assert_eq!(errand.outcomes(1).await, [200]);
        assert_eq!((site.open_connections(), registry.open_connections()), (1, 1));
        assert_eq!(
            gateway.lease_record(&task).await["allowed_egress_destinations"],
            json!([site.host()])
        );
        match end {
            "finish" => errand.go_on(),
            "cancel" => _ = alice.about("tasks/cancel", &task).await.result(),
            _ => _ = gateway.revoke(json!({ "principal": "alice" })).await,
        }
        wait("the tunnel is cut", async || site.open_connections() == 0).await;
    }
    wait("the other ends with its process", async || registry.open_connections() == 0).await;
}

#[tokio::test]
async fn a_connection_is_decided_afresh_and_sealed_work_gets_none() {
    let (site, registry) = (Site::start().await, Site::start().await);
    let egress = format!(
        "egress = ['{}']\negress_always = ['{}']\nisolation = 'call'",
        site.host(),
        registry.host()
    );
    let tools = "tools.work.effect = 'read'\ntools.work_task.work = 'sealed'";
    let engine = MockEngine::start().await;
    let mut gateway = Gateway::configured(&worker_program(Era::New, &format!("{egress}\n{tools}")));
    gateway.edit_config("policy.dir", &format!("policy.authzen = '{}'\npolicy.dir", engine.base));
    gateway.serve(&[]).await;
    let (alice, sealed, live) =
        (gateway.client(Era::New, "alice").await, Errand::new(), Errand::new());
    sealed.start(&alice, &[site.deed("tunnel", "/sealed"), registry.deed("tunnel", "/")]).await;
    assert_eq!(sealed.outcomes(2).await, [403, 200]);

    live.begin(&alice, &[site.deed("tunnel", "/early"), live.wait(), site.deed("tunnel", "/late")])
        .await;
    live.outcomes(1).await;
    // The call's lease still holds.
    engine.script().denies.push("alice");
    live.go_on();
    assert_eq!(live.outcomes(3).await[2], 403);
    assert_eq!(site.paths(), ["/early"]);
}
