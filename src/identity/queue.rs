//! Turns at an issuer, which nobody gets more of by asking more.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Each member of a group passes a gate of its own and then its group's, before it waits for a
/// turn. However many requests one has, only a few are ahead of anyone else's.
pub(super) struct Queue {
    at_once: usize,
    turns: Semaphore,
    hasher: RandomState,
    /// Each gate, with the number of requests that wait at it or have passed it.
    gates: Mutex<HashMap<u64, (Arc<Semaphore>, usize)>>,
}

/// Keeps a gate in the map.
struct Visit<'a> {
    queue: &'a Queue,
    key: u64,
    _passed: Option<OwnedSemaphorePermit>,
}

impl Queue {
    pub(super) fn new(at_once: usize) -> Self {
        let (hasher, gates) = Default::default();
        Self { at_once, turns: Semaphore::new(at_once), hasher, gates }
    }

    pub(super) async fn run<T>(
        &self,
        (group, member): (impl Hash, impl Hash),
        work: impl Future<Output = T>,
    ) -> T {
        let (own, shared) = (self.hasher.hash_one((&group, member)), self.hasher.hash_one(group));
        let _own = self.pass(own, self.at_once).await;
        let _shared = self.pass(shared, 2 * self.at_once).await;
        let _turn = self.turns.acquire().await;
        work.await
    }

    async fn pass(&self, key: u64, width: usize) -> Visit<'_> {
        let gate = {
            let mut gates = self.gates.lock();
            let (gate, visits) =
                gates.entry(key).or_insert_with(|| (Semaphore::new(width).into(), 0));
            *visits += 1;
            gate.clone()
        };
        let mut visit = Visit { queue: self, key, _passed: None };
        visit._passed = gate.acquire_owned().await.ok();
        visit
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let mut gates = self.queue.gates.lock();
        match gates.get_mut(&self.key) {
            Some((_, visits @ 2..)) => *visits -= 1,
            _ => _ = gates.remove(&self.key),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_delays_others_by_a_round_or_two_whatever_it_calls_itself() {
        for (members, quiet, rounds) in [(1, (2, 0), 2), (1, (1, 1), 2), (100, (2, 0), 3)] {
            let (queue, began) = (Queue::new(4), Instant::now());
            let ask = async |asker: (u32, u32)| {
                queue.run(asker, async { sleep(Duration::from_secs(1)).await }).await;
                began.elapsed().as_secs()
            };
            let askers = (0..100).map(|n| (1, n % members)).chain([quiet]);
            let ends = join_all(askers.map(ask)).await;
            assert_eq!((ends.last(), ends.iter().max()), (Some(&rounds), Some(&26)));
            assert!(queue.gates.lock().is_empty());
        }
    }
}
