//! A call, from its entry in the register to its end.

use serde_json::Value;

use super::{job::CallJob, outcome::Ending, span::CallSpan};
use crate::{
    config::{Optional, ToolRule},
    fair::Claim,
    gateway::{
        context::RequestContext, fault::Fault, release::sink::Sink, tasks::bound::BoundTask,
    },
    lease::{Access, Checkpoint, Effect, Execution, Route, Running, Stop, Target, Task},
    mcp::{self, Method, RequestId, Revision, Touches},
    upstream::{MessageKind, To},
};

/// The `register` step makes it, and lends it to the steps below and to the relay.
pub(crate) struct Call {
    pub(crate) context: RequestContext,
    pub(crate) method: &'static Method,
    pub(crate) kind: MessageKind,
    /// The client speaks this revision. The server's is in `route`.
    pub(crate) revision: Revision,
    pub(crate) execution: Running,
    pub(crate) route: Route,
    /// The call is about this task.
    pub(crate) task: Option<Box<BoundTask>>,
    /// The client said that it answers requests for roots.
    pub(crate) offers_roots: bool,
    /// The server has just been asked for its tools, and did not list this one.
    pub(crate) calls_unlisted: bool,
    pub(crate) job: CallJob,
    pub(crate) ending: Ending,
    pub(crate) span: Option<Box<CallSpan>>,
    /// This result stands in for an outage.
    pub(crate) fallback: Option<Box<Value>>,
    /// The memory for a long result that it has read from the store.
    pub(crate) kept: Option<Box<Claim>>,
}

impl Call {
    pub(crate) fn access(&self) -> &Access {
        &self.execution.request.question.access
    }

    /// The table of the tool, prompt or plain method that `access` is for.
    pub(crate) fn rule(&self, access: &Access) -> Option<&ToolRule> {
        match &access.target {
            Target::Prompt(name) => self.context.upstream.settings.prompts.rule(name),
            _ => self.context.rule(self.method, access.tool()?),
        }
    }

    /// The tool's `optional`, if the call is for context that an agent can do without.
    pub(crate) fn optional(&self) -> Option<&Optional> {
        if !self.context.upstream.settings.shapes || self.method.touches != Touches::Tool {
            return None;
        }
        self.rule(self.access())?.optional.as_ref()
    }

    /// The record of the task that the call is about. A public upstream keeps none.
    pub(crate) fn record(&self) -> Option<&Task> {
        self.task.as_ref()?.record.as_deref()
    }

    pub(crate) fn to(&self) -> To<'_> {
        To { caller: &self.context.caller, route: &self.route }
    }

    /// The client's id of its request, as JSON text. A resumed stream has that of its POST.
    pub(crate) fn request_id(&self) -> Option<&str> {
        self.execution.origin.request_id.as_deref()
    }

    /// Whether `id`, in a server's message, is the one that the server was given for this call.
    pub(crate) fn is_named_by(&self, id: mcp::Value<'_>) -> bool {
        RequestId::of(&self.execution).is(id)
    }

    pub(crate) fn has_stateless_client(&self) -> bool {
        self.revision == Revision::Stateless
    }

    /// Whether it is a GET that takes up the stream of a call which was sent earlier.
    pub(crate) fn is_resumed(&self) -> bool {
        self.kind == MessageKind::Listen && !self.execution.standing
    }

    /// Whether the server works on this very request, and so can be told to stop.
    pub(crate) fn starts_work(&self) -> bool {
        use Touches::*;
        self.task.is_none() && !matches!(self.method.touches, Stream | Session | Notice | Input)
    }

    /// Whether a fault can be told as a tool's result. A client that asked for a task can read none.
    pub(crate) fn takes_tool_result(&self) -> bool {
        self.method.touches == Touches::Tool
            && (self.has_stateless_client() || !self.execution.may_become_task)
    }

    /// The checkpoint that its message passes on the way to the server.
    pub(crate) fn checkpoint(&self) -> Checkpoint {
        let acts = match self.record() {
            Some(_) => matches!(self.method.touches, Touches::TaskInput | Touches::Input),
            None => self.access().effect != Effect::Read,
        };
        if acts && self.kind != MessageKind::Listen {
            Checkpoint::SideEffect
        } else {
            Checkpoint::ProtectedRead
        }
    }

    /// Marks a result of the gateway's own as complete, if the client's revision demands that.
    pub(crate) fn complete(&self, mut result: Value) -> Value {
        if self.has_stateless_client()
            && let Some(members) = result.as_object_mut()
        {
            members.insert("resultType".into(), "complete".into());
        }
        result
    }

    /// Ends the client's side with `fault`, or with the result that stands in for it.
    pub(crate) fn fail(&mut self, sink: &mut dyn Sink, fault: &Fault) {
        self.ending.note_fault(fault);
        if let Some(span) = &mut self.span {
            span.note(fault);
        }
        match self.fallback.take() {
            Some(result) if fault.is_outage() => sink.answer_metadata(self.request_id(), &result),
            _ => sink.fail(self.request_id(), fault),
        }
    }

    /// A write does this before and after it runs, so that no read from in between is cached.
    pub(crate) fn forget_cached_answers(&self) {
        let RequestContext { services, upstream, destination, .. } = &self.context;
        if upstream.settings.shapes && self.access().effect != Effect::Read {
            services.screens.response_cache.invalidate(&upstream.name, destination.id);
        }
    }

    /// The call is over. Its job ends too, unless it goes on as a task. This is safe to repeat.
    pub(crate) async fn conclude(&mut self) {
        // It stays registered for a moment, and a revocation must not count it as cancelled.
        self.execution.stop(Stop::Closed);
        self.forget_cached_answers();
        self.job.conclude(&self.context, &self.execution).await;
    }
}

/// What the transport must know of a request.
pub(crate) fn message_kind(
    method: &Method,
    execution: &Execution,
    has_message: bool,
    is_about_task: bool,
) -> MessageKind {
    let id = RequestId::of(execution);
    match method.touches {
        _ if !has_message => MessageKind::Listen,
        Touches::Notice | Touches::Input => MessageKind::Notice,
        Touches::Plain if execution.origin.request_id.is_none() => MessageKind::WorkNotice,
        Touches::Session => MessageKind::Initialize(id),
        Touches::TaskResult => MessageKind::Wait(id),
        _ if is_about_task => MessageKind::FollowUp(id),
        _ if method.name == "resources/subscribe" => MessageKind::Subscribe(id),
        _ => MessageKind::Call(id),
    }
}
