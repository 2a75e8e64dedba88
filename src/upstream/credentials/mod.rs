//! The credential that the gateway shows to a server: obtained once, shared, and renewed in time.

mod assertion;
mod authorization;
mod consent;
mod cookies;
mod grants;
mod permit;
mod signer;
mod vault;

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};
use serde_json::json;
use tokio::time::Instant;
use url::{Position, Url};

use super::Failure;
use crate::{
    client::{BoxError, Client},
    clock::{self, UnixMs},
    config::{Auth, AuthKind, Registration},
    lease::{Caller, Identity},
    oauth::{Attempt, Callback, Challenge},
    secret::Digest,
};
pub(crate) use authorization::Asking;
pub(super) use cookies::{Jar, JarKey, Jars};
pub(crate) use permit::Permit;
pub(crate) use vault::{Consent, Vault};

/// A token is renewed this long before it expires, or a quarter of its life if that is less.
const MARGIN: Duration = Duration::from_secs(30);
/// Those who need a token share a failure for this long, and do not each ask again.
const SHARE_FAILURE: Duration = Duration::from_secs(1);

pub(crate) const UNAVAILABLE: Failure =
    Failure::NoCredential("the gateway could not get its credential for the server");

pub(crate) struct Credential {
    upstream: Arc<str>,
    /// Changes with the destination, the URL, the client and what it asks for, so no token goes astray.
    id: Digest,
    /// The server's, without a query.
    url: String,
    /// The config's headers for the server.
    headers: HeaderMap,
    auth: Auth,
    client: Client,
    server_client: Client,
    vault: Arc<Vault>,
}

/// With a `ca`, the server may have no other authority, while its issuer may have a public one.
pub(super) struct AuthClients {
    pub(super) issuer: Client,
    pub(super) server: Client,
}

/// The caller on whose behalf a credential is shown.
#[derive(Clone)]
pub(super) struct Bearer {
    pub(super) caller: Arc<Caller>,
    /// The message is the gateway's own, such as a cancel, which must get through a revocation.
    pub(super) own: bool,
}

#[derive(Default)]
struct Slot {
    held: Option<Held>,
    failed: Option<(Instant, Failure)>,
}

struct Held {
    token: String,
    renew_at: UnixMs,
    serves: Serves,
}

enum Serves {
    Anyone,
    /// Any caller of the destination, until a revocation matches the one who consented.
    UntilRevoked {
        holder: Box<Identity>,
        since: u64,
    },
    /// The caller with this fingerprint, until it is revoked.
    Caller {
        fingerprint: Digest,
        since: u64,
    },
    OwnMessages,
}

impl Credential {
    pub(super) fn new(
        upstream: &Arc<str>,
        destination: Option<Digest>,
        url: &Url,
        headers: HeaderMap,
        auth: &Auth,
        clients: &AuthClients,
        vault: &Arc<Vault>,
    ) -> Arc<Self> {
        let url = url[..Position::AfterPath].to_owned();
        let client_id = auth.client.as_ref().map(|client| &client.id);
        let asks = (&auth.scopes, &auth.resource, &auth.audience);
        let id =
            Digest::unkeyed(&json!([upstream, destination, url, auth.issuer, client_id, asks]));
        let (upstream, auth, vault) = (upstream.clone(), auth.clone(), vault.clone());
        let (client, server_client) = (clients.issuer.clone(), clients.server.clone());
        Arc::new(Self { upstream, id, url, headers, auth, client, server_client, vault })
    }

    /// Whether a call by `caller` could go out without waiting for a token.
    pub(crate) fn is_ready(&self, caller: &Arc<Caller>) -> bool {
        let bearer = Bearer { caller: caller.clone(), own: false };
        let slot = self.vault.slot(self.slot_id(caller), caller.holder);
        slot.try_lock().is_ok_and(|slot| slot.held.iter().any(|held| self.fits(held, &bearer)))
    }

    pub(crate) async fn prepare(self: &Arc<Self>, caller: &Arc<Caller>) -> Result<(), Failure> {
        self.value(&Bearer { caller: caller.clone(), own: false }, None).await.map(drop)
    }

    pub(crate) fn needs_consent(&self) -> bool {
        self.auth.kind == AuthKind::Oauth
    }

    /// Returns where to send the browser, and the client if the gateway had to register one.
    pub(crate) async fn begin_consent(
        &self,
        asking: Asking<'_>,
    ) -> Result<(Attempt, Option<Registration>, Url), BoxError> {
        authorization::begin(self, asking).await
    }

    /// Finds the issuer that users would be sent to. `document` is as in [`Asking`].
    pub(crate) async fn try_consent(&self, document: &str) -> Result<String, BoxError> {
        authorization::try_out(self, document).await
    }

    /// What the server last asked of this user.
    pub(crate) fn challenge(&self) -> Option<Challenge> {
        self.vault.refusals.get(&self.id).map(|refusal| refusal.challenge)
    }

    pub(crate) async fn consent_given(&self) {
        authorization::given(self).await;
    }

    /// The server has refused the user's token with this `challenge`.
    pub(super) async fn challenged(&self, challenge: Challenge) -> Failure {
        authorization::step_up(self, challenge).await
    }

    /// `since` is the revocation log's number when `holder` was given the link.
    pub(crate) async fn finish_consent(
        &self,
        attempt: Attempt,
        registered: Option<Registration>,
        callback: &Callback,
        holder: Identity,
        since: u64,
    ) -> Result<(), BoxError> {
        consent::finish(self, attempt, registered, callback, holder, since).await
    }

    pub(super) fn header(&self) -> &HeaderName {
        &self.auth.header
    }

    /// The header's value. `rejected` is one that the server has just refused.
    pub(super) async fn value(
        self: &Arc<Self>,
        bearer: &Bearer,
        rejected: Option<&HeaderValue>,
    ) -> Result<HeaderValue, Failure> {
        let (id, holder) = (self.slot_id(&bearer.caller), bearer.caller.holder);
        let mut slot = self.vault.slot(id, holder).lock_owned().await;
        let is_rejected =
            |held: &mut Held| rejected.is_some() && self.spell(held).ok().as_ref() == rejected;
        let rejected = slot.held.take_if(is_rejected).map(|held| held.token);
        if let Some(held) = slot.held.as_ref().filter(|held| self.fits(held, bearer)) {
            return self.spell(held);
        }
        let recent = |(at, _): &(Instant, _)| !bearer.own && at.elapsed() < SHARE_FAILURE;
        if let Some((_, failure)) = slot.failed.filter(recent) {
            return Err(failure);
        }
        // A task of its own: a refresh that is cut short would lose the new refresh token.
        let (this, bearer) = (self.clone(), bearer.clone());
        let obtained = tokio::spawn(async move {
            let held = this.obtain(&bearer, rejected, slot.held.as_ref()).await;
            let failure = held.as_ref().err().filter(|failure| **failure == UNAVAILABLE);
            slot.failed = failure.map(|failure| (Instant::now(), *failure));
            let held = slot.held.insert(held?);
            this.vault.weigh_slot(id, holder, held.token.len());
            this.spell(held)
        });
        obtained.await.unwrap_or(Err(UNAVAILABLE))
    }

    async fn obtain(
        &self,
        bearer: &Bearer,
        rejected: Option<String>,
        old: Option<&Held>,
    ) -> Result<Held, Failure> {
        match self.auth.kind {
            AuthKind::ClientCredentials => grants::own_token(self, Serves::Anyone).await,
            AuthKind::TokenExchange => match grants::exchanged(self, &bearer.caller).await {
                // A task outlives its owner's token, and must still be cancelled. Its server may
                // know it only under the user's name, so the old token is tried while it works.
                Err(_) if bearer.own => match old {
                    Some(Held { token, serves: Serves::Caller { .. }, .. }) => {
                        let (token, renew_at) = (token.clone(), clock::after(MARGIN));
                        Ok(Held { token, renew_at, serves: Serves::OwnMessages })
                    }
                    _ => grants::own_token(self, Serves::OwnMessages).await,
                },
                held => held,
            },
            AuthKind::Assertion => assertion::asserted(self, &bearer.caller.identity),
            AuthKind::Oauth => consent::consented(self, bearer.own, rejected).await,
        }
    }

    /// Returns the resource that a token is asked for. Issuers that take `audience` may refuse
    /// `resource` beside it.
    fn resource<'a>(&'a self, default: &'a str) -> &'a str {
        let default = if self.auth.audience.is_some() { "" } else { default };
        self.auth.resource.as_deref().unwrap_or(default)
    }

    fn slot_id(&self, caller: &Caller) -> Digest {
        match self.auth.kind {
            AuthKind::ClientCredentials | AuthKind::Oauth => self.id,
            AuthKind::TokenExchange => Digest::unkeyed(&json!([self.id, caller.owner])),
            AuthKind::Assertion => Digest::unkeyed(&json!([self.id, caller.fingerprint])),
        }
    }

    fn fits(&self, held: &Held, Bearer { caller, own }: &Bearer) -> bool {
        held.renew_at > clock::now()
            && match &held.serves {
                _ if *own => true,
                Serves::Anyone => true,
                Serves::UntilRevoked { holder, since } => !self.vault.blocked_since(holder, *since),
                Serves::Caller { fingerprint, since } => {
                    *fingerprint == caller.fingerprint
                        && !self.vault.hit_since(&caller.identity, *since)
                }
                Serves::OwnMessages => false,
            }
    }

    fn spell(&self, held: &Held) -> Result<HeaderValue, Failure> {
        let scheme = if self.auth.header == AUTHORIZATION { "Bearer " } else { "" };
        let mut value = HeaderValue::try_from(format!("{scheme}{}", held.token))
            .map_err(|_| self.unavailable("the token is not a valid HTTP header value"))?;
        value.set_sensitive(true);
        Ok(value)
    }

    /// The cause is for the operator. A caller learns only that it failed.
    fn unavailable(&self, cause: impl std::fmt::Display) -> Failure {
        tracing::warn!("upstream {}: cannot get a credential: {cause}", self.upstream);
        UNAVAILABLE
    }
}

fn renewal(lifetime: Duration) -> UnixMs {
    clock::after(lifetime - MARGIN.min(lifetime / 4))
}
