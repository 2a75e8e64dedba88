//! Programs that speak MCP on their standard streams: one process for each session, or for each
//! owner in the stateless revision, and perhaps one for each call. A session outlives its process,
//! which is started when needed.

mod child;
mod fence;
mod lines;
mod marks;
mod output;
mod probe;
mod process;
mod processes;
mod queued;
mod renewal;
mod restarts;
mod running;
mod sandbox;
mod serial;
mod session;
mod shape;
mod shares;
mod silence;
mod slots;
mod spares;
mod stderr;
mod switchboard;

use std::{
    sync::{Arc, Weak, atomic::AtomicBool},
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use self::{
    process::Room,
    renewal::Changes,
    serial::Turns,
    session::Session,
    slots::Slots,
    spares::{Handle, Spares},
};
use super::{
    Drain, Failure, MessageKind, Outgoing, To, Upstream, destination::Link, egress::Proxy,
};
use crate::{
    clock::UnixMs,
    config::{Isolation, Limits, Processes},
    lease::{Identity, Route},
    secret::Digest,
};
pub(super) use child::Launch;
pub(crate) use child::restore_descriptor_limit;
pub(super) use fence::{kill_revoked, killed};
pub(super) use marks::Marks;
pub(super) use probe::has_only_sessions;
pub(super) use renewal::{
    announce_new_tools, end_outdated, follow_settings, has_outdated, left, next_shape, resume,
};
pub(crate) use running::RunningProcess;
pub(super) use sandbox::Sandbox;
pub(super) use shape::Shape;
pub(crate) use switchboard::Exchange;

/// Past this many, a session that has no process is forgotten.
const MAX_SESSIONS: usize = 20_000;
/// What the sessions without a process may hold of handshakes and groups.
const MAX_ASLEEP_BYTES: usize = 16 << 20;
const FIRST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(30);
/// A call waits this long for a crashed program's rest to end, and is refused if it is longer.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// Crashes further apart than this are not a series, nor are those with a good answer between them.
const FORGET_CRASHES: Duration = Duration::from_secs(60);

pub(super) struct Pool {
    name: Arc<str>,
    /// As the last reload left them. What shapes a process is in its launch.
    settings: ArcSwap<Processes>,
    changes: Mutex<Changes>,
    shows_stderr: Arc<AtomicBool>,
    drain: Arc<Drain>,
    limits: Limits,
    first_timeout: Duration,
    sessions: DashMap<Uuid, Arc<Session>>,
    stateless: DashMap<Digest, Uuid>,
    /// By owner, so that one caller's crashes hold up nobody else: their count, and the last.
    crashes: DashMap<Digest, (u32, Instant)>,
    slots: Arc<Slots>,
    processes: TaskTracker,
    /// Each process until it is dead, by session and generation.
    living: DashMap<(Uuid, u64), (Arc<Session>, Arc<Handle>)>,
    spares: Spares,
    turns: Turns,
    marks: Marks,
    /// The upstream as the last reload left it.
    latest: ArcSwap<Weak<Upstream>>,
    /// It listens only once a process needs it.
    proxy: Arc<Proxy>,
    /// The gateway's URL, for a program that has permits.
    gateway: String,
}

/// A process is `SESSION.GENERATION`.
pub(super) fn session_of(process: &str) -> String {
    process.split('.').next().unwrap_or(process).to_owned()
}

impl Pool {
    pub(super) fn new(
        name: &Arc<str>,
        settings: Processes,
        limits: Limits,
        timeout: Duration,
        gateway: String,
        drain: Arc<Drain>,
    ) -> Arc<Self> {
        let egress = settings.egress.clone().unwrap_or_default();
        Arc::new(Self {
            name: name.clone(),
            proxy: Arc::new(Proxy::new(name, egress, settings.permits.then_some(&*gateway))),
            changes: Changes::new(Shape::of(&settings)).into(),
            shows_stderr: Arc::new(settings.show_stderr.into()),
            drain,
            gateway,
            living: DashMap::new(),
            spares: Spares::default(),
            turns: Turns::default(),
            marks: Marks::default(),
            latest: ArcSwap::default(),
            limits,
            first_timeout: timeout,
            sessions: DashMap::new(),
            stateless: DashMap::new(),
            crashes: DashMap::new(),
            slots: Slots::new(settings.max),
            processes: TaskTracker::new(),
            settings: ArcSwap::from_pointee(settings),
        })
    }

    pub(super) fn send(
        self: &Arc<Self>,
        to: To<'_>,
        own: bool,
        launch: &Arc<Launch>,
        outgoing: Outgoing,
    ) -> Result<Exchange, Failure> {
        let launch = &self.latest_launch(&to.caller.identity).unwrap_or_else(|| launch.clone());
        let mut session = match (outgoing.kind, &to.route.server) {
            (MessageKind::Initialize(_), _) => self.open(to, launch, false),
            (_, Some(_)) => self.find(to.route).ok_or(Failure::Gone)?,
            (_, None) if to.route.stateless => self.of_owner(to, launch),
            (_, None) => return Err(Failure::NeedsSession),
        };
        let (kind, caller) = (outgoing.kind, (!own).then_some(to.caller));
        if matches!(
            kind,
            MessageKind::Call(_) | MessageKind::Subscribe(_) | MessageKind::WorkNotice
        ) && !session.adopt(launch)
        {
            // Its work goes on, and its client opens another session.
            session = session.stateless.then(|| self.of_owner(to, launch)).ok_or(Failure::Gone)?;
        }
        if session.stateless && self.marks.take_inherited(session.owner) {
            session.lose_state();
        }
        let job = outgoing.job.as_ref().filter(|job| job.execution.is_tool_call());
        let alone = if launch.shape.isolation == Isolation::Call { job } else { None };
        let is_new = alone.is_some() || matches!(kind, MessageKind::Initialize(_));
        if let Some(job) = alone {
            session = Arc::new(session.for_call(job)?);
            self.sessions.insert(session.id, session.clone());
        }
        let sent = session.send(self, to.route, caller, outgoing);
        if kind == MessageKind::Close || (is_new && sent.is_err()) {
            self.forget(&session);
        } else if is_new && !own && !self.crashes.contains_key(&session.owner) {
            spares::warm_up(self, &session.launch(), to.caller);
        }
        sent
    }

    /// Returns `None` where nobody is told of restarts, or `route` names no process.
    pub(super) fn answered_tool(&self, route: &Route) -> Option<bool> {
        if !self.settings.load().tells_of_restarts {
            return None;
        }
        let generation = route.server.as_deref()?.split_once('.')?.1.parse().ok()?;
        Some(self.find(route)?.answered_tool(generation))
    }

    pub(super) fn marks(&self, route: &Route) -> Option<&Marks> {
        (route.stateless && self.settings.load().tells_of_restarts).then_some(&self.marks)
    }

    pub(super) fn told_of_restart(&self, route: &Route) {
        if let Some(session) = self.find(route) {
            session.told_of_restart();
        }
    }

    /// Whether the process that `route` names still runs.
    pub(super) fn runs(&self, route: &Route) -> bool {
        self.find(route).zip(route.server.as_deref()).is_some_and(|(own, name)| own.runs(name))
    }

    pub(super) fn process_of(&self, session: &Route) -> Option<String> {
        self.find(session).map(|session| session.process_name())
    }

    pub(super) fn hold(&self, route: &Route, task: &str, until: UnixMs) {
        if let Some(session) = self.find(route) {
            session.hold(task, until);
        }
    }

    pub(super) fn reap_idle(self: &Arc<Self>) {
        let Processes { idle_time, stateful, .. } = **self.settings.load();
        spares::end_older_than(self, idle_time);
        for session in self.all() {
            session.end_if_spent();
            let ends_with_process = stateful && !session.stateless;
            if (session.reap(idle_time) && ends_with_process)
                || session.is_spent()
                || session.asleep_for().is_some_and(|time| time >= self.limits.session_time)
            {
                self.forget(&session);
            }
        }
        self.stateless.retain(|_, id| self.sessions.contains_key(id));
        self.marks.tidy(|owner| self.stateless.contains_key(owner));
        self.forget_excess();
        self.turns.forget_unused();
        self.crashes.retain(|_, (_, last)| last.elapsed() < FORGET_CRASHES);
    }

    pub(super) async fn shut_down(self: &Arc<Self>) {
        self.slots.close();
        spares::end_older_than(self, Duration::ZERO);
        self.all().iter().for_each(|session| self.forget(session));
        self.processes.close();
        self.processes.wait().await;
        self.proxy.shut_down();
    }

    fn forget_excess(&self) {
        let mut asleep = self.all();
        asleep.retain(|session| session.asleep_for().is_some());
        let mut bytes: usize = asleep.iter().map(|session| session.bytes()).sum();
        while bytes > MAX_ASLEEP_BYTES
            && let Some(any) = asleep.first()
            && let Some(session) = shares::least_missed(&asleep, any.holder).cloned()
        {
            bytes = bytes.saturating_sub(session.bytes());
            self.forget(&session);
            asleep.retain(|other| other.id != session.id);
        }
    }

    fn open(&self, to: To<'_>, launch: &Arc<Launch>, stateless: bool) -> Arc<Session> {
        if self.sessions.len() >= MAX_SESSIONS
            && let Some(session) = shares::least_missed(&self.all(), to.caller.holder)
        {
            self.forget(session);
        }
        let session = Arc::new(Session::new(to.caller, launch.clone(), stateless));
        self.sessions.insert(session.id, session.clone());
        session
    }

    fn of_owner(&self, to: To<'_>, launch: &Arc<Launch>) -> Arc<Session> {
        let mut id = self.stateless.entry(to.caller.owner).or_default();
        let known = self.sessions.get(&id).map(|session| session.clone());
        // A reload may have changed the command. Earlier tasks still find their process.
        let session = known.clone().filter(|session| session.adopt(launch)).unwrap_or_else(|| {
            let new = self.open(to, launch, true);
            if let Some(earlier) = known {
                new.take_place_of(&earlier);
            }
            new
        });
        *id = session.id;
        session
    }

    /// A request that began before a reload must not bring the old command back.
    fn latest_launch(&self, caller: &Identity) -> Option<Arc<Launch>> {
        match &self.latest.load().upgrade()?.destination(caller)?.link {
            Link::Stdio(launch) => Some(launch.clone()),
            Link::Http(_) => None,
        }
    }

    fn find(&self, route: &Route) -> Option<Arc<Session>> {
        let id = route.server.as_deref()?.split('.').next()?.parse().ok()?;
        self.sessions.get(&id).map(|session| session.clone())
    }

    fn forget(&self, session: &Session) {
        self.sessions.remove(&session.id);
        session.close();
    }

    /// Copied out, so that no session is locked while the map is.
    fn all(&self) -> Vec<Arc<Session>> {
        self.sessions.iter().map(|session| session.clone()).collect()
    }

    /// The sessions that have a process.
    fn running(&self) -> Vec<Arc<Session>> {
        let living = Vec::from_iter(self.living.iter().map(|own| (own.key().1, own.0.clone())));
        let is_current = |(generation, own): &(u64, Arc<Session>)| own.has_process(*generation);
        living.into_iter().filter(is_current).map(|(_, session)| session).collect()
    }

    /// The upstream's `timeout`, as the last reload left it.
    fn timeout(&self) -> Duration {
        self.latest.load().upgrade().map_or(self.first_timeout, |own| own.settings.timeout)
    }

    fn make_room(self: &Arc<Self>, waking: &Session, launch: &Launch) -> Result<Room, Failure> {
        if self.slots.are_closed() {
            return Err(Failure::Unreachable);
        }
        let Processes { max, max_per_tenant, .. } = **self.settings.load();
        if let Some(most) = max_per_tenant {
            let mut own = self.running();
            own.retain(|session| session.holder.tenant == waking.holder.tenant);
            self.evict_past(
                most,
                own,
                waking,
                "this tenant has reached the `max_processes_per_tenant` limit; end a session, or \
                 try again later",
            )?;
        }
        let free = || self.slots.try_take().map(Room::Free);
        let evict = || spares::evict(self).then_some(Room::Soon);
        if let Some(room) = spares::take(self, launch).or_else(free).or_else(evict) {
            return Ok(room);
        }
        let full = "this upstream has reached its `max_processes` limit; try again later";
        self.evict_past(max, self.running(), waking, full).map(|()| Room::Soon)
    }

    fn evict_past(
        &self,
        most: usize,
        mut running: Vec<Arc<Session>>,
        waking: &Session,
        full: &'static str,
    ) -> Result<(), Failure> {
        // After a reload has lowered the limit, one is not enough.
        for _ in most..=running.len() {
            if !shares::end_one(self, &running, waking) {
                return Err(Failure::Busy(full));
            }
            running.retain(|session| session.started().is_some());
        }
        Ok(())
    }

    /// The owner's other sessions whose processes may give way, with the idlest first. Callers
    /// without a credential all have one owner, and are strangers to each other.
    fn siblings(&self, of: &Session) -> Vec<Arc<Session>> {
        let mut all = if self.settings.load().stateful { Vec::new() } else { self.running() };
        all.retain(|session| {
            session.owner == of.owner
                && session.id != of.id
                && !session.is_on_trial()
                && !session.is_anonymous()
        });
        all.sort_by_cached_key(|session| std::cmp::Reverse(session.idle_for()));
        all
    }

    /// Ends the processes that the owner of `session` has left behind. Returns whether it had any.
    async fn end_left_sessions(&self, session: &Session) -> bool {
        let ended = Vec::from_iter(self.siblings(session).iter().filter_map(|own| own.give_way()));
        join_all(ended.iter().map(|process| process.dead.cancelled())).await;
        !ended.is_empty()
    }

    /// How long to wait before starting a program that has crashed.
    fn rest(&self, owner: Digest) -> Result<Duration, Failure> {
        let Some((count, last)) = self.crashes.get(&owner).map(|crashes| *crashes) else {
            return Ok(Duration::ZERO);
        };
        let rest = FIRST_REST.saturating_mul(2u32.saturating_pow(count - 1)).min(LONGEST_REST);
        let left = Some(rest.saturating_sub(last.elapsed())).filter(|left| *left <= LONGEST_WAIT);
        left.ok_or(Failure::Busy("the server keeps crashing; try again shortly"))
    }

    fn note_crash(&self, owner: Digest) {
        let mut crashes = self.crashes.entry(owner).or_insert((0, Instant::now()));
        *crashes = (crashes.0.saturating_add(1), Instant::now());
    }
}
