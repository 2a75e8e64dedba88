//! The contract: who asks, what they ask, and whether it may happen now.
//!
//! [`Authority::decide`] is the centre. This module knows no HTTP and no MCP; the store, the policy
//! engine and the receipts reach it through the traits in `ports`.

mod approval;
mod decide;
mod model;
mod ports;
mod revocation;
mod share;
#[cfg(test)]
mod simulation;
mod task;

pub(crate) use approval::{
    approvals::{Asked, MAX_GRANT_TIME, MAX_USES, Request, RequestStatus, Ruling, View},
    attribution::Attributions,
    cas_list::{ListItem, Lists},
};
pub(crate) use decide::{
    authority::{
        Ask, Authority, History, Listed, MAX_LAPSES, Parts, Permitted, Proof, Recheck, Refusal,
        Worker, WorkerAction,
    },
    leases::Lease,
    list::{Answers, Items, ListBuilder},
    verdict::{Answer, Checkpoint, Facts, Verdict},
    watches::{Due, WatchId, WatchKind, Watched, Watches},
};
pub(crate) use model::{
    caller::{Bind, Caller, Field, Identity, Party, Subject},
    details::Details,
    execution::{Execution, Origin, Stop},
    executions::{LastSeen, Running, StoredCaller},
    index::Key,
    introspected::{Introspect, Introspected, IntrospectionResult, TokenState},
    losses::Loss,
    outcome::{Ended, Outcome},
    question::{
        Access, Approval, CanonicalRequest, Changed, Effect, Fact, Flaw, MAX_PARENTS, OtherFacts,
        PathFlaw, Question, Resource, Target, Terms, Work, normalized,
    },
    receipt::{Decision, Event, Happening, Late, OPERATOR, Receipt, Step},
};
pub(crate) use ports::{
    Basis, Batch, Charge, Confirmation, LOG_PAGE_LENGTH, OutsideEngine, Policy, PolicyRevision,
    ReceiptRoom, Receipts, Run, SharedStore, Store, StoreError, StoredTask, Table, Unwritten,
};
pub(crate) use revocation::{
    changed_keys::{KeyHistory, KeyStep, TextEnd},
    key_change::{KeyChange, KeyEdit, KeyTerms, KeyUpdate, ListEdit, NewEnd, TextHash},
    mirror::{Entry, Notice, Revocation},
    revocations::logged_ids,
    signal::{About, Impact, Member, Name, Signal},
    together::Together,
};
pub(crate) use share::{cache::FairCache, room::Room, usage::Usage};
pub(crate) use task::{
    jobs::{Job, Jobs, Stage, Unstopped},
    permits::{Holder, Permits},
    record::{Cause, Change, Delivery, Observed, Route, Status, Task, TaskRecord, TaskState},
    tasks::Among,
};
