//! What the admin API shows of a task.

use std::{collections::BTreeSet, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Caller, Id, Problem, Time};
use crate::{
    clock,
    enforce::Sighting,
    gateway::Core,
    lease::{Access, Cause, Delivery, Effect, Lease, Resource, Status, Task, Work},
    secret::Digest,
};

/// A task, with its owner and the lease under which it runs.
#[derive(Serialize, JsonSchema)]
pub(super) struct LeaseRecord {
    #[serde(flatten)]
    pub(super) latest: Latest,
    /// The replica that the task began on, or null with the embedded store.
    replica: Option<String>,
    /// The upstream that runs the task.
    upstream: Arc<str>,
    /// The tool that was called, if the call was to a tool.
    tool: Option<String>,
    work: Work,
    mode: Mode,
    #[serde(flatten)]
    caller: Caller,
    /// The earliest revision that an invalidation still allows.
    minimum_data_revision: Option<u64>,
    /// A keyed hash of the request and its owner.
    request_hash: Option<Digest>,
    /// The resources that the task's result depends on.
    parents: Vec<Parent>,
    /// The parts of a task that are shown only after a new decision.
    protected_outputs: &'static [&'static str],
    /// The classes of the resources that the task may use.
    allowed_resource_classes: BTreeSet<String>,
    /// What the task may do to those resources.
    allowed_actions: Vec<Effect>,
    /// The hosts to which the task's server process may connect.
    allowed_egress_destinations: Vec<String>,
    /// When the task began.
    created_at: Time,
    /// When the task's TTL ends. It is put off while the server still knows the task.
    expires_at: Time,
    /// The id of the latest revocation, signal or invalidation that applied to the task.
    last_invalidation_event: Option<Id>,
    /// Zero until the task is cancelled.
    cancellation_epoch: u64,
    /// Null unless the task is cancelled.
    cancel: Option<Cancellation>,
    commit_policy: CommitPolicy,
    disclosure_policy: DisclosurePolicy,
    /// The checkpoints at which the gateway checks the task's permission.
    recheck_at: &'static [&'static str],
}

/// The part of a record that each replica knows only as far as it has served the task.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(super) struct Latest {
    /// The task's id, which is also the handle that the client has.
    pub(super) task: Id,
    pub(super) status: TaskStatus,
    /// When the status was last known to be true. For a finished task, when the gateway learned it.
    pub(super) status_at: Time,
    #[serde(flatten)]
    lease: CurrentLease,
    /// When the owner's credential was issued.
    credential_issued_at: Option<Time>,
    /// When the owner's credential expires.
    credential_expires_at: Option<Time>,
    /// When the owner last showed a valid credential.
    owner_seen_at: Option<Time>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
struct CurrentLease {
    /// When the lease began. This is the running lease, or else the one under which the task began.
    issued_at: Time,
    /// When that lease ends.
    valid_until: Time,
    /// The model that an AuthZEN engine reported. Without one, this is the hash of the policy under
    /// which the task began.
    authorization_model_id: Option<String>,
    /// The hash of the policy behind the lease.
    policy_hash: Option<Digest>,
    /// The revision of the data from which an AuthZEN engine answered.
    data_revision: Option<u64>,
}

/// A task's status. It is `lost` if it was unfinished and its server no longer knows it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum TaskStatus {
    Working,
    InputRequired,
    Lost,
    Completed,
    Failed,
    Cancelled,
}

/// Whether the upstream enforces policy's refusals, or only records them.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Enforce,
    Observe,
}

/// A resource that a task's request names, its worker read, or its result links.
#[derive(Serialize, JsonSchema)]
struct Parent {
    /// The resource's class, such as `document`.
    class: String,
    /// The resource's id, or null for the whole class.
    id: Option<String>,
}

/// Why and when a task was cancelled.
#[derive(Serialize, JsonSchema)]
struct Cancellation {
    cause: Cause,
    at: Time,
    server: ServerAnswer,
}

/// What the server said to the cancel. `agreed` does not prove that the work stopped.
#[derive(Serialize, JsonSchema)]
enum ServerAnswer {
    #[serde(rename = "not told yet")]
    NotTold,
    #[serde(rename = "agreed")]
    Agreed,
    #[serde(rename = "did not confirm")]
    Unconfirmed,
    #[serde(rename = "its process has ended")]
    Ended,
}

/// What happens to the task when its owner loses permission.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum CommitPolicy {
    CancelWhenRevoked,
    MayFinish,
}

/// Whether showing the result needs permission for the task's parents. A sealed copy does not.
#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum DisclosurePolicy {
    RecheckCallerAndParents,
    SealedCopy,
}

impl LeaseRecord {
    pub(super) async fn of(core: &Core, task: &Task) -> Result<Self, Problem> {
        let (authority, Task { record, state, .. }) = (&core.authority, task);
        let (caller, access) = (&record.caller, &record.access);
        let links = authority.tasks.links(task)?;
        let linked = links.iter().map(|uri| (Resource::URI, Some(uri.as_str())));
        let mut parents: Vec<_> = access.parents().chain(linked).collect();
        let classes = parents.iter().map(|(class, _)| (*class).to_owned()).collect();
        let read =
            if record.permit { authority.permits.parents(task.id).await? } else { Vec::new() };
        parents.extend(read.iter().flat_map(Access::parents));
        let actions = access.effect.up_to().filter(|own| record.permit || *own == access.effect);
        let upstream =
            if record.work == Work::Live { core.upstreams.get(&access.upstream) } else { None };
        let egress =
            upstream.iter().flat_map(|own| &own.settings.processes).flat_map(|own| &own.egress);
        let egress: Vec<_> =
            egress.flat_map(|own| &own.for_work).map(ToString::to_string).collect();
        let stored = authority.executions.last_seen(record.owner);
        let question = match authority.watches.of_task(task.id) {
            Some(watched) => authority.work.question_of(&watched).0,
            None => authority.question(&authority.caller(caller.clone()), access.clone()),
        };
        let standing = authority.revocations.standing_of(&question);
        // The lease that the task began under, unless a later one is running.
        let (issued_at, valid_until, policy, basis) = match authority.lease(&question) {
            Some(Lease { issued_at, length, revision, basis, .. }) => {
                (issued_at, issued_at + clock::millis(length), Some(revision.hash), basis)
            }
            None => (
                record.lease_issued_at,
                record.lease_valid_until,
                record.policy,
                record.basis.clone(),
            ),
        };
        let cancel = state.cancel.map(|cancel| Cancellation {
            cause: cancel.cause,
            at: Time(cancel.at),
            server: match cancel.delivery {
                Delivery::Owed { .. } => ServerAnswer::NotTold,
                Delivery::Confirmed => ServerAnswer::Agreed,
                Delivery::Unconfirmed => ServerAnswer::Unconfirmed,
                Delivery::Killed => ServerAnswer::Ended,
            },
        });
        let parent = |(class, id): (&str, Option<&str>)| Parent {
            class: class.into(),
            id: id.map(Into::into),
        };
        let model_id = basis.model_id.map(|id| id.to_string());
        let last_event = standing.last_id.or(authority.revocations.standing(caller).last_id);
        let Sighting { status, at } = core.enforcer.servers.sighting(task);
        let latest = Latest {
            task: Id(task.id),
            status: status.into(),
            status_at: Time(at),
            lease: CurrentLease {
                issued_at: Time(issued_at),
                valid_until: Time(valid_until),
                authorization_model_id: model_id.or(record.policy.map(|hash| hash.to_string())),
                policy_hash: policy,
                data_revision: basis.data_revision,
            },
            credential_issued_at: question.caller.identity.issued_at.map(Time),
            credential_expires_at: question.caller.identity.expires_at.map(Time),
            owner_seen_at: stored.map(|stored| Time(stored.seen_at)),
        };
        Ok(Self {
            latest,
            replica: record.replica.clone(),
            upstream: access.upstream.clone(),
            tool: access.tool().map(Into::into),
            work: record.work,
            mode: if authority.observes(&access.upstream) { Mode::Observe } else { Mode::Enforce },
            caller: caller.into(),
            minimum_data_revision: standing.min_revision,
            request_hash: record.request,
            parents: parents.into_iter().map(parent).collect(),
            protected_outputs: &["result", "error", "input_requests", "final_status_message"],
            allowed_resource_classes: classes,
            allowed_actions: actions.collect(),
            allowed_egress_destinations: egress,
            created_at: Time(record.created_at),
            expires_at: Time(state.expires_at),
            last_invalidation_event: last_event.map(Id),
            cancellation_epoch: state.epoch,
            cancel,
            commit_policy: match record.work {
                Work::Live => CommitPolicy::CancelWhenRevoked,
                Work::Sealed => CommitPolicy::MayFinish,
            },
            disclosure_policy: if record.sealed_copy {
                DisclosurePolicy::SealedCopy
            } else {
                DisclosurePolicy::RecheckCallerAndParents
            },
            recheck_at: &["protected_read", "side_effect", "disclosure"],
        })
    }
}

impl Latest {
    /// Takes in whatever another replica knows that is later. A final status is never replaced.
    pub(super) fn add(&mut self, other: &Self) {
        if (other.status.is_final(), other.status_at) > (self.status.is_final(), self.status_at) {
            (self.status, self.status_at) = (other.status, other.status_at);
        }
        if other.lease.issued_at > self.lease.issued_at {
            self.lease = other.lease.clone();
        }
        if other.credential_issued_at > self.credential_issued_at {
            self.credential_issued_at = other.credential_issued_at;
            self.credential_expires_at = other.credential_expires_at;
        }
        self.owner_seen_at = self.owner_seen_at.max(other.owner_seen_at);
    }
}

impl TaskStatus {
    fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Cancelled)
    }
}

impl From<Option<Status>> for TaskStatus {
    fn from(status: Option<Status>) -> Self {
        match status {
            None => Self::Lost,
            Some(Status::Working) => Self::Working,
            Some(Status::InputRequired) => Self::InputRequired,
            Some(Status::Completed) => Self::Completed,
            Some(Status::Failed) => Self::Failed,
            Some(Status::Cancelled) => Self::Cancelled,
        }
    }
}
