//! The gateway as one config makes it, and what outlasts a reload.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use futures_util::future::join_all;
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{core::Core, limits::admission::Usage, roster::Roster, services::Services, site::Site};
use crate::lease::{Execution, Stop};

/// This is long enough for a stopped call to send its error.
const LAST_WORDS: Duration = Duration::from_millis(500);

/// A request is served by the instance that was current when it came.
pub(crate) struct Gateway {
    pub(crate) core: Arc<Core>,
    pub(crate) site: Site,
    pub(crate) roster: Arc<Roster>,
    pub(super) services: Arc<Services>,
    /// It is cancelled when the gateway begins to drain.
    pub(crate) draining: CancellationToken,
    /// It tracks the connections and the calls, which a drain waits for.
    pub(crate) work: TaskTracker,
    pub(super) usage: Arc<Usage>,
    latest: Arc<ArcSwap<Roster>>,
}

impl Gateway {
    /// After a reload, `earlier` hands on its running work and what each caller has used. From
    /// then on, its requests are held against the new roster.
    pub(crate) fn new(core: Arc<Core>, earlier: Option<&Self>) -> Arc<Self> {
        let generation = earlier.map_or(0, |earlier| earlier.roster.generation + 1);
        let roster = Arc::new(Roster::new(&core, generation));
        let latest = match earlier {
            Some(earlier) => {
                earlier.latest.store(roster.clone());
                earlier.latest.clone()
            }
            None => Arc::new(ArcSwap::new(roster.clone())),
        };
        Arc::new(Self {
            site: Site::new(&core.settings),
            services: Arc::new(Services::new(&core, generation, latest.clone())),
            draining: earlier.map(|earlier| earlier.draining.clone()).unwrap_or_default(),
            work: earlier.map(|earlier| earlier.work.clone()).unwrap_or_default(),
            usage: earlier.map(|earlier| earlier.usage.clone()).unwrap_or_default(),
            core,
            roster,
            latest,
        })
    }

    /// Lets calls in flight finish for `drain_time`, then ends them and every process.
    pub(crate) async fn drain(&self) {
        let stop = |wanted: fn(&Execution) -> bool| {
            for call in self.core.authority.executions.of_anyone(wanted) {
                call.stop(Stop::Shutdown);
            }
        };
        self.draining.cancel();
        self.work.close();
        let finished = async {
            // This repeats, since a request that was already accepted may yet open a stream.
            loop {
                stop(|call| call.standing || call.request.method == "tasks/result");
                if timeout(LAST_WORDS, self.work.wait()).await.is_ok() {
                    return;
                }
            }
        };
        if timeout(self.core.settings.limits.drain_time, finished).await.is_err() {
            stop(|_| true);
            _ = timeout(LAST_WORDS, self.work.wait()).await;
        }
        let upstreams = self.core.enforcer.servers.upstreams.load_full();
        join_all(upstreams.values().map(|upstream| upstream.shut_down())).await;
    }
}
