//! What was decided, kept so that a last look can tell whether it still holds.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use uuid::Uuid;

use super::{Ask, Authority, Listed, Refusal};
use crate::{
    clock::UnixMs,
    lease::{
        Checkpoint, Effect, Execution, Flaw, Lease, PolicyRevision, Question, Task, Verdict,
        decide::list::List,
    },
};

/// A decision that is older than this is made again before the write, unless a lease covers it.
const FRESH_TIME: Duration = Duration::from_secs(1);
/// How often in a row changes may overtake a decision before its caller gets `retry`.
pub(crate) const MAX_LAPSES: usize = 8;

/// The decisions behind one message. There is always at least one.
#[derive(Clone)]
pub(crate) struct Proof {
    own: Allowed,
    /// The decisions on the message's parents, or on the items of a list.
    others: Vec<Allowed>,
}

#[derive(Clone)]
struct Allowed {
    question: Arc<Question>,
    checkpoint: Checkpoint,
    result: bool,
    task: Option<TaskFacts>,
    /// The log's number and the policy's revision when policy was asked. A public upstream has none.
    asked_at: Option<(u64, PolicyRevision)>,
    decided: Instant,
    lease_end: Option<Instant>,
    /// With these, the decision was on a list's items, and `question` only says what they name.
    items: Option<Arc<ShownItems>>,
}

struct ShownItems {
    list: Arc<List>,
    shown: Arc<[bool]>,
}

/// What a decision takes from a task's record.
#[derive(Clone, Copy)]
pub(super) struct TaskFacts {
    pub(super) id: Uuid,
    pub(super) cancelled: bool,
    pub(super) expires_at: UnixMs,
}

impl Proof {
    pub(super) fn new(ask: &Ask<'_>, lease: Option<&Lease>) -> Self {
        let own = Allowed {
            question: ask.question.clone(),
            checkpoint: ask.checkpoint,
            result: ask.result,
            task: ask.task.map(TaskFacts::from),
            asked_at: lease.map(|lease| (lease.stamp, lease.revision)),
            decided: Instant::now(),
            lease_end: match lease {
                Some(lease) if ask.may_lease() => Some(lease.began + lease.length),
                _ => None,
            },
            items: None,
        };
        Self { own, others: Vec::new() }
    }

    pub(super) fn of_list(
        ask: &Ask<'_>,
        lease: Option<&Lease>,
        list: Arc<List>,
        shown: Arc<[bool]>,
    ) -> Self {
        let mut proof = Self::new(ask, lease);
        proof.own.question = list.reach.clone();
        proof.own.items = Some(Arc::new(ShownItems { list, shown }));
        proof
    }

    /// Whether the question is about a read, or was decided as a side effect.
    pub(super) fn fits_its_effect(&self) -> bool {
        self.own.question.access.effect == Effect::Read
            || self.own.checkpoint == Checkpoint::SideEffect
    }

    pub(crate) fn has_others(&self) -> bool {
        !self.others.is_empty()
    }

    /// The message needs these decisions too.
    pub(crate) fn join(&mut self, proofs: impl IntoIterator<Item = Self>) {
        for proof in proofs {
            self.others.push(proof.own);
            self.others.extend(proof.others);
        }
    }

    /// Whether every decision still stands.
    ///
    /// The parents of a message are decided before it, and the items of a list after. Deciding
    /// thousands takes time, so only the youngest decision's age counts.
    pub(super) fn holds(&self, authority: &Authority, execution: &Execution) -> bool {
        let (now, all) = (Instant::now(), || self.others.iter().chain([&self.own]));
        let is_fresh = all().any(|allowed| now < allowed.decided + FRESH_TIME);
        let is_leased = || {
            authority.revocations.is_current()
                && all().all(|allowed| allowed.lease_end.is_some_and(|end| now < end))
        };
        (is_fresh || execution.public || is_leased())
            && all().all(|allowed| allowed.is_unchanged(authority, execution))
    }

    pub(super) fn has_ended(&self, authority: &Authority, execution: &Execution) -> bool {
        authority.ends(execution, &self.own.question, self.own.task).any()
    }

    /// Makes each of its decisions again.
    pub(super) async fn renew(
        &mut self,
        authority: &Authority,
        execution: &Execution,
    ) -> Result<(), Refusal> {
        let (mut task, mut flaw) = (None, None);
        if let Some(known) = self.own.task {
            let undecided = Refusal { verdict: Verdict::Retry, receipt: None };
            task = authority.tasks.get_any(known.id).await.or(Err(undecided))?;
            flaw = task.is_none().then_some(Flaw::UnknownHandle);
        }
        for allowed in self.others.iter_mut().chain([&mut self.own]) {
            if let Some(items) = allowed.items.clone() {
                *allowed = Box::pin(items.renew(authority, execution)).await?;
                continue;
            }
            let ask = Ask::message(execution)
                .about(&allowed.question)
                .at(allowed.checkpoint)
                .on(task.as_ref())
                .flawed(flaw)
                .result(allowed.result);
            *allowed = authority.decide(ask).await?.proof.own;
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }
}

impl ShownItems {
    /// The list is on its way already, so all that it shows must still be allowed.
    async fn renew(
        self: Arc<Self>,
        authority: &Authority,
        execution: &Execution,
    ) -> Result<Allowed, Refusal> {
        let now = Listed::decide(authority, execution, &self.list).await?;
        if self.shown.iter().zip(&*now.shown).any(|(was, is)| *was && !is) {
            return Err(Refusal { verdict: Verdict::Deny, receipt: None });
        }
        Ok(Allowed { items: Some(self), ..now.proof.own })
    }
}

impl Allowed {
    fn is_unchanged(&self, authority: &Authority, execution: &Execution) -> bool {
        let is_current = |(stamp, revision)| {
            let standing = match &self.items {
                Some(items) => items.list.standing(&authority.revocations, stamp),
                None => authority.revocations.standing_of(&self.question),
            };
            revision == authority.policy.revision() && standing.rechecked <= stamp
        };
        !authority.ends(execution, &self.question, self.task).any()
            && self.asked_at.is_none_or(is_current)
    }
}

impl From<&Task> for TaskFacts {
    fn from(task: &Task) -> Self {
        Self { id: task.id, cancelled: task.is_cancelled(), expires_at: task.ends_at() }
    }
}
