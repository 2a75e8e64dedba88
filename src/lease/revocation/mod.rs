//! The revocation log, its mirror in memory, and the signals that it carries.

mod ended;
pub(super) mod mirror;
pub(super) mod revocations;
pub(super) mod signal;
pub(super) mod signals;
pub(super) mod together;
