//! Lists a server's tools when a call cannot be read without its schema or its annotations, and
//! reads the call again.
//!
//! A call that is sure to be refused starts no process and fetches no token for this. It goes on
//! as it is, and `authorize` never lets it through.

use std::time::Duration;

use tokio::time::timeout;

use super::{
    adapter::{Next, Outcome},
    canonicalize::{self, Canonical, Catalog, Reading},
    limit::Limited,
    rewrite,
    route::Routed,
};
use crate::{
    fair::turns,
    gateway::{
        call::drain,
        context::RequestContext,
        fault::Fault,
        handles::{session, tool},
        request::{access, params::Params},
    },
    lease::{Access, Effect, Question, Route},
    mcp::Message,
    upstream::{Failure, Forwarded, To, learn_tools},
};

/// A call waits this long for another's list, whose process or session may hang.
const PATIENCE: Duration = Duration::from_secs(1);

/// A request that has been read with its tool's schema, if it needs that.
pub(super) struct Learned {
    pub(super) request: Box<Routed>,
    pub(super) reading: Box<Reading>,
    /// The server has just been asked for its tools, and did not list this one.
    pub(super) calls_unlisted: bool,
}

pub(super) async fn learn_schema(limited: Limited, next: Next<Learned, ()>) -> Outcome {
    let Limited(mut canonical) = limited;
    let awaits_schema = canonical.reading.execution.request.terms.awaits_schema;
    let calls_unlisted = awaits_schema && Box::pin(learn(&mut canonical)).await?;
    let Canonical { request, reading, changes } = canonical;
    drop(changes);
    next.run(Learned { request, reading, calls_unlisted }).await
}

/// Returns whether the server was asked, and did not list the tool.
async fn learn(Canonical { request, changes, reading }: &mut Canonical) -> Result<bool, Fault> {
    let question = reading.execution.request.question.clone();
    let (tool, mut is_unlisted) = (question.access.tool().unwrap_or_default(), false);
    if !request.context.catalog().is_unlisted(tool) {
        let params = request.message.as_ref().and_then(Message::params);
        let has_state = params.is_some_and(|params| params.get("requestState").is_some());
        if drain::bars_listing(&request.context, has_state).await?
            || is_sure_to_be_refused(request, reading).await?
        {
            return Ok(false);
        }
        let (mut route, mut in_session) = (reading.route.clone(), false);
        if !route.stateless {
            // `bind` refuses an unknown session, and puts that on record.
            let Ok(session) = session::find(&request.context, &request.headers) else {
                return Ok(false);
            };
            in_session = session.is_some();
            route.server = session.and_then(|session| session.server);
        }
        let Routed { context, sink, .. } = &mut **request;
        let listed = tokio::select! {
            biased;
            // Nobody waits for the call any longer, so it must not hold its caller's stream.
            () = sink.hung_up() => return Err(Fault::retry(Forwarded::No)),
            listed = list_tools(context, tool, &route) => listed,
        };
        listed.map_err(|failure| match (failure, failure.forwarded()) {
            (Failure::Gone, _) if in_session => Fault::UnknownSession,
            (Failure::Later(_, seconds), _) => Fault::TooFast(
                "the server asks for a pause, so the call was not sent; try again later",
                Duration::from_secs(seconds.saturating_sub(1).into()),
            ),
            (_, Forwarded::No) => context.fault(failure, None),
            _ => context.fault(Failure::NoSchema, None),
        })?;
        is_unlisted = !is_listed(context, tool);
    }
    rewrite::redo(request, changes).await?;
    turns::step_aside_if(request.is_long()).await;
    *reading = canonicalize::read(request, changes, Catalog::JustListed)?;
    Ok(is_unlisted)
}

async fn is_sure_to_be_refused(request: &Routed, reading: &Reading) -> Result<bool, Fault> {
    let (context, canonical) = (&request.context, &reading.execution.request);
    let question = &canonical.question;
    let is_refused = canonical.flaw.is_some()
        || (!context.is_public() && would_refuse(context, question).await?);
    if question.lacks_scope() || (is_refused && !may_pass_as_read(context, reading).await) {
        return Ok(true);
    }
    // The server is not asked anything on behalf of someone else's handle.
    let Some(rule) = tool::rule(context, reading.method, question.access.tool()) else {
        return Ok(false);
    };
    let params = Params(request.message.as_ref().and_then(Message::params));
    Ok(tool::check(context, rule, params.arguments(reading.method)?).await.is_err())
}

/// Whether the server's annotation may yet make a read of the call, for a caller who may read.
async fn may_pass_as_read(context: &RequestContext, reading: &Reading) -> bool {
    let (upstream, access) = (&context.upstream, &reading.execution.request.question.access);
    let rule = access.tool().and_then(|tool| context.rule(reading.method, tool));
    let Some(rule) = rule.filter(|rule| access::needs_annotations(upstream, rule)) else {
        return false;
    };
    let read = Access {
        effect: Effect::Read,
        ..access::as_listed(upstream, access.target.clone(), rule, None)
    };
    context.is_public() || !context.authority().would_refuse(&context.question(read)).await
}

async fn would_refuse(context: &RequestContext, question: &Question) -> Result<bool, Fault> {
    if question.access.effect != Effect::Publish {
        return Ok(context.authority().would_refuse(question).await);
    }
    let question = context.question_with_reads(&question.access).await?;
    Ok(context.authority().would_refuse(&question).await)
}

async fn list_tools(context: &RequestContext, tool: &str, route: &Route) -> Result<(), Failure> {
    let (catalog, caller) = (context.catalog(), &context.caller);
    let _turn = timeout(PATIENCE, catalog.listing.lock()).await;
    if is_listed(context, tool) {
        return Ok(());
    }
    if let Some(credential) = context.destination.credential()
        && !credential.is_ready(caller)
    {
        credential.prepare(caller).await?;
    }
    let listed = learn_tools(&context.upstream, To { caller, route }, catalog);
    timeout(context.upstream.settings.timeout, listed).await.unwrap_or(Err(Failure::Timeout))
}

fn is_listed(context: &RequestContext, tool: &str) -> bool {
    context.catalog().get(tool).is_some_and(|listed| listed.is_fresh())
}
