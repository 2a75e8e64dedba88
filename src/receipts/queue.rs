//! The receipts that are not written yet.
//!
//! A receipt that is waited for belongs to a request, and the limits on requests bound those. The
//! others are counted here, in bytes. A tenant may have as many as are still free, so it leaves half.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crossbeam_queue::ArrayQueue;
use tokio::sync::oneshot;

use crate::lease::{Caller, Details, Field, Happening, Receipt, Unwritten};

const LENGTH: usize = 65_536;
/// Past its share of this, a tenant's calls wait for their receipts.
const LAGGING_BYTES: usize = 6 << 20;
/// Past its share of this, a tenant's events and rechecks are not recorded.
const EVENT_BYTES: usize = 12 << 20;
/// The rest is for revocations and cancels, which wait here while the disk fails.
const MAX_BYTES: usize = 16 << 20;
/// What a receipt takes beside its names and its question.
const RECEIPT_BYTES: usize = 512;

pub(super) struct Queue {
    entries: ArrayQueue<Box<Queued>>,
    bytes: AtomicUsize,
    /// Tenants share these by their hash, which needs no lock and no table that grows.
    bytes_by_tenant: [AtomicUsize; 256],
}

pub(super) struct Queued {
    /// This is `None` for a caller who only waits until the earlier receipts are on disk.
    pub(super) entry: Option<Receipt>,
    pub(super) written: Option<oneshot::Sender<()>>,
    /// An estimate of the memory that it holds.
    pub(super) bytes: usize,
    tenant: u8,
}

impl Queue {
    pub(super) fn new() -> Self {
        let bytes_by_tenant = std::array::from_fn(|_| 0.into());
        Self { entries: ArrayQueue::new(LENGTH), bytes: 0.into(), bytes_by_tenant }
    }

    /// Whether `caller` must wait for its receipts. What lags must also fit in the `free` part of the
    /// cap, or a flood would fill that before it is refused.
    pub(super) fn is_behind(&self, caller: &Caller, free: u64) -> bool {
        let most = usize::try_from(free / 8).map_or(LAGGING_BYTES, |own| own.min(LAGGING_BYTES));
        !self.is_within(tenant_of(caller), most)
    }

    pub(super) fn has_room(&self, queued: &Queued) -> bool {
        let fits = || match &queued.entry {
            Some(receipt) if ends_access(receipt) => self.bytes.load(Relaxed) < MAX_BYTES,
            _ => self.is_within(queued.tenant, EVENT_BYTES),
        };
        !self.entries.is_full() && (queued.written.is_some() || fits())
    }

    pub(super) fn push(&self, queued: Box<Queued>) -> Result<(), Unwritten> {
        if queued.written.is_none() {
            self.counters(queued.tenant).for_each(|own| _ = own.fetch_add(queued.bytes, Relaxed));
        }
        self.entries.push(queued).map_err(|queued| self.release(&queued)).or(Err(Unwritten))
    }

    /// The entry still counts until [`Self::release`].
    pub(super) fn pop(&self) -> Option<Queued> {
        self.entries.pop().map(|queued| *queued)
    }

    pub(super) fn release(&self, queued: &Queued) {
        if queued.written.is_none() && queued.bytes > 0 {
            self.counters(queued.tenant).for_each(|own| _ = own.fetch_sub(queued.bytes, Relaxed));
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    fn is_within(&self, tenant: u8, most: usize) -> bool {
        let own = self.bytes_by_tenant.get(usize::from(tenant)).map_or(0, |own| own.load(Relaxed));
        own == 0 || own + self.bytes.load(Relaxed) < most
    }

    fn counters(&self, tenant: u8) -> impl Iterator<Item = &AtomicUsize> {
        self.bytes_by_tenant.get(usize::from(tenant)).into_iter().chain([&self.bytes])
    }
}

impl Queued {
    pub(super) fn new(entry: Option<Receipt>, written: Option<oneshot::Sender<()>>) -> Box<Self> {
        let (bytes, tenant) = match &entry {
            Some(Receipt::Decision(decision)) => {
                let caller = &decision.question.caller;
                let items =
                    decision.items.as_ref().map(|own| own.packed.len() + 2 * own.answers.len());
                // The receipt may be all that still holds the caller.
                let groups = &caller.identity.groups;
                let groups = groups.len() * groups.first().map_or(0, |own| 32 + own.len());
                (3 * decision.question.bytes + groups + items.unwrap_or(0), tenant_of(caller))
            }
            Some(Receipt::Event(event)) => {
                let names = event.names.iter().map(|(_, name)| name).chain(&event.reason);
                let tenant = event.names.iter().find(|(field, _)| *field == Field::Tenant);
                let tenant = BuildHasherDefault::<DefaultHasher>::default().hash_one(tenant);
                let details = event.details.as_ref().map_or(0, Details::bytes);
                // A tree of values takes several times as much as its text.
                (names.map(String::len).sum::<usize>() + 4 * details, tenant as u8)
            }
            Some(Receipt::Summary { .. } | Receipt::Outcomes(_)) | None => (0, 0),
        };
        Box::new(Self { entry, written, bytes: RECEIPT_BYTES + bytes, tenant })
    }

    /// A receipt of the writer's own, which never was in the queue.
    pub(super) fn uncounted(receipt: Receipt) -> Self {
        Self { entry: Some(receipt), written: None, bytes: 0, tenant: 0 }
    }
}

pub(super) fn ends_access(receipt: &Receipt) -> bool {
    use Happening::*;
    let Receipt::Event(event) = receipt else { return false };
    matches!(
        event.what,
        Revoked
            | CutOff
            | Signal { .. }
            | Invalidated
            | Cancelled { .. }
            | KeyRotated
            | KeyUpdated
            | KeyNotIssued
    )
}

fn tenant_of(caller: &Caller) -> u8 {
    caller.holder.tenant.0[0]
}
