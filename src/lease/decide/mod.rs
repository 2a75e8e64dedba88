//! Deciding: the authority, the verdict function, leases, and the queue of work to decide again.

pub(super) mod authority;
pub(super) mod leases;
pub(super) mod list;
pub(super) mod verdict;
pub(super) mod watches;
pub(super) mod work;
