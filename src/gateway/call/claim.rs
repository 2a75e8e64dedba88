//! A destination that two callers' names lead to stays with whoever used it first.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use crate::{
    clock,
    gateway::{context::RequestContext, fault::Fault},
    lease::{Ask, Execution, Flaw, Identity, StoreError, Table},
    upstream::Claim,
};

/// The store wants an end, and the server keeps the user's data for good.
const KEPT_FOR: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Refuses the call if its destination is someone else's. Ask policy first: whoever that refuses
/// must not take a destination from its rightful user.
pub(crate) async fn take(context: &RequestContext, execution: &Execution) -> Result<(), Fault> {
    let Some(claim) = &context.destination.claim else { return Ok(()) };
    if let Some(why) = rival(context, claim).await? {
        tracing::warn!("upstream {} refused a caller, since {why}", context.upstream.name);
        let ask = Ask::message(execution).flawed(Some(Flaw::Unserved));
        return Err(Fault::unsent(context.authority().refuse(ask).await));
    }
    claim.is_granted.store(true, Relaxed);
    Ok(())
}

/// Returns why the destination is someone else's, if it is.
async fn rival(
    context: &RequestContext,
    claim: &Claim,
) -> Result<Option<&'static str>, StoreError> {
    let Identity { issuer, principal, tenant, .. } = &context.caller.identity;
    let (tenant, principal) = (tenant.as_deref(), Some(principal.as_str()));
    if claim.on_tenant && !is_first(context, "tenant", &[], tenant).await? {
        return Ok(Some(
            "an upstream that uses `{principal}` without `{tenant}` serves only the first tenant \
             that called it; add `{tenant}`, or list the caller's tenant under `tenants`",
        ));
    }
    if claim.on_spelling {
        let [lower_tenant, lower_user] =
            [tenant, principal].map(|name| name.map(str::to_ascii_lowercase));
        let (of_tenant, of_user) = ([lower_tenant.as_deref()], [tenant, lower_user.as_deref()]);
        if !is_first(context, "spelling", &of_tenant, tenant).await?
            || (claim.on_principal && !is_first(context, "spelling", &of_user, principal).await?)
        {
            return Ok(Some(
                "an earlier caller's name differs only in letter case, and this file system would \
                 give both the same files",
            ));
        }
    }
    // An `issuer` in the config overrules the record.
    let is_namesake = claim.on_principal
        && !is_first(context, "issuer", &[tenant, principal], Some(issuer)).await?
        && context.upstream.settings.issuer.is_none();
    Ok(is_namesake.then_some(
        "a user of the same name at another issuer already has this `{principal}` destination; set \
         the upstream's `issuer` to say whose users it serves",
    ))
}

/// Whether `holder` has what `names` stand for at this upstream. The first to ask gets it.
async fn is_first(
    context: &RequestContext,
    kind: &str,
    names: &[Option<&str>],
    holder: Option<&str>,
) -> Result<bool, StoreError> {
    let (secret, store) = (&context.authority().secret, &context.authority().store);
    let mut hasher = secret.hasher("place/1");
    hasher.part(&*context.upstream.name).part(kind);
    for name in names {
        hasher.optional(*name);
    }
    let key = format!("place/1/{}", hasher.finish());
    let mut hasher = secret.hasher("place-holder/1");
    hasher.part(&key).optional(holder);
    let holder = hasher.finish().to_string();
    if let Some(first) = store.get(Table::Destinations, &key).await? {
        return Ok(first == holder);
    }
    store.swap(Table::Destinations, &key, None, holder.clone(), clock::after(KEPT_FOR)).await?;
    Ok(store.get(Table::Destinations, &key).await? == Some(holder))
}
