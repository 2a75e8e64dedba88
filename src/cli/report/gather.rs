//! Asking the admin API for all that a report holds. Rows go to the spreadsheets as they come.

use std::{
    collections::{BTreeSet, HashSet},
    path::Path,
};

use serde_json::{Map, Value, json};

use super::{
    findings::{Findings, number, text},
    sheets::{CALLS, EVENTS, Sheet, USAGE},
};
use crate::{
    cli::{
        operator::{Api, query},
        period::{Bounds, Period},
        terminal::{advance_to, items, progress_bar, spinner},
    },
    client::BoxError,
    clock::{self, UnixMs},
    lease::Identity,
};

const PAGE_LENGTH: usize = 1000;
/// An issuer of many tenants has a name for each, and one tenant has few.
const MAX_ISSUERS: usize = 1000;
/// These name no tenant, and yet concern each.
const CHANGES: [&str; 4] = ["policy_changed", "policy_refused", "config_changed", "config_refused"];
const REVOCATIONS: [&str; 3] = ["revoked", "cut_off", "lifted"];

/// What a report is about, and who makes it.
pub(super) struct Scope {
    pub(super) since: Option<UnixMs>,
    /// It is never later than `made_at`, so that every question is about the same receipts.
    pub(super) until: UnixMs,
    /// The period that was asked for has not ended.
    pub(super) is_open: bool,
    pub(super) tenant: Option<String>,
    /// The operator is limited to the tenant.
    pub(super) is_confined: bool,
    pub(super) operator: String,
    pub(super) made_at: UnixMs,
}

pub(super) struct Report {
    pub(super) scope: Scope,
    pub(super) by_person: Vec<Value>,
    pub(super) by_tool: Vec<Value>,
    pub(super) by_day: Vec<Value>,
    pub(super) findings: Findings,
    pub(super) coverage: Coverage,
    pub(super) call_rows: u64,
    pub(super) event_rows: u64,
}

/// What the answers have said of their own limits.
#[derive(Default)]
pub(super) struct Coverage {
    pub(super) searched: BTreeSet<String>,
    /// A replica is here if any one answer lacked it.
    pub(super) missing: BTreeSet<String>,
    /// Retention has removed receipts from before this time.
    pub(super) complete_since: Option<UnixMs>,
    /// The time of the oldest receipt of any replica.
    pub(super) oldest: Option<UnixMs>,
    /// Some count of usage has more groups than the admin API lists.
    pub(super) has_too_many_groups: bool,
    /// The revocations that name a login alone, which may or may not be one of the tenant's.
    pub(super) unplaced_revocations: u64,
}

impl Scope {
    pub(super) async fn new(
        api: &Api,
        period: Period,
        tenant: Option<String>,
    ) -> Result<Self, BoxError> {
        let (me, made_at) = (api.get("/v1/me").await?, clock::now());
        if !items(&me, "/rights").contains(&json!("audit")) {
            return Err("a report names people, so only an auditor or an admin may make one".into());
        }
        let Bounds { since, until } = period.into();
        let [since, asked_until] = [since, until].map(|time| clock::parse(&time?));
        let until = asked_until.map_or(made_at, |until| until.min(made_at));
        if since.is_some_and(|since| since >= until) {
            return Err("the period must begin before it ends, and in the past".into());
        }
        let own = me.get("tenant").and_then(Value::as_str).map(String::from);
        Ok(Self {
            since,
            until,
            is_open: asked_until.is_some_and(|until| until > made_at),
            is_confined: own.is_some(),
            tenant: tenant.or(own),
            operator: text(&me, "/name").into(),
            made_at,
        })
    }

    /// The members of `more` are laid over the period and the tenant.
    fn filter(&self, more: Value) -> Value {
        let (since, until) = (self.since.map(clock::rfc3339), clock::rfc3339(self.until));
        let own =
            [("since", json!(since)), ("until", json!(until)), ("tenant", json!(self.tenant))];
        let own = own.into_iter().map(|(name, value)| (name.to_owned(), value));
        Map::from_iter(own.chain(more.as_object().cloned().unwrap_or_default())).into()
    }
}

impl Report {
    pub(super) async fn gather(api: &Api, scope: Scope, folder: &Path) -> Result<Self, BoxError> {
        let (mut coverage, mut findings) = (Coverage::default(), Findings::default());
        let mut sheet = Sheet::create(&folder.join("usage.csv"), USAGE)?;
        let counting = spinner("Counting the calls");
        let mut usage = async |by: &str| {
            let filter = scope.filter(json!({ "by": by }));
            let answer = api.get(&format!("/v1/usage?{}", query(&filter))).await?;
            coverage.note(&answer);
            let mut rows = items(&answer, "/usage").to_vec();
            coverage.has_too_many_groups |= number(&answer, "/total") > rows.len() as u64
                || rows.iter().any(|row| row.get("is_rest").is_some());
            for row in rows.iter_mut().filter_map(Value::as_object_mut) {
                row.insert("by".into(), by.into());
            }
            rows.iter().try_for_each(|row| sheet.add(row))?;
            Ok::<_, BoxError>(rows)
        };
        let (by_person, by_agent) = (usage("principal").await?, usage("agent").await?);
        let (by_tool, by_day) = (usage("tool").await?, usage("day").await?);
        usage("upstream").await?;
        usage("tenant").await?;
        sheet.finish()?;
        drop(counting);

        let mut calls = Sheet::create(&folder.join("calls.csv"), CALLS)?;
        let mut events = Sheet::create(&folder.join("events.csv"), EVENTS)?;
        let mut add = |row: &Value| {
            findings.add(row);
            if row.get("event").is_some() { events.add(row) } else { calls.add(row) }
        };
        let mut callers = Callers::of(&by_person, &by_agent);
        let own = |row: &Value| {
            callers.note_issuer(row);
            add(row)
        };
        each_row(api, &scope.filter(json!({ "rows": "calls" })), &mut coverage, own).await?;
        if scope.tenant.is_some() && !scope.is_confined {
            let filter = scope.filter(json!({ "tenant": null, "type": "event" }));
            let shared = |row: &Value| callers.share_of(row).map_or(Ok(()), |row| add(&row));
            each_row(api, &filter, &mut coverage, shared).await?;
            coverage.unplaced_revocations = callers.unplaced_revocations;
        }
        let (call_rows, event_rows) = (calls.finish()?, events.finish()?);
        Ok(Self { scope, by_person, by_tool, by_day, findings, coverage, call_rows, event_rows })
    }
}

impl Coverage {
    fn note(&mut self, answer: &Value) {
        let names = |at| items(answer, at).iter().filter_map(Value::as_str).map(String::from);
        self.searched.extend(names("/replicas/searched"));
        self.missing.extend(names("/replicas/missing"));
        let time = |at| clock::parse(text(answer, at));
        self.complete_since = self.complete_since.max(time("/complete_since"));
        self.oldest = self.oldest.max(time("/oldest"));
    }
}

/// The names of those who called in the period.
struct Callers<'a> {
    principals: HashSet<&'a str>,
    agents: HashSet<&'a str>,
    issuers: HashSet<String>,
    unplaced_revocations: u64,
}

impl<'a> Callers<'a> {
    fn of(by_person: &'a [Value], by_agent: &'a [Value]) -> Self {
        Self {
            principals: by_person.iter().map(|row| text(row, "/principal")).collect(),
            agents: by_agent.iter().map(|row| text(row, "/agent")).collect(),
            issuers: HashSet::new(),
            unplaced_revocations: 0,
        }
    }

    fn note_issuer(&mut self, row: &Value) {
        let issuer = text(row, "/revealed/issuer");
        if self.issuers.len() < MAX_ISSUERS && !self.issuers.contains(issuer) {
            self.issuers.insert(issuer.into());
        }
    }

    /// Returns an event of the whole gateway as their tenant may see it, if it concerns them. Rules,
    /// settings and counts may be about any tenant, so they are left out.
    fn share_of(&mut self, row: &Value) -> Option<Value> {
        let event = text(row, "/event");
        if !(CHANGES.contains(&event) || (REVOCATIONS.contains(&event) && self.are_hit_by(row))) {
            return None;
        }
        let mut row = row.clone();
        if let Some(Value::Object(details)) = row.pointer_mut("/revealed/details") {
            let harmless = ["from", "to", "first", "via", "at", "milliseconds", "stopped"];
            details.retain(|name, _| harmless.contains(&name.as_str()));
        }
        Some(row)
    }

    fn are_hit_by(&mut self, revocation: &Value) -> bool {
        let name = |field| revocation.pointer(&format!("/revealed/{field}"))?.as_str();
        let has = |field| revocation.pointer(&format!("/subjects/{field}")).is_some();
        // A key's events have all its names, so one without a tenant is no tenant's.
        let is_key =
            has("session") && has("principal") && name("issuer") == Some(Identity::KEY_ISSUER);
        let fit = [
            name("principal").map(|own| self.principals.contains(own)),
            name("agent").map(|own| self.agents.contains(own)),
            name("issuer").map(|own| self.issuers.contains(own)),
        ];
        if has("tenant") || is_key || fit.contains(&Some(false)) {
            return false;
        }
        let is_placed = fit.contains(&Some(true)) && (has("principal") || !has("session"));
        self.unplaced_revocations +=
            u64::from(!is_placed && text(revocation, "/event") == "revoked");
        is_placed
    }
}

async fn each_row(
    api: &Api,
    filter: &Value,
    coverage: &mut Coverage,
    mut take: impl FnMut(&Value) -> Result<(), BoxError>,
) -> Result<(), BoxError> {
    let (bar, mut filter) = (progress_bar(), filter.as_object().cloned().unwrap_or_default());
    filter.extend([("reveal".into(), json!(true)), ("limit".into(), json!(PAGE_LENGTH))]);
    api.pages("/v1/receipts", &filter.into(), |page| {
        coverage.note(page);
        items(page, "/receipts").iter().try_for_each(&mut take)?;
        advance_to(&bar, page);
        Ok(true)
    })
    .await
}
