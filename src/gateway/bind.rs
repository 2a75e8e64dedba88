//! From the gateway's handles to the server's, for their owner only. For anyone else the answer is
//! the one for an id that never existed, and the server is not asked.

use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use uuid::Uuid;

use super::{
    Visit,
    canonicalize::{Draft, Params, strings},
    fault::Fault,
    handles::{Asking, Cursor, Position, PublicTask, Round, Session},
    mirrors,
};
use crate::{
    clock,
    config::Settings,
    lease::{
        Access, Approval, Ask, CanonicalRequest, Cause, Effect, Execution, Flaw, Loss, Question,
        Resource, Route, Stop, Task,
    },
    mcp::{Kind, Message, Method, Revision, Touches, Value, headers, key, quote},
    upstream::Forwarded,
};

const UNKNOWN_EVENT: Fault =
    Fault::Http(StatusCode::BAD_REQUEST, "no stream can be resumed from this Last-Event-ID");
const UNKNOWN_ROUND: Fault = Fault::InvalidParams("Invalid requestState");
pub(super) const UNKNOWN_REQUEST: Fault =
    Fault::Http(StatusCode::BAD_REQUEST, "no request awaits an answer with this id");

/// A task that belongs to the caller.
#[derive(Clone)]
pub(super) struct BoundTask {
    pub(super) handle: String,
    pub(super) server_id: String,
    pub(super) route: Route,
    /// A public upstream keeps none.
    pub(super) record: Option<Box<Task>>,
}

impl From<Task> for BoundTask {
    fn from(task: Task) -> Self {
        let (server_id, route) = (task.record.server_id.clone(), task.record.route.clone());
        Self { handle: task.id.to_string(), server_id, route, record: Some(Box::new(task)) }
    }
}

impl Visit {
    /// A handle that does not bind leaves a receipt, so that an auditor sees who tried.
    pub(super) async fn bind(
        &mut self,
        headers: &HeaderMap,
        message: Option<&Message>,
        draft: &mut Draft,
    ) -> Result<(), Fault> {
        let fault = match self.bind_all(headers, message, draft).await {
            Ok(()) => return Ok(()),
            Err(fault @ Fault::Malformed(_)) => return Err(fault),
            Err(fault) => fault,
        };
        let store_down = matches!(fault, Fault::Refused { .. });
        let flaw = if store_down { Flaw::StoreDown } else { Flaw::UnknownHandle };
        let refusal =
            Box::pin(self.authority().refuse(Ask::message(&draft.execution).flawed(Some(flaw))))
                .await;
        Err(if store_down { Fault::refused(refusal, Forwarded::No) } else { fault })
    }

    /// Returns the server's id of the session, if the request names one.
    pub(super) fn bind_session(&mut self, headers: &HeaderMap) -> Result<Option<String>, Fault> {
        let Some(handle) = mirrors::single(headers, &headers::SESSION)? else { return Ok(None) };
        let opened =
            handle.to_str().ok().and_then(|handle| self.open_dated::<Session>(b"", handle));
        let opened =
            opened.filter(|(_, session)| !self.authority().revocations.has_ended(session.id));
        let (until, session) = opened.ok_or(Fault::UnknownSession)?;
        self.session = Some((session.id, until));
        Ok(session.server)
    }

    /// `None` unless `handle` names a task of this caller, upstream and revision.
    pub(super) async fn task(
        &self,
        handle: &str,
        stateless: bool,
    ) -> Result<Option<BoundTask>, Fault> {
        let task = if self.is_public() {
            let bound = |PublicTask { id, route }| BoundTask {
                handle: handle.into(),
                server_id: id,
                route,
                record: None,
            };
            self.open(b"", handle).map(bound)
        } else {
            let id = handle.parse::<Uuid>().ok().filter(|id| id.to_string() == handle);
            let Some(id) = id else { return Ok(None) };
            self.authority()
                .tasks
                .get(id)
                .await?
                .filter(|task| self.owns(task))
                .map(BoundTask::from)
        };
        Ok(task.filter(|task| task.route.stateless == stateless))
    }

    pub(super) fn owns(&self, task: &Task) -> bool {
        let record = &task.record;
        record.owner == self.caller.owner
            && self.nesting.is_none()
            && record.access.upstream == self.upstream.name
            && (!self.authority().bind.connection || record.origin.session == self.session_id())
    }

    /// The question that started `task`, asked with the caller's present credential.
    pub(super) fn task_question(&self, task: &Task) -> Arc<Question> {
        self.authority().question(&self.caller, task.record.shown())
    }

    async fn bind_all(
        &mut self,
        headers: &HeaderMap,
        message: Option<&Message>,
        draft: &mut Draft,
    ) -> Result<(), Fault> {
        if !draft.route.stateless && draft.method.touches != Touches::Session {
            draft.route.server = self.bind_session(headers)?;
            draft.execution.origin.session = self.session_id();
        }
        // Boxed, so that a plain call does not carry the size of these futures.
        match message {
            None => Box::pin(self.bind_position(headers, draft)).await,
            Some(message) if message.kind == Kind::Answer => {
                Box::pin(self.bind_answer(message, draft)).await
            }
            Some(_) if draft.method.is_notification() => Ok(()),
            Some(message) => {
                let params = Params(message.params());
                if draft.method.touches != Touches::Plain {
                    self.bind_paging_and_rounds(params, draft)?;
                }
                let request = &draft.execution.request;
                if request.terms.approved_until.is_some()
                    || request.question.access.effect == Effect::Publish
                {
                    Box::pin(self.complete_question(&mut draft.execution)).await?;
                }
                let tool = draft.execution.request.question.access.tool();
                if let Some(rule) = self.rule_with_handles(draft.method, tool) {
                    Box::pin(self.check_handles(rule, params.arguments(draft.method)?)).await?;
                }
                let related = params.at(&["_meta", key::RELATED_TASK, "taskId"])?;
                if related.is_some() || draft.method.is_about_task() || draft.execution.standing {
                    Box::pin(self.bind_tasks(params, related, draft)).await?;
                }
                Ok(())
            }
        }
    }

    fn bind_paging_and_rounds(&self, params: Params<'_>, draft: &mut Draft) -> Result<(), Fault> {
        // Some clients begin a list with an empty cursor.
        if let Some(cursor) = params.at(&["cursor"])?.filter(|cursor| cursor.raw() != r#""""#) {
            let opened =
                cursor.as_str().and_then(|text| self.open(draft.method.name.as_bytes(), &text));
            let Cursor(theirs) = opened.ok_or(Fault::InvalidParams("Invalid cursor"))?;
            draft.edits.replace(cursor, theirs);
        }
        let mut roots = Vec::new();
        if let Some(state) = params.at(&["requestState"])? {
            let hash = draft.execution.request.hash;
            let round = state
                .as_str()
                .zip(hash)
                .and_then(|(text, hash)| self.open_dated::<Round>(&hash.0, &text));
            let (until, round) = round.ok_or(UNKNOWN_ROUND)?;
            if let Some(grant) = round.approval {
                let request = &mut draft.execution.request;
                let access = Access {
                    approval: Some(Approval::Granted(grant)),
                    ..request.question.access.clone()
                };
                (request.question, request.terms.approved_until) =
                    (self.authority().question(&self.caller, access), Some(until));
            }
            (draft.execution.continues, draft.execution.since) =
                (Some(round.execution), round.since);
            match (round.state, params.0) {
                (Some(theirs), _) => draft.edits.replace(state, theirs),
                (None, params) => {
                    params.into_iter().for_each(|p| draft.edits.remove(p, "requestState"))
                }
            }
            roots = round.roots;
        }
        self.answer_roots(params, &roots, &mut draft.edits)
    }

    /// With what only the store knows: that an approved round is new, and what a publisher has read.
    async fn complete_question(&self, execution: &mut Execution) -> Result<(), Fault> {
        let (authority, request) = (self.authority(), &mut execution.request);
        if let Some((round, until)) = execution.continues.zip(request.terms.approved_until)
            && (!authority.approvals.take_round(round, until).await?
                || Loss::last(&*authority.store).await? >= Some(clock::time_of(round)))
        {
            return Err(UNKNOWN_ROUND);
        }
        if request.question.access.effect == Effect::Publish && !execution.public {
            request.question = self.with_reads(&request.question.access).await?;
        }
        Ok(())
    }

    /// The question of a publisher, with what its owner has read.
    pub(super) async fn with_reads(&self, access: &Access) -> Result<Arc<Question>, Fault> {
        let (authority, settings) = (self.authority(), &self.core.settings);
        let (owner, time) = (self.caller.owner, settings.content.remember_reads);
        let recently_read = authority.reads.recent(owner, time, || classes(settings)).await?;
        Ok(authority.question(&self.caller, Access { recently_read, ..access.clone() }))
    }

    async fn bind_tasks(
        &self,
        params: Params<'_>,
        related: Option<Value<'_>>,
        draft: &mut Draft,
    ) -> Result<(), Fault> {
        let watched =
            strings(params.at(&["notifications", "taskIds"])?)?.into_iter().map(|(item, _)| item);
        let subject = params.at(&["taskId"])?.filter(|_| draft.method.is_about_task());
        let mut last = None;
        for handle in watched.chain(related).chain(subject) {
            let task =
                self.task(&handle.as_str().unwrap_or_default(), draft.route.stateless).await?;
            let task = last.insert(task.ok_or(Fault::UnknownTask)?);
            draft.edits.replace(handle, quote(&task.server_id));
        }
        if let Some(task) = last.filter(|_| subject.is_some()) {
            if let Some(name) = draft.headers.get_mut(headers::NAME) {
                *name = headers::encode(&task.server_id);
            }
            self.follow(task, draft);
        }
        Ok(())
    }

    /// A resumed stream goes on as the execution that it began as.
    async fn bind_position(&self, headers: &HeaderMap, draft: &mut Draft) -> Result<(), Fault> {
        let Some(handle) = mirrors::single(headers, &headers::LAST_EVENT_ID)? else {
            return Ok(());
        };
        let position = handle.to_str().ok().and_then(|handle| self.open(b"", handle));
        let Position { event, call } = position.ok_or(UNKNOWN_EVENT)?;
        draft.headers.insert(headers::LAST_EVENT_ID, event.try_into().map_err(|_| UNKNOWN_EVENT)?);
        let Some(call) = call else { return Ok(()) };
        let plain = Some(Method::PLAIN).filter(|plain| plain.name == call.method);
        draft.method =
            Method::find(&call.method, Revision::Sessions).or(plain).ok_or(UNKNOWN_EVENT)?;
        let question = self.authority().question(&self.caller, call.access);
        let request = CanonicalRequest {
            hash: call.hash,
            terms: call.terms,
            ..CanonicalRequest::plain(draft.method.name, question)
        };
        let mut execution = Execution::new(request, call.origin, call.since);
        (execution.id, execution.public) = (call.execution, self.is_public());
        execution.may_become_task = call.may_become_task;
        self.inherit_cancel(&execution, call.execution);
        (draft.execution, draft.route) = (execution, call.route);
        if let Some(handle) = call.task {
            self.follow(self.task(&handle, false).await?.ok_or(UNKNOWN_EVENT)?, draft);
        }
        Ok(())
    }

    /// A client's answer is input to the work that asked, and is decided as such.
    async fn bind_answer(&self, answer: &Message, draft: &mut Draft) -> Result<(), Fault> {
        let id = answer.id().ok_or(UNKNOWN_REQUEST)?;
        let asking: Asking =
            id.as_str().and_then(|handle| self.open(b"", &handle)).ok_or(UNKNOWN_REQUEST)?;
        if Params(answer.result()).at(&["roots"])?.is_some() {
            return Err(Fault::shape("a client's roots are not passed on"));
        }
        draft.edits.replace(id, asking.id);
        (draft.execution.continues, draft.route) = (Some(asking.execution), asking.route);
        if let Some(handle) = asking.task {
            let task = self.task(&handle, false).await?.ok_or(UNKNOWN_REQUEST)?;
            answer
                .related_task()
                .inspect(|related| draft.edits.replace(*related, quote(&task.server_id)));
            self.follow(task, draft);
            return Ok(());
        }
        let running = || {
            self.running(asking.execution).map(|running| running.request.question.access.clone())
        };
        let access = asking.access.or_else(running).ok_or(UNKNOWN_REQUEST)?;
        draft.execution.request.question = self.authority().question(&self.caller, access);
        draft.execution.since = asking.since;
        self.inherit_cancel(&draft.execution, asking.execution);
        Ok(())
    }

    /// Makes `draft` a call about `task`, on the task's own route.
    fn follow(&self, task: BoundTask, draft: &mut Draft) {
        if let Some(record) = &task.record {
            let execution = &mut draft.execution;
            // Input is a side effect on the task's resources, sealed copy or not.
            let acts = matches!(draft.method.touches, Touches::TaskInput | Touches::Input);
            let access = if acts { record.record.access.clone() } else { record.record.shown() };
            (execution.task, execution.request.question) =
                (Some(record.id), self.authority().question(&self.caller, access));
            (execution.request.hash, execution.request.terms.work) =
                (record.record.request, record.record.work);
        }
        (draft.route, draft.task) = (task.route.clone(), Some(task));
    }

    pub(super) fn running(&self, id: Uuid) -> Option<Arc<Execution>> {
        let is_it =
            |e: &Execution| e.id == id && e.request.question.access.upstream == self.upstream.name;
        self.authority().executions.of_owner(self.caller.owner, is_it).pop()
    }

    /// A cancelled call is marked as ended before it leaves the register, so one of the two knows.
    fn inherit_cancel(&self, execution: &Execution, from: Uuid) {
        let cause = self.running(from).and_then(|earlier| earlier.cancelled());
        if let Some(cause) =
            cause.or_else(|| self.authority().revocations.has_ended(from).then_some(Cause::Owner))
        {
            execution.stop(Stop::Cancelled(cause));
        }
    }
}

/// Every class that a read can be of.
fn classes(settings: &Settings) -> Vec<String> {
    let rules = settings.upstreams.values().flat_map(|upstream| upstream.rules());
    let named = rules.flat_map(|(_, rule)| &rule.resources).map(|own| own.class.as_str());
    named.chain([Resource::PROMPT, Resource::URI]).map(Into::into).collect()
}
