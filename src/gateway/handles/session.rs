//! MCP sessions: opening one, finding the one that a request names, and ending it.

use http::HeaderMap;
use uuid::Uuid;

use super::encrypted::{self, Handle};
use crate::{
    clock::{self, UnixMs},
    enforce::Ending,
    gateway::{context::RequestContext, fault::Fault, request::mirrors},
    lease::{Cause, Event, Happening, Route},
    mcp::headers,
    upstream::To,
};

pub(crate) struct Session {
    pub(crate) id: Uuid,
    pub(crate) until: UnixMs,
    /// The server knows it by this id, if it has sessions.
    pub(crate) server: Option<String>,
}

/// Puts the request into a new session, and returns its handle. A server without sessions gets one
/// too, since cancels and answers need it to be told apart.
pub(crate) fn open(context: &mut RequestContext, route: &Route) -> Result<String, Fault> {
    let server = context.upstream.session_route(route).server;
    let (id, until) = (clock::new_id(), context.handles_expire());
    let route = Route { server: server.clone(), ..route.clone() };
    let handle = encrypted::Session { id, server }.issue_until(context, until, b"")?;
    context.session = Some((id, until));
    if !context.is_public() {
        let sessions = &context.services.enforcer.sessions;
        sessions.opened((id, until), &context.caller, &context.upstream.name, route);
    }
    Ok(handle)
}

/// The session that the request was to open has not come about.
pub(crate) fn forget(context: &RequestContext) {
    if let Some(id) = context.session_id() {
        context.services.enforcer.sessions.forget(id);
    }
}

/// Returns `None` if the request names no session.
pub(crate) fn find(context: &RequestContext, given: &HeaderMap) -> Result<Option<Session>, Fault> {
    let Some(handle) = mirrors::single(given, &headers::SESSION)? else { return Ok(None) };
    let open = |handle| encrypted::Session::open_dated(context, b"", handle);
    match handle.to_str().ok().and_then(open) {
        Some((until, encrypted::Session { id, server }))
            if !context.authority().revocations.has_ended(id) =>
        {
            Ok(Some(Session { id, until, server }))
        }
        _ => Err(Fault::UnknownSession),
    }
}

/// Serves an HTTP DELETE.
pub(crate) async fn end(context: &RequestContext, given: &HeaderMap) -> Result<(), Fault> {
    let Session { id, until, server } = find(context, given)?.ok_or(Fault::NoSessionToEnd)?;
    let (authority, upstream, caller) = (context.authority(), &context.upstream, &context.caller);
    if !context.is_public() && !authority.revocations.may_end_session(caller.holder) {
        return Err(Fault::too_many(
            "this caller has used up its share of ended sessions, so this session stays open until \
             it expires; use each session for more calls",
        ));
    }
    let version = given.get(headers::VERSION).and_then(|v| v.to_str().ok()).map(Into::into);
    let headers = context.passed_headers().to_vec();
    let route =
        Route { destination: context.destination.id, server, version, stateless: false, headers };
    let ending =
        Ending { id, until, upstream, to: To { caller, route: &route }, cause: Cause::Owner };
    let names = caller.identity.names();
    let event = Event::new(Happening::SessionEnded, id, Some(&upstream.name), names);
    Ok(context.services.enforcer.sessions.end(ending, event).await?)
}
