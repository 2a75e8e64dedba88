//! What a handler reads from a request. Unlike axum's own extractors, these refuse with the API's
//! error body, and they describe themselves.

use std::error::Error;

use axum::{
    extract::{FromRequest, FromRequestParts, Path, Query, Request},
    http::{StatusCode, request::Parts},
};
use bytes::Bytes;
use http_body_util::LengthLimitError;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::{
    Id, Problem,
    route::{Input, Signature},
};

/// The query string.
pub(super) struct Params<T>(pub(super) T);

/// A JSON object. It is read whatever its media type, so that a hurried `curl -d` works.
pub(super) struct Body<T, const MAX_MIB: usize = 2>(pub(super) T);

/// As an argument, it is the `{id}` of the route's path.
impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let id = Path::from_request_parts(parts, state).await;
        id.map(|Path(id)| Self(id))
            .map_err(|_| Problem::not_found("the id in the path is not a UUID"))
    }
}

impl Input for Id {
    fn describe(signature: &mut Signature) {
        signature.id = Some(Self::json_schema);
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Params<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        Query::try_from_uri(&parts.uri).map(|Query(params)| Self(params)).map_err(|rejection| {
            let cause = rejection.source().unwrap_or(&rejection);
            Problem::bad(format!("the query string is not valid: {cause}"))
        })
    }
}

impl<T: JsonSchema> Input for Params<T> {
    fn describe(signature: &mut Signature) {
        signature.query = Some(T::json_schema);
    }
}

impl<S: Sync, T: DeserializeOwned, const MAX_MIB: usize> FromRequest<S> for Body<T, MAX_MIB> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        serde_json::from_slice(&object(request, MAX_MIB).await?)
            .map(Self)
            .map_err(|error| Problem::bad(format!("the request body is not valid: {error}")))
    }
}

impl<T: JsonSchema, const MAX_MIB: usize> Input for Body<T, MAX_MIB> {
    fn describe(signature: &mut Signature) {
        signature.body = Some(T::json_schema);
        signature.max_body_mib = MAX_MIB;
    }
}

async fn object(request: Request, max_mib: usize) -> Result<Bytes, Problem> {
    let read = axum::body::to_bytes(request.into_body(), max_mib << 20).await;
    match read.map_err(axum::Error::into_inner) {
        Ok(bytes) if bytes.trim_ascii_start().starts_with(b"{") => Ok(bytes),
        // serde would also fill a struct from an array, in the order of its fields.
        Ok(_) => Err(Problem::bad("the request body must be a JSON object")),
        Err(error) if error.is::<LengthLimitError>() => Err(Problem(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request body is larger than {max_mib} MiB"),
        )),
        Err(error) => Err(Problem::bad(format!("the request body could not be read: {error}"))),
    }
}
