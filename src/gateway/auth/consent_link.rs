//! The link that a user is given when a server needs their consent. `routes/consent` serves it.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    clock::{self, UnixMs},
    lease::{Authority, Identity},
    secret::CryptoError,
};

pub(crate) const PATH: &str = "/consent/";
const LINK_TIME: Duration = Duration::from_secs(15 * 60);
const CONTEXT: &[u8] = b"consent link";

/// What a link carries. The names of its fields are a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub(crate) upstream: Arc<str>,
    pub(crate) user: Identity,
    /// The revocation log had this number when the link was made.
    pub(crate) since: u64,
    pub(crate) until: UnixMs,
}

pub(crate) fn new(
    authority: &Authority,
    base_url: &str,
    upstream: &Arc<str>,
    user: &Identity,
) -> Result<String, CryptoError> {
    let ticket = Ticket {
        upstream: upstream.clone(),
        user: user.names_only(),
        since: authority.revocations.number(),
        until: clock::after(LINK_TIME),
    };
    let encrypted = authority.secret.handles.encrypt(CONTEXT, &ticket)?;
    Ok(format!("{base_url}{PATH}start?ticket={encrypted}"))
}

impl Ticket {
    pub(crate) fn open(authority: &Authority, encrypted: &str) -> Option<Self> {
        let ticket: Self = authority.secret.handles.decrypt(CONTEXT, encrypted)?;
        ticket.holds(authority).then_some(ticket)
    }

    pub(crate) fn holds(&self, authority: &Authority) -> bool {
        self.until > clock::now() && !authority.revocations.hit_since(&self.user, self.since)
    }
}
