//! Making rows of receipts. The rest of a call's story may be at any replica.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::timeout;
use uuid::Uuid;

use super::{
    answer::Receipt,
    lookup::Lookup,
    queries::{SequelQuery, Shown},
};
use crate::{
    admin::{Problem, Time},
    lease::{Attributions, Ended, Outcome, StoreError, Verdict},
    receipts::{Hit, Search, Sequel, Wanted},
};

/// A store that hangs leaves the tasks' outcomes unknown, and does not hold up a search.
const STORE_TIME: Duration = Duration::from_secs(1);
const TASKS_AT_ONCE: usize = 64;
/// The member by which a decision names a ruling, the ruling's event, and what it reveals.
const RULINGS: [[&str; 4]; 2] = [
    ["grant", "approved", "approved_by", "approved_at"],
    ["denial", "approval_denied", "denied_by", "denied_at"],
];

type Sequels = HashMap<Uuid, Sequel<Shown>>;

/// A receipt, and the call that it stands for.
struct Row {
    shown: Shown,
    call: Option<Uuid>,
    matched: Option<Verdict>,
}

pub(super) async fn of(
    lookup: &mut Lookup<'_>,
    hits: Vec<Hit<Shown>>,
    search: &Search,
    reveals: bool,
) -> Result<Vec<Receipt>, Problem> {
    let stands_for = |hit: &Hit<Shown>| hit.call.filter(|_| search.folds || hit.opens_call);
    let wanted = Wanted {
        calls: hits.iter().filter_map(stands_for).collect(),
        unopened: hits
            .iter()
            .filter(|hit| !hit.opens_call || hit.receipt.line.contains_key("step"))
            .filter_map(stands_for)
            .collect(),
        filter: (search.folds && search.filter.looks_past_first()).then(|| search.filter.clone()),
        ..Wanted::default()
    };
    let mut calls = ask(lookup, wanted, reveals).await?;
    let row = |hit: Hit<Shown>| match stands_for(&hit) {
        Some(call) if search.folds => fold(hit, call, calls.get(&call), search),
        call => Some(Row { shown: hit.receipt, call, matched: None }),
    };
    let rows = Vec::from_iter(hits.into_iter().filter_map(row));

    let ids = |name| rows.iter().filter_map(move |row| row.shown.member::<Uuid>(name));
    let refused =
        rows.iter().filter(|row| verdict(&row.shown).is_some_and(|own| own != Verdict::Allow));
    let wanted = Wanted {
        refusals: refused.filter_map(|row| row.shown.member("id")).collect(),
        rulings: RULINGS.iter().flat_map(|[member, ..]| ids(member)).filter(|_| reveals).collect(),
        ..Wanted::default()
    };
    let requests = wanted.rulings.clone();
    let mut more = ask(lookup, wanted, reveals).await?;
    _ = timeout(STORE_TIME, recall_rulings(lookup, requests, &mut more)).await;
    _ = timeout(STORE_TIME, follow_tasks(lookup, &mut calls)).await;
    let finish = |row| finish(row, &calls, &more, (search.folds, reveals));
    rows.into_iter().map(finish).collect::<Result<_, _>>().map_err(Problem::retry)
}

async fn ask(lookup: &mut Lookup<'_>, wanted: Wanted, reveals: bool) -> Result<Sequels, Problem> {
    let mut joined = Sequels::new();
    if !wanted.is_empty() {
        for (id, sequel) in
            lookup.ask(SequelQuery::new(wanted, reveals)).await?.into_values().flatten()
        {
            joined.entry(id).or_default().join(sequel);
        }
    }
    Ok(joined)
}

/// A call stands where its earliest matching receipt does, and shows the decision on its request.
fn fold(
    hit: Hit<Shown>,
    call: Uuid,
    sequel: Option<&Sequel<Shown>>,
    search: &Search,
) -> Option<Row> {
    let opening = sequel.and_then(|own| own.opening.as_ref());
    let is_elsewhere = if search.filter.looks_past_first() {
        // The block of the hit itself need not have been read again.
        sequel.and_then(|own| own.course.first_match).is_some_and(|first| first < hit.place)
    } else {
        opening.is_some_and(|own| own.line.get("id") != hit.receipt.line.get("id"))
    };
    // A call was allowed, or is pending, only if its last word says so.
    let is_overruled = opening.is_some_and(|own| {
        let wanted = search.filter.verdict;
        matches!(wanted, Some(Verdict::Allow | Verdict::Pending)) && verdict(own) != wanted
    });
    let has_allowed = sequel.is_some_and(|own| own.course.has_allowed_match);
    let matched = verdict(&hit.receipt)
        .filter(|own| !hit.opens_call && !has_allowed && *own != Verdict::Allow);
    let row = || Row { shown: opening.cloned().unwrap_or(hit.receipt), call: Some(call), matched };
    (!is_elsewhere && !is_overruled).then(row)
}

/// The store knows a recent ruling, though its receipt is at a replica that gave no answer.
async fn recall_rulings(
    lookup: &Lookup<'_>,
    requests: HashSet<Uuid>,
    more: &mut Sequels,
) -> Result<(), StoreError> {
    let authority = &lookup.core.authority;
    for id in requests {
        let addenda = &mut more.entry(id).or_default().addenda;
        if !addenda.is_empty() {
            continue;
        }
        let known = authority.approvals.list(Some(id)).await?.into_iter().find(|own| own.id == id);
        let Some(request) = known else { continue };
        let rulings = Attributions::load(&authority.lists, Some(id)).await?;
        let Some(ruling) = rulings.of(id, request.ruling()) else { continue };
        let event =
            if request.was_approved() == Some(true) { "approved" } else { "approval_denied" };
        let line = [("event", json!(event)), ("time", json!(Time(ruling.at)))];
        let names = [("operator", json!(ruling.by)), ("reason", json!(request.reason))];
        let [line, names] = [line, names]
            .map(|own| own.into_iter().map(|(name, value)| (name.into(), value)).collect());
        addenda.push(Shown {
            line,
            names: Some(names),
            explanation: Vec::new(),
            rules: Vec::new(),
        });
    }
    Ok(())
}

/// Only the store knows whether a task whose end is not on record still runs.
async fn follow_tasks(lookup: &Lookup<'_>, calls: &mut Sequels) {
    let is_open = |own: &Sequel<Shown>| {
        own.course.is_task && own.course.end.is_none_or(|end| end.0 == Outcome::Running)
    };
    let open = calls.iter_mut().filter(|(_, sequel)| is_open(sequel));
    let tasks = &lookup.core.authority.tasks;
    let follows = Vec::from_iter(open.map(|(id, sequel)| async move {
        match tasks.get(*id).await.ok().flatten().map(|task| task.ended()) {
            Some(Ended(_, Outcome::Running, _)) => sequel.course.is_running = true,
            ended => sequel.course.end = ended.map(|Ended(_, outcome, ms)| (outcome, ms)),
        }
    }));
    stream::iter(follows).buffer_unordered(TASKS_AT_ONCE).count().await;
}

fn finish(
    Row { mut shown, call, matched }: Row,
    calls: &Sequels,
    more: &Sequels,
    (folds, reveals): (bool, bool),
) -> serde_json::Result<Receipt> {
    let (none, id) = (Sequel::default(), shown.member::<Uuid>("id").unwrap_or_default());
    let sequel = call.map(|call| calls.get(&call).unwrap_or(&none));
    let (outcome, duration_ms) = sequel.map(|sequel| outcome(&shown, sequel)).unzip();
    if let Some(sequel) = sequel.filter(|_| folds) {
        shown.line.extend(sequel.course.is_task.then(|| ("task".into(), json!(call))));
        add_items(&mut shown, &sequel.addenda);
    }
    for [member, event, by, at] in RULINGS {
        let Some(request) = shown.member::<Uuid>(member) else { continue };
        let ruling = more.get(&request).and_then(|sequel| ruling(&sequel.addenda, event));
        let name = |name| ruling.and_then(|own| own.names.as_ref()?.get(name).cloned());
        let unknown = || json!("[unknown: its receipt is at a missing replica, erased or removed]");
        let told = [
            (by, Some(name("operator").unwrap_or_else(unknown))),
            (at, ruling.and_then(|own| own.member("time"))),
            ("reason", name("reason")),
        ];
        let told = told.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        if let Some(names) = &mut shown.names {
            names.extend(told);
        }
    }
    Ok(Receipt {
        would_be: shown.line.shift_remove("would_be").map(serde_json::from_value).transpose()?,
        line: shown.line,
        matched,
        outcome,
        duration_ms: duration_ms.flatten(),
        repeats: more
            .get(&id)
            .map(|own| own.course.repeats.saturating_sub(own.course.taken_back))
            .filter(|repeats| *repeats > 0),
        folded: sequel.map(|sequel| sequel.course.folded),
        revealed: reveals
            .then(|| shown.names.map(|names| serde_json::from_value(names.into())).transpose())
            .transpose()?,
    })
}

fn outcome(shown: &Shown, sequel: &Sequel<Shown>) -> (Outcome, Option<u64>) {
    match (verdict(shown), sequel.course.end) {
        (Some(Verdict::Pending), _) => (Outcome::Pending, None),
        (_, Some((Outcome::Succeeded | Outcome::Failed, ms)))
            if sequel.course.was_shown == Some(false) && sequel.course.is_task =>
        {
            (Outcome::Withheld, Some(ms))
        }
        (_, Some((outcome, ms))) if outcome != Outcome::Running => (outcome, Some(ms)),
        (Some(Verdict::Allow), _) if sequel.course.is_running => (Outcome::Running, None),
        (Some(Verdict::Allow), _) => (Outcome::Unknown, None),
        _ => (Outcome::Refused, None),
    }
}

/// An approval is recorded before it takes effect, and one that lost a race is then marked too late.
fn ruling<'a>(events: &'a [Shown], kind: &str) -> Option<&'a Shown> {
    let of_kind = |kind| {
        events.iter().filter(move |own| own.line.get("event").is_some_and(|own| own == kind))
    };
    let was_late = |own: &Shown| {
        of_kind("approval_too_late")
            .any(|late| late.line.get("operator") == own.line.get("operator"))
    };
    of_kind(kind).min_by_key(|own| (was_late(own), own.member::<String>("time")))
}

/// A list's row also tells of its items.
fn add_items(shown: &mut Shown, lists: &[Shown]) {
    let Some(first) = lists.first() else { return };
    let sum = |name| {
        lists.iter().filter_map(|own| own.line.get("list")?.get(name)?.as_u64()).sum::<u64>()
    };
    shown.line.insert("list".into(), json!({ "items": sum("items"), "denied": sum("denied") }));
    let is_items = |(name, _): &(String, Value)| name.ends_with("_items");
    let items = first.names.clone().unwrap_or_default().into_iter().filter(is_items);
    if let Some(names) = &mut shown.names {
        names.extend(items);
    }
}

fn verdict(shown: &Shown) -> Option<Verdict> {
    shown.member("verdict")
}
