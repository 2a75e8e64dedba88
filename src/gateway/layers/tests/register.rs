use super::rig::*;
use crate::gateway::{fault::Fault, layers::register::register};

#[tokio::test]
async fn a_revocation_finds_the_call_while_the_steps_below_have_it() {
    let rig = Rig::new(DOCS).await;
    let registered = passes(register, rig.bound(ping()).await).await;
    assert!(registered.loan.call.execution.cancelled().is_none());
    rig.revoke("alice").await;
    assert!(registered.loan.call.execution.cancelled().is_some());
}

#[tokio::test]
async fn a_fault_from_below_reaches_the_client_and_the_call_leaves_the_register() {
    let rig = Rig::new(DOCS).await;
    assert!(
        register(rig.bound(ping()).await, below(async |_| Err(Fault::UnknownTask))).await.is_ok()
    );
    let seen = rig.seen().await;
    assert!(seen.json()["id"] == 7 && seen.text.contains("Task not found"));
    assert_eq!(rig.running(), 0);
}

#[tokio::test]
async fn a_client_that_has_gone_starts_nothing_and_still_cancels() {
    let rig = Rig::new(DOCS).await;
    let work = rig.bound(ping()).await;
    rig.hang_up();
    answers(register, work).await;
    let notice = rig.bound(cancel()).await;
    rig.hang_up();
    passes(register, notice).await;
}

#[tokio::test]
async fn a_request_that_a_reload_overtook_goes_on_only_if_it_is_still_served() {
    let mut rig = Rig::new(DOCS).await;
    let (first, second) = (rig.bound(ping()).await, rig.bound(ping()).await);
    rig.reload(DOCS);
    passes(register, first).await;
    rig.reload(&DOCS.replace("docs", "other"));
    assert_eq!(refuses(register, second).await.code(), RETRY);
}
