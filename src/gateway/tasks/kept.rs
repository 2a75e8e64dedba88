//! Answering in the server's place, for a task whose result the gateway has kept.

use std::sync::atomic::Ordering::Relaxed;

use crate::{
    gateway::{call::state::Call, fault::Fault, limits::room},
    lease::Change,
    mcp::Touches,
    results::Kept,
    upstream::Exchange,
};

/// Returns what the gateway has of the task, and notes whether an operator has released it.
pub(crate) async fn load(call: &mut Call) -> Result<Option<Box<Kept>>, Fault> {
    let services = &call.context.services;
    let task = call.task.as_mut().and_then(|task| task.record.as_mut());
    let Some(task) = task.filter(|task| task.state.kept) else { return Ok(None) };
    let Some((kept, claim)) = room::read_kept(&call.context, task.id).await? else {
        // It was discarded, so the server is asked again, and its pin checked.
        services.authority.tasks.change(task, Change::Keep(false)).await?;
        return Ok(None);
    };
    if matches!(call.method.touches, Touches::TaskStatus | Touches::TaskResult)
        && let Some(held) =
            services.enforcer.quarantine.of_execution(&task.record.caller, task.id).await?
    {
        call.execution
            .declassified
            .store(services.enforcer.quarantine.is_declassified(&held).await?, Relaxed);
    }
    call.kept = claim.map(Box::new);
    Ok(Some(Box::new(kept)))
}

/// The server's answer to the gateway's own poll, which stands in for a client's that follows it
/// too closely.
pub(crate) fn recent(call: &Call) -> Option<Box<Kept>> {
    let (enforcer, task) = (&call.context.services.enforcer, call.record()?);
    if call.method.touches == Touches::TaskStatus {
        enforcer.recent_answer(task).map(Box::new)
    } else {
        None
    }
}

/// An exchange that yields the kept answer to `call`, which then passes the gate like any other.
pub(crate) fn exchange(call: &Call, kept: Kept) -> Result<Exchange, Fault> {
    let member = match call.method.touches {
        Touches::TaskStatus => Some(kept.status),
        Touches::TaskResult => kept.result,
        _ => None,
    };
    let member = member.ok_or(Fault::TASK_FINISHED)?;
    let answer = Kept::answer(&member, call.execution.id, call.context.limits().nesting)?;
    Ok(Exchange::Kept(Some(answer)))
}
