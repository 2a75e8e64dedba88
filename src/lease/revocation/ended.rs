//! The sessions and executions that have ended, and how many each holder has.
//!
//! None is forgotten before its handles expire. A holder's share limits only how many it may add.

use std::collections::HashMap;

use dashmap::{DashMap, Entry};
use parking_lot::Mutex;
use slab::Slab;
use uuid::Uuid;

use crate::{
    clock::UnixMs,
    fair::{Holder, Ledger},
    lease::Usage,
};

#[derive(Default)]
pub(super) struct Ended {
    /// There may be millions, so each has 16 bytes: half of its id, which has 62 random bits, its
    /// expiry in seconds, and its account. A collision could only end something early.
    ids: DashMap<u64, (u32, u32)>,
    accounts: Mutex<Accounts>,
}

#[derive(Default)]
struct Accounts {
    counts: Slab<(Holder, u32)>,
    places: HashMap<Holder, usize>,
    ledger: Ledger,
}

impl Ended {
    /// Returns whether it is new. What has no holder counts only toward the total.
    pub(super) fn insert(&self, id: Uuid, until: UnixMs, holder: Option<Holder>) -> bool {
        let until = u32::try_from(until.div_ceil(1000)).unwrap_or(u32::MAX);
        match self.ids.entry(fold(id)) {
            Entry::Occupied(mut known) => {
                known.get_mut().0 = until.max(known.get().0);
                false
            }
            Entry::Vacant(place) => {
                place.insert((until, self.accounts.lock().add(holder.unwrap_or(Holder::GATEWAY))));
                true
            }
        }
    }

    pub(super) fn contains(&self, id: Uuid) -> bool {
        self.ids.contains_key(&fold(id))
    }

    pub(super) fn usage(&self, holder: Holder) -> Usage {
        Usage::of(&self.accounts.lock().ledger, holder)
    }

    pub(super) fn purge(&self, now: UnixMs) {
        self.ids.retain(|_, &mut (until, account)| {
            let stays = until == u32::MAX || u64::from(until) * 1000 > now;
            if !stays {
                self.accounts.lock().remove(account as usize);
            }
            stays
        });
        if self.ids.len() < self.ids.capacity() / 4 {
            self.ids.shrink_to_fit();
        }
    }
}

impl Accounts {
    fn add(&mut self, holder: Holder) -> u32 {
        let place = *self.places.entry(holder).or_insert_with(|| self.counts.insert((holder, 0)));
        self.counts.get_mut(place).into_iter().for_each(|(_, count)| *count += 1);
        self.ledger.add(holder, 1);
        place as u32
    }

    fn remove(&mut self, place: usize) {
        let Some((holder, count)) = self.counts.get_mut(place) else { return };
        *count -= 1;
        self.ledger.remove(*holder, 1);
        if *count == 0 {
            self.places.remove(holder);
            self.counts.remove(place);
        }
    }
}

fn fold(id: Uuid) -> u64 {
    let (high, low) = id.as_u64_pair();
    high ^ low
}
