//! What an event says beyond its kind and its names.

use serde::Serialize;
use serde_json::{Map, Value};

/// This is room for some hundreds of rules, settings or groups.
const MAX_BYTES: usize = 32 << 10;

/// A JSON object of at most 32 KiB. One that lost anything to fit has `"cut": true`.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(transparent)]
pub(crate) struct Details {
    members: Map<String, Value>,
    #[serde(skip)]
    bytes: usize,
}

impl Details {
    /// Leaves out the members that are null. The largest members are halved until all fit.
    pub(crate) fn new(object: impl Serialize) -> Self {
        let mut members = match serde_json::to_value(object) {
            Ok(Value::Object(members)) => members,
            _ => Map::new(),
        };
        members.retain(|_, value| !value.is_null());
        loop {
            let bytes = size_of_json(&members);
            if bytes <= MAX_BYTES {
                return Self { members, bytes };
            }
            halve_largest(&mut members);
            members.insert("cut".into(), true.into());
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}

fn halve_largest(members: &mut Map<String, Value>) {
    let largest = members.iter_mut().max_by_key(|(name, value)| name.len() + size_of_json(value));
    let Some((name, value)) = largest else { return };
    match value {
        Value::Array(items) if !items.is_empty() => items.truncate(items.len() / 2),
        Value::String(text) if !text.is_empty() => {
            text.truncate(text.floor_char_boundary(text.len() / 2));
        }
        Value::Object(inner) if !inner.is_empty() => halve_largest(inner),
        _ => {
            let name = name.clone();
            members.shift_remove(&name);
        }
    }
}

fn size_of_json(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |text| text.len())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_too_large_is_cut_and_says_so() {
        let small = json!({ "uses": 2, "groups": ["a"] });
        assert_eq!(json!(Details::new(&small)), small);
        let large = json!({
            "uses": 2,
            "none": null,
            "groups": vec!["group"; 20_000],
            "error": "é".repeat(50_000),
            "inner": { "text": "x".repeat(100_000) },
        });
        let cut = json!(Details::new(large));
        assert!(cut.to_string().len() <= MAX_BYTES && cut.get("none").is_none());
        assert_eq!([&cut["uses"], &cut["cut"]], [&json!(2), &json!(true)]);
        assert_eq!(cut["groups"][0], "group");
        assert!(cut["error"].as_str().unwrap().starts_with("éé"));
    }
}
