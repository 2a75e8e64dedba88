//! Who uses the admin port, and what they may do.

use std::{ops::Deref, sync::Arc};

use axum::{
    extract::{FromRequestParts, Request, State},
    http::{StatusCode, header, request::Parts},
    middleware::Next,
    response::{IntoResponse, Response},
};

use super::{
    Lately, Live, Problem,
    route::{Input, Signature},
};
use crate::{
    clock,
    config::{self, KeyLimits, Login, Role},
    gateway::{Core, bearer},
    identity::{Lapse, Rejected},
    lease::{Event, Field, Happening, Identity, OPERATOR},
    secret::sha256,
};

/// Rights, as indexes of [`RIGHTS`].
pub(super) const VIEW: usize = 0;
pub(super) const APPROVE: usize = 1;
pub(super) const AUDIT: usize = 2;
pub(super) const MANAGE: usize = 3;

/// An admin has every right, and everyone may view.
pub(super) const RIGHTS: [Right; 4] = [
    Right { name: "view", holders: "a viewer", role: Role::Viewer },
    Right { name: "approve", holders: "an approver or an admin", role: Role::Approver },
    Right { name: "audit", holders: "an auditor or an admin", role: Role::Auditor },
    Right { name: "manage", holders: "an admin", role: Role::Admin },
];

pub(super) struct Right {
    pub(super) name: &'static str,
    holders: &'static str,
    pub(super) role: Role,
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Operator {
    pub(super) name: Arc<str>,
    pub(super) roles: Vec<Role>,
    pub(super) tenant: Option<String>,
    calls_as: Vec<String>,
    /// The only upstreams for which it is an approver.
    pub(super) upstreams: Option<Vec<String>>,
    /// These hold for an admin of one tenant.
    pub(super) key_limits: KeyLimits,
    /// Its name cannot tell, since a token's principal may be anything.
    pub(super) has_admin_token: bool,
}

/// An operator who has this right. Every handler takes one.
pub(super) struct May<const RIGHT: usize>(Arc<Operator>);

/// A handler that takes this refuses an operator of one tenant.
pub(super) struct AllTenants;

impl Operator {
    pub(super) fn rights(&self) -> Vec<&'static str> {
        RIGHTS
            .iter()
            .enumerate()
            .filter(|(right, _)| self.may(*right))
            .map(|(_, own)| own.name)
            .collect()
    }

    pub(super) fn may(&self, right: usize) -> bool {
        let has = |role| self.roles.contains(&role);
        right == VIEW || has(Role::Admin) || RIGHTS.get(right).is_some_and(|own| has(own.role))
    }

    pub(super) fn need(&self, right: usize) -> Result<(), Problem> {
        let who = RIGHTS.get(right).map_or("", |own| own.holders);
        self.may(right)
            .then_some(())
            .ok_or_else(|| Problem::forbidden(format!("only {who} may do this")))
    }

    /// Fails for an operator of one tenant, as a request about the whole gateway must.
    pub(super) fn need_all_tenants(&self) -> Result<(), Problem> {
        match self.tenant {
            Some(_) => Err(Problem::forbidden(
                "your credential is limited to one tenant, and this request goes beyond that tenant",
            )),
            None => Ok(()),
        }
    }

    pub(super) fn sees(&self, tenant: Option<&String>) -> bool {
        self.tenant.is_none() || self.tenant.as_ref() == tenant
    }

    /// Narrows a request to the operator's tenant.
    pub(super) fn confine(&self, tenant: &mut Option<String>) -> Result<(), Problem> {
        *tenant = tenant.take().or_else(|| self.tenant.clone());
        if self.sees(tenant.as_ref()) { Ok(()) } else { self.need_all_tenants() }
    }

    /// By name alone, since one person may come through several issuers.
    pub(super) fn is(&self, requester: &Identity) -> bool {
        self.goes_by(&requester.principal)
    }

    pub(super) fn goes_by(&self, name: &str) -> bool {
        let mut names = self.calls_as.iter().map(String::as_str).chain([&*self.name]);
        names.any(|own| own.to_lowercase() == name.to_lowercase())
    }

    /// Whether its right to approve, if it has that, extends to `upstream`.
    pub(super) fn covers(&self, upstream: &str) -> bool {
        self.upstreams.as_ref().is_none_or(|own| own.iter().any(|name| name == upstream))
    }

    /// For an action that is about nothing with an id.
    pub(super) fn event(&self, what: Happening) -> Event {
        let tenant = self.tenant.iter().map(|tenant| (Field::Tenant, tenant.as_str()));
        Event::new(what, clock::new_id(), None, tenant)
    }

    /// `own_tenant` is the one that its token names.
    fn new(name: &str, table: &config::Operator, own_tenant: Option<&String>) -> Self {
        let tenant =
            if table.all_tenants { None } else { table.tenant.as_ref().or(own_tenant).cloned() };
        Self {
            name: name.into(),
            roles: table.roles.clone(),
            tenant,
            calls_as: table.calls_as.clone(),
            upstreams: table.upstreams.clone(),
            key_limits: table.key_limits.clone(),
            has_admin_token: false,
        }
    }
}

pub(super) async fn authenticate(
    State((live, admin_token, lately)): State<(Live, [u8; 32], Lately)>,
    mut request: Request,
    next: Next,
) -> Response {
    let (core, header) = ((live.core)(), request.headers().get(header::AUTHORIZATION));
    let given = header.and_then(|value| bearer(str::from_utf8(value.as_bytes()).ok()?));
    let operator = match identify(&core, given.unwrap_or_default(), admin_token).await {
        Ok(operator) => Arc::new(operator),
        Err(Rejected::Unavailable) => {
            return Problem::retry(
                "your token cannot be checked, because its issuer does not answer",
            )
            .into_response();
        }
        Err(Rejected::Invalid(_)) => {
            core.journal.metrics.authentication_failures.inc_by(given.is_some().into());
            let remedy =
                "send the admin token, or an operator's key or token, as `Authorization: Bearer …`";
            let problem = Problem(StatusCode::UNAUTHORIZED, remedy.into());
            return ([(header::WWW_AUTHENTICATE, "Bearer")], problem).into_response();
        }
    };
    request.extensions_mut().insert(operator.clone());
    let serve = async {
        let route = format!("{} {}", request.method(), request.uri().path());
        let response = next.run(request).await;
        if response.status() == StatusCode::FORBIDDEN {
            let event = Event { reason: Some(route), ..operator.event(Happening::OperatorRefused) };
            _ = lately.record(&core.authority, &operator, String::new(), event).await;
        }
        ([(header::CACHE_CONTROL, "no-store")], response).into_response()
    };
    OPERATOR.scope(operator.name.clone(), serve).await
}

/// Compares hashes, so that the time it takes says nothing about a key. The first table that fits counts.
async fn identify(core: &Core, given: &str, admin_token: [u8; 32]) -> Result<Operator, Rejected> {
    const UNKNOWN: Rejected = Rejected::Invalid("no operator has this credential");
    let (hash, settings) = (sha256(given.as_bytes()), &core.settings);
    if hash == admin_token {
        let name = config::Operator::ADMIN_TOKEN.into();
        let roles = vec![Role::Admin];
        return Ok(Operator { name, roles, has_admin_token: true, ..Operator::default() });
    }
    let mut by_token = Vec::new();
    for table in &settings.operators {
        match &table.login {
            Login::Key { name, key } if sha256(key.as_bytes()) == hash => {
                return Ok(Operator::new(name, table, None));
            }
            Login::Key { .. } => {}
            Login::Token { issuer, audience, principal, group } => {
                by_token.push((table, issuer, audience, principal, group))
            }
        }
    }
    if by_token.is_empty() || given.is_empty() {
        return Err(UNKNOWN);
    }
    // An agent may hold any token that passes at an upstream, and must not approve its own call.
    let accepts = |issuer: &config::Issuer, audiences: &[String]| {
        by_token
            .retain(|(_, url, audience, ..)| issuer.url == **url && audiences.contains(audience));
        !audiences.iter().any(|audience| settings.is_for_clients(issuer, audience))
    };
    let caller = core.identities.authenticate_token(given, accepts).await?;
    let own = &caller.identity;
    let found = by_token.into_iter().find(|(table, _, _, principal, group)| {
        principal.as_ref().is_none_or(|name| *name == own.principal)
            && group.as_ref().is_none_or(|name| own.groups.contains(name))
            && match (&table.tenant, &own.tenant) {
                (Some(wanted), Some(named)) => wanted == named,
                (Some(_), None) => !table.all_tenants,
                // Limits on keys would not hold for an admin of all tenants.
                (None, None) => table.key_limits.first_key().is_none(),
                (None, Some(_)) => true,
            }
    });
    if found.is_some() && core.authority.is_revoked(&caller) {
        core.identities.refusals.note(&caller, Lapse::Revoked);
        return Err(UNKNOWN);
    }
    found
        .map(|(table, ..)| Operator::new(&own.principal, table, own.tenant.as_ref()))
        .ok_or(UNKNOWN)
}

impl<S: Sync, const RIGHT: usize> FromRequestParts<S> for May<RIGHT> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let operator = operator_of(parts)?;
        operator.need(RIGHT).map(|()| Self(operator.clone()))
    }
}

impl<S: Sync> FromRequestParts<S> for AllTenants {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        operator_of(parts)?.need_all_tenants().map(|()| Self)
    }
}

impl Input for AllTenants {
    fn describe(signature: &mut Signature) {
        signature.all_tenants = true;
    }
}

pub(super) fn operator_of(parts: &Parts) -> Result<&Arc<Operator>, Problem> {
    parts.extensions.get().ok_or_else(|| Problem::forbidden("the request was not authenticated"))
}

impl<const RIGHT: usize> Deref for May<RIGHT> {
    type Target = Operator;

    fn deref(&self) -> &Operator {
        &self.0
    }
}
