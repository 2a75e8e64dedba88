//! The rules for content on its way to a client: secrets, projection and the classifier. They come
//! before the decision, which must be the last thing that a message waits for.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    call::Call,
    clean::{AllowedPaths, Marks},
    recall::Recall,
    release::links,
    webhook::Announcer,
};
use crate::{
    config::{FileError, Screening, Secrets, Settings, ToolRule},
    content::{Classifier, Direction, Scanner, Search, project},
    lease::{Access, Changed, Effect, Event, Flaw, Happening, Task},
    mcp::{Edits, Kind, Message, TaskView, Touches, Value, quote},
    results::Kept,
};

/// What a config's content rules and approvals need, made once for each reload.
pub(crate) struct Screens {
    pub(crate) scanner: Scanner,
    pub(super) allowed_paths: Option<AllowedPaths>,
    pub(super) marks: Marks,
    pub(super) classifier: Option<Classifier>,
    pub(super) recall: Recall,
    pub(super) announcer: Option<Announcer>,
    /// Some tool does, so reads are remembered.
    pub(super) publishes: bool,
}

/// A message as it may go on.
#[derive(Default)]
pub(super) struct Screened {
    /// Absent if nothing was changed.
    pub(super) message: Option<Message>,
    /// What the unchanged result linked, which stay its parents.
    pub(super) links: Vec<String>,
}

impl Screens {
    pub(crate) fn new(settings: &Settings) -> Result<Self, FileError> {
        let mut rules = settings.upstreams.values().flat_map(|upstream| upstream.rules());
        Ok(Self {
            scanner: Scanner::of(settings),
            allowed_paths: AllowedPaths::new(settings),
            marks: Marks::new(settings),
            classifier: settings.content.classifier.as_ref().map(Classifier::new).transpose()?,
            recall: Recall::new(),
            announcer: settings.approvals.webhook.as_ref().map(Announcer::new).transpose()?,
            publishes: rules.any(|(_, rule)| rule.effect == Some(Effect::Publish)),
        })
    }
}

impl Call {
    /// Whether [`Self::screen`] could do anything to `message`.
    pub(super) fn must_screen(&self, message: &Message, task: Option<&Task>) -> bool {
        let (screens, settings) = (&self.visit.core.screens, &self.visit.upstream.settings);
        settings.shapes
            || screens.classifier.is_some()
            || !self.changed(task).is_none()
            || screens.scanner.may_hold(message.root().raw(), self.search(settings.strictest))
    }

    /// `task` is the one that the message is about.
    pub(super) async fn screen(
        &self,
        message: &Message,
        task: Option<&Task>,
    ) -> Result<Screened, Flaw> {
        let access =
            task.map_or(&self.execution.request.question.access, |task| &task.record.access);
        self.screen_as(message, access, self.changed(task), |own| self.outcome(own)).await
    }

    /// `outcome` finds the tool's result in a message.
    pub(super) async fn screen_as(
        &self,
        message: &Message,
        access: &Access,
        changed: Changed,
        outcome: impl Fn(&Message) -> Option<Value<'_>>,
    ) -> Result<Screened, Flaw> {
        let (core, settings) = (&self.visit.core, &self.visit.upstream.settings);
        let rule = access.tool().and_then(|name| self.rule_of(name));
        // A program does not say which call a notification is for.
        let is_unclear =
            message.kind != Kind::Answer && (rule.is_none() || self.visit.upstream.is_stdio());
        // So is a table that a reload has removed, while its task ran.
        let is_lost = rule.is_none() && access.tool().is_some();
        let screening =
            if is_unclear || is_lost { settings.strictest } else { settings.screening(rule) };
        // An operator has looked at it. Keys pass under no approval.
        let is_released = self.execution.declassified.load(Relaxed);
        let (nesting, mut own) = (core.settings.limits.nesting, None::<Message>);
        let apply = |edits: Edits, from: &Message| {
            Message::parse(edits.render(from.root()).into(), nesting).or(Err(Flaw::Misshapen))
        };

        if core.screens.scanner.may_hold(message.root().raw(), self.search(screening)) {
            let allowed = core.screens.allowed_paths.as_ref().filter(|_| !is_unclear && !is_lost);
            let is_allowed_file = allowed
                .is_some_and(|own| own.cover(&access.resources, &self.visit.caller.identity));
            let search = Search { only_own: is_allowed_file, ..self.search(screening) };
            let found = core.screens.scanner.scan(message.root(), search, is_handle);
            if found.in_name || (found.has_secret && screening.secrets == Secrets::Block) {
                return Err(Flaw::Secret);
            }
            if !found.changes.is_empty() {
                core.authority.note(Event::of(&self.execution, Happening::Redacted));
                own = Some(apply(found.edits, message)?);
            }
        }
        let now = own.as_ref().unwrap_or(message);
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
                own = Some(apply(edits, now)?);
            }
        }
        let now = own.as_ref().unwrap_or(message);
        if let Some(classifier) =
            core.screens.classifier.as_ref().filter(|_| screening.classify && !is_released)
            && let Some(content) = self.content(now)
            && let Some(flaw) = classifier.flaw(Direction::Out, access, content).await
        {
            return Err(flaw);
        }
        if let Some(result) = outcome(now).filter(|result| result.is_object() && !changed.is_none())
        {
            own = Some(apply(say_changed(result, changed), now)?);
        }
        let links =
            own.as_ref().and(outcome(message).or(message.result())).map(links).unwrap_or_default();
        Ok(Screened { message: own, links })
    }

    /// `answer` as it may be stored. Nobody would know this call's token for a secret later.
    pub(super) fn to_keep(&self, answer: &Message) -> Kept {
        let (core, request) = (&self.visit.core, &self.execution.request);
        let screening = self
            .visit
            .upstream
            .settings
            .screening(request.question.access.tool().and_then(|own| self.rule_of(own)));
        let search = Search { redact: Default::default(), ..self.search(screening) };
        let clean = search.token.and_then(|_| {
            let text = core
                .screens
                .scanner
                .scan(answer.root(), search, is_handle)
                .edits
                .render(answer.root());
            Message::parse(text.into(), core.settings.limits.nesting).ok()
        });
        Kept { changed: request.terms.changed, ..Kept::of_call(clean.as_ref().unwrap_or(answer)) }
    }

    fn search(&self, screening: Screening) -> Search<'_> {
        let token =
            self.credential.as_ref().and_then(|value| value.to_str().ok()?.rsplit(' ').next());
        Search {
            secrets: screening.secrets != Secrets::Off,
            redact: screening.redact,
            token: token.filter(|own| own.len() >= 8),
            author: Some(&self.visit.upstream.name),
            ..Search::default()
        }
    }

    pub(super) fn rule_of(&self, tool: &str) -> Option<&ToolRule> {
        self.visit.rule(self.method, tool)
    }

    fn changed(&self, task: Option<&Task>) -> Changed {
        task.map_or(self.execution.request.terms.changed, |task| task.record.changed)
    }

    /// A tool's result, wherever `message` carries it.
    fn outcome<'a>(&self, message: &'a Message) -> Option<Value<'a>> {
        let task = TaskView::notified(message).or_else(|| TaskView::announced(message));
        let result = match (task, self.method.touches) {
            (_, Touches::Plain) => None,
            (_, Touches::TaskResult) if message.kind == Kind::Answer => message.result(),
            (Some(task), _) => task.get("result"),
            (None, Touches::TaskStatus | Touches::TaskInput) => message.result()?.get("result"),
            (None, Touches::Tool) => message.result().filter(|own| !asks_for_input(*own)),
            (None, _) => None,
        };
        result.filter(|result| !result.is_null())
    }

    /// What the classifier is shown. Lists, handshakes and a bare status have no content.
    fn content<'a>(&self, message: &'a Message) -> Option<Value<'a>> {
        use Touches::*;
        let payload =
            message.payload().filter(|own| !own.is_null()).or(message.root().get("error"))?;
        let has =
            |object: Value<'_>, keys: &[&str]| keys.iter().any(|key| object.get(key).is_some());
        let is_status = self.method.touches == TaskStatus && message.result().is_some();
        let task = TaskView::notified(message)
            .or_else(|| TaskView::announced(message))
            .or(is_status.then_some(payload));
        let has_content = match (task, message.kind) {
            (Some(task), _)
                if self.method.touches != TaskResult || message.kind != Kind::Answer =>
            {
                has(task, &["result", "error", "inputRequests", "statusMessage"])
            }
            (_, Kind::Answer) => matches!(
                self.method.touches,
                Tool | Plain | Resource | Prompt | Completion | TaskResult | TaskStatus
            ),
            (_, Kind::Notification) => has(payload, &["message", "data"]),
            (_, Kind::Request) => message.method() != "ping",
        };
        has_content.then_some(payload)
    }
}

/// A round of input, and nothing besides.
pub(super) fn asks_for_input(result: Value<'_>) -> bool {
    let has_output = result.get("structuredContent").is_some()
        || result.get("content").is_some_and(|own| own.items().next().is_some());
    result.text("resultType").as_deref() == Some("input_required") && !has_output
}

/// The gate replaces these, so no client sees them. A server's may well be a JWT.
fn is_handle(name: &str, depth: usize) -> bool {
    matches!(
        (name, depth),
        ("id", 0) | ("requestState" | "nextCursor" | "progressToken" | "requestId" | "taskId", 1)
    )
}

/// So that no file is silently saved wrong.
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
    let blocks: Vec<_> = result
        .get("content")
        .into_iter()
        .flat_map(Value::items)
        .map(Value::raw)
        .chain([&*note])
        .collect();
    let mut edits = Edits::default();
    edits.set(result, "content", &format!("[{}]", blocks.join(",")));
    edits
}
