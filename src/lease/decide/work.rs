//! Who speaks for running work. It outlasts the credential that began it, so it is decided again
//! for the caller with which its owner was last seen.

use std::{sync::Arc, time::Duration};

use crate::{
    clock,
    lease::{
        Access, Bind, Caller, Identity, Question, WatchKind, Watched,
        model::executions::Executions, revocation::revocations::Revocations,
    },
    secret::{Digest, Secret},
};

pub(crate) struct RunningWork {
    pub(super) executions: Arc<Executions>,
    pub(super) revocations: Arc<Revocations>,
    pub(super) secret: Arc<Secret>,
    pub(super) bind: Bind,
    pub(super) max_unattended: Duration,
}

impl RunningWork {
    /// The question that `watched` stands or falls by, and when its owner was last seen.
    pub(crate) fn question_of(&self, watched: &Watched) -> (Arc<Question>, Option<clock::UnixMs>) {
        match watched.kind {
            WatchKind::Work => self.current_question(&watched.origin),
            WatchKind::Stream | WatchKind::Wait => {
                (self.reworded(&watched.origin).unwrap_or_else(|| watched.origin.clone()), None)
            }
        }
    }

    /// Returns the question that now speaks for work which began with `origin`, and when its owner
    /// was last seen.
    pub(crate) fn current_question(
        &self,
        origin: &Arc<Question>,
    ) -> (Arc<Question>, Option<clock::UnixMs>) {
        let last_seen = self.executions.last_seen(origin.caller.owner);
        let stored = last_seen.as_ref().and_then(|owner| owner.at(&origin.access.upstream));
        let stored = stored.filter(|stored| !Arc::ptr_eq(stored, &origin.caller));
        let stored = stored.map(|own| self.updated(own).unwrap_or_else(|| own.clone()));
        let reworded = self.reworded(origin);
        let origin = reworded.as_ref().unwrap_or(origin);
        let question = match stored {
            Some(stored) if !self.stands_in(origin, &stored) => {
                Question::new(stored, origin.access.clone(), &self.secret)
            }
            _ => origin.clone(),
        };
        (question, last_seen.map(|owner| owner.seen_at))
    }

    /// The caller of the same key, if an update has changed its groups, scopes or end.
    #[inline]
    pub(crate) fn updated(&self, caller: &Caller) -> Option<Arc<Caller>> {
        let identity = self.revocations.keys().updated(&caller.identity)?;
        let updated = Caller::new(identity, self.bind, &self.secret);
        Some(Arc::new(Caller { key_text: caller.key_text, ..updated }))
    }

    /// The same question for that caller.
    #[inline]
    pub(super) fn reworded(&self, question: &Question) -> Option<Arc<Question>> {
        let caller = self.updated(&question.caller)?;
        Some(Question::new(caller, question.access.clone(), &self.secret))
    }

    /// The question with which work began, from its record.
    pub(crate) fn origin(&self, owner: Digest, caller: Identity, access: Access) -> Arc<Question> {
        let last_seen = self.executions.last_seen(owner);
        let stored = last_seen.as_ref().and_then(|owner| owner.at(&access.upstream));
        // The stored one has its token, which the record has not.
        let creator = stored.filter(|stored| stored.identity == caller).cloned();
        let creator =
            creator.unwrap_or_else(|| Arc::new(Caller::new(caller, self.bind, &self.secret)));
        Question::new(creator, access, &self.secret)
    }

    /// Returns how much longer work may go on if its owner was last seen at `seen_at`.
    pub(crate) fn attended_for(&self, seen_at: Option<clock::UnixMs>) -> Duration {
        let end = |seen_at: u64| seen_at.saturating_add(clock::millis(self.max_unattended));
        seen_at.map_or(Duration::MAX, |seen_at| clock::until(end(seen_at)))
    }

    /// Whether the credential that started the work still speaks for it. An older or narrower token
    /// of the owner withdraws nothing, and where owners span logins, each ends only its own work.
    fn stands_in(&self, origin: &Question, stored: &Caller) -> bool {
        let (own, theirs) = (&origin.caller.identity, &stored.identity);
        let other_login = own.session != theirs.session;
        if self.revocations.is_revoked(&origin.caller) {
            return other_login;
        }
        let narrower =
            origin.access.needs_more_than(&theirs.scopes) && !self.revocations.is_revoked(stored);
        !own.has_expired() && (other_login || narrower || theirs.issued_at < own.issued_at)
    }
}
