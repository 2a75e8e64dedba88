//! Each user's own OAuth consent: storing it, and keeping its token fresh.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use super::{Consent, Credential, Held, Serves, Slot, renewal};
use crate::{
    client::BoxError,
    clock::{self, UnixMs},
    config::Registration,
    lease::{Happening, Identity},
    oauth::{Attempt, Callback, TokenError},
    upstream::Failure,
};

/// Redeems the code in `callback`, and stores the tokens as the consent of `holder`.
pub(super) async fn finish(
    credential: &Credential,
    attempt: Attempt,
    registered: Option<Registration>,
    callback: &Callback,
    holder: Identity,
    since: u64,
) -> Result<(), BoxError> {
    let client = oauth_client(credential, registered.as_ref())?;
    let tokens = attempt.finish(&credential.client, client, callback).await?;
    let consent = Consent {
        id: clock::new_id(),
        credential: credential.id,
        upstream: credential.upstream.clone(),
        holder,
        since,
        access: tokens.access,
        renew_at: tokens.lifetime.map_or(UnixMs::MAX, renewal),
        refresh: tokens.refresh,
        token_url: attempt.token_url,
        resource: attempt.resource,
        asked: attempt.asked,
        client: registered,
    };
    let holder = credential.vault.authority()?.room.holder(&consent.holder);
    let mut slot = credential.vault.slot(credential.id, holder).lock_owned().await;
    credential.vault.save(&consent).await?;
    *slot = Slot::default();
    // A revocation may have looked through the store just before this was in it.
    credential
        .vault
        .needs_clearing
        .fetch_or(credential.vault.blocked_since(&consent.holder, since), SeqCst);
    Ok(credential.vault.note(&consent, Happening::ConsentGiven)?)
}

pub(super) async fn consented(
    credential: &Credential,
    own: bool,
    rejected: Option<String>,
) -> Result<Held, Failure> {
    let mut consent = credential.vault.load(credential.id).await?.ok_or(Failure::NeedsConsent)?;
    if !own && credential.vault.blocked_since(&consent.holder, consent.since) {
        return Err(Failure::NeedsConsent);
    }
    let is_stale = |c: &Consent| c.renew_at <= clock::now() || rejected.as_ref() == Some(&c.access);
    while is_stale(&consent) && !credential.vault.claim_refresh(&consent).await? {
        tokio::time::sleep(Duration::from_millis(100)).await;
        consent = credential.vault.load(credential.id).await?.ok_or(Failure::NeedsConsent)?;
    }
    if is_stale(&consent) {
        if !refresh(credential, &mut consent)
            .await
            .map_err(|error| credential.unavailable(error))?
        {
            credential.vault.delete(&consent).await?;
            return Err(Failure::NeedsConsent);
        }
        credential.vault.save(&consent).await?;
    }
    let Consent { access: token, renew_at, holder, since, .. } = consent;
    Ok(Held { token, renew_at, serves: Serves::UntilRevoked { holder: holder.into(), since } })
}

/// Returns `false` if the grant is over. An issuer that is down costs nobody their consent.
async fn refresh(credential: &Credential, consent: &mut Consent) -> Result<bool, TokenError> {
    let Some(refresh) = &consent.refresh else { return Ok(false) };
    let grant = [
        ("grant_type", "refresh_token"),
        ("refresh_token", refresh),
        ("resource", &consent.resource),
    ];
    let client = oauth_client(credential, consent.client.as_ref())?;
    let tokens = match client.tokens(&credential.client, &consent.token_url, &grant).await {
        // A wrong `client_secret` is for the operator to mend.
        Err(TokenError::Refused(code)) if code != "invalid_client" || consent.client.is_some() => {
            return Ok(false);
        }
        tokens => tokens?,
    };
    consent.access = tokens.access;
    consent.renew_at = tokens.lifetime.map_or(UnixMs::MAX, renewal);
    consent.refresh = tokens.refresh.or(consent.refresh.take());
    Ok(true)
}

pub(super) fn oauth_client<'a>(
    credential: &'a Credential,
    registered: Option<&'a Registration>,
) -> Result<&'a Registration, BoxError> {
    let missing =
        "the issuer does not offer dynamic client registration; set `client_id` in `auth`";
    Ok(registered.or(credential.auth.client.as_ref()).ok_or(missing)?)
}
