//! Putting one query to the receipts of every replica.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use axum::{Json, Router, extract::State, http::Method, routing::post};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::{
    admin::{Answer, Fleet, May, Operator, Problem, Replicas, Shared, VIEW},
    gateway::Core,
    lease::Field,
    receipts::Segments,
};

/// Queries that read files at once. Cancels need the same threads.
static TURNS: Semaphore = Semaphore::const_new(3);
/// The operators of one tenant have one of those turns between them. Tenants share these by hash.
static TENANTS_TURNS: [Semaphore; 256] = [const { Semaphore::const_new(1) }; 256];

/// What a replica is asked about each chain of receipts in its folder. The replica that asks has
/// confined it to what its operator may see.
pub(in crate::admin) trait Query:
    Clone + Serialize + DeserializeOwned + Send + Sync + 'static
{
    /// Only replicas can call this path.
    const PATH: &str;
    type Answer: Serialize + DeserializeOwned + Send;

    /// Takes in what runs now. What has ended by then is written before the files are read.
    fn prepare(&mut self, _core: &Core) {}

    fn run(&self, replica: &str, segments: &Segments<'_>) -> io::Result<Self::Answer>;
}

/// The queries of one request.
pub(in crate::admin) struct Lookup<'a> {
    pub(super) core: &'a Arc<Core>,
    fleet: &'a Fleet,
    searched: BTreeSet<String>,
    /// A replica that has failed once is not asked again, and stays named.
    pub(super) missing: BTreeSet<String>,
}

impl<'a> Lookup<'a> {
    pub(in crate::admin) fn new(core: &'a Arc<Core>, fleet: &'a Fleet) -> Self {
        Self { core, fleet, searched: BTreeSet::new(), missing: BTreeSet::new() }
    }

    /// Returns the answer for each chain. A folder may also hold a copy of another replica's, which
    /// counts only if that replica gives no answer.
    pub(in crate::admin) async fn ask<Q: Query>(
        &mut self,
        query: Q,
    ) -> Result<BTreeMap<String, Q::Answer>, Problem> {
        let body = json!(query);
        let request =
            |name: &str| (!self.missing.contains(name)).then(|| (Q::PATH.into(), body.clone()));
        let (own, (mut answers, replicas)) = tokio::join!(
            run(self.core.clone(), self.fleet.operator(), query),
            self.fleet.each::<BTreeMap<String, Q::Answer>>(Method::POST, request)
        );
        answers.push((self.fleet.name().into(), own?));

        self.missing.extend(replicas.missing);
        self.searched.extend(replicas.searched);
        let mut chains = BTreeMap::new();
        for (replica, answer) in answers {
            for (chain, answer) in answer {
                if chain == replica || !chains.contains_key(&chain) {
                    chains.insert(chain, answer);
                }
            }
        }
        self.searched.extend(chains.keys().cloned());
        Ok(chains)
    }

    pub(in crate::admin) fn replicas(&self) -> Replicas {
        let searched = self.searched.difference(&self.missing).cloned().collect();
        Replicas { searched, missing: self.missing.iter().cloned().collect() }
    }
}

pub(in crate::admin) fn peer_route<Q: Query>() -> Router<Shared> {
    async fn serve<Q: Query>(
        operator: May<VIEW>,
        State(core): State<Arc<Core>>,
        body: bytes::Bytes,
    ) -> Answer<BTreeMap<String, Q::Answer>> {
        run::<Q>(core, &operator, serde_json::from_slice(&body).map_err(Problem::bad)?)
            .await
            .map(Json)
    }
    Router::new().route(Q::PATH, post(serve::<Q>))
}

async fn run<Q: Query>(
    core: Arc<Core>,
    operator: &Operator,
    mut query: Q,
) -> Result<BTreeMap<String, Q::Answer>, Problem> {
    let tenant =
        operator.tenant.as_ref().map(|name| Field::Tenant.digest(name, &core.authority.secret));
    let share = match tenant.and_then(|hash| TENANTS_TURNS.get(usize::from(hash.0[0]))) {
        Some(turns) => Some(turns.acquire().await.map_err(Problem::retry)?),
        None => None,
    };
    query.prepare(&core);
    core.journal.flush_for_search().await;
    let read = move || {
        let chains = core.journal.searcher.replicas()?.into_iter();
        chains.map(|(name, segments)| Ok((name.clone(), query.run(&name, &segments)?))).collect()
    };
    let turn = TURNS.acquire().await.map_err(Problem::retry)?;
    let read: io::Result<_> = tokio::task::spawn_blocking(move || (read(), drop((turn, share))).0)
        .await
        .map_err(Problem::retry)?;
    read.map_err(|error| Problem::retry(format!("the receipts cannot be read: {error}")))
}
