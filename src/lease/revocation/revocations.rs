//! Writing the revocation log, and keeping its mirror in step with the store.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use dashmap::DashMap;
use futures_util::{StreamExt, stream};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use uuid::Uuid;

use super::{
    changed_keys::ChangedKeys,
    key_change::Carried,
    mirror::{Entry, Mirror, Standing, UNSAVED},
    together::Together,
};
use crate::{
    clock::{self, UnixMs},
    fair::Holder,
    health::Health,
    lease::{
        Access, Caller, Cause, Identity, KeyChange, LOG_PAGE_LENGTH, Notice, OPERATOR, Question,
        Revocation, Signal, Store, StoreError, Subject,
    },
    secret::{Digest, Secret},
};

/// The room for ended sessions, of which one principal gets a million.
const ROOM_FOR_SESSIONS: u64 = 3_000_000;
/// Cancelled calls count too. One who may end no more sessions can still cancel.
const ROOM_FOR_CANCELS: u64 = 3_600_000;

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

/// The store commits writes that wait together in one go.
const AT_ONCE: usize = 256;

const CONTEXT: &[u8] = b"log";

pub(crate) struct Revocations {
    store: Arc<dyn Store>,
    secret: Arc<Secret>,
    mirror: Mirror,
    /// Revocations that are in force here, and still to be stored.
    unsaved: Mutex<BTreeMap<Uuid, Revocation>>,
    /// The unsaved entries that the store has taken, until they have been read back.
    unread: Mutex<BTreeSet<Uuid>>,
    /// One saver at a time, so that nothing is logged twice.
    saving: Together<Result<(), StoreError>>,
    /// Signals that are in force here, and that the store did not take at once.
    unsaved_signals: DashMap<Uuid, Signal>,
    /// Ends of sessions and calls that are in force here, and still to be stored.
    unsaved_ends: Mutex<BTreeMap<Uuid, (Entry, UnixMs)>>,
    /// Every replica reads each notice, and any caller can cause one.
    notices: DefaultKeyedRateLimiter<Digest>,
    /// One reader at a time, so that entries are applied in order.
    reading: tokio::sync::Mutex<()>,
    catching_up: Together<Result<(), StoreError>>,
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
            unread: Mutex::default(),
            saving: Together::default(),
            unsaved_signals: DashMap::new(),
            unsaved_ends: Mutex::default(),
            notices: RateLimiter::keyed(NOTICES),
            reading: Default::default(),
            catching_up: Together::default(),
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
        self.standing_for(&question.caller.identity, &question.access)
    }

    pub(in crate::lease) fn standing_for(&self, identity: &Identity, access: &Access) -> Standing {
        self.mirror.standing(identity, Some(access))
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

    pub(crate) fn keys(&self) -> &ChangedKeys {
        &self.mirror.keys
    }

    /// Unlike a revocation, the change is in force only once the store has given it its place.
    pub(crate) async fn log_key_change(&self, change: &KeyChange) -> Result<(), StoreError> {
        self.store.append(self.secret.cipher.encrypt(CONTEXT, &change.stored())?, None).await?;
        self.catch_up().await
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
        self.mirror.in_force()
    }

    pub(crate) fn find(&self, id: Uuid) -> Option<Revocation> {
        self.mirror.find(id)
    }

    /// The revocations in force that name exactly this subject.
    pub(crate) fn of_subject(&self, subject: &Subject) -> Vec<Revocation> {
        self.mirror.of_subject(subject)
    }

    pub(crate) fn has_ended(&self, id: Uuid) -> bool {
        self.mirror.ended.contains(id)
    }

    /// Puts a revocation in force here at once; [`Self::save`] makes it last. Revoking a subject
    /// twice gives one revocation, so that one lift undoes it.
    pub(crate) fn block(
        &self,
        subject: Subject,
        permanent: bool,
        reason: Option<String>,
    ) -> Revocation {
        let mut unsaved = self.unsaved.lock();
        let mut known = self.mirror.of_subject(&subject).into_iter();
        known.rfind(|known| known.permanent == permanent).unwrap_or_else(|| {
            let (id, created_at, operator) =
                (clock::new_id(), clock::now(), OPERATOR.try_get().ok());
            let revocation = Revocation { id, subject, created_at, permanent, operator, reason };
            self.mirror.apply(UNSAVED, &Entry::Block(revocation.clone()));
            unsaved.insert(revocation.id, revocation.clone());
            revocation
        })
    }

    /// Stores all that is in force only here. Each entry stays listed until it is stored, so that
    /// nobody else finds nothing to save.
    pub(crate) async fn save(&self) -> Result<(), StoreError> {
        let is_saved = self.unsaved.lock().is_empty()
            && self.unsaved_signals.is_empty()
            && self.unsaved_ends.lock().is_empty();
        if is_saved { Ok(()) } else { self.saving.run(self.save_now()).await }
    }

    async fn save_now(&self) -> Result<(), StoreError> {
        let blocks = self.unsaved.lock().clone().into_iter();
        let mut unsaved = Vec::from_iter(blocks.map(|(id, own)| (id, Entry::Block(own), None)));
        let signals = self.unsaved_signals.iter();
        unsaved.extend(signals.map(|own| (own.id, Entry::Signal(own.clone()), own.until)));
        let ends = self.unsaved_ends.lock().clone().into_iter();
        unsaved.extend(ends.map(|(id, (entry, until))| (id, entry, Some(until))));
        unsaved.retain(|(id, ..)| !self.unread.lock().contains(id));
        let mut writes = stream::iter(unsaved)
            .map(|(id, entry, until)| async move { self.write(&entry, until).await.map(|()| id) })
            .buffered(AT_ONCE);
        while let Some(id) = writes.next().await {
            self.unread.lock().insert(id?);
        }
        self.catch_up().await?;
        let stored = std::mem::take(&mut *self.unread.lock());
        for id in stored {
            self.unsaved.lock().remove(&id);
            self.unsaved_signals.remove(&id);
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

    pub(crate) fn may_end_session(&self, holder: Holder) -> bool {
        self.mirror.ended.usage(holder).admits(ROOM_FOR_SESSIONS)
    }

    /// Ends a session or an execution whose handles would otherwise work `until` then.
    pub(crate) async fn end(
        &self,
        id: Uuid,
        caller: &Caller,
        until: UnixMs,
    ) -> Result<(), StoreError> {
        self.end_of(id, caller.owner, caller.holder, until).await
    }

    pub(in crate::lease) async fn end_of(
        &self,
        id: Uuid,
        owner: Digest,
        holder: Holder,
        until: UnixMs,
    ) -> Result<(), StoreError> {
        if !self.has_ended(id) && !self.mirror.ended.usage(holder).admits(ROOM_FOR_CANCELS) {
            return Err(StoreError("this caller has used up its share of ended calls".into()));
        }
        let holder = Some((holder.tenant, holder.principal));
        self.add_passing(Entry::Ended { id, until, owner, holder }, until).await?;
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
        let read = async {
            let _reading = self.reading.lock().await;
            self.read().await
        };
        self.catching_up.run(read).await
    }

    async fn read(&self) -> Result<(), StoreError> {
        while self.read_page().await? == LOG_PAGE_LENGTH {}
        self.has_read.store(true, SeqCst);
        Ok(())
    }

    /// Returns how many entries there were.
    async fn read_page(&self) -> Result<usize, StoreError> {
        // Before the first reading, nothing was let through that could need stopping.
        let has_read = self.has_read.load(SeqCst);
        let (entries, highest) = self.store.log_after(self.number()).await?;
        let count = entries.len();
        for (number, encrypted) in entries {
            let entry =
                self.open(&encrypted).ok_or_else(|| StoreError::unreadable("revocation"))?;
            let is_new = self.mirror.apply_among(number, highest, &entry);
            if is_new && has_read && !matches!(entry, Entry::Lift { .. }) {
                self.news.lock().push(entry);
                self.has_news.notify_one();
            }
        }
        self.mirror.advance(highest);
        self.has_news.notify_one();
        Ok(count)
    }

    fn open(&self, encrypted: &str) -> Option<Entry> {
        let cipher = &self.secret.cipher;
        let entry = cipher.decrypt(CONTEXT, encrypted)?;
        if let Entry::Signal(signal) = &entry
            && Carried::may_be_in(signal)
            && let Some(change) = cipher.decrypt(CONTEXT, encrypted).and_then(Carried::known)
        {
            return Some(Entry::KeyChange(change.into()));
        }
        Some(entry)
    }

    /// Adds an entry of a kind that any caller can cause, and that therefore expires.
    async fn add_passing(&self, entry: Entry, until: UnixMs) -> Result<(), StoreError> {
        self.mirror.apply(UNSAVED, &entry);
        let saved = self.append(&entry, Some(until)).await;
        if let (Err(_), &Entry::Ended { id, .. }) = (&saved, &entry) {
            self.unsaved_ends.lock().insert(id, (entry, until));
        }
        saved
    }

    async fn append(&self, entry: &Entry, expires_at: Option<UnixMs>) -> Result<(), StoreError> {
        self.write(entry, expires_at).await?;
        self.catch_up().await
    }

    async fn write(&self, entry: &Entry, expires_at: Option<UnixMs>) -> Result<(), StoreError> {
        self.store.append(self.secret.cipher.encrypt(CONTEXT, entry)?, expires_at).await
    }

    pub(in crate::lease) fn is_revoked(&self, caller: &Caller) -> bool {
        self.is_void(caller) || self.standing(&caller.identity).revoked
    }

    /// Whether its issuer has withdrawn the token, or it is a key that has expired. A key has no
    /// refresh, so unlike a token's, its expiry is its end.
    pub(in crate::lease) fn is_void(&self, caller: &Caller) -> bool {
        caller.is_withdrawn() || self.keys().has_expired(&caller.identity)
    }
}

/// The ids of the revocations, signals and changes of keys in the log of `store`, lifted or not.
pub(crate) async fn logged_ids(
    store: &dyn Store,
    secret: &Secret,
) -> Result<Vec<Uuid>, StoreError> {
    let (mut ids, mut after) = (Vec::new(), 0);
    loop {
        let (entries, highest) = store.log_after(after).await?;
        for (_, encrypted) in &entries {
            let entry = secret.cipher.decrypt(CONTEXT, encrypted);
            if let Entry::Block(Revocation { id, .. }) | Entry::Signal(Signal { id, .. }) =
                entry.ok_or_else(|| StoreError::unreadable("revocation"))?
            {
                ids.push(id);
            }
        }
        if entries.len() != LOG_PAGE_LENGTH {
            return Ok(ids);
        }
        after = highest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Embedded;

    #[tokio::test]
    async fn one_who_has_ended_its_share_of_sessions_keeps_nobody_else_from_ending_one() {
        let folder = tempfile::tempdir().unwrap();
        let store = Arc::new(Embedded::open(&folder.path().join("store"), "key").unwrap());
        let load = || Revocations::load(store.clone(), Secret::new("secret").unwrap().into());
        let (revocations, owner, until) = (load().await.unwrap(), Digest([0; 16]), 5000);
        let [loud, colleague, other] =
            [(1, 8), (1, 9), (2, 9)].map(|(t, p)| Holder::numbered(t, p));
        for id in 1..1_000_000 {
            revocations.mirror.ended.insert(Uuid::from_u128(id), until, Some(loud));
        }
        for holder in [loud, colleague, other] {
            assert!(revocations.may_end_session(holder));
            revocations.end_of(clock::new_id(), owner, holder, until).await.unwrap();
        }
        assert!(!revocations.may_end_session(loud));
        let cancelled = clock::new_id();
        revocations.end_of(cancelled, owner, loud, 2 * until).await.unwrap();
        assert!(revocations.has_ended(Uuid::from_u128(1)));
        assert_eq!(load().await.unwrap().mirror.ended.usage(loud).principal, 2);

        revocations.purge(until);
        assert!(revocations.may_end_session(loud) && revocations.has_ended(cancelled));
        assert!(!revocations.has_ended(Uuid::from_u128(1)));
    }
}
