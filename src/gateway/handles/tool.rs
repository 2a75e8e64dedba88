//! A tool's own handles, such as a cart's id. They are recorded with their owner, never rewritten.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock,
    config::{Issues, ToolRule},
    gateway::{
        context::RequestContext,
        fault::Fault,
        request::pointer::{self, Unreadable},
    },
    lease::{MAX_PARENTS, Route, StoreError, Table},
    mcp::{Ambiguous, Json, Method, Touches, Value},
    secret::Digest,
    upstream::{Failure, Forwarded},
};

/// The store commits writes that wait together in one go.
const AT_ONCE: usize = 256;

const UNKNOWN: Fault = Fault::InvalidParams(
    "an id in the arguments is missing or unknown; use one that an earlier tool result gave you",
);

/// The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
struct Issued {
    owner: Digest,
    /// It sorts by time, so that fetching an old result again takes no handle back.
    execution: Uuid,
    /// Under other passed headers, the same id may be someone else's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    part: Option<Digest>,
}

/// The table of `tool`, if any tool of its upstream takes or issues handles.
pub(crate) fn rule<'a>(
    context: &'a RequestContext,
    method: &Method,
    tool: Option<&str>,
) -> Option<&'a ToolRule> {
    if context.upstream.settings.binds_handles && method.touches != Touches::Completion {
        context.rule(method, tool?)
    } else {
        None
    }
}

pub(crate) async fn check(
    context: &RequestContext,
    rule: &ToolRule,
    arguments: Option<Value<'_>>,
) -> Result<(), Fault> {
    if !rule.issues.is_empty() && !context.authority().room.admits(context.caller.holder).await? {
        return Err(Fault::too_many(
            "this caller has used up its share of the gateway's store; try again later",
        ));
    }
    for takes in &rule.takes {
        let handles = match pointer::ids(&takes.at, arguments) {
            Err(Unreadable::Ambiguous) => return Err(Ambiguous.into()),
            Ok((handles, absent)) if takes.optional || !absent => handles,
            _ => return Err(UNKNOWN),
        };
        if handles.len() > MAX_PARENTS {
            return Err(UNKNOWN);
        }
        for handle in handles {
            let issued = load(context, &name(context, &takes.kind.0, &handle)).await?;
            let own = (context.caller.owner, Route::part(context.passed_headers()));
            issued.filter(|issued| (issued.owner, issued.part) == own).ok_or(UNKNOWN)?;
        }
    }
    Ok(())
}

/// They are on disk before the result goes out. Servers reuse ids, so the latest issue wins.
pub(crate) async fn record(
    context: &RequestContext,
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
        let handles = handles_in(issues, result, context.limits().nesting);
        names.extend(handles.iter().map(|handle| name(context, &issues.kind.0, handle)));
    }
    if names.len() > MAX_PARENTS {
        let failure = Failure::Broken("the server's result has more than 10000 handles");
        return Err(Fault::Upstream { failure, receipt: None });
    }
    let writes: Vec<_> = names.into_iter().map(|name| save(context, name, execution)).collect();
    let recorded: Result<(), StoreError> =
        stream::iter(writes).buffer_unordered(AT_ONCE).try_collect().await;
    recorded.map_err(|_| Fault::retry(Forwarded::Yes))
}

/// What cannot be read is not recorded, and so works for nobody.
fn handles_in(issues: &Issues, result: Value<'_>, nesting: usize) -> Vec<String> {
    let ids = |value: Value<'_>| pointer::ids(&issues.at, Some(value)).unwrap_or_default().0;
    let Some(inside) = &issues.inside else { return ids(result) };
    let texts = pointer::find(inside, Some(result)).unwrap_or_default().into_iter().flatten();
    let documents =
        texts.filter_map(|text| Json::parse(text.as_str()?.into_owned().into(), nesting).ok());
    documents.flat_map(|json| ids(json.root())).collect()
}

async fn save(context: &RequestContext, name: String, execution: Uuid) -> Result<(), StoreError> {
    let known = load(context, &name).await?;
    if known.as_ref().is_some_and(|known| known.execution >= execution) {
        return Ok(());
    }
    let (authority, owner) = (context.authority(), context.caller.owner);
    let issued = Issued { owner, execution, part: Route::part(context.passed_headers()) };
    let encrypted = authority.secret.cipher.encrypt(name.as_bytes(), &issued)?;
    let until = clock::after(context.limits().task_ttl);
    if known.is_none() {
        authority.room.add(context.caller.holder, encrypted.len(), until);
    }
    authority.store.put(Table::Handles, &name, encrypted, Some(until)).await
}

async fn load(context: &RequestContext, name: &str) -> Result<Option<Issued>, StoreError> {
    let authority = context.authority();
    let encrypted = authority.store.get(Table::Handles, name).await?;
    Ok(encrypted.and_then(|encrypted| authority.secret.cipher.decrypt(name.as_bytes(), &encrypted)))
}

/// Each owner has processes of its own, and they may all count from one.
fn name(context: &RequestContext, kind: &str, handle: &str) -> String {
    let upstream = &context.upstream;
    let server =
        if upstream.is_stdio() { Some(context.caller.owner) } else { context.destination.id };
    let server = server.map_or([0; 16], |digest| digest.0);
    let parts = [upstream.name.as_bytes(), &server, kind.as_bytes(), handle.as_bytes()];
    context.authority().secret.digest("tool handle", &parts).to_string()
}
