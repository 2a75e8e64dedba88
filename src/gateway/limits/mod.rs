//! What each caller has open, and how fast it asks. Each replica counts for itself.

pub(crate) mod admission;
pub(crate) mod crowd;
pub(crate) mod quota;
pub(crate) mod room;
pub(crate) mod shares;
