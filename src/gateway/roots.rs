//! A server may take roots for its boundary, so it gets the configured ones and never a client's.

use super::{Visit, canonicalize::Params, fault::Fault};
use crate::{
    mcp::{Edits, Value, quote},
    upstream::Roots,
};

impl Visit {
    /// Puts the gateway's capability in place of the client's. Returns whether the client had one.
    pub(super) fn declare_roots(
        &self,
        capabilities: Option<Value<'_>>,
        edits: &mut Edits,
    ) -> Result<bool, Fault> {
        let Some(capabilities) = capabilities.filter(|c| c.is_object()) else { return Ok(false) };
        let offered = Params(Some(capabilities)).at(&["roots"])?.is_some();
        match self.destination.roots.is_empty() {
            true => edits.remove(capabilities, "roots"),
            false => edits.set(capabilities, "roots", "{}"),
        }
        Ok(offered)
    }

    /// In a round of input, answers for the client: where it gave roots, and under the keys that
    /// were `withheld` from it.
    pub(super) fn answer_roots(
        &self,
        params: Params<'_>,
        withheld: &[String],
        edits: &mut Edits,
    ) -> Result<(), Fault> {
        let given = params.at(&["inputResponses"])?;
        let (mut answers, mut changed) = (Vec::new(), !withheld.is_empty());
        for (key, answer) in given.into_iter().flat_map(Value::members) {
            let has_roots = answer.only("roots")?.is_some();
            changed |= has_roots;
            if !withheld.iter().any(|own| *own == key) {
                let answer = if has_roots {
                    self.destination.roots.result().to_string()
                } else {
                    answer.raw().into()
                };
                answers.push((key.into_owned(), answer));
            }
        }
        answers.extend(
            withheld.iter().map(|key| (key.clone(), self.destination.roots.result().to_string())),
        );
        if let Some(params) = params.0.filter(|_| changed) {
            edits.set(params, "inputResponses", &object(answers));
        }
        Ok(())
    }
}

/// Takes the requests for roots out of a result, for a client that would not answer them.
/// Returns their keys.
pub(super) fn withhold_requests(result: Value<'_>, edits: &mut Edits) -> Vec<String> {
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
