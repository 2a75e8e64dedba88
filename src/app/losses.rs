//! Holding the store against the receipts, which show whether it has lost revocations.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    client::BoxError,
    clock,
    config::{FileError, Settings},
    lease::{Authority, Change, Event, Happening, Impact, Store, StoreError, Table, logged_ids},
    receipts::{Journal, Tail},
    secret::Secret,
    state::StateDir,
};

const KEY: &str = "losses";

/// It is stored, since a command moves the receipts' head past what showed the loss. The names of
/// its fields are a stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Losses {
    v: u32,
    /// The last line of each chain that has been looked at.
    checked: BTreeMap<String, u64>,
    /// The revocations, signals and changes of keys that the store lacks.
    lost: BTreeSet<Uuid>,
    /// More may be lost, whose receipts are gone too.
    has_gap: bool,
    /// An operator has accepted a loss, and that is not on record yet.
    is_accepted: bool,
}

impl Losses {
    /// Reads the receipts that `own`, the state folder's store, does not know of. It gets back the
    /// cancels among them.
    pub(crate) async fn find(
        settings: &Settings,
        secret: &Secret,
        own: &dyn Store,
    ) -> Result<Self, BoxError> {
        let (earlier, folder) = (Self::load(own).await?, StateDir(settings).receipts());
        let heads = Journal::stored_heads(own).await?;
        let mut found = earlier.clone();
        let remembered = settings.issuers.iter().flat_map(|own| &own.signals);
        let remembered = remembered.map(|own| own.remember).min().unwrap_or(Duration::ZERO);
        let is_remembered = |at: u64| at.saturating_add(clock::millis(remembered)) > clock::now();
        let mut tail = Tail { ends: earlier.checked.clone(), has_more: true, ..Tail::default() };
        while tail.has_more {
            let read = Tail::read(&folder, &heads, &tail.ends);
            tail = read.map_err(|error| FileError::new(&folder, error))?;
            for &(what, about, at) in &tail.events {
                match what {
                    Happening::Revoked
                    | Happening::KeyRotated
                    | Happening::KeyUpdated
                    | Happening::Signal { impact: Impact::Disable | Impact::Purge } => {
                        found.lost.insert(about);
                    }
                    Happening::Signal { impact: Impact::End | Impact::EndSession } => {
                        found.lost.extend(is_remembered(at).then_some(about));
                    }
                    Happening::Lifted => _ = found.lost.remove(&about),
                    Happening::Cancelled { cause }
                        if own.task(about).await.is_ok_and(|t| t.is_some()) =>
                    {
                        own.change_task(about, Change::Cancel { cause, at }).await?;
                    }
                    _ => {}
                }
            }
            // With Redis, the other replicas have the rest of the log.
            found.has_gap |= tail.has_gap && settings.store.is_none();
        }
        found.strike_off(own, secret).await?;
        if found != earlier {
            found.checked = tail.ends;
            found.save(own).await?;
        }
        Ok(found)
    }

    /// For the store that is used, which may be Redis and have what the state folder's lacks.
    pub(super) async fn settle(
        mut self,
        store: &dyn Store,
        secret: &Secret,
    ) -> Result<(), BoxError> {
        let earlier = self.clone();
        if store.shared().is_some() {
            // While Redis is down, they count as lost.
            _ = self.strike_off(store, secret).await;
        }
        if self != earlier {
            self.save(store).await?;
        }
        Ok(())
    }

    /// What keeps a gateway from starting.
    pub(crate) fn problem(&self) -> Option<String> {
        let what = match self.lost.len() {
            0 if !self.has_gap => return None,
            0 => "the store is older than the oldest receipt, so it may be missing revocations"
                .to_owned(),
            1 => "the store is missing a revocation that the receipts record".to_owned(),
            count => format!("the store is missing {count} revocations that the receipts record"),
        };
        Some(format!(
            "{what}. Put the latest store back, or bring back the Redis that has them. Otherwise \
             list them with `leasegate receipts search --event revoked --reveal` and `--event \
             signal`, revoke those callers again, and start once with `leasegate serve \
             --accept-lost-revocations`. A key's rotation or update counts as a revocation: list \
             those with `--event key_rotated` and `--event key_updated`, and repeat them"
        ))
    }

    /// Fails if revocations are lost, unless the operator says to `accept` that.
    pub(crate) async fn refuse_unless(
        accept: bool,
        settings: &Settings,
        store: &dyn Store,
    ) -> Result<(), BoxError> {
        let own = Self::load(store).await?;
        let Some(problem) = own.problem() else { return Ok(()) };
        if !accept {
            return Err(FileError::new(&StateDir(settings).store(), problem).into());
        }
        let accepted = Self { lost: BTreeSet::new(), has_gap: false, is_accepted: true, ..own };
        Ok(accepted.save(store).await?)
    }

    pub(super) async fn record_acceptance(authority: &Authority) -> Result<(), StoreError> {
        let own = Self::load(&*authority.store).await?;
        let event = || Event::new(Happening::LossAccepted, clock::new_id(), None, [].into_iter());
        if own.is_accepted && authority.record(event()).await.is_ok() {
            Self { is_accepted: false, ..own }.save(&*authority.store).await?;
        }
        Ok(())
    }

    async fn strike_off(&mut self, store: &dyn Store, secret: &Secret) -> Result<(), StoreError> {
        if !self.lost.is_empty() {
            logged_ids(store, secret).await?.iter().for_each(|id| _ = self.lost.remove(id));
        }
        Ok(())
    }

    pub(super) async fn load(store: &dyn Store) -> Result<Self, StoreError> {
        let Some(text) = store.get(Table::Notes, KEY).await? else { return Ok(Self::default()) };
        serde_json::from_str(&text)
            .or(Err(StoreError("its record of lost revocations cannot be read".into())))
    }

    async fn save(&self, store: &dyn Store) -> Result<(), StoreError> {
        let text = serde_json::json!(Self { v: 1, ..self.clone() }).to_string();
        store.put(Table::Notes, KEY, text, None).await
    }
}
