//! Access review: who may do what, and what another policy would change. Every answer comes from
//! the code that decides real calls.

mod call;
mod changes;
mod choices;
mod grants;
mod grounds;
mod judge;
mod operations;
mod overlap;
mod people;
mod sites;

use std::time::Instant;

pub(crate) use self::{
    call::SupposedCall,
    changes::{Change, Direction, changes},
    grants::{Grant, Reviewer, Verdict},
    operations::{Action, Catalogs, Kind, Wanted},
    people::{Credential, People, Person, Whom},
};

/// The review has run past its deadline.
pub(crate) struct TooLong;

pub(crate) fn in_time(deadline: Instant) -> Result<(), TooLong> {
    (Instant::now() < deadline).then_some(()).ok_or(TooLong)
}
