//! Asking a server for its tools: for a call that needs a schema, and for `leasegate check`.

use std::sync::Arc;

use serde_json::json;

use super::{Catalog, Failure, Incoming, MessageKind, Outgoing, To, Upstream, own};
use crate::{
    fair::turns,
    lease::{Caller, Route},
    mcp::{self, Kind, Message, Revision, code},
};

const MAX_PAGES: usize = 1000;
const TOOLS: (&str, &str) = ("tools/list", "tools");
const PROMPTS: (&str, &str) = ("prompts/list", "prompts");
const REFUSED: Failure = Failure::Broken("the server refused `tools/list`");

/// What a server offers.
#[derive(Default)]
pub(crate) struct Offer {
    pub(crate) tools: Vec<Offered>,
    pub(crate) prompts: Vec<Offered>,
}

/// A tool or a prompt as its server lists it.
pub(crate) struct Offered {
    pub(crate) name: String,
    pub(crate) arguments: Vec<String>,
    /// The server's own word.
    pub(crate) read_only: bool,
}

impl Offered {
    fn of(item: mcp::Value<'_>) -> Option<Self> {
        let properties = item.at(&["inputSchema", "properties"]).into_iter();
        let of_tool = properties.flat_map(mcp::Value::members).map(|(name, _)| name);
        let of_prompt = item.get("arguments").into_iter().flat_map(mcp::Value::items);
        let arguments = of_tool.chain(of_prompt.filter_map(|own| own.text("name"))).map(Into::into);
        let read_only =
            item.at(&["annotations", "readOnlyHint"]).and_then(mcp::Value::as_bool) == Some(true);
        Some(Self { name: item.text("name")?.into(), arguments: arguments.collect(), read_only })
    }
}

pub(crate) async fn offer(
    upstream: &Upstream,
    caller: &Arc<Caller>,
    headers: Vec<(String, String)>,
) -> Result<Offer, Failure> {
    let first = Route { headers, ..Route::default() };
    let (route, may_have_prompts) = handshake(upstream, caller, first).await?;
    let (to, mut offer) = (To { caller, route: &route }, Offer::default());
    let mut is_listed =
        each(upstream, to, TOOLS, |own| offer.tools.extend(Offered::of(own))).await?;
    if may_have_prompts {
        let listed =
            each(upstream, to, PROMPTS, |own| offer.prompts.extend(Offered::of(own))).await;
        is_listed |= listed == Ok(true);
    }
    upstream.own(to).close().await;
    is_listed.then_some(offer).ok_or(REFUSED)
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
    each(upstream, to, TOOLS, learn).await.map(drop)
}

/// Returns `false` if the server has no such method.
async fn each(
    upstream: &Upstream,
    to: To<'_>,
    (method, key): (&'static str, &str),
    mut take: impl FnMut(mcp::Value<'_>),
) -> Result<bool, Failure> {
    let mut params = json!({});
    for _ in 0..MAX_PAGES {
        let ask = |kind| answer(upstream, to, own::request(to, kind, method, params.clone()));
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
        for item in result.get(key).into_iter().flat_map(mcp::Value::items) {
            if answer.long().is_some() {
                turns::step_aside().await;
            }
            take(item);
        }
        match result.text("nextCursor").filter(|cursor| !cursor.is_empty()) {
            Some(cursor) => params = json!({ "cursor": cursor }),
            None => return Ok(true),
        }
    }
    Err(Failure::Broken("the server's list of tools does not end"))
}

/// Opens a session, or falls back to the stateless revision. Also returns whether the server may
/// have prompts.
async fn handshake(
    upstream: &Upstream,
    caller: &Arc<Caller>,
    first: Route,
) -> Result<(Route, bool), Failure> {
    let to = To { caller, route: &first };
    let opened = match answer(
        upstream,
        to,
        own::request(to, MessageKind::Initialize, "initialize", own::handshake()),
    )
    .await
    {
        Err(Failure::Status(_)) => None,
        opened => Some(opened?),
    };
    let has_prompts =
        opened.iter().any(|own| own.1.root().at(&["result", "capabilities", "prompts"]).is_some());
    let version = |answer: &Message| Some(answer.result()?.text("protocolVersion")?.into_owned());
    let Some((server, version)) = opened.and_then(|(id, answer)| Some((id, version(&answer)?)))
    else {
        let version = Some(Revision::STATELESS_VERSION.into());
        return Ok((Route { version, stateless: true, ..first }, true));
    };
    let route = Route { server, version: Some(version), ..first };
    let to = To { caller, route: &route };
    let notice = json!({ "jsonrpc": "2.0", "method": "notifications/initialized" });
    upstream.own(to).tell(own::message(to, MessageKind::Notice, notice.to_string())).await?;
    Ok((route, has_prompts))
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
