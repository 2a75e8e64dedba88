//! Telling a model that its server has restarted, in the one place that it is sure to read.

use bytes::Bytes;
use serde_json::json;

use super::state::Call;
use crate::{
    clock,
    gateway::context::RequestContext,
    lease::Table,
    mcp::{Edits, Json, Touches},
};

const NOTICE: &str = "Note from the gateway: the server has restarted and lost its state, such as \
    what earlier calls selected or opened. This result comes from the new process. Set up again \
    what you rely on.";

/// Whether the owner may have had a process at an earlier gateway, as far as this one knows.
pub(crate) fn is_possible(Call { context, method, route, .. }: &Call) -> bool {
    method.touches == Touches::Tool
        && context
            .upstream
            .marks(route)
            .is_some_and(|marks| !marks.has_looked(context.caller.owner))
}

/// Asks the store whether it had one.
pub(crate) async fn look_up(Call { context, route, .. }: &Call) {
    let mark = context.authority().store.get(Table::Notes, &mark_name(context)).await;
    if let Some(marks) = context.upstream.marks(route) {
        marks.found(context.caller.owner, !matches!(mark, Ok(None)));
    }
}

/// `answer` is ready to be sent, so no projection drops the notice and no cache keeps it.
pub(crate) fn add_notice(call: &Call, answer: Bytes) -> Bytes {
    let upstream = &call.context.upstream;
    if call.method.touches != Touches::Tool {
        return answer;
    }
    leave_mark(call);
    if !upstream.answered_tool(&call.route) {
        return answer;
    }
    let Ok(json) = Json::parse(answer.to_vec(), call.context.limits().nesting) else {
        return answer;
    };
    let Some(content) = json.root().at(&["result", "content"]).filter(|list| list.is_array())
    else {
        return answer;
    };
    let notice = json!({ "type": "text", "text": NOTICE }).to_string();
    let blocks: Vec<_> = content.items().map(|block| block.raw()).chain([&*notice]).collect();
    let mut edits = Edits::default();
    edits.replace(content, format!("[{}]", blocks.join(",")));
    upstream.told_of_restart(&call.route);
    edits.apply(json.root())
}

/// The mark is stored for a tenth longer than a session lasts, so that most calls write nothing.
fn leave_mark(Call { context, route, .. }: &Call) {
    let (time, marks) = (context.limits().session_time, context.upstream.marks(route));
    if marks.is_some_and(|marks| marks.is_due(context.caller.owner, time / 10)) {
        let (store, name) = (context.authority().store.clone(), mark_name(context));
        let until = Some(clock::after(time + time / 10));
        tokio::spawn(async move { store.put(Table::Notes, &name, String::new(), until).await });
    }
}

fn mark_name(context: &RequestContext) -> String {
    let parts = [&context.caller.owner.0, context.upstream.name.as_bytes()];
    format!("served/1/{}", context.authority().secret.digest("served", &parts))
}
