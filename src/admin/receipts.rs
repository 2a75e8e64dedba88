//! `/v1/receipts`.

use axum::{
    Json,
    extract::{
        Path, Query, State,
        rejection::{PathRejection, QueryRejection},
    },
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;
use uuid::Uuid;

use super::{AUDIT, Answer, Lately, Live, May, Operator, Problem, VIEW, paging};
use crate::{
    clock::{self, UnixMs},
    gateway::Core,
    lease::{Event, Field, Happening, Verdict},
    receipts::{
        Cursor, Filter, Found, Revealer, explanation, grounds, operator_digest, resource_digest,
    },
    state::StateDir,
};

const MINUTE_MS: UnixMs = 60_000;
/// Searches that read files at once. Cancels need the same threads.
static TURNS: Semaphore = Semaphore::const_new(2);

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    principal: Option<String>,
    tenant: Option<String>,
    agent: Option<String>,
    session: Option<String>,
    operator: Option<String>,
    resource: Option<String>,
    upstream: Option<String>,
    tool: Option<String>,
    task: Option<Uuid>,
    verdict: Option<Verdict>,
    event: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    since: Option<String>,
    until: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    would_refuse: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    reveal: bool,
    #[serde(default, skip_serializing)]
    order: Order,
    #[serde(skip_serializing)]
    limit: Option<usize>,
    #[serde(skip_serializing)]
    after: Option<String>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    #[default]
    Oldest,
    Newest,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct One {
    #[serde(default)]
    reveal: bool,
}

pub(super) async fn search(
    operator: May<VIEW>,
    State((live, lately)): State<(Live, Lately)>,
    search: Result<Query<Search>, QueryRejection>,
) -> Answer {
    let (core, mut search) = ((live.core)(), search?.0);
    let names =
        [&search.principal, &search.agent, &search.session, &search.operator, &search.resource];
    let by_name = names.iter().any(|name| name.is_some());
    operator.confine(&mut search.tenant)?;
    let (filter, limit) = (search.filter(&core)?, paging::length(search.limit, 100)?);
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
        Ok(json!({
            "receipts": rows(&core, &page.found, search.reveal)?,
            "next": page.next.map(|next| next.to_string()),
            "progress": { "done": page.done, "total": page.total },
        }))
    })
    .await
    .map(Json)
}

pub(super) async fn explain(
    operator: May<VIEW>,
    State((live, lately)): State<(Live, Lately)>,
    id: Result<Path<Uuid>, PathRejection>,
    one: Result<Query<One>, QueryRejection>,
) -> Answer {
    let (core, id, reveal, audits) = ((live.core)(), id?.0, one?.0.reveal, operator.may(AUDIT));
    if reveal {
        operator.need(AUDIT)?;
    }
    let (authority, sees_policy) = (core.authority.clone(), operator.tenant.is_none());
    let (mut filter, time) = (filter_for(&operator, &core), clock::time_of(id));
    (filter.since, filter.until) = (Some(time.saturating_sub(MINUTE_MS)), Some(time + MINUTE_MS));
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
        let mut row = rows(&core, &[found], reveal)?.pop().unwrap_or_default();
        row.extend([("explanation".into(), json!(words)), ("rules".into(), json!(rules))]);
        Ok(Some((row, opens)))
    });
    let unknown = || Problem::not_found("this replica has no receipt with this id");
    let (row, opens) = explained.await?.ok_or_else(unknown)?;
    if opens {
        let event = Event { about: id, ..operator.event(Happening::Revealed) };
        lately.record(&authority, &operator, id.to_string(), event).await?;
    }
    Ok(Json(row.into()))
}

pub(super) async fn heads(operator: May<VIEW>, State((live, _)): State<(Live, Lately)>) -> Answer {
    let core = (live.core)();
    operator.need_all_tenants()?;
    Ok(Json(json!({ "heads": core.journal.heads(&*core.authority.store).await? })))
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
            (&["/task", "/execution", "/about", "/grant"], self.task.map(String::from)),
            (&["/upstream"], self.upstream.clone()),
            (&["/tool"], self.tool.clone()),
            (&["/verdict"], self.verdict.map(|verdict| verdict.as_str().into())),
            (&["/event"], self.event.clone()),
            (&["/type"], self.kind.clone()),
        ];
        for (pointers, text) in conditions {
            text.map(|text| filter.with(pointers, text));
        }
        let remedy = || Problem::bad("write `since` and `until` as in 2026-03-03T00:00:00Z");
        let time = |text: &Option<String>| {
            text.as_deref().map(|text| clock::parse(text).ok_or_else(remedy)).transpose()
        };
        (filter.since, filter.until) = (time(&self.since)?, time(&self.until)?);
        if filter.since.zip(filter.until).is_some_and(|(since, until)| since >= until) {
            return Err(Problem::bad("give a `since` that is before `until`"));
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

fn rows(core: &Core, found: &[Found], reveal: bool) -> std::io::Result<Vec<Map<String, Value>>> {
    let mut rows: Vec<_> = found.iter().map(Found::row).collect();
    if reveal {
        let names = Revealer::new(&core.authority.secret)
            .all(&StateDir(&core.settings).receipts(), found)?;
        rows.iter_mut()
            .zip(names)
            .for_each(|(row, names)| _ = row.insert("revealed".into(), json!(names)));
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
