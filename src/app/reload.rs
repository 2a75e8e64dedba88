//! Taking a changed config file while calls and streams go on.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::{
    build, cautions,
    changes::{Changes, Via},
    jobs,
};
use crate::{
    client::BoxError,
    config::{FileError, OwnFiles, Settings, is_cut_to, read_config},
    gateway::{Core, Gateway, listener},
    lease::{OPERATOR, Stop},
    policy::{Authzen, Edit, Engine},
    sinks::Prepared,
    state::registry::{self, Notice},
    upstream::{Upstream, Upstreams},
};

/// The file must have been left alone for the first of these, and is given the second for that.
const STILL_TIME: Duration = Duration::from_millis(500);
const SAVING_TIME: Duration = Duration::from_secs(10);

/// What a running gateway serves new requests with. One that has begun keeps what it began with.
pub(super) struct Current {
    pub(super) gateway: ArcSwap<Gateway>,
    pub(super) tls: Arc<ArcSwapOption<ServerConfig>>,
    pub(super) changes: Arc<Changes>,
    /// It is absent if the server is on the command line.
    file: Option<PathBuf>,
    policy: Arc<Engine>,
    /// Its lock is held through a reload, so that one runs at a time.
    following: Mutex<AbortOnDropHandle<()>>,
    notice: Mutex<Notice>,
}

/// What a config that can be taken has been made into.
struct Next {
    core: Arc<Core>,
    tls: Option<Arc<ServerConfig>>,
    engine: Option<Arc<Authzen>>,
    sinks: Prepared,
}

impl Current {
    pub(super) fn new(
        gateway: Arc<Gateway>,
        tls: Option<Arc<ServerConfig>>,
        file: Option<PathBuf>,
        policy: Arc<Engine>,
        notice: Notice,
        changes: Arc<Changes>,
    ) -> Arc<Self> {
        let following = jobs::follow_issuers(gateway.core.clone()).into();
        Arc::new(Self {
            gateway: gateway.into(),
            tls: Arc::new(tls.into()),
            changes,
            file,
            policy,
            following,
            notice: notice.into(),
        })
    }

    /// All of the file is taken, or none of it.
    pub(super) async fn reload(self: Arc<Self>) -> Result<(), BoxError> {
        let (via, changes) = (Via::Reload(OPERATOR.try_get().ok()), self.changes.clone());
        let outcome = tokio::task::spawn_blocking(move || self.replace(&via)).await?;
        changes.record_waiting().await;
        match &outcome {
            Ok(()) => tracing::info!("config reloaded; every lease has ended"),
            Err(error) => tracing::error!("config not reloaded, so the old one stays: {error}"),
        }
        outcome
    }

    fn replace(&self, via: &Via) -> Result<(), BoxError> {
        let (mut following, old) = (self.following.lock(), self.gateway.load_full());
        let file = self.file.as_deref().ok_or(
            "the gateway was started without a config file, so there is nothing to reload",
        )?;
        let Next { core, tls, engine, sinks } = Next::read(file, &old.core)
            .inspect_err(|error| self.changes.config_refused(error.to_string(), via.clone()))?;

        let earlier = old.core.enforcer.servers.upstreams.load_full();

        // Only the policy can still fail. If it loads, all the rest changes with it.
        let replaced = self.policy.replace(&core.settings, |loaded| {
            self.changes.config(&core.settings, via.clone());
            self.changes.policy(Edit::Taken(loaded), via.clone());
            core.authority.replace_engine(engine.map(|engine| engine as _));
            core.authority.observe(core.settings.observed());
            core.identities.take_over();
            tell_enforcer(&core);
        });
        replaced.inspect_err(|error| {
            self.changes.policy(Edit::Refused(error.to_string()), via.clone())
        })?;
        core.upstreams.values().for_each(Upstream::take_over);
        let gateway = Gateway::new(core.clone(), Some(&old));
        self.gateway.store(gateway.clone());
        self.tls.store(tls);
        core.sinks.replace(sinks, &core.settings, &core.journal, &core.authority.secret);
        *following = jobs::follow_issuers(core.clone());
        retire(&earlier, &core);
        *self.notice.lock() = registry::announce(&core.settings);
        for call in core.authority.executions.of_anyone(|call| !gateway.roster.serves(call)) {
            call.stop(Stop::Closed);
        }
        cautions::log(&core, Some(&old.core.settings));
        Ok(())
    }
}

impl Next {
    /// Nothing that runs is changed by this.
    fn read(file: &Path, old: &Core) -> Result<Self, BoxError> {
        let mut settings = Settings::parse(&saved_text(file)?, file)?;
        if let Some(problem) = why_not(old, &settings) {
            return Err(FileError::new(file, problem).into());
        }
        registry::refuse_served(&OwnFiles::of(&settings), &settings.state_dir, false)?;
        settings.listen = old.settings.listen;
        let tls = settings.tls.as_ref().map(listener::tls).transpose()?;
        let sinks = Prepared::new(&settings)?;
        let core = build::at_reload(settings, old)?;
        for (name, earlier) in old.enforcer.servers.upstreams.load_full().iter() {
            if let Some(upstream) = core.upstreams.get(name) {
                can_take_over(upstream, earlier, old)
                    .map_err(|problem| FileError::new(file, problem))?;
            }
        }
        Ok(Self { engine: Authzen::new(&core.settings)?, sinks, core, tls })
    }
}

/// Returns why `new` cannot take the place of the running config, if it cannot.
fn why_not(old: &Core, new: &Settings) -> Option<String> {
    if let Some(dropped) = old.settings.is_dropped_by(new) {
        return Some(format!(
            "{dropped} is gone, so more would be allowed; if you removed it on purpose, the change \
             takes a restart"
        ));
    }
    let known = old.enforcer.servers.upstreams.load();
    let unfenced = || {
        known.values().find_map(|own| new.drops_fence(&own.name, own.settings.processes.as_ref()?))
    };
    match old.settings.takes_restart(new) {
        Some(key) => Some(format!("`{key}` has changed, which takes a restart")),
        None => is_cut_to(&old.settings, new).or_else(unfenced),
    }
}

/// Fails if the change would stop a server that works, or lose the work that it has. This blocks.
fn can_take_over(upstream: &Upstream, earlier: &Upstream, old: &Core) -> Result<(), String> {
    if upstream.settings.has_sandbox() && !earlier.settings.has_sandbox() {
        upstream.try_sandbox()?;
    }
    if upstream.home() == earlier.home() {
        return Ok(());
    }
    let left = Handle::current().block_on(old.enforcer.wind_down.left(earlier, None));
    if left.calls == 0 && left.tasks == Some(0) {
        return Ok(());
    }
    let name = &upstream.name;
    Err(format!(
        "upstreams.{name} switches between `url` and `command`, and its server may still have \
         calls, tasks or results; run `leasegate upstreams drain {name} --wait` first"
    ))
}

/// Lets go of the processes and servers that the reload has replaced.
fn retire(earlier: &Upstreams, Core { enforcer, upstreams, .. }: &Core) {
    for (was, now) in earlier.values().filter_map(|was| Some((was, upstreams.get(&was.name)?))) {
        if now.is_reshaped_from(was) {
            enforcer.wind_down.close_subscriptions(was);
        }
        if was.is_stdio() && !now.is_stdio() {
            let was = was.clone();
            tokio::spawn(async move { was.shut_down().await });
        }
    }
    enforcer.wind_down.end_outdated_processes();
}

/// The enforcer keeps the upstreams and the tenants that are gone, since their tasks can still be
/// cancelled.
fn tell_enforcer(Core { enforcer, upstreams, identities, .. }: &Core) {
    let known = enforcer.servers.upstreams.load_full();
    let has_lost_tenant = |was: &&Arc<Upstream>| {
        upstreams.get(&was.name).is_some_and(|now| {
            let mut tenants = was.settings.destinations.keys();
            tenants.any(|tenant| !now.settings.destinations.contains_key(tenant))
        })
    };
    enforcer.servers.former.lock().extend(known.values().filter(has_lost_tenant).cloned());
    let mut all = (*known).clone();
    all.extend(upstreams.clone());
    enforcer.servers.upstreams.store(all.into());
    enforcer.drains.apply();
    enforcer.callers.identities.store(identities.clone());
}

/// Returns the file's text, once nothing has written to it for a while. Half a file may load.
fn saved_text(file: &Path) -> Result<String, FileError> {
    let (read, deadline) = (|| read_config(file), Instant::now() + SAVING_TIME);
    let mut text = read()?;
    let age = file.metadata().ok().and_then(|own| own.modified().ok()?.elapsed().ok());
    let mut pause = STILL_TIME.saturating_sub(age.unwrap_or_default());
    while Instant::now() < deadline {
        std::thread::sleep(pause);
        let again = read()?;
        if again == text {
            return Ok(text);
        }
        (text, pause) = (again, STILL_TIME);
    }
    Err(FileError::new(file, "the file keeps changing; reload once it is saved"))
}
