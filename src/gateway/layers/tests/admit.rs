use super::rig::*;
use crate::gateway::layers::admit::admit;

#[tokio::test]
async fn a_caller_past_its_streams_and_its_headroom_is_refused_until_one_ends() {
    let rig = Rig::new(&format!("limits.streams_per_caller = 1\n{DOCS}")).await;
    let mut open = Vec::new();
    for _ in 0..17 {
        open.push(passes(admit, rig.authenticated(ping()).await).await);
    }
    assert!(open[0].admission.for_new_work().is_ok());
    assert!(open[1].admission.for_new_work().is_err());
    assert_eq!(refuses(admit, rig.authenticated(ping()).await).await.status, 429);
    passes(admit, rig.authenticated(ping().by("bob")).await).await;
    open.pop();
    passes(admit, rig.authenticated(ping()).await).await;
}

#[tokio::test]
async fn what_a_caller_has_open_outlasts_a_reload() {
    let config = format!("limits.streams_per_caller = 1\n{DOCS}");
    let mut rig = Rig::new(&config).await;
    let _open = rig.admitted(ping()).await;
    rig.reload(&config);
    assert!(rig.admitted(ping()).await.admission.for_new_work().is_err());
}
