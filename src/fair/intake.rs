//! Finding memory for a long message while it arrives. Its sender waits meanwhile, unread.

use std::sync::Arc;

use super::{Claim, Holder, memory::Way, pool::Waiting};

/// Changing a message's id then moves no text to a larger buffer.
const SLACK_BYTES: usize = 4096;

/// It serves one message after another.
pub(crate) struct Intake {
    way: &'static Way,
    holder: Holder,
    /// The message has no more than this.
    most: usize,
    is_declared: bool,
    growing: Option<Claim>,
    waiting: Option<Waiting>,
    whole: Option<Claim>,
}

/// The message would not fit, even alone.
pub(crate) struct OverBudget;

impl Intake {
    /// `declared` is the message's length, if it states one. The caller enforces `limit`.
    pub(crate) fn new(
        way: &'static Way,
        holder: Holder,
        declared: Option<usize>,
        limit: usize,
    ) -> Self {
        let (most, is_declared) = (declared.unwrap_or(limit), declared.is_some());
        Self { way, holder, most, is_declared, growing: None, waiting: None, whole: None }
    }

    /// Waits until the message may have so many `bytes`. It keeps its place if it is cancelled.
    pub(crate) async fn make_room(&mut self, bytes: usize) -> Result<(), OverBudget> {
        let (Way { whole, growing }, holder) = (self.way, self.holder);
        let known = if self.is_declared { self.most } else { bytes };
        if known > self.way.largest() {
            return Err(OverBudget);
        }
        if self.whole.is_some() {
            return Ok(());
        }
        // A buffer doubles.
        let wanted = with_index(if self.is_declared { known } else { known.next_power_of_two() });
        if self.waiting.is_none()
            && wanted <= growing.capacity() / 3
            && whole.has_room(holder, wanted)
            && self.growing.get_or_insert_with(|| growing.charge(holder, 0)).try_grow(wanted)
        {
            return Ok(());
        }
        let all = with_index(self.most);
        self.whole = Some(self.waiting.get_or_insert_with(|| whole.take(holder, all)).await);
        (self.growing, self.waiting) = (None, None);
        Ok(())
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Once there is room for a declared length, its buffer need not grow in steps.
    pub(crate) fn reserve(&self, text: &mut Vec<u8>) {
        if self.is_declared && text.capacity() < self.most && super::turns::is_long(text.len()) {
            _ = text.try_reserve_exact((self.most + SLACK_BYTES).saturating_sub(text.len()));
        }
    }

    /// The message is whole and takes so many `bytes`. Returns its claim, if it needed one.
    pub(crate) fn finish(&mut self, bytes: usize) -> Option<Arc<Claim>> {
        self.waiting = None;
        let claim = match (self.whole.take(), self.growing.take()) {
            (Some(mut claim), _) => {
                claim.settle(bytes);
                claim
            }
            (None, Some(_growing)) => self.way.whole.charge(self.holder, bytes),
            (None, None) => return None,
        };
        Some(Arc::new(claim))
    }
}

fn with_index(bytes: usize) -> usize {
    bytes + bytes / 8
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;
    use crate::fair::memory::Budget;

    const BUDGET: usize = 1 << 16;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn messages_that_arrive_together_all_finish_within_the_budget(
            messages in prop::collection::vec((0..4u8, 0..3u8, 1..28_000usize, any::<bool>()), 1..40),
        ) {
            let budget: &Budget = Box::leak(Box::new(Budget::new(BUDGET)));
            let mut arriving = Vec::from_iter(messages.into_iter().map(|(tenant, own, length, says)| {
                let holder = Holder::numbered(tenant + 10, own);
                (Intake::new(&budget.answers, holder, says.then_some(length), 28_000), 0, length)
            }));
            let mut unread = Vec::new();
            while !arriving.is_empty() {
                let mut has_moved = false;
                arriving.retain_mut(|(intake, read, length)| {
                    let next = (*read + 300).min(*length);
                    if intake.make_room(next).now_or_never().is_some_and(|room| room.is_ok()) {
                        (*read, has_moved) = (next, true);
                    }
                    assert!(budget.held() <= BUDGET / 16 * 9);
                    unread.extend((read == length).then(|| intake.finish(*length)));
                    read < length
                });
                prop_assert!(has_moved || unread.pop().is_some(), "all of them wait");
            }
            drop(unread);
            prop_assert_eq!(budget.held(), 0);
        }
    }
}
