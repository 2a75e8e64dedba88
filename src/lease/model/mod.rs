//! The words of the contract: who asks, what they ask, what runs, and what is put on record.

pub(super) mod caller;
pub(super) mod details;
pub(super) mod execution;
pub(super) mod executions;
pub(super) mod index;
pub(super) mod introspected;
pub(super) mod losses;
pub(super) mod outcome;
pub(super) mod question;
pub(super) mod receipt;
