//! Who may add to something that cannot be taken back before it expires.

use crate::fair::{Holder, Ledger};

/// How much is held by everyone, by one holder's tenant, and by its principal.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Usage {
    pub(crate) total: u64,
    pub(crate) tenant: u64,
    pub(crate) principal: u64,
}

impl Usage {
    pub(in crate::lease) fn of(ledger: &Ledger, holder: Holder) -> Self {
        let (tenant, principal) = ledger.of(holder);
        Self { total: ledger.total() as u64, tenant: tenant as u64, principal: principal as u64 }
    }

    /// A holder may add while more is free than its tenant and its principal hold together. So the
    /// more it holds, the sooner it is refused, and what it must leave free is there for those who
    /// hold less. Alone, a principal gets a third of the `room`, and a tenant half.
    pub(crate) fn admits(self, room: u64) -> bool {
        self.tenant.saturating_add(self.principal) < room.saturating_sub(self.total)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ROOM: u64 = 900;

    fn fill(ledger: &mut Ledger, holder: Holder) -> u64 {
        while Usage::of(ledger, holder).admits(ROOM) {
            ledger.add(holder, 1);
        }
        Usage::of(ledger, holder).principal
    }

    #[test]
    fn one_who_takes_all_it_can_leaves_room_for_its_tenant_and_for_others() {
        let mut ledger = Ledger::default();
        let taken =
            [(1, 2), (1, 3), (2, 3)].map(|(t, p)| fill(&mut ledger, Holder::numbered(t, p)));
        assert_eq!(taken, [300, 100, 167]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// In each round the oldest record expires, and everyone tries to add some.
        #[test]
        fn greedy_tenants_end_up_even_whoever_came_first(tenants in 2..6u8, burst in 1..4u64) {
            let holders = Vec::from_iter((1..=tenants).map(|tenant| Holder::numbered(tenant, 9)));
            let (mut ledger, mut records) = (Ledger::default(), std::collections::VecDeque::new());
            records.resize(fill(&mut ledger, holders[0]) as usize, holders[0]);
            for _ in 0..ROOM {
                ledger.remove(records.pop_front().unwrap(), 1);
                for holder in holders.iter().flat_map(|own| (0..burst).map(|_| *own)) {
                    if Usage::of(&ledger, holder).admits(ROOM) {
                        ledger.add(holder, 1);
                        records.push_back(holder);
                    }
                }
                prop_assert!(Usage::of(&ledger, Holder::numbered(7, 9)).admits(ROOM));
            }
            let even = ROOM / (u64::from(tenants) + 2);
            let is_even = |own: &Holder| Usage::of(&ledger, *own).tenant.abs_diff(even) <= 4;
            prop_assert!(holders.iter().all(is_even));
        }
    }
}
