//! Bytes or slots that are handed out fairly, and waited for in turn.
//!
//! Neither can be taken back, so something must stay free for those who hold nothing.

use std::{
    collections::HashSet,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{Holder, Ledger, rota::Rota};

pub(crate) struct Pool {
    capacity: usize,
    unit: Unit,
    state: Mutex<State>,
}

#[derive(PartialEq)]
enum Unit {
    /// They may be held for long, so the more someone holds, the more must stay free. A tenant can
    /// fill about three fifths of the pool, and a principal a third.
    Bytes,
    /// They soon come back, so only the last eighth is kept.
    Slots,
}

#[derive(Default)]
struct State {
    held: Ledger,
    /// Each belongs to a request or a process, so the limits on those bound this.
    waiting: Rota<Waiter>,
}

type Waiter = (usize, oneshot::Sender<Claim>);

/// Its bytes count against its holder until it is dropped.
pub(crate) struct Claim {
    pool: Arc<Pool>,
    holder: Holder,
    bytes: usize,
}

/// A place in the queue, which is given up when this is dropped.
pub(crate) struct Waiting {
    pool: Arc<Pool>,
    granted: oneshot::Receiver<Claim>,
}

struct Claimed(Bytes, #[expect(dead_code, reason = "held for its drop")] Arc<Claim>);

impl Pool {
    pub(super) fn of_bytes(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, unit: Unit::Bytes, state: Mutex::default() })
    }

    /// For work of which only so much may run at once.
    pub(crate) fn of_slots(capacity: usize) -> Arc<Self> {
        Arc::new(Self { capacity, unit: Unit::Slots, state: Mutex::default() })
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn held(&self) -> usize {
        self.state.lock().held.total()
    }

    pub(super) fn has_room(&self, holder: Holder, bytes: usize) -> bool {
        self.fits(&self.state.lock().held, holder, bytes)
    }

    /// Counts bytes that exist already, whether or not they fit.
    pub(crate) fn charge(self: &Arc<Self>, holder: Holder, bytes: usize) -> Claim {
        self.state.lock().held.add(holder, bytes);
        Claim { pool: self.clone(), holder, bytes }
    }

    /// More than the pool has is cut down to all of it.
    pub(crate) fn take(self: &Arc<Self>, holder: Holder, bytes: usize) -> Waiting {
        let (grant, granted) = oneshot::channel();
        self.change(|state| state.waiting.push(holder, (bytes.min(self.capacity), grant)));
        Waiting { pool: self.clone(), granted }
    }

    fn fits(&self, held: &Ledger, holder: Holder, bytes: usize) -> bool {
        let kept = match (&self.unit, held.of(holder)) {
            (Unit::Bytes, (tenant, principal)) => (tenant / 3 * 2).max(principal * 2),
            (Unit::Slots, (0, _)) => 0,
            (Unit::Slots, (_, 0)) => self.capacity / 16,
            (Unit::Slots, _) => self.capacity / 8,
        };
        bytes + kept + held.total() <= self.capacity
    }

    /// Takes the next one off the queue that fits, or that has given up.
    fn next(&self, State { held, waiting }: &mut State) -> Option<(Holder, Waiter)> {
        // Those who wait are large, and leave this for the many messages that are not.
        let spare = if self.unit == Unit::Bytes { self.capacity / 32 } else { 0 };
        // Otherwise a flood would retake each piece before enough is free for a larger claim.
        let has_much = |amount| self.unit == Unit::Bytes && amount > self.capacity / 16;
        let (mut other_tenant_waits, mut with_colleague) = (false, HashSet::new());
        for holder in waiting.holders() {
            match held.of(holder) {
                (tenant, _) if !has_much(tenant) => other_tenant_waits = true,
                (_, own) if !has_much(own) => _ = with_colleague.insert(holder.tenant),
                _ => {}
            }
        }
        waiting.pop(|holder, (bytes, grant)| {
            let (tenant, own) = held.of(holder);
            let must_yield = (has_much(tenant) && other_tenant_waits)
                || (has_much(own) && with_colleague.contains(&holder.tenant));
            grant.is_closed()
                || held.total() == 0
                || (!must_yield && self.fits(held, holder, bytes + spare))
        })
    }

    /// Makes a change, and serves those who then fit.
    fn change(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let (mut state, mut served) = (self.state.lock(), Vec::new());
        change(&mut state);
        while let Some((holder, (bytes, grant))) = self.next(&mut state) {
            if !grant.is_closed() {
                state.held.add(holder, bytes);
                served.push((grant, Claim { pool: self.clone(), holder, bytes }));
            }
        }
        // A claim that nobody takes is dropped, which takes the lock.
        drop(state);
        served.into_iter().for_each(|(grant, claim)| _ = grant.send(claim));
    }
}

impl Claim {
    /// Raises it to `bytes` if that takes no wait.
    pub(super) fn try_grow(&mut self, bytes: usize) -> bool {
        let (held, more) = (&mut self.pool.state.lock().held, bytes.saturating_sub(self.bytes));
        let fits = more == 0 || self.pool.fits(held, self.holder, more);
        if fits {
            held.add(self.holder, more);
            self.bytes += more;
        }
        fits
    }

    /// Sets it to what is really held, whether or not that fits.
    pub(crate) fn settle(&mut self, bytes: usize) {
        self.pool.change(|state| {
            state.held.remove(self.holder, self.bytes);
            state.held.add(self.holder, bytes);
        });
        self.bytes = bytes;
    }

    /// The claim then lasts as long as any part of `bytes` does.
    pub(crate) fn attach(self: Arc<Self>, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Claimed(bytes, self))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.settle(0);
    }
}

impl Future for Waiting {
    type Output = Claim;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Claim> {
        match Pin::new(&mut self.granted).poll(context) {
            Poll::Ready(Ok(claim)) => Poll::Ready(claim),
            // A pool drops nobody who still waits.
            _ => Poll::Pending,
        }
    }
}

impl Drop for Waiting {
    /// Those behind it may fit.
    fn drop(&mut self) {
        self.granted.close();
        self.pool.change(|_| {});
    }
}

impl AsRef<[u8]> for Claimed {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;

    fn pool(capacity: usize) -> Arc<Pool> {
        Pool::of_bytes(capacity)
    }

    /// Grants in `waiting` move to `held`. Returns whose they are.
    fn collect(waiting: &mut Vec<Waiting>, held: &mut Vec<Claim>) -> Vec<Holder> {
        let before = held.len();
        waiting.retain_mut(|own| own.now_or_never().map(|claim| held.push(claim)).is_none());
        held[before..].iter().map(|claim| claim.holder).collect()
    }

    #[test]
    fn tenants_are_served_in_turn_and_a_place_that_is_given_up_holds_nobody_back() {
        let (pool, [loud, quiet]) = (pool(100), [1, 2].map(|own| Holder::numbered(own, 1)));
        let mut held = vec![pool.charge(loud, 100)];
        let mut waiting = Vec::from_iter([loud, loud, loud, quiet].map(|own| pool.take(own, 60)));
        let mut served = Vec::new();
        while held.pop().is_some() {
            served.extend(collect(&mut waiting, &mut held));
        }
        assert_eq!(served, [loud, quiet, loud, loud]);

        let (_held, large) = (pool.charge(loud, 50), pool.take(quiet, 60));
        let mut small = pool.take(quiet, 10);
        assert!((&mut small).now_or_never().is_none());
        drop(large);
        assert!(small.now_or_never().is_some());
    }

    #[test]
    fn a_flood_leaves_a_slot_for_a_colleague_and_one_for_another_tenant() {
        let (pool, mut held) = (Pool::of_slots(16), Vec::new());
        let holders = [(1, 1), (1, 2), (1, 3), (2, 1)].map(|(a, b)| Holder::numbered(a, b));
        let served = holders.map(|holder| {
            let mut waiting = Vec::from_iter((0..20).map(|_| pool.take(holder, 1)));
            collect(&mut waiting, &mut held).len()
        });
        assert_eq!(served, [14, 1, 0, 1]);
    }

    #[test]
    fn a_flood_of_small_claims_does_not_starve_a_large_one() {
        for other in [Holder::numbered(2, 1), Holder::numbered(1, 2)] {
            let (pool, loud, mut held) = (pool(128), Holder::numbered(1, 1), Vec::new());
            let mut flood = Vec::from_iter((0..50).map(|_| pool.take(loud, 10)));
            collect(&mut flood, &mut held);
            let mut large = pool.take(other, 112);
            while (&mut large).now_or_never().is_none() {
                held.remove(0);
                assert!(flood.len() > 40);
                collect(&mut flood, &mut held);
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// These are the proportions of the default pool for answers, and its largest message.
        #[test]
        fn whatever_one_tenant_holds_another_gets_room(
            asks in prop::collection::vec((0..20u8, 1..=72usize), 0..60),
        ) {
            let pool = pool(252);
            let take = |(principal, bytes)| pool.take(Holder::numbered(1, principal), bytes);
            let _waiting = Vec::from_iter(asks.into_iter().map(take));
            prop_assert!(pool.take(Holder::numbered(2, 1), 64).now_or_never().is_some());
        }

        #[test]
        fn no_more_is_held_than_there_is_and_everyone_is_served_in_the_end(
            steps in prop::collection::vec((0..3u8, 0..3u8, 1..130usize, 0..4usize), 0..80),
        ) {
            let (pool, mut waiting, mut held) = (pool(100), Vec::new(), Vec::<Claim>::new());
            for (tenant, principal, bytes, step) in steps {
                match step {
                    0 if !held.is_empty() => drop(held.remove(bytes % held.len())),
                    1 if !waiting.is_empty() => drop(waiting.remove(bytes % waiting.len())),
                    _ => waiting.push(pool.take(Holder::numbered(tenant + 10, principal), bytes)),
                }
                collect(&mut waiting, &mut held);
                prop_assert_eq!(pool.held(), held.iter().map(|claim| claim.bytes).sum::<usize>());
                prop_assert!(pool.held() <= 100);
            }
            while held.pop().is_some() {
                collect(&mut waiting, &mut held);
            }
            prop_assert!(waiting.is_empty() && pool.held() == 0);
        }
    }
}
