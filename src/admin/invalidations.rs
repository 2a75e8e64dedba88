//! `/v1/invalidations`.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State, http::StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Answer, Body, Id, MANAGE, MAX_NAME, May, Problem, Route, Time, Words, check_name, names,
};
use crate::{
    clock,
    gateway::Core,
    lease::{About, Happening, Impact, Resource, Signal, Subject},
};

/// How long an invalidation is on record, and with it a minimum revision.
const KEPT_FOR: Duration = Duration::from_secs(600);
const MINIMUM_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::post(
            "/v1/invalidations",
            invalidate,
            Words {
                id: "invalidateLeases",
                summary: "End leases",
                description: "Ends the matching leases before it answers, so that their work is \
                    decided again. Call this when permissions change. Nobody is logged out.",
            },
        )
        .fails(
            StatusCode::FORBIDDEN,
            "Your credential is limited to one tenant, and you named another tenant, a `resource` \
             or a `min_revision`.",
        ),
    ]
}

/// Which leases to end. Give at least one of `issuer`, `principal`, `tenant` and `resource`. A lease
/// ends if it matches all that you give.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("minProperties" = 1))]
struct Invalidation {
    /// An issuer's URL, or `leasegate` for keys.
    #[schemars(length(min = 1, max = MAX_NAME))]
    issuer: Option<String>,
    /// A user or a service.
    #[schemars(length(min = 1, max = MAX_NAME))]
    principal: Option<String>,
    /// A tenant.
    #[schemars(length(min = 1, max = MAX_NAME))]
    tenant: Option<String>,
    /// `CLASS:ID`, such as `document:plan`, or `CLASS` for every resource of the class.
    resource: Option<String>,
    /// For one day, the gateway ignores an AuthZEN engine's answers that come from an earlier
    /// revision of the engine's data. This needs `revision` under `[policy.authzen]`.
    min_revision: Option<u64>,
    /// Whether to take a name with white space at an end or an invisible character as typed.
    exact: Option<bool>,
}

/// The leases have ended.
#[derive(Serialize, JsonSchema)]
struct Invalidated {
    /// The invalidation's id.
    id: Id,
    /// When the leases ended.
    created_at: Time,
    /// One warning for each name that the gateway has not seen in a credential, and that may be
    /// misspelled.
    warnings: Vec<String>,
}

async fn invalidate(
    operator: May<MANAGE>,
    State(core): State<Arc<Core>>,
    Body(Invalidation { issuer, principal, tenant, resource, min_revision, exact }): Body<
        Invalidation,
    >,
) -> Answer<Invalidated> {
    let mut subject = Subject { issuer, principal, tenant, ..Subject::default() };
    if subject.names().next().is_none() && resource.is_none() {
        return Err(Problem::bad(
            "give at least one of `resource`, `principal`, `tenant` and `issuer`",
        ));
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
    let exact = exact.unwrap_or_default();
    names::check_typed(&core, &operator, &subject, exact).await?;
    let id = resource.as_deref().and_then(|text| Some(text.split_once(':')?.1));
    names::check_plain("resource's id", id, exact)?;
    let resource = resource.map(|text| known_resource(&core, &text)).transpose()?;
    let warnings = names::misspellings(&core, &operator, &subject).await;
    let (id, at) = (clock::new_id(), clock::now());
    let until =
        Some(clock::after(if min_revision.is_some() { MINIMUM_KEPT_FOR } else { KEPT_FOR }));
    let about = About { subject, members: Vec::new() };
    let signal = Signal { id, impact: Impact::Recheck, about, at, until, resource, min_revision };
    core.enforcer.signals.apply(signal, Happening::Invalidated).await?;
    Ok(Json(Invalidated { id: Id(id), created_at: Time(at), warnings }))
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
