//! An upstream's `auth`: the credential that the gateway shows to the server.

use http::{HeaderName, header::AUTHORIZATION};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{ClientAuth, Registration, destination, form, value};

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "Table")]
#[schemars(with = "Table")]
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

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AuthKind {
    /// One token for the gateway, shared by all callers.
    ClientCredentials,
    /// The caller's token is exchanged for one that is meant for the server.
    TokenExchange,
    /// A JWT that names the caller, signed by the gateway.
    Assertion,
    /// Each user gives their own consent.
    Oauth,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Table {
    /// How the credential is obtained.
    #[serde(rename = "type", deserialize_with = "value::word")]
    kind: AuthKind,
    /// The authorization server that issues the tokens. For "oauth", the default is the one that
    /// the server names.
    #[serde(default, deserialize_with = "value::optional_secure_url")]
    #[schemars(with = "Option<form::Url>")]
    issuer: Option<String>,
    /// The token endpoint, in place of `issuer`.
    #[serde(default, deserialize_with = "value::optional_secure_url")]
    #[schemars(with = "Option<form::Url>")]
    token_url: Option<String>,
    /// The gateway's OAuth client.
    client_id: Option<String>,
    /// That client's secret.
    client_secret: Option<String>,
    /// How the secret is sent. The default is "basic".
    #[serde(default, deserialize_with = "value::optional_word")]
    client_auth: Option<ClientAuth>,
    /// The scopes to ask for. For "oauth", the default is those that the server advertises.
    #[serde(default, deserialize_with = "value::scopes")]
    #[schemars(with = "form::Strings")]
    scopes: Vec<String>,
    /// The RFC 8707 resource to ask for. The default is the upstream's URL, unless `audience` is
    /// set; "" sends none.
    resource: Option<String>,
    /// The `audience` to ask for, or the `aud` of an assertion.
    audience: Option<String>,
    /// The header that carries an assertion. The default is Authorization.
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
            AuthKind::Oauth if secret && !issuer => {
                "add the `issuer` that issued this `client_secret`"
            }
            AuthKind::Oauth => return Ok(()),
            _ if issuer == token_url => "give `auth` either `issuer` or `token_url`",
            _ if !id || !secret => "give `auth` a `client_id` and a `client_secret`",
            _ => return Ok(()),
        })
    }
}
