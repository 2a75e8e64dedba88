//! The gateway's own keys. The store holds a hash of each, and its caller encrypted.

mod bulk;
mod change;
mod end;
mod uses;

use std::{collections::HashSet, sync::Arc};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

pub(super) use self::uses::Noted;
pub(crate) use self::{
    bulk::Unmade,
    end::End,
    uses::{LastUse, Uses},
};
use super::Rejected;
use crate::{
    clock::{self, UnixMs},
    lease::{
        Authority, Event, Happening, Identity, KeyHistory, OPERATOR, StoreError, Subject, Table,
        TextHash,
    },
    secret::{random_token, sha256},
};

/// Tells a key from a JWT, and lets secret scanners find one.
pub(crate) const PREFIX: &str = "lg_";

/// The store commits writes that wait together in one go.
const AT_ONCE: usize = 256;

pub(crate) struct Keys {
    authority: Arc<Authority>,
}

/// Its record has it as it was made, and [`Keys`] gives it out as it is now.
#[derive(Serialize, Deserialize)]
pub(crate) struct Key {
    pub(crate) id: Uuid,
    pub(crate) identity: Identity,
    /// Release 0.1.0 names no operator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) created_by: Option<Arc<str>>,
    #[serde(skip)]
    pub(crate) changes: KeyHistory,
    /// The name of its record, which is the hash of its first text.
    #[serde(skip)]
    name: String,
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
        let (key, text, name) = Key::new(identity, expires_at);
        let id = key.id;
        let encrypted = self.authority.secret.cipher.encrypt(name.as_bytes(), &key)?;
        let stored = self.authority.store.put(Table::Keys, &name, encrypted, None);
        tokio::join!(stored, self.index(id, name.clone())).0?;
        // Nobody has the key until this has succeeded.
        let event = Event::new(Happening::KeyCreated, id, None, key.identity.names())
            .with_details(key.details());
        self.authority.record(event).await.map_err(|error| StoreError(error.to_string()))?;
        Ok((key, text))
    }

    /// Every key that was ever made, oldest first.
    pub(crate) async fn list(&self) -> Result<Vec<Key>, StoreError> {
        self.authority.revocations.catch_up().await?;
        let stored = self.authority.store.all(Table::Keys).await?;
        let keys = stored.iter().map(|(name, encrypted)| self.open(name, encrypted));
        let mut keys = keys.collect::<Result<Vec<_>, _>>()?;
        keys.sort_by_key(|key| key.id);
        Ok(keys)
    }

    pub(crate) async fn find(&self, id: Uuid) -> Result<Option<Key>, StoreError> {
        // An operator sees what another replica has just acknowledged.
        self.authority.revocations.catch_up().await?;
        let store = &self.authority.store;
        if let Some(name) = store.get(Table::KeyIds, &self.index_key(id)).await?
            && let Some(encrypted) = store.get(Table::Keys, &name).await?
        {
            return self.open(&name, &encrypted).map(|key| Some(key).filter(|key| key.id == id));
        }
        // Release 0.1.0 kept no index, and a Redis that lost its data gets back only the keys.
        let indexed = store.all(Table::KeyIds).await?.into_iter().map(|(_, name)| name);
        let indexed: HashSet<_> = indexed.collect();
        let mut stored = store.all(Table::Keys).await?;
        stored.retain(|(name, _)| !indexed.contains(name));
        let mut found = Ok(None);
        for page in stored.chunks(AT_ONCE) {
            let mut writes = Vec::new();
            for (name, encrypted) in page {
                let key = self.open(name, encrypted);
                writes.extend(key.as_ref().ok().map(|key| self.index(key.id, name.clone())));
                match key {
                    Ok(key) if key.id == id => found = Ok(Some(key)),
                    Err(error) if matches!(found, Ok(None)) => found = Err(error),
                    _ => {}
                }
            }
            // A store that takes no writes must not hold up the revocation that follows.
            if !join_all(writes).await.into_iter().all(|is_stored| is_stored) {
                return Ok(self.list().await?.into_iter().find(|key| key.id == id));
            }
        }
        found
    }

    /// Returns `key` with all the changes that this replica knows of.
    pub(crate) fn current(&self, key: Key) -> Key {
        let changed = self.authority.revocations.keys();
        let changes = changed.history(&key.identity);
        let identity = changed.updated(&key.identity).unwrap_or(key.identity);
        Key { identity, changes, ..key }
    }

    /// Returns whether that was stored. A key that the index lacks is still found.
    async fn index(&self, id: Uuid, name: String) -> bool {
        self.authority.store.put(Table::KeyIds, &self.index_key(id), name, None).await.is_ok()
    }

    fn index_key(&self, id: Uuid) -> String {
        format!("1/{}", self.authority.secret.digest("key id", &[id.as_bytes()]))
    }

    /// Finds the key of any text that it ever had. The text may have ended.
    pub(super) async fn identify(&self, hash: &TextHash) -> Result<Identity, Rejected> {
        let revocations = &self.authority.revocations;
        if !revocations.is_current() {
            revocations.catch_up().await.map_err(|_| Rejected::Unavailable)?;
        }
        let name = revocations.keys().record_of(hash).unwrap_or_else(|| hex::encode(hash));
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
        let key: Key = key.ok_or_else(|| StoreError::unreadable("key"))?;
        Ok(self.current(Key { name: name.to_owned(), ..key }))
    }
}

impl Key {
    /// Returns a key that is not stored yet, its text, and the name of its record.
    fn new(identity: Identity, expires_at: Option<UnixMs>) -> (Self, String, String) {
        let (id, (text, hash)) = (clock::new_id(), new_text());
        let identity = Identity {
            issuer: Identity::KEY_ISSUER.to_owned(),
            session: Some(id.to_string()),
            issued_at: Some(clock::now()),
            expires_at,
            ..identity
        };
        let (name, created_by) = (hex::encode(hash), OPERATOR.try_get().ok());
        let changes = KeyHistory::default();
        (Self { id, identity, created_by, changes, name: name.clone() }, text, name)
    }

    /// The operators who have seen one of its texts, since they made or rotated it.
    pub(crate) fn seen_by(&self) -> impl Iterator<Item = &Arc<str>> {
        self.created_by.iter().chain(&self.changes.rotated_by)
    }

    /// What the key lets its holder do, beyond its names.
    pub(crate) fn details(&self) -> Value {
        let Identity { groups, scopes, purpose, expires_at, .. } = &self.identity;
        let expires_at = expires_at.map(clock::rfc3339);
        json!({ "groups": groups, "scopes": scopes, "purpose": purpose, "expires_at": expires_at })
    }

    /// What to revoke to end this key alone.
    pub(crate) fn subject(&self) -> Subject {
        Subject::of_key(self.id)
    }
}

fn new_text() -> (String, TextHash) {
    let text = format!("{PREFIX}{}", random_token());
    let hash = sha256(text.as_bytes());
    (text, hash)
}
