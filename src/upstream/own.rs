//! The closed list of messages that the gateway sends of its own accord. None starts work.

use std::time::Duration;

use http::{HeaderValue, StatusCode};
use serde_json::{Map, Value, json};
use tokio::time::timeout;

use super::{Exchange, Failure, Incoming, MessageKind, Outgoing, Roots, To, Upstream, echo};
use crate::{
    fair::turns::Movable,
    lease::Observed,
    mcp::{Kind, Message, RequestId, Revision, TaskView, code, headers, key, quote},
};

/// None of these makes a server work, so one that takes longer is not going to answer.
const ANSWER_TIME: Duration = Duration::from_secs(3);

/// Sends the gateway's own messages to one server, on behalf of one caller.
#[derive(Clone, Copy)]
pub(crate) struct OwnMessages<'a> {
    pub(super) upstream: &'a Upstream,
    pub(super) to: To<'a>,
}

impl OwnMessages<'_> {
    /// What the server says of a task, and in which words. `None` if it does not know the id.
    pub(crate) async fn status(self, task: &str) -> Result<Option<(Observed, Message)>, Failure> {
        let answer = match self.ask("tasks/get", json!({ "taskId": task })).await {
            Err(Failure::Gone) => return Ok(None),
            answer => answer?,
        };
        match answer.result().and_then(TaskView::of).map(TaskView::observed) {
            Some(seen) => Ok(Some((seen, answer))),
            None if answer.error_code() == Some(code::INVALID_PARAMS) => Ok(None),
            None => Err(Failure::NO_STATUS),
        }
    }

    /// The answers that a finished task's owner could get: to `tasks/get` and, in the older
    /// revision, to `tasks/result`.
    pub(crate) async fn outcome(self, task: &str) -> Result<(Message, Option<Message>), Failure> {
        let ask = |method| self.ask(method, json!({ "taskId": task }));
        let result = if self.to.route.stateless { None } else { Some(ask("tasks/result").await?) };
        // Last, since only this one says which task it is about.
        Ok((ask("tasks/get").await?, result))
    }

    /// Returns whether the server agreed. Only an error about the task or the method is its last word.
    pub(crate) async fn cancel_task(self, task: &str) -> Result<bool, Failure> {
        let answer = self.ask("tasks/cancel", json!({ "taskId": task })).await?;
        match answer.error_code() {
            _ if answer.result().is_some() => Ok(true),
            Some(code::INVALID_PARAMS | code::METHOD_NOT_FOUND) => Ok(false),
            _ => Err(Failure::Broken("the server could not take the cancel")),
        }
    }

    pub(crate) async fn cancel_call(self, call: RequestId) {
        // Over HTTP, the stateless revision cancels a call by closing its stream.
        if !self.to.route.stateless || self.upstream.is_stdio() {
            let params = json!({ "requestId": call.to_json() });
            let body =
                json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": params });
            _ = self.tell(message(self.to, MessageKind::Notice, body.to_string())).await;
        }
    }

    /// Answers a server's request that no client will see.
    pub(crate) async fn decline(self, request: &Message) {
        _ = self.tell(message(self.to, MessageKind::Notice, answer_for_client(request))).await;
    }

    /// Answers `roots/list`, if its permission `holds` after any wait. `id` is JSON text.
    pub(crate) async fn tell_roots(self, roots: &Roots, id: &str, holds: impl Fn() -> bool) {
        let answer =
            Outgoing { acts: true, ..message(self.to, MessageKind::Notice, roots.answer(id)) };
        _ = self.tell_while(answer, holds).await;
    }

    /// Answers a task's requests for roots, each under its key, if the permission still `holds`.
    pub(crate) async fn tell_task_roots(
        self,
        task: &str,
        roots: &Roots,
        keys: Vec<String>,
        holds: impl Fn() -> bool,
    ) {
        let answers: Map<_, _> = keys.into_iter().map(|key| (key, roots.result())).collect();
        let params = json!({ "taskId": task, "inputResponses": answers });
        let update = Outgoing { acts: true, ..follow_up(self.to, "tasks/update", params) };
        _ = self.tell_while(update, holds).await;
    }

    pub(crate) async fn close(self) {
        if self.to.route.server.is_some() && !self.to.route.stateless {
            _ = self.tell(message(self.to, MessageKind::Close, String::new())).await;
        }
    }

    async fn ask(self, method: &'static str, params: Value) -> Result<Message, Failure> {
        let exchange = self.upstream.send(self.to, true, follow_up(self.to, method, params));
        // A background job asks too, and the answer may be long.
        let answer = Movable::new(self.to.caller.holder, Box::pin(answer(exchange, || true)));
        answer.await?.ok_or(Failure::NO_ANSWER)
    }

    pub(super) async fn tell(self, message: Outgoing) -> Result<Option<Message>, Failure> {
        self.tell_while(message, || true).await
    }

    async fn tell_while(
        self,
        message: Outgoing,
        holds: impl Fn() -> bool,
    ) -> Result<Option<Message>, Failure> {
        answer(self.upstream.send(self.to, true, message), holds).await
    }
}

async fn answer(
    mut exchange: Exchange,
    holds: impl Fn() -> bool,
) -> Result<Option<Message>, Failure> {
    let answer = async move {
        let mut credential = None;
        loop {
            match exchange.next().await? {
                Incoming::Message(message, _) if message.kind == Kind::Answer => {
                    return echo::without(credential.as_ref(), message).map(Some);
                }
                Incoming::Head(head) if head.status == StatusCode::TOO_MANY_REQUESTS => {
                    return Err(Failure::of_status(head.status, head.retry_after));
                }
                Incoming::Head(head) => credential = head.credential,
                Incoming::Waited(_) if !holds() => return Ok(None),
                Incoming::End | Incoming::Turn(_) => return Ok(None),
                _ => {}
            }
        }
    };
    timeout(ANSWER_TIME, answer).await.unwrap_or(Err(Failure::Timeout))
}

/// Some servers end a session whose client fails a ping.
pub(super) fn answer_for_client(request: &Message) -> String {
    let (id, code) = (request.id().map_or("null", |id| id.raw()), code::METHOD_NOT_FOUND);
    if request.method() == "ping" {
        return format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{}}}}"#);
    }
    let text = quote("the gateway did not pass this request on");
    format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{{"code":{code},"message":{text}}}}}"#)
}

pub(super) fn message(to: To<'_>, kind: MessageKind, body: String) -> Outgoing {
    let version = to.route.version.as_deref().and_then(|version| version.try_into().ok());
    let headers = version.map(|version| (headers::VERSION, version)).into_iter().collect();
    Outgoing { kind, headers, body: body.into(), acts: false, job: None }
}

fn follow_up(to: To<'_>, method: &'static str, params: Value) -> Outgoing {
    let task = if to.route.stateless { params.get("taskId").and_then(Value::as_str) } else { None };
    let name = task.map(|task| (headers::NAME, headers::encode(task)));
    let mut request = request(to, MessageKind::FollowUp, method, params);
    request.headers.extend(name);
    request
}

pub(super) fn request(
    to: To<'_>,
    kind: fn(RequestId) -> MessageKind,
    method: &'static str,
    mut params: Value,
) -> Outgoing {
    if to.route.stateless
        && let Some(params) = params.as_object_mut()
    {
        let meta = json!({
            key::PROTOCOL_VERSION: Revision::STATELESS_VERSION,
            key::CLIENT_INFO: client_info(),
            key::CLIENT_CAPABILITIES: { "extensions": { key::TASKS: {} } },
        });
        params.insert("_meta".into(), meta);
    }
    let id = RequestId::new();
    let body = json!({ "jsonrpc": "2.0", "id": id.to_json(), "method": method, "params": params });
    let mut request = message(to, kind(id), body.to_string());
    if to.route.stateless {
        request.headers.insert(headers::METHOD, HeaderValue::from_static(method));
    }
    request
}

fn client_info() -> Value {
    json!({ "name": "leasegate", "version": env!("CARGO_PKG_VERSION") })
}

/// The params of the gateway's own `initialize`.
pub(super) fn handshake() -> Value {
    json!({ "protocolVersion": Revision::VERSIONS[1], "capabilities": {}, "clientInfo": client_info() })
}
