//! What is put on record. `receipts/` decides how it is written.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    clock::{self, UnixMs},
    lease::{Basis, Cause, Details, Ended, Execution, Facts, Field, Impact, Items, Question},
    secret::Digest,
};

tokio::task_local! {
    /// The operator who acts through the admin API. Every event that their request causes names
    /// them.
    pub(crate) static OPERATOR: Arc<str>;
}

pub(crate) enum Receipt {
    Decision(Decision),
    Event(Event),
    /// The decision or event `of` came `count` more times.
    Summary {
        of: Uuid,
        count: u64,
    },
    Outcomes(Vec<Ended>),
}

/// A decision's place among those on one call.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step {
    /// It says whether the request may go ahead. A receipt leaves this out.
    #[default]
    Call,
    /// The same, in place of a `pending` verdict on the same request a moment before.
    AfterPending,
    /// A further check, such as that of an answer or of running work.
    Recheck,
}

pub(crate) struct Decision {
    pub(crate) id: Uuid,
    pub(crate) time: UnixMs,
    pub(crate) execution: Uuid,
    pub(crate) continues: Option<Uuid>,
    pub(crate) task: Option<Uuid>,
    pub(crate) method: &'static str,
    pub(crate) request: Option<Digest>,
    pub(crate) question: Arc<Question>,
    pub(crate) facts: Facts,
    pub(crate) step: Step,
    /// It takes back one of the repeats of this `pending` receipt.
    pub(crate) instead_of: Option<Uuid>,
    pub(crate) policy: Option<Digest>,
    pub(crate) basis: Basis,
    /// The items of a list, which share this receipt.
    pub(crate) items: Option<Box<Items>>,
    /// A refusal or a renewal: its repeats are only counted.
    pub(crate) repeatable: bool,
}

/// Something that happened and needed no decision.
pub(crate) struct Event {
    pub(crate) id: Uuid,
    pub(crate) time: UnixMs,
    pub(crate) what: Happening,
    /// The execution, task, session, revocation, signal or key.
    pub(crate) about: Uuid,
    pub(crate) upstream: Option<Arc<str>>,
    pub(crate) names: Vec<(Field, String)>,
    /// An operator's.
    pub(crate) reason: Option<String>,
    pub(crate) operator: Option<Arc<str>>,
    /// They are stored encrypted, so they may name people and resources.
    pub(crate) details: Option<Details>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum Happening {
    Cancelled {
        cause: Cause,
    },
    /// A call may have reached the server, and no answer came.
    OutcomeUnknown,
    /// A cancel found nothing that still ran.
    NothingToCancel,
    /// A server went on after the cancel.
    WentOn {
        with: Late,
    },
    /// A permit was shown after its execution had ended.
    PermitEnded,
    ApprovalRequested,
    Approved,
    ApprovalDenied,
    /// An operator's decision came after the request had expired or ended.
    ApprovalTooLate,
    ApprovalUsed,
    Quarantined,
    QuarantineRead,
    QuarantineDiscarded,
    Declassified,
    /// Something was taken out of a message, by a rule for secrets or personal data.
    Redacted,
    SessionEnded,
    /// An operator ended a call, an MCP session or a server's process.
    EndedByOperator,
    Revoked,
    /// The work of revoked callers has stopped, or the wait for that has ended.
    CutOff,
    Lifted,
    /// A credential that was once valid here was shown after it had expired or been revoked.
    CredentialRefused,
    Signal {
        impact: Impact,
    },
    /// A transmitter sent an event of a type or a form that is not known here.
    SignalUnread,
    Invalidated,
    KeyCreated,
    /// An import failed after this key's `KeyCreated`, and nobody got the key.
    KeyNotIssued,
    /// A key was given a new secret text.
    KeyRotated,
    /// A key's groups, scopes or end were changed.
    KeyUpdated,
    ConsentGiven,
    ConsentDeleted,
    Reloaded,
    PolicyChanged,
    /// The policy files were changed to something that does not load.
    PolicyRefused,
    ConfigChanged,
    /// The config file was changed to something that does not load.
    ConfigRefused,
    BackedUp,
    /// An operator began to export a bundle of receipts.
    Exported,
    /// An operator searched the receipts for a name, or opened the names in them.
    Searched,
    Revealed,
    /// An operator asked who may do what, or what a new policy would change.
    AccessReviewed,
    /// An operator asked for more than their role allows.
    OperatorRefused,
    /// The gateway was told to start though its store lacks revocations.
    LossAccepted,
    /// An operator took a replica off the list of those whose receipts are searched.
    ReplicaForgotten,
    /// An operator began to drain an upstream, or resumed it.
    DrainStarted,
    DrainEnded,
}

/// What came after a cancel. None of it was let through.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Late {
    Result,
    Commit,
    Connection,
    NestedCall,
}

impl Happening {
    /// Returns the name that a receipt has for it.
    pub(crate) fn name(self) -> String {
        let tagged = serde_json::to_value(self).unwrap_or_default();
        tagged.get("event").and_then(|name| name.as_str()).unwrap_or_default().to_owned()
    }
}

impl Step {
    pub(crate) fn is_call(&self) -> bool {
        *self == Self::Call
    }
}

impl Receipt {
    pub(crate) fn id(&self) -> Uuid {
        match self {
            Self::Decision(decision) => decision.id,
            Self::Event(event) => event.id,
            Self::Summary { of, .. } => *of,
            Self::Outcomes(_) => Uuid::nil(),
        }
    }
}

impl Event {
    pub(crate) fn new<'a>(
        what: Happening,
        about: Uuid,
        upstream: Option<&Arc<str>>,
        names: impl Iterator<Item = (Field, &'a str)>,
    ) -> Self {
        let names = names.map(|(field, name)| (field, name.to_owned())).collect();
        let upstream = upstream.cloned();
        let (id, time, operator) = (clock::new_id(), clock::now(), OPERATOR.try_get().ok());
        Self { id, time, what, about, upstream, names, reason: None, operator, details: None }
    }

    /// `details` must serialize as an object.
    pub(crate) fn with_details(self, details: impl Serialize) -> Self {
        Self { details: Some(Details::new(details)), ..self }
    }

    pub(crate) fn of(execution: &Execution, what: Happening) -> Self {
        let Question { caller, access, .. } = &*execution.request.question;
        Self::new(what, execution.id, Some(&access.upstream), caller.identity.names())
    }
}
