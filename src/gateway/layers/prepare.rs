//! Does all that a message must wait for, and makes the bytes that the server will get.
//!
//! Taking a destination or fetching a token follows a preliminary decision, so that neither is
//! done for a call that policy refuses. The decision that counts comes in `authorize`.

use std::sync::Arc;

use super::{
    adapter::{Next, Outcome},
    deadline::Timed,
    register::{Registered, Unsent},
};
use crate::{
    content::{Classifier, Direction},
    fair::turns,
    gateway::{
        auth::challenge,
        call::{claim, drain, loan::Loan, restart, state::Call},
        fault::Fault,
        request::{access, advice, params::Params, secrets, targets},
    },
    lease::{Ask, Checkpoint, Flaw, Verdict},
    mcp::{Message, Revision, Touches},
    upstream::{Credential, Forwarded, MOST_LENIENT, MessageKind, Outgoing},
};

/// A call that waits for nothing but its decision.
pub(super) struct Prepared {
    pub(super) loan: Loan,
    pub(super) outgoing: Box<Outgoing>,
}

pub(super) async fn prepare(Timed(registered): Timed, next: Next<Prepared, ()>) -> Outcome {
    let Registered { mut loan, mut unsent } = registered;
    let (call, sink) = loan.parts();
    // This is no step of its own, so that an ordinary call pays only this one atomic load.
    if (call.context.upstream.drain.may_be_on() || call.execution.continues.is_some())
        && !Box::pin(drain::admit(call, sink)).await?
    {
        return Ok(());
    }
    if let Unsent { message: Some(message), edits, headers } = &mut *unsent {
        if call.execution.request.flaw == Some(Flaw::Secret) && call.task.is_none() {
            return Err(Box::pin(refuse_secret(call, message)).await);
        }
        if call.execution.request.flaw == Some(Flaw::BadArgument) {
            Box::pin(refuse_argument(call, message)).await?;
        }
        if let Some(classifier) = &call.context.services.screens.classifier {
            Box::pin(classify(call, classifier, message)).await?;
        }
        if call.context.upstream.has_fences() && runs_work(call) {
            Box::pin(call.job.open(&call.context, &call.execution, message, edits, headers))
                .await?;
        }
    }
    turns::step_aside_if(unsent.message.as_ref().is_some_and(|own| own.long().is_some())).await;
    let outgoing = render(call, *unsent);
    let request = &call.execution.request;
    if request.question.lacks_scope() {
        return Err(Box::pin(refuse_for_scope(call)).await);
    }
    if let Some(flaw) = request.terms.path_flaw {
        let ask = Ask::call(&call.execution, call.checkpoint());
        let refusal = Box::pin(call.context.authority().refuse(ask)).await;
        return Err(Fault::Advised(refusal, Forwarded::No, targets::advice(flaw).into()));
    }
    if call.task.is_none() && !call.context.destination.is_claimed() {
        Box::pin(decide_preliminarily(call)).await?;
        Box::pin(claim::take(&call.context, &call.execution)).await?;
    }
    if call.method.touches == Touches::Server
        && call.route.stateless
        && call.context.upstream.is_stdio()
    {
        Box::pin(answer_probe(call)).await?;
    }
    if restart::is_possible(call) {
        Box::pin(restart::look_up(call)).await;
    }
    if let Some(credential) = call.context.destination.credential()
        && !credential.is_ready(&call.context.caller)
    {
        Box::pin(fetch_credential(call, credential)).await?;
    }
    next.run(Prepared { loan, outgoing }).await
}

fn runs_work(call: &Call) -> bool {
    use Touches::*;
    !call.execution.public
        && matches!(call.method.touches, Tool | Plain | Resource | Prompt | Completion)
}

fn render(call: &Call, Unsent { message, edits, mut headers }: Unsent) -> Box<Outgoing> {
    let claim = message.as_ref().and_then(|message| message.claim.clone());
    let mut body = message.map(|message| edits.apply_to(message)).unwrap_or_default();
    if let Some(span) = &call.span {
        span.pass_on(&call.context, call.method, &mut headers, &mut body);
    }
    if let Some(claim) = claim {
        body = claim.attach(body);
    }
    let acts = call.kind != MessageKind::Listen
        && (call.checkpoint() == Checkpoint::SideEffect || call.execution.may_become_task);
    Box::new(Outgoing { kind: call.kind, headers, body, acts, job: call.job.shared() })
}

async fn refuse_secret(call: &Call, message: &Message) -> Fault {
    let advice = secrets::advice(&call.context.services.screens, message);
    let ask = Ask::message(&call.execution).flawed(Some(Flaw::Secret));
    Fault::Advised(call.context.authority().refuse(ask).await, Forwarded::No, advice)
}

/// Names the argument, but only to a caller whose list would show the tool.
async fn refuse_argument(call: &Call, message: &Message) -> Outcome {
    let (context, request) = (&call.context, &call.execution.request);
    let Some(rule) = call.rule(call.access()) else { return Ok(()) };
    let tool = call.access().tool().filter(|_| call.method.touches == Touches::Tool);
    let listed = tool.and_then(|tool| context.catalog().get(tool));
    let known = listed.as_ref().and_then(|listed| listed.schema.as_ref());
    let schema = if request.terms.awaits_schema { Some(&MOST_LENIENT) } else { known };
    let given = Params(message.params()).arguments(call.method)?;
    let Some(advice) = advice::on_arguments(rule, given, schema) else { return Ok(()) };
    let target = call.access().target.clone();
    let shown =
        context.question(access::as_listed(&context.upstream, target, rule, listed.as_deref()));
    let is_hidden = !context.is_public() && context.authority().would_refuse(&shown).await;
    if is_hidden || request.question.lacks_scope() || context.upstream.settings.is_observed() {
        return Ok(());
    }
    let refusal = context.authority().refuse(Ask::call(&call.execution, call.checkpoint())).await;
    Err(Fault::Advised(refusal, Forwarded::No, advice))
}

/// A program that knows no `server/discover` may ignore it or exit, so the gateway refuses for it.
async fn answer_probe(call: &Call) -> Outcome {
    decide_preliminarily(call).await?;
    let found = tokio::select! {
        found = call.context.upstream.has_only_sessions(call.to()) => found,
        // The decision that counts finds out why.
        _ = call.execution.stopped() => return Ok(()),
    };
    match found.map_err(|failure| call.context.fault(failure, None))? {
        true => Err(Fault::UnknownMethod(Revision::Stateless)),
        false => Ok(()),
    }
}

async fn refuse_for_scope(call: &Call) -> Fault {
    let ask = Ask::call(&call.execution, Checkpoint::ProtectedRead);
    let refusal = call.context.authority().refuse(ask).await;
    challenge::for_scopes(&call.context, &call.access().scopes).unwrap_or(Fault::unsent(refusal))
}

/// The classifier is shown what a client sends to a tool, or in answer to one.
async fn classify(call: &Call, classifier: &Classifier, message: &Message) -> Outcome {
    use Touches::*;
    let is_wanted = matches!(call.method.touches, Tool | Plain | Prompt | Input | TaskInput)
        && call.execution.request.flaw.is_none()
        && call.context.upstream.settings.screening(call.rule(call.access())).classify;
    if is_wanted
        && let Some(content) = message.payload()
        && let Some(flaw) =
            classifier.flaw(call.context.caller.holder, Direction::In, call.access(), content).await
    {
        let ask = Ask::message(&call.execution).flawed(Some(flaw));
        return Err(Fault::unsent(call.context.authority().refuse(ask).await));
    }
    Ok(())
}

async fn fetch_credential(call: &Call, credential: &Arc<Credential>) -> Outcome {
    let context = &call.context;
    if call.task.is_some() {
        // Its owner gets a task's metadata whatever comes of this.
        _ = credential.prepare(&context.caller).await;
        return Ok(());
    }
    decide_preliminarily(call).await?;
    credential.prepare(&context.caller).await.map_err(|failure| context.fault(failure, None))
}

async fn decide_preliminarily(call: &Call) -> Outcome {
    let ask = Ask::message(&call.execution).flawed(call.execution.request.flaw);
    match call.context.authority().decide(ask).await {
        // A call that awaits approval may yet go ahead.
        Err(refusal) if refusal.verdict != Verdict::Pending => Err(Fault::unsent(refusal)),
        _ => Ok(()),
    }
}
