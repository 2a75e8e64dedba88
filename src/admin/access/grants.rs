//! `GET /v1/access`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Json, extract::State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Holder,
    setting::{Setting, blocking},
};
use crate::{
    admin::{AUDIT, Answer, Id, May, Params, Problem, Shared, names, receipts::record_look},
    config::Settings,
    lease::{Happening, Resource, Subject},
    policy::Rule,
    review::{Action, Grant, Kind, People, Reviewer, Wanted, Whom},
};

const MAX_ROWS: usize = 100_000;
/// A page ends after this long, with whomever it has come to.
const PAGE_TIME: Duration = Duration::from_secs(10);
const MAX_TIME: Duration = Duration::from_secs(60);

/// Its serialized form is what the receipt records.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Parameters {
    /// Only this user's or service's access.
    principal: Option<String>,
    /// Only that of this tenant's people.
    tenant: Option<String>,
    /// Only that of this issuer's people. The issuer of keys is `leasegate`.
    issuer: Option<String>,
    /// Only that of this group's members, by their credentials or by the entities file.
    group: Option<String>,
    /// Only that of the key with this id.
    key: Option<Id>,
    /// Only at this upstream.
    upstream: Option<String>,
    /// Only to the tool, prompt or method of this name.
    tool: Option<String>,
    /// Only to this resource, written `CLASS:ID`. A path is resolved as in a call. `CLASS:` stands
    /// for any resource of the class, and `upstream:NAME` and `tool:NAME` are as the parameters.
    resource: Option<String>,
    /// Only this action. By default, each tool is listed with its own effect.
    action: Option<Action>,
    /// Which kind of thing to list. The default is `tool`, or `all` with a `resource`.
    kind: Option<Kinds>,
    /// With `principal`, a credential's rows that differ only in their tool are merged.
    by: Option<By>,
    /// Takes each name as typed, even with white space at an end or an invisible character.
    #[serde(default, skip_serializing)]
    exact: bool,
    /// A page ends with the credential that takes it to this many rows. The default is the maximum.
    #[serde(skip_serializing)]
    #[schemars(range(min = 1, max = MAX_ROWS))]
    limit: Option<usize>,
    /// The `next` of the previous page.
    #[serde(skip_serializing)]
    after: Option<String>,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum Kinds {
    Upstream,
    Tool,
    Method,
    Prompt,
    Resource,
    All,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum By {
    Tool,
    Principal,
}

/// A page of who may do what.
#[derive(Serialize, JsonSchema)]
pub(super) struct AccessPage {
    /// The rows, by tenant and principal.
    access: Vec<AccessRow>,
    /// The `after` for the next page, or null on the last page.
    next: Option<String>,
    /// The rules that the rows name, each under its key.
    rules: BTreeMap<Arc<str>, Rule>,
    /// The `resource` that was asked about, in each form in which policy sees it.
    resources: BTreeSet<String>,
    /// Sentences that say why someone or something has no rows.
    notes: Vec<String>,
    /// One sentence for each thing that the answer may lack.
    gaps: Vec<String>,
}

/// One thing that one credential may do.
#[derive(Serialize, JsonSchema)]
struct AccessRow {
    #[serde(flatten)]
    holder: Arc<Holder>,
    #[serde(flatten)]
    grant: Grant,
}

pub(super) async fn list(
    operator: May<AUDIT>,
    State(shared): State<Shared>,
    Params(mut asked): Params<Parameters>,
) -> Answer<AccessPage> {
    let core = (shared.live.core)();
    operator.confine(&mut asked.tenant)?;
    let (whom, wanted) = (asked.whom(), asked.wanted(&core.settings, operator.tenant.as_ref())?);
    let (principal, tenant) = (whom.principal.clone(), whom.tenant.clone());
    let subject = Subject { principal, tenant, issuer: whom.issuer.clone(), ..Subject::default() };
    names::check_typed(&core, &operator, &subject, asked.exact).await?;
    for (what, name) in
        [("group", &asked.group), ("tool", &asked.tool), ("resource", &asked.resource)]
    {
        names::check_plain(what, name.as_deref(), asked.exact)?;
    }
    if !(1..=MAX_ROWS).contains(asked.limit.get_or_insert(MAX_ROWS)) {
        return Err(Problem::bad(format!("`limit` must be from 1 to {MAX_ROWS}")));
    }
    let after = asked.after.as_deref().map(serde_json::from_str::<[String; 6]>).transpose();
    let after = after.map_err(|_| Problem::bad("`after` must be the `next` of an earlier page"))?;
    record_look(&shared, &operator, Happening::AccessReviewed, &asked).await?;

    let setting = Setting::of(&shared, &operator).await?;
    setting.check_upstream(wanted.upstream.as_ref(), operator.tenant.as_ref())?;
    let mut people = People::gather(&setting.core, &[&setting.policy], &whom).await?;
    if let Some(after) = after {
        people.all.drain(..people.all.partition_point(|person| person.position() <= after));
    }
    let mut page = blocking(move || page(&setting, people, &wanted, &asked)).await?;
    if operator.tenant.is_some() {
        let of_policy = page.rules.values_mut().filter(|rule| rule.line.is_some());
        of_policy.for_each(|rule| rule.text.clear());
    }
    Ok(Json(page))
}

fn page(
    setting: &Setting,
    people: People,
    wanted: &Wanted,
    asked: &Parameters,
) -> Result<AccessPage, Problem> {
    let (People { all, mut notes, mut gaps }, began) = (people, Instant::now());
    let (policy, servers) = ([&*setting.policy], (&setting.upstreams, &setting.catalogs));
    let mut reviewer = Reviewer::new(&policy, servers, wanted, all.len(), began + MAX_TIME);
    reviewer.merges = asked.by == Some(By::Principal);
    reviewer.has_engine = setting.core.settings.policy.authzen.is_some();
    let (mut access, mut next) = (Vec::new(), None);
    for (at, person) in all.iter().enumerate() {
        let (grants, holder) = (reviewer.grants(person)?, Arc::new(Holder::from(person)));
        access.extend(
            grants.iter().map(|own| AccessRow { holder: holder.clone(), grant: own.clone() }),
        );
        if at + 1 < all.len() && (Some(access.len()) >= asked.limit || began.elapsed() > PAGE_TIME)
        {
            next = Some(json!(person.position()).to_string());
            break;
        }
    }
    let is_whole = next.is_none() && asked.after.is_none();
    if is_whole && access.is_empty() && !all.is_empty() {
        notes.push(reviewer.why_none().into());
    }
    gaps.extend(reviewer.gaps());
    let resources = std::mem::take(&mut reviewer.resolved);
    Ok(AccessPage { access, next, rules: reviewer.into_rules(), resources, notes, gaps })
}

impl Parameters {
    fn whom(&self) -> Whom {
        let [principal, tenant, issuer, group] =
            [&self.principal, &self.tenant, &self.issuer, &self.group].map(Clone::clone);
        Whom { principal, tenant, issuer, group, key: self.key.map(|Id(id)| id) }
    }

    /// An operator of one `tenant` learns only the classes of its upstreams.
    fn wanted(&self, settings: &Settings, tenant: Option<&String>) -> Result<Wanted, Problem> {
        let (upstream, name, action) = (self.upstream.clone(), self.tool.clone(), self.action);
        let mut wanted = Wanted { upstream, name, action, kind: Some(Kind::Tool), resource: None };
        if let Some(text) = &self.resource {
            let rules = settings
                .upstreams
                .values()
                .filter(|own| own.may_serve(tenant))
                .flat_map(|own| own.rules());
            let classes = rules.flat_map(|(_, table)| &table.resources).map(|own| &*own.class);
            let classes = BTreeSet::from_iter(classes.chain([Resource::URI]));
            match text.split_once(':') {
                Some((class, id)) if classes.contains(class) => {
                    let id = (!id.is_empty()).then(|| id.into());
                    (wanted.resource, wanted.kind) = (Some(Resource::new(class, id)), None);
                }
                Some((Resource::UPSTREAM, name)) if self.upstream.is_none() => {
                    wanted.upstream = Some(name.into())
                }
                Some((Resource::TOOL, name)) if self.tool.is_none() => {
                    wanted.name = Some(name.into())
                }
                _ => {
                    return Err(Problem::bad(format!(
                        "write the resource as CLASS:ID, with a class that a tool's `resources` \
                         name ({}); or ask about a whole upstream, as upstream:NAME",
                        Vec::from_iter(classes).join(", ")
                    )));
                }
            }
        }
        wanted.kind = match self.kind {
            None => wanted.kind,
            Some(Kinds::Upstream) => Some(Kind::Upstream),
            Some(Kinds::Tool) => Some(Kind::Tool),
            Some(Kinds::Method) => Some(Kind::Method),
            Some(Kinds::Prompt) => Some(Kind::Prompt),
            Some(Kinds::Resource) => Some(Kind::Resource),
            Some(Kinds::All) => None,
        };
        Ok(wanted)
    }
}
