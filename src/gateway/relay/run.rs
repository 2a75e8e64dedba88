//! Sends a permitted message to its server, or finds its answer at the gateway, and starts the loop.

use std::time::Duration;

use tokio::time::sleep;

use super::{client_side::ClientSide, pump::Pump, server_side::ServerSide};
use crate::{
    fair::turns,
    gateway::{
        call::{loan::Loan, optional::CacheEntry, state::Call},
        fault::Fault,
        layers::authorize::Authorized,
        tasks::kept,
    },
    lease::{Execution, Notice, Stop, WatchKind, Work},
    mcp::Touches,
    upstream::{Exchange, MessageKind},
};

/// Most calls are over by then, and cost the watchdog nothing.
const WATCH_AFTER: Duration = Duration::from_millis(100);

pub(crate) async fn relay(mut request: Box<Authorized>) -> Result<(), Fault> {
    let call = &mut request.loan.call;
    let took_over = call.kind == MessageKind::Listen && Box::pin(resume(call)).await?;
    turns::step_aside_if(request.kept.as_ref().is_some_and(|own| turns::is_long(own.bytes())))
        .await;
    let (mut loan, server, cache) = send(*request)?;
    let (call, sink) = loan.parts();
    let (watch, execution) = (watch_kind(call), call.execution.shared.clone());
    let watches = call.context.authority().watches.clone();
    let watched = async {
        sleep(WATCH_AFTER).await;
        let _watching = watch.map(|kind| watches.add_call(&execution, kind));
        std::future::pending().await
    };
    let mut pump = Pump { client: ClientSide::new(call, sink, cache), call, server, took_over };
    tokio::select! {
        biased;
        never = watched => never,
        outcome = pump.run() => outcome,
    }
}

/// Also returns the place in the cache that the answer should fill.
fn send(request: Authorized) -> Result<(Loan, ServerSide, Option<CacheEntry>), Fault> {
    let Authorized { loan, outgoing, permitted, kept } = request;
    let (call, lease) = (&loan.call, permitted.lease().cloned());
    let proof = outgoing.acts.then(|| permitted.proof.clone());
    call.forget_cached_answers();
    let mut entry = CacheEntry::of(call);
    let cached = entry.as_ref().map(|entry| entry.get(call)).transpose()?.flatten();
    let exchange = if let Some(kept) = kept {
        kept::exchange(call, *kept)?
    } else if cached.is_some() {
        // Using an answer does not renew it.
        entry = None;
        Exchange::Kept(cached)
    } else {
        call.context.upstream.forward(permitted, call.to(), *outgoing)
    };
    let server = ServerSide::new(call, exchange, proof, lease);
    Ok((loan, server, entry))
}

/// Ends the earlier reader of the stream that a GET resumes. Returns whether that was a call which
/// still ran here.
async fn resume(call: &mut Call) -> Result<bool, Fault> {
    let (context, execution) = (&call.context, &*call.execution);
    let (authority, owner) = (context.authority(), context.caller.owner);
    let is_earlier =
        |other: &Execution| other.id == execution.id && !std::ptr::eq(other, execution);
    let readers = authority.executions.of_owner(owner, is_earlier);
    let stopped = readers.into_iter().filter(|reader| reader.stop(Stop::Superseded)).count();
    let took_over = stopped > 0 && call.task.is_none();
    if execution.request.terms.permit && call.task.is_none() {
        call.job.adopt(context, &call.execution).await.map_err(Fault::after_answer)?;
    }
    if !execution.standing && !took_over && !execution.public {
        // The earlier reader may be at another replica. If it does not hear, it ends at its timeout.
        _ = authority.revocations.notify(owner, Notice::Resumed(execution.id)).await;
    }
    Ok(took_over)
}

/// A live task's own watch ends the calls about it, and sealed work runs on.
fn watch_kind(Call { execution, method, .. }: &Call) -> Option<WatchKind> {
    match (execution.task, execution.request.terms.work) {
        _ if execution.public => None,
        _ if execution.standing => Some(WatchKind::Stream),
        (None, Work::Live) => Some(WatchKind::Work),
        (Some(_), Work::Sealed) if method.touches == Touches::TaskResult => Some(WatchKind::Wait),
        _ => None,
    }
}
