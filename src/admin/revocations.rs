//! `/v1/revocations`.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
    http::StatusCode,
};
use bytes::Bytes;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Answer, MANAGE, May, Operator, Problem, VIEW, check_name, paging};
use crate::{
    clock,
    gateway::Core,
    lease::{Event, Happening, Impact, Resource, Revocation, Signal, Subject},
};

/// The body is read whatever its media type, so that a hurried `curl -d` works.
pub(super) async fn revoke(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    body: Bytes,
) -> Answer {
    let subject = subject(&operator, &body)?;
    let warnings = misspellings(&core, &operator, &subject).await;
    enforce(core, subject, false, warnings).await
}

pub(super) async fn preview(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    body: Bytes,
) -> Answer {
    let subject = subject(&operator, &body)?;
    let warnings = misspellings(&core, &operator, &subject).await;
    Ok(Json(
        json!({ "would_stop": core.enforcer.revoker.preview(&subject).await?, "warnings": warnings }),
    ))
}

fn subject(operator: &Operator, body: &[u8]) -> Result<Subject, Problem> {
    let mut subject: Subject = serde_json::from_slice(body)?;
    if subject.names().next().is_none() {
        return Err(Problem::bad(
            "give at least one of issuer, principal, tenant, agent and session",
        ));
    }
    subject.names().try_for_each(|(field, name)| check_name(field.as_str(), name))?;
    operator.confine(&mut subject.tenant).map(|()| subject)
}

/// None for an operator of one tenant, who would learn which names the others have.
pub(super) async fn misspellings(
    core: &Core,
    operator: &Operator,
    subject: &Subject,
) -> Vec<String> {
    let mut warnings = Vec::new();
    if operator.tenant.is_some() {
        return warnings;
    }
    for (field, name) in subject.names() {
        if !core.identities.seen.has(field, name).await {
            warnings.push(format!(
                "no caller has had the {} {name:?}; check its spelling",
                field.as_str()
            ));
        }
    }
    warnings
}

pub(super) async fn enforce(
    core: Arc<Core>,
    subject: Subject,
    permanent: bool,
    warnings: Vec<String>,
) -> Answer {
    let revoked = core.enforcer.revoker.revoke(subject, permanent).await.map_err(|error| {
        let problem = format!(
            "in force at this gateway, but a restart or a failover could undo it; repeat it until \
             it succeeds: {error}"
        );
        Problem(StatusCode::SERVICE_UNAVAILABLE, problem)
    })?;
    core.enforcer.fenced(None, true).await?;
    let mut answer = describe(&revoked.revocation);
    if let Some(object) = answer.as_object_mut() {
        object.extend([("stopped".into(), json!(revoked)), ("warnings".into(), json!(warnings))]);
    }
    Ok(Json(answer))
}

pub(super) async fn list(
    operator: May<VIEW>,
    page: paging::Asked,
    State(core): State<Arc<Core>>,
) -> Answer {
    let in_force = core.authority.revocations.in_force();
    let own =
        in_force.iter().filter(|own| !own.permanent && operator.sees(own.subject.tenant.as_ref()));
    let signals = core.authority.revocations.signals_in_force();
    let signals = signals.iter().filter(|own| operator.sees(own.about.subject.tenant.as_ref()));
    page?.0.page("revocations", own.map(describe).chain(signals.map(describe_signal)))
}

pub(super) async fn lift(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    id: Result<Path<Uuid>, PathRejection>,
) -> Answer {
    super::need_receipts(&core)?;
    let (id, in_force) = (id?.0, core.authority.revocations.in_force());
    let signals = core.authority.revocations.signals_in_force();
    if let Some(signal) = signals.into_iter().find(|signal| signal.id == id) {
        operator.need_all_tenants()?;
        core.authority
            .record(Event::new(Happening::Lifted, id, None, signal.about.names()))
            .await?;
        core.authority.revocations.lift(id).await?;
        return Ok(Json(describe_signal(&signal)));
    }
    let revocation =
        in_force.into_iter().find(|own| own.id == id && operator.sees(own.subject.tenant.as_ref()));
    let revocation =
        revocation.ok_or_else(|| Problem::not_found("no revocation with this id is in force"))?;
    let Subject { principal, agent, session, .. } = &revocation.subject;
    // A tenant that was cut off must not let itself back in.
    if [principal, agent, session].iter().all(|name| name.is_none()) {
        operator.need_all_tenants()?;
    }
    if revocation.permanent {
        return Err(Problem(
            StatusCode::CONFLICT,
            "a revoked key stays revoked; create a new one".into(),
        ));
    }
    // Whatever a fault left running must not come back to life with its owner.
    core.enforcer.revoker.cancel_tasks_of(&revocation.subject).await?;
    core.authority
        .record(Event::new(Happening::Lifted, id, None, revocation.subject.names()))
        .await?;
    core.authority.revocations.lift(id).await?;
    Ok(Json(describe(&revocation)))
}

fn describe(revocation: &Revocation) -> Value {
    let Revocation { id, subject, created_at, .. } = revocation;
    json!({ "id": id, "kind": "revoked", "subject": subject, "created_at": clock::rfc3339(*created_at) })
}

fn describe_signal(signal: &Signal) -> Value {
    let subject: BTreeMap<_, _> = signal.about.names().collect();
    let resource = signal.resource.as_ref().map(|Resource { class, id, .. }| match id {
        Some(id) => format!("{class}:{id}"),
        None => class.clone(),
    });
    json!({
        "id": signal.id,
        "kind": match signal.impact {
            Impact::Disable => "account_disabled",
            Impact::Purge => "account_purged",
            _ => "minimum_revision",
        },
        "subject": subject,
        "resource": resource,
        "min_revision": signal.min_revision,
        "created_at": clock::rfc3339(signal.at),
    })
}
