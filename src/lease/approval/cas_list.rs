//! Short lists in the store, each of one principal or owner. A list changes in one atomic step, so
//! a limit on its length holds across replicas.

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    lease::{
        Identity, Loss, Party, Store, StoreError, Table, revocation::revocations::Revocations,
    },
    secret::Secret,
};

/// The names of its fields are a stored format.
pub(crate) trait ListItem: Serialize + DeserializeOwned {
    const TABLE: Table;

    fn kept_until(&self) -> UnixMs;

    /// Whether a lost change to it would leave someone with more than they should have.
    fn gives_access(&self) -> bool {
        false
    }

    /// Takes away the access that this item gives, since the store lost changes `at` that time.
    fn assume_the_worst(&mut self, _at: UnixMs) {}
}

/// Reads and changes the encrypted lists in the store.
#[derive(Clone)]
pub(crate) struct Lists {
    store: Arc<dyn Store>,
    secret: Arc<Secret>,
    revocations: Arc<Revocations>,
}

impl Lists {
    pub(in crate::lease) fn new(
        store: Arc<dyn Store>,
        secret: Arc<Secret>,
        revocations: Arc<Revocations>,
    ) -> Self {
        Self { store, secret, revocations }
    }

    /// Returns a new id, whose first half names the principal's list.
    pub(crate) fn new_id(&self, identity: &Identity) -> Uuid {
        // The stored keys depend on this label.
        let mut hasher = self.secret.hasher("folder");
        Party::Principal.names(identity).into_iter().for_each(|name| _ = hasher.optional(name));
        Uuid::from_u64_pair(Uuid::from_bytes(hasher.finish().0).as_u64_pair().0, rand::random())
    }

    /// Returns the items of the list that `id` names.
    pub(crate) async fn get<T: ListItem>(&self, id: Uuid) -> Result<Vec<T>, StoreError> {
        let name = list_key(id);
        self.decrypt(&name, self.store.get(T::TABLE, &name).await?.as_deref()).await
    }

    pub(crate) async fn all<T: ListItem>(&self) -> Result<Vec<T>, StoreError> {
        let mut all = Vec::new();
        for (name, encrypted) in self.store.all(T::TABLE).await? {
            all.extend(self.decrypt::<T>(&name, Some(&encrypted)).await?);
        }
        Ok(all)
    }

    /// `change` runs again if another change came first. The outcome would survive a failover.
    pub(crate) async fn update<T: ListItem, R>(
        &self,
        id: Uuid,
        change: impl Fn(&mut Vec<T>) -> R,
    ) -> Result<R, StoreError> {
        self.update_and(id, change, |_| ()).await
    }

    /// `stored` is told as soon as the outcome is in force, though it may fail to be replicated.
    pub(super) async fn update_and<T: ListItem, R>(
        &self,
        id: Uuid,
        change: impl Fn(&mut Vec<T>) -> R,
        stored: impl FnOnce(&R),
    ) -> Result<R, StoreError> {
        let name = list_key(id);
        loop {
            let old = self.store.get(T::TABLE, &name).await?;
            let mut list = self.decrypt(&name, old.as_deref()).await?;
            let outcome = change(&mut list);
            let new = self.secret.cipher.encrypt(&context::<T>(&name), &list)?;
            if old.as_ref().map_or(list.is_empty(), |old| *old == new) {
                stored(&outcome);
                return Ok(outcome);
            }
            let until = list.iter().map(T::kept_until).max().unwrap_or_else(clock::now);
            if self.store.swap(T::TABLE, &name, old, new, until).await? {
                stored(&outcome);
                return self.revocations.replicated().await.map(|()| outcome);
            }
        }
    }

    async fn decrypt<T: ListItem>(
        &self,
        name: &str,
        encrypted: Option<&str>,
    ) -> Result<Vec<T>, StoreError> {
        let Some(encrypted) = encrypted else { return Ok(Vec::new()) };
        let list: Option<Vec<T>> = self.secret.cipher.decrypt(&context::<T>(name), encrypted);
        let mut list = list.ok_or_else(|| StoreError::unreadable("list"))?;
        list.retain(|own| own.kept_until() > clock::now());
        if list.iter().any(T::gives_access)
            && let Some(at) = Loss::last(&*self.store).await?
        {
            list.iter_mut().for_each(|own| own.assume_the_worst(at));
        }
        Ok(list)
    }
}

fn list_key(id: Uuid) -> String {
    format!("{:016x}", id.as_u64_pair().0)
}

fn context<T: ListItem>(name: &str) -> Vec<u8> {
    [T::TABLE.as_str(), name].concat().into()
}
