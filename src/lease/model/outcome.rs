//! How a call ended.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// How a call ended. Where several are on record for one call, the last in this order counts.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Outcome {
    /// It has not ended. A receipt says this only of a call that went on as a task.
    Running,
    /// It may have reached the server, and no answer is on record.
    Unknown,
    /// It was not forwarded, because a person must approve it first.
    Pending,
    /// The server asked its caller for more, and a further call may continue it.
    InputRequired,
    /// The server answered with a result, or completed the task.
    Succeeded,
    /// The server answered with an error, or could not be reached.
    Failed,
    /// It was not forwarded.
    Refused,
    /// It reached the server, and the answer was not shown.
    Withheld,
    /// It was cancelled while it ran.
    Cancelled,
}

/// A call, how it ended, and after how many milliseconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Ended(pub(crate) Uuid, pub(crate) Outcome, pub(crate) u64);
