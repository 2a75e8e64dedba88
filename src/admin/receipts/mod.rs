//! `/v1/receipts`.

mod answer;
mod lookup;
mod merge;
mod parameters;
mod queries;
mod rows;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use axum::{Json, Router, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::{
    answer::Receipt,
    merge::{Cursor, Merged, Progress},
    parameters::Parameters,
    queries::{PageQuery, SequelQuery, Shown, View},
};
pub(super) use self::{
    lookup::{Lookup, Query, peer_route},
    parameters::Common,
};
use super::{
    AUDIT, AllTenants, Answer, Fleet, Id, May, Operator, Params, Problem, Replicas, Route, Shared,
    Time, VIEW, Words,
};
use crate::{
    clock::{self, UnixMs},
    gateway::Core,
    lease::{Event, Field, Happening, Outcome},
    policy::Rule,
    receipts::{Filter, Head, Page, Search},
};

const MINUTE_MS: UnixMs = 60_000;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/receipts",
            search,
            Words {
                id: "searchReceipts",
                summary: "Search receipts",
                description: "Lists every replica's receipts that match every filter. The \
                    parameters `principal`, `agent`, `session`, `operator`, `resource` and `reveal` \
                    need the role `auditor`, and using any of them leaves a receipt, at most \
                    one a minute for the same search.",
            },
        )
        .fails(
            StatusCode::FORBIDDEN,
            "A parameter needs the role `auditor`, or you named a tenant that you may not see.",
        ),
        Route::get(
            "/v1/receipts/heads",
            heads,
            Words {
                id: "getReceiptHeads",
                summary: "Get the end of each chain of receipts",
                description: "Returns the last line that each replica has written. `leasegate \
                    receipts verify` uses these to notice receipts that were cut off the end.",
            },
        ),
        Route::get(
            "/v1/receipts/{id}",
            explain,
            Words {
                id: "explainReceipt",
                summary: "Explain a receipt",
                description: "Returns a receipt of any replica, with an explanation in \
                    sentences. An auditor also gets the policies behind the verdict. Showing \
                    policies or names leaves a receipt.",
            },
        )
        .fails(StatusCode::FORBIDDEN, "`reveal` needs the role `auditor`."),
    ]
}

pub(super) fn peer_routes() -> Router<Shared> {
    peer_route::<PageQuery>().merge(peer_route::<SequelQuery>())
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct One {
    /// Adds the decrypted names, as `revealed`. This needs the role `auditor`.
    #[serde(default)]
    reveal: bool,
}

/// A page of receipts.
#[derive(Serialize, JsonSchema)]
struct ReceiptPage {
    receipts: Vec<Receipt>,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
    progress: Progress,
    /// Some replica's receipts from before this time have been removed. Null if the period lacks none.
    complete_since: Option<Time>,
    replicas: Replicas,
}

/// A receipt, with its explanation.
#[derive(Serialize, JsonSchema)]
struct ExplainedReceipt {
    #[serde(flatten)]
    receipt: Receipt,
    /// What happened and why, in sentences that name nobody.
    explanation: Vec<String>,
    /// The policies behind the verdict, as they were then. Empty unless you are an auditor or an admin.
    #[schemars(with = "Vec<Rule>")]
    rules: Vec<Value>,
    replicas: Replicas,
}

/// The end of each replica's chain of receipts.
#[derive(Serialize, JsonSchema)]
struct Heads {
    /// The keys are the names of the replicas.
    heads: HashMap<String, Head>,
}

async fn search(
    operator: May<VIEW>,
    State(shared): State<Shared>,
    fleet: Fleet,
    Params(mut asked): Params<Parameters>,
) -> Answer<ReceiptPage> {
    let core = (shared.live.core)();
    operator.confine(&mut asked.tenant)?;
    let (search, reveals) = (asked.search(&core, &operator).await?, asked.reveal);
    let mut cursor = asked.after.as_deref().map(Cursor::parse).transpose()?.unwrap_or_default();
    if reveals || asked.names_anyone() {
        let what = if reveals { Happening::Revealed } else { Happening::Searched };
        record_look(&shared, &operator, what, &asked).await?;
    }
    let mut lookup = Lookup::new(&core, &fleet);
    lookup.missing = std::mem::take(&mut cursor.missing);
    let view = View { reveals, ..View::default() };
    let (pages, complete_since) = pages(&mut lookup, &search, &cursor, view).await?;
    let Merged { hits, is_last, progress } = cursor.merge(pages, search.limit, search.newest_first);
    let mut receipts = rows::of(&mut lookup, hits, &search, reveals).await?;
    receipts.retain(|row| asked.outcome.is_none() || row.outcome == asked.outcome);
    cursor.missing = lookup.missing.clone();
    let next = (!is_last).then(|| cursor.text());
    Ok(Json(ReceiptPage { receipts, next, progress, complete_since, replicas: lookup.replicas() }))
}

async fn explain(
    operator: May<VIEW>,
    State(Shared { live, lately }): State<Shared>,
    fleet: Fleet,
    Id(id): Id,
    Params(One { reveal: reveals }): Params<One>,
) -> Answer<ExplainedReceipt> {
    let (core, time) = ((live.core)(), clock::time_of(id));
    if reveals {
        operator.need(AUDIT)?;
    }
    let filter = Filter {
        id: Some(id),
        tenant: parameters::hash(Field::Tenant, &operator.tenant, &core),
        since: Some(time.saturating_sub(MINUTE_MS)),
        until: Some(time.saturating_add(MINUTE_MS)),
        ..Filter::default()
    };
    let search = Search { filter, limit: 1, ..Search::default() };
    let view = View { reveals, explains: true, quotes_rules: operator.may(AUDIT) };
    let (mut lookup, mut cursor) = (Lookup::new(&core, &fleet), Cursor::default());
    let hit = loop {
        let (pages, _) = pages(&mut lookup, &search, &cursor, view).await?;
        let mut merged = cursor.merge(pages, 1, false);
        match merged.hits.pop() {
            Some(hit) => break hit,
            None if merged.is_last => return Err(unknown(&lookup.replicas())),
            None => {}
        }
    };
    let Shown { mut explanation, mut rules, .. } = hit.receipt.clone();
    let receipt = rows::of(&mut lookup, vec![hit], &search, reveals).await?.pop();
    let receipt = receipt.ok_or_else(|| unknown(&lookup.replicas()))?;
    explanation.extend(receipt.outcome.and_then(in_words).map(Into::into));
    // A policy's text may name anyone's users and resources.
    if operator.tenant.is_some() {
        rules.iter_mut().filter_map(|rule| rule.get_mut("text")).for_each(|text| *text = "".into());
    }
    if reveals || !rules.is_empty() {
        let event = Event { about: id, ..operator.event(Happening::Revealed) };
        lately.record(&core.authority, &operator, id.to_string(), event).await?;
    }
    Ok(Json(ExplainedReceipt { receipt, explanation, rules, replicas: lookup.replicas() }))
}

async fn heads(_: May<VIEW>, _: AllTenants, State(core): State<Arc<Core>>) -> Answer<Heads> {
    Ok(Json(Heads { heads: core.journal.heads(&*core.authority.store).await? }))
}

/// Returns the next page of each chain, and the time from which all chains are complete.
async fn pages(
    lookup: &mut Lookup<'_>,
    search: &Search,
    cursor: &Cursor,
    view: View,
) -> Result<(BTreeMap<String, Page<Shown>>, Option<Time>), Problem> {
    let answers =
        lookup.ask(PageQuery { search: search.clone(), after: cursor.after.clone(), view }).await?;
    let complete_since = answers.values().filter_map(|(_, since)| *since).max().map(Time);
    Ok((answers.into_iter().map(|(chain, (page, _))| (chain, page)).collect(), complete_since))
}

/// Fails unless `operator` is an auditor, and returns once the look at `parameters` is on record.
pub(super) async fn record_look(
    Shared { live, lately }: &Shared,
    operator: &Operator,
    what: Happening,
    parameters: &impl Serialize,
) -> Result<(), Problem> {
    operator.need(AUDIT)?;
    let mut words = json!(parameters);
    words.as_object_mut().into_iter().for_each(|own| own.retain(|_, value| !value.is_null()));
    let event = Event { reason: Some(words.to_string()), ..operator.event(what) };
    Ok(lately.record(&(live.core)().authority, operator, words.to_string(), event).await?)
}

fn unknown(Replicas { missing, .. }: &Replicas) -> Problem {
    if missing.is_empty() {
        return Problem::not_found("no replica has a receipt with this id");
    }
    Problem::not_found(&format!(
        "no replica that was searched has a receipt with this id, but these were not searched: {}",
        missing.join(", ")
    ))
}

/// The verdict has already said why a call did not go ahead.
fn in_words(outcome: Outcome) -> Option<&'static str> {
    Some(match outcome {
        Outcome::Running => "The call has not ended yet.",
        Outcome::Unknown => "How the call ended is not on record.",
        Outcome::InputRequired => "The server asked its caller for more.",
        Outcome::Succeeded => "The call succeeded.",
        Outcome::Failed => "The call failed.",
        Outcome::Withheld => "The call reached the server, and its answer was not shown.",
        Outcome::Cancelled => "The call was cancelled while it ran.",
        Outcome::Pending | Outcome::Refused => return None,
    })
}
