//! The gate that every message passes on its way to a client: decide, then bind its new handles.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use uuid::Uuid;

use super::{
    bind::BoundTask,
    call::Call,
    fault::Fault,
    handles::{Asking, Cursor, MAX_HANDLE_BYTES, Position, Resumable, Round},
    released::Grounds,
    roots,
    screen::asks_for_input,
};
use crate::{
    clock,
    enforce::Probe,
    lease::{
        Access, Ask, Checkpoint, Effect, Flaw, Lease, MAX_PARENTS, Permitted, Proof, Question,
        Status, Target, Task, Verdict, normalized,
    },
    mcp::{Edits, Kind, Message, TaskView, Touches, Value, key, quote, task_metadata},
    upstream::Forwarded,
};

/// An answer that has passed the gate, and awaits its last look.
pub(super) struct Passed {
    pub(super) edits: Edits,
    /// What the rules for content have left of the answer, if they changed it.
    pub(super) screened: Option<Message>,
    pub(super) grounds: Grounds,
}

/// What becomes of a notification, or of a request of the server's.
pub(super) enum Gated {
    Shown(Bytes, Grounds),
    /// It is about a task that this call's answer may yet announce.
    Early,
    Withheld,
}

impl Call {
    /// `created` is the task that the answer announces. It is safe to repeat.
    pub(super) async fn release_answer(
        &mut self,
        answer: &Message,
        created: Option<BoundTask>,
    ) -> Result<Passed, Fault> {
        let (mut screened, mut edits) = (None, Edits::default());
        let task = created.as_ref().and_then(|task| task.record.as_deref()).or(self.record());
        if self.must_screen(answer, task) {
            match Box::pin(self.screen(answer, task)).await {
                Ok(own) => (screened, self.links) = (own.message, own.links),
                Err(flaw) => {
                    return Err(Box::pin(self.refuse_content(answer, task.cloned(), flaw)).await);
                }
            }
        }
        let answer = screened.as_ref().unwrap_or(answer);
        edits.set(
            answer.root(),
            "id",
            self.execution.origin.request_id.as_deref().unwrap_or("null"),
        );
        self.restore_subscription(answer, &mut edits);
        let grounds = match created {
            Some(task) => Box::pin(self.release_creation(answer, task, &mut edits)).await?,
            None if self.task.is_some() => {
                Box::pin(self.release_task_answer(answer, &mut edits)).await?
            }
            None => Grounds::Decided(self.release_plain(answer, &mut edits).await?),
        };
        Ok(Passed { edits, screened, grounds })
    }

    /// A notification or a request of the server's. An error ends the stream.
    pub(super) async fn release(
        &mut self,
        message: &Message,
        may_wait: bool,
    ) -> Result<Gated, Fault> {
        if self.names_other_subscription(message) {
            return Ok(Gated::Withheld);
        }
        let notified = TaskView::notified(message).map(TaskView::of);
        let mut task = None;
        if let Some(id) =
            notified.map(|view| view.map(|view| view.id)).or(message.related_task().map(Some))
        {
            let seen = notified.flatten().map(TaskView::observed);
            let Some(id) = id.and_then(Value::as_str) else { return Ok(Gated::Withheld) };
            let Some(found) = self.find_task(&id, seen.as_ref(), !may_wait).await? else {
                return Ok(if may_wait { Gated::Early } else { Gated::Withheld });
            };
            task = Some(found);
        }
        let (mut screened, mut edits) = (None, Edits::default());
        let record = task.as_ref().or(self.task.as_ref()).and_then(|task| task.record.as_deref());
        if self.must_screen(message, record) {
            match self.screen(message, record).await {
                Ok(own) => (screened, self.links) = (own.message, own.links),
                Err(flaw) => {
                    self.visit
                        .authority()
                        .refuse(Ask::message(&self.execution).on(record).flawed(Some(flaw)))
                        .await;
                    return Ok(Gated::Withheld);
                }
            }
        }
        let message = screened.as_ref().unwrap_or(message);
        let (method, notified) = (message.method(), TaskView::notified(message).map(TaskView::of));
        self.restore_subscription(message, &mut edits);
        if let Some((id, task)) = message.related_task().zip(task.as_ref()) {
            edits.replace(id, quote(&task.handle));
        }
        if let (Some(Some(view)), Some(task)) = (notified, &mut task) {
            return self.release_task_notice(message, view, task, edits).await;
        }
        let mut question = self.execution.request.question.clone();
        let params = message.params();
        match &*method {
            "notifications/progress" => {
                let Some(token) = params.and_then(|params| params.get("progressToken")) else {
                    return Ok(Gated::Withheld);
                };
                let Some((theirs, about, of_task)) = self.progress_of(token).await? else {
                    return Ok(Gated::Withheld);
                };
                edits.replace(token, theirs);
                (question, task) = (about, task.or(of_task));
            }
            "notifications/resources/updated" => {
                let Some(uri) = params.and_then(|params| params.text("uri")) else {
                    return Ok(Gated::Withheld);
                };
                question = self.visit.authority().question(
                    &self.visit.caller,
                    Access::of_resource(&self.visit.upstream.name, &uri),
                );
            }
            "notifications/subscriptions/acknowledged" => {
                for id in params
                    .and_then(|p| p.at(&["notifications", "taskIds"]))
                    .into_iter()
                    .flat_map(Value::items)
                {
                    let found =
                        self.find_task(&id.as_str().unwrap_or_default(), None, false).await?;
                    edits.replace(id, quote(found.as_ref().map_or("", |task| &task.handle)));
                }
            }
            _ => {}
        }
        // On a task's own stream, whatever the server sends is the task's.
        let task = task.as_ref().or(self.task.as_ref());
        let record = task.and_then(|task| task.record.as_deref());
        let question = record.map_or(question, |record| self.visit.task_question(record));
        let discloses = record.is_some() && message.kind == Kind::Request;
        let checkpoint = if discloses { Checkpoint::Disclosure } else { Checkpoint::ProtectedRead };
        let ask = Ask::message(&self.execution).about(&question).on(record).at(checkpoint);
        let (mut parents, mut of_parents) = (Vec::new(), Vec::new());
        if self.execution.request.terms.permit && record.is_none() {
            parents = self.own_parents().await?;
            let Ok(proofs) = self.decide_parents(&parents, ask).await else {
                return Ok(Gated::Withheld);
            };
            of_parents = proofs;
        }
        let mut proof = match self.decide_with_parents(ask).await? {
            Ok(proof) => proof,
            Err(refusal) => {
                let own = Arc::ptr_eq(&question, &self.execution.request.question);
                return match self.execution.standing && own && refusal.verdict != Verdict::Retry {
                    true => Err(Fault::refused(refusal, Forwarded::Yes)),
                    false => Ok(Gated::Withheld),
                };
            }
        };
        proof.join(of_parents);
        if self.execution.is_nested() {
            parents.push(question.access.clone());
            self.join_outer(parents).await?;
        }
        let cancelled =
            params.and_then(|p| p.get("requestId")).filter(|_| method == "notifications/cancelled");
        if let Some(id) = message.id().or(cancelled) {
            let own = self.execution.origin.request_id.clone().filter(|_| self.is_own_id(id));
            let handle =
                own.map_or_else(|| self.seal_asking(id, task).map(|handle| quote(&handle)), Ok)?;
            edits.replace(id, handle);
            self.continuable = true;
        }
        Ok(Gated::Shown(edits.apply(message.root()), Grounds::Decided(proof)))
    }

    /// A task's owner still gets its metadata, and its id if that is new.
    async fn refuse_content(
        &mut self,
        answer: &Message,
        mut task: Option<Task>,
        flaw: Flaw,
    ) -> Fault {
        let (enforcer, mut seen) = (&self.visit.core.enforcer, Status::Working);
        if let Some(task) = &mut task
            && let Ok(Probe::Found(status)) = enforcer.probe(task).await
        {
            seen = status;
        }
        let is_result = match &task {
            Some(task) => task.state.status.is_final(),
            None => {
                matches!(self.method.touches, Touches::Tool | Touches::Plain)
                    && answer.result().is_none_or(|own| !asks_for_input(own))
            }
        };
        let ask =
            Ask::message(&self.execution).on(task.as_ref()).flawed(Some(flaw)).result(is_result);
        let refusal = self.visit.authority().refuse(ask).await;
        let metadata = task.as_ref().map(|task| task_metadata(task, seen, self.revision()).into());
        self.task.iter_mut().for_each(|own| own.record = task.clone().map(Box::new));
        Fault::Refused { refusal, forwarded: Forwarded::Yes, task: metadata }
    }

    /// Before anything of `access` is shown, so that no publishing can come first.
    pub(super) async fn note_read(&self, access: &Access) -> Result<(), Fault> {
        let (core, owner) = (&self.visit.core, self.visit.caller.owner);
        if core.screens.publishes && !self.execution.public && access.effect != Effect::Publish {
            core.authority.reads.note(owner, access, core.settings.content.remember_reads).await?;
        }
        Ok(())
    }

    /// The question of `access` with more parents, or a flaw if they are too many.
    pub(super) fn with_links(
        &self,
        access: &Access,
        links: Vec<String>,
    ) -> (Arc<Question>, Option<Flaw>) {
        let mut access = access.clone();
        access.links.extend(links);
        access.links.retain(|uri| !matches!(&access.target, Target::Resource(own) if own == uri));
        access.links.sort_unstable();
        access.links.dedup();
        let flaw = (access.links.len() > MAX_PARENTS).then_some(Flaw::BadArgument);
        access.links.truncate(MAX_PARENTS);
        (self.visit.authority().question(&self.visit.caller, access), flaw)
    }

    /// `None` if the call cannot be resumed: it is nested, or too large.
    pub(super) fn seal_position(&mut self, event: &str) -> Option<String> {
        let execution = Some(&*self.execution).filter(|own| !own.is_nested())?;
        let call = (!execution.standing).then(|| Resumable {
            execution: execution.id,
            since: execution.since,
            method: self.method.name.to_owned(),
            access: execution.request.question.access.clone(),
            hash: execution.request.hash,
            terms: execution.request.terms,
            origin: execution.origin.clone(),
            route: self.route.clone(),
            task: self.task.as_ref().map(|task| task.handle.clone()),
            may_become_task: execution.may_become_task,
        });
        let handle = self.visit.encrypt(b"", &Position { event: event.to_owned(), call }).ok();
        let handle =
            handle.filter(|handle| handle.len() <= MAX_HANDLE_BYTES && !self.route.stateless)?;
        self.continuable = true;
        Some(handle)
    }

    async fn release_plain(&self, answer: &Message, edits: &mut Edits) -> Result<Proof, Fault> {
        let (request, result) = (&self.execution.request, answer.result());
        let is_plain = self.method.touches == Touches::Plain;
        let mut links = result.filter(|_| !is_plain).map(links).unwrap_or_default();
        links.extend_from_slice(&self.links);
        let linked = (!links.is_empty()).then(|| self.with_links(&request.question.access, links));
        let (question, flaw) =
            linked.as_ref().map_or((&request.question, None), |(question, flaw)| (question, *flaw));
        let ask = Ask::message(&self.execution)
            .about(question)
            .flawed(flaw)
            .result(is_plain || self.method.touches == Touches::Tool);
        let refused = |refusal| Fault::refused(refusal, Forwarded::Yes);
        if self.visit.core.screens.publishes {
            Box::pin(self.note_read(&question.access)).await?;
        }
        let (mut parents, mut of_parents) = (Vec::new(), Vec::new());
        if request.terms.permit {
            parents = Box::pin(self.own_parents()).await?;
            of_parents = Box::pin(self.decide_parents(&parents, ask)).await.map_err(refused)?;
        }
        let permitted = self.visit.authority().decide(ask).await.map_err(refused)?;
        let (mut lease, mut proof) = (lease_left(&permitted), permitted.proof);
        proof.join(of_parents);
        if self.execution.is_nested() {
            parents.push(question.access.clone());
            Box::pin(self.join_outer(parents)).await?;
        }
        let Some(result) = result else { return Ok(proof) };
        if let Some(rule) =
            self.visit.rule_with_handles(self.method, request.question.access.tool())
        {
            Box::pin(self.visit.record_handles(rule, self.execution.id, result)).await?;
        }
        if is_plain {
            return Ok(proof);
        }
        self.seal_round(result, edits)?;
        if let Touches::List(listing) = self.method.touches {
            lease = lease.min(Box::pin(self.filter(listing, result, edits, &mut proof)).await?);
        }
        for (name, value) in result.members().filter(|(_, value)| !value.is_null()) {
            match &*name {
                "nextCursor" if value.raw() != r#""""# => {
                    let cursor = self
                        .visit
                        .encrypt(self.method.name.as_bytes(), &Cursor(value.raw().into()))?;
                    edits.replace(value, quote(&cursor));
                }
                "cacheScope" if !self.execution.public => edits.replace(value, r#""private""#),
                "ttlMs" if !self.execution.public => {
                    let theirs = value.as_f64().map_or(0, |ms| ms as u64);
                    edits.replace(value, theirs.min(clock::millis(lease)).to_string());
                }
                // Only the answer to a caller's own request makes a binding.
                "_meta" => edits.remove(value, key::RELATED_TASK),
                _ => {}
            }
        }
        Ok(proof)
    }

    /// Binds the state with which the client continues the call.
    fn seal_round(&self, result: Value<'_>, edits: &mut Edits) -> Result<(), Fault> {
        let state = result.get("requestState").filter(|state| !state.is_null());
        let roots =
            if self.offers_roots { Vec::new() } else { roots::withhold_requests(result, edits) };
        // An approved call goes on only with a state, which pays for one round.
        let approval =
            self.execution.request.question.access.grant().filter(|_| asks_for_input(result));
        if state.is_some() || !roots.is_empty() || approval.is_some() {
            let (execution, state) = (&*self.execution, state.map(|state| state.raw().into()));
            let round =
                Round { state, roots, execution: execution.id, since: execution.since, approval };
            let until = execution
                .request
                .terms
                .approved_until
                .unwrap_or(u64::MAX)
                .min(self.visit.handles_expire());
            let scope = execution.request.hash.map_or([0; 16], |hash| hash.0);
            edits.set(
                result,
                "requestState",
                &quote(&self.visit.seal_until(until, &scope, &round)?),
            );
        }
        Ok(())
    }

    /// The client's token, and the question and task of the call that progress is reported for.
    async fn progress_of(
        &self,
        token: Value<'_>,
    ) -> Result<Option<(String, Arc<Question>, Option<BoundTask>)>, Fault> {
        let Some(id) = token.as_str().and_then(|token| token.parse::<Uuid>().ok()) else {
            return Ok(None);
        };
        if let Some(call) = self.visit.running(id) {
            let token = call.origin.progress_token.clone().filter(|_| call.cancelled().is_none());
            return Ok(token.map(|token| (token, call.request.question.clone(), None)));
        }
        let task = self.visit.task(&id.to_string(), self.route.stateless).await?;
        Ok(task.and_then(|task| {
            let token = task.record.as_deref()?.record.origin.progress_token.clone()?;
            Some((token, self.execution.request.question.clone(), Some(task)))
        }))
    }

    fn seal_asking(&self, id: Value<'_>, task: Option<&BoundTask>) -> Result<String, Fault> {
        let execution = &*self.execution;
        let mut asking = Asking {
            id: id.raw().into(),
            route: self.route.clone(),
            execution: execution.id,
            since: execution.since,
            access: task.is_none().then(|| execution.request.question.access.clone()),
            task: task.map(|task| task.handle.clone()),
        };
        let handle = self.visit.encrypt(b"", &asking)?;
        if handle.len() <= MAX_HANDLE_BYTES {
            return Ok(handle);
        }
        asking.access = None;
        Ok(self.visit.encrypt(b"", &asking)?)
    }

    fn restore_subscription(&self, message: &Message, edits: &mut Edits) {
        if self.method.touches == Touches::Subscription
            && let Some(id) =
                message.payload().and_then(|payload| payload.at(&["_meta", key::SUBSCRIPTION_ID]))
            && let Some(theirs) = &self.execution.origin.request_id
        {
            edits.replace(id, theirs);
        }
    }

    fn names_other_subscription(&self, message: &Message) -> bool {
        let named = message.params().and_then(|own| own.at(&["_meta", key::SUBSCRIPTION_ID]));
        named.is_some_and(|id| !id.is_null() && !self.is_own_id(id))
    }

    fn is_own_id(&self, id: Value<'_>) -> bool {
        id.as_str().is_some_and(|id| id.parse() == Ok(self.execution.id))
    }
}

pub(super) fn lease_left(permitted: &Permitted) -> Duration {
    permitted.lease().map_or(Duration::ZERO, Lease::left)
}

/// The resources that a result links or embeds, which are among its parents.
pub(super) fn links(result: Value<'_>) -> Vec<String> {
    let list = |key| result.get(key).into_iter().flat_map(Value::items);
    let in_prompts = list("messages").filter_map(|message| message.get("content"));
    let blocks =
        list("content").chain(in_prompts.flat_map(|content| content.items().chain([content])));
    let resources =
        blocks.map(|block| block.get("resource").unwrap_or(block)).chain(list("contents"));
    let uris = resources.filter_map(|resource| resource.text("uri"));
    // One too many is enough to refuse.
    uris.flat_map(|uri| normalized(&uri).into_iter().chain([uri.into()]))
        .collect::<std::collections::BTreeSet<_>>()
        .into_iter()
        .take(MAX_PARENTS + 2)
        .collect()
}
