//! `/v1/openapi.json`, which is made from the routes each time that it is asked for.

use std::collections::BTreeMap;

use axum::{Json, http::StatusCode};
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{
    Answer, May, Route, VIEW, Words,
    operators::RIGHTS,
    problem::ErrorBody,
    route::{MakeSchema, Signature},
};
use crate::optional::remove_null;

const SCHEMAS: &str = "/components/schemas";
const INTRODUCTION: &str = "The API on a leasegate gateway's admin port. The `leasegate` commands \
    and the console use this API too.\n\n\
    Each operation names the role that it needs. Every operator has the role `viewer`, and an \
    `admin` has every role. An operator who is limited to one tenant sees only that tenant's data.\n\n\
    A change runs to its end even if you disconnect, and its receipt is on disk before the gateway \
    answers. Only revoking, cancelling, invalidating and reloading also succeed while receipts \
    cannot be written.\n\n\
    To read a whole list, pass each page's `next` as `after` until `next` is null. A page can be \
    short or empty before the end.";

pub(super) fn routes() -> Vec<Route> {
    vec![Route::get(
        "/v1/openapi.json",
        show,
        Words {
            id: "getOpenApi",
            summary: "Get the OpenAPI description",
            description: "Returns the description of the API that this gateway serves.",
        },
    )]
}

/// An OpenAPI 3.1 document.
#[derive(Serialize, JsonSchema)]
struct OpenApi(Map<String, Value>);

/// A type can be read otherwise than it is written, so each direction has its own generator.
struct Schemas {
    /// These stand in their operations, since a query's members become parameters.
    requests: SchemaGenerator,
    answers: SchemaGenerator,
}

async fn show(_: May<VIEW>) -> Answer<OpenApi> {
    let settings = SchemaSettings::draft2020_12().with(|own| own.definitions_path = SCHEMAS.into());
    let mut schemas = Schemas {
        requests: settings.clone().with(|own| own.inline_subschemas = true).into_generator(),
        answers: settings.for_serialize().into_generator(),
    };
    let (mut paths, mut tags) = (BTreeMap::<_, BTreeMap<_, _>>::new(), Vec::new());
    for (tag, routes) in super::routes() {
        tags.push(json!({ "name": tag }));
        for route in routes {
            let operation = schemas.operation(tag, &route);
            paths.entry(route.path).or_default().insert(route.method, operation);
        }
    }
    let bearer = json!({
        "type": "http",
        "scheme": "bearer",
        "description": "The admin token, or an operator's key or access token.",
    });
    let info = json!({
        "title": "leasegate admin API",
        "version": env!("CARGO_PKG_VERSION"),
        "description": INTRODUCTION,
    });
    let components = json!({
        "securitySchemes": { "operator": bearer },
        "schemas": BTreeMap::from_iter(schemas.answers.take_definitions(true)),
    });
    let members = [
        ("openapi", json!("3.1.0")),
        ("info", info),
        ("tags", json!(tags)),
        ("paths", json!(paths)),
        ("components", components),
    ];
    Ok(Json(OpenApi(members.into_iter().map(|(name, value)| (name.into(), value)).collect())))
}

impl Schemas {
    fn operation(&mut self, tag: &str, route: &Route) -> Value {
        let Route { signature, words, .. } = route;
        let role = json!(RIGHTS.get(signature.right).map(|right| right.role));
        let needs = format!(
            "Needs the role `{}`{}.",
            role.as_str().unwrap_or_default(),
            if signature.all_tenants { ", for all tenants" } else { "" }
        );
        let mut operation = json!({
            "operationId": words.id,
            "tags": [tag],
            "summary": words.summary,
            "description": format!("{}\n\n{needs}", words.description),
            "security": [{ "operator": [role] }],
            "x-all-tenants": signature.all_tenants,
            "parameters": self.parameters(signature),
        });
        let body = signature.body.map(|schema| {
            let content = json!({ "application/json": { "schema": schema(&mut self.requests) } });
            ("requestBody".into(), json!({ "required": true, "content": content }))
        });
        if let Some(members) = operation.as_object_mut() {
            members.extend(body);
            members.insert("responses".into(), self.responses(route).into());
        }
        operation
    }

    fn parameters(&mut self, signature: &Signature) -> Vec<Value> {
        let mut parameters = Vec::from_iter(signature.id.map(|schema| {
            let schema = schema(&mut self.requests);
            json!({ "name": "id", "in": "path", "required": true, "schema": schema })
        }));
        parameters.extend(signature.scope.map(|schema| {
let mut schema = schema(&mut self.requests);
let description = schema.remove("description");
json!({ "name": "scope", "in": "query", "description": description, "required": false, "schema": schema })
}));
        let Some(query) = signature.query.map(|schema| schema(&mut self.requests)) else {
            return parameters;
        };
        let required = query.get("required").and_then(Value::as_array);
        for (name, schema) in
            query.get("properties").and_then(Value::as_object).into_iter().flatten()
        {
            let mut schema = Schema::from(schema.as_object().cloned().unwrap_or_default());
            remove_null(&mut schema);
            parameters.push(json!({
                "name": name,
                "in": "query",
                "description": schema.remove("description").unwrap_or_else(|| "".into()),
                "required": required.is_some_and(|names| names.iter().any(|own| own == name)),
                "schema": schema,
            }));
        }
        parameters
    }

    fn responses(&mut self, route: &Route) -> Map<String, Value> {
        let Signature { answer, media_type, .. } = route.signature;
        let mut responses = Map::new();
        responses.insert("200".into(), self.response(None, media_type, answer));
        for (status, when) in failures(route) {
            let error = SchemaGenerator::subschema_for::<ErrorBody>;
            let response = self.response(Some(when.join(" ")), "application/json", error);
            responses.insert(status.as_str().into(), response);
        }
        responses
    }

    /// Without a `description`, the response has that of its type.
    fn response(
        &mut self,
        description: Option<String>,
        media_type: &str,
        make: MakeSchema,
    ) -> Value {
        let schema = make(&mut self.answers);
        let description = description.or_else(|| {
            let (_, name) = schema.get("$ref")?.as_str()?.rsplit_once('/')?;
            Some(self.answers.definitions().get(name)?.get("description")?.as_str()?.into())
        });
        json!({
            "description": description.unwrap_or_default(),
            "content": { media_type: { "schema": schema } },
        })
    }
}

/// Returns each status with which `route` can fail, and when it does.
fn failures(route: &Route) -> BTreeMap<StatusCode, Vec<String>> {
    use StatusCode as S;
    let Signature { right, all_tenants, id, query, scope, body, max_body_mib, .. } =
        route.signature;
    let too_large = format!("The body is larger than {max_body_mib} MiB.");
    let by_signature = [
        (query.or(scope).is_some(), S::BAD_REQUEST, "A query parameter is not valid."),
        (body.is_some(), S::BAD_REQUEST, "The body is not valid."),
        (true, S::UNAUTHORIZED, "The credential is missing, or belongs to no operator."),
        (right != VIEW, S::FORBIDDEN, "Your role does not allow this operation."),
        (all_tenants, S::FORBIDDEN, "Your credential is limited to one tenant."),
        (id.is_some(), S::NOT_FOUND, "The id is unknown, has expired, or is another tenant's."),
        (body.is_some(), S::PAYLOAD_TOO_LARGE, &too_large),
        (
            true,
            S::SERVICE_UNAVAILABLE,
            "The store, the receipts or your token's issuer is unavailable, or cancelled work has \
             not stopped yet. Repeat the request.",
        ),
    ];
    let by_signature = by_signature
        .into_iter()
        .filter_map(|(holds, status, when)| holds.then_some((status, when)));
    let mut failures = BTreeMap::<_, Vec<_>>::new();
    for (status, when) in by_signature.chain(route.failures.iter().copied()) {
        failures.entry(status).or_default().push(when.to_owned());
    }
    failures
}
