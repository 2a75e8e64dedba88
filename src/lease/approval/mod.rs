//! Approvals and recent reads, and the lists in the store that hold them.

pub(super) mod approvals;
pub(super) mod attribution;
pub(super) mod cas_list;
pub(super) mod reads;
