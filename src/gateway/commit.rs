//! `POST /permits/commit`: a worker asks whether it may write now.

use http::{Method, Response, StatusCode, header, request::Parts};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;

use super::{
    Core,
    arguments::{self, targets},
    bearer,
    fault::Fault,
    outlet::Body,
    stack::document,
};
use crate::{
    lease::{Effect, Late, Refusal, Resource, Verdict, Worker, WorkerAction},
    upstream::Permit,
};

pub(super) const PATH: &str = "/permits/commit";

const MAX_BODY_BYTES: usize = 128 << 10;
const MALFORMED: Fault = Fault::Http(
    StatusCode::BAD_REQUEST,
    r#"send {"action": "write"}, with "read" or "publish" for "write", and perhaps "resource": "CLASS:ID""#,
);
const DENIED: Refusal = Refusal { verdict: Verdict::Deny, receipt: None };
const UNDECIDED: Refusal = Refusal { verdict: Verdict::Retry, receipt: None };

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Commit {
    action: Effect,
    resource: Option<Named>,
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum Named {
    Text(String),
    Table {
        #[serde(alias = "type")]
        class: String,
        id: Option<String>,
    },
}

pub(super) async fn serve(
    core: &Core,
    head: &Parts,
    body: &mut Incoming,
) -> Result<Response<Body>, Fault> {
    if head.method != Method::POST {
        return Err(Fault::MethodNotAllowed("POST"));
    }
    let token = head.headers.get(header::AUTHORIZATION).and_then(|h| bearer(h.to_str().ok()?));
    let Some(permit) = token.and_then(|token| core.vault.read_permit(token)) else {
        let error = "send the call's permit as `Authorization: Bearer …`";
        return Ok(document(
            StatusCode::FORBIDDEN,
            &json!({ "verdict": Verdict::Deny, "error": error }),
        ));
    };
    let read =
        timeout(core.settings.limits.body_time, Limited::new(body, MAX_BODY_BYTES).collect());
    let text = read.await.ok().and_then(Result::ok).ok_or(MALFORMED)?.to_bytes();
    let commit = serde_json::from_slice(&text).or(Err(MALFORMED))?;
    Ok(match decide(core, &permit, commit).await {
        Ok(answer) => document(StatusCode::OK, &answer),
        Err(Refusal { verdict, receipt }) => {
            let verdict = if verdict == Verdict::Pending { Verdict::Deny } else { verdict };
            let status = if verdict == Verdict::Retry {
                StatusCode::SERVICE_UNAVAILABLE
            } else {
                StatusCode::FORBIDDEN
            };
            document(status, &json!({ "verdict": verdict, "receipt": receipt }))
        }
    })
}

async fn decide(
    core: &Core,
    permit: &Permit,
    commit: Commit,
) -> Result<serde_json::Value, Refusal> {
    let (worker, action) = (core.worker(permit, Late::Commit).await?, commit.action);
    let (form, resources) = match commit.resource {
        Some(named) => resolve(core, &worker, named).await.ok_or(DENIED)?,
        None => (None, Vec::new()),
    };
    let reads = action == Effect::Read && !resources.is_empty();
    let work_action = || WorkerAction::Commit { action, resources: resources.clone() };
    let mut act = worker.decide(&core.authority, work_action()).await?;
    if reads {
        let joined = core
            .authority
            .permits
            .join_parents(worker.id, std::slice::from_ref(&act.question.access))
            .await;
        joined.or(Err(UNDECIDED))?.then_some(()).ok_or(DENIED)?;
        // That took time.
        if !core.authority.still_holds(&act.execution, &act.permitted.proof) {
            act = worker.decide(&core.authority, work_action()).await?;
        }
    }
    let mut answer =
        json!({ "verdict": Verdict::Allow, "fencing_number": act.permitted.fencing_number });
    answer
        .as_object_mut()
        .into_iter()
        .for_each(|own| own.extend(form.clone().map(|id| ("id".into(), id.into()))));
    Ok(answer)
}

/// Reads the id as the tool's table reads one of its class. Returns its resolved form, if it has one.
async fn resolve(
    core: &Core,
    worker: &Worker,
    named: Named,
) -> Option<(Option<String>, Vec<Resource>)> {
    let (class, id) = match named {
        Named::Table { class, id } => (class, id),
        Named::Text(text) => match text.split_once(':') {
            Some((class, id)) => (class.into(), Some(id.into())),
            None => (text, None),
        },
    };
    let (caller, access) = (&worker.question.caller.identity, &worker.question.access);
    let (upstream, tool) = (core.upstreams.get(&access.upstream)?, access.tool()?);
    let tables = upstream
        .settings
        .tools
        .table(tool)
        .into_iter()
        .chain(upstream.settings.methods.table(tool));
    let rule = tables.flat_map(|table| &table.1.resources).find(|rule| rule.class == class);
    let (rule, id) = match (rule, id) {
        (Some(rule), Some(id)) if rule.resolve.is_some() => (rule, id),
        (Some(rule), Some(id)) => return Some((None, vec![arguments::resource(rule, id)])),
        (_, id) => return Some((None, vec![Resource::new(&class, id)])),
    };
    let has_engine = core.settings.policy.authzen.is_some();
    let site = (&**upstream, &*upstream.destination(caller)?, caller);
    let resolved = targets::resolve(has_engine, rule, site, Some(vec![id])).await.ok()?.pop()?;
    let aliases = targets::aliases(rule, &resolved, &core.authority.named_paths());
    let ids = resolved.also.into_iter().chain([resolved.form.clone()]);
    Some((
        Some(resolved.form),
        ids.map(|id| arguments::resource(rule, id)).chain(aliases).collect(),
    ))
}
