//! Finds out who is calling: from a key, an access token or a worker's permit.

use std::{net::IpAddr, sync::Arc};

use http::{HeaderMap, StatusCode, header::AUTHORIZATION};

use super::{
    adapter::{Next, Reply},
    endpoint::Addressed,
    site::Received,
};
use crate::{
    gateway::{
        auth::{
            bearer::{first_token, source},
            challenge::{self, Problem},
            nesting::Nesting,
            worker,
        },
        core::Core,
        endpoint::Endpoint,
        fault::Fault,
        instance::Gateway,
    },
    identity::{Lapse, REVOKED, Rejected},
    lease::{Caller, Identity, Late, WorkerAction},
    upstream::{Forwarded, Permit},
};

const FOREIGN_PERMIT: Fault = Fault::Http(
    StatusCode::FORBIDDEN,
    "this permit is not accepted here: it must come from an upstream whose `nested` lists this \
     upstream, and be for the same tenant",
);

/// A request whose caller is known. At a public upstream the caller may be anonymous.
pub(super) struct Authenticated {
    pub(super) received: Box<Received>,
    pub(super) endpoint: Endpoint,
    pub(super) caller: Arc<Caller>,
    /// It is present if the credential is a worker's permit.
    pub(super) nesting: Option<Box<Nesting>>,
}

pub(super) async fn authenticate(request: Addressed, next: Next<Authenticated>) -> Reply {
    let Addressed { received, endpoint } = request;
    let (gateway, headers) = (&received.gateway, &received.head.headers);
    let (caller, nesting) = match permit(&endpoint, headers) {
        Some(permit) => Box::pin(caller_of_permit(gateway, &endpoint, permit)).await?,
        None => (
            caller_of_credential(&gateway.core, &endpoint, headers, received.connection.peer)
                .await?,
            None,
        ),
    };
    next.run(Authenticated { received, endpoint, caller, nesting }).await
}

async fn caller_of_credential(
    core: &Core,
    endpoint: &Endpoint,
    headers: &HeaderMap,
    peer: IpAddr,
) -> Result<Arc<Caller>, Fault> {
    let is_public = endpoint.upstream.settings.public;
    let anonymous = || core.authority.caller(Identity::default());
    let challenge =
        |problem| challenge::new(&endpoint.url, problem, endpoint.scopes(&core.settings.issuers));
    let invalid = |reason| {
        core.journal.metrics.authentication_failures.inc();
        challenge(Problem::Invalid(reason))
    };
    let token = match count_credentials(headers) {
        0 if is_public => return Ok(anonymous()),
        0 | 1 => first_token(headers).ok_or_else(|| challenge(Problem::NoCredential))?,
        _ => return Err(challenge(Problem::TwoCredentials)),
    };
    let tenant = endpoint.tenant.as_deref();
    let checked =
        core.identities.authenticate(token, &endpoint.url, tenant, move || source(peer, headers));
    let caller = match checked.await {
        Ok(caller) => caller,
        Err(Rejected::Invalid(reason)) => return Err(invalid(reason)),
        Err(Rejected::Unavailable) if is_public => return Ok(anonymous()),
        Err(Rejected::Unavailable) => return Err(Fault::retry(Forwarded::No)),
    };
    if !endpoint.admits(caller.identity.tenant.as_deref()) {
        return Err(invalid("the credential and the URL are for different tenants"));
    }
    if core.authority.revocations.standing(&caller.identity).revoked {
        core.identities.refusals.note(&caller, Lapse::Revoked);
        return Err(invalid(REVOKED));
    }
    Ok(caller)
}

fn count_credentials(headers: &HeaderMap) -> usize {
    headers.get_all(AUTHORIZATION).iter().count()
}

fn permit<'a>(endpoint: &Endpoint, headers: &'a HeaderMap) -> Option<&'a str> {
    if !endpoint.upstream.settings.takes_permits || count_credentials(headers) != 1 {
        return None;
    }
    first_token(headers).filter(|token| Permit::is_meant(token))
}

/// The worker's own execution is decided again, and its caller becomes this request's.
async fn caller_of_permit(
    gateway: &Gateway,
    endpoint: &Endpoint,
    token: &str,
) -> Result<(Arc<Caller>, Option<Box<Nesting>>), Fault> {
    let (core, name) = (&gateway.core, &*endpoint.upstream.name);
    let may_call = |permit: &Permit| {
        let giver = core.upstreams.get(&permit.upstream);
        giver.is_some_and(|giver| giver.settings.nested.iter().any(|target| target == name))
    };
    let permit = core.vault.read_permit(token).filter(may_call).ok_or(FOREIGN_PERMIT)?;
    let worker = worker::find(gateway, &permit, Late::NestedCall).await.map_err(Fault::unsent)?;
    let decided = worker.decide(&core.authority, WorkerAction::Nest).await;
    let question = decided.map_err(Fault::unsent)?.question;
    if !endpoint.admits(question.caller.identity.tenant.as_deref()) {
        return Err(FOREIGN_PERMIT);
    }
    let scopes = worker.question.caller.identity.scopes.clone();
    let nesting = Nesting { within: worker.within, effect: question.access.effect, scopes };
    Ok((question.caller.clone(), Some(Box::new(nesting))))
}
