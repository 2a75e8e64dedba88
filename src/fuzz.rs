//! What must hold of any input to the parsers that are ours. `scripts/fuzz` looks for one that fails.
#![allow(clippy::unwrap_used)]

use std::sync::LazyLock;

use bytes::Bytes;
use serde_json::Value as Tree;
use sse_core::{SseDecoder, SseEvent};

use crate::{
    config::ToolRule,
    gateway::arguments,
    lease::Identity,
    mcp::{Edits, Json, Message, Value, events},
    signals::{
        event::{self, Meaning},
        subject::Subjects,
    },
};

/// This is below the depth at which serde_json gives up.
const NESTING: usize = 100;
/// Huge numbers and halves of surrogate pairs are JSON. They pass as content, and are never read.
const BEYOND_SERDE: [&str; 3] = ["out of range", "surrogate", "end of hex escape"];

/// A request that is accepted has one reading, which another parser shares and an edit keeps.
pub fn request(bytes: &[u8]) {
    static RULE: LazyLock<ToolRule> = LazyLock::new(|| {
        let table = r#"
            resources = [{ class = "doc", at = "/docs/*", optional = true }, { class = "repo", id = "{/a}/{/b}", optional = true }]
            facts = { n = { at = "/n", type = "decimal", optional = true }, s = { at = "/s", type = "strings" } }"#;
        toml::from_str(table).unwrap()
    });
    let Ok(message) = Message::parse(bytes.to_vec(), NESTING) else { return };
    let given = message.params().and_then(|params| params.get("arguments"));
    _ = (arguments::resources(&RULE, given, None), arguments::facts(&RULE, given, None));
    let mut theirs: Tree = match serde_json::from_str(message.root().raw()) {
        Err(error) if BEYOND_SERDE.iter().any(|words| error.to_string().contains(words)) => return,
        read => read.unwrap(),
    };
    assert_eq!(tree(message.root()), theirs);

    let mut edits = Edits::default();
    edits.set(message.root(), "id", "7");
    edits.remove(message.root(), "jsonrpc");
    let members = theirs.as_object_mut().unwrap();
    members.insert("id".into(), 7.into());
    members.remove("jsonrpc");
    assert_eq!(serde_json::from_slice::<Tree>(&edits.apply(message.root())).unwrap(), theirs);
}

/// However a stream is cut into chunks, each message in it goes on as one event that means the same.
pub fn event_stream(bytes: &[u8]) {
    let messages = decode(bytes, usize::MAX);
    assert_eq!(decode(bytes, 1 + bytes.len() % 7), messages);
    for text in messages {
        let Ok(json) = Json::parse(text.clone().into(), NESTING) else { continue };
        let relayed = decode(&events::event(Some("id"), text.as_bytes()), usize::MAX);
        let relayed = relayed.into_iter().map(|text| Json::parse(text.into(), NESTING).unwrap());
        assert!(relayed.map(|again| canonical(again.root())).eq([canonical(json.root())]));
    }
}

/// An event never comes out as being about everyone, or about a name that no caller can have.
pub fn subjects(bytes: &[u8]) {
    let Ok(token) = serde_json::from_slice::<Tree>(bytes) else { return };
    let names = ["i".to_owned()];
    for fixed_tenants in [None, Some(&names[..])] {
        let subjects = Subjects { issuers: &names, critical: &[], fixed_tenants };
        for (kind, body) in token.get("events").and_then(Tree::as_object).into_iter().flatten() {
            if let Ok(Meaning::Signal { members, .. }) = event::read(&token, kind, body, &subjects)
            {
                assert!(!members.is_empty() && members.iter().all(|names| !names.is_empty()));
                let sizes = 1..=Identity::MAX_NAME_BYTES;
                assert!(members.iter().flatten().all(|name| sizes.contains(&name.1.len())));
            }
        }
    }
}

fn tree(value: Value<'_>) -> Tree {
    match value.as_str() {
        Some(text) => text.into(),
        None if value.is_object() => value.members().map(|(key, own)| (key, tree(own))).collect(),
        None if value.is_array() => value.items().map(tree).collect(),
        None => value.raw().parse().unwrap(),
    }
}

fn canonical(value: Value<'_>) -> Vec<Vec<u8>> {
    let mut parts = Vec::new();
    value.canonical(&mut |part| parts.push(part.to_vec()));
    parts
}

fn decode(bytes: &[u8], chunk_length: usize) -> Vec<String> {
    let (mut decoder, mut messages) = (SseDecoder::new(), Vec::new());
    for mut chunk in bytes.chunks(chunk_length).map(Bytes::copy_from_slice) {
        while let Some(event) = decoder.next(&mut chunk) {
            if let Ok(SseEvent::Message(event)) = event {
                messages.push(event.data);
            }
        }
    }
    messages
}

#[test]
fn every_seed_and_finding_passes() {
    let targets = [request, event_stream, subjects];
    for (name, target) in ["request", "event_stream", "subjects"].into_iter().zip(targets) {
        let files = std::fs::read_dir(format!("{}/fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR")));
        let run = files.unwrap().map(|file| target(&std::fs::read(file.unwrap().path()).unwrap()));
        assert!(run.count() > 0);
    }
}
