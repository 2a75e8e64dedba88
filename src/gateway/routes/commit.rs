//! `POST /permits/commit`: a worker asks whether it may write now.

use http::{Method, Response, StatusCode, request::Parts};
use serde::Deserialize;
use serde_json::json;

use crate::{
    gateway::{
        auth::{bearer::first_token, worker},
        core::Core,
        fault::Fault,
        instance::Gateway,
        request::{arguments, body::RequestBody, targets},
        response::{Body, document},
    },
    lease::{Effect, Late, Refusal, Resource, Verdict, Worker, WorkerAction},
    upstream::Permit,
};

pub(super) const PATH: &str = "/permits/commit";

const MAX_BODY_BYTES: usize = 128 << 10;
const MALFORMED: Fault = Fault::Http(
    StatusCode::BAD_REQUEST,
    r#"send a JSON object with "action" ("read", "write" or "publish") and optionally "resource" ("CLASS:ID")"#,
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
    Table { class: String, id: Option<String> },
}

pub(super) async fn serve(
    gateway: &Gateway,
    head: &Parts,
    mut body: RequestBody,
) -> Result<Response<Body>, Fault> {
    let core = &gateway.core;
    if head.method != Method::POST {
        return Err(Fault::MethodNotAllowed("POST"));
    }
    let Some(permit) = first_token(&head.headers).and_then(|text| core.vault.read_permit(text))
    else {
        let error = "send the call's permit as `Authorization: Bearer …`";
        let answer = json!({ "verdict": Verdict::Deny, "error": error });
        return Ok(document(StatusCode::FORBIDDEN, &answer));
    };
    let text =
        body.read(MAX_BODY_BYTES, core.settings.limits.body_time).await.or(Err(MALFORMED))?;
    let commit = serde_json::from_slice(&text).or(Err(MALFORMED))?;
    Ok(match decide(gateway, &permit, commit).await {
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
    gateway: &Gateway,
    permit: &Permit,
    Commit { action, resource }: Commit,
) -> Result<serde_json::Value, Refusal> {
    let authority = &gateway.core.authority;
    let worker = worker::find(gateway, permit, Late::Commit).await?;
    let (form, resources) = match resource {
        Some(named) => resolve(&gateway.core, &worker, named).await.ok_or(DENIED)?,
        None => (None, Vec::new()),
    };
    let commit = || WorkerAction::Commit { action, resources: resources.clone() };
    let mut act = worker.decide(authority, commit()).await?;
    if action == Effect::Read && !resources.is_empty() {
        let read = std::slice::from_ref(&act.question.access);
        if !authority.permits.join_parents(worker.id, read).await.or(Err(UNDECIDED))? {
            return Err(DENIED);
        }
        // Recording the parent took time.
        if !authority.still_holds(&act.execution, &act.permitted.proof) {
            act = worker.decide(authority, commit()).await?;
        }
    }
    let number = act.permitted.fencing_number;
    Ok(match form {
        Some(id) => json!({ "verdict": Verdict::Allow, "fencing_number": number, "id": id }),
        None => json!({ "verdict": Verdict::Allow, "fencing_number": number }),
    })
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
    let settings = &upstream.settings;
    let tables = settings.tools.table(tool).into_iter().chain(settings.methods.table(tool));
    let rule = tables.flat_map(|table| &table.1.resources).find(|rule| rule.class == class);
    let (rule, id) = match (rule, id) {
        (Some(rule), Some(id)) if rule.resolve.is_some() => (rule, id),
        (Some(rule), Some(id)) => return Some((None, vec![arguments::resource(rule, id)])),
        (_, id) => return Some((None, vec![Resource::new(&class, id)])),
    };
    let has_engine = core.settings.policy.authzen.is_some();
    let site =
        (&**upstream, &*upstream.destination(caller)?, caller, worker.question.caller.holder);
    let resolved = targets::resolve(has_engine, rule, site, Some(vec![id])).await.ok()?.pop()?;
    let aliases = targets::aliases(rule, &resolved, &core.authority.named_paths());
    let ids = resolved.also.into_iter().chain([resolved.form.clone()]);
    let resources = ids.map(|id| arguments::resource(rule, id)).chain(aliases).collect();
    Some((Some(resolved.form), resources))
}
