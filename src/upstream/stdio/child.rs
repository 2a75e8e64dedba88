//! A program in a process group of its own, which ends with the gateway however that ends.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    process::{Child, ChildStdin, ChildStdout, Command},
    time::timeout,
};

use crate::upstream::Roots;

/// Leads the group, and kills it when the gateway's end of its input closes. The kernel closes
/// that even after `kill -9`.
const KEEPER: &str = "trap '' HUP INT TERM; read _; kill -s KILL 0";

/// How long a program gets to end after its input closes, and again after SIGTERM.
const GRACE: Duration = Duration::from_millis(500);

/// What a program inherits, besides `LC_*`. Proxy settings count in either letter case.
const INHERITED: &[&str] = &[
    "PATH",
    "HOME",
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

/// How to start the program for one place.
#[derive(PartialEq)]
pub(in crate::upstream) struct Launch {
    pub(in crate::upstream) name: String,
    pub(in crate::upstream) arguments: Vec<String>,
    pub(in crate::upstream) env: BTreeMap<String, String>,
    pub(in crate::upstream) folder: PathBuf,
    pub(in crate::upstream) roots: Roots,
}

pub(super) struct Group {
    keeper: Child,
    id: Pid,
    program: Child,
}

impl Group {
    pub(super) fn start(
        program: &Launch,
        show_stderr: bool,
    ) -> io::Result<(Self, ChildStdin, ChildStdout)> {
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
        let mut child = Command::new(&program.name)
            .args(&program.arguments)
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| is_inherited(name)))
            .envs(&program.env)
            .current_dir(&program.folder)
            .process_group(id.as_raw_pid())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(if show_stderr { Stdio::inherit() } else { Stdio::null() })
            .spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or_else(missing)?;
        Ok((Self { keeper, id, program: child }, input, output))
    }

    pub(super) async fn exited(&mut self) {
        _ = self.program.wait().await;
    }

    /// Ends the whole group. The program's input must be closed already.
    pub(super) async fn end(mut self) -> Option<ExitStatus> {
        for signal in [Signal::TERM, Signal::KILL] {
            _ = timeout(GRACE, self.program.wait()).await;
            // The keeper is not reaped yet, so the id cannot have gone to another group.
            _ = kill_process_group(self.id, signal);
        }
        // The program itself may have left the group.
        _ = self.program.start_kill();
        _ = self.keeper.wait().await;
        self.program.wait().await.ok()
    }
}

fn is_inherited(name: &OsString) -> bool {
    name.to_str().is_some_and(|name| {
        let is_proxy = |known: &&str| known.ends_with("_PROXY") && known.eq_ignore_ascii_case(name);
        name.starts_with("LC_") || INHERITED.contains(&name) || INHERITED.iter().any(is_proxy)
    })
}
