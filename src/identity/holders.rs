//! What each token holder's newest token said. An issuer does not list its users or their groups,
//! so this is all that an access review can know of them.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::{
    clock::{self, UnixMs},
    lease::{Authority, Caller, Identity, StoreError, Table},
};

const KEPT_FOR: Duration = Duration::from_secs(90 * 24 * 3600);
/// A token that stays in use is stored again this often.
const RENEW_AFTER: Duration = Duration::from_secs(3600);
/// A token that finds the queue full is queued at its next use.
const QUEUE_LENGTH: usize = 4096;
/// How often a record is read again after another replica has changed it.
const TRIES: usize = 4;

pub(crate) struct Holders {
    authority: Arc<Authority>,
    queue: mpsc::Sender<Job>,
}

/// The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct TokenHolder {
    pub(crate) identity: Identity,
    pub(crate) first_seen_at: UnixMs,
    /// When the token in `identity` was last seen.
    pub(crate) seen_at: UnixMs,
}

/// The time from which a token is to be stored again.
#[derive(Default)]
pub(super) struct Due(Arc<AtomicU64>);

enum Job {
    Store(Arc<Caller>, Due),
    /// It is answered once all that came before it is stored.
    Flush(oneshot::Sender<()>),
}

impl Holders {
    pub(super) fn new(authority: Arc<Authority>) -> Self {
        let (queue, mut waiting) = mpsc::channel(QUEUE_LENGTH);
        let weak = Arc::downgrade(&authority);
        tokio::spawn(async move {
            let mut jobs = Vec::new();
            while waiting.recv_many(&mut jobs, QUEUE_LENGTH).await > 0
                && let Some(authority) = weak.upgrade()
            {
                run(&authority, std::mem::take(&mut jobs)).await;
            }
        });
        Self { authority, queue }
    }

    /// `caller` has just shown a valid token at an upstream.
    pub(super) fn note(&self, caller: &Arc<Caller>, due: &Due) {
        if due.0.load(Relaxed) <= clock::now() {
            due.0.store(clock::after(RENEW_AFTER), Relaxed);
            if self.queue.try_send(Job::Store(caller.clone(), Due(due.0.clone()))).is_err() {
                due.0.store(0, Relaxed);
            }
        }
    }

    /// Returns everyone who was seen in the last 90 days, and how many records do not open.
    pub(crate) async fn list(&self) -> Result<(Vec<TokenHolder>, usize), StoreError> {
        let (flushed, done) = oneshot::channel();
        _ = self.queue.send(Job::Flush(flushed)).await;
        _ = done.await;
        let Authority { store, secret, .. } = &*self.authority;
        let stored = store.all(Table::Holders).await?;
        let open = |(name, text): &(String, String)| secret.cipher.decrypt(name.as_bytes(), text);
        let holders = Vec::from_iter(stored.iter().filter_map(open));
        let unreadable = stored.len() - holders.len();
        Ok((holders, unreadable))
    }
}

async fn run(authority: &Authority, jobs: Vec<Job>) {
    let (mut tokens, mut flushes) = (HashMap::<_, Vec<_>>::new(), Vec::new());
    for job in jobs {
        match job {
            Job::Store(caller, due) => {
                tokens.entry(name_of(authority, &caller.identity)).or_default().push((caller, due));
            }
            Job::Flush(flushed) => flushes.push(flushed),
        }
    }
    let writes = tokens.iter().map(async |(name, own)| {
        let newest = own.iter().map(|(caller, _)| caller).max_by_key(|own| own.identity.issued_at);
        if let Some(newest) = newest
            && store(authority, name, newest).await.is_err()
        {
            let soon = clock::after(authority.retry_budget);
            own.iter().for_each(|(_, due)| due.0.store(soon, Relaxed));
        }
    });
    join_all(writes).await;
    flushes.into_iter().for_each(|flushed| _ = flushed.send(()));
}

/// Each agent and purpose has its own record, since policy tells them apart.
fn name_of(authority: &Authority, identity: &Identity) -> String {
    let mut hasher = authority.secret.hasher("token holder");
    hasher.part(&identity.issuer).part(&identity.principal);
    for claim in [&identity.tenant, &identity.agent, &identity.purpose] {
        hasher.optional(claim.as_deref());
    }
    format!("1/{}", hasher.finish())
}

async fn store(authority: &Authority, name: &str, caller: &Caller) -> Result<(), StoreError> {
    let Authority { store, secret, room, .. } = authority;
    for _ in 0..TRIES {
        let (old, now) = (store.get(Table::Holders, name).await?, clock::now());
        let known: Option<TokenHolder> =
            old.as_ref().and_then(|text| secret.cipher.decrypt(name.as_bytes(), text));
        if known.as_ref().is_some_and(|known| known.stands_for(&caller.identity, now)) {
            return Ok(());
        }
        if old.is_none() && !room.admits(caller.holder).await? {
            return Err(StoreError("the caller has used up its share of the store".into()));
        }
        let first_seen_at = known.map_or(now, |known| known.first_seen_at);
        let holder = TokenHolder { identity: caller.identity.clone(), first_seen_at, seen_at: now };
        let (new, until) =
            (secret.cipher.encrypt(name.as_bytes(), &holder)?, clock::after(KEPT_FOR));
        room.charge(caller.holder, name.as_bytes(), new.len(), until);
        if store.swap(Table::Holders, name, old, new, until).await? {
            return Ok(());
        }
    }
    Err(StoreError("other replicas keep changing the record".into()))
}

impl TokenHolder {
    /// An older token that is still in use must not bring back the groups that a newer one dropped.
    fn stands_for(&self, shown: &Identity, now: UnixMs) -> bool {
        let is_recent = now < self.seen_at.saturating_add(clock::millis(RENEW_AFTER) / 2);
        shown.issued_at.zip(self.identity.issued_at).is_some_and(|(shown, known)| shown < known)
            || (*shown == self.identity && is_recent)
    }
}
