//! Counting what each holder has open.

use std::sync::Arc;

use dashmap::DashMap;

use crate::secret::Digest;

#[derive(Default)]
pub(crate) struct Quota(Arc<DashMap<Digest, usize>>);

/// It counts against its holder until it is dropped.
pub(crate) struct QuotaSlot {
    pub(crate) holder: Digest,
    /// Its holder was at the limit already.
    pub(crate) in_headroom: bool,
    counts: Arc<DashMap<Digest, usize>>,
}

impl Quota {
    pub(crate) fn take(&self, holder: Digest, limit: usize, headroom: usize) -> Option<QuotaSlot> {
        let mut count = self.0.entry(holder).or_default();
        if *count >= limit + headroom {
            return None;
        }
        *count += 1;
        Some(QuotaSlot { holder, in_headroom: *count > limit, counts: self.0.clone() })
    }
}

impl Drop for QuotaSlot {
    fn drop(&mut self) {
        self.counts.remove_if_mut(&self.holder, |_, count| {
            *count -= 1;
            *count == 0
        });
    }
}
