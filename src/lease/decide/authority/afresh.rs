//! A fresh decision: the issuer, the policy and the outside engine are asked, and then the store.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use dashmap::DashMap;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep, timeout},
};

use super::{Ask, Authority};
use crate::{
    lease::{
        Answer, Caller, Checkpoint, Confirmation, Execution, Facts, IntrospectionResult, Key,
        Lease, Question, Run, StoreError, TokenState,
    },
    secret::Digest,
};

/// Doubles with each try, so that an engine which fails is not asked all the more.
const FIRST_PAUSE: Duration = Duration::from_millis(25);

pub(super) struct Decided {
    pub(super) facts: Facts,
    /// What an allow earns.
    pub(super) lease: Option<Lease>,
    /// The question that was decided, if the issuer or an update of its key now describes the caller
    /// otherwise.
    pub(super) reworded: Option<Arc<Question>>,
    /// A reload or an invalidation came while it was being decided.
    pub(super) overtaken: bool,
    pub(super) fencing_number: Option<u64>,
}

/// What is being asked now.
#[derive(Default)]
pub(super) struct Flights {
    shared: DashMap<Digest, Arc<OnceCell<Answers>>>,
    /// Each caller that waits for a decision holds a copy.
    callers: Arc<()>,
    decided: AtomicU64,
}

#[derive(Clone)]
struct Answers {
    policy: Answer,
    engine: Option<Answer>,
    lease: Lease,
}

/// One caller's share in a question that is being asked. Dropping it lets the next caller ask anew.
struct Flight<'a> {
    flights: &'a Flights,
    digest: Digest,
    cell: Arc<OnceCell<Answers>>,
}

pub(super) async fn decide(authority: &Authority, ask: &Ask<'_>) -> Decided {
    let _waiting = authority.flights.callers.clone();
    let decided = within_budget(authority.retry_budget, || async {
        attempt(authority, ask).await.filter(|decided| !decided.overtaken)
    })
    .await;
    decided.unwrap_or_else(|| undecided(authority, ask))
}

pub(super) fn undecided(authority: &Authority, ask: &Ask<'_>) -> Decided {
    let facts = authority.local_facts(ask);
    Decided { facts, lease: None, reworded: None, overtaken: false, fencing_number: None }
}

/// `None` if anyone gave no answer, or one from before the minimum revision.
pub(super) async fn attempt(authority: &Authority, ask: &Ask<'_>) -> Option<Decided> {
    let (caller, duration) = (&ask.question.caller, authority.leases.duration);
    let (mut reworded, mut introspected) = (authority.work.reworded(ask.question), None);
    // An issuer cannot tell a token that has expired from one that was revoked.
    if caller.introspected.is_some() && !caller.identity.has_expired() {
        let max_age = if ask.may_lease() { duration } else { Duration::ZERO };
        let result = introspect(authority, caller, max_age).await?;
        let acts = ask.call || ask.checkpoint != Checkpoint::ProtectedRead;
        match result.state {
            TokenState::Inactive if acts || caller.is_withdrawn() => {
                let facts = Facts { revoked: true, ..authority.local_facts(ask) };
                return Some(Decided { facts, ..undecided(authority, ask) });
            }
            TokenState::Active(described) => {
                introspected = Some((result.asked, result.stamp));
                let now = described.and_then(|identity| authority.redescribed(caller, &identity));
                reworded = now.map(|now| authority.question(&now, ask.question.access.clone()));
            }
            TokenState::Inactive | TokenState::Unsupported => {}
        }
    }
    let ask = &reworded.as_ref().map_or(*ask, |question| ask.about(question));
    let together = ask.may_lease() && authority.engine.read().is_some();
    let Answers { policy, engine, mut lease } = if together {
        ask_together(authority, ask).await
    } else {
        ask_policy(authority, ask).await
    };
    // The store comes last, so nothing acknowledged while policy was thinking is missed.
    let allowed = policy == Answer::Allow && engine.is_none_or(|answer| answer == Answer::Allow);
    let allowed = allowed || authority.observes(&ask.question.access.upstream);
    let (log_number, run) = confirm(authority, ask, allowed).await.ok()?;
    authority.revocations.reach(log_number).await.ok()?;
    let standing = authority.revocations.standing_of(ask.question);
    if policy == Answer::None
        || engine == Some(Answer::None)
        || (engine.is_some() && is_behind(authority, &lease, standing.min_revision))
    {
        return None;
    }
    let rechecked = || authority.revocations.standing(&caller.identity).rechecked;
    let overtaken = lease.revision != authority.policy.revision()
        || lease.stamp < standing.rechecked
        || authority.revocations.keys().is_outdated(&ask.question.caller.identity)
        || introspected.is_some_and(|(_, stamp)| stamp < rechecked());
    authority.flights.decided.fetch_add(1, Relaxed);
    let mut facts = Facts { policy, engine, confirmed: true, ..authority.local_facts(ask) };
    facts.cancelled |= run == Run::Cancelled;
    // Its handles were bound before this replica had heard of their end.
    let Execution { origin, continues, .. } = ask.execution;
    let ended =
        origin.session.iter().chain(continues).any(|id| authority.revocations.has_ended(*id));
    facts.cancelled |= ended && ask.task.is_none() && ask.execution.task.is_none();
    facts.expired |= run == Run::Ended;
    if let Some((asked, _)) = introspected {
        lease.rest_on(asked, duration);
    }
    let denied = policy != Answer::Allow || engine == Some(Answer::Deny);
    if denied && !ask.checkpoint.discloses() {
        authority.leases.end(ask.question);
    }
    let fencing_number = if let Run::Running(number) = run { number } else { None };
    Some(Decided { facts, lease: Some(lease), reworded, overtaken, fencing_number })
}

/// Whether the engine answered from data that is older than the `minimum` revision.
pub(super) fn is_behind(authority: &Authority, lease: &Lease, minimum: Option<u64>) -> bool {
    let is_behind = lease.basis.data_revision < minimum;
    if minimum.is_some() {
        let remedy = "the engine answers from data older than that revision; see `leasegate \
                      revocations list`";
        authority.revisions.note(if is_behind { Err(remedy) } else { Ok(()) });
    }
    is_behind
}

/// A task that has finished can still be asked about, though its worker can do no more.
async fn confirm(
    authority: &Authority,
    ask: &Ask<'_>,
    allowed: bool,
) -> Result<(u64, Run), StoreError> {
    if ask.execution.is_nested() {
        return authority.store.confirm_running(&ask.execution.within, ask.commit && allowed).await;
    }
    let Confirmation { log_number, task } = authority.store.confirm(ask.task.map(|t| t.id)).await?;
    let run = match task {
        Some(state) if state.epoch > 0 => Run::Cancelled,
        None if ask.task.is_some() => Run::Ended,
        _ => Run::Running(None),
    };
    Ok((log_number, run))
}

pub(super) async fn introspect(
    authority: &Authority,
    caller: &Caller,
    max_age: Duration,
) -> Option<IntrospectionResult> {
    let (token, stamp) = (caller.introspected.as_ref()?, authority.revocations.number());
    let rechecked = authority.revocations.standing(&caller.identity).rechecked;
    if let Some(known) = token.known(Instant::now(), max_age, rechecked) {
        return Some(known);
    }
    let was_withdrawn = caller.is_withdrawn();
    let result = token.ask(max_age, rechecked, stamp).await;
    if caller.is_withdrawn() && !was_withdrawn {
        authority.watches.urge(authority.watches.find(&[Key::owner(caller.owner)]));
    }
    result
}

async fn ask_policy(authority: &Authority, ask: &Ask<'_>) -> Answers {
    let (question, disclose) = (ask.question, ask.checkpoint.discloses());
    let mut lease = authority.leases.draft(
        question,
        authority.revocations.number(),
        authority.policy.revision(),
    );
    let (policy, revision) = authority.policy.ask(question, disclose).await;
    let policy = if revision == lease.revision { policy } else { Answer::None };
    let (outside, mut engine) = (authority.engine.read().clone(), None);
    if let Some(outside) = outside
        && matches!(policy, Answer::Allow | Answer::Approval)
        && let Some((answer, basis)) = outside.ask(question, disclose).await
    {
        (engine, lease.basis) = (Some(answer), basis);
    }
    Answers { policy, engine, lease }
}

/// Shares the answers and their lease, whose stamp shows a latecomer if they are too old.
async fn ask_together(authority: &Authority, ask: &Ask<'_>) -> Answers {
    let digest = ask.question.digest;
    let cell = authority.flights.shared.entry(digest).or_default().clone();
    let flight = Flight { flights: &authority.flights, digest, cell };
    flight.cell.get_or_init(|| ask_policy(authority, ask)).await.clone()
}

pub(super) async fn within_budget<T, F: Future<Output = Option<T>>>(
    budget: Duration,
    attempt: impl Fn() -> F,
) -> Option<T> {
    let attempts = async {
        let mut pause = FIRST_PAUSE;
        loop {
            match attempt().await {
                Some(done) => return done,
                None => sleep(pause).await,
            }
            pause = (pause * 2).min(budget / 4).max(FIRST_PAUSE);
        }
    };
    timeout(budget, attempts).await.ok()
}

impl Flights {
    pub(super) fn waiting_callers(&self) -> usize {
        Arc::strong_count(&self.callers) - 1
    }

    /// How many fresh decisions have had their answers.
    pub(super) fn decided_count(&self) -> u64 {
        self.decided.load(Relaxed)
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        self.flights.shared.remove_if(&self.digest, |_, cell| Arc::ptr_eq(cell, &self.cell));
    }
}
