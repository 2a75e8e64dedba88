//! Whose process or session gives way when an upstream has no room for another.
//!
//! Tenants have equal shares of the room, and principals equal shares of their tenant's. Anyone may
//! use what is free, and whoever is over a share gives way to one who has less.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use super::{Pool, session::Session};
use crate::{fair::Holder, secret::Digest};

/// After this long, an idle process also gives way to its own principal, and to one who has only
/// one process less.
const EVICT_AFTER: Duration = Duration::from_secs(30);

/// How many of something each tenant and each principal has.
#[derive(Default)]
struct Tally {
    total: usize,
    tenants: HashMap<Digest, Tenant>,
}

#[derive(Default)]
struct Tenant {
    total: usize,
    principals: HashMap<Digest, usize>,
}

/// How much more a holder that is over its share has than the one who asks. Another tenant's lead
/// sorts above that of a principal in the asker's own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Lead {
    is_other_tenant: bool,
    by: usize,
}

impl Tally {
    /// The `asker` has a share, though it may have nothing yet.
    fn new(holders: impl Iterator<Item = Holder>, asker: Holder) -> Self {
        let mut tally = Self::default();
        for (holder, count) in holders.map(|holder| (holder, 1)).chain([(asker, 0)]) {
            let tenant = tally.tenants.entry(holder.tenant).or_default();
            *tenant.principals.entry(holder.principal).or_default() += count;
            tenant.total += count;
            tally.total += count;
        }
        tally
    }

    /// What the holder's tenant has, and what its principal has.
    fn of(&self, holder: Holder) -> (usize, usize) {
        let Some(tenant) = self.tenants.get(&holder.tenant) else { return (0, 0) };
        (tenant.total, tenant.principals.get(&holder.principal).copied().unwrap_or(0))
    }

    /// Returns `None` if `holder` is within its share, or has no more than `asker`.
    fn lead(&self, holder: Holder, asker: Holder) -> Option<Lead> {
        let ((tenants, own), (asking_tenants, askers)) = (self.of(holder), self.of(asker));
        let principals = self.tenants.get(&holder.tenant)?.principals.len();
        let is_other_tenant = holder.tenant != asker.tenant;
        let (is_over, by) = if is_other_tenant {
            // A modest principal does not pay for the rest of its tenant.
            let is_over = tenants * self.tenants.len() > self.total && own * principals >= tenants;
            (is_over, tenants.saturating_sub(asking_tenants))
        } else {
            (own * principals > tenants, own.saturating_sub(askers))
        };
        (is_over && by > 0).then_some(Lead { is_other_tenant, by })
    }
}

/// Ends the process of one of the `running` sessions for `waking`. Returns whether any had to.
pub(super) fn end_one(pool: &Pool, running: &[Arc<Session>], waking: &Session) -> bool {
    let tally = Tally::new(running.iter().map(|session| session.holder), waking.holder);
    let lead = |session: &Session| tally.lead(session.holder, waking.holder);
    let mut by_lead = Vec::from_iter(running);
    by_lead.sort_by_cached_key(|own| Reverse((lead(own), tally.of(own.holder), own.idle_for())));
    // With a lead of one, the two would only change places.
    let mut over = by_lead.clone();
    over.retain(|session| lead(session).is_some_and(|lead| lead.by > 1));
    let is_due = |session: &Session| lead(session).is_some() || session.holder == waking.holder;
    if over.iter().any(|session| session.reap(Duration::ZERO))
        || (!pool.settings.load().stateful
            && by_lead.iter().any(|s| is_due(s) && s.reap(EVICT_AFTER)))
        || pool.siblings(waking).iter().any(|session| session.give_way().is_some())
    {
        return true;
    }
    // A lower limit costs no process its work that was running by then.
    let lowered_at = pool.changes.lock().lowered_at;
    over.retain(|session| session.started() > lowered_at);
    // The newest process has the least work to lose.
    over.sort_by_cached_key(|own| Reverse((lead(own), tally.of(own.holder), own.started())));
    let has_ended = over.iter().any(|session| session.preempt());
    if has_ended {
        tracing::warn!(
            "upstream {}: a busy process was stopped, because its caller had more than its share \
             of `max_processes`; raise that limit",
            pool.name
        );
    }
    has_ended
}

/// The session to forget: of those without a process, the oldest of whoever has the most.
pub(super) fn least_missed(sessions: &[Arc<Session>], asker: Holder) -> Option<&Arc<Session>> {
    let tally = Tally::new(sessions.iter().map(|session| session.holder), asker);
    let asleep = sessions.iter().filter_map(|session| Some((session, session.asleep_for()?)));
    asleep.max_by_key(|(session, time)| (tally.of(session.holder), *time)).map(|(own, _)| own)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_holder_over_its_share_has_a_lead() {
        let [hog, modest, small, new] =
            [(1, 1), (1, 2), (2, 1), (3, 1)].map(|(tenant, own)| Holder::numbered(tenant, own));
        let held = || [[hog; 8].as_slice(), &[modest], &[small; 3]].concat().into_iter();
        let lead = |holder, asker| Tally::new(held(), asker).lead(holder, asker).map(|own| own.by);
        assert_eq!([hog, modest, small].map(|own| lead(own, new)), [Some(9), None, None]);
        assert_eq!([hog, modest, small].map(|own| lead(own, modest)), [Some(7), None, None]);
        assert_eq!([hog, modest, small].map(|own| lead(own, hog)), [None; 3]);
    }

    #[test]
    fn where_there_are_more_tenants_than_room_each_is_over_its_share() {
        let [one, two, new] = [1, 2, 3].map(|tenant| Holder::numbered(tenant, 1));
        let lead = |asker| Tally::new([one, two].into_iter(), asker).lead(one, asker);
        assert_eq!((lead(new).map(|lead| lead.by), lead(two)), (Some(1), None));
    }
}
