//! Putting the gateway together: opening its state, building its parts, serving, and reloading.

pub(crate) mod build;
pub(crate) mod cautions;
mod changes;
mod jobs;
pub(crate) mod losses;
pub(crate) mod open;
mod reload;
pub(crate) mod server;
mod supervisor;
