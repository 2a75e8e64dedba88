//! `leasegate serve`.

use std::{
    io::{IsTerminal, stdout},
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    sync::Arc,
    time::Duration,
};

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde_json::json;
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
    task::JoinHandle,
    time::{Instant, sleep},
};
use tower::ServiceExt;

use super::{
    Outcome,
    arguments::Serve,
    check, open,
    reload::Current,
    terminal::{self, say},
};
use crate::{
    admin,
    client::BoxError,
    clock,
    config::{FileError, OwnFiles, Served, Settings},
    enforce::Watchdog,
    gateway::{self, Gateway, listener, listener::Listener},
    lease::{Event, Happening, Identity},
    policy::{Archive, Engine},
    secret::Secret,
    state::{self, StateDir, registry},
    store::{Embedded, Role},
};

const ADMIN_PORT: u16 = 8701;
const BACKLOG: u32 = 4096;
/// A command holds the store for a moment.
const STORE_WAIT: Duration = Duration::from_secs(3);

pub(super) async fn serve(arguments: Serve, file_is_named: bool, file: &Path) -> Outcome {
    let ad_hoc = arguments.upstream.is_some() || !arguments.command.is_empty();
    let mut settings = match ad_hoc {
        true if file_is_named => return Err("give a config file or one server, not both".into()),
        true => without_config(arguments.upstream, arguments.command)?,
        false => Settings::load(file)?,
    };
    // With a file, one server that is missing must not keep the others from running.
    if let Some(problem) = check::missing_programs(&settings).next().filter(|_| ad_hoc) {
        return Err(problem.into());
    }
    settings.listen = arguments.listen.unwrap_or(settings.listen);
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    // Past a limit on file size, a write then fails instead of killing the process.
    let _too_large = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
    let most_files = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: most_files, maximum: most_files });

    let tls = settings.tls.as_ref().map(listener::tls).transpose()?;
    registry::refuse_served(&OwnFiles::of(&settings), &settings.state_dir, false)?;
    let secret = open::secret(&settings)?;
    let policy =
        Engine::start(&settings, Archive::new(&StateDir(&settings).receipts(), secret.clone()))?;
    let store = lock_store(&settings, &secret).await?;
    let notice = registry::announce(&settings);
    let role = Role::Replica(StateDir(&settings).replica()?);
    let store = open::store(&settings, &secret, store, role).await?;
    open::Losses::refuse_unless(arguments.accept_lost_revocations, &settings, &*store).await?;
    let socket = bind(settings.listen, "`listen` or --listen")?;
    let admin_socket = match settings.admin.listen {
        Some(address) => bind(address, "`listen` under [admin]")?,
        // Commands find the port in the state folder, so any will do.
        None => bind((Ipv4Addr::LOCALHOST, ADMIN_PORT).into(), "")
            .or_else(|_| bind((Ipv4Addr::LOCALHOST, 0).into(), ""))?,
    };
    settings.listen = socket.local_addr()?;
    // It is made before the core, which redacts it.
    let token = StateDir(&settings).admin_token()?;
    let core = open::core(settings, secret, store, policy.clone()).await?;
    let (state, limits) = (StateDir(&core.settings), core.settings.limits);
    let gateway = Gateway::new(core.clone());
    let mut admin_address = admin_socket.local_addr()?;
    if admin_address.ip().is_unspecified() {
        admin_address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    // The certificate is for the gateway's name, so commands on this machine get a plain port.
    let admin_has_tls = tls.is_some() && !admin_socket.local_addr()?.ip().is_loopback();
    let local_socket =
        admin_has_tls.then(|| bind((Ipv4Addr::LOCALHOST, 0).into(), "")).transpose()?;
    let local_address = local_socket.as_ref().map_or(Ok(admin_address), TcpListener::local_addr)?;
    state::write_private(&state.admin_address(), &local_address.to_string())?;
    if ad_hoc && file.exists() {
        tracing::warn!("{} is not read, since the server is on the command line", file.display());
    }
    check::cautions(&core.settings).iter().for_each(|caution| tracing::warn!("{caution}"));
    check::log_broken_sandboxes(&core.upstreams);
    let admin_url = format!("{}://{admin_address}", if admin_has_tls { "https" } else { "http" });
    greet(&gateway, &admin_url, ad_hoc, file.exists()).await?;
    if stdout().is_terminal() {
        core.journal.watch(Box::new(terminal::decision_lines()));
    }

    let file = (!ad_hoc).then(|| file.to_owned());
    let current = Current::new(gateway.clone(), tls, file, policy, notice);
    let (served, reloaded) = (current.clone(), current.clone());
    let router = admin::router(
        admin::Live {
            core: Arc::new(move || served.gateway.load().core.clone()),
            reload: Some(Arc::new(move || Box::pin(reloaded.clone().reload()))),
        },
        &token,
    );
    let watchdog = Watchdog::new(&core.settings, core.enforcer.clone());
    let (enforcer, watching) = (core.enforcer.clone(), watchdog.clone());
    let tracer = core.tracer.clone();
    let chores = [
        tokio::spawn(async move {
            if let Some(tracer) = tracer {
                tracer.run().await
            }
        }),
        tokio::spawn(watching.run()),
        tokio::spawn(async move { _ = tokio::join!(enforcer.sweep(), enforcer.follow_log()) }),
    ];
    // The admin port outlasts the drain, so that a call can be revoked to the last.
    let admin_tls = if admin_has_tls { current.tls.clone() } else { Default::default() };
    let local = local_socket.map(|socket| (socket, Default::default()));
    for (socket, tls) in local.into_iter().chain([(admin_socket, admin_tls)]) {
        let for_admin =
            Listener { tls, limits, draining: Default::default(), work: Default::default() };
        let router = router.clone();
        tokio::spawn(for_admin.serve(socket, move |request, _| {
            let answer = router.clone().oneshot(request);
            async { answer.await.unwrap_or_else(|never| match never {}) }
        }));
    }
    let for_clients = Listener {
        tls: current.tls.clone(),
        limits,
        draining: gateway.draining.clone(),
        work: gateway.work.clone(),
    };
    let served = current.clone();
    tokio::spawn(for_clients.serve(socket, move |request, connection| {
        gateway::handle(served.gateway.load_full(), request, connection)
    }));

    let mut asked_to_stop =
        async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    loop {
        tokio::select! {
            () = asked_to_stop() => break,
            // Without a file it can only mean that the terminal has gone.
            _ = hangup.recv() => match ad_hoc {
                true => break,
                false => if current.clone().reload().await.is_ok() {
                    core.authority.note(Event::new(Happening::Reloaded, clock::new_id(), None, std::iter::empty()));
                },
            },
        }
    }
    tracing::info!("draining; a second signal stops at once");
    tokio::select! { () = gateway.drain() => {}, () = asked_to_stop() => {} }
    chores.iter().for_each(JoinHandle::abort);
    watchdog.close().await;
    _ = std::fs::remove_file(state.admin_address());
    core.journal.close().await;
    if let Some(tracer) = &core.tracer {
        tracer.flush().await;
    }
    Ok(())
}

fn without_config(url: Option<String>, command: Vec<String>) -> Result<Settings, BoxError> {
    state::home::prepare()?;
    let mut settings = Settings::ad_hoc(url, command)?;
    let served = Served::all(&settings).into_iter().map(Served::into_path).collect();
    settings.others = state::home::neighbours(served);
    let remedy = "give it another folder, such as a subfolder, or move that out of this one \
                  (XDG_STATE_HOME says where state is kept)";
    match crate::config::overreach(&settings, remedy) {
        Some((_, problem)) => Err(problem.into()),
        None => Ok(settings),
    }
}

async fn lock_store(settings: &Settings, secret: &Secret) -> Result<Embedded, FileError> {
    let (state, deadline) = (StateDir(settings), Instant::now() + STORE_WAIT);
    while Instant::now() < deadline {
        if let Some(store) = open::embedded(settings, secret)? {
            _ = std::fs::remove_file(state.admin_address());
            return Ok(store);
        }
        sleep(Duration::from_millis(50)).await;
    }
    Err(FileError::new(
        &state.store(),
        "another gateway has it open; stop that one, or use another folder or `state_dir`",
    ))
}

fn bind(address: SocketAddr, setting: &str) -> Result<TcpListener, BoxError> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen()
        .map_err(|error| format!("cannot listen on {address}: {error}; change {setting}").into())
}

/// A key is printed only without a config file, where the output is a terminal and not a log.
async fn greet(gateway: &Gateway, admin: &str, ad_hoc: bool, has_file: bool) -> Outcome {
    let (core, mut text) =
        (&gateway.core, format!("leasegate {} is running.\n\n", env!("CARGO_PKG_VERSION")));
    let url = |name: &str| format!("{}/{name}/mcp", gateway.site.url);
    text.extend(core.settings.upstreams.keys().map(|name| format!("  MCP    {}\n", url(name))));
    text += &format!("  Admin  {admin}\n");
    if ad_hoc {
        text += &format!("  State  {}\n", core.settings.state_dir.display());
    }
    let has_keys = !core.identities.keys.list().await.is_ok_and(|keys| keys.is_empty());
    let flag = if ad_hoc && has_file { " --no-config" } else { "" };
    let another = format!("leasegate keys create --principal NAME{flag}");
    if ad_hoc {
        let key = match has_keys {
            true => {
                text += &format!(
                    "\nUse a key that was made in this folder, or make another: {another}\n"
                );
                "YOUR_KEY".to_owned()
            }
            false => {
                let first = Identity { principal: "me".into(), ..Identity::default() };
                let (_, key) = core.identities.create_key(first, None).await?;
                text += &format!(
                    "  Key    {key}\n\nThe key is shown only this once. To make another: {another}\n"
                );
                key
            }
        };
        let server = json!({ "type": "http", "url": url(Settings::AD_HOC), "headers": { "Authorization": format!("Bearer {key}") } });
        text += &format!(
            "\nPaste this into your MCP client's settings:\n\n{:#}\n",
            json!({ "mcpServers": { "leasegate": server } })
        );
    } else if !has_keys && core.settings.issuers.is_empty() {
        text += &format!("\nNobody has a key yet. To make one: {another}\n");
    }
    say(text);
    Ok(())
}
