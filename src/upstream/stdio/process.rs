//! The life of one process: its start, the two pipes, and its end.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use serde_json::json;
use tokio::{
    io::AsyncWriteExt,
    process::{ChildStdin, ChildStdout},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Launch, Pool,
    child::Group,
    output::{Output, Read},
    queued::Queued,
    session::Session,
    slots::Slot,
    spares::{Handle, Started},
    switchboard::Exchange,
};
use crate::{
    lease::Route,
    mcp::{Kind, RequestId, events},
    upstream::{Failure, Incoming, MessageKind, Roots, To, own},
};

/// Messages that wait for the process to read its input.
const QUEUE_LENGTH: usize = 1024;
/// How long the output is still read after the program has ended.
const LAST_WORDS: Duration = Duration::from_millis(200);
/// How long calls wait for a new process to ask for its roots, and then for it to apply them.
const ROOTS_WAIT: Duration = Duration::from_millis(500);
const ROOTS_SETTLE: Duration = Duration::from_millis(100);

/// A long message is written in pieces, so that it is not held twice.
const PIECE_BYTES: usize = 64 << 10;

const INITIALIZED: &[u8] = br#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#;

/// Dropping it ends the process.
pub(super) struct Process {
    pub(super) queue: mpsc::Sender<Queued>,
    pub(super) handle: Arc<Handle>,
    pub(super) started: Instant,
    _wanted: DropGuard,
}

/// What a new process starts from.
pub(super) enum Room {
    Spare(Box<Started>, Slot),
    Free(Slot),
    /// The slot that a reaped process is about to leave.
    Soon,
}

/// The session's `initialize`, which each later process is sent first.
#[derive(Clone)]
pub(super) struct Handshake {
    pub(super) id: RequestId,
    pub(super) request: Bytes,
}

struct Input {
    pipe: ChildStdin,
    /// Answers to `roots/list` and `ping`, which go ahead of the queue.
    asked_roots: mpsc::Receiver<String>,
}

struct Life {
    pool: Arc<Pool>,
    session: Arc<Session>,
    launch: Arc<Launch>,
    generation: u64,
    handle: Arc<Handle>,
    unwanted: CancellationToken,
}

impl Process {
    pub(super) fn start(
        pool: &Arc<Pool>,
        session: &Arc<Session>,
        generation: u64,
        rest: Duration,
        room: Room,
        replay: Option<Handshake>,
    ) -> Self {
        let ((queue, queued), unwanted) = (mpsc::channel(QUEUE_LENGTH), CancellationToken::new());
        let (spare, slot) = match room {
            Room::Spare(started, slot) => (Some(*started), Some(slot)),
            Room::Free(slot) => (None, Some(slot)),
            Room::Soon => (None, None),
        };
        let launch = session.launch();
        let handle =
            spare.as_ref().map_or_else(|| Handle::new(&launch), |spare| spare.handle.clone());
        let life = Life {
            pool: pool.clone(),
            session: session.clone(),
            launch,
            generation,
            handle: handle.clone(),
            unwanted: unwanted.clone(),
        };
        pool.living.insert((session.id, generation), (session.clone(), handle.clone()));
        pool.processes.spawn(async move {
            let ready = async {
                sleep(rest).await;
                match slot {
                    Some(slot) => Some(slot),
                    None => life.pool.slots.take().await,
                }
            };
            match life.unwanted.run_until_cancelled(ready).await {
                Some(Some(_slot)) => life.run(spare, queued, replay).await,
                _ => _ = OptionFuture::from(spare.map(|spare| spare.end(&life.pool))).await,
            }
            if life.session.started().is_none() {
                life.session.board.forget_backlog();
            }
            life.handle.dead.cancel();
            life.pool.living.remove(&(life.session.id, generation));
        });
        Self { queue, handle, started: Instant::now(), _wanted: unwanted.drop_guard() }
    }

    pub(super) fn write(&self, message: Queued) -> Result<(), Failure> {
        let queued = self.queue.try_send(message);
        queued.map_err(|_| Failure::Busy("the server's process is not reading its input"))
    }
}

impl Life {
    async fn run(
        &self,
        spare: Option<Started>,
        mut queued: mpsc::Receiver<Queued>,
        replay: Option<Handshake>,
    ) {
        let Some(mut group) = self.serve(spare, &mut queued, replay, None).await else { return };
        // A program that holds a lock or a port cannot run twice, and clients leave sessions open.
        if let Some(request) = self.session.unanswered_handshake()
            && self.pool.end_left_sessions(&self.session).await
        {
            group.end(&self.handle.kill, false).await;
            while queued.try_recv().is_ok() {}
            let Some(second) = self.serve(None, &mut queued, None, Some(request)).await else {
                return;
            };
            group = second;
        }
        let (Pool { name, settings, .. }, program) = (&*self.pool, &self.launch);
        let crashed = self.lost();
        if let (true, Some(status)) = (crashed, self.handle.end(&self.pool, group).await) {
            let hint = if settings.load().show_stderr {
                ""
            } else {
                "; `show_stderr = true` shows its log"
            };
            let cause = program.missing_path().map(|path| {
                format!(
                    "; it is given {path}, which does not exist for this caller, so create that \
                     path"
                )
            });
            let cause = cause.unwrap_or_default();
            tracing::warn!("upstream {name}: its process ended ({status}){cause}{hint}");
        }
    }

    /// Starts the program, sends it the `first` message and the rest, and returns when it has ended
    /// or is no longer wanted. Returns `None` if it cannot be started.
    async fn serve(
        &self,
        spare: Option<Started>,
        queued: &mut mpsc::Receiver<Queued>,
        replay: Option<Handshake>,
        first: Option<Bytes>,
    ) -> Option<Group> {
        let started =
            spare.map_or_else(|| Started::new(&self.pool, &self.launch, self.handle.clone()), Ok);
        let Started { mut group, input, output, .. } = match started {
            Ok(started) => started,
            Err(error) => {
                let (name, program) = (&self.pool.name, &self.launch.name);
                tracing::error!("upstream {name}: cannot start `{program}`: {error}");
                self.lost();
                return None;
            }
        };
        let (ask_roots, asked_roots) = mpsc::channel(QUEUE_LENGTH);
        let exited = async {
            group.exited().await;
            sleep(LAST_WORDS).await;
        };
        let fed = async {
            let mut input = Input { pipe: input, asked_roots };
            if let Some(first) = first {
                input.write(&first).await;
            }
            self.feed(input, queued, replay).await;
            sleep(LAST_WORDS).await;
        };
        let ping = || _ = ask_roots.try_send(self.ping());
        tokio::select! {
            biased;
            () = self.unwanted.cancelled() => {}
            () = self.listen(output, &ask_roots) => {}
            () = exited => {}
            () = fed => {}
            () = self.handle.silence.send_pings(ping) => {}
            () = self.handle.silence.lasts(|| self.pool.timeout(), ping) => tracing::warn!(
                "upstream {}: its process answered neither a call nor a ping within `timeout`, so \
                 it is replaced",
                self.pool.name
            ),
        }
        Some(group)
    }

    /// The stateless revision has no `ping`. Nobody waits for the answer.
    fn ping(&self) -> String {
        let (caller, stateless) = (self.session.caller(), self.session.stateless);
        let to = To { caller: &caller, route: &Route { stateless, ..Route::default() } };
        let method = if stateless { "server/discover" } else { "ping" };
        let request = own::request(to, MessageKind::Call, method, json!({}));
        String::from_utf8_lossy(&request.body).into_owned()
    }

    fn lost(&self) -> bool {
        let crashed = self.session.lost(self.generation);
        if crashed {
            self.pool.note_crash(self.session.owner);
            if !self.session.stateless {
                self.launch.probe.forget();
            }
        }
        crashed
    }

    /// Ends when the process stops taking input.
    async fn feed(
        &self,
        mut input: Input,
        queued: &mut mpsc::Receiver<Queued>,
        replay: Option<Handshake>,
    ) -> Option<()> {
        let mut awaits_roots = !self.launch.roots.is_empty() && !self.session.stateless;
        if let Some(Handshake { id, request }) = replay {
            let (mut exchange, request) = Exchange::open(
                &self.session,
                MessageKind::Initialize(id),
                request,
                String::new(),
                usize::MAX,
            );
            input.write(&request.take().await?).await?;
            loop {
                let next = tokio::select! {
                    next = exchange.next() => next.ok()?,
                    answer = input.asked_roots.recv() => {
                        input.write(answer?.as_bytes()).await?;
                        continue;
                    }
                };
                match next {
                    Incoming::Message(answer, _) if answer.kind == Kind::Answer => {
                        break answer.result().map(drop)?;
                    }
                    Incoming::End => return None,
                    _ => {}
                }
            }
            input.write(INITIALIZED).await?;
            if std::mem::take(&mut awaits_roots) {
                input.settle_roots().await?;
            }
        }
        loop {
            let next = tokio::select! {
                biased;
                answer = input.asked_roots.recv() => {
                    input.write(answer?.as_bytes()).await?;
                    continue;
                }
                next = queued.recv() => next?,
            };
            let Some(message) = next.take().await else { continue };
            input.write(&message).await?;
            if awaits_roots && memchr::memmem::find(&message, b"initialized\"").is_some() {
                awaits_roots = false;
                input.settle_roots().await?;
            }
        }
    }

    /// Ends with the output. What is not a message, such as a log line, is skipped.
    async fn listen(&self, output: ChildStdout, ask_roots: &mpsc::Sender<String>) {
        let (board, mut has_served) = (&self.session.board, false);
        let mut output =
            Output::new(output, self.pool.limits, self.session.clone(), self.handle.clone());
        while let Some((read, rest)) = output.next().await {
            output = rest;
            if !matches!(read, Read::Noise) {
                self.handle.silence.heard();
            }
            match read {
                Read::Message(message) if message.method() == Roots::METHOD => {
                    let answer = message.id().map(|id| self.launch.roots.answer(id.raw()));
                    _ = answer.map(|answer| ask_roots.try_send(answer));
                }
                Read::Message(ping)
                    if ping.kind == Kind::Request
                        && ping.method() == "ping"
                        && !board.can_ask_client() =>
                {
                    _ = ask_roots.try_send(own::answer_for_client(&ping));
                }
                Read::Message(message) => {
                    // Worked out first, since a session is locked before its board.
                    let parent = self.session.parent.as_ref();
                    let names =
                        parent.map(|parent| (self.session.process_name(), parent.process_name()));
                    let is_answer = board.route(message, !self.session.stateless, |message| {
                        match parent.zip(names.clone()) {
                            Some((parent, (own, theirs))) => {
                                parent.board.pass_for(own, message, theirs)
                            }
                            None => Some(message),
                        }
                    });
                    if is_answer && !std::mem::replace(&mut has_served, true) {
                        self.pool.crashes.remove(&self.session.owner);
                    }
                }
                Read::Failed(failure, edges) => board.fail_named(&edges, failure),
                Read::Noise => {}
            }
        }
    }
}

impl Input {
    async fn write(&mut self, message: &[u8]) -> Option<()> {
        let mut pieces = message.chunks(PIECE_BYTES).peekable();
        while let Some(piece) = pieces.next() {
            let mut line = Vec::with_capacity(piece.len() + 1);
            events::put_in_line(&mut line, piece);
            line.extend(pieces.peek().is_none().then_some(b'\n'));
            self.pipe.write_all(&line).await.ok()?;
        }
        Some(())
    }

    /// A server asks for its roots once it is initialized, and serves calls without them meanwhile.
    async fn settle_roots(&mut self) -> Option<()> {
        if let Ok(answer) = timeout(ROOTS_WAIT, self.asked_roots.recv()).await {
            self.write(answer?.as_bytes()).await?;
            sleep(ROOTS_SETTLE).await;
        }
        Some(())
    }
}
