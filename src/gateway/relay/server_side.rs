//! The server's side of a call: its exchange, the permission of a message that had to wait, and
//! telling the server to stop.

use std::time::Duration;

use http::StatusCode;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use crate::{
    fair::{descriptors, turns::Movable},
    gateway::{
        call::state::Call,
        fault::Fault,
        tasks::{
            bound::{BoundTask, Named},
            create, input,
        },
    },
    lease::{Ask, Authority, Event, Execution, Late, Lease, Permitted, Proof},
    mcp::{Kind, Message, RequestId, TaskView, Value},
    upstream::{Exchange, Incoming, MessageKind},
};

/// The answer to a cancelled call is awaited this long, in case it announces a task.
const ORPHAN_WAIT: Duration = Duration::from_secs(5);
/// After that, a result is listened for this long, and for this many calls at once.
const LATE_WAIT: Duration = Duration::from_secs(30);
static LATE_LISTENERS: Semaphore = Semaphore::const_new(1024);

pub(super) struct ServerSide {
    pub(super) exchange: Exchange,
    /// The server's response has this status.
    pub(super) status: StatusCode,
    /// The server last sent anything then.
    pub(super) heard: Instant,
    /// The call was forwarded under it.
    pub(super) lease: Option<Lease>,
    /// A message that acts keeps its proof, since the transport may make it wait.
    proof: Option<Proof>,
}

impl ServerSide {
    pub(super) fn new(
        call: &Call,
        exchange: Exchange,
        proof: Option<Proof>,
        lease: Option<Lease>,
    ) -> Self {
        if let Some(proof) = &proof {
            exchange.guard(|| {
                let (authority, proof) = (call.context.authority().clone(), proof.clone());
                let execution = call.execution.shared.clone();
                Box::new(move || authority.still_holds(&execution, &proof))
            });
        }
        Self { exchange, status: StatusCode::OK, heard: Instant::now(), lease, proof }
    }

    /// The message has had to wait. It is written when the exchange is next asked.
    pub(super) async fn look_again(&mut self, call: &Call, is_void: bool) -> Result<(), Fault> {
        let holds = |proof| call.context.authority().still_holds(&call.execution, proof);
        if is_void || !self.proof.as_ref().is_some_and(holds) {
            self.proof = Some(decide_again(call).await?.proof);
        }
        Ok(())
    }

    /// An error without an id can only be about the request that it came back on.
    pub(super) fn answers(&self, call: &Call, answer: &Message) -> bool {
        let refused_request =
            answer.result().is_none_or(|result| result.is_null()) && !self.status.is_success();
        refused_request
            || answer.id().map_or(call.kind != MessageKind::Listen, |id| call.is_named_by(id))
    }

    /// Tells the server to stop. With `continuable`, the client holds a handle that must end too.
    pub(super) async fn abandon(&mut self, call: &mut Call, continuable: bool) {
        let (context, execution) = (&call.context, &*call.execution);
        // Closing a permit has put the same on record.
        let has_permit = execution.request.terms.permit && call.job.is_open();
        if continuable && !execution.public && !has_permit {
            let until = context.handles_expire();
            _ = context.authority().revocations.end(execution.id, &context.caller, until).await;
        }
        // A server that is told first may never name the task that it made.
        if execution.may_become_task
            && let Ok(Some(answer)) = timeout(ORPHAN_WAIT, self.late_answer(call)).await
        {
            if TaskView::announced(&answer).is_some() {
                _ = create::record(call, &answer, self.lease.as_ref()).await;
            } else {
                note_late(call.context.authority(), &call.execution, &answer);
            }
            return;
        }
        self.listen_for_late_result(call);
        call.context.upstream.own(call.to()).cancel_call(RequestId::of(&call.execution)).await;
    }

    async fn late_answer(&mut self, call: &mut Call) -> Option<Message> {
        loop {
            match self.exchange.next().await.ok()? {
                Incoming::Head(head) if call.context.upstream.is_stdio() => {
                    call.route.server = head.server;
                }
                Incoming::Message(answer, _)
                    if answer.kind == Kind::Answer && self.answers(call, &answer) =>
                {
                    return Some(answer);
                }
                Incoming::End => return None,
                _ => {}
            }
        }
    }

    /// A result that comes after the cancel is only put on record.
    fn listen_for_late_result(&mut self, call: &Call) {
        let mut exchange = std::mem::replace(&mut self.exchange, Exchange::Spent);
        // Over HTTP, the stateless revision cancels by closing the stream.
        let can_come = call.context.upstream.is_stdio() || !call.route.stateless;
        if !can_come || !call.execution.is_tool_call() || call.execution.public {
            return;
        }
        let Some(slot) = LATE_LISTENERS.try_acquire().ok().zip(descriptors::spare()) else {
            return;
        };
        let (authority, execution) =
            (call.context.authority().clone(), call.execution.shared.clone());
        exchange.mute();
        let listen = Box::pin(async move {
            let _slot = slot;
            loop {
                match exchange.next().await {
                    Ok(Incoming::Message(answer, _)) if answer.kind == Kind::Answer => {
                        return note_late(&authority, &execution, &answer);
                    }
                    Ok(Incoming::End) | Err(_) => return,
                    Ok(_) => {}
                }
            }
        });
        tokio::spawn(timeout(LATE_WAIT, Movable::new(call.context.caller.holder, listen)));
    }
}

/// A new decision on the call's message, which has not been sent yet.
pub(super) async fn decide_again(call: &Call) -> Result<Permitted, Fault> {
    let ask = Ask::message(&call.execution).on(call.record()).at(call.checkpoint());
    call.context.authority().decide(ask).await.map_err(Fault::unsent)
}

/// A session's roots are its configuration. A task's request for them is one for input.
pub(super) async fn answer_roots(call: &Call, request: &Message) -> Result<(), Fault> {
    let (context, Some(id)) = (&call.context, request.id()) else { return Ok(()) };
    let (mut named, mut proof) = (None, None);
    if let Some(server_id) = request.related_task().and_then(Value::as_str) {
        let task = Named { server_id: &server_id, route: &call.route, seen: None };
        named = BoundTask::find_named(context, &call.execution, task, true).await?;
    }
    if let Some(task) = named.as_ref().or(call.task.as_deref()) {
        let Ok(decided) = input::decide(call, task).await else {
            context.upstream.own(call.to()).decline(request).await;
            return Ok(());
        };
        proof = Some(decided);
    }
    let holds = || {
        proof.as_ref().is_none_or(|proof| context.authority().still_holds(&call.execution, proof))
    };
    context.upstream.own(call.to()).tell_roots(&context.destination.roots, id.raw(), holds).await;
    Ok(())
}

/// An error is how a server says that it has stopped.
fn note_late(authority: &Authority, execution: &Execution, answer: &Message) {
    let failed = answer.root().at(&["result", "isError"]).and_then(Value::as_bool);
    if answer.error_code().is_none() && failed != Some(true) {
        authority.went_on(execution.id, Late::Result, |what| Event::of(execution, what));
    }
}
