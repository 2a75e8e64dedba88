//! `/v1/quarantine`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
};
use bytes::Bytes;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{APPROVE, Answer, May, Operator, Problem, Reason, VIEW, paging};
use crate::{
    clock::rfc3339,
    content::Search,
    gateway::Core,
    lease::{Event, Happening},
    results::{Held, Kept},
};

type Id = Result<Path<Uuid>, PathRejection>;

pub(super) async fn list(
    operator: May<VIEW>,
    page: paging::Asked,
    State(core): State<Arc<Core>>,
) -> Answer {
    let mut all = core.authority.lists.all::<Held>().await?;
    all.retain(|held| operator.sees(held.caller.tenant.as_ref()));
    page?.0.page("quarantine", all.iter().map(describe))
}

/// The look is on record before it is given. Secrets are taken out.
pub(super) async fn show(operator: May<APPROVE>, State(core): State<Arc<Core>>, id: Id) -> Answer {
    let held = find(&core, &operator, id).await?;
    let kept = core.enforcer.results.get(held.execution).await?.ok_or_else(unknown)?;
    let answer = Kept::answer(kept.outcome(), held.execution, core.settings.limits.nesting)
        .map_err(Problem::bad)?;
    let content = answer.result().or(answer.root().get("error")).ok_or_else(unknown)?;
    let found = core.screens.scanner.scan(
        content,
        Search { author: Some(&held.upstream), ..Search::SECRETS },
        |_, _| false,
    );
    core.authority.record(held.event(Happening::QuarantineRead)).await?;
    let mut shown = describe(&held);
    if let Some(shown) = shown.as_object_mut() {
        shown.insert("redacted".into(), found.has_secret.into());
        shown
            .insert("content".into(), json!((!found.in_name).then(|| found.edits.render(content))));
    }
    Ok(Json(shown))
}

pub(super) async fn discard(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    id: Id,
) -> Answer {
    let held = find(&core, &operator, id).await?;
    core.authority.record(held.event(Happening::QuarantineDiscarded)).await?;
    core.enforcer.quarantine.discard(&held).await?;
    Ok(Json(describe(&held)))
}

pub(super) async fn declassify(
    operator: May<APPROVE>,
    State(core): State<Arc<Core>>,
    id: Id,
    body: Bytes,
) -> Answer {
    let reason = serde_json::from_slice::<Reason>(&body)?.checked()?;
    let held = find(&core, &operator, id).await?;
    operator.need_other_than(&held.caller)?;
    core.authority
        .record(Event { reason: Some(reason.clone()), ..held.event(Happening::Declassified) })
        .await?;
    Ok(Json(describe(
        &core.enforcer.quarantine.declassify(held.id, &reason).await?.ok_or_else(unknown)?,
    )))
}

async fn find(core: &Core, operator: &Operator, id: Id) -> Result<Held, Problem> {
    core.enforcer
        .quarantine
        .get(id?.0)
        .await?
        .filter(|held| operator.sees(held.caller.tenant.as_ref()))
        .ok_or_else(unknown)
}

fn unknown() -> Problem {
    Problem::not_found("nothing in quarantine has this id, or it has expired")
}

fn describe(held: &Held) -> Value {
    json!({
        "id": held.id,
        "execution": held.execution,
        "task": held.is_task.then_some(held.execution),
        "upstream": held.upstream,
        "tool": held.tool,
        "issuer": held.caller.issuer,
        "principal": held.caller.principal,
        "tenant": held.caller.tenant,
        "agent": held.caller.agent,
        "receipt": held.receipt,
        "bytes": held.bytes,
        "created_at": rfc3339(held.created_at),
        "expires_at": rfc3339(held.expires_at),
        "declassified": held.declassified.as_ref().map(|(reason, _)| reason),
    })
}
