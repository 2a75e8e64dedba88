//! A server may take roots for its boundary, so it gets the configured ones and never a client's.

use super::params::Params;
use crate::{
    gateway::fault::Fault,
    mcp::{Edits, Value, quote},
    upstream::Roots,
};

/// Puts the gateway's capability in place of the client's. Returns whether the client had one.
pub(crate) fn declare(
    roots: &Roots,
    capabilities: Option<Value<'_>>,
    edits: &mut Edits,
) -> Result<bool, Fault> {
    let Some(capabilities) = capabilities.filter(|c| c.is_object()) else { return Ok(false) };
    let offered = Params(Some(capabilities)).at(&["roots"])?.is_some();
    if roots.is_empty() {
        edits.remove(capabilities, "roots");
    } else {
        edits.set(capabilities, "roots", "{}");
    }
    Ok(offered)
}

/// In a round of input, the gateway answers for the client: where that gave roots, and under the
/// keys that were `withheld` from it.
pub(crate) fn answer(
    roots: &Roots,
    params: Params<'_>,
    withheld: &[String],
    edits: &mut Edits,
) -> Result<(), Fault> {
    let given = params.at(&["inputResponses"])?;
    let (mut answers, mut changed) = (Vec::new(), !withheld.is_empty());
    for (key, answer) in given.into_iter().flat_map(Value::members) {
        let has_roots = answer.only("roots")?.is_some();
        changed |= has_roots;
        if !withheld.iter().any(|name| *name == key) {
            let answer = if has_roots { roots.result().to_string() } else { answer.raw().into() };
            answers.push((key.into_owned(), answer));
        }
    }
    answers.extend(withheld.iter().map(|key| (key.clone(), roots.result().to_string())));
    if changed && let Some(params) = params.0 {
        edits.set(params, "inputResponses", &object(answers));
    }
    Ok(())
}

/// Takes the requests for roots out of a result, for a client that would not answer them.
/// Returns their keys.
pub(crate) fn withhold_requests(result: Value<'_>, edits: &mut Edits) -> Vec<String> {
    let Some(requests) = result.get("inputRequests") else { return Vec::new() };
    let (for_roots, others): (Vec<_>, Vec<_>) = requests
        .members()
        .partition(|(_, request)| request.text("method").as_deref() == Some(Roots::METHOD));
    if !for_roots.is_empty() {
        let others = others.into_iter().map(|(key, request)| (key.into(), request.raw().into()));
        edits.replace(requests, object(others.collect()));
    }
    for_roots.into_iter().map(|(key, _)| key.into_owned()).collect()
}

fn object(members: Vec<(String, String)>) -> String {
    let members: Vec<_> =
        members.iter().map(|(key, json)| format!("{}:{json}", quote(key))).collect();
    format!("{{{}}}", members.join(","))
}
