//! Turns the gateway's handles into the server's, for their owner only.
//!
//! For anyone else the answer is the one for an id that never existed, and the server is not asked.

use http::{HeaderMap, StatusCode};
use uuid::Uuid;

use super::{
    adapter::{Next, Outcome},
    canonicalize::Reading,
    learn_schema::Learned,
    route::Routed,
};
use crate::{
    clock,
    gateway::{
        context::RequestContext,
        fault::Fault,
        handles::{
            encrypted::{Asking, Cursor, Handle, Position, Round},
            session, tool,
        },
        request::{
            mirrors,
            params::{Params, strings},
            roots,
        },
        tasks::bound::BoundTask,
    },
    lease::{
        Access, Approval, Ask, CanonicalRequest, Cause, Effect, Execution, Flaw, Loss, Route, Stop,
    },
    mcp::{Kind, Message, Method, Revision, Touches, Value, headers, key, quote},
};

const UNKNOWN_EVENT: Fault =
    Fault::Http(StatusCode::BAD_REQUEST, "no stream can be resumed from this Last-Event-ID");
const UNKNOWN_ROUND: Fault = Fault::InvalidParams("Invalid requestState");

/// A request whose handles all belong to its caller.
pub(super) struct Bound {
    pub(super) request: Box<Routed>,
    pub(super) reading: Box<Reading>,
    /// The request is about this task.
    pub(super) task: Option<Box<BoundTask>>,
    pub(super) calls_unlisted: bool,
}

/// Binds the handles of one request, after its session.
struct Binder<'a> {
    context: &'a RequestContext,
    reading: &'a mut Reading,
    task: Option<Box<BoundTask>>,
}

pub(super) async fn bind(learned: Learned, next: Next<Bound, ()>) -> Outcome {
    let Learned { mut request, mut reading, calls_unlisted } = learned;
    let task = match bind_all(&mut request, &mut reading).await {
        Ok(task) => task,
        Err(fault) => return Err(Box::pin(refuse(&request.context, &reading, fault)).await),
    };
    next.run(Bound { request, reading, task, calls_unlisted }).await
}

async fn bind_all(
    request: &mut Routed,
    reading: &mut Reading,
) -> Result<Option<Box<BoundTask>>, Fault> {
    if reading.revision == Revision::Sessions
        && reading.method.touches != Touches::Session
        && let Some(session) = session::find(&request.context, &request.headers)?
    {
        request.context.session = Some((session.id, session.until));
        reading.execution.origin.session = Some(session.id);
        reading.route.server = session.server;
    }
    let is_notification = reading.method.is_notification();
    let mut binder = Binder { context: &request.context, reading, task: None };
    // The rare cases are boxed, so that a plain call does not carry the size of their futures.
    match &request.message {
        None => Box::pin(binder.position(&request.headers)).await?,
        Some(message) if message.kind == Kind::Answer => Box::pin(binder.answer(message)).await?,
        Some(_) if is_notification => {}
        Some(message) => binder.request(Params(message.params())).await?,
    }
    Ok(binder.task)
}

/// A handle that does not bind leaves a receipt, so that an auditor sees who tried.
async fn refuse(context: &RequestContext, reading: &Reading, fault: Fault) -> Fault {
    let flaw = match fault {
        Fault::Malformed(_) => return fault,
        Fault::Refused { .. } => Flaw::StoreDown,
        _ => Flaw::UnknownHandle,
    };
    let ask = Ask::message(&reading.execution).flawed(Some(flaw));
    let refusal = context.authority().refuse(ask).await;
    if flaw == Flaw::StoreDown { Fault::unsent(refusal) } else { fault }
}

impl Binder<'_> {
    async fn request(&mut self, params: Params<'_>) -> Outcome {
        let (context, method) = (self.context, self.reading.method);
        if method.touches != Touches::Plain {
            self.cursor(params)?;
            let withheld = self.round(params)?;
            roots::answer(&context.destination.roots, params, &withheld, &mut self.reading.edits)?;
        }
        let request = &self.reading.execution.request;
        if request.terms.approved_until.is_some()
            || request.question.access.effect == Effect::Publish
        {
            Box::pin(self.complete_question()).await?;
        }
        let tool = self.reading.execution.request.question.access.tool_or_prompt();
        if let Some(rule) = tool::rule(context, method, tool) {
            Box::pin(tool::check(context, rule, params.arguments(method)?)).await?;
        }
        let related = params.at(&["_meta", key::RELATED_TASK, "taskId"])?;
        if related.is_some() || method.is_about_task() || self.reading.execution.standing {
            Box::pin(self.tasks(params, related)).await?;
        }
        Ok(())
    }

    fn cursor(&mut self, params: Params<'_>) -> Outcome {
        // Some clients begin a list with an empty cursor.
        if let Some(cursor) = params.at(&["cursor"])?.filter(|cursor| cursor.raw() != r#""""#) {
            let scope = self.reading.method.name.as_bytes();
            let opened = cursor.as_str().and_then(|text| Cursor::open(self.context, scope, &text));
            let Cursor(theirs) = opened.ok_or(Fault::InvalidParams("Invalid cursor"))?;
            self.reading.edits.replace(cursor, theirs);
        }
        Ok(())
    }

    /// Returns the keys of the earlier round's requests for roots, which the client never saw.
    fn round(&mut self, params: Params<'_>) -> Result<Vec<String>, Fault> {
        let (Some(object), Some(state)) = (params.0, params.at(&["requestState"])?) else {
            return Ok(Vec::new());
        };
        let Reading { execution, edits, .. } = self.reading;
        let (text, hash) = state.as_str().zip(execution.request.hash).ok_or(UNKNOWN_ROUND)?;
        let (until, round) =
            Round::open_dated(self.context, &hash.0, &text).ok_or(UNKNOWN_ROUND)?;
        if let Some(grant) = round.approval {
            let request = &mut execution.request;
            let approval = Some(Approval::Granted(grant));
            request.question =
                self.context.question(Access { approval, ..request.question.access.clone() });
            request.terms.approved_until = Some(until);
        }
        execution.continues = Some(round.execution);
        execution.since = round.since;
        match round.state {
            Some(theirs) => edits.replace(state, theirs),
            None => edits.remove(object, "requestState"),
        }
        Ok(round.roots)
    }

    /// Only the store knows whether an approved round is new, and what a publisher has read.
    async fn complete_question(&mut self) -> Outcome {
        let (authority, execution) = (self.context.authority(), &mut self.reading.execution);
        let request = &mut execution.request;
        if let Some((round, until)) = execution.continues.zip(request.terms.approved_until)
            && (!authority.approvals.take_round(round, until).await?
                || Loss::last(&*authority.store).await? >= Some(clock::time_of(round)))
        {
            return Err(UNKNOWN_ROUND);
        }
        if request.question.access.effect == Effect::Publish && !execution.public {
            request.question = self.context.question_with_reads(&request.question.access).await?;
        }
        Ok(())
    }

    async fn tasks(&mut self, params: Params<'_>, related: Option<Value<'_>>) -> Outcome {
        let watched = strings(params.at(&["notifications", "taskIds"])?)?;
        let named = params.at(&["taskId"])?;
        let subject = if self.reading.method.is_about_task() { named } else { None };
        let mut last = None;
        for handle in watched.into_iter().map(|(item, _)| item).chain(related).chain(subject) {
            let text = handle.as_str().unwrap_or_default();
            let task = BoundTask::find(self.context, &text, self.reading.route.stateless).await?;
            // Only the subject's route is followed, and elsewhere an id may be another task's.
            let fits = |task: &BoundTask| {
                subject.is_some()
                    || task.record.is_none()
                    || task.route.is_to_part_of(&self.reading.route)
            };
            let task = last.insert(task.filter(fits).ok_or(Fault::UnknownTask)?);
            self.reading.edits.replace(handle, quote(&task.server_id));
        }
        if let (Some(task), Some(_)) = (last, subject) {
            if let Some(name) = self.reading.headers.get_mut(headers::NAME) {
                *name = headers::encode(&task.server_id);
            }
            self.follow(task);
        }
        Ok(())
    }

    /// A resumed stream goes on as the execution that it began as.
    async fn position(&mut self, given: &HeaderMap) -> Outcome {
        let context = self.context;
        let handle = mirrors::single(given, &headers::LAST_EVENT_ID)?;
        let Some(handle) = handle.filter(|own| !own.is_empty()) else { return Ok(()) };
        let position = handle.to_str().ok().and_then(|handle| Position::open(context, b"", handle));
        let Position { event, call } = position.ok_or(UNKNOWN_EVENT)?;
        let event = event.try_into().map_err(|_| UNKNOWN_EVENT)?;
        self.reading.headers.insert(headers::LAST_EVENT_ID, event);
        let Some(call) = call else { return Ok(()) };
        let plain = (call.method == Method::PLAIN.name).then_some(Method::PLAIN);
        let method = Method::find(&call.method, Revision::Sessions).or(plain);
        self.reading.method = method.ok_or(UNKNOWN_EVENT)?;
        let request = CanonicalRequest {
            hash: call.hash,
            terms: call.terms,
            ..CanonicalRequest::plain(self.reading.method.name, context.question(call.access))
        };
        let mut execution = Execution::new(request, call.origin, call.since);
        execution.mark_resumed();
        execution.id = call.execution;
        execution.public = context.is_public();
        execution.may_become_task = call.may_become_task;
        self.reading.execution = execution;
        self.take_route(call.route);
        self.inherit_cancel(call.execution);
        if let Some(handle) = call.task {
            self.follow(BoundTask::find(context, &handle, false).await?.ok_or(UNKNOWN_EVENT)?);
        }
        Ok(())
    }

    /// A client's answer is input to the work that asked, and is decided as such.
    async fn answer(&mut self, answer: &Message) -> Outcome {
        let context = self.context;
        let id = answer.id().ok_or(Fault::UNKNOWN_REQUEST)?;
        let asking = id.as_str().and_then(|handle| Asking::open(context, b"", &handle));
        let asking = asking.ok_or(Fault::UNKNOWN_REQUEST)?;
        if Params(answer.result()).at(&["roots"])?.is_some() {
            return Err(Fault::shape("the gateway does not forward a client's roots"));
        }
        self.reading.edits.replace(id, asking.id);
        self.reading.execution.continues = Some(asking.execution);
        self.take_route(asking.route);
        if let Some(handle) = asking.task {
            let task = BoundTask::find(context, &handle, false).await?;
            let task = task.ok_or(Fault::UNKNOWN_REQUEST)?;
            if let Some(related) = answer.related_task() {
                self.reading.edits.replace(related, quote(&task.server_id));
            }
            self.follow(task);
            return Ok(());
        }
        let running = || Some(context.running(asking.execution)?.request.question.access.clone());
        let access = asking.access.or_else(running).ok_or(Fault::UNKNOWN_REQUEST)?;
        self.reading.execution.request.question = context.question(access);
        self.reading.execution.since = asking.since;
        self.inherit_cancel(asking.execution);
        Ok(())
    }

    /// A route from a handle has no passed headers, so the request keeps its own.
    fn take_route(&mut self, route: Route) {
        self.reading.route = Route { headers: self.context.passed_headers().to_vec(), ..route };
    }

    /// Makes the request one about `task`, on the task's own route.
    fn follow(&mut self, task: BoundTask) {
        if let Some(stored) = &task.record {
            let (execution, record) = (&mut self.reading.execution, &stored.record);
            // Input is a side effect on the task's resources, even if it works on a sealed copy.
            let acts = matches!(self.reading.method.touches, Touches::TaskInput | Touches::Input);
            let access = if acts { record.access.clone() } else { record.shown() };
            execution.task = Some(stored.id);
            execution.request.question = self.context.question(access);
            execution.request.hash = record.request;
            execution.request.terms.work = record.work;
            self.reading.route = task.route.clone();
        } else {
            self.take_route(task.route.clone());
        }
        self.task = Some(Box::new(task));
    }

    /// A cancelled call is marked as ended before it leaves the register, so one of the two knows.
    fn inherit_cancel(&self, from: Uuid) {
        let context = self.context;
        let running = context.running(from).and_then(|earlier| earlier.cancelled());
        let ended = || context.authority().revocations.has_ended(from).then_some(Cause::Owner);
        if let Some(cause) = running.or_else(ended) {
            self.reading.execution.stop(Stop::Cancelled(cause));
        }
    }
}
