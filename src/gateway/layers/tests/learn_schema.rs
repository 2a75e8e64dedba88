use super::{rig::*, server::Server};
use crate::gateway::layers::learn_schema::learn_schema;

const TOOLS: &str = "tools.'*'.resources = [{ class = 'document', at = '/doc' }]";

fn save() -> Sent {
    call("save", json!({ "doc": "plan" }))
}

async fn lists_save() -> (Server, Rig) {
    let schema = json!({ "type": "object", "properties": { "doc": { "type": "string" } } });
    let server =
        Server::start(json!({ "tools": [{ "name": "save", "inputSchema": schema }] })).await;
    let rig = Rig::new(&format!("{}{TOOLS}", server.table)).await;
    (server, rig)
}

#[tokio::test]
async fn the_tools_are_listed_once_and_the_call_is_read_again() {
    let (server, rig) = lists_save().await;
    for _ in 0..2 {
        let learned = passes(learn_schema, rig.limited(save()).await).await;
        assert!(!learned.reading.execution.request.terms.awaits_schema && !learned.calls_unlisted);
    }
    assert_eq!(server.methods(), ["tools/list"]);
    let other = rig.limited(call("other", json!({ "doc": "plan" }))).await;
    assert!(passes(learn_schema, other).await.calls_unlisted);
}

#[tokio::test]
async fn the_server_is_not_asked_for_a_caller_whom_policy_refuses() {
    let (server, rig) = lists_save().await;
    let learned = passes(learn_schema, rig.limited(save().by("mallory")).await).await;
    assert!(learned.reading.execution.request.terms.awaits_schema);
    assert!(server.methods().is_empty());
}

#[tokio::test]
async fn a_list_that_hangs_is_given_up_when_the_client_does() {
    let server = Server::start(Value::Null).await;
    let rig = Rig::new(&format!("{}{TOOLS}", server.table)).await;
    let hang_up = async {
        server.got.notified().await;
        rig.hang_up();
    };
    let (seen, ()) = tokio::join!(refuses(learn_schema, rig.limited(save()).await), hang_up);
    assert_eq!(seen.code(), RETRY);
}
