//! When each key was last used.
//!
//! A request only compares two numbers. The first one of a key in each second notes the time in
//! memory, and a job stores that at once and then at most once a minute.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::AT_ONCE;
use crate::{
    clock::{self, UnixMs},
    lease::{Authority, Caller, StoreError, Table},
};

const ROUND: Duration = Duration::from_secs(1);
const STORE_EVERY: Duration = Duration::from_secs(60);
/// A swap needs an expiry, and keys are kept for good.
const KEPT_FOR: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// The name of the time since which the table is whole. It is lost with the table.
const SINCE: &str = "1/since";

pub(crate) struct Uses {
    authority: Arc<Authority>,
    round: AtomicU64,
    /// It has at most one entry for each key.
    recent: Mutex<HashMap<Uuid, Recent>>,
}

/// The round in which a credential's use was last noted.
#[derive(Default)]
pub(in crate::identity) struct Noted(AtomicU64);

/// The names of its fields are a stored format.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LastUse {
    /// With any of the key's texts.
    pub(crate) at: Option<UnixMs>,
    /// With a text that a rotation had replaced.
    pub(crate) previous_at: Option<UnixMs>,
}

/// The last use of every key.
pub(crate) struct AllUses<'a> {
    uses: &'a Uses,
    stored: HashMap<String, String>,
    /// Earlier uses are not known.
    pub(crate) since: UnixMs,
}

#[derive(Default)]
struct Recent {
    latest: LastUse,
    stored: LastUse,
    stored_at: Option<Instant>,
}

impl Uses {
    pub(in crate::identity) fn new(authority: Arc<Authority>) -> Arc<Self> {
        Arc::new(Self { authority, round: 1.into(), recent: Mutex::default() })
    }

    #[inline]
    pub(in crate::identity) fn note(&self, caller: &Caller, noted: &Noted) {
        let round = self.round.load(Relaxed);
        if noted.0.load(Relaxed) != round {
            noted.0.store(round, Relaxed);
            self.note_now(caller);
        }
    }

    pub(crate) async fn of(&self, key: Uuid) -> Result<LastUse, StoreError> {
        let stored = self.authority.store.get(Table::KeyUses, &self.name(key)).await?;
        Ok(self.with_recent(key, stored.as_deref()))
    }

    pub(crate) async fn all(&self) -> Result<AllUses<'_>, StoreError> {
        let stored = HashMap::<_, _>::from_iter(self.authority.store.all(Table::KeyUses).await?);
        let since = stored.get(SINCE).and_then(|time| time.parse().ok());
        Ok(AllUses { uses: self, since: since.unwrap_or_else(clock::now), stored })
    }

    /// Never returns.
    pub(crate) async fn record(self: Arc<Self>) {
        let count = async {
            loop {
                sleep(ROUND).await;
                self.round.fetch_add(1, Relaxed);
            }
        };
        let store = async {
            while self.mark_start().await.is_err() {
                sleep(ROUND).await;
            }
            loop {
                sleep(ROUND).await;
                // The next round tries again.
                _ = self.store(STORE_EVERY).await;
            }
        };
        tokio::join!(count, store);
    }

    /// Stores all that is still only in memory.
    pub(crate) async fn close(&self) {
        _ = self.store(Duration::ZERO).await;
    }

    fn note_now(&self, caller: &Caller) {
        let (identity, revocations) = (&caller.identity, &self.authority.revocations);
        let Some(Ok(key)) = identity.session.as_deref().map(str::parse::<Uuid>) else { return };
        if revocations.standing(identity).revoked {
            return;
        }
        let (keys, now) = (revocations.keys(), Some(clock::now()));
        let replaced_at = keys.text_end(caller).and_then(|_| keys.history(identity).rotated_at);
        let mut recent = self.recent.lock();
        let Recent { latest, stored_at, .. } = recent.entry(key).or_default();
        latest.at = now;
        if replaced_at.is_some() {
            // An operator who has just rotated the key waits for this news.
            if latest.previous_at < replaced_at {
                *stored_at = None;
            }
            // This replica's clock may be behind that of the one which rotated it.
            latest.previous_at = now.max(replaced_at);
        }
    }

    /// Stores the new uses of the keys that have not been stored within `pause`.
    async fn store(&self, pause: Duration) -> Result<(), StoreError> {
        let mut due = Vec::new();
        self.recent.lock().retain(|&key, own| {
            let (is_due, is_new) =
                (own.stored_at.is_none_or(|at| at.elapsed() >= pause), own.latest != own.stored);
            due.extend((is_due && is_new).then_some((key, own.latest)));
            is_new || !is_due
        });
        if due.is_empty() {
            return Ok(());
        }
        self.mark_start().await?;
        let raise = |(key, latest)| self.raise(key, latest);
        stream::iter(due).map(Ok).try_for_each_concurrent(AT_ONCE, raise).await
    }

    /// If another replica writes in between, the next round tries again.
    async fn raise(&self, key: Uuid, latest: LastUse) -> Result<(), StoreError> {
        let (store, name) = (&self.authority.store, self.name(key));
        let old = store.get(Table::KeyUses, &name).await?;
        let new = serde_json::json!(latest.or_later(old.as_deref())).to_string();
        if store.swap(Table::KeyUses, &name, old, new, clock::after(KEPT_FOR)).await?
            && let Some(own) = self.recent.lock().get_mut(&key)
        {
            (own.stored, own.stored_at) = (latest, Some(Instant::now()));
        }
        Ok(())
    }

    async fn mark_start(&self) -> Result<(), StoreError> {
        let store = &self.authority.store;
        if store.get(Table::KeyUses, SINCE).await?.is_none() {
            store.put(Table::KeyUses, SINCE, clock::now().to_string(), None).await?;
        }
        Ok(())
    }

    fn with_recent(&self, key: Uuid, stored: Option<&str>) -> LastUse {
        let recent = self.recent.lock().get(&key).map(|own| own.latest);
        recent.unwrap_or_default().or_later(stored)
    }

    fn name(&self, key: Uuid) -> String {
        format!("1/{}", self.authority.secret.digest("key use", &[key.as_bytes()]))
    }
}

impl AllUses<'_> {
    pub(crate) fn of(&self, key: Uuid) -> LastUse {
        self.uses.with_recent(key, self.stored.get(&self.uses.name(key)).map(String::as_str))
    }
}

impl LastUse {
    fn or_later(self, stored: Option<&str>) -> Self {
        let stored: Self =
            stored.and_then(|own| serde_json::from_str(own).ok()).unwrap_or_default();
        Self { at: self.at.max(stored.at), previous_at: self.previous_at.max(stored.previous_at) }
    }
}
