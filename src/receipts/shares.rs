//! Whose the receipts on disk are, and who is refused as they near their cap.
//!
//! A tenant may hold some times as much as is still free, and a principal some times as much as its
//! tenant may still write. So one alone can use most of the room, and always leaves some to others.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::usage::{Account, Charge, Counts, Usage};
use crate::{
    lease::{Identity, ReceiptRoom},
    secret::Secret,
};

/// With these, a tenant alone can start calls up to 89% of the cap, and a principal alone up to 84%.
const TENANT_TIMES_FREE: u64 = 8;
const PRINCIPAL_TIMES_TENANTS_ROOM: u64 = 16;
/// Running work may go further, but that of one principal does not use up its tenant's share.
const RUNNING_TENANT_TIMES_FREE: u64 = 16;
const RUNNING_PRINCIPAL_TIMES_FREE: u64 = 7;

#[derive(Default)]
pub(super) struct Shares {
    /// Nobody is over a share before the receipts are nearly full.
    is_nearly_full: AtomicBool,
    free_bytes: AtomicU64,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    open: Usage,
    /// Each closed segment's size on disk is split as its lines are.
    tenants: Counts,
    principals: Counts,
}

impl Shares {
    pub(super) fn room_for(&self, caller: &Identity, secret: &Secret) -> ReceiptRoom {
        if !self.is_nearly_full.load(Relaxed) {
            return ReceiptRoom::Plenty;
        }
        let Account { tenant, principal } = Account::of_caller(caller, secret);
        let ledger = self.ledger.lock();
        let tenant = ledger.tenants.get(tenant) + ledger.open.tenants.get(tenant);
        let principal = ledger.principals.get(principal) + ledger.open.principals.get(principal);
        room(tenant, principal, self.free_bytes())
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.free_bytes.load(Relaxed)
    }

    pub(super) fn set_room(&self, free_bytes: u64, is_nearly_full: bool) {
        self.free_bytes.store(free_bytes, Relaxed);
        self.is_nearly_full.store(is_nearly_full, Relaxed);
    }

    pub(super) fn charge(&self, charges: &[Charge]) {
        let mut ledger = self.ledger.lock();
        charges.iter().for_each(|charge| ledger.open.add(*charge));
    }

    pub(super) fn with_open<T>(&self, use_it: impl FnOnce(&mut Usage) -> T) -> T {
        use_it(&mut self.ledger.lock().open)
    }

    /// A closed segment that took `before` bytes on disk now takes `after`.
    pub(super) fn resize(&self, usage: &Usage, before: u64, after: u64) {
        self.ledger.lock().resize(usage, before, after);
    }

    /// Counts the open segment as a closed one of `bytes`. `save` may leave the lightest out.
    pub(super) fn close(&self, bytes: u64, save: impl FnOnce(&mut Usage)) -> Usage {
        let mut ledger = self.ledger.lock();
        let mut usage = std::mem::take(&mut ledger.open);
        save(&mut usage);
        ledger.resize(&usage, 0, bytes);
        usage
    }
}

impl Ledger {
    fn resize(&mut self, usage: &Usage, before: u64, after: u64) {
        let part = |bytes: u64, of: u64| bytes.saturating_mul(of) / usage.bytes.max(1);
        let Self { tenants, principals, .. } = self;
        for (all, own) in [(tenants, &usage.tenants), (principals, &usage.principals)] {
            for (whose, bytes) in own.iter() {
                all.add(whose, part(bytes, after));
                all.subtract(whose, part(bytes, before));
            }
        }
    }
}

fn room(tenant_bytes: u64, principal_bytes: u64, free_bytes: u64) -> ReceiptRoom {
    let times_free = |times: u64| free_bytes.saturating_mul(times);
    if tenant_bytes > times_free(RUNNING_TENANT_TIMES_FREE)
        || principal_bytes > times_free(RUNNING_PRINCIPAL_TIMES_FREE)
    {
        return ReceiptRoom::None;
    }
    // Each byte that the tenant writes is also one less that is free.
    let lead = times_free(TENANT_TIMES_FREE).checked_sub(tenant_bytes);
    match lead.map(|lead| lead / (TENANT_TIMES_FREE + 1)) {
        Some(left) if principal_bytes <= left.saturating_mul(PRINCIPAL_TIMES_TENANTS_ROOM) => {
            ReceiptRoom::Plenty
        }
        _ => ReceiptRoom::ForRunningWork,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whoever_is_stopped_leaves_room_for_the_next_and_for_its_running_work() {
        let (mut free, mut tenants, mut stops) = (1_000_000, [0; 3], Vec::new());
        for tenant in [0, 0, 1, 2] {
            let mut own = 0;
            while room(tenants[tenant], own, free) == ReceiptRoom::Plenty {
                (own, tenants[tenant], free) = (own + 10, tenants[tenant] + 10, free - 10);
            }
            assert_eq!(room(tenants[tenant], own, free), ReceiptRoom::ForRunningWork);
            stops.push(own / 1000);
        }
        assert_eq!(stops, [836, 49, 95, 15]);
        assert_eq!(
            [876, 0].map(|own| room(876, own, 124)),
            [ReceiptRoom::None, ReceiptRoom::Plenty]
        );
    }
}
