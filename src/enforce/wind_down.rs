//! Winding an upstream down while its work finishes, and telling what is left at this replica.

use std::{collections::HashSet, sync::Arc, time::Duration};

use dashmap::DashMap;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{Probe, keeper::Keeper, servers::Servers};
use crate::{
    lease::{Among, Authority, Execution, Stop, StoreError, Task},
    upstream::{Home, Upstream},
};

const PAUSE: Duration = Duration::from_millis(500);
/// So many tasks' servers are asked at once.
const AT_ONCE: usize = 16;

pub(crate) struct WindDown {
    authority: Arc<Authority>,
    servers: Arc<Servers>,
    keeper: Arc<Keeper>,
    /// The finished tasks of draining HTTP servers that have been dealt with.
    settled: DashMap<Uuid, Settled>,
}

struct Settled {
    upstream: Arc<str>,
    /// Only the server has its result, which is too large or has no room in the store.
    is_unkept: bool,
}

/// What still needs an upstream's server, as far as this replica answers for it.
#[derive(Default)]
pub(crate) struct Left {
    pub(crate) calls: usize,
    /// The executions that have asked for input here, and those whose input has come here.
    pub(crate) open_rounds: Vec<Uuid>,
    pub(crate) answered_rounds: Vec<Uuid>,
    /// This is `None` if the store did not answer.
    pub(crate) tasks: Option<usize>,
    pub(crate) processes: usize,
    pub(crate) unkept_results: usize,
}

impl WindDown {
    pub(super) fn new(
        authority: Arc<Authority>,
        servers: Arc<Servers>,
        keeper: Arc<Keeper>,
    ) -> Self {
        Self { authority, servers, keeper, settled: DashMap::new() }
    }

    /// Counts the work of one `tenant` or of all.
    pub(crate) async fn left(&self, upstream: &Upstream, tenant: Option<&String>) -> Left {
        let is_seen = |own: &Option<String>| tenant.is_none() || own.as_ref() == tenant;
        let calls = || {
            let calls = self.calls(upstream);
            calls.iter().filter(|call| is_seen(&call.caller().identity.tenant)).count()
        };
        // A round becomes a call, and a call a round or a task. In this order none slips between.
        let mut left = Left { calls: calls(), ..Left::default() };
        for (id, round) in upstream.drain.rounds().iter().filter(|own| is_seen(&own.1.tenant)) {
            let list =
                if round.is_answered { &mut left.answered_rounds } else { &mut left.open_rounds };
            list.push(*id);
        }
        left.calls = left.calls.max(calls());
        if let Some((tasks, processes)) = upstream.left_in_processes(tenant) {
            return Left { tasks: Some(tasks), processes, ..left };
        }
        let is_wanted = |task: &Task| {
            task.record.access.upstream == upstream.name && is_seen(&task.record.caller.tenant)
        };
        if let Ok(tasks) = self.tasks_at_servers(is_wanted).await {
            let settled = || tasks.iter().map(|task| self.settled.get(&task.id));
            left.tasks = Some(settled().filter(Option::is_none).count());
            left.unkept_results = settled().flatten().filter(|own| own.is_unkept).count();
        }
        left
    }

    /// Ends the processes that a drain or a reload has outdated, as far as their work is done.
    pub(crate) fn end_outdated_processes(&self) {
        let upstreams = self.servers.upstreams.load_full();
        for upstream in upstreams.values().filter(|own| own.has_outdated_processes()) {
            if upstream.drain.is_on() {
                self.close_subscriptions(upstream);
            }
            // A process looks idle before its answer has become a task or a round.
            let owners = || self.calls(upstream).into_iter().map(|call| call.caller().owner);
            let mut busy: HashSet<_> = owners().collect();
            let rounds = upstream.drain.rounds().into_iter();
            busy.extend(rounds.filter(|own| !own.1.is_answered).map(|own| own.1.owner));
            busy.extend(owners());
            upstream.end_outdated_processes(|owner| busy.contains(&owner));
        }
    }

    /// Ends each `subscriptions/listen` with a result, since it would hold its process for good.
    pub(crate) fn close_subscriptions(&self, upstream: &Upstream) {
        let listens = |call: &Execution| {
            call.request.method == "subscriptions/listen"
                && call.request.question.access.upstream == upstream.name
        };
        for call in self.authority.executions.of_anyone(listens) {
            call.stop(Stop::Shutdown);
        }
    }

    /// Follows the tasks of draining HTTP servers to their ends, and keeps their results, which an
    /// upgrade may lose. A program's tasks are always followed. Never returns.
    pub(super) async fn keep_results(&self) {
        loop {
            let (began, upstreams) = (Instant::now(), self.servers.upstreams.load_full());
            let drains = |own: &&Arc<Upstream>| own.drain.is_on() && own.home() == Home::Server;
            let draining: HashSet<_> =
                upstreams.values().filter(drains).map(|own| own.name.clone()).collect();
            drop(upstreams);
            self.settled.retain(|_, own| draining.contains(&own.upstream));
            let is_wanted = |task: &Task| {
                draining.contains(&task.record.access.upstream)
                    && !self.settled.contains_key(&task.id)
            };
            let mut tasks = Vec::new();
            if !draining.is_empty() {
                tasks = self.tasks_at_servers(is_wanted).await.unwrap_or_default();
            }
            // Many tasks take long to read, and must not keep the store busy.
            let pause = PAUSE + began.elapsed();
            // What fails is tried again next time.
            stream::iter(tasks)
                .map(|task| self.settle(task))
                .buffer_unordered(AT_ONCE)
                .count()
                .await;
            sleep(pause).await;
        }
    }

    async fn settle(&self, mut task: Task) -> Result<(), StoreError> {
        self.servers.refresh(&mut task, 0).await;
        let is_too_soon = !self.servers.polls.own_pause(&task).is_zero();
        if !task.state.status.is_final() || task.is_cancelled() || is_too_soon {
            return Ok(());
        }
        // For now the server's results are as short-lived as those of a process.
        let mut is_unkept = !self.keeper.keep(&mut task, Home::Replica).await?;
        if is_unkept {
            is_unkept = match self.servers.probe(&mut task).await? {
                Probe::Found(_) => true,
                Probe::Gone | Probe::Reissued => false,
                Probe::Failed(_) => return Ok(()),
            };
        }
        self.settled.insert(task.id, Settled { upstream: task.record.access.upstream, is_unkept });
        Ok(())
    }

    /// This replica's tasks that run, or whose results only their servers have.
    async fn tasks_at_servers(
        &self,
        is_wanted: impl Fn(&Task) -> bool,
    ) -> Result<Vec<Task>, StoreError> {
        let none_runs = self.authority.store.shared().is_some_and(|own| own.alive().is_empty());
        let needs_server = |task: &Task| {
            is_wanted(task)
                && !task.is_cancelled()
                && !task.state.kept
                && (none_runs || self.servers.is_mine(task))
                && self.servers.sighting(task).status.is_some()
        };
        self.authority.tasks.all(Among::All, needs_server).await
    }

    /// A request about a task is left out, since the task counts.
    fn calls(&self, upstream: &Upstream) -> Vec<Arc<Execution>> {
        self.authority.executions.of_anyone(|call| {
            call.request.question.access.upstream == upstream.name
                && !call.standing
                && call.task.is_none()
                && call.stop_reason() != Some(Stop::Closed)
        })
    }
}
