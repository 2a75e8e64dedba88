//! `/v1/usage`.

use std::{collections::HashMap, io};

use axum::{Json, Router, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Answer, Fleet, May, Params, Problem, Replicas, Route, Shared, Time, VIEW, Words,
    receipts::{Common, Lookup, Query, peer_route, record_look},
};
use crate::{
    clock::{self, UnixMs},
    lease::Happening,
    receipts::{By, Counts, Filter, Group, Segments, Total},
};

const MAX_ROWS: usize = 100_000;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/usage",
            usage,
            Words {
                id: "getUsage",
                summary: "Count calls",
                description: "Counts the calls in every replica's receipts, grouped as `by` says. \
                    With `by=principal` and a `resource`, it lists the people who touched that \
                    resource. Grouping or filtering by principal or agent, and filtering by \
                    resource, need the role `auditor` and leave a receipt.",
            },
        )
        .fails(
            StatusCode::FORBIDDEN,
            "A parameter needs the role `auditor`, or you named a tenant that you may not see.",
        ),
    ]
}

pub(super) fn peer_routes() -> Router<Shared> {
    peer_route::<UsageQuery>()
}

/// Its serialized form is what the receipt of a look at names records.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Parameters {
    /// What to group by. The default is `principal`.
    by: Option<By>,
    /// Only the calls of this user or service.
    principal: Option<String>,
    /// Only the calls of this tenant.
    tenant: Option<String>,
    /// Only the calls of this agent.
    agent: Option<String>,
    /// Only the calls that named this resource, written `CLASS:ID` as policy saw it. Someone who was
    /// only shown it within another call's result is listed with no calls.
    resource: Option<String>,
    /// Only the calls to this upstream.
    upstream: Option<String>,
    /// Only the calls of this tool.
    tool: Option<String>,
    /// Only the calls from this time on.
    #[schemars(extend("format" = "date-time"))]
    since: Option<String>,
    /// Only the calls before this time, which must be later than `since`.
    #[schemars(extend("format" = "date-time"))]
    until: Option<String>,
    /// Takes each name as typed, even with white space at an end or an invisible character.
    #[serde(default, skip_serializing)]
    exact: bool,
    /// The most rows. The default is the maximum.
    #[serde(skip_serializing)]
    #[schemars(range(min = 1, max = MAX_ROWS))]
    limit: Option<usize>,
}

/// The calls in a period, in groups.
#[derive(Serialize, JsonSchema)]
struct Usage {
    /// Days come in order. Otherwise the groups with the most calls come first.
    usage: Vec<UsageRow>,
    /// How many rows there are without `limit`.
    total: usize,
    /// The time of the oldest receipt that is kept, or null if there is none.
    oldest: Option<Time>,
    /// Some replica's receipts from before this time have been removed. Null if the period lacks none.
    complete_since: Option<Time>,
    replicas: Replicas,
}

/// One group of calls. It has the member that `by` names, which is null for calls that have none. A
/// principal or an agent comes with its tenant, and a tool with its upstream.
#[derive(Default, Serialize, JsonSchema)]
struct UsageRow {
    #[serde(skip_serializing_if = "Option::is_none")]
    principal: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool: Option<Option<String>>,
    /// A day in UTC, such as 2026-03-03.
    #[serde(skip_serializing_if = "Option::is_none")]
    day: Option<Option<String>>,
    /// Calls of tools, whatever their verdicts.
    calls: u64,
    /// Requests for a resource, a prompt or a skill.
    reads: u64,
    /// The calls and reads that went ahead.
    allowed: u64,
    /// Those that did not, and could not be approved.
    refused: u64,
    /// Those that did not, because a person had to approve them first.
    pending: u64,
    /// The time of the first call.
    first: Option<Time>,
    /// The time of the last call that has a receipt of its own.
    last: Option<Time>,
    /// Its names are null because the keys that encrypted them have been erased.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    erased: bool,
    /// There were too many groups to tell apart, and this row stands for the rest.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_rest: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct UsageQuery {
    by: By,
    filter: Filter,
}

impl Query for UsageQuery {
    const PATH: &str = "/peer/1/usage";
    /// The totals come with the chain's `oldest` and `complete_since`.
    type Answer = (Vec<Total>, (Option<UnixMs>, Option<UnixMs>));

    fn run(&self, _: &str, segments: &Segments<'_>) -> io::Result<Self::Answer> {
        let totals = self.by.totals(segments, &self.filter)?;
        Ok((totals, (segments.oldest(), segments.complete_since(&self.filter))))
    }
}

async fn usage(
    operator: May<VIEW>,
    State(shared): State<Shared>,
    fleet: Fleet,
    Params(mut asked): Params<Parameters>,
) -> Answer<Usage> {
    let (core, by) = ((shared.live.core)(), *asked.by.get_or_insert(By::Principal));
    operator.confine(&mut asked.tenant)?;
    let Parameters { principal, tenant, agent, resource, upstream, tool, since, until, .. } =
        &asked;
    let common = Common { principal, tenant, agent, resource, upstream, tool, since, until };
    common.check(&core, &operator, asked.exact).await?;
    let (filter, limit) = (common.filter(&core)?, asked.limit.unwrap_or(MAX_ROWS));
    if !(1..=MAX_ROWS).contains(&limit) {
        return Err(Problem::bad(format!("`limit` must be from 1 to {MAX_ROWS}")));
    }
    if matches!(by, By::Principal | By::Agent) {
        record_look(&shared, &operator, Happening::Revealed, &asked).await?;
    } else if common.names_anyone() {
        record_look(&shared, &operator, Happening::Searched, &asked).await?;
    }
    let mut lookup = Lookup::new(&core, &fleet);
    let (totals, starts): (Vec<_>, Vec<_>) =
        lookup.ask(UsageQuery { by, filter }).await?.into_values().unzip();
    let mut totals = joined(totals.into_iter().flatten());
    let weight =
        |own: &Total| if by == By::Day { (0, 0) } else { (-own.counts.calls, -own.counts.reads) };
    totals.sort_by(|a, b| (weight(a), &a.names, &a.group).cmp(&(weight(b), &b.names, &b.group)));

    Ok(Json(Usage {
        total: totals.len(),
        usage: totals.into_iter().take(limit).map(|total| row(by, total)).collect(),
        oldest: starts.iter().filter_map(|start| start.0).min().map(Time),
        complete_since: starts.iter().filter_map(|start| start.1).max().map(Time),
        replicas: lookup.replicas(),
    }))
}

fn joined(totals: impl Iterator<Item = Total>) -> Vec<Total> {
    let mut all = HashMap::<_, Total>::new();
    for total in totals {
        if let Some(known) = all.get_mut(&total.group) {
            known.counts.add(total.counts, 1);
            known.names = known.names.take().or(total.names);
        } else {
            all.insert(total.group.clone(), total);
        }
    }
    all.into_values().collect()
}

fn row(by: By, Total { group, counts, names }: Total) -> UsageRow {
    let Counts { calls, reads, allowed, refused, pending, first, last } = counts;
    let [calls, reads, allowed, refused, pending] =
        [calls, reads, allowed, refused, pending].map(|count| count.max(0).unsigned_abs());
    let (is_rest, erased) = (group.is_none(), group.is_some() && names.is_none());
    let (first, last) = (Some(Time(first)), Some(Time(last)));
    let row = UsageRow {
        calls,
        reads,
        allowed,
        refused,
        pending,
        first,
        last,
        erased,
        is_rest,
        ..UsageRow::default()
    };
    let ([tenant, principal, agent], Group { day, upstream, tool, .. }) =
        (names.unwrap_or_default().map(Some), group.unwrap_or_default());
    match by {
        By::Principal => UsageRow { principal, tenant, ..row },
        By::Tenant => UsageRow { tenant, ..row },
        By::Agent => UsageRow { agent, tenant, ..row },
        By::Upstream => UsageRow { upstream: Some(upstream), ..row },
        By::Tool => UsageRow { upstream: Some(upstream), tool: Some(tool), ..row },
        By::Day => {
            let start = day.map(|day| clock::rfc3339(day.saturating_mul(clock::DAY_MS)));
            UsageRow {
                day: Some(start.and_then(|time| Some(time.split_once('T')?.0.into()))),
                ..row
            }
        }
    }
}
