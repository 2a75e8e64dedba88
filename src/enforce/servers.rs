//! Finding the server that has a task, and asking it about the task.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{Callers, Sighting, polls::Polls, running::event, sightings::Sightings};
use crate::{
    clock::{self, UnixMs},
    lease::{Authority, Caller, Late, Observed, Status, StoreError, Task},
    mcp::Message,
    secret::sha256,
    upstream::{Failure, Home, To, Upstream, Upstreams},
};

/// How long a process of one task's own has to say that it has finished, before it is killed.
const LAST_LOOK: Duration = Duration::from_millis(50);
/// Any other server has this long, if its last word on the task is recent.
const PATIENCE: Duration = Duration::from_millis(500);
/// A client's request waits at most this long for a server to take another poll.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// An operator's look makes the gateway ask about a task whose status is older than this.
const FRESH_FOR: Duration = Duration::from_secs(5);

/// The upstreams as running work needs them, which is for longer than the config has them.
pub(crate) struct Servers {
    authority: Arc<Authority>,
    callers: Arc<Callers>,
    /// This includes the upstreams that a reload removed, whose tasks can still be cancelled.
    pub(crate) upstreams: ArcSwap<Upstreams>,
    /// Upstreams as they were before a reload took a tenant out of them, so that the tenant's tasks
    /// can still be cancelled.
    pub(crate) former: Mutex<Vec<Arc<Upstream>>>,
    pub(super) polls: Polls,
    sightings: Sightings,
}

/// What a server says when asked about a task.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Probe {
    Found(Status),
    /// It does not know the id.
    Gone,
    /// It has given the id to another task, so the binding is retired.
    Reissued,
    Failed(Failure),
}

impl Servers {
    pub(super) fn new(
        authority: Arc<Authority>,
        callers: Arc<Callers>,
        upstreams: Upstreams,
    ) -> Self {
        Self {
            authority,
            callers,
            upstreams: ArcSwap::from_pointee(upstreams),
            former: Mutex::default(),
            polls: Polls::new(),
            sightings: Sightings::new(),
        }
    }

    /// Asks the server about `task`, checks that it is still the same one, and records a final state.
    pub(super) async fn probe(&self, task: &mut Task) -> Result<Probe, StoreError> {
        let probe = self.ask_about(task).await?;
        match probe {
            _ if task.state.status.is_final() => {}
            Probe::Found(status) => self.sightings.saw(task.id, Some(status)),
            Probe::Gone | Probe::Reissued => self.sightings.saw(task.id, None),
            Probe::Failed(_) => {}
        }
        Ok(probe)
    }

    /// The latest that this replica knows of the status of `task`.
    pub(crate) fn sighting(&self, task: &Task) -> Sighting {
        let stored = Sighting { status: Some(task.state.status), at: task.state.updated_at };
        if task.state.status.is_final() {
            return stored;
        }
        let heard = [self.polls.sighting(task), self.sightings.last(task.id)];
        heard.into_iter().flatten().max_by_key(|own| own.at).unwrap_or(stored)
    }

    /// Probes an unfinished task whose status is stale here, and at other replicas, which last
    /// heard of it `elsewhere_at`. It leaves a polling client its turn.
    pub(crate) async fn refresh(&self, task: &mut Task, elsewhere_at: UnixMs) {
        let last = self.sighting(task).at.max(self.sightings.asked_at(task.id)).max(elsewhere_at);
        if !task.state.status.is_final()
            && clock::now().saturating_sub(last) > clock::millis(FRESH_FOR)
            && self.polls.own_pause(task).is_zero()
        {
            self.sightings.asked(task.id);
            // The status then stays as old as it says.
            _ = self.probe(task).await;
        }
    }

    /// Whether `task` runs in a program of this replica, which no other can ask.
    pub(crate) fn runs_here(&self, task: &Task) -> bool {
        self.home_of(task) == Some(Home::Replica) && !self.is_out_of_reach(task)
    }

    async fn ask_about(&self, task: &mut Task) -> Result<Probe, StoreError> {
        if task.state.kept {
            return Ok(Probe::Found(task.state.status));
        }
        let Some(upstream) = self.upstream_of(task) else {
            return Ok(Probe::Gone);
        };
        if self.is_out_of_reach(task) {
            return Ok(Probe::Failed(Failure::Unreachable));
        }
        let caller = self.creator(task).await;
        let to = To { caller: &caller, route: &task.record.route };
        let asked = Instant::now();
        Ok(match upstream.own(to).status(&task.record.server_id).await {
            Ok(Some((seen, answer)))
                if self.observe(task, &seen, Some((asked, &answer))).await? =>
            {
                Probe::Found(seen.status)
            }
            Ok(Some(_)) => Probe::Reissued,
            // Its process ends once its result is kept, which may have been a moment ago.
            Ok(None) if upstream.home() == Home::Replica => {
                match self.authority.tasks.get_any(task.id).await? {
                    Some(now) if now.state.kept => {
                        *task = now;
                        Probe::Found(task.state.status)
                    }
                    _ => Probe::Gone,
                }
            }
            Ok(None) => Probe::Gone,
            Err(failure) => Probe::Failed(failure),
        })
    }

    /// Takes in what the server says of `task`. Returns `false` if that is about another task.
    /// If the gateway asked of its own accord, `own` has when it asked and the answer.
    pub(super) async fn observe(
        &self,
        task: &mut Task,
        seen: &Observed,
        own: Option<(Instant, &Message)>,
    ) -> Result<bool, StoreError> {
        let is_same = self.authority.tasks.observe(task, seen).await?;
        if is_same {
            self.polls.note(task, seen, own);
        }
        if is_same && task.is_cancelled() && seen.status == Status::Completed {
            self.authority.went_on(task.id, Late::Result, |what| event(task, what));
        }
        Ok(is_same)
    }

    /// Probes before a cancel. A server cannot put the cancel off by refusing the probe, nor by
    /// being slow if it has lately given the status or its process could be killed.
    pub(super) async fn last_probe(&self, task: &mut Task) -> Result<Probe, StoreError> {
        let recent = self.polls.status(task).filter(|_| !self.is_out_of_reach(task));
        let time = match self.upstream_of(task) {
            Some(upstream) if upstream.isolates_calls() => LAST_LOOK,
            _ if recent.is_some() => PATIENCE,
            _ => Duration::MAX,
        };
        let probe =
            timeout(time, self.probe(task)).await.unwrap_or(Ok(Probe::Failed(Failure::Timeout)))?;
        Ok(match (probe, recent) {
            (
                Probe::Failed(Failure::Later(..) | Failure::Timeout | Failure::NO_STATUS),
                Some(status),
            ) => Probe::Found(status),
            (Probe::Failed(Failure::Later(StatusCode::TOO_MANY_REQUESTS, _)), None) => {
                Probe::Found(Status::Working)
            }
            _ => probe,
        })
    }

    /// Probes, and tries once more after the pause that the server asks for.
    pub(super) async fn probe_patiently(&self, task: &mut Task) -> Result<Probe, StoreError> {
        let probe = self.probe(task).await?;
        let pause = match probe {
            Probe::Failed(Failure::Later(_, seconds)) => {
                Duration::from_secs(seconds.into()).max(self.polls.pause(task))
            }
            Probe::Failed(Failure::NO_STATUS) => self.polls.pause(task),
            _ => Duration::ZERO,
        };
        if pause.is_zero() || pause > LONGEST_PAUSE {
            return Ok(probe);
        }
        sleep(pause).await;
        self.probe(task).await
    }

    pub(super) fn has_lost_process(&self, task: &Task) -> bool {
        !self.is_out_of_reach(task)
            && self.upstream_of(task).is_some_and(|upstream| upstream.has_lost(&task.record.route))
    }

    /// Whether `task` was unfinished in a program that this gateway no longer runs.
    pub(super) async fn died_with_process(&self, task: &Task) -> bool {
        let home = self.home_of(task);
        !task.state.status.is_final()
            && home == Some(Home::Replica)
            && self.probe(&mut task.clone()).await.is_ok_and(|probe| probe == Probe::Gone)
    }

    /// Whether this replica watches and sweeps `task`: the one that it began on or, while that is
    /// away, one that all agree on.
    pub(super) fn is_mine(&self, task: &Task) -> bool {
        let Some(shared) = self.authority.store.shared() else { return true };
        let (alive, record) = (shared.alive(), &task.record);
        let heir =
            || alive.iter().max_by_key(|name| sha256(&[name.as_bytes(), &record.owner.0].concat()));
        let keeper = record.replica.as_ref().filter(|name| alive.contains(name)).or_else(heir);
        keeper.is_some_and(|name| name == shared.replica())
    }

    /// Whether `task` runs in a program that another replica may have, though it has been silent.
    pub(super) fn is_out_of_reach(&self, task: &Task) -> bool {
        let own = self.authority.store.shared().map(|shared| shared.replica());
        own.is_some_and(|own| task.record.replica.as_ref().is_some_and(|name| name != own))
            && self.home_of(task) == Some(Home::Replica)
    }

    /// Returns `None` if this process has never had the task's upstream.
    pub(super) fn home_of(&self, task: &Task) -> Option<Home> {
        self.upstream_of(task).map(|upstream| upstream.home())
    }

    pub(super) fn upstream_of(&self, task: &Task) -> Option<Arc<Upstream>> {
        let (name, caller) = (&task.record.access.upstream, &task.record.caller);
        let serves = |upstream: &&Arc<Upstream>| {
            upstream.name == *name && upstream.destination(caller).is_some()
        };
        let current = self.upstreams.load().get(name).cloned();
        let former = || self.former.lock().iter().rev().find(serves).cloned();
        current.iter().find(serves).cloned().or_else(former).or(current)
    }

    /// Who started `task`, with the owner's latest token where the server's is exchanged for one.
    pub(super) async fn creator(&self, task: &Task) -> Arc<Caller> {
        let record = &task.record;
        let mut caller = self.authority.present_caller(record.caller.clone());
        let destination = self.upstream_of(task).and_then(|u| u.destination(&record.caller));
        if destination.is_some_and(|destination| destination.credential().is_some()) {
            caller.token = self.callers.token_of(record.owner, &record.access.upstream).await;
        }
        Arc::new(caller)
    }
}
