//! A tool's own handles, such as a cart's id. They are recorded with their owner, never rewritten.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    Visit,
    arguments::{self, Unreadable},
    fault::Fault,
};
use crate::{
    clock,
    config::{Issues, ToolRule},
    lease::{MAX_PARENTS, StoreError, Table},
    mcp::{Ambiguous, Json, Method, Value},
    secret::Digest,
    upstream::{Failure, Forwarded},
};

/// The store commits writes that wait together in one go.
const AT_ONCE: usize = 256;

const UNKNOWN: Fault = Fault::InvalidParams("a handle among the arguments is missing or unknown");

/// The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
struct Issued {
    owner: Digest,
    /// Sorts by time, so that fetching an old result again takes no handle back.
    execution: Uuid,
}

impl Visit {
    pub(super) fn rule_with_handles(
        &self,
        method: &Method,
        tool: Option<&str>,
    ) -> Option<&ToolRule> {
        self.rule(method, tool.filter(|_| self.upstream.settings.binds_handles)?)
    }

    pub(super) async fn check_handles(
        &self,
        rule: &ToolRule,
        arguments: Option<Value<'_>>,
    ) -> Result<(), Fault> {
        for takes in &rule.takes {
            let handles = match arguments::listed(&takes.at, arguments) {
                Err(Unreadable::Ambiguous) => return Err(Ambiguous.into()),
                Ok((handles, absent)) if takes.optional || !absent => handles,
                _ => return Err(UNKNOWN),
            };
            if handles.len() > MAX_PARENTS {
                return Err(UNKNOWN);
            }
            for handle in handles {
                let issued = self.issued(&self.handle_name(&takes.kind.0, &handle)).await?;
                issued.filter(|issued| issued.owner == self.caller.owner).ok_or(UNKNOWN)?;
            }
        }
        Ok(())
    }

    /// Durably, before the result goes out. Servers reuse ids, so the latest issue wins.
    pub(super) async fn record_handles(
        &self,
        rule: &ToolRule,
        execution: Uuid,
        result: Value<'_>,
    ) -> Result<(), Fault> {
        // An error may repeat a handle that the caller made up.
        if result.get("isError").and_then(Value::as_bool) == Some(true) {
            return Ok(());
        }
        let mut names = Vec::new();
        for issues in &rule.issues {
            let handles = self.handles_in(issues, result);
            names.extend(handles.iter().map(|handle| self.handle_name(&issues.kind.0, handle)));
        }
        if names.len() > MAX_PARENTS {
            let failure = Failure::Broken("the server's result has more than 10000 handles");
            return Err(Fault::Upstream { failure, receipt: None });
        }
        let record = async |name: String| {
            if self.issued(&name).await?.is_some_and(|known| known.execution >= execution) {
                return Ok(());
            }
            let (authority, issued) =
                (self.authority(), Issued { owner: self.caller.owner, execution });
            let encrypted = authority.secret.cipher.encrypt(name.as_bytes(), &issued)?;
            let until = clock::after(self.core.settings.limits.task_ttl);
            authority.store.put(Table::Handles, &name, encrypted, Some(until)).await
        };
        let writes: Vec<_> = names.into_iter().map(&record).collect();
        let recorded: Result<(), StoreError> =
            stream::iter(writes).buffer_unordered(AT_ONCE).try_collect().await;
        recorded.map_err(|_| Fault::retry(Forwarded::Yes))
    }

    /// What cannot be read is not recorded, and so works for nobody.
    fn handles_in(&self, issues: &Issues, result: Value<'_>) -> Vec<String> {
        let listed = |pointer, value| arguments::listed(pointer, Some(value)).unwrap_or_default().0;
        let Some(inside) = &issues.inside else { return listed(&issues.at, result) };
        let texts = arguments::find(inside, Some(result)).unwrap_or_default().into_iter().flatten();
        let nesting = self.core.settings.limits.nesting;
        let documents =
            texts.filter_map(|text| Json::parse(text.as_str()?.into_owned().into(), nesting).ok());
        let in_document =
            |json: Json| arguments::listed(&issues.at, Some(json.root())).unwrap_or_default().0;
        documents.flat_map(in_document).collect()
    }

    async fn issued(&self, name: &str) -> Result<Option<Issued>, StoreError> {
        let authority = self.authority();
        let encrypted = authority.store.get(Table::Handles, name).await?;
        Ok(encrypted
            .and_then(|encrypted| authority.secret.cipher.decrypt(name.as_bytes(), &encrypted)))
    }

    /// Each owner has processes of its own, and they may all count from one.
    fn handle_name(&self, kind: &str, handle: &str) -> String {
        let server =
            if self.upstream.is_stdio() { Some(self.caller.owner) } else { self.destination.id };
        let server = server.map_or([0; 16], |digest| digest.0);
        let parts = [self.upstream.name.as_bytes(), &server, kind.as_bytes(), handle.as_bytes()];
        self.authority().secret.digest("tool handle", &parts).to_string()
    }
}
