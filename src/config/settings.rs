//! The top of the file, and its smallest tables.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};
use url::Url;

use super::{
    Approvals, AuthKind, Content, Destination, FactType, FileError, Issuer, Limits, Operator,
    Policy, Proxy, Quarantine, Receipts, Sink, Store, Telemetry, Upstream,
    cut::Outline,
    form, issuer, load, read_config, store, upstream,
    value::{self, MILLION},
};
use crate::{lease::Bind, state};

/// The config of leasegate. Paths are relative to the file, and a string may hold ${VARIABLE},
/// ${VARIABLE:-DEFAULT} or ${file:PATH}.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "leasegate.toml")]
pub(crate) struct Settings {
    /// The address on which MCP clients connect. Upstream NAME is served at /NAME/mcp.
    #[serde(default = "default_listen", deserialize_with = "value::address")]
    #[schemars(with = "form::Address")]
    pub(crate) listen: SocketAddr,
    /// The URL that clients call, if a proxy or a host name stands in front. It may have a path.
    #[serde(default, deserialize_with = "value::optional_url")]
    #[schemars(with = "Option<form::Url>")]
    pub(crate) public_url: Option<Url>,
    /// The URL at which the other replicas call this one. By default it follows from `listen`.
    #[serde(default, deserialize_with = "value::optional_url")]
    #[schemars(with = "Option<form::Url>")]
    pub(crate) peer_url: Option<Url>,
    /// The folder for the embedded store, the generated secrets and the receipts.
    #[serde(default = "default_state_dir")]
    pub(crate) state_dir: PathBuf,
    /// At least 32 characters, from which every key is derived. By default one is generated.
    #[serde(default, deserialize_with = "secret")]
    #[schemars(with = "Option<form::Secret>")]
    pub(crate) secret: Option<String>,
    /// Earlier values of `secret`, the oldest first.
    #[serde(default, deserialize_with = "old_secrets")]
    #[schemars(with = "Vec<form::Secret>")]
    pub(crate) old_secrets: Vec<String>,
    /// The next `secret`, so that this replica can decrypt what others already encrypt with it.
    #[serde(default, deserialize_with = "secret")]
    #[schemars(with = "Option<form::Secret>")]
    pub(crate) next_secret: Option<String>,
    /// Whether keys and handles made under `old_secrets` still work, which is the default. If
    /// false, old secrets only decrypt stored data.
    pub(crate) trust_old_secrets: Option<bool>,
    /// More host names to answer to, besides that of `public_url`, `localhost` and IP addresses.
    #[serde(default)]
    pub(crate) allowed_hosts: Vec<String>,
    /// Origins of web pages that may call the gateway, besides that of `public_url`.
    #[serde(default, deserialize_with = "value::origins")]
    #[schemars(with = "Vec<form::Url>")]
    pub(crate) allowed_origins: Vec<String>,
    /// The proxy for the gateway's own HTTP requests: a URL, "env" for HTTPS_PROXY, HTTP_PROXY and
    /// NO_PROXY, or "none", which is the default.
    pub(crate) proxy: Option<Proxy>,
    /// Hosts, domains and networks that are reached directly, if `proxy` is a URL.
    #[serde(default)]
    pub(super) no_proxy: Vec<String>,
    /// The certificate with which the gateway serves HTTPS.
    pub(crate) tls: Option<Tls>,
    /// The admin port, which serves the admin API, the console and the metrics.
    #[serde(default)]
    pub(crate) admin: Admin,
    /// People who may use the admin port besides the holder of the admin token.
    #[serde(default)]
    pub(crate) operators: Vec<Operator>,
    /// Where traces are sent. By default none are.
    pub(crate) telemetry: Option<Telemetry>,
    /// The Redis that replicas share. Without it, the gateway uses its embedded store.
    #[serde(default, deserialize_with = "store::optional")]
    pub(crate) store: Option<Store>,
    /// How long a permission may be reused, and how running work is checked again.
    #[serde(default)]
    pub(crate) lease: Lease,
    /// Identity providers whose access tokens are accepted, besides the gateway's own keys.
    #[serde(default, deserialize_with = "issuer::all")]
    pub(crate) issuers: Vec<Issuer>,
    /// Who may do what. Without a policy, every authenticated caller is allowed.
    #[serde(default)]
    pub(crate) policy: Policy,
    /// What counts as a secret, and an optional outside classifier.
    #[serde(default)]
    pub(crate) content: Content,
    /// How calls wait for a person to approve them.
    #[serde(default)]
    pub(crate) approvals: Approvals,
    /// What happens to a finished result that may not be shown.
    #[serde(default)]
    pub(crate) quarantine: Quarantine,
    /// How the record of decisions is written and how long it is kept.
    #[serde(default)]
    pub(crate) receipts: Receipts,
    /// Other systems to which receipts are sent.
    #[serde(default)]
    pub(crate) sinks: Vec<Sink>,
    /// Limits on sizes, times and counts.
    #[serde(default)]
    pub(crate) limits: Limits,
    /// The MCP servers behind the gateway, by name. At least one is required.
    #[serde(default, deserialize_with = "upstream::all")]
    pub(crate) upstreams: BTreeMap<String, Upstream>,
    /// The file's values, by which a reload tells what has changed.
    #[serde(skip)]
    pub(super) written: serde_json::Value,
    #[serde(skip)]
    pub(super) outline: Outline,
    /// The file itself, and those that its strings hold.
    #[serde(skip)]
    pub(crate) files: Vec<PathBuf>,
    /// Other gateways' files, which it must not serve either.
    #[serde(skip)]
    pub(crate) others: Vec<PathBuf>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tls {
    /// A PEM file with the certificate and its chain.
    pub(crate) cert: PathBuf,
    /// A PEM file with the private key.
    pub(crate) key: PathBuf,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Admin {
    /// The address of the admin port. The default is 127.0.0.1:8701, or a free port if that is
    /// taken.
    #[serde(deserialize_with = "value::optional_address")]
    #[schemars(with = "Option<form::Address>")]
    pub(crate) listen: Option<SocketAddr>,
    /// The admin token, of at least 32 characters. By default one is generated.
    #[serde(deserialize_with = "secret")]
    #[schemars(with = "Option<form::Secret>")]
    pub(crate) token: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Lease {
    /// How long a read may reuse one policy answer. Side effects and task results never do.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) duration: Duration,
    /// How long a decision waits for the store, an issuer or the policy engine.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) retry_budget: Duration,
    /// How long live work may go on after its owner's last request.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) max_unattended: Duration,
    /// How long live work may go on while its rechecks get no answer.
    #[serde(deserialize_with = "value::duration")]
    #[schemars(with = "form::Time")]
    pub(crate) grace: Duration,
    /// How fast running work is rechecked. The default is 5000, or 1000 with an outside engine or
    /// introspection.
    #[serde(deserialize_with = "value::optional_count::<_, MILLION>")]
    #[schemars(with = "Option<form::Count<1_000_000>>")]
    rechecks_per_second: Option<usize>,
    /// The parts of a caller that must match to use a session or task. The default is all but
    /// "connection". Only "session" and "connection" may be left out.
    #[serde(deserialize_with = "bind")]
    #[schemars(with = "Vec<Part>")]
    pub(crate) bind: Bind,
}

/// A part of a caller.
#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Part {
    Principal,
    Tenant,
    Agent,
    Purpose,
    Session,
    Connection,
}

impl Settings {
    /// The name of the upstream of a gateway without a file.
    pub(crate) const AD_HOC: &str = "default";

    /// For one server on the command line, given by its URL or its command.
    pub(crate) fn ad_hoc(url: Option<String>, command: Vec<String>) -> Result<Self, String> {
        Ok(Self::with([(Self::AD_HOC.to_owned(), Upstream::ad_hoc(url, command)?)].into()))
    }

    /// The settings of a gateway without a file.
    pub(crate) fn with(upstreams: BTreeMap<String, Upstream>) -> Self {
        Self {
            listen: default_listen(),
            public_url: None,
            peer_url: None,
            state_dir: state::home::current(),
            secret: None,
            old_secrets: Vec::new(),
            next_secret: None,
            trust_old_secrets: None,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            proxy: None,
            no_proxy: Vec::new(),
            tls: None,
            admin: Admin::default(),
            operators: Vec::new(),
            telemetry: None,
            store: None,
            lease: Lease::default(),
            issuers: Vec::new(),
            policy: Policy::default(),
            content: Content::default(),
            approvals: Approvals::default(),
            quarantine: Quarantine::default(),
            receipts: Receipts::default(),
            sinks: Vec::new(),
            limits: Limits::default(),
            upstreams,
            written: serde_json::Value::Null,
            outline: Outline::default(),
            files: Vec::new(),
            others: Vec::new(),
        }
    }

    pub(crate) fn proxy(&self) -> Proxy {
        match self.proxy.clone().unwrap_or_default() {
            Proxy::At(url, _) => Proxy::At(url, self.no_proxy.clone()),
            other => other,
        }
    }

    /// What clients call, without a final slash.
    pub(crate) fn base_url(&self) -> String {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        match &self.public_url {
            Some(url) => url.as_str().trim_end_matches('/').to_owned(),
            None => format!("{scheme}://{}", self.local_address()),
        }
    }

    /// Returns the address at which this machine reaches the listener.
    pub(crate) fn local_address(&self) -> SocketAddr {
        if self.listen.ip().is_unspecified() {
            (Ipv4Addr::LOCALHOST, self.listen.port()).into()
        } else {
            self.listen
        }
    }

    /// Whether a token of `issuer` for `audience` would pass at some upstream.
    pub(crate) fn is_for_clients(&self, issuer: &Issuer, audience: &str) -> bool {
        match issuer.audience.as_slice() {
            [] => audience.trim_end_matches('/').ends_with("/mcp"),
            accepted => accepted.iter().any(|own| own == audience),
        }
    }

    pub(crate) fn observed(&self) -> Vec<String> {
        let observed = self.upstreams.iter().filter(|(_, upstream)| upstream.is_observed());
        observed.map(|(name, _)| name.clone()).collect()
    }

    pub(crate) fn uses(&self, kind: AuthKind) -> bool {
        let destinations = self.upstreams.values().flat_map(|u| u.destinations.values());
        destinations.filter_map(Destination::auth).any(|auth| auth.kind == kind)
    }

    /// Fewer by default where each is a request to someone else.
    pub(crate) fn rechecks_per_second(&self) -> usize {
        let outside = self.policy.authzen.is_some()
            || self.issuers.iter().any(|issuer| issuer.introspection.is_some());
        self.lease.rechecks_per_second.unwrap_or(if outside { 1000 } else { 5000 })
    }

    /// Every fact that a tool shows to policy.
    pub(crate) fn facts(&self) -> BTreeMap<String, FactType> {
        let rules = self.upstreams.values().flat_map(Upstream::rules);
        let facts = rules.flat_map(|(_, rule)| &rule.facts);
        facts.map(|(name, fact)| (name.0.clone(), fact.kind)).collect()
    }

    /// Makes paths relative to the file's `folder`.
    pub(super) fn rebase(&mut self, folder: &Path) {
        let tls = self.tls.iter_mut().flat_map(|tls| [&mut tls.cert, &mut tls.key]);
        self.policy.rebase(folder);
        self.sinks.iter_mut().for_each(|sink| sink.settle(folder));
        let authorities = self.issuers.iter_mut().flat_map(|issuer| &mut issuer.ca);
        self.upstreams.values_mut().for_each(|upstream| upstream.rebase(folder));
        for path in tls
            .chain(authorities)
            .chain(self.store.iter_mut().flat_map(|store| store.tls.paths()))
            .chain(self.content.classifier.iter_mut().flat_map(|own| own.tls.paths()))
            .chain(self.approvals.webhook.iter_mut().flat_map(|own| own.tls.paths()))
            .chain(self.telemetry.iter_mut().flat_map(|own| own.tls.paths()))
            .chain([&mut self.state_dir])
        {
            *path = folder.join(&path);
        }
    }

    pub(crate) fn load(file: &Path) -> Result<Self, FileError> {
        Self::parse(&read_config(file)?, file)
    }

    /// Loads only what a command needs: an operator's shell may lack the secrets in the other
    /// tables, and a typo there must not hold up a revocation.
    pub(crate) fn load_own(file: &Path) -> Result<Self, FileError> {
        load::parse_without(
            &[
                "upstreams",
                "issuers",
                "policy",
                "lease",
                "limits",
                "receipts",
                "tls",
                "content",
                "approvals",
                "quarantine",
                "operators",
                "telemetry",
                "sinks",
                "proxy",
                "no_proxy",
            ],
            &read_config(file)?,
            file,
        )
    }

    pub(crate) fn parse(text: &str, file: &Path) -> Result<Self, FileError> {
        let settings = load::parse_without(&[], text, file)?;
        if settings.upstreams.is_empty() {
            return Err(FileError::at(file, text, Some(0), upstream::NO_UPSTREAM));
        }
        Ok(settings)
    }
}

impl Default for Lease {
    fn default() -> Self {
        Self {
            duration: Duration::from_secs(30),
            retry_budget: Duration::from_secs(2),
            max_unattended: Duration::from_secs(8 * 3600),
            grace: Duration::from_secs(60),
            rechecks_per_second: None,
            bind: Bind { session: true, connection: false },
        }
    }
}

fn default_listen() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 8700).into()
}

fn default_state_dir() -> PathBuf {
    state::BESIDE_CONFIG.into()
}

fn secret<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let secret = value::secret::<_, 32>(from)?;
    if secret.as_deref().is_some_and(value::is_bare_variable) {
        Err(D::Error::custom(
            "this is the text `$NAME` itself; write `${NAME}` for a variable, and keep a `secret` \
             that was in use in `old_secrets`",
        ))
    } else {
        Ok(secret)
    }
}

fn old_secrets<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    struct Old(#[serde(deserialize_with = "value::secret::<_, 32>")] Option<String>);
    Ok(Vec::<Old>::deserialize(from)?.into_iter().filter_map(|old| old.0).collect())
}

fn bind<'de, D: Deserializer<'de>>(from: D) -> Result<Bind, D::Error> {
    let parts = Vec::<value::Word<Part>>::deserialize(from)?;
    let has = |wanted: Part| parts.iter().any(|part| part.0 == wanted);
    if ![Part::Principal, Part::Tenant, Part::Agent, Part::Purpose].into_iter().all(has) {
        return Err(D::Error::custom(
            r#"`bind` must keep "principal", "tenant", "agent" and "purpose""#,
        ));
    }
    Ok(Bind { session: has(Part::Session), connection: has(Part::Connection) })
}
