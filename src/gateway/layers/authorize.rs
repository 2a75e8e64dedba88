//! Takes the decision that counts. If a person must approve first, it is taken again after that.

use super::{
    adapter::{Next, Outcome},
    prepare::Prepared,
};
use crate::{
    gateway::{
        call::{approval, loan::Loan, state::Call},
        fault::Fault,
        tasks::{self, kept},
    },
    lease::{Ask, Checkpoint, Effect, Permitted, Target, Verdict},
    mcp::Touches,
    results::Kept,
    upstream::{Forwarded, MessageKind, Outgoing},
};

const TOO_MANY_TASKS: Fault = Fault::too_many(
    "this caller has reached the `tasks_per_caller` limit or its share of the gateway's store; a \
     task counts until its server forgets it",
);

/// A call whose message may go to its server now.
pub(crate) struct Authorized {
    pub(crate) loan: Loan,
    pub(crate) outgoing: Box<Outgoing>,
    pub(crate) permitted: Permitted,
    /// The gateway has this of the task that the call is about, so the server is not asked.
    pub(crate) kept: Option<Box<Kept>>,
}

pub(super) async fn authorize(prepared: Prepared, next: Next<Box<Authorized>, ()>) -> Outcome {
    let Prepared { mut loan, mut outgoing } = prepared;
    let (call, sink) = loan.parts();
    let mut kept = None;
    let permitted = if call.record().is_some() {
        kept = Box::pin(kept::load(call)).await?;
        kept = kept.or_else(|| kept::recent(call));
        match Box::pin(tasks::authorize::decide(call, sink)).await? {
            Some(permitted) => permitted,
            None => return Ok(()),
        }
    } else {
        match decide(call).await {
            Err(Fault::Refused { refusal, .. }) if refusal.verdict == Verdict::Pending => {
                Box::pin(approval::seek(call, refusal, &outgoing.body, sink)).await?;
                outgoing.job = call.job.shared();
                Box::pin(decide(call)).await?
            }
            decided => decided?,
        }
    };
    // Policy would have refused it a moment ago, so it was read without its schema.
    if call.execution.request.terms.awaits_schema {
        return Err(Fault::retry(Forwarded::No));
    }
    // A server may be told the caller's groups, and its key may have changed while the call waited.
    if let Some(caller) = call.context.authority().work.updated(&call.context.caller) {
        call.context.caller = caller;
    }
    next.run(Box::new(Authorized { loan, outgoing, permitted, kept })).await
}

async fn decide(call: &Call) -> Result<Permitted, Fault> {
    let (context, execution) = (&call.context, &*call.execution);
    let authority = context.authority();
    if execution.may_become_task
        && !execution.public
        && call.kind != MessageKind::Listen
        && !Box::pin(authority.tasks.has_room(&context.caller, &context.upstream.name)).await?
    {
        return Err(TOO_MANY_TASKS);
    }
    if call.method.touches == Touches::Input {
        Box::pin(decide_possible_askers(call)).await?;
    }
    let forwarded = if call.is_resumed() { Forwarded::Yes } else { Forwarded::No };
    let decided = authority.decide(Ask::call(execution, call.checkpoint())).await;
    decided.map_err(|refusal| {
        let lacks_room = refusal.receipt.is_none() && authority.lacks_room(&context.caller);
        if lacks_room {
            authority.over_share.insert(context.caller.identity.tenant.clone(), ());
            context.services.journal.metrics.note_call_over_share();
        }
        Fault::of_call(refusal, forwarded, lacks_room)
    })
}

/// A request from a program, or on a standing stream, does not say which call it is for. So the
/// client's answer to it may confirm any write that runs in the session.
async fn decide_possible_askers(call: &Call) -> Outcome {
    let (context, answer) = (&call.context, &*call.execution);
    if !context.upstream.is_stdio() && call.access().target != Target::Upstream {
        return Ok(());
    }
    let writes = context.authority().executions.of_owner(context.caller.owner, |other| {
        let access = &other.request.question.access;
        other.origin.session == answer.origin.session
            && access.upstream == context.upstream.name
            && access.effect != Effect::Read
            && other.origin.request_id.is_some()
            && other.task.is_none()
            && Some(other.id) != answer.continues
    });
    for write in writes {
        let question = context.question(write.request.question.access.clone());
        let ask = Ask::message(&write).about(&question).at(Checkpoint::SideEffect);
        drop(context.authority().decide(ask).await.map_err(Fault::unsent)?);
    }
    Ok(())
}
