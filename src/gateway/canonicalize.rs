//! From bytes and headers to the one reading that is decided on and forwarded.

mod schema;

use std::borrow::Cow;

use http::HeaderMap;

use super::{
    Visit,
    arguments::{self, Unreadable},
    bind::BoundTask,
    fault::Fault,
    mirrors::{self, Mirrored},
    rewrite::Rewritten,
};
use crate::{
    config::{ToolRule, Tools},
    lease::{
        Access, Approval, CanonicalRequest, Effect, Execution, Flaw, MAX_PARENTS, Origin, Route,
        Target, Terms, normalized,
    },
    mcp::{Edits, Kind, Message, Method, Revision, Touches, Value, headers, key},
    secret::Digest,
    upstream::{Listed, MOST_LENIENT, Schema},
};

const MAX_TOOL_NAME_BYTES: usize = 1024;
/// Each question goes into a receipt, and receipts have a cap that all callers share.
const MAX_QUESTION_BYTES: usize = 1 << 20;
const MAX_ANONYMOUS_QUESTION_BYTES: usize = 16 << 10;

const LONG_QUESTION: Fault = Fault::InvalidParams(
    "the names and ids in a request take at most 1 MiB, or 16 KiB without a credential",
);

/// A request on its way in. `bind` completes it.
pub(super) struct Draft {
    pub(super) method: &'static Method,
    pub(super) execution: Execution,
    pub(super) route: Route,
    pub(super) task: Option<BoundTask>,
    pub(super) edits: Edits,
    pub(super) headers: HeaderMap,
    /// The client said that it answers requests for roots.
    pub(super) offers_roots: bool,
}

/// A message's `params`, read only through [`Value::only`].
#[derive(Clone, Copy)]
pub(super) struct Params<'a>(pub(super) Option<Value<'a>>);

impl<'a> Params<'a> {
    /// Null counts as absent.
    pub(super) fn at(self, path: &[&str]) -> Result<Option<Value<'a>>, Fault> {
        let value = self.0.map(|params| params.only_at(path)).transpose()?;
        Ok(value.flatten().filter(|value| !value.is_null()))
    }

    pub(super) fn arguments(self, method: &Method) -> Result<Option<Value<'a>>, Fault> {
        if method.touches == Touches::Plain { self.at(&[]) } else { self.at(&["arguments"]) }
    }

    /// What a call holds besides its name, its arguments and the protocol's own members, by name.
    pub(super) fn others(self, method: &Method) -> Vec<(Cow<'a, str>, Value<'a>)> {
        const OWN: [&str; 5] = ["arguments", "_meta", "task", "requestState", "inputResponses"];
        let params = self.0.filter(|_| method.touches != Touches::Plain);
        let mut others =
            Vec::from_iter(params.into_iter().flat_map(Value::members).filter(|(key, value)| {
                !value.is_null() && !OWN.contains(&&**key) && method.name_key() != Some(&**key)
            }));
        others.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        others
    }

    fn text(self, path: &[&str]) -> Result<Cow<'a, str>, Fault> {
        let missing =
            Fault::InvalidParams("the name, uri or taskId that this method needs is not a string");
        self.at(path)?.and_then(Value::as_str).ok_or(missing)
    }
}

impl Visit {
    /// Without a message, the request is a GET for a stream.
    pub(super) fn canonicalize(
        &self,
        headers: &HeaderMap,
        message: Option<&Message>,
        rewritten: &Rewritten,
    ) -> Result<Draft, Fault> {
        self.read_request(headers, message, rewritten, false)
    }

    /// With `just_listed`, a tool that the catalog lacks is one that its server does not list.
    fn read_request(
        &self,
        headers: &HeaderMap,
        message: Option<&Message>,
        rewritten: &Rewritten,
        just_listed: bool,
    ) -> Result<Draft, Fault> {
        let headers = rewritten.headers.as_ref().unwrap_or(headers);
        let params = Params(message.and_then(Message::params));
        let (revision, version) = revision(headers, params)?;
        let called = message.map(Message::method).unwrap_or_default();
        let plain = self
            .upstream
            .settings
            .methods
            .table(&called)
            .filter(|_| !called.is_empty() && !Method::is_mcp(&called));
        let method = if plain.is_some() { Method::PLAIN } else { method(message, revision)? };
        let name = method.name_key().map(|key| params.text(&[key])).transpose()?;
        let (name, arguments) = (name.as_deref(), params.arguments(method)?);
        let listed = name
            .filter(|_| method.touches == Touches::Tool)
            .and_then(|n| self.destination.catalog.get(n));
        let stateless = revision == Revision::Stateless
            || (plain.is_some() && !headers.contains_key(headers::SESSION));
        let is_param = |name: &http::HeaderName| name.as_str().starts_with(headers::PARAM_PREFIX);
        let awaits_schema = method.touches == Touches::Tool
            && !just_listed
            && !listed.as_ref().is_some_and(|listed| listed.is_fresh())
            && self
                .rule(method, name.unwrap_or_default())
                .is_some_and(|rule| rule.reads_arguments() || headers.keys().any(is_param));
        let mirrored = Mirrored {
            awaits_schema,
            method: if plain.is_some() { &called } else { method.name },
            name,
            arguments,
            listed: listed.as_deref(),
        };
        // A program sees no headers, so it cannot refuse these as an HTTP server would.
        let is_request = message.is_some_and(|message| message.kind == Kind::Request);
        if stateless && is_request && plain.is_none() && self.upstream.is_stdio() {
            require_envelope(params)?;
            mirrored.require(headers)?;
        }
        let headers = mirrored.forward(headers)?;

        let name = if plain.is_some() { Some(&*called) } else { name };
        let (mut access, mut terms, mut flaw) = match method.touches {
            Touches::Tool | Touches::Plain => {
                let name = name.unwrap_or_default();
                let known = listed.as_ref().and_then(|listed| listed.schema.as_ref());
                let schema = if awaits_schema { Some(&MOST_LENIENT) } else { known };
                self.tool_call(name, self.rule(method, name), arguments, listed.as_deref(), schema)?
            }
            _ => (self.access(method, name, params)?, Terms::default(), None),
        };
        if !rewritten.resources.is_empty() {
            access.resources.extend_from_slice(&rewritten.resources);
            flaw = flaw.or((access.parents().count() > MAX_PARENTS).then_some(Flaw::BadArgument));
        }
        (flaw, terms.changed) = (flaw.or(rewritten.flaw), rewritten.changed);
        (terms.awaits_schema, terms.path_flaw) = (awaits_schema, rewritten.path_flaw);
        if let Some(nesting) = &self.nesting {
            // Its task would outlive the permit.
            terms.barred = true;
            flaw = flaw.or(nesting.flaw(method, &access, terms)?);
        }
        let mut edits = Edits::default();
        let capabilities = capabilities(method, params)?;
        let offers_roots = self.declare_roots(capabilities, &mut edits)?;
        let extension = negotiate_tasks(method, capabilities, terms, &mut edits)?;
        let asks_for_task = plain.is_none() && params.at(&["task"])?.is_some();
        let question = self.authority().question(&self.caller, access);
        let anonymous = self.caller.is_anonymous();
        if question.bytes
            > if anonymous { MAX_ANONYMOUS_QUESTION_BYTES } else { MAX_QUESTION_BYTES }
        {
            return Err(LONG_QUESTION);
        }
        let request = CanonicalRequest {
            method: method.name,
            question,
            hash: name
                .filter(|_| !method.is_about_task())
                .map(|name| self.hash(method, name, arguments, params)),
            terms,
            flaw: flaw.or((terms.barred && asks_for_task).then_some(Flaw::BarredFromBackground)),
        };
        let mut execution =
            Execution::new(request, Origin::default(), self.authority().revocations.number());
        execution.public = self.is_public();
        execution.within = self.within().to_vec();
        execution.may_become_task = asks_for_task || (extension && method.touches == Touches::Tool);
        execution.standing = matches!(method.touches, Touches::Stream | Touches::Subscription);
        if let Some(message) = message.filter(|message| message.kind == Kind::Request) {
            remap_ids(message, &mut execution, &mut edits)?;
        }
        let route = Route { destination: self.destination.id, server: None, version, stateless };
        Ok(Draft { method, execution, route, task: None, edits, headers, offers_roots })
    }

    /// The table of the tool or the plain method `name`.
    pub(super) fn rule(&self, method: &Method, name: &str) -> Option<&ToolRule> {
        self.tables(method).rule(name)
    }

    pub(super) fn tables(&self, method: &Method) -> &Tools {
        let settings = &self.upstream.settings;
        if method.touches == Touches::Plain { &settings.methods } else { &settings.tools }
    }

    /// What a tool's table says, apart from its arguments.
    pub(super) fn tool_access(
        &self,
        name: &str,
        rule: &ToolRule,
        listed: Option<&Listed>,
    ) -> Access {
        let effect = self.effect(rule, listed);
        Access { effect, ..Access::read(&self.upstream.name, Target::Tool(name.to_owned())) }
    }

    pub(super) fn effect(&self, rule: &ToolRule, listed: Option<&Listed>) -> Effect {
        let trusted =
            self.upstream.settings.trust_annotations && listed.is_some_and(|tool| tool.read_only);
        rule.effect.unwrap_or(if trusted { Effect::Read } else { Effect::Write })
    }

    fn tool_call(
        &self,
        name: &str,
        rule: Option<&ToolRule>,
        arguments: Option<Value<'_>>,
        listed: Option<&Listed>,
        schema: Option<&Schema>,
    ) -> Result<(Access, Terms, Option<Flaw>), Fault> {
        if name.len() > MAX_TOOL_NAME_BYTES {
            return Err(Fault::InvalidParams("a tool's name has at most 1024 bytes"));
        }
        let Some(rule) = rule else {
            return Ok((
                self.tool_access(name, &ToolRule::default(), None),
                Terms::default(),
                Some(Flaw::UnknownTool),
            ));
        };
        let (fresh, scopes) = (rule.fresh, rule.scopes.clone());
        let approval = rule.approval.then_some(Approval::Needed);
        let mut access = Access { fresh, scopes, approval, ..self.tool_access(name, rule, listed) };
        let read = arguments::resources(rule, arguments, schema)
            .and_then(|r| Ok((r, arguments::facts(rule, arguments, schema)?)));
        // A handle in an argument that the tool lacks says nothing of what the server will use.
        let is_decoy = |at: &[String]| schema.is_some_and(|schema| schema.at(at).is_none());
        let read = match rule.takes.iter().any(|own| !own.optional && is_decoy(&own.at.0)) {
            true => Err(Unreadable::Bad),
            false => read,
        };
        let flaw = match read {
            Ok(read) => {
                (access.resources, (access.facts, access.other_facts)) = read;
                None
            }
            Err(Unreadable::Ambiguous) => return Err(crate::mcp::Ambiguous.into()),
            Err(Unreadable::Bad) => Some(Flaw::BadArgument),
        };
        let permit = self.upstream.settings.permits;
        let (work, sealed_copy) = (rule.work, rule.sealed_copy);
        Ok((
            access,
            Terms { work, barred: rule.is_barred(), permit, sealed_copy, ..Terms::default() },
            flaw,
        ))
    }

    fn access(
        &self,
        method: &Method,
        name: Option<&str>,
        params: Params<'_>,
    ) -> Result<Access, Fault> {
        let read = |target| Access::read(&self.upstream.name, target);
        let name = name.unwrap_or_default();
        Ok(match method.touches {
            Touches::Prompt => read(Target::Prompt(name.to_owned())),
            Touches::Resource => Access::of_resource(&self.upstream.name, name),
            Touches::Completion => match &*params.text(&["ref", "type"])? {
                "ref/prompt" => read(Target::Prompt(params.text(&["ref", "name"])?.into())),
                "ref/resource" => {
                    let uri = params.text(&["ref", "uri"])?;
                    // A parser escapes a template's braces, which makes no other resource of it.
                    let normal =
                        normalized(&uri).map(|n| n.replace("%7B", "{").replace("%7D", "}"));
                    let links = normal.into_iter().filter(|normal| *normal != uri).collect();
                    Access { links, ..read(Target::Resource(uri.into())) }
                }
                _ => {
                    return Err(Fault::InvalidParams(
                        "`ref` names neither a prompt nor a resource",
                    ));
                }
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

    fn hash(
        &self,
        method: &Method,
        name: &str,
        arguments: Option<Value<'_>>,
        params: Params<'_>,
    ) -> Digest {
        let mut hasher = self.authority().secret.hasher("request");
        hasher.part(self.caller.owner.0).part(&*self.upstream.name).part(method.name).part(name);
        if let Some(arguments) = arguments {
            arguments.canonical(&mut |part| _ = hasher.part(part));
        }
        for (key, value) in params.others(method) {
            hasher.part("+").part(&*key);
            value.canonical(&mut |part| _ = hasher.part(part));
        }
        hasher.finish()
    }
}

/// The items of a list of strings, each with its text.
pub(super) fn strings(list: Option<Value<'_>>) -> Result<Vec<(Value<'_>, Cow<'_, str>)>, Fault> {
    let Some(list) = list else { return Ok(Vec::new()) };
    let items: Option<Vec<_>> = list.items().map(|item| Some((item, item.as_str()?))).collect();
    let items = items.filter(|items| list.is_array() && items.len() <= MAX_PARENTS);
    items.ok_or(Fault::InvalidParams("a subscription lists up to 10000 strings"))
}

fn revision(headers: &HeaderMap, params: Params<'_>) -> Result<(Revision, Option<String>), Fault> {
    let header = mirrors::single(headers, &headers::VERSION)?
        .map(|value| String::from_utf8_lossy(value.as_bytes()));
    let body =
        params.at(&["_meta", key::PROTOCOL_VERSION])?.map(|v| v.as_str().unwrap_or(v.raw().into()));
    if header.as_ref().zip(body.as_ref()).is_some_and(|(header, body)| header != body) {
        return Err(Fault::Mismatch("MCP-Protocol-Version disagrees with the body"));
    }
    // A client that names its version in `_meta` can try again only with a stateless one.
    let supported: &[_] =
        if body.is_some() { &[Revision::STATELESS_VERSION] } else { &Revision::VERSIONS };
    let Some(version) = body.or(header) else { return Ok((Revision::Sessions, None)) };
    match Revision::of(&version) {
        Some(revision) => Ok((revision, Some(version.into()))),
        None => {
            Err(Fault::UnknownVersion { requested: version.chars().take(64).collect(), supported })
        }
    }
}

/// Without it, a program takes its owner for a client of the older revision from then on.
fn require_envelope(params: Params<'_>) -> Result<(), Fault> {
    let version = params.at(&["_meta", key::PROTOCOL_VERSION])?;
    let capabilities = params.at(&["_meta", key::CLIENT_CAPABILITIES])?;
    version.and(capabilities).map(drop).ok_or(Fault::NoEnvelope)
}

fn method(message: Option<&Message>, revision: Revision) -> Result<&'static Method, Fault> {
    match (message.filter(|message| message.kind != Kind::Answer), revision) {
        (None, Revision::Sessions) => {
            Ok(if message.is_some() { Method::INPUT } else { Method::STREAM })
        }
        (None, Revision::Stateless) if message.is_none() => Err(Fault::MethodNotAllowed("POST")),
        (None, Revision::Stateless) => {
            Err(Fault::shape("in this revision a client sends no answers"))
        }
        (Some(message), _) => {
            let method =
                Method::find(&message.method(), revision).ok_or(Fault::UnknownMethod(revision))?;
            if message.params().is_some_and(Value::is_array) {
                return Err(Fault::shape("params must be an object"));
            }
            // Some servers run a call that has no id, and nothing would gate what they answer.
            match method.is_notification() == (message.kind == Kind::Notification) {
                true => Ok(method),
                false => Err(Fault::shape("a request needs an id, and a notification has none")),
            }
        }
    }
}

fn capabilities<'a>(method: &Method, params: Params<'a>) -> Result<Option<Value<'a>>, Fault> {
    match method.touches {
        Touches::Session => params.at(&["capabilities"]),
        _ => params.at(&["_meta", key::CLIENT_CAPABILITIES]),
    }
}

/// Withholds the tasks extension from a barred tool. Returns whether the server may make a task.
fn negotiate_tasks(
    method: &Method,
    capabilities: Option<Value<'_>>,
    terms: Terms,
    edits: &mut Edits,
) -> Result<bool, Fault> {
    let Some(capabilities) = capabilities else { return Ok(false) };
    let extensions = capabilities.only("extensions")?;
    let declared = Params(extensions).at(&[key::TASKS])?.is_some();
    if method.is_about_task() && !declared {
        return Err(Fault::NoTasksExtension);
    }
    if let Some(extensions) = extensions.filter(|_| terms.barred) {
        edits.remove(extensions, key::TASKS);
    }
    Ok(declared && !terms.barred)
}

/// Clients repeat ids, and some servers then send one call's answer down another's stream.
fn remap_ids(message: &Message, execution: &mut Execution, edits: &mut Edits) -> Result<(), Fault> {
    let token = Params(message.params()).at(&["_meta", "progressToken"])?;
    if token.is_some_and(|token| !Message::is_id(token)) {
        return Err(Fault::InvalidParams(
            "a progress token is a string or a number, of at most 4096 bytes",
        ));
    }
    let mut remap = |value: Value<'_>| {
        let mut room = uuid::Uuid::encode_buffer();
        edits.replace(
            value,
            ["\"", execution.id.hyphenated().encode_lower(&mut room), "\""].concat(),
        );
        value.raw().to_owned()
    };
    execution.origin = Origin {
        session: None,
        request_id: message.id().map(&mut remap),
        progress_token: token.map(remap),
    };
    Ok(())
}
