//! The ends of calls that are not written yet. Many share a line, so that one costs a few bytes.

use parking_lot::Mutex;

use crate::lease::{Ended, Receipt};

/// These take 4 MiB. They are written every second, and past this many an outcome stays unknown.
const MAX_WAITING: usize = 130_000;
/// A search reads a whole line for one outcome.
const PER_LINE: usize = 256;

#[derive(Default)]
pub(super) struct Outcomes(Mutex<Vec<Ended>>);

impl Outcomes {
    pub(super) fn push(&self, ended: Ended) {
        let mut waiting = self.0.lock();
        if waiting.len() < MAX_WAITING {
            waiting.push(ended);
        }
    }

    pub(super) fn take(&self) -> Vec<Receipt> {
        let waiting = std::mem::take(&mut *self.0.lock());
        waiting.chunks(PER_LINE).map(|calls| Receipt::Outcomes(calls.into())).collect()
    }
}
