//! The rules for content on its way to a client: secrets, projection and the classifier. They come
//! before the decision, which must be the last thing that a message waits for.

use std::sync::atomic::Ordering::Relaxed;

use http::HeaderValue;

use super::{
    result::{asks_for_input, links},
    skills,
};
use crate::{
    config::{Screening, Secrets},
    content::{Direction, Search, project},
    fair::{Claim, turns},
    gateway::{call::state::Call, limits::room, request::allowed_paths::AllowedPaths},
    lease::{Access, Changed, Event, Flaw, Happening, Task},
    mcp::{Edits, Kind, Message, TaskView, Touches, Value, quote},
    results::Kept,
};

/// The rules, as they apply to the messages of one call.
#[derive(Clone, Copy)]
pub(crate) struct Screen<'a> {
    pub(crate) call: &'a Call,
    /// The gateway showed the server this token, which must not come back.
    pub(crate) credential: Option<&'a HeaderValue>,
}

/// A message as it may go on.
#[derive(Default)]
pub(super) struct Screened {
    /// It is absent if nothing was changed.
    pub(super) message: Option<Message>,
    /// The unchanged result linked these, and they stay its parents.
    pub(super) links: Vec<String>,
    /// This covers the second copy of a long message, until the first is dropped.
    pub(super) copies: Option<Claim>,
}

pub(super) enum Unscreened {
    Flawed(Flaw),
    /// The wait for memory ran out.
    NoRoom,
}

impl<'a> Screen<'a> {
    /// `task` is the one that the message is about.
    pub(super) async fn message(
        self,
        message: &Message,
        task: Option<&Task>,
    ) -> Result<Screened, Unscreened> {
        turns::step_aside_if(message.long().is_some()).await;
        let (call, settings) = (self.call, &self.call.context.upstream.settings);
        let screens = &call.context.services.screens;
        let changed = task.map_or(call.execution.request.terms.changed, |task| task.record.changed);
        let may_matter = settings.shapes
            || screens.classifier.is_some()
            || !changed.is_none()
            || screens.scanner.may_hold(message.root().raw(), self.search(settings.strictest));
        if !may_matter {
            return Ok(Screened::default());
        }
        let access = task.map_or(call.access(), |task| &task.record.access);
        let touches = call.method.touches;
        let copies = room::for_copies(call.context.caller.holder, message).await;
        let copies = copies.or(Err(Unscreened::NoRoom))?;
        let screened = self.apply(message, access, changed, copies, |own| outcome(touches, own));
        Box::pin(screened).await.map_err(Unscreened::Flawed)
    }

    /// Applies the rules of the tool that `access` is for. `outcome` finds its result in a message.
    pub(super) async fn apply(
        self,
        message: &Message,
        access: &Access,
        changed: Changed,
        mut copies: Option<Claim>,
        outcome: impl Fn(&Message) -> Option<Value<'_>>,
    ) -> Result<Screened, Flaw> {
        let (call, context) = (self.call, &self.call.context);
        let (screens, settings) = (&context.services.screens, &context.upstream.settings);
        let rule = call.rule(access);
        // A program does not say which call a notification is for.
        let is_unclear =
            message.kind != Kind::Answer && (rule.is_none() || context.upstream.is_stdio());
        // A reload may have removed the tool's table while its task ran.
        let is_lost = rule.is_none() && access.tool().is_some();
        let screening =
            if is_unclear || is_lost { settings.strictest } else { settings.screening(rule) };
        // An operator has looked at such a result. Keys still do not pass, under any approval.
        let is_released = call.execution.declassified.load(Relaxed);
        let (nesting, mut edited) = (context.limits().nesting, None::<Message>);
        let apply = |edits, from: &Message| from.edited(edits, nesting).or(Err(Flaw::Misshapen));

        if screens.scanner.may_hold(message.root().raw(), self.search(screening)) {
            let covers =
                |allowed: &AllowedPaths| allowed.cover(&access.resources, &context.caller.identity);
            let is_allowed_file =
                !is_unclear && !is_lost && screens.allowed_paths.as_ref().is_some_and(covers);
            let search = Search { only_own: is_allowed_file, ..self.search(screening) };
            let scan = |value: Value<'_>| {
                let found = screens.scanner.scan(value, search, is_handle);
                let blocks = found.has_secret && screening.secrets == Secrets::Block;
                (!found.in_name && !blocks).then_some(found)
            };
            let found = match scan(message.root()) {
                Some(found) => found,
                None => {
                    let fewer = without_items(call, message, |item| scan(item).is_none());
                    let fewer = edited.insert(apply(fewer.ok_or(Flaw::Secret)?, message)?);
                    scan(fewer.root()).ok_or(Flaw::Secret)?
                }
            };
            if !found.edits.is_empty() && message.kind == Kind::Answer && skills::is_read_by(call) {
                return Err(Flaw::Secret);
            }
            if !found.edits.is_empty() {
                context.authority().note(Event::of(&call.execution, Happening::Redacted));
                edited = Some(apply(found.edits, edited.as_ref().unwrap_or(message))?);
            }
        }
        let now = edited.as_ref().unwrap_or(message);
        if let Some(result) = outcome(now) {
            let projected = match rule.and_then(|rule| rule.projection.as_ref()) {
                Some(rules) => project(result, rules, nesting).map(Some),
                None => (!is_lost || !settings.shapes).then_some(None),
            };
            let projected =
                if is_released { projected.flatten() } else { projected.ok_or(Flaw::Misshapen)? };
            if let Some(text) = projected {
                let mut edits = Edits::default();
                edits.replace(result, text);
                edited = Some(apply(edits, now)?);
            }
        }
        let now = edited.as_ref().unwrap_or(message);
        if let Some(copies) = &mut copies {
            let has_copy = edited.is_some() || !changed.is_none() || screening.classify;
            copies.settle(now.long().filter(|_| has_copy).unwrap_or(0));
        }
        if screening.classify
            && !is_released
            && let Some(classifier) = &screens.classifier
            && let Some(content) = content(call.method.touches, now)
            && let Some(flaw) =
                classifier.flaw(context.caller.holder, Direction::Out, access, content).await
        {
            return Err(flaw);
        }
        if !changed.is_none()
            && let Some(result) = outcome(now).filter(|result| result.is_object())
        {
            edited = Some(apply(say_changed(result, changed), now)?);
        }
        let unchanged = edited.as_ref().and(outcome(message).or(message.result()));
        Ok(Screened { links: unchanged.map(links).unwrap_or_default(), message: edited, copies })
    }

    /// `answer` as it may be stored. Nobody would know this call's token for a secret later.
    pub(crate) fn to_keep(self, answer: &Message) -> Kept {
        let (call, context) = (self.call, &self.call.context);
        let screening = context.upstream.settings.screening(call.rule(call.access()));
        let search = Search { redact: Default::default(), ..self.search(screening) };
        let clean = search.token.and_then(|_| {
            let found = context.services.screens.scanner.scan(answer.root(), search, is_handle);
            answer.edited(found.edits, context.limits().nesting).ok()
        });
        let changed = call.execution.request.terms.changed;
        Kept { changed, ..Kept::of_call(clean.as_ref().unwrap_or(answer)) }
    }

    fn search(self, screening: Screening) -> Search<'a> {
        let token = self.credential.and_then(|value| value.to_str().ok()?.rsplit(' ').next());
        Search {
            secrets: screening.secrets != Secrets::Off,
            redact: screening.redact,
            token: token.filter(|token| token.len() >= 8),
            author: Some(&self.call.context.upstream.name),
            ..Search::default()
        }
    }
}

/// One item that may not be shown costs a list only that item. Returns `None` for any other message.
fn without_items(
    call: &Call,
    message: &Message,
    is_bad: impl Fn(Value<'_>) -> bool,
) -> Option<Edits> {
    let Touches::List(listing) = call.method.touches else { return None };
    let (key, mut edits) = (listing.keys().0, Edits::default());
    let list = message.result()?.get(key)?;
    let kept = Vec::from_iter(list.items().filter(|item| !is_bad(*item)).map(Value::raw));
    let (upstream, count) = (&call.context.upstream.name, list.items().count() - kept.len());
    tracing::warn!("upstream {upstream}: {count} of its `{key}` hold a secret, and are left out");
    edits.replace(list, format!("[{}]", kept.join(",")));
    Some(edits)
}

/// A tool's result, wherever `message` carries it.
fn outcome(touches: Touches, message: &Message) -> Option<Value<'_>> {
    let task = TaskView::notified(message).or_else(|| TaskView::announced(message));
    let result = match (task, touches) {
        (_, Touches::Plain) => None,
        (_, Touches::TaskResult) if message.kind == Kind::Answer => message.result(),
        (Some(task), _) => task.get("result"),
        (None, Touches::TaskStatus | Touches::TaskInput) => message.result()?.get("result"),
        (None, Touches::Tool) => message.result().filter(|result| !asks_for_input(*result)),
        (None, _) => None,
    };
    result.filter(|result| !result.is_null())
}

/// What the classifier is shown. Lists, handshakes and a bare status have no content.
fn content(touches: Touches, message: &Message) -> Option<Value<'_>> {
    use Touches::*;
    let payload = message.payload().filter(|payload| !payload.is_null());
    let payload = payload.or(message.root().get("error"))?;
    let has = |object: Value<'_>, keys: &[&str]| keys.iter().any(|key| object.get(key).is_some());
    let is_status = touches == TaskStatus && message.result().is_some();
    let task = TaskView::notified(message)
        .or_else(|| TaskView::announced(message))
        .or(is_status.then_some(payload));
    let has_content = match (task, message.kind) {
        (Some(task), _) if touches != TaskResult || message.kind != Kind::Answer => {
            has(task, &["result", "error", "inputRequests", "statusMessage"])
        }
        (_, Kind::Answer) => matches!(
            touches,
            Tool | Plain | Resource | Prompt | Completion | TaskResult | TaskStatus
        ),
        (_, Kind::Notification) => has(payload, &["message", "data"]),
        (_, Kind::Request) => message.method() != "ping",
    };
    has_content.then_some(payload)
}

/// The gate replaces these, so no client sees them. A server's may well be a JWT.
fn is_handle(name: &str, depth: usize) -> bool {
    matches!(
        (name, depth),
        ("id", 0) | ("requestState" | "nextCursor" | "progressToken" | "requestId" | "taskId", 1)
    )
}

/// The result says that the arguments were changed, so that no file is silently saved wrong.
fn say_changed(result: Value<'_>, Changed { redacted, dropped }: Changed) -> Edits {
    let what = [
        (redacted, "text that looked like a secret was replaced with [redacted:…]"),
        (dropped, "fields that this tool does not allow were dropped"),
    ];
    let what: Vec<_> = what.into_iter().filter_map(|(did, what)| did.then_some(what)).collect();
    let text = format!(
        "leasegate changed the arguments before the server got them: {}.",
        what.join(", and ")
    );
    let note = format!(r#"{{"type":"text","text":{}}}"#, quote(&text));
    let blocks = result.get("content").into_iter().flat_map(Value::items);
    let blocks: Vec<_> = blocks.map(Value::raw).chain([&*note]).collect();
    let mut edits = Edits::default();
    edits.set(result, "content", &format!("[{}]", blocks.join(",")));
    edits
}
