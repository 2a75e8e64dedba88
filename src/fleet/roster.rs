//! Which replicas there are. One that has stopped stays listed for as long as its receipts would be
//! kept, so that an auditor is told what is missing.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::address::Address;
use crate::{
    clock::{self, UnixMs},
    lease::{Store, StoreError, Table},
    secret::Secret,
};

const VERSION: u32 = 1;
/// Each replica keeps a copy under this name, since Redis can lose its data or be down.
const NOTE: &str = "replicas";
/// A record is renewed this often, and so `seen_at` is no more exact.
pub(super) const RENEWAL: Duration = Duration::from_secs(3600);
/// A Redis that hangs must not hold up a revocation's preview.
const STORE_TIME: Duration = Duration::from_millis(700);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    v: u32,
    /// An earlier release publishes none.
    pub(crate) address: Option<Address>,
    /// It differs at each start, so that no call to an earlier process can be played again.
    pub(super) instance: String,
    /// Of two records, the later counts.
    pub(crate) seen_at: UnixMs,
    /// An operator has said that it will not return.
    is_forgotten: bool,
}

type Members = BTreeMap<String, Member>;

pub(super) struct Roster {
    store: Arc<dyn Store>,
    secret: Arc<Secret>,
    /// How long a silent replica stays listed.
    lifetime: Duration,
    known: Mutex<Members>,
}

impl Member {
    pub(super) fn new(address: Option<Address>, instance: String) -> Self {
        Self { v: VERSION, address, instance, seen_at: clock::now(), is_forgotten: false }
    }
}

impl Roster {
    pub(super) async fn load(
        store: Arc<dyn Store>,
        secret: Arc<Secret>,
        retention: Duration,
    ) -> Result<Self, StoreError> {
        let noted = store.get(Table::Notes, NOTE).await?;
        let known = noted.and_then(|text| secret.cipher.decrypt(NOTE.as_bytes(), &text));
        let lifetime = retention.saturating_add(2 * RENEWAL);
        Ok(Self { store, secret, lifetime, known: Mutex::new(known.unwrap_or_default()) })
    }

    /// Returns the replicas as the store has them now or, if it does not answer, as it had them.
    pub(super) async fn members(&self) -> Members {
        if self.store.shared().is_none() {
            return Members::new();
        }
        _ = timeout(STORE_TIME, self.read()).await;
        let mut members = self.known.lock().clone();
        members.retain(|_, member| !member.is_forgotten);
        members
    }

    /// Makes `member` the record of `name`, whatever the clock of an earlier one said.
    pub(super) async fn publish(&self, name: &str, mut member: Member) -> Result<(), StoreError> {
        let stored = self.read().await?;
        let known = {
            let mut known = self.known.lock();
            let earlier = known.get(name).map_or(0, |earlier| earlier.seen_at);
            member.seen_at = member.seen_at.max(earlier.saturating_add(1));
            known.insert(name.into(), member);
            known.clone()
        };
        self.note(&known).await?;
        // This also puts back what Redis has lost. A guess would race with the replica's own record.
        let own = name;
        for (name, member) in known.into_iter().filter(|(_, member)| !member.is_guess()) {
            let old = stored.get(&name);
            if old.and_then(|text| self.open(&name, text)).as_ref() != Some(&member) {
                let new = self.secret.cipher.encrypt(&context(&name), &member)?;
                let until = member.seen_at.saturating_add(clock::millis(self.lifetime));
                let is_put =
                    self.store.swap(Table::Replicas, &name, old.cloned(), new, until).await?;
                if !is_put && name == own {
                    return Err(StoreError(
                        "another replica changed the same record; try again".into(),
                    ));
                }
            }
        }
        Ok(())
    }

    pub(super) async fn forget(&self, name: &str) -> Result<(), StoreError> {
        self.publish(name, Member { is_forgotten: true, ..Member::new(None, String::new()) }).await
    }

    /// Takes up what the store knows, and returns its records.
    async fn read(&self) -> Result<BTreeMap<String, String>, StoreError> {
        let stored = BTreeMap::from_iter(self.store.all(Table::Replicas).await?);
        let alive = self.store.shared().map(|shared| shared.alive()).unwrap_or_default();
        let mut known = self.known.lock();
        for (name, text) in &stored {
            if let Some(member) = self.open(name, text)
                && known.get(name).is_none_or(|own| own.seen_at <= member.seen_at || own.is_guess())
            {
                known.insert(name.clone(), member);
            }
        }
        for name in alive.iter() {
            let guess = Member::new(None, String::new());
            if known.get(name).is_none_or(Member::is_guess) {
                known.insert(name.clone(), guess);
            }
        }
        let oldest = clock::now().saturating_sub(clock::millis(self.lifetime));
        known.retain(|_, member| member.seen_at > oldest);
        Ok(stored)
    }

    async fn note(&self, known: &Members) -> Result<(), StoreError> {
        let text = self.secret.cipher.encrypt(NOTE.as_bytes(), known)?;
        self.store.put(Table::Notes, NOTE, text, None).await
    }

    fn open(&self, name: &str, text: &str) -> Option<Member> {
        self.secret.cipher.decrypt(&context(name), text).filter(|own: &Member| own.v == VERSION)
    }
}

impl Member {
    /// Whether it is known only from its heartbeat.
    fn is_guess(&self) -> bool {
        self.address.is_none() && !self.is_forgotten
    }
}

fn context(name: &str) -> Vec<u8> {
    format!("replica {name}").into_bytes()
}
