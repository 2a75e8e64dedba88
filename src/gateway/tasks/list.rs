//! `tasks/list`, from the gateway's records. A server's own list may hold anyone's tasks.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use crate::{
    enforce::{Enforcer, Probe},
    gateway::{
        call::state::Call,
        fault::Fault,
        handles::encrypted::{Cursor, Handle},
        release::{own_answer, sink::Sink},
        request::params::Params,
    },
    lease::{Among, Ask, Checkpoint, Task},
    mcp::{Message, Revision, task_metadata},
};

const PAGE_LENGTH: usize = 100;
/// A list waits this long for servers. After that it shows the status on record.
const REFRESH_TIME: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 16;

pub(crate) async fn answer(
    call: &Call,
    message: Option<&Message>,
    sink: &mut dyn Sink,
) -> Result<(), Fault> {
    let (context, scope) = (&call.context, call.method.name.as_bytes());
    let ask = Ask::call(&call.execution, Checkpoint::ProtectedRead);
    let proof = context.authority().decide(ask).await.map_err(Fault::unsent)?.proof;
    let cursor = Params(message.and_then(Message::params)).at(&["cursor"])?;
    let cursor = cursor.and_then(|cursor| Cursor::open(context, scope, &cursor.as_str()?));
    let after = cursor.and_then(|cursor| cursor.0.parse().ok());
    let (mut tasks, next) = if context.is_public() {
        (Vec::new(), None)
    } else {
        let among = Among::Owner { owner: context.caller.owner, upstream: &context.upstream.name };
        context.authority().tasks.page(among, after, PAGE_LENGTH).await?
    };
    tasks.retain(|task| context.owns(task) && !task.record.route.stateless);
    let (enforcer, deadline) = (&*context.services.enforcer, Instant::now() + REFRESH_TIME);
    let entries = stream::iter(tasks).map(|task| entry(enforcer, task, deadline)).buffered(AT_ONCE);
    let entries: Vec<_> = entries.filter_map(std::future::ready).collect().await;
    let result = match next {
        Some(next) => {
            let cursor = Cursor(next.to_string()).issue(context, scope)?;
            json!({ "tasks": entries, "nextCursor": cursor })
        }
        None => json!({ "tasks": entries }),
    };
    own_answer::send(call, &result, proof, sink).await
}

/// Returns `None` for a task that its server no longer has.
async fn entry(enforcer: &Enforcer, mut task: Task, deadline: Instant) -> Option<Value> {
    let mut seen = task.state.status;
    if !seen.is_final() {
        match timeout_at(deadline, enforcer.probe(&mut task)).await {
            Ok(Ok(Probe::Found(status))) => seen = status,
            Ok(Ok(Probe::Gone | Probe::Reissued)) => return None,
            _ => {}
        }
    }
    Some(task_metadata(&task, seen, Revision::Sessions))
}
