//! A program in a process group of its own, which ends with the gateway however that ends.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io,
    path::PathBuf,
    pin::pin,
    process::{ExitStatus, Stdio},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::{
    process::{Child, ChildStdin, ChildStdout, Command},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    probe::Probe,
    processes,
    sandbox::{OWN_BINARY, RELAY_PORT, Sandbox},
    shape::Shape,
    stderr::Stderr,
};
use crate::{
    config::{OwnFiles, Reach, spellings},
    upstream::{Roots, egress::Door},
};

/// Leads the group, and kills it when the gateway's end of its input closes. The kernel closes
/// that even after `kill -9`.
const KEEPER: &str = "trap '' HUP INT TERM; read _; kill -s KILL 0";

/// How long a program gets to end after its input closes, and again after SIGTERM.
const GRACE: Duration = Duration::from_millis(500);
/// One whose calls have all finished gets as long as the SDKs give it, to save what it has.
const IDLE_GRACE: Duration = Duration::from_secs(2);

/// A write to a hung disk can put off death by SIGKILL. After this long, that is logged.
const DYING_TIME: Duration = Duration::from_secs(30);

/// What a program inherits, besides `LC_*`. Proxy settings count in either letter case.
const INHERITED: &[&str] = &[
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "TERM",
    "TMPDIR",
    "TZ",
    "LANG",
    "LANGUAGE",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
];

/// How to start the program for one destination.
pub(in crate::upstream) struct Launch {
    pub(in crate::upstream) name: String,
    pub(in crate::upstream) arguments: Vec<String>,
    pub(in crate::upstream) env: BTreeMap<String, String>,
    pub(in crate::upstream) folder: PathBuf,
    pub(in crate::upstream) roots: Roots,
    pub(in crate::upstream) sandbox: Option<Sandbox>,
    pub(in crate::upstream) shape: Shape,
    /// The files that the program must not be given. This is `None` with a sandbox, which hides
    /// them itself.
    pub(in crate::upstream) own_files: Option<Arc<OwnFiles>>,
    pub(in crate::upstream) not_folders: Vec<String>,
    /// Paths that the gateway does not make, each also as it was written, which names nobody.
    pub(in crate::upstream) expected: Vec<(PathBuf, String)>,
    /// Where its paths led when it was made, and whether to the gateway's files.
    pub(in crate::upstream) seen: (Vec<PathBuf>, bool),
    /// They led elsewhere when one of its processes started.
    pub(in crate::upstream) has_moved: AtomicBool,
    pub(in crate::upstream) probe: Probe,
}

/// What the upstream adds to each launch.
pub(super) struct Surroundings<'a> {
    pub(super) shows_stderr: &'a Arc<AtomicBool>,
    /// Where the egress proxy listens, and the process's credentials for it.
    pub(super) proxy: Option<(Door, &'a str)>,
    /// The gateway's URL, at which the program shows its permits.
    pub(super) gateway: Option<&'a str>,
}

pub(super) struct Group {
    keeper: Child,
    id: Pid,
    program: Child,
    stderr: Stderr,
    has_sandbox: bool,
}

/// The limit on open files that the gateway had before it raised its own.
static DESCRIPTOR_LIMIT: OnceLock<u64> = OnceLock::new();

/// Programs start with this `limit`. Some close every descriptor up to theirs, or use `select`.
pub(crate) fn restore_descriptor_limit(limit: u64) {
    _ = DESCRIPTOR_LIMIT.set(limit);
}

impl Launch {
    /// This blocks.
    pub(in crate::upstream) fn resolved(self) -> Self {
        Self { seen: (self.real_paths(), self.keeps_off_own_files().is_err()), ..self }
    }

    /// The file that its command names.
    pub(super) fn program(&self) -> io::Result<PathBuf> {
        let path = self.env.get("PATH").map(OsString::from).or_else(|| std::env::var_os("PATH"));
        which::which_in(&self.name, path, &self.folder).map_err(io::Error::other)
    }

    /// A likely reason for its process to end at once.
    pub(super) fn missing_path(&self) -> Option<&str> {
        self.expected.iter().find(|(path, _)| !path.exists()).map(|(_, written)| &**written)
    }

    /// A caller's name, or a link that was made since the config was read, may lead to them.
    fn keeps_off_own_files(&self) -> io::Result<()> {
        match self.own_files.as_ref().and_then(|own| self.reach().exposure(own)) {
            Some(found) => Err(io::Error::other(found.without_names())),
            None => Ok(()),
        }
    }

    fn real_paths(&self) -> Vec<PathBuf> {
        let mounts = self.sandbox.iter().flat_map(|own| own.readable.iter().chain(&own.writable));
        let folders = mounts.chain([&self.folder]).filter_map(|own| spellings(own).last());
        self.reach().resolved().chain(folders).collect()
    }

    fn reach(&self) -> Reach {
        let reach = Reach::of(&self.name, &self.arguments, &self.env, &self.folder);
        reach.without(&self.not_folders).with(self.roots.paths())
    }
}

/// Two are equal if they give the same process.
impl PartialEq for Launch {
    fn eq(&self, other: &Self) -> bool {
        let Self { name, arguments, env, folder, roots, sandbox, shape, seen, .. } = self;
        let have_stayed = || !self.has_moved.load(Relaxed) && !other.has_moved.load(Relaxed);
        std::ptr::eq(self, other)
            || (have_stayed()
                && *shape == other.shape
                && (name, arguments, env, folder, roots, sandbox, seen)
                    == (
                        &other.name,
                        &other.arguments,
                        &other.env,
                        &other.folder,
                        &other.roots,
                        &other.sandbox,
                        &other.seen,
                    ))
    }
}

impl Group {
    /// With a sandbox, this is the id of bubblewrap.
    pub(super) fn pid(&self) -> Option<u32> {
        self.program.id()
    }

    pub(super) fn start(
        program: &Launch,
        surroundings: &Surroundings<'_>,
    ) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        program.keeps_off_own_files()?;
        program.has_moved.fetch_or((program.real_paths(), false) != program.seen, Relaxed);
        if !program.folder.is_dir() {
            let folder = program.folder.display();
            return Err(io::Error::other(format!("there is no folder {folder}; correct `cwd`")));
        }
        let mut command = command(program, surroundings)?;
        let missing = || io::Error::other("the process has no id or no pipes");
        let keeper = Command::new("/bin/sh")
            .args(["-c", KEEPER])
            .env_clear()
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let id =
            keeper.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)).ok_or_else(missing)?;
        let mut child = command
            .process_group(id.as_raw_pid())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or_else(missing)?;
        let stderr = child.stderr.take().ok_or_else(missing)?;
        let stderr = Stderr::read(stderr, surroundings.shows_stderr.clone());
        Ok((
            Self { keeper, id, program: child, stderr, has_sandbox: program.sandbox.is_some() },
            input,
            output,
        ))
    }

    pub(super) async fn exited(&mut self) {
        _ = self.program.wait().await;
    }

    pub(super) fn has_exited(&mut self) -> bool {
        !matches!(self.program.try_wait(), Ok(None))
    }

    /// Returns when the whole group is dead. The program's input must be closed already. `kill`
    /// cuts its grace time short.
    pub(super) async fn end(
        mut self,
        kill: &CancellationToken,
        is_idle: bool,
    ) -> Option<ExitStatus> {
        let time = if is_idle { IDLE_GRACE } else { GRACE };
        // The keeper is not reaped yet, so the id cannot have gone to another group.
        let grace = async {
            _ = timeout(time, self.program.wait()).await;
            // bubblewrap would die of the signal, and pass nothing on.
            let target = match self.program.id().filter(|_| self.has_sandbox) {
                Some(bwrap) => tokio::task::spawn_blocking(move || processes::grandchild(bwrap))
                    .await
                    .ok()
                    .flatten(),
                None => None,
            };
            _ = kill_process_group(target.unwrap_or(self.id), Signal::TERM);
            _ = timeout(time, self.program.wait()).await;
        };
        kill.run_until_cancelled(grace).await;
        _ = kill_process_group(self.id, Signal::KILL);
        // The program itself may have left the group.
        _ = self.program.start_kill();
        let dead = async {
            _ = self.keeper.wait().await;
            let (status, id) = (self.program.wait().await.ok(), self.id);
            while test_kill_process_group(id).is_ok()
                && tokio::task::spawn_blocking(move || processes::has_living(id))
                    .await
                    .unwrap_or(true)
            {
                sleep(Duration::from_millis(2)).await;
            }
            self.stderr.finish().await;
            status
        };
        let mut dead = pin!(dead);
        if let Ok(status) = timeout(DYING_TIME, &mut dead).await {
            return status;
        }
        tracing::error!("a process has outlived SIGKILL by {DYING_TIME:?}");
        dead.await
    }
}

fn command(launch: &Launch, surroundings: &Surroundings<'_>) -> io::Result<Command> {
    let socket = match &surroundings.proxy {
        Some((Door::Socket(path), _)) => Some(&**path),
        _ => None,
    };
    let mut line = match &launch.sandbox {
        Some(sandbox) => sandbox.command(launch, socket)?,
        None => vec![launch.name.clone().into()],
    };
    if let Some(limit) = DESCRIPTOR_LIMIT.get() {
        if launch.sandbox.is_none() {
            launch.program()?;
        }
        // This name still works after an upgrade has replaced the file.
        let own = if cfg!(target_os = "linux") {
            Some("/proc/self/exe".into())
        } else {
            OWN_BINARY.clone()
        };
        let words = ["with-descriptors", &limit.to_string(), "--"].map(OsString::from);
        line.splice(..0, [own.ok_or(io::ErrorKind::NotFound)?.into()].into_iter().chain(words));
    }
    let (program, first) = line.split_first().ok_or(io::ErrorKind::NotFound)?;
    let mut command = Command::new(program);
    command.args(first).args(&launch.arguments).current_dir(&launch.folder).env_clear();
    let is_fenced = surroundings.proxy.is_some() || launch.sandbox.is_some();
    let is_proxy = |name: &OsString| name.to_string_lossy().to_uppercase().ends_with("_PROXY");
    let inherits = |name: &OsString| is_inherited(name) && !(is_fenced && is_proxy(name));
    command.envs(std::env::vars_os().filter(|(name, _)| inherits(name)));
    if launch.sandbox.is_some() {
        command.env("HOME", "/tmp").env("TMPDIR", "/tmp");
    }
    command.envs(surroundings.gateway.map(|url| ("LEASEGATE_URL", url))).envs(&launch.env);
    if let Some((door, credentials)) = &surroundings.proxy {
        let port = if let Door::Port(port) = door { *port } else { RELAY_PORT };
        let url = format!("http://{credentials}@127.0.0.1:{port}");
        for (name, value) in
            [("HTTP_PROXY", &*url), ("HTTPS_PROXY", &url), ("ALL_PROXY", &url), ("NO_PROXY", "")]
        {
            command.env(name, value).env(name.to_lowercase(), value);
        }
        // Without it, Node.js does not look at them.
        command.env("NODE_USE_ENV_PROXY", "1");
    }
    Ok(command)
}

fn is_inherited(name: &OsString) -> bool {
    name.to_str().is_some_and(|name| {
        let is_proxy = |known: &&str| known.ends_with("_PROXY") && known.eq_ignore_ascii_case(name);
        name.starts_with("LC_") || INHERITED.contains(&name) || INHERITED.iter().any(is_proxy)
    })
}
