//! Building the parts that one config makes. A start and a reload do that in the same way.

use std::sync::Arc;

use super::losses::Losses;
use crate::{
    client::BoxError,
    config::{FileError, Settings},
    enforce::{Callers, Enforcer},
    fleet::Peers,
    gateway::{Core, Screens},
    identity::Identities,
    lease::{Authority, Parts, Policy, Store},
    policy::Authzen,
    receipts::Journal,
    secret::Secret,
    signals::Receivers,
    state::StateDir,
    traces::Tracer,
    upstream::{self, Vault},
};

/// Opens the receipts and the authority, which last until the process ends, and builds on them.
pub(crate) async fn at_start(
    settings: Settings,
    secret: Arc<Secret>,
    store: Arc<dyn Store>,
    policy: Arc<dyn Policy>,
) -> Result<Arc<Core>, BoxError> {
    let state = StateDir(&settings);
    let (folder, replica) = (state.receipts(), state.replica()?);
    let journal = Journal::open(folder, replica, secret.clone(), settings.receipts, store.clone());
    let journal =
        Arc::new(journal.await.map_err(|error| FileError::new(&state.receipts(), error))?);
    let peers = Peers::open(state.replica()?, &settings, store.clone(), secret.clone()).await?;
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
    build(settings, authority, journal, peers.into(), None)
}

/// Nothing that runs is changed by this, so a config that fails to build leaves `old` in force.
pub(crate) fn at_reload(settings: Settings, old: &Core) -> Result<Arc<Core>, BoxError> {
    build(settings, old.authority.clone(), old.journal.clone(), old.peers.clone(), Some(old))
}

/// From `old` come the issuers' keys, the servers' tokens, processes and tools, and the enforcer.
fn build(
    settings: Settings,
    authority: Arc<Authority>,
    journal: Arc<Journal>,
    peers: Arc<Peers>,
    old: Option<&Core>,
) -> Result<Arc<Core>, BoxError> {
    let mut identities = Identities::new(&settings, authority.clone())?;
    let mut vault = Vault::new(&settings, authority.clone())?;
    if let Some(old) = old {
        identities = identities.after(&old.identities);
        vault = vault.after(&old.vault);
        if settings.has_same_issuers(&old.settings) {
            identities.inherit(&old.identities);
        }
    }
    let (identities, vault) = (Arc::new(identities), Arc::new(vault));

    let known = old.map(|old| old.enforcer.servers.upstreams.load_full()).unwrap_or_default();
    let upstreams = upstream::all(&settings, &vault, &known)?;
    for (name, upstream) in &upstreams {
        if let Some((old, earlier)) = old.zip(known.get(name))
            && settings.has_same_server(&old.settings, name)
        {
            upstream.inherit_catalogs(earlier);
        }
    }

    let (enforcer, tracer) = match old {
        Some(old) => (old.enforcer.clone(), old.tracer.clone()),
        None => {
            let callers = Callers::new(&settings, authority.clone(), identities.clone());
            let retention = settings.quarantine.retention();
            let enforcer = Enforcer::new(
                authority.clone(),
                upstreams.clone(),
                vault.clone(),
                callers,
                retention,
            );
            (
                enforcer,
                settings
                    .telemetry
                    .as_ref()
                    .map(|own| Tracer::new(own, &settings.proxy()))
                    .transpose()?,
            )
        }
    };
    Ok(Arc::new(Core {
        signals: Receivers::new(&settings, &identities, &enforcer)?,
        screens: Arc::new(Screens::new(&settings)?),
        sinks: old.map(|old| old.sinks.clone()).unwrap_or_default(),
        settings,
        authority,
        identities,
        upstreams,
        vault,
        enforcer,
        journal,
        peers,
        tracer,
    }))
}
