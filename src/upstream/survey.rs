//! Asking a server for its tools: for a call that needs a schema, and for `leasegate check`.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Catalog, Failure, Incoming, MessageKind, Outgoing, To, Upstream, own};
use crate::{
    lease::{Caller, Route},
    mcp::{self, Kind, Message, Revision, code},
};

const MAX_PAGES: usize = 1000;
const REFUSED: Failure = Failure::Broken("the server refused `tools/list`");

/// A tool as its server lists it.
pub(crate) struct Offered {
    pub(crate) name: String,
    pub(crate) arguments: Vec<String>,
    /// The server's own word.
    pub(crate) read_only: bool,
}

impl Offered {
    fn of(tool: mcp::Value<'_>) -> Option<Self> {
        let properties = tool.at(&["inputSchema", "properties"]).into_iter();
        let arguments = properties.flat_map(mcp::Value::members).map(|(name, _)| name.into());
        let read_only =
            tool.at(&["annotations", "readOnlyHint"]).and_then(mcp::Value::as_bool) == Some(true);
        Some(Self { name: tool.text("name")?.into(), arguments: arguments.collect(), read_only })
    }
}

pub(crate) async fn offered_tools(
    upstream: &Upstream,
    caller: &Arc<Caller>,
) -> Result<Vec<Offered>, Failure> {
    let route = handshake(upstream, caller).await?;
    let (to, mut offered) = (To { caller, route: &route }, Vec::new());
    let is_listed = each_tool(upstream, to, |tool| offered.extend(Offered::of(tool))).await?;
    upstream.own(to).close().await;
    is_listed.then_some(offered).ok_or(REFUSED)
}

/// Lists the tools in a client's own session or process.
pub(crate) async fn learn_tools(
    upstream: &Upstream,
    to: To<'_>,
    catalog: &Catalog,
) -> Result<(), Failure> {
    let learn = |tool: mcp::Value<'_>| {
        if let Some(name) = tool.text("name") {
            catalog.learn(&name, tool);
        }
    };
    each_tool(upstream, to, learn).await.map(drop)
}

/// Returns `false` if the server has no such method.
async fn each_tool(
    upstream: &Upstream,
    to: To<'_>,
    mut take: impl FnMut(mcp::Value<'_>),
) -> Result<bool, Failure> {
    let mut params = json!({});
    for _ in 0..MAX_PAGES {
        let ask = |kind| answer(upstream, to, own::request(to, kind, "tools/list", params.clone()));
        // A follow-up starts no process, but neither is it handed the requests that a program
        // makes for a client's call.
        let (_, answer) =
            match ask(if upstream.is_stdio() { MessageKind::FollowUp } else { MessageKind::Call })
                .await
            {
                Err(Failure::Gone) if upstream.is_stdio() => ask(MessageKind::Call).await?,
                answer => answer?,
            };
        if answer.error_code() == Some(code::METHOD_NOT_FOUND) {
            return Ok(false);
        }
        let result = answer.result().ok_or(REFUSED)?;
        result.get("tools").into_iter().flat_map(mcp::Value::items).for_each(&mut take);
        match result.text("nextCursor").filter(|cursor| !cursor.is_empty()) {
            Some(cursor) => params = json!({ "cursor": cursor }),
            None => return Ok(true),
        }
    }
    Err(Failure::Broken("the server's list of tools does not end"))
}

/// Opens a session, or falls back to the stateless revision.
async fn handshake(upstream: &Upstream, caller: &Arc<Caller>) -> Result<Route, Failure> {
    let params: Value = json!({
        "protocolVersion": Revision::VERSIONS[1],
        "capabilities": {},
        "clientInfo": own::client_info(),
    });
    let to = To { caller, route: &Route::default() };
    let opened =
        match answer(upstream, to, own::request(to, MessageKind::Initialize, "initialize", params))
            .await
        {
            Err(Failure::Status(_)) => None,
            opened => Some(opened?),
        };
    let version = |answer: &Message| Some(answer.result()?.text("protocolVersion")?.into_owned());
    let Some((server, version)) = opened.and_then(|(id, answer)| Some((id, version(&answer)?)))
    else {
        let version = Some(Revision::STATELESS_VERSION.into());
        return Ok(Route { version, stateless: true, ..Route::default() });
    };
    let route = Route { server, version: Some(version), ..Route::default() };
    let to = To { caller, route: &route };
    let notice = json!({ "jsonrpc": "2.0", "method": "notifications/initialized" });
    upstream.own(to).tell(own::message(to, MessageKind::Notice, notice.to_string())).await?;
    Ok(route)
}

/// Returns the answer to `request`, with the session or process that gave it.
async fn answer(
    upstream: &Upstream,
    to: To<'_>,
    request: Outgoing,
) -> Result<(Option<String>, Message), Failure> {
    let (mut exchange, mut server) = (upstream.send(to, true, request), None);
    loop {
        match exchange.next().await? {
            Incoming::Head(head) => server = head.server,
            Incoming::Message(answer, _) if answer.kind == Kind::Answer => {
                return Ok((server, answer));
            }
            Incoming::End => return Err(Failure::NO_ANSWER),
            _ => {}
        }
    }
}
