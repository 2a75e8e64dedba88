//! What each credential may do.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use schemars::JsonSchema;
use serde::Serialize;
use wildmatch::WildMatch;

use super::{
    Credential, Person, TooLong,
    grounds::Grounds,
    judge::{Judge, Plan, Readings},
    operations::{Action, Catalogs, Kind, Operation, Wanted, named_in},
    sites::{Reader, SiteName, is_personal, site_name},
};
use crate::{
    lease::{Identity, Resource},
    policy::{Analysis, Level, Range, Rule, Trait, Unknown},
    upstream::{Upstream, Upstreams},
};

/// So many of the tools that share a row, or that a gap is about, are named.
const MAX_NAMED: usize = 10;

/// What a call gets. With `depends`, some calls get more than others.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "AccessVerdict")]
pub(crate) enum Verdict {
    Allow,
    Approval,
    Depends,
    Deny,
}

/// Something that a credential may do.
#[derive(Clone, Serialize, JsonSchema)]
pub(crate) struct Grant {
    /// The upstream's name.
    upstream: Arc<str>,
    kind: Kind,
    /// The name of the tool, the prompt or the method. It is null for the other kinds, and with
    /// `by=principal`.
    tool: Option<Arc<str>>,
    /// `tool` is a table's pattern. It stands for the matching tools that neither a table nor a rule names.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_pattern: bool,
    /// The tools that match the row's pattern, and are denied.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    except: BTreeSet<Arc<str>>,
    /// With `by=principal`: the first ten of the tools that share this row.
    #[serde(skip_serializing_if = "Option::is_none")]
    tools: Option<BTreeSet<Arc<str>>>,
    /// With `by=principal`: how many tools share this row.
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_count: Option<usize>,
    action: Action,
    /// It is never `deny`, since what is denied has no row.
    verdict: Verdict,
    /// What a verdict of `depends`, or such a `would_be`, depends on.
    depends_on: BTreeSet<Unknown>,
    /// In a question about one person: the resources that a call may name, if only some are. A
    /// folder stands for what is in it, and `*` for any text.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    resources: Vec<String>,
    /// The resources that are denied, though `resources` covers them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    except_resources: Vec<String>,
    /// Policy refuses to connect and to list here. The call still passes in a session that is open,
    /// and from a client that needs none.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    cannot_connect: bool,
    /// The rules behind the verdict, as keys of the answer's `rules`.
    rules: BTreeSet<Arc<str>>,
    /// The upstream's mode: `enforce`, `observe` or `public`.
    mode: &'static str,
    /// In observe mode: the verdict if policy were enforced, unless that is `allow`.
    #[serde(skip_serializing_if = "Option::is_none")]
    would_be: Option<Verdict>,
}

/// Answers one question, for one credential after the other.
pub(crate) struct Reviewer<'a> {
    judge: Judge<'a>,
    grounds: Grounds<'a>,
    resource: Option<&'a Resource>,
    /// A credential's grants that differ only in their tool are merged.
    pub(crate) merges: bool,
    pub(crate) has_engine: bool,
    servers: Vec<Server<'a>>,
    known: HashMap<Profile<'a>, Arc<[Grant]>>,
    /// The resource that was asked about, in each form in which policy sees it.
    pub(crate) resolved: BTreeSet<String>,
}

struct Server<'a> {
    upstream: &'a Upstream,
    is_personal: bool,
    connecting: Rc<Plan>,
    operations: Vec<Operation<'a>>,
    /// The tools that name no resource, and so may touch the one that was asked about.
    blind: BTreeSet<Arc<str>>,
    /// A site whose callers the upstream does not serve has `None`.
    sites: HashMap<SiteName<'a>, Option<Rc<Site<'a>>>>,
    by_readings: HashMap<String, Rc<Site<'a>>>,
}

/// The operations that one plan decides, for each plan.
type Site<'a> = Vec<(Rc<Plan>, Vec<Operation<'a>>)>;

/// Credentials with the same traits, scopes, sites and kind have the same grants.
type Profile<'a> = (Vec<Trait>, &'a [String], Vec<Option<*const Site<'a>>>, bool);

impl Verdict {
    pub(super) fn of(range: &Range) -> Self {
        match range.best {
            _ if range.is_open() => Self::Depends,
            Level::Allow => Self::Allow,
            Level::Approval => Self::Approval,
            Level::Deny => Self::Deny,
        }
    }
}

impl<'a> Reviewer<'a> {
    pub(crate) fn new(
        policy: &'a [&'a Analysis; 1],
        (upstreams, catalogs): (&'a Upstreams, &Catalogs),
        wanted: &'a Wanted,
        people: usize,
        deadline: Instant,
    ) -> Self {
        let (named, resource) = (named_in(policy), wanted.resource.as_ref());
        let mut judge = Judge::new(policy[0], policy, people, deadline);
        let server = |upstream: &'a Upstream| {
            let connecting = judge.plan(&Operation::of_kind(upstream, Kind::Upstream), None);
            let (mut operations, mut blind) =
                (Operation::all(upstream, catalogs, &named, wanted), BTreeSet::new());
            if let Some(Resource { class, .. }) = resource {
                let is_blind =
                    |own: &&Operation<'_>| own.kind == Kind::Tool && own.table.resources.is_empty();
                blind.extend(operations.iter().filter(is_blind).filter_map(|own| own.name.clone()));
                operations.retain(|own| own.touches(class));
            }
            let (is_personal, (sites, by_readings)) = (is_personal(upstream), Default::default());
            Server { upstream, is_personal, connecting, operations, blind, sites, by_readings }
        };
        let servers = wanted.upstreams(upstreams).map(server).collect();
        Self {
            judge,
            grounds: Grounds::new(policy[0]),
            resource,
            merges: false,
            has_engine: false,
            servers,
            known: HashMap::new(),
            resolved: BTreeSet::new(),
        }
    }

    /// This blocks.
    pub(crate) fn grants(&mut self, person: &'a Person) -> Result<Arc<[Grant]>, TooLong> {
        let (caller, mut servers) = (&person.identity, std::mem::take(&mut self.servers));
        let sites = Vec::from_iter(servers.iter_mut().map(|server| self.site(server, caller)));
        self.servers = servers;
        let (asker, is_unseen) =
            (self.judge.asker(caller), person.credential == Credential::Unseen);
        let places = sites.iter().map(|site| site.as_ref().map(Rc::as_ptr)).collect();
        let profile = (asker.traits.clone(), &*caller.scopes, places, is_unseen);
        if let Some(known) = self.known.get(&profile) {
            return Ok(known.clone());
        }

        let mut grants = BTreeMap::new();
        let upstreams =
            Vec::from_iter(self.servers.iter().map(|own| (own.upstream, own.connecting.clone())));
        for (site, (upstream, connecting)) in sites.iter().zip(upstreams) {
            let Some(site) = site else { continue };
            let is_enforced = !upstream.settings.public && !upstream.settings.is_observed();
            let cannot_connect =
                is_enforced && self.judge.range(&connecting, &asker)?.best == Level::Deny;
            let (mut granted, mut denied) = (Vec::new(), Vec::new());
            for (plan, operations) in &**site {
                let Some(first) = operations.first() else { continue };
                let has_scopes =
                    first.table.scopes.iter().all(|scope| caller.scopes.contains(scope));
                let range = match first.upstream.settings.public {
                    _ if !has_scopes && !is_unseen => None,
                    true => Some(Range::only(Level::Allow)),
                    false => Some(self.judge.range(plan, &asker)?),
                };
                match range.and_then(|range| self.grant(first, range, person)) {
                    Some(mut grant) => {
                        let asks_for_any = self.resource.is_none_or(|own| own.id.is_none());
                        if grant.depends_on.contains(&Unknown::Resource)
                            && asks_for_any
                            && !self.merges
                        {
                            (grant.resources, grant.except_resources) =
                                self.judge.resources(plan, &asker)?;
                        }
                        granted.push((Grant { cannot_connect, ..grant }, operations));
                    }
                    None => denied.push(operations.as_slice()),
                }
            }
            // A name that only policy has may be another tenant's, so it needs a row of its own only
            // where its pattern's would be wrong.
            let likeness = |grant: &Grant, own: &Operation<'_>| {
                (
                    std::ptr::from_ref(own.table),
                    own.kind,
                    grant.action,
                    grant.verdict,
                    grant.would_be,
                )
            };
            let all =
                granted.iter().flat_map(|(grant, all)| all.iter().map(move |own| (grant, own)));
            let patterns =
                all.filter(|(_, own)| own.is_pattern).map(|(grant, own)| likeness(grant, own));
            let patterns = HashSet::<_>::from_iter(patterns);
            for (grant, all) in granted {
                let is_shown = |own: &&Operation<'_>| {
                    !own.is_guess || !patterns.contains(&likeness(&grant, own))
                };
                let shown = Vec::from_iter(all.iter().filter(is_shown));
                if !shown.is_empty() {
                    self.add(&mut grants, grant, &shown, &denied);
                }
            }
        }
        let grants: Arc<[Grant]> = grants.into_values().collect();
        self.known.insert(profile, grants.clone());
        Ok(grants)
    }

    fn site(&mut self, server: &mut Server<'a>, caller: &'a Identity) -> Option<Rc<Site<'a>>> {
        let name = site_name(caller, server.is_personal);
        if let Some(known) = server.sites.get(&name) {
            return known.clone();
        }
        let site = server.upstream.destination(caller).map(|destination| {
            let readings = self.resource.and_then(|Resource { class, id, .. }| {
                let (id, destination, policy) =
                    (id.as_deref()?, &*destination, &self.judge.policy.exact);
                let mut reader =
                    Reader { id, class, destination, caller, policy, read: HashMap::new() };
                Some(Vec::from_iter(server.operations.iter().map(|own| reader.readings(own))))
            });
            let name = serde_json::json!(readings).to_string();
            let site = || self.plans(&server.operations, readings.as_deref()).into();
            server.by_readings.entry(name).or_insert_with(site).clone()
        });
        server.sites.insert(name, site.clone());
        site
    }

    fn plans(&mut self, operations: &[Operation<'a>], readings: Option<&[Readings]>) -> Site<'a> {
        let first =
            readings.into_iter().flatten().flatten().flatten().filter_map(|own| own.first());
        let named = first.filter_map(|own| Some(format!("{}:{}", own.class, own.id.as_ref()?)));
        self.resolved.extend(named);
        let mut plans = HashMap::new();
        for (at, operation) in operations.iter().enumerate() {
            let plan = self.judge.plan(operation, readings.and_then(|all| all.get(at)));
            if !plan.ways.is_empty() {
                let (_, alike) = plans.entry(Rc::as_ptr(&plan)).or_insert((plan, Vec::new()));
                alike.push(operation.clone());
            }
        }
        plans.into_values().collect()
    }

    /// Adds what decides besides Cedar to its `range`. Returns `None` if every call is refused.
    fn grant(
        &mut self,
        operation: &Operation<'_>,
        mut range: Range,
        person: &Person,
    ) -> Option<Grant> {
        let settings = &operation.upstream.settings;
        let (denial, asks_engine) = (Range::only(Level::Deny), self.has_engine && !settings.public);
        if asks_engine && person.identity.groups_unknown {
            range.narrow(&denial);
        }
        if range.best == Level::Deny && !settings.is_observed() {
            return None;
        }
        let others = [
            (Unknown::Engine, asks_engine),
            (Unknown::Annotations, operation.by_annotations),
            (Unknown::Token, person.credential == Credential::Unseen && !settings.public),
        ];
        for (unknown, _) in others.into_iter().filter(|(_, decides)| *decides) {
            range.worst = Level::Deny;
            range.unknowns.insert(unknown);
        }
        let enforced = Verdict::of(&range);
        let would_be =
            Some(enforced).filter(|own| settings.is_observed() && *own != Verdict::Allow);
        Some(Grant {
            upstream: operation.upstream.name.clone(),
            kind: operation.kind,
            tool: None,
            is_pattern: false,
            except: BTreeSet::new(),
            tools: None,
            tool_count: None,
            action: operation.action(),
            verdict: if would_be.is_some() { Verdict::Allow } else { enforced },
            rules: self.grounds.of(operation, &range, would_be.is_some()),
            depends_on: if range.is_open() { range.unknowns } else { BTreeSet::new() },
            resources: Vec::new(),
            except_resources: Vec::new(),
            cannot_connect: false,
            mode: settings.mode_name(),
            would_be,
        })
    }

    fn add(
        &self,
        grants: &mut BTreeMap<Place, Grant>,
        grant: Grant,
        operations: &[&Operation<'_>],
        denied: &[&[Operation<'_>]],
    ) {
        if !self.merges {
            for operation @ Operation { name, is_pattern, .. } in operations {
                let (tool, except) = (name.clone(), exceptions(operation, denied));
                let own = Grant { tool, is_pattern: *is_pattern, except, ..grant.clone() };
                grants.insert(own.place(), own);
            }
            return;
        }
        let (rules, depends_on) = (grant.rules.clone(), grant.depends_on.clone());
        let merged = grants.entry(grant.place()).or_insert(grant);
        merged.rules.extend(rules);
        merged.depends_on.extend(depends_on);
        merged.except.extend(operations.iter().flat_map(|own| exceptions(own, denied)));
        let names = operations.iter().filter_map(|own| own.name.as_ref());
        *merged.tool_count.get_or_insert(0) += names.clone().count();
        let tools = merged.tools.get_or_insert_default();
        tools.extend(names.take(MAX_NAMED).cloned());
        while tools.len() > MAX_NAMED {
            tools.pop_last();
        }
    }

    /// The upstreams that serve any of the credentials so far.
    fn used(&self) -> impl Iterator<Item = &Server<'a>> {
        self.servers.iter().filter(|own| !own.by_readings.is_empty())
    }

    /// Says why the credentials so far have no grant.
    pub(crate) fn why_none(&self) -> &'static str {
        if self.used().next().is_none() {
            "No upstream that was asked about serves these callers' tenant or issuer."
        } else if self.used().all(|own| own.operations.is_empty()) {
            "No tool has that name, action and class of resource, so the answer is the same for everyone."
        } else if self.used().flat_map(|own| own.by_readings.values()).all(|site| site.is_empty()) {
            "Every call that names this resource is refused before policy is asked: it is outside \
             the server's folders, or is one of the gateway's own files."
        } else {
            "Policy allows none of it, or the credentials lack the scopes that the tools need."
        }
    }

    /// One sentence for each thing that the grants so far do not show.
    pub(crate) fn gaps(&self) -> Vec<String> {
        let mut gaps = Vec::new();
        for Server { upstream, blind, operations, .. } in self.used() {
            let name = &upstream.name;
            if upstream.settings.public && !operations.is_empty() {
                gaps.push(format!(
                    "The upstream {name} is public, so anyone can use it without a credential."
                ));
            }
            if !blind.is_empty() {
                let named =
                    Vec::from_iter(blind.iter().take(MAX_NAMED).map(|own| &**own)).join(", ");
                let more = if blind.len() > MAX_NAMED { " and more" } else { "" };
                gaps.push(format!(
                    "At the upstream {name}, these tools name no resource, so the gateway cannot \
                     tell whether they reach this one: {named}{more}. Ask about the upstream to see \
                     who may use them."
                ));
            }
        }
        let path = self
            .resolved
            .iter()
            .find_map(|own| own.split_once(':').filter(|(_, id)| id.starts_with('/')));
        if let Some((class, path)) = path {
            let rules = self
                .used()
                .flat_map(|own| own.upstream.settings.rules())
                .flat_map(|own| &own.1.resources);
            let others = rules.filter(|own| {
                own.resolve.as_ref().is_some_and(|own| !own.is_url) && own.class != class
            });
            gaps.extend(BTreeSet::from_iter(others.map(|own| &own.class)).into_iter().map(|other| {
                format!("Other tools name paths by the class {other}, and may reach the same files. Ask about {other}:{path} too.")
            }));
        }
        gaps
    }

    /// Each rule that the grants so far name, under its key.
    pub(crate) fn into_rules(self) -> BTreeMap<Arc<str>, Rule> {
        self.grounds.into_rules()
    }
}

/// What is denied has no row, so a pattern's row must not seem to cover it.
fn exceptions(operation: &Operation<'_>, denied: &[&[Operation<'_>]]) -> BTreeSet<Arc<str>> {
    let Some(pattern) = operation.name.as_ref().filter(|_| operation.is_pattern) else {
        return BTreeSet::new();
    };
    let alike = denied.iter().copied().flatten().filter(|own| own.kind == operation.kind);
    let (names, matcher) = (alike.filter_map(|own| own.name.clone()), WildMatch::new(pattern));
    names.filter(|name| name != pattern && matcher.matches(name)).collect()
}

type Place = (Arc<str>, Kind, Action, Option<Arc<str>>, Verdict, Option<Verdict>);

impl Grant {
    fn place(&self) -> Place {
        (
            self.upstream.clone(),
            self.kind,
            self.action,
            self.tool.clone(),
            self.verdict,
            self.would_be,
        )
    }
}
