//! Sharing what a replica has among its tenants, and within a tenant among its principals.

pub(crate) mod descriptors;
mod holder;
mod intake;
mod ledger;
pub(crate) mod memory;
mod pool;
mod rota;
pub(crate) mod turns;
mod workers;

pub(crate) use holder::Holder;
pub(crate) use intake::Intake;
pub(crate) use ledger::Ledger;
pub(crate) use pool::{Claim, Pool};
