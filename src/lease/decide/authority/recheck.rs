//! Deciding running work again, with no request behind it.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use uuid::Uuid;

use super::{Ask, Authority, Refusal, afresh::Decided, decision};
use crate::{
    clock,
    lease::{
        Access, Caller, CanonicalRequest, Decision, Execution, Facts, Flaw, Identity, Origin,
        Question, Receipt, Verdict, WatchKind, Watched,
    },
    secret::Digest,
};

/// How long the repeats of a recheck are counted before the count is put on record.
const SUMMARIZE_EVERY: Duration = Duration::from_secs(3600);

/// After so many tries a denial counts though it was overtaken, or a stream of invalidations would
/// keep denied work running.
const MAX_OVERTAKEN: u32 = 3;

/// What the earlier rechecks of one watch came to.
#[derive(Default)]
pub(crate) struct History {
    last: Option<Repeated>,
    failing: Option<Failing>,
    /// How many in a row were.
    overtaken: u32,
}

struct Repeated {
    likeness: (Digest, Facts, Option<Digest>, Option<Arc<str>>),
    receipt: Uuid,
    count: u64,
    since: Instant,
}

struct Failing {
    so_far: Duration,
    last: Instant,
    /// How many decisions had been made by then.
    decided: u64,
}

impl History {
    pub(crate) fn failed_for(&self) -> Duration {
        self.failing.as_ref().map_or(Duration::ZERO, |failing| failing.so_far)
    }

    pub(crate) fn succeed(&mut self) {
        self.failing = None;
    }

    pub(crate) fn is_due_a_summary(&self) -> bool {
        self.last.as_ref().is_some_and(|last| last.since.elapsed() >= SUMMARIZE_EVERY)
    }
}

impl Authority {
    pub(crate) fn generation(&self) -> u64 {
        self.policy.revision().generation
    }

    /// The question that `watched` stands or falls by, and when its owner was last seen.
    pub(crate) fn question_of(&self, watched: &Watched) -> (Arc<Question>, Option<clock::UnixMs>) {
        match watched.kind {
            WatchKind::Work => self.question_of_work(&watched.origin),
            WatchKind::Stream | WatchKind::Wait => (watched.origin.clone(), None),
        }
    }

    /// The same, for work that began with the question `origin`.
    pub(crate) fn question_of_work(
        &self,
        origin: &Arc<Question>,
    ) -> (Arc<Question>, Option<clock::UnixMs>) {
        let last_seen = self.executions.last_seen(origin.caller.owner);
        let stored = last_seen.as_ref().and_then(|owner| owner.at(&origin.access.upstream));
        let question = match stored.filter(|stored| !Arc::ptr_eq(stored, &origin.caller)) {
            Some(stored) if !self.stands_in(origin, stored) => {
                self.question(stored, origin.access.clone())
            }
            _ => origin.clone(),
        };
        (question, last_seen.map(|owner| owner.seen_at))
    }

    /// The question with which work began, from its record.
    pub(crate) fn origin(&self, owner: Digest, caller: Identity, access: Access) -> Arc<Question> {
        let last_seen = self.executions.last_seen(owner);
        let stored = last_seen.as_ref().and_then(|owner| owner.at(&access.upstream));
        // The stored one has its token, which the record has not.
        let creator = stored.filter(|stored| stored.identity == caller).cloned();
        self.question(&creator.unwrap_or_else(|| self.caller(caller)), access)
    }

    /// How long work goes on whose owner was last seen then.
    pub(crate) fn attended_for(&self, seen_at: Option<clock::UnixMs>) -> Duration {
        let end = |seen_at: u64| seen_at.saturating_add(clock::millis(self.max_unattended));
        seen_at.map_or(Duration::MAX, |seen_at| clock::until(end(seen_at)))
    }

    /// One try, with no time limit but those of the parties that it asks. Returns when to try
    /// again. The time since the last failure counts for at most `max_gap`, unless nothing
    /// at all was decided in it.
    pub(crate) async fn recheck(
        &self,
        (watched, question): (&Watched, &Arc<Question>),
        unattended: bool,
        history: &mut History,
        max_gap: Duration,
    ) -> Result<Duration, Refusal> {
        let request = CanonicalRequest::plain("(watchdog)", question.clone());
        // No earlier revocation counts: one that still stands is among the facts.
        let mut execution = Execution::new(request, Origin::default(), u64::MAX);
        let first = watched.tasks.first().or(watched.calls.first().map(|call| &call.id));
        execution.id = first.copied().unwrap_or(execution.id);
        let ask = Ask::message(&execution)
            .flawed(unattended.then_some(Flaw::Unattended))
            .result(watched.kind == WatchKind::Wait);
        let began = Instant::now();
        let decided = match self.local_facts(&ask).verdict() {
            Verdict::Retry => self.attempt(&ask).await,
            _ => None,
        };
        let Decided { facts, lease, reworded, overtaken, .. } =
            decided.unwrap_or_else(|| self.undecided(&ask));
        history.overtaken = if overtaken { history.overtaken.saturating_add(1) } else { 0 };
        if overtaken && (facts.verdict() == Verdict::Allow || history.overtaken < MAX_OVERTAKEN) {
            return Ok(Duration::ZERO);
        }
        let ask = reworded.as_ref().map_or(ask, |question| ask.about(question));
        let (verdict, decided) = (facts.verdict(), self.decided_count());
        history.failing = (verdict == Verdict::Retry).then(|| {
            let so_far = history.failing.as_ref().map_or(Duration::ZERO, |earlier| {
                let gap = earlier.last.elapsed();
                earlier.so_far + if earlier.decided == decided { gap } else { gap.min(max_gap) }
            });
            Failing { so_far, last: Instant::now(), decided }
        });
        let receipt = self.record_recheck(decision(&ask, facts, lease.as_ref()), history);
        let Some(lease) = lease.filter(|_| verdict == Verdict::Allow) else {
            return Err(Refusal { verdict, receipt });
        };
        // A credential that has expired earns no lease, and its work goes on all the same.
        let holds = match ask.question.caller.identity.has_expired() {
            true => self.leases.duration.saturating_sub(began.elapsed()),
            false => lease.left(),
        };
        if receipt.is_some() && facts.would_be().is_none() {
            self.leases.grant(ask.question, lease);
        }
        Ok(holds)
    }

    /// Puts on record how often the last recheck was repeated.
    pub(crate) fn summarize(&self, history: &mut History) {
        let Some(last) = &mut history.last else { return };
        let summary = Receipt::Summary { of: last.receipt, count: last.count };
        if last.count > 0 && self.receipts.queue(summary).is_ok() {
            last.count = 0;
        }
        last.since = Instant::now();
    }

    fn record_recheck(&self, decision: Decision, history: &mut History) -> Option<Uuid> {
        let model = decision.basis.model_id.clone();
        let likeness = (decision.question.digest, decision.facts, decision.policy, model);
        if let Some(last) = history.last.as_mut().filter(|last| last.likeness == likeness) {
            last.count += 1;
            return Some(last.receipt);
        }
        self.summarize(history);
        let receipt = decision.id;
        let own = Decision { repeatable: false, ..decision };
        self.receipts.queue(Receipt::Decision(own)).ok()?;
        history.last = Some(Repeated { likeness, receipt, count: 0, since: Instant::now() });
        Some(receipt)
    }

    /// Whether the credential that started the work still speaks for it. An older or narrower token
    /// of the owner withdraws nothing, and where owners span logins, each ends only its own work.
    fn stands_in(&self, origin: &Question, stored: &Caller) -> bool {
        let (own, theirs) = (&origin.caller.identity, &stored.identity);
        let other_login = own.session != theirs.session;
        if self.is_revoked(&origin.caller) {
            return other_login;
        }
        let narrower = origin.access.needs_more_than(&theirs.scopes) && !self.is_revoked(stored);
        !own.has_expired() && (other_login || narrower || theirs.issued_at < own.issued_at)
    }
}
