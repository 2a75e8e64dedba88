//! Writing the revocation log, and keeping its mirror in step with the store.

use std::sync::Arc;

use dashmap::DashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{
    Identity, Question, Revocation, Signal, Store, StoreError, Subject,
    mirror::{Entry, Mirror, Standing, UNSAVED},
};
use crate::{
    clock::{self, UnixMs},
    secret::Secret,
};

/// Any caller can end sessions, so the memory that this takes has a limit.
const MAX_ENDED: usize = 1_000_000;

/// As does that of each issuer's signals. Its logouts leave room for its blocks.
const MAX_SIGNALS: usize = 1_000_000;
const ROOM_FOR_BLOCKS: usize = 100_000;

const CONTEXT: &[u8] = b"log";

pub(crate) struct Revocations {
    store: Arc<dyn Store>,
    secret: Arc<Secret>,
    mirror: Mirror,
    /// In force here, and still to be stored.
    unsaved: Mutex<Vec<Revocation>>,
    /// The same for the signals that the store did not take at once.
    unsaved_signals: DashMap<Uuid, Signal>,
    /// One reader at a time, so that entries are applied in order.
    reading: tokio::sync::Mutex<()>,
}

impl Revocations {
    pub(super) async fn load(
        store: Arc<dyn Store>,
        secret: Arc<Secret>,
    ) -> Result<Self, StoreError> {
        let (mirror, unsaved, unsaved_signals, reading) = Default::default();
        let revocations = Self { store, secret, mirror, unsaved, unsaved_signals, reading };
        revocations.catch_up().await?;
        Ok(revocations)
    }

    pub(crate) fn number(&self) -> u64 {
        self.mirror.number()
    }

    pub(crate) fn standing(&self, identity: &Identity) -> Standing {
        self.mirror.standing(identity, None)
    }

    /// With the invalidations of its resources.
    pub(crate) fn standing_of(&self, question: &Question) -> Standing {
        self.mirror.standing(&question.caller.identity, Some(&question.access))
    }

    /// Whether a revocation has matched since the log had `number`, though it be lifted by now.
    pub(crate) fn hit_since(&self, identity: &Identity, number: u64) -> bool {
        self.standing(identity).last > number
    }

    /// The same, leaving out those that only end a login, such as a logout.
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
        Ok(())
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
            self.mirror.apply(UNSAVED, Entry::Block(revocation.clone()));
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
        Ok(())
    }

    /// Lets the subject in again. What the revocation cancelled stays cancelled.
    pub(crate) async fn lift(&self, id: Uuid) -> Result<(), StoreError> {
        self.save().await?;
        self.append(&Entry::Lift { id }, None).await
    }

    /// Ends a session or an execution whose handles would otherwise work `until` then.
    pub(crate) async fn end(&self, id: Uuid, until: UnixMs) -> Result<(), StoreError> {
        if self.mirror.ended_count() >= MAX_ENDED {
            return Err(StoreError(format!("{MAX_ENDED} ended sessions are on record already")));
        }
        let entry = Entry::Ended { id, until };
        self.mirror.apply(UNSAVED, entry.clone());
        self.append(&entry, Some(until)).await
    }

    pub(crate) fn purge(&self, now: UnixMs) {
        self.mirror.purge(now);
    }

    pub(super) async fn catch_up(&self) -> Result<(), StoreError> {
        let _reading = self.reading.lock().await;
        let (entries, highest) = self.store.log_after(self.number()).await?;
        for (number, sealed) in entries {
            let entry = self.secret.sealer.open(CONTEXT, &sealed);
            self.mirror.apply(number, entry.ok_or_else(|| StoreError::unreadable("revocation"))?);
        }
        self.mirror.advance(highest);
        Ok(())
    }

    async fn append(&self, entry: &Entry, expires_at: Option<UnixMs>) -> Result<(), StoreError> {
        self.store.append(self.secret.sealer.seal(CONTEXT, entry)?, expires_at).await?;
        self.catch_up().await
    }
}
