//! Shares of what callers leave behind: records in the store, and entries of caches.

pub(super) mod cache;
pub(super) mod room;
pub(super) mod usage;
