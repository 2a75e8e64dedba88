//! Making many keys, all or none.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use uuid::Uuid;

use super::{AT_ONCE, Key, Keys};
use crate::lease::{Batch, Event, Happening, Identity, StoreError, Table, Unwritten};

/// A write whose answer was lost may have been made, and only its repeat can tell.
const REPEAT_FOR: Duration = Duration::from_secs(5);

/// Why nobody got a key.
pub(crate) enum Unmade {
    Unrecorded(Unwritten),
    /// The store may yet turn out to have all of the keys.
    Unstored(StoreError),
    /// Another request has made the same keys.
    Overtaken,
}

impl Keys {
    /// Makes a key for each identity, with its `expires_at`. `earlier` are the keys that the same
    /// callers were found to have. Of two requests that agree in both, one succeeds.
    pub(crate) async fn create_all(
        &self,
        identities: Vec<Identity>,
        earlier: &BTreeSet<Uuid>,
    ) -> Result<Vec<(Key, String)>, Unmade> {
        let (mut made, mut values) = (Vec::new(), Vec::new());
        let guard = self.guard(&identities, earlier);
        for identity in identities {
            let end = identity.expires_at;
            let (key, text, name) = Key::new(identity, end);
            let encrypted = self.authority.secret.cipher.encrypt(name.as_bytes(), &key);
            values.push((Table::KeyIds, self.index_key(key.id), name.clone()));
            values.push((
                Table::Keys,
                name,
                encrypted.map_err(|own| Unmade::Unstored(own.into()))?,
            ));
            made.push((key, text));
            tokio::task::consume_budget().await;
        }
        let Some((first, _)) = made.first() else { return Ok(made) };
        let batch = Batch { guard: (Table::Imports, guard, first.id.to_string()), values };
        // The receipts come first, since a stored key can never be deleted.
        let mut on_record = 0;
        let stored = async {
            for page in made.chunks(AT_ONCE) {
                on_record += page.len();
                let records = page.iter().map(|(key, _)| {
                    self.authority
                        .record(event(Happening::KeyCreated, key).with_details(key.details()))
                });
                let written: Result<Vec<_>, _> = join_all(records).await.into_iter().collect();
                written.map_err(Unmade::Unrecorded)?;
            }
            let put = StoreError::retried(REPEAT_FOR, || self.authority.store.put_all(&batch));
            put.await.map_err(Unmade::Unstored)?.then_some(()).ok_or(Unmade::Overtaken)
        };
        if let Err(why) = stored.await {
            for (key, _) in made.iter().take(on_record) {
                self.authority.note(event(Happening::KeyNotIssued, key));
            }
            return Err(why);
        }
        Ok(made)
    }

    fn guard(&self, identities: &[Identity], earlier: &BTreeSet<Uuid>) -> String {
        let mut hasher = self.authority.secret.hasher("import");
        for Identity { principal, tenant, agent, purpose, .. } in identities {
            hasher.part(principal);
            for name in [tenant, agent, purpose] {
                hasher.optional(name.as_deref());
            }
        }
        earlier.iter().for_each(|id| _ = hasher.part(id.to_string()));
        format!("1/{}", hasher.finish())
    }
}

fn event(what: Happening, key: &Key) -> Event {
    Event::new(what, key.id, None, key.identity.names())
}
