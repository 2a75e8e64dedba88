//! `tasks/cancel`. An owner needs no permission to cancel an unfinished task.

use serde_json::json;

use super::status;
use crate::{
    gateway::{call::state::Call, fault::Fault, release::sink::Sink},
    lease::{Cause, Status},
    upstream::Forwarded,
};

/// The answer comes once the task's work is fenced.
pub(crate) async fn answer(call: &mut Call, sink: &mut dyn Sink) -> Result<(), Fault> {
    let enforcer = &call.context.services.enforcer;
    let task =
        call.task.as_mut().and_then(|task| task.record.as_mut()).ok_or(Fault::UnknownTask)?;
    let is_known = enforcer.cancel(task, Cause::Owner).await;
    if !is_known.map_err(|_| Fault::retry(Forwarded::Unknown))? {
        return Err(Fault::UnknownTask);
    }
    enforcer.task_fenced(task).await?;
    let result = if call.has_stateless_client() {
        call.complete(json!({}))
    } else if status::is_cancelled(call) {
        status::result(call, Status::Cancelled)
    } else {
        return Err(Fault::TASK_FINISHED);
    };
    sink.answer_metadata(call.request_id(), &result);
    Ok(())
}
