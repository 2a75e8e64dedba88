//! The browser's cookie, which carries a consent from step to step.

use cookie::{Cookie, SameSite, time::Duration};
use http::{HeaderMap, Response, header};
use serde::{Deserialize, Serialize};

use super::page::{Page, Problem};
use crate::{
    clock,
    config::Registration,
    gateway::{auth::consent_link::Ticket, response::Body},
    lease::Authority,
    oauth::Attempt,
};

/// Browsers drop a longer cookie.
const MAX_COOKIE_BYTES: usize = 4000;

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

pub(super) struct Cookies<'a> {
    pub(super) authority: &'a Authority,
    /// The browser sent these.
    pub(super) headers: &'a HeaderMap,
    /// The gateway is reached by HTTPS.
    pub(super) is_secure: bool,
}

impl Cookies<'_> {
    /// `state` comes back in the next request, and opens this cookie alone.
    pub(super) fn with_flow(&self, mut page: Response<Body>, state: &str, flow: Flow) -> Page {
        let value = self.authority.secret.handles.encrypt(&context(state), &flow);
        let value = value.ok().filter(|value| value.len() <= MAX_COOKIE_BYTES);
        let value = value.ok_or(Problem::Failed("the flow does not fit in a cookie".into()))?;
        let seconds = clock::until(flow.ticket.until).as_secs().try_into().unwrap_or_default();
        self.set(&mut page, state, value, Duration::seconds(seconds));
        Ok(page)
    }

    pub(super) fn end_flow(&self, page: &mut Response<Body>, state: &str) {
        self.set(page, state, String::new(), Duration::ZERO);
    }

    pub(super) fn flow(&self, state: &str) -> Option<Flow> {
        let name = self.name(state);
        let lines = self.headers.get_all(header::COOKIE).into_iter();
        let lines = lines.map(|line| String::from_utf8_lossy(line.as_bytes()));
        let cookie = lines.flat_map(Cookie::split_parse).flatten().find(|c| c.name() == name)?;
        let flow: Flow = self.authority.secret.handles.decrypt(&context(state), cookie.value())?;
        flow.ticket.holds(self.authority).then_some(flow)
    }

    fn set(&self, page: &mut Response<Body>, state: &str, value: String, age: Duration) {
        let cookie = Cookie::build((self.name(state), value))
            .path("/")
            .http_only(true)
            .secure(self.is_secure)
            .same_site(SameSite::Lax)
            .max_age(age);
        if let Ok(value) = cookie.to_string().try_into() {
            page.headers_mut().append(header::SET_COOKIE, value);
        }
    }

    /// Each flow has a cookie of its own, since a client may ask for several upstreams at once.
    /// The prefix keeps a neighbouring host from planting one.
    fn name(&self, state: &str) -> String {
        let prefix = if self.is_secure { "__Host-" } else { "" };
        format!("{prefix}leasegate-{}", state.get(..8).unwrap_or_default())
    }
}

fn context(state: &str) -> Vec<u8> {
    format!("consent flow/{state}").into()
}
