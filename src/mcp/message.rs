//! The JSON-RPC envelope.

use std::{borrow::Cow, sync::Arc};

use super::{Ambiguous, Edits, Json, JsonError, Value};
use crate::fair::{Claim, Intake};

/// The longest request id or progress token, as JSON text.
pub(crate) const MAX_ID_BYTES: usize = 4096;

/// One JSON-RPC message that can be read in only one way.
pub(crate) struct Message {
    json: Json,
    pub(crate) kind: Kind,
    /// A long message counts against the memory budget by this.
    pub(crate) claim: Option<Arc<Claim>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Request,
    Notification,
    /// A result or an error.
    Answer,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Malformed {
    #[error(transparent)]
    Json(#[from] JsonError),
    #[error(transparent)]
    Ambiguous(#[from] Ambiguous),
    #[error("{0}")]
    Shape(&'static str),
}

impl Message {
    pub(crate) fn parse(bytes: Vec<u8>, max_depth: usize) -> Result<Self, Malformed> {
        let json = Json::parse(bytes, max_depth)?;
        let kind = kind_of(json.root())?;
        Ok(Self { json, kind, claim: None })
    }

    /// Reads a server's message, and mends what its clients would overlook.
    pub(crate) fn mend(bytes: Vec<u8>, max_depth: usize) -> Result<Self, Malformed> {
        let json = super::repair::parse(bytes, max_depth)?;
        let kind = kind_of(json.root())?;
        Ok(Self { json, kind, claim: None })
    }

    /// Takes over the memory that `intake` found for its text.
    pub(crate) fn counted(self, intake: &mut Intake) -> Self {
        Self { claim: intake.finish(self.json.bytes()), ..self }
    }

    /// The message that takes its place, and so shares its claim.
    pub(crate) fn edited(&self, edits: Edits, max_depth: usize) -> Result<Self, Malformed> {
        let edited = Self::parse(edits.render(self.root()).into(), max_depth)?;
        Ok(Self { claim: self.claim.clone(), ..edited })
    }

    /// Its length, if work on it is long.
    pub(crate) fn long(&self) -> Option<usize> {
        Some(self.json.bytes()).filter(|bytes| crate::fair::turns::is_long(*bytes))
    }

    pub(crate) fn root(&self) -> Value<'_> {
        self.json.root()
    }

    pub(super) fn into_text(self) -> String {
        self.json.into_text()
    }

    /// `None` also for the null id of an error that answers no request.
    pub(crate) fn id(&self) -> Option<Value<'_>> {
        self.root().get("id").filter(|id| !id.is_null())
    }

    /// Empty for an answer.
    pub(crate) fn method(&self) -> Cow<'_, str> {
        self.root().text("method").unwrap_or_default()
    }

    pub(crate) fn params(&self) -> Option<Value<'_>> {
        self.root().get("params")
    }

    pub(crate) fn result(&self) -> Option<Value<'_>> {
        self.root().get("result")
    }

    /// The `params` or the `result`, where `_meta` lives.
    pub(crate) fn payload(&self) -> Option<Value<'_>> {
        if self.kind == Kind::Answer { self.result() } else { self.params() }
    }

    pub(crate) fn error_code(&self) -> Option<i32> {
        self.root().at(&["error", "code"])?.as_i64()?.try_into().ok()
    }

    /// The id of the task that this message says it belongs to.
    pub(crate) fn related_task(&self) -> Option<Value<'_>> {
        self.payload()?.at(&["_meta", super::key::RELATED_TASK, "taskId"])
    }

    /// Whether `value` can serve as a request id or a progress token.
    pub(crate) fn is_id(value: Value<'_>) -> bool {
        (value.is_string() || value.is_number()) && value.raw().len() <= MAX_ID_BYTES
    }
}

fn kind_of(root: Value<'_>) -> Result<Kind, Malformed> {
    let shape = |problem| Err(Malformed::Shape(problem));
    if root.is_array() {
        return shape("batches are refused: send one message in each request");
    }
    let [version, id, method, params, result, error] =
        ["jsonrpc", "id", "method", "params", "result", "error"].map(|key| root.only(key));
    if version?.and_then(Value::as_str).as_deref() != Some("2.0") {
        return shape(r#"a message must be an object with "jsonrpc": "2.0""#);
    }
    let (id, method, params, result, error) = (id?, method?, params?, result?, error?);
    let Some(method) = method else {
        // JSON-RPC 1.0 servers send both members, one of them null.
        return match (result.filter(|v| !v.is_null()), error.filter(|v| !v.is_null())) {
            (Some(_), Some(_)) => shape("a response must have a result or an error, not both"),
            (None, Some(_)) => Ok(Kind::Answer),
            _ if result.is_some() && id.is_some_and(Message::is_id) => Ok(Kind::Answer),
            _ => shape("a message needs a method, an error, or a result and an id"),
        };
    };
    if method.as_str().is_none() || result.is_some() || error.is_some() {
        return shape("a request must have a method name, and no result or error");
    }
    if params.is_some_and(|params| !params.is_object() && !params.is_array() && !params.is_null()) {
        return shape("params must be an object or an array");
    }
    match id {
        None => Ok(Kind::Notification),
        Some(id) if Message::is_id(id) => Ok(Kind::Request),
        // Some clients give every message an id.
        Some(id) if id.is_null() && method.raw() == r#""notifications/initialized""# => {
            Ok(Kind::Notification)
        }
        Some(_) => shape("an id must be a string or a number, of at most 4096 bytes"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(members: &str) -> Option<Kind> {
        let text = format!(r#"{{"jsonrpc":"2.0",{members}}}"#);
        Message::parse(text.into(), 8).ok().map(|message| message.kind)
    }

    #[test]
    fn an_envelope_has_one_reading_or_none() {
        assert_eq!(kind(r#""id":0,"method":"m""#), Some(Kind::Request));
        assert_eq!(kind(r#""method":"m","params":{}"#), Some(Kind::Notification));
        assert_eq!(kind(r#""id":"a","result":{}"#), Some(Kind::Answer));
        assert_eq!(kind(r#""id":null,"error":{}"#), Some(Kind::Answer));
        for members in [
            r#""id":1,"method":"m","Method":"n""#,
            r#""ID":1,"method":"m""#,
            r#""id":1,"method":"m","result":{}"#,
            r#""id":1,"result":{},"error":{}"#,
            r#""id":null,"method":"m""#,
            r#""id":1,"method":"m","params":1"#,
            r#""id":1,"method":7"#,
            r#""result":{}"#,
        ] {
            assert_eq!(kind(members), None, "{members}");
        }
    }
}
