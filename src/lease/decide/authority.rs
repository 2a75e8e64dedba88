//! The one place where a checkpoint is decided, and the only maker of [`Permitted`].

mod afresh;
mod ask;
mod listing;
mod proof;
mod recheck;
mod workers;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use arc_swap::ArcSwap;
use moka::{policy::EvictionPolicy, sync::Cache};
use parking_lot::RwLock;
use uuid::Uuid;

use self::{
    afresh::{Decided, Flights},
    proof::TaskFacts,
};
use super::{
    leases::{Lease, Leases},
    work::RunningWork,
};
use crate::{
    clock,
    fair::Pool,
    health::Health,
    lease::{
        Access, Answer, Bind, Caller, Checkpoint, Decision, Event, Execution, Facts, Flaw,
        Happening, Identity, IntrospectionResult, Jobs, Late, Lists, OutsideEngine, Permits,
        Policy, Question, Receipt, ReceiptRoom, Receipts, Room, Step, Store, StoreError, TextEnd,
        Unwritten, Verdict, Watches,
        approval::{approvals::Approvals, reads::Reads},
        model::executions::Executions,
        revocation::revocations::Revocations,
        task::tasks::Tasks,
    },
    secret::Secret,
    target::NamedPaths,
};
pub(crate) use ask::Ask;
pub(crate) use listing::Listed;
pub(crate) use proof::{MAX_LAPSES, Proof};
pub(crate) use recheck::{History, Recheck};
pub(crate) use workers::{Worker, WorkerAction};

/// The receipt of a larger question is waited for, which bounds the memory of those that lag.
const LAGGING_BYTES: usize = 4096;
/// The largest part of a list takes about 6 MiB.
const UNPACKED_LIST_BYTES: usize = 8 << 20;
/// These take about 1 MiB. Forgetting one only costs another receipt.
const MAX_NOTED: u64 = 4096;
const OVER_SHARE_TIME: Duration = Duration::from_secs(3600);

pub(crate) struct Authority {
    pub(crate) secret: Arc<Secret>,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) executions: Arc<Executions>,
    pub(crate) revocations: Arc<Revocations>,
    pub(crate) room: Arc<Room>,
    pub(crate) tasks: Tasks,
    pub(crate) permits: Permits,
    pub(crate) lists: Lists,
    pub(crate) approvals: Approvals,
    pub(crate) reads: Reads,
    pub(crate) work: RunningWork,
    pub(crate) jobs: Arc<Jobs>,
    pub(crate) watches: Arc<Watches>,
    pub(crate) bind: Bind,
    pub(crate) retry_budget: Duration,
    /// The tenants in which a call was lately refused for its share of the receipts.
    pub(crate) over_share: Cache<Option<String>, ()>,
    policy: Arc<dyn Policy>,
    engine: RwLock<Option<Arc<dyn OutsideEngine>>>,
    /// The upstreams in observe mode.
    observed: ArcSwap<Vec<String>>,
    receipts: Arc<dyn Receipts>,
    leases: Leases,
    /// The bytes of the long lists that are being decided.
    unpacked_lists: Arc<Pool>,
    flights: Flights,
    revisions: Health,
    /// The receipt of what a worker did too late, so that its repeats leave no more.
    late: Cache<(Uuid, Option<Late>), Option<Uuid>>,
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

/// Proof that a checkpoint was passed and its receipt is safe. An upstream takes nothing else
/// from a client, and each proof pays for one message.
#[must_use]
pub(crate) struct Permitted {
    /// It was decided for this execution.
    execution: Uuid,
    /// The lease that the decision used or earned. A public upstream has none.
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
    /// The refusal's receipt, or `None` if it could not be written.
    pub(crate) receipt: Option<Uuid>,
}

impl Permitted {
    /// Whether it pays for a message with this request id. A message that `starts_work` must also
    /// have passed the checkpoint that its effect demands.
    pub(crate) fn covers(&self, id: Option<Uuid>, starts_work: bool) -> bool {
        id.is_none_or(|id| id == self.execution) && (!starts_work || self.proof.fits_its_effect())
    }

    /// Returns how long its lease still runs, which is no time if it has none.
    pub(crate) fn lease_left(&self) -> Duration {
        self.lease.as_ref().map_or(Duration::ZERO, Lease::left)
    }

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
        let executions = Arc::<Executions>::default();
        let lists = Lists::new(store.clone(), secret.clone(), revocations.clone());
        let room = Room::new(store.clone(), secret.clone());
        Ok(Self {
            tasks: Tasks::new(
                store.clone(),
                secret.clone(),
                room.clone(),
                revocations.clone(),
                watches.clone(),
                receipts.clone(),
                (ttl, parts.max_tasks),
            ),
            permits: Permits::new(
                store.clone(),
                secret.clone(),
                executions.clone(),
                revocations.clone(),
                ttl,
            ),
            approvals: Approvals::new(
                lists.clone(),
                store.clone(),
                room.clone(),
                revocations.clone(),
                receipts.clone(),
            ),
            reads: Reads::new(lists.clone(), store.clone()),
            work: RunningWork {
                executions: executions.clone(),
                revocations: revocations.clone(),
                secret: secret.clone(),
                bind,
                max_unattended: parts.max_unattended,
            },
            observed: ArcSwap::default(),
            jobs: Arc::default(),
            over_share: Cache::builder()
                .max_capacity(MAX_NOTED)
                .time_to_live(OVER_SHARE_TIME)
                .build(),
            late: Cache::builder()
                .max_capacity(MAX_NOTED)
                .eviction_policy(EvictionPolicy::lru())
                .build(),
            leases: Leases::new(parts.lease),
            executions,
            lists,
            room,
            unpacked_lists: Pool::of_slots(UNPACKED_LIST_BYTES),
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
        Arc::new(self.present_caller(identity))
    }

    /// The caller of a record, with its key's present groups, scopes and end.
    pub(crate) fn present_caller(&self, identity: Identity) -> Caller {
        let identity = self.revocations.keys().updated(&identity).unwrap_or(identity);
        Caller::new(identity, self.bind, &self.secret)
    }

    pub(crate) fn question(&self, caller: &Arc<Caller>, access: Access) -> Arc<Question> {
        Question::new(caller.clone(), access, &self.secret)
    }

    /// The lease that would answer `question` now.
    pub(crate) fn lease(&self, question: &Question) -> Option<Lease> {
        // This is read first, so that it speaks for what is read next.
        let current = self.revocations.is_current();
        let changed = self.revocations.standing_of(question).changed();
        let lease = self.leases.valid(question, changed, self.policy.revision());
        if current { lease } else { None }
    }

    pub(crate) fn is_revoked(&self, caller: &Caller) -> bool {
        self.revocations.is_revoked(caller)
    }

    /// Whether `question` would be refused now. Nothing is put on record, and `false` permits
    /// nothing.
    pub(crate) async fn would_refuse(&self, question: &Question) -> bool {
        if self.is_revoked(&question.caller) || self.lacks_room(&question.caller) {
            return true;
        }
        if self.observes(&question.access.upstream) {
            return false;
        }
        let answer = tokio::time::timeout(self.retry_budget, self.policy.ask(question, false));
        answer.await.map_or(true, |(answer, _)| answer == Answer::Deny)
    }

    pub(crate) fn named_paths(&self) -> Vec<Arc<NamedPaths>> {
        self.policy.named_paths()
    }

    /// The name under which the policy set in force is archived. A command has no such set.
    pub(crate) fn policy_hash(&self) -> Option<crate::secret::Digest> {
        Some(self.policy.revision().hash)
            .filter(|hash| *hash != crate::lease::PolicyRevision::NONE.hash)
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

    /// Returns `None` if a change overtook the decision while its receipt was written.
    async fn decide_once(&self, ask: Ask<'_>) -> Result<Option<Permitted>, Refusal> {
        let updated = self.work.reworded(ask.question);
        let ask = updated.as_ref().map_or(ask, |question| ask.about(question));
        let mut facts = self.local_facts(&ask);
        let (mut lease, mut reworded, mut fencing_number) = (None, None, None);
        let unrecorded = Refusal { verdict: Verdict::Retry, receipt: None };
        let room = self.receipts.room_for(&ask.question.caller);
        if room >= ReceiptRoom::ForRunningWork
            && (ask.starts_work() || (ask.call && room == ReceiptRoom::None))
        {
            let verdict = facts.verdict();
            return Err(if verdict == Verdict::Allow {
                unrecorded
            } else {
                Refusal { verdict, ..unrecorded }
            });
        }
        // `Retry` here means that nothing speaks against it, and policy has yet to speak for it.
        if facts.flaw.is_none() && facts.verdict() == Verdict::Retry {
            if ask.may_lease() {
                lease = self.lease(ask.question);
            }
            match lease {
                Some(_) => (facts.policy, facts.leased) = (Answer::Allow, true),
                None if room == ReceiptRoom::None => return Err(unrecorded),
                // Boxed, so that a leased read does not carry this future's size.
                None => {
                    Decided { facts, lease, reworded, fencing_number, .. } =
                        Box::pin(afresh::decide(self, &ask)).await;
                }
            }
        }
        let ask = reworded.as_ref().map_or(ask, |question| ask.about(question));
        if facts.verdict() != Verdict::Allow {
            return Err(self.record_refusal(&ask, facts, lease.as_ref()).await);
        }
        let mut has_waited = false;
        if ask.call || !(facts.leased || facts.public) {
            let may_lag = (ask.checkpoint == Checkpoint::ProtectedRead || facts.public)
                && ask.question.bytes <= LAGGING_BYTES
                && room == ReceiptRoom::Plenty;
            let recorded = if may_lag {
                self.receipts.queue(receipt(&ask, facts, lease.as_ref()))
            } else {
                self.receipts.write(receipt(&ask, facts, lease.as_ref())).await.map(drop)
            };
            // A public upstream works whatever else is down.
            if recorded.is_err() && !facts.public {
                return Err(unrecorded);
            }
            has_waited = !may_lag;
        }
        let proof = Proof::new(&ask, lease.as_ref());
        if has_waited && !self.still_holds(ask.execution, &proof) {
            return Ok(None);
        }
        let earned = !facts.leased && !facts.declassified && facts.would_be().is_none();
        if earned && let Some(lease) = &lease {
            self.leases.grant(ask.question, lease.clone());
        }
        Ok(Some(Permitted { execution: ask.execution.id, lease, fencing_number, proof }))
    }

    /// Takes the last look before a write. It never waits, so nothing can come between the two.
    pub(crate) fn still_holds(&self, execution: &Execution, proof: &Proof) -> bool {
        proof.holds(self, execution)
    }

    /// Whether a revocation, a cancel or an expiry has ended `proof`, so that no renewal can help.
    pub(crate) fn has_ended(&self, execution: &Execution, proof: &Proof) -> bool {
        proof.has_ended(self, execution)
    }

    /// Decides again, if need be, until `proof` holds. It holds when this returns.
    pub(crate) async fn uphold(
        &self,
        execution: &Execution,
        proof: &mut Proof,
    ) -> Result<(), Refusal> {
        for _ in 0..MAX_LAPSES {
            if self.still_holds(execution, proof) {
                return Ok(());
            }
            Box::pin(proof.renew(self, execution)).await?;
        }
        Err(self.refuse(Ask::message(execution)).await)
    }

    /// Puts on record a call that is refused before policy matters.
    pub(crate) async fn refuse(&self, ask: Ask<'_>) -> Refusal {
        let facts = Facts { public: false, ..self.local_facts(&ask) };
        self.record_refusal(&ask, facts, None).await
    }

    /// Whether `caller` is so far over its share of the receipts that its new calls are refused.
    pub(crate) fn lacks_room(&self, caller: &Caller) -> bool {
        self.receipts.room_for(caller) >= ReceiptRoom::ForRunningWork
    }

    /// The refusals of a caller who is over its share leave no receipt, or they would fill the rest.
    async fn record_refusal(&self, ask: &Ask<'_>, facts: Facts, lease: Option<&Lease>) -> Refusal {
        let (verdict, least) = (
            facts.verdict(),
            if ask.starts_work() { ReceiptRoom::Queued } else { ReceiptRoom::ForRunningWork },
        );
        if self.receipts.room_for(&ask.question.caller) > least {
            return Refusal { verdict, receipt: None };
        }
        let own = receipt(ask, facts, lease);
        let (id, receipt) = (own.id(), self.receipts.write(own).await.ok());
        if let Some(first) = receipt.filter(|first| verdict == Verdict::Pending && *first != id) {
            _ = ask.execution.repeated.set(first);
        }
        Refusal { verdict, receipt }
    }

    /// Puts an event on record without waiting: a cancel or revocation never depends on a receipt.
    pub(crate) fn note(&self, event: Event) -> Option<Uuid> {
        self.receipts.note(event)
    }

    /// Returns once `event` is written, for what must not happen unrecorded.
    pub(crate) async fn record(&self, event: Event) -> Result<Uuid, Unwritten> {
        self.receipts.write(Receipt::Event(event)).await
    }

    /// Whether a task or a call was cancelled, as far as the log tells.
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
            revoked: revoked || (ask.call && self.began_with_ended_text(ask)),
            cancelled,
            expired,
            result: ask.result,
            public: execution.public,
            declassified: execution.declassified.load(Relaxed),
            observed: self.observes(&ask.question.access.upstream),
        }
    }

    /// A replica that was cut off from the store may have let in a key's text that had ended. The
    /// end of a text spoils nothing that began before it.
    fn began_with_ended_text(&self, Ask { execution, by_worker, .. }: &Ask<'_>) -> bool {
        self.text_end(execution).is_some_and(|end| {
            !by_worker && !execution.is_nested() && end.at < clock::time_of(execution.id)
        })
    }

    fn text_end(&self, execution: &Execution) -> Option<TextEnd> {
        self.revocations.keys().text_end(execution.caller())
    }

    fn ends(&self, execution: &Execution, question: &Question, task: Option<TaskFacts>) -> Ends {
        let standing = self.revocations.standing(&question.caller.identity);
        // A plain call that a revocation ended stays ended after the lift. A task has its record.
        let outlived = task.is_none() && standing.last > execution.since;
        Ends {
            revoked: standing.revoked
                || self.revocations.is_void(&question.caller)
                || (execution.standing
                    && self.text_end(execution).is_some_and(TextEnd::has_passed)),
            cancelled: execution.cancelled().is_some()
                || (outlived && !standing.revoked)
                || task
                    .is_some_and(|own| own.cancelled || self.tasks.known_cancel(own.id).is_some())
                || execution.within.iter().any(|id| self.was_cancelled(*id)),
            expired: task.is_some_and(|task| task.expires_at <= clock::now()),
        }
    }

    /// Puts on record that a server went on after a cancel, once for each execution and way.
    pub(crate) fn went_on(
        &self,
        execution: Uuid,
        with: Late,
        event: impl FnOnce(Happening) -> Event,
    ) -> Option<Uuid> {
        let note = || self.note(event(Happening::WentOn { with }));
        self.late.get_with((execution, Some(with)), note)
    }

    /// Refuses a permit whose execution has left no record to decide on.
    pub(crate) fn refuse_ended(&self, execution: Uuid, upstream: &Arc<str>, with: Late) -> Refusal {
        let event = |what| Event::new(what, execution, Some(upstream), std::iter::empty());
        if self.was_cancelled(execution) {
            return Refusal {
                verdict: Verdict::Cancel,
                receipt: self.went_on(execution, with, event),
            };
        }
        let note = || self.note(event(Happening::PermitEnded));
        Refusal { verdict: Verdict::Deny, receipt: self.late.get_with((execution, None), note) }
    }

    pub(crate) fn generation(&self) -> u64 {
        self.policy.revision().generation
    }

    /// Returns how many callers wait for a fresh decision.
    pub(crate) fn waiting_callers(&self) -> usize {
        self.flights.waiting_callers()
    }

    /// What the issuer has said of `caller`'s token within a lease, or says now. `None` if it
    /// gives no answer within the retry budget.
    pub(crate) async fn introspection_of(&self, caller: &Caller) -> Option<IntrospectionResult> {
        let ask = || afresh::introspect(self, caller, self.leases.duration);
        afresh::within_budget(self.retry_budget, ask).await
    }

    /// The caller of the same token under other groups or scopes, if `identity` has any.
    pub(crate) fn redescribed(&self, caller: &Caller, identity: &Identity) -> Option<Arc<Caller>> {
        let token = caller.introspected.clone()?;
        if *identity == caller.identity {
            return None;
        }
        let now = Caller::new(identity.clone(), self.bind, &self.secret);
        Some(Arc::new(now.introspected(token, &self.secret)))
    }
}

fn receipt(ask: &Ask<'_>, facts: Facts, lease: Option<&Lease>) -> Receipt {
    Receipt::Decision(decision(ask, facts, lease))
}

fn decision(ask: &Ask<'_>, facts: Facts, lease: Option<&Lease>) -> Decision {
    let Ask { execution, question, .. } = *ask;
    let renewal = !ask.call && ask.checkpoint == Checkpoint::ProtectedRead;
    let step = execution.next_step(ask.call && !ask.by_worker, facts.verdict());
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
        step,
        instead_of: execution.repeated.get().copied().filter(|_| step == Step::AfterPending),
        policy: lease.map(|lease| lease.revision.hash),
        basis: lease.map(|lease| lease.basis.clone()).unwrap_or_default(),
        items: None,
        repeatable: renewal || facts.verdict() != Verdict::Allow,
    }
}

#[cfg(test)]
mod tests;
