//! Replacing a program's processes while their work finishes: after a reload, and for a drain.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use super::{Pool, Shape, fence::all_living, session::Session, spares};
use crate::{config::Processes, mcp::Message, secret::Digest, upstream::Upstream};

const TOOLS_CHANGED: &[u8] = br#"{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}"#;

/// When the running processes were last overtaken by something.
#[derive(Clone, Copy, Default)]
pub(super) struct Changes {
    pub(super) shape: Shape,
    /// When a limit was lowered, which must not cost an earlier process its work.
    pub(super) lowered_at: Option<Instant>,
    /// When a drain ended. An earlier process may run the program from before the upgrade.
    resumed_at: Option<Instant>,
}

impl Changes {
    pub(super) fn new(shape: Shape) -> Self {
        Self { shape, ..Self::default() }
    }
}

/// The shape that processes would have under `settings`. This changes nothing.
pub(in crate::upstream) fn next_shape(pool: &Pool, settings: &Processes) -> Shape {
    pool.changes.lock().shape.after(&pool.settings.load(), settings)
}

/// Puts the settings of a reloaded `upstream` in force. This blocks.
pub(in crate::upstream) fn follow_settings(
    pool: &Arc<Pool>,
    upstream: &Arc<Upstream>,
    settings: &Processes,
    shape: Shape,
) {
    let old = pool.settings.swap(settings.clone().into());
    let per_tenant = |own: &Processes| own.max_per_tenant.unwrap_or(usize::MAX);
    {
        let mut changes = pool.changes.lock();
        changes.shape = shape;
        if settings.max < old.max || per_tenant(settings) < per_tenant(&old) {
            changes.lowered_at = Some(Instant::now());
        }
    }
    pool.shows_stderr.store(settings.show_stderr, SeqCst);
    // Without a list, a sandbox has no network. Any other process keeps the list that it had.
    let egress = settings.egress.clone().or_else(|| settings.sandbox.then(Default::default));
    pool.proxy.set_rules(egress, settings.permits.then_some(&*pool.gateway));
    pool.latest.store(Arc::downgrade(upstream).into());
    if pool.slots.resize(settings.max) {
        spares::end_older_than(pool, Duration::ZERO);
    }
    spares::renew(pool);
}

/// Whether any process is to end once its work is done.
pub(in crate::upstream) fn has_outdated(pool: &Pool) -> bool {
    pool.drain.is_on() || pool.running().iter().any(|session| is_outdated(pool, session))
}

/// Ends each such process that has no work, unless its owner `is_busy` with more to come.
pub(in crate::upstream) fn end_outdated(pool: &Arc<Pool>, is_busy: impl Fn(Digest) -> bool) {
    let is_draining = pool.drain.is_on();
    if is_draining {
        spares::end_older_than(pool, Duration::ZERO);
    }
    for session in pool.running() {
        if (is_draining || is_outdated(pool, &session))
            && !is_busy(session.owner)
            && let Some(was_subscribed) = session.end_if_done()
            && !session.stateless
            // Only a new session makes its client subscribe again.
            && (was_subscribed || pool.settings.load().stateful)
        {
            pool.forget(&session);
        }
    }
}

/// A drain is over, and the program may be another.
pub(in crate::upstream) fn resume(pool: &Pool) {
    pool.changes.lock().resumed_at = Some(Instant::now());
    pool.crashes.clear();
}

/// Tells each session with an open stream to list the tools again.
pub(in crate::upstream) fn announce_new_tools(pool: &Pool) {
    for session in pool.all().iter().filter(|session| session.board.has_stream()) {
        if let Ok(notice) = Message::parse(TOOLS_CHANGED.to_vec(), pool.limits.nesting) {
            session.board.route(notice, true, |_| None);
        }
    }
}

/// Counts the tasks that need their process, and the processes, of one `tenant` or of all.
pub(in crate::upstream) fn left(pool: &Pool, tenant: Option<&String>) -> (usize, usize) {
    let is_seen =
        |session: &Session| tenant.is_none() || session.caller().identity.tenant.as_ref() == tenant;
    let tasks = pool.running().iter().filter(|own| is_seen(own)).map(|own| own.tasks()).sum();
    let processes = match tenant {
        // A spare that has been told to end is among the former until it is dead.
        None => pool.spares.count() + pool.processes.len(),
        Some(_) => all_living(pool).iter().filter(|(session, _)| is_seen(session)).count(),
    };
    (tasks, processes)
}

fn is_outdated(pool: &Pool, session: &Session) -> bool {
    let Changes { shape, resumed_at, .. } = *pool.changes.lock();
    session.launch().shape != shape || session.started().is_some_and(|at| Some(at) < resumed_at)
}
