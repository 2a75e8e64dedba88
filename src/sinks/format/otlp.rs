//! OpenTelemetry logs, in OTLP's JSON form.

use serde_json::{Value, json};

use super::{is_warning, text, time};
use crate::receipts::Record;

/// The members that are attributes too, since backends index those.
const INDEXED: [&str; 7] = ["replica", "verdict", "event", "outcome", "upstream", "method", "tool"];

/// The body is the whole record.
pub(crate) fn log_record(record: Record) -> Value {
    let (number, severity) = if is_warning(&record) { (13, "WARN") } else { (9, "INFO") };
    let indexed = INDEXED
        .iter()
        .filter_map(|name| Some(pair(format!("leasegate.{name}"), record.get(*name)?.clone())));
    let id = pair("log.record.uid".into(), text(&record, "id").into());
    json!({
        "timeUnixNano": time(&record).saturating_mul(1_000_000).to_string(),
        "severityNumber": number,
        "severityText": severity,
        "eventName": format!("leasegate.{}", text(&record, "type")),
        "attributes": Vec::from_iter([id].into_iter().chain(indexed)),
        "body": any_value(record.into()),
    })
}

/// An `ExportLogsServiceRequest` of log records that are already JSON text.
pub(crate) fn request<'a>(log_records: impl IntoIterator<Item = &'a str>) -> String {
    let service = [("service.name", "leasegate"), ("service.version", env!("CARGO_PKG_VERSION"))];
    let resource = json!({ "attributes": service.map(|(key, own)| pair(key.into(), own.into())) });
    let records = Vec::from_iter(log_records).join(",");
    let scope = format!(r#"{{"scope":{{"name":"leasegate"}},"logRecords":[{records}]}}"#);
    format!(r#"{{"resourceLogs":[{{"resource":{resource},"scopeLogs":[{scope}]}}]}}"#)
}

/// How many records a successful answer says were dropped. OTLP forbids sending them again.
pub(crate) fn rejected(answer: &[u8]) -> u64 {
    let answer: Value = serde_json::from_slice(answer).unwrap_or_default();
    let count = answer.pointer("/partialSuccess/rejectedLogRecords");
    count.and_then(|own| own.as_u64().or_else(|| own.as_str()?.parse().ok())).unwrap_or(0)
}

fn pair(key: String, value: Value) -> Value {
    json!({ "key": key, "value": any_value(value) })
}

fn any_value(value: Value) -> Value {
    match value {
        Value::Null => json!({}),
        Value::Bool(flag) => json!({ "boolValue": flag }),
        // OTLP's JSON writes a 64-bit number as a string.
        Value::Number(number) if number.is_i64() => json!({ "intValue": number.to_string() }),
        Value::Number(number) => json!({ "doubleValue": number }),
        Value::String(text) => json!({ "stringValue": text }),
        Value::Array(items) => {
            json!({ "arrayValue": { "values": Vec::from_iter(items.into_iter().map(any_value)) } })
        }
        Value::Object(members) => {
            let pairs = members.into_iter().map(|(key, value)| pair(key, value));
            json!({ "kvlistValue": { "values": Vec::from_iter(pairs) } })
        }
    }
}
