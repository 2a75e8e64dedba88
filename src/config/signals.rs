//! An issuer's `signals`: who sends its events, how they arrive, and what they call a caller.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use super::{
    ClientAuth, Registration, form,
    value::{self, Short},
};
use crate::lease::Member;

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Signals {
    /// The `iss` of the events. The default is the issuer.
    #[serde(deserialize_with = "value::optional_secure_url")]
    #[schemars(with = "Option<form::Url>")]
    pub(crate) transmitter: Option<String>,
    /// The URL of the transmitter's signing keys. The default comes from its metadata.
    #[serde(deserialize_with = "value::optional_secure_url")]
    #[schemars(with = "Option<form::Url>")]
    pub(crate) jwks_url: Option<String>,
    /// The `aud` that an event must have. The default is the issuer's `audience`, or the gateway's
    /// URLs.
    #[serde(deserialize_with = "value::strings")]
    #[schemars(with = "form::Strings")]
    pub(crate) audience: Vec<String>,
    /// Other names by which an event's subject may refer to the issuer.
    #[serde(deserialize_with = "value::strings")]
    #[schemars(with = "form::Strings")]
    pub(crate) subject_issuers: Vec<String>,
    /// For each kind of subject in an event, the token claims that it is matched against.
    #[schemars(with = "BTreeMap<Member, form::Strings>")]
    claims: BTreeMap<Member, Claims>,
    /// A bearer token that each pushed event must carry, of at least 8 characters.
    #[serde(deserialize_with = "value::secret::<_, 8>")]
    #[schemars(with = "Option<form::Secret>")]
    pub(crate) push_token: Option<String>,
    /// How long an event stays on record. A token that is older than this is refused.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) remember: Duration,
    /// Have the gateway set up a stream of this kind. Without this key, you set one up.
    #[serde(deserialize_with = "value::optional_word")]
    pub(crate) stream: Option<Delivery>,
    /// The URL at which to poll a stream that you set up.
    #[serde(deserialize_with = "value::optional_secure_url")]
    #[schemars(with = "Option<form::Url>")]
    pub(crate) poll_url: Option<String>,
    /// How often the gateway asks for a verification event.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) verify_every: Duration,
    /// A bearer token for the transmitter. Give either this or `client_id`.
    pub(crate) token: Option<String>,
    /// The OAuth client with which the gateway gets a token for the transmitter.
    client_id: Option<String>,
    /// That client's secret.
    client_secret: Option<String>,
    /// How the secret is sent.
    #[serde(deserialize_with = "value::word")]
    client_auth: ClientAuth,
    /// Where that client gets its token. The default is the issuer's token endpoint.
    #[serde(deserialize_with = "value::optional_secure_url")]
    #[schemars(with = "Option<form::Url>")]
    pub(crate) token_url: Option<String>,
    /// The scopes that the client asks for.
    #[serde(deserialize_with = "value::scopes")]
    #[schemars(with = "form::Strings")]
    pub(crate) scopes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Delivery {
    Push,
    Poll,
}

#[derive(Clone, Deserialize)]
struct Claims(#[serde(deserialize_with = "value::strings")] Vec<String>);

impl Signals {
    pub(crate) fn client(&self) -> Option<Registration> {
        let (id, secret) = (self.client_id.clone()?, self.client_secret.clone());
        Some(Registration { id, secret, auth: self.client_auth })
    }

    pub(crate) fn polls(&self) -> bool {
        self.poll_url.is_some() || self.stream == Some(Delivery::Poll)
    }

    /// The claims whose values, all of them, an event may name a caller by.
    pub(crate) fn claims(&self) -> impl Iterator<Item = (Member, &str)> {
        let names =
            self.claims.iter().map(|(member, names)| names.0.iter().map(|n| (*member, &**n)));
        names.flatten()
    }

    /// Fills in what the file leaves out. Session, group and tenant are the caller's own.
    pub(super) fn complete(&mut self, principal: &[String], agent: &[String]) {
        for (member, own, usual) in [
            (Member::User, principal, "sub uid oid"),
            // Okta's `sub` is the login name.
            (Member::Email, &[], "email sub"),
            (Member::Phone, &[], "phone_number"),
            (Member::Token, &[], "jti uti"),
            (Member::Device, &[], "device_id deviceid"),
            (Member::Application, agent, "client_id azp cid appid"),
            (Member::OrgUnit, &[], "org_unit"),
        ] {
            let names = own.iter().cloned().chain(usual.split(' ').map(str::to_owned));
            self.claims.entry(member).or_insert_with(|| Claims(names.collect()));
        }
    }
}

impl Default for Signals {
    fn default() -> Self {
        Self {
            transmitter: None,
            jwks_url: None,
            audience: Vec::new(),
            subject_issuers: Vec::new(),
            claims: BTreeMap::new(),
            push_token: None,
            remember: Duration::from_secs(30 * 24 * 3600),
            stream: None,
            poll_url: None,
            verify_every: Duration::from_secs(600),
            token: None,
            client_id: None,
            client_secret: None,
            client_auth: ClientAuth::default(),
            token_url: None,
            scopes: Vec::new(),
        }
    }
}

pub(super) fn optional<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Signals>, D::Error> {
    let signals = match Short::<Signals>::deserialize(from)? {
        Short::Flag(on) => return Ok(on.then(Signals::default)),
        Short::Text(_) => return Err(D::Error::custom("write true without quotes, or a table")),
        Short::Table(signals) => signals,
    };
    let calls = signals.stream.is_some() || signals.poll_url.is_some();
    let problem = match (&signals.token, &signals.client_id, &signals.client_secret) {
        _ if signals.stream.is_some() && signals.poll_url.is_some() => {
            "with `stream`, the gateway gets the URL from the transmitter; remove `poll_url` or `stream`"
        }
        (Some(_), Some(_), _) => "give `signals` a `token` or a `client_id`, not both",
        (_, Some(_), None) | (_, None, Some(_)) => "give both `client_id` and `client_secret`",
        (Some(_), ..) | (_, Some(_), _) if !calls => {
            "a credential for the transmitter goes with `stream` or `poll_url`; to check pushed \
             events, use `push_token`"
        }
        _ => return Ok(Some(signals)),
    };
    Err(D::Error::custom(problem))
}
