//! A result's parents are the resources that it was made from: what it links, and what its worker
//! has read under a permit. Each is decided with the result.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use futures_util::future::try_join_all;

use crate::{
    gateway::{call::state::Call, context::RequestContext, fault::Fault},
    lease::{Access, Ask, Effect, Flaw, MAX_PARENTS, Proof, Question, Refusal, Target},
    upstream::Forwarded,
};

const AT_ONCE: usize = 16;
const TOO_MANY_LINKS: &str = "The result linked more than the limit of 10000 resources.";
const TOO_MANY_READS: &str =
    "What its worker had read was past the limit of 10000 resources or 2 MiB of their names.";

/// The question of `access` with more parents, and a flaw if they are too many.
pub(super) fn with_links(
    context: &RequestContext,
    access: &Access,
    links: Vec<String>,
) -> (Arc<Question>, Option<Flaw>) {
    let mut access = access.clone();
    access.links.extend(links);
    access.links.retain(|uri| !matches!(&access.target, Target::Resource(target) if target == uri));
    access.links.sort_unstable();
    access.links.dedup();
    let flaw = (access.links.len() > MAX_PARENTS).then_some(Flaw::BadArgument);
    if flaw.is_some() {
        access.fault = Some(TOO_MANY_LINKS.into());
    }
    access.links.truncate(MAX_PARENTS);
    (context.question(access), flaw)
}

/// This comes before anything of `access` is shown, so that no publishing can come first.
pub(super) async fn note_read(context: &RequestContext, access: &Access) -> Result<(), Fault> {
    let (services, owner) = (&context.services, context.caller.owner);
    if services.screens.publishes && !context.is_public() && access.effect != Effect::Publish {
        services.authority.reads.note(owner, access, services.settings.remember_reads).await?;
    }
    Ok(())
}

/// What the call's own worker has read.
pub(super) async fn of_call(call: &Call) -> Result<Vec<Access>, Fault> {
    let parents = call.context.authority().permits.all_parents(call.execution.id).await?;
    // A store that may have lost writes cannot say that there were no more.
    if call.job.may_have_lost_parents(&call.context) {
        return Err(Fault::retry(Forwarded::Yes));
    }
    Ok(parents)
}

/// Decides `ask`. Whatever a task says is decided on what its worker has read, too.
pub(super) async fn decide_with_those_of_task(
    context: &RequestContext,
    ask: Ask<'_>,
) -> Result<Proof, Refusal> {
    let (authority, mut of_parents) = (context.authority(), Vec::new());
    if let Some(task) = ask.task.filter(|task| task.record.permit) {
        let parents = if ask.execution.declassified.load(Relaxed) {
            authority.permits.parents(task.id).await
        } else {
            authority.permits.all_parents(task.id).await
        };
        let Ok(parents) = parents else {
            return Err(authority.refuse(ask.flawed(Some(Flaw::StoreDown))).await);
        };
        of_parents = Box::pin(decide_each(context, &parents, ask)).await?;
    }
    let mut proof = authority.decide(ask).await?.proof;
    proof.join(of_parents);
    Ok(proof)
}

/// Asks of each parent what `ask` asks. The decision on the execution itself must come after these.
pub(super) async fn decide_each(
    context: &RequestContext,
    parents: &[Access],
    ask: Ask<'_>,
) -> Result<Vec<Proof>, Refusal> {
    let decide = async |access: &Access| {
        let question = context.question(access.clone());
        context.authority().decide(ask.about(&question)).await.map(|permitted| permitted.proof)
    };
    let mut proofs = Vec::new();
    for some in parents.chunks(AT_ONCE) {
        proofs.extend(try_join_all(some.iter().map(&decide)).await?);
    }
    Ok(proofs)
}

/// What a nested call has `read` joins its worker's parents, before the worker is shown any of it.
pub(super) async fn join_outer(call: &Call, mut read: Vec<Access>) -> Result<(), Fault> {
    read.retain(|access| access.target != Target::Upstream || !access.links.is_empty());
    let (authority, Some(outer)) = (call.context.authority(), call.execution.within.last()) else {
        return Ok(());
    };
    if read.is_empty() || authority.permits.join_parents(*outer, &read).await? {
        return Ok(());
    }
    let access = Access { fault: Some(TOO_MANY_READS.into()), ..call.access().clone() };
    let question = call.context.question(access);
    let too_many = Ask::message(&call.execution).about(&question).flawed(Some(Flaw::BadArgument));
    Err(Fault::refused(authority.refuse(too_many).await, Forwarded::Yes))
}

/// This follows a plain call's last answer. The parents expire by themselves if it fails.
pub(crate) fn forget(call: &Call) {
    let (authority, id) = (call.context.authority().clone(), call.execution.id);
    tokio::spawn(async move { authority.permits.forget_parents(id).await });
}
