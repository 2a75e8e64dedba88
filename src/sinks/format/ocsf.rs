//! The Open Cybersecurity Schema Framework. Every record is of the class API Activity, since some
//! receivers take one class from a source. What the class has no attribute for is in `unmapped`.

use serde_json::{Value, json};

use super::{is_warning, text, time};
use crate::receipts::Record;

const VERSION: &str = "1.3.0";
const CLASS: u32 = 6003;
const OTHER: u32 = 99;

/// A record whose members are taken out as they find their attribute.
struct Rest(Value);

pub(crate) fn event(record: Record) -> Value {
    let (time, kind) = (time(&record), text(&record, "type").to_owned());
    let (severity_id, severity) =
        if is_warning(&record) { (2, "Low") } else { (1, "Informational") };
    let (status_id, status) = status(&record);
    let mut rest = Rest(record.into());
    let (activity_id, activity) = match rest.0.pointer("/facts/checkpoint").and_then(Value::as_str)
    {
        Some("protected_read" | "disclosure") => (2, "Read"),
        Some("side_effect") => (3, "Update"),
        _ => (OTHER, &*kind),
    };
    let (replica, upstream) = (rest.take("/replica"), rest.take("/upstream"));
    let tenant = rest.take("/subjects/tenant");
    let mut event = json!({
        "category_uid": 6,
        "category_name": "Application Activity",
        "class_uid": CLASS,
        "class_name": "API Activity",
        "activity_id": activity_id,
        "activity_name": activity,
        "type_uid": CLASS * 100 + activity_id,
        "time": time,
        "severity_id": severity_id,
        "severity": severity,
        "status_id": status_id,
        "status": status,
        "status_code": rest.first(&["/verdict", "/outcome"]),
        "count": rest.take("/count"),
        "duration": rest.take("/duration_ms"),
        "metadata": {
            "version": VERSION,
            "product": {
                "name": "leasegate",
                "vendor_name": "leasegate",
                "version": env!("CARGO_PKG_VERSION"),
            },
            "uid": rest.take("/id"),
            "sequence": rest.take("/seq"),
            "original_time": rest.take("/time"),
            "event_code": rest.take("/type"),
            "correlation_uid": rest.first(&["/execution", "/about", "/of"]),
            "tenant_uid": tenant,
        },
        "api": {
            "operation": or(rest.first(&["/method", "/event"]), &kind),
            "service": { "name": upstream },
        },
        "actor": actor(&mut rest, &tenant),
        // Receipts have no client's address, and the gateway is what calls the server.
        "src_endpoint": { "svc_name": "leasegate", "instance_uid": replica },
        "resources": resources(&mut rest),
    });
    prune(&mut event);
    if let Value::Object(members) = &mut event {
        members.insert("unmapped".into(), rest.0);
    }
    event
}

fn status(record: &Record) -> (u32, &'static str) {
    let result = [text(record, "verdict"), text(record, "outcome")].concat();
    match (text(record, "type"), &*result) {
        (_, "allow" | "succeeded") => (1, "Success"),
        (_, "pending" | "input_required" | "running") => (OTHER, "Pending"),
        ("summary", _) | (_, "unknown") => (0, "Unknown"),
        ("event", _) if !is_warning(record) => (1, "Success"),
        _ => (2, "Failure"),
    }
}

/// The operator if one acted, and otherwise the caller. A `uid` is a keyed hash, and a `name` is
/// there only if it was revealed.
fn actor(rest: &mut Rest, tenant: &Value) -> Value {
    let operator = rest.take("/operator");
    if !operator.is_null() {
        let name = rest.take("/revealed/operator");
        return json!({ "user": { "uid": operator, "name": name, "type_id": 2, "type": "Admin" } });
    }
    if rest.0.pointer("/subjects/principal").is_none() {
        return json!({ "invoked_by": "leasegate" });
    }
    json!({
        "user": {
            "uid": rest.take("/subjects/principal"),
            "name": rest.take("/revealed/principal"),
            "org": { "uid": tenant, "name": rest.take("/revealed/tenant") },
        },
        "app_uid": rest.take("/subjects/agent"),
        "app_name": rest.take("/revealed/agent"),
        "session": {
            "uid": rest.take("/subjects/session"),
            "uid_alt": rest.take("/revealed/session"),
            "issuer": rest.take("/revealed/issuer"),
        },
    })
}

/// The tool comes first. A resource has its name if that was revealed, and otherwise its hash.
fn resources(rest: &mut Rest) -> Vec<Value> {
    let tool = rest.take("/tool");
    let tool = (!tool.is_null()).then(|| json!({ "type": "tool", "name": tool }));
    let (member, list) = match rest.take("/revealed/resources") {
        Value::Null => ("uid", rest.take("/resources")),
        names => ("name", names),
    };
    let listed = list.as_array().into_iter().flatten();
    tool.into_iter().chain(listed.map(|own| json!({ "type": "resource", member: own }))).collect()
}

impl Rest {
    fn take(&mut self, pointer: &str) -> Value {
        let (parent, name) = pointer.rsplit_once('/').unwrap_or_default();
        let members = self.0.pointer_mut(parent).and_then(Value::as_object_mut);
        members.and_then(|members| members.shift_remove(name)).unwrap_or_default()
    }

    fn first(&mut self, pointers: &[&str]) -> Value {
        pointers.iter().map(|own| self.take(own)).find(|own| !own.is_null()).unwrap_or_default()
    }
}

fn or(value: Value, otherwise: &str) -> Value {
    if value.is_null() { otherwise.into() } else { value }
}

/// The schema allows no null, and most of its objects must have a member.
fn prune(value: &mut Value) {
    if let Value::Object(members) = value {
        members.values_mut().for_each(prune);
        members.retain(|_, own| !own.is_null() && *own != json!({}) && *own != json!([]));
    }
}
