//! Deciding running work again, with no request behind it.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::time::Instant;
use uuid::Uuid;

use super::{
    Ask, Authority, Refusal,
    afresh::{self, Decided},
    decision,
};
use crate::{
    lease::{
        CanonicalRequest, Decision, Execution, Facts, Flaw, Origin, Question, Receipt, ReceiptRoom,
        Verdict, WatchKind, Watched,
    },
    secret::Digest,
};

/// How long the repeats of a recheck are counted before the count is put on record.
const SUMMARIZE_EVERY: Duration = Duration::from_secs(3600);

/// After so many tries a denial counts though it was overtaken, or a stream of invalidations would
/// keep denied work running.
const MAX_OVERTAKEN: u32 = 3;

/// One try to decide a watch again.
pub(crate) struct Recheck<'a> {
    pub(crate) watched: &'a Watched,
    pub(crate) question: &'a Arc<Question>,
    /// Whether the owner has stayed away for `max_unattended`.
    pub(crate) unattended: bool,
    /// The time since the last failure counts for at most this long, unless nothing at all was
    /// decided in it.
    pub(crate) max_gap: Duration,
}

/// What the earlier rechecks of one watch came to.
#[derive(Default)]
pub(crate) struct History {
    last: Option<Repeated>,
    failing: Option<Failing>,
    /// The number of consecutive rechecks that a newer change overtook.
    overtaken: u32,
}

struct Repeated {
    likeness: (Digest, Facts, Option<Digest>, Option<Arc<str>>),
    receipt: Uuid,
    count: u64,
    since: Instant,
    /// The tasks and calls that have a receipt of their own for it, if it is a refusal.
    told: Box<[Uuid]>,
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

    /// Puts on record how often the last recheck was repeated.
    pub(crate) fn summarize(&mut self, authority: &Authority) {
        let Some(last) = &mut self.last else { return };
        let summary = Receipt::Summary { of: last.receipt, count: last.count };
        if last.count > 0 && authority.receipts.queue(summary).is_ok() {
            last.count = 0;
        }
        last.since = Instant::now();
    }

    fn record(&mut self, authority: &Authority, decision: Decision) -> Option<Uuid> {
        let model = decision.basis.model_id.clone();
        let likeness = (decision.question.digest, decision.facts, decision.policy, model);
        if let Some(last) = self.last.as_mut().filter(|last| last.likeness == likeness) {
            last.count += 1;
            return Some(last.receipt);
        }
        // Without its receipt an allow earns no lease, so nothing passes unrecorded.
        let ends_nothing = matches!(decision.facts.verdict(), Verdict::Allow | Verdict::Retry);
        if ends_nothing
            && authority.receipts.room_for(&decision.question.caller) == ReceiptRoom::None
        {
            return None;
        }
        self.summarize(authority);
        let receipt = decision.id;
        let is_refusal = decision.facts.verdict() != Verdict::Allow;
        let told = is_refusal.then_some(decision.execution).into_iter().collect();
        let own = Decision { repeatable: false, ..decision };
        authority.receipts.queue(Receipt::Decision(own)).ok()?;
        self.last = Some(Repeated { likeness, receipt, count: 0, since: Instant::now(), told });
        Some(receipt)
    }

    /// Gives the last refusal to each of the `sharing` that lacks it, since each is ended by it.
    fn share(&mut self, authority: &Authority, sharing: &[Uuid], refusal: impl Fn() -> Decision) {
        let Some(last) = &mut self.last else { return };
        let mut told = HashSet::<_>::from_iter(last.told.iter().copied());
        for execution in sharing.iter().copied() {
            if !told.contains(&execution) {
                let own = Decision { execution, repeatable: false, ..refusal() };
                told.extend(authority.receipts.queue(Receipt::Decision(own)).map(|()| execution));
            }
        }
        last.told = sharing.iter().copied().filter(|id| told.contains(id)).collect();
    }
}

impl Recheck<'_> {
    /// Tries once, with no time limit but those of the parties that it asks. Returns how long the
    /// work may go on until the next recheck.
    pub(crate) async fn run(
        self,
        authority: &Authority,
        history: &mut History,
    ) -> Result<Duration, Refusal> {
        let Self { watched, question, unattended, max_gap } = self;
        let request = CanonicalRequest::plain("(watchdog)", question.clone());
        // No earlier revocation counts: one that still stands is among the facts.
        let mut execution = Execution::new(request, Origin::default(), u64::MAX);
        let first = watched.tasks.first().or(watched.calls.first().map(|call| &call.id));
        execution.id = first.copied().unwrap_or(execution.id);
        let ask = Ask::message(&execution)
            .flawed(unattended.then_some(Flaw::Unattended))
            .result(watched.kind == WatchKind::Wait);
        let began = Instant::now();
        let decided = match authority.local_facts(&ask).verdict() {
            Verdict::Retry => afresh::attempt(authority, &ask).await,
            _ => None,
        };
        let Decided { facts, lease, reworded, overtaken, .. } =
            decided.unwrap_or_else(|| afresh::undecided(authority, &ask));
        history.overtaken = if overtaken { history.overtaken.saturating_add(1) } else { 0 };
        if overtaken && (facts.verdict() == Verdict::Allow || history.overtaken < MAX_OVERTAKEN) {
            return Ok(Duration::ZERO);
        }
        let ask = reworded.as_ref().map_or(ask, |question| ask.about(question));
        let (verdict, decided) = (facts.verdict(), authority.flights.decided_count());
        history.failing = (verdict == Verdict::Retry).then(|| {
            let so_far = history.failing.as_ref().map_or(Duration::ZERO, |earlier| {
                let gap = earlier.last.elapsed();
                earlier.so_far + if earlier.decided == decided { gap } else { gap.min(max_gap) }
            });
            Failing { so_far, last: Instant::now(), decided }
        });
        let receipt = history.record(authority, decision(&ask, facts, lease.as_ref()));
        if verdict != Verdict::Allow && receipt.is_some() {
            let calls = watched.calls.iter().map(|call| call.id);
            let sharing = Vec::from_iter(watched.tasks.iter().copied().chain(calls));
            history.share(authority, &sharing, || decision(&ask, facts, lease.as_ref()));
        }
        let (Verdict::Allow, Some(lease)) = (verdict, lease) else {
            return Err(Refusal { verdict, receipt });
        };
        // A credential that has expired earns no lease, and its work goes on all the same.
        let holds = if ask.question.caller.identity.has_expired() {
            authority.leases.duration.saturating_sub(began.elapsed())
        } else {
            lease.left()
        };
        if receipt.is_some() && facts.would_be().is_none() {
            authority.leases.grant(ask.question, lease);
        }
        Ok(holds)
    }
}
