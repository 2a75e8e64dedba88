//! Deciding which items of a list its caller may see.

use std::{sync::Arc, time::Duration};

use super::{
    Ask, Authority, MAX_LAPSES, Proof, Refusal,
    afresh::{self, Decided},
    decision,
};
use crate::{
    fair::{memory, turns},
    lease::{
        Access, Answer, Answers, Caller, Decision, Execution, Facts, Items, Lease, Receipt,
        ReceiptRoom, TokenState, Verdict, decide::list::List,
    },
};

const UNRECORDED: Refusal = Refusal { verdict: Verdict::Retry, receipt: None };

/// What may be shown of a list.
pub(crate) struct Listed {
    /// Whether each item is shown. One that needs approval is, since the caller can ask for that.
    pub(crate) shown: Arc<[bool]>,
    /// How long the caller may keep the list.
    pub(crate) lease_left: Duration,
    pub(crate) proof: Proof,
}

impl Listed {
    pub(crate) async fn decide(
        authority: &Authority,
        execution: &Execution,
        list: &Arc<List>,
    ) -> Result<Self, Refusal> {
        let ask = Ask::message(execution);
        for _ in 0..MAX_LAPSES {
            if let Some(listed) = (Listing { authority, ask, list }).decide().await? {
                return Ok(listed);
            }
        }
        Err(authority.refuse(ask).await)
    }
}

/// One try. `ask` is about the list itself.
struct Listing<'a> {
    authority: &'a Authority,
    ask: Ask<'a>,
    list: &'a Arc<List>,
}

impl Listing<'_> {
    /// Returns `None` if it is worth another try.
    async fn decide(&self) -> Result<Option<Listed>, Refusal> {
        let Self { authority, ask, list } = *self;
        let Some(caller) = self.described_caller().await else {
            return Err(authority.refuse(ask).await);
        };
        let facts = authority.local_facts(&ask);
        match facts.verdict() {
            // Only a public upstream is allowed before policy is asked.
            Verdict::Allow => {
                let unasked = Answers { policy: Answer::None, engine: None };
                return Ok(Some(self.listed(facts, &vec![unasked; list.count], None)));
            }
            Verdict::Retry => {}
            _ => return Err(authority.refuse(ask).await),
        }
        let parts = [&caller.fingerprint.0[..], &ask.question.digest.0, &list.reach.digest.0];
        let key = authority.secret.digest("list lease", &parts);
        // This is read first, so that it speaks for what is read next.
        let is_current = authority.revocations.is_current();
        let changed = authority.revocations.standing_of(&list.reach).changed();
        let leased = authority.leases.valid_for_list(key, changed, authority.policy.revision());
        if let Some((lease, answers)) = leased.filter(|_| is_current && ask.may_lease()) {
            let facts = Facts { leased: true, ..facts };
            return Ok(Some(self.listed(facts, &answers, Some(&lease))));
        }
        let Some((facts, lease, answers)) = self.decide_afresh(&caller).await? else {
            return Ok(None);
        };
        let listed = self.listed(facts, &answers, Some(&lease));
        if ask.may_lease() {
            authority.leases.grant_for_list(key, lease, answers);
        }
        Ok(Some(listed))
    }

    /// The caller as its issuer or its key now describes it. `None` if the issuer gives no answer.
    async fn described_caller(&self) -> Option<Arc<Caller>> {
        let (authority, caller) = (self.authority, &self.ask.question.caller);
        if caller.introspected.is_none() || caller.identity.has_expired() {
            return Some(authority.work.updated(caller).unwrap_or_else(|| caller.clone()));
        }
        let max_age = if self.ask.may_lease() { authority.leases.duration } else { Duration::ZERO };
        let introspect = || afresh::introspect(authority, caller, max_age);
        let described = match afresh::within_budget(authority.retry_budget, introspect).await?.state
        {
            TokenState::Active(Some(identity)) => authority.redescribed(caller, &identity),
            _ => None,
        };
        Some(described.unwrap_or_else(|| caller.clone()))
    }

    /// Decides the items and then the list itself, whose look at the store so speaks for them all.
    async fn decide_afresh(
        &self,
        caller: &Arc<Caller>,
    ) -> Result<Option<(Facts, Lease, Arc<[Answers]>)>, Refusal> {
        let Self { authority, ask, list } = *self;
        let room = authority.receipts.room_for(caller);
        if room == ReceiptRoom::None {
            return Err(UNRECORDED);
        }
        let mut unpacked = None;
        if turns::is_long(list.reach.bytes) {
            let turn = authority.unpacked_lists.take(caller.holder, list.unpacked_bytes());
            let Ok(turn) = tokio::time::timeout(memory::WAIT, turn).await else {
                return Err(authority.refuse(ask).await);
            };
            unpacked = Some(turn);
            turns::step_aside().await;
        }
        let items = list.unpack().ok_or(UNRECORDED)?;
        let (stamp, revision) = (authority.revocations.number(), authority.policy.revision());
        let mut lease = authority.leases.draft(ask.question, stamp, revision);
        let (policy, answered_by) = authority.policy.ask_each(caller, &items).await;
        if answered_by != revision || policy.contains(&Answer::None) {
            return Ok(self.pause().await);
        }
        let answers = policy.into_iter().map(|policy| Answers { policy, engine: None });
        let mut answers = Vec::from_iter(answers);
        if self.ask_engine(caller, &items, &mut answers, &mut lease).await.is_none() {
            return Err(authority.refuse(ask).await);
        }
        let answers = Arc::<[_]>::from(answers);
        drop((items, unpacked));

        let Decided { facts, lease: own, reworded, .. } = afresh::decide(authority, &ask).await;
        let ask = reworded.as_ref().map_or(ask, |question| ask.about(question));
        let (Verdict::Allow, Some(own)) = (facts.verdict(), &own) else {
            return Err(authority.record_refusal(&ask, facts, own.as_ref()).await);
        };
        turns::step_aside_if(turns::is_long(list.reach.bytes)).await;
        let standing = list.standing(&authority.revocations, stamp);
        let was_asked = answers.iter().any(|own| own.engine.is_some());
        if was_asked && afresh::is_behind(authority, &lease, standing.min_revision) {
            return Ok(self.pause().await);
        }
        if own.revision != revision
            || stamp < standing.rechecked
            || ask.question.caller.fingerprint != caller.fingerprint
        {
            return Ok(None);
        }
        lease.rest_on(own.began, own.length);
        if !was_asked {
            lease.basis = own.basis.clone();
        }
        let items = Some(Box::new(Items::of(list, answers.clone())));
        let decision = decision(&ask, facts, Some(&lease));
        let receipt = Receipt::Decision(Decision { items, repeatable: false, ..decision });
        let recorded = if room == ReceiptRoom::Plenty && !turns::is_long(list.reach.bytes) {
            authority.receipts.queue(receipt)
        } else {
            authority.receipts.write(receipt).await.map(drop)
        };
        recorded.or(Err(UNRECORDED))?;
        Ok(Some((facts, lease, answers)))
    }

    /// Asks about what policy allows. Each round has the whole budget, so that no list is too long
    /// for an engine that answers. Returns `None` if it does not.
    async fn ask_engine(
        &self,
        caller: &Caller,
        items: &[Access],
        answers: &mut [Answers],
        lease: &mut Lease,
    ) -> Option<()> {
        let Some(engine) = self.authority.engine.read().clone() else { return Some(()) };
        let open = items.iter().zip(answers).filter(|(_, own)| !own.deny());
        let (items, answers): (Vec<_>, Vec<_>) = open.unzip();
        let (mut answers, mut oldest) = (answers.into_iter(), None);
        while answers.len() > 0 {
            let rest = items.get(items.len() - answers.len()..)?;
            let ask = || engine.ask_some(caller, rest);
            for ruling in afresh::within_budget(self.authority.retry_budget, ask).await? {
                let (answer, basis) = ruling.unzip();
                answers.next()?.engine = answer;
                // What is denied without an answer of the engine's rests on no data.
                let basis = basis.filter(|own| answer != Some(Answer::Deny) || !own.is_empty());
                oldest = oldest.into_iter().chain(basis).min_by_key(|own| own.data_revision);
            }
        }
        lease.basis = oldest.unwrap_or_default();
        Some(())
    }

    /// Spreads the tries over the retry budget.
    async fn pause<T>(&self) -> Option<T> {
        tokio::time::sleep(self.authority.retry_budget / MAX_LAPSES as u32).await;
        None
    }

    fn listed(&self, facts: Facts, answers: &[Answers], lease: Option<&Lease>) -> Listed {
        let verdicts =
            || answers.iter().map(|&Answers { policy, engine }| Facts { policy, engine, ..facts });
        let verdicts = || verdicts().map(|facts| facts.verdict());
        let shown: Arc<[_]> =
            verdicts().map(|own| matches!(own, Verdict::Allow | Verdict::Pending)).collect();
        let lease_left = match lease {
            Some(lease) if !verdicts().any(|own| own == Verdict::Pending) => lease.left(),
            _ => Duration::ZERO,
        };
        let proof = Proof::of_list(&self.ask, lease, self.list.clone(), shown.clone());
        Listed { shown, lease_left, proof }
    }
}
