//! The part of the gate for messages that carry a task: its creation, status and result.

use std::{pin::pin, time::Duration};

use futures_util::future::OptionFuture;
use tokio::time::{Instant, timeout_at};

use super::{
    bind::BoundTask,
    call::Call,
    fault::Fault,
    handles::PublicTask,
    release::{Gated, links},
    released::Grounds,
    roots,
};
use crate::{
    clock::{self, UnixMs},
    enforce::Probe,
    lease::{
        Access, Ask, Cause, Checkpoint, Due, Execution, Flaw, Observed, Proof, Refusal, Status,
        Task, TaskRecord, Verdict, Work,
    },
    mcp::{Edits, Message, TaskView, Touches, Value, code, quote, task_metadata},
    upstream::{Failure, Forwarded, MessageKind, To},
};

/// How long a message about an unknown task waits for a creation that is under way.
const CREATION_WAIT: Duration = Duration::from_secs(5);

impl Call {
    /// Records the task that `answer` announces, durably, before its id goes out. If authority
    /// ended meanwhile, it is recorded as cancelled and the server is told.
    pub(super) async fn record_task(
        &self,
        answer: &Message,
        kind: MessageKind,
    ) -> Result<BoundTask, Fault> {
        let view = TaskView::announced(answer).and_then(TaskView::of);
        let view = view.ok_or(Fault::Upstream { failure: Failure::UNREADABLE, receipt: None })?;
        let (visit, execution, seen) = (&self.visit, &*self.execution, view.observed());
        let (authority, barred) = (visit.authority(), execution.request.terms.barred);
        let flawed = |flaw| Ask::message(execution).flawed(Some(flaw));
        let task = if execution.public {
            self.public_task(&view.server_id())?
        } else {
            let cause = execution.cancelled().or(barred.then_some(Cause::Barred));
            let (record, callers) =
                (self.new_record(view, &seen, kind), &visit.core.enforcer.callers);
            // The record has no token, without which a restart could not ask the issuer.
            let needs_token = record.work == Work::Live && visit.caller.token.is_some();
            let token = OptionFuture::from(needs_token.then(|| callers.save(visit.caller.owner)));
            let insert = authority.tasks.insert(execution.id, record, &seen, cause);
            let Ok(task) = tokio::join!(insert, token).0 else {
                _ = visit.upstream.own(self.to()).cancel_task(&view.server_id()).await;
                return Err(Fault::refused(
                    authority.refuse(flawed(Flaw::StoreDown)).await,
                    Forwarded::Yes,
                ));
            };
            task.into()
        };
        let ttl = || clock::after(seen.ttl.unwrap_or(visit.core.settings.limits.task_ttl));
        visit.upstream.hold(
            &self.route,
            &task.server_id,
            task.record.as_deref().map_or_else(ttl, |t| t.state.expires_at),
        );
        // After the insert, so that a revocation either finds the record or is found here.
        let ask = Ask::message(execution)
            .on(task.record.as_deref())
            .flawed(barred.then_some(Flaw::BarredFromBackground));
        let Err(refusal) = authority.decide(ask).await else {
            if let Some(live) = task.record.as_deref().filter(|record| record.runs_live()) {
                authority.watches.add_task(
                    execution.request.question.clone(),
                    live.id,
                    Due::first(),
                );
                visit.core.enforcer.callers.follow(visit.caller.owner);
            }
            task.record.as_deref().inspect(|record| visit.core.enforcer.follow(record));
            return Ok(task);
        };
        let cause =
            if refusal.verdict == Verdict::Retry { Cause::Undecided } else { Cause::Denied };
        match task.record {
            Some(mut record) => {
                visit.core.enforcer.abort(&mut record, execution.cancelled().unwrap_or(cause)).await
            }
            None => _ = visit.upstream.own(self.to()).cancel_task(&task.server_id).await,
        }
        Err(Fault::refused(refusal, Forwarded::Yes))
    }

    pub(super) async fn release_creation(
        &self,
        answer: &Message,
        mut task: BoundTask,
        edits: &mut Edits,
    ) -> Result<Grounds, Fault> {
        let view = TaskView::announced(answer).and_then(TaskView::of).ok_or(Fault::UnknownTask)?;
        answer.related_task().inspect(|id| edits.replace(*id, quote(&task.handle)));
        let record = match (self.show(view, &mut task, edits).await?, &task.record) {
            (Ok(proof), _) => return Ok(Grounds::Decided(proof)),
            (Err(refusal), None) => return Err(Fault::refused(refusal, Forwarded::Yes)),
            (Err(_), Some(record)) => record,
        };
        let mut metadata = task_metadata(record, Status::Working, self.revision());
        if let Some(object) =
            metadata.as_object_mut().filter(|_| view.object.get("resultType").is_some())
        {
            object.insert("resultType".into(), "task".into());
        }
        edits.replace(view.object, metadata.to_string());
        Ok(Grounds::Metadata)
    }

    /// The answer to `tasks/get`, `tasks/result`, `tasks/update`, or a public `tasks/cancel`.
    pub(super) async fn release_task_answer(
        &mut self,
        answer: &Message,
        edits: &mut Edits,
    ) -> Result<Grounds, Fault> {
        self.refresh_task().await?;
        let touches = self.method.touches;
        let result = answer.result().filter(|result| !result.is_null());
        if answer.error_code() == Some(code::INVALID_PARAMS) && touches == Touches::TaskStatus {
            return match self.record().is_some_and(Task::is_cancelled) {
                true => Err(Fault::retry(Forwarded::Yes)),
                false => Err(Fault::UnknownTask),
            };
        }
        let view = result.filter(|_| touches != Touches::TaskResult).and_then(TaskView::of);
        let grounds = match view {
            Some(view) => self.release_status(view, edits).await?,
            None if touches == Touches::TaskStatus && result.is_some() => {
                return Err(Fault::Upstream { failure: Failure::UNREADABLE, receipt: None });
            }
            None => Grounds::Decided(self.release_outcome(result).await?),
        };
        let Some(task) = &self.task else { return Ok(grounds) };
        answer.related_task().inspect(|id| edits.replace(*id, quote(&task.handle)));
        if let Some(text) = answer.root().at(&["error", "message"]) {
            let words = text.as_str().unwrap_or_default();
            let words = words
                .split(' ')
                .map(|word| if word == task.server_id { &task.handle } else { word });
            edits.replace(text, quote(&words.collect::<Vec<_>>().join(" ")));
        }
        Ok(grounds)
    }

    pub(super) async fn release_task_notice(
        &self,
        message: &Message,
        view: TaskView<'_>,
        task: &mut BoundTask,
        mut edits: Edits,
    ) -> Result<Gated, Fault> {
        let seen = view.observed().status;
        let grounds = match (self.show(view, task, &mut edits).await?, &task.record) {
            (Ok(proof), _) => Grounds::Decided(proof),
            // In the stateless revision it would not be valid without what was refused.
            (Err(_), Some(record))
                if !self.route.stateless && self.execution.cancelled().is_none() =>
            {
                let metadata = task_metadata(record, seen, self.revision());
                edits.replace(view.object, metadata.to_string());
                Grounds::Metadata
            }
            (Err(_), _) => return Ok(Gated::Withheld),
        };
        Ok(Gated::Shown(edits.apply(message.root()), grounds))
    }

    /// The caller's task with this id on the server. With `wait`, a creation under way may finish.
    pub(super) async fn find_task(
        &self,
        server_id: &str,
        seen: Option<&Observed>,
        wait: bool,
    ) -> Result<Option<BoundTask>, Fault> {
        if self.execution.public {
            return self.public_task(server_id).map(Some);
        }
        let (visit, deadline) = (&self.visit, Instant::now() + CREATION_WAIT);
        let (authority, upstream) = (visit.authority(), &visit.upstream.name);
        let creates = |other: &Execution| {
            other.may_become_task
                && other.id != self.execution.id
                && other.request.question.access.upstream == *upstream
        };
        loop {
            // In this order, a creation that ends at any point in between is not missed.
            let settled = pin!(authority.executions.settled.notified());
            let pending =
                wait && !authority.executions.of_owner(visit.caller.owner, creates).is_empty();
            let task = authority.tasks.by_server_id(upstream, &self.route, server_id).await?;
            let task =
                task.filter(|task| visit.owns(task) && seen.is_none_or(|seen| task.is(seen)));
            if task.is_some() || !pending {
                return Ok(task.map(BoundTask::from));
            }
            tokio::select! {
                _ = self.execution.stopped() => return Ok(None),
                late = timeout_at(deadline, settled) => if late.is_err() { return Ok(None) },
            }
        }
    }

    async fn release_status(
        &mut self,
        view: TaskView<'_>,
        edits: &mut Edits,
    ) -> Result<Grounds, Fault> {
        let mut task = self.task.take().ok_or(Fault::UnknownTask)?;
        let shown = match view.server_id() == task.server_id {
            true => self.show(view, &mut task, edits).await,
            false => Err(Fault::UnknownTask),
        };
        self.task = Some(task);
        let refusal = match shown? {
            Ok(proof) => return Ok(Grounds::Decided(proof)),
            Err(refusal) => refusal,
        };
        let seen = if refusal.verdict == Verdict::Cancel {
            Status::Cancelled
        } else {
            view.observed().status
        };
        if self.must_carry_outcome(seen)
            || (seen == Status::Cancelled && !self.record().is_some_and(Task::is_cancelled))
        {
            return Err(self.withheld(refusal, seen, Forwarded::Yes));
        }
        edits.replace(view.object, self.status_result(seen).to_string());
        Ok(Grounds::Metadata)
    }

    /// A task's result or error, or the bare acknowledgement of its input.
    async fn release_outcome(&mut self, result: Option<Value<'_>>) -> Result<Proof, Fault> {
        let is_result = self.method.touches == Touches::TaskResult;
        let mut seen = Status::Working;
        if is_result && self.record().is_some_and(|task| !task.is_cancelled()) {
            match self.probe().await? {
                Probe::Found(status) => seen = status,
                // The pin held when the request went out, and no other task has the id.
                Probe::Gone => {}
                Probe::Reissued => return Err(Fault::UnknownTask),
                Probe::Failed(_) => return Err(Fault::retry(Forwarded::Yes)),
            }
        }
        let mut task = self.task.take().ok_or(Fault::UnknownTask)?;
        let decided =
            self.decide_on(&mut task, is_result || result.is_none(), is_result, result).await;
        self.task = Some(task);
        decided?.map_err(|refusal| self.withheld(refusal, seen, Forwarded::Yes))
    }

    /// Takes in what the server says of a task, and decides whether it may be shown whole.
    async fn show(
        &self,
        view: TaskView<'_>,
        task: &mut BoundTask,
        edits: &mut Edits,
    ) -> Result<Result<Proof, Refusal>, Fault> {
        edits.replace(view.id, quote(&task.handle));
        if let Some(record) = &mut task.record {
            let expires_at = record.state.expires_at;
            if !self.visit.core.enforcer.observe(record, &view.observed()).await? {
                return Err(Fault::UnknownTask);
            }
            if record.state.expires_at > expires_at {
                self.visit.upstream.hold(&task.route, &task.server_id, record.state.expires_at);
            }
        }
        // First, since the server may be slow to take the answer.
        let roots = match self.offers_roots {
            true => Vec::new(),
            false => roots::withhold_requests(view.object, &mut Edits::default()),
        };
        if !roots.is_empty() {
            self.answer_task_roots(task, roots).await;
        }
        let result = view.object.get("result");
        let decided = self.decide_on(task, view.discloses(), view.has_outcome(), result).await?;
        if decided.is_ok() && !self.offers_roots {
            roots::withhold_requests(view.object, edits);
        }
        Ok(decided)
    }

    /// Like any input to a task, this is a side effect. If it is refused, the task goes on waiting.
    async fn answer_task_roots(&self, task: &BoundTask, keys: Vec<String>) {
        let Ok(proof) = self.decide_input(task).await else { return };
        let (visit, to) = (&self.visit, To { caller: &self.visit.caller, route: &task.route });
        let holds = || visit.authority().still_holds(&self.execution, &proof);
        visit
            .upstream
            .own(to)
            .tell_task_roots(&task.server_id, &visit.destination.roots, keys, holds)
            .await;
    }

    /// May the gateway answer a request of `task` in its client's place?
    pub(super) async fn decide_input(&self, task: &BoundTask) -> Result<Proof, Refusal> {
        let record = task.record.as_deref();
        let question = record.map(|record| self.visit.task_question(record));
        let ask = Ask::message(&self.execution).on(record).at(Checkpoint::SideEffect);
        let ask = question.as_ref().map_or(ask, |question| ask.about(question));
        Ok(self.visit.authority().decide(ask).await?.proof)
    }

    async fn decide_on(
        &self,
        task: &mut BoundTask,
        discloses: bool,
        is_outcome: bool,
        result: Option<Value<'_>>,
    ) -> Result<Result<Proof, Refusal>, Fault> {
        let authority = self.visit.authority();
        if let Some(record) = &task.record {
            self.visit.core.enforcer.await_keeping(record).await;
        }
        let (question, flaw) = match &mut task.record {
            Some(record) if discloses && !record.is_cancelled() => {
                let found = [result.map(links).unwrap_or_default(), self.links.clone()].concat();
                let links = authority.tasks.link(record, &found).await?;
                self.note_read(&Access { links: links.clone(), ..record.record.access.clone() })
                    .await?;
                self.with_links(&record.record.shown(), links)
            }
            Some(record) => (self.visit.task_question(record), None),
            None => (self.execution.request.question.clone(), None),
        };
        let checkpoint = if discloses { Checkpoint::Disclosure } else { Checkpoint::ProtectedRead };
        let ask = Ask::message(&self.execution).about(&question).on(task.record.as_deref());
        let ask = ask.at(checkpoint).flawed(flaw).result(is_outcome);
        let decided = self.decide_with_parents(ask).await?;
        if decided.is_ok() && is_outcome {
            if let Some((record, result)) = task.record.as_deref().zip(result)
                && let Some(rule) =
                    self.visit.rule_with_handles(self.method, record.record.access.tool())
            {
                self.visit.record_handles(rule, record.id, result).await?;
            }
            // Any other task's process is let go when its result is kept.
            if task.record.is_none() {
                self.visit.upstream.release(&task.route, &task.server_id);
            }
        }
        Ok(decided)
    }

    /// The same task always gets the same handle, so it has no expiry of its own.
    fn public_task(&self, server_id: &str) -> Result<BoundTask, Fault> {
        let task = PublicTask { id: server_id.to_owned(), route: self.route.clone() };
        let handle = self.visit.seal_until(UnixMs::MAX, b"", &task)?;
        Ok(BoundTask { handle, server_id: task.id, route: task.route, record: None })
    }

    fn new_record(&self, view: TaskView<'_>, seen: &Observed, kind: MessageKind) -> TaskRecord {
        let (request, lease, now) = (&self.execution.request, self.lease.as_ref(), clock::now());
        TaskRecord {
            owner: self.visit.caller.owner,
            caller: self.visit.caller.identity.clone(),
            access: request.question.access.clone(),
            work: request.terms.work,
            permit: request.terms.permit,
            sealed_copy: request.terms.sealed_copy,
            changed: request.terms.changed,
            request: request.hash,
            policy: lease.map(|lease| lease.revision.hash),
            basis: lease.map(|lease| lease.basis.clone()).unwrap_or_default(),
            lease_issued_at: lease.map_or(now, |lease| lease.issued_at),
            lease_valid_until: lease
                .map_or(now, |lease| lease.issued_at + clock::millis(lease.length)),
            origin: self.execution.origin.clone(),
            route: self.route.clone(),
            replica: self.visit.authority().store.shared().map(|shared| shared.replica().into()),
            server_id: view.server_id().into(),
            pin: seen.created_at.clone(),
            // A replayed answer must not give an expired task a second life.
            created_at: if kind == MessageKind::Listen {
                clock::time_of(self.execution.id)
            } else {
                now
            },
            poll_ms: seen.poll_ms,
        }
    }
}
