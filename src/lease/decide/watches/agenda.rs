//! Which watch is decided next: the most urgent, but for the turns that go round the tenants.

use std::{collections::BTreeSet, ops::Bound};

use tokio::time::Instant;

use super::{Due, WatchId};

/// One turn in so many goes round the tenants, however much is urged or overdue.
const ROUND_SHARE: u32 = 4;
/// Such a turn looks at no more tenants than this. The next goes on from there.
const MAX_LOOKS: usize = 32;

/// The first half of a tenant's digest, since every watch has a copy.
pub(super) type Tenant = u64;

pub(super) struct Agenda {
    /// Nothing is due before it.
    began: Instant,
    all: BTreeSet<(Due, WatchId, Tenant)>,
    by_tenant: BTreeSet<(Tenant, Due, WatchId)>,
    taken: u32,
    /// The tenant that the round looks at next, or the one after it.
    next: Tenant,
}

impl Agenda {
    pub(super) fn insert(&mut self, tenant: Tenant, due: Due, id: WatchId) {
        self.all.insert((due, id, tenant));
        self.by_tenant.insert((tenant, due, id));
    }

    pub(super) fn remove(&mut self, tenant: Tenant, due: Due, id: WatchId) {
        self.all.remove(&(due, id, tenant));
        self.by_tenant.remove(&(tenant, due, id));
    }

    /// Removes the next watch that is due. Else says when one will be.
    pub(super) fn take(&mut self, generation: u64) -> Result<WatchId, Option<Instant>> {
        let now = Instant::now();
        let is_due = |due: Due| due.generation < Some(generation) || due.at <= now;
        let (due, id, tenant) = *self.all.first().ok_or(None)?;
        if !is_due(due) {
            return Err(Some(due.at));
        }
        self.taken = self.taken.wrapping_add(1);
        let is_round = self.taken.is_multiple_of(ROUND_SHARE);
        let in_turn = if is_round { self.go_round(tenant, is_due) } else { None };
        let (tenant, due, id) = in_turn.unwrap_or((tenant, due, id));
        self.remove(tenant, due, id);
        Ok(id)
    }

    /// The tenant that is `ahead` has the other turns for what is urged, so this one is for what is
    /// merely due.
    fn go_round(
        &mut self,
        ahead: Tenant,
        is_due: impl Fn(Due) -> bool,
    ) -> Option<(Tenant, Due, WatchId)> {
        let first = |tenant, generation| {
            let start = (tenant, Due { generation, at: self.began }, WatchId([0; 16]));
            self.by_tenant.range((Bound::Included(start), Bound::Unbounded)).next().copied()
        };
        for _ in 0..MAX_LOOKS {
            let head @ (tenant, ..) = first(self.next, None).or_else(|| first(0, None))?;
            self.next = tenant.wrapping_add(1);
            let found = if tenant == ahead { first(tenant, Some(0)) } else { Some(head) };
            if let Some(found) = found.filter(|(own, due, _)| *own == tenant && is_due(*due)) {
                return Some(found);
            }
        }
        None
    }
}

impl Default for Agenda {
    fn default() -> Self {
        let (all, by_tenant) = Default::default();
        Self { began: Instant::now(), all, by_tenant, taken: 0, next: 0 }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_tenants_backlog_holds_up_neither_another_tenant_nor_what_is_merely_due() {
        let (urged, routine) = (None, Some(1));
        for (backlog, tenant, generation) in
            [(urged, 2, urged), (urged, 2, routine), (routine, 2, routine), (urged, 1, routine)]
        {
            let (mut agenda, at) = (Agenda::default(), Instant::now());
            (0..200)
                .for_each(|n| agenda.insert(1, Due { generation: backlog, at }, WatchId([n; 16])));
            agenda.insert(tenant, Due { generation, at }, WatchId([200; 16]));
            let later = at + Duration::from_secs(1);
            agenda.insert(3, Due { generation: routine, at: later }, WatchId([201; 16]));
            let taken = Vec::from_iter(std::iter::from_fn(|| agenda.take(1).ok()));
            assert!(taken[..8].contains(&WatchId([200; 16])));
            assert_eq!((taken.len(), agenda.take(1)), (201, Err(Some(later))));
        }
    }
}
