//! Taking a changed config file while calls and streams go on.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio_util::task::AbortOnDropHandle;

use super::{Outcome, check};
use crate::{
    config::{FileError, OwnFiles, Settings, read_config},
    gateway::{Core, Gateway, Screens, listener},
    identity::Identities,
    lease::Stop,
    policy::{Authzen, Engine},
    signals::Receivers,
    state::registry::{self, Notice},
    upstream::{self, Upstream, Vault},
};

/// How long the file must have been left alone, and how long that is waited for.
const STILL_TIME: Duration = Duration::from_millis(500);
const SAVING_TIME: Duration = Duration::from_secs(10);

/// What a running gateway serves new requests with. One that has begun keeps what it began with.
pub(super) struct Current {
    pub(super) gateway: ArcSwap<Gateway>,
    pub(super) tls: Arc<ArcSwapOption<ServerConfig>>,
    /// Absent if the server is on the command line.
    file: Option<PathBuf>,
    policy: Arc<Engine>,
    /// Held through a reload.
    following: Mutex<AbortOnDropHandle<()>>,
    notice: Mutex<Notice>,
}

impl Current {
    pub(super) fn new(
        gateway: Arc<Gateway>,
        tls: Option<Arc<ServerConfig>>,
        file: Option<PathBuf>,
        policy: Arc<Engine>,
        notice: Notice,
    ) -> Arc<Self> {
        let following = follow(gateway.core.clone()).into();
        Arc::new(Self {
            gateway: gateway.into(),
            tls: Arc::new(tls.into()),
            file,
            policy,
            following,
            notice: notice.into(),
        })
    }

    /// All of the file is taken, or none of it.
    pub(super) async fn reload(self: Arc<Self>) -> Outcome {
        let outcome = tokio::task::spawn_blocking(move || self.replace()).await?;
        match &outcome {
            Ok(()) => tracing::info!("config reloaded; every lease has ended"),
            Err(error) => tracing::error!("config not reloaded, so the old one stays: {error}"),
        }
        outcome
    }

    fn replace(&self) -> Outcome {
        let (mut following, gateway) = (self.following.lock(), self.gateway.load_full());
        let file = self.file.as_deref().ok_or("the gateway was started without a config file")?;
        let (mut settings, old) = (Settings::parse(&saved_text(file)?, file)?, &gateway.core);
        if let Some(dropped) = old.settings.is_dropped_by(&settings) {
            let problem = format!(
                "{dropped} is gone; if the file is whole, allowing that much more takes a restart"
            );
            return Err(FileError::new(file, problem).into());
        }
        let (Core { authority, enforcer, .. }, known) =
            (&**old, old.enforcer.servers.upstreams.load_full());
        let reshaped = settings.upstreams.iter().find_map(|(name, upstream)| {
            let changed = known.get(name.as_str())?.settings.processes != upstream.processes;
            changed.then(|| format!("how upstreams.{name} runs its program"))
        });
        if let Some(key) =
            old.settings.takes_restart(&settings).map(|key| format!("`{key}`")).or(reshaped)
        {
            return Err(
                FileError::new(file, format!("{key} has changed, which takes a restart")).into()
            );
        }
        if let Some(problem) = crate::config::is_cut_to(&old.settings, &settings) {
            return Err(FileError::new(file, problem).into());
        }
        registry::refuse_served(&OwnFiles::of(&settings), &settings.state_dir, false)?;
        settings.listen = old.settings.listen;
        let tls = settings.tls.as_ref().map(listener::tls).transpose()?;
        let identities =
            Arc::new(Identities::new(&settings, authority.clone())?.after(&old.identities));
        if settings.has_same_issuers(&old.settings) {
            identities.inherit(&old.identities);
        }
        let vault = Arc::new(Vault::new(&settings, authority.clone())?.after(&old.vault));
        let upstreams = upstream::all(&settings, &vault, &known)?;
        for (name, upstream) in
            upstreams.iter().filter(|(name, _)| settings.has_same_server(&old.settings, name))
        {
            known.get(name).inspect(|earlier| upstream.inherit_catalogs(earlier));
        }
        let (signals, engine) =
            (Receivers::new(&settings, &identities, enforcer)?, Authzen::new(&settings)?);
        let (authority, enforcer, journal) =
            (authority.clone(), enforcer.clone(), old.journal.clone());
        let core = Arc::new(Core {
            screens: Screens::new(&settings)?,
            settings,
            authority,
            identities,
            upstreams,
            vault,
            enforcer,
            signals,
            journal,
            tracer: old.tracer.clone(),
            latest: old.latest.clone(),
        });

        self.policy.replace(&core.settings, || {
            core.authority.replace_engine(engine.map(|engine| engine as _));
            core.authority.observe(core.settings.observed());
            core.identities.take_over();
            let shrunk = |was: &&Arc<Upstream>| {
                core.upstreams.get(&was.name).is_some_and(|now| {
                    was.settings
                        .destinations
                        .keys()
                        .any(|tenant| !now.settings.destinations.contains_key(tenant))
                })
            };
            core.enforcer.servers.former.lock().extend(known.values().filter(shrunk).cloned());
            let mut all = (*known).clone();
            all.extend(core.upstreams.clone());
            core.enforcer.servers.upstreams.store(all.into());
            core.enforcer.callers.identities.store(core.identities.clone());
        })?;
        core.upstreams.values().for_each(Upstream::take_over);
        core.latest.store(Arc::downgrade(&core).into());
        self.gateway.store(gateway.with(core.clone()));
        self.tls.store(tls);
        *following = follow(core.clone());
        *self.notice.lock() = registry::announce(&core.settings);
        for call in core.authority.executions.of_anyone(|call| !core.serves(call)) {
            call.stop(Stop::Closed);
        }
        check::log_broken_sandboxes(&core.upstreams);
        let cautioned = check::cautions(&old.settings);
        for caution in check::cautions(&core.settings).iter().filter(|c| !cautioned.contains(c)) {
            tracing::warn!("{caution}");
        }
        Ok(())
    }
}

/// The file's text, once nothing has written to it for a while. Half a file may load.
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
    Err(FileError::new(file, "it keeps changing; reload once it is saved"))
}

fn follow(core: Arc<Core>) -> AbortOnDropHandle<()> {
    let both =
        async move { _ = tokio::join!(core.identities.follow_issuers(), core.signals.follow()) };
    AbortOnDropHandle::new(tokio::spawn(both))
}
