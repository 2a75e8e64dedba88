//! A receipt, as the admin API shows it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    lease::{Outcome, Verdict},
    receipts::{Folded, Line},
};

/// A decision or an event, without the members of its line that are encrypted or only link the chain.
#[derive(Serialize, JsonSchema)]
pub(super) struct Receipt {
    // A line is passed on as it was written, which may have been by another release.
    #[serde(flatten)]
    #[schemars(with = "Line<'static>")]
    pub(super) line: Map<String, Value>,
    /// The verdict that the call would have had, if it passed only because of observe mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) would_be: Option<Verdict>,
    /// With `rows=calls`, present if only refusals of the call's later steps match the search. It is
    /// the first one's verdict.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) matched: Option<Verdict>,
    /// How the call ended. Only the decision on a call's request has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) outcome: Option<Outcome>,
    /// How long the call took, if it went ahead and has ended. For a task, that is until the gateway
    /// learned of its end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) duration_ms: Option<u64>,
    /// How many more times the same refusal came. Those have no receipts of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) repeats: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) folded: Option<Folded>,
    /// Present with `reveal`. Null if the key that encrypted the names has been erased.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) revealed: Option<Option<Revealed>>,
}

/// The names behind a receipt's hashes. A member is left out if the receipt has no such name.
#[derive(Deserialize, Serialize, JsonSchema)]
pub(super) struct Revealed {
    /// The agent that acted for the principal.
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<String>,
    /// The names of the items of a list that were not denied. A search shows at most 16 KiB of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    allowed_items: Option<Vec<String>>,
    /// The names of the items of a list that policy or the outside engine denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    denied_items: Option<Vec<String>>,
    /// The operator who approved the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    approved_by: Option<String>,
    /// When the call was approved.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = "date-time"))]
    approved_at: Option<String>,
    /// The operator who denied the call's request for approval.
    #[serde(skip_serializing_if = "Option::is_none")]
    denied_by: Option<String>,
    /// When the call's request for approval was denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = "date-time"))]
    denied_at: Option<String>,
    /// The arguments that policy saw, by the names of their facts. A decimal is a string.
    #[serde(skip_serializing_if = "Option::is_none")]
    facts: Option<Map<String, Value>>,
    /// The policies behind the verdict as they were then, each as `FILE:LINE`.
    #[serde(skip_serializing_if = "Option::is_none")]
    rules: Option<Vec<String>>,
    /// What an event says beyond its kind, such as what changed. Its members depend on the event.
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Map<String, Value>>,
    /// Where a server process wanted to connect.
    #[serde(skip_serializing_if = "Option::is_none")]
    destination: Option<String>,
    /// The URL of the issuer of the caller's token, or `leasegate` for a key.
    #[serde(skip_serializing_if = "Option::is_none")]
    issuer: Option<String>,
    /// The operator who caused the event.
    #[serde(skip_serializing_if = "Option::is_none")]
    operator: Option<String>,
    /// The user or service.
    #[serde(skip_serializing_if = "Option::is_none")]
    principal: Option<String>,
    /// The purpose that the caller's credential named.
    #[serde(skip_serializing_if = "Option::is_none")]
    purpose: Option<String>,
    /// The operator's reason, the filter of a search, or the route of a refused request.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    /// The resources, each as `CLASS:ID` or `CLASS`. A search shows at most 16 KiB of them for each
    /// receipt.
    #[serde(skip_serializing_if = "Option::is_none")]
    resources: Option<Vec<String>>,
    /// The login session, or the id of the key.
    #[serde(skip_serializing_if = "Option::is_none")]
    session: Option<String>,
    /// The principal's tenant.
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<String>,
}
