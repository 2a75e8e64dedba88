//! Which upstreams are being drained. The store has the last order for each.
//!
//! With Redis, each replica also keeps a copy, by which it starts while Redis is down and puts back
//! what Redis has lost.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::servers::Servers;
use crate::{
    clock::{self, UnixMs},
    lease::{Authority, OPERATOR, StoreError, Table},
};

const VERSION: u32 = 1;
/// The name of this replica's copy.
const NOTE: &str = "drains/1";
/// A replica that was not told of an order finds it this soon.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A Redis that hangs must not hold up a start or a list.
const STORE_TIME: Duration = Duration::from_millis(700);
/// An order is kept for good, since an older copy would otherwise bring its drain back.
const KEPT_FOR: UnixMs = 36_500 * clock::DAY_MS;

/// An operator's order to drain an upstream, or to resume it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Order {
    v: u32,
    drains: bool,
    /// Of two orders for one upstream, the later counts.
    pub(crate) at: UnixMs,
    pub(crate) operator: Option<Arc<str>>,
    pub(crate) reason: Option<String>,
}

type Orders = BTreeMap<String, Order>;

pub(crate) struct Drains {
    authority: Arc<Authority>,
    servers: Arc<Servers>,
    known: Mutex<Known>,
    /// What this replica's copy holds.
    noted: tokio::sync::Mutex<Orders>,
}

#[derive(Default)]
struct Known {
    orders: Orders,
    /// The gateway has started, and the store has not answered since.
    is_unread: bool,
}

impl Drains {
    pub(super) fn new(authority: Arc<Authority>, servers: Arc<Servers>) -> Self {
        Self { authority, servers, known: Mutex::default(), noted: Default::default() }
    }

    /// Comes before the gateway serves.
    pub(crate) async fn load(&self) -> Result<(), StoreError> {
        let (store, cipher) = (&self.authority.store, &self.authority.secret.cipher);
        let noted = store.get(Table::Notes, NOTE).await?;
        let orders = noted.and_then(|text| cipher.decrypt(NOTE.as_bytes(), &text));
        *self.known.lock() = Known { orders: orders.unwrap_or_default(), is_unread: true };
        self.apply();
        self.try_refresh().await;
        Ok(())
    }

    /// Returns the order under which `upstream` drains, if it does.
    pub(crate) fn of(&self, upstream: &str) -> Option<Order> {
        self.known.lock().orders.get(upstream).filter(|order| order.drains).cloned()
    }

    /// Stores an order, and puts it in force here. Returns `false` if that changes nothing.
    pub(crate) async fn order(
        &self,
        upstream: &str,
        drains: bool,
        reason: Option<String>,
    ) -> Result<bool, StoreError> {
        let stored = self.read().await?.remove(&key(upstream));
        let last = self.known.lock().orders.get(upstream).cloned();
        if last.as_ref().is_some_and(|last| last.drains) == drains {
            return Ok(false);
        }
        let at = clock::now().max(last.map_or(0, |last| last.at.saturating_add(1)));
        let order = Order { v: VERSION, drains, at, operator: OPERATOR.try_get().ok(), reason };
        if !self.swap(upstream, stored, &order).await? {
            return Err(StoreError("another operator has just changed this; try again".into()));
        }
        self.take([(upstream.to_owned(), order)]).await;
        Ok(true)
    }

    /// Puts the store's orders in force here.
    pub(crate) async fn refresh(&self) -> Result<(), StoreError> {
        self.read().await.map(drop)
    }

    /// If the store does not answer soon, the orders stay as they were.
    pub(crate) async fn try_refresh(&self) {
        _ = timeout(STORE_TIME, self.refresh()).await;
    }

    /// Tells each upstream whether it drains. A reload may bring one that has not been told.
    pub(crate) fn apply(&self) {
        let known = self.known.lock();
        for (name, upstream) in self.servers.upstreams.load().iter() {
            let drains = known.orders.get(&**name).is_some_and(|order| order.drains);
            // A public upstream keeps working while the store is down.
            upstream.set_drain(drains, !known.is_unread || upstream.settings.public);
        }
    }

    /// Follows what is ordered at other replicas. Returns only if there can be none.
    pub(super) async fn follow(&self) {
        while self.authority.store.shared().is_some() {
            sleep(LOOK_EVERY).await;
            _ = self.refresh().await;
        }
    }

    /// Takes up the store's records, and returns them.
    async fn read(&self) -> Result<HashMap<String, String>, StoreError> {
        let mut stored = HashMap::from_iter(self.authority.store.all(Table::Drains).await?);
        let opened = Orders::from_iter(stored.iter().filter_map(|(key, text)| {
            let upstream = key.strip_prefix("1/")?;
            let order: Order = self.authority.secret.cipher.decrypt(&context(upstream), text)?;
            (order.v == VERSION).then(|| (upstream.to_owned(), order))
        }));
        let mut has_put_back = false;
        for (upstream, order) in self.take(opened.clone()).await {
            let old = stored.get(&key(&upstream)).cloned();
            if opened.get(&upstream).map_or(old.is_none(), |theirs| theirs.at < order.at) {
                has_put_back |= self.swap(&upstream, old, &order).await.unwrap_or(false);
            }
        }
        if has_put_back {
            stored = HashMap::from_iter(self.authority.store.all(Table::Drains).await?);
        }
        Ok(stored)
    }

    /// Puts those of `orders` in force that are news. Returns all that are in force.
    async fn take(&self, orders: impl IntoIterator<Item = (String, Order)>) -> Orders {
        {
            let mut known = self.known.lock();
            known.is_unread = false;
            for (upstream, order) in orders {
                if known.orders.get(&upstream).is_none_or(|own| own.at < order.at) {
                    known.orders.insert(upstream, order);
                }
            }
        }
        self.apply();
        let (store, mut noted) = (&self.authority.store, self.noted.lock().await);
        let orders = self.known.lock().orders.clone();
        if store.shared().is_some()
            && *noted != orders
            && let Ok(text) = self.authority.secret.cipher.encrypt(NOTE.as_bytes(), &orders)
            && store.put(Table::Notes, NOTE, text, None).await.is_ok()
        {
            noted.clone_from(&orders);
        }
        orders
    }

    async fn swap(
        &self,
        upstream: &str,
        old: Option<String>,
        order: &Order,
    ) -> Result<bool, StoreError> {
        let new = self.authority.secret.cipher.encrypt(&context(upstream), order)?;
        let until = order.at.saturating_add(KEPT_FOR);
        self.authority.store.swap(Table::Drains, &key(upstream), old, new, until).await
    }
}

fn key(upstream: &str) -> String {
    format!("1/{upstream}")
}

fn context(upstream: &str) -> Vec<u8> {
    format!("drain {upstream}").into_bytes()
}
