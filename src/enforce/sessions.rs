//! The MCP sessions that this replica has opened, and ending a session.
//!
//! A session lives in its handle, so no request needs this register. It only lets an operator see
//! and end one, and is written only when a session opens or ends.

use std::{sync::Arc, time::Duration};

use uuid::Uuid;

use super::{acknowledge::Fences, callers::Callers};
use crate::{
    clock::{self, UnixMs},
    lease::{
        Authority, Caller, Cause, Event, FairCache, Identity, Route, Stop, StoreError, Unstopped,
    },
    upstream::{To, Upstream},
};

/// This is room for about 5,000 sessions.
const MAX_BYTES: usize = 4 << 20;

pub(crate) struct Sessions {
    authority: Arc<Authority>,
    callers: Arc<Callers>,
    fences: Arc<Fences>,
    open: FairCache<Uuid, Arc<OpenSession>>,
    /// A session that was opened before this time is not in the register.
    pub(crate) since: UnixMs,
}

pub(crate) struct OpenSession {
    pub(crate) id: Uuid,
    pub(crate) caller: Identity,
    pub(crate) upstream: Arc<str>,
    pub(crate) route: Route,
    until: UnixMs,
}

/// A session that is to end.
pub(crate) struct Ending<'a> {
    pub(crate) id: Uuid,
    /// Its handles would otherwise work until this time.
    pub(crate) until: UnixMs,
    pub(crate) upstream: &'a Upstream,
    pub(crate) to: To<'a>,
    pub(crate) cause: Cause,
}

/// Why the end of a session cannot be acknowledged. Its calls at this replica are stopped all the same.
pub(crate) enum Unended {
    Store(StoreError),
    Unstopped(Unstopped),
}

impl Sessions {
    pub(super) fn new(
        authority: Arc<Authority>,
        callers: Arc<Callers>,
        fences: Arc<Fences>,
    ) -> Self {
        let open = FairCache::new(MAX_BYTES, Duration::from_millis(u32::MAX.into()));
        Self { authority, callers, fences, open, since: clock::now() }
    }

    pub(crate) fn opened(
        &self,
        (id, until): (Uuid, UnixMs),
        caller: &Caller,
        upstream: &Arc<str>,
        route: Route,
    ) {
        let (holder, caller) = (caller.holder, caller.identity.names_only());
        let texts = serde_json::to_vec(&(&caller, &route)).map_or(0, |json| json.len());
        let session = OpenSession { id, caller, upstream: upstream.clone(), route, until };
        self.open.insert(id, holder, Arc::new(session), size_of::<OpenSession>() + texts);
    }

    pub(crate) fn forget(&self, id: Uuid) {
        self.open.remove(&id);
    }

    /// Whether the register is so full that it may have dropped sessions.
    pub(crate) fn is_crowded(&self) -> bool {
        self.open.is_nearly_full()
    }

    /// The sessions that have neither expired nor been ended at any replica, and whose caller is not revoked.
    pub(crate) fn all(&self) -> Vec<Arc<OpenSession>> {
        let mut all = self.open.values();
        let is_over = |own: &mut Arc<OpenSession>| {
            own.until <= clock::now() || self.authority.revocations.has_ended(own.id)
        };
        all.extract_if(.., is_over).for_each(|own| self.forget(own.id));
        // These stay in the register, since a lift lets them go on.
        all.retain(|own| !self.authority.revocations.standing(&own.caller).revoked);
        all
    }

    /// Ends a session without its client, whose next request gets "Session not found".
    pub(crate) async fn end_for_operator(
        &self,
        session: &OpenSession,
        upstream: &Upstream,
        event: Event,
    ) -> Result<(), Unended> {
        let mut caller = self.authority.present_caller(session.caller.clone());
        if upstream.destination(&session.caller).is_some_and(|own| own.credential().is_some()) {
            caller.token = self.callers.token_of(caller.owner, &upstream.name).await;
        }
        let to = To { caller: &Arc::new(caller), route: &session.route };
        let (id, until) = (session.id, session.until);
        self.end(Ending { id, until, upstream, to, cause: Cause::Operator }, event).await
    }

    /// The session's tasks go on, and keep the server's side of it open.
    pub(crate) async fn end(&self, ending: Ending<'_>, event: Event) -> Result<(), Unended> {
        let Ending { id, until, upstream, to, cause } = ending;
        let (authority, To { caller, route }) = (&self.authority, to);
        // A public upstream keeps no records, so strangers cannot fill them.
        let keeps_records = !upstream.settings.public;
        let recorded =
            if keeps_records { authority.revocations.end(id, caller, until).await } else { Ok(()) };
        let calls =
            authority.executions.of_owner(caller.owner, |call| call.origin.session == Some(id));
        for call in &calls {
            call.stop(match call.stop_with_session() {
                Stop::Cancelled(_) => Stop::Cancelled(cause),
                other => other,
            });
        }
        authority.note(event);
        // The calls are stopped even if the store has failed.
        recorded.map_err(Unended::Store)?;
        self.forget(id);
        let has_tasks = keeps_records
            && (calls.iter().any(|call| call.may_become_task)
                || (authority.tasks.use_route(&upstream.name, &upstream.task_route(route)).await)
                    .map_err(Unended::Store)?);
        if upstream.has_fences() {
            self.fences.fenced(Some(caller.owner), true).await.map_err(Unended::Unstopped)?;
        }
        if !has_tasks {
            upstream.own(to).close().await;
        }
        Ok(())
    }
}
