//! What a request asks for, in the terms that policy decides on.

use super::{
    advice, arguments,
    params::{Params, strings},
    pointer::Unreadable,
};
use crate::{
    config::ToolRule,
    gateway::{context::RequestContext, fault::Fault},
    lease::{Access, Approval, Effect, Fact, Flaw, Target, Terms, normalized},
    mcp::{Ambiguous, Listing, Method, Touches, Value},
    secret::Digest,
    upstream::{Listed, Schema, Upstream},
};

const MAX_TOOL_NAME_BYTES: usize = 1024;

pub(crate) fn effect(upstream: &Upstream, rule: &ToolRule, listed: Option<&Listed>) -> Effect {
    let trusted = upstream.settings.trust_annotations && listed.is_some_and(|tool| tool.read_only);
    rule.effect.unwrap_or(if trusted { Effect::Read } else { Effect::Write })
}

/// Whether only the server's list can tell what a tool with this `rule` does.
pub(crate) fn needs_annotations(upstream: &Upstream, rule: &ToolRule) -> bool {
    upstream.settings.trust_annotations && rule.effect.is_none()
}

/// What a tool's or a prompt's table says, apart from its arguments.
pub(crate) fn of_table(
    upstream: &Upstream,
    target: Target,
    rule: &ToolRule,
    listed: Option<&Listed>,
) -> Access {
    let effect = match target {
        Target::Prompt(_) => rule.effect.unwrap_or(Effect::Read),
        _ => effect(upstream, rule, listed),
    };
    Access { effect, ..Access::read(&upstream.name, target) }
}

/// The same as a list asks about it, before there are any arguments.
pub(crate) fn as_listed(
    upstream: &Upstream,
    target: Target,
    rule: &ToolRule,
    listed: Option<&Listed>,
) -> Access {
    let facts = rule.facts.keys().map(|name| (name.0.clone(), Fact::Unknown)).collect();
    Access { facts, ..of_table(upstream, target, rule, listed) }
}

/// What a call of a tool, a prompt or a plain method asks for, on which terms, and what is wrong
/// with it.
pub(crate) fn of_call(
    upstream: &Upstream,
    target: Target,
    rule: Option<&ToolRule>,
    given: Option<Value<'_>>,
    listed: Option<&Listed>,
    schema: Option<&Schema>,
) -> Result<(Access, Terms, Option<Flaw>), Fault> {
    if matches!(&target, Target::Tool(name) if name.len() > MAX_TOOL_NAME_BYTES) {
        return Err(Fault::InvalidParams("a tool's name may have at most 1024 bytes"));
    }
    let permit = upstream.settings.permits && matches!(target, Target::Tool(_));
    let Some(rule) = rule else {
        let access = of_table(upstream, target, &ToolRule::default(), None);
        return Ok((access, Terms::default(), Some(Flaw::UnknownTool)));
    };
    let mut access = Access {
        fresh: rule.fresh,
        scopes: rule.scopes.clone(),
        approval: rule.approval.then_some(Approval::Needed),
        ..of_table(upstream, target, rule, listed)
    };
    let flaw = match read_arguments(rule, given, schema, &mut access) {
        Ok(()) => None,
        Err(Unreadable::Ambiguous) => return Err(Ambiguous.into()),
        Err(Unreadable::Bad) => {
            access.fault = Some(advice::for_receipt(rule, given, schema).into());
            Some(Flaw::BadArgument)
        }
    };
    let terms = Terms {
        work: rule.work,
        barred: rule.is_barred(),
        permit,
        sealed_copy: rule.sealed_copy,
        ..Terms::default()
    };
    Ok((access, terms, flaw))
}

/// Leaves `access` as it is if anything cannot be read.
fn read_arguments(
    rule: &ToolRule,
    given: Option<Value<'_>>,
    schema: Option<&Schema>,
    access: &mut Access,
) -> Result<(), Unreadable> {
    if arguments::decoy(rule, schema).is_some() {
        return Err(Unreadable::Bad);
    }
    let resources = arguments::resources(rule, given, schema)?;
    (access.facts, access.other_facts) = arguments::facts(rule, given, schema)?;
    access.resources = resources;
    if access.facts.len() < rule.facts.len() {
        let absent = rule.facts.keys().filter(|name| !access.facts.contains_key(&name.0));
        access.absent_facts = absent.map(|name| name.0.clone()).collect();
    }
    Ok(())
}

/// What any other request asks for.
pub(crate) fn of_method(
    upstream: &Upstream,
    method: &Method,
    name: Option<&str>,
    params: Params<'_>,
) -> Result<Access, Fault> {
    let read = |target| Access::read(&upstream.name, target);
    let name = name.unwrap_or_default();
    Ok(match method.touches {
        Touches::Skill | Touches::List(Listing::Directory) => {
            Access::of_resource(&upstream.name, &params.text(&["uri"])?)
        }
        Touches::Resource => Access::of_resource(&upstream.name, name),
        Touches::Completion => match &*params.text(&["ref", "type"])? {
            "ref/prompt" => {
                let name = params.text(&["ref", "name"])?;
                let rule = upstream.settings.prompts.rule(&name);
                let target = Target::Prompt(name.into());
                let Some(rule) = rule else { return Ok(read(target)) };
                let given = params.at(&["context", "arguments"])?;
                let resources = arguments::resources_so_far(rule, given)?;
                Access {
                    resources,
                    scopes: rule.scopes.clone(),
                    ..as_listed(upstream, target, rule, None)
                }
            }
            "ref/resource" => {
                let uri = params.text(&["ref", "uri"])?;
                // A parser escapes a template's braces, which makes no other resource of it.
                let normal = normalized(&uri).map(|n| n.replace("%7B", "{").replace("%7D", "}"));
                let links = normal.into_iter().filter(|normal| *normal != uri).collect();
                Access { links, ..read(Target::Resource(uri.into())) }
            }
            _ => return Err(Fault::InvalidParams("`ref` names neither a prompt nor a resource")),
        },
        Touches::Subscription => {
            let uris = strings(params.at(&["notifications", "resourceSubscriptions"])?)?;
            let links = uris
                .into_iter()
                .flat_map(|(_, uri)| normalized(&uri).into_iter().chain([uri.into()]));
            Access { links: links.collect(), ..read(Target::Upstream) }
        }
        _ => read(Target::Upstream),
    })
}

/// Two requests have the same hash if they are one owner's and ask for the same.
pub(crate) fn hash(
    context: &RequestContext,
    method: &Method,
    name: &str,
    given: Option<Value<'_>>,
    params: Params<'_>,
    headers: &[(String, String)],
) -> Digest {
    let mut hasher = context.authority().secret.hasher("request");
    hasher.part(context.caller.owner.0).part(&*context.upstream.name).part(method.name).part(name);
    if let Some(given) = given {
        given.canonical(&mut |part| _ = hasher.part(part));
    }
    for (key, value) in params.others(method) {
        hasher.part("+").part(&*key);
        value.canonical(&mut |part| _ = hasher.part(part));
    }
    for (name, value) in headers {
        hasher.part("header").part(name).part(value);
    }
    hasher.finish()
}
