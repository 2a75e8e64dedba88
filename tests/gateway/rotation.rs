//! A new secret, under which what the old one sealed and signed still opens.

use rustix::process::Signal;

use crate::support::*;

const NEW: &str = "'the secret that comes after the first'";

#[tokio::test]
async fn handles_keys_revocations_and_receipts_outlast_a_rotation() {
    let Rig { server: _server, mut gateway, alice } =
        Rig::with(Era::Old, "auth.type = 'assertion'").await;
    let (eve, task) =
        (gateway.client(Era::Old, "eve").await, alice.report(&gateway.gate("gate")).await);
    gateway.revoke(json!({ "principal": "eve" })).await;
    gateway.stop(Signal::TERM).await;
    gateway.edit_config("admin.", &format!("secret = {NEW}\nadmin."));
    assert!(gateway.run(&["serve"]).await.err.contains("`old_secrets`"));

    gateway.edit_config("admin.", "old_secrets = ['${file:.leasegate/secret}']\nadmin.");
    gateway.serve(&[]).await;
    let published = async |gateway: &Gateway| {
        get_json(&format!("{}/.well-known/jwks.json", gateway.base)).await["keys"]
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!(
        (alice.at(&gateway).status(&task).await, published(&gateway).await),
        ("working".into(), 2)
    );
    assert!(eve.at(&gateway).echo().await.mentions("revoked"));
    let later = Client::connect(Era::Old, &gateway.url("docs"), &alice.token).await;
    gateway.stop(Signal::TERM).await;

    gateway.edit_config("admin.", "trust_old_secrets = false\nadmin.");
    gateway.serve(&[]).await;
    gateway.open("gate");
    assert_eq!((alice.at(&gateway).echo().await.status, published(&gateway).await), (404, 1));
    assert_eq!(later.at(&gateway).fetch(&task).await.text(), "report on plan");
    for command in ["verify", "replay"] {
        gateway.ok(&["receipts", command]).await;
    }
    let signers: std::collections::HashSet<_> =
        gateway.receipts().iter().map(|line| line["key"].to_string()).collect();
    assert_eq!(signers.len(), 2);
}

#[tokio::test]
async fn replicas_rotate_one_after_another() {
    let mut fleet = Fleet::new(Era::Old).await;
    let first = SECRET.strip_prefix("secret = ").unwrap();
    fleet.one.edit_config(SECRET, &format!("{SECRET}\nnext_secret = {NEW}"));
    fleet.two.edit_config(SECRET, &format!("secret = {NEW}\nold_secrets = [{first}]"));
    for gateway in [&mut fleet.one, &mut fleet.two] {
        gateway.stop(Signal::TERM).await;
        gateway.serve(&[]).await;
    }
    for (here, there, user) in [(&fleet.one, &fleet.two, "alice"), (&fleet.two, &fleet.one, "bob")]
    {
        let client = here.client(Era::Old, user).await;
        let task = client.start("report", json!({ "doc": "plan" })).await;
        assert_eq!(client.at(there).fetch(&task).await.text(), "report on plan");
        here.revoke(json!({ "principal": user })).await;
        wait("it is refused there", async || client.at(there).echo().await.status == 401).await;
    }
}
