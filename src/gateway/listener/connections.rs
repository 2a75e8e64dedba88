//! The open connections of one port, and which of them give way when it is full.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    net::IpAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::{
    config::Limits,
    fair::{Holder, Ledger},
    gateway::limits::quota::QuotaSlot,
};

/// A connection that was told to give way has closed by then, unless a request has just come.
const CLOSING_TIME: Duration = Duration::from_millis(250);
/// A stranger keeps its place this long, for its request to come and then for its answer. New
/// connections wait in the kernel meanwhile, so a burst of honest ones loses none.
const GREETING_TIME: Duration = Duration::from_millis(200);
const ANSWER_TIME: Duration = Duration::from_secs(5);
/// So many of the oldest strangers are searched for one that is idle.
const SEARCHED: usize = 32;

pub(crate) struct Connections {
    pub(crate) most: usize,
    /// Over HTTP/2 there may be more requests than connections.
    pub(crate) most_requests: usize,
    slots: Arc<Semaphore>,
    open: Mutex<Open>,
}

/// Both tables are in the order of arrival.
#[derive(Default)]
struct Open {
    /// No request on these has been admitted.
    strangers: BTreeMap<u64, (Instant, Weak<Connection>)>,
    known: BTreeMap<u64, Weak<Connection>>,
    arrivals: u64,
}

/// Its task holds one reference, and each request on it another.
pub(crate) struct Connection {
    pub(crate) peer: IpAddr,
    /// The connection counts against its latest caller.
    pub(crate) caller: Mutex<Option<(QuotaSlot, Holder)>>,
    pub(crate) all: Arc<Connections>,
    pub(super) requests: AtomicU64,
    pub(crate) is_http2: AtomicBool,
    pub(super) must_give_way: Notify,
    number: u64,
}

impl Connections {
    /// The limit on open files leaves room for no more than `possible`.
    pub(crate) fn new(wanted: usize, possible: usize) -> Arc<Self> {
        let (most, most_requests) =
            (wanted.min(possible), wanted.max(Limits::CONNECTIONS).min(possible));
        let slots = Arc::new(Semaphore::new(most));
        Arc::new(Self { most, most_requests, slots, open: Mutex::default() })
    }

    pub(crate) fn add(self: &Arc<Self>, peer: IpAddr) -> Arc<Connection> {
        let mut open = self.open.lock();
        open.arrivals += 1;
        let (number, all) = (open.arrivals, self.clone());
        let (caller, requests, is_http2, must_give_way) = Default::default();
        let connection =
            Arc::new(Connection { peer, caller, all, requests, is_http2, must_give_way, number });
        open.strangers.insert(number, (Instant::now(), Arc::downgrade(&connection)));
        connection
    }

    /// Returns `None` if the port is full and no connection can give way.
    pub(super) async fn make_room(&self) -> Option<OwnedSemaphorePermit> {
        loop {
            if let Ok(slot) = self.slots.clone().try_acquire_owned() {
                return Some(slot);
            }
            let leaving = self.choose_leaving()?;
            let pause = if leaving.is_empty() { GREETING_TIME / 8 } else { CLOSING_TIME };
            leaving.iter().filter_map(Weak::upgrade).for_each(|own| own.must_give_way.notify_one());
            if let Ok(slot) = timeout(pause, self.slots.clone().acquire_owned()).await {
                return slot.ok();
            }
        }
    }

    /// Strangers go first. A few are spared, since every caller is one until its request comes. The
    /// list is empty if some stranger has yet to have its time.
    fn choose_leaving(&self) -> Option<Vec<Weak<Connection>>> {
        let mut open = self.open.lock();
        if open.strangers.len() <= self.most / 16 {
            let known = Vec::from_iter(open.known.values().cloned());
            drop(open);
            let idle = idle_of_largest(known, self.most / 32 + 1);
            if !idle.is_empty() {
                return Some(idle);
            }
            open = self.open.lock();
        }
        open.strangers.first_key_value()?;
        let oldest = || open.strangers.iter().take(SEARCHED);
        let idle = oldest()
            .find(|(_, (came, own))| own.strong_count() == 1 && came.elapsed() >= GREETING_TIME);
        let chosen = idle.or_else(|| oldest().find(|(_, (came, _))| came.elapsed() >= ANSWER_TIME));
        let number = chosen.map(|(number, _)| *number);
        Some(Vec::from_iter(number.and_then(|number| Some(open.strangers.remove(&number)?.1))))
    }
}

/// Up to `count` idle connections, of the tenants and then the principals that have most.
fn idle_of_largest(known: Vec<Weak<Connection>>, count: usize) -> Vec<Weak<Connection>> {
    let (mut held, mut idle) = (Ledger::default(), Vec::new());
    for connection in known {
        let holder = connection.upgrade().and_then(|own| Some(own.caller.lock().as_ref()?.1));
        if let Some(holder) = holder {
            held.add(holder, 1);
            idle.extend((connection.strong_count() == 1).then_some((holder, connection)));
        }
    }
    idle.sort_by_cached_key(|(holder, _)| Reverse(held.of(*holder)));
    let largest = idle.first().map(|(holder, _)| holder.tenant);
    let of_largest = idle.into_iter().take_while(|(holder, _)| Some(holder.tenant) == largest);
    of_largest.take(count).map(|(_, connection)| connection).collect()
}

impl Connection {
    /// A request on it has been admitted for the first time.
    pub(crate) fn is_known_now(self: &Arc<Self>) {
        let mut open = self.all.open.lock();
        open.strangers.remove(&self.number);
        open.known.insert(self.number, Arc::downgrade(self));
    }

    pub(super) fn is_idle(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1
    }

    /// Returns once it has had no request for a whole `period`.
    pub(super) async fn left_idle(self: &Arc<Self>, period: Duration) {
        loop {
            let before = self.is_idle().then(|| self.requests.load(Relaxed));
            tokio::time::sleep(period).await;
            if self.is_idle() && before == Some(self.requests.load(Relaxed)) {
                return;
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut open = self.all.open.lock();
        open.strangers.remove(&self.number);
        open.known.remove(&self.number);
    }
}
