//! Running an operator's request at the other replicas, and serving theirs.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Router,
    extract::FromRequestParts,
    http::{Method, Request, StatusCode, request::Parts},
};
use futures_util::future::join_all;
use http_body_util::BodyExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};
use tower::ServiceExt;
use url::form_urlencoded;

use super::{
    Operator, Problem, Shared,
    operators::operator_of,
    route::{Input, Signature},
};
use crate::{
    client::BoxError,
    fleet::{Member, Peers},
    lease::OPERATOR,
};

/// A handler that takes this covers every replica, unless its request has `scope=replica`. It must
/// come before `Params`, from which it takes that parameter.
pub(super) struct Fleet {
    peers: Arc<Peers>,
    operator: Arc<Operator>,
    scope: Scope,
    is_peer: bool,
}

/// Which replicas an answer covers.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub(super) struct Replicas {
    /// The names of the replicas that the answer covers.
    pub(super) searched: Vec<String>,
    /// The names of those that it does not cover. `GET /v1/replicas` says why they gave no answer.
    pub(super) missing: Vec<String>,
}

/// Whether to ask every replica, which is the default, or only the one that you call.
#[derive(Clone, Copy, PartialEq, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Scope {
    Fleet,
    Replica,
}

/// An admin request, as one replica sends it to another.
#[derive(Serialize, Deserialize)]
struct Call<O = Operator> {
    operator: O,
    method: String,
    path: String,
    body: Value,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    status: u16,
    body: Box<RawValue>,
}

/// Marks a request that came from another replica.
#[derive(Clone)]
struct FromPeer;

impl Fleet {
    /// Whether the request came from another replica, which has recorded it and asks the rest.
    pub(super) fn is_peer(&self) -> bool {
        self.is_peer
    }

    pub(super) fn operator(&self) -> &Operator {
        &self.operator
    }

    /// The name of this replica.
    pub(super) fn name(&self) -> &str {
        self.peers.name()
    }

    /// Runs a request at every other replica, as the same operator. A replica that answers 404 counts
    /// as searched, and has no answer. This replica is among those searched.
    pub(super) async fn others<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> (Vec<(String, T)>, Replicas) {
        self.each(method, |_| Some((path.into(), body.clone()))).await
    }

    /// Does the same with a path and a body for each replica. One that has none is left out.
    pub(super) async fn each<T: DeserializeOwned>(
        &self,
        method: Method,
        request: impl Fn(&str) -> Option<(String, Value)>,
    ) -> (Vec<(String, T)>, Replicas) {
        let (members, method) = (self.other_members().await, &method);
        let asked = members.iter().filter_map(|(name, member)| {
            let (path, body) = request(name)?;
            Some(async move { (name.clone(), self.ask((name, member), method, path, body).await) })
        });
        let (mut answers, mut replicas) = (Vec::new(), Replicas::default());
        for (name, outcome) in join_all(asked).await {
            match outcome {
                Ok(Ok(answer)) => answers.push((name.clone(), answer)),
                Ok(Err(Problem(StatusCode::NOT_FOUND, _))) => {}
                _ => {
                    replicas.missing.push(name);
                    continue;
                }
            }
            replicas.searched.push(name);
        }
        replicas.searched.push(self.name().into());
        replicas.searched.sort();
        (answers, replicas)
    }

    /// Runs a request at one other replica, and returns its answer or its own error. If the replica
    /// cannot be reached, the error is a 503 that names it and the cause.
    pub(super) async fn one<T: DeserializeOwned>(
        &self,
        replica: &str,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<T, Problem> {
        let members = self.other_members().await;
        let member = members.get(replica).ok_or_else(|| Problem::not_found("no such replica"))?;
        let asked = self.ask((replica, member), &method, path.into(), body.clone()).await;
        asked.map_err(|why| Problem::retry(format!("replica {replica} was not reached: {why}")))?
    }

    /// A call is never passed on twice, so a peer's request knows of no others.
    async fn other_members(&self) -> BTreeMap<String, Member> {
        let mut members = if self.is_peer { BTreeMap::new() } else { self.peers.members().await };
        members.remove(self.name());
        members
    }

    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        to: (&str, &Member),
        method: &Method,
        path: String,
        body: Value,
    ) -> Result<Result<T, Problem>, BoxError> {
        if self.scope == Scope::Replica {
            return Err("the request has `scope=replica`".into());
        }
        let call = Call { operator: &*self.operator, method: method.to_string(), path, body };
        let Answer { status, body } = self.peers.call(to, &call).await?;
        let status = StatusCode::from_u16(status)?;
        if status.is_success() {
            return Ok(Ok(serde_json::from_str(body.get())?));
        }
        let error: Value = serde_json::from_str(body.get())?;
        let words = error.get("error").and_then(Value::as_str).unwrap_or_default();
        Ok(Err(Problem(status, words.into())))
    }
}

/// Runs another replica's call through `routes`, which ask for no credential.
pub(super) async fn serve(routes: Router, call: Box<RawValue>) -> Option<Box<RawValue>> {
    let Call::<Operator> { operator, method, path, body } =
        serde_json::from_str(call.get()).ok()?;
    let name = operator.name.clone();
    let request = Request::builder().method(&*method).uri(path).extension(Arc::new(operator));
    let request = request.extension(FromPeer).body(body.to_string()).ok()?;
    let Ok(response) = OPERATOR.scope(name, routes.oneshot(request)).await;
    let status = response.status().as_u16();
    let body = response.into_body().collect().await.ok()?.to_bytes();
    to_raw_value(&Answer { status, body: serde_json::from_slice(&body).ok()? }).ok()
}

impl FromRequestParts<Shared> for Fleet {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, shared: &Shared) -> Result<Self, Problem> {
        let (mut scope, mut rest) = (Scope::Fleet, Vec::new());
        for pair in parts.uri.query().unwrap_or_default().split('&') {
            let named = form_urlencoded::parse(pair.as_bytes()).find(|(name, _)| name == "scope");
            match named.as_ref().map(|(_, value)| &**value) {
                None => rest.push(pair),
                Some("fleet") => scope = Scope::Fleet,
                Some("replica") => scope = Scope::Replica,
                Some(_) => return Err(Problem::bad("`scope` must be `fleet` or `replica`")),
            }
        }
        parts.uri =
            format!("{}?{}", parts.uri.path(), rest.join("&")).parse().map_err(Problem::bad)?;
        Ok(Self {
            peers: (shared.live.core)().peers.clone(),
            operator: operator_of(parts)?.clone(),
            scope,
            is_peer: parts.extensions.get::<FromPeer>().is_some(),
        })
    }
}

impl Input for Fleet {
    fn describe(signature: &mut Signature) {
        signature.scope = Some(Scope::json_schema);
    }
}
