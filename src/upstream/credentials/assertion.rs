//! A short JWT in which the gateway tells a server who is calling.

use std::time::Duration;

use serde_json::json;

use super::{Credential, Held, Serves, UNAVAILABLE, renewal};
use crate::{clock, lease::Identity, upstream::Failure};

const LIFETIME: Duration = Duration::from_secs(60);

pub(super) fn asserted(credential: &Credential, caller: &Identity) -> Result<Held, Failure> {
    let (signer, now) = (credential.vault.signer.as_ref().ok_or(UNAVAILABLE)?, clock::now() / 1000);
    let mut claims = json!({
        "iss": signer.issuer,
        "aud": credential.auth.audience.as_ref().unwrap_or(&credential.url),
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
        "groups": (!caller.groups_unknown).then_some(&caller.groups),
        "scope": caller.scopes.join(" "),
    });
    if let Some(claims) = claims.as_object_mut() {
        claims.retain(|_, value| !value.is_null());
    }
    let token = signer.sign("JWT", &claims).map_err(|error| credential.unavailable(error))?;
    // Its slot is this caller's alone.
    Ok(Held { token, renew_at: renewal(LIFETIME), serves: Serves::Anyone })
}
