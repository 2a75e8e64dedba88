//! Changes a call's arguments before they are read: its tool's bounds, then secrets, then paths.
//!
//! Each change is parsed again, so policy cannot see anything but what is forwarded.

use std::sync::Arc;

use http::HeaderMap;

use super::{
    adapter::{Next, Outcome},
    route::Routed,
};
use crate::{
    config::ToolRule,
    content::Search,
    fair::{memory, turns},
    gateway::{
        consent::{self, LinkForm},
        context::RequestContext,
        fault::Fault,
        limits::room,
        request::{
            access, bounds,
            changes::Changes,
            mirrors,
            params::Params,
            pointer::Unreadable,
            secrets,
            targets::{Refused, Rules, Targets, Unresolved},
        },
    },
    lease::{Effect, Flaw},
    mcp::{Ambiguous, Edits, Message, Method, Value, headers},
    upstream::Listed,
};

/// A request whose arguments are as the server will get them.
pub(super) struct Rewritten {
    pub(super) request: Box<Routed>,
    pub(super) changes: Changes,
}

pub(super) async fn rewrite(mut request: Box<Routed>, next: Next<Rewritten, ()>) -> Outcome {
    if request.is_long() {
        turns::step_aside().await;
        if request.sink.has_hung_up() {
            return Ok(());
        }
    }
    let mut changes = Changes::default();
    let Routed { context, headers, message, sink, .. } = &mut *request;
    if let Some(credential) = context.destination.credential().filter(|own| own.needs_consent())
        && let Some(message) = message
    {
        context.link_form = LinkForm::of(message);
        let edits = tokio::select! {
            edits = Box::pin(consent::take_answer(message, credential)) => edits,
            () = sink.hung_up() => return Ok(()),
        };
        if let Some(edits) = edits {
            *message = message.edited(edits, context.limits().nesting)?;
        }
    }
    if let Some(message) = message
        && may_change(context, message)
    {
        tokio::select! {
            biased;
            changed = Box::pin(change(context, message, headers, &mut changes)) => changed?,
            // Searching a folder may take long, and nobody waits for the call any longer.
            () = sink.hung_up() => return Ok(()),
        }
    }
    next.run(Rewritten { request, changes }).await
}

/// Rewrites the request anew, if that was done before its tool's effect was known.
pub(super) async fn redo(request: &mut Routed, changes: &mut Changes) -> Outcome {
    let Some(original) = changes.original.take() else { return Ok(()) };
    let Routed { context, headers, message, .. } = request;
    (*headers, *changes) = (original.1, Changes::default());
    change(context, message.insert(original.0), headers, changes).await
}

fn may_change(context: &RequestContext, message: &Message) -> bool {
    context.upstream.settings.rewrites
        || context.services.screens.scanner.may_hold(message.root().raw(), Search::SECRETS)
}

/// Each change reads what the one before it left.
async fn change(
    context: &RequestContext,
    message: &mut Message,
    headers: &mut HeaderMap,
    changes: &mut Changes,
) -> Outcome {
    let apply = |edits: Option<Edits>, message: &mut Message| {
        if let Some(edits) = edits {
            *message = message.edited(edits, context.limits().nesting)?;
        }
        Ok::<_, Fault>(())
    };
    let _copies = room::for_copies(context.caller.holder, message).await?;
    let (rule, given) = rule_and_arguments(context, message)?.unzip();
    let (given, listed) = (given.flatten(), listed_tool(context, message));
    if rule
        .is_some_and(|rule| rule.rewrites() && access::needs_annotations(&context.upstream, rule))
        && !listed.as_ref().is_some_and(|listed| listed.is_fresh())
    {
        let mut original = message.edited(Edits::default(), context.limits().nesting)?;
        let charge = |bytes| memory::budget().requests.whole.charge(context.caller.holder, bytes);
        original.claim = original.long().map(charge).map(Arc::new);
        changes.original = Some(Box::new((original, headers.clone())));
    }
    if let (Some(rule), Some(given)) = (rule, given)
        && (rule.effect.is_some() || message.method() != "prompts/get")
    {
        secrets::refuse_marks(&context.services.screens, rule, given)?;
    }
    let is_allowed_file = match (rule, &context.services.screens.allowed_paths) {
        (Some(rule), Some(allowed)) => {
            let site = (
                &*context.upstream,
                &*context.destination,
                &context.caller.identity,
                context.caller.holder,
            );
            allowed.cover_arguments(rule, given, site).await?
        }
        _ => false,
    };
    if let (Some(limits), Some(given)) = (rule.and_then(|rule| rule.bounds.as_ref()), given)
        && let Some(edits) = bounds::enforce(given, limits, changes)?
    {
        let kept = message.edited(edits, context.limits().nesting)?;
        let left = rule_and_arguments(context, &kept)?.and_then(|(_, left)| left);
        mirrors::drop_orphans(headers, listed.as_deref(), Some(given), left);
        *message = kept;
    }
    apply(secrets::redact(context, message, rule, is_allowed_file, changes), message)?;
    if let Some((rule, given)) = rule_and_arguments(context, message)?
        && rule.rewrites()
    {
        apply(resolve_targets(context, message, rule, given, changes).await?, message)?;
    }
    mirror(headers, &std::mem::take(&mut changes.texts));
    Ok(())
}

async fn resolve_targets(
    context: &RequestContext,
    message: &Message,
    rule: &ToolRule,
    given: Option<Value<'_>>,
    changes: &mut Changes,
) -> Result<Option<Edits>, Fault> {
    let effect = match &*message.method() {
        "prompts/get" => rule.effect.unwrap_or(Effect::Read),
        _ => access::effect(&context.upstream, rule, listed_tool(context, message).as_deref()),
    };
    let site = (
        &*context.upstream,
        &*context.destination,
        &context.caller.identity,
        context.caller.holder,
    );
    let has_engine = context.services.settings.has_engine;
    let rules = Rules { named: context.authority().named_paths(), has_engine };
    match Targets::of(rule, effect, site, given, &rules).await {
        Ok(Targets { edits, texts, resources }) => {
            changes.texts.extend(texts);
            changes.resources = resources;
            Ok(edits)
        }
        Err(Unresolved { why: Refused::Unreadable(Unreadable::Ambiguous), .. }) => {
            Err(Ambiguous.into())
        }
        Err(unresolved) => {
            changes.fault = Some(unresolved.for_receipt().into());
            if let Refused::Path(flaw) = unresolved.why {
                changes.path_flaw = Some(flaw);
            }
            changes.flaw = Some(Flaw::BadArgument);
            Ok(None)
        }
    }
}

fn listed_tool(context: &RequestContext, message: &Message) -> Option<Arc<Listed>> {
    let params = message.params().filter(|_| message.method() == "tools/call")?;
    context.catalog().get(&params.text("name")?)
}

fn rule_and_arguments<'c, 'm>(
    context: &'c RequestContext,
    message: &'m Message,
) -> Result<Option<(&'c ToolRule, Option<Value<'m>>)>, Fault> {
    let (settings, called) = (&context.upstream.settings, message.method());
    let params = Params(message.params());
    if called == "tools/call" || called == "prompts/get" {
        let tables = if called == "tools/call" { &settings.tools } else { &settings.prompts };
        let name = params.at(&["name"])?.and_then(Value::as_str).unwrap_or_default();
        let arguments = params.at(&["arguments"])?;
        return Ok(tables.rule(&name).map(|rule| (rule, arguments)));
    }
    let arguments = params.at(&[])?;
    if called.is_empty() || Method::is_mcp(&called) {
        return Ok(None);
    }
    Ok(settings.methods.table(&called).map(|(_, rule)| (rule, arguments)))
}

/// A header that mirrored an old text gets the new one.
fn mirror(given: &mut HeaderMap, replaced: &[(String, String)]) {
    let mirrors =
        given.iter_mut().filter(|(name, _)| name.as_str().starts_with(headers::PARAM_PREFIX));
    for (_, value) in mirrors {
        for (old, new) in replaced {
            if headers::decode(value).as_deref() == Some(old) {
                *value = headers::encode(new);
            }
        }
    }
}
