//! Records in other people's formats.

pub(super) mod ocsf;
pub(super) mod otlp;

use serde_json::Value;

use crate::{
    clock::{self, UnixMs},
    receipts::Record,
};

/// Events that say that something was refused, or went wrong.
const WARNINGS: [&str; 8] = [
    "config_refused",
    "credential_refused",
    "loss_accepted",
    "operator_refused",
    "outcome_unknown",
    "permit_ended",
    "policy_refused",
    "went_on",
];

/// A member of the record, or nothing if it has no such text.
pub(super) fn text<'a>(record: &'a Record, name: &str) -> &'a str {
    record.get(name).and_then(Value::as_str).unwrap_or_default()
}

pub(super) fn time(record: &Record) -> UnixMs {
    clock::parse(text(record, "time")).unwrap_or_default()
}

pub(super) fn is_warning(record: &Record) -> bool {
    !matches!(text(record, "verdict"), "" | "allow" | "pending")
        || WARNINGS.contains(&text(record, "event"))
        || text(record, "type") == "gap"
}
