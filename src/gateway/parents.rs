//! What a worker reads under its permit joins its parents, and each is decided with its result.

use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::try_join_all;

use super::{call::Call, fault::Fault};
use crate::{
    lease::{Access, Ask, Flaw, Proof, Refusal, Target},
    upstream::Forwarded,
};

const AT_ONCE: usize = 16;

impl Call {
    /// What this call's own worker has read.
    pub(super) async fn own_parents(&self) -> Result<Vec<Access>, Fault> {
        let authority = self.visit.authority();
        let parents = authority.permits.all_parents(self.execution.id).await?;
        // A store that may have lost writes cannot say that there were no more.
        let generation = authority.store.shared().map(|shared| shared.generation());
        match self.generation.is_none() || self.generation == generation {
            true => Ok(parents),
            false => Err(Fault::retry(Forwarded::Yes)),
        }
    }

    /// Whatever a task says is decided on what its worker has read, too.
    pub(super) async fn decide_with_parents(
        &self,
        ask: Ask<'_>,
    ) -> Result<Result<Proof, Refusal>, Fault> {
        let (authority, mut of_parents) = (self.visit.authority(), Vec::new());
        if let Some(task) = ask.task.filter(|task| task.record.permit) {
            let parents = match self.execution.declassified.load(Relaxed) {
                true => authority.permits.parents(task.id).await,
                false => authority.permits.all_parents(task.id).await,
            };
            let Ok(parents) = parents else {
                return Ok(Err(authority.refuse(ask.flawed(Some(Flaw::StoreDown))).await));
            };
            match Box::pin(self.decide_parents(&parents, ask)).await {
                Ok(proofs) => of_parents = proofs,
                Err(refusal) => return Ok(Err(refusal)),
            }
        }
        Ok(authority.decide(ask).await.map(|mut permitted| {
            permitted.proof.join(of_parents);
            permitted.proof
        }))
    }

    /// Asks of each what `ask` asks. The decision on the execution itself must come after these.
    pub(super) async fn decide_parents(
        &self,
        parents: &[Access],
        ask: Ask<'_>,
    ) -> Result<Vec<Proof>, Refusal> {
        let authority = self.visit.authority();
        let decide = async |access: &Access| {
            let question = authority.question(&self.visit.caller, access.clone());
            authority.decide(ask.about(&question)).await.map(|permitted| permitted.proof)
        };
        let mut proofs = Vec::new();
        for some in parents.chunks(AT_ONCE) {
            proofs.extend(try_join_all(some.iter().map(&decide)).await?);
        }
        Ok(proofs)
    }

    /// Once a plain call's last answer has gone out. They expire by themselves if this fails.
    pub(super) fn forget_parents(&self) {
        let (authority, id) = (self.visit.core.authority.clone(), self.execution.id);
        tokio::spawn(async move { authority.permits.forget_parents(id).await });
    }

    /// For a nested call, before its worker is shown anything of `read`.
    pub(super) async fn join_outer(&self, mut read: Vec<Access>) -> Result<(), Fault> {
        read.retain(|access| access.target != Target::Upstream || !access.links.is_empty());
        let authority = self.visit.authority();
        let Some(outer) = self.execution.within.last().filter(|_| !read.is_empty()) else {
            return Ok(());
        };
        if authority.permits.join_parents(*outer, &read).await? {
            return Ok(());
        }
        let too_many = Ask::message(&self.execution).flawed(Some(Flaw::BadArgument));
        Err(Fault::refused(authority.refuse(too_many).await, Forwarded::Yes))
    }
}
