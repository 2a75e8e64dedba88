//! The egress fence: a forward proxy that knows each process by its credentials.

mod address;
mod pass;
mod proxy;
mod rules;

use std::{
    io,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use base64::prelude::*;
use dashmap::DashMap;
use futures_util::future::BoxFuture;
use moka::sync::Cache;
use parking_lot::Mutex;
pub(super) use pass::Pass;
use tempfile::TempDir;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UnixListener},
    sync::{Semaphore, watch},
};
use tokio_util::task::AbortOnDropHandle;

use self::rules::Rules;
use crate::{
    config::Egress,
    secret::{random_token, sha256},
};

const USER: &str = "leasegate";
/// The limit on connections from all processes of one upstream. One more is closed at once.
const MAX_CONNECTIONS: usize = 4096;
/// A process that outlived its group is known for so long, so that its tries are put on record.
const REMEMBER: Duration = Duration::from_secs(3600);
const MAX_REMEMBERED: u64 = 1000;
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

type Resolver =
    dyn Fn(String) -> BoxFuture<'static, io::Result<Vec<std::net::IpAddr>>> + Send + Sync;

pub(super) struct Proxy {
    upstream: Arc<str>,
    rules: watch::Sender<Arc<Rules>>,
    slots: Arc<Semaphore>,
    resolver: Box<Resolver>,
    /// The passes of running processes, by the hash of their credentials.
    passes: DashMap<[u8; 32], Arc<Pass>>,
    former: Cache<[u8; 32], Arc<Pass>>,
    /// Each is opened for the first process that needs it. After a reload, both may be in use.
    port: Mutex<Option<Open>>,
    socket: Mutex<Option<Open>>,
}

/// Where the proxy listens.
#[derive(Clone)]
pub(super) enum Door {
    Port(u16),
    /// A sandbox reaches the proxy by a Unix socket, since it shares no network.
    Socket(PathBuf),
}

struct Open {
    door: Door,
    _task: AbortOnDropHandle<()>,
    _folder: Option<TempDir>,
}

impl Proxy {
    pub(super) fn new(upstream: &Arc<str>, egress: Egress, gateway: Option<&str>) -> Self {
        let resolve = async |name: String| {
            Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect())
        };
        Self {
            upstream: upstream.clone(),
            rules: watch::Sender::new(Rules::new(egress, gateway).into()),
            slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            resolver: Box::new(move |name| Box::pin(resolve(name))),
            passes: DashMap::new(),
            former: Cache::builder().max_capacity(MAX_REMEMBERED).time_to_live(REMEMBER).build(),
            port: Mutex::default(),
            socket: Mutex::default(),
        }
    }

    /// Cuts each connection that the new rules do not allow. Without `egress`, the lists stay.
    pub(super) fn set_rules(&self, egress: Option<Egress>, gateway: Option<&str>) {
        let egress = egress.unwrap_or_else(|| self.rules.borrow().egress.clone());
        self.rules.send_replace(Rules::new(egress, gateway).into());
    }

    /// Credentials for a new process, which work until [`Self::withdraw`].
    pub(super) fn admit(self: &Arc<Self>, pass: &Arc<Pass>, sandbox: bool) -> io::Result<Door> {
        let mut open = if sandbox { self.socket.lock() } else { self.port.lock() };
        let open = match &mut *open {
            Some(open) => open,
            None => open.insert(self.listen(sandbox)?),
        };
        self.passes.insert(key(&pass.credentials), pass.clone());
        Ok(open.door.clone())
    }

    /// Cuts all that the process has open.
    pub(super) async fn withdraw(&self, pass: &Arc<Pass>) {
        if pass.was_cancelled() {
            self.former.insert(key(&pass.credentials), pass.clone());
        }
        self.passes.remove(&key(&pass.credentials));
        pass.close().await;
    }

    /// `header` is the request's `Proxy-Authorization`.
    fn pass_for(&self, header: &str) -> Option<Arc<Pass>> {
        let (_, coded) = header.split_once(' ').filter(|(s, _)| s.eq_ignore_ascii_case("basic"))?;
        let key = key(str::from_utf8(&BASE64_STANDARD.decode(coded.trim()).ok()?).ok()?);
        self.passes.get(&key).map(|pass| pass.clone()).or_else(|| self.former.get(&key))
    }

    fn listen(self: &Arc<Self>, sandbox: bool) -> io::Result<Open> {
        let proxy = Arc::downgrade(self);
        if sandbox {
            // Not in the state folder, whose path may be too long for a socket.
            let folder = tempfile::Builder::new().prefix("leasegate-").tempdir()?;
            let path = folder.path().join("proxy");
            let socket = Arc::new(UnixListener::bind(&path)?);
            let task = tokio::spawn(serve(proxy, move || {
                let socket = socket.clone();
                async move { Ok(socket.accept().await?.0) }
            }));
            let (door, _task) = (Door::Socket(path), AbortOnDropHandle::new(task));
            return Ok(Open { door, _task, _folder: Some(folder) });
        }
        let socket = std::net::TcpListener::bind("127.0.0.1:0")?;
        socket.set_nonblocking(true)?;
        let door = Door::Port(socket.local_addr()?.port());
        let socket = Arc::new(TcpListener::from_std(socket)?);
        let task = tokio::spawn(serve(proxy, move || {
            let socket = socket.clone();
            async move { socket.accept().await.and_then(|(s, _)| s.set_nodelay(true).map(|()| s)) }
        }));
        Ok(Open { door, _task: AbortOnDropHandle::new(task), _folder: None })
    }

    pub(super) fn shut_down(&self) {
        self.port.lock().take();
        self.socket.lock().take();
    }
}

async fn serve<S, F>(proxy: Weak<Proxy>, accept: impl Fn() -> F)
where
    F: Future<Output = io::Result<S>>,
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    loop {
        match (accept().await, proxy.upgrade()) {
            (Ok(stream), Some(proxy)) => {
                if let Ok(slot) = proxy.slots.clone().try_acquire_owned() {
                    tokio::spawn(proxy::converse(proxy, stream, slot));
                }
            }
            (Err(_), ..) => tokio::time::sleep(ACCEPT_PAUSE).await,
            _ => {}
        }
    }
}

fn new_credentials() -> String {
    format!("{USER}:{}", random_token())
}

fn key(credentials: &str) -> [u8; 32] {
    sha256(credentials.as_bytes())
}

#[cfg(test)]
mod tests;
