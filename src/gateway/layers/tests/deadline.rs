use super::rig::*;
use crate::{
    gateway::{fault::Fault, layers::deadline::deadline},
    lease::{Refusal, Verdict},
    upstream::Forwarded,
};

const TOOLS: &str = "tools.hints = { effect = 'read', optional = { deadline = '500ms' } }";

#[tokio::test]
async fn a_late_call_is_cancelled_and_gets_the_empty_result() {
    let rig = Rig::new(&format!("{DOCS}{TOOLS}")).await;
    let request = rig.for_server(call("hints", json!({}))).await;
    let execution = request.0.loan.call.execution.shared.clone();
    let never = below(async |_held| std::future::pending().await);
    assert!(deadline(request, never).await.is_ok());
    assert!(execution.cancelled().is_some());
    assert!(rig.seen().await.json()["result"]["content"][0]["text"].is_string());
}

#[tokio::test]
async fn the_empty_result_stands_in_for_an_outage_and_never_for_a_denial() {
    let rig = Rig::new(&format!("{DOCS}{TOOLS}\ntools.save = {{}}")).await;
    for (tool, verdict, member) in [
        ("hints", Verdict::Retry, "result"),
        ("hints", Verdict::Deny, "error"),
        ("save", Verdict::Retry, "error"),
    ] {
        let mut timed = passes(deadline, rig.for_server(call(tool, json!({}))).await).await;
        let (call, sink) = timed.0.loan.parts();
        call.fail(sink, &Fault::refused(Refusal { verdict, receipt: None }, Forwarded::No));
        assert!(rig.seen().await.json()[member].is_object(), "{tool} {verdict:?}");
    }
}
