//! A request for approval: what its grant will be good for, and what the approver is shown.

use std::borrow::Cow;

use super::state::Call;
use crate::{
    clock,
    content::Search,
    gateway::{fault::Fault, request::params::Params},
    lease::{Request, RequestStatus, Target, View},
    mcp::{Message, Touches, Value, quote},
};

/// An approver sees all of the arguments, and the store keeps them until the request is over.
const MAX_VIEW_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 2048;
const ANSWERS: &str = "inputResponses";

/// Returns `None` for a call that cannot be asked for again in the same words.
pub(super) fn new(call: &Call, body: &[u8]) -> Result<Option<Request>, Fault> {
    let (context, execution, access) = (&call.context, &*call.execution, call.access());
    let has_long_name = match &access.target {
        Target::Resource(name) | Target::Prompt(name) => name.len() > MAX_NAME_BYTES,
        _ => false,
    };
    if has_long_name || call.method.touches == Touches::Input {
        return Ok(None);
    }
    let message = Message::parse(body.into(), context.limits().nesting).ok();
    let Some((mut hash, message)) = execution.request.hash.zip(message) else { return Ok(None) };
    let params = Params(message.params());
    let mut others = params.others(call.method);
    // The request's own hash leaves the answers out, since it is the same in every round.
    if let Some(answers) = params.at(&[ANSWERS])?
        && call.method.touches != Touches::Plain
        && (!answers.is_object() || answers.members().next().is_some())
    {
        let mut hasher = context.authority().secret.hasher("answered request");
        hasher.part(hash.0);
        answers.canonical(&mut |part| _ = hasher.part(part));
        hash = hasher.finish();
        others.push((ANSWERS.into(), answers));
    }
    let view = view(call, params.arguments(call.method)?, &others)?;
    // Its time runs from the call's arrival, however long a classifier took.
    let created_at = clock::time_of(execution.id);
    let lifetime = clock::millis(context.services.settings.approvals.expires_after);
    Ok(Some(Request {
        id: context.authority().lists.new_id(&context.caller.identity),
        hash,
        caller: context.caller.identity.names_only(),
        upstream: access.upstream.clone(),
        target: access.target.clone(),
        effect: access.effect,
        view: Some(view),
        since: execution.since,
        created_at,
        expires_at: created_at.saturating_add(lifetime),
        status: RequestStatus::Pending,
        uses_left: 0,
        reason: None,
    }))
}

/// The approver sees all that the server will get. A mark could hide a command that only looks
/// like a secret, so no more of a secret is taken out than its random words.
fn view(
    call: &Call,
    arguments: Option<Value<'_>>,
    others: &[(Cow<'_, str>, Value<'_>)],
) -> Result<View, Fault> {
    let bytes = arguments.map_or(0, |arguments| arguments.raw().len())
        + others.iter().map(|(name, value)| name.len() + value.raw().len()).sum::<usize>();
    if bytes > MAX_VIEW_BYTES {
        return Err(Fault::Unfit(format!(
            "a person must read this call before it is approved, so it takes arguments of at \
             most {MAX_VIEW_BYTES} bytes, and these have {bytes}; send less at a time"
        )));
    }
    let scanner = &call.context.services.screens.scanner;
    let mut redacted = call.execution.request.terms.changed.redacted;
    let mut show = |value: Value<'_>| {
        let found = scanner.scan(value, Search { narrow: true, ..Search::SECRETS }, |_, _| false);
        redacted |= found.has_secret;
        found.edits.render(value)
    };
    let others = Vec::from_iter(
        others.iter().map(|(name, value)| format!("{}:{}", quote(name), show(*value))),
    );
    Ok(View {
        arguments: arguments.map_or("{}".into(), show),
        other_params: (!others.is_empty()).then(|| format!("{{{}}}", others.join(","))),
        redacted,
        bytes,
        cut: false,
        recently_read: call.access().recently_read.clone(),
    })
}
