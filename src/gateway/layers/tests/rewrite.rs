use super::rig::*;
use crate::{
    gateway::{
        layers::rewrite::{Rewritten, rewrite},
        request::targets,
    },
    lease::Flaw,
};

fn arguments(rewritten: &Rewritten) -> Value {
    let params = rewritten.request.message.as_ref().unwrap().params().unwrap();
    params.get("arguments").unwrap().raw().parse().unwrap()
}

#[tokio::test]
async fn a_secret_is_redacted_in_a_read_and_its_header_and_blocks_a_write() {
    let rig = Rig::new(&format!("{DOCS}tools.find.effect = 'read'\ntools.save = {{}}")).await;
    let secret = format!("AKIA{}", "Q7".repeat(8));
    let sent =
        |tool, text: &str| rig.routed(call(tool, json!({ "q": text })).with("mcp-param-q", text));

    let read = passes(rewrite, sent("find", &secret).await).await;
    let shown = arguments(&read)["q"].as_str().unwrap().to_owned();
    assert!(shown.starts_with("[redacted:") && read.changes.changed.redacted);
    assert_eq!(read.request.headers["mcp-param-q"], shown);

    assert_eq!(passes(rewrite, sent("save", &secret).await).await.changes.flaw, Some(Flaw::Secret));
    assert_eq!(passes(rewrite, sent("save", "plain").await).await.changes.flaw, None);
}

#[tokio::test]
async fn arguments_past_their_bounds_are_refused_and_other_fields_dropped() {
    let bounds = "tools.save.arguments = { max_text = 3, allow = ['/a'] }";
    let rig = Rig::new(&format!("{DOCS}{bounds}")).await;
    let within =
        passes(rewrite, rig.routed(call("save", json!({ "a": "123", "b": 1 }))).await).await;
    assert_eq!(arguments(&within), json!({ "a": "123" }));
    assert!(within.changes.changed.dropped);
    let past = refuses(rewrite, rig.routed(call("save", json!({ "a": "1234" }))).await).await;
    assert!(past.text.contains("at most 3 characters"));
}

#[tokio::test]
async fn a_url_is_forwarded_in_the_form_that_is_decided_on() {
    let rule = "tools.get.resources = [{ class = 'page', at = '/url', type = 'url' }]";
    let rig = Rig::new(&format!("{DOCS}{rule}")).await;
    let sent = call("get", json!({ "url": "HTTPS://Example.com/a/../b" }));
    let rewritten = passes(rewrite, rig.routed(sent).await).await;
    assert_eq!(arguments(&rewritten)["url"], "https://example.com/b");
}

#[tokio::test]
async fn the_disk_is_not_waited_for_once_the_client_has_gone() {
    let rule = "tools.get.resources = [{ class = 'file', at = '/path', type = 'path' }]";
    let rig = Rig::new(&format!("[upstreams.docs]\ncommand = ['true']\n{rule}")).await;
    let sent = call("get", json!({ "path": "/nowhere/plan" }));
    passes(rewrite, rig.routed(sent.clone()).await).await;
    let request = rig.routed(sent).await;
    rig.hang_up();
    let _busy = targets::TURNS.take(crate::fair::Holder::GATEWAY, targets::AT_ONCE).await;
    answers(rewrite, request).await;
}
