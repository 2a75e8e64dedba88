//! `/v1/revocations`.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    Answer, Body, Id, MANAGE, May, Operator, Params, Problem, Route, Time, VIEW, Words, check_name,
    paging::{Listed, Paging},
};
use crate::{
    enforce::{Revoked, Stopped},
    gateway::Core,
    lease::{self, Event, Field, Happening, Identity, Impact, Resource, Signal, Subject},
};

pub(super) fn routes() -> Vec<Route> {
    let other_tenant = "Your credential is limited to one tenant, and you named another tenant.";
    vec![
        Route::get(
            "/v1/revocations",
            list,
            Words {
                id: "listRevocations",
                summary: "List revocations",
                description: "Lists the revocations, disabled accounts and minimum revisions that \
                    are in force, oldest first. Revoked keys and ended logins are not listed.",
            },
        ),
        Route::post(
            "/v1/revocations",
            revoke,
            Words {
                id: "revoke",
                summary: "Revoke callers",
                description: "Refuses the matching callers until the revocation is lifted, closes \
                    their streams, and cancels their calls and live tasks. The revocation is stored \
                    and in force when the gateway answers.",
            },
        )
        .fails(StatusCode::BAD_REQUEST, "Give at least one name.")
        .fails(StatusCode::FORBIDDEN, other_tenant),
        Route::post(
            "/v1/revocations/preview",
            preview,
            Words {
                id: "previewRevocation",
                summary: "Preview a revocation",
                description: "Shows what a revocation would stop, and changes nothing. The preview \
                    counts this replica's calls and streams, and the tasks that are not known to \
                    have finished.",
            },
        )
        .fails(StatusCode::BAD_REQUEST, "Give at least one name.")
        .fails(StatusCode::FORBIDDEN, other_tenant),
        Route::delete(
            "/v1/revocations/{id}",
            lift,
            Words {
                id: "liftRevocation",
                summary: "Lift a revocation",
                description: "Ends a revocation, an account's block or a minimum revision. Work \
                    that was cancelled stays cancelled.",
            },
        )
        .fails(
            StatusCode::FORBIDDEN,
            "Your credential is limited to one tenant, and the entry revokes the whole tenant or \
             is not of the kind `revoked`.",
        )
        .fails(StatusCode::CONFLICT, "The revocation is that of a key, and cannot be lifted."),
    ]
}

/// A revocation that an operator made.
#[derive(Serialize, JsonSchema)]
struct Revocation {
    id: Id,
    kind: RevocationKind,
    subject: Subject,
    /// When the revocation was made.
    created_at: Time,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum RevocationKind {
    Revoked,
}

/// An account that its identity provider disabled or purged, or an invalidation's minimum revision.
#[derive(Serialize, JsonSchema)]
struct Restriction {
    id: Id,
    kind: RestrictionKind,
    /// The names of the callers to whom the restriction applies.
    subject: BTreeMap<Field, String>,
    /// The resource to which a minimum revision is limited, as `CLASS:ID` or `CLASS`.
    resource: Option<String>,
    /// The earliest revision of an AuthZEN engine's data whose answers count.
    min_revision: Option<u64>,
    /// When the event or the invalidation happened.
    created_at: Time,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum RestrictionKind {
    AccountDisabled,
    AccountPurged,
    MinimumRevision,
}

/// An entry of the list of revocations. Its `kind` says which of the two forms it has.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum RevocationEntry {
    Revocation(Revocation),
    Restriction(Restriction),
}

/// A page of revocations.
#[derive(Serialize, JsonSchema)]
struct RevocationPage {
    revocations: Vec<RevocationEntry>,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
}

/// A revocation that is stored and in force, with the work that it stopped.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "EnforcedRevocation")]
pub(super) struct Enforced {
    #[serde(flatten)]
    revocation: Revocation,
    stopped: Revoked,
    /// One warning for each name that the gateway has not seen in a credential, and that may be
    /// misspelled. An operator who is limited to one tenant gets no warnings.
    warnings: Vec<String>,
}

/// What a revocation would do now.
#[derive(Serialize, JsonSchema)]
struct RevocationPreview {
    would_stop: Stopped,
    /// The warnings that the revocation would give.
    warnings: Vec<String>,
}

async fn revoke(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    Body(subject): Body<Subject>,
) -> Answer<Enforced> {
    let subject = checked(&operator, subject)?;
    let warnings = misspellings(&core, &operator, &subject).await;
    enforce(core, subject, None, warnings).await
}

async fn preview(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    Body(subject): Body<Subject>,
) -> Answer<RevocationPreview> {
    let subject = checked(&operator, subject)?;
    let warnings = misspellings(&core, &operator, &subject).await;
    let would_stop = core.enforcer.revoker.preview(&subject).await?;
    Ok(Json(RevocationPreview { would_stop, warnings }))
}

fn checked(operator: &Operator, mut subject: Subject) -> Result<Subject, Problem> {
    if subject.names().next().is_none() {
        return Err(Problem::bad(
            "give at least one of `issuer`, `principal`, `tenant`, `agent` and `session`",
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
    key: Option<&Identity>,
    warnings: Vec<String>,
) -> Answer<Enforced> {
    let stopped = core.enforcer.revoker.revoke(subject, key).await.map_err(|error| {
        Problem::retry(format!(
            "the revocation is in force at this gateway, but a restart or a failover could undo \
             it; repeat the request until it succeeds: {error}"
        ))
    })?;
    let fenced = core.enforcer.fenced(None, true).await;
    core.enforcer.revoker.record_cut_off(&stopped, fenced.is_ok()).await;
    fenced?;
    Ok(Json(Enforced { revocation: describe(&stopped.revocation), stopped, warnings }))
}

async fn list(
    operator: May<VIEW>,
    Params(paging): Params<Paging>,
    State(core): State<Arc<Core>>,
) -> Answer<RevocationPage> {
    let in_force = core.authority.revocations.in_force();
    let own =
        in_force.iter().filter(|own| !own.permanent && operator.sees(own.subject.tenant.as_ref()));
    let signals = core.authority.revocations.signals_in_force();
    let signals = signals.iter().filter(|own| operator.sees(own.about.subject.tenant.as_ref()));
    let own = own.map(describe).map(RevocationEntry::Revocation);
    let (revocations, next) = paging.page(own.chain(signals.map(describe_signal)))?;
    Ok(Json(RevocationPage { revocations, next }))
}

async fn lift(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    Id(id): Id,
) -> Answer<RevocationEntry> {
    super::need_receipts(&core)?;
    let revocation = core.authority.revocations.find(id);
    let signals = if revocation.is_some() {
        Vec::new()
    } else {
        core.authority.revocations.signals_in_force()
    };
    if let Some(signal) = signals.into_iter().find(|signal| signal.id == id) {
        operator.need_all_tenants()?;
        core.authority
            .record(Event::new(Happening::Lifted, id, None, signal.about.names()))
            .await?;
        core.authority.revocations.lift(id).await?;
        return Ok(Json(describe_signal(&signal)));
    }
    let revocation = revocation.filter(|own| operator.sees(own.subject.tenant.as_ref()));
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
            "a key's revocation cannot be lifted; create a new key".into(),
        ));
    }
    // Whatever a fault left running must not come back to life with its owner.
    core.enforcer.revoker.cancel_tasks_of(&revocation.subject).await?;
    core.authority
        .record(Event::new(Happening::Lifted, id, None, revocation.subject.names()))
        .await?;
    core.authority.revocations.lift(id).await?;
    Ok(Json(RevocationEntry::Revocation(describe(&revocation))))
}

fn describe(revocation: &lease::Revocation) -> Revocation {
    Revocation {
        id: Id(revocation.id),
        kind: RevocationKind::Revoked,
        subject: revocation.subject.clone(),
        created_at: Time(revocation.created_at),
    }
}

fn describe_signal(signal: &Signal) -> RevocationEntry {
    let resource = signal.resource.as_ref().map(|Resource { class, id, .. }| match id {
        Some(id) => format!("{class}:{id}"),
        None => class.clone(),
    });
    RevocationEntry::Restriction(Restriction {
        id: Id(signal.id),
        kind: match signal.impact {
            Impact::Disable => RestrictionKind::AccountDisabled,
            Impact::Purge => RestrictionKind::AccountPurged,
            _ => RestrictionKind::MinimumRevision,
        },
        subject: signal.about.names().map(|(field, name)| (field, name.to_owned())).collect(),
        resource,
        min_revision: signal.min_revision,
        created_at: Time(signal.at),
    })
}

impl Listed for RevocationEntry {
    fn position(&self) -> (Option<Time>, Id) {
        let (Self::Revocation(Revocation { created_at, id, .. })
        | Self::Restriction(Restriction { created_at, id, .. })) = self;
        (Some(*created_at), *id)
    }
}
