//! What each operator has lately left a receipt for, so that repeats cannot fill the receipts' cap.

use std::{sync::Arc, time::Duration};

use moka::sync::Cache;

use super::Operator;
use crate::lease::{Authority, Event, Unwritten};

const ONE_RECEIPT_IN: Duration = Duration::from_secs(60);
const MAX_BYTES: u64 = 1 << 20;
/// What the cache takes for each entry, beside its words.
const ENTRY_BYTES: usize = 256;

#[derive(Clone)]
pub(super) struct Lately(Cache<(Arc<str>, String), ()>);

impl Lately {
    /// Returns once `event`, or one of the same `likeness`, is written.
    pub(super) async fn record(
        &self,
        authority: &Authority,
        operator: &Operator,
        likeness: String,
        event: Event,
    ) -> Result<(), Unwritten> {
        let key = (operator.name.clone(), likeness);
        if !self.0.contains_key(&key) {
            authority.record(event).await?;
            self.0.insert(key, ());
        }
        Ok(())
    }
}

impl Default for Lately {
    fn default() -> Self {
        let bytes = |(operator, likeness): &(Arc<str>, String), _: &()| {
            (ENTRY_BYTES + operator.len() + likeness.len()).try_into().unwrap_or(u32::MAX)
        };
        Self(
            Cache::builder()
                .max_capacity(MAX_BYTES)
                .weigher(bytes)
                .time_to_live(ONE_RECEIPT_IN)
                .build(),
        )
    }
}
