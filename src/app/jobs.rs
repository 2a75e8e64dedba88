//! What a gateway does in the background.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use crate::{enforce::Watchdog, gateway::Core};

/// These jobs run from the start until the gateway has drained.
pub(super) struct Jobs {
    watchdog: Arc<Watchdog>,
    running: Vec<AbortOnDropHandle<()>>,
}

impl Jobs {
    pub(super) fn start(core: &Core) -> Self {
        let watchdog = Watchdog::new(&core.settings, core.enforcer.clone());
        let enforcer = core.enforcer.clone();
        let mut running = vec![
            spawn(watchdog.clone().run()),
            spawn(async move { _ = tokio::join!(enforcer.sweep(), enforcer.follow_log()) }),
        ];
        if let Some(tracer) = core.tracer.clone() {
            running.push(spawn(async move { tracer.run().await }));
        }
        Self { watchdog, running }
    }

    pub(super) async fn stop(self) {
        drop(self.running);
        self.watchdog.close().await;
    }
}

/// Follows the issuers' keys and signals. Each reload starts this anew.
pub(super) fn follow_issuers(core: Arc<Core>) -> AbortOnDropHandle<()> {
    spawn(async move { _ = tokio::join!(core.identities.follow_issuers(), core.signals.follow()) })
}

fn spawn(job: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(job))
}
