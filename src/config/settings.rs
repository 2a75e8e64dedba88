//! The top of the file, its small tables, and every default.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Deserializer, de::Error};
use url::Url;

use super::{
    Approvals, AuthKind, Content, Destination, FactType, FileError, Issuer, Operator, Policy,
    Quarantine, Share, Store, Telemetry, Upstream, cut::Outline, issuer, load, read_config, store,
    upstream, value,
};
use crate::{lease::Bind, state};

const DAY: Duration = Duration::from_secs(24 * 3600);
const MILLION: usize = 1_000_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    #[serde(default = "default_listen", deserialize_with = "value::address")]
    pub(crate) listen: SocketAddr,
    #[serde(default, deserialize_with = "value::optional_url")]
    pub(crate) public_url: Option<Url>,
    #[serde(default = "default_state_dir")]
    pub(crate) state_dir: PathBuf,
    #[serde(default, deserialize_with = "secret")]
    pub(crate) secret: Option<String>,
    /// Earlier secrets, the oldest first.
    #[serde(default, deserialize_with = "old_secrets")]
    pub(crate) old_secrets: Vec<String>,
    /// Opens what a replica that already has it as its `secret` encrypts.
    #[serde(default, deserialize_with = "secret")]
    pub(crate) next_secret: Option<String>,
    /// Whether `old_secrets` are trusted, which is the default. If not, they open only what is
    /// stored.
    pub(crate) trust_old_secrets: Option<bool>,
    #[serde(default)]
    pub(crate) allowed_hosts: Vec<String>,
    #[serde(default, deserialize_with = "value::origins")]
    pub(crate) allowed_origins: Vec<url::Origin>,
    pub(crate) tls: Option<Tls>,
    #[serde(default)]
    pub(crate) admin: Admin,
    #[serde(default)]
    pub(crate) operators: Vec<Operator>,
    pub(crate) telemetry: Option<Telemetry>,
    /// The shared store. Without one, the gateway uses its embedded store.
    #[serde(default, deserialize_with = "store::optional")]
    pub(crate) store: Option<Store>,
    #[serde(default)]
    pub(crate) lease: Lease,
    #[serde(default, deserialize_with = "issuer::all")]
    pub(crate) issuers: Vec<Issuer>,
    #[serde(default)]
    pub(crate) policy: Policy,
    #[serde(default)]
    pub(crate) content: Content,
    #[serde(default)]
    pub(crate) approvals: Approvals,
    #[serde(default)]
    pub(crate) quarantine: Quarantine,
    #[serde(default)]
    pub(crate) receipts: Receipts,
    #[serde(default)]
    pub(crate) limits: Limits,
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tls {
    pub(crate) cert: PathBuf,
    pub(crate) key: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Admin {
    #[serde(deserialize_with = "value::optional_address")]
    pub(crate) listen: Option<SocketAddr>,
    #[serde(deserialize_with = "secret")]
    pub(crate) token: Option<String>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Lease {
    #[serde(deserialize_with = "value::duration")]
    pub(crate) duration: Duration,
    #[serde(deserialize_with = "value::duration")]
    pub(crate) retry_budget: Duration,
    #[serde(deserialize_with = "value::duration")]
    pub(crate) max_unattended: Duration,
    /// How long running work outlasts rechecks that fail.
    #[serde(deserialize_with = "value::duration")]
    pub(crate) grace: Duration,
    #[serde(deserialize_with = "value::optional_count::<_, MILLION>")]
    rechecks_per_second: Option<usize>,
    #[serde(deserialize_with = "bind")]
    pub(crate) bind: Bind,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Receipts {
    #[serde(deserialize_with = "value::word")]
    pub(crate) sync: Sync,
    #[serde(deserialize_with = "value::duration")]
    pub(crate) retention: Duration,
    /// After this, a segment's key goes, and with it every name. By default the key lasts as long as
    /// the segment.
    #[serde(deserialize_with = "value::optional_duration")]
    pub(crate) question_retention: Option<Duration>,
    #[serde(deserialize_with = "value::size")]
    pub(crate) max_size: u64,
    #[serde(deserialize_with = "value::word")]
    pub(crate) when_full: WhenFull,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Sync {
    Second,
    Always,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WhenFull {
    Refuse,
    DropOldest,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Limits {
    #[serde(deserialize_with = "value::message_size")]
    pub(crate) request_size: usize,
    #[serde(deserialize_with = "value::message_size")]
    pub(crate) message_size: usize,
    /// Parsing recurses, so this has a ceiling that fits the stack.
    #[serde(deserialize_with = "value::count::<_, 512>")]
    pub(crate) nesting: usize,
    #[serde(deserialize_with = "value::duration")]
    pub(crate) header_time: Duration,
    #[serde(deserialize_with = "value::duration")]
    pub(crate) body_time: Duration,
    #[serde(deserialize_with = "value::count::<_, MILLION>")]
    pub(crate) connections: usize,
    #[serde(deserialize_with = "value::count::<_, MILLION>")]
    pub(crate) connections_per_caller: usize,
    #[serde(deserialize_with = "value::count::<_, MILLION>")]
    pub(crate) streams_per_caller: usize,
    #[serde(deserialize_with = "value::count::<_, MILLION>")]
    pub(crate) tasks_per_caller: usize,
    #[serde(deserialize_with = "value::duration")]
    pub(crate) task_ttl: Duration,
    #[serde(deserialize_with = "value::duration")]
    pub(crate) session_time: Duration,
    #[serde(deserialize_with = "value::duration")]
    pub(crate) drain_time: Duration,
    pub(crate) tenant: Share,
    pub(crate) principal: Share,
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
            state_dir: state::home::current(),
            secret: None,
            old_secrets: Vec::new(),
            next_secret: None,
            trust_old_secrets: None,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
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
            limits: Limits::default(),
            upstreams,
            written: serde_json::Value::Null,
            outline: Outline::default(),
            files: Vec::new(),
            others: Vec::new(),
        }
    }

    /// A key that a reload cannot change, and that `next` has changed.
    pub(crate) fn takes_restart(&self, next: &Self) -> Option<String> {
        const RELOADED: [&str; 10] = [
            "operators",
            "content",
            "approvals",
            "allowed_hosts",
            "allowed_origins",
            "tls",
            "issuers",
            "policy",
            "upstreams",
            "limits",
        ];
        let changed = |table: &str, reloaded: &[&str]| {
            let [old, new] = [self, next].map(|settings| settings.written.pointer(table));
            let mut keys =
                old.into_iter().chain(new).filter_map(|t| t.as_object()).flat_map(|t| t.keys());
            let differs = |key| old.and_then(|t| t.get(key)) != new.and_then(|t| t.get(key));
            keys.find(|key| !reloaded.contains(&key.as_str()) && differs(*key)).cloned()
        };
        let limit =
            || changed("/limits", &["tenant", "principal"]).map(|key| format!("limits.{key}"));
        let tls = (self.tls.is_some() != next.tls.is_some()).then(|| "tls".to_owned());
        changed("", &RELOADED).or_else(limit).or(tls)
    }

    /// What holds callers back here, and is gone from `next` as it would be from half a file.
    pub(crate) fn is_dropped_by(&self, next: &Self) -> Option<String> {
        let lacks =
            |at: &str| self.written.pointer(at).is_some() && next.written.pointer(at).is_none();
        let policy =
            ["dir", "authzen", "entities"].into_iter().find(|key| lacks(&format!("/policy/{key}")));
        let tables = next.upstreams.iter().find(|(name, now)| {
            let had_tables = |was: &Upstream| was.tools.rules().next().is_some();
            self.upstreams.get(*name).is_some_and(had_tables) && !had_tables(now)
        });
        let policy = policy.map(|key| format!("`{key}` under [policy]"));
        policy.or_else(|| Some(format!("every tool table of upstreams.{}", tables?.0)))
    }

    /// Whether the upstream `name` leads where it does in `other`.
    pub(crate) fn has_same_server(&self, other: &Self, name: &str) -> bool {
        ["url", "command", "cwd", "tenants"].iter().all(|key| {
            let [own, theirs] =
                [self, other].map(|all| all.written.pointer(&format!("/upstreams/{name}/{key}")));
            own == theirs
        })
    }

    pub(crate) fn has_same_issuers(&self, other: &Self) -> bool {
        self.written.get("issuers") == other.written.get("issuers")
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

impl Default for Receipts {
    fn default() -> Self {
        Self {
            sync: Sync::Always,
            retention: 90 * DAY,
            question_retention: None,
            max_size: 10 << 30,
            when_full: WhenFull::Refuse,
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_size: 16 << 20,
            message_size: 64 << 20,
            nesting: 256,
            header_time: Duration::from_secs(30),
            body_time: Duration::from_secs(60),
            connections: 16_384,
            connections_per_caller: 256,
            streams_per_caller: 256,
            tasks_per_caller: 10_000,
            task_ttl: 30 * DAY,
            session_time: 7 * DAY,
            drain_time: Duration::from_secs(20),
            tenant: Share::default(),
            principal: Share::default(),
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
    #[derive(PartialEq, Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Part {
        Principal,
        Tenant,
        Agent,
        Purpose,
        Session,
        Connection,
    }
    let parts = Vec::<value::Word<Part>>::deserialize(from)?;
    let has = |wanted: Part| parts.iter().any(|part| part.0 == wanted);
    if ![Part::Principal, Part::Tenant, Part::Agent, Part::Purpose].into_iter().all(has) {
        return Err(D::Error::custom(
            r#"`bind` must keep "principal", "tenant", "agent" and "purpose""#,
        ));
    }
    Ok(Bind { session: has(Part::Session), connection: has(Part::Connection) })
}
