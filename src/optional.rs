//! Optional values in derived JSON Schemas.

use schemars::Schema;
use serde_json::Value;

/// An `Option` may be null in JSON, but TOML and a query string can only leave it out.
pub(crate) fn remove_null(schema: &mut Schema) {
    for keyword in ["type", "enum", "anyOf"] {
        let Some(Value::Array(choices)) = schema.get_mut(keyword) else { continue };
        choices.retain(|one| !one.is_null() && one != "null" && one["type"] != "null");
        match choices.clone().as_slice() {
            [only] if keyword == "type" => _ = schema.insert(keyword.into(), only.clone()),
            [Value::Object(only)] => {
                schema.remove(keyword);
                for (name, value) in only {
                    schema.ensure_object().entry(name).or_insert_with(|| value.clone());
                }
                return remove_null(schema);
            }
            _ => {}
        }
    }
}
