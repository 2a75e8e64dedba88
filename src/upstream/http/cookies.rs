//! Which cookies go with a message: those of its session, or outside a session those of its owner.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Response, Uri, header::COOKIE};
use serde_json::json;

use crate::{
    lease::Caller,
    mcp::headers,
    secret::Digest,
    upstream::credentials::{Jar, JarKey, Jars},
};

/// A session's first cookies travel in its encrypted handle up to this size, and so need no record.
const MAX_CARRIED_BYTES: usize = 1024;

/// A server's session id and, on a second line, the cookies that came with it.
#[derive(Clone)]
pub(super) struct Session(pub(super) String);

/// The cookies of one destination.
pub(in crate::upstream) struct Cookies {
    pub(in crate::upstream) jars: Arc<Jars>,
    pub(in crate::upstream) upstream: Arc<str>,
    pub(in crate::upstream) server: Uri,
    /// A public upstream keeps no records.
    pub(in crate::upstream) are_stored: bool,
    pub(in crate::upstream) configured: Jar,
}

impl Session {
    pub(super) fn id(session: &str) -> Option<HeaderValue> {
        session.split('\n').next()?.try_into().ok()
    }

    fn cookies(session: &str) -> Option<Jar> {
        serde_json::from_str(session.split_once('\n')?.1).ok()
    }
}

impl Cookies {
    pub(super) fn may_have(&self, session: Option<&str>) -> bool {
        self.jars.may_have(&self.upstream) || session.is_some_and(|own| own.contains('\n'))
    }

    pub(super) async fn load(&self, caller: &Caller, session: Option<&str>) -> Jar {
        let stored = match self.key(caller, session) {
            Some(key) => self.jars.load(key).await,
            None => None,
        };
        stored.or_else(|| Session::cookies(session?)).unwrap_or_default()
    }

    pub(super) fn put(&self, jar: &Jar, request: &mut HeaderMap) {
        request.extend(jar.header(&self.configured).map(|header| (COOKIE, header)));
    }

    /// Takes the cookies of a `response` into `jar`, which went with its request to `path`, and saves them.
    pub(super) async fn keep<B>(
        &self,
        jar: &mut Jar,
        response: &mut Response<B>,
        caller: &Caller,
        session: Option<&str>,
        path: &str,
        opens_session: bool,
    ) {
        let sent = jar.clone();
        jar.take(response.headers(), path);
        let opened = response.headers().get(headers::SESSION).filter(|_| opens_session);
        let opened = opened.and_then(|id| id.to_str().ok()).map(str::to_owned);
        let carried = json!(jar).to_string();
        match &opened {
            Some(_) if jar.bytes() == 0 => {}
            Some(id) if carried.len() <= MAX_CARRIED_BYTES => {
                response.extensions_mut().insert(Session(format!("{id}\n{carried}")));
            }
            None if *jar == sent => {}
            _ => {
                let headers = response.headers();
                if let Some(key) = self.key(caller, opened.as_deref().or(session)) {
                    self.jars.change(key, &sent, |own| own.take(headers, path)).await;
                }
            }
        }
    }

    pub(super) async fn forget(&self, caller: &Caller, session: Option<&str>) {
        if let Some(key) = self.key(caller, session) {
            self.jars.remove(key).await;
        }
    }

    /// Callers without a credential all have one owner, so only a session tells them apart.
    fn key(&self, caller: &Caller, session: Option<&str>) -> Option<JarKey<'_>> {
        if caller.is_anonymous() && session.is_none() {
            return None;
        }
        let id = Digest::unkeyed(&json!([
            self.upstream,
            self.server.to_string(),
            caller.owner,
            session
        ]));
        Some(JarKey {
            upstream: &self.upstream,
            id,
            holder: caller.holder,
            is_stored: self.are_stored,
        })
    }
}
