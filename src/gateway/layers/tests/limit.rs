use super::rig::*;
use crate::gateway::layers::limit::limit;

#[tokio::test]
async fn a_principal_past_its_rate_can_still_cancel() {
    let rig = Rig::new(&format!("limits.principal.rate = '1/h'\n{DOCS}")).await;
    passes(limit, rig.canonical(ping()).await).await;
    let seen = refuses(limit, rig.canonical(ping()).await).await;
    assert!(seen.status == 429 && seen.headers.contains_key("retry-after"));
    passes(limit, rig.canonical(cancel()).await).await;
    passes(limit, rig.canonical(ping().by("bob")).await).await;
}

#[tokio::test]
async fn a_tenants_slot_is_held_until_its_request_ends_and_a_stream_takes_none() {
    let rig = Rig::new(&format!("limits.tenant.concurrency = 1\n{DOCS}")).await;
    let _stream = passes(limit, rig.canonical(ping().bare("GET")).await).await;
    let first = passes(limit, rig.canonical(ping()).await).await;
    assert_eq!(refuses(limit, rig.canonical(ping().by("bob")).await).await.status, 429);
    drop(first);
    passes(limit, rig.canonical(ping().by("bob")).await).await;
}

#[tokio::test]
async fn the_tools_of_one_table_share_its_rate() {
    let rig = Rig::new(&format!("{DOCS}tools.'get_*'.rate = '1/h'\ntools.save = {{}}")).await;
    passes(limit, rig.canonical(call("get_a", json!({}))).await).await;
    assert_eq!(refuses(limit, rig.canonical(call("get_b", json!({}))).await).await.status, 429);
    passes(limit, rig.canonical(call("save", json!({}))).await).await;
}
