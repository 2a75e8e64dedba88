//! How the readers in `value` want a value written, for the JSON Schema. A key that has such a reader
//! names its form here with `#[schemars(with = …)]`.

use std::{borrow::Cow, marker::PhantomData};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

macro_rules! forms {
    ($($name:ident $schema:tt)*) => {$(
        pub(super) struct $name;

        impl JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    )*};
}

// A string may hold a `${…}` reference, so its form cannot be checked before that is filled in.
forms! {
    Address { "type": "string", "examples": ["127.0.0.1:8700"] }
    Rate { "type": "string", "examples": ["100/s", "60/min"] }
    Secret { "type": "string", "examples": ["${file:secret}"] }
    Size { "type": ["string", "integer"], "minimum": 1024, "examples": ["16 MiB"] }
    Memory { "type": ["string", "integer"], "minimum": 8 << 20, "examples": ["512 MiB"] }
    RecordSize { "type": ["string", "integer"], "minimum": 2000, "examples": ["64 KiB"] }
    Time { "type": "string", "examples": ["500ms", "30s", "90d"] }
    Url { "type": "string", "examples": ["https://example.com"] }
}

pub(super) struct Count<const MAX: usize>;

pub(super) type Strings = OneOrMany<String>;
pub(super) type OneOrMany<T> = Either<T, Many<T>>;
pub(super) type FlagOr<T> = Either<bool, T>;
pub(super) type UrlOr<T> = Either<Url, T>;

pub(super) struct Either<A, B>(PhantomData<(A, B)>);
pub(super) struct Many<T>(PhantomData<T>);

impl<const MAX: usize> JsonSchema for Count<MAX> {
    fn schema_name() -> Cow<'static, str> {
        format!("Count{MAX}").into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "integer", "minimum": 1, "maximum": MAX })
    }
}

impl<A: JsonSchema, B: JsonSchema> JsonSchema for Either<A, B> {
    fn schema_name() -> Cow<'static, str> {
        format!("{}Or{}", A::schema_name(), B::schema_name()).into()
    }

    fn json_schema(all: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [all.subschema_for::<A>(), all.subschema_for::<B>()] })
    }
}

impl<T: JsonSchema> JsonSchema for Many<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("Many{}", T::schema_name()).into()
    }

    fn json_schema(all: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "array", "minItems": 1, "items": all.subschema_for::<T>() })
    }
}
