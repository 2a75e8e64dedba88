//! A destination that two callers' names lead to stays with whoever used it first.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use super::{call::Call, fault::Fault};
use crate::{
    clock,
    lease::{Ask, Flaw, Identity, StoreError, Table, Verdict},
    upstream::Forwarded,
};

/// The store wants an end, and the server keeps the user's data for good.
const KEPT_FOR: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

impl Call {
    /// Comes before the decision that counts, since it waits for the store.
    pub(super) async fn claim_place(&self) -> Result<(), Fault> {
        let (visit, authority) = (&self.visit, self.visit.authority());
        let Some(claim) = &visit.destination.claim else { return Ok(()) };
        // Whoever policy refuses must not take a destination from its rightful user.
        let ask = Ask::message(&self.execution).flawed(self.execution.request.flaw);
        let refusal = authority.decide(ask).await.err();
        if let Some(refusal) = refusal.filter(|refusal| refusal.verdict != Verdict::Pending) {
            return Err(Fault::refused(refusal, Forwarded::No));
        }
        if let Some(why) = self.rival().await? {
            tracing::warn!("upstream {} refused a caller, since {why}", visit.upstream.name);
            let ask = Ask::message(&self.execution).flawed(Some(Flaw::Unserved));
            return Err(Fault::refused(authority.refuse(ask).await, Forwarded::No));
        }
        claim.is_granted.store(true, Relaxed);
        Ok(())
    }

    /// Why the destination is someone else's, if it is.
    async fn rival(&self) -> Result<Option<&'static str>, StoreError> {
        let Some(claim) = &self.visit.destination.claim else { return Ok(None) };
        let Identity { issuer, principal, tenant, .. } = &self.visit.caller.identity;
        let (tenant, principal) = (tenant.as_deref(), Some(principal.as_str()));
        if claim.on_tenant && !self.is_first("tenant", &[], tenant).await? {
            return Ok(Some(
                "`{principal}` without `{tenant}` serves only the tenant that came first; add \
                 `{tenant}`, or list its tenant under `tenants`",
            ));
        }
        if claim.on_spelling {
            let [own_tenant, own] = [tenant, principal].map(|own| own.map(str::to_ascii_lowercase));
            let (of_tenant, of_user) = ([own_tenant.as_deref()], [tenant, own.as_deref()]);
            if !self.is_first("spelling", &of_tenant, tenant).await?
                || (claim.on_principal && !self.is_first("spelling", &of_user, principal).await?)
            {
                return Ok(Some(
                    "another's name differs only in letter case, which this file system ignores",
                ));
            }
        }
        // The config's own word on the issuer overrules the record.
        let is_namesake = claim.on_principal
            && !self.is_first("issuer", &[tenant, principal], Some(issuer)).await?
            && self.visit.upstream.settings.issuer.is_none();
        Ok(is_namesake.then_some(
            "a namesake at another issuer has used its `{principal}`; the upstream's `issuer` says \
             whose callers it serves",
        ))
    }

    /// Whether `holder` has what `names` stand for at this upstream. The first to ask gets it.
    async fn is_first(
        &self,
        kind: &str,
        names: &[Option<&str>],
        holder: Option<&str>,
    ) -> Result<bool, StoreError> {
        let authority = self.visit.authority();
        let mut hasher = authority.secret.hasher("place/1");
        hasher.part(&*self.visit.upstream.name).part(kind);
        names.iter().for_each(|name| _ = hasher.optional(*name));
        let key = format!("place/1/{}", hasher.finish());
        let mut hasher = authority.secret.hasher("place-holder/1");
        hasher.part(&key).optional(holder);
        let (own, store) = (hasher.finish().to_string(), &authority.store);
        if let Some(first) = store.get(Table::Destinations, &key).await? {
            return Ok(first == own);
        }
        store.swap(Table::Destinations, &key, None, own.clone(), clock::after(KEPT_FOR)).await?;
        Ok(store.get(Table::Destinations, &key).await? == Some(own))
    }
}
