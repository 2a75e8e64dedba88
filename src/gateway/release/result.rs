//! What the gate reads from a result.

use std::collections::BTreeSet;

use crate::{
    lease::{MAX_PARENTS, normalized},
    mcp::Value,
};

/// Whether the result is a round of input, and nothing besides.
pub(crate) fn asks_for_input(result: Value<'_>) -> bool {
    let has_output = result.get("structuredContent").is_some()
        || result.get("content").is_some_and(|blocks| blocks.items().next().is_some());
    result.text("resultType").as_deref() == Some("input_required") && !has_output
}

/// The resources that a result links or embeds, which are among its parents.
pub(super) fn links(result: Value<'_>) -> Vec<String> {
    let list = |key| result.get(key).into_iter().flat_map(Value::items);
    let in_prompts = list("messages").filter_map(|message| message.get("content"));
    let blocks =
        list("content").chain(in_prompts.flat_map(|content| content.items().chain([content])));
    let resources =
        blocks.map(|block| block.get("resource").unwrap_or(block)).chain(list("contents"));
    let uris = resources.filter_map(|resource| resource.text("uri"));
    let all: BTreeSet<_> =
        uris.flat_map(|uri| normalized(&uri).into_iter().chain([uri.into()])).collect();
    // One too many is enough to refuse.
    all.into_iter().take(MAX_PARENTS + 2).collect()
}
