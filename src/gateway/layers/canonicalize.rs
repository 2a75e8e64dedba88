//! Turns a message and its headers into the one reading that is decided on and forwarded.

use http::{HeaderMap, HeaderName};

use super::{
    adapter::{Next, Outcome},
    rewrite::Rewritten,
    route::Routed,
};
use crate::{
    fair::turns,
    gateway::{
        fault::Fault,
        request::{access, changes::Changes, envelope, mirrors::Mirrored, params::Params, roots},
    },
    lease::{CanonicalRequest, Execution, Flaw, MAX_PARENTS, Origin, Route, Target, Terms},
    mcp::{Edits, Kind, Message, Method, Revision, Touches, headers},
    upstream::MOST_LENIENT,
};

/// Each question goes into a receipt, and receipts have a cap that all callers share.
const MAX_QUESTION_BYTES: usize = 1 << 20;
const MAX_ANONYMOUS_QUESTION_BYTES: usize = 16 << 10;

const TOO_MANY_PARENTS: &str =
    "The paths in its arguments reached more than the limit of 10000 resources.";

const LONG_QUESTION: Fault = Fault::InvalidParams(
    "the names and ids in this request are too long; the limit is 1 MiB, or 16 KiB without a \
     credential",
);

/// A request that has been read in one way.
pub(super) struct Canonical {
    pub(super) request: Box<Routed>,
    /// They are kept, since `learn_schema` may have to read the request again.
    pub(super) changes: Changes,
    pub(super) reading: Box<Reading>,
}

/// What a request asks for, and how it will be forwarded.
pub(super) struct Reading {
    pub(super) method: &'static Method,
    /// The client speaks this revision. The server's is in `route`.
    pub(super) revision: Revision,
    pub(super) execution: Execution,
    pub(super) route: Route,
    /// They turn the client's message into the server's.
    pub(super) edits: Edits,
    /// Only these of the client's headers go to the server.
    pub(super) headers: HeaderMap,
    /// The client said that it answers requests for roots.
    pub(super) offers_roots: bool,
}

/// Whether the server has just been asked for its tools.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Catalog {
    MayBeStale,
    /// A tool that it lacks is one that the server does not list.
    JustListed,
}

pub(super) async fn canonicalize(rewritten: Rewritten, next: Next<Canonical, ()>) -> Outcome {
    let Rewritten { request, changes } = rewritten;
    turns::step_aside_if(request.is_long()).await;
    let reading = read(&request, &changes, Catalog::MayBeStale)?;
    next.run(Canonical { request, changes, reading }).await
}

pub(super) fn read(
    request: &Routed,
    changes: &Changes,
    catalog: Catalog,
) -> Result<Box<Reading>, Fault> {
    let (context, given, message) = (&request.context, &request.headers, request.message.as_ref());
    let params = Params(message.and_then(Message::params));
    let called = message.map(Message::method).unwrap_or_default();
    let (mut revision, version) = envelope::revision(given, &called, params)?;
    let is_plain = context.upstream.settings.methods.table(&called).is_some()
        && !called.is_empty()
        && !Method::is_mcp(&called);
    let method = if is_plain { Method::PLAIN } else { envelope::method(message, revision)? };
    if is_plain && !given.contains_key(headers::SESSION) {
        revision = Revision::Stateless;
    }
    let stateless = revision == Revision::Stateless;

    let name = method.name_key().map(|key| params.text(&[key])).transpose()?;
    let (name, arguments) = (name.as_deref(), params.arguments(method)?);
    let tool = if method.touches == Touches::Tool { name } else { None };
    let listed = tool.and_then(|tool| context.catalog().get(tool));
    let is_param = |name: &HeaderName| name.as_str().starts_with(headers::PARAM_PREFIX);
    let awaits_schema = catalog == Catalog::MayBeStale
        && (changes.original.is_some() || !listed.as_ref().is_some_and(|listed| listed.is_fresh()))
        && tool.and_then(|tool| context.rule(method, tool)).is_some_and(|rule| {
            rule.reads_arguments()
                || access::needs_annotations(&context.upstream, rule)
                || given.keys().any(is_param)
        });

    let mirrored = Mirrored {
        awaits_schema,
        method: if is_plain { &called } else { method.name },
        name,
        arguments,
        listed: listed.as_deref(),
    };
    // A program sees no headers, so it cannot refuse these as an HTTP server would.
    let is_request = message.is_some_and(|message| message.kind == Kind::Request);
    if stateless && is_request && !is_plain && context.upstream.is_stdio() {
        envelope::require(params)?;
        mirrored.require(given)?;
    }
    let mut headers = mirrored.forward(given)?;
    if version.is_none() {
        headers.remove(headers::VERSION);
    }

    let name = if is_plain { Some(&*called) } else { name };
    let (mut access, mut terms, mut flaw) = match method.touches {
        Touches::Tool | Touches::Plain => {
            let (name, listed) = (name.unwrap_or_default(), listed.as_deref());
            let known = listed.and_then(|listed| listed.schema.as_ref());
            let schema = if awaits_schema { Some(&MOST_LENIENT) } else { known };
            let rule = context.rule(method, name);
            access::of_call(
                &context.upstream,
                Target::Tool(name.into()),
                rule,
                arguments,
                listed,
                schema,
            )?
        }
        Touches::Prompt => {
            let name = name.unwrap_or_default();
            let (target, rule) = (Target::Prompt(name.into()), context.rule(method, name));
            access::of_call(&context.upstream, target, rule, arguments, None, None)?
        }
        _ => {
            let access = access::of_method(&context.upstream, method, name, params)?;
            let is_hidden =
                access.tool_or_prompt().is_some_and(|own| context.rule(method, own).is_none());
            (access, Terms::default(), is_hidden.then_some(Flaw::UnknownTool))
        }
    };
    if !changes.resources.is_empty() {
        access.resources.extend_from_slice(&changes.resources);
        if flaw.is_none() && access.parents().count() > MAX_PARENTS {
            (flaw, access.fault) = (Some(Flaw::BadArgument), Some(TOO_MANY_PARENTS.into()));
        }
    }
    if flaw.is_none() && changes.flaw.is_some() {
        (flaw, access.fault) = (changes.flaw, changes.fault.clone());
    }
    terms =
        Terms { changed: changes.changed, path_flaw: changes.path_flaw, awaits_schema, ..terms };
    if let Some(nesting) = &context.nesting {
        // Its task would outlive the permit.
        terms.barred = true;
        flaw = flaw.or(nesting.flaw(method, &access, terms)?);
    }

    let mut edits = Edits::default();
    let capabilities = envelope::capabilities(method, params)?;
    let offers_roots = roots::declare(&context.destination.roots, capabilities, &mut edits)?;
    let has_extension = envelope::negotiate_tasks(method, capabilities, terms, &mut edits)?;
    let asks_for_task = !is_plain && params.at(&["task"])?.is_some();
    flaw = flaw.or((terms.barred && asks_for_task).then_some(Flaw::BarredFromBackground));

    let question = context.question(access);
    let is_anonymous = context.caller.is_anonymous();
    let most = if is_anonymous { MAX_ANONYMOUS_QUESTION_BYTES } else { MAX_QUESTION_BYTES };
    if question.bytes > most {
        return Err(LONG_QUESTION);
    }
    let passed = context.passed_headers();
    let hash = match name {
        Some(name) if !method.is_about_task() => {
            Some(access::hash(context, method, name, arguments, params, passed))
        }
        _ => None,
    };
    let request = CanonicalRequest { method: method.name, question, hash, terms, flaw };
    let since = context.authority().revocations.number();
    let mut execution = Execution::new(request, Origin::default(), since);
    execution.public = context.is_public();
    execution.within = context.nesting.as_ref().map(|n| n.within.clone()).unwrap_or_default();
    execution.may_become_task = asks_for_task || (has_extension && method.touches == Touches::Tool);
    execution.standing = matches!(method.touches, Touches::Stream | Touches::Subscription);
    if let Some(message) = message
        && is_request
    {
        execution.origin = envelope::remap_ids(message, &execution, &mut edits)?;
    }
    // The server is spoken to in the client's revision.
    let route = Route {
        destination: context.destination.id,
        server: None,
        version,
        stateless,
        headers: passed.to_vec(),
    };
    Ok(Box::new(Reading { method, revision, execution, route, edits, headers, offers_roots }))
}
