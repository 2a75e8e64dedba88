//! A forwarded call, for as long as it runs.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use uuid::Uuid;

use crate::lease::{Caller, CanonicalRequest, Cause, Refusal, Step, Verdict};

pub(crate) struct Execution {
    /// Upstream it stands for a request id or progress token that is a string. It is also the
    /// handle of the task that the call may become.
    pub(crate) id: Uuid,
    pub(crate) request: CanonicalRequest,
    pub(crate) origin: Origin,
    /// The revocation log's number when it began. A later revocation ends it for good.
    pub(crate) since: u64,
    /// The earlier round of the same call.
    pub(crate) continues: Option<Uuid>,
    /// The task that it asks about.
    pub(crate) task: Option<Uuid>,
    /// The executions under whose permits it runs, outermost first. All must still run.
    pub(crate) within: Vec<Uuid>,
    pub(crate) public: bool,
    pub(crate) may_become_task: bool,
    /// A stream or a wait with no end of its own.
    pub(crate) standing: bool,
    /// It fetches a result that an operator has released to its owner.
    pub(crate) declassified: AtomicBool,
    /// Whether the request may go ahead, once that is on record for good.
    is_allowed: OnceLock<bool>,
    was_pending: AtomicBool,
    /// Its `pending` verdict was counted as a repeat of this receipt.
    pub(crate) repeated: OnceLock<Uuid>,
    stop: OnceLock<Stop>,
    stopped: Notify,
    end_moved: Notify,
}

/// What the client calls an execution.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) session: Option<Uuid>,
    /// The client's request id. It is JSON text, as `progress_token` is.
    pub(crate) request_id: Option<String>,
    pub(crate) progress_token: Option<String>,
    /// The server is sent this for whichever of the two is a number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) number: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    Cancelled(Cause),
    /// The client resumed its stream on another connection.
    Superseded,
    /// It was answered, its session ended, or its credential expired.
    Closed,
    /// The watchdog closed a stream, and left the work behind it alone.
    Refused(Refusal),
    Shutdown,
}

impl Execution {
    pub(crate) fn new(request: CanonicalRequest, origin: Origin, since: u64) -> Self {
        Self {
            id: crate::clock::new_id(),
            request,
            origin,
            since,
            continues: None,
            task: None,
            within: Vec::new(),
            public: false,
            may_become_task: false,
            standing: false,
            declassified: AtomicBool::new(false),
            is_allowed: OnceLock::new(),
            was_pending: AtomicBool::new(false),
            repeated: OnceLock::new(),
            stop: OnceLock::new(),
            stopped: Notify::new(),
            end_moved: Notify::new(),
        }
    }

    /// Returns this execution with another reading of its request, before it is forwarded.
    pub(crate) fn with(&self, request: CanonicalRequest) -> Self {
        let Self { id, since, continues, task, public, may_become_task, standing, .. } = *self;
        let (within, new) = (self.within.clone(), Self::new(request, self.origin.clone(), since));
        let (is_allowed, was_pending) =
            (self.is_allowed.clone(), self.was_pending.load(Relaxed).into());
        Self {
            id,
            continues,
            task,
            within,
            public,
            may_become_task,
            standing,
            is_allowed,
            was_pending,
            repeated: self.repeated.clone(),
            ..new
        }
    }

    /// Returns the place of the decision that is about to go on record. Any refusal that comes
    /// before the decision `on_request` stands for that.
    pub(crate) fn next_step(&self, on_request: bool, verdict: Verdict) -> Step {
        if self.is_allowed.get().is_some() || (!on_request && verdict == Verdict::Allow) {
            return Step::Recheck;
        }
        if verdict != Verdict::Pending {
            _ = self.is_allowed.set(verdict == Verdict::Allow);
        }
        if self.was_pending.swap(true, Relaxed) { Step::AfterPending } else { Step::Call }
    }

    /// For an execution that takes up a call which was allowed earlier.
    pub(crate) fn mark_resumed(&self) {
        _ = self.is_allowed.set(true);
    }

    pub(crate) fn was_allowed(&self) -> bool {
        self.is_allowed.get() == Some(&true)
    }

    pub(crate) fn caller(&self) -> &Arc<Caller> {
        &self.request.question.caller
    }

    /// Whether a cancel of `task` ends it. A request for the status is answered instead.
    pub(crate) fn waits_for(&self, task: Uuid) -> bool {
        (self.task == Some(task) && self.request.method != "tasks/get")
            || self.within.contains(&task)
    }

    /// Or one of a plain method, which is decided like a tool.
    pub(crate) fn is_tool_call(&self) -> bool {
        let goes_on = self.task.is_some() || self.request.method == "(input)";
        self.request.question.access.tool().is_some() && !goes_on
    }

    /// A worker made it, with its permit as the credential.
    pub(crate) fn is_nested(&self) -> bool {
        !self.within.is_empty()
    }

    /// What the end of its MCP session means for it. Tasks go on.
    pub(crate) fn stop_with_session(&self) -> Stop {
        if self.standing || self.task.is_some() {
            Stop::Closed
        } else {
            Stop::Cancelled(Cause::Owner)
        }
    }

    /// The first reason wins. Returns whether this was it.
    pub(crate) fn stop(&self, stop: Stop) -> bool {
        let first = self.stop.set(stop).is_ok();
        self.stopped.notify_waiters();
        first
    }

    /// Returns why it was stopped, if it has been.
    pub(crate) fn stop_reason(&self) -> Option<Stop> {
        self.stop.get().copied()
    }

    pub(crate) fn cancelled(&self) -> Option<Cause> {
        match self.stop.get() {
            Some(Stop::Cancelled(cause)) => Some(*cause),
            _ => None,
        }
    }

    /// Tells a standing stream that its credential may now end at another time.
    pub(crate) fn move_end(&self) {
        self.end_moved.notify_one();
    }

    pub(crate) async fn end_moved(&self) {
        self.end_moved.notified().await;
    }

    pub(crate) async fn stopped(&self) -> Stop {
        loop {
            let signal = self.stopped.notified();
            if let Some(stop) = self.stop.get() {
                return *stop;
            }
            signal.await;
        }
    }
}

impl Origin {
    /// `id` is JSON text, in which one string can be written in many ways.
    pub(crate) fn has_request_id(&self, id: &str) -> bool {
        let text = |id| serde_json::from_str::<String>(id).ok();
        let own = self.request_id.as_deref();
        own.is_some_and(|own| own == id || text(own).is_some_and(|own| Some(own) == text(id)))
    }
}
