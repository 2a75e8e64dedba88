//! `/v1/revocations`.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Json,
    extract::State,
    http::{Method, StatusCode},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Answer, Body, Fleet, Id, MANAGE, MAX_NAME, May, OTHER_TENANT, Operator, Params, Problem,
    Replicas, Route, Time, VIEW, Words, check_name,
    filter::searchable,
    names,
    paging::{Listed, MAX_LENGTH, Order, Paging},
    values::OptionalReason,
};
use crate::{
    enforce::{Calls, Revoked, Stopped},
    gateway::Core,
    lease::{
        self, Event, Field, Happening, Identity, Impact, Resource, Signal, StoreError, Subject,
    },
};

/// How many entries' names are looked up at once, for an operator of one tenant.
const AT_ONCE: usize = 32;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/revocations",
            list,
            Words {
                id: "listRevocations",
                summary: "List revocations",
                description: "Lists the revocations, disabled accounts and minimum revisions that \
                    are in force. Revoked keys and ended logins are not listed. An operator of one \
                    tenant also sees those that name no tenant and stop a caller of theirs.",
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
        .fails(StatusCode::FORBIDDEN, OTHER_TENANT),
        Route::post(
            "/v1/revocations/preview",
            preview,
            Words {
                id: "previewRevocation",
                summary: "Preview a revocation",
                description: "Shows what a revocation would stop, and changes nothing. The preview \
                    counts every replica's calls and streams, and the tasks that are not known to \
                    have finished. It answers while the store is down, and says what it lacks.",
            },
        )
        .fails(StatusCode::BAD_REQUEST, "Give at least one name.")
        .fails(StatusCode::FORBIDDEN, OTHER_TENANT),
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
            "Your credential is limited to one tenant, and the entry names no tenant, revokes the \
             whole tenant, or is not of the kind `revoked`.",
        )
        .fails(StatusCode::CONFLICT, "The revocation is that of a key, and cannot be lifted."),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Filter {
    /// Only the entries that have this text in their id, names, operator or reason, in any case.
    search: Option<String>,
    /// Which entries come first. The default is `oldest`.
    order: Option<Order>,
    /// The most entries in one page. Without a limit, one page has the whole list.
    #[schemars(range(min = 1, max = MAX_LENGTH))]
    limit: Option<usize>,
    /// The `next` of the previous page.
    after: Option<String>,
}

/// The callers who match every name that is given. A name can have at most 1024 bytes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("minProperties" = 1))]
struct NewRevocation {
    /// An issuer's URL, or `leasegate` for keys.
    #[schemars(length(min = 1, max = MAX_NAME))]
    issuer: Option<String>,
    /// A user or a service.
    #[schemars(length(min = 1, max = MAX_NAME))]
    principal: Option<String>,
    /// A tenant.
    #[schemars(length(min = 1, max = MAX_NAME))]
    tenant: Option<String>,
    /// An agent that acts for a principal.
    #[schemars(length(min = 1, max = MAX_NAME))]
    agent: Option<String>,
    /// A login session, or a key's id.
    #[schemars(length(min = 1, max = MAX_NAME))]
    session: Option<String>,
    /// Why you revoke, in at most 1024 bytes. The list and the receipt keep the reason.
    #[schemars(length(max = MAX_NAME), example = &"ticket 4411")]
    reason: Option<String>,
    /// Whether to take a name with white space at an end or an invisible character as typed,
    /// though no caller is known to have it.
    exact: Option<bool>,
}

/// A revocation that an operator made.
#[derive(Serialize, JsonSchema)]
struct Revocation {
    id: Id,
    kind: RevocationKind,
    subject: Subject,
    /// When the revocation was made.
    created_at: Time,
    /// The operator who made it, or null for one that release 0.1.0 stored.
    created_by: Option<Arc<str>>,
    /// The operator's reason. An operator of one tenant sees it only if the revocation names that tenant.
    reason: Option<String>,
    /// Whether you may lift it.
    may_lift: bool,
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
    /// Whether you may lift it.
    may_lift: bool,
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
    /// How many entries all the pages have.
    total: usize,
    /// Says what the list may lack while the store is down, and is otherwise empty.
    gaps: Vec<&'static str>,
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
    /// misspelled, or that looks like another caller's.
    warnings: Vec<String>,
    replicas: Replicas,
}

/// What a revocation would do now.
#[derive(Serialize, JsonSchema)]
struct RevocationPreview {
    would_stop: Stopped,
    /// The warnings that the revocation would give.
    warnings: Vec<String>,
    /// Says what could not be counted while the store is down, and is otherwise empty.
    gaps: Vec<&'static str>,
    replicas: Replicas,
}

/// The part of another replica's revocation or preview that only that replica knows.
#[derive(Deserialize)]
struct AtPeer {
    #[serde(alias = "would_stop")]
    stopped: Calls,
    warnings: Vec<String>,
}

async fn revoke(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Body(new): Body<NewRevocation>,
) -> Answer<Enforced> {
    if fleet.is_peer() {
        return report_to_peer(&core, &operator, new.split().0).await;
    }
    let (subject, reason) = new.checked(&core, &operator).await?;
    // The revocation must not wait for the store to answer about spelling.
    let (enforced, misspelled) = tokio::join!(
        enforce(&core, &operator, &fleet, subject.clone(), None, reason),
        names::misspellings(&core, &operator, &subject)
    );
    let mut enforced = enforced?;
    enforced.warnings.splice(..0, misspelled);
    Ok(enforced)
}

async fn preview(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    fleet: Fleet,
    Body(new): Body<NewRevocation>,
) -> Answer<RevocationPreview> {
    let (subject, _) = new.checked(&core, &operator).await?;
    let revoker = &core.enforcer.revoker;
    let from_store = async {
        if fleet.is_peer() {
            return (Ok(Stopped::default()), Vec::new());
        }
        tokio::join!(
            revoker.preview_tasks(&subject),
            names::misspellings(&core, &operator, &subject)
        )
    };
    let ((tasks, mut warnings), (mut calls, alike, replicas)) = tokio::join!(
        from_store,
        ask_peers(&core, &operator, &fleet, "/v1/revocations/preview", &subject)
    );
    calls.add(revoker.preview_calls(&subject));
    warnings.extend(alike);
    let gap = "The store does not answer, so no tasks are counted. You can still revoke.";
    let gaps = Vec::from_iter(tasks.is_err().then_some(gap));
    let mut would_stop = tasks.unwrap_or_default();
    would_stop.calls = calls;
    Ok(Json(RevocationPreview { would_stop, warnings, gaps, replicas }))
}

impl NewRevocation {
    fn split(self) -> (Subject, OptionalReason) {
        let Self { issuer, principal, tenant, agent, session, reason, .. } = self;
        (Subject { issuer, principal, tenant, agent, session }, OptionalReason { reason })
    }

    async fn checked(
        self,
        core: &Core,
        operator: &Operator,
    ) -> Result<(Subject, Option<String>), Problem> {
        let (exact, (mut subject, reason)) = (self.exact.unwrap_or_default(), self.split());
        if subject.names().next().is_none() {
            return Err(Problem::bad(
                "say whom to revoke: give at least one of principal, agent, session, tenant and issuer",
            ));
        }
        subject.names().try_for_each(|(field, name)| check_name(field.as_str(), name))?;
        operator.confine(&mut subject.tenant)?;
        names::check_typed(core, operator, &subject, exact).await?;
        Ok((subject, reason.checked()?))
    }
}

pub(super) async fn enforce(
    core: &Core,
    operator: &Operator,
    fleet: &Fleet,
    subject: Subject,
    key: Option<&Identity>,
    reason: Option<String>,
) -> Answer<Enforced> {
    let mut stopped = core.enforcer.revoker.revoke(subject, key, reason).await.map_err(|error| {
        Problem::retry(format!(
            "the revocation is in force at this gateway, but a restart or a failover could undo \
             it; repeat the request until it succeeds: {error}"
        ))
    })?;
    let (fenced, (elsewhere, warnings, replicas)) = tokio::join!(
        core.enforcer.fenced(None, true),
        ask_peers(core, operator, fleet, "/v1/revocations", &stopped.revocation.subject)
    );
    stopped.add(elsewhere);
    core.enforcer.revoker.record_cut_off(&stopped, fenced.is_ok()).await;
    fenced?;
    let revocation = describe(&stopped.revocation, operator);
    Ok(Json(Enforced { revocation, stopped, warnings, replicas }))
}

/// Returns the other replicas' calls, and every replica's warnings of names that look alike.
async fn ask_peers(
    core: &Core,
    operator: &Operator,
    fleet: &Fleet,
    path: &str,
    subject: &Subject,
) -> (Calls, Vec<String>, Replicas) {
    let mut body = json!(subject);
    body.as_object_mut().map(|members| members.insert("exact".into(), true.into()));
    let (answers, replicas) = fleet.others::<AtPeer>(Method::POST, path, &body).await;
    let (mut calls, mut warnings) = (Calls::default(), names::lookalikes(core, operator, subject));
    for (_, answer) in answers {
        calls.add(answer.stopped);
        warnings.extend(answer.warnings);
    }
    warnings.sort();
    warnings.dedup();
    (calls, warnings, replicas)
}

/// Another replica has checked and stored the revocation, and asks what it has stopped here.
async fn report_to_peer(core: &Core, operator: &Operator, subject: Subject) -> Answer<Enforced> {
    core.authority.revocations.catch_up().await?;
    let revocation = core.authority.revocations.of_subject(&subject).pop().ok_or_else(unknown)?;
    Ok(Json(Enforced {
        revocation: describe(&revocation, operator),
        stopped: core.enforcer.revoker.report_to_peer(revocation),
        warnings: names::lookalikes(core, operator, &subject),
        replicas: Replicas::default(),
    }))
}

async fn list(
    operator: May<VIEW>,
    Params(Filter { search, order, limit, after }): Params<Filter>,
    State(core): State<Arc<Core>>,
) -> Answer<RevocationPage> {
    // An operator sees what another replica has just acknowledged.
    let is_current = core.authority.revocations.catch_up().await.is_ok();
    let (mut own, mut untenanted) = (Vec::new(), Vec::new());
    let mut sort = |tenant: Option<&String>, names: Option<Names>, entry| match names {
        _ if operator.sees(tenant) => own.push(entry),
        Some(names) if tenant.is_none() && is_current => untenanted.push((names, entry)),
        _ => {}
    };
    for one in core.authority.revocations.in_force().iter().filter(|one| !one.permanent) {
        let entry = RevocationEntry::Revocation(describe(one, &operator));
        sort(one.subject.tenant.as_ref(), Some(owned(one.subject.names())), entry);
    }
    for one in &core.authority.revocations.signals_in_force() {
        sort(one.about.subject.tenant.as_ref(), account_of(one), describe_signal(one, &operator));
    }
    let (core, operator) = (&*core, &*operator);
    let stopping = Vec::from_iter(untenanted.into_iter().map(|(names, entry)| async move {
        Ok::<_, StoreError>(stops_caller_of(core, operator, &names).await?.then_some(entry))
    }));
    let stopping: Vec<_> = stream::iter(stopping).buffered(AT_ONCE).try_collect().await?;
    own.extend(stopping.into_iter().flatten());
    if let Some(search) = search.as_deref().map(searchable) {
        own.retain(|entry| entry.texts().iter().any(|text| searchable(text).contains(&search)));
    }
    let gap =
        "The store does not answer, so this list is this replica's copy and may lack entries.";
    let (total, gaps) = (own.len(), Vec::from_iter((!is_current).then_some(gap)));
    let (revocations, next) = Paging { order, limit, after }.page(own.into_iter())?;
    Ok(Json(RevocationPage { revocations, total, gaps, next }))
}

type Names = Vec<(Field, String)>;

fn owned<'a>(names: impl Iterator<Item = (Field, &'a str)>) -> Names {
    names.map(|(field, name)| (field, name.into())).collect()
}

/// Returns `None` unless the signal blocks one person's account.
fn account_of(signal: &Signal) -> Option<Names> {
    let names = owned(signal.about.names());
    let is_personal = names.iter().any(|(field, _)| *field == Field::Principal);
    (is_personal && signal.impact != Impact::Recheck).then_some(names)
}

/// Whether callers of the operator's tenant have had a name of each kind in `names`. An entry with
/// those names then shows the operator nobody whom their tenant does not know.
async fn stops_caller_of(
    core: &Core,
    operator: &Operator,
    names: &Names,
) -> Result<bool, StoreError> {
    let mut known = BTreeMap::<_, bool>::new();
    for (field, name) in names {
        let has = core.identities.seen.has(operator.tenant.as_deref(), *field, name).await?;
        *known.entry(field).or_default() |= has;
    }
    Ok(known.into_values().all(|has| has))
}

async fn lift(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    Id(id): Id,
    Params(reason): Params<OptionalReason>,
) -> Answer<RevocationEntry> {
    let (reason, revocations) = (reason.checked()?, &core.authority.revocations);
    revocations.catch_up().await?;
    super::need_receipts(&core)?;
    let Some(revocation) = revocations.find(id) else {
        let signal = revocations.signals_in_force().into_iter().find(|signal| signal.id == id);
        let signal = signal.ok_or_else(unknown)?;
        operator.need_all_tenants()?;
        let event = Event::new(Happening::Lifted, id, None, signal.about.names());
        core.authority.record(Event { reason, ..event }).await?;
        revocations.lift(id).await?;
        return Ok(Json(describe_signal(&signal, &operator)));
    };
    let subject = &revocation.subject;
    let is_seen = operator.sees(subject.tenant.as_ref())
        || (subject.tenant.is_none()
            && stops_caller_of(&core, &operator, &owned(subject.names())).await?);
    if !is_seen {
        return Err(unknown());
    }
    if !is_within_tenant(subject, &operator) {
        operator.need_all_tenants()?;
    }
    if revocation.permanent {
        return Err(Problem(
            StatusCode::CONFLICT,
            "a key's revocation cannot be lifted; create a new key".into(),
        ));
    }
    // Whatever a fault left running must not come back to life with its owner.
    core.enforcer.revoker.cancel_tasks_of(subject).await?;
    let event = Event::new(Happening::Lifted, id, None, subject.names());
    core.authority.record(Event { reason, ..event }).await?;
    revocations.lift(id).await?;
    Ok(Json(RevocationEntry::Revocation(describe(&revocation, &operator))))
}

/// A tenant that was cut off as a whole must not let itself back in.
fn is_within_tenant(subject: &Subject, operator: &Operator) -> bool {
    let Subject { principal, agent, session, tenant, .. } = subject;
    operator.sees(tenant.as_ref()) && [principal, agent, session].iter().any(|name| name.is_some())
}

fn unknown() -> Problem {
    Problem::not_found("no revocation with this id is in force")
}

fn describe(revocation: &lease::Revocation, operator: &Operator) -> Revocation {
    let lease::Revocation { subject, permanent, reason, .. } = revocation;
    let has_reach = operator.tenant.is_none() || is_within_tenant(subject, operator);
    Revocation {
        id: Id(revocation.id),
        kind: RevocationKind::Revoked,
        subject: subject.clone(),
        created_at: Time(revocation.created_at),
        created_by: revocation.operator.clone(),
        // The reason for stopping several tenants' callers may speak of any of them.
        reason: reason.clone().filter(|_| *permanent || operator.sees(subject.tenant.as_ref())),
        may_lift: operator.may(MANAGE) && has_reach && !permanent,
    }
}

fn describe_signal(signal: &Signal, operator: &Operator) -> RevocationEntry {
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
        may_lift: operator.may(MANAGE) && operator.tenant.is_none(),
    })
}

impl RevocationEntry {
    /// What a search looks at.
    fn texts(&self) -> Vec<String> {
        let mut texts = vec![self.position().1.0.to_string()];
        match self {
            Self::Revocation(own) => {
                texts.extend(own.subject.names().map(|(_, name)| name.into()));
                texts.extend(own.created_by.as_deref().map(String::from));
                texts.extend(own.reason.clone());
            }
            Self::Restriction(own) => {
                texts.extend(own.subject.values().chain(&own.resource).cloned())
            }
        }
        texts
    }
}

impl Listed for RevocationEntry {
    fn position(&self) -> (Option<Time>, Id) {
        let (Self::Revocation(Revocation { created_at, id, .. })
        | Self::Restriction(Restriction { created_at, id, .. })) = self;
        (Some(*created_at), *id)
    }
}
