//! Opening the state folder and putting the parts together.

mod losses;

use std::{path::Path, sync::Arc};

use async_trait::async_trait;

pub(super) use self::losses::Losses;
use crate::{
    client::BoxError,
    config::{FileError, Settings},
    enforce::{Callers, Enforcer},
    gateway::{Core, Screens},
    identity::Identities,
    lease::{Answer, Authority, Parts, Policy, PolicyRevision, Question, Store},
    policy::Authzen,
    receipts::Journal,
    secret::{Digest, Others, Secret},
    signals::Receivers,
    state::StateDir,
    store::{Embedded, OpenError, Redis, Role},
    traces::Tracer,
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
    let others = Others {
        old: &settings.old_secrets,
        trusts_old: settings.trust_old_secrets.unwrap_or(true),
        next: settings.next_secret.as_deref(),
    };
    Ok(Arc::new(Secret::among(&state.secret()?, &others)?))
}

/// The state folder's own. `None` while another process has it.
pub(super) fn embedded(
    settings: &Settings,
    secret: &Secret,
) -> Result<Option<Embedded>, FileError> {
    let path = StateDir(settings).store();
    match Embedded::open(&path, &secret.first_id()) {
        Ok(store) => Ok(Some(store)),
        Err(OpenError::InUse) => Ok(None),
        Err(error) => Err(FileError::new(&path, error)),
    }
}

/// The one that the config names. With Redis, `embedded` holds this replica's copies.
pub(super) async fn store(
    settings: &Settings,
    secret: &Secret,
    embedded: Embedded,
    role: Role,
) -> Result<Arc<dyn Store>, BoxError> {
    let losses = Losses::find(settings, secret, &embedded).await?;
    let store: Arc<dyn Store> = match &settings.store {
        Some(redis) => Arc::new(Redis::open(redis, embedded, secret.first_id(), role).await?),
        None => {
            embedded.check_count().await?;
            Arc::new(embedded)
        }
    };
    losses.settle(&*store, secret).await?;
    Ok(store)
}

/// What `receipts verify` says of the state folder's store.
pub(super) async fn lost_revocations(
    settings: &Settings,
    secret: &Secret,
    embedded: Embedded,
) -> Result<Option<String>, BoxError> {
    let mut problem = Losses::find(settings, secret, &embedded).await?.problem();
    if problem.is_some() && settings.store.is_some() {
        let shared = store(settings, secret, embedded, Role::Visitor).await?;
        problem = Losses::load(&*shared).await?.problem();
    }
    Ok(problem.map(|problem| FileError::new(&StateDir(settings).store(), problem).to_string()))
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
        max_unattended: settings.lease.max_unattended,
        max_task_ttl: settings.limits.task_ttl,
        max_tasks: settings.limits.tasks_per_caller as u64,
    };
    let authority = Arc::new(Authority::new(parts).await?);
    Losses::record_acceptance(&authority).await?;
    authority.observe(settings.observed());
    let identities = Arc::new(Identities::new(&settings, authority.clone())?);
    let vault = Arc::new(Vault::new(&settings, authority.clone())?);
    let upstreams = upstream::all(&settings, &vault, &Default::default())?;
    let callers = Callers::new(&settings, authority.clone(), identities.clone());
    let enforcer = Enforcer::new(
        authority.clone(),
        upstreams.clone(),
        vault.clone(),
        callers,
        settings.quarantine.retention(),
    );
    let signals = Receivers::new(&settings, &identities, &enforcer)?;
    Ok(Arc::new(Core {
        screens: Screens::new(&settings)?,
        tracer: settings.telemetry.as_ref().map(Tracer::new).transpose()?,
        settings,
        authority,
        identities,
        upstreams,
        vault,
        enforcer,
        signals,
        journal,
        latest: Default::default(),
    }))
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
