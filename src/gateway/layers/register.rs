//! Enters a call in the register, where cancels and revocations find it, and ends it.
//!
//! The steps below only borrow the call. So every path ends here, also after a fault or a hang-up.

use std::sync::Arc;

use http::HeaderMap;
use tokio::{sync::Mutex, time::Instant};

use super::{
    adapter::{Next, Outcome},
    bind::Bound,
    canonicalize::Reading,
    route::Routed,
};
use crate::{
    clock,
    gateway::{
        auth::challenge,
        call::{
            job::CallJob,
            loan::{self, Active, Loan},
            span::CallSpan,
            state::{Call, message_kind},
        },
        fault::Fault,
        release::{quarantine, sink::Sink},
    },
    lease::Receipts,
    mcp::{Edits, Message, Touches},
    metrics,
    upstream::Forwarded,
};

/// A call that can be stopped from outside.
pub(super) struct Registered {
    pub(super) loan: Loan,
    pub(super) unsent: Box<Unsent>,
}

/// What the server will get, if the call is permitted.
pub(super) struct Unsent {
    /// A GET has none.
    pub(super) message: Option<Message>,
    /// They have yet to be applied to the message.
    pub(super) edits: Edits,
    pub(super) headers: HeaderMap,
}

pub(super) async fn register(bound: Bound, next: Next<Registered, ()>) -> Outcome {
    // Only a cancel goes on for a client that gave up while an earlier step waited.
    let is_cancel =
        matches!(bound.reading.method.touches, Touches::CallCancel | Touches::TaskCancel);
    if bound.request.sink.has_hung_up() && !is_cancel {
        return Ok(());
    }
    let (active, unsent) = enter(bound);
    let mut loan = active.lock_owned().await;
    let call = &mut loan.call;
    if call.context.services.has_dropped(&call.execution) {
        return Err(Fault::retry(Forwarded::No));
    }
    let began = Instant::now();
    call.span = CallSpan::begin(&call.context, &unsent.headers, unsent.message.as_ref());

    let (mut loan, outcome) = loan::lend(loan, |loan| next.run(Registered { loan, unsent })).await;

    let (call, sink) = loan.parts();
    if let (Err(fault), Some(_)) = (&outcome, &call.task) {
        Box::pin(quarantine::hold_task(call, fault)).await;
    }
    call.conclude().await;
    if let Err(fault) = outcome {
        let fault = or_new_login(call, sink, fault);
        call.fail(sink, &fault);
    }
    measure(call, began);
    if let Some(delivery) = sink.take_delivery() {
        call.kept = None;
        Box::pin(delivery.run(&call.context, &call.execution)).await;
    }
    Ok(())
}

fn enter(bound: Bound) -> (Arc<Mutex<Active>>, Box<Unsent>) {
    let Bound { request, reading, task, calls_unlisted } = bound;
    let Routed { context, message, sink, .. } = *request;
    let Reading { method, revision, execution, route, edits, headers, offers_roots } = *reading;
    let call = Call {
        kind: message_kind(method, &execution, message.is_some(), task.is_some()),
        execution: context.authority().executions.register(execution),
        context,
        method,
        revision,
        route,
        task,
        offers_roots,
        calls_unlisted,
        job: CallJob::default(),
        ending: Default::default(),
        span: None,
        fallback: None,
        kept: None,
    };
    (Arc::new(Mutex::new(Active { call, sink })), Box::new(Unsent { message, edits, headers }))
}

/// A client whose token was withdrawn should log in again. One whose write went out is told that.
fn or_new_login(call: &Call, sink: &dyn Sink, fault: Fault) -> Fault {
    match fault {
        Fault::Refused { forwarded, .. }
            if call.context.caller.is_withdrawn()
                && (forwarded == Forwarded::No || call.task.is_some())
                && !sink.is_streaming() =>
        {
            challenge::revoked(&call.context)
        }
        fault => fault,
    }
}

fn measure(call: &mut Call, began: Instant) {
    let (context, took, touches) = (&call.context, began.elapsed(), call.method.touches);
    let ended = match call.record() {
        Some(task) => call.ending.of_task(task, touches),
        None => call.ending.of_call(&call.execution, touches, clock::millis(took)),
    };
    ended.into_iter().for_each(|ended| context.services.journal.end(ended));
    if !call.execution.standing {
        let durations = &context.services.journal.metrics.call_durations;
        let labels = [metrics::upstream(&context.upstream.name)];
        durations.get_or_create(&labels).observe(took.as_secs_f64());
    }
    if let Some(span) = call.span.take() {
        span.end(context, &call.execution);
    }
}
