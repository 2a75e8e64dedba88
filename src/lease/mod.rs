//! The contract: who asks, what they ask, and whether it may happen now.
//!
//! [`Authority::decide`] is the centre. This module knows no HTTP and no MCP; the store, the policy
//! engine and the receipts reach it through the traits in `ports`.

mod approvals;
mod authority;
mod caller;
mod cas_list;
mod execution;
mod executions;
mod index;
mod introspected;
mod jobs;
mod leases;
mod losses;
mod mirror;
mod permits;
mod ports;
mod question;
mod reads;
mod receipt;
mod revocations;
mod signal;
mod signals;
#[cfg(test)]
mod simulation;
mod task;
mod tasks;
mod verdict;
mod watches;

pub(crate) use approvals::{Asked, MAX_GRANT_TIME, MAX_USES, Request, RequestStatus, Ruling, View};
pub(crate) use authority::{
    Ask, Authority, History, MAX_LAPSES, Parts, Permitted, Proof, Refusal, WorkerAction,
};
pub(crate) use caller::{Bind, Caller, Field, Identity, Party, Subject};
pub(crate) use cas_list::ListItem;
pub(crate) use execution::{Execution, Origin, Stop};
pub(crate) use executions::{LastSeen, Running, StoredCaller};
pub(crate) use index::Key;
pub(crate) use introspected::{Introspect, Introspected, IntrospectionResult, TokenState};
pub(crate) use jobs::{Job, Jobs, Stage, Unstopped};
pub(crate) use leases::Lease;
pub(crate) use losses::Loss;
pub(crate) use mirror::{Entry, Notice, Revocation};
pub(crate) use permits::{Holder, Permits, Worker};
pub(crate) use ports::{
    Basis, Confirmation, OutsideEngine, Policy, PolicyRevision, Receipts, Run, SharedStore, Store,
    StoreError, StoredTask, Table, Unwritten,
};
pub(crate) use question::{
    Access, Approval, CanonicalRequest, Changed, Effect, Fact, Flaw, MAX_PARENTS, OtherFacts,
    PathFlaw, Question, Resource, Target, Terms, Work, normalized,
};
pub(crate) use receipt::{Decision, Event, Happening, Late, OPERATOR, Receipt};
pub(crate) use revocations::logged_ids;
pub(crate) use signal::{About, Impact, Member, Name, Signal};
pub(crate) use task::{
    Cause, Change, Delivery, Observed, Route, Status, Task, TaskRecord, TaskState,
};
pub(crate) use tasks::Among;
pub(crate) use verdict::{Answer, Checkpoint, Facts, Verdict};
pub(crate) use watches::{Due, WatchId, WatchKind, Watched, Watches};
