//! Deciding running work again when its lease ends, with no client asking, and stopping what has
//! lost its authority.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use dashmap::DashMap;
use futures_util::{StreamExt, stream};
use tokio::{
    task::{JoinError, JoinSet, coop::consume_budget},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::{Enforcer, cancel::AT_ONCE};
use crate::{
    clock,
    config::Settings,
    fair::Pool,
    health::Health,
    lease::{
        Cause, Due, History, Key, Recheck, Refusal, Stop, StoreError, Task, Verdict, WatchKind,
        Watched,
    },
    mcp::RequestId,
};

/// Rechecks at once. Each caller that waits for a decision takes one away, down to the fewest.
const MOST_AT_ONCE: usize = 32;
const FEWEST_AT_ONCE: usize = 4;
/// How soon a policy reload is noticed.
const POLL: Duration = Duration::from_millis(100);
/// Rechecks may run this far ahead of their pace, since timers are coarser than it.
const BURST: Duration = Duration::from_millis(20);
/// The watchdog warns when it has had no rest for this long.
const BEHIND_AFTER: Duration = Duration::from_secs(5);
const CHORES_EVERY: Duration = Duration::from_secs(1);
/// How long an owner with no work is kept in memory, unless such owners take too much of it.
const LINGER: Duration = Duration::from_secs(10);

pub(crate) struct Watchdog {
    enforcer: Arc<Enforcer>,
    grace: Duration,
    /// The time between two rechecks.
    pace: Duration,
    /// The time between two tries of a recheck that fails.
    pause: Duration,
    deciding: Health,
    /// Each upstream has its own turns, so that a slow server holds up only its own cancels.
    cancelling: DashMap<Arc<str>, Arc<Pool>>,
}

impl Watchdog {
    pub(crate) fn new(settings: &Settings, enforcer: Arc<Enforcer>) -> Arc<Self> {
        let grace = settings.lease.grace;
        let pause = (grace / 4).min(settings.lease.duration).min(Duration::from_secs(5));
        let pace = Duration::from_secs(1).div_f64(settings.rechecks_per_second() as f64);
        let deciding = Health::new("deciding running work again".into());
        Arc::new(Self { cancelling: DashMap::new(), deciding, enforcer, grace, pace, pause })
    }

    /// Never returns.
    pub(crate) async fn run(self: Arc<Self>) {
        let loaded = AtomicBool::new(false);
        let load = async {
            let (shared, mut known) = (self.enforcer.authority.store.shared(), None);
            let health = Health::new("finding the stored tasks to watch".into());
            loop {
                shared.iter().for_each(|own| RequestId::share_numbers(own.replica(), &own.alive()));
                // Tasks change hands whenever a replica comes or goes.
                let now = || Some(shared.map(|shared| (shared.alive(), shared.joins())));
                let (before, is_known) =
                    (now(), shared.is_none_or(|shared| !shared.alive().is_empty()));
                if is_known && before != known {
                    let done = health.note(self.load().await).is_some();
                    loaded.fetch_or(done, SeqCst);
                    known = if done && before == now() { before } else { None };
                }
                sleep(2 * POLL).await;
            }
        };
        let chores = async {
            let authority = &self.enforcer.authority;
            for round in 0u64.. {
                let (began, is_crowded) = (clock::now(), authority.executions.is_crowded());
                self.enforcer.callers.save_all(false).await;
                self.summarize(false).await;
                if is_crowded || round % LINGER.as_secs() == 0 {
                    let linger = if is_crowded { Duration::ZERO } else { LINGER };
                    let before = began.saturating_sub(clock::millis(linger));
                    // An owner is forgotten only once all its tasks are known.
                    let watched = |o| !loaded.load(SeqCst) || authority.watches.has(Key::owner(o));
                    authority.executions.tidy(before, watched);
                }
                _ = timeout(CHORES_EVERY, authority.executions.crowded.notified()).await;
            }
        };
        tokio::join!(self.watch(), load, chores);
    }

    /// Stores what a later start goes on from.
    pub(crate) async fn close(&self) {
        self.enforcer.callers.save_all(true).await;
        _ = self.enforcer.authority.room.flush().await;
        self.summarize(true).await;
    }

    async fn load(&self) -> Result<(), StoreError> {
        let (mut after, mut owners) = (None, HashSet::new());
        self.enforcer.authority.revocations.catch_up().await?;
        // A failover may have brought closed ones back.
        self.enforcer.authority.permits.needs_sweep.store(true, SeqCst);
        loop {
            let tasks = self.enforcer.authority.tasks.any_after(after).await?;
            let Some((last, _)) = tasks.last() else { return Ok(()) };
            after = Some(*last);
            for (id, task) in tasks {
                let needs_end = |task: &&Task| !task.state.status.is_final();
                if let Some(task) =
                    task.as_ref().filter(needs_end).filter(|t| self.enforcer.servers.is_mine(t))
                {
                    self.enforcer.follow(task);
                }
                match task {
                    Some(task) if !self.enforcer.servers.is_mine(&task) => {
                        self.enforcer.authority.watches.remove_task(id)
                    }
                    Some(task) if self.enforcer.servers.died_with_process(&task).await => {
                        self.enforcer.authority.tasks.remove(id).await?;
                    }
                    Some(task) if task.runs_live() => {
                        if owners.insert(task.record.owner) {
                            self.enforcer.callers.restore(task.record.owner).await?;
                        }
                        self.resume(task);
                    }
                    // The store may have lost it, and the sweeper would never send it.
                    Some(task) if task.state.owes_cancel() => {
                        self.enforcer.authority.tasks.restore_cancel(&task).await?;
                    }
                    _ => {}
                }
                consume_budget().await;
            }
        }
    }

    fn resume(&self, Task { id, record, .. }: Task) {
        let authority = &self.enforcer.authority;
        let origin = authority.work.origin(record.owner, record.caller, record.access);
        let due = if authority.is_revoked(&authority.work.current_question(&origin).0.caller) {
            Due::first()
        } else {
            Due { generation: Some(authority.generation()), at: Instant::now() }
        };
        authority.watches.add_task(origin, id, due);
        self.enforcer.callers.follow(record.owner);
    }

    async fn watch(self: &Arc<Self>) {
        let (authority, mut checks) = (&self.enforcer.authority, JoinSet::new());
        let (mut turn, mut rested) = (Instant::now(), Instant::now());
        let health = Health::new("rechecking running work on time".into());
        authority.watches.take_back(authority.generation());
        loop {
            std::iter::from_fn(|| checks.try_join_next()).for_each(pass_on_panic);
            let at_once = MOST_AT_ONCE.saturating_sub(authority.waiting_callers());
            if checks.len() >= at_once.max(FEWEST_AT_ONCE) {
                checks.join_next().await.into_iter().for_each(pass_on_panic);
                continue;
            }
            let generation = authority.generation();
            let (watched, mut history) = match authority.watches.take(generation) {
                Ok(taken) => taken,
                Err(next) => {
                    health.note(Ok::<_, &str>(()));
                    let poll = Instant::now() + POLL;
                    let until = next.map_or(poll, |next| next.min(poll));
                    _ = timeout_at(until, authority.watches.changed.notified()).await;
                    rested = Instant::now();
                    continue;
                }
            };
            if rested.elapsed() > BEHIND_AFTER {
                health.note(Err::<(), _>(
                    "more checks are due than `rechecks_per_second` or the policy engine allows",
                ));
            }
            let (question, seen_at) = authority.work.question_of(&watched);
            let attended = authority.work.attended_for(seen_at);
            // A caller, or another watch, may have asked the same already.
            let lease = authority.lease(&question);
            match lease {
                Some(lease)
                    if !attended.is_zero()
                        && !authority.is_revoked(&question.caller)
                        && !history.is_due_a_summary() =>
                {
                    history.succeed();
                    self.put_back(&watched, history, generation, lease.left().min(attended));
                    consume_budget().await;
                }
                _ => {
                    turn = turn.max(Instant::now()) + self.pace;
                    if turn > Instant::now() + BURST + self.pace {
                        sleep_until(turn - BURST - self.pace).await;
                    }
                    checks.spawn(self.clone().check(watched, history));
                }
            }
        }
    }

    async fn check(self: Arc<Self>, watched: Watched, mut history: History) {
        let (authority, generation) =
            (&self.enforcer.authority, self.enforcer.authority.generation());
        // If this fails, the owner may well have been seen elsewhere.
        let is_current = watched.kind != WatchKind::Work
            || self.enforcer.callers.refresh(watched.origin.caller.owner).await.is_ok();
        let (question, seen_at) = authority.work.question_of(&watched);
        let attended = authority.work.attended_for(if is_current { seen_at } else { None });
        let unattended = attended.is_zero();
        if history.is_due_a_summary() {
            history.summarize(authority);
            self.drop_retired(&watched).await;
        }
        // The longest that two tries lie apart when nothing else waits.
        let max_gap = self.pause + 2 * authority.retry_budget;
        let recheck = Recheck { watched: &watched, question: &question, unattended, max_gap };
        let outcome = recheck.run(authority, &mut history).await;
        if outcome.is_ok() {
            self.deciding.note(Ok::<_, &str>(()));
        }
        let refusal = match outcome {
            Ok(holds) => return self.put_back(&watched, history, generation, holds.min(attended)),
            Err(refusal) => refusal,
        };
        let cause = match refusal.verdict {
            Verdict::Retry if history.failed_for() < self.grace => {
                let pause = self.pause.min(self.grace - history.failed_for());
                return self.put_back(&watched, history, generation, pause);
            }
            Verdict::Retry => {
                self.deciding.note(Err::<(), _>(
                    "the work was cancelled, because no decision could be made within `grace`",
                ));
                Cause::Undecided
            }
            _ if authority.is_revoked(&question.caller) => Cause::Revoked,
            _ if unattended => Cause::Unattended,
            _ => Cause::Denied,
        };
        // Stopping runs apart from the rechecks, since it waits for servers.
        tokio::spawn(async move {
            self.stop(&watched, cause, refusal).await;
            self.put_back(&watched, history, generation, self.pause);
        });
    }

    async fn stop(&self, watched: &Watched, cause: Cause, refusal: Refusal) {
        let stop = match watched.kind {
            WatchKind::Work => Stop::Cancelled(cause),
            WatchKind::Stream | WatchKind::Wait => Stop::Refused(refusal),
        };
        watched.calls.iter().for_each(|call| _ = call.stop(stop));
        let turns = || Pool::of_slots(AT_ONCE);
        let turns = self
            .cancelling
            .entry(watched.origin.access.upstream.clone())
            .or_insert_with(turns)
            .clone();
        let cancel = async |task| {
            let _turn = turns.take(watched.origin.caller.holder, 1).await;
            // What fails stays watched.
            _ = self.enforcer.cancels.cancel_watched(task, cause).await;
        };
        stream::iter(watched.tasks.clone()).for_each_concurrent(AT_ONCE, cancel).await;
    }

    /// The store retires a task whose id its server gave out again, and tells nobody.
    async fn drop_retired(&self, watched: &Watched) {
        let authority = &self.enforcer.authority;
        for id in &watched.tasks {
            if authority
                .tasks
                .get_any(*id)
                .await
                .is_ok_and(|task| !task.iter().any(Task::runs_live))
            {
                authority.watches.remove_task(*id);
            }
        }
    }

    fn put_back(&self, watched: &Watched, history: History, generation: u64, after: Duration) {
        let due = Due { generation: Some(generation), at: Instant::now() + after };
        self.enforcer.authority.watches.put_back(watched.id, history, due);
    }

    async fn summarize(&self, all: bool) {
        let authority = &self.enforcer.authority;
        for histories in authority.watches.take_histories(all).chunks_mut(4096) {
            histories.iter_mut().for_each(|history| history.summarize(authority));
            // The receipts' queue is also the callers'.
            sleep(BURST).await;
        }
    }
}

/// A check that died never puts its watch back. The watchdog's next start takes it back.
fn pass_on_panic(checked: Result<(), JoinError>) {
    if let Err(Ok(panic)) = checked.map_err(JoinError::try_into_panic) {
        std::panic::resume_unwind(panic);
    }
}
