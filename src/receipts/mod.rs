//! Receipts: a hash chain of JSON lines with signed checkpoints. `docs/reference/receipts.md` has the format.

mod capacity;
mod chain;
mod closed;
mod compressed;
mod encoder;
mod explain;
mod format;
mod journal;
mod known;
mod outcomes;
mod questions;
mod queue;
mod repeats;
mod replay;
mod reveal;
mod search;
mod segment;
mod shares;
mod tail;
mod usage;
mod verify;
mod writer;

pub(crate) use capacity::Capacity;
pub(crate) use explain::{explanation, grounds};
pub(crate) use format::{Head, Line, operator_digest, resource_digest};
pub(crate) use journal::Journal;
pub(crate) use replay::{Changed, Rival, replay};
pub(crate) use reveal::Revealer;
pub(crate) use search::{Cursor, Filter, Found};
pub(crate) use tail::Tail;
pub(crate) use verify::{Report, verify};

#[cfg(test)]
mod tests;
