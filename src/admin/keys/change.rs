//! `POST /v1/keys/{id}/rotate` and `PATCH /v1/keys/{id}`.

use std::{collections::HashSet, sync::Arc, time::Duration};

use axum::{Json, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use uuid::Uuid;

use super::{
    CreatedKey, Key, create::BEYOND_LIMITS, delegation, describe, find, has_ended, in_force,
    questions,
};
use crate::{
    admin::{
        Answer, Body, Id, MANAGE, MAX_NAME, May, Operator, Problem, Route, Words, bars, check_name,
        names, need_receipts, values::OptionalReason,
    },
    gateway::Core,
    identity::{self, End},
    lease::{KeyTerms, KeyUpdate, ListEdit, NewEnd, StoreError},
};

const DEFAULT_OVERLAP: Duration = Duration::from_secs(3600);
const MAX_OVERLAP: Duration = Duration::from_secs(90 * 24 * 3600);
/// Every replica holds each change in memory. This allows a rotation each hour for eleven years.
const MAX_CHANGES: usize = 100_000;

/// An update leaves a key at most this many groups, and as many scopes.
const MAX_NAMES: usize = 10_000;

const CANNOT_CHANGE: &str =
    "The key has expired or is revoked permanently, or it or its tenant has had too many changes.";

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::post(
            "/v1/keys/{id}/rotate",
            rotate,
            Words {
                id: "rotateKey",
                summary: "Rotate a key",
                description: "Gives the key a new secret text, which only this answer shows. Every \
                    earlier text stops working when the overlap ends, or sooner if it was to. The \
                    key keeps its id, so its sessions, tasks, grants and running calls go on.",
            },
        )
        .fails(StatusCode::FORBIDDEN, BEYOND_LIMITS)
        .fails(StatusCode::FORBIDDEN, "The key has an open grant that you gave.")
        .fails(StatusCode::CONFLICT, CANNOT_CHANGE),
        Route::patch(
            "/v1/keys/{id}",
            update,
            Words {
                id: "updateKey",
                summary: "Update a key",
                description: "Changes the key's groups, scopes or end. The change is in force at \
                    every replica when this returns. Running work is decided again, and is \
                    cancelled if it is no longer allowed.",
            },
        )
        .fails(StatusCode::FORBIDDEN, BEYOND_LIMITS)
        .fails(StatusCode::CONFLICT, CANNOT_CHANGE),
    ]
}

/// How to rotate a key.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rotation {
    /// How long the earlier text still works, from `0s` to `90d`. The default is `1h`.
    #[schemars(example = &"1h")]
    overlap: Option<String>,
    /// Why you do this, in at most 1024 bytes. The receipt keeps the reason, encrypted.
    #[schemars(length(max = MAX_NAME))]
    reason: Option<String>,
}

/// What to change in a key. What you leave out stays as it is.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct KeyPatch {
    /// These replace all of the key's groups.
    #[schemars(inner(length(min = 1, max = MAX_NAME)), example = ["readers"])]
    groups: Option<Vec<String>>,
    /// Groups to add. Unlike `groups`, this keeps what another operator changes meanwhile.
    #[serde(default)]
    #[schemars(inner(length(min = 1, max = MAX_NAME)))]
    add_groups: Vec<String>,
    /// Groups to remove, likewise.
    #[serde(default)]
    #[schemars(inner(length(min = 1, max = MAX_NAME)))]
    remove_groups: Vec<String>,
    /// These replace all of the key's scopes.
    #[schemars(inner(length(min = 1, max = MAX_NAME)))]
    scopes: Option<Vec<String>>,
    /// Scopes to add.
    #[serde(default)]
    #[schemars(inner(length(min = 1, max = MAX_NAME)))]
    add_scopes: Vec<String>,
    /// Scopes to remove.
    #[serde(default)]
    #[schemars(inner(length(min = 1, max = MAX_NAME)))]
    remove_scopes: Vec<String>,
    /// How long the key works from now, such as `12h` or `90d`. With null, it does not expire.
    #[serde(default, deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    expires_in: Option<Option<String>>,
    /// When the key stops working: an RFC 3339 time, or a date, which means the end of that day in
    /// UTC. With null, it does not expire.
    #[serde(default, deserialize_with = "given", skip_serializing_if = "Option::is_none")]
    expires_at: Option<Option<String>>,
    /// Why you do this, in at most 1024 bytes. The receipt keeps the reason, encrypted.
    #[schemars(length(max = MAX_NAME))]
    reason: Option<String>,
}

/// A key after an update.
#[derive(Serialize, JsonSchema)]
struct UpdatedKey {
    #[serde(flatten)]
    described: Key,
    /// Whether anything was to change. An update that changes nothing leaves no receipt.
    changed: bool,
    /// What may not be as you meant it, such as another key of the principal that still has a group.
    warnings: Vec<String>,
}

async fn rotate(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    Id(id): Id,
    Body(Rotation { overlap, reason }): Body<Rotation>,
) -> Answer<CreatedKey> {
    let reason = OptionalReason { reason }.checked()?;
    let overlap = overlap.map_or(Ok(DEFAULT_OVERLAP), |text| humantime::parse_duration(&text));
    let overlap = overlap.ok().filter(|time| *time <= MAX_OVERLAP).ok_or_else(|| {
        Problem::bad("the overlap must be a duration from 0s to 90d, such as 15m or 1h")
    })?;
    let key = changeable(&core, &operator, id).await?;
    delegation::may_hold(&core, &operator, &key.identity).await?;
    delegation::need_room(&core, &operator, 1).await?;
    bars::need_no_own_grant(&core, &operator, &key.identity).await?;
    need_receipts(&core)?;
    let unsure = |error: StoreError| {
        Problem::retry(format!(
            "the key may have been rotated to a text that nobody has; rotate it again until that \
             succeeds: {error}"
        ))
    };
    let (text, own) = core.identities.keys.rotate(&key, overlap, reason).await.map_err(unsure)?;
    let mut warnings = settle(&core).await.map_err(unsure)?;
    let key = core.identities.keys.current(key);
    if key.changes.rotation_count > own.rotation_count {
        let warning = "another request has just rotated the key again, so this text ends with \
                       that rotation's overlap";
        warnings.push(warning.into());
    }
    let key = as_it_is_now(&core, key).await;
    Ok(Json(CreatedKey { described: key, key: text, warnings }))
}

async fn update(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    Id(id): Id,
    Body(mut patch): Body<KeyPatch>,
) -> Answer<UpdatedKey> {
    let reason = OptionalReason { reason: patch.reason.take() }.checked()?;
    let update = patch.checked()?;
    let key = changeable(&core, &operator, id).await?;
    let before = KeyTerms::of(&key.identity);
    // A tenant's admin is checked against the key as it is now, so only that difference is logged.
    let logged = if operator.tenant.is_some() { update.least_for(&before) } else { update.clone() };
    let after = logged.applied_to(&before);
    let updated = after.clone().given_to(&key.identity);
    delegation::may_update(&core, &operator, &key.identity, &updated).await?;
    let mut warnings = remarks("group", &update.groups, &before.groups);
    warnings.extend(remarks("scope", &update.scopes, &before.scopes));
    let added = missing(&after.groups, &before.groups).into_iter().cloned().collect();
    warnings.extend(questions::about_groups(&core, &operator, added).await?);
    let changed = after != before;
    let unsure = |error: StoreError| {
        Problem::retry(format!(
            "the update may not be in force, or a failover could undo it; repeat the request until \
             it succeeds: {error}"
        ))
    };
    if changed {
        delegation::need_room(&core, &operator, 1).await?;
        let widens = widens(&before, &after)?;
        // Taking away a group that a `forbid` rests on gives access too.
        let may_gain = async || {
            let people = in_force::people(&core).await;
            people.map_or(true, |own| own.may_gain(&key.identity, &updated))
        };
        if !core.journal.is_writable() && (widens || may_gain().await) {
            need_receipts(&core)?;
        }
        if widens && key.changes.previous_end.is_some_and(|end| !end.has_passed()) {
            let warning = "the key's earlier text still works, and gains this too; `keys rotate --overlap 0s` ends it";
            warnings.push(warning.into());
        }
        core.identities.keys.update(&key, logged, reason).await.map_err(unsure)?;
    }
    // A repeat that changes nothing still waits, since the first request may have failed here.
    warnings.extend(settle(&core).await.map_err(unsure)?);
    warnings.extend(others_that_keep(&core, &key, &missing(&before.groups, &after.groups)).await);
    Ok(Json(UpdatedKey { described: as_it_is_now(&core, key).await, changed, warnings }))
}

/// A key under a revocation that can be lifted may be changed, so that it is safe by the lift.
async fn changeable(core: &Core, operator: &Operator, id: Uuid) -> Result<identity::Key, Problem> {
    let key = find(core, operator, id).await?;
    let why = if key.identity.has_expired() {
        "the key has expired, which is its end"
    } else if has_ended(core, &key) {
        "the key is revoked permanently"
    } else if key.changes.count >= MAX_CHANGES {
        "the key has been changed as often as a key can be"
    } else {
        return Ok(key);
    };
    Err(Problem(StatusCode::CONFLICT, format!("{why}; create a new key")))
}

/// Waits until the change would survive a failover, and every replica has it. Returns warnings.
async fn settle(core: &Core) -> Result<Vec<String>, StoreError> {
    core.authority.revocations.replicated().await?;
    // By the end of this wait, a replica that is behind trusts no lease and must read the log first.
    let late = core.enforcer.heard_elsewhere().await.err().map(|_| {
        "the change is in force, but another replica has not confirmed that it has looked at the \
         key's running work"
    });
    Ok(Vec::from_iter(late.map(Into::into)))
}

/// The change is made, so its answer does not fail for want of the key's last use.
async fn as_it_is_now(core: &Core, key: identity::Key) -> Key {
    let last = core.identities.uses.of(key.id).await.unwrap_or_default();
    describe(core, core.identities.keys.current(key)).used(last)
}

/// Whether the key gains a name or time. Fails if it would get too many names.
fn widens(before: &KeyTerms, after: &KeyTerms) -> Result<bool, Problem> {
    let mut gains = after.expires_at.unwrap_or(u64::MAX) > before.expires_at.unwrap_or(u64::MAX);
    for (old, new) in [(&before.groups, &after.groups), (&before.scopes, &after.scopes)] {
        if new.len() > MAX_NAMES.max(old.len()) {
            let problem = format!("a key can have at most {MAX_NAMES} groups, and as many scopes");
            return Err(Problem::bad(problem));
        }
        gains |= !missing(new, old).is_empty();
    }
    Ok(gains)
}

/// The `names` that are not `among` the others.
fn missing<'a>(names: &'a [String], among: &[String]) -> Vec<&'a String> {
    let among: HashSet<_> = among.iter().collect();
    names.iter().filter(|name| !among.contains(name)).collect()
}

/// A misspelt name would make a demotion do nothing.
fn remarks(what: &str, edit: &ListEdit, had: &[String]) -> Vec<String> {
    let odd = edit.set.iter().flatten().chain(&edit.add).filter(|name| names::has_hidden(name));
    let absent = missing(&edit.remove, had).into_iter();
    let absent = absent.map(|name| format!("the key had no {what} {name:?} to remove"));
    odd.map(|name| names::remark(what, name)).chain(absent).collect()
}

/// A person is not demoted while another of their keys has the group.
async fn others_that_keep(core: &Core, key: &identity::Key, groups: &[&String]) -> Vec<String> {
    if groups.is_empty() {
        return Vec::new();
    }
    let Ok(all) = core.identities.keys.list().await else {
        return vec![
            "the store does not answer, so the principal's other keys were not seen".into(),
        ];
    };
    let (own, groups) = (&key.identity, groups.iter().copied().collect::<HashSet<_>>());
    let keeps = |other: &identity::Key| {
        let theirs = &other.identity;
        let is_theirs = (&theirs.principal, &theirs.tenant) == (&own.principal, &own.tenant);
        if !is_theirs || other.id == key.id || has_ended(core, other) {
            return None;
        }
        let group = theirs.groups.iter().find(|group| groups.contains(group))?;
        Some(format!("the principal's key {} still has the group {group:?}", other.id))
    };
    all.iter().filter_map(keeps).collect()
}

impl KeyPatch {
    fn checked(self) -> Result<KeyUpdate, Problem> {
        let groups =
            ListEdit { set: self.groups, add: self.add_groups, remove: self.remove_groups };
        let scopes =
            ListEdit { set: self.scopes, add: self.add_scopes, remove: self.remove_scopes };
        check_edit("group", &groups)?;
        check_edit("scope", &scopes)?;
        let is_given = self.expires_in.is_some() || self.expires_at.is_some();
        let (lifetime, time) = (self.expires_in.flatten(), self.expires_at.flatten());
        let at = End::of(lifetime.as_deref(), time.as_deref()).map_err(Problem::bad)?;
        if groups.is_empty() && scopes.is_empty() && !is_given {
            return Err(Problem::bad("say what to change: the key's groups, scopes or end"));
        }
        Ok(KeyUpdate {
            groups,
            scopes,
            end: is_given.then_some(NewEnd { at, only_shortens: false }),
        })
    }
}

fn check_edit(what: &str, ListEdit { set, add, remove }: &ListEdit) -> Result<(), Problem> {
    set.iter().flatten().chain(add).chain(remove).try_for_each(|name| check_name(what, name))?;
    if set.is_some() && !(add.is_empty() && remove.is_empty()) {
        Err(Problem::bad(format!("either give all of the key's {what}s, or add and remove some")))
    } else if missing(add, remove).len() < add.len() {
        Err(Problem::bad(format!("a {what} cannot be both added and removed")))
    } else {
        Ok(())
    }
}

/// Tells a null from a member that is left out.
fn given<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(from).map(Some)
}
