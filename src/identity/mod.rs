//! From a credential to a caller: the gateway's own keys, and tokens of the configured issuers.

mod claims;
mod holders;
mod introspection;
mod issuer;
mod jwks;
mod keys;
mod kinds;
mod login;
mod queue;
mod refusals;
mod seen;

use std::{net::IpAddr, sync::Arc, time::Duration};

use dashmap::DashSet;
use futures_util::future::join_all;
use moka::sync::Cache;
use tokio::time::Instant;

use self::{
    holders::{Due, Holders},
    introspection::{Asker, Reloaded},
    issuer::{Issuer, Proof},
    keys::Noted,
    login::Login,
};
use crate::{
    client::BoxError,
    clock::{self, UnixMs},
    config::{self, AuthKind, FileError, Settings},
    fair::Holder,
    lease::{
        Authority, Caller, FairCache, Identity, Introspected, Member, StoreError, TextEnd,
        TextHash, TokenState,
    },
    secret::sha256,
};
pub(crate) use claims::audiences;
pub(crate) use holders::TokenHolder;
pub(crate) use issuer::{client_for, signed_claims, try_out};
pub(crate) use jwks::KeySource;
pub(crate) use keys::{End, Key, Keys, LastUse, PREFIX as KEY_PREFIX, Unmade, Uses};
pub(crate) use refusals::{Lapse, Refusals};
pub(crate) use seen::Seen;

pub(crate) const REVOKED: &str = "the credential is revoked";

const MAX_CHECKED_BYTES: usize = 12 << 20;
/// What a checked credential takes besides its caller.
const CHECKED_BYTES: usize = 256;
const MAX_ACCEPTED_BYTES: usize = 2 << 20;
const ACCEPTED_FOR: Duration = Duration::from_secs(24 * 3600);
/// Each takes about 250 bytes.
const MAX_REFUSED: u64 = 4096;
const REMEMBER_FOR: Duration = Duration::from_secs(600);
const REFUSED_FOR: Duration = Duration::from_secs(1);
/// Room for a token with hundreds of groups.
const MAX_TOKEN_BYTES: usize = 32 << 10;

pub(crate) struct Identities {
    pub(crate) keys: Keys,
    pub(crate) uses: Arc<Uses>,
    pub(crate) seen: Seen,
    pub(crate) holders: Holders,
    pub(crate) refusals: Arc<Refusals>,
    authority: Arc<Authority>,
    issuers: Vec<Arc<Issuer>>,
    reloaded: Reloaded,
    /// Some upstream exchanges them.
    keeps_tokens: bool,
    /// Credentials that were checked, by their SHA-256. Revocation does not rely on eviction.
    checked: FairCache<[u8; 32], Arc<Checked>>,
    /// Opaque tokens that an issuer has accepted. They never again wait among those that anyone can
    /// make up, also after a reload.
    accepted: Arc<FairCache<[u8; 32], Holder>>,
    /// Opaque tokens that an issuer has just refused, so that a client's repeats ask nobody.
    refused: Cache<([u8; 32], usize), &'static str>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Rejected {
    /// The reason is safe to tell the caller.
    Invalid(&'static str),
    /// The issuer or the store did not answer, which says nothing about the credential.
    Unavailable,
}

/// The kinds of names that an issuer's tokens have had since the start.
pub(crate) type Carried = Arc<DashSet<Member>>;

/// The address that a token came from, and the one that this says it passed the token on for.
pub(crate) type Source = (Option<IpAddr>, Option<IpAddr>);

struct Checked {
    caller: Arc<Caller>,
    /// How the token was verified. A key has no proof.
    proof: Option<Proof>,
    due: Due,
    noted: Noted,
}

impl Identities {
    pub(crate) fn new(settings: &Settings, authority: Arc<Authority>) -> Result<Self, FileError> {
        let issuer = |settings| Issuer::new(settings, authority.retry_budget);
        Ok(Self {
            refused: Cache::builder().max_capacity(MAX_REFUSED).time_to_live(REFUSED_FOR).build(),
            keys: Keys::new(authority.clone()),
            uses: Uses::new(authority.clone()),
            seen: Seen::new(authority.clone(), settings.limits.session_time),
            holders: Holders::new(authority.clone()),
            refusals: Refusals::new(authority.clone()),
            issuers: settings.issuers.iter().map(issuer).collect::<Result<_, _>>()?,
            reloaded: Reloaded::default(),
            keeps_tokens: settings.uses(AuthKind::TokenExchange),
            checked: FairCache::new(MAX_CHECKED_BYTES, REMEMBER_FOR),
            accepted: FairCache::new(MAX_ACCEPTED_BYTES, ACCEPTED_FOR).into(),
            authority,
        })
    }

    /// Its names count as seen, so that revoking them before the key's first use gives no warning.
    pub(crate) async fn create_key(
        &self,
        identity: Identity,
        expires_at: Option<UnixMs>,
    ) -> Result<(Key, String), StoreError> {
        let (key, text) = self.keys.create(identity, expires_at).await?;
        self.seen.keep(&key.identity).await;
        Ok((key, text))
    }

    /// Does the same for many keys, as [`Keys::create_all`] makes them.
    pub(crate) async fn create_keys(
        &self,
        identities: Vec<Identity>,
        earlier: &std::collections::BTreeSet<uuid::Uuid>,
    ) -> Result<Vec<(Key, String)>, Unmade> {
        let made = self.keys.create_all(identities, earlier).await?;
        let keep = async {
            for page in made.chunks(64) {
                join_all(page.iter().map(|(key, _)| self.seen.keep(&key.identity))).await;
            }
        };
        // The keys exist, and a name that is not kept costs a needless warning at worst.
        _ = tokio::time::timeout(Duration::from_secs(5), keep).await;
        Ok(made)
    }

    pub(crate) fn after(self, earlier: &Self) -> Self {
        Self {
            reloaded: earlier.reloaded.clone(),
            accepted: earlier.accepted.clone(),
            refusals: earlier.refusals.clone(),
            uses: earlier.uses.clone(),
            ..self
        }
    }

    /// Callers from before the reload are introspected with these credentials from now on.
    pub(crate) fn take_over(&self) {
        for Issuer { settings, introspector, .. } in self.issuers.iter().map(|issuer| &**issuer) {
            introspector
                .iter()
                .for_each(|own| _ = self.reloaded.insert(settings.url.clone(), own.clone()));
        }
    }

    /// Starts with the keys from before a reload, so that an issuer which is down locks nobody out.
    pub(crate) fn inherit(&self, earlier: &Self) {
        for (issuer, earlier) in self.issuers.iter().zip(&earlier.issuers) {
            issuer.keys.inherit(&earlier.keys);
        }
    }

    /// Fetches each issuer's keys now and then, so that a withdrawn key stops working.
    pub(crate) async fn follow_issuers(&self) {
        join_all(self.issuers.iter().map(|issuer| issuer.keys.follow())).await;
    }

    /// `resource` is the URL that the client called, and `tenant` the one in it.
    pub(crate) async fn authenticate(
        &self,
        token: &str,
        resource: &str,
        tenant: Option<&str>,
        source: impl FnOnce() -> Source,
    ) -> Result<Arc<Caller>, Rejected> {
        let fits = |proof: Option<&Proof>| proof.is_none_or(|proof| proof.is_for(resource));
        let checked = self.authenticate_if(token, tenant, source, fits).await?;
        if checked.proof.is_some() {
            self.holders.note(&checked.caller, &checked.due);
        }
        Ok(checked.caller.clone())
    }

    /// Authenticates an operator. `accepts` is shown the token's issuer and audiences, and a key
    /// never passes.
    pub(crate) async fn authenticate_token(
        &self,
        token: &str,
        accepts: impl FnOnce(&config::Issuer, &[String]) -> bool,
    ) -> Result<Arc<Caller>, Rejected> {
        let fits = |proof: Option<&Proof>| {
            proof.is_some_and(|own| accepts(&own.issuer.settings, &own.audiences))
        };
        Ok(self.authenticate_if(token, None, Source::default, fits).await?.caller.clone())
    }

    async fn authenticate_if(
        &self,
        token: &str,
        tenant: Option<&str>,
        source: impl FnOnce() -> Source,
        fits: impl FnOnce(Option<&Proof>) -> bool,
    ) -> Result<Arc<Checked>, Rejected> {
        if token.len() > MAX_TOKEN_BYTES {
            return Err(Rejected::Invalid("the token is longer than 32 KiB"));
        }
        let hash = sha256(token.as_bytes());
        let current = |checked: &Arc<Checked>| checked.proof.as_ref().is_none_or(Proof::is_current);
        let mut checked = match self.checked.get(&hash).filter(current) {
            Some(checked) => checked,
            None => Box::pin(self.check(token, hash, tenant, source())).await?,
        };
        if let Some(caller) = self.authority.work.updated(&checked.caller) {
            checked = self.remember(hash, caller, None);
        }
        let identity = &checked.caller.identity;
        if identity.has_expired() {
            // A token for another audience never passed here.
            if fits(checked.proof.as_ref()) {
                self.refusals.note(&checked.caller, Lapse::Expired);
            }
            return Err(Rejected::Invalid("the credential has expired"));
        }
        if !fits(checked.proof.as_ref()) {
            tracing::debug!(
                "a token for {:?} was refused",
                checked.proof.as_ref().map(|own| &own.audiences)
            );
            return Err(Rejected::Invalid("the token is meant for another audience"));
        }
        let Some(proof) = &checked.proof else { return self.accept_key(checked) };
        let signals = proof.issuer.settings.signals.as_ref();
        if let Some((signals, issued)) = signals.zip(identity.issued_at)
            && issued.saturating_add(clock::millis(signals.remember)) <= clock::now()
        {
            self.refusals.note(&checked.caller, Lapse::Expired);
            return Err(Rejected::Invalid(
                "the token is too old to be checked against its issuer's security events; get a \
                 new token",
            ));
        }
        if checked.caller.introspected.is_some()
            && !self.authority.revocations.standing(identity).revoked
        {
            Box::pin(self.confirm(hash, checked)).await
        } else {
            Ok(checked)
        }
    }

    fn accept_key(&self, checked: Arc<Checked>) -> Result<Arc<Checked>, Rejected> {
        let Checked { caller, noted, .. } = &*checked;
        if self.has_ended_text(caller) {
            self.refusals.note(caller, Lapse::Expired);
            return Err(Rejected::Invalid("the key was rotated; use the new key"));
        }
        self.uses.note(caller, noted);
        Ok(checked)
    }

    fn has_ended_text(&self, caller: &Caller) -> bool {
        self.authority.revocations.keys().text_end(caller).is_some_and(TextEnd::has_passed)
    }

    async fn caller_of_key(&self, hash: TextHash) -> Result<Arc<Caller>, Rejected> {
        let Authority { secret, bind, .. } = &*self.authority;
        let caller = Caller::new(self.keys.identify(&hash).await?, *bind, secret);
        Ok(Arc::new(Caller { key_text: Some(hash), ..caller }))
    }

    /// Prepares a login of `user` at the issuer of their credential.
    pub(crate) fn login<'a>(&'a self, user: &'a Identity) -> Result<Login<'a>, BoxError> {
        let issuer = self.issuers.iter().find(|issuer| issuer.settings.is_named(&user.issuer));
        let client = issuer.and_then(|issuer| issuer.settings.login.as_ref());
        let (issuer, client) =
            issuer.zip(client).ok_or("the caller's issuer has no `login` in the config")?;
        Ok(Login { user, issuer, client, retry_budget: self.authority.retry_budget })
    }

    /// Whether `key` is the very key with which `user` called.
    pub(crate) async fn is_key_of(&self, user: &Identity, key: &str) -> bool {
        key.starts_with(keys::PREFIX)
            && self.caller_of_key(sha256(key.as_bytes())).await.is_ok_and(|caller| {
                let found = &caller.identity;
                (&found.issuer, &found.session) == (&user.issuer, &user.session)
                    && !found.has_expired()
                    && !self.has_ended_text(&caller)
            })
    }

    pub(crate) fn carried(&self, url: &str) -> Carried {
        let issuer = self.issuers.iter().find(|issuer| issuer.settings.url == url);
        issuer.map(|issuer| issuer.carried.clone()).unwrap_or_default()
    }

    /// The caller that was stored as `identity` and `token`.
    pub(crate) fn restore(&self, identity: Identity, token: Option<&str>) -> Arc<Caller> {
        let issuer = self.issuers.iter().find(|issuer| issuer.settings.is_named(&identity.issuer));
        self.caller(identity, issuer.zip(token))
    }

    async fn confirm(
        &self,
        hash: [u8; 32],
        checked: Arc<Checked>,
    ) -> Result<Arc<Checked>, Rejected> {
        let caller = &checked.caller;
        match self.authority.introspection_of(caller).await.ok_or(Rejected::Unavailable)?.state {
            TokenState::Inactive => {
                self.refusals.note(caller, Lapse::Revoked);
                Err(Rejected::Invalid(REVOKED))
            }
            TokenState::Active(Some(now))
                if let Some(caller) = self.authority.redescribed(caller, &now) =>
            {
                Ok(self.remember(hash, caller, checked.proof.clone()))
            }
            TokenState::Active(_) | TokenState::Unsupported => Ok(checked),
        }
    }

    async fn check(
        &self,
        token: &str,
        hash: [u8; 32],
        tenant: Option<&str>,
        source: Source,
    ) -> Result<Arc<Checked>, Rejected> {
        if token.starts_with(keys::PREFIX) {
            let caller = self.caller_of_key(hash).await?;
            self.seen.note(&caller.identity, caller.holder);
            return Ok(self.remember(hash, caller, None));
        }
        let (asked, stamp) = (Instant::now(), self.authority.revocations.number());
        let (identity, proof) = if is_opaque(token) {
            self.identify_opaque(token, hash, tenant, source).await?
        } else {
            issuer::verify(&self.issuers, token, self.authority.retry_budget).await?
        };
        let caller = self.caller(identity, Some((&proof.issuer, token)));
        self.seen.note(&caller.identity, caller.holder);
        if let Some(introspected) = &caller.introspected
            && is_opaque(token)
        {
            introspected.record(TokenState::Active(None), asked, stamp);
            self.accepted.insert(hash, caller.holder, caller.holder, 0);
        }
        Ok(self.remember(hash, caller, Some(proof)))
    }

    fn remember(&self, hash: [u8; 32], caller: Arc<Caller>, proof: Option<Proof>) -> Arc<Checked> {
        let checked = Checked { caller, proof, due: Due::default(), noted: Noted::default() };
        let audiences = checked.proof.iter().flat_map(|proof| &proof.audiences);
        let audiences: usize = audiences.map(|own| size_of::<String>() + own.len()).sum();
        let (holder, bytes) =
            (checked.caller.holder, CHECKED_BYTES + checked.caller.bytes() + audiences);
        self.checked.update(hash, holder, |_| (checked.into(), bytes))
    }

    /// An opaque token does not say whose it is, and must not be shown to another tenant's issuer.
    async fn identify_opaque(
        &self,
        token: &str,
        hash: [u8; 32],
        tenant: Option<&str>,
        source: Source,
    ) -> Result<(Identity, Proof), Rejected> {
        let mut candidates = self.issuers.iter().enumerate().filter_map(|(at, issuer)| {
            let serves = tenant.is_none() || issuer.settings.speaks_for(tenant);
            serves.then_some((at, issuer, issuer.introspector.as_ref()?))
        });
        let (at, issuer, introspector) = match (candidates.next(), candidates.next()) {
            (Some(only), None) => only,
            (None, _) if let Some(reason) = kinds::unknown_algorithm(token) => {
                return Err(Rejected::Invalid(reason));
            }
            (None, _) => {
                return Err(Rejected::Invalid(
                    "the credential is neither a key nor a JWT; a key begins with lg_, and an opaque \
                     token needs an issuer with `introspection`",
                ));
            }
            _ => {
                return Err(Rejected::Invalid(
                    "the gateway cannot tell which issuer this opaque token is from; use your \
                     tenant's URL, /t/TENANT/NAME/mcp",
                ));
            }
        };
        if let Some(reason) = self.refused.get(&(hash, at)) {
            return Err(Rejected::Invalid(reason));
        }
        let answer = introspector.identify(token, self.accepted.get(&hash), source).await;
        let answer = answer.ok_or(Rejected::Unavailable)?;
        let identity = introspector.read(&answer).inspect_err(|reason| {
            self.refused.insert((hash, at), reason);
            self.accepted.remove(&hash);
        });
        let proof = Proof {
            issuer: issuer.clone(),
            keys_fetched: None,
            audiences: claims::meant_for(&answer, &issuer.settings),
        };
        Ok((identity.map_err(Rejected::Invalid)?, proof))
    }

    fn caller(&self, identity: Identity, token: Option<(&Arc<Issuer>, &str)>) -> Arc<Caller> {
        let Authority { secret, bind, .. } = &*self.authority;
        let mut caller = Caller::new(identity, *bind, secret);
        let Some((issuer, token)) = token else { return Arc::new(caller) };
        if issuer.settings.signals.is_some() {
            for member in Member::ALL {
                if caller.identity.goes_by(member).next().is_some() {
                    issuer.carried.insert(member);
                }
            }
        }
        if issuer.settings.signals.is_some() && caller.identity.issued_at.is_none() {
            let warning = "issues tokens without `iat`, so a signal that ends one of a user's \
                           tokens ends all of them";
            issuer
                .undated
                .call_once(|| tracing::warn!("the issuer {} {warning}", issuer.settings.url));
        }
        caller.token = self.keeps_tokens.then(|| token.into());
        let opaque = issuer.introspector.is_some() && is_opaque(token);
        if let Some(introspector) =
            issuer.introspector.as_ref().filter(|i| opaque || i.takes_jwts())
        {
            let asker = Asker {
                introspector: introspector.clone(),
                first: opaque.then(|| caller.identity.names_only()),
                holder: caller.holder,
                reloaded: self.reloaded.clone(),
            };
            let introspected = Introspected::new(token, &caller.identity, Arc::new(asker));
            caller = caller.introspected(Arc::new(introspected), secret);
        }
        Arc::new(caller)
    }
}

fn is_opaque(token: &str) -> bool {
    jsonwebtoken::dangerous::insecure_decode::<serde::de::IgnoredAny>(token).is_err()
}
