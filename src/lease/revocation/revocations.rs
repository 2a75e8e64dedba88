//! Writing the revocation log, and keeping its mirror in step with the store.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use dashmap::DashMap;
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use uuid::Uuid;

use super::mirror::{Entry, Mirror, Standing, UNSAVED};
use crate::{
    clock::{self, UnixMs},
    health::Health,
    lease::{
        Caller, Cause, Identity, Notice, Question, Revocation, Signal, Store, StoreError, Subject,
    },
    secret::{Digest, Secret},
};

/// Any caller can end sessions, so the memory that this takes has a limit.
const MAX_ENDED: usize = 1_000_000;

/// Each issuer's signals have a limit, which bounds their memory. Its logouts leave room for its
/// blocks.
const MAX_SIGNALS: usize = 1_000_000;
const ROOM_FOR_BLOCKS: usize = 100_000;

/// A replica that has not caught up with a shared store for this long trusts no lease.
const TRUST_TIME: Duration = Duration::from_millis(900);
/// How often it does, since a notification can be lost.
const POLL: Duration = Duration::from_millis(200);
const NOTICE_TIME: Duration = Duration::from_secs(60);

/// The rate at which one owner may log notices.
const NOTICES: Quota = Quota::per_minute(NonZeroU32::new(300).unwrap());

const CONTEXT: &[u8] = b"log";

pub(crate) struct Revocations {
    store: Arc<dyn Store>,
    secret: Arc<Secret>,
    mirror: Mirror,
    /// Revocations that are in force here, and still to be stored.
    unsaved: Mutex<Vec<Revocation>>,
    /// Signals that are in force here, and that the store did not take at once.
    unsaved_signals: DashMap<Uuid, Signal>,
    /// Ends of sessions and calls that are in force here, and still to be stored.
    unsaved_ends: Mutex<BTreeMap<Uuid, (Entry, UnixMs)>>,
    /// Every replica reads each notice, and any caller can cause one.
    notices: DefaultKeyedRateLimiter<Digest>,
    /// One reader at a time, so that entries are applied in order.
    reading: tokio::sync::Mutex<()>,
    /// The mirror counts as current until this many milliseconds after `began`.
    current_until: AtomicU64,
    began: Instant,
    /// What other replicas have logged, and this one is yet to act on.
    news: Mutex<Vec<Entry>>,
    has_news: Notify,
    has_read: AtomicBool,
}

impl Revocations {
    pub(in crate::lease) async fn load(
        store: Arc<dyn Store>,
        secret: Arc<Secret>,
    ) -> Result<Self, StoreError> {
        let current_until = if store.shared().is_some() { 0 } else { u64::MAX };
        let revocations = Self {
            store,
            secret,
            mirror: Mirror::default(),
            unsaved: Mutex::default(),
            unsaved_signals: DashMap::new(),
            unsaved_ends: Mutex::default(),
            notices: RateLimiter::keyed(NOTICES),
            reading: Default::default(),
            current_until: current_until.into(),
            began: Instant::now(),
            news: Mutex::default(),
            has_news: Notify::new(),
            has_read: false.into(),
        };
        match revocations.catch_up().await {
            // Public upstreams work meanwhile, and nothing else until it has caught up.
            Err(error) if revocations.store.shared().is_none() => Err(error),
            _ => Ok(revocations),
        }
    }

    /// Keeps the mirror current with a shared store, and then never returns.
    pub(crate) async fn follow(&self) {
        let health = Health::new("reading the revocation log".into());
        while let Some(shared) = self.store.shared() {
            let asked = self.began.elapsed();
            if let Ok(confirmed) = self.store.confirm(None).await
                && health.note(self.reach(confirmed.log_number).await).is_some()
            {
                self.current_until.store(clock::millis(asked + TRUST_TIME), SeqCst);
            }
            _ = timeout(POLL, shared.changed()).await;
        }
    }

    /// Whether every entry that is more than a second old is in the mirror.
    pub(crate) fn is_current(&self) -> bool {
        let until = self.current_until.load(SeqCst);
        until == u64::MAX || clock::millis(self.began.elapsed()) < until
    }

    /// Waits for the log to grow. Returns a number, and the other replicas' entries up to it at
    /// least, which are in force here already.
    pub(crate) async fn news(&self) -> (u64, Vec<Entry>) {
        self.has_news.notified().await;
        (self.number(), std::mem::take(&mut self.news.lock()))
    }

    pub(crate) fn number(&self) -> u64 {
        self.mirror.number()
    }

    pub(crate) fn standing(&self, identity: &Identity) -> Standing {
        self.mirror.standing(identity, None)
    }

    /// Returns the standing of the question's caller, with the invalidations of its resources.
    pub(crate) fn standing_of(&self, question: &Question) -> Standing {
        self.mirror.standing(&question.caller.identity, Some(&question.access))
    }

    /// Whether a revocation has matched since the log had `number`, though it be lifted by now.
    pub(crate) fn hit_since(&self, identity: &Identity, number: u64) -> bool {
        self.standing(identity).last > number
    }

    /// Like [`Self::hit_since`], but leaves out revocations that only end a login, such as a
    /// logout.
    pub(crate) fn blocked_since(&self, identity: &Identity, number: u64) -> bool {
        self.standing(identity).blocked > number
    }

    pub(crate) fn signals_in_force(&self) -> Vec<Signal> {
        self.mirror.signals.in_force()
    }

    /// Puts a signal in force here at once; [`Self::save_signal`] makes it last. Returns whether
    /// it is new.
    pub(crate) fn hear(&self, signal: &Signal) -> Result<bool, StoreError> {
        let signals = &self.mirror.signals;
        if signals.is_saved(signal.id).is_some() {
            return Ok(false);
        }
        let room = if signal.until.is_none() { ROOM_FOR_BLOCKS } else { 0 };
        if signals.count_like(signal) >= MAX_SIGNALS + room {
            return Err(StoreError(format!("{MAX_SIGNALS} signals are on record already")));
        }
        signals.apply(UNSAVED, signal.clone());
        Ok(true)
    }

    pub(crate) async fn save_signal(&self, signal: &Signal) -> Result<(), StoreError> {
        if self.mirror.signals.is_saved(signal.id) != Some(true) {
            let saved = self.append(&Entry::Signal(signal.clone()), signal.until).await;
            saved.inspect_err(|_| _ = self.unsaved_signals.insert(signal.id, signal.clone()))?;
        }
        self.unsaved_signals.remove(&signal.id);
        self.replicated().await
    }

    pub(crate) fn in_force(&self) -> Vec<Revocation> {
        self.mirror.in_force(|_| true)
    }

    pub(crate) fn has_ended(&self, id: Uuid) -> bool {
        self.mirror.has_ended(id)
    }

    /// Puts a revocation in force here at once; [`Self::save`] makes it last. Revoking a subject
    /// twice gives one revocation, so that one lift undoes it.
    pub(crate) fn block(&self, subject: Subject, permanent: bool) -> Revocation {
        let mut unsaved = self.unsaved.lock();
        let same = |known: &Revocation| known.subject == subject && known.permanent == permanent;
        self.mirror.in_force(same).pop().unwrap_or_else(|| {
            let revocation =
                Revocation { id: clock::new_id(), subject, created_at: clock::now(), permanent };
            self.mirror.apply(UNSAVED, &Entry::Block(revocation.clone()));
            unsaved.push(revocation.clone());
            revocation
        })
    }

    pub(crate) async fn save(&self) -> Result<(), StoreError> {
        let unsaved = self.unsaved.lock().clone();
        for revocation in unsaved {
            let id = revocation.id;
            self.append(&Entry::Block(revocation), None).await?;
            self.unsaved.lock().retain(|other| other.id != id);
        }
        let unsaved: Vec<_> = self.unsaved_signals.iter().map(|signal| signal.clone()).collect();
        for signal in unsaved {
            self.save_signal(&signal).await?;
        }
        // Each stays listed until it is stored, so that nobody else finds nothing to save.
        let unsaved = self.unsaved_ends.lock().clone();
        for (id, (entry, until)) in unsaved {
            self.append(&entry, Some(until)).await?;
            self.unsaved_ends.lock().remove(&id);
        }
        Ok(())
    }

    /// What may be acknowledged only after this, though another replica logged it.
    pub(crate) async fn replicated(&self) -> Result<(), StoreError> {
        match self.store.shared() {
            Some(shared) => shared.replicated().await,
            None => Ok(()),
        }
    }

    /// Lets the subject in again. What the revocation cancelled stays cancelled.
    pub(crate) async fn lift(&self, id: Uuid) -> Result<(), StoreError> {
        self.save().await?;
        self.append(&Entry::Lift { id }, None).await
    }

    /// Ends a session or an execution whose handles would otherwise work `until` then.
    pub(crate) async fn end(
        &self,
        id: Uuid,
        owner: Digest,
        until: UnixMs,
    ) -> Result<(), StoreError> {
        self.add_passing(Entry::Ended { id, until, owner }, until).await?;
        self.replicated().await
    }

    /// Tells the other replicas, if there are any.
    pub(crate) async fn notify(&self, owner: Digest, what: Notice) -> Result<(), StoreError> {
        let (id, until) = (clock::new_id(), clock::after(NOTICE_TIME));
        match self.store.shared() {
            Some(_) if self.notices.check_key(&owner).is_err() => {
                Err(StoreError("this owner has sent too many notices".into()))
            }
            Some(_) => self.add_passing(Entry::Notice { id, owner, what, until }, until).await,
            None => Ok(()),
        }
    }

    /// The mirror has every cancel, for the last look. Only a shared store needs it in the log.
    pub(in crate::lease) async fn log_cancel(
        &self,
        id: Uuid,
        owner: Digest,
        cause: Cause,
        until: UnixMs,
    ) -> Result<(), StoreError> {
        let entry = Entry::Cancelled { id, owner, cause, until };
        self.mirror.apply(UNSAVED, &entry);
        if self.store.shared().is_some() {
            self.append(&entry, Some(until)).await?;
        }
        self.replicated().await
    }

    pub(in crate::lease) fn cancelled(&self, task: Uuid) -> Option<Cause> {
        self.mirror.cancelled(task)
    }

    pub(crate) fn purge(&self, now: UnixMs) {
        self.mirror.purge(now);
        self.notices.retain_recent();
    }

    /// Catches up, if the store's log is known to go on to `number`.
    pub(crate) async fn reach(&self, number: u64) -> Result<(), StoreError> {
        if number > self.number() {
            let _reading = self.reading.lock().await;
            // Those who waited together read once.
            if number > self.number() {
                self.read().await?;
            }
        }
        Ok(())
    }

    pub(crate) async fn catch_up(&self) -> Result<(), StoreError> {
        let _reading = self.reading.lock().await;
        self.read().await
    }

    async fn read(&self) -> Result<(), StoreError> {
        // Before the first reading, nothing was let through that could need stopping.
        let has_read = self.has_read.load(SeqCst);
        let (entries, highest) = self.store.log_after(self.number()).await?;
        for (number, encrypted) in entries {
            let entry = self.secret.cipher.decrypt(CONTEXT, &encrypted);
            let entry = entry.ok_or_else(|| StoreError::unreadable("revocation"))?;
            if self.mirror.apply(number, &entry) && has_read && !matches!(entry, Entry::Lift { .. })
            {
                self.news.lock().push(entry);
                self.has_news.notify_one();
            }
        }
        self.mirror.advance(highest);
        self.has_news.notify_one();
        self.has_read.store(true, SeqCst);
        Ok(())
    }

    /// Adds an entry of a kind that any caller can cause, and whose number is therefore limited.
    async fn add_passing(&self, entry: Entry, until: UnixMs) -> Result<(), StoreError> {
        if self.mirror.ended_count() >= MAX_ENDED {
            return Err(StoreError(format!("{MAX_ENDED} ended sessions are on record already")));
        }
        self.mirror.apply(UNSAVED, &entry);
        let saved = self.append(&entry, Some(until)).await;
        if let (Err(_), &Entry::Ended { id, .. }) = (&saved, &entry) {
            self.unsaved_ends.lock().insert(id, (entry, until));
        }
        saved
    }

    async fn append(&self, entry: &Entry, expires_at: Option<UnixMs>) -> Result<(), StoreError> {
        self.store.append(self.secret.cipher.encrypt(CONTEXT, entry)?, expires_at).await?;
        self.catch_up().await
    }

    pub(in crate::lease) fn is_revoked(&self, caller: &Caller) -> bool {
        caller.is_void() || self.standing(&caller.identity).revoked
    }
}

/// The ids of the revocations and signals in the log of `store`, lifted or not.
pub(crate) async fn logged_ids(
    store: &dyn Store,
    secret: &Secret,
) -> Result<Vec<Uuid>, StoreError> {
    let mut ids = Vec::new();
    for (_, encrypted) in store.log_after(0).await?.0 {
        let entry = secret.cipher.decrypt(CONTEXT, &encrypted);
        match entry.ok_or_else(|| StoreError::unreadable("revocation"))? {
            Entry::Block(Revocation { id, .. }) | Entry::Signal(Signal { id, .. }) => ids.push(id),
            _ => {}
        }
    }
    Ok(ids)
}
