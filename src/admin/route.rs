//! A route of the admin API. Its handler's types say what it takes and what it answers, and both
//! the router and the OpenAPI description are made from the same routes.

use axum::{
    Json,
    extract::State,
    handler::Handler,
    http::StatusCode,
    routing::{self, MethodRouter},
};
use schemars::{JsonSchema, Schema, SchemaGenerator};

use super::{May, Problem, Shared};

/// A schema is not made until someone asks for the description.
pub(super) type MakeSchema = fn(&mut SchemaGenerator) -> Schema;

pub(super) struct Route {
    pub(super) method: &'static str,
    pub(super) path: &'static str,
    pub(super) serve: MethodRouter<Shared>,
    pub(super) signature: Signature,
    pub(super) words: Words,
    /// The errors that the handler returns itself, beside those of its extractors.
    pub(super) failures: Vec<(StatusCode, &'static str)>,
}

/// What a handler's types cannot say.
pub(super) struct Words {
    /// Generated clients name their methods after it, so it must not change.
    pub(super) id: &'static str,
    pub(super) summary: &'static str,
    pub(super) description: &'static str,
}

/// What a handler's types say.
pub(super) struct Signature {
    pub(super) right: usize,
    pub(super) all_tenants: bool,
    pub(super) id: Option<MakeSchema>,
    pub(super) query: Option<MakeSchema>,
    pub(super) scope: Option<MakeSchema>,
    pub(super) body: Option<MakeSchema>,
    pub(super) max_body_mib: usize,
    pub(super) media_type: &'static str,
    pub(super) answer: MakeSchema,
}

/// An argument of a handler.
pub(super) trait Input {
    fn describe(signature: &mut Signature);
}

/// What a handler answers when it succeeds.
pub(super) trait Output {
    const MEDIA_TYPE: &str;
    const SCHEMA: MakeSchema;
}

/// A handler that can be described. `T` is axum's list of its arguments.
#[diagnostic::on_unimplemented(
    note = "a handler takes a `May<RIGHT>` and then at most five `Input`s, and returns \
            `Answer<T>` with a `T` that derives `JsonSchema`"
)]
pub(super) trait Described<T>: Handler<T, Shared> {
    fn signature() -> Signature;
}

macro_rules! described {
    ($($input:ident)*) => {
        impl<F, Fut, M, O: Output, const RIGHT: usize, $($input: Input),*>
            Described<(M, May<RIGHT>, $($input,)*)> for F
        where
            F: FnOnce(May<RIGHT>, $($input),*) -> Fut,
            F: Handler<(M, May<RIGHT>, $($input,)*), Shared>,
            Fut: Future<Output = Result<O, Problem>>,
        {
            fn signature() -> Signature {
                Signature::new(RIGHT, &[$($input::describe),*], O::MEDIA_TYPE, O::SCHEMA)
            }
        }
    };
}

described!();
described!(A);
described!(A B);
described!(A B C);
described!(A B C D);
described!(A B C D E);

macro_rules! constructors {
    ($($method:ident)*) => {$(
        pub(super) fn $method<H: Described<T>, T: 'static>(
            path: &'static str,
            handler: H,
            words: Words,
        ) -> Self {
            let (serve, signature) = (routing::$method(handler), H::signature());
            Self { method: stringify!($method), path, serve, signature, words, failures: Vec::new() }
        }
    )*};
}

impl Route {
    constructors!(get post patch delete);

    /// Adds an error that the handler returns. `when` is a whole sentence.
    pub(super) fn fails(mut self, status: StatusCode, when: &'static str) -> Self {
        self.failures.push((status, when));
        self
    }
}

impl Signature {
    fn new(
        right: usize,
        inputs: &[fn(&mut Self)],
        media_type: &'static str,
        answer: MakeSchema,
    ) -> Self {
        let mut signature = Self {
            right,
            all_tenants: false,
            id: None,
            query: None,
            scope: None,
            body: None,
            max_body_mib: 0,
            media_type,
            answer,
        };
        inputs.iter().for_each(|describe| describe(&mut signature));
        signature
    }
}

impl<T> Input for State<T> {
    fn describe(_: &mut Signature) {}
}

impl<T: JsonSchema> Output for Json<T> {
    const MEDIA_TYPE: &str = "application/json";
    const SCHEMA: MakeSchema = SchemaGenerator::subschema_for::<T>;
}
