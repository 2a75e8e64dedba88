//! Where tokens are kept: all of them in memory, and users' consents encrypted in the store.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use jsonwebtoken::jwk::JwkSet;
use moka::{policy::EvictionPolicy, sync::Cache};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use uuid::Uuid;

use super::{Jars, Permit, Slot, signer::Signer};
use crate::{
    client::BoxError,
    clock::UnixMs,
    config::{AuthKind, Issuer, Registration, Settings},
    fair::Holder,
    lease::{Authority, Event, Execution, FairCache, Happening, Identity, StoreError, Table},
    oauth::{Asked, Challenge},
    secret::Digest,
    upstream::Failure,
};

const MAX_SLOT_BYTES: usize = 6 << 20;
/// What a slot takes besides its token.
const SLOT_BYTES: usize = 512;
/// A replica's claim on a refresh lasts longer than an issuer is waited for.
const REFRESH_TIME: Duration = Duration::from_secs(12);
const MAX_REFUSAL_BYTES: u64 = 1 << 20;
const REFUSAL_TIME: Duration = Duration::from_secs(15 * 60);
const IDLE_TIME: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Vault {
    /// This is `None` in `leasegate check`, which opens no store and speaks for no user.
    authority: Option<Arc<Authority>>,
    pub(super) signer: Option<Signer>,
    pub(super) issuers: Vec<Issuer>,
    /// Whoever holds a slot's lock is the only one to renew, store or delete its token.
    slots: Arc<FairCache<Digest, Arc<Mutex<Slot>>>>,
    /// A revoked user's consent may still be stored.
    pub(crate) needs_clearing: Arc<AtomicBool>,
    pub(crate) jars: Arc<Jars>,
    /// The latest refusal of each user's token, for their next link to carry.
    pub(super) refusals: Cache<Digest, Refusal>,
}

#[derive(Clone)]
pub(super) struct Refusal {
    pub(super) challenge: Challenge,
    /// The id of the consent that the token came from.
    pub(super) consent: Option<Uuid>,
}

/// One user's tokens for one upstream. The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Consent {
    pub(super) id: Uuid,
    pub(super) credential: Digest,
    pub(crate) upstream: Arc<str>,
    /// The caller who gave it, and the revocation log's number then.
    pub(crate) holder: Identity,
    pub(super) since: u64,
    pub(super) access: String,
    pub(super) renew_at: UnixMs,
    pub(super) refresh: Option<String>,
    pub(super) token_url: String,
    pub(super) resource: String,
    #[serde(default)]
    pub(super) asked: Asked,
    /// The client that the gateway registered, or `None` if the config names the client.
    pub(super) client: Option<Registration>,
}

impl Vault {
    pub(crate) fn new(settings: &Settings, authority: Arc<Authority>) -> Result<Self, BoxError> {
        let signer = || Signer::new(&authority.secret, settings.base_url());
        let permits = settings.upstreams.values().any(|upstream| upstream.permits);
        let signer = (permits || settings.uses(AuthKind::Assertion)).then(signer).transpose()?;
        Ok(Self {
            jars: Jars::new(
                Some(authority.clone()),
                settings.limits.task_ttl.max(settings.limits.session_time),
            ),
            authority: Some(authority),
            signer,
            issuers: settings.issuers.clone(),
            ..Self::without_users()
        })
    }

    /// Shares the tokens of the vault from before a reload.
    pub(crate) fn after(self, earlier: &Self) -> Self {
        Self {
            slots: earlier.slots.clone(),
            needs_clearing: earlier.needs_clearing.clone(),
            jars: earlier.jars.clone(),
            refusals: earlier.refusals.clone(),
            ..self
        }
    }

    pub(crate) fn without_users() -> Self {
        let slots = FairCache::new(MAX_SLOT_BYTES, IDLE_TIME);
        let slots = slots.sparing(|slot| Arc::strong_count(slot) > 1).into();
        let weight = |_: &Digest, refusal: &Refusal| {
            (SLOT_BYTES + serde_json::to_vec(&refusal.challenge).map_or(0, |json| json.len()))
                as u32
        };
        Self {
            authority: None,
            signer: None,
            issuers: Vec::new(),
            slots,
            needs_clearing: Arc::new(true.into()),
            refusals: Cache::builder()
                .weigher(weight)
                .max_capacity(MAX_REFUSAL_BYTES)
                .time_to_live(REFUSAL_TIME)
                .eviction_policy(EvictionPolicy::lru())
                .build(),
            jars: Jars::new(None, Duration::ZERO),
        }
    }

    /// `None` unless some upstream is sent assertions or permits.
    pub(crate) fn public_keys(&self) -> Option<JwkSet> {
        self.signer.as_ref().map(Signer::public_keys)
    }

    pub(crate) fn issue_permit(&self, execution: &Execution) -> Option<String> {
        Permit::issue(self.signer.as_ref()?, execution, self.authority().ok()?.permits.lifetime)
    }

    pub(crate) fn read_permit(&self, token: &str) -> Option<Permit> {
        Permit::read(self.signer.as_ref()?, token)
    }

    /// The consents that a revocation has ended.
    pub(crate) async fn withdrawn(&self) -> Result<Vec<Consent>, Failure> {
        let stored = self.authority()?.store.all(Table::Consents).await?;
        let consents =
            stored.iter().filter_map(|(name, encrypted)| self.open(name, encrypted).ok());
        Ok(consents.filter(|consent| self.blocked_since(&consent.holder, consent.since)).collect())
    }

    /// Deletes `consent`, unless the user has given a new one meanwhile.
    pub(crate) async fn clear(&self, consent: &Consent) -> Result<(), Failure> {
        let holder = self.authority()?.room.holder(&consent.holder);
        let mut slot = self.slot(consent.credential, holder).lock_owned().await;
        if self.load(consent.credential).await?.is_some_and(|stored| stored.id == consent.id) {
            *slot = Slot::default();
            self.delete(consent).await?;
        }
        Ok(())
    }

    pub(super) fn slot(&self, id: Digest, holder: Holder) -> Arc<Mutex<Slot>> {
        self.slots.get(&id).unwrap_or_else(|| self.weigh_slot(id, holder, 0))
    }

    /// The slot now holds a token of so many bytes.
    pub(super) fn weigh_slot(&self, id: Digest, holder: Holder, bytes: usize) -> Arc<Mutex<Slot>> {
        self.slots
            .update(id, holder, |slot| (slot.cloned().unwrap_or_default(), SLOT_BYTES + bytes))
    }

    pub(super) fn authority(&self) -> Result<&Authority, Failure> {
        self.authority.as_deref().ok_or(Failure::NoCredential("it needs a user's own credential"))
    }

    pub(super) fn hit_since(&self, holder: &Identity, since: u64) -> bool {
        self.authority().is_ok_and(|authority| authority.revocations.hit_since(holder, since))
    }

    /// A consent outlasts the login in which it was given.
    pub(super) fn blocked_since(&self, holder: &Identity, since: u64) -> bool {
        self.authority().is_ok_and(|authority| authority.revocations.blocked_since(holder, since))
    }

    pub(super) async fn load(&self, credential: Digest) -> Result<Option<Consent>, Failure> {
        let name = self.name(credential)?;
        let encrypted = self.authority()?.store.get(Table::Consents, &name).await?;
        encrypted.map(|encrypted| self.open(&name, &encrypted)).transpose()
    }

    /// A refresh token may be good for one use, so one replica refreshes while the others wait.
    pub(super) async fn claim_refresh(&self, consent: &Consent) -> Result<bool, Failure> {
        let Authority { store, secret, .. } = self.authority()?;
        let Some(shared) = store.shared() else { return Ok(true) };
        let name = secret.digest("refresh", &[consent.id.as_bytes(), consent.access.as_bytes()]);
        Ok(shared.claim(name, REFRESH_TIME).await?)
    }

    pub(super) async fn save(&self, consent: &Consent) -> Result<(), Failure> {
        let (authority, name) = (self.authority()?, self.name(consent.credential)?);
        let encrypted = authority.secret.cipher.encrypt(name.as_bytes(), consent);
        let encrypted = encrypted.map_err(StoreError::from)?;
        Ok(authority.store.put(Table::Consents, &name, encrypted, None).await?)
    }

    pub(super) async fn delete(&self, consent: &Consent) -> Result<(), Failure> {
        self.authority()?.store.delete(Table::Consents, &self.name(consent.credential)?).await?;
        self.refusals.invalidate(&consent.credential);
        self.note(consent, Happening::ConsentDeleted)
    }

    pub(super) fn note(&self, consent: &Consent, what: Happening) -> Result<(), Failure> {
        let event = Event::new(what, consent.id, Some(&consent.upstream), consent.holder.names());
        self.authority().map(|authority| _ = authority.note(event))
    }

    fn name(&self, credential: Digest) -> Result<String, Failure> {
        Ok(self.authority()?.secret.digest("consent", &[&credential.0]).to_string())
    }

    fn open(&self, name: &str, encrypted: &str) -> Result<Consent, Failure> {
        let consent = self.authority()?.secret.cipher.decrypt(name.as_bytes(), encrypted);
        Ok(consent.ok_or_else(|| StoreError::unreadable("consent"))?)
    }
}

impl From<StoreError> for Failure {
    fn from(_: StoreError) -> Self {
        Self::NoCredential("the gateway's store is down")
    }
}
