//! A task's record, which never changes, and its state, which changes by a few atomic steps.

use std::{collections::BTreeSet, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    lease::{Access, Basis, Changed, Ended, Identity, Origin, Outcome, Work},
    secret::Digest,
};

/// An execution that the server gave an id.
#[derive(Debug, Clone)]
pub(crate) struct Task {
    /// The execution's id, and the handle that the client sees.
    pub(crate) id: Uuid,
    pub(crate) record: TaskRecord,
    pub(crate) state: TaskState,
    /// The end of `task_ttl`.
    pub(crate) limit: UnixMs,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct TaskRecord {
    pub(crate) owner: Digest,
    pub(crate) caller: Identity,
    pub(crate) access: Access,
    pub(crate) work: Work,
    /// Its worker was given a permit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) permit: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) sealed_copy: bool,
    #[serde(default, skip_serializing_if = "Changed::is_none")]
    pub(crate) changed: Changed,
    /// This hash and `policy` record what a sealed task's inputs were fixed as.
    pub(crate) request: Option<Digest>,
    pub(crate) policy: Option<Digest>,
    pub(crate) basis: Basis,
    pub(crate) lease_issued_at: UnixMs,
    pub(crate) lease_valid_until: UnixMs,
    pub(crate) origin: Origin,
    pub(crate) route: Route,
    /// The replica that the task began on, if there are several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) replica: Option<String>,
    pub(crate) server_id: String,
    /// The server's `createdAt`. Under another one, the same id is another task.
    pub(crate) pin: Option<String>,
    pub(crate) created_at: UnixMs,
    pub(crate) poll_ms: Option<u64>,
}

/// The way to the server that holds a session or a task.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Route {
    /// Tells apart the servers of one upstream, which may each give out the same ids.
    #[serde(rename = "place", default, skip_serializing_if = "Option::is_none")]
    pub(crate) destination: Option<Digest>,
    /// An HTTP server's session id, or the id of a stdio process.
    pub(crate) server: Option<String>,
    pub(crate) version: Option<String>,
    pub(crate) stateless: bool,
    /// The client's headers that `pass_headers` names. The gateway's own messages need them too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) headers: Vec<(String, String)>,
}

impl Route {
    /// A server may have other tools and ids for each value of a passed header, such as a project.
    /// Returns a name for the part of it that these `headers` choose, if they could choose any.
    pub(crate) fn part(headers: &[(String, String)]) -> Option<Digest> {
        const OF_ONE_REQUEST: [&str; 3] = ["idempotency-key", "x-request-id", "x-correlation-id"];
        let own = Vec::from_iter(headers.iter().filter(|own| !OF_ONE_REQUEST.contains(&&*own.0)));
        (!own.is_empty()).then(|| Digest::unkeyed(&serde_json::json!(own)))
    }

    pub(crate) fn is_to_part_of(&self, other: &Self) -> bool {
        Self::part(&self.headers) == Self::part(&other.headers)
    }
}

/// What a server says of a task, apart from its content.
#[derive(Debug, Clone)]
pub(crate) struct Observed {
    pub(crate) created_at: Option<String>,
    pub(crate) status: Status,
    pub(crate) ttl: Option<Duration>,
    pub(crate) poll_ms: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TaskState {
    /// `Working` until the first final state.
    pub(crate) status: Status,
    pub(crate) epoch: u64,
    pub(crate) updated_at: UnixMs,
    /// The server is then asked whether it still has the task.
    pub(crate) expires_at: UnixMs,
    pub(crate) cancel: Option<Cancel>,
    /// The URIs that its result links or embeds, each encrypted.
    pub(crate) links: BTreeSet<String>,
    /// The gateway has its result, and no longer asks the server.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) kept: bool,
}

/// A task's status.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "TaskStatus")]
pub(crate) enum Status {
    Working,
    InputRequired,
    Completed,
    Failed,
    Cancelled,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cancel {
    pub(crate) cause: Cause,
    pub(crate) at: UnixMs,
    pub(crate) delivery: Delivery,
}

/// Why work was cancelled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    Owner,
    Operator,
    Revoked,
    /// Policy stopped allowing it.
    Denied,
    /// Its owner showed no valid credential for `max_unattended`.
    Unattended,
    /// No decision could be had, at its creation or for the grace time.
    Undecided,
    /// Its tool may not run as a task.
    Barred,
    Expired,
    Server,
}

/// Whether the server has been told to stop.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Delivery {
    Owed {
        retry_at: UnixMs,
    },
    Confirmed,
    /// The server no longer knew the task, had finished it, or refused.
    Unconfirmed,
    /// The process that ran it is no more.
    Killed,
}

#[derive(Debug, Clone)]
pub(crate) enum Change {
    Finish {
        status: Status,
        at: UnixMs,
    },
    Cancel {
        cause: Cause,
        at: UnixMs,
    },
    Deliver(Delivery),
    /// The server keeps it for longer.
    Extend(UnixMs),
    Link(Vec<String>),
    /// Whether the gateway has its result.
    Keep(bool),
}

impl Task {
    /// How it stands. Its time runs from the start of its call until the gateway learned of its end.
    pub(crate) fn ended(&self) -> Ended {
        let outcome = match self.state.status {
            Status::Working | Status::InputRequired => Outcome::Running,
            Status::Completed => Outcome::Succeeded,
            Status::Failed => Outcome::Failed,
            Status::Cancelled => Outcome::Cancelled,
        };
        Ended(self.id, outcome, self.state.updated_at.saturating_sub(clock::time_of(self.id)))
    }

    /// Whether `observed` describes this task, and not a later one with the same id.
    pub(crate) fn is(&self, observed: &Observed) -> bool {
        self.record.pin == observed.created_at
    }

    /// Whether the end of its authority would cancel it.
    pub(crate) fn runs_live(&self) -> bool {
        self.record.work == Work::Live && !self.state.status.is_final()
    }

    /// When it is as unknown as one that never was. Servers renew a TTL, or count it from a task's
    /// end, so until the limit they have the last word.
    pub(crate) fn ends_at(&self) -> UnixMs {
        if self.is_cancelled() {
            self.state.expires_at
        } else {
            self.limit.max(self.state.expires_at)
        }
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.state.epoch > 0
    }
}

impl TaskRecord {
    /// What showing the task is decided on. A sealed copy no longer depends on its resources.
    pub(crate) fn shown(&self) -> Access {
        let mut access = self.access.clone();
        access.resources.retain(|_| !self.sealed_copy);
        access
    }
}

impl Status {
    pub(crate) fn is_final(self) -> bool {
        !matches!(self, Self::Working | Self::InputRequired)
    }
}

impl TaskState {
    pub(crate) fn new(now: UnixMs, expires_at: UnixMs) -> Self {
        let (status, links) = (Status::Working, BTreeSet::new());
        Self { status, epoch: 0, updated_at: now, expires_at, cancel: None, links, kept: false }
    }

    /// The first final state wins, and a change made twice is made once.
    pub(crate) fn apply(&mut self, change: Change) {
        match change {
            Change::Finish { .. } | Change::Cancel { .. } if self.status.is_final() => {}
            Change::Finish { status: Status::Cancelled, at } => {
                self.cancel(Cancel { cause: Cause::Server, at, delivery: Delivery::Confirmed });
            }
            Change::Finish { status, at } => (self.status, self.updated_at) = (status, at),
            Change::Cancel { cause, at } => {
                // The first try is the canceller's; the sweeper's comes a moment later.
                let delivery = Delivery::Owed { retry_at: at.saturating_add(5_000) };
                self.cancel(Cancel { cause, at, delivery });
            }
            Change::Deliver(delivery) => {
                if self.owes_cancel() {
                    self.cancel.iter_mut().for_each(|cancel| cancel.delivery = delivery);
                }
            }
            Change::Extend(expires_at) => self.expires_at = self.expires_at.max(expires_at),
            Change::Link(links) => self.links.extend(links),
            Change::Keep(kept) => self.kept = kept && self.status.is_final() && self.epoch == 0,
        }
    }

    pub(crate) fn owes_cancel(&self) -> bool {
        matches!(self.cancel, Some(Cancel { delivery: Delivery::Owed { .. }, .. }))
    }

    /// When the sweeper must next look at it.
    pub(crate) fn due_at(&self) -> UnixMs {
        match self.cancel {
            Some(Cancel { delivery: Delivery::Owed { retry_at }, .. }) => retry_at,
            _ => self.expires_at,
        }
    }

    fn cancel(&mut self, cancel: Cancel) {
        self.epoch += 1;
        (self.status, self.updated_at, self.cancel) = (Status::Cancelled, cancel.at, Some(cancel));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;

    fn changes() -> impl Strategy<Value = Change> {
        let finals = select(vec![Status::Completed, Status::Failed, Status::Cancelled]);
        prop_oneof![
            (finals, 0..9u64).prop_map(|(status, at)| Change::Finish { status, at }),
            (0..9u64).prop_map(|at| Change::Cancel { cause: Cause::Owner, at }),
            select(vec![Delivery::Confirmed, Delivery::Owed { retry_at: 3 }])
                .prop_map(Change::Deliver),
            (0..9u64).prop_map(Change::Extend),
            "[ab]".prop_map(|link| Change::Link(vec![link])),
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_first_final_state_wins(changes in prop::collection::vec(changes(), 0..8)) {
            let first = changes.iter().find_map(|change| match change {
                Change::Finish { status, .. } => Some(*status),
                Change::Cancel { .. } => Some(Status::Cancelled),
                _ => None,
            });
            let mut state = TaskState::new(0, 4);
            for change in changes {
                state.apply(change.clone());
                let once = state.clone();
                state.apply(change);
                prop_assert_eq!(&state, &once);
            }
            prop_assert_eq!(state.status, first.unwrap_or(Status::Working));
            prop_assert_eq!(state.epoch, u64::from(first == Some(Status::Cancelled)));
            prop_assert!(state.expires_at >= 4);
        }
    }
}
