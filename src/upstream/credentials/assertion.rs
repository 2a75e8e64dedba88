//! A short JWT in which the gateway tells a server who is calling.

use std::time::Duration;

use jsonwebtoken::{
    Algorithm, EncodingKey, Header,
    jwk::{Jwk, JwkSet, PublicKeyUse, ThumbprintHash},
};
use serde_json::json;

use super::{Credential, Held, Serves, UNAVAILABLE, renewal};
use crate::{client::BoxError, clock, lease::Identity, secret::Secret, upstream::Failure};

const LIFETIME: Duration = Duration::from_secs(60);

pub(super) struct Signer {
    /// The gateway's URL.
    issuer: String,
    key: EncodingKey,
    /// That of `key` first.
    public: Vec<Jwk>,
}

impl Signer {
    pub(super) fn new(secret: &Secret, issuer: String) -> Result<Self, BoxError> {
        let keys = secret.assertion_keys()?;
        let publish = |key: &Vec<u8>| {
            let mut public =
                Jwk::from_encoding_key(&EncodingKey::from_ec_der(key), Algorithm::ES256)?;
            public.common.key_id = Some(public.thumbprint(ThumbprintHash::SHA256)?);
            public.common.public_key_use = Some(PublicKeyUse::Signature);
            Ok::<_, BoxError>(public)
        };
        let key = EncodingKey::from_ec_der(keys.first().ok_or("there is no secret")?);
        Ok(Self { issuer, key, public: keys.iter().map(publish).collect::<Result<_, _>>()? })
    }

    pub(super) fn public_keys(&self) -> JwkSet {
        JwkSet { keys: self.public.clone() }
    }
}

impl Credential {
    pub(super) fn asserted(&self, caller: &Identity) -> Result<Held, Failure> {
        let (signer, now) = (self.vault.signer.as_ref().ok_or(UNAVAILABLE)?, clock::now() / 1000);
        let mut claims = json!({
            "iss": signer.issuer,
            "aud": self.auth.audience.as_ref().unwrap_or(&self.url),
            "iat": now,
            "exp": now + LIFETIME.as_secs(),
            // An issuer's URL has no `#`, so the same name from two issuers is two subjects.
            "sub": format!("{}#{}", caller.issuer, caller.principal),
            "idp": caller.issuer,
            "principal": caller.principal,
            "tenant": caller.tenant,
            "act": caller.agent.as_ref().map(|agent| json!({ "sub": agent })),
            "purpose": caller.purpose,
            "sid": caller.session,
            "groups": caller.groups,
            "scope": caller.scopes.join(" "),
        });
        if let Some(claims) = claims.as_object_mut() {
            claims.retain(|_, value| !value.is_null());
        }
        let mut header = Header::new(Algorithm::ES256);
        header.kid = signer.public.first().and_then(|key| key.common.key_id.clone());
        let token = jsonwebtoken::encode(&header, &claims, &signer.key);
        let token = token.map_err(|error| self.unavailable(error))?;
        // Its slot is this caller's alone.
        Ok(Held { token, renew_at: renewal(LIFETIME), serves: Serves::Anyone })
    }
}
