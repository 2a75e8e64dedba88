//! Opening the state folder: its secret and its store.

use std::{path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

use super::losses::Losses;
use crate::{
    client::BoxError,
    config::{FileError, Settings},
    lease::{Answer, Policy, PolicyRevision, Question, Store},
    secret::{Others, Secret},
    state::StateDir,
    store::{Embedded, OpenError, Redis, Role},
};

/// A command holds the store for a moment.
const STORE_WAIT: Duration = Duration::from_secs(3);

/// A command serves no caller, and must work while the policy files are broken.
pub(crate) struct NoPolicy;

/// All that it takes to find the state folder and the admin port.
pub(crate) fn own_settings(file: Option<&Path>) -> Result<Settings, FileError> {
    file.map_or_else(|| Ok(Settings::with(Default::default())), Settings::load_own)
}

pub(crate) fn secret(settings: &Settings) -> Result<Arc<Secret>, BoxError> {
    let state = StateDir(settings);
    state.create()?;
    let others = Others {
        old: &settings.old_secrets,
        trusts_old: settings.trust_old_secrets.unwrap_or(true),
        next: settings.next_secret.as_deref(),
    };
    Ok(Arc::new(Secret::among(&state.secret()?, &others)?))
}

/// Opens the state folder's own store. Returns `None` while another process has it.
pub(crate) fn embedded(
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

/// The same for a gateway, which waits for a command to finish.
pub(super) async fn embedded_soon(
    settings: &Settings,
    secret: &Secret,
) -> Result<Embedded, FileError> {
    let (state, deadline) = (StateDir(settings), Instant::now() + STORE_WAIT);
    while Instant::now() < deadline {
        if let Some(store) = embedded(settings, secret)? {
            _ = std::fs::remove_file(state.admin_address());
            return Ok(store);
        }
        sleep(Duration::from_millis(50)).await;
    }
    Err(FileError::new(
        &state.store(),
        "another gateway is using this store; stop that gateway, or use another folder or \
         `state_dir`",
    ))
}

/// Opens the store that the config names. With Redis, `embedded` holds this replica's copies.
pub(crate) async fn store(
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
pub(crate) async fn lost_revocations(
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

#[async_trait]
impl Policy for NoPolicy {
    fn revision(&self) -> PolicyRevision {
        PolicyRevision::NONE
    }

    async fn ask(&self, _: &Question, _: bool) -> (Answer, PolicyRevision) {
        (Answer::None, self.revision())
    }
}
