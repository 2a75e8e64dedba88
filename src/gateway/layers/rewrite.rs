//! Changes a call's arguments before they are read: its tool's bounds, then secrets, then paths.
//!
//! Each change is parsed again, so policy cannot see anything but what is forwarded.

use http::HeaderMap;

use super::{
    adapter::{Next, Outcome},
    route::Routed,
};
use crate::{
    config::ToolRule,
    content::Search,
    gateway::{
        context::RequestContext,
        fault::Fault,
        request::{
            access, bounds,
            changes::Changes,
            params::Params,
            pointer::Unreadable,
            secrets,
            targets::{Refused, Rules, Targets},
        },
    },
    lease::Flaw,
    mcp::{Ambiguous, Edits, Message, Method, Value, headers},
};

/// A request whose arguments are as the server will get them.
pub(super) struct Rewritten {
    pub(super) request: Box<Routed>,
    pub(super) changes: Changes,
}

pub(super) async fn rewrite(mut request: Box<Routed>, next: Next<Rewritten, ()>) -> Outcome {
    let mut changes = Changes::default();
    let Routed { context, headers, message, sink, .. } = &mut *request;
    if let Some(message) = message
        && may_change(context, message)
    {
        tokio::select! {
            biased;
            changed = Box::pin(change(context, message, &mut changes)) => changed?,
            // Searching a folder may take long, and nobody waits for the call any longer.
            () = sink.hung_up() => return Ok(()),
        }
        mirror(headers, &std::mem::take(&mut changes.texts));
    }
    next.run(Rewritten { request, changes }).await
}

fn may_change(context: &RequestContext, message: &Message) -> bool {
    context.upstream.settings.rewrites
        || context.services.screens.scanner.may_hold(message.root().raw(), Search::SECRETS)
}

/// Each change reads what the one before it left.
async fn change(context: &RequestContext, message: &mut Message, changes: &mut Changes) -> Outcome {
    let apply = |edits: Option<Edits>, message: &mut Message| {
        if let Some(edits) = edits {
            *message =
                Message::parse(edits.render(message.root()).into(), context.limits().nesting)?;
        }
        Ok::<_, Fault>(())
    };
    let (rule, given) = rule_and_arguments(context, message)?.unzip();
    let given = given.flatten();
    if let (Some(rule), Some(given)) = (rule, given) {
        secrets::refuse_marks(&context.services.screens, rule, given)?;
    }
    let is_allowed_file = match (rule, &context.services.screens.allowed_paths) {
        (Some(rule), Some(allowed)) => {
            let site = (&*context.upstream, &*context.destination, &context.caller.identity);
            allowed.cover_arguments(rule, given, site).await?
        }
        _ => false,
    };
    if let (Some(limits), Some(given)) = (rule.and_then(|rule| rule.bounds.as_ref()), given) {
        apply(bounds::enforce(given, limits, changes)?, message)?;
    }
    apply(secrets::redact(context, message, rule, is_allowed_file, changes), message)?;
    if let Some((rule, given)) = rule_and_arguments(context, message)?
        && rule.rewrites()
    {
        apply(resolve_targets(context, message, rule, given, changes).await?, message)?;
    }
    Ok(())
}

async fn resolve_targets(
    context: &RequestContext,
    message: &Message,
    rule: &ToolRule,
    given: Option<Value<'_>>,
    changes: &mut Changes,
) -> Result<Option<Edits>, Fault> {
    let tool = match &*message.method() {
        "tools/call" => message.params().and_then(|params| params.text("name")),
        _ => None,
    };
    let listed = tool.and_then(|name| context.destination.catalog.get(&name));
    let effect = access::effect(&context.upstream, rule, listed.as_deref());
    let site = (&*context.upstream, &*context.destination, &context.caller.identity);
    let has_engine = context.services.settings.has_engine;
    let rules = Rules { named: context.authority().named_paths(), has_engine };
    match Targets::of(rule, effect, site, given, &rules).await {
        Ok(Targets { edits, texts, resources }) => {
            changes.texts.extend(texts);
            changes.resources = resources;
            Ok(edits)
        }
        Err(Refused::Unreadable(Unreadable::Ambiguous)) => Err(Ambiguous.into()),
        Err(why) => {
            if let Refused::Path(flaw) = why {
                changes.path_flaw = Some(flaw);
            }
            changes.flaw = Some(Flaw::BadArgument);
            Ok(None)
        }
    }
}

fn rule_and_arguments<'c, 'm>(
    context: &'c RequestContext,
    message: &'m Message,
) -> Result<Option<(&'c ToolRule, Option<Value<'m>>)>, Fault> {
    let (settings, called) = (&context.upstream.settings, message.method());
    let params = Params(message.params());
    if called == "tools/call" {
        let name = params.at(&["name"])?.and_then(Value::as_str).unwrap_or_default();
        let arguments = params.at(&["arguments"])?;
        return Ok(settings.tools.rule(&name).map(|rule| (rule, arguments)));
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
