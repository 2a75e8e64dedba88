use std::sync::Arc;

use super::rig::*;
use crate::gateway::{handles::session, layers::route::route};

#[tokio::test]
async fn a_caller_whose_tenant_has_no_destination_is_denied_with_a_receipt() {
    let only =
        |tenant| format!("[upstreams.docs.tenants.{tenant}]\nurl = 'http://127.0.0.1:1/mcp'");
    let rig = Rig::new(&only("acme")).await;
    passes(route, rig.detached(ping()).await).await;
    let rig = Rig::new(&only("other")).await;
    let seen = refuses(route, rig.detached(ping()).await).await;
    assert_eq!(seen.code(), DENY);
    assert!(seen.json()["error"]["data"]["receipt"].is_string());
}

#[tokio::test]
async fn a_routed_request_does_not_keep_the_old_config_alive() {
    let mut rig = Rig::new(DOCS).await;
    let (detached, old) = (rig.detached(ping()).await, Arc::downgrade(&rig.gateway.core));
    rig.reload(DOCS);
    assert!(old.upgrade().is_some());
    let next = below(move |_routed| {
        assert!(old.upgrade().is_none());
        std::future::ready(Ok(()))
    });
    assert!(route(detached, next).await.is_ok());
}

#[tokio::test]
async fn a_delete_ends_a_session_for_its_owner_alone() {
    let rig = Rig::new(DOCS).await;
    let handle = session::open(&mut rig.routed(ping()).await.context, &Default::default());
    let delete = ping().bare("DELETE").with("mcp-session-id", &handle.ok().unwrap());
    assert_eq!(refuses(route, rig.detached(delete.clone().by("bob")).await).await.status, 404);
    answers(route, rig.detached(delete.clone()).await).await;
    assert_eq!(rig.seen().await.status, 200);
    assert_eq!(refuses(route, rig.detached(delete).await).await.status, 404);
}
