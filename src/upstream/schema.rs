//! What a tool's input schema says of its arguments, as far as that bears on how they are read.

use std::cell::Cell;

use crate::mcp::Value;

/// With any of these, `properties` may not be the whole of what the server reads.
const COMPOSED: [&str; 10] = [
    "$ref",
    "$dynamicRef",
    "allOf",
    "anyOf",
    "oneOf",
    "if",
    "dependentSchemas",
    "dependencies",
    "patternProperties",
    "prefixItems",
];

/// A schema may refer to itself. Past these limits, nothing is known of a value.
const MAX_REFERENCES: usize = 256;
const MAX_DEPTH: usize = 16;
/// Each reference makes a copy, so this bounds the memory of one schema's properties.
const MAX_BYTES: usize = 2 << 20;

/// The schema of one value.
pub(crate) struct Schema {
    /// They are sorted by name.
    properties: Vec<(Box<str>, Schema)>,
    /// The server may well ignore any member but `properties`.
    is_closed: bool,
    items: Option<Box<Schema>>,
    types: Types,
    /// The types of what lies inside it and is not described.
    others: Types,
}

/// What a server may make of a text that it is given for an argument.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Types {
    /// A list or an object.
    pub(crate) structure: bool,
    pub(crate) null: bool,
    /// Like `uuid`, this holds of a list's items too.
    pub(crate) number: bool,
    pub(crate) uuid: bool,
    pub(crate) boolean: bool,
    pub(crate) date: bool,
    /// It may be declared as a string, so a server may turn a number into a text.
    pub(crate) string: bool,
}

struct References<'a> {
    root: Value<'a>,
    left: Cell<usize>,
    bytes_left: Cell<usize>,
}

/// It has every argument, and takes each text as it stands. What it refuses, any schema would.
pub(crate) static MOST_LENIENT: Schema = Schema {
    properties: Vec::new(),
    is_closed: false,
    items: None,
    types: Types::TEXT,
    others: Types::TEXT,
};

impl Schema {
    pub(super) fn new(root: Value<'_>) -> Self {
        let (left, bytes_left) = (MAX_REFERENCES.into(), MAX_BYTES.into());
        Self::of(root, &References { root, left, bytes_left }, 0)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let properties =
            self.properties.iter().map(|(name, own)| property_bytes(name) + own.heap_bytes());
        let items = self.items.iter().map(|own| size_of::<Self>() + own.heap_bytes());
        properties.chain(items).sum()
    }

    fn of<'a>(schema: Value<'a>, references: &References<'a>, depth: usize) -> Self {
        let types = Types::of(schema, references, depth);
        if let Some(meant) = references.follow(schema, depth).or_else(|| only_choice(schema)) {
            // What stands beside a reference may add members.
            let keys = COMPOSED.iter().chain(&[
                "properties",
                "additionalProperties",
                "unevaluatedProperties",
            ]);
            let is_alone = keys.filter(|key| schema.get(key).is_some()).count() == 1;
            let meant = Self::of(meant, references, depth + 1);
            return Self { is_closed: meant.is_closed && is_alone, types, ..meant };
        }
        let inner = |own| Self::of(own, references, depth + 1);
        let is_plain = COMPOSED.iter().all(|key| schema.get(key).is_none());
        let is_open = ["additionalProperties", "unevaluatedProperties"]
            .iter()
            .any(|key| schema.get(key).is_some_and(|more| more.as_bool() != Some(false)));
        let (properties, items) = if is_plain {
            (schema.get("properties").filter(|own| own.is_object()), schema.get("items"))
        } else {
            (None, None)
        };
        let properties = properties.filter(|own| references.has_room_for(*own));
        let members = properties.into_iter().flat_map(Value::members);
        let mut members =
            Vec::from_iter(members.map(|(name, own)| (Box::<str>::from(name), inner(own))));
        members.sort_unstable_by(|one, other| one.0.cmp(&other.0));
        members.shrink_to_fit();
        Self {
            properties: members,
            is_closed: properties.is_some() && !is_open,
            items: items.map(|items| Box::new(inner(items))),
            types,
            others: Types::ANY,
        }
    }

    /// The types of the argument at a pointer's `steps`. `None` if the tool has no such argument.
    pub(crate) fn at(&self, steps: &[String]) -> Option<Types> {
        let Some((step, rest)) = steps.split_first() else { return Some(self.types) };
        let is_index = step == "*" || step.parse::<usize>().is_ok();
        let item = if is_index { self.items.as_deref() } else { None };
        let at = self.properties.binary_search_by(|(name, _)| (**name).cmp(step));
        match at.ok().and_then(|at| self.properties.get(at)).map(|(_, own)| own).or(item) {
            Some(next) if step != "*" || self.properties.is_empty() => next.at(rest),
            None if self.is_closed && step != "*" => None,
            _ => Some(self.others),
        }
    }
}

impl Types {
    /// The types of an argument of which nothing is known.
    pub(crate) const ANY: Self =
        Self { structure: true, null: true, number: true, uuid: true, string: true, ..Self::TEXT };
    const TEXT: Self = Self {
        structure: false,
        null: false,
        number: false,
        uuid: false,
        boolean: false,
        date: false,
        string: false,
    };

    fn of<'a>(schema: Value<'a>, references: &References<'a>, depth: usize) -> Self {
        let inner = |own| Self::of(own, references, depth + 1);
        if let Some(meant) = references.follow(schema, depth) {
            return inner(meant);
        }
        let named = |name: Value<'_>| match name.as_str().as_deref() {
            Some("string") => {
                let uuid = schema.text("format").is_some_and(|own| own.starts_with("uuid"));
                Self {
                    uuid,
                    date: schema.text("format").is_some_and(|own| own == "date"),
                    string: true,
                    ..Self::TEXT
                }
            }
            Some("boolean") => Self { boolean: true, ..Self::TEXT },
            Some("null") => Self { null: true, ..Self::TEXT },
            Some("integer" | "number") => Self { number: true, ..Self::TEXT },
            Some("array") => {
                Self { structure: true, ..schema.get("items").map_or(Self::ANY, inner) }
            }
            _ => Self::ANY,
        };
        let all = match (schema.get("type"), choices(schema)) {
            (Some(names), _) if names.is_array() => names.items().map(named).reduce(Self::or),
            (Some(name), _) => Some(named(name)),
            (None, choices) => choices.and_then(|own| own.items().map(inner).reduce(Self::or)),
        };
        all.unwrap_or(Self::ANY)
    }

    fn or(self, other: Self) -> Self {
        Self {
            structure: self.structure || other.structure,
            null: self.null || other.null,
            number: self.number || other.number,
            uuid: self.uuid || other.uuid,
            boolean: self.boolean || other.boolean,
            date: self.date || other.date,
            string: self.string || other.string,
        }
    }
}

impl<'a> References<'a> {
    fn has_room_for(&self, properties: Value<'a>) -> bool {
        let bytes = properties.members().map(|(name, _)| property_bytes(&name)).sum();
        let left = self.bytes_left.get().checked_sub(bytes);
        left.map(|left| self.bytes_left.set(left)).is_some()
    }

    /// What the `$ref` of `schema` points to, within the same document.
    fn follow(&self, schema: Value<'a>, depth: usize) -> Option<Value<'a>> {
        if depth >= MAX_DEPTH {
            return None;
        }
        let pointer = schema.text("$ref")?;
        self.left.set(self.left.get().checked_sub(1)?);
        self.root.at(&Vec::from_iter(pointer.strip_prefix("#/")?.split('/')))
    }
}

fn property_bytes(name: &str) -> usize {
    size_of::<(Box<str>, Schema)>() + name.len().next_multiple_of(16)
}

fn choices(schema: Value<'_>) -> Option<Value<'_>> {
    ["anyOf", "oneOf", "allOf"].into_iter().find_map(|key| schema.get(key))
}

/// The one choice besides null, which is how an optional model is written.
fn only_choice(schema: Value<'_>) -> Option<Value<'_>> {
    let mut others =
        choices(schema)?.items().filter(|own| own.text("type").as_deref() != Some("null"));
    let first = others.next()?;
    others.next().is_none().then_some(first)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mcp::Json;

    #[test]
    fn references_cannot_multiply_a_schemas_memory() {
        let members = |count, value: &str| {
            Vec::from_iter((0..count).map(|n| format!(r#""p{n}":{value}"#))).join(",")
        };
        let (wide, copies) = (members(2000, "{}"), members(100, r##"{"$ref":"#/wide"}"##));
        let text = format!(r#"{{"wide":{{"properties":{{{wide}}}}},"properties":{{{copies}}}}}"#);
        let read = Schema::new(Json::parse(text.into(), 16).unwrap().root());
        let lacks = |copy: &str| read.at(&[copy.into(), "other".into()]).is_none();
        assert!(read.heap_bytes() <= MAX_BYTES && lacks("p0") && !lacks("p99"));
    }

    #[test]
    fn only_a_closed_and_plain_schema_lacks_an_argument() {
        for (schema, pointer, has) in [
            (r#"{"properties":{"a":{}}}"#, "a", true),
            (r#"{"properties":{"a":{}}}"#, "b", false),
            (r#"{"properties":{"a":{}}}"#, "a/b", true),
            (r#"{"properties":{"a":{}}}"#, "*", true),
            (r#"{"properties":{},"additionalProperties":false}"#, "b", false),
            (r#"{"properties":{},"additionalProperties":true}"#, "b", true),
            (r#"{"properties":{},"additionalProperties":{}}"#, "b", true),
            (r#"{"properties":{},"allOf":[]}"#, "b", true),
            (r#"{"type":"object"}"#, "b", true),
            ("true", "b", true),
            (
                r##"{"$ref":"#/a","a":{"properties":{"a":{"$ref":"#/a"},"b":{"$ref":"#/a"}}}}"##,
                "a/c",
                false,
            ),
            (r##"{"$ref":"#/a","properties":{"c":{}},"a":{"properties":{}}}"##, "c", true),
            (r#"{"properties":{"a":{"items":{"properties":{"b":{}}}}}}"#, "a/*/b", true),
            (r#"{"properties":{"a":{"items":{"properties":{"b":{}}}}}}"#, "a/0/c", false),
        ] {
            let steps: Vec<_> = pointer.split('/').map(String::from).collect();
            let read = Schema::new(Json::parse(schema.into(), 16).unwrap().root());
            assert_eq!(read.at(&steps).is_some(), has, "{schema} {pointer}");
        }
    }
}
