//! Putting a withheld result into quarantine, and its owner's way back to it.
//!
//! If the store fails to keep a result, that is withheld all the same.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::{own_answer, parents, result::links, screen::Screen, sink::Sink};
use crate::{
    fair::{Claim, turns},
    gateway::{call::state::Call, fault::Fault, limits::room},
    lease::{Ask, Checkpoint, Flaw, Refusal, Target, Verdict},
    mcp::Message,
    results::{Held, Kept},
};

/// A plain call's result is read as a resource, since repeating the call could repeat its effect.
const URI: &str = "leasegate://quarantine/";

/// Holds the result of the task that `call` is about, if `fault` withholds it.
pub(crate) async fn hold_task(call: &mut Call, fault: &Fault) {
    if let Fault::Refused { refusal: Refusal { verdict: Verdict::Quarantine, receipt }, .. } = fault
        && let Some(task) = call.task.as_mut().and_then(|task| task.record.as_mut())
    {
        _ = call.context.services.enforcer.hold_task(task, *receipt).await;
    }
}

/// Holds a plain call's `answer` if `fault` withholds it, and makes the fault say where it is.
pub(crate) async fn hold_answer(screen: Screen<'_>, answer: &Message, fault: &mut Fault) {
    let (call, enforcer) = (screen.call, &screen.call.context.services.enforcer);
    turns::step_aside_if(answer.long().is_some()).await;
    if let Fault::Refused { refusal, task: data, .. } = fault
        && refusal.verdict == Verdict::Quarantine
        && call.record().is_none()
        && has_quarantine(call)
        && let Ok(Some(id)) = enforcer
            .quarantine
            .hold_call(&call.execution, screen.to_keep(answer), refusal.receipt)
            .await
    {
        *data = Some(json!({ "quarantine": format!("{URI}{id}") }).into());
    }
}

/// Whether `call` reads a result from quarantine.
pub(crate) fn is_asked_for(call: &Call) -> bool {
    call.method.name == "resources/read" && uri(call).starts_with(URI)
}

/// This is a disclosure, and is decided on the call that made the result.
pub(crate) async fn read(call: &Call, sink: &mut dyn Sink) -> Result<(), Fault> {
    let (context, authority) = (&call.context, call.context.authority());
    let found = find(call).await?;
    let Some((held, (kept @ Kept { access: Some(access), .. }, _))) = &found else {
        authority.refuse(Ask::message(&call.execution).flawed(Some(Flaw::UnknownHandle))).await;
        return Err(Fault::InvalidParams("Resource not found"));
    };
    let is_declassified = context.services.enforcer.quarantine.is_declassified(held).await?;
    call.execution.declassified.store(is_declassified, Relaxed);
    turns::step_aside_if(turns::is_long(kept.bytes())).await;
    let answer = Kept::answer(kept.outcome(), held.execution, context.limits().nesting)?;
    let (question, flaw) =
        parents::with_links(context, access, answer.result().map(links).unwrap_or_default());
    let ask = Ask::message(&call.execution).about(&question).at(Checkpoint::Disclosure);
    let ask = ask.flawed(flaw).result(true);
    let screen = Screen { call, credential: None };
    let shown = match screen.apply(&answer, access, kept.changed, None, Message::result).await {
        Ok(screened) => screened.message.unwrap_or(answer),
        Err(flaw) => return Err(Fault::unsent(authority.refuse(ask.flawed(Some(flaw))).await)),
    };
    parents::note_read(context, &question.access).await?;
    // An operator who releases a result answers for parents that the store may have lost.
    let read = if context.upstream.settings.permits && !is_declassified {
        authority.permits.all_parents(held.execution).await?
    } else {
        authority.permits.parents(held.execution).await?
    };
    let of_parents = parents::decide_each(context, &read, ask).await.map_err(Fault::unsent)?;
    let mut proof = authority.decide(ask).await.map_err(Fault::unsent)?.proof;
    proof.join(of_parents);
    turns::step_aside_if(shown.long().is_some()).await;
    let text = shown.result().or(shown.root().get("error")).map(|value| value.raw());
    let contents = json!([{ "uri": uri(call), "mimeType": "application/json", "text": text }]);
    let result = if call.has_stateless_client() {
        json!({ "contents": contents, "resultType": "complete", "ttlMs": 0, "cacheScope": "private" })
    } else {
        json!({ "contents": contents })
    };
    own_answer::send(call, &result, proof, sink).await
}

/// Returns `None` unless the URI names a result of this owner and upstream.
async fn find(call: &Call) -> Result<Option<(Held, (Kept, Option<Claim>))>, Fault> {
    let (context, enforcer) = (&call.context, &call.context.services.enforcer);
    let held = match uri(call).strip_prefix(URI).and_then(|id| id.parse().ok()) {
        Some(id) if has_quarantine(call) => enforcer.quarantine.get(id).await?,
        _ => None,
    };
    let is_own =
        |held: &Held| held.owner == context.caller.owner && held.upstream == context.upstream.name;
    let Some(held) = held.filter(is_own) else { return Ok(None) };
    Ok(room::read_kept(context, held.execution).await?.map(|kept| (held, kept)))
}

fn has_quarantine(call: &Call) -> bool {
    !call.execution.public && !call.execution.is_nested()
}

fn uri(call: &Call) -> &str {
    match &call.access().target {
        Target::Resource(uri) => uri,
        _ => "",
    }
}
