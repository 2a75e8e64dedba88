//! Keeping a finished task's result in the store, so that it outlives the process that made it.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock::UnixMs,
    enforce::Enforcer,
    lease::{
        Access, Ask, CanonicalRequest, Change, Changed, Checkpoint, Execution, Origin, Refusal,
        StoreError, Table, Task, Verdict,
    },
    mcp::{Malformed, Message, TaskView},
    upstream::{Failure, Home, To},
};

/// Of both answers together.
pub(super) const MAX_KEPT_BYTES: usize = 16 << 20;

/// A server's answers, each as its `result` or `error` member. The names are a stored format.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Kept {
    /// To `tasks/get`. Empty for a plain call.
    pub(crate) status: String,
    /// To `tasks/result`, or to a plain call.
    pub(crate) result: Option<String>,
    /// Of a plain call, which has no other record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) access: Option<Access>,
    #[serde(default, skip_serializing_if = "Changed::is_none")]
    pub(crate) changed: Changed,
}

impl Kept {
    pub(crate) fn of_call(answer: &Message) -> Self {
        Self { result: Some(member(answer)), ..Self::default() }
    }

    /// The answer that holds the outcome.
    pub(crate) fn outcome(&self) -> &str {
        self.result.as_deref().unwrap_or(&self.status)
    }

    /// `member` as the answer to the request `id`.
    pub(crate) fn answer(member: &str, id: Uuid, nesting: usize) -> Result<Message, Malformed> {
        Message::parse(format!(r#"{{"jsonrpc":"2.0","id":"{id}",{member}}}"#).into(), nesting)
    }

    pub(super) fn bytes(&self) -> usize {
        self.status.len() + self.result.as_ref().map_or(0, String::len)
    }
}

impl Enforcer {
    /// Returns whether the server is needed no longer. An HTTP server keeps what may be shown.
    pub(crate) async fn keep(&self, task: &mut Task, home: Home) -> Result<bool, StoreError> {
        let (authority, record) = (&self.authority, &task.record);
        if task.state.kept {
            return Ok(true);
        }
        let origin = authority.work.origin(record.owner, record.caller.clone(), record.shown());
        let request = CanonicalRequest::plain("(keep)", authority.work.current_question(&origin).0);
        let mut execution = Execution::new(request, Origin::default(), u64::MAX);
        execution.id = task.id;
        let ask = Ask::message(&execution).on(Some(task)).at(Checkpoint::Keeping).result(true);
        let refusal = match authority.decide(ask).await {
            Ok(mut permitted) if home == Home::Replica => {
                let Some(kept) = self.fetch(task).await? else { return Ok(false) };
                let refusal = authority.uphold(&execution, &mut permitted.proof).await.err();
                if refusal.is_none() {
                    self.put_kept(task.id, &kept, task.state.expires_at).await?;
                    authority.tasks.change(task, Change::Keep(true)).await?;
                }
                refusal
            }
            decided => decided.err(),
        };
        match refusal {
            Some(Refusal { verdict: Verdict::Quarantine, receipt }) => {
                _ = self.hold_task(task, receipt).await?
            }
            Some(Refusal { verdict: Verdict::Retry, .. }) => {
                return Err(StoreError("keeping a result was not decided".into()));
            }
            _ => {}
        }
        Ok(true)
    }

    /// From the server. `None` if it is too large, or another task's.
    pub(super) async fn fetch(&self, task: &Task) -> Result<Option<Kept>, StoreError> {
        let (caller, record) = (self.creator(task).await, &task.record);
        let Some(upstream) = self.upstream_of(task) else { return Ok(None) };
        let to = To { caller: &caller, route: &record.route };
        let (status, result) = match upstream.outcome(to, &record.server_id).await {
            Err(Failure::TooLarge | Failure::Gone) => return Ok(None),
            outcome => outcome.map_err(|failure| StoreError(failure.to_string()))?,
        };
        let is_same =
            status.result().and_then(TaskView::of).is_some_and(|own| task.is(&own.observed()));
        let kept = Kept {
            status: member(&status),
            result: result.as_ref().map(member),
            ..Kept::default()
        };
        Ok(Some(kept).filter(|kept| is_same && kept.bytes() <= MAX_KEPT_BYTES))
    }

    pub(super) async fn put_kept(
        &self,
        execution: Uuid,
        kept: &Kept,
        until: UnixMs,
    ) -> Result<(), StoreError> {
        let encrypted = self.authority.secret.cipher.encrypt(&context(execution), kept)?;
        self.authority
            .store
            .put(Table::Results, &execution.to_string(), encrypted, Some(until))
            .await
    }

    pub(crate) async fn kept(&self, task: Uuid) -> Result<Option<Kept>, StoreError> {
        let authority = &self.authority;
        let encrypted = authority.store.get(Table::Results, &task.to_string()).await?;
        let open = |encrypted: String| authority.secret.cipher.decrypt(&context(task), &encrypted);
        encrypted
            .map(|encrypted| open(encrypted).ok_or_else(|| StoreError::unreadable("result")))
            .transpose()
    }
}

fn member(answer: &Message) -> String {
    match answer.root().get("error").filter(|error| !error.is_null()) {
        Some(error) => format!(r#""error":{}"#, error.raw()),
        None => format!(r#""result":{}"#, answer.result().map_or("null", |result| result.raw())),
    }
}

fn context(task: Uuid) -> Vec<u8> {
    [b"result", &task.as_bytes()[..]].concat()
}
