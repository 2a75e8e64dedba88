//! The revocation log, its mirror in memory, and the signals and changes of keys that it carries.

pub(super) mod changed_keys;
mod ended;
pub(super) mod key_change;
pub(super) mod mirror;
pub(super) mod revocations;
pub(super) mod signal;
pub(super) mod signals;
pub(super) mod together;
