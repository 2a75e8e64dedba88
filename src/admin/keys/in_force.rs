//! What the policy in force says of callers.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    admin::{Problem, policy},
    client::BoxError,
    gateway::Core,
    policy::{Compiled, People},
    secret::Digest,
};

/// The last set that was asked for, since a script makes many keys in a row.
static LAST: Mutex<Option<(Digest, Arc<People>)>> = Mutex::new(None);

pub(super) async fn people(core: &Core) -> Result<Arc<People>, Problem> {
    let hash = core.authority.policy_hash();
    if let Some((_, people)) = LAST.lock().as_ref().filter(|(own, _)| Some(*own) == hash) {
        return Ok(people.clone());
    }
    let read = async {
        let sources = policy::sources(core)?;
        let compile = move || People::new(Compiled::new(&sources, None)?, &sources);
        let people = Arc::new(tokio::task::spawn_blocking(compile).await??);
        *LAST.lock() = hash.map(|hash| (hash, people.clone()));
        Ok::<_, BoxError>(people)
    };
    // The cause would show a tenant's admin a part of the policy.
    read.await.map_err(|_| {
        Problem::retry("the policy does not load, so the key cannot be checked against it; `leasegate check` says why")
    })
}
