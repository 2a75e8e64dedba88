use super::rig::*;
use crate::{
    gateway::{
        handles::{
            encrypted::{Cursor, Handle},
            session,
        },
        layers::bind::bind,
    },
    lease::Route,
};

#[tokio::test]
async fn a_session_leads_to_the_servers_for_its_owner_alone() {
    let rig = Rig::new(DOCS).await;
    let route = Route { server: Some("theirs".into()), ..Route::default() };
    let handle = session::open(&mut rig.routed(ping()).await.context, &route).ok().unwrap();
    let sent = ping().with("mcp-session-id", &handle);
    let bound = passes(bind, rig.learned(sent.clone()).await).await;
    assert_eq!(bound.reading.route.server.as_deref(), Some("theirs"));
    let others = refuses(bind, rig.learned(sent.by("bob")).await).await;
    let made_up = refuses(bind, rig.learned(ping().with("mcp-session-id", "theirs")).await).await;
    assert_eq!((others.status.as_u16(), others.text), (404, made_up.text));
}

#[tokio::test]
async fn a_cursor_works_only_for_its_owner_and_its_list() {
    let rig = Rig::new(DOCS).await;
    let context = rig.routed(ping()).await.context;
    let cursor = Cursor(r#""page-2""#.into()).issue(&context, b"tools/list").unwrap();
    let list = |method| rpc(method, json!({ "cursor": cursor }));
    let bound = passes(bind, rig.learned(list("tools/list")).await).await;
    let forwarded = bound.reading.edits.render(bound.request.message.unwrap().root());
    assert!(forwarded.contains(r#""cursor":"page-2""#));
    for sent in [list("tools/list").by("bob"), list("prompts/list")] {
        assert!(refuses(bind, rig.learned(sent).await).await.text.contains("Invalid cursor"));
    }
}

#[tokio::test]
async fn a_task_or_an_event_that_was_never_issued_is_refused() {
    let rig = Rig::new(DOCS).await;
    let get = rpc("tasks/get", json!({ "taskId": crate::clock::new_id() }));
    assert!(refuses(bind, rig.learned(get).await).await.text.contains("Task not found"));
    let stream = ping().bare("GET");
    passes(bind, rig.learned(stream.clone()).await).await;
    assert_eq!(
        refuses(bind, rig.learned(stream.with("last-event-id", "1")).await).await.status,
        400
    );
}
