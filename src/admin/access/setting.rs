//! What both kinds of review start from: a turn, the policy in force, and the upstreams.

use std::{
    sync::{Arc, LazyLock, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use super::TOO_LONG;
use crate::{
    admin::{Operator, Problem, Shared, policy},
    fair::{Claim, Holder, Pool},
    gateway::Core,
    policy::Analysis,
    review::{Catalogs, TooLong},
    secret::Digest,
    upstream::{self, Upstreams, Vault},
};

/// Reviews that run at once. The operators of one tenant cannot take all of the turns.
static TURNS: LazyLock<Arc<Pool>> = LazyLock::new(|| Pool::of_slots(3));
/// The policy that was analyzed last, for the next page or question.
static LAST: Mutex<Option<(Digest, Weak<Analysis>)>> = Mutex::new(None);
const KEPT_FOR: Duration = Duration::from_secs(120);

pub(super) struct Setting {
    pub(super) core: Arc<Core>,
    pub(super) policy: Arc<Analysis>,
    /// These are not the ones that serve calls, whose destinations a review would crowd out.
    pub(super) upstreams: Upstreams,
    pub(super) catalogs: Catalogs,
    _turn: Claim,
}

impl Setting {
    pub(super) async fn of(shared: &Shared, operator: &Operator) -> Result<Arc<Self>, Problem> {
        let (core, tenant) = ((shared.live.core)(), operator.tenant.clone());
        let holder =
            Holder::new("operator", tenant.as_deref(), &operator.name, &core.authority.secret);
        let turn = TURNS.take(holder, 1).await;
        blocking(move || {
            let policy = in_force(&core)?;
            policy.exact.named_paths().iter().for_each(|paths| paths.follow_links());
            let vault = Arc::new(Vault::without_users());
            let upstreams = upstream::all(&core.settings, &vault, &Default::default())
                .map_err(Problem::retry)?;
            let catalogs = Catalogs::of(&core.upstreams, tenant.as_ref());
            Ok(Arc::new(Self { core, policy, upstreams, catalogs, _turn: turn }))
        })
        .await
    }

    /// For an operator of one `tenant`, the upstreams of other tenants do not exist.
    pub(super) fn check_upstream(
        &self,
        name: Option<&String>,
        tenant: Option<&String>,
    ) -> Result<(), Problem> {
        let upstreams = &self.core.settings.upstreams;
        match name.filter(|name| !upstreams.get(*name).is_some_and(|own| own.may_serve(tenant))) {
            Some(name) => Err(Problem::bad(format!("the config has no upstream {name:?}"))),
            None => Ok(()),
        }
    }
}

fn in_force(core: &Core) -> Result<Arc<Analysis>, Problem> {
    let hash = core.authority.policy_hash();
    let last = LAST
        .lock()
        .as_ref()
        .filter(|(own, _)| Some(*own) == hash)
        .and_then(|(_, own)| own.upgrade());
    if let Some(last) = last {
        return Ok(last);
    }
    let analyze =
        |sources| Analysis::new(sources, core.settings.policy.files.as_ref(), &core.settings);
    let analysis = Arc::new(policy::sources(core).and_then(analyze).map_err(Problem::retry)?);
    if hash == core.authority.policy_hash() {
        *LAST.lock() = hash.map(|hash| (hash, Arc::downgrade(&analysis)));
    }
    let kept = analysis.clone();
    tokio::spawn(async move { (tokio::time::sleep(KEPT_FOR).await, drop(kept)) });
    Ok(analysis)
}

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
) -> Result<T, Problem> {
    tokio::task::spawn_blocking(work).await.map_err(Problem::retry)?
}

impl From<TooLong> for Problem {
    fn from(_: TooLong) -> Self {
        Self::retry(TOO_LONG)
    }
}
