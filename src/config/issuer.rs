//! `[[issuers]]`: whose tokens are accepted, and for which tenants.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Deserializer, de::Error};

use super::{ClientAuth, Provider, Registration, Signals, provider::Claims, signals, value};

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Issuer {
    #[serde(deserialize_with = "value::secure_url")]
    pub(crate) url: String,
    /// Empty: the URL that the client called.
    #[serde(default, deserialize_with = "value::strings")]
    pub(crate) audience: Vec<String>,
    #[serde(default, deserialize_with = "value::optional_word")]
    pub(crate) provider: Option<Provider>,
    #[serde(default)]
    pub(crate) claims: Claims,
    /// The tenants that it may speak for. Empty: any.
    #[serde(default, deserialize_with = "value::strings")]
    pub(crate) tenants: Vec<String>,
    /// The tenant of all its callers, whatever their tokens say.
    pub(crate) tenant: Option<String>,
    #[serde(default, deserialize_with = "value::scopes")]
    pub(crate) scopes: Vec<String>,
    /// For a broad scope, the narrower ones that it counts for.
    #[serde(default)]
    pub(crate) implied_scopes: BTreeMap<String, Vec<String>>,
    /// What MCP clients log in with.
    pub(crate) client_id: Option<String>,
    /// The gateway's own client, which tells it whose browser opened a consent link.
    #[serde(default, deserialize_with = "login")]
    pub(crate) login: Option<Registration>,
    pub(crate) introspection: Option<Introspection>,
    #[serde(default, deserialize_with = "signals::optional")]
    pub(crate) signals: Option<Signals>,
    pub(crate) ca: Option<PathBuf>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Introspection {
    client_id: String,
    client_secret: Option<String>,
    #[serde(default, deserialize_with = "value::word")]
    client_auth: ClientAuth,
    /// The endpoint's URL. By default it is the one that the issuer's metadata names.
    #[serde(default, deserialize_with = "value::optional_secure_url")]
    pub(crate) url: Option<String>,
    /// Whether JWTs are introspected too. By default they are, unless the issuer says it cannot.
    pub(crate) jwt: Option<bool>,
}

impl Introspection {
    pub(crate) fn client(&self) -> Registration {
        let (id, secret) = (self.client_id.clone(), self.client_secret.clone());
        Registration { id, secret, auth: self.client_auth }
    }
}

impl Issuer {
    /// Stands for each tenant's id in the name of Entra's multi-tenant issuer.
    pub(crate) const ANY_TENANT: &str = "{tenantid}";

    /// What it calls itself in the tokens of `tenant`.
    pub(crate) fn name_for(&self, tenant: &str) -> String {
        match self.multi_tenant_base() {
            Some(base) => format!("{base}/{tenant}/v2.0"),
            None => self.url.clone(),
        }
    }

    pub(crate) fn is_multi_tenant(&self) -> bool {
        self.multi_tenant_base().is_some()
    }

    pub(crate) fn speaks_for(&self, tenant: Option<&str>) -> bool {
        let mut own = self.tenants.iter().chain(&self.tenant).peekable();
        own.peek().is_none() || own.any(|own| Some(own.as_str()) == tenant)
    }

    /// The one of `issuers` that calls itself `name`.
    pub(crate) fn named<'a>(issuers: &'a [Self], name: &str) -> Option<&'a Self> {
        issuers.iter().find(|issuer| issuer.is_named(name))
    }

    pub(crate) fn is_named(&self, name: &str) -> bool {
        if self.is_multi_tenant() {
            self.tenants.iter().any(|tenant| self.name_for(tenant) == name)
        } else {
            self.url == name
        }
    }

    /// Returns the transmitters that send this issuer's events, unless the config names one. Okta's
    /// come from its organization.
    pub(crate) fn own_transmitters(&self) -> Vec<String> {
        let organization = self.url.split_once("/oauth2/").map(|(base, _)| base.to_owned());
        let mut own: Vec<_> = [self.url.clone()].into_iter().chain(organization).collect();
        if self.provider == Some(Provider::Okta) {
            own.reverse();
        }
        own
    }

    /// Returns a key that is equal for two issuers that would take each other's events from one
    /// stream.
    fn polled_stream(&self) -> Option<[Option<String>; 4]> {
        let signals = self.signals.as_ref().filter(|signals| signals.polls())?;
        let transmitter = signals.transmitter.clone().or(self.own_transmitters().first().cloned());
        Some([
            transmitter,
            signals.poll_url.clone(),
            signals.token.clone(),
            signals.client().map(|c| c.id),
        ])
    }

    fn multi_tenant_base(&self) -> Option<&str> {
        let (base, tenant) = self.url.strip_suffix("/v2.0")?.rsplit_once('/')?;
        let shared = matches!(tenant, "organizations" | "common");
        (shared && self.provider == Some(Provider::Entra)).then_some(base)
    }
}

pub(super) fn all<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Issuer>, D::Error> {
    let mut issuers = Vec::<Issuer>::deserialize(from)?;
    for Issuer { claims, provider, signals, .. } in &mut issuers {
        claims.complete(*provider);
        signals.iter_mut().for_each(|signals| signals.complete(&claims.principal, &claims.agent));
    }
    for issuer in &issuers {
        let namesake = |other: &&Issuer| other.url == issuer.url || other.is_named(&issuer.url);
        let problem = match (&issuer.tenant, issuer.tenants.is_empty()) {
            _ if issuers.iter().filter(namesake).count() > 1 => {
                "is listed twice; keep one table, with a list as its `audience` or `tenants`"
            }
            (Some(_), false) => "has both `tenant` and `tenants`; keep one",
            (_, true) if issuer.is_multi_tenant() => {
                "signs for every Entra customer; list the ids of yours in `tenants`"
            }
            (None, true) if issuers.len() > 1 => {
                "needs `tenants` or `tenant`, since one of several issuers speaks only for its own"
            }
            _ if issuer.provider == Some(Provider::Entra) && issuer.audience.is_empty() => {
                "needs `audience`: Entra's is the client id of the gateway's app, not a URL"
            }
            _ if issuer.is_multi_tenant()
                && (issuer.signals.is_some() || issuer.introspection.is_some()) =>
            {
                "stands for several directories; `signals` and `introspection` need one's own URL"
            }
            _ if issuer.polled_stream().is_some()
                && issuers
                    .iter()
                    .filter(|i| i.polled_stream() == issuer.polled_stream())
                    .count()
                    > 1 =>
            {
                "polls the same stream as another; give each a credential of its own"
            }
            _ => continue,
        };
        return Err(D::Error::custom(format!("the issuer {} {problem}", issuer.url)));
    }
    Ok(issuers)
}

fn login<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Registration>, D::Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Table {
        client_id: String,
        client_secret: Option<String>,
        #[serde(default, deserialize_with = "value::word")]
        client_auth: ClientAuth,
    }
    let Table { client_id, client_secret, client_auth } = Table::deserialize(from)?;
    Ok(Some(Registration { id: client_id, secret: client_secret, auth: client_auth }))
}
