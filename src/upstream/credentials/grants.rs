//! Tokens that need no browser: client credentials, and the exchange of a caller's (RFC 8693).

use std::time::Duration;

use super::{Credential, Held, Serves, renewal};
use crate::{
    lease::Caller,
    oauth::{Metadata, TokenError},
    upstream::Failure,
};

/// This lifetime is assumed for a token whose issuer gives none.
const ASSUMED_LIFETIME: Duration = Duration::from_secs(300);

pub(super) async fn own_token(credential: &Credential, serves: Serves) -> Result<Held, Failure> {
    granted(credential, &[("grant_type", "client_credentials")], serves).await
}

pub(super) async fn exchanged(credential: &Credential, caller: &Caller) -> Result<Held, Failure> {
    let no_token = Failure::NoCredential("this upstream needs an issuer's token, not a key");
    if is_at_another_issuer(credential, &caller.identity.issuer) {
        return Err(Failure::NoCredential("this upstream needs a token from a different issuer"));
    }
    let grant = [
        ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
        ("subject_token", caller.token.as_deref().ok_or(no_token)?),
        ("subject_token_type", "urn:ietf:params:oauth:token-type:access_token"),
    ];
    let since = credential.vault.authority()?.revocations.number();
    granted(credential, &grant, Serves::Caller { fingerprint: caller.fingerprint, since }).await
}

/// One tenant's issuer could use another's token at the gateway, so it is never shown one.
fn is_at_another_issuer(credential: &Credential, own: &str) -> bool {
    let endpoint = credential.auth.issuer.as_ref().or(credential.auth.token_url.as_ref());
    let hosts = credential.vault.issuers.iter().filter(|issuer| {
        let rest = endpoint.and_then(|url| url.strip_prefix(issuer.url.trim_end_matches('/')));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    });
    hosts.max_by_key(|issuer| issuer.url.len()).is_some_and(|issuer| !issuer.is_named(own))
}

async fn granted(
    credential: &Credential,
    grant: &[(&str, &str)],
    serves: Serves,
) -> Result<Held, Failure> {
    let (auth, scope) = (&credential.auth, credential.auth.scopes.join(" "));
    let target = [
        ("scope", scope.as_str()),
        ("resource", credential.resource(&credential.url)),
        ("audience", auth.audience.as_deref().unwrap_or_default()),
    ];
    let ask = async {
        let url = match &auth.issuer {
            Some(issuer) => Metadata::of(&credential.client, issuer).await?.token_url()?.to_owned(),
            None => auth.token_url.clone().unwrap_or_default(),
        };
        let client = auth.client.as_ref().ok_or(TokenError::Failed("no client".into()))?;
        client.tokens(&credential.client, &url, &[grant, &target].concat()).await
    };
    let tokens = ask.await.map_err(|error| credential.unavailable(error))?;
    let renew_at = renewal(tokens.lifetime.unwrap_or(ASSUMED_LIFETIME));
    Ok(Held { token: tokens.access, renew_at, serves })
}
