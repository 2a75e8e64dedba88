//! What a gateway does in the background.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use super::{changes::Changes, supervisor::supervise};
use crate::{
    enforce::Watchdog,
    gateway::Core,
    identity::{Refusals, Uses},
};

/// These jobs run from the start until the gateway has drained.
pub(super) struct Jobs {
    watchdog: Arc<Watchdog>,
    changes: Arc<Changes>,
    refusals: Arc<Refusals>,
    uses: Arc<Uses>,
    running: Vec<AbortOnDropHandle<()>>,
}

impl Jobs {
    pub(super) fn start(core: &Core, changes: Arc<Changes>) -> Self {
        let watchdog = Watchdog::new(&core.settings, core.enforcer.clone());
        let (enforcer, failures) = (&core.enforcer, || core.enforcer.failures.clone());
        let (watching, sweeping, following) =
            (watchdog.clone(), enforcer.clone(), enforcer.clone());
        let refusals = core.identities.refusals.clone();
        let (recording, counting) = (changes.clone(), refusals.clone());
        let (uses, noting) = (core.identities.uses.clone(), core.identities.uses.clone());
        let mut running = vec![
            supervise("the record of changes", failures(), move || recording.clone().follow()),
            supervise("the count of refusals", failures(), move || {
                counting.clone().record_counts()
            }),
            supervise("the record of keys' uses", failures(), move || noting.clone().record()),
            supervise("the watchdog", failures(), move || watching.clone().run()),
            supervise("the sweeper", failures(), move || sweeping.clone().sweep()),
            supervise("the log's follower", failures(), move || following.clone().follow_log()),
        ];
        if let Some(tracer) = core.tracer.clone() {
            running.push(supervise("the tracer", failures(), move || {
                let tracer = tracer.clone();
                async move { tracer.run().await }
            }));
        }
        Self { watchdog, changes, refusals, uses, running }
    }

    /// Keeps the other replicas told where this one is, under whichever config is in force.
    pub(super) fn stay_announced(&mut self, core: Arc<dyn Fn() -> Arc<Core> + Send + Sync>) {
        self.running.push(supervise(
            "the roster's keeper",
            core().enforcer.failures.clone(),
            move || {
                let (peers, core) = (core().peers.clone(), core.clone());
                async move { peers.stay_announced(|| core(), |core| &core.settings).await }
            },
        ));
    }

    pub(super) async fn stop(self) {
        self.changes.record_waiting().await;
        drop(self.running);
        self.refusals.close();
        tokio::join!(self.uses.close(), self.watchdog.close());
    }
}

/// Follows the issuers' keys and signals. Each reload starts this anew.
pub(super) fn follow_issuers(core: Arc<Core>) -> AbortOnDropHandle<()> {
    supervise("the issuers' follower", core.enforcer.failures.clone(), move || {
        let core = core.clone();
        async move { _ = tokio::join!(core.identities.follow_issuers(), core.signals.follow()) }
    })
}
