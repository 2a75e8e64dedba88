//! What an authorization server (RFC 8414, OpenID Connect) or a protected server (RFC 9728) says
//! of itself.

use serde::Deserialize;
use url::Url;

use super::get;
use crate::{
    client::{BoxError, Client},
    config::is_loopback,
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Metadata {
    pub(crate) issuer: String,
    pub(crate) jwks_uri: Option<String>,
    pub(crate) authorization_endpoint: Option<String>,
    pub(crate) token_endpoint: Option<String>,
    pub(crate) introspection_endpoint: Option<String>,
    pub(crate) registration_endpoint: Option<String>,
    pub(crate) code_challenge_methods_supported: Option<Vec<String>>,
    pub(crate) authorization_response_iss_parameter_supported: Option<bool>,
}

#[derive(Deserialize)]
pub(crate) struct Protected {
    pub(crate) resource: String,
    #[serde(default)]
    pub(crate) authorization_servers: Vec<String>,
    pub(crate) scopes_supported: Option<Vec<String>>,
}

impl Metadata {
    /// Servers disagree on a final slash in their issuer's name, so that one difference passes.
    pub(crate) async fn of(client: &Client, issuer: &str) -> Result<Self, BoxError> {
        let metadata = Self::at(client, issuer).await?;
        if metadata.issuer.trim_end_matches('/') == issuer.trim_end_matches('/') {
            Ok(metadata)
        } else {
            Err(format!("the metadata of {issuer} gives the issuer as {:?}", metadata.issuer)
                .into())
        }
    }

    /// Whatever is published for `issuer`. The caller must check the name in it.
    pub(crate) async fn at(client: &Client, issuer: &str) -> Result<Self, BoxError> {
        // OpenID Connect appends its well-known path, and RFC 8414 puts it before the issuer's.
        let base = issuer.trim_end_matches('/');
        let inserted = well_known(&Url::parse(base)?, "oauth-authorization-server");
        let metadata: Self =
            match get(client, &format!("{base}/.well-known/openid-configuration")).await {
                Ok(metadata) => metadata,
                Err(error) => get(client, &inserted).await.map_err(|_| error)?,
            };
        let Self { jwks_uri, authorization_endpoint, token_endpoint, .. } = &metadata;
        let urls =
            [jwks_uri, authorization_endpoint, token_endpoint, &metadata.registration_endpoint];
        urls.into_iter().flatten().try_for_each(|url| check_secure(url, issuer))?;
        Ok(metadata)
    }

    pub(crate) fn token_url(&self) -> Result<&str, BoxError> {
        Ok(self.token_endpoint.as_deref().ok_or("the issuer names no `token_endpoint`")?)
    }
}

impl Protected {
    /// `None` if the server at `url` publishes nothing.
    pub(crate) async fn of(client: &Client, url: &str) -> Result<Option<Self>, BoxError> {
        let (server, name) = (Url::parse(url)?, "oauth-protected-resource");
        let found: Self = match get(client, &well_known(&server, name)).await {
            Ok(found) => found,
            Err(_) => match get(client, &well_known(&server.join("/")?, name)).await {
                Ok(found) => found,
                Err(_) => return Ok(None),
            },
        };
        // Otherwise a server could have a token made for another, and be sent it.
        let resource = Url::parse(&found.resource)?;
        let folder = |url: &Url| format!("{}/", url.path().trim_end_matches('/'));
        if resource.origin() != server.origin() || !folder(&server).starts_with(&folder(&resource))
        {
            return Err(format!("the server's metadata is for {:?}", found.resource).into());
        }
        let mut first = found.authorization_servers.iter().take(1);
        first.try_for_each(|issuer| check_secure(issuer, url))?;
        Ok(Some(found))
    }
}

pub(crate) fn well_known(url: &Url, name: &str) -> String {
    let (origin, path) = (url.origin().ascii_serialization(), url.path().trim_end_matches('/'));
    format!("{origin}/.well-known/{name}{path}")
}

/// Only a server on loopback may point to loopback, which is the one place for plain http.
pub(crate) fn check_secure(url: &str, named_by: &str) -> Result<(), BoxError> {
    let (url, named_by) = (Url::parse(url)?, Url::parse(named_by)?);
    match (url.scheme(), is_loopback(&url)) {
        ("https", false) => Ok(()),
        ("https" | "http", true) if is_loopback(&named_by) => Ok(()),
        _ => Err(format!("the metadata names {url}, which is not a remote https URL").into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_may_point_only_to_secure_places() {
        let (remote, local) = ("https://a.example", "http://127.0.0.1:1");
        assert!(check_secure(remote, local).is_ok() && check_secure(local, local).is_ok());
        for url in ["http://a.example", "https://localhost", local, "javascript:alert(1)"] {
            assert!(check_secure(url, remote).is_err(), "{url}");
        }
    }
}
