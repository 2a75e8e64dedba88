//! The requests in flight of all callers. Each takes a connection to its server, and over HTTP/1.1
//! one from its client, so the last eighth of them is kept for those who have few.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    fair::{Holder, Ledger},
    lease::{Execution, Stop},
};

#[derive(Default)]
pub(crate) struct Crowd(Mutex<Ledger>);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entry {
    Free,
    /// It has less than its share, so someone with more should give way.
    AtOthersCost,
    OverShare,
}

impl Crowd {
    /// Counts the request whatever this returns, until [`Self::leave`].
    pub(super) fn enter(&self, holder: Holder, most: usize) -> Entry {
        let mut held = self.0.lock();
        let entry = match most.saturating_sub(held.total()) {
            free if free > most / 8 => Entry::Free,
            free => match held.is_below_average(holder) {
                (true, _) if free > 0 => Entry::AtOthersCost,
                // Its many principals must leave room for other tenants.
                (_, true) if free > most / 16 => Entry::AtOthersCost,
                _ => Entry::OverShare,
            },
        };
        held.add(holder, 1);
        entry
    }

    pub(super) fn leave(&self, holder: Holder) {
        self.0.lock().remove(holder, 1);
    }

    /// Ends one of the `streams` of whoever has most, if that is more than `newcomer` has. No call
    /// is lost by that, and the client may open it again once there is room.
    pub(crate) fn end_a_stream(&self, streams: Vec<Arc<Execution>>, newcomer: Holder) {
        let held = self.0.lock();
        let size = |stream: &Arc<Execution>| held.of(stream.request.question.caller.holder);
        let mut larger = Vec::from_iter(streams.iter().filter(|own| size(own) > held.of(newcomer)));
        larger.sort_by_cached_key(|own| size(own));
        drop(held);
        larger.into_iter().rev().find(|stream| stream.stop(Stop::Shutdown));
    }
}
