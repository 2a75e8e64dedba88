//! What a consent carries from step to step: the link's ticket, and the browser's cookie.

use std::sync::Arc;

use cookie::{Cookie, SameSite, time::Duration};
use http::{Response, header};
use serde::{Deserialize, Serialize};

use super::{Browser, Page, page::Problem};
use crate::{
    clock::{self, UnixMs},
    config::Registration,
    gateway::outlet::Body,
    lease::{Authority, Identity},
    oauth::Attempt,
    secret::CryptoError,
};

const TICKET: &[u8] = b"consent link";
/// Browsers drop a longer one.
const MAX_COOKIE_BYTES: usize = 4000;

#[derive(Serialize, Deserialize)]
pub(super) struct Ticket {
    pub(super) upstream: Arc<str>,
    pub(super) user: Identity,
    /// The revocation log's number when the link was made.
    pub(super) since: u64,
    pub(super) until: UnixMs,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Flow {
    pub(super) ticket: Ticket,
    pub(super) step: Step,
}

/// What the browser has been sent to do.
#[derive(Serialize, Deserialize)]
pub(super) enum Step {
    Key,
    Login(Attempt),
    Consent(Attempt, Option<Registration>),
}

impl Ticket {
    pub(super) fn encrypt(&self, authority: &Authority) -> Result<String, CryptoError> {
        authority.secret.handles.encrypt(TICKET, self)
    }

    pub(super) fn open(authority: &Authority, encrypted: &str) -> Option<Self> {
        authority
            .secret
            .handles
            .decrypt(TICKET, encrypted)
            .filter(|own: &Self| own.holds(authority))
    }

    fn holds(&self, authority: &Authority) -> bool {
        self.until > clock::now() && !authority.revocations.hit_since(&self.user, self.since)
    }
}

impl Browser<'_> {
    /// `state` comes back in the next request, and opens this cookie alone.
    pub(super) fn with_flow(&self, mut page: Response<Body>, state: &str, flow: Flow) -> Page {
        let encrypted = self.core.authority.secret.handles.encrypt(&context(state), &flow);
        let encrypted = encrypted.ok().filter(|encrypted| encrypted.len() <= MAX_COOKIE_BYTES);
        let encrypted =
            encrypted.ok_or(Problem::Failed("the flow does not fit in a cookie".into()))?;
        let seconds = clock::until(flow.ticket.until).as_secs().try_into().unwrap_or_default();
        self.set_cookie(&mut page, state, encrypted, Duration::seconds(seconds));
        Ok(page)
    }

    pub(super) fn end_flow(&self, page: &mut Response<Body>, state: &str) {
        self.set_cookie(page, state, String::new(), Duration::ZERO);
    }

    pub(super) fn flow(&self, state: &str) -> Option<Flow> {
        let (authority, name) = (&self.core.authority, self.cookie_name(state));
        let lines = self.head.headers.get_all(header::COOKIE).into_iter();
        let lines = lines.map(|line| String::from_utf8_lossy(line.as_bytes()));
        let cookie = lines.flat_map(Cookie::split_parse).flatten().find(|c| c.name() == name)?;
        let flow: Flow = authority.secret.handles.decrypt(&context(state), cookie.value())?;
        flow.ticket.holds(authority).then_some(flow)
    }

    fn set_cookie(&self, page: &mut Response<Body>, state: &str, value: String, age: Duration) {
        let cookie = Cookie::build((self.cookie_name(state), value))
            .path("/")
            .http_only(true)
            .secure(self.is_secure())
            .same_site(SameSite::Lax)
            .max_age(age);
        if let Ok(value) = cookie.to_string().try_into() {
            page.headers_mut().append(header::SET_COOKIE, value);
        }
    }

    /// One for each flow, since a client may ask for several upstreams at once. The prefix keeps
    /// a neighbouring host from planting its own.
    fn cookie_name(&self, state: &str) -> String {
        let prefix = if self.is_secure() { "__Host-" } else { "" };
        format!("{prefix}leasegate-{}", state.get(..8).unwrap_or_default())
    }

    fn is_secure(&self) -> bool {
        self.base.starts_with("https:")
    }
}

fn context(state: &str) -> Vec<u8> {
    format!("consent flow/{state}").into()
}
