//! Handles that need no record: a server's id, encrypted with its kind, upstream, owner and expiry.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use uuid::Uuid;

use super::Visit;
use crate::{
    clock::{self, UnixMs},
    lease::{Access, Origin, Route, Terms},
    secret::{CryptoError, Digest},
};

/// The longest handle that travels in a header or as a request id.
pub(super) const MAX_HANDLE_BYTES: usize = 4000;

/// The names of its fields are a stored format: handles outlive a release.
pub(super) trait Handle: Serialize + DeserializeOwned {
    const KIND: &'static str;
    /// It works only in the MCP session that it was issued in.
    const IN_SESSION: bool = false;
}

#[derive(Serialize, Deserialize)]
pub(super) struct Session {
    pub(super) id: Uuid,
    pub(super) server: Option<String>,
}

/// Holds JSON text, like every server's id here but a task's or a session's.
#[derive(Serialize, Deserialize)]
pub(super) struct Cursor(pub(super) String);

/// A `requestState`, which continues its execution.
#[derive(Serialize, Deserialize)]
pub(super) struct Round {
    /// Absent if the server gave none.
    pub(super) state: Option<String>,
    /// The keys of requests for roots, which the client was not shown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) roots: Vec<String>,
    pub(super) execution: Uuid,
    pub(super) since: u64,
    /// The grant that paid for its chain. Such a round can be answered once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) approval: Option<Uuid>,
}

/// An event id.
#[derive(Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) event: String,
    /// Absent on a session's standing stream.
    pub(super) call: Option<Resumable>,
}

/// All that it takes to gate the rest of a call's stream.
#[derive(Serialize, Deserialize)]
pub(super) struct Resumable {
    pub(super) execution: Uuid,
    pub(super) since: u64,
    pub(super) method: String,
    pub(super) access: Access,
    pub(super) hash: Option<Digest>,
    pub(super) terms: Terms,
    pub(super) origin: Origin,
    pub(super) route: Route,
    pub(super) task: Option<String>,
    pub(super) may_become_task: bool,
}

/// The id of a server's request to the client.
#[derive(Serialize, Deserialize)]
pub(super) struct Asking {
    pub(super) id: String,
    pub(super) route: Route,
    pub(super) execution: Uuid,
    pub(super) since: u64,
    /// Absent if a task's record has it, or if it is too large and the execution must still run.
    pub(super) access: Option<Access>,
    pub(super) task: Option<String>,
}

/// A task of a public upstream, which keeps no records.
#[derive(Serialize, Deserialize)]
pub(super) struct PublicTask {
    pub(super) id: String,
    pub(super) route: Route,
}

impl Handle for Session {
    const KIND: &'static str = "session";
}

impl Handle for Cursor {
    const KIND: &'static str = "cursor";
}

impl Handle for Round {
    const KIND: &'static str = "round";
}

impl Handle for Position {
    const KIND: &'static str = "event";
    const IN_SESSION: bool = true;
}

impl Handle for Asking {
    const KIND: &'static str = "request";
    const IN_SESSION: bool = true;
}

impl Handle for PublicTask {
    const KIND: &'static str = "task";
}

impl Visit {
    /// `scope` is whatever else it must come back with.
    pub(super) fn encrypt<H: Handle>(
        &self,
        scope: &[u8],
        handle: &H,
    ) -> Result<String, CryptoError> {
        self.seal_until(self.handles_expire(), scope, handle)
    }

    pub(super) fn seal_until<H: Handle>(
        &self,
        until: UnixMs,
        scope: &[u8],
        handle: &H,
    ) -> Result<String, CryptoError> {
        self.authority().secret.handles.encrypt(&self.context::<H>(scope), &(until, handle))
    }

    pub(super) fn open<H: Handle>(&self, scope: &[u8], text: &str) -> Option<H> {
        self.open_dated(scope, text).map(|(_, handle)| handle)
    }

    pub(super) fn open_dated<H: Handle>(&self, scope: &[u8], text: &str) -> Option<(UnixMs, H)> {
        let opened: (UnixMs, H) =
            self.authority().secret.handles.decrypt(&self.context::<H>(scope), text)?;
        (opened.0 > clock::now()).then_some(opened)
    }

    pub(super) fn handles_expire(&self) -> UnixMs {
        let fresh = || clock::after(self.core.settings.limits.session_time);
        self.session.map_or_else(fresh, |(_, until)| until)
    }

    fn context<H: Handle>(&self, scope: &[u8]) -> Vec<u8> {
        let session = self.session_id().filter(|_| H::IN_SESSION).unwrap_or_default();
        let (kind, upstream) = (H::KIND.as_bytes(), self.upstream.name.as_bytes());
        [kind, b"/", upstream, b"/", &self.caller.owner.0, session.as_bytes(), scope].concat()
    }
}
