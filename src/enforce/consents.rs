//! Deleting a revoked user's upstream tokens, once no cancel needs them.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use crate::{
    lease::{Access, Among, Authority, Field, Identity, Task, Together, Work},
    upstream::{Consent, Failure, Vault},
};

/// Clears the consents that revocations have ended.
pub(super) struct Consents {
    authority: Arc<Authority>,
    pub(super) vault: Arc<Vault>,
    clearing: Together<Result<bool, Failure>>,
}

impl Consents {
    pub(super) fn new(authority: Arc<Authority>, vault: Arc<Vault>) -> Self {
        Self { authority, vault, clearing: Together::default() }
    }

    /// The sweeper comes back for whatever this has to leave.
    pub(super) async fn clear(&self) {
        let clear = async {
            let mut all = true;
            for consent in self.vault.withdrawn().await? {
                if self.cancels_need(&consent).await? {
                    all = false;
                } else {
                    self.vault.clear(&consent).await?
                }
            }
            Ok::<_, Failure>(all)
        };
        self.vault.needs_clearing.fetch_or(self.clearing.run(clear).await != Ok(true), SeqCst);
    }

    /// Makes the next [`Self::clear_if_needed`] look through the consents.
    pub(super) fn clear_later(&self) {
        self.vault.needs_clearing.store(true, SeqCst);
    }

    pub(super) async fn clear_if_needed(&self) {
        if self.vault.needs_clearing.swap(false, SeqCst) {
            self.clear().await;
        }
    }

    async fn cancels_need(&self, consent: &Consent) -> Result<bool, Failure> {
        let (authority, holder) = (&self.authority, &consent.holder);
        let uses_it = |caller: &Identity, access: &Access| {
            access.upstream == consent.upstream
                && (&caller.issuer, &caller.principal, &caller.tenant)
                    == (&holder.issuer, &holder.principal, &holder.tenant)
        };
        let stopping = authority.executions.of_anyone(|call| {
            call.cancelled().is_some()
                && uses_it(&call.caller().identity, &call.request.question.access)
        });
        // Another login's task may be cancelled later, and only these tokens can do that.
        let awaits_cancel = |Task { record, state, .. }: &Task| {
            let runs = record.work == Work::Live && !state.status.is_final();
            uses_it(&record.caller, &record.access) && (state.owes_cancel() || runs)
        };
        let tasks = Among::Named(Field::Principal, &holder.principal);
        Ok(!stopping.is_empty() || !authority.tasks.all(tasks, awaits_cancel).await?.is_empty())
    }
}
