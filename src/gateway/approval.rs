//! A call that a person must approve: it spends a grant, or becomes a request.

use std::{borrow::Cow, time::Duration};

use tokio::time::{Instant, sleep};

use super::{call::Call, canonicalize::Params, fault::Fault, outlet::Outlet};
use crate::{
    clock::{self, UnixMs},
    content::Search,
    lease::{
        Access, Approval, Ask, Asked, CanonicalRequest, Flaw, Refusal, Request, RequestStatus,
        Stage, Stop, Target, Terms, View,
    },
    mcp::{Message, Touches, Value, quote},
    upstream::Forwarded,
};

/// An approver sees all of the arguments, and the store keeps them until the request is over.
const MAX_VIEW_BYTES: usize = 64 << 10;
const ANSWERS: &str = "inputResponses";
const MAX_NAME_BYTES: usize = 2048;
/// How often a call that is held open looks for the decision, which any replica may have taken.
const POLL: Duration = Duration::from_millis(200);

const TOO_MANY: Fault = Fault::Http(
    http::StatusCode::TOO_MANY_REQUESTS,
    "this principal has `max_pending` requests waiting for approval",
);

impl Call {
    /// `refusal` is the pending verdict, and `body` the message. Once this succeeds the call is
    /// approved, and must be decided again.
    pub(super) async fn seek_approval(
        &mut self,
        refusal: Refusal,
        body: &[u8],
        outlet: &mut Outlet,
    ) -> Result<(), Fault> {
        let core = self.visit.core.clone();
        let (authority, settings) = (&core.authority, &core.settings.approvals);
        let Some(mut new) = self.new_request(body)? else {
            return Err(Fault::refused(refusal, Forwarded::No));
        };
        let mut hold = settings.hold.map(|time| Instant::now() + time);
        let (id, until) = loop {
            match authority.approvals.ask(&new, settings.max_pending).await? {
                Asked::Granted { id, until } => break (id, until),
                Asked::TooMany => return Err(TOO_MANY),
                Asked::Denied => {
                    let ask = Ask::message(&self.execution).flawed(Some(Flaw::Disapproved));
                    return Err(Fault::Disapproved(authority.refuse(ask).await));
                }
                Asked::Pending { id, until } => {
                    core.screens
                        .announcer
                        .iter()
                        .filter(|_| id == new.id)
                        .for_each(|own| own.announce(&new));
                    if !self.await_ruling(id, hold.take(), outlet).await? {
                        // A client that asked for a task can read no tool result in its place.
                        let as_result = self.method.touches == Touches::Tool
                            && (self.route.stateless || !self.execution.may_become_task);
                        let stateless = self.route.stateless;
                        return Err(Fault::Pending { refusal, id, until, as_result, stateless });
                    }
                    // A repeat may spend the grant first, and then this call asks anew.
                    new.id = authority.lists.new_id(&new.caller);
                }
            }
        };
        // Spending it took time.
        if until <= clock::now() {
            return Err(Fault::retry(Forwarded::No));
        }
        self.approve(id, until).await
    }

    /// Returns whether the request was approved or denied by the time `until`.
    async fn await_ruling(
        &self,
        id: uuid::Uuid,
        until: Option<Instant>,
        outlet: &mut Outlet,
    ) -> Result<bool, Fault> {
        while until.is_some_and(|until| Instant::now() < until) {
            tokio::select! {
                () = sleep(POLL) => {}
                // A grant must not be spent on a call that nobody waits for.
                () = outlet.hung_up() => return Ok(false),
                stop = self.execution.stopped() => return match stop {
                    Stop::Cancelled(_) => {
                        let refusal = self.visit.authority().refuse(Ask::message(&self.execution)).await;
                        Err(Fault::refused(refusal, Forwarded::No))
                    }
                    _ => Ok(false),
                },
            }
            let all = self.visit.authority().approvals.list(Some(id)).await?;
            match all.iter().find(|own| own.id == id).map(|own| own.status) {
                Some(RequestStatus::Pending) => {}
                Some(RequestStatus::Approved | RequestStatus::Denied | RequestStatus::Used) => {
                    return Ok(true);
                }
                _ => return Ok(false),
            }
        }
        Ok(false)
    }

    /// The grant becomes part of the question, so that every later decision has it too.
    async fn approve(&mut self, grant: uuid::Uuid, until: UnixMs) -> Result<(), Fault> {
        let authority = self.visit.core.authority.clone();
        let CanonicalRequest { method, ref question, hash, terms, flaw } = self.execution.request;
        let access = Access { approval: Some(Approval::Granted(grant)), ..question.access.clone() };
        let (question, terms) = (
            authority.question(&self.visit.caller, access),
            Terms { approved_until: Some(until), ..terms },
        );
        self.end_job(Stage::Finished).await.or(Err(Fault::retry(Forwarded::No)))?;
        let approved =
            self.execution.with(CanonicalRequest { method, question, hash, terms, flaw });
        let earlier =
            std::mem::replace(&mut self.execution, authority.executions.register(approved));
        earlier.cancelled().inspect(|cause| _ = self.execution.stop(Stop::Cancelled(*cause)));
        self.reopen_job().await
    }

    /// `None` for what cannot be asked for again in the same words.
    fn new_request(&self, body: &[u8]) -> Result<Option<Request>, Fault> {
        let (execution, core) = (&*self.execution, &self.visit.core);
        let access = &execution.request.question.access;
        let name_fits = !matches!(&access.target, Target::Resource(name) | Target::Prompt(name) if name.len() > MAX_NAME_BYTES);
        let hash =
            execution.request.hash.filter(|_| name_fits && self.method.touches != Touches::Input);
        let message = Message::parse(body.into(), core.settings.limits.nesting).ok();
        let Some((hash, message)) = hash.zip(message) else { return Ok(None) };
        let params = Params(message.params());
        let mut others = params.others(self.method);
        // The request's own hash leaves these out, since it is the same in every round.
        let answers = params.at(&[ANSWERS])?.filter(|_| self.method.touches != Touches::Plain);
        let answers = answers.filter(|own| !own.is_object() || own.members().next().is_some());
        let hash = answers.map_or(hash, |answers| {
            let mut hasher = core.authority.secret.hasher("answered request");
            hasher.part(hash.0);
            answers.canonical(&mut |part| _ = hasher.part(part));
            hasher.finish()
        });
        others.extend(answers.map(|answers| (ANSWERS.into(), answers)));
        let view = self.view(params.arguments(self.method)?, &others, access)?;
        // Its time runs from the call's arrival, however long a classifier took.
        let created_at = clock::time_of(execution.id);
        Ok(Some(Request {
            id: core.authority.lists.new_id(&self.visit.caller.identity),
            hash,
            caller: self.visit.caller.identity.names_only(),
            upstream: access.upstream.clone(),
            target: access.target.clone(),
            effect: access.effect,
            view: Some(view),
            since: execution.since,
            created_at,
            expires_at: created_at
                .saturating_add(clock::millis(core.settings.approvals.expires_after)),
            status: RequestStatus::Pending,
            uses_left: 0,
            reason: None,
        }))
    }

    /// All that the server will get. A mark could hide a command that only looks like a secret, so
    /// no more of a secret is taken out than its random words.
    fn view(
        &self,
        arguments: Option<Value<'_>>,
        others: &[(Cow<'_, str>, Value<'_>)],
        access: &Access,
    ) -> Result<View, Fault> {
        let bytes = arguments.map_or(0, |own| own.raw().len())
            + others.iter().map(|(name, own)| name.len() + own.raw().len()).sum::<usize>();
        if bytes > MAX_VIEW_BYTES {
            return Err(Fault::Unfit(format!(
                "a person must read this call before it is approved, so it takes arguments of at \
                 most {MAX_VIEW_BYTES} bytes, and these have {bytes}; send less at a time"
            )));
        }
        let (scanner, search) =
            (&self.visit.core.screens.scanner, Search { narrow: true, ..Search::SECRETS });
        let mut redacted = self.execution.request.terms.changed.redacted;
        let mut show = |value: Value<'_>| {
            let found = scanner.scan(value, search, |_, _| false);
            redacted |= found.has_secret;
            found.edits.render(value)
        };
        let others = Vec::from_iter(
            others.iter().map(|(name, own)| format!("{}:{}", quote(name), show(*own))),
        );
        Ok(View {
            arguments: arguments.map_or("{}".into(), show),
            other_params: (!others.is_empty()).then(|| format!("{{{}}}", others.join(","))),
            redacted,
            bytes,
            cut: false,
            recently_read: access.recently_read.clone(),
        })
    }
}
