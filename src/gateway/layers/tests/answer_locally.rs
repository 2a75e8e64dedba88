use super::rig::*;
use crate::gateway::layers::answer_locally::answer_locally;

#[tokio::test]
async fn a_cancel_stops_only_its_owners_call() {
    let rig = Rig::new(DOCS).await;
    let running = passes(answer_locally, rig.registered(ping()).await).await;
    for (from, is_cancelled) in [("bob", false), ("alice", true)] {
        answers(answer_locally, rig.registered(cancel().by(from)).await).await;
        assert_eq!(rig.seen().await.status, 202);
        assert_eq!(running.0.loan.call.execution.cancelled().is_some(), is_cancelled);
    }
}

#[tokio::test]
async fn tasks_are_listed_from_the_records_for_whom_policy_allows() {
    let (rig, list) = (Rig::new(DOCS).await, rpc("tasks/list", json!({})));
    answers(answer_locally, rig.registered(list.clone()).await).await;
    assert_eq!(rig.seen().await.json()["result"], json!({ "tasks": [] }));
    assert_eq!(
        refuses(answer_locally, rig.registered(list.by("mallory")).await).await.code(),
        DENY
    );
}

#[tokio::test]
async fn a_uri_of_quarantine_never_reaches_the_server() {
    let rig = Rig::new(DOCS).await;
    let read = |uri| rig.registered(rpc("resources/read", json!({ "uri": uri })));
    passes(answer_locally, read("file:///plan").await).await;
    let unknown = refuses(answer_locally, read("leasegate://quarantine/1").await).await;
    assert!(unknown.text.contains("Resource not found"));
}
