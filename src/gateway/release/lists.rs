//! Lists show only what the caller may use.

use std::time::Duration;

use super::skills;
use crate::{
    content::loosen,
    fair::turns,
    gateway::{call::state::Call, context::RequestContext, fault::Fault, request::access},
    lease::{Access, Ask, ListBuilder, Listed, MAX_PARENTS, Proof, Target},
    mcp::{Edits, Listing, Value},
    upstream::Forwarded,
};

/// Returns how long the shortest lease behind the list still runs. The decision on its items joins
/// `proof`.
pub(super) async fn filter(
    call: &Call,
    listing: Listing,
    result: Value<'_>,
    edits: &mut Edits,
    proof: &mut Proof,
) -> Result<Duration, Fault> {
    let Some(list) = result.get(listing.keys().0) else { return Ok(Duration::MAX) };
    let filtered = shown(call, listing, list, proof);
    let (text, lease) = if call.execution.stop_reason().is_some() {
        // The call has concluded, and its answer passes the gate once more.
        filtered.await?
    } else {
        tokio::select! {
            biased;
            filtered = filtered => filtered?,
            _ = call.execution.stopped() => {
                let refusal = call.context.authority().refuse(Ask::message(&call.execution)).await;
                return Err(Fault::refused(refusal, Forwarded::Yes));
            }
        }
    };
    edits.replace(list, text);
    Ok(lease)
}

/// Returns the list without what is hidden or denied, and how long its lease runs.
async fn shown(
    call: &Call,
    listing: Listing,
    list: Value<'_>,
    proof: &mut Proof,
) -> Result<(String, Duration), Fault> {
    let (context, is_long) = (&call.context, turns::is_long(list.raw().len()));
    let (mut text, mut shortest) = (String::from("["), Duration::MAX);
    let (authority, mut items) = (context.authority(), list.items());
    loop {
        let (mut part, mut candidates) = (ListBuilder::default(), Vec::new());
        while !part.is_full()
            && let Some(item) = items.next()
        {
            if is_long {
                turns::step_aside().await;
            }
            let mut edits = Edits::default();
            let Some(access) = access_of(context, listing, item, &mut edits) else { continue };
            if part.push(&access) {
                candidates.push((item, edits));
            } else {
                let (upstream, list) = (&context.upstream.name, listing.keys().0);
                tracing::warn!(
                    "upstream {upstream}: one of its `{list}` has names of over 1 MiB, and is left out"
                );
            }
        }
        if part.is_empty() {
            break;
        }
        let part = part.finish(&context.caller, &context.upstream.name, &authority.secret);
        let part = part.ok_or(Fault::retry(Forwarded::Yes))?;
        let listed = Listed::decide(authority, &call.execution, &part).await;
        let listed = listed.map_err(|refusal| Fault::refused(refusal, Forwarded::Yes))?;
        for ((item, edits), is_shown) in candidates.into_iter().zip(listed.shown.iter().copied()) {
            if is_long {
                turns::step_aside().await;
            }
            if is_shown {
                text.extend((text.len() > 1).then_some(','));
                text += &edits.render(item);
            }
        }
        shortest = shortest.min(listed.lease_left);
        proof.join([listed.proof]);
    }
    text.push(']');
    Ok((text, shortest))
}

/// What using `item` would take. Returns `None` for what the config hides, or has no name.
fn access_of(
    context: &RequestContext,
    listing: Listing,
    item: Value<'_>,
    edits: &mut Edits,
) -> Option<Access> {
    let (upstream, (list, key)) = (&context.upstream.name, listing.keys());
    let Some(name) = item.text(key) else {
        tracing::warn!("upstream {upstream}: one of its `{list}` has no `{key}`, and is left out");
        return None;
    };
    match listing {
        Listing::Prompts => {
            let rule = context.upstream.settings.prompts.rule(&name)?;
            Some(access::as_listed(&context.upstream, Target::Prompt(name.into()), rule, None))
        }
        Listing::Templates => Some(Access::read(upstream, Target::Resource(name.into()))),
        Listing::Resources | Listing::Directory => Some(Access::of_resource(upstream, &name)),
        // A manifest must be whole, so a skill is shown only with all of its files.
        Listing::Skills => {
            let links = skills::files(context, item);
            (links.len() <= MAX_PARENTS)
                .then(|| Access { links, ..Access::of_resource(upstream, &name) })
        }
        Listing::Tools => access_of_tool(context, &name, item, edits),
    }
}

/// The `edits` make the tool's description true of what the gateway lets it do.
fn access_of_tool(
    context @ RequestContext { upstream, .. }: &RequestContext,
    name: &str,
    tool: Value<'_>,
    edits: &mut Edits,
) -> Option<Access> {
    let rule = upstream.settings.tools.rule(name)?;
    context.catalog().learn(name, tool);
    if rule.is_barred()
        && let Some(support) = tool.at(&["execution", "taskSupport"])
    {
        edits.replace(support, r#""forbidden""#);
    }
    let redacts = upstream.settings.screening(Some(rule)).redact != Default::default();
    if (rule.projection.is_some() || rule.optional.is_some() || redacts)
        && let Some(schema) = tool.get("outputSchema")
    {
        let mut loose = serde_json::from_str(schema.raw())
            .unwrap_or_else(|_| serde_json::json!({ "type": "object" }));
        loosen(&mut loose);
        edits.replace(schema, loose.to_string());
    }
    let listed = context.catalog().get(name);
    Some(access::as_listed(upstream, Target::Tool(name.into()), rule, listed.as_deref()))
}
