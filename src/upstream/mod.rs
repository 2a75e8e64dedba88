//! The servers behind the gateway. One takes a client's message only with a [`Permitted`], or one
//! of the gateway's own few messages: those in `own` and `survey`, and a new process's handshake.

mod catalog;
mod credentials;
mod destination;
mod drain;
mod echo;
mod egress;
mod exchange;
mod http;
mod own;
mod ping;
mod schema;
mod stdio;
mod survey;
mod traffic;

use std::{collections::HashMap, sync::Arc};

use ::http::HeaderMap;
use bytes::Bytes;
use futures_util::future::join_all;
use moka::{policy::EvictionPolicy, sync::Cache};

use self::{
    destination::{Destinations, Link},
    own::OwnMessages,
    traffic::{ByTenant, Outage, Traffic},
};
use crate::{
    clock::{self, UnixMs},
    config::{self, FileError, OwnFiles, Settings},
    fair::descriptors,
    lease::{Caller, Identity, Job, Permitted, Route, Unstopped},
    mcp::RequestId,
    secret::Digest,
};
pub(crate) use catalog::{Catalog, Listed};
pub(crate) use credentials::{Asking, Consent, Credential, Permit, UNAVAILABLE, Vault};
pub(crate) use destination::{Claim, Destination, Roots};
pub(crate) use drain::Drain;
pub(crate) use exchange::{Exchange, Failure, Forwarded, Head, Incoming, Turn};
pub(crate) use schema::{MOST_LENIENT, Schema, Types};
pub(crate) use stdio::{RunningProcess, restore_descriptor_limit};
pub(crate) use survey::{Offer, Offered, learn_tools, offer};

/// Past this many, the catalog that was used longest ago is listed again when it is needed.
const MAX_PARTS: u64 = 256;

pub(crate) type Upstreams = HashMap<Arc<str>, Arc<Upstream>>;

pub(crate) struct Upstream {
    pub(crate) name: Arc<str>,
    pub(crate) settings: config::Upstream,
    pub(crate) traffic: Arc<Traffic>,
    traffic_by_tenant: Arc<ByTenant>,
    pub(crate) drain: Arc<Drain>,
    /// No typed path may lead to these.
    pub(crate) own_files: Arc<OwnFiles>,
    destinations: Destinations,
    /// The catalog of each part of a destination that passed headers choose.
    parts: Cache<(Option<Digest>, Digest), Arc<Catalog>>,
    /// The processes of a program. An HTTP server has none.
    pool: Option<Arc<stdio::Pool>>,
    /// What the pool follows once this upstream takes over, within the limit on open files.
    process_settings: Option<config::Processes>,
    shape: stdio::Shape,
}

/// Where the work of an upstream lives, which decides who can reach it and what it outlasts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Home {
    /// The work lives in a server that every replica can reach, and outlasts any of them.
    Server,
    /// The work lives in a process of one replica. Only that replica can reach it, and the work
    /// ends with the process.
    Replica,
}

/// For whom a message goes, and by which way.
#[derive(Clone, Copy)]
pub(crate) struct To<'a> {
    pub(crate) caller: &'a Arc<Caller>,
    pub(crate) route: &'a Route,
}

pub(crate) struct Outgoing {
    pub(crate) kind: MessageKind,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    /// It has a side effect or starts a task, so a wait voids its permission: see [`Turn`].
    pub(crate) acts: bool,
    /// The work that it starts.
    pub(crate) job: Option<Arc<Job>>,
}

/// What a transport must know of a message.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum MessageKind {
    Initialize(RequestId),
    /// A request that any process of the session can answer.
    Call(RequestId),
    /// A request that the server must go on remembering.
    Subscribe(RequestId),
    /// A request about work that only the process which began it knows.
    FollowUp(RequestId),
    /// A follow-up that waits for a task's result, and meanwhile carries its requests for input.
    Wait(RequestId),
    /// A notification or an answer.
    Notice,
    /// A notification that starts work, and so needs a process.
    WorkNotice,
    /// Opens or resumes an event stream.
    Listen,
    Close,
}

/// The sum of every upstream's `max_processes`.
pub(crate) fn most_processes(settings: &Settings) -> usize {
    settings.upstreams.values().flat_map(|upstream| &upstream.processes).map(|own| own.max).sum()
}

/// A program keeps the processes that it has in `earlier`, which this does not change.
pub(crate) fn all(
    settings: &Settings,
    vault: &Arc<Vault>,
    earlier: &Upstreams,
) -> Result<Upstreams, FileError> {
    let (own_files, all_processes) = (Arc::new(OwnFiles::of(settings)), most_processes(settings));
    let upstream = |(name, upstream): (&String, &config::Upstream)| {
        let (name, limits): (Arc<str>, _) = (name.as_str().into(), settings.limits);
        let earlier = earlier.get(&name);
        let drain = earlier.map(|own| own.drain.clone()).unwrap_or_default();
        let process_settings = upstream.processes.clone().map(|own| config::Processes {
            max: descriptors::for_program(own.max, all_processes),
            ..own
        });
        let pool = process_settings.clone().map(|own| {
            earlier.and_then(|earlier| earlier.pool.clone()).unwrap_or_else(|| {
                let (timeout, gateway) = (upstream.timeout, settings.base_url());
                stdio::Pool::new(&name, own, limits, timeout, gateway, drain.clone())
            })
        });
        let program = pool.as_ref().zip(process_settings.as_ref());
        let shape = program.map(|(pool, own)| stdio::next_shape(pool, own)).unwrap_or_default();
        let destinations = Destinations::new(&name, upstream, settings, &own_files, vault, shape)?;
        Ok((
            name.clone(),
            Arc::new(Upstream {
                name,
                settings: upstream.clone(),
                traffic: earlier.map(|own| own.traffic.clone()).unwrap_or_default(),
                traffic_by_tenant: earlier
                    .map(|own| own.traffic_by_tenant.clone())
                    .unwrap_or_default(),
                drain,
                parts: Cache::builder()
                    .max_capacity(MAX_PARTS)
                    .eviction_policy(EvictionPolicy::lru())
                    .build(),
                own_files: own_files.clone(),
                destinations,
                pool,
                process_settings,
                shape,
            }),
        ))
    };
    settings.upstreams.iter().map(upstream).collect()
}

impl Upstream {
    /// `None` if it does not serve this caller.
    pub(crate) fn destination(&self, caller: &Identity) -> Option<Arc<Destination>> {
        self.destinations.of(caller)
    }

    /// A request is sent only on its own execution's decision, and a write that starts work only on
    /// that of a side effect.
    pub(crate) fn forward(&self, permitted: Permitted, to: To<'_>, outgoing: Outgoing) -> Exchange {
        let starts_work = matches!(outgoing.kind, MessageKind::Call(_) | MessageKind::WorkNotice);
        if !permitted.covers(outgoing.kind.id().map(|id| id.execution), starts_work) {
            return Exchange::Failed(Failure::Unpermitted);
        }
        self.send(to, false, outgoing)
    }

    /// Gives access to the few messages that need no [`Permitted`].
    pub(crate) fn own<'a>(&'a self, to: To<'a>) -> OwnMessages<'a> {
        OwnMessages { upstream: self, to }
    }

    /// From now on its program runs as its settings say. This blocks.
    pub(crate) fn take_over(self: &Arc<Self>) {
        if let Some((pool, settings)) = self.pool.as_ref().zip(self.process_settings.as_ref()) {
            stdio::follow_settings(pool, self, settings, self.shape);
        }
    }

    /// Whether the processes or the server of `earlier` can take none of its calls.
    pub(crate) fn is_reshaped_from(&self, earlier: &Self) -> bool {
        self.home() != earlier.home() || self.shape != earlier.shape
    }

    /// When a drain ends, the server may be another, so all that it has said of itself is forgotten.
    pub(crate) fn set_drain(&self, is_on: bool, is_certain: bool) {
        let (name, was_on) = (&self.name, self.drain.is_on());
        if is_on && !was_on {
            tracing::warn!(
                "upstream {name} takes no new calls until `leasegate upstreams resume {name}`"
            );
        }
        if is_on || !was_on {
            return self.drain.set(is_on, is_certain);
        }
        tracing::info!("upstream {name} takes calls again");
        self.destinations.forget_servers();
        self.parts.invalidate_all();
        self.pool.iter().for_each(|pool| stdio::resume(pool));
        self.drain.set(false, is_certain);
        self.pool.iter().for_each(|pool| stdio::announce_new_tools(pool));
    }

    pub(crate) fn has_outdated_processes(&self) -> bool {
        self.pool.as_deref().is_some_and(stdio::has_outdated)
    }

    /// Ends those that have no work, unless their owner `is_busy`.
    pub(crate) fn end_outdated_processes(&self, is_busy: impl Fn(Digest) -> bool) {
        if let Some(pool) = &self.pool {
            stdio::end_outdated(pool, is_busy);
        }
    }

    /// Counts a program's tasks and its processes, for one `tenant` or for all.
    pub(crate) fn left_in_processes(&self, tenant: Option<&String>) -> Option<(usize, usize)> {
        self.pool.as_ref().map(|pool| stdio::left(pool, tenant))
    }

    pub(crate) fn note_answer(&self, caller: &Identity) {
        self.traffic.answered();
        if let Some(tenant) = self.apart(caller.tenant.as_ref()) {
            self.traffic_by_tenant.note(tenant, Traffic::answered);
        }
    }

    /// Returns whether the failure says anything of the server.
    pub(crate) fn note_failure(&self, caller: &Identity, failure: Failure) -> bool {
        if let Some(tenant) = self.apart(caller.tenant.as_ref()) {
            self.traffic_by_tenant.note(tenant, |traffic| _ = traffic.failed(failure));
        }
        self.traffic.failed(failure)
    }

    /// How the servers or processes of one `tenant` have fared, or those of all.
    pub(crate) fn traffic_of(&self, tenant: Option<&String>) -> Arc<Traffic> {
        let own = self.apart(tenant).map(|tenant| self.traffic_by_tenant.get(tenant));
        own.unwrap_or_else(|| self.traffic.clone())
    }

    /// Returns `None` if one HTTP server has all callers, so that its failure is every tenant's.
    fn apart<'a>(&self, tenant: Option<&'a String>) -> Option<&'a String> {
        tenant.filter(|_| self.is_stdio() || !self.destinations.is_shared())
    }

    pub(crate) fn catalog_of(&self, destination: &Destination, part: Digest) -> Arc<Catalog> {
        self.parts.get_with((destination.id, part), Arc::default)
    }

    /// The tools that its servers have lately listed to `tenant`, or with `None` to anyone.
    pub(crate) fn listed_tools(&self, tenant: Option<&String>) -> Vec<(Box<str>, Arc<Listed>)> {
        self.destinations.used(tenant).iter().flat_map(|own| own.catalog.all()).collect()
    }

    pub(crate) fn inherit_catalogs(&self, earlier: &Self) {
        self.destinations.inherit_catalogs(&earlier.destinations);
    }

    pub(crate) fn home(&self) -> Home {
        if self.pool.is_some() { Home::Replica } else { Home::Server }
    }

    /// Whether messages travel on a program's standard streams. To ask where work lives, use
    /// [`Self::home`].
    pub(crate) fn is_stdio(&self) -> bool {
        self.pool.is_some()
    }

    /// Whether it is a program that does not speak the stateless revision. This may start it.
    pub(crate) async fn has_only_sessions(&self, to: To<'_>) -> Result<bool, Failure> {
        let destination = self.destination(&to.caller.identity);
        let (Some(Link::Stdio(launch)), Some(pool)) =
            (destination.as_ref().map(|own| &own.link), &self.pool)
        else {
            return Ok(false);
        };
        let probe =
            tokio::time::timeout(self.settings.timeout, stdio::has_only_sessions(pool, to, launch));
        probe.await.unwrap_or(Err(Failure::Timeout))
    }

    /// The route of the session that was opened on `route`, which outlives any one process.
    pub(crate) fn session_route(&self, route: &Route) -> Route {
        let server = match self.pool {
            None => route.server.clone(),
            Some(_) => route.server.as_deref().map(stdio::session_of),
        };
        Route { server, ..route.clone() }
    }

    /// The route that a task started in this session now would get.
    pub(crate) fn task_route(&self, session: &Route) -> Route {
        let process = self.pool.as_ref().and_then(|pool| pool.process_of(session));
        Route { server: process.or_else(|| session.server.clone()), ..session.clone() }
    }

    /// Spares the task's process from being reaped `until` then.
    pub(crate) fn hold(&self, route: &Route, task: &str, until: UnixMs) {
        if let Some(pool) = &self.pool {
            pool.hold(route, task, until);
        }
    }

    /// The task was cancelled, or its result taken.
    pub(crate) fn release(&self, route: &Route, task: &str) {
        self.hold(route, task, 0);
    }

    /// Whether `route` names a process, and that is no more.
    pub(crate) fn has_lost(&self, route: &Route) -> bool {
        self.pool.as_ref().is_some_and(|pool| !pool.runs(route))
    }

    /// Notes that the process on `route` has answered a tool call. Returns whether its session is
    /// yet to be told that an earlier one is gone.
    pub(crate) fn answered_tool(&self, route: &Route) -> bool {
        self.pool.as_ref().and_then(|pool| pool.answered_tool(route)).unwrap_or(false)
    }

    /// Returns `None` where a restart of the gateway needs no telling.
    pub(crate) fn marks(&self, route: &Route) -> Option<&stdio::Marks> {
        self.pool.as_ref()?.marks(route)
    }

    pub(crate) fn told_of_restart(&self, route: &Route) {
        if let Some(pool) = &self.pool {
            pool.told_of_restart(route);
        }
    }

    /// Whether a cancel has more to close than the gate.
    pub(crate) fn has_fences(&self) -> bool {
        self.home() == Home::Replica || self.settings.permits
    }

    pub(crate) fn isolates_calls(&self) -> bool {
        self.settings.processes.iter().any(|own| own.isolation == config::Isolation::Call)
    }

    /// Kills each process whose latest caller `is_revoked`.
    pub(crate) fn kill_revoked(&self, is_revoked: impl Fn(&Caller) -> bool) {
        if let Some(pool) = &self.pool {
            stdio::kill_revoked(pool, is_revoked);
        }
    }

    pub(crate) async fn killed(&self, owner: Option<Digest>) -> Result<(), Unstopped> {
        match &self.pool {
            Some(pool) => stdio::killed(pool, owner).await,
            None => Ok(()),
        }
    }

    pub(crate) fn processes(&self) -> Vec<RunningProcess> {
        self.pool.as_deref().map(RunningProcess::all).unwrap_or_default()
    }

    /// Only of a program does the gateway know that it has dropped a session.
    pub(crate) fn may_have_session(&self, route: &Route) -> bool {
        self.pool.as_ref().is_none_or(|pool| pool.process_of(route).is_some())
    }

    /// Pings the servers or processes that `tenant` or anyone has used, and returns their longest
    /// outage. With `has_calls`, a server counts as used though it has never answered.
    pub(crate) async fn ping(&self, tenant: Option<&String>, has_calls: bool) -> Option<Outage> {
        let outages = if self.is_stdio() {
            let mut processes = self.processes();
            processes
                .retain(|own| tenant.is_none() || own.caller().identity.tenant.as_ref() == tenant);
            RunningProcess::ping(&processes).await
        } else if has_calls || self.traffic_of(tenant).is_used() {
            self.ping_servers(tenant).await
        } else {
            Vec::new()
        };
        outages.into_iter().flatten().min_by_key(|outage| outage.since)
    }

    async fn ping_servers(&self, tenant: Option<&String>) -> Vec<Option<Outage>> {
        let (traffic, is_shared) = (&self.traffic_of(tenant), self.destinations.is_shared());
        // Calls speak for the one server that all callers share, but not for each tenant's own.
        let answered_at = traffic.last_answer().filter(|_| is_shared);
        let calls_tell = if traffic.is_failing() {
            let is_silent =
                |own: Outage| matches!(own.failure, Failure::Unreachable | Failure::Timeout);
            is_shared && !traffic.last_outage().is_some_and(is_silent)
        } else {
            answered_at.is_some_and(|at| clock::now() < at + clock::millis(ping::PAUSE))
        };
        let servers = if calls_tell { Vec::new() } else { self.destinations.servers(tenant) };
        let pings = servers.iter().map(|server| {
            server.pings.run(answered_at, async {
                server.ping().await?;
                if is_shared {
                    traffic.reached();
                }
                Ok(())
            })
        });
        join_all(pings).await
    }

    /// This blocks.
    pub(crate) fn try_sandbox(&self) -> Result<(), String> {
        let fault =
            |error| format!("upstream {}: its sandbox cannot be set up: {error}", self.name);
        self.destinations.try_sandbox().map_err(fault)
    }

    pub(crate) fn reap_idle(&self) {
        if let Some(pool) = &self.pool {
            pool.reap_idle();
        }
    }

    pub(crate) async fn shut_down(&self) {
        if let Some(pool) = self.pool.as_ref() {
            pool.shut_down().await;
        }
    }

    fn send(&self, to: To<'_>, own: bool, outgoing: Outgoing) -> Exchange {
        let destination = self.destination(&to.caller.identity);
        match (destination.as_ref().map(|destination| &destination.link), &self.pool) {
            (Some(Link::Http(server)), _) => Exchange::Http(server.send(to, own, outgoing)),
            (Some(Link::Stdio(launch)), Some(pool)) => {
                pool.send(to, own, launch, outgoing).map_or_else(Exchange::Failed, Exchange::Stdio)
            }
            // A task of a tenant that has been taken out of the config.
            _ => Exchange::Failed(Failure::Gone),
        }
    }
}

impl MessageKind {
    fn id(self) -> Option<RequestId> {
        match self {
            Self::Initialize(id)
            | Self::Call(id)
            | Self::Subscribe(id)
            | Self::FollowUp(id)
            | Self::Wait(id) => Some(id),
            Self::Notice | Self::WorkNotice | Self::Listen | Self::Close => None,
        }
    }
}
