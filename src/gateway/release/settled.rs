//! What must be done about an answer before anything of it is shown.

use crate::{
    gateway::{
        call::state::Call,
        fault::Fault,
        tasks::{bound::BoundTask, create},
    },
    lease::{Lease, Stage},
    mcp::{Message, TaskView, Touches},
};

/// An answer whose work is over, or is on record as a task. The gate takes no other.
pub(crate) struct Settled {
    message: Message,
    created: Option<BoundTask>,
}

impl Settled {
    /// `call` was forwarded under `lease`. This runs whatever has become of the client.
    pub(crate) async fn new(
        call: &mut Call,
        message: Message,
        lease: Option<&Lease>,
    ) -> Result<Self, Fault> {
        let announces_task = call.method.touches != Touches::Plain
            && call.task.is_none()
            && TaskView::announced(&message).is_some();
        if !announces_task {
            call.ending.note_answer(&message, call.method.touches == Touches::TaskStatus);
            // Nothing may be done in the call's name once the client has its answer.
            _ = call.job.end(Stage::Finished).await;
            return Ok(Self { message, created: None });
        }
        call.ending.note_task();
        let created = Box::pin(create::record(call, &message, lease)).await;
        let created = created.map_err(Fault::after_answer)?;
        call.job.hand_to(created.record.as_deref());
        Ok(Self { message, created: Some(created) })
    }

    pub(crate) fn message(&self) -> &Message {
        &self.message
    }

    /// The task that the answer announces.
    pub(crate) fn created(&self) -> Option<&BoundTask> {
        self.created.as_ref()
    }

    pub(crate) fn into_message(self) -> Message {
        self.message
    }
}
