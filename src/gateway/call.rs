//! A bound request: authorized and forwarded, or answered by the gateway itself.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, Response, StatusCode};
use tokio::time::{Instant, sleep};

use super::{
    Visit,
    bind::BoundTask,
    canonicalize::Draft,
    fault::Fault,
    outlet::{self, Body, Outlet},
    relay::Relay,
    rewrite,
};
use crate::{
    content::Direction,
    lease::{
        Ask, Cause, Checkpoint, Effect, Event, Execution, Flaw, Happening, Job, Lease, Notice,
        Origin, Permitted, Route, Running, Stop, Target, Task, Verdict, WatchKind, Work,
    },
    mcp::{MAX_ID_BYTES, Message, Method, Revision, Touches},
    metrics,
    results::Kept,
    secret::Digest,
    upstream::{Credential, Forwarded, MessageKind, Outgoing, To},
};

/// Most calls are over by then, and cost the watchdog nothing.
const WATCH_AFTER: Duration = Duration::from_millis(100);

const TOO_MANY_TASKS: Fault = Fault::Http(
    StatusCode::TOO_MANY_REQUESTS,
    "this caller has `tasks_per_caller` tasks within their TTL",
);

/// A registered execution, with all that its messages are gated by.
pub(super) struct Call {
    pub(super) visit: Visit,
    pub(super) method: &'static Method,
    pub(super) execution: Running,
    pub(super) route: Route,
    /// The task that it asks about.
    pub(super) task: Option<BoundTask>,
    /// A handle has gone out with which the client could continue it.
    pub(super) continuable: bool,
    /// It resumes a call that still ran, whose earlier reader it has ended.
    pub(super) took_over: bool,
    /// The lease under which it was forwarded.
    pub(super) lease: Option<Lease>,
    pub(super) offers_roots: bool,
    /// Absent if there is nothing to fence.
    pub(super) job: Option<Arc<Job>>,
    /// The task that it became, if it has a job.
    pub(super) created: Option<Box<Task>>,
    /// A shared store's generation when its permit was opened.
    pub(super) generation: Option<Arc<String>>,
    /// What the gateway has of the task that it asks about.
    pub(super) kept: Option<Box<Kept>>,
    /// The token that the gateway showed the server, which must not come back.
    pub(super) credential: Option<http::HeaderValue>,
    /// What the answer linked before it was screened.
    pub(super) links: Vec<String>,
    /// Under which key the answer is cached, and until when.
    pub(super) remember: Option<(Digest, Instant)>,
}

/// Every path of a call ends here, also when the client has hung up.
pub(super) async fn run(visit: Visit, draft: Draft, message: Option<Message>, mut outlet: Outlet) {
    let Draft { method, execution, route, task, mut edits, mut headers, offers_roots } = draft;
    let execution = visit.authority().executions.register(execution);
    if visit.core.has_dropped(&execution) {
        return outlet.fail(&Fault::retry(Forwarded::No));
    }
    let mut call = Call {
        visit,
        method,
        execution,
        route,
        task,
        continuable: false,
        took_over: false,
        lease: None,
        offers_roots,
        job: None,
        created: None,
        generation: None,
        kept: None,
        credential: None,
        links: Vec::new(),
        remember: None,
    };
    let (began, span) = (Instant::now(), call.begin_span(&headers, message.as_ref()).map(Box::new));
    let mut is_late = false;
    let mut outcome = match method.touches {
        Touches::Resource if call.held_uri().is_some() => {
            Box::pin(call.read_held(&mut outlet)).await
        }
        Touches::CallCancel => {
            Box::pin(call.cancel_named_call(message.as_ref())).await.map(|()| outlet.accept())
        }
        Touches::Roots => {
            outlet.accept();
            Ok(())
        }
        Touches::TaskList => Box::pin(call.list_tasks(message.as_ref(), &mut outlet)).await,
        Touches::TaskCancel if call.record().is_some() => {
            Box::pin(call.cancel_task(&mut outlet)).await
        }
        _ => {
            let kind = call.kind(message.is_some());
            let acts = kind != MessageKind::Listen
                && (call.checkpoint(kind) == Checkpoint::SideEffect
                    || call.execution.may_become_task);
            let optional =
                call.optional().and_then(|own| Some((own.deadline?, call.empty_result(own))));
            let (deadline, empty) = optional.unzip();
            outlet.fallback = empty.map(Box::new);
            let forward = async {
                let has_secret = call.execution.request.flaw == Some(Flaw::Secret);
                if let Some(message) =
                    message.as_ref().filter(|_| has_secret && call.task.is_none())
                {
                    return Err(Box::pin(call.refuse_secret(message)).await);
                }
                if let Some(message) =
                    message.as_ref().filter(|_| call.visit.core.screens.classifier.is_some())
                {
                    Box::pin(call.classify(message)).await?;
                }
                if let Some(message) = message.as_ref().filter(|_| call.visit.upstream.has_fences())
                {
                    Box::pin(call.open_job(message, &mut edits, &mut headers)).await?;
                }
                let mut body =
                    message.map(|message| edits.apply(message.root())).unwrap_or_default();
                span.as_ref().and_then(|span| call.pass_span_on(span, &mut headers, &mut body));
                let job = call.job.clone();
                call.forward(Outgoing { kind, headers, body, acts, job }, &mut outlet).await
            };
            // Most calls have none, and so set no timer.
            let late = async {
                match deadline {
                    Some(time) => sleep(time).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                outcome = forward => outcome,
                () = late => {
                    is_late = true;
                    Ok(())
                }
            }
        }
    };
    if let (Err(fault), Some(_)) = (&mut outcome, &call.task) {
        Box::pin(call.quarantine(fault, None)).await;
    }
    if is_late {
        Box::pin(call.give_up(&mut outlet)).await
    } else {
        call.conclude().await
    }
    match outcome {
        // The client should log in again. A write that went out is told as that instead.
        Err(Fault::Refused { forwarded, .. })
            if call.visit.caller.is_withdrawn()
                && (forwarded == Forwarded::No || call.task.is_some())
                && !outlet.is_streaming() =>
        {
            outlet.fail(&call.visit.revoked_challenge());
        }
        Err(fault) => outlet.fail(&fault),
        Ok(()) => {}
    }
    if !call.execution.standing {
        let (durations, upstream) =
            (&call.visit.core.journal.metrics.call_durations, &call.visit.upstream);
        durations
            .get_or_create(&[metrics::upstream(&upstream.name)])
            .observe(began.elapsed().as_secs_f64());
    }
    if let Some(span) = span {
        call.end_span(*span, &outlet);
    }
    if let Some(delivery) = outlet.delivery.take() {
        Box::pin(delivery.run(&call)).await;
    }
}

impl Call {
    pub(super) fn record(&self) -> Option<&Task> {
        self.task.as_ref()?.record.as_deref()
    }

    pub(super) fn to(&self) -> To<'_> {
        To { caller: &self.visit.caller, route: &self.route }
    }

    pub(super) fn revision(&self) -> Revision {
        if self.route.stateless { Revision::Stateless } else { Revision::Sessions }
    }

    /// What its message passes on the way to the server.
    pub(super) fn checkpoint(&self, kind: MessageKind) -> Checkpoint {
        let acts = match self.record() {
            Some(_) => matches!(self.method.touches, Touches::TaskInput | Touches::Input),
            None => self.execution.request.question.access.effect != Effect::Read,
        };
        if acts && kind != MessageKind::Listen {
            Checkpoint::SideEffect
        } else {
            Checkpoint::ProtectedRead
        }
    }

    async fn forward(&mut self, mut outgoing: Outgoing, outlet: &mut Outlet) -> Result<(), Fault> {
        let kind = outgoing.kind;
        if kind == MessageKind::Listen {
            // A stream is resumed with a GET, and its answer needs the id of the POST.
            outlet.id.clone_from(&self.execution.origin.request_id);
            outlet.accepts_events = true;
        }
        if self.execution.request.question.lacks_scope() {
            return Err(Box::pin(self.refuse_for_scope()).await);
        }
        if let Some(flaw) = self.execution.request.terms.path_flaw {
            let ask = Ask::call(&self.execution, self.checkpoint(kind));
            let refusal = Box::pin(self.visit.authority().refuse(ask)).await;
            return Err(Fault::Advised(refusal, rewrite::advice(flaw).into()));
        }
        if self.task.is_none() && !self.visit.destination.is_claimed() {
            Box::pin(self.claim_place()).await?;
        }
        if self.may_have_restarted() {
            Box::pin(self.look_for_restart()).await;
        }
        if let Some(credential) = self.visit.destination.credential()
            && !credential.is_ready(&self.visit.caller)
        {
            Box::pin(self.prepare(credential)).await?;
        }
        let permitted = match self.record() {
            Some(_) => Box::pin(self.authorize_task_call(kind, outlet)).await?,
            None => Some(match self.authorize(kind).await {
                Err(Fault::Refused { refusal, .. }) if refusal.verdict == Verdict::Pending => {
                    Box::pin(self.seek_approval(refusal, &outgoing.body, outlet)).await?;
                    outgoing.job = self.job.clone();
                    Box::pin(self.authorize(kind)).await?
                }
                decided => decided?,
            }),
        };
        let Some(permitted) = permitted else { return Ok(()) };
        // Policy would have refused it a moment ago, so its schema was not fetched.
        if self.execution.request.terms.awaits_schema {
            return Err(Fault::retry(Forwarded::No));
        }
        if kind == MessageKind::Listen {
            self.took_over = self.supersede() && self.task.is_none();
            self.continuable = !self.execution.standing;
            if self.execution.request.terms.permit && self.task.is_none() {
                Box::pin(self.adopt_job()).await.map_err(Fault::after_answer)?;
            }
            if self.continuable && !self.took_over && !self.execution.public {
                let (revocations, notice) =
                    (&self.visit.authority().revocations, Notice::Resumed(self.execution.id));
                // Unheard, the earlier reader ends at its timeout.
                _ = Box::pin(revocations.notify(self.visit.caller.owner, notice)).await;
            }
        }
        self.lease = permitted.lease().cloned();
        self.forget_answers();
        let proof = outgoing.acts.then(|| permitted.proof.clone());
        let own = if self.kept.is_some() { Some(self.kept_answer()?) } else { self.recalled()? };
        let exchange =
            own.unwrap_or_else(|| self.visit.upstream.forward(permitted, self.to(), outgoing));
        let (watch, execution) = (self.watch_kind(), self.execution.shared.clone());
        let watches = self.visit.authority().watches.clone();
        let watched = async {
            sleep(WATCH_AFTER).await;
            let _watching = watch.map(|kind| watches.add_call(&execution, kind));
            std::future::pending().await
        };
        tokio::select! {
            biased;
            never = watched => never,
            outcome = Relay::new(self, kind, exchange, proof, outlet).run() => outcome,
        }
    }

    /// What a client sends to a tool, or in answer to one.
    async fn classify(&self, message: &Message) -> Result<(), Fault> {
        let (visit, request) = (&self.visit, &self.execution.request);
        let access = &request.question.access;
        let carries = matches!(
            self.method.touches,
            Touches::Tool | Touches::Plain | Touches::Prompt | Touches::Input | Touches::TaskInput
        );
        let rule = access.tool().and_then(|tool| self.rule_of(tool));
        let is_wanted =
            carries && request.flaw.is_none() && visit.upstream.settings.screening(rule).classify;
        let Some((classifier, content)) =
            visit.core.screens.classifier.as_ref().zip(message.payload()).filter(|_| is_wanted)
        else {
            return Ok(());
        };
        let Some(flaw) = classifier.flaw(Direction::In, access, content).await else {
            return Ok(());
        };
        let refusal =
            visit.authority().refuse(Ask::message(&self.execution).flawed(Some(flaw))).await;
        Err(Fault::refused(refusal, Forwarded::No))
    }

    /// Its deadline has come, so its client gets the empty answer.
    async fn give_up(&mut self, outlet: &mut Outlet) {
        let is_first = self.execution.stop(Stop::Cancelled(Cause::Expired));
        outlet.fail(&Fault::retry(Forwarded::Unknown));
        self.conclude().await;
        if is_first {
            self.visit
                .authority()
                .note(Event::of(&self.execution, Happening::Cancelled { cause: Cause::Expired }));
            self.visit.upstream.own(self.to()).cancel_call(self.execution.id).await;
        }
    }

    /// A live task's own watch ends the calls about it, and sealed work runs on.
    fn watch_kind(&self) -> Option<WatchKind> {
        let execution = &*self.execution;
        match (execution.task, execution.request.terms.work) {
            _ if execution.public => None,
            _ if execution.standing => Some(WatchKind::Stream),
            (None, Work::Live) => Some(WatchKind::Work),
            (Some(_), Work::Sealed) if self.method.touches == Touches::TaskResult => {
                Some(WatchKind::Wait)
            }
            _ => None,
        }
    }

    async fn refuse_for_scope(&self) -> Fault {
        let (request, checkpoint) = (&self.execution.request, Checkpoint::ProtectedRead);
        let refusal = self.visit.authority().refuse(Ask::call(&self.execution, checkpoint)).await;
        let challenge = self.visit.scope_challenge(&request.question.access.scopes);
        challenge.unwrap_or(Fault::refused(refusal, Forwarded::No))
    }

    /// Gets the server's credential between two decisions: no token is fetched for a caller whom
    /// policy refuses, and the decision that counts comes after the wait.
    async fn prepare(&self, credential: &Arc<Credential>) -> Result<(), Fault> {
        if self.task.is_some() {
            // Its owner gets a task's metadata whatever comes of this.
            _ = credential.prepare(&self.visit.caller).await;
            return Ok(());
        }
        let ask = Ask::message(&self.execution).flawed(self.execution.request.flaw);
        let decided = self.visit.authority().decide(ask).await;
        // A call that awaits approval may yet go ahead.
        if let Some(refusal) = decided.err().filter(|refusal| refusal.verdict != Verdict::Pending) {
            return Err(Fault::refused(refusal, Forwarded::No));
        }
        credential
            .prepare(&self.visit.caller)
            .await
            .map_err(|failure| self.visit.fault(failure, None))
    }

    async fn authorize(&self, kind: MessageKind) -> Result<Permitted, Fault> {
        let (authority, execution) = (self.visit.authority(), &*self.execution);
        let counted = execution.may_become_task && !execution.public && kind != MessageKind::Listen;
        if counted
            && !authority.tasks.has_room(self.visit.caller.owner, &self.visit.upstream.name).await?
        {
            return Err(TOO_MANY_TASKS);
        }
        if self.method.touches == Touches::Input {
            Box::pin(self.authorize_possible_askers()).await?;
        }
        let decided = authority.decide(Ask::call(execution, self.checkpoint(kind))).await;
        let forwarded = if kind == MessageKind::Listen && !execution.standing {
            Forwarded::Yes
        } else {
            Forwarded::No
        };
        decided.map_err(|refusal| Fault::refused(refusal, forwarded))
    }

    /// A request from a program, or on a standing stream, does not say which call it is for. Its
    /// answer may confirm any write that runs in the session.
    async fn authorize_possible_askers(&self) -> Result<(), Fault> {
        let (visit, own) = (&self.visit, &*self.execution);
        if !visit.upstream.is_stdio() && own.request.question.access.target != Target::Upstream {
            return Ok(());
        }
        let writes = visit.authority().executions.of_owner(visit.caller.owner, |other| {
            let access = &other.request.question.access;
            (other.origin.session, &access.upstream) == (own.origin.session, &visit.upstream.name)
                && access.effect != Effect::Read
                && other.origin.request_id.is_some()
                && other.task.is_none()
                && Some(other.id) != own.continues
        });
        for write in writes {
            let access = write.request.question.access.clone();
            let question = visit.authority().question(&visit.caller, access);
            let ask = Ask::message(&write).about(&question).at(Checkpoint::SideEffect);
            let decided = visit.authority().decide(ask).await;
            drop(decided.map_err(|refusal| Fault::refused(refusal, Forwarded::No))?);
        }
        Ok(())
    }

    fn kind(&self, has_message: bool) -> MessageKind {
        let id = self.execution.id;
        match self.method.touches {
            _ if !has_message => MessageKind::Listen,
            Touches::Notice | Touches::Input => MessageKind::Notice,
            Touches::Plain if self.execution.origin.request_id.is_none() => MessageKind::WorkNotice,
            Touches::Session => MessageKind::Initialize(id),
            Touches::TaskResult => MessageKind::Wait(id),
            _ if self.task.is_some() => MessageKind::FollowUp(id),
            _ if self.method.name == "resources/subscribe" => MessageKind::Subscribe(id),
            _ => MessageKind::Call(id),
        }
    }

    /// Ends the earlier reader of the stream that this call resumes. Returns whether it had one.
    fn supersede(&self) -> bool {
        let own = &*self.execution;
        let earlier = |other: &Execution| other.id == own.id && !std::ptr::eq(other, own);
        let readers = self.visit.authority().executions.of_owner(self.visit.caller.owner, earlier);
        readers.iter().filter(|reader| reader.stop(Stop::Superseded)).count() > 0
    }

    /// An owner needs no permission to cancel. The call itself tells the server.
    async fn cancel_named_call(&self, message: Option<&Message>) -> Result<(), Fault> {
        let (Visit { caller, upstream, .. }, authority) = (&self.visit, self.visit.authority());
        let named = message.and_then(Message::params).and_then(|params| params.get("requestId"));
        let Some(id) = named.map(|id| id.raw()) else { return Ok(()) };
        let calls = authority.executions.of_owner(caller.owner, |call| {
            call.origin.session == self.visit.session_id()
                && call.request.question.access.upstream == upstream.name
                && call.origin.has_request_id(id)
                && call.within == self.execution.within
        });
        // Outside a session, the same id may be another client's.
        if self.visit.session.is_some() || (calls.len() == 1 && !caller.is_anonymous()) {
            calls.iter().for_each(|call| _ = call.stop(Stop::Cancelled(Cause::Owner)));
        }
        let elsewhere = calls.is_empty() && !self.execution.public && id.len() <= MAX_ID_BYTES;
        if let Some(session) = self.visit.session_id().filter(|_| elsewhere) {
            let notice = Notice::CancelCall { session, request_id: id.to_owned() };
            authority.revocations.notify(caller.owner, notice).await?;
            if upstream.settings.permits {
                let is_it =
                    |call: &Origin| call.session == Some(session) && call.has_request_id(id);
                authority.permits.cancel(caller.owner, is_it, self.visit.handles_expire()).await?;
            }
        }
        if upstream.has_fences() {
            let elsewhere =
                (elsewhere && self.visit.session.is_some()) || !upstream.settings.nested.is_empty();
            self.visit.core.enforcer.fenced(Some(caller.owner), elsewhere).await?;
        }
        Ok(())
    }
}

impl Visit {
    /// HTTP DELETE. The session's tasks go on, and keep the server's side of it open.
    pub(super) async fn end_session(
        &mut self,
        headers: &HeaderMap,
    ) -> Result<Response<Body>, Fault> {
        let server = self.bind_session(headers)?;
        let (id, until) = self.session.ok_or(Fault::MethodNotAllowed("GET, POST"))?;
        let (authority, upstream) = (self.authority(), &self.upstream);
        // A public upstream keeps no records, so strangers cannot fill them.
        let ended = if self.is_public() {
            Ok(())
        } else {
            authority.revocations.end(id, self.caller.owner, until).await
        };
        let calls = authority
            .executions
            .of_owner(self.caller.owner, |call| call.origin.session == Some(id));
        calls.iter().for_each(|call| _ = call.stop(call.stop_with_session()));
        authority.note(Event::new(
            Happening::SessionEnded,
            id,
            Some(&upstream.name),
            self.caller.identity.names(),
        ));
        let version =
            headers.get(crate::mcp::headers::VERSION).and_then(|v| v.to_str().ok()).map(Into::into);
        let route = Route { destination: self.destination.id, server, version, stateless: false };
        let needed = !self.is_public() && {
            ended?;
            calls.iter().any(|call| call.may_become_task)
                || authority.tasks.use_route(&upstream.name, &upstream.task_route(&route)).await?
        };
        if upstream.has_fences() {
            self.core.enforcer.fenced(Some(self.caller.owner), true).await?;
        }
        if !needed {
            upstream.own(To { caller: &self.caller, route: &route }).close().await;
        }
        Ok(outlet::json(StatusCode::OK, Default::default()))
    }
}
