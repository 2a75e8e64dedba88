//! The policy set in force, and its replacement when the files change.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use arc_swap::ArcSwap;
use async_trait::async_trait;

use super::{Compiled, Sources, sources::Stamp};
use crate::{
    config::{FactType, FileError, PolicyFiles, Settings},
    lease::{Answer, Policy, PolicyRevision, Question},
    receipts::Archive,
};

/// Files must look the same twice in a row before they are read. An editor that is halfway
/// through saving would otherwise take a `forbid` away for a moment.
const POLL: Duration = Duration::from_millis(150);

/// A question with more parents than this is answered off the threads that serve requests.
const FEW_PARENTS: usize = 32;

pub(crate) struct Engine {
    current: ArcSwap<InForce>,
    loader: Loader,
}

struct Loader {
    files: Option<PolicyFiles>,
    facts: BTreeMap<String, FactType>,
    archive: Archive,
}

struct InForce {
    compiled: Compiled,
    revision: PolicyRevision,
}

impl Engine {
    /// Loads the policy and follows its files for as long as the engine lives.
    pub(crate) fn start(settings: &Settings, archive: Archive) -> Result<Arc<Self>, FileError> {
        let loader =
            Loader { files: settings.policy.files.clone(), facts: settings.facts(), archive };
        let watched = loader.files.clone().map(|files| (Sources::stamp(&files), files));
        let engine = Arc::new(Self { current: ArcSwap::from_pointee(loader.load(0)?), loader });
        if let Some((stamp, files)) = watched {
            let (engine, dir) = (Arc::downgrade(&engine), files.dir.clone());
            let thread = thread::Builder::new().name("policy".into());
            thread
                .spawn(move || follow(&engine, &files, stamp))
                .map_err(|e| FileError::new(&dir, e))?;
        }
        Ok(engine)
    }

    pub(super) fn reload(&self, unchanged: impl Fn() -> bool) {
        let loaded = self.loader.load(self.revision().generation + 1);
        match loaded {
            _ if !unchanged() => {}
            Ok(next) => {
                let count = next.compiled.len();
                self.current.store(Arc::new(next));
                tracing::info!("policy reloaded ({count} policies); every lease has ended");
            }
            Err(error) => tracing::error!("policy not reloaded, so the old one stays: {error}"),
        }
    }
}

impl Loader {
    fn load(&self, generation: u64) -> Result<InForce, FileError> {
        let sources = Sources::read(self.files.as_ref(), &self.facts)?;
        let compiled = Compiled::new(&sources, self.files.as_ref())?;
        for warning in &compiled.warnings {
            tracing::warn!("{warning}");
        }
        // Archived first, so that no receipt names a policy that cannot be found.
        let hash = self.archive.keep(&sources)?;
        Ok(InForce { compiled, revision: PolicyRevision { hash, generation } })
    }
}

fn follow(engine: &Weak<Engine>, files: &PolicyFiles, mut loaded: Stamp) {
    let mut previous = loaded.clone();
    loop {
        thread::sleep(POLL);
        let Some(engine) = engine.upgrade() else { return };
        let stamp = Sources::stamp(files);
        if stamp != loaded && stamp == previous {
            engine.reload(|| Sources::stamp(files) == stamp);
            loaded = stamp.clone();
        }
        previous = stamp;
    }
}

#[async_trait]
impl Policy for Engine {
    fn revision(&self) -> PolicyRevision {
        self.current.load().revision
    }

    async fn ask(&self, question: &Question, disclose: bool) -> (Answer, PolicyRevision) {
        let (current, Question { caller, access, .. }) = (self.current.load_full(), question);
        let revision = current.revision;
        if access.resources.len() + access.links.len() <= FEW_PARENTS {
            return (current.compiled.answer(&caller.identity, access, disclose), revision);
        }
        let (caller, access) = (caller.clone(), access.clone());
        let answer = move || current.compiled.answer(&caller.identity, &access, disclose);
        (tokio::task::spawn_blocking(answer).await.unwrap_or(Answer::None), revision)
    }
}
