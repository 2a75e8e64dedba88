//! Who sits at a browser: an OpenID Connect login at the caller's own issuer.

use std::{sync::Arc, time::Duration};

use url::Url;

use super::{
    claims,
    issuer::{self, Issuer},
};
use crate::{
    client::BoxError,
    config::Registration,
    lease::Identity,
    oauth::{Attempt, Callback, Metadata},
};

pub(crate) struct Login<'a> {
    pub(super) user: &'a Identity,
    pub(super) issuer: &'a Arc<Issuer>,
    pub(super) client: &'a Registration,
    pub(super) retry_budget: Duration,
}

impl Login<'_> {
    /// Returns where to send the browser.
    pub(crate) async fn begin(self, redirect: String) -> Result<(Attempt, Url), BoxError> {
        let Self { user, issuer, client, .. } = self;
        let server = Metadata::of(&issuer.keys.client, &user.issuer).await?;
        // Entra puts `oid` and `tid` in an ID token only with `profile`.
        let scope = [("scope", "openid profile")];
        let (attempt, mut url) = Attempt::begin(&server, client, redirect, String::new(), &scope)?;
        url.query_pairs_mut().append_pair("nonce", &attempt.state);
        Ok((attempt, url))
    }

    /// Returns whether it was `user` who logged in.
    pub(crate) async fn finish(
        self,
        attempt: &Attempt,
        callback: &Callback,
    ) -> Result<bool, BoxError> {
        let Self { user, issuer, client, .. } = self;
        let tokens = attempt.finish(&issuer.keys.client, client, callback).await?;
        let token = tokens.id.ok_or("the issuer gave no ID token")?;
        let signed = issuer::signed(std::slice::from_ref(issuer), &token, self.retry_budget);
        let (claims, _) =
            signed.await.map_err(|why| format!("the ID token is refused: {why:?}"))?;
        Ok(claims::audiences(&claims).contains(&client.id)
            && claims.get("nonce").is_some_and(|nonce| *nonce == attempt.state)
            && claims::are_about(&claims, &issuer.settings, user))
    }
}
