//! The room that `max_processes` gives. A reload can lower it below what is in use.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) struct Slots {
    free: Arc<Semaphore>,
    count: Mutex<Count>,
}

struct Count {
    max: usize,
    /// So many of the slots in use are above `max`, and vanish when they are given back.
    excess: usize,
}

/// A process holds one until it is dead.
pub(super) struct Slot {
    slots: Arc<Slots>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Slots {
    pub(super) fn new(max: usize) -> Arc<Self> {
        let count = Mutex::new(Count { max, excess: 0 });
        Arc::new(Self { free: Arc::new(Semaphore::new(max)), count })
    }

    pub(super) fn try_take(self: &Arc<Self>) -> Option<Slot> {
        let permit = self.free.clone().try_acquire_owned().ok()?;
        Some(Slot { slots: self.clone(), permit: Some(permit) })
    }

    /// Returns `None` once they are closed.
    pub(super) async fn take(self: &Arc<Self>) -> Option<Slot> {
        let permit = self.free.clone().acquire_owned().await.ok()?;
        Some(Slot { slots: self.clone(), permit: Some(permit) })
    }

    /// Returns whether more than `max` are in use.
    pub(super) fn resize(&self, max: usize) -> bool {
        let mut count = self.count.lock();
        let all = count.max + count.excess;
        self.free.add_permits(max.saturating_sub(all));
        let above = all.saturating_sub(max);
        *count = Count { max, excess: above - self.free.forget_permits(above) };
        count.excess > 0
    }

    pub(super) fn close(&self) {
        self.free.close();
    }

    pub(super) fn are_closed(&self) -> bool {
        self.free.is_closed()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut count = self.slots.count.lock();
        if let Some(permit) = self.permit.take()
            && count.excess > 0
        {
            count.excess -= 1;
            permit.forget();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_slot_is_free_exactly_while_fewer_than_the_limit_are_held(
            steps in prop::collection::vec((0..4u8, 1..6usize), 0..60),
        ) {
            let (slots, mut max, mut held) = (Slots::new(3), 3, Vec::new());
            for (step, size) in steps {
                match step {
                    0 => {
                        max = size;
                        prop_assert_eq!(slots.resize(max), held.len() > max);
                    }
                    1 => drop(held.pop()),
                    _ => {
                        let slot = slots.try_take();
                        prop_assert_eq!(slot.is_some(), held.len() < max);
                        held.extend(slot);
                    }
                }
            }
        }
    }
}
