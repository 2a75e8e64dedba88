//! How much of something each tenant and each principal holds.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::Holder;
use crate::secret::Digest;

/// Only those who hold something are in it.
#[derive(Default)]
pub(crate) struct Ledger {
    total: usize,
    tenants: HashMap<Digest, Tenant>,
    principals: HashMap<Digest, usize>,
}

#[derive(Default, Clone, Copy)]
struct Tenant {
    held: usize,
    principals: usize,
}

impl Ledger {
    pub(crate) fn add(&mut self, holder: Holder, amount: usize) {
        if amount > 0 {
            let own = self.principals.entry(holder.principal).or_default();
            let tenant = self.tenants.entry(holder.tenant).or_default();
            tenant.principals += usize::from(*own == 0);
            *own += amount;
            tenant.held += amount;
            self.total += amount;
        }
    }

    pub(crate) fn remove(&mut self, holder: Holder, amount: usize) {
        let (Entry::Occupied(mut own), Entry::Occupied(mut tenant)) =
            (self.principals.entry(holder.principal), self.tenants.entry(holder.tenant))
        else {
            return;
        };
        let amount = amount.min(*own.get());
        *own.get_mut() -= amount;
        tenant.get_mut().held -= amount;
        self.total -= amount;
        if *own.get() == 0 {
            own.remove();
            tenant.get_mut().principals -= 1;
        }
        if tenant.get().held == 0 {
            tenant.remove();
        }
    }

    pub(crate) fn total(&self) -> usize {
        self.total
    }

    /// What the holder's tenant holds, and what its principal does.
    pub(crate) fn of(&self, holder: Holder) -> (usize, usize) {
        let tenant = self.tenants.get(&holder.tenant).map_or(0, |tenant| tenant.held);
        (tenant, self.principals.get(&holder.principal).copied().unwrap_or(0))
    }

    /// Whether the tenant holds less than the average one does, and whether the principal does
    /// within its tenant.
    pub(crate) fn is_below_average(&self, holder: Holder) -> (bool, bool) {
        let (tenant, own) = self.of(holder);
        let principals = self.tenants.get(&holder.tenant).map_or(0, |tenant| tenant.principals);
        (tenant * self.tenants.len() < self.total, own * principals < tenant)
    }
}
