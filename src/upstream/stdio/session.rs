//! One session with a program: its process while it has one, and what a new one must be told.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use bytes::Bytes;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{
    Launch, Pool, fence,
    process::{Handshake, Process},
    restarts::Restarts,
    spares::{self, Handle},
    switchboard::{Exchange, Switchboard},
};
use crate::{
    clock::{self, UnixMs},
    fair::Holder,
    lease::{Caller, Effect, Job, Route, Work},
    secret::Digest,
    upstream::{Failure, MessageKind, Outgoing},
};

/// A session whose `initialize` is larger is not kept past its first process.
const MAX_HANDSHAKE_BYTES: usize = 16 << 10;

pub(super) struct Session {
    pub(super) id: Uuid,
    pub(super) owner: Digest,
    pub(super) holder: Holder,
    /// Changes only while the state is locked and has no process.
    launch: ArcSwap<Launch>,
    pub(super) stateless: bool,
    pub(super) board: Switchboard,
    /// The client's session, if this one serves a single call of it.
    pub(super) parent: Option<Arc<Session>>,
    state: Mutex<State>,
}

struct State {
    /// The caller of the latest message.
    caller: Arc<Caller>,
    /// The single call.
    job: Option<Arc<Job>>,
    process: Option<Process>,
    /// Counts its processes, so that nothing meant for one reaches the next.
    generation: u64,
    handshake: Option<Handshake>,
    closed: bool,
    /// Its process is being probed, and may end without that being a crash.
    on_trial: bool,
    used: Instant,
    subscribed: bool,
    /// Tasks that run or have an unfetched result, each with the end of its TTL.
    held: HashMap<String, UnixMs>,
    restarts: Restarts,
}

impl State {
    fn running(&self) -> Option<u64> {
        self.process.is_some().then_some(self.generation)
    }
}

impl Session {
    pub(super) fn new(caller: &Arc<Caller>, launch: Arc<Launch>, stateless: bool) -> Self {
        let state = State {
            caller: caller.clone(),
            job: None,
            process: None,
            generation: 0,
            handshake: None,
            closed: false,
            on_trial: false,
            used: Instant::now(),
            subscribed: false,
            held: HashMap::new(),
            restarts: Restarts::default(),
        };
        let (id, board) = (clock::new_id(), Switchboard::default());
        Self {
            id,
            owner: caller.owner,
            holder: caller.holder,
            launch: launch.into(),
            stateless,
            board,
            parent: None,
            state: Mutex::new(state),
        }
    }

    /// A session for `job` alone, whose process is initialized as this one's was.
    pub(super) fn for_call(self: &Arc<Self>, job: &Arc<Job>) -> Result<Self, Failure> {
        let mut own = Self::new(job.execution.caller(), self.launch(), self.stateless);
        let mut state = self.state.lock();
        if state.closed || (state.handshake.is_none() && !self.stateless) {
            return Err(Failure::Gone);
        }
        state.used = Instant::now();
        own.parent = Some(self.clone());
        (own.state.get_mut().handshake, own.state.get_mut().job) =
            (state.handshake.clone(), Some(job.clone()));
        Ok(own)
    }

    pub(super) fn send(
        self: &Arc<Self>,
        pool: &Arc<Pool>,
        route: &Route,
        caller: Option<&Arc<Caller>>,
        outgoing: Outgoing,
    ) -> Result<Exchange, Failure> {
        let Outgoing { kind, body, acts, job, .. } = outgoing;
        if let Some(caller) = caller {
            self.state.lock().caller = caller.clone();
        }
        let starts = matches!(
            kind,
            MessageKind::Initialize(_)
                | MessageKind::Call(_)
                | MessageKind::Subscribe(_)
                | MessageKind::WorkNotice
        );
        if starts {
            self.wake(pool, kind, &body)?;
        }
        let mut state = self.state.lock();
        let name = self.name(state.generation);
        let pinned = route.server.as_ref().filter(|server| server.contains('.'));
        let is_past = pinned.is_some_and(|pinned| *pinned != name || state.process.is_none());
        if state.closed || (is_past && !starts) {
            return Err(Failure::Gone);
        }
        if kind != MessageKind::Listen {
            state.used = Instant::now();
        }
        // A call that might only become a task also `acts`.
        let writes = acts
            && job
                .as_ref()
                .is_none_or(|job| job.execution.request.question.access.effect != Effect::Read);
        let (running, asked) =
            (state.running(), kind.id().map_or(0, |id| clock::time_of(id.execution)));
        if writes && matches!(kind, MessageKind::Call(_)) && state.restarts.bars(asked, running) {
            return Err(Failure::Restarted);
        }
        state.subscribed |= matches!(kind, MessageKind::Subscribe(_));
        let (exchange, queued) = Exchange::open(self, kind, body, name, pool.limits.message_size);
        match (&state.process, kind) {
            (_, MessageKind::Listen | MessageKind::Close) | (None, MessageKind::Notice) => {
                queued.acknowledge()
            }
            (Some(process), _) => {
                job.into_iter().for_each(|job| fence::attach(self, job, process.handle.clone()));
                if matches!(kind, MessageKind::Call(_)) {
                    process.handle.silence.called();
                }
                let queued = queued.acting(acts);
                if writes
                    && pool.settings.load().serial_writes
                    && matches!(kind, MessageKind::Call(_))
                {
                    pool.turns.write(&self.launch.load(), process, queued);
                } else {
                    process.write(queued)?;
                }
            }
            (None, _) => return Err(if starts { Failure::Unreachable } else { Failure::Gone }),
        }
        Ok(exchange)
    }

    pub(super) fn launch(&self) -> Arc<Launch> {
        self.launch.load_full()
    }

    /// Whether its next call would reach a process of `launch`. One of another is ended for that,
    /// unless it has work.
    pub(super) fn adopt(&self, launch: &Arc<Launch>) -> bool {
        if **self.launch.load() == **launch {
            return true;
        }
        let mut state = self.state.lock();
        if **self.launch.load() != **launch {
            if state.process.is_some() && self.idleness(&state).is_none() {
                return false;
            }
            state.process = None;
            self.launch.store(launch.clone());
        }
        true
    }

    pub(super) fn take_place_of(&self, earlier: &Self) {
        let restarts = earlier.state.lock().restarts.hand_over();
        self.state.lock().restarts = restarts;
    }

    /// Returns whether a lost process is yet to be told of.
    pub(super) fn answered_tool(&self, generation: u64) -> bool {
        let mut state = self.state.lock();
        let running = state.running();
        state.restarts.answered(generation, running)
    }

    pub(super) fn lose_state(&self) {
        self.state.lock().restarts.lose();
    }

    pub(super) fn told_of_restart(&self) {
        self.state.lock().restarts.tell();
    }

    pub(super) fn process_name(&self) -> String {
        self.name(self.state.lock().generation)
    }

    pub(super) fn caller(&self) -> Arc<Caller> {
        self.state.lock().caller.clone()
    }

    /// The part of its size that its client chooses.
    pub(super) fn bytes(&self) -> usize {
        let state = self.state.lock();
        let groups =
            state.caller.identity.groups.iter().map(|group| size_of::<String>() + group.len());
        groups.sum::<usize>() + state.handshake.as_ref().map_or(0, |own| own.request.len())
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.state.lock().job.iter().any(|job| job.execution.request.terms.work == Work::Sealed)
    }

    pub(super) fn runs(&self, process: &str) -> bool {
        let state = self.state.lock();
        state.process.is_some() && self.name(state.generation) == process
    }

    pub(super) fn has_process(&self, generation: u64) -> bool {
        self.state.lock().running() == Some(generation)
    }

    /// Whether `handle` is that of its present process.
    pub(super) fn holds(&self, handle: &Arc<Handle>) -> bool {
        self.state.lock().process.as_ref().is_some_and(|own| Arc::ptr_eq(&own.handle, handle))
    }

    pub(super) fn started(&self) -> Option<Instant> {
        self.state.lock().process.as_ref().map(|process| process.started)
    }

    pub(super) fn hold(&self, task: &str, until: UnixMs) {
        let (mut state, now) = (self.state.lock(), clock::now());
        state.held.insert(task.to_owned(), until);
        state.held.retain(|_, until| *until > now);
        drop(state);
        self.end_if_spent();
    }

    /// A single call's process ends as soon as nothing needs it.
    pub(super) fn end_if_spent(&self) {
        if self.parent.is_some() {
            self.reap(Duration::ZERO);
        }
    }

    pub(super) fn is_spent(&self) -> bool {
        let state = self.state.lock();
        self.parent.is_some() && state.generation > 0 && state.process.is_none()
    }

    /// Kills the process, with no grace time. The session's next call gets a new process.
    pub(super) fn kill(&self, handle: &Arc<Handle>, failure: Failure) {
        let mut state = self.state.lock();
        handle.kill.cancel();
        if state.process.take_if(|process| Arc::ptr_eq(&process.handle, handle)).is_some() {
            state.held.clear();
            self.board.fail_calls(failure);
        }
    }

    pub(super) fn set_on_trial(&self, on_trial: bool) {
        self.state.lock().on_trial = on_trial;
    }

    pub(super) fn is_anonymous(&self) -> bool {
        self.state.lock().caller.is_anonymous()
    }

    pub(super) fn is_on_trial(&self) -> bool {
        self.state.lock().on_trial
    }

    pub(super) fn touch(&self) {
        self.state.lock().used = Instant::now();
    }

    /// `None` unless it has a process that nothing needs.
    pub(super) fn idle_for(&self) -> Option<Duration> {
        self.idleness(&self.state.lock())
    }

    /// `None` while it has a process.
    pub(super) fn asleep_for(&self) -> Option<Duration> {
        let state = self.state.lock();
        state.process.is_none().then(|| state.used.elapsed())
    }

    /// Ends the process if it has been idle that long.
    pub(super) fn reap(&self, idle: Duration) -> bool {
        let mut state = self.state.lock();
        self.idleness(&state).is_some_and(|time| time >= idle) && state.process.take().is_some()
    }

    /// Ends the process unless a call or a task needs it. Returns whether the session had subscribed
    /// to a resource, or `None` if nothing was ended.
    pub(super) fn end_if_done(&self) -> Option<bool> {
        let mut state = self.state.lock();
        let is_done = !self.has_work(&state);
        state.process.take_if(|_| is_done).map(|_| state.subscribed)
    }

    /// How many tasks run in its process, or have a result that only the process has.
    pub(super) fn tasks(&self) -> usize {
        let now = clock::now();
        self.state.lock().held.values().filter(|until| **until > now).count()
    }

    /// Ends the process of a session that its client seems to have left without a word: nothing
    /// runs in it, and no stream is open. Returns the process.
    pub(super) fn give_way(&self) -> Option<Arc<Handle>> {
        let mut state = self.state.lock();
        let is_left = self.idleness(&state).is_some() && !self.board.has_stream();
        state.process.take_if(|_| is_left).map(|process| process.handle.clone())
    }

    /// Ends the process though it has work. Returns whether there was one.
    pub(super) fn preempt(&self) -> bool {
        let mut state = self.state.lock();
        let had_process = state.process.take().is_some();
        state.held.clear();
        self.board.fail_calls(Failure::Broken(
            "the server's process was stopped, because this caller had more than its share of \
             `max_processes`",
        ));
        had_process
    }

    /// The `initialize` that its first process has yet to answer.
    pub(super) fn unanswered_handshake(&self) -> Option<Bytes> {
        let state = self.state.lock();
        let is_first = state.generation == 1 && state.process.is_some() && self.parent.is_none();
        let handshake =
            state.handshake.as_ref().filter(|own| is_first && self.board.awaits(own.id))?;
        Some(handshake.request.clone())
    }

    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        (state.closed, state.process) = (true, None);
        self.board.fail_calls(Failure::NO_ANSWER);
        self.board.end_stream();
    }

    /// The process ended by itself. Returns whether that is a crash.
    pub(super) fn lost(&self, generation: u64) -> bool {
        let mut state = self.state.lock();
        let wanted = state.generation == generation && state.process.take().is_some();
        if wanted {
            state.held.clear();
            self.board.fail_calls(Failure::ENDED);
        }
        wanted && !state.on_trial
    }

    fn wake(
        self: &Arc<Self>,
        pool: &Arc<Pool>,
        kind: MessageKind,
        body: &Bytes,
    ) -> Result<(), Failure> {
        {
            let mut state = self.state.lock();
            // From here on it is not idle, so it is not reaped before the message is queued.
            state.used = Instant::now();
            if state.process.is_some() {
                return Ok(());
            }
        }
        // Making room looks at every session, so this one must not be locked.
        let launch = self.launch();
        let (rest, room) = (pool.rest(self.owner)?, pool.make_room(self, &launch)?);
        let mut state = self.state.lock();
        if !Arc::ptr_eq(&launch, &self.launch.load()) {
            spares::give_back(pool, room);
            return Err(Failure::Busy("the config was reloaded; try again"));
        }
        let can_go_on =
            self.stateless || (state.handshake.is_some() && !pool.settings.load().stateful);
        if state.process.is_some() || state.closed || (state.generation > 0 && !can_go_on) {
            spares::give_back(pool, room);
            return if state.process.is_some() { Ok(()) } else { Err(Failure::Gone) };
        }
        (state.generation, state.subscribed) = (state.generation + 1, false);
        let replay = state.handshake.clone();
        state.process = Some(Process::start(pool, self, state.generation, rest, room, replay));
        self.board.announce(self.name(state.generation));
        if let MessageKind::Initialize(id) = kind
            && body.len() <= MAX_HANDSHAKE_BYTES
        {
            state.handshake = Some(Handshake { id, request: body.clone() });
        }
        Ok(())
    }

    fn idleness(&self, state: &State) -> Option<Duration> {
        let needed = self.has_work(state) || (state.subscribed && self.board.has_stream());
        (state.process.is_some() && !needed).then(|| state.used.elapsed())
    }

    fn has_work(&self, state: &State) -> bool {
        self.board.has_calls()
            || state.job.iter().any(|job| !job.stage().is_over())
            || state.held.values().any(|until| *until > clock::now())
    }

    fn name(&self, generation: u64) -> String {
        format!("{}.{generation}", self.id)
    }
}
