//! From a permit to the running work that it stands for.

use crate::{
    gateway::instance::Gateway,
    lease::{Holder, Late, Refusal, StoreError, Verdict, Worker},
    upstream::Permit,
};

/// If the work has ended, the receipt says that it went on with `attempt`.
pub(crate) async fn find(
    gateway: &Gateway,
    permit: &Permit,
    attempt: Late,
) -> Result<Worker, Refusal> {
    let (core, id, upstream) = (&gateway.core, permit.execution, &permit.upstream);
    let authority = &core.authority;
    let undecided = |_| Refusal { verdict: Verdict::Retry, receipt: None };
    let found = StoreError::retried(authority.retry_budget, || Holder::find(authority, id));
    let Some(holder) = found.await.map_err(undecided)? else {
        _ = authority.revocations.catch_up().await;
        return Err(authority.refuse_ended(id, upstream, attempt));
    };
    let recall = || core.enforcer.callers.recall(holder.owner());
    StoreError::retried(authority.retry_budget, recall).await.map_err(undecided)?;
    let worker = holder.into_worker(authority, id);
    let gives_permits = core.upstreams.get(upstream).is_some_and(|found| found.settings.permits);
    if gives_permits && gateway.roster.serves_caller(&worker.question.caller, upstream, false) {
        Ok(worker)
    } else {
        Err(authority.refuse_ended(id, upstream, attempt))
    }
}
