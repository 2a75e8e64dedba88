//! `[upstreams.NAME]`: one server, and how to reach or start it.

mod table;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use http::HeaderName;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use self::table::Table;
use super::{
    Auth, Destination, Processes, Proxy, Screening, ToolRule, Transport, tenancy, tool::Tools,
};
use crate::mcp::Method;

/// Names the store of the reference memory server.
pub(crate) const MEMORY_FILE: &str = "MEMORY_FILE_PATH";

pub(super) const NO_UPSTREAM: &str =
    "add a table such as `[upstreams.docs]`, with `url` or `command`";

/// One MCP server.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "Table")]
#[schemars(with = "Table")]
pub(crate) struct Upstream {
    /// One for each listed tenant, or one under `None` for every caller.
    pub(crate) destinations: BTreeMap<Option<String>, Destination>,
    /// The settings of its processes. An HTTP server has none.
    pub(crate) processes: Option<Processes>,
    /// The config file's. Roots are relative to it.
    pub(crate) folder: PathBuf,
    cwd: Option<PathBuf>,
    /// It replaces the gateway's.
    pub(crate) proxy: Option<Proxy>,
    pub(crate) pass_headers: Vec<HeaderName>,
    /// The only one whose callers it serves.
    pub(crate) issuer: Option<String>,
    /// The server sets a `{principal}` in the tenant that any other value names.
    pub(super) keeps_tenants_apart: bool,
    /// Variables, flags and arguments whose values only look like folders.
    pub(crate) not_folders: Vec<String>,
    pub(crate) public: bool,
    pub(crate) mode: Mode,
    pub(crate) trust_annotations: bool,
    /// How long a call may go without any message from the server.
    pub(crate) timeout: Duration,
    pub(crate) tools: Tools,
    pub(crate) prompts: Tools,
    /// JSON-RPC methods that are not MCP's.
    pub(crate) methods: Tools,
    /// Some table has `issues` or `takes`.
    pub(crate) binds_handles: bool,
    /// Some table has `rate` or `concurrency`.
    pub(crate) limits_tools: bool,
    /// Some table has arguments that the gateway rewrites.
    pub(crate) rewrites: bool,
    /// The screening of messages that belong to no tool.
    screening: Screening,
    /// The screening of messages that may belong to any tool.
    pub(crate) strictest: Screening,
    /// Some table has `result`, `optional` or `arguments`.
    pub(crate) shapes: bool,
    pub(crate) permits: bool,
    /// The upstreams at which its permits are credentials.
    pub(crate) nested: Vec<String>,
    /// Some upstream names it in `nested`.
    pub(crate) takes_permits: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    /// Refuse what policy does not allow.
    #[default]
    Enforce,
    /// Record what policy would refuse, and let it pass.
    Observe,
}

/// A name that needs no escaping in a path, a header or a receipt.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
struct Name(String);

impl Upstream {
    /// The tables of its tools, its prompts and its plain methods.
    pub(crate) fn rules(&self) -> impl Iterator<Item = (&String, &ToolRule)> {
        self.tools.rules().chain(self.prompts.rules()).chain(self.methods.rules())
    }

    pub(crate) fn screening(&self, rule: Option<&ToolRule>) -> Screening {
        let Some(rule) = rule else { return self.screening };
        Screening {
            secrets: rule.secrets.unwrap_or(self.screening.secrets),
            redact: rule.redact.unwrap_or(self.screening.redact),
            classify: rule.classify.unwrap_or(self.screening.classify),
        }
    }

    /// Whether it has a destination for `tenant`, or with `None` for anyone.
    pub(crate) fn may_serve(&self, tenant: Option<&String>) -> bool {
        tenant.is_none()
            || self.destinations.keys().any(|own| own.is_none() || own.as_ref() == tenant)
    }

    pub(crate) fn is_observed(&self) -> bool {
        self.mode == Mode::Observe
    }

    pub(crate) fn mode_name(&self) -> &'static str {
        match self.mode {
            _ if self.public => "public",
            Mode::Enforce => "enforce",
            Mode::Observe => "observe",
        }
    }

    pub(crate) fn has_sandbox(&self) -> bool {
        self.processes.as_ref().is_some_and(|processes| processes.sandbox)
    }

    /// Returns the folder in which its program runs.
    pub(crate) fn working_folder(&self) -> &Path {
        self.cwd.as_deref().unwrap_or(&self.folder)
    }

    pub(super) fn rebase(&mut self, folder: &Path) {
        self.cwd.iter_mut().for_each(|cwd| *cwd = folder.join(&cwd));
        self.folder = folder.to_owned();
        for destination in self.destinations.values_mut() {
            if let Transport::Http(web) = &mut destination.transport {
                web.tls.paths().for_each(|path| *path = folder.join(&path));
            }
        }
    }

    fn check(&self) -> Result<(), String> {
        if let Some((name, _)) = self.methods.rules().find(|(name, _)| Method::is_mcp(name)) {
            return Err(format!("`{name}` is one of MCP's own methods; remove it from `methods`"));
        }
        let personal =
            self.destinations.values().filter_map(Destination::auth).any(Auth::is_personal);
        if self.public && (self.binds_handles || personal) {
            return Err("a public upstream keeps no records and may not know its caller, so it \
                        takes no `issues`, `takes` or personal `auth`; remove `public`"
                .into());
        }
        let mut resolved = self.rules().flat_map(|r| &r.1.resources).flat_map(|r| &r.resolve);
        if resolved.any(|own| own.deep && !own.local.unwrap_or(self.processes.is_some())) {
            return Err(
                "`deep` looks at the gateway's own files, so it needs `local = true`".into()
            );
        }
        for (tables, is_tool) in [(&self.tools, true), (&self.methods, false)] {
            for (name, rule) in tables.rules() {
                rule.check(self, is_tool).map_err(|problem| format!("in `{name}`, {problem}"))?;
            }
        }
        for (name, rule) in self.prompts.rules() {
            let fits = rule.check_for_prompt().and_then(|()| rule.check(self, true));
            fits.map_err(|problem| format!("in the prompt `{name}`, {problem}"))?;
        }
        if self.processes.is_some() && (self.proxy.is_some() || !self.pass_headers.is_empty()) {
            return Err(
                "`proxy` and `pass_headers` go with `url`; give a program its settings in `env`"
                    .into(),
            );
        }
        if let Some(name) = self
            .pass_headers
            .iter()
            .find(|name| self.destinations.values().any(|own| own.sets(name)))
        {
            return Err(format!(
                "`{name}` is also set by `headers` or `auth`; remove it from `pass_headers`"
            ));
        }
        if self.public && self.is_observed() {
            return Err(
                "a public upstream has no policy to observe; remove `public`, or `mode`".into()
            );
        }
        if self.public && self.issuer.is_some() {
            return Err("a public upstream serves anyone; remove `public`, or `issuer`".into());
        }
        if self.public && self.permits {
            return Err("a public upstream has no fences; remove `public`, or `permits`".into());
        }
        if !self.permits && !self.nested.is_empty() {
            return Err("`nested` needs `permits = true`".into());
        }
        let mut programs = self.destinations.values().filter_map(Destination::program);
        if !self.has_sandbox() && programs.any(|own| own.readable.len() + own.writable.len() > 0) {
            return Err("`readable` and `writable` need `sandbox = true`".into());
        }
        tenancy::check_tenants(self)?;
        self.processes.iter().try_for_each(|processes| processes.check(self.public))?;
        let issued: Vec<_> = self.rules().flat_map(|r| &r.1.issues).map(|i| &i.kind).collect();
        match self.rules().flat_map(|r| &r.1.takes).find(|taken| !issued.contains(&&taken.kind)) {
            Some(taken) => Err(format!(
                "no tool has the kind `{}` under `issues`; add it to one, or correct the kind",
                taken.kind.0
            )),
            None => Ok(()),
        }
    }
}

impl TryFrom<String> for Name {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        match name.len() {
            1..=64 if name.bytes().all(allowed) && !name.starts_with('.') => Ok(Self(name)),
            _ => Err(
                "name an upstream with up to 64 of the characters A-Z, a-z, 0-9, `-`, `_` and `.`",
            ),
        }
    }
}

pub(super) fn all<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<BTreeMap<String, Upstream>, D::Error> {
    let upstreams = BTreeMap::<Name, Upstream>::deserialize(from)?;
    if upstreams.is_empty() {
        return Err(D::Error::custom(NO_UPSTREAM));
    }
    // All tools share one policy schema.
    let mut types = BTreeMap::new();
    for (tool, rule) in upstreams.values().flat_map(Upstream::rules) {
        for (name, fact) in &rule.facts {
            let (first, kind) = *types.entry(&name.0).or_insert((tool, fact.kind));
            if kind != fact.kind {
                return Err(D::Error::custom(format!(
                    "the fact `{}` has one type in the tool `{first}` and another in `{tool}`; \
                     rename one of them",
                    name.0
                )));
            }
        }
    }
    let mut upstreams: BTreeMap<_, _> = upstreams.into_iter().map(|(n, u)| (n.0, u)).collect();
    for name in upstreams.values().flat_map(|upstream| upstream.nested.clone()).collect::<Vec<_>>()
    {
        let target = upstreams.get_mut(&name).filter(|target| !target.public).ok_or_else(|| {
            D::Error::custom(format!(
                "`nested` names `{name}`; name an upstream that exists and is not public"
            ))
        });
        target?.takes_permits = true;
    }
    Ok(upstreams)
}
