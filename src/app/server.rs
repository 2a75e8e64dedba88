//! A gateway's life: it opens its state and its ports, serves, and stops.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
};

use tokio::net::TcpListener;
use tower::ServiceExt;

use super::{build, changes::Changes, jobs::Jobs, losses::Losses, open, reload::Current};
use crate::{
    admin,
    client::BoxError,
    clock,
    config::{OwnFiles, Settings},
    fair::{descriptors, memory},
    gateway::{
        self, Gateway,
        listener::{self, Connections, Listener},
    },
    lease::{Event, Happening},
    policy::{Archive, Engine},
    sinks::Prepared,
    state::{self, StateDir, registry},
    store::Role,
    upstream,
};

const ADMIN_PORT: u16 = 8701;
const FEW_CONNECTIONS: usize = 256;

/// A gateway whose ports are bound, and which does not answer yet.
pub(crate) struct Opened {
    current: Arc<Current>,
    socket: TcpListener,
    admin: AdminPorts,
    admin_token: String,
    sinks: Prepared,
}

pub(crate) struct Running {
    current: Arc<Current>,
    jobs: Jobs,
}

struct AdminPorts {
    socket: TcpListener,
    address: SocketAddr,
    /// If the port has TLS, commands on this machine get this plain one, since the certificate is
    /// for the gateway's name.
    local: Option<TcpListener>,
}

impl Opened {
    /// `file` is the config that a reload reads, if there is one.
    pub(crate) async fn new(
        mut settings: Settings,
        file: Option<PathBuf>,
        accepts_losses: bool,
    ) -> Result<Self, BoxError> {
        memory::set_budget(settings.limits.memory());
        let tls = settings.tls.as_ref().map(listener::tls).transpose()?;
        registry::refuse_served(&OwnFiles::of(&settings), &settings.state_dir, false)?;
        let sinks = Prepared::new(&settings)?;
        let (secret, state) = (open::secret(&settings)?, StateDir(&settings));
        let policy = Engine::start(&settings, Archive::new(&state.receipts(), secret.clone()))?;
        let store = open::embedded_soon(&settings, &secret).await?;
        let notice = registry::announce(&settings);
        let store = open::store(&settings, &secret, store, Role::Replica(state.replica()?)).await?;
        Losses::refuse_unless(accepts_losses, &settings, &*store).await?;
        let socket = bind(settings.listen, "`listen` or --listen")?;
        let admin = AdminPorts::bind(settings.admin.listen, tls.is_some())?;
        // It is made before the core, which redacts it.
        let admin_token = state.admin_token()?;
        settings.listen = socket.local_addr()?;
        let core = build::at_start(settings, secret, store, policy.clone()).await?;
        // If Redis refuses this, the gateway still starts, and a job tries again.
        _ = core.peers.announce(&core.settings).await;
        // In this order, an order to drain either finds this replica or is found by it.
        core.enforcer.drains.load().await?;
        state::write_private(
            &StateDir(&core.settings).address(),
            &core.settings.listen.to_string(),
        )?;
        let local = admin.local.as_ref().map_or(Ok(admin.address), TcpListener::local_addr)?;
        state::write_private(&StateDir(&core.settings).admin_address(), &local.to_string())?;
        let changes = Changes::at_start(&core, &policy).await;
        let current = Current::new(Gateway::new(core, None), tls, file, policy, notice, changes);
        Ok(Self { current, socket, admin, admin_token, sinks })
    }

    pub(crate) fn gateway(&self) -> Arc<Gateway> {
        self.current.gateway.load_full()
    }

    pub(crate) fn admin_url(&self) -> String {
        let scheme = if self.admin.local.is_some() { "https" } else { "http" };
        format!("{scheme}://{}", self.admin.address)
    }

    pub(crate) fn serve(self) -> Running {
        let (gateway, Self { current, socket, admin, admin_token, sinks }) = (self.gateway(), self);
        let core = &gateway.core;
        core.sinks.replace(sinks, &core.settings, &core.journal, &core.authority.secret);
        let mut jobs = Jobs::start(&gateway.core, current.changes.clone());
        let latest = current.clone();
        jobs.stay_announced(Arc::new(move || latest.gateway.load().core.clone()));
        admin.serve(&current, &admin_token);
        let listener = Listener {
            tls: current.tls.clone(),
            limits: gateway.core.settings.limits,
            connections: client_connections(&gateway.core.settings),
            draining: gateway.draining.clone(),
            work: gateway.work.clone(),
        };
        let served = current.clone();
        tokio::spawn(listener.serve(socket, move |request, connection| {
            gateway::handle(served.gateway.load_full(), request, connection)
        }));
        Running { current, jobs }
    }
}

impl Running {
    /// A config that cannot be taken is logged, and the old one stays.
    pub(crate) async fn reload(&self) {
        if self.current.clone().reload().await.is_ok() {
            let event = Event::new(Happening::Reloaded, clock::new_id(), None, std::iter::empty());
            self.current.gateway.load().core.authority.note(event);
        }
    }

    /// Drains until that is done or `hurry` returns, and then writes out what is still queued.
    pub(crate) async fn stop(self, hurry: impl Future<Output = ()>) {
        let gateway = self.current.gateway.load_full();
        tokio::select! { () = gateway.drain() => {}, () = hurry => {} }
        self.jobs.stop().await;
        let core = &gateway.core;
        _ = std::fs::remove_file(StateDir(&core.settings).admin_address());
        core.journal.close().await;
        core.sinks.finish().await;
        if let Some(tracer) = &core.tracer {
            tracer.flush().await;
        }
    }
}

impl AdminPorts {
    fn bind(listen: Option<SocketAddr>, has_tls: bool) -> Result<Self, BoxError> {
        let on_loopback = |port| bind((Ipv4Addr::LOCALHOST, port).into(), "");
        let socket = match listen {
            Some(address) => bind(address, "`listen` under [admin]")?,
            // Commands find the port in the state folder, so any will do.
            None => on_loopback(ADMIN_PORT).or_else(|_| on_loopback(0))?,
        };
        let mut address = socket.local_addr()?;
        let local = (has_tls && !address.ip().is_loopback()).then(|| on_loopback(0)).transpose()?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        Ok(Self { socket, address, local })
    }

    /// These ports outlast the drain, so that a call can be revoked to the last.
    fn serve(self, current: &Arc<Current>, token: &str) {
        let (served, reloaded) = (current.clone(), current.clone());
        let live = admin::Live {
            core: Arc::new(move || served.gateway.load().core.clone()),
            reload: Some(Arc::new(move || Box::pin(reloaded.clone().reload()))),
        };
        (live.core)().peers.serve_with(admin::for_peers(live.clone()));
        let (router, limits) =
            (admin::router(live, token), current.gateway.load().core.settings.limits);
        let tls = if self.local.is_some() { current.tls.clone() } else { Default::default() };
        let local = self.local.map(|socket| (socket, Default::default()));
        for (socket, tls) in local.into_iter().chain([(self.socket, tls)]) {
            let connections = Connections::new(usize::MAX, descriptors::for_operators());
            let (draining, work) = Default::default();
            let listener = Listener { tls, limits, connections, draining, work };
            let router = router.clone();
            tokio::spawn(listener.serve(socket, move |request, connection| {
                let answer = router.clone().oneshot(request);
                async move {
                    // Holding it makes idle connections give way before this one.
                    let _busy = connection;
                    answer.await.unwrap_or_else(|never| match never {})
                }
            }));
        }
    }
}

fn client_connections(settings: &Settings) -> Arc<Connections> {
    let (wanted, processes) = (settings.limits.connections, upstream::most_processes(settings));
    let (possible, programs) =
        (descriptors::for_clients(processes), descriptors::for_program(processes, processes));
    let room = "the limit on open files (ulimit -Hn) leaves room for only";
    if programs < processes {
        tracing::warn!("{room} {programs} server processes, so each `max_processes` is lowered");
    }
    if possible < wanted.min(FEW_CONNECTIONS) {
        tracing::warn!("{room} {possible} connections");
    } else if possible < wanted {
        tracing::info!("{room} {possible} connections");
    }
    Connections::new(wanted, possible)
}

fn bind(address: SocketAddr, setting: &str) -> Result<TcpListener, BoxError> {
    listener::bind(address)
        .map_err(|error| format!("cannot listen on {address}: {error}; change {setting}").into())
}
