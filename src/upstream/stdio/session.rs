//! One session with a program: its process while it has one, and what a new one must be told.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{
    Launch, Pool,
    process::{Handshake, Process},
    switchboard::{Exchange, Switchboard},
};
use crate::{
    clock::{self, UnixMs},
    lease::{Caller, Route},
    secret::Digest,
    upstream::{Failure, Outgoing, Sort},
};

/// A session whose `initialize` is larger is not kept past its first process.
const MAX_HANDSHAKE_BYTES: usize = 16 << 10;

pub(super) struct Session {
    pub(super) id: Uuid,
    pub(super) owner: Digest,
    pub(super) tenant: Option<String>,
    pub(super) launch: Arc<Launch>,
    pub(super) stateless: bool,
    pub(super) board: Switchboard,
    state: Mutex<State>,
}

struct State {
    process: Option<Process>,
    /// Counts its processes, so that nothing meant for one reaches the next.
    generation: u64,
    handshake: Option<Handshake>,
    closed: bool,
    used: Instant,
    subscribed: bool,
    /// Tasks that run or have an unfetched result, each with the end of its TTL.
    held: HashMap<String, UnixMs>,
}

impl Session {
    pub(super) fn new(caller: &Caller, launch: Arc<Launch>, stateless: bool) -> Self {
        let state = State {
            process: None,
            generation: 0,
            handshake: None,
            closed: false,
            used: Instant::now(),
            subscribed: false,
            held: HashMap::new(),
        };
        let (id, board) = (clock::new_id(), Switchboard::default());
        let (owner, tenant) = (caller.owner, caller.identity.tenant.clone());
        Self { id, owner, tenant, launch, stateless, board, state: Mutex::new(state) }
    }

    pub(super) fn send(
        self: &Arc<Self>,
        pool: &Arc<Pool>,
        route: &Route,
        outgoing: Outgoing,
    ) -> Result<Exchange, Failure> {
        let Outgoing { sort, body, acts, .. } = outgoing;
        let starts =
            matches!(sort, Sort::Initialize(_) | Sort::Call(_) | Sort::Subscribe(_) | Sort::Order);
        if starts {
            self.wake(pool, sort, &body)?;
        }
        let mut state = self.state.lock();
        let name = self.name(state.generation);
        let pinned = route.server.as_ref().filter(|server| server.contains('.'));
        let is_past = pinned.is_some_and(|pinned| *pinned != name || state.process.is_none());
        if state.closed || (is_past && !starts) {
            return Err(Failure::Gone);
        }
        if sort != Sort::Listen {
            state.used = Instant::now();
        }
        state.subscribed |= matches!(sort, Sort::Subscribe(_));
        let (exchange, queued) = Exchange::open(self, sort, body, name, pool.limits.message_size);
        match (&state.process, sort) {
            (_, Sort::Listen | Sort::Close) | (None, Sort::Notice) => queued.acknowledge(),
            (Some(process), _) => process.write(queued.acting(acts))?,
            (None, _) => return Err(if starts { Failure::Unreachable } else { Failure::Gone }),
        }
        Ok(exchange)
    }

    pub(super) fn process_name(&self) -> String {
        self.name(self.state.lock().generation)
    }

    pub(super) fn hold(&self, task: &str, until: UnixMs) {
        let (mut state, now) = (self.state.lock(), clock::now());
        state.held.insert(task.to_owned(), until);
        state.held.retain(|_, until| *until > now);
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

    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        (state.closed, state.process) = (true, None);
        self.board.fail_calls(Failure::NO_ANSWER);
        self.board.end_stream();
    }

    /// The process ended by itself. Returns whether it was still wanted.
    pub(super) fn lost(&self, generation: u64) -> bool {
        let mut state = self.state.lock();
        let wanted = state.generation == generation && state.process.take().is_some();
        if wanted {
            state.held.clear();
            self.board.fail_calls(Failure::Broken("the server's process ended"));
        }
        wanted
    }

    fn wake(self: &Arc<Self>, pool: &Arc<Pool>, sort: Sort, body: &Bytes) -> Result<(), Failure> {
        {
            let mut state = self.state.lock();
            // From here on it is not idle, so it is not reaped before the message is queued.
            state.used = Instant::now();
            if state.process.is_some() {
                return Ok(());
            }
        }
        // Making room looks at every session, so this one must not be locked.
        let (rest, place) = (pool.rest(self.owner)?, pool.make_room(self)?);
        let mut state = self.state.lock();
        if state.process.is_some() {
            return Ok(());
        }
        let can_go_on = self.stateless || (state.handshake.is_some() && !pool.settings.stateful);
        if state.closed || (state.generation > 0 && !can_go_on) {
            return Err(Failure::Gone);
        }
        (state.generation, state.subscribed) = (state.generation + 1, false);
        let replay = state.handshake.clone();
        state.process = Some(Process::start(pool, self, state.generation, rest, place, replay));
        self.board.announce(self.name(state.generation));
        if let Sort::Initialize(id) = sort
            && body.len() <= MAX_HANDSHAKE_BYTES
        {
            state.handshake = Some(Handshake { id, request: body.clone() });
        }
        Ok(())
    }

    fn idleness(&self, state: &State) -> Option<Duration> {
        let needed = self.board.has_calls()
            || (state.subscribed && self.board.has_stream())
            || state.held.values().any(|until| *until > clock::now());
        (state.process.is_some() && !needed).then(|| state.used.elapsed())
    }

    fn name(&self, generation: u64) -> String {
        format!("{}.{generation}", self.id)
    }
}
