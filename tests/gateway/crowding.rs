//! A port that is full: who gives way, and what is kept for stopping work.

use futures_util::future::join_all;
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use crate::support::*;

async fn idle_connections(url: &str, count: usize) -> Vec<TcpStream> {
    let address = url.trim_start_matches("http://");
    join_all((0..count).map(async |_| TcpStream::connect(address).await.unwrap())).await
}

#[tokio::test]
async fn strangers_idle_connections_keep_no_revocation_from_its_server() {
    let server = Peer::server(Era::Old).await;
    let config =
        format!("limits.header_time = '1h'\n[upstreams.docs]\nurl = '{}'\n{TOOLS}", server.url());
    let mut gateway = Gateway::configured(&config);
    gateway.serve_under(&["sh", "-c", r#"ulimit -n 256; exec "$@""#, "sh"]).await;
    let (alice, bob) = (gateway.client(Era::Old, "alice").await, gateway.key("bob").await);
    let held = alice.hold(&gateway.gate("never")).await;

    let mut crowd = idle_connections(&gateway.base, 300).await;
    let _at_admin_port = idle_connections(&gateway.admin, 100).await;
    assert_eq!(timeout(PATIENCE, crowd[0].read(&mut [0])).await.unwrap().unwrap_or(0), 0);
    let bob = Client::connect(Era::Old, &gateway.url("docs"), &bob).await;
    assert_eq!(bob.echo().await.text(), "hello");
    gateway.ok(&["revoke", "--principal", "alice"]).await;
    assert_eq!(held.finish().await.data()["forwarded"], "yes");
    wait("the server is told", async || server.log.count("notifications/cancelled") == 1).await;
    assert!(!gateway.read("log").contains("Too many open files"), "{}", gateway.read("log"));
}

#[tokio::test]
async fn a_tenant_may_use_idle_connections_and_gives_them_back_first() {
    for (tenant, principal) in [("zeta", "cy"), ("acme", "bob")] {
        let Rig { server, gateway, .. } = Rig::with(Era::New, "[limits]\nconnections = 32").await;
        let loud = gateway.member(Era::New, "acme", "ann").await;
        let quiet = gateway.member(Era::New, tenant, principal).await;
        let (gate, mut streams) = (gateway.gate("gate"), Vec::new());
        for _ in 0..28 {
            streams.push(loud.listen().await);
        }
        let refused = loud.echo().await;
        assert!(refused.status == 429 && refused.mentions("`connections`"), "{refused:?}");
        assert_eq!(loud.about("tasks/cancel", "unknown").await.code(), INVALID_PARAMS);
        assert_eq!(server.log.count("tools/call"), 0);

        let (ended, mut count) = tokio::sync::watch::channel(0);
        for stream in streams {
            let ended = ended.clone();
            tokio::spawn(async move {
                stream.finish().await;
                ended.send_modify(|count| *count += 1);
            });
        }
        let mut calls = Vec::new();
        for number in 1..=10 {
            calls.push(quiet.hold(&gate).await);
            timeout(PATIENCE, count.wait_for(|count| *count >= number)).await.unwrap().unwrap();
        }
        gateway.open("gate");
        for call in calls {
            call.finish().await.result();
        }
    }
}

#[tokio::test]
async fn one_tenants_processes_leave_descriptors_for_anothers_calls() {
    let server = Peer::server(Era::New).await;
    let answer = r#"while read -r line; do id=${line#*'"id":'}; echo '{"jsonrpc":"2.0","id":'"${id%%,*}"',"result":{"protocolVersion":"2025-11-25"}}'; done"#;
    let program = json!(["sh", "bin/answer"]);
    let config = format!(
        "upstreams.program.command = {program}\n[upstreams.docs]\nurl = '{}'\n{TOOLS}",
        server.url()
    );
    let mut gateway = Gateway::configured(&config);
    gateway.write("bin/answer", answer);
    gateway.serve_under(&["sh", "-c", r#"ulimit -n 256; exec "$@""#, "sh"]).await;
    let key = async |tenant| gateway.key_for(json!({ "principal": "ann", "tenant": tenant })).await;
    let (loud, quiet) = (key("acme").await, key("zeta").await);
    let open = async |key| {
        let params = json!({ "protocolVersion": "2025-11-25", "capabilities": {} });
        Client::new(Era::Old, &gateway.url("program"), key).rpc("initialize", params).await
    };
    for _ in 0..64 {
        open(&loud).await;
    }
    open(&quiet).await.result();
    let (quiet, gate) =
        (Client::new(Era::New, &gateway.url("docs"), &quiet), gateway.gate("never"));
    join_all((0..20).map(|_| quiet.hold(&gate))).await;
    let log = gateway.read("log");
    assert!(
        log.contains("only 14 server processes") && !log.contains("Too many open files"),
        "{log}"
    );
}

#[tokio::test]
async fn a_burst_of_revocations_waits_at_a_full_admin_port() {
    let mut gateway = Gateway::configured("upstreams.docs.url = 'http://127.0.0.1:1/mcp'");
    gateway.serve_under(&["sh", "-c", r#"ulimit -n 256; exec "$@""#, "sh"]).await;
    let (token, url) =
        (gateway.read(".leasegate/admin-token"), format!("{}/v1/revocations", gateway.admin));
    let http = http_builder().pool_max_idle_per_host(0).build().unwrap();
    let revoke = async |number| {
        let request = http.post(&url).bearer_auth(token.trim());
        let answer = request.json(&json!({ "principal": format!("user {number}") })).send().await;
        answer.unwrap().status().is_success()
    };
    assert_eq!(join_all((0..60).map(revoke)).await, [true; 60]);
}
