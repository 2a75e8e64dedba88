//! The decision on an answer that is about no task, and the handles in its result.

use std::time::Duration;

use super::{
    lists, parents,
    result::{self, asks_for_input},
    skills,
};
use crate::{
    clock,
    fair::turns,
    gateway::{
        call::{drain, state::Call},
        fault::Fault,
        handles::{
            encrypted::{Cursor, Handle, Round},
            tool,
        },
        request::roots,
    },
    lease::{Ask, Proof},
    mcp::{Edits, Message, Touches, Value, key, quote},
    upstream::Forwarded,
};

/// `earlier_links` are those that the answer had before it was screened.
pub(super) async fn decide(
    call: &Call,
    answer: &Message,
    earlier_links: &[String],
    edits: &mut Edits,
) -> Result<Proof, Fault> {
    let (context, request, result) = (&call.context, &call.execution.request, answer.result());
    let is_mcp = call.method.touches != Touches::Plain;
    let mut links = if is_mcp { result.map(result::links).unwrap_or_default() } else { Vec::new() };
    links.extend_from_slice(earlier_links);
    if call.method.touches == Touches::Skill
        && let Some(skill) = result.and_then(|own| own.get("skill"))
    {
        links.extend(skills::files(context, skill));
    }
    let linked = (!links.is_empty()).then(|| parents::with_links(context, call.access(), links));
    let (question, flaw) =
        linked.as_ref().map_or((&request.question, None), |(question, flaw)| (question, *flaw));
    let is_result = matches!(call.method.touches, Touches::Tool | Touches::Plain);
    let ask = Ask::message(&call.execution).about(question).flawed(flaw).result(is_result);
    let refused = |refusal| Fault::refused(refusal, Forwarded::Yes);
    if context.services.screens.publishes {
        Box::pin(parents::note_read(context, &question.access)).await?;
    }
    let (mut read, mut of_parents) = (Vec::new(), Vec::new());
    if request.terms.permit {
        read = Box::pin(parents::of_call(call)).await?;
        of_parents = Box::pin(parents::decide_each(context, &read, ask)).await.map_err(refused)?;
    }
    let permitted = context.authority().decide(ask).await.map_err(refused)?;
    let mut lease = permitted.lease_left();
    let mut proof = permitted.proof;
    proof.join(of_parents);
    if call.execution.is_nested() {
        read.push(question.access.clone());
        Box::pin(parents::join_outer(call, read)).await?;
    }
    let Some(result) = result else { return Ok(proof) };
    if let Some(rule) = tool::rule(context, call.method, call.access().tool_or_prompt()) {
        turns::step_aside_if(answer.long().is_some()).await;
        Box::pin(tool::record(context, rule, call.execution.id, result)).await?;
    }
    if is_mcp {
        let has_round = bind_round(call, result, edits)?;
        if let Touches::List(listing) = call.method.touches {
            let filtered = lists::filter(call, listing, result, edits, &mut proof);
            lease = lease.min(Box::pin(filtered).await?);
        }
        bind_members(call, result, lease, has_round, edits)?;
    }
    Ok(proof)
}

/// Binds the state with which the client continues the call. Returns whether there is one.
fn bind_round(call: &Call, result: Value<'_>, edits: &mut Edits) -> Result<bool, Fault> {
    let execution = &*call.execution;
    let state = result.get("requestState").filter(|state| !state.is_null());
    let roots =
        if call.offers_roots { Vec::new() } else { roots::withhold_requests(result, edits) };
    // An approved call goes on only with a state, which pays for one round.
    let approval = match call.access().grant() {
        Some(grant) if asks_for_input(result) => Some(grant),
        _ => None,
    };
    if state.is_none() && roots.is_empty() && approval.is_none() {
        return Ok(false);
    }
    let state = state.map(|state| state.raw().into());
    let round = Round { state, roots, execution: execution.id, since: execution.since, approval };
    issue_round(call, result, &round, edits).map(|()| true)
}

fn issue_round(
    call: &Call,
    result: Value<'_>,
    round: &Round,
    edits: &mut Edits,
) -> Result<(), Fault> {
    let execution = &*call.execution;
    if asks_for_input(result) {
        drain::note_round(&call.context, execution.id, false);
    }
    let approved_until = execution.request.terms.approved_until.unwrap_or(u64::MAX);
    let until = approved_until.min(call.context.handles_expire());
    let scope = execution.request.hash.map_or([0; 16], |hash| hash.0);
    edits.set(result, "requestState", &quote(&round.issue_until(&call.context, until, &scope)?));
    Ok(())
}

/// Binds the cursor, and lets the result be cached only by its owner and for the `lease`.
fn bind_members(
    call: &Call,
    result: Value<'_>,
    lease: Duration,
    has_round: bool,
    edits: &mut Edits,
) -> Result<(), Fault> {
    for (name, value) in result.members().filter(|(_, value)| !value.is_null()) {
        match &*name {
            "nextCursor" if value.raw() != r#""""# => {
                let scope = call.method.name.as_bytes();
                let cursor = Cursor(value.raw().into()).issue(&call.context, scope)?;
                edits.replace(value, quote(&cursor));
            }
            // Only a state tells the next round from a new call, which a drain refuses. It is bound
            // to the passed headers, which may differ in each request.
            "inputRequests"
                if !has_round
                    && asks_for_input(result)
                    && call.context.passed.is_none()
                    && call.execution.request.hash.is_some() =>
            {
                let (execution, since) = (call.execution.id, call.execution.since);
                let round =
                    Round { state: None, roots: Vec::new(), execution, since, approval: None };
                issue_round(call, result, &round, edits)?;
            }
            "cacheScope" if !call.execution.public => edits.replace(value, r#""private""#),
            "ttlMs" if !call.execution.public => {
                let theirs = value.as_f64().map_or(0, |ms| ms as u64);
                edits.replace(value, theirs.min(clock::millis(lease)).to_string());
            }
            // A client would be refused each method of this extension.
            "capabilities"
                if call.context.upstream.settings.methods.table("events/list").is_none() =>
            {
                value.get("extensions").into_iter().for_each(|all| edits.remove(all, key::EVENTS));
            }
            // Only the answer to a caller's own request makes a binding.
            "_meta" => edits.remove(value, key::RELATED_TASK),
            _ => {}
        }
    }
    Ok(())
}
