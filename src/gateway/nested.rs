//! A worker's permit as the credential for another upstream.

use std::sync::Arc;

use http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use uuid::Uuid;

use super::{Core, authenticate::Endpoint, bearer, fault::Fault, mirrors};
use crate::{
    lease::{
        Access, Caller, Effect, Flaw, Holder, Late, Refusal, Terms, Verdict, Worker, WorkerAction,
    },
    mcp::{Method, Touches},
    upstream::{Forwarded, Permit},
};

/// Permits within permits.
const MAX_DEPTH: usize = 8;

const NOT_HERE: Fault = Fault::Http(
    StatusCode::FORBIDDEN,
    "this is no permit of an upstream whose `nested` names this one, or it is another tenant's",
);

pub(super) struct Nesting {
    /// The worker's execution last.
    pub(super) within: Vec<Uuid>,
    /// Of the worker's tool.
    effect: Effect,
    /// Of the credential that started the worker, since its owner's latest may have more.
    scopes: Vec<String>,
}

impl Endpoint<'_> {
    pub(super) fn permit<'h>(&self, headers: &'h HeaderMap) -> Option<&'h str> {
        let header = mirrors::single(
            self.upstream.settings.takes_permits.then_some(headers)?,
            &AUTHORIZATION,
        );
        bearer(header.ok()??.to_str().ok()?).filter(|token| Permit::is_meant(token))
    }

    /// The worker's own execution is decided again, and its caller becomes this request's.
    pub(super) async fn nest(
        &self,
        token: &str,
    ) -> Result<(Arc<Caller>, Option<Box<Nesting>>), Fault> {
        let (core, name) = (self.core, &*self.upstream.name);
        let may_call = |permit: &Permit| {
            let own = core.upstreams.get(&permit.upstream);
            own.is_some_and(|own| own.settings.nested.iter().any(|target| target == name))
        };
        let permit = core.vault.read_permit(token).filter(may_call).ok_or(NOT_HERE)?;
        let refused = |refusal| Fault::refused(refusal, Forwarded::No);
        let worker = core.worker(&permit, Late::NestedCall).await.map_err(refused)?;
        let act = worker.decide(&core.authority, WorkerAction::Nest).await.map_err(refused)?;
        let (caller, effect) = (act.question.caller.clone(), act.question.access.effect);
        if self.tenant.is_some() && self.tenant != caller.identity.tenant {
            return Err(NOT_HERE);
        }
        let scopes = worker.question.caller.identity.scopes.clone();
        Ok((caller, Some(Box::new(Nesting { within: worker.within, effect, scopes }))))
    }
}

impl Nesting {
    /// A worker calls, reads and lists. It has no tasks, and no stream that would stand.
    pub(super) fn flaw(
        &self,
        method: &Method,
        access: &Access,
        terms: Terms,
    ) -> Result<Option<Flaw>, Fault> {
        if method.touches == Touches::Stream {
            // Clients carry on without one.
            return Err(Fault::MethodNotAllowed("POST, DELETE"));
        }
        let beyond = access.effect > self.effect
            || access.needs_more_than(&self.scopes)
            || matches!(method.touches, Touches::Subscription | Touches::TaskList)
            || (terms.permit && self.within.len() >= MAX_DEPTH);
        Ok(beyond.then_some(Flaw::BeyondPermit))
    }
}

impl Core {
    /// The execution that `permit` stands for.
    pub(super) async fn worker(&self, permit: &Permit, with: Late) -> Result<Worker, Refusal> {
        let (authority, id) = (&self.authority, permit.execution);
        let undecided = |_| Refusal { verdict: Verdict::Retry, receipt: None };
        let Some(holder) = Holder::find(authority, id).await.map_err(undecided)? else {
            _ = authority.revocations.catch_up().await;
            return Err(authority.refuse_ended(id, &permit.upstream, with));
        };
        self.enforcer.callers.recall(holder.owner()).await.map_err(undecided)?;
        let worker = holder.into_worker(authority, id);
        let (caller, upstream) = (&worker.question.caller, &permit.upstream);
        let gives_permits = self.upstreams.get(upstream).is_some_and(|own| own.settings.permits);
        match gives_permits && self.serves_caller(caller, upstream, false) {
            true => Ok(worker),
            false => Err(authority.refuse_ended(id, upstream, with)),
        }
    }
}
