//! Keeping a finished task's result in the store, so that it outlives the process that made it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock::UnixMs,
    fair::turns,
    lease::{Access, Authority, Changed, Identity, Room, Store, StoreError, Table},
    mcp::{Malformed, Message},
    secret::Secret,
};

/// The limit on the size of a kept result, for both of its answers together.
pub(crate) const MAX_KEPT_BYTES: usize = 16 << 20;

/// A server's answers, each as its `result` or `error` member. The names are a stored format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Kept {
    /// The answer to `tasks/get`. It is empty for a plain call.
    pub(crate) status: String,
    /// The answer to `tasks/result`, or to a plain call.
    pub(crate) result: Option<String>,
    /// What a plain call accessed, since the call has no other record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) access: Option<Access>,
    #[serde(default, skip_serializing_if = "Changed::is_none")]
    pub(crate) changed: Changed,
}

impl Kept {
    pub(crate) fn of_call(answer: &Message) -> Self {
        Self { result: Some(member(answer)), ..Self::default() }
    }

    /// Takes the answers to `tasks/get` and to `tasks/result`.
    pub(crate) fn of_task(status: &Message, result: Option<&Message>) -> Self {
        Self { status: member(status), result: result.map(member), ..Self::default() }
    }

    /// The answer that holds the outcome.
    pub(crate) fn outcome(&self) -> &str {
        self.result.as_deref().unwrap_or(&self.status)
    }

    /// `member` as the answer to the request `id`.
    pub(crate) fn answer(member: &str, id: Uuid, nesting: usize) -> Result<Message, Malformed> {
        Message::parse(format!(r#"{{"jsonrpc":"2.0","id":"{id}",{member}}}"#).into(), nesting)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.status.len() + self.result.as_ref().map_or(0, String::len)
    }
}

/// The kept results in the store, each encrypted under the id of its execution.
#[derive(Clone)]
pub(crate) struct Results {
    store: Arc<dyn Store>,
    secret: Arc<Secret>,
    room: Arc<Room>,
}

impl Results {
    pub(crate) fn new(Authority { store, secret, room, .. }: &Authority) -> Self {
        Self { store: store.clone(), secret: secret.clone(), room: room.clone() }
    }

    pub(crate) async fn has_room(&self, caller: &Identity) -> Result<bool, StoreError> {
        self.room.admits(self.room.holder(caller)).await
    }

    /// It is charged to `caller`, who must have room.
    pub(crate) async fn put(
        &self,
        execution: Uuid,
        caller: &Identity,
        kept: &Kept,
        until: UnixMs,
    ) -> Result<(), StoreError> {
        // This comes before any wait, so that results which end together see each other. Encryption
        // adds a third.
        let (holder, name) = (self.room.holder(caller), context(execution));
        self.room.charge(holder, &name, kept.bytes() / 3 * 4, until);
        if turns::is_long(kept.bytes()) {
            turns::step_aside().await;
        }
        let encrypted = self.secret.cipher.encrypt(&name, kept)?;
        let put =
            self.store.put(Table::Results, &execution.to_string(), encrypted, Some(until)).await;
        put.inspect_err(|_| self.room.release(&name))
    }

    pub(crate) async fn get(&self, execution: Uuid) -> Result<Option<Kept>, StoreError> {
        let Some(encrypted) = self.encrypted(execution).await? else { return Ok(None) };
        self.open(execution, encrypted).await.map(Some)
    }

    pub(crate) async fn encrypted(&self, execution: Uuid) -> Result<Option<String>, StoreError> {
        self.store.get(Table::Results, &execution.to_string()).await
    }

    pub(crate) async fn open(
        &self,
        execution: Uuid,
        encrypted: String,
    ) -> Result<Kept, StoreError> {
        turns::step_aside_if(turns::is_long(encrypted.len())).await;
        let kept = self.secret.cipher.decrypt(&context(execution), &encrypted);
        kept.ok_or_else(|| StoreError::unreadable("result"))
    }

    pub(super) async fn delete(&self, execution: Uuid) -> Result<(), StoreError> {
        self.store.delete(Table::Results, &execution.to_string()).await?;
        self.room.release(&context(execution));
        Ok(())
    }
}

fn member(answer: &Message) -> String {
    match answer.root().get("error").filter(|error| !error.is_null()) {
        Some(error) => format!(r#""error":{}"#, error.raw()),
        None => format!(r#""result":{}"#, answer.result().map_or("null", |result| result.raw())),
    }
}

fn context(execution: Uuid) -> Vec<u8> {
    [b"result", &execution.as_bytes()[..]].concat()
}
