//! The link that a user is given when a server needs their consent. `routes/consent` serves it.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::{
    clock::{self, UnixMs},
    lease::{Authority, Identity, Table},
    oauth::Challenge,
    secret::{CryptoError, Digest},
};

pub(crate) const PATH: &str = "/consent/";
pub(crate) const DOCUMENT: &str = "/client.json";
const LINK_TIME: Duration = Duration::from_secs(15 * 60);
/// A user's links within this time are one, so that a client that keeps trying stores few.
const STEP_MS: u64 = 10_000;
/// A link is given out while its ticket is being stored.
const STORING_TIME: Duration = Duration::from_secs(3);
const CONTEXT: &[u8] = b"consent link";

/// Clients cut a long message short, so a link only names its ticket, unless its user has too many
/// waiting to be stored. Both are stored formats.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Link {
    Named(Digest),
    Whole(Box<Ticket>),
}

/// What a link stands for. The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub(crate) upstream: Arc<str>,
    pub(crate) user: Identity,
    /// The revocation log had this number when the link was made.
    pub(crate) since: u64,
    pub(crate) until: UnixMs,
    /// The server refused the user's token with this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) challenge: Option<Challenge>,
    /// The issuer has refused `offline_access`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) online: bool,
}

pub(crate) fn new(
    authority: &Authority,
    base_url: &str,
    upstream: &Arc<str>,
    user: &Identity,
    challenge: Option<Challenge>,
) -> Result<String, CryptoError> {
    let ticket = Ticket {
        upstream: upstream.clone(),
        user: user.names_only(),
        since: authority.revocations.number(),
        until: clock::after(LINK_TIME) / STEP_MS * STEP_MS,
        challenge,
        online: false,
    };
    let encrypted = authority.secret.handles.encrypt(CONTEXT, &ticket)?;
    let name = authority.secret.digest("consent link", &[encrypted.as_bytes()]);
    let (room, place) = (&authority.room, (Table::Links, format!("1/{name}")));
    let link = if room.put_later(room.holder(user), place, encrypted, ticket.until) {
        Link::Named(name)
    } else {
        Link::Whole(ticket.into())
    };
    let link = authority.secret.handles.encrypt(CONTEXT, &link)?;
    Ok(format!("{base_url}{PATH}start?ticket={link}"))
}

/// Where the issuer of `upstream` sends the browser back. Each upstream has a path of its own, so
/// that one's issuer cannot pass for another's.
pub(crate) fn callback(base_url: &str, upstream: &str) -> String {
    format!("{base_url}{PATH}{upstream}/callback")
}

/// The URL of the gateway's client ID metadata document for `upstream`.
pub(crate) fn document(base_url: &str, upstream: &str) -> String {
    format!("{base_url}{PATH}{upstream}{DOCUMENT}")
}

impl Ticket {
    pub(crate) async fn open(authority: &Authority, link: &str) -> Option<Self> {
        let ticket: Self = match authority.secret.handles.decrypt(CONTEXT, link)? {
            Link::Whole(ticket) => *ticket,
            Link::Named(name) => {
                let stored = timeout(STORING_TIME, load(authority, name)).await.ok()??;
                authority.secret.handles.decrypt(CONTEXT, &stored)?
            }
        };
        ticket.holds(authority).then_some(ticket)
    }

    pub(crate) fn holds(&self, authority: &Authority) -> bool {
        self.until > clock::now() && !authority.revocations.hit_since(&self.user, self.since)
    }
}

async fn load(authority: &Authority, name: Digest) -> Option<String> {
    loop {
        match authority.store.get(Table::Links, &format!("1/{name}")).await.ok()? {
            None => sleep(STORING_TIME / 10).await,
            stored => return stored,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_link_holds_its_whole_ticket() {
        let released = r#"{"upstream":"docs","user":{"issuer":"leasegate","principal":"alice",
            "tenant":null,"agent":null,"purpose":null,"session":null,"groups":[],"scopes":[],
            "issued_at":null,"expires_at":null},"since":7,"until":1790000000000}"#;
        let Ok(Link::Whole(ticket)) = serde_json::from_str(released) else { panic!("not read") };
        assert_eq!((&*ticket.upstream, &*ticket.user.principal), ("docs", "alice"));
        assert_eq!((ticket.since, ticket.until), (7, 1_790_000_000_000));
    }
}
