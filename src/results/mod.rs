//! Results that the gateway stores: those that outlive their process, and those in quarantine.

mod kept;
mod quarantine;

pub(crate) use self::{
    kept::{Kept, MAX_KEPT_BYTES, Results},
    quarantine::{Held, Obstacle, Quarantine, Standing},
};
