//! Every way that a request can fail, and the one place that words the answer.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{
    consent::{self, LinkForm},
    response::{self, Body},
};
use crate::{
    enforce::Unended,
    lease::{Refusal, StoreError, Unstopped, Verdict},
    mcp::{Ambiguous, JsonError, Malformed, Revision, code},
    secret::CryptoError,
    upstream::{Failure, Forwarded},
};

const DENY: i32 = -31403;
const CANCEL: i32 = -31410;
const QUARANTINE: i32 = -31423;
const PENDING: i32 = -31428;
const UPSTREAM: i32 = -31502;
const RETRY: i32 = -31503;
const CONSENT: i32 = -31511;

const OUT_OF_ROOM: &str = "Not done: the gateway's receipts are nearly full, and this caller or its \
    tenant has used its share of them. If a second try is refused too, tell the user that the \
    gateway's operator must make room";

pub(crate) enum Fault {
    /// The HTTP status also gives the code: 404 is -31404.
    Http(StatusCode, &'static str),
    /// The caller is over a rate, and its next request would pass after this time.
    TooFast(&'static str, std::time::Duration),
    /// It names the methods that are allowed.
    MethodNotAllowed(&'static str),
    /// A DELETE names no session. MCP 2026-07-28 asks for 405 here, and the earlier versions ask
    /// for 400 only of servers that require a session, which the gateway does not.
    NoSessionToEnd,
    Challenge {
        status: StatusCode,
        header: String,
        reason: &'static str,
    },
    Malformed(Malformed),
    Mismatch(&'static str),
    UnknownVersion {
        requested: String,
        supported: &'static [&'static str],
    },
    UnknownMethod(Revision),
    NoEnvelope,
    NoTasksExtension,
    InvalidParams(&'static str),
    /// The arguments are past their tool's bounds.
    Unfit(String),
    /// `id` is the request for approval, which lasts `until` then.
    Pending {
        refusal: Refusal,
        id: Uuid,
        until: crate::clock::UnixMs,
        /// A model gets to read a tool's result, and seldom an error.
        as_result: bool,
        stateless: bool,
    },
    /// The session's program has lost its state, so a side effect was not sent.
    Restarted {
        as_result: bool,
        stateless: bool,
    },
    Disapproved(Refusal),
    /// The cause of this refusal does not lie in policy, and the text says what to do.
    Advised(Refusal, Forwarded, String),
    /// For a handle, one answer covers never issued, expired and someone else's.
    UnknownSession,
    UnknownTask,
    Refused {
        refusal: Refusal,
        forwarded: Forwarded,
        task: Option<Box<Value>>,
    },
    /// The user can give the consent at this link.
    NeedsConsent(String, LinkForm),
    Upstream {
        failure: Failure,
        receipt: Option<Uuid>,
    },
}

impl Fault {
    pub(crate) const UNKNOWN_REQUEST: Self =
        Self::Http(StatusCode::BAD_REQUEST, "no request with this id is waiting for a response");
    pub(crate) const TASK_FINISHED: Self = Self::InvalidParams("the task has finished already");

    pub(crate) const fn too_many(words: &'static str) -> Self {
        Self::Http(StatusCode::TOO_MANY_REQUESTS, words)
    }

    /// The refusal of a message that the server has not been sent.
    pub(crate) fn unsent(refusal: Refusal) -> Self {
        Self::refused(refusal, Forwarded::No)
    }

    pub(crate) fn refused(refusal: Refusal, forwarded: Forwarded) -> Self {
        Self::Refused { refusal, forwarded, task: None }
    }

    /// The refusal of a client's call. With `lacks_room`, its caller is over its share of the receipts.
    pub(crate) fn of_call(refusal: Refusal, forwarded: Forwarded, lacks_room: bool) -> Self {
        if lacks_room && refusal == (Refusal { verdict: Verdict::Retry, receipt: None }) {
            return Self::Advised(refusal, forwarded, OUT_OF_ROOM.into());
        }
        Self::refused(refusal, forwarded)
    }

    /// Something that a decision needs is down.
    pub(crate) fn retry(forwarded: Forwarded) -> Self {
        Self::refused(Refusal { verdict: Verdict::Retry, receipt: None }, forwarded)
    }

    pub(crate) fn shape(problem: &'static str) -> Self {
        Self::Malformed(Malformed::Shape(problem))
    }

    /// Something is down or late, and nothing was refused.
    pub(crate) fn is_outage(&self) -> bool {
        match self {
            Self::Refused { refusal, .. } | Self::Advised(refusal, ..) => {
                refusal.verdict == Verdict::Retry
            }
            Self::Upstream { failure, .. } => *failure != Failure::NeedsSession,
            _ => false,
        }
    }

    /// Returns its code, and the refusal behind it.
    pub(crate) fn summary(&self) -> (i32, Option<Refusal>) {
        let refusal = match self {
            Self::Refused { refusal, .. }
            | Self::Pending { refusal, .. }
            | Self::Advised(refusal, ..)
            | Self::Disapproved(refusal) => Some(*refusal),
            _ => None,
        };
        (self.error().0, refusal)
    }

    /// Corrects `forwarded` for a fault that arose after the server answered.
    pub(crate) fn after_answer(self) -> Self {
        match self {
            Self::Refused { refusal, task, .. } => {
                Self::Refused { refusal, forwarded: Forwarded::Yes, task }
            }
            other => other,
        }
    }

    /// `id` is the request's, as JSON text.
    pub(crate) fn response(&self, id: Option<&str>) -> Response<Body> {
        let status = self.status(id.is_some());
        let mut response = response::json(status, self.message(id));
        let extra = match self {
            Self::MethodNotAllowed(allowed) => {
                Some((header::ALLOW, HeaderValue::from_static(allowed)))
            }
            Self::NoSessionToEnd => Some((header::ALLOW, HeaderValue::from_static("GET, POST"))),
            Self::Challenge { header, .. } => {
                header.try_into().ok().map(|h| (header::WWW_AUTHENTICATE, h))
            }
            Self::TooFast(_, wait) => Some((header::RETRY_AFTER, (wait.as_secs() + 1).into())),
            Self::Upstream { failure: Failure::Later(_, seconds), .. } => {
                Some((header::RETRY_AFTER, (*seconds).into()))
            }
            _ if matches!(status.as_u16(), 429 | 503) => {
                Some((header::RETRY_AFTER, HeaderValue::from(1)))
            }
            _ => None,
        };
        response.headers_mut().extend(extra);
        response
    }

    pub(crate) fn message(&self, id: Option<&str>) -> Bytes {
        if let Self::NeedsConsent(link, LinkForm::InputRequired) = self {
            return response::result_message(id, &consent::input_required(link));
        }
        let (code, message, data) = self.error();
        let as_result = match *self {
            Self::Pending { as_result: true, stateless, .. } => {
                Some(("leasegate/approval", stateless))
            }
            Self::Restarted { as_result: true, stateless } => {
                Some(("leasegate/restart", stateless))
            }
            _ => None,
        };
        if let Some((key, stateless)) = as_result {
            let mut result = json!({ "content": [{ "type": "text", "text": message }], "isError": true, "_meta": { key: data } });
            if stateless && let Some(members) = result.as_object_mut() {
                members.insert("resultType".into(), "complete".into());
            }
            return response::result_message(id, &result);
        }
        let error = match data {
            Some(data) => json!({ "code": code, "message": message, "data": data }),
            None => json!({ "code": code, "message": message }),
        };
        format!(r#"{{"jsonrpc":"2.0","id":{},"error":{error}}}"#, id.unwrap_or("null")).into()
    }

    /// Clients show an error cleanly only under HTTP 200, so that is used where there is an id.
    fn status(&self, has_id: bool) -> StatusCode {
        use StatusCode as S;
        match self {
            Self::Http(status, _) | Self::Challenge { status, .. } => *status,
            Self::TooFast(..) => S::TOO_MANY_REQUESTS,
            Self::MethodNotAllowed(_) | Self::NoSessionToEnd => S::METHOD_NOT_ALLOWED,
            Self::UnknownSession => S::NOT_FOUND,
            Self::UnknownMethod(Revision::Stateless) if has_id => S::NOT_FOUND,
            Self::Malformed(_)
            | Self::Mismatch(_)
            | Self::UnknownVersion { .. }
            | Self::NoEnvelope
            | Self::NoTasksExtension => S::BAD_REQUEST,
            Self::Upstream { failure: Failure::NeedsSession, .. } => S::BAD_REQUEST,
            Self::Upstream { failure: Failure::Busy(_), .. } => S::TOO_MANY_REQUESTS,
            // Clients fall back or slow down on these.
            Self::Upstream { failure: Failure::Later(status, _), .. } => *status,
            Self::Upstream { failure: Failure::Status(status), .. }
                if matches!(status.as_u16(), 400 | 405 | 409 | 413) =>
            {
                *status
            }
            _ if has_id => S::OK,
            Self::UnknownMethod(_)
            | Self::InvalidParams(_)
            | Self::Unfit(_)
            | Self::UnknownTask => S::BAD_REQUEST,
            Self::Refused { refusal, .. } | Self::Advised(refusal, ..)
                if refusal.verdict == Verdict::Retry =>
            {
                S::SERVICE_UNAVAILABLE
            }
            Self::Refused { .. }
            | Self::Pending { .. }
            | Self::Disapproved(_)
            | Self::Advised(..)
            | Self::NeedsConsent(..) => S::FORBIDDEN,
            Self::Upstream { .. } | Self::Restarted { .. } => S::BAD_GATEWAY,
        }
    }

    fn error(&self) -> (i32, String, Option<Value>) {
        let by_status = |status: StatusCode| -31000 - i32::from(status.as_u16());
        let (code, message) = match self {
            Self::Http(status, text) | Self::Challenge { status, reason: text, .. } => {
                (by_status(*status), *text)
            }
            Self::TooFast(text, _) => (by_status(self.status(false)), *text),
            Self::MethodNotAllowed(_) => (
                by_status(self.status(false)),
                "this HTTP method is not allowed here; the Allow header lists those that are",
            ),
            Self::NoSessionToEnd => (
                by_status(self.status(false)),
                "DELETE ends a session, and this request names none; send the Mcp-Session-Id \
                 header that `initialize` returned. Without a session, there is nothing to end",
            ),
            Self::Malformed(problem) => {
                let unparsed =
                    matches!(problem, Malformed::Json(JsonError::Syntax(_) | JsonError::Encoding));
                return (
                    if unparsed { code::PARSE_ERROR } else { code::INVALID_REQUEST },
                    problem.to_string(),
                    None,
                );
            }
            Self::Mismatch(problem) => (code::HEADER_MISMATCH, *problem),
            Self::UnknownVersion { requested, supported } => {
                let data = json!({ "supported": supported, "requested": requested });
                return (
                    code::UNSUPPORTED_VERSION,
                    "Unsupported protocol version".into(),
                    Some(data),
                );
            }
            Self::UnknownMethod(_) => (code::METHOD_NOT_FOUND, "Method not found"),
            Self::NoEnvelope => (
                code::INVALID_PARAMS,
                "in this protocol version, `_meta` must carry the protocol version and the \
                 client's capabilities",
            ),
            Self::NoTasksExtension => {
                let data = json!({ "requiredCapabilities": { "extensions": { crate::mcp::key::TASKS: {} } } });
                return (
                    code::MISSING_CAPABILITY,
                    "this request needs the tasks extension; declare it in the client's \
                     capabilities"
                        .into(),
                    Some(data),
                );
            }
            Self::InvalidParams(problem) => (code::INVALID_PARAMS, *problem),
            Self::Unfit(problem) => return (code::INVALID_PARAMS, problem.clone(), None),
            Self::Pending { refusal, id, until, .. } => {
                let until = crate::clock::rfc3339(*until);
                let message = format!(
                    "Not done yet: a person must approve this call. It is waiting as the request {id}, until {until}. \
                     Tell the user, wait, and then repeat exactly the same call. A changed call needs a new approval."
                );
                let data = json!({ "verdict": Verdict::Pending, "receipt": refusal.receipt, "forwarded": Forwarded::No, "id": id, "expires_at": until });
                return (PENDING, message, Some(data));
            }
            Self::Disapproved(refusal) => {
                let (code, _, data) = refusal_error(*refusal, Forwarded::No, None);
                return (
                    code,
                    with_receipt(
                        "Denied: a person has refused this call. Do not repeat it",
                        *refusal,
                    ),
                    data,
                );
            }
            Self::Advised(refusal, forwarded, advice) => {
                let (code, _, data) = refusal_error(*refusal, *forwarded, None);
                return (code, with_receipt(advice, *refusal), data);
            }
            Self::Restarted { .. } => {
                let data = json!({ "forwarded": Forwarded::No });
                return (UPSTREAM, Failure::Restarted.to_string(), Some(data));
            }
            Self::UnknownSession => (-32001, "Session not found"),
            Self::UnknownTask => (code::INVALID_PARAMS, "Task not found"),
            Self::Refused { refusal, forwarded, task } => {
                return refusal_error(*refusal, *forwarded, task.as_deref());
            }
            Self::NeedsConsent(link, form) => {
                let (mut step, mut code) = (consent::elicitation(link), CONSENT);
                if let (LinkForm::SessionError, Some(step)) = (form, step.as_object_mut()) {
                    step.insert("elicitationId".into(), json!(crate::clock::new_id()));
                    code = code::URL_ELICITATION_REQUIRED;
                }
                let data = json!({ "elicitations": [step], "forwarded": Forwarded::No });
                return (code, consent::words(link), Some(data));
            }
            Self::Upstream { failure, receipt } => {
                let data = json!({ "forwarded": failure.forwarded(), "receipt": receipt });
                return (UPSTREAM, failure.to_string(), Some(data));
            }
        };
        (code, message.into(), None)
    }
}

/// Tells the verdict, and never the rule or the resource behind it.
fn refusal_error(
    refusal: Refusal,
    forwarded: Forwarded,
    task: Option<&Value>,
) -> (i32, String, Option<Value>) {
    // Where no approval can be asked for, the want of one is a denial.
    let verdict = if refusal.verdict == Verdict::Pending { Verdict::Deny } else { refusal.verdict };
    let held = task.and_then(|data| data.get("quarantine")?.as_str());
    let (code, message) = match verdict {
        Verdict::Deny | Verdict::Pending => (DENY, "Denied: this is not permitted now"),
        Verdict::Cancel => (CANCEL, "Cancelled: no result will be shown"),
        Verdict::Quarantine => (QUARANTINE, "Withheld: the result may not be shown now"),
        Verdict::Retry | Verdict::Allow => (RETRY, "Not decided: try again shortly"),
    };
    let caution = match forwarded {
        _ if task.is_some() && held.is_none() => "",
        Forwarded::No => "",
        Forwarded::Yes => ". The server did get the call",
        Forwarded::Unknown => ". The server may have got the call",
    };
    let mut data = task.and_then(Value::as_object).cloned().unwrap_or_default();
    data.insert("verdict".into(), verdict.as_str().into());
    data.insert("receipt".into(), json!(refusal.receipt));
    data.insert("forwarded".into(), json!(forwarded));
    let later = held
        .map(|uri| format!(". Once it is permitted, read it as the resource {uri}"))
        .unwrap_or_default();
    (code, with_receipt(&format!("{message}{caution}"), refusal) + &later, Some(data.into()))
}

/// Most clients show only an error's message, and a user needs the id to ask why.
fn with_receipt(message: &str, refusal: Refusal) -> String {
    match refusal.receipt {
        Some(id) => format!("{message} (receipt {id})"),
        None => message.into(),
    }
}

impl From<Malformed> for Fault {
    fn from(problem: Malformed) -> Self {
        Self::Malformed(problem)
    }
}

impl From<Ambiguous> for Fault {
    fn from(problem: Ambiguous) -> Self {
        Self::Malformed(problem.into())
    }
}

impl From<StoreError> for Fault {
    fn from(_: StoreError) -> Self {
        Self::retry(Forwarded::No)
    }
}

impl From<Unstopped> for Fault {
    fn from(_: Unstopped) -> Self {
        Self::retry(Forwarded::Unknown)
    }
}

impl From<Unended> for Fault {
    fn from(why: Unended) -> Self {
        match why {
            Unended::Store(error) => error.into(),
            Unended::Unstopped(error) => error.into(),
        }
    }
}

impl From<CryptoError> for Fault {
    fn from(_: CryptoError) -> Self {
        Self::retry(Forwarded::Unknown)
    }
}
