//! Sending receipts to other systems: at least once, in order, and from a stored position.
//!
//! Each sink has a thread that reads this replica's segments, so no call waits for a sink, and
//! nothing is queued for one that is down.

mod format;
mod message;
mod output;
mod position;
mod status;
mod worker;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};

use self::{
    output::Output,
    worker::{Phase, Shared, Source},
};
pub(crate) use self::{
    position::Position,
    status::{SinkStatus, register},
};
use crate::{
    client::BoxError,
    config::{FileError, Settings, Sink},
    receipts::Journal,
    secret::Secret,
    state::StateDir,
};

/// How long a stop waits for the last delivery.
const LAST_DELIVERY_TIME: Duration = Duration::from_secs(5);

/// The sinks that run. One that a reload has removed stays listed, since it may come back while its
/// thread still ends.
#[derive(Default)]
pub(crate) struct Sinks(Mutex<HashMap<String, Running>>);

/// A config's sinks, with their certificates read. Nothing has been sent or opened.
pub(crate) struct Prepared(Vec<(Sink, Output)>);

struct Running {
    shared: Arc<Shared>,
    phase: watch::Sender<Phase>,
}

impl Running {
    /// Returns false if it had been told to end before.
    fn end(&self, how: Phase) -> bool {
        let runs = *self.phase.borrow() == Phase::Running;
        runs.then(|| self.phase.send_replace(how)).is_some()
    }
}

impl Prepared {
    pub(crate) fn new(settings: &Settings) -> Result<Self, FileError> {
        let one = |sink: &Sink| Ok((sink.clone(), Output::new(sink, &settings.proxy())?));
        settings.sinks.iter().map(one).collect::<Result<_, _>>().map(Self)
    }
}

impl Sinks {
    /// Puts `prepared` in the place of the sinks that run. One that keeps its name goes on from its
    /// position, once its earlier thread has ended.
    pub(crate) fn replace(
        &self,
        prepared: Prepared,
        settings: &Settings,
        journal: &Journal,
        secret: &Arc<Secret>,
    ) {
        let mut running = self.0.lock();
        let retired = running.iter().filter(|(_, own)| own.end(Phase::Retired));
        let mut gone = Vec::from_iter(retired.map(|(name, _)| name.clone()));
        for (sink, output) in prepared.0 {
            let source = Source {
                folder: StateDir(settings).receipts(),
                replica: journal.replica().into(),
                secret: secret.clone(),
                head: journal.synced(),
            };
            let name = sink.name().to_owned();
            let shared = match running.get(&name) {
                Some(earlier) => earlier.shared.clone(),
                None => Arc::new(Shared::open(&sink, &source)),
            };
            let phase = worker::start(sink, output, source, shared.clone());
            gone.retain(|own| *own != name);
            running.insert(name, Running { shared, phase });
        }
        for (name, Running { shared, .. }) in running.iter().filter(|(name, _)| gone.contains(name))
        {
            let seq = shared.position.lock().seq;
            tracing::warn!(
                "sink {name} is no longer in the config, and gets nothing after line {seq}; it goes \
                 on from there if it comes back"
            );
        }
    }

    /// Delivers what is left, as far as that goes in a few seconds. Call it after the journal's close.
    pub(crate) async fn finish(&self) {
        let finishing = |own: &Running| own.end(Phase::Finishing).then(|| own.phase.clone());
        let phases = Vec::from_iter(self.0.lock().values().filter_map(finishing));
        let ended = futures_util::future::join_all(phases.iter().map(watch::Sender::closed));
        // A thread that hangs in a write to a file or a pipe is left behind.
        _ = timeout(LAST_DELIVERY_TIME + Duration::from_secs(1), ended).await;
    }

    /// In the config's order. In a command's own process none runs, and they are as last stored.
    pub(crate) fn statuses(&self, settings: &Settings, journal: &Journal) -> Vec<SinkStatus> {
        let (running, head) = (self.0.lock(), *journal.synced().borrow());
        let one = |sink: &Sink| {
            let live = running.get(sink.name()).map(|own| own.shared.position.lock().clone());
            let is_running = live.is_some();
            let stored = || Position::stored(&StateDir(settings).receipts(), sink).ok().flatten();
            let position = live.or_else(stored).unwrap_or_default();
            SinkStatus::new(sink, journal.replica(), position, head, is_running)
        };
        settings.sinks.iter().map(one).collect()
    }
}

/// Sends no record, and says what could be seen of whether the sink would take one.
pub(crate) async fn try_out(sink: &Sink, settings: &Settings) -> Result<&'static str, BoxError> {
    Output::new(sink, &settings.proxy())?.try_out().await
}
