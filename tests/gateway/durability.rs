//! What survives a crash, and the receipts.

use std::fs;

use rustix::process::Signal;

use crate::support::*;

#[tokio::test]
async fn bindings_cancels_and_revocations_survive_kill_9() {
    for era in ERAS {
        let Rig { server: _server, mut gateway, alice } = Rig::new(era).await;
        let (bob, eve, gate) = (
            gateway.client(era, "bob").await,
            gateway.client(era, "eve").await,
            gateway.gate("gate"),
        );
        let (kept, cancelled) = (alice.report(&gate).await, alice.report(&gate).await);
        alice.about("tasks/cancel", &cancelled).await.result();
        gateway.revoke(json!({ "principal": "eve" })).await;
        gateway.stop(Signal::KILL).await;
        gateway.ok(&["receipts", "verify"]).await;
        gateway.open("gate");

        gateway.serve(&[]).await;
        let [alice, bob, eve] =
            [alice, bob, eve].map(|client| Client { url: gateway.url("docs"), ..client });
        assert_eq!(bob.fetch(&kept).await.code(), INVALID_PARAMS);
        assert_eq!(alice.fetch(&kept).await.text(), "report on plan");
        assert_eq!(alice.status(&cancelled).await, "cancelled");
        assert_eq!(eve.echo().await.status, 401);
        gateway.ok(&["receipts", "verify"]).await;
    }
}

#[tokio::test]
async fn a_revocation_made_while_the_gateway_is_stopped_holds() {
    let Rig { server, mut gateway, alice } = Rig::new(Era::New).await;
    alice.report(&gateway.gate("gate")).await;
    gateway.stop(Signal::KILL).await;
    gateway.ok(&["revoke", "--principal", "alice"]).await;
    assert_eq!(server.log.count("tasks/cancel"), 1);
    gateway.serve(&[]).await;
    let alice = Client { url: gateway.url("docs"), ..alice };
    assert_eq!(alice.echo().await.status, 401);
    let list = gateway.ok(&["revocations", "list"]).await;
    gateway
        .ok(&["revocations", "lift", list.lines().nth(1).unwrap().split(' ').next().unwrap()])
        .await;
    assert_eq!(alice.echo().await.text(), "hello");
}

#[tokio::test]
async fn receipts_name_nobody_reproduce_their_verdicts_and_show_tampering() {
    let Rig { server: _server, mut gateway, alice } = Rig::new(Era::Old).await;
    alice.fetch(&alice.start("report", json!({ "doc": "plan" })).await).await.result();
    gateway.forbid(NO_PLAN).await;
    assert_eq!(alice.save("plan").await.code(), DENY);
    gateway.revoke(json!({ "principal": "alice" })).await;
    for command in ["verify", "replay"] {
        gateway.ok(&["receipts", command]).await;
    }
    gateway.stop(Signal::TERM).await;
    let file = gateway.segments().remove(0);
    let text = fs::read_to_string(&file).unwrap();
    for private in [r#""alice""#, r#""acme""#, r#""plan""#, "report on", &alice.token] {
        assert!(!text.contains(private) && !gateway.read("log").contains(private), "{private}");
    }
    let decisions = gateway.receipts().iter().filter(|line| line["type"] == "decision").count();
    assert!(
        gateway
            .ok(&["receipts", "replay"])
            .await
            .contains(&format!("{decisions} verdicts reproduced"))
    );
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    for damaged in [
        text.replace(r#""verdict":"deny""#, r#""verdict":"allow""#),
        [&lines[..2], &lines[3..]].concat().concat(),
        [&lines[..1], &[lines[2], lines[1]], &lines[3..]].concat().concat(),
        lines[..lines.len() - 2].concat(),
    ] {
        fs::write(&file, damaged).unwrap();
        assert!(!gateway.run(&["receipts", "verify"]).await.ok);
    }
    fs::write(&file, text).unwrap();
    gateway.ok(&["receipts", "verify"]).await;
}

#[tokio::test]
async fn a_side_effects_receipt_is_written_before_the_server_hears_of_it() {
    let (mut mock, gateway, alice) = Mock::rig(Era::New, "").await;
    let serve = async {
        let call = mock.expect("tools/call").await;
        assert!(
            gateway
                .receipts()
                .iter()
                .any(|r| r["execution"] == call.message["id"] && r["verdict"] == "allow")
        );
        call.reply(text_result("saved"));
    };
    // In place of a string, the server is sent the execution's id.
    let mut save = alice.message("tools/call", json!({ "name": "save" }));
    save["id"] = "own".into();
    assert_eq!(tokio::join!(alice.send(save), serve).0.text(), "saved");
}

#[tokio::test]
async fn without_receipts_nothing_protected_goes_ahead() {
    let server = Peer::server(Era::New).await;
    let more = format!(
        "{TOOLS}\n[upstreams.open]\nurl = '{}'\npublic = true\n[receipts]\nmax_size = '16 KiB'",
        server.url()
    );
    let mut gateway = Gateway::before(&server.url(), &more).await;
    let (alice, mut saved) = (gateway.client(Era::New, "alice").await, 0);
    let task = alice.report(&gateway.gate("gate")).await;
    let refused = loop {
        match alice.save("plan").await {
            reply if reply.mentions("saved") => saved += 1,
            reply => break reply,
        }
    };
    assert_eq!((refused.code(), &refused.data()["forwarded"]), (RETRY, &json!("no")));
    // A caller is stopped before it fills them, so the cap is lowered.
    gateway.stop(Signal::TERM).await;
    gateway.write("leasegate.toml", &gateway.read("leasegate.toml").replace("16 KiB", "1 KiB"));
    gateway.serve(&[]).await;
    let alice = alice.at(&gateway);
    assert_eq!(alice.save("plan").await.code(), RETRY);
    wait("it is not ready", async || {
        http().get(format!("{}/readyz", gateway.base)).send().await.unwrap().status() == 503
    })
    .await;
    assert_eq!(alice.echo().await.code(), RETRY);
    assert!(saved > 0 && server.log.count("tools/call") == saved + 1);
    // What needs no receipt goes on.
    assert_eq!(Client::new(Era::New, &gateway.url("open"), "").echo().await.text(), "hello");
    alice.about("tasks/cancel", &task).await.result();
    let revocation = gateway.revoke(json!({ "principal": "alice" })).await;
    // Nobody is let in unrecorded.
    let lift = format!("/v1/revocations/{}", revocation["id"].as_str().unwrap());
    assert_eq!(gateway.api("DELETE", &lift, json!({})).await.0, 503);
    assert_eq!(gateway.api("POST", "/v1/keys", json!({ "principal": "bob" })).await.0, 503);
}
