//! Sharing what a replica has among its tenants, and within a tenant among its principals.

mod holder;
mod rota;
pub(crate) mod turns;
mod workers;

pub(crate) use holder::Holder;
