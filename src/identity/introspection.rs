//! Asking an issuer about a token (RFC 7662).

use std::{
    sync::{Arc, Once},
    time::Duration,
};

use async_trait::async_trait;
use base64::prelude::*;
use dashmap::DashMap;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::{sync::OnceCell, time::timeout};

use super::{Source, claims, issuer::LEEWAY_SECONDS, kinds::says_other_use, queue::Queue};
use crate::{
    client::{BoxError, Client},
    clock, config,
    config::Registration,
    fair::Holder,
    health::Health,
    lease::{Identity, Introspect, TokenState},
    oauth::{Metadata, check_secure},
};

/// Requests at once for tokens that were accepted before, and for others. Anyone can make up a
/// token, and must neither flood the issuer nor crowd out its users.
const KNOWN_AT_ONCE: usize = 64;
const UNKNOWN_AT_ONCE: usize = 8;

pub(super) struct Introspector {
    issuer: config::Issuer,
    settings: config::Introspection,
    registration: Registration,
    client: Client,
    url: OnceCell<String>,
    time: Duration,
    /// Turns go by tenant and principal here, and by address for the others.
    known: Queue,
    unknown: Queue,
    health: Health,
    warned_of_jwts: Once,
}

/// Asks about one caller's token.
pub(super) struct Asker {
    pub(super) introspector: Arc<Introspector>,
    /// The caller that an opaque token began with.
    pub(super) first: Option<Identity>,
    pub(super) holder: Holder,
    pub(super) reloaded: Reloaded,
}

/// Each issuer's as of the last reload, by its URL, since running work outlasts a credential.
pub(super) type Reloaded = Arc<DashMap<String, Arc<Introspector>>>;

impl Introspector {
    pub(super) fn new(
        issuer: &config::Issuer,
        client: &Client,
        time: Duration,
    ) -> Option<Arc<Self>> {
        let settings = issuer.introspection.clone()?;
        Some(Arc::new(Self {
            issuer: issuer.clone(),
            registration: settings.client(),
            client: client.clone(),
            url: OnceCell::new_with(settings.url.clone()),
            time,
            known: Queue::new(KNOWN_AT_ONCE),
            unknown: Queue::new(UNKNOWN_AT_ONCE),
            health: Health::new(format!("introspection at {}", issuer.url)),
            warned_of_jwts: Once::new(),
            settings,
        }))
    }

    pub(super) fn takes_jwts(&self) -> bool {
        self.settings.jwt != Some(false)
    }

    /// The answer about an opaque token whose caller is not known now, though its `holder` may be.
    /// `None` if there is none in time.
    pub(super) async fn identify(
        &self,
        token: &str,
        holder: Option<Holder>,
        source: Source,
    ) -> Option<Value> {
        let answer = match holder {
            Some(holder) => timeout(self.time, self.ask_known(token, holder, false)).await,
            None => timeout(self.time, self.unknown.run(source, self.ask(token, false))).await,
        };
        answer.ok().flatten()
    }

    /// The caller in an answer about an opaque token.
    pub(super) fn read(&self, answer: &Value) -> Result<Identity, &'static str> {
        let text = |key| answer.get(key).and_then(Value::as_str);
        let begins = claims::time(answer, "nbf").unwrap_or_default();
        if !is_active(answer) {
            Err("the token is unknown, expired or revoked")
        } else if text("iss").is_some_and(|named| named != self.issuer.url) {
            Err("the token's issuer is not configured")
        } else if !is_access_token(answer) {
            Err("the token is not a plain access token")
        } else if begins > clock::after(Duration::from_secs(LEEWAY_SECONDS)) {
            Err("the token is not valid yet")
        } else {
            claims::introspected(answer, &self.issuer)
        }
    }

    /// Asks about made-up tokens of each kind that it is used for. Returns whether JWTs are declined.
    pub(super) async fn try_out(&self) -> Result<bool, BoxError> {
        self.request("leasegate-doctor", false).await?;
        if !self.takes_jwts() {
            return Ok(false);
        }
        let claims = json!({ "iss": self.issuer.url, "sub": "leasegate-doctor" });
        let parts = [json!({ "alg": "RS256", "typ": "at+jwt" }), claims, json!("unsigned")];
        let token = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        Ok(self.request(&token, self.settings.jwt.is_none()).await?.is_null())
    }

    async fn ask_known(&self, token: &str, holder: Holder, may_decline: bool) -> Option<Value> {
        self.known.run((holder.tenant, holder.principal), self.ask(token, may_decline)).await
    }

    async fn ask(&self, token: &str, may_decline: bool) -> Option<Value> {
        let answer = timeout(self.time, self.request(token, may_decline)).await;
        self.health.note(answer.unwrap_or_else(|late| Err(late.into())))
    }

    /// An answer with `active`, or `null` from an issuer that may decline, and does.
    async fn request(&self, token: &str, may_decline: bool) -> Result<Value, BoxError> {
        let url = self.url.get_or_try_init(|| self.discover()).await?;
        let fields = [("token", token), ("token_type_hint", "access_token")];
        let (status, answer) = self.registration.post(&self.client, url, &fields).await?;
        let declines = answer.get("error").is_some_and(|code| code == "unsupported_token_type");
        Err(match (status, answer.get("active")) {
            (StatusCode::OK, Some(Value::Bool(_))) => return Ok(answer),
            (StatusCode::OK, Some(Value::String(_))) => {
                "its `active` is a string, where RFC 7662 asks for true or false without quotes"
                    .into()
            }
            (StatusCode::OK, _) => "its answer has no `active` that is true or false".into(),
            (StatusCode::BAD_REQUEST, _) if declines && may_decline => return Ok(Value::Null),
            (StatusCode::BAD_REQUEST, _) if declines => {
                "it does not introspect JWTs; have it issue opaque tokens, or set `jwt = false`"
                    .into()
            }
            (_, Some(Value::Bool(false))) => format!(
                "it says `active: false` under HTTP {status}, where RFC 7662 asks for 200, so a \
                 revoked token cannot be told from a refused `client_secret`"
            )
            .into(),
            (StatusCode::UNAUTHORIZED, _) => "it refuses `client_id` and `client_secret`".into(),
            _ => format!("{url} answered {status}").into(),
        })
    }

    async fn discover(&self) -> Result<String, BoxError> {
        let url = Metadata::of(&self.client, &self.issuer.url).await?.introspection_endpoint;
        let url = url.ok_or(
            "the issuer's metadata has no introspection endpoint; set `url` in `introspection`, or \
             remove `introspection`",
        )?;
        check_secure(&url, &self.issuer.url).map(|()| url)
    }
}

#[async_trait]
impl Introspect for Asker {
    async fn ask(&self, token: &str) -> Option<TokenState> {
        let Self { introspector: own, first, holder, reloaded } = self;
        let issuer = reloaded.get(&own.issuer.url).map_or_else(|| own.clone(), |now| now.clone());
        let may_decline = first.is_none() && issuer.settings.jwt.is_none();
        let answer = issuer.ask_known(token, *holder, may_decline).await?;
        if answer.is_null() {
            issuer.warned_of_jwts.call_once(|| {
                let url = &issuer.issuer.url;
                tracing::warn!(
                    "{url} does not introspect its JWTs, so they work until they expire"
                );
            });
            return Some(TokenState::Unsupported);
        }
        if says_other_use(&answer) {
            return Some(TokenState::Inactive);
        }
        if !is_active(&answer) {
            return Some(TokenState::Inactive);
        }
        let Some(first) = first.as_ref() else { return Some(TokenState::Active(None)) };
        // Groups, scopes and the expiry may change. An answer about someone else is nonsense.
        let same = |now: &Identity| now.names().eq(first.names()) && now.purpose == first.purpose;
        let now = issuer.read(&answer).ok().filter(same);
        let now = issuer
            .health
            .note(now.ok_or("the issuer's answer names a different caller than the token does"))?;
        Some(TokenState::Active(Some(Arc::new(Identity { issued_at: first.issued_at, ..now }))))
    }
}

/// RFC 7662's `token_type` says how a token is presented, so Hydra calls a refresh token `Bearer`
/// too, and tells them apart by `token_use`. Keycloak does so by `typ`.
fn is_access_token(answer: &Value) -> bool {
    let is = |key, kinds: &[&str]| {
        let kind = answer.get(key).and_then(Value::as_str);
        kind.map(|kind| kinds.iter().any(|own| own.eq_ignore_ascii_case(kind)))
    };
    is("token_type", &["bearer", "access_token"]) != Some(false)
        && is("token_use", &["bearer", "access_token", "access"]) != Some(false)
        && !says_other_use(answer)
}

fn is_active(answer: &Value) -> bool {
    answer.get("active") == Some(&Value::Bool(true))
}
