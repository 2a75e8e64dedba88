//! The MCP wire: JSON that is indexed and edited in place, the JSON-RPC envelope, the table of
//! methods, task objects, headers and event streams. Nothing here decides anything.

mod edit;
pub(crate) mod events;
pub(crate) mod headers;
pub(crate) mod json;
mod message;
mod methods;
mod parser;
mod repair;
mod request_id;
mod span;
mod task;

pub(crate) use edit::{Edits, quote};
pub(crate) use json::{Ambiguous, Json, JsonError, Value};
pub(crate) use message::{Kind, MAX_ID_BYTES, Malformed, Message};
pub(crate) use methods::{Listing, Method, Revision, Touches};
pub(crate) use request_id::RequestId;
pub(crate) use task::{TaskView, task_metadata};

/// Keys of `_meta` and of capabilities.
pub(crate) mod key {
    pub(crate) const CLIENT_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
    pub(crate) const CLIENT_INFO: &str = "io.modelcontextprotocol/clientInfo";
    pub(crate) const EVENTS: &str = "io.modelcontextprotocol/events";
    pub(crate) const PROTOCOL_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
    pub(crate) const RELATED_TASK: &str = "io.modelcontextprotocol/related-task";
    pub(crate) const SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";
    pub(crate) const TASKS: &str = "io.modelcontextprotocol/tasks";
}

/// The error codes of JSON-RPC and MCP.
pub(crate) mod code {
    pub(crate) const PARSE_ERROR: i32 = -32700;
    pub(crate) const INVALID_REQUEST: i32 = -32600;
    pub(crate) const METHOD_NOT_FOUND: i32 = -32601;
    pub(crate) const INVALID_PARAMS: i32 = -32602;
    pub(crate) const INTERNAL_ERROR: i32 = -32603;
    pub(crate) const HEADER_MISMATCH: i32 = -32020;
    pub(crate) const MISSING_CAPABILITY: i32 = -32021;
    pub(crate) const UNSUPPORTED_VERSION: i32 = -32022;
    pub(crate) const URL_ELICITATION_REQUIRED: i32 = -32042;
}
