//! `/v1/receipts`.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use axum::{Json, extract::State, http::StatusCode};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;

use super::{
    AUDIT, AllTenants, Answer, Id, May, Operator, Params, Problem, Route, Shared, VIEW, Words,
    paging::{self, MAX_LENGTH},
};
use crate::{
    clock::{self, UnixMs},
    gateway::Core,
    lease::{Event, Field, Happening, Verdict},
    policy::Rule,
    receipts::{
        Cursor, Filter, Found, Head, Line, Revealer, explanation, grounds, operator_digest,
        resource_digest,
    },
    state::StateDir,
};

const PAGE_LENGTH: usize = 100;
const MINUTE_MS: UnixMs = 60_000;
/// Searches that read files at once. Cancels need the same threads.
static TURNS: Semaphore = Semaphore::const_new(2);

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::get(
            "/v1/receipts",
            search,
            Words {
                id: "searchReceipts",
                summary: "Search receipts",
                description: "Lists this replica's receipts that match every filter. The \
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
                description: "Returns one of this replica's receipts, with an explanation in \
                    sentences. An auditor also gets the policies behind the verdict. Showing \
                    policies or names leaves a receipt.",
            },
        )
        .fails(StatusCode::FORBIDDEN, "`reveal` needs the role `auditor`."),
    ]
}

/// Its serialized form is what the receipt of a search records.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Search {
    /// Only the receipts of this user or service.
    principal: Option<String>,
    /// Only the receipts of this tenant.
    tenant: Option<String>,
    /// Only the receipts of this agent.
    agent: Option<String>,
    /// Only the receipts of this login session, or of the key with this id.
    session: Option<String>,
    /// Only what this operator did.
    operator: Option<String>,
    /// Only decisions about this resource, written `CLASS:ID` as policy saw it. `CLASS` alone finds
    /// the calls about the whole class.
    resource: Option<String>,
    /// Only the receipts of this upstream.
    upstream: Option<String>,
    /// Only calls of this tool.
    tool: Option<String>,
    /// Only the receipts of the task, call, approval or revocation with this id.
    task: Option<Id>,
    /// Only decisions with this verdict.
    verdict: Option<Verdict>,
    /// Only events of this kind.
    #[schemars(with = "Option<EventName>")]
    event: Option<String>,
    /// Only decisions, or only events.
    #[serde(rename = "type")]
    kind: Option<Kind>,
    /// Only receipts from this time on.
    #[schemars(extend("format" = "date-time"))]
    since: Option<String>,
    /// Only receipts from before this time, which must be later than `since`.
    #[schemars(extend("format" = "date-time"))]
    until: Option<String>,
    /// Only calls that passed because their upstream was in observe mode.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    would_refuse: bool,
    /// Adds the decrypted names to each receipt, as `revealed`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    reveal: bool,
    /// Which receipts come first. The default is `oldest`.
    #[serde(default, skip_serializing)]
    order: Order,
    /// The most receipts in one page.
    #[serde(skip_serializing)]
    #[schemars(range(min = 1, max = MAX_LENGTH), extend("default" = PAGE_LENGTH))]
    limit: Option<usize>,
    /// The `next` of the previous page.
    #[serde(skip_serializing)]
    after: Option<String>,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Decision,
    Event,
}

#[derive(Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Order {
    #[default]
    Oldest,
    Newest,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct One {
    /// Adds the decrypted names, as `revealed`. This needs the role `auditor`.
    #[serde(default)]
    reveal: bool,
}

/// A decision or an event, without the members of its line that are encrypted or only link the chain.
#[derive(Default, Serialize, JsonSchema)]
struct Receipt {
    // A line is passed on as it was written, which may have been by another release.
    #[serde(flatten)]
    #[schemars(with = "Line<'static>")]
    line: Map<String, Value>,
    /// The verdict that the call would have had, if it passed only because of observe mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    would_be: Option<Verdict>,
    /// Present with `reveal`. Null if the key that encrypted the names has been erased.
    #[serde(skip_serializing_if = "Option::is_none")]
    revealed: Option<Option<Revealed>>,
}

/// The names behind a receipt's hashes. A member is left out if the receipt has no such name.
#[derive(Deserialize, Serialize, JsonSchema)]
struct Revealed {
    /// The agent that acted for the principal.
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<String>,
    /// The names of the items of a list that were not denied. A search shows at most 16 KiB of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    allowed_items: Option<Vec<String>>,
    /// The names of the items of a list that policy or the outside engine denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    denied_items: Option<Vec<String>>,
    /// The operator who approved the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    approved_by: Option<String>,
    /// The operator who denied the call's request for approval.
    #[serde(skip_serializing_if = "Option::is_none")]
    denied_by: Option<String>,
    /// What an event says beyond its kind, such as what changed. Its members depend on the event.
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Map<String, Value>>,
    /// Where a server process wanted to connect.
    #[serde(skip_serializing_if = "Option::is_none")]
    destination: Option<String>,
    /// The URL of the issuer of the caller's token, or `leasegate` for a key.
    #[serde(skip_serializing_if = "Option::is_none")]
    issuer: Option<String>,
    /// The operator who caused the event.
    #[serde(skip_serializing_if = "Option::is_none")]
    operator: Option<String>,
    /// The user or service.
    #[serde(skip_serializing_if = "Option::is_none")]
    principal: Option<String>,
    /// The purpose that the caller's credential named.
    #[serde(skip_serializing_if = "Option::is_none")]
    purpose: Option<String>,
    /// The operator's reason, the filter of a search, or the route of a refused request.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    /// The resources, each as `CLASS:ID` or `CLASS`. A search shows at most 16 KiB of them for each
    /// receipt.
    #[serde(skip_serializing_if = "Option::is_none")]
    resources: Option<Vec<String>>,
    /// The login session, or the id of the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    session: Option<String>,
    /// The principal's tenant.
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<String>,
}

/// A page of receipts.
#[derive(Serialize, JsonSchema)]
struct ReceiptPage {
    receipts: Vec<Receipt>,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
    progress: Progress,
}

/// How far a search has come.
#[derive(Serialize, JsonSchema)]
struct Progress {
    /// The bytes of receipts that have been searched.
    done: u64,
    /// The bytes of receipts that the whole search covers.
    total: u64,
}

/// A receipt, with its explanation.
#[derive(Serialize, JsonSchema)]
struct ExplainedReceipt {
    #[serde(flatten)]
    receipt: Receipt,
    /// What happened and why, in sentences that name nobody.
    explanation: Vec<String>,
    /// The policies behind the verdict, as they were then. Empty unless you are an auditor or an admin.
    rules: Vec<Rule>,
}

/// The end of each replica's chain of receipts.
#[derive(Serialize, JsonSchema)]
struct Heads {
    /// The keys are the names of the replicas.
    heads: HashMap<String, Head>,
}

async fn search(
    operator: May<VIEW>,
    State(Shared { live, lately }): State<Shared>,
    Params(mut search): Params<Search>,
) -> Answer<ReceiptPage> {
    let core = (live.core)();
    let names =
        [&search.principal, &search.agent, &search.session, &search.operator, &search.resource];
    let by_name = names.iter().any(|name| name.is_some());
    operator.confine(&mut search.tenant)?;
    let (filter, limit) = (search.filter(&core)?, paging::length(search.limit, PAGE_LENGTH)?);
    let after: Option<Cursor> =
        search.after.as_deref().map(str::parse).transpose().map_err(Problem::bad)?;
    if by_name || search.reveal {
        operator.need(AUDIT)?;
        let mut words = json!(search);
        words.as_object_mut().into_iter().for_each(|own| own.retain(|_, value| !value.is_null()));
        let what = if search.reveal { Happening::Revealed } else { Happening::Searched };
        let event = Event { reason: Some(words.to_string()), ..operator.event(what) };
        lately.record(&core.authority, &operator, words.to_string(), event).await?;
    }
    in_files(move || {
        let page = filter.page(&StateDir(&core.settings).receipts(), after.as_ref(), limit)?;
        Ok(ReceiptPage {
            receipts: rows(&core, &page.found, search.reveal)?,
            next: page.next.map(|next| next.to_string()),
            progress: Progress { done: page.done, total: page.total },
        })
    })
    .await
    .map(Json)
}

async fn explain(
    operator: May<VIEW>,
    State(Shared { live, lately }): State<Shared>,
    Id(id): Id,
    Params(One { reveal }): Params<One>,
) -> Answer<ExplainedReceipt> {
    let (core, audits) = ((live.core)(), operator.may(AUDIT));
    if reveal {
        operator.need(AUDIT)?;
    }
    let (authority, sees_policy) = (core.authority.clone(), operator.tenant.is_none());
    let (mut filter, time) = (filter_for(&operator, &core), clock::time_of(id));
    (filter.since, filter.until) =
        (Some(time.saturating_sub(MINUTE_MS)), Some(time.saturating_add(MINUTE_MS)));
    filter.with(&["/id"], id);
    let explained = in_files(move || {
        let (folder, mut after) = (StateDir(&core.settings).receipts(), None);
        let found = loop {
            let mut page = filter.page(&folder, after.as_ref(), 1)?;
            match (page.found.pop(), page.next) {
                (Some(found), _) => break found,
                (None, None) => return Ok(None),
                (None, next) => after = next,
            }
        };
        let grounds = audits.then(|| grounds(&found, &folder, &core.authority.secret)).flatten();
        let (mut rules, remark) = grounds.map(|own| (own.rules, own.remark)).unwrap_or_default();
        // A policy's text may name anyone's users and resources.
        if !sees_policy {
            rules.iter_mut().for_each(|rule| rule.text.clear());
        }
        let opens = reveal || !rules.is_empty();
        let mut words = explanation(&found);
        words.extend(remark);
        let receipt = rows(&core, &[found], reveal)?.pop().unwrap_or_default();
        Ok(Some((ExplainedReceipt { receipt, explanation: words, rules }, opens)))
    });
    let unknown = || Problem::not_found("this replica has no receipt with this id");
    let (explained, opens) = explained.await?.ok_or_else(unknown)?;
    if opens {
        let event = Event { about: id, ..operator.event(Happening::Revealed) };
        lately.record(&authority, &operator, id.to_string(), event).await?;
    }
    Ok(Json(explained))
}

async fn heads(_: May<VIEW>, _: AllTenants, State(core): State<Arc<Core>>) -> Answer<Heads> {
    Ok(Json(Heads { heads: core.journal.heads(&*core.authority.store).await? }))
}

/// The tags of [`Happening`].
struct EventName;

impl JsonSchema for EventName {
    fn schema_name() -> Cow<'static, str> {
        "EventName".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let happening = Happening::json_schema(generator);
        let variants = happening.get("oneOf").and_then(Value::as_array).into_iter().flatten();
        let names: Vec<_> =
            variants.filter_map(|own| own.pointer("/properties/event/const")).collect();
        json_schema!({ "type": "string", "enum": names })
    }
}

impl Search {
    fn filter(&self, core: &Core) -> Result<Filter, Problem> {
        let (mut filter, secret) = (Filter::default(), &core.authority.secret);
        for (field, name) in [
            (Field::Principal, &self.principal),
            (Field::Tenant, &self.tenant),
            (Field::Agent, &self.agent),
            (Field::Session, &self.session),
        ] {
            if let Some(name) = name.as_ref() {
                with_name(&mut filter, field, name, core);
            }
        }
        let resource = self.resource.as_ref().map(|text| match text.split_once(':') {
            Some((class, id)) => resource_digest(class, Some(id), secret),
            None => resource_digest(text, None, secret),
        });
        let operator = self.operator.as_ref().map(|name| operator_digest(name, secret));
        let conditions: [(&[_], _); 8] = [
            (&["/resources"], resource.map(|digest| digest.to_string())),
            (&["/operator"], operator.map(|digest| digest.to_string())),
            (
                &["/task", "/execution", "/about", "/grant", "/denial"],
                self.task.map(|Id(id)| id.into()),
            ),
            (&["/upstream"], self.upstream.clone()),
            (&["/tool"], self.tool.clone()),
            (&["/verdict"], self.verdict.map(|verdict| verdict.as_str().into())),
            (&["/event"], self.event.clone()),
            (&["/type"], self.kind.and_then(|kind| json!(kind).as_str().map(Into::into))),
        ];
        for (pointers, text) in conditions {
            text.map(|text| filter.with(pointers, text));
        }
        let remedy = || {
            Problem::bad("`since` and `until` must be RFC 3339 times, such as 2026-03-03T00:00:00Z")
        };
        let time = |text: &Option<String>| {
            text.as_deref().map(|text| clock::parse(text).ok_or_else(remedy)).transpose()
        };
        (filter.since, filter.until) = (time(&self.since)?, time(&self.until)?);
        if filter.since.zip(filter.until).is_some_and(|(since, until)| since >= until) {
            return Err(Problem::bad("`since` must be earlier than `until`"));
        }
        // Nothing found would read as nothing happened.
        let known =
            json!({ "event": self.event, "cause": "owner", "with": "result", "impact": "end" });
        if let (Some(_), Err(error)) = (&self.event, Happening::deserialize(known)) {
            return Err(Problem::bad(format!("`event`: {error}")));
        }
        (filter.newest_first, filter.would_refuse) =
            (self.order == Order::Newest, self.would_refuse);
        Ok(filter)
    }
}

fn filter_for(operator: &Operator, core: &Core) -> Filter {
    let mut filter = Filter::default();
    if let Some(tenant) = operator.tenant.as_ref() {
        with_name(&mut filter, Field::Tenant, tenant, core);
    }
    filter
}

fn with_name(filter: &mut Filter, field: Field, name: &str, core: &Core) {
    filter.with(
        &[&format!("/subjects/{}", field.as_str())],
        field.digest(name, &core.authority.secret),
    );
}

fn rows(core: &Core, found: &[Found], reveal: bool) -> std::io::Result<Vec<Receipt>> {
    let row = |found: &Found| {
        let mut line = found.row();
        let would_be = line.shift_remove("would_be").and_then(|own| Verdict::deserialize(own).ok());
        Receipt { line, would_be, revealed: None }
    };
    let mut rows: Vec<_> = found.iter().map(row).collect();
    if reveal {
        let names = Revealer::new(&core.authority.secret)
            .all(&StateDir(&core.settings).receipts(), found)?;
        for (row, names) in rows.iter_mut().zip(names) {
            row.revealed = Some(names.map(Revealed::deserialize).transpose()?);
        }
    }
    Ok(rows)
}

async fn in_files<T: Send + 'static>(
    read: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> Result<T, Problem> {
    let turn = TURNS.acquire().await.map_err(Problem::retry)?;
    let read = tokio::task::spawn_blocking(move || (read(), drop(turn)).0).await;
    read.map_err(Problem::retry)?
        .map_err(|error| Problem::retry(format!("the receipts cannot be read: {error}")))
}
