//! Processes from their start, and the warm ones that no message has reached yet.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst},
    },
    time::Instant,
};

use parking_lot::Mutex;
use tokio::process::{ChildStdin, ChildStdout};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    Launch, Pool,
    child::{Group, Surroundings},
    process::Room,
    silence::Silence,
    slots::Slot,
};
use crate::{
    clock,
    lease::Caller,
    upstream::{egress::Pass, ping::Pings},
};

/// What the fences hold of a process.
pub(super) struct Handle {
    pub(super) id: Uuid,
    /// This is zero until the program has started.
    pub(super) pid: AtomicU32,
    /// The process's pass for the egress proxy, if there is a proxy.
    pub(super) pass: Option<Arc<Pass>>,
    pub(super) kill: CancellationToken,
    pub(super) dead: CancellationToken,
    /// How many of its calls and tasks run, or were cancelled and may go on.
    pub(super) unfinished: AtomicUsize,
    pub(super) silence: Silence,
    pub(super) pings: Pings,
}

pub(super) struct Started {
    pub(super) group: Group,
    pub(super) input: ChildStdin,
    pub(super) output: ChildStdout,
    pub(super) handle: Arc<Handle>,
}

/// The warm processes, the oldest first.
#[derive(Default)]
pub(super) struct Spares(Mutex<Vec<Spare>>);

struct Spare {
    launch: Arc<Launch>,
    /// It was started for this caller, who leads to its successor after a reload.
    caller: Arc<Caller>,
    started: Started,
    slot: Slot,
    since: Instant,
}

impl Spares {
    pub(super) fn count(&self) -> usize {
        self.0.lock().len()
    }
}

impl Handle {
    pub(super) fn new(launch: &Launch) -> Arc<Self> {
        let pass = launch.shape.has_proxy.then(Pass::new);
        Arc::new(Self {
            id: clock::new_id(),
            pid: 0.into(),
            pings: Pings::default(),
            pass,
            kill: CancellationToken::new(),
            dead: CancellationToken::new(),
            unfinished: 0.into(),
            silence: Silence::default(),
        })
    }

    pub(super) async fn end(&self, pool: &Pool, group: Group) -> Option<std::process::ExitStatus> {
        let status = group.end(&self.kill, self.unfinished.load(SeqCst) == 0).await;
        self.withdraw(pool).await;
        status
    }

    async fn withdraw(&self, pool: &Pool) {
        if let Some(pass) = &self.pass {
            pool.proxy.withdraw(pass).await;
        }
    }
}

impl Started {
    pub(super) fn new(pool: &Arc<Pool>, launch: &Launch, handle: Arc<Handle>) -> io::Result<Self> {
        let proxy = handle.pass.as_ref().map(|pass| {
            pool.proxy.admit(pass, launch.shape.has_sandbox).map(|door| (door, &*pass.credentials))
        });
        let surroundings = Surroundings {
            shows_stderr: &pool.shows_stderr,
            proxy: proxy.transpose()?,
            gateway: launch.shape.has_permits.then_some(&*pool.gateway),
        };
        match Group::start(launch, &surroundings) {
            Ok((group, input, output)) => {
                handle.pid.store(group.pid().unwrap_or_default(), SeqCst);
                Ok(Self { group, input, output, handle })
            }
            Err(error) => {
                let pool = pool.clone();
                tokio::spawn(async move { handle.withdraw(&pool).await });
                Err(error)
            }
        }
    }

    /// It has done no work, so it gets no time.
    pub(super) async fn end(self, pool: &Pool) {
        self.handle.kill.cancel();
        self.handle.end(pool, self.group).await;
    }
}

pub(super) fn take(pool: &Arc<Pool>, launch: &Launch) -> Option<Room> {
    end_where(pool, |spare| spare.started.group.has_exited());
    let mut spares = pool.spares.0.lock();
    let at = spares.iter().position(|spare| *spare.launch == *launch)?;
    let Spare { started, slot, .. } = spares.remove(at);
    Some(Room::Spare(started.into(), slot))
}

pub(super) fn give_back(pool: &Arc<Pool>, room: Room) {
    if let Room::Spare(started, slot) = room {
        end(pool, *started, slot);
    }
}

/// Starts spares for `launch`, in slots that are free.
pub(super) fn warm_up(pool: &Arc<Pool>, launch: &Arc<Launch>, caller: &Arc<Caller>) {
    let warm = pool.settings.load().warm;
    if warm == 0 {
        return;
    }
    // Under this lock, a drain or a reload either finds the new spares or is found here.
    let mut spares = pool.spares.0.lock();
    if pool.drain.is_on() || launch.shape != pool.changes.lock().shape {
        return;
    }
    for _ in spares.iter().filter(|spare| spare.launch == *launch).count()..warm {
        let Some(slot) = pool.slots.try_take() else { return };
        // The call that needs a process is told of the failure.
        let Ok(started) = Started::new(pool, launch, Handle::new(launch)) else { return };
        let (launch, caller) = (launch.clone(), caller.clone());
        spares.push(Spare { launch, caller, started, slot, since: Instant::now() });
    }
}

/// Replaces the spares that a reload has outdated, and brings their number to `warm_processes`.
pub(super) fn renew(pool: &Arc<Pool>) {
    let callers = Vec::from_iter(pool.spares.0.lock().iter().map(|spare| spare.caller.clone()));
    let warm = pool.settings.load().warm;
    // Each launch that is still wanted, with how many more of its spares may stay.
    let mut wanted: Vec<(Arc<Launch>, Arc<Caller>, usize)> = Vec::new();
    for caller in callers {
        if let Some(launch) = pool.latest_launch(&caller.identity)
            && !wanted.iter().any(|(known, ..)| *known == launch)
        {
            wanted.push((launch, caller, warm));
        }
    }
    end_where(pool, |spare| {
        let place =
            wanted.iter_mut().find(|(launch, _, room)| *launch == spare.launch && *room > 0);
        place.map(|(.., room)| *room -= 1).is_none()
    });
    wanted.iter().for_each(|(launch, caller, _)| warm_up(pool, launch, caller));
}

/// Gives up the oldest spare's slot. Returns whether there was one.
pub(super) fn evict(pool: &Arc<Pool>) -> bool {
    let mut first = true;
    end_where(pool, |_| std::mem::take(&mut first));
    !first
}

pub(super) fn end_older_than(pool: &Arc<Pool>, age: std::time::Duration) {
    end_where(pool, |spare| spare.since.elapsed() >= age);
}

/// Ends the spares of `launch`, which may have a revoked user's folders.
pub(super) fn end_of(pool: &Arc<Pool>, launch: &Launch) {
    end_where(pool, |spare| *spare.launch == *launch);
}

fn end_where(pool: &Arc<Pool>, wanted: impl FnMut(&mut Spare) -> bool) {
    for Spare { started, slot, .. } in pool.spares.0.lock().extract_if(.., wanted) {
        end(pool, started, slot);
    }
}

fn end(pool: &Arc<Pool>, started: Started, slot: Slot) {
    let own_pool = pool.clone();
    pool.processes.spawn(async move {
        started.end(&own_pool).await;
        drop(slot);
    });
}
