//! Opening the state folder and putting the parts together.

use std::{path::Path, sync::Arc};

use async_trait::async_trait;

use crate::{
    client::BoxError,
    config::{FileError, Settings},
    fence::{Callers, Fence},
    gateway::Core,
    identity::Identities,
    lease::{Answer, Authority, Parts, Policy, PolicyRevision, Question, Store},
    policy::Authzen,
    receipts::Journal,
    secret::{Digest, Secret},
    signals::Receivers,
    state::StateDir,
    store::{Embedded, OpenError},
    upstream::{self, Vault},
};

/// A command serves no caller, and must work while the policy files are broken.
pub(super) struct NoPolicy;

/// All that it takes to find the state folder and the admin port.
pub(super) fn own_settings(file: Option<&Path>) -> Result<Settings, FileError> {
    file.map_or_else(|| Ok(Settings::with(Default::default())), Settings::load_own)
}

pub(super) fn secret(settings: &Settings) -> Result<Arc<Secret>, BoxError> {
    let state = StateDir(settings);
    state.create()?;
    Ok(Arc::new(Secret::new(&state.secret()?)?))
}

/// `None` while another process has it.
pub(super) fn store(
    settings: &Settings,
    secret: &Secret,
) -> Result<Option<Arc<dyn Store>>, FileError> {
    let path = StateDir(settings).store();
    match Embedded::open(&path, &secret.id()) {
        Ok(store) => Ok(Some(Arc::new(store))),
        Err(OpenError::InUse) => Ok(None),
        Err(error) => Err(FileError::new(&path, error)),
    }
}

pub(super) async fn core(
    settings: Settings,
    secret: Arc<Secret>,
    store: Arc<dyn Store>,
    policy: Arc<dyn Policy>,
) -> Result<Arc<Core>, BoxError> {
    let state = StateDir(&settings);
    let journal = Journal::open(
        state.receipts(),
        state.replica()?,
        secret.clone(),
        settings.receipts,
        store.clone(),
    );
    let journal =
        Arc::new(journal.await.map_err(|error| FileError::new(&state.receipts(), error))?);
    let parts = Parts {
        secret,
        store,
        policy,
        engine: Authzen::new(&settings)?.map(|engine| engine as _),
        receipts: journal.clone(),
        bind: settings.lease.bind,
        lease: settings.lease.duration,
        retry_budget: settings.lease.retry_budget,
        max_task_ttl: settings.limits.task_ttl,
        max_tasks: settings.limits.tasks_per_caller as u64,
    };
    let authority = Arc::new(Authority::new(parts).await?);
    let identities = Identities::new(&settings, authority.clone())?;
    let vault = Arc::new(Vault::new(&settings, authority.clone())?);
    let upstreams = upstream::all(&settings, &vault)?;
    let callers = Callers::new(&settings, authority.clone());
    let fence = Arc::new(Fence {
        authority: authority.clone(),
        upstreams,
        vault,
        callers,
        cancelling: Default::default(),
    });
    let signals = Receivers::new(&settings, &identities, &fence)?;
    Ok(Arc::new(Core { settings, authority, identities, fence, signals, journal }))
}

#[async_trait]
impl Policy for NoPolicy {
    fn revision(&self) -> PolicyRevision {
        PolicyRevision { hash: Digest([0; 16]), generation: 0 }
    }

    async fn ask(&self, _: &Question, _: bool) -> (Answer, PolicyRevision) {
        (Answer::None, self.revision())
    }
}
