//! The parameters of a search, and the filter that they make.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    admin::{
        Id, Operator, Problem, names,
        paging::{self, MAX_LENGTH},
    },
    clock,
    gateway::Core,
    lease::{Field, Happening, Outcome, Subject, Verdict},
    receipts::{Filter, Search, operator_digest, resource_digest},
};

const PAGE_LENGTH: usize = 100;

/// Its serialized form is what the receipt of a search records.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Parameters {
    /// Only the receipts of this user or service.
    principal: Option<String>,
    /// Only the receipts of this tenant.
    pub(super) tenant: Option<String>,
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
    /// Only decisions on this MCP method, such as `tools/call`.
    method: Option<String>,
    /// Only calls of this tool.
    tool: Option<String>,
    /// Only the receipts of the task, call, approval or revocation with this id.
    task: Option<Id>,
    /// Only decisions with this verdict.
    verdict: Option<Verdict>,
    /// Only the calls that ended this way.
    pub(super) outcome: Option<Outcome>,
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
    pub(super) reveal: bool,
    /// Takes each name as typed, even with white space at an end or an invisible character.
    #[serde(default, skip_serializing)]
    exact: bool,
    /// What a row stands for. The default is `receipts`.
    #[serde(default, skip_serializing)]
    rows: Rows,
    /// Which receipts come first. The default is `oldest`.
    #[serde(default, skip_serializing)]
    order: Order,
    /// The most receipts in one page.
    #[serde(skip_serializing)]
    #[schemars(range(min = 1, max = MAX_LENGTH), extend("default" = PAGE_LENGTH))]
    limit: Option<usize>,
    /// The `next` of the previous page.
    #[serde(skip_serializing)]
    pub(super) after: Option<String>,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Decision,
    Event,
}

#[derive(Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Rows {
    /// Each receipt is a row.
    #[default]
    Receipts,
    /// A call is one row, if any of its decisions matches. Each event is a row too.
    Calls,
}

#[derive(Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Order {
    #[default]
    Oldest,
    Newest,
}

/// The filters that a search and a count of usage share.
pub(in crate::admin) struct Common<'a> {
    pub(in crate::admin) principal: &'a Option<String>,
    pub(in crate::admin) tenant: &'a Option<String>,
    pub(in crate::admin) agent: &'a Option<String>,
    pub(in crate::admin) resource: &'a Option<String>,
    pub(in crate::admin) upstream: &'a Option<String>,
    pub(in crate::admin) tool: &'a Option<String>,
    pub(in crate::admin) since: &'a Option<String>,
    pub(in crate::admin) until: &'a Option<String>,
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

impl Parameters {
    pub(super) fn names_anyone(&self) -> bool {
        self.common().names_anyone() || self.session.is_some() || self.operator.is_some()
    }

    pub(super) async fn search(&self, core: &Core, operator: &Operator) -> Result<Search, Problem> {
        for (what, name) in
            [("session", &self.session), ("operator", &self.operator), ("method", &self.method)]
        {
            names::check_plain(what, name.as_deref(), self.exact)?;
        }
        self.common().check(core, operator, self.exact).await?;
        // Nothing found would read as nothing happened.
        let known =
            json!({ "event": self.event, "cause": "owner", "with": "result", "impact": "end" });
        if let (Some(_), Err(error)) = (&self.event, Happening::deserialize(known)) {
            return Err(Problem::bad(format!("`event`: {error}")));
        }
        let (secret, kind) =
            (&core.authority.secret, self.kind.or(self.outcome.and(Some(Kind::Decision))));
        let filter = Filter {
            session: hash(Field::Session, &self.session, core),
            operator: self.operator.as_ref().map(|name| operator_digest(name, secret).to_string()),
            method: self.method.clone(),
            event: self.event.clone(),
            kind: kind.and_then(|kind| json!(kind).as_str().map(Into::into)),
            verdict: self.verdict,
            about: self.task.map(|Id(id)| id),
            would_refuse: self.would_refuse,
            ..self.common().filter(core)?
        };
        let (newest_first, folds) = (self.order == Order::Newest, self.rows == Rows::Calls);
        Ok(Search { filter, newest_first, folds, limit: paging::length(self.limit, PAGE_LENGTH)? })
    }

    fn common(&self) -> Common<'_> {
        let Self { principal, tenant, agent, resource, upstream, tool, since, until, .. } = self;
        Common { principal, tenant, agent, resource, upstream, tool, since, until }
    }
}

impl Common<'_> {
    /// A tenant's name is no secret from an operator who may see the tenant.
    pub(in crate::admin) fn names_anyone(&self) -> bool {
        self.principal.is_some() || self.agent.is_some() || self.resource.is_some()
    }

    /// A name that only looks right would find nothing, which reads as nothing happened.
    pub(in crate::admin) async fn check(
        &self,
        core: &Core,
        operator: &Operator,
        exact: bool,
    ) -> Result<(), Problem> {
        for (what, name) in
            [("resource", self.resource), ("upstream", self.upstream), ("tool", self.tool)]
        {
            names::check_plain(what, name.as_deref(), exact)?;
        }
        let [principal, tenant, agent] =
            [self.principal, self.tenant, self.agent].map(Clone::clone);
        names::check_typed(
            core,
            operator,
            &Subject { principal, tenant, agent, ..Subject::default() },
            exact,
        )
        .await
    }

    pub(in crate::admin) fn filter(&self, core: &Core) -> Result<Filter, Problem> {
        let resource = self.resource.as_ref().map(|text| {
            let (class, id) =
                text.split_once(':').map_or((&**text, None), |(class, id)| (class, Some(id)));
            resource_digest(class, id, &core.authority.secret).to_string()
        });
        let remedy = || {
            Problem::bad("`since` and `until` must be RFC 3339 times, such as 2026-03-03T00:00:00Z")
        };
        let time = |text: &Option<String>| {
            text.as_deref().map(|text| clock::parse(text).ok_or_else(remedy)).transpose()
        };
        let (since, until) = (time(self.since)?, time(self.until)?);
        if since.zip(until).is_some_and(|(since, until)| since >= until) {
            return Err(Problem::bad("`since` must be earlier than `until`"));
        }
        Ok(Filter {
            principal: hash(Field::Principal, self.principal, core),
            tenant: hash(Field::Tenant, self.tenant, core),
            agent: hash(Field::Agent, self.agent, core),
            upstream: self.upstream.clone(),
            tool: self.tool.clone(),
            resource,
            since,
            until,
            ..Filter::default()
        })
    }
}

pub(super) fn hash(field: Field, name: &Option<String>, core: &Core) -> Option<String> {
    name.as_ref().map(|name| field.digest(name, &core.authority.secret).to_string())
}
