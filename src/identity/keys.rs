//! The gateway's own keys. The store holds a hash of each, and its caller encrypted.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Rejected;
use crate::{
    clock::{self, UnixMs},
    lease::{Authority, Event, Happening, Identity, StoreError, Subject, Table},
    secret::{random_token, sha256},
};

/// Tells a key from a JWT, and lets secret scanners find one.
pub(super) const PREFIX: &str = "lg_";

pub(crate) struct Keys {
    authority: Arc<Authority>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Key {
    pub(crate) id: Uuid,
    pub(crate) identity: Identity,
}

impl Keys {
    pub(super) fn new(authority: Arc<Authority>) -> Self {
        Self { authority }
    }

    /// Makes a key for `identity`, whose issuer, session and time of issue it sets. The text that
    /// it returns cannot be had again.
    pub(super) async fn create(
        &self,
        identity: Identity,
        expires_at: Option<UnixMs>,
    ) -> Result<(Key, String), StoreError> {
        let (id, text) = (clock::new_id(), format!("{PREFIX}{}", random_token()));
        let identity = Identity {
            issuer: Identity::KEY_ISSUER.to_owned(),
            session: Some(id.to_string()),
            issued_at: Some(clock::now()),
            expires_at,
            ..identity
        };
        let (key, name) = (Key { id, identity }, hex::encode(sha256(text.as_bytes())));
        let encrypted = self.authority.secret.cipher.encrypt(name.as_bytes(), &key)?;
        self.authority.store.put(Table::Keys, &name, encrypted, None).await?;
        // Nobody has the key until this has succeeded.
        let event = Event::new(Happening::KeyCreated, id, None, key.identity.names());
        self.authority.record(event).await.map_err(|error| StoreError(error.to_string()))?;
        Ok((key, text))
    }

    /// Every key that was ever made, oldest first.
    pub(crate) async fn list(&self) -> Result<Vec<Key>, StoreError> {
        let stored = self.authority.store.all(Table::Keys).await?;
        let keys = stored.iter().map(|(name, encrypted)| self.open(name, encrypted));
        let mut keys = keys.collect::<Result<Vec<_>, _>>()?;
        keys.sort_by_key(|key| key.id);
        Ok(keys)
    }

    pub(super) async fn identify(&self, hash: &[u8; 32]) -> Result<Identity, Rejected> {
        let name = hex::encode(hash);
        let encrypted = self
            .authority
            .store
            .get(Table::Keys, &name)
            .await
            .map_err(|_| Rejected::Unavailable)?;
        let encrypted = encrypted.ok_or(Rejected::Invalid("the key is unknown"))?;
        self.open(&name, &encrypted).map(|key| key.identity).map_err(|_| Rejected::Unavailable)
    }

    fn open(&self, name: &str, encrypted: &str) -> Result<Key, StoreError> {
        let key = self.authority.secret.cipher.decrypt(name.as_bytes(), encrypted);
        key.ok_or_else(|| StoreError::unreadable("key"))
    }
}

impl Key {
    /// What to revoke to end this key alone.
    pub(crate) fn subject(&self) -> Subject {
        let issuer = Some(Identity::KEY_ISSUER.to_owned());
        Subject { issuer, session: Some(self.id.to_string()), ..Subject::default() }
    }
}
