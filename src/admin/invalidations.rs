//! `/v1/invalidations`.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;

use super::{Answer, MANAGE, May, Problem, check_name};
use crate::{
    clock,
    gateway::Core,
    lease::{About, Happening, Impact, Resource, Signal, Subject},
};

/// How long an invalidation is on record, and with it a minimum revision.
const KEPT_FOR: Duration = Duration::from_secs(600);
const MINIMUM_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Invalidation {
    issuer: Option<String>,
    principal: Option<String>,
    tenant: Option<String>,
    /// `CLASS:ID`, as in a policy, or `CLASS` for all of it.
    resource: Option<String>,
    min_revision: Option<u64>,
}

pub(super) async fn invalidate(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    body: Bytes,
) -> Answer {
    let Invalidation { issuer, principal, tenant, resource, min_revision } =
        serde_json::from_slice(&body)?;
    let mut subject = Subject { issuer, principal, tenant, ..Subject::default() };
    if subject.names().next().is_none() && resource.is_none() {
        return Err(Problem::bad("give at least one of resource, principal, tenant and issuer"));
    }
    subject.names().try_for_each(|(field, name)| check_name(field.as_str(), name))?;
    operator.confine(&mut subject.tenant)?;
    if resource.is_some() || min_revision.is_some() {
        operator.need_all_tenants()?;
    }
    let reports_revision = core.settings.policy.authzen.iter().any(|e| e.revision.is_some());
    if min_revision.is_some() && !reports_revision {
        return Err(Problem::bad("a minimum revision needs `revision` under [policy.authzen]"));
    }
    let resource = resource.map(|text| known_resource(&core, &text)).transpose()?;
    let warnings = super::revocations::misspellings(&core, &operator, &subject).await;
    let (id, at) = (clock::new_id(), clock::now());
    let until =
        Some(clock::after(if min_revision.is_some() { MINIMUM_KEPT_FOR } else { KEPT_FOR }));
    let about = About { subject, members: Vec::new() };
    let signal = Signal { id, impact: Impact::Recheck, about, at, until, resource, min_revision };
    core.enforcer.signals.apply(signal, Happening::Invalidated).await?;
    Ok(Json(json!({ "id": id, "created_at": clock::rfc3339(at), "warnings": warnings })))
}

/// A class that no question can have would be invalidated in vain.
fn known_resource(core: &Core, text: &str) -> Result<Resource, Problem> {
    let (class, id) = text.split_once(':').map_or((text, None), |(class, id)| (class, Some(id)));
    let rules = core.settings.upstreams.values().flat_map(|upstream| upstream.rules());
    let named = rules.flat_map(|(_, rule)| &rule.resources).map(|resource| &*resource.class);
    let own = [Resource::TOOL, Resource::UPSTREAM, Resource::PROMPT, Resource::URI];
    let classes: std::collections::BTreeSet<_> = named.chain(own).collect();
    if classes.contains(class) {
        Ok(Resource::new(class, id.map(str::to_owned)))
    } else {
        Err(Problem::bad(format!(
            "write the resource as CLASS:ID or CLASS, with one of the classes {}",
            Vec::from_iter(classes).join(", ")
        )))
    }
}
