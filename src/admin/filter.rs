//! The query that the lists of callers' work share.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::form_urlencoded;
use uuid::Uuid;

use super::{
    Operator, Problem, names,
    paging::{MAX_LENGTH, Order, Paging},
};
use crate::{
    gateway::Core,
    lease::{Identity, Subject},
};

/// `T` has the parameters that only one list takes.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Filter<T> {
    #[serde(flatten)]
    pub(super) own: T,
    /// Only the items of this user or service.
    principal: Option<String>,
    /// Only the items of this tenant.
    tenant: Option<String>,
    /// Only the items of this agent.
    agent: Option<String>,
    /// Only the items of this upstream.
    upstream: Option<String>,
    /// Only the items of this tool.
    tool: Option<String>,
    /// Only the items that have this text in their id or in one of those names, in any case.
    search: Option<String>,
    /// Whether to take a name as typed, though it has white space at an end or an invisible character.
    exact: Option<bool>,
    /// Which items come first. The default is `oldest`.
    pub(super) order: Option<Order>,
    /// The most items in one page.
    #[schemars(range(min = 1, max = MAX_LENGTH))]
    pub(super) limit: Option<usize>,
    /// The `next` of the previous page.
    pub(super) after: Option<String>,
}

/// What a filter looks at.
pub(super) struct Names<'a> {
    pub(super) id: Uuid,
    pub(super) caller: &'a Identity,
    pub(super) upstream: &'a str,
    pub(super) tool: Option<&'a str>,
}

impl<T: Serialize> Filter<T> {
    /// Confines the filter to the operator's tenant, and checks its names.
    pub(super) async fn checked(
        mut self,
        core: &Core,
        operator: &Operator,
    ) -> Result<Self, Problem> {
        operator.confine(&mut self.tenant)?;
        // Another replica may not have seen a name that this one has accepted.
        let exact = self.exact.replace(true).unwrap_or_default();
        names::check_plain("upstream", self.upstream.as_deref(), exact)?;
        names::check_plain("tool", self.tool.as_deref(), exact)?;
        names::check_typed(core, operator, &self.subject(), exact).await?;
        self.search = self.search.map(|text| searchable(&text));
        Ok(self)
    }

    pub(super) fn subject(&self) -> Subject {
        let [principal, tenant, agent] =
            [&self.principal, &self.tenant, &self.agent].map(Clone::clone);
        Subject { principal, tenant, agent, ..Subject::default() }
    }

    /// `search` also looks at `more`.
    pub(super) fn admits(&self, item: Names<'_>, more: &[&str]) -> bool {
        let Names { id, caller, upstream, tool } = item;
        let pairs = [
            (&self.principal, Some(&*caller.principal)),
            (&self.tenant, caller.tenant.as_deref()),
            (&self.agent, caller.agent.as_deref()),
            (&self.upstream, Some(upstream)),
            (&self.tool, tool),
        ];
        let is_found = |search: &str| {
            let mut texts = pairs.iter().filter_map(|(_, own)| *own).chain(more.iter().copied());
            id.to_string().contains(search) || texts.any(|own| searchable(own).contains(search))
        };
        pairs.iter().all(|(wanted, own)| wanted.is_none() || wanted.as_deref() == *own)
            && self.search.as_deref().is_none_or(is_found)
    }

    pub(super) fn paging(&self) -> Paging {
        Paging { order: self.order, limit: self.limit, after: self.after.clone() }
    }

    /// The same request, for another replica.
    pub(super) fn path(&self, route: &str) -> String {
        let members = serde_json::to_value(self).unwrap_or_default();
        let given = members.as_object().into_iter().flatten().filter(|(_, own)| !own.is_null());
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(given.map(|(name, value)| (name, text(value))));
        format!("{route}?{}", query.finish())
    }
}

/// Returns `text` in the form in which searches compare it.
pub(super) fn searchable(text: &str) -> String {
    names::visible(text).to_lowercase()
}
