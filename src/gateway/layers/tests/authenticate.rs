use super::rig::*;
use crate::gateway::layers::authenticate::authenticate;

#[tokio::test]
async fn only_one_valid_credential_of_the_urls_tenant_passes() {
    let rig = Rig::new(DOCS).await;
    let own =
        passes(authenticate, rig.addressed(Sent { path: "/t/acme/docs/mcp", ..ping() }).await);
    assert_eq!(own.await.caller.identity.principal, "alice");
    let stranger = Sent { from: None, ..ping() };
    for (sent, status) in [
        (stranger.clone(), 401),
        (stranger.with("authorization", "Bearer lg_made_up"), 401),
        (ping().with("authorization", "Bearer second"), 400),
        (Sent { path: "/t/other/docs/mcp", ..ping() }, 401),
    ] {
        let seen = refuses(authenticate, rig.addressed(sent).await).await;
        assert_eq!(seen.status, status);
        assert!(seen.headers["www-authenticate"].to_str().unwrap().contains("resource_metadata"));
    }
}

#[tokio::test]
async fn a_revoked_caller_is_refused() {
    let rig = Rig::new(DOCS).await;
    let (alice, bob) = (rig.addressed(ping()).await, rig.addressed(ping().by("bob")).await);
    rig.revoke("alice").await;
    assert_eq!(refuses(authenticate, alice).await.status, 401);
    passes(authenticate, bob).await;
}

#[tokio::test]
async fn a_public_upstream_takes_no_credential_but_not_a_bad_one() {
    let (rig, stranger) =
        (Rig::new(&format!("{DOCS}public = true")).await, Sent { from: None, ..ping() });
    assert!(
        passes(authenticate, rig.addressed(stranger.clone()).await).await.caller.is_anonymous()
    );
    let bad = rig.addressed(stranger.with("authorization", "Bearer lg_made_up")).await;
    assert_eq!(refuses(authenticate, bad).await.status, 401);
}
