//! The link at which a user lets the gateway use a server in their name.
//!
//! Anyone may come by a link, so the browser first proves whose it is. Each step then hands the
//! next an encrypted cookie, and a step that is opened in another browser leads nowhere.

mod flow;
mod page;

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::{Method, Response, request::Parts};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::time::timeout;
use url::form_urlencoded;
use uuid::Uuid;

use self::{
    flow::{Flow, Step, Ticket},
    page::Problem,
};
use super::{Core, Visit, fault::Fault, outlet::Body};
use crate::{
    clock,
    lease::Identity,
    oauth::Callback,
    secret::random_token,
    upstream::{Credential, Failure},
};

pub(super) const PATH: &str = "/consent/";
const LINK_TIME: Duration = Duration::from_secs(15 * 60);
const MAX_FORM_BYTES: usize = 4096;

type Page = Result<Response<Body>, Problem>;

struct Browser<'a> {
    core: &'a Core,
    head: &'a Parts,
    base: String,
    fields: HashMap<String, String>,
}

impl Visit {
    /// What the client is told of a server's failure.
    pub(super) fn fault(&self, failure: Failure, receipt: Option<Uuid>) -> Fault {
        if failure != Failure::NeedsConsent {
            return Fault::Upstream { failure, receipt };
        }
        let ticket = Ticket {
            upstream: self.upstream.name.clone(),
            user: self.caller.identity.names_only(),
            since: self.authority().revocations.number(),
            until: clock::after(LINK_TIME),
        };
        let base = self.core.settings.base_url();
        let link = |encrypted| Fault::NeedsConsent(format!("{base}{PATH}start?ticket={encrypted}"));
        ticket.encrypt(self.authority()).map_or_else(Fault::from, link)
    }
}

/// `name` is the path after [`PATH`].
pub(super) async fn serve(
    core: &Core,
    name: &str,
    head: &Parts,
    body: &mut Incoming,
) -> Response<Body> {
    let page = async {
        let form =
            timeout(core.settings.limits.body_time, Limited::new(body, MAX_FORM_BYTES).collect());
        let form = form.await.ok().and_then(Result::ok).ok_or(Problem::Stale)?.to_bytes();
        let query = head.uri.query().unwrap_or_default().as_bytes();
        let fields =
            form_urlencoded::parse(if head.method == Method::POST { &form } else { query });
        let fields = fields.into_owned().collect();
        let browser = Browser { core, head, base: core.settings.base_url(), fields };
        match (&head.method, name) {
            (&Method::GET, "start") => browser.start().await,
            _ => browser.go_on(name).await,
        }
    };
    page.await.unwrap_or_else(|problem| problem.page())
}

impl Browser<'_> {
    async fn start(&self) -> Page {
        let ticket =
            Ticket::open(&self.core.authority, self.field("ticket")).ok_or(Problem::Stale)?;
        self.credential(&ticket)?;
        if ticket.user.issuer == Identity::KEY_ISSUER {
            let state = random_token();
            let form = page::key_form(&ticket, &state, false);
            return self.with_flow(form, &state, Flow { ticket, step: Step::Key });
        }
        let redirect = format!("{}{PATH}login", self.base);
        let (attempt, url) = self.core.identities.login(&ticket.user)?.begin(redirect).await?;
        let state = attempt.state.clone();
        self.with_flow(page::redirect(&url), &state, Flow { ticket, step: Step::Login(attempt) })
    }

    async fn go_on(&self, name: &str) -> Page {
        let (identities, state) = (&self.core.identities, self.field("state"));
        let Flow { ticket, step } = self.flow(state).ok_or(Problem::Stale)?;
        let mut page = match step {
            Step::Key if name == "key" => {
                if !identities.is_key_of(&ticket.user, self.field("key").trim()).await {
                    return Ok(page::key_form(&ticket, state, true));
                }
                self.ask_consent(ticket).await?
            }
            Step::Login(attempt) if name == "login" => {
                if !identities.login(&ticket.user)?.finish(&attempt, &self.callback()?).await? {
                    return Err(Problem::SomeoneElse);
                }
                self.ask_consent(ticket).await?
            }
            // A path for each upstream, so that one's issuer cannot pass for another's.
            Step::Consent(attempt, client) if name == format!("{}/callback", ticket.upstream) => {
                let (credential, page) = (self.credential(&ticket)?, page::done(&ticket));
                let holder = (ticket.user, ticket.since);
                credential
                    .finish_consent(attempt, client, &self.callback()?, holder.0, holder.1)
                    .await?;
                page
            }
            _ => return Err(Problem::Stale),
        };
        self.end_flow(&mut page, state);
        Ok(page)
    }

    async fn ask_consent(&self, ticket: Ticket) -> Page {
        let redirect = format!("{}{PATH}{}/callback", self.base, ticket.upstream);
        let (attempt, client, url) = self.credential(&ticket)?.begin_consent(redirect).await?;
        let state = attempt.state.clone();
        let flow = Flow { ticket, step: Step::Consent(attempt, client) };
        self.with_flow(page::redirect(&url), &state, flow)
    }

    fn credential(&self, ticket: &Ticket) -> Result<Arc<Credential>, Problem> {
        let destination =
            self.core.upstreams.get(&ticket.upstream).and_then(|u| u.destination(&ticket.user));
        let credential = destination.and_then(|destination| destination.credential().cloned());
        credential.filter(|credential| credential.needs_consent()).ok_or(Problem::Stale)
    }

    fn callback(&self) -> Result<Callback, Problem> {
        let code = self.fields.get("code").cloned();
        let code = code.ok_or_else(|| Problem::Declined(self.field("error").to_owned()))?;
        Ok(Callback { code, issuer: self.fields.get("iss").cloned() })
    }

    fn field(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", String::as_str)
    }
}
