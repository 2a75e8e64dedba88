//! `GET /v1/keys` and `GET /v1/keys/{id}`.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Key, KeyStatus, describe, describe_with_use, find};
use crate::{
    admin::{
        Answer, Id, May, OTHER_TENANT, Params, Problem, Route, Time, VIEW, Words,
        filter::searchable,
        names,
        paging::{MAX_LENGTH, Order, Paging},
    },
    clock::{self, UnixMs},
    gateway::Core,
    identity,
    lease::Subject,
};

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/keys",
            list,
            Words {
                id: "listKeys",
                summary: "List keys",
                description: "Lists the gateway's own keys that match every filter, oldest first. \
                    Revoked and expired keys are included. The list never shows a key's secret text.",
            },
        )
        .fails(StatusCode::FORBIDDEN, OTHER_TENANT),
        Route::get(
            "/v1/keys/{id}",
            show,
            Words {
                id: "getKey",
                summary: "Get a key",
                description: "Returns one key as it is now, without its secret text.",
            },
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct KeyFilter {
    /// Only the keys of this user or service.
    principal: Option<String>,
    /// Only the keys of this tenant.
    tenant: Option<String>,
    /// Only the keys of this agent.
    agent: Option<String>,
    /// Only the keys that have this group.
    group: Option<String>,
    /// Only the keys with this status.
    status: Option<KeyStatus>,
    /// Only the keys that have this text in their id, a name, the purpose or a group, in any case.
    search: Option<String>,
    /// Only the keys that are known not to have been used for this long, such as `30d`. A key that
    /// is younger is left out.
    unused_for: Option<String>,
    /// Only the keys that have not ended, and expire within this time, such as `14d`.
    expires_within: Option<String>,
    /// Whether to take a name as typed, though it has white space at an end or an invisible character.
    exact: Option<bool>,
    /// Which items come first. The default is `oldest`.
    order: Option<Order>,
    /// The most items in one page. Without a limit, one page has the whole list.
    #[schemars(range(min = 1, max = MAX_LENGTH))]
    limit: Option<usize>,
    /// The `next` of the previous page.
    after: Option<String>,
}

/// A page of keys.
#[derive(Serialize, JsonSchema)]
struct KeyPage {
    keys: Vec<Key>,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
    /// Uses of keys are on record from this time on. Earlier ones are not known.
    uses_since: Time,
}

async fn list(
    operator: May<VIEW>,
    Params(mut filter): Params<KeyFilter>,
    State(core): State<Arc<Core>>,
) -> Answer<KeyPage> {
    operator.confine(&mut filter.tenant)?;
    let [principal, tenant, agent] =
        [&filter.principal, &filter.tenant, &filter.agent].map(Clone::clone);
    let subject = Subject { principal, tenant, agent, ..Subject::default() };
    let exact = filter.exact.unwrap_or_default();
    names::check_typed(&core, &operator, &subject, exact).await?;
    names::check_plain("group", filter.group.as_deref(), exact)?;
    let (search, now) = (filter.search.as_deref().map(searchable), clock::now());
    let idle_from = millis("unused_for", &filter.unused_for)?.map(|ms| now.saturating_sub(ms));
    let ends_by =
        millis("expires_within", &filter.expires_within)?.map(|ms| now.saturating_add(ms));

    let (mut keys, uses) =
        tokio::try_join!(core.identities.keys.list(), core.identities.uses.all())?;
    keys.retain(|key| {
        subject.matches(&key.identity)
            && filter.group.as_ref().is_none_or(|group| key.identity.groups.contains(group))
            && search.as_deref().is_none_or(|text| has_text(key, text))
    });
    let described = keys.into_iter().map(|key| {
        let last = uses.of(key.id);
        describe(&core, key).used(last)
    });
    let wanted = described.filter(|key| {
        let known_idle_from = key.last_used_at.max(key.created_at).max(Some(Time(uses.since)));
        let ends_soon = |by| !key.ended && key.expires_at.is_some_and(|at| at <= Time(by));
        filter.status.is_none_or(|status| status == key.status)
            && idle_from.is_none_or(|from| known_idle_from <= Some(Time(from)))
            && ends_by.is_none_or(ends_soon)
    });
    let paging = Paging { order: filter.order, limit: filter.limit, after: filter.after.clone() };
    let (keys, next) = paging.page(wanted)?;
    Ok(Json(KeyPage { keys, next, uses_since: Time(uses.since) }))
}

async fn show(operator: May<VIEW>, State(core): State<Arc<Core>>, Id(id): Id) -> Answer<Key> {
    Ok(Json(describe_with_use(&core, find(&core, &operator, id).await?).await?))
}

fn has_text(identity::Key { id, identity, .. }: &identity::Key, text: &str) -> bool {
    let names = [&identity.tenant, &identity.agent, &identity.purpose].into_iter().flatten();
    let mut names = [&identity.principal].into_iter().chain(names).chain(&identity.groups);
    id.to_string().contains(text) || names.any(|name| searchable(name).contains(text))
}

fn millis(field: &str, duration: &Option<String>) -> Result<Option<UnixMs>, Problem> {
    let duration = duration.as_deref().map(humantime::parse_duration).transpose();
    let problem = |_| Problem::bad(format!("`{field}` must be a duration, such as 12h or 30d"));
    Ok(duration.map_err(problem)?.map(clock::millis))
}
