//! An upstream's `auth`: the credential that the gateway shows to the server.

use http::{HeaderName, header::AUTHORIZATION};
use serde::Deserialize;

use super::{ClientAuth, Registration, destination, value};

#[derive(Clone, Deserialize)]
#[serde(try_from = "Table")]
pub(crate) struct Auth {
    pub(crate) kind: AuthKind,
    pub(crate) issuer: Option<String>,
    pub(crate) token_url: Option<String>,
    /// This is `None` for an assertion, and for a server at which the gateway registers itself.
    pub(crate) client: Option<Registration>,
    pub(crate) scopes: Vec<String>,
    /// Empty: none is sent.
    pub(crate) resource: Option<String>,
    pub(crate) audience: Option<String>,
    pub(crate) header: HeaderName,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AuthKind {
    ClientCredentials,
    TokenExchange,
    Assertion,
    /// Each user gives their own consent.
    Oauth,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    #[serde(rename = "type", deserialize_with = "value::word")]
    kind: AuthKind,
    #[serde(default, deserialize_with = "value::optional_secure_url")]
    issuer: Option<String>,
    #[serde(default, deserialize_with = "value::optional_secure_url")]
    token_url: Option<String>,
    client_id: Option<String>,
    client_secret: Option<String>,
    #[serde(default, deserialize_with = "value::optional_word")]
    client_auth: Option<ClientAuth>,
    #[serde(default, deserialize_with = "value::scopes")]
    scopes: Vec<String>,
    resource: Option<String>,
    audience: Option<String>,
    header: Option<String>,
}

impl Auth {
    /// The server can tell the gateway's callers apart.
    pub(crate) fn is_personal(&self) -> bool {
        self.kind != AuthKind::ClientCredentials
    }
}

impl TryFrom<Table> for Auth {
    type Error = &'static str;

    fn try_from(table: Table) -> Result<Self, Self::Error> {
        table.check()?;
        let Table { kind, issuer, token_url, client_secret, scopes, resource, audience, .. } =
            table;
        let texts = [&table.client_id, &resource, &audience].into_iter().flatten().chain(&scopes);
        texts.map(String::as_str).try_for_each(value::no_template)?;
        let header = table.header.map(|name| destination::header_name(&name)).transpose();
        let header = header.map_err(|_| "name a `header` that the gateway does not set itself")?;
        let auth = table.client_auth.unwrap_or_default();
        let client = table.client_id.map(|id| Registration { id, secret: client_secret, auth });
        let header = header.unwrap_or(AUTHORIZATION);
        Ok(Self { kind, issuer, token_url, client, scopes, resource, audience, header })
    }
}

impl Table {
    fn check(&self) -> Result<(), &'static str> {
        let (issuer, token_url) = (self.issuer.is_some(), self.token_url.is_some());
        let (id, secret) = (self.client_id.is_some(), self.client_secret.is_some());
        let asks = !self.scopes.is_empty() || self.resource.is_some() || self.client_auth.is_some();
        Err(match self.kind {
            AuthKind::Assertion if issuer || token_url || id || secret || asks => {
                "an assertion takes only `audience` and `header`"
            }
            AuthKind::Assertion => return Ok(()),
            _ if self.header.is_some() => r#"`header` goes with `type = "assertion"`"#,
            AuthKind::Oauth if token_url => "write `issuer` in place of `token_url`",
            AuthKind::Oauth if secret && !id => "add the `client_id` of this `client_secret`",
            // Otherwise the server would choose who is sent the secret.
            AuthKind::Oauth if secret && !issuer => "add the `issuer` that knows `client_secret`",
            AuthKind::Oauth => return Ok(()),
            _ if issuer == token_url => "give `auth` either `issuer` or `token_url`",
            _ if !id || !secret => "give `auth` a `client_id` and a `client_secret`",
            _ => return Ok(()),
        })
    }
}
