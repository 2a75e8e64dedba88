use super::rig::*;
use crate::gateway::layers::{
    authorize::authorize, deadline::Timed, prepare::prepare, register::register,
};

#[tokio::test]
async fn a_call_passes_only_if_policy_allows_it_now() {
    let (rig, save) = (Rig::new(DOCS).await, call("save", json!({})));
    passes(authorize, rig.prepared(save.clone()).await).await;
    let denied = refuses(authorize, rig.prepared(save.clone().by("mallory")).await).await;
    assert_eq!((denied.code(), &denied.json()["error"]["data"]["forwarded"]), (DENY, &json!("no")));
    let prepared = rig.prepared(save).await;
    rig.revoke("alice").await;
    assert_eq!(refuses(authorize, prepared).await.code(), CANCEL);
}

#[tokio::test]
async fn a_call_that_needs_approval_becomes_a_request() {
    let rig = Rig::new(&format!("{DOCS}tools.pay.approval = true\ntools.save = {{}}")).await;
    let seen = refuses(authorize, rig.prepared(call("pay", json!({}))).await).await;
    assert_eq!(seen.json()["result"]["_meta"]["leasegate/approval"]["verdict"], "pending");
    passes(authorize, rig.prepared(call("save", json!({}))).await).await;
}

#[tokio::test]
async fn a_call_that_was_read_without_its_schema_never_passes() {
    let rig = Rig::new(DOCS).await;
    for awaits_schema in [false, true] {
        let mut bound = rig.bound(call("save", json!({}))).await;
        bound.reading.execution.request.terms.awaits_schema = awaits_schema;
        let registered = passes(register, bound).await;
        let prepared = passes(prepare, Timed(registered)).await;
        if awaits_schema {
            assert_eq!(refuses(authorize, prepared).await.code(), RETRY);
        } else {
            passes(authorize, prepared).await;
        }
    }
}
