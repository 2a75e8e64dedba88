//! The gateway answers a task's requests for roots. Like any input to a task, that is a side effect.

use super::bound::BoundTask;
use crate::{
    gateway::call::state::Call,
    lease::{Ask, Checkpoint, Proof, Refusal},
    upstream::To,
};

/// Decides whether the gateway may answer a request of `task` in its client's place.
pub(crate) async fn decide(call: &Call, task: &BoundTask) -> Result<Proof, Refusal> {
    let record = task.record.as_deref();
    let question = record.map(|task| call.context.question(task.record.shown()));
    let ask = Ask::message(&call.execution).on(record).at(Checkpoint::SideEffect);
    let ask = question.as_ref().map_or(ask, |question| ask.about(question));
    Ok(call.context.authority().decide(ask).await?.proof)
}

/// Answers the requests under `keys`. If that is refused, the task goes on waiting.
pub(crate) async fn give_roots(call: &Call, task: &BoundTask, keys: Vec<String>) {
    let Ok(proof) = decide(call, task).await else { return };
    let (context, roots) = (&call.context, &call.context.destination.roots);
    let to = To { caller: &context.caller, route: &task.route };
    let holds = || context.authority().still_holds(&call.execution, &proof);
    context.upstream.own(to).tell_task_roots(&task.server_id, roots, keys, holds).await;
}
