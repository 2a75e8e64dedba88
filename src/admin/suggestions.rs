//! `/v1/policy/suggestion` and `/v1/policy/refusals`.

use std::io;

use axum::{Json, Router, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::{runtime::Handle, sync::Semaphore};

use super::{
    AUDIT, Answer, Fleet, Id, May, OTHER_TENANT, Params, Problem, Replicas, Route, Shared, Time,
    Words,
    receipts::{Common, Lookup, Query, peer_route, record_look},
};
use crate::{
    clock::{self, UnixMs},
    config::Upstream,
    gateway::Core,
    lease::{Happening, Identity},
    receipts::{Filter, Segments},
    suggest::{Draft, Kind, Observed, Refusals, Refused, Request, Undrafted},
};

/// Each draft takes a core, and memory for what every replica observed. A tenant's operator may
/// take only one of the two turns.
static TURNS: Semaphore = Semaphore::const_new(2);
static TENANTS_TURN: Semaphore = Semaphore::const_new(1);

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/policy/refusals",
            refusals,
            Words {
                id: "listWouldBeRefusals",
                summary: "List would-be refusals by person and tool",
                description: "Counts the calls in every replica's receipts that passed only \
                    because their upstream was in observe mode. This leaves a receipt.",
            },
        )
        .fails(StatusCode::FORBIDDEN, OTHER_TENANT),
        Route::get(
            "/v1/policy/suggestion",
            suggest,
            Words {
                id: "suggestPolicy",
                summary: "Draft a policy from what was observed",
                description: "Drafts Cedar rules that allow the calls in every replica's \
                    receipts, with test cases, and puts those calls to the draft. It changes \
                    nothing, leaves a receipt, and may take 100 s.",
            },
        )
        .fails(StatusCode::FORBIDDEN, OTHER_TENANT)
        .fails(
            StatusCode::CONFLICT,
            "No upstream is named or in observe mode, the present policy does not load, or the \
             draft would be too long.",
        ),
    ]
}

pub(super) fn peer_routes() -> Router<Shared> {
    peer_route::<ObservedQuery>().merge(peer_route::<RefusalsQuery>())
}

/// Its serialized form is what the receipt of the look records.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SuggestionParameters {
    /// The upstreams to draft rules for, with commas between them. The default is those in observe
    /// mode.
    upstream: Option<String>,
    /// Only the calls of this tenant.
    tenant: Option<String>,
    /// Only the calls from this time on.
    #[schemars(extend("format" = "date-time"))]
    since: Option<String>,
    /// Only the calls before this time, which must be later than `since`.
    #[schemars(extend("format" = "date-time"))]
    until: Option<String>,
    /// The percentage of a group's known members who must have done something for the group to get
    /// the rule. The default is 50 for reads, and 75 for the rest.
    #[schemars(range(min = 1, max = 100))]
    min_share: Option<u8>,
    /// Takes each name as typed, even with white space at an end or an invisible character.
    #[serde(default, skip_serializing)]
    exact: bool,
}

/// Its serialized form is what the receipt of the look records.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RefusalParameters {
    /// Only the calls of this user or service.
    principal: Option<String>,
    /// Only the calls of this tenant.
    tenant: Option<String>,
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
}

/// Says in a receipt which of the two was looked at.
#[derive(Serialize)]
struct Look<'a, T> {
    policy: &'static str,
    #[serde(flatten)]
    parameters: &'a T,
}

/// The files of a policy folder that allows what was observed, and what to know in reviewing them.
#[derive(Serialize, JsonSchema)]
struct Suggestion {
    #[serde(flatten)]
    draft: Draft,
    /// Some replica's receipts from before this time have been removed. Null if the period lacks none.
    complete_since: Option<Time>,
    replicas: Replicas,
}

/// The calls that only observe mode let pass.
#[derive(Serialize, JsonSchema)]
struct WouldBeRefusals {
    /// The rows with the most calls come first.
    refusals: Vec<WouldBeRefusal>,
    /// What else the answer lacks, in sentences.
    gaps: Vec<String>,
    /// Some replica's receipts from before this time have been removed. Null if the period lacks none.
    complete_since: Option<Time>,
    replicas: Replicas,
}

/// One person's calls of one tool.
#[derive(Serialize, JsonSchema)]
struct WouldBeRefusal {
    /// The user or service, or null if the names have been erased.
    principal: Option<String>,
    /// The principal's tenant.
    tenant: Option<String>,
    /// The URL of the issuer of the principal's token, or `leasegate` for a key.
    issuer: Option<String>,
    /// The upstream that was called.
    upstream: String,
    kind: Kind,
    /// The name of the tool or the prompt.
    tool: Option<String>,
    /// The sum of the next three.
    calls: u64,
    /// The calls that would have been denied.
    denied: u64,
    /// Those that would have waited for approval.
    held: u64,
    /// Those that would have gone ahead, and whose result or further work would have been refused.
    withheld: u64,
    /// The time of the first decision.
    first: Time,
    /// The time of the last.
    last: Time,
    /// Up to five reasons, from the newest calls. A rule is given by its line in the policy of that
    /// time.
    why: Vec<String>,
    /// The receipt of the last decision.
    receipt: Id,
}

/// It has a filter for each upstream.
#[derive(Clone, Serialize, Deserialize)]
struct ObservedQuery(Vec<Filter>);

#[derive(Clone, Serialize, Deserialize)]
struct RefusalsQuery(Filter);

impl Query for ObservedQuery {
    const PATH: &str = "/peer/1/observed";
    /// They come with the chain's `complete_since`.
    type Answer = (Observed, Option<UnixMs>);

    fn run(&self, _: &str, segments: &Segments<'_>) -> io::Result<Self::Answer> {
        let observed = Observed::read(segments, &self.0)?;
        Ok((observed, self.0.first().and_then(|filter| segments.complete_since(filter))))
    }
}

impl Query for RefusalsQuery {
    const PATH: &str = "/peer/1/refusals";
    type Answer = (Refusals, Option<UnixMs>);

    fn run(&self, _: &str, segments: &Segments<'_>) -> io::Result<Self::Answer> {
        Ok((Refusals::read(segments, &self.0)?, segments.complete_since(&self.0)))
    }
}

async fn refusals(
    operator: May<AUDIT>,
    State(shared): State<Shared>,
    fleet: Fleet,
    Params(mut asked): Params<RefusalParameters>,
) -> Answer<WouldBeRefusals> {
    let core = (shared.live.core)();
    operator.confine(&mut asked.tenant)?;
    let RefusalParameters { principal, tenant, upstream, tool, since, until, exact } = &asked;
    let (agent, resource) = (&None, &None);
    let common = Common { principal, tenant, agent, resource, upstream, tool, since, until };
    common.check(&core, &operator, *exact).await?;
    let query = RefusalsQuery(common.filter(&core)?);
    let look = Look { policy: "refusals", parameters: &asked };
    record_look(&shared, &operator, Happening::Revealed, &look).await?;
    let mut lookup = Lookup::new(&core, &fleet);
    let (all, starts): (Vec<_>, Vec<_>) = lookup.ask(query).await?.into_values().unzip();
    let all = Refusals::joined(all.into_iter());
    Ok(Json(WouldBeRefusals {
        gaps: all.gaps(),
        refusals: all.rows.into_iter().map(row).collect(),
        complete_since: starts.into_iter().flatten().max().map(Time),
        replicas: lookup.replicas(),
    }))
}

fn row(refused: Refused) -> WouldBeRefusal {
    let calls = refused.calls();
    let Refused { key, names, denied, held, withheld, first, last, why, .. } = refused;
    let (principal, tenant) = names.unzip();
    WouldBeRefusal {
        principal,
        tenant: tenant.flatten(),
        issuer: key.issuer,
        upstream: key.upstream,
        kind: key.kind,
        tool: key.tool,
        calls,
        denied,
        held,
        withheld,
        first: Time(first),
        last: Time(last.0),
        why: why.into_iter().collect(),
        receipt: Id(last.1),
    }
}

async fn suggest(
    operator: May<AUDIT>,
    State(shared): State<Shared>,
    fleet: Fleet,
    Params(mut asked): Params<SuggestionParameters>,
) -> Answer<Suggestion> {
    let core = (shared.live.core)();
    operator.confine(&mut asked.tenant)?;
    let SuggestionParameters { upstream, tenant, since, until, min_share, exact } = &asked;
    let (none, min_share) = (&None, *min_share);
    let common = Common {
        principal: none,
        tenant,
        agent: none,
        resource: none,
        upstream: none,
        tool: none,
        since,
        until,
    };
    common.check(&core, &operator, *exact).await?;
    if min_share.is_some_and(|share| !(1..=100).contains(&share)) {
        return Err(Problem::bad("`min_share` must be a percentage from 1 to 100"));
    }
    let (filter, upstreams) =
        (common.filter(&core)?, covered(&core, upstream.as_deref(), tenant.as_ref())?);
    let busy = |_| Problem::retry("other policies are being drafted; try again in a minute");
    let of_tenant = operator.tenant.as_ref().map(|_| TENANTS_TURN.try_acquire()).transpose();
    let turns = (of_tenant.map_err(busy)?, TURNS.try_acquire().map_err(busy)?);
    let look = Look { policy: "suggestion", parameters: &asked };
    record_look(&shared, &operator, Happening::Revealed, &look).await?;

    let of_upstream = |name: &String| Filter { upstream: Some(name.clone()), ..filter.clone() };
    let mut lookup = Lookup::new(&core, &fleet);
    let chains = lookup.ask(ObservedQuery(upstreams.iter().map(of_upstream).collect())).await?;
    let (mut observed, mut complete_since) = (Observed::default(), None);
    for (own, since) in chains.into_values() {
        observed.add(own);
        complete_since = complete_since.max(since);
    }
    let (replicas, holders) = (lookup.replicas(), holders(&core, tenant.as_ref()).await?);
    let gaps = lacking(&replicas, complete_since);
    let (tenant, sees_policy, runtime) =
        (tenant.clone(), operator.tenant.is_none(), Handle::current());
    let drafted = tokio::task::spawn_blocking(move || {
        let (settings, servers, tenant) = (&core.settings, &core.upstreams, tenant.as_ref());
        let request = Request {
            settings,
            servers,
            upstreams: &upstreams,
            tenant,
            min_share,
            sees_policy,
            gaps,
        };
        (request.draft(observed, holders, &runtime), drop(turns)).0
    });
    let draft = drafted.await.map_err(Problem::retry)?.map_err(|why| {
        let words = match why {
            Undrafted::Present(error) if sees_policy => {
                format!("the present policy must load, so that its rules can be kept: {error}")
            }
            Undrafted::Present(_) => {
                "the present policy does not load; tell an operator of all tenants".into()
            }
            Undrafted::Other(words) => words,
        };
        Problem(StatusCode::CONFLICT, words)
    })?;
    Ok(Json(Suggestion { draft, complete_since: complete_since.map(Time), replicas }))
}

/// The upstreams that are named, or else those in observe mode.
fn covered(
    core: &Core,
    named: Option<&str>,
    tenant: Option<&String>,
) -> Result<Vec<String>, Problem> {
    let serves = |upstream: &Upstream| !upstream.public && upstream.may_serve(tenant);
    let all = core.settings.upstreams.iter().filter(|(_, upstream)| serves(upstream));
    let Some(named) = named.map(|names| Vec::from_iter(names.split(','))) else {
        let observed =
            Vec::from_iter(all.filter(|(_, own)| own.is_observed()).map(|(name, _)| name.clone()));
        let remedy =
            "no upstream is in observe mode; name the upstreams whose calls the draft is to allow";
        return if observed.is_empty() {
            Err(Problem(StatusCode::CONFLICT, remedy.into()))
        } else {
            Ok(observed)
        };
    };
    let found = Vec::from_iter(
        all.map(|(name, _)| name.clone()).filter(|name| named.contains(&name.as_str())),
    );
    match named.iter().find(|name| !found.iter().any(|own| own == *name)) {
        Some(name) => Err(Problem::bad(format!(
            "{name:?} is no upstream that policy decides on; `leasegate upstreams` lists them"
        ))),
        None => Ok(found),
    }
}

/// Those who hold a key or were seen with a token. They count as members of their groups, also if
/// they made no call.
async fn holders(core: &Core, tenant: Option<&String>) -> Result<Vec<Identity>, Problem> {
    let keys = core.identities.keys.list().await?.into_iter().map(|key| key.identity);
    let tokens = core.identities.holders.list().await?.0.into_iter().map(|own| own.identity);
    let all = keys.filter(|own| !own.has_expired()).chain(tokens);
    let all = all.filter(|own| tenant.is_none() || own.tenant.as_ref() == tenant);
    Ok(all.filter(|own| !core.authority.revocations.standing(own).revoked).collect())
}

/// The draft's own comment must say this, since it is reviewed without the answer.
fn lacking(replicas: &Replicas, complete_since: Option<UnixMs>) -> Vec<String> {
    let missing = (!replicas.missing.is_empty()).then(|| {
        format!(
            "These replicas gave no answer, so their calls have no rule: {}.",
            replicas.missing.join(", ")
        )
    });
    let removed = complete_since.map(|time| {
        format!("Some receipts from before {} have been removed.", clock::rfc3339(time))
    });
    missing.into_iter().chain(removed).collect()
}
