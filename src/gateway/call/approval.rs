//! A call that a person must approve: it spends a grant, or becomes a request.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{approval_request, state::Call};
use crate::{
    clock::{self, UnixMs},
    fair::turns,
    gateway::{fault::Fault, release::sink::Sink},
    lease::{
        Access, Approval, Ask, Asked, CanonicalRequest, Flaw, Refusal, RequestStatus, Stage, Stop,
        Terms,
    },
    upstream::Forwarded,
};

/// A call that is held open looks this often for the ruling, which any replica may have taken.
const POLL: Duration = Duration::from_millis(200);

const TOO_MANY: Fault = Fault::too_many(
    "this principal already has `max_pending` requests waiting for approval, or has used up its \
     share of the gateway's store; try again when one has been decided",
);

/// `refusal` is the pending verdict, and `body` the message. Once this succeeds the call is
/// approved, and must be decided again.
pub(crate) async fn seek(
    call: &mut Call,
    refusal: Refusal,
    body: &[u8],
    sink: &mut dyn Sink,
) -> Result<(), Fault> {
    let services = &call.context.services;
    let (authority, settings) = (&services.authority, &services.settings.approvals);
    turns::step_aside_if(turns::is_long(body.len())).await;
    let mut request = approval_request::new(call, body)?.ok_or(Fault::unsent(refusal))?;
    let mut hold = settings.hold.map(|time| Instant::now() + time);
    let (id, until) = loop {
        match authority.approvals.ask(&request, settings.max_pending).await? {
            Asked::Granted { id, until, .. } => break (id, until),
            Asked::TooMany => return Err(TOO_MANY),
            Asked::Denied { id } => {
                let approval = Some(Approval::Denied(id));
                let question = call.context.question(Access { approval, ..call.access().clone() });
                let ask =
                    Ask::message(&call.execution).about(&question).flawed(Some(Flaw::Disapproved));
                return Err(Fault::Disapproved(authority.refuse(ask).await));
            }
            Asked::Pending { id, until } => {
                if id == request.id
                    && let Some(announcer) = &services.screens.announcer
                {
                    announcer.announce(&request);
                }
                if !await_ruling(call, id, hold.take(), sink).await? {
                    let as_result = call.takes_tool_result();
                    let stateless = call.has_stateless_client();
                    return Err(Fault::Pending { refusal, id, until, as_result, stateless });
                }
                // A repeat may spend the grant first, and then this call asks anew.
                request.id = authority.lists.new_id(&request.caller);
            }
        }
    };
    // Spending the grant took time.
    if until <= clock::now() {
        return Err(Fault::retry(Forwarded::No));
    }
    approve(call, id, until).await
}

/// Returns whether the request was approved or denied by the time `until`.
async fn await_ruling(
    call: &Call,
    id: Uuid,
    until: Option<Instant>,
    sink: &mut dyn Sink,
) -> Result<bool, Fault> {
    let authority = call.context.authority();
    while until.is_some_and(|until| Instant::now() < until) {
        tokio::select! {
            () = sleep(POLL) => {}
            // A grant must not be spent on a call that nobody waits for.
            () = sink.hung_up() => return Ok(false),
            stop = call.execution.stopped() => return match stop {
                Stop::Cancelled(_) => {
                    Err(Fault::unsent(authority.refuse(Ask::message(&call.execution)).await))
                }
                _ => Ok(false),
            },
        }
        let all = authority.approvals.list(Some(id)).await?;
        match all.iter().find(|request| request.id == id).map(|request| request.status) {
            Some(RequestStatus::Pending) => {}
            Some(RequestStatus::Approved | RequestStatus::Denied | RequestStatus::Used) => {
                return Ok(true);
            }
            _ => return Ok(false),
        }
    }
    Ok(false)
}

/// The grant becomes part of the question, so that every later decision has it too.
async fn approve(call: &mut Call, grant: Uuid, until: UnixMs) -> Result<(), Fault> {
    let CanonicalRequest { method, hash, terms, flaw, .. } = call.execution.request;
    let access = Access { approval: Some(Approval::Granted(grant)), ..call.access().clone() };
    let question = call.context.question(access);
    let terms = Terms { approved_until: Some(until), ..terms };
    if !call.job.end(Stage::Finished).await.is_fenced() {
        return Err(Fault::retry(Forwarded::No));
    }
    let approved = call.execution.with(CanonicalRequest { method, question, hash, terms, flaw });
    let approved = call.context.authority().executions.register(approved);
    let earlier = std::mem::replace(&mut call.execution, approved);
    if let Some(cause) = earlier.cancelled() {
        call.execution.stop(Stop::Cancelled(cause));
    }
    call.job.reopen(&call.context, &call.execution).await
}
