//! Calls between replicas. They go to the port that clients use, encrypted and authenticated under a
//! key that derives from the secret.

mod address;
mod peers;
mod roster;
mod ticket;

pub(crate) use peers::{Handler, MAX_CALL_BYTES, PATH, Peers, TICKET};
pub(crate) use roster::Member;
