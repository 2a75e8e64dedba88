//! The one place where a checkpoint is decided, and the only maker of [`Permitted`].

mod afresh;
mod proof;
mod recheck;
mod workers;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use arc_swap::ArcSwap;
use moka::sync::Cache;
use parking_lot::RwLock;
use uuid::Uuid;

use self::{
    afresh::{Decided, Flights},
    proof::TaskFacts,
};
use super::leases::{Lease, Leases};
use crate::{
    clock,
    health::Health,
    lease::{
        Access, Answer, Bind, Caller, Checkpoint, Decision, Event, Execution, Facts, Flaw,
        Identity, Jobs, Late, OutsideEngine, Permits, Policy, Question, Receipt, Receipts, Store,
        StoreError, Task, Unwritten, Verdict, Watches, model::executions::Executions,
        revocation::revocations::Revocations, task::tasks::Tasks,
    },
    secret::{Digest, Secret},
    target::NamedPaths,
};
pub(crate) use proof::{MAX_LAPSES, Proof};
pub(crate) use recheck::History;
pub(crate) use workers::WorkerAction;

/// The receipt of a larger question is waited for, which bounds the memory of those that lag.
const LAGGING_BYTES: usize = 4096;
const MAX_NOTED: u64 = 100_000;

pub(crate) struct Authority {
    pub(crate) secret: Arc<Secret>,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) executions: Arc<Executions>,
    pub(crate) revocations: Arc<Revocations>,
    pub(crate) tasks: Tasks,
    pub(crate) permits: Permits,
    pub(crate) jobs: Arc<Jobs>,
    pub(crate) watches: Arc<Watches>,
    pub(crate) bind: Bind,
    pub(crate) retry_budget: Duration,
    pub(crate) max_unattended: Duration,
    policy: Arc<dyn Policy>,
    engine: RwLock<Option<Arc<dyn OutsideEngine>>>,
    /// The upstreams in observe mode.
    observed: ArcSwap<Vec<String>>,
    receipts: Arc<dyn Receipts>,
    leases: Leases,
    flights: Flights,
    revisions: Health,
    /// The receipt of what a worker did too late, so that its repeats leave no more.
    late: Cache<(Uuid, Option<Late>), Option<Uuid>>,
    /// Until when the store has that an owner read a class.
    pub(in crate::lease) reads: Cache<(Digest, String), clock::UnixMs>,
}

/// What an [`Authority`] is made from.
pub(crate) struct Parts {
    pub(crate) secret: Arc<Secret>,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) policy: Arc<dyn Policy>,
    pub(crate) engine: Option<Arc<dyn OutsideEngine>>,
    pub(crate) receipts: Arc<dyn Receipts>,
    pub(crate) bind: Bind,
    pub(crate) lease: Duration,
    pub(crate) retry_budget: Duration,
    pub(crate) max_unattended: Duration,
    pub(crate) max_task_ttl: Duration,
    pub(crate) max_tasks: u64,
}

/// One checkpoint of one execution.
#[derive(Clone, Copy)]
pub(crate) struct Ask<'a> {
    pub(crate) execution: &'a Execution,
    pub(crate) checkpoint: Checkpoint,
    /// The execution's own, unless a message is about something else or has more parents.
    pub(crate) question: &'a Arc<Question>,
    pub(crate) task: Option<&'a Task>,
    pub(crate) flaw: Option<Flaw>,
    /// What would pass is the result of finished work.
    pub(crate) result: bool,
    /// The client's call itself, which leaves a receipt even under a lease.
    call: bool,
    /// An allow takes a fencing number.
    commit: bool,
}

/// Proof that a checkpoint was passed and its receipt is safe. An upstream takes nothing else
/// from a client, and each proof pays for one message.
#[must_use]
pub(crate) struct Permitted {
    /// A public upstream has none.
    lease: Option<Lease>,
    pub(crate) fencing_number: Option<u64>,
    pub(crate) proof: Proof,
}

/// What ends a permission whatever policy says.
#[derive(Clone, Copy)]
struct Ends {
    revoked: bool,
    cancelled: bool,
    expired: bool,
}

/// All that a caller learns of a refusal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub(crate) verdict: Verdict,
    /// Absent if it could not be written.
    pub(crate) receipt: Option<Uuid>,
}

impl<'a> Ask<'a> {
    /// May the client's call go ahead?
    pub(crate) fn call(execution: &'a Execution, checkpoint: Checkpoint) -> Self {
        let flaw = execution.request.flaw;
        Self { checkpoint, flaw, call: true, ..Self::message(execution) }
    }

    /// May a message of this execution be shown?
    pub(crate) fn message(execution: &'a Execution) -> Self {
        Self {
            execution,
            checkpoint: Checkpoint::ProtectedRead,
            question: &execution.request.question,
            task: None,
            flaw: None,
            result: false,
            call: false,
            commit: false,
        }
    }

    pub(crate) fn at(self, checkpoint: Checkpoint) -> Self {
        Self { checkpoint, ..self }
    }

    pub(crate) fn about(self, question: &'a Arc<Question>) -> Self {
        Self { question, ..self }
    }

    pub(crate) fn on(self, task: Option<&'a Task>) -> Self {
        Self { task, ..self }
    }

    pub(crate) fn flawed(self, flaw: Option<Flaw>) -> Self {
        Self { flaw: self.flaw.or(flaw), ..self }
    }

    pub(crate) fn result(self, result: bool) -> Self {
        Self { result, ..self }
    }

    fn may_lease(&self) -> bool {
        self.checkpoint == Checkpoint::ProtectedRead
            && !self.question.access.fresh
            && !self.execution.is_nested()
    }
}

impl Permitted {
    pub(crate) fn lease(&self) -> Option<&Lease> {
        self.lease.as_ref()
    }
}

impl Ends {
    fn any(self) -> bool {
        self.revoked || self.cancelled || self.expired
    }
}

impl Authority {
    pub(crate) async fn new(parts: Parts) -> Result<Self, StoreError> {
        let Parts { secret, store, policy, engine, receipts, bind, retry_budget, .. } = parts;
        let (watches, ttl) = (Watches::new(), parts.max_task_ttl);
        let revocations = Arc::new(Revocations::load(store.clone(), secret.clone()).await?);
        Ok(Self {
            tasks: Tasks::new(
                store.clone(),
                secret.clone(),
                (revocations.clone(), watches.clone()),
                ttl,
                parts.max_tasks,
            ),
            permits: Permits::new(store.clone(), secret.clone(), ttl),
            observed: ArcSwap::default(),
            jobs: Arc::default(),
            late: Cache::new(MAX_NOTED),
            reads: Cache::new(MAX_NOTED),
            max_unattended: parts.max_unattended,
            leases: Leases::new(parts.lease),
            executions: Arc::default(),
            flights: Flights::default(),
            revisions: Health::new("reaching a minimum revision at the engine".into()),
            watches,
            revocations,
            engine: engine.into(),
            secret,
            store,
            policy,
            receipts,
            bind,
            retry_budget,
        })
    }

    /// The leases that the old one gave end only with the policy's next revision.
    pub(crate) fn replace_engine(&self, engine: Option<Arc<dyn OutsideEngine>>) {
        *self.engine.write() = engine;
    }

    pub(crate) fn observe(&self, upstreams: Vec<String>) {
        self.observed.store(upstreams.into());
    }

    pub(crate) fn observes(&self, upstream: &str) -> bool {
        self.observed.load().iter().any(|name| name == upstream)
    }

    pub(crate) fn caller(&self, identity: Identity) -> Arc<Caller> {
        Arc::new(Caller::new(identity, self.bind, &self.secret))
    }

    pub(crate) fn question(&self, caller: &Arc<Caller>, access: Access) -> Arc<Question> {
        Question::new(caller.clone(), access, &self.secret)
    }

    /// The lease that would answer `question` now.
    pub(crate) fn lease(&self, question: &Question) -> Option<Lease> {
        // First, so that it speaks for what is read next.
        let current = self.revocations.is_current();
        let changed = self.revocations.standing_of(question).changed();
        self.leases.valid(question, changed, self.policy.revision()).filter(|_| current)
    }

    pub(crate) fn is_revoked(&self, caller: &Caller) -> bool {
        is_void(caller) || self.revocations.standing(&caller.identity).revoked
    }

    /// Whether `question` is sure to be refused. Nothing is put on record, and `false` permits
    /// nothing.
    pub(crate) async fn would_refuse(&self, question: &Question) -> bool {
        self.is_revoked(&question.caller)
            || (!self.observes(&question.access.upstream)
                && self.policy.ask(question, false).await.0 == Answer::Deny)
    }

    pub(crate) fn named_paths(&self) -> Vec<Arc<NamedPaths>> {
        self.policy.named_paths()
    }

    /// Gathers the facts, takes their verdict and puts it on record.
    pub(crate) async fn decide(&self, ask: Ask<'_>) -> Result<Permitted, Refusal> {
        for _ in 0..MAX_LAPSES {
            if let Some(permitted) = self.decide_once(ask).await? {
                return Ok(permitted);
            }
        }
        Err(Box::pin(self.refuse(ask)).await)
    }

    /// `None` if a change overtook the decision while its receipt was written.
    async fn decide_once(&self, ask: Ask<'_>) -> Result<Option<Permitted>, Refusal> {
        let mut facts = self.local_facts(&ask);
        let (mut lease, mut reworded, mut fencing_number) = (None, None, None);
        // `Retry` here means that nothing speaks against it, and policy has yet to speak for it.
        if facts.flaw.is_none() && facts.verdict() == Verdict::Retry {
            if ask.may_lease() {
                lease = self.lease(ask.question);
            }
            match lease {
                Some(_) => (facts.policy, facts.leased) = (Answer::Allow, true),
                // Boxed, so that a leased read does not carry this future's size.
                None => {
                    Decided { facts, lease, reworded, fencing_number, .. } =
                        Box::pin(self.decide_afresh(&ask)).await;
                }
            }
        }
        let ask = reworded.as_ref().map_or(ask, |question| ask.about(question));
        let verdict = facts.verdict();
        if verdict != Verdict::Allow {
            let receipt = self.receipts.write(receipt(&ask, facts, lease.as_ref())).await.ok();
            return Err(Refusal { verdict, receipt });
        }
        let mut has_waited = false;
        if ask.call || !(facts.leased || facts.public) {
            let may_lag = (ask.checkpoint == Checkpoint::ProtectedRead || facts.public)
                && ask.question.bytes <= LAGGING_BYTES;
            let recorded = match may_lag {
                true => self.receipts.queue(receipt(&ask, facts, lease.as_ref())),
                false => self.receipts.write(receipt(&ask, facts, lease.as_ref())).await.map(drop),
            };
            // A public upstream works whatever else is down.
            if recorded.is_err() && !facts.public {
                return Err(Refusal { verdict: Verdict::Retry, receipt: None });
            }
            has_waited = !may_lag;
        }
        let proof = Proof::new(&ask, lease.as_ref());
        if has_waited && !self.still_holds(ask.execution, &proof) {
            return Ok(None);
        }
        let earned = !facts.leased && !facts.declassified && facts.would_be().is_none();
        if let Some(lease) = lease.as_ref().filter(|_| earned) {
            self.leases.grant(ask.question, lease.clone());
        }
        Ok(Some(Permitted { lease, fencing_number, proof }))
    }

    /// Puts on record a call that is refused before policy matters.
    pub(crate) async fn refuse(&self, ask: Ask<'_>) -> Refusal {
        let facts = Facts { public: false, ..self.local_facts(&ask) };
        let receipt = self.receipts.write(receipt(&ask, facts, None)).await.ok();
        Refusal { verdict: facts.verdict(), receipt }
    }

    /// Puts an event on record without waiting: a cancel or revocation never depends on a receipt.
    pub(crate) fn note(&self, event: Event) -> Option<Uuid> {
        let id = event.id;
        self.receipts.queue(Receipt::Event(event)).ok().map(|()| id)
    }

    /// Returns once `event` is written, for what must not happen unrecorded.
    pub(crate) async fn record(&self, event: Event) -> Result<Uuid, Unwritten> {
        self.receipts.write(Receipt::Event(event)).await
    }

    /// As far as the log tells, for a task or a call.
    pub(crate) fn was_cancelled(&self, execution: Uuid) -> bool {
        self.tasks.known_cancel(execution).is_some() || self.revocations.has_ended(execution)
    }

    /// What this gateway knows without asking policy or the store.
    fn local_facts(&self, ask: &Ask<'_>) -> Facts {
        let execution = ask.execution;
        let Ends { revoked, cancelled, expired } =
            self.ends(execution, ask.question, ask.task.map(TaskFacts::from));
        Facts {
            checkpoint: ask.checkpoint,
            policy: Answer::None,
            engine: None,
            leased: false,
            confirmed: false,
            flaw: ask.flaw.or(ask.question.lacks_scope().then_some(Flaw::MissingScope)),
            revoked,
            cancelled,
            expired,
            result: ask.result,
            public: execution.public,
            declassified: execution.declassified.load(Relaxed),
            observed: self.observes(&ask.question.access.upstream),
        }
    }

    fn ends(&self, execution: &Execution, question: &Question, task: Option<TaskFacts>) -> Ends {
        let standing = self.revocations.standing(&question.caller.identity);
        // A plain call that a revocation ended stays ended after the lift. A task has its record.
        let outlived = task.is_none() && standing.last > execution.since;
        Ends {
            revoked: standing.revoked || is_void(&question.caller),
            cancelled: execution.cancelled().is_some()
                || (outlived && !standing.revoked)
                || task
                    .is_some_and(|own| own.cancelled || self.tasks.known_cancel(own.id).is_some())
                || execution.within.iter().any(|id| self.was_cancelled(*id)),
            expired: task.is_some_and(|task| task.expires_at <= clock::now()),
        }
    }
}

/// Its issuer has withdrawn the token, or it is a key that has expired. A key has no refresh, so
/// unlike a token's, its expiry is its end.
fn is_void(caller: &Caller) -> bool {
    let identity = &caller.identity;
    caller.is_withdrawn() || (identity.issuer == Identity::KEY_ISSUER && identity.has_expired())
}

fn receipt(ask: &Ask<'_>, facts: Facts, lease: Option<&Lease>) -> Receipt {
    Receipt::Decision(decision(ask, facts, lease))
}

fn decision(ask: &Ask<'_>, facts: Facts, lease: Option<&Lease>) -> Decision {
    let Ask { execution, question, .. } = *ask;
    let renewal = !ask.call && ask.checkpoint == Checkpoint::ProtectedRead;
    Decision {
        id: clock::new_id(),
        time: clock::now(),
        execution: execution.id,
        continues: execution.continues,
        task: ask.task.map(|task| task.id),
        method: execution.request.method,
        request: execution.request.hash,
        question: question.clone(),
        facts,
        policy: lease.map(|lease| lease.revision.hash),
        basis: lease.map(|lease| lease.basis.clone()).unwrap_or_default(),
        repeatable: renewal || facts.verdict() != Verdict::Allow,
    }
}

#[cfg(test)]
mod tests;
