//! What a request may do when its credential is a worker's permit.

use uuid::Uuid;

use crate::{
    gateway::fault::Fault,
    lease::{Access, Effect, Flaw, Terms},
    mcp::{Method, Touches},
};

/// So many permits may lie within each other.
const MAX_DEPTH: usize = 8;

pub(crate) struct Nesting {
    /// The request runs under these executions, of which the worker's is the last.
    pub(crate) within: Vec<Uuid>,
    /// The worker's tool has this effect, and the request may have no greater one.
    pub(crate) effect: Effect,
    /// The credential that started the worker had these. Its owner's latest may have more.
    pub(crate) scopes: Vec<String>,
}

impl Nesting {
    /// A worker calls, reads and lists. It has no tasks, and no stream that would stand.
    pub(crate) fn flaw(
        &self,
        method: &Method,
        access: &Access,
        terms: Terms,
    ) -> Result<Option<Flaw>, Fault> {
        if method.touches == Touches::Stream {
            // Clients carry on without a stream when they get this.
            return Err(Fault::MethodNotAllowed("POST, DELETE"));
        }
        let beyond = access.effect > self.effect
            || access.needs_more_than(&self.scopes)
            || matches!(method.touches, Touches::Subscription | Touches::TaskList)
            || (terms.permit && self.within.len() >= MAX_DEPTH);
        Ok(beyond.then_some(Flaw::BeyondPermit))
    }
}
