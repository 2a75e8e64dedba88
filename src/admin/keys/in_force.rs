//! What the policy in force says of callers.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    admin::Problem,
    client::BoxError,
    gateway::Core,
    policy::{Archive, Compiled, People, Sources},
    secret::Digest,
    state::StateDir,
};

/// The last set that was asked for, since a script makes many keys in a row.
static LAST: Mutex<Option<(Digest, Arc<People>)>> = Mutex::new(None);

pub(super) async fn people(core: &Core) -> Result<Arc<People>, Problem> {
    let hash = core.authority.policy_hash();
    if let Some((_, people)) = LAST.lock().as_ref().filter(|(own, _)| *own == hash) {
        return Ok(people.clone());
    }
    let settings = &core.settings;
    let archive = Archive::new(&StateDir(settings).receipts(), core.authority.secret.clone());
    let read = async {
        // A command that serves the API itself has no set in force. The files are its next.
        let archived: Option<Sources> = archive.find(hash);
        let is_in_force = archived.is_some();
        let sources =
            archived.map_or_else(|| Sources::of(settings, settings.policy.files.as_ref()), Ok)?;
        let compile = move || People::new(Compiled::new(&sources, None)?, &sources);
        let people = Arc::new(tokio::task::spawn_blocking(compile).await??);
        *LAST.lock() = is_in_force.then(|| (hash, people.clone()));
        Ok::<_, BoxError>(people)
    };
    // The cause would show a tenant's admin a part of the policy.
    read.await.map_err(|_| {
        Problem::retry("the policy does not load, so the key cannot be checked against it; `leasegate check` says why")
    })
}
