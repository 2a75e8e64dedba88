//! Which keys an admin of one tenant may make and change.
//!
//! Policy's users and groups belong to no tenant. So a key must get no more than a key of nobody in
//! particular would, with the same tenant and with groups and scopes that its admin was given.

use std::sync::Arc;

use axum::http::StatusCode;
use wildmatch::WildMatch;

use super::{in_force, questions::nearest};
use crate::{
    admin::{Operator, Problem},
    config::{self, KeyLimits},
    gateway::Core,
    lease::Identity,
    policy::People,
};

/// A name that no policy singles out.
const NOBODY: &str = "\u{fffd}";

/// Keys and their changes are kept for good, so a tenant's own admins can add only so many.
const MAX_RECORDS: usize = 50_000;
pub(super) const NO_ROOM: &str =
    "You are an admin of one tenant, which has 50,000 keys and changes of keys.";

pub(super) struct Delegation {
    limits: KeyLimits,
    people: Arc<People>,
    /// Something other than Cedar decides by a caller's names, and cannot be asked how.
    names_count_elsewhere: bool,
}

/// A part of a key that its admin may not give, and why.
pub(super) type Excess = (&'static str, String);

impl Delegation {
    /// Returns `None` for an admin of all tenants, who has no limits.
    pub(super) async fn of(core: &Core, operator: &Operator) -> Result<Option<Self>, Problem> {
        let Some(tenant) = &operator.tenant else { return Ok(None) };
        let mut upstreams = core.settings.upstreams.values();
        Ok(Some(Self {
            limits: operator.key_limits.clone(),
            people: in_force::people(core).await?,
            names_count_elsewhere: core.settings.policy.authzen.is_some()
                || upstreams.any(|own| config::shares_names(own, tenant)),
        }))
    }

    /// What the admin could not give to `key`, which is of their tenant.
    pub(super) fn excesses(&self, key: &Identity) -> Vec<Excess> {
        let KeyLimits { groups, scopes, principals, agents, purposes } = &self.limits;
        let mut found =
            Vec::from_iter(not_given("groups", "group", &key.groups, groups.as_deref()));
        found.extend(not_given("scopes", "scope", &key.scopes, scopes.as_deref()));
        for (field, name, globs) in [
            ("principal", Some(&key.principal), principals),
            ("agent", key.agent.as_ref(), agents),
            ("purpose", key.purpose.as_ref(), purposes),
        ] {
            let problem = match (name, globs) {
                (Some(name), Some(globs))
                    if !globs.iter().any(|own| WildMatch::new(own).matches(name)) =>
                {
                    format!(
                        "the {field} {name:?} is not among your `key_{field}s`, which are {globs:?}"
                    )
                }
                (Some(_), None) if self.names_count_elsewhere => format!(
                    "a policy engine or a server here knows callers by names that belong to no \
                     tenant, so you need `key_{field}s` in the config to choose a key's {field}"
                ),
                _ => continue,
            };
            found.push((field, problem));
        }
        if found.is_empty() {
            found.extend(self.favour(key));
        }
        found
    }

    /// Finds a name of `key` for which policy may allow more than for anyone else.
    fn favour(&self, key: &Identity) -> Option<Excess> {
        // A key that is yet to be made will have an id, which is its session.
        let session = key.session.clone().or_else(|| Some(NOBODY.into()));
        let key = Identity { issuer: Identity::KEY_ISSUER.into(), session, ..key.clone() };
        let limits = &self.limits;
        // The entities file may put the user into a group that the admin could give anyway.
        let mut groups = self.people.memberships(&key);
        groups.retain(|own| limits.groups.iter().flatten().any(|given| given == own));
        groups.retain(|own| !key.groups.contains(own));
        let mut plain = Identity { groups: [key.groups.clone(), groups].concat(), ..key.clone() };
        let mut first = None;
        // One name after another gives way, so that the first to matter can be named.
        for (field, is_given) in [
            ("principal", limits.principals.is_some()),
            ("agent", limits.agents.is_some()),
            ("purpose", limits.purposes.is_some()),
            ("session", false),
            ("issuer", limits.first_key().is_some()),
        ] {
            let name = match field {
                "principal" => Some(&mut plain.principal),
                "agent" => plain.agent.as_mut(),
                "purpose" => plain.purpose.as_mut(),
                "session" => plain.session.as_mut(),
                _ => Some(&mut plain.issuer),
            };
            let Some(name) = name.filter(|_| !is_given) else { continue };
            let name = std::mem::replace(name, NOBODY.into());
            if self.people.may_gain(&plain, &key) {
                first = Some((field, name));
                break;
            }
        }
        first.map(|(field, name)| match field {
            "session" => ("principal", "policy may allow more for this very key than for others".into()),
            "issuer" => ("principal", "policy may allow more for keys than for other callers, so you need `key_groups` in the config to make one".into()),
            _ => (field, format!(
                "policy may allow more for the {field} {name:?} than for others, so you need \
                 `key_{field}s` in the config to use that name"
            )),
        })
    }
}

/// Fails unless `operator` may make a key for `identity`, or have a new text for one.
pub(super) async fn may_hold(
    core: &Core,
    operator: &Operator,
    identity: &Identity,
) -> Result<(), Problem> {
    match Delegation::of(core, operator).await? {
        Some(delegation) => refuse("", delegation.excesses(identity)),
        None => Ok(()),
    }
}

/// Fails unless `operator` could make the key as it is `after`, or only takes something from it.
pub(super) async fn may_update(
    core: &Core,
    operator: &Operator,
    before: &Identity,
    after: &Identity,
) -> Result<(), Problem> {
    let within = |some: &[String], all: &[String]| some.iter().all(|own| all.contains(own));
    let end = |own: &Identity| own.expires_at.unwrap_or(u64::MAX);
    let only_takes = within(&after.groups, &before.groups)
        && within(&after.scopes, &before.scopes)
        && end(after) <= end(before);
    // An earlier end needs no policy.
    if only_takes && within(&before.groups, &after.groups) && within(&before.scopes, &after.scopes)
    {
        return Ok(());
    }
    let Some(delegation) = Delegation::of(core, operator).await? else { return Ok(()) };
    let why = if !only_takes {
        "the key would have more than you may give, so you can only take from it or revoke it: "
    } else if delegation.people.may_gain(before, after) {
        "policy may restrict the key by what you would remove, and it has more than you may give: "
    } else {
        return Ok(());
    };
    refuse(why, delegation.excesses(after))
}

/// Fails if `operator` is a tenant's admin, and the tenant has no room for `more` keys or changes.
pub(super) async fn need_room(
    core: &Core,
    operator: &Operator,
    more: usize,
) -> Result<(), Problem> {
    if operator.tenant.is_none() {
        return Ok(());
    }
    let keys = core.identities.keys.list().await?;
    let own = keys.iter().filter(|key| key.identity.tenant == operator.tenant);
    if own.map(|key| 1 + key.changes.count).sum::<usize>() + more > MAX_RECORDS {
        let problem = format!(
            "your tenant would have more than {MAX_RECORDS} keys and changes of keys; you can still \
             revoke, and an admin of all tenants can do the rest"
        );
        return Err(Problem(StatusCode::CONFLICT, problem));
    }
    Ok(())
}

fn refuse(why: &str, excesses: Vec<Excess>) -> Result<(), Problem> {
    let words = Vec::from_iter(excesses.into_iter().map(|(_, words)| words));
    if words.is_empty() {
        Ok(())
    } else {
        Err(Problem::forbidden(format!("{why}{}", words.join("; "))))
    }
}

fn not_given(
    column: &'static str,
    field: &str,
    names: &[String],
    given: Option<&[String]>,
) -> Option<Excess> {
    let given = given.unwrap_or_default();
    let beyond = Vec::from_iter(names.iter().filter(|own| !given.contains(own)));
    let near = nearest(beyond.first()?, given.iter().map(String::as_str));
    let hint = near.map(|own| format!("; did you mean {own:?}?")).unwrap_or_default();
    let words = match *beyond {
        [one] => format!("the {field} {one:?} is"),
        _ => format!("the {column} {beyond:?} are"),
    };
    Some((column, format!("{words} not among your `key_{column}`, which are {given:?}{hint}")))
}
