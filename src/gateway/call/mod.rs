//! A registered call, and what it may need on its way to the server.

pub(crate) mod approval;
mod approval_request;
pub(crate) mod cancel;
pub(crate) mod claim;
pub(crate) mod drain;
pub(crate) mod job;
pub(crate) mod loan;
pub(crate) mod optional;
pub(crate) mod outcome;
pub(crate) mod response_cache;
pub(crate) mod restart;
pub(crate) mod span;
pub(crate) mod state;
pub(crate) mod webhook;
