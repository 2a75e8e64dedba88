//! Where one caller's messages go: its tenant's destination, with its names filled in.

use std::{
    collections::BTreeMap,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use ::http::{HeaderMap, HeaderValue, header::COOKIE};
use dashmap::DashMap;
use moka::{policy::EvictionPolicy, sync::Cache};
use serde_json::json;
use url::Url;

use super::{
    Catalog, Credential, Vault,
    credentials::{AuthClients, Jar},
    http, stdio,
};
use crate::{
    client::{self, Connector, Trust},
    config::{
        self, Auth, FileError, Limits, OwnFiles, Program, Proxy, Settings, Slot, Template,
        Transport, spellings,
    },
    lease::Identity,
    secret::Digest,
};

/// A destination that is dropped is made again, and forgets only which tools were listed.
const MAX_DESTINATIONS: u64 = 20_000;
const IDLE_TIME: Duration = Duration::from_secs(24 * 3600);
/// The most hosts of one upstream that are pinged.
const MAX_PINGED: usize = 32;

pub(crate) struct Destination {
    /// This is `None` if every caller has the same destination.
    pub(crate) id: Option<Digest>,
    pub(crate) catalog: Catalog,
    pub(crate) roots: Roots,
    /// This is `None` if no other caller's names can lead here.
    pub(crate) claim: Option<Claim>,
    pub(super) link: Link,
    /// The tenant of the callers for whom it was made.
    tenant: Option<String>,
}

/// Two callers' names may lead to one destination, so the first to use it is put on record.
pub(crate) struct Claim {
    /// Nothing tells the server the tenant, so it serves only one.
    pub(crate) on_tenant: bool,
    /// The principal may have a namesake at another issuer.
    pub(crate) on_principal: bool,
    /// The names lead to files, where `Acme` is `acme`.
    pub(crate) on_spelling: bool,
    /// The record has been found to name this destination's user.
    pub(crate) is_granted: AtomicBool,
}

pub(super) enum Link {
    Http(Arc<http::Server>),
    Stdio(Arc<stdio::Launch>),
}

/// The folders that a server is told to work in, as URIs.
#[derive(Clone, PartialEq)]
pub(crate) struct Roots(Vec<Url>);

pub(super) struct Destinations {
    name: Arc<str>,
    folder: PathBuf,
    working_folder: PathBuf,
    /// It is a program, on a file system that ignores letter case.
    ignores_case: bool,
    issuer: Option<String>,
    is_public: bool,
    mixes_tenants: bool,
    not_folders: Vec<String>,
    /// What its program must not be given, if it has no sandbox.
    own_files: Option<Arc<OwnFiles>>,
    /// What its sandbox must not hold, if it has one.
    hidden: Option<Vec<PathBuf>>,
    others_files: Vec<PathBuf>,
    shape: stdio::Shape,
    limits: Limits,
    vault: Arc<Vault>,
    tenants: BTreeMap<String, Source>,
    /// The source for every caller, if no tenant is listed.
    any: Option<Source>,
    shared: Option<Arc<Destination>>,
    known: Cache<Digest, Arc<Destination>>,
    /// Destinations from before a reload, until each is made again.
    earlier: DashMap<Digest, Arc<Destination>>,
}

struct Source {
    destination: config::Destination,
    by_tenant: bool,
    by_user: bool,
    pool: Option<Arc<http::Pool>>,
    auth_clients: Option<AuthClients>,
}

impl Destinations {
    pub(super) fn new(
        name: &Arc<str>,
        upstream: &config::Upstream,
        settings: &Settings,
        own_files: &Arc<OwnFiles>,
        vault: &Arc<Vault>,
        shape: stdio::Shape,
    ) -> Result<Self, FileError> {
        let known = Cache::builder().max_capacity(MAX_DESTINATIONS).time_to_idle(IDLE_TIME);
        let mut destinations = Self {
            name: name.clone(),
            folder: upstream.folder.clone(),
            working_folder: upstream.working_folder().to_owned(),
            ignores_case: upstream.processes.is_some() && ignores_case(upstream.working_folder()),
            issuer: upstream.issuer.clone(),
            is_public: upstream.public,
            mixes_tenants: config::mixes_tenants(upstream),
            not_folders: upstream.not_folders.clone(),
            own_files: (upstream.processes.is_some() && !upstream.has_sandbox())
                .then(|| own_files.clone()),
            hidden: upstream.has_sandbox().then(|| config::own_files(settings)),
            others_files: settings.others.clone(),
            shape,
            limits: settings.limits,
            vault: vault.clone(),
            tenants: BTreeMap::new(),
            any: None,
            shared: None,
            earlier: DashMap::new(),
            known: known.eviction_policy(EvictionPolicy::lru()).build(),
        };
        let proxy = upstream.proxy.clone().unwrap_or_else(|| settings.proxy());
        for (tenant, destination) in &upstream.destinations {
            let source = Source::new(destination, tenant.is_some(), &proxy)?;
            match tenant {
                Some(tenant) => _ = destinations.tenants.insert(tenant.clone(), source),
                None => destinations.any = Some(source),
            }
        }
        let shared = destinations.any.as_ref().filter(|source| !source.by_tenant);
        destinations.shared =
            shared.and_then(|source| destinations.make(source, None, &Identity::default()));
        Ok(destinations)
    }

    /// Clients do not list tools again after a reload.
    pub(super) fn inherit_catalogs(&self, earlier: &Self) {
        if let Some((own, was)) = self.shared.as_ref().zip(earlier.shared.as_ref()) {
            own.catalog.inherit(&was.catalog);
        }
        let unused = earlier
            .earlier
            .iter()
            .map(|destination| (*destination.key(), destination.value().clone()));
        let known = earlier.known.iter().map(|(id, destination)| (*id, destination));
        known
            .chain(unused)
            .take(MAX_DESTINATIONS as usize)
            .for_each(|(id, destination)| _ = self.earlier.insert(id, destination));
    }

    /// Forgets what the servers have said of themselves, since they may have been upgraded.
    pub(super) fn forget_servers(&self) {
        self.earlier.clear();
        for destination in self.shared.iter().cloned().chain(self.known.iter().map(|own| own.1)) {
            destination.catalog.forget_tools();
            if let Link::Stdio(launch) = &destination.link {
                launch.probe.reset();
            }
        }
    }

    /// `None` if the upstream does not serve this caller.
    pub(super) fn of(&self, caller: &Identity) -> Option<Arc<Destination>> {
        // Whoever only lists its tools for `check` has no issuer.
        if !caller.issuer.is_empty()
            && self.issuer.as_ref().is_some_and(|own| *own != caller.issuer)
        {
            return None;
        }
        if self.shared.is_some() {
            return self.shared.clone();
        }
        let source = self.any.as_ref().or_else(|| self.tenants.get(caller.tenant.as_ref()?))?;
        let user = source.by_user.then_some([&caller.issuer, &caller.principal]);
        let id = Digest::unkeyed(&json!([caller.tenant, user]));
        self.known.optionally_get_with(id, || self.make(source, Some(id), caller))
    }

    pub(super) fn is_shared(&self) -> bool {
        self.shared.is_some()
    }

    /// The destinations that `tenant`, or with `None` anyone, has used.
    pub(super) fn used(&self, tenant: Option<&String>) -> Vec<Arc<Destination>> {
        let known = self.known.iter().map(|(_, destination)| destination);
        let own = known.filter(|own| tenant.is_none() || own.tenant.as_ref() == tenant);
        self.shared.iter().cloned().chain(own).collect()
    }

    /// One HTTP server on each host that `tenant`, or with `None` anyone, has used.
    pub(super) fn servers(&self, tenant: Option<&String>) -> Vec<Arc<http::Server>> {
        let mut used = self.used(tenant);
        // The same one stands for its host each time, since it remembers when an outage began.
        used.sort_by_key(|own| own.id.map(|id| id.0));
        let by_host = BTreeMap::from_iter(used.iter().filter_map(|own| match &own.link {
            Link::Http(server) => Some((server.host(), server.clone())),
            Link::Stdio(_) => None,
        }));
        by_host.into_values().take(MAX_PINGED).collect()
    }

    /// Tries each sandbox, with the folders that every caller has. This blocks.
    pub(super) fn try_sandbox(&self) -> std::io::Result<()> {
        let Some(hidden) = &self.hidden else { return Ok(()) };
        let sources = self.any.iter().chain(self.tenants.values());
        for mut program in sources.filter_map(|source| source.destination.program().cloned()) {
            let fill = |template: &Template| template.fill(&Identity::default());
            program.readable.retain(|folder| fill(folder).is_some());
            program.writable.retain(|folder| fill(folder).is_some());
            self.sandbox(&program, hidden, fill).unwrap_or_default().try_out()?;
        }
        Ok(())
    }

    fn sandbox(
        &self,
        program: &Program,
        hidden: &[PathBuf],
        fill: impl Fn(&Template) -> Option<String>,
    ) -> Option<stdio::Sandbox> {
        let path = |template| Some(crate::target::tidy(&self.folder.join(fill(template)?)));
        let readable: Vec<_> = program.readable.iter().map(path).collect::<Option<_>>()?;
        let writable: Vec<_> = program.writable.iter().map(path).collect::<Option<_>>()?;
        // Only those in its folders, or a gateway that comes or goes would change every launch.
        let mounts: Vec<_> =
            readable.iter().chain(&writable).flat_map(|own| spellings(own)).collect();
        let is_near = |file: PathBuf| {
            mounts.iter().any(|own| file.starts_with(own) || own.starts_with(&file))
        };
        let others = self.others_files.iter().filter(|file| spellings(file).any(is_near));
        let hidden = hidden.iter().chain(others).cloned().collect();
        Some(stdio::Sandbox { readable, writable, hidden })
    }

    /// A program's roots, and the paths among its arguments that have the caller's name.
    fn expected(
        &self,
        command: &[Template],
        roots: &[Template],
        caller: &Identity,
    ) -> Vec<(PathBuf, String)> {
        let is_path = |word: &&Template| {
            let text = word.to_string();
            (word.has(Slot::Tenant) || word.has(Slot::Principal))
                && text.contains('/')
                && !text.contains([':', '='])
        };
        let words = command.iter().filter(is_path).map(|word| (&self.working_folder, word));
        let all = words.chain(roots.iter().map(|root| (&self.folder, root)));
        all.filter_map(|(start, own)| Some((start.join(own.fill(caller)?), own.to_string())))
            .collect()
    }

    fn make(
        &self,
        source: &Source,
        id: Option<Digest>,
        caller: &Identity,
    ) -> Option<Arc<Destination>> {
        let fill = |template: &Template| template.fill(caller);
        let root = |path| Url::from_file_path(self.folder.join(fill(path)?)).ok();
        let roots = Roots(source.destination.roots.iter().map(root).collect::<Option<_>>()?);
        let link = match &source.destination.transport {
            Transport::Http(web) => {
                let url = Url::parse(&fill(&web.url)?).ok()?;
                let headers = web.headers.iter().map(|(name, text)| {
                    let mut value = HeaderValue::try_from(fill(text)?).ok()?;
                    value.set_sensitive(true);
                    Some((name.clone(), value))
                });
                let (headers, pool): (HeaderMap, _) =
                    (headers.collect::<Option<_>>()?, source.pool.clone()?);
                let credential =
                    web.auth.as_ref().zip(source.auth_clients.as_ref()).map(|(auth, clients)| {
                        Credential::new(
                            &self.name,
                            id,
                            &url,
                            headers.clone(),
                            auth,
                            clients,
                            &self.vault,
                        )
                    });
                let cookies = http::Cookies {
                    jars: self.vault.jars.clone(),
                    upstream: self.name.clone(),
                    server: url.as_str().parse().ok()?,
                    are_stored: !self.is_public,
                    configured: Jar::of_header(headers.get(COOKIE)),
                };
                let server =
                    http::Server::new(&url, headers, credential, pool, cookies, self.limits);
                Link::Http(Arc::new(server?))
            }
            Transport::Stdio(program @ Program { command, env, .. }) => {
                let sandbox = match &self.hidden {
                    Some(hidden) => Some(self.sandbox(program, hidden, fill)?),
                    None => None,
                };
                let env = env.iter().map(|(name, text)| Some((name.clone(), fill(text)?)));
                let launch = stdio::Launch {
                    name: fill(command.first()?)?,
                    arguments: command.iter().skip(1).map(fill).collect::<Option<_>>()?,
                    env: env.collect::<Option<_>>()?,
                    folder: self.working_folder.clone(),
                    own_files: self.own_files.clone(),
                    roots: roots.clone(),
                    sandbox,
                    shape: self.shape,
                    not_folders: self.not_folders.clone(),
                    expected: self.expected(command, &source.destination.roots, caller),
                    seen: Default::default(),
                    has_moved: false.into(),
                    probe: Default::default(),
                };
                Link::Stdio(Arc::new(launch.resolved()))
            }
        };
        let catalog = Catalog::default();
        if let Some((_, earlier)) = id.and_then(|id| self.earlier.remove(&id)) {
            catalog.inherit(&earlier.catalog);
        }
        let on_principal = source.destination.trusts_names();
        let on_spelling = self.ignores_case && source.by_tenant;
        let claim = (on_principal || on_spelling).then(|| Claim {
            on_tenant: self.mixes_tenants,
            on_principal,
            on_spelling,
            is_granted: false.into(),
        });
        Some(Arc::new(Destination {
            id,
            catalog,
            roots,
            claim,
            link,
            tenant: caller.tenant.clone(),
        }))
    }
}

impl Source {
    fn new(
        destination: &config::Destination,
        listed: bool,
        proxy: &Proxy,
    ) -> Result<Self, FileError> {
        // A server that knows its users may list other tools, and count ids anew, for each.
        let by_user =
            destination.has(Slot::Principal) || destination.auth().is_some_and(Auth::is_personal);
        let (mut pool, mut auth_clients) = (None, None);
        if let Some(web) = destination.web() {
            let trust = Trust::of(&web.tls, web.url.is_https());
            pool = Some(http::Pool::new(Connector::new(trust, &web.tls, proxy)?));
            if web.auth.is_some() {
                let client = |trust| client::client(trust, &web.tls, proxy);
                auth_clients =
                    Some(AuthClients { issuer: client(Trust::SystemToo)?, server: client(trust)? });
            }
        }
        let by_tenant = listed || by_user || destination.has(Slot::Tenant);
        let destination = destination.clone();
        Ok(Self { destination, by_tenant, by_user, pool, auth_clients })
    }
}

impl Destination {
    pub(crate) fn is_claimed(&self) -> bool {
        self.claim.as_ref().is_none_or(|claim| claim.is_granted.load(Relaxed))
    }

    pub(crate) fn credential(&self) -> Option<&Arc<Credential>> {
        match &self.link {
            Link::Http(server) => server.credential.as_ref(),
            Link::Stdio(_) => None,
        }
    }
}

impl Roots {
    pub(crate) const METHOD: &str = "roots/list";

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn paths(&self) -> Vec<PathBuf> {
        self.0.iter().flat_map(Url::to_file_path).collect()
    }

    /// The result of `roots/list`.
    pub(crate) fn result(&self) -> serde_json::Value {
        let roots: Vec<_> = self.0.iter().map(|uri| json!({ "uri": uri.as_str() })).collect();
        json!({ "roots": roots })
    }

    /// `id` is the request's, as JSON text.
    pub(super) fn answer(&self, id: &str) -> String {
        format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{}}}"#, self.result())
    }
}

/// Whether the last name with a letter in `folder`'s path also opens in the other case.
fn ignores_case(folder: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|own| (own.dev(), own.ino()));
    let answer = folder.ancestors().find_map(|path| {
        let name = path.file_name()?;
        let cases = [name.to_ascii_uppercase(), name.to_ascii_lowercase()];
        let other = cases.into_iter().find(|other| other != name)?;
        Some(Some(identity(path)?) == identity(&path.with_file_name(other)))
    });
    answer.unwrap_or(false)
}
